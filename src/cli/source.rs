//! The arguments that say where a node's settings come from, and the reading of those places.

use std::path::{Path, PathBuf};

use crate::config::{INITIAL_USERS, Loaded, Origin, Problem, Problems, Sources, read_at_most};
use crate::transport::{listeners, oauth};

/// The exit status of a command whose settings are refused.
pub const EXIT_BAD_SETTINGS: u8 = 2;

/// Far above any real settings file, and low enough that naming a segment by mistake is harmless.
const FILE_MAX_BYTES: u64 = 1 << 20;

/// Later wins: the defaults, the profile, the file, KAFKA_* variables, --set.
#[derive(clap::Args)]
pub struct SourceArgs {
    /// A TOML file (*.toml) or Apache Kafka's server.properties [default: localhost:9092, data in ./ringway-data]
    #[arg(value_name = "CONFIG")]
    config: Option<PathBuf>,

    /// Start from a named set of settings: high-throughput, low-latency, high-durability or small
    #[arg(long, value_name = "NAME")]
    profile: Option<String>,

    /// Set one key, overriding the file and KAFKA_* variables (may be repeated)
    #[arg(long = "set", visible_alias = "override", value_name = "KEY=VALUE")]
    overrides: Vec<String>,

    /// Found a new cluster with this user, as 'SCRAM-SHA-512=[name=alice,password=...]' (may be repeated)
    #[arg(long, value_name = "USER")]
    add_scram: Vec<String>,
}

impl SourceArgs {
    /// Reads the file and the environment, checks the settings that result, and opens their key stores.
    pub fn load(&self) -> Result<Loaded, Problems> {
        let initial_users =
            (!self.add_scram.is_empty()).then(|| format!("{INITIAL_USERS}={}", self.add_scram.join(",")));
        let loaded = Sources {
            profile: self.profile.clone(),
            file: self.config.as_deref().map(read_file).transpose()?,
            environment: environment(),
            overrides: self.overrides.iter().cloned().chain(initial_users).collect(),
            host_name: rustix::system::uname().nodename().to_string_lossy().into_owned(),
        }
        .load()?;
        listeners::install(&loaded.config)?;
        oauth::check_files(&loaded.config)?;
        Ok(loaded)
    }
}

/// The variables of this process, by name.
pub fn environment() -> Vec<(String, String)> {
    let mut environment: Vec<_> = std::env::vars_os()
        .map(|(name, value)| (name.to_string_lossy().into_owned(), value.to_string_lossy().into_owned()))
        .collect();
    environment.sort();
    environment
}

pub fn read_file(path: &Path) -> Result<(String, Vec<u8>), Problem> {
    let name = path.display().to_string();
    let cause = match read_at_most(path, FILE_MAX_BYTES) {
        Ok(bytes) => return Ok((name, bytes)),
        Err(error) => error,
    };
    let problem =
        Problem::new("", &Origin::File { path: name, line: None }, format!("cannot read the settings: {cause}"));
    Err(problem.hint("name a readable .toml or .properties file, or none to use the defaults"))
}
