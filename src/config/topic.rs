//! A topic's settings, typed.
//!
//! Every value here has been validated. Apache's sentinels (-1, the largest number) have become `None`.

use std::collections::{BTreeMap, BTreeSet};
use std::str::FromStr;

use super::error::quote;
use super::settings::typed;
use super::table::{self, Key, Scope};
use super::value::{canonical, shortened};
use super::{BrokerConfig, ConfigError, ConfigType, Settings};
use crate::types::NodeId;

/// What `compression.type` asks of stored batches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CompressionType {
    /// Keep the codec that the producer chose.
    Producer,
    Uncompressed,
    Gzip,
    Snappy,
    Lz4,
    Zstd,
}

/// Whose clock stamps a record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TimestampType {
    CreateTime,
    LogAppendTime,
}

/// How old records go. With neither, they stay for ever.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CleanupPolicy {
    pub delete: bool,
    pub compact: bool,
}

/// The replicas of a topic whose copying is held to their broker's rate.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ThrottledReplicas {
    All,
    /// Each a partition's index and a broker.
    Listed(BTreeSet<(i32, NodeId)>),
}

impl ThrottledReplicas {
    pub fn contains(&self, index: i32, node: NodeId) -> bool {
        match self {
            Self::All => true,
            Self::Listed(replicas) => replicas.contains(&(index, node)),
        }
    }

    /// A pair whose numbers are too large names no replica.
    fn parse(text: &str) -> Self {
        let replica = |pair: &str| {
            let (index, node) = pair.split_once(':')?;
            Some((index.parse().ok()?, NodeId(node.parse().ok()?)))
        };
        if text == "*" { Self::All } else { Self::Listed(text.split(',').filter_map(replica).collect()) }
    }
}

/// The settings of one topic. A field is named after its key, unless its comment names another.
#[derive(Clone, Debug, PartialEq)]
pub struct TopicConfig {
    pub cleanup_policy: CleanupPolicy,
    pub compression_type: CompressionType,
    /// -1 is the library's default level.
    pub compression_gzip_level: i32,
    pub compression_zstd_level: i32,
    pub max_message_bytes: usize,
    pub max_decompressed_message_bytes: usize,
    pub message_timestamp_type: TimestampType,
    pub message_timestamp_before_max_ms: Option<i64>,
    pub message_timestamp_after_max_ms: Option<i64>,

    /// `internal.segment.bytes` when that is set, or else `segment.bytes`.
    pub segment_bytes: u64,
    pub segment_ms: i64,
    pub segment_jitter_ms: i64,
    pub segment_index_bytes: u64,
    pub index_interval_bytes: u64,
    pub flush_messages: Option<u64>,
    pub flush_ms: Option<u64>,

    pub retention_ms: Option<i64>,
    pub retention_bytes: Option<u64>,

    pub delete_retention_ms: i64,
    pub min_compaction_lag_ms: i64,
    pub max_compaction_lag_ms: Option<i64>,
    pub min_cleanable_dirty_ratio: f64,

    pub min_insync_replicas: usize,
    /// `leader.replication.throttled.replicas`.
    pub leader_throttled_replicas: ThrottledReplicas,
    /// `follower.replication.throttled.replicas`.
    pub follower_throttled_replicas: ThrottledReplicas,
    pub unclean_leader_election_enable: bool,
}

impl Default for TopicConfig {
    /// Apache's defaults.
    fn default() -> Self {
        defaults(&Settings::default())
    }
}

impl BrokerConfig {
    /// Validates a topic's overrides, and lays them over this node's defaults.
    pub fn topic_config(&self, overrides: &BTreeMap<String, String>) -> Result<TopicConfig, ConfigError> {
        let values = self.topic_values(overrides)?;
        values.check_together()?;
        Ok(values.typed())
    }

    /// As [`topic_config`](Self::topic_config), for overrides that were accepted under what may be other defaults.
    pub fn stored_topic_config(&self, overrides: &BTreeMap<String, String>) -> Result<TopicConfig, ConfigError> {
        self.topic_values(overrides).map(|values| values.typed())
    }

    fn topic_values(&self, overrides: &BTreeMap<String, String>) -> Result<TopicValues, ConfigError> {
        let mut values = TopicValues::inherited(&self.settings);
        for (name, text) in overrides {
            let key = find_key(name)?;
            let value = canonical(key, text).map_err(|cause| refusal(name, text, &cause))?;
            values.0.insert(key.name, value);
        }
        Ok(values)
    }

