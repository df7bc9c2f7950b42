//! The command line.

mod check;
mod doctor;
mod manual;
mod security;
mod size;
mod source;
mod start;
mod verify;

use std::io::{self, Write};
use std::path::PathBuf;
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
    /// Check every batch that a stopped node has stored. Exits 0 if sound, 1 with damage, 2 if it cannot check
    Verify(verify::VerifyArgs),
    /// Print the script with which a shell completes these commands
    Completions { shell: clap_complete::Shell },
    /// Write the manual pages into a folder
    Man { folder: PathBuf },
}

/// Runs the command that the process's arguments name.
pub fn run() -> ExitCode {
    match Arguments::parse().command {
        Command::Start(source) => start::run(&source),
        Command::Check(args) => check::run(&args),
        Command::Size(command) => size::run(&command),
        Command::Doctor(args) => doctor::run(&args),
        Command::Verify(args) => verify::run(&args),
        Command::Completions { shell } => manual::print_completions(shell),
        Command::Man { folder } => manual::write_pages(&folder),
    }
}

/// A reader such as `head` may leave early, which is no failure.
fn write_out(bytes: &[u8]) -> io::Result<()> {
    io::stdout()
        .write_all(bytes)
        .or_else(|error| if error.kind() == io::ErrorKind::BrokenPipe { Ok(()) } else { Err(error) })
}
