//! Settings: Apache's keys, meanings and defaults, and Ringway's own under `ringway.`.
//!
//! [`Sources::load`] turns a profile, a file, variables and flags into a [`BrokerConfig`], which
//! in turn validates and describes topics' settings. Only the files that settings refer to
//! for their text are read here: a JAAS file, and those of config providers.
//!
//! To act on another key: write `acted` and a description in its row of `keys.tsv`, read it in
//! the file of its subject, and run `UPDATE_DOCS=1 cargo test --lib config::reference`.

mod authorizer;
mod broker;
mod client;
mod cluster;
mod describe;
mod dynamic;
mod environment;
mod error;
mod file;
mod groups;
mod http;
mod jaas;
mod listeners;
mod load;
mod profile;
mod properties;
mod providers;
#[cfg(test)]
mod reference;
mod rules;
mod sasl;
mod secret;
mod settings;
mod table;
mod tls;
mod topic;
mod transactions;
mod unread;
mod value;

pub use authorizer::AuthorizerConfig;
pub use broker::{BrokerConfig, IoMode, Listener};
pub use client::ClientConfig;
pub use cluster::{Address, ClusterConfig, Founder, ReplicationConfig};
pub use describe::{ConfigEntry, ConfigSource, ConfigType, Synonym};
pub use dynamic::{broker_list_default, check_dynamic_key, dynamic_caveat};
pub use error::{ConfigError, Origin, Problem, Problems};
pub(crate) use file::read_at_most;
pub use groups::{Assignor, GroupConfig};
pub use http::HttpListener;
pub use listeners::SecurityProtocol;
pub use load::{Loaded, Sources};
pub use sasl::{
    Check, Credentials, INITIAL_USERS, InitialUser, Location, Mechanism, Offer, SaslConfig, SaslListener, SaslLogin,
    ScramHash, ScramSecret, TokenRules, TokenSource,
};
pub use secret::Secret;
pub use settings::{Effective, Settings};
pub use tls::{ClientAuth, KEYSTORE, Store, StoreKeys, TRUSTSTORE, TlsConfig};
pub use topic::{
    CleanupPolicy, CompressionType, ThrottledReplicas, TimestampType, TopicConfig, topic_key_type,
    unsupported_topic_overrides,
};
pub use transactions::TransactionConfig;

/// The private parsers that the targets in `fuzz/` call.
#[cfg(any(fuzzing, test))]
pub mod fuzzing {
    use super::{file, jaas, properties};

    /// A login module's class and options.
    pub type Module = (String, std::collections::BTreeMap<String, super::Secret>);

    pub fn entries(path: &str, bytes: &[u8]) -> Option<Vec<(String, String)>> {
        Some(file::entries(path, bytes).ok()?.into_iter().map(|it| (it.key, it.value)).collect())
    }

    pub fn properties(text: &str) -> Option<Vec<(String, String)>> {
        Some(properties::parse(text).ok()?.into_iter().map(|it| (it.key, it.value)).collect())
    }

    pub fn jaas_line(text: &str) -> Option<Vec<Module>> {
        Some(jaas::parse_line(text).ok()?.into_iter().map(|it| (it.class, it.options)).collect())
    }

    /// Reads the file at `path`, never the one that `java_options` name.
    pub fn jaas_file(path: &str, java_options: &str) -> Option<Vec<Module>> {
        let properties = jaas::JavaProperties::parse(java_options);
        let _named = properties.jaas_path();
        let modules = jaas::read_file(path, &properties).ok()?.into_values().flatten();
        Some(modules.map(|it| (it.class, it.options)).collect())
    }
}
