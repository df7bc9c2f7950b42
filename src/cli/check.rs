//! `ringway check`: prints the effective settings and every problem with them, and starts nothing.
//!
//! It refuses exactly the settings that `ringway start` refuses.

use std::process::ExitCode;

use serde_json::{Map, Value, json};

use super::source::{EXIT_BAD_SETTINGS, SourceArgs};
use crate::config::{Effective, Origin, Problem, Problems};

#[derive(clap::Args)]
pub struct CheckArgs {
    #[command(flatten)]
    source: SourceArgs,

    /// Print {"settings": {key: value}, "warnings": [{"key", "message"}]}, with "errors" if there are any
    #[arg(long)]
    json: bool,
}

pub fn run(args: &CheckArgs) -> ExitCode {
    let (settings, problems) = match args.source.load() {
        Ok(loaded) => (loaded.config.settings.effective(), Problems { errors: Vec::new(), warnings: loaded.warnings }),
        Err(problems) => (Vec::new(), problems),
    };
    let report = if args.json { as_json(&settings, &problems) } else { as_text(&settings) };
    if let Err(error) = super::write_out(report.as_bytes()) {
        eprintln!("error: cannot write the report: {error}");
        return ExitCode::FAILURE;
    }
    if !args.json || !problems.errors.is_empty() {
        eprint!("{problems}");
    }
    if problems.errors.is_empty() { ExitCode::SUCCESS } else { ExitCode::from(EXIT_BAD_SETTINGS) }
}

/// The defaults that have an effect, then what was set, which so stays on the screen.
fn as_text(settings: &[Effective]) -> String {
    let (defaults, set): (Vec<_>, Vec<_>) = settings.iter().partition(|setting| setting.origin == Origin::Default);
    let line =
        |setting: &Effective| format!("{:<72}  # {}\n", format!("{} = {}", setting.key, setting.value), setting.origin);
    defaults.into_iter().filter(|setting| setting.is_acted_on).chain(set).map(line).collect()
}

fn as_json(settings: &[Effective], problems: &Problems) -> String {
    let list = |problems: &[Problem]| -> Value {
        problems.iter().map(|problem| json!({"key": problem.key, "message": problem.to_string()})).collect()
    };
    let settings: Map<_, _> = settings.iter().map(|setting| (setting.key.clone(), json!(setting.value))).collect();
    let mut report = json!({"settings": settings, "warnings": list(&problems.warnings)});
    if !problems.errors.is_empty() {
        report["errors"] = list(&problems.errors);
    }
    format!("{report:#}\n")
}
