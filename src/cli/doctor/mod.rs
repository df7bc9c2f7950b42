//! `ringway doctor`: asks every node for its chart, and prints the findings.

mod report;
mod round;

use std::io::{self, IsTerminal};
use std::process::ExitCode;
use std::time::Duration;

use self::round::{Failure, Round};
use super::security::SecurityArgs;
use crate::client::Dialer;
use crate::doctor::words::harmless;
use crate::doctor::{Case, diagnose};
use crate::protocol::examine::encode_request;

const CLIENT_ID: &str = "ringway-doctor";
const EXIT_FINDINGS: u8 = 1;
const EXIT_NO_ANSWER: u8 = 2;

#[derive(clap::Args)]
pub struct DoctorArgs {
    /// Any node's address for clients, or several with commas between them
    #[arg(long, value_name = "HOST:PORT", default_value = "localhost:9092")]
    bootstrap_server: String,

    #[command(flatten)]
    security: SecurityArgs,

    /// Print {"findings": [{"id", "severity", "node", "evidence", "advice"}]}
    #[arg(long)]
    json: bool,

    /// Also print this group's rebalances and evictions
    #[arg(long, value_name = "GROUP")]
    group: Option<String>,

    /// How long to wait for each connection and each answer
    #[arg(long, value_name = "MS", default_value_t = 10_000, value_parser = clap::value_parser!(u64).range(1..=600_000))]
    timeout_ms: u64,
}

pub fn run(args: &DoctorArgs) -> ExitCode {
    let Some(request) = encode_request(args.group.as_deref()) else {
        eprintln!("error: a group's id has at most {} bytes", i16::MAX);
        return ExitCode::from(EXIT_NO_ANSWER);
    };
    let dialer = match args.security.load() {
        Ok(security) => Dialer { client_id: CLIENT_ID, timeout: Duration::from_millis(args.timeout_ms), security },
        Err(problem) => {
            eprintln!("error: {problem}");
            return ExitCode::from(EXIT_NO_ANSWER);
        }
    };
    let round = match Round::make(&args.bootstrap_server, &request, &dialer) {
        Ok(round) => round,
        Err(failures) => {
            for Failure { error, hint } in &failures {
                eprintln!("error: {}\n  try: {hint}", harmless(&error.to_string()));
            }
            let report = if args.json { report::failures_as_json(&failures) } else { String::new() };
            return finish(&report, EXIT_NO_ANSWER);
        }
    };
    let command_config = args.security.command_config.as_deref().map(|path| path.to_string_lossy());
    let Round { bootstrap, charts, unreached } = &round;
    let findings = diagnose(Case { bootstrap, command_config: command_config.as_deref(), charts, unreached });
    let (group, has_colour) =
        (args.group.as_deref(), io::stdout().is_terminal() && std::env::var_os("NO_COLOR").is_none());
    let report = match args.json {
        true => report::as_json(&round, &findings, group),
        false => report::as_text(&round, &findings, group, has_colour),
    };
    finish(&report, if findings.is_empty() { 0 } else { EXIT_FINDINGS })
}

fn finish(report: &str, status: u8) -> ExitCode {
    match super::write_out(report.as_bytes()) {
        Err(error) => {
            eprintln!("error: cannot write the report: {error}");
            ExitCode::from(EXIT_NO_ANSWER)
        }
        Ok(()) => ExitCode::from(status),
    }
}
