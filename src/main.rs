//! The `ringway` command.

fn main() -> std::process::ExitCode {
    ringway::cli::run()
}
