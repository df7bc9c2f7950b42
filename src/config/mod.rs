//! Settings: Apache's keys, meanings and defaults, and Ringway's own under `ringway.`.

mod broker;
mod describe;
mod error;
mod topic;

pub use broker::{BrokerConfig, IoMode, Listener};
pub use describe::{ConfigEntry, ConfigSource, ConfigType, Synonym};
pub use error::ConfigError;
pub use topic::{CleanupPolicy, CompressionType, TimestampType, TopicConfig};