    /// The value of a topic key for a topic that does not set it. APPEND and SUBTRACT start from this.
    pub fn topic_default(&self, name: &str) -> Option<String> {
        self.settings.topic_default(table::find(Scope::Topic, name)?)
    }
}

/// The type of a topic key, or the refusal of a name that is not one.
pub fn topic_key_type(name: &str) -> Result<ConfigType, ConfigError> {
    find_key(name).map(|key| key.config_type)
}

/// The overrides that are stored but have no effect, each with the reason, for a warning.
pub fn unsupported_topic_overrides(overrides: &BTreeMap<String, String>) -> Vec<(&'static str, &'static str)> {
    let unsupported = |name: &String| {
        let key = table::find(Scope::Topic, name)?;
        Some((key.name, key.unsupported?))
    };
    overrides.keys().filter_map(unsupported).collect()
}

fn find_key(name: &str) -> Result<&'static Key, ConfigError> {
    table::find(Scope::Topic, name).ok_or_else(|| {
        // Tools and scripts look for Apache's opening words.
        let mut message = format!("Unknown topic config name: {}", shortened(name));
        if let Some(real) = table::heir(name).map(|key| key.name).or_else(|| table::nearest(Scope::Topic, name)) {
            message += &format!(". The nearest topic setting is {real}");
        }
        ConfigError { key: name.to_owned(), message }
    })
}

fn refusal(name: &str, value: &str, cause: &str) -> ConfigError {
    ConfigError { key: name.to_owned(), message: quote(name, value, cause) }
}

