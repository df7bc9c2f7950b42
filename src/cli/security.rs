//! `--command-config`, for the commands that ask a cluster.

use std::path::{Path, PathBuf};

use super::source::{environment, read_file};
use crate::client::Security;
use crate::config::{ClientConfig, Problem};

#[derive(clap::Args)]
pub struct SecurityArgs {
    /// A Java client's properties file, for its security.protocol, ssl.* and sasl.*
    #[arg(long, value_name = "FILE")]
    pub command_config: Option<PathBuf>,
}

impl SecurityArgs {
    /// Prints the file's warnings.
    pub fn load(&self) -> Result<Security, Problem> {
        self.command_config.as_deref().map_or_else(|| Ok(Security::default()), load)
    }
}

fn load(path: &Path) -> Result<Security, Problem> {
    let (name, bytes) = read_file(path).map_err(|problem| problem.hint("name a client's properties file"))?;
    let config = ClientConfig::parse(&name, &bytes, &environment())?;
    config.warnings.iter().for_each(|warning| eprintln!("warning: {warning}"));
    Security::load(config)
}
