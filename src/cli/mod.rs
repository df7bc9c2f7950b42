//! The command line.

mod check;
mod source;
mod start;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

#[derive(Parser)]
#[command(name = "ringway", version, about)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a node until SIGTERM or SIGINT
    Start(source::SourceArgs),
    /// Print the effective settings and every problem with them, without starting anything
    Check(check::CheckArgs),
}

/// Runs the command that the process's arguments name.
pub fn run() -> ExitCode {
    match Arguments::parse().command {
        Command::Start(source) => start::run(&source),
        Command::Check(args) => check::run(&args),
    }
}
