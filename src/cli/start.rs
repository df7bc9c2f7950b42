//! `ringway start`: runs a node in the foreground, logging to standard output.

use std::process::ExitCode;

use super::source::{EXIT_BAD_SETTINGS, SourceArgs};
use crate::transport::login;
use crate::{broker, logging};

pub fn run(source: &SourceArgs) -> ExitCode {
    let loaded = match source.load() {
        Ok(loaded) => loaded,
        Err(problems) => {
            eprint!("{problems}");
            return ExitCode::from(EXIT_BAD_SETTINGS);
        }
    };
    logging::start(&loaded.config.settings);
    let is_json = logging::is_json(&loaded.config.settings);
    loaded.warning_lines().iter().for_each(|line| tracing::warn!("{line}"));
    login::begin(&loaded.config);
    match broker::run(loaded.config) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            if is_json {
                tracing::error!("{error}");
            }
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}