/// The canonical value of each topic key that has one.
struct TopicValues(BTreeMap<&'static str, String>);

impl TopicValues {
    fn inherited(settings: &Settings) -> Self {
        Self(
            table::keys(Scope::Topic).iter().filter_map(|key| Some((key.name, settings.topic_default(key)?))).collect(),
        )
    }

    fn get<T: FromStr>(&self, name: &str) -> T {
        typed(name, &self.0[name])
    }

    /// A limit that the largest number turns off.
    fn limit<T: FromStr>(&self, name: &str) -> Option<T> {
        (self.get::<i64>(name) != i64::MAX).then(|| self.get(name))
    }

    /// A limit that a negative number turns off.
    fn retention<T: FromStr>(&self, name: &str) -> Option<T> {
        (self.get::<i64>(name) >= 0).then(|| self.get(name))
    }

    /// The rules that involve more than one key.
    fn check_together(&self) -> Result<(), ConfigError> {
        let refuse = |name: &str, cause: &str| Err(refusal(name, &self.0[name], cause));
        let max_lag_ms: i64 = self.get("max.compaction.lag.ms");
        if self.get::<i64>("min.compaction.lag.ms") > max_lag_ms {
            return refuse("min.compaction.lag.ms", &format!("is above max.compaction.lag.ms, which is {max_lag_ms}"));
        }
        if self.get("remote.storage.enable") {
            return refuse("remote.storage.enable", "needs tiered storage, which this broker does not have");
        }
        Ok(())
    }

    fn typed(&self) -> TopicConfig {
        let policy = &self.0["cleanup.policy"];
        let segment_key =
            if self.0.contains_key("internal.segment.bytes") { "internal.segment.bytes" } else { "segment.bytes" };
        TopicConfig {
            cleanup_policy: CleanupPolicy { delete: policy.contains("delete"), compact: policy.contains("compact") },
            compression_type: match self.0["compression.type"].as_str() {
                "uncompressed" => CompressionType::Uncompressed,
                "gzip" => CompressionType::Gzip,
                "snappy" => CompressionType::Snappy,
                "lz4" => CompressionType::Lz4,
                "zstd" => CompressionType::Zstd,
                _ => CompressionType::Producer,
            },
            message_timestamp_type: match self.0["message.timestamp.type"].as_str() {
                "LogAppendTime" => TimestampType::LogAppendTime,
                _ => TimestampType::CreateTime,
            },
            segment_bytes: self.get(segment_key),
            compression_gzip_level: self.get("compression.gzip.level"),
            compression_zstd_level: self.get("compression.zstd.level"),
            max_message_bytes: self.get("max.message.bytes"),
            max_decompressed_message_bytes: self.get("max.decompressed.message.bytes"),
            message_timestamp_before_max_ms: self.limit("message.timestamp.before.max.ms"),
            message_timestamp_after_max_ms: self.limit("message.timestamp.after.max.ms"),
            segment_ms: self.get("segment.ms"),
            segment_jitter_ms: self.get("segment.jitter.ms"),
            segment_index_bytes: self.get("segment.index.bytes"),
            index_interval_bytes: self.get("index.interval.bytes"),
            flush_messages: self.limit("flush.messages"),
            flush_ms: self.limit("flush.ms"),
            retention_ms: self.retention("retention.ms"),
            retention_bytes: self.retention("retention.bytes"),
            delete_retention_ms: self.get("delete.retention.ms"),
            min_compaction_lag_ms: self.get("min.compaction.lag.ms"),
            max_compaction_lag_ms: self.limit("max.compaction.lag.ms"),
            min_cleanable_dirty_ratio: self.get("min.cleanable.dirty.ratio"),
            min_insync_replicas: self.get("min.insync.replicas"),
            leader_throttled_replicas: ThrottledReplicas::parse(&self.0["leader.replication.throttled.replicas"]),
            follower_throttled_replicas: ThrottledReplicas::parse(&self.0["follower.replication.throttled.replicas"]),
            unclean_leader_election_enable: self.get("unclean.leader.election.enable"),
        }
    }
}

/// The settings of a topic that overrides nothing, once the node's own have been checked.
pub(super) fn defaults(settings: &Settings) -> TopicConfig {
    TopicValues::inherited(settings).typed()
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    pub fn overrides(pairs: &[(&str, &str)]) -> BTreeMap<String, String> {
        pairs.iter().map(|&(key, value)| (key.to_owned(), value.to_owned())).collect()
    }

    #[test]
    fn a_broker_that_sets_nothing_gives_each_topic_key_its_own_default() {
        for key in table::keys(Scope::Topic) {
            assert_eq!(Settings::default().topic_default(key).as_deref(), key.default, "{}", key.name);
        }
        let config = TopicConfig::default();
        assert_eq!((config.retention_ms, config.retention_bytes, config.flush_ms), (Some(604_800_000), None, None));
    }

    #[test]
    fn an_override_wins_over_the_brokers_default() {
        let broker = BrokerConfig::from_pairs(&[("log.retention.hours", "2"), ("log.roll.hours", "1")]).unwrap();
        assert_eq!(broker.topic_defaults.retention_ms, Some(7_200_000));

        let topic = broker.topic_config(&overrides(&[("retention.ms", "-1"), ("cleanup.policy", "compact")])).unwrap();
        assert_eq!((topic.retention_ms, topic.segment_ms), (None, 3_600_000));
        assert_eq!(topic.cleanup_policy, CleanupPolicy { delete: false, compact: true });
    }

    #[test]
    fn a_refusal_names_the_key() {
        let broker = BrokerConfig::from_pairs(&[("log.cleaner.max.compaction.lag.ms", "10")]).unwrap();
        for (key, value, words) in [
            ("log.retention.hours", "1", "nearest topic setting is retention.ms"),
            ("segment.ms", "0", "at least 1"),
            ("min.compaction.lag.ms", "11", "above max.compaction.lag.ms"),
            ("remote.storage.enable", "true", "tiered storage"),
        ] {
            let error = broker.topic_config(&overrides(&[(key, value)])).unwrap_err();
            assert_eq!(error.key, key);
            assert!(error.message.contains(key) && error.message.contains(words), "{error}");
        }
    }

    #[test]
    fn every_extreme_that_validates_can_be_typed() {
        let broker = BrokerConfig::default();
        for key in table::keys(Scope::Topic) {
            for number in [i64::MIN, i32::MIN.into(), -2, -1, 0, i32::MAX.into(), i64::MAX] {
                if let Err(error) = broker.topic_config(&overrides(&[(key.name, &number.to_string())])) {
                    assert_eq!(error.key, key.name);
                }
            }
        }
    }

    #[test]
    fn overrides_without_effect_are_listed() {
        let found = unsupported_topic_overrides(&overrides(&[("retention.ms", "1"), ("local.retention.ms", "1")]));
        assert_eq!(found, [("local.retention.ms", "Ringway has no tiered storage")]);
    }
}
