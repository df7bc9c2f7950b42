//! `ringway start`: runs a node in the foreground, logging to standard output.

use std::process::ExitCode;

use super::source::{EXIT_BAD_SETTINGS, SourceArgs};
use crate::broker;

pub fn run(source: &SourceArgs) -> ExitCode {
    let loaded = match source.load() {
        Ok(loaded) => loaded,
        Err(problems) => {
            eprint!("{problems}");
            return ExitCode::from(EXIT_BAD_SETTINGS);
        }
    };
    // A closed or full standard output is no reason to stop serving.
    tracing_subscriber::fmt().with_target(false).log_internal_errors(false).init();
    loaded.warning_lines().iter().for_each(|line| tracing::warn!("{line}"));
    match broker::run(loaded.config) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}
