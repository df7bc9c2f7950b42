//! The settings of consumer groups and their offsets, typed.

use super::{Problems, Settings};

const ASSIGNORS: &str = "group.consumer.assignors";
const PROTOCOLS: &str = "group.coordinator.rebalance.protocols";

/// A way for the broker to share out partitions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Assignor {
    Uniform,
    Range,
}

impl Assignor {
    pub fn name(self) -> &'static str {
        match self {
            Self::Uniform => "uniform",
            Self::Range => "range",
        }
    }

    /// Apache also takes the names of its classes.
    fn parse(text: &str) -> Option<Self> {
        match text {
            "uniform" | "org.apache.kafka.coordinator.group.assignor.UniformAssignor" => Some(Self::Uniform),
            "range" | "org.apache.kafka.coordinator.group.assignor.RangeAssignor" => Some(Self::Range),
            _ => None,
        }
    }
}

/// A field is named after its key, less any `group.`, unless its comment names another.
#[derive(Clone, Debug)]
pub struct GroupConfig {
    pub initial_rebalance_delay_ms: i32,
    pub min_session_timeout_ms: i32,
    pub max_session_timeout_ms: i32,
    pub max_size: usize,

    /// Whether `group.coordinator.rebalance.protocols` lists `consumer`.
    pub serves_consumer_protocol: bool,
    /// Never empty. The first is the default.
    pub consumer_assignors: Vec<Assignor>,
    pub consumer_assignment_interval_ms: i32,
    pub consumer_heartbeat_interval_ms: i32,
    pub consumer_session_timeout_ms: i32,
    pub consumer_max_size: usize,
    /// Whether `group.consumer.migration.policy` lets a live classic group become a consumer group.
    pub allows_upgrade: bool,
    /// Whether it lets a live consumer group become a classic group.
    pub allows_downgrade: bool,

    pub offset_metadata_max_bytes: usize,
    pub offsets_commit_timeout_ms: u64,
    /// `offsets.retention.minutes`.
    pub offsets_retention_ms: i64,
    pub offsets_retention_check_interval_ms: u64,
    pub offsets_topic_num_partitions: i32,
    pub offsets_topic_replication_factor: i16,
    pub offsets_topic_segment_bytes: i32,
    /// `ringway.group.memory.bytes`.
    pub memory_bytes: usize,
}

impl GroupConfig {
    /// `settings` must have passed [`check`].
    pub(super) fn new(settings: &Settings) -> Self {
        let policy = settings.text("group.consumer.migration.policy").unwrap_or_default().to_ascii_lowercase();
        Self {
            initial_rebalance_delay_ms: settings.get("group.initial.rebalance.delay.ms"),
            min_session_timeout_ms: settings.get("group.min.session.timeout.ms"),
            max_session_timeout_ms: settings.get("group.max.session.timeout.ms"),
            max_size: settings.get("group.max.size"),
            serves_consumer_protocol: settings.list(PROTOCOLS).any(|name| name == "consumer"),
            offsets_commit_timeout_ms: settings.get("offsets.commit.timeout.ms"),
            consumer_assignors: settings.list(ASSIGNORS).filter_map(Assignor::parse).collect(),
            consumer_assignment_interval_ms: settings.get("group.consumer.assignment.interval.ms"),
            consumer_heartbeat_interval_ms: settings.get("group.consumer.heartbeat.interval.ms"),
            consumer_session_timeout_ms: settings.get("group.consumer.session.timeout.ms"),
            consumer_max_size: settings.get("group.consumer.max.size"),
            allows_upgrade: matches!(&*policy, "upgrade" | "bidirectional"),
            allows_downgrade: matches!(&*policy, "downgrade" | "bidirectional"),
            offset_metadata_max_bytes: settings.get::<i32>("offset.metadata.max.bytes").try_into().unwrap_or(0),
            offsets_retention_ms: settings.get::<i64>("offsets.retention.minutes") * 60_000,
            offsets_retention_check_interval_ms: settings.get("offsets.retention.check.interval.ms"),
            offsets_topic_num_partitions: settings.get("offsets.topic.num.partitions"),
            offsets_topic_replication_factor: settings.get("offsets.topic.replication.factor"),
            offsets_topic_segment_bytes: settings.get("offsets.topic.segment.bytes"),
            memory_bytes: settings.get("ringway.group.memory.bytes"),
        }
    }
}

/// The rules that span several keys, which are Apache's.
pub(super) fn check(settings: &Settings, problems: &mut Problems) {
    let value = |name: &str| settings.get::<i32>(name);
    for tail in ["assignment.interval.ms", "heartbeat.interval.ms", "session.timeout.ms"] {
        let [name, min, max] = ["", "min.", "max."].map(|bound| format!("group.consumer.{bound}{tail}"));
        if !(value(&min)..=value(&max)).contains(&value(&name)) {
            let cause = format!("is not between {min}, {}, and {max}, {}", value(&min), value(&max));
            problems.errors.push(settings.problem(&name, &cause));
        }
    }
    let (heartbeat, session) = ("group.consumer.heartbeat.interval.ms", "group.consumer.session.timeout.ms");
    if value(heartbeat) >= value(session) {
        problems.errors.push(settings.problem(heartbeat, &format!("is not below {session}, {}", value(session))));
    }
    if !settings.list(PROTOCOLS).any(|name| name == "classic") {
        problems.errors.push(settings.problem(PROTOCOLS, "must list classic").suggest(PROTOCOLS, "classic,consumer"));
    }
    if settings.list(ASSIGNORS).next().is_none() || settings.list(ASSIGNORS).any(|name| Assignor::parse(name).is_none())
    {
        let problem = settings.problem(ASSIGNORS, "must list uniform, range or both: Ringway cannot load Java classes");
        problems.errors.push(problem.suggest(ASSIGNORS, "uniform,range"));
    }
}

#[cfg(test)]
mod tests {
    use crate::config::BrokerConfig;

    #[test]
    fn timers_outside_their_bounds_and_unusable_lists_are_refused() {
        for (key, value) in [
            ("group.consumer.heartbeat.interval.ms", "100"),
            ("group.consumer.session.timeout.ms", "60001"),
            ("group.consumer.assignors", "uniform,com.example.Assignor"),
            ("group.coordinator.rebalance.protocols", "consumer"),
        ] {
            assert_eq!(BrokerConfig::from_pairs(&[(key, value)]).unwrap_err().errors[0].key, key);
        }
    }

    #[test]
    fn a_segment_size_that_no_topic_may_have_is_refused_at_the_start() {
        for key in ["log.segment.bytes", "offsets.topic.segment.bytes", "transaction.state.log.segment.bytes"] {
            assert_eq!(BrokerConfig::from_pairs(&[(key, "1048575")]).unwrap_err().errors[0].key, key);
            assert!(BrokerConfig::from_pairs(&[(key, "1048576")]).is_ok());
        }
    }
}
