//! `ringway completions` and `ringway man`: what a package installs beside the binary, made from the command line itself.

use std::io;
use std::path::Path;
use std::process::ExitCode;

use clap::CommandFactory;
use clap_complete::Shell;

use super::Arguments;

pub fn print_completions(shell: Shell) -> ExitCode {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Arguments::command(), "ringway", &mut script);
    exit_code("the completions", super::write_out(&script))
}

pub fn write_pages(folder: &Path) -> ExitCode {
    let written = std::fs::create_dir_all(folder).and_then(|()| clap_mangen::generate_to(Arguments::command(), folder));
    exit_code(&format!("the manual pages to {}", folder.display()), written)
}

fn exit_code(what: &str, written: io::Result<()>) -> ExitCode {
    written
        .inspect_err(|error| eprintln!("error: cannot write {what}: {error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
