//! The command line.

mod check;
mod doctor;
mod security;
mod size;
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
    /// Work out a topic's partitions, or a link's socket buffers
    #[command(subcommand)]
    Size(size::SizeCommand),
    /// Ask every node what limits it, and print what to change. Exits 0 if healthy, 1 with findings, 2 with no answer
    Doctor(doctor::DoctorArgs),
}

/// Runs the command that the process's arguments name.
pub fn run() -> ExitCode {
    match Arguments::parse().command {
        Command::Start(source) => start::run(&source),
        Command::Check(args) => check::run(&args),
        Command::Size(command) => size::run(&command),
        Command::Doctor(args) => doctor::run(&args),
    }
}
