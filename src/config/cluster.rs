//! The settings that concern other nodes, typed.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::listeners::{inter_broker_name, parse_address};
use super::{Listener, Problem, Settings};
use crate::types::NodeId;

pub(super) const VOTERS: &str = "controller.quorum.voters";
pub(super) const BOOTSTRAP_SERVERS: &str = "controller.quorum.bootstrap.servers";
pub(super) const ROLES: &str = "process.roles";

/// Where a controller listens for other nodes.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Address {
    /// A name or an address, without brackets.
    pub host: String,
    pub port: u16,
}

impl fmt::Display for Address {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') { write!(formatter, "[{host}]:{port}") } else { write!(formatter, "{host}:{port}") }
    }
}

/// One of the controllers that found the cluster.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Founder {
    /// `None` for a bootstrap server, which is listed without one.
    pub node: Option<NodeId>,
    pub address: Address,
}

/// This node's part in the cluster. A field is named after its key, unless its comment names another.
#[derive(Clone, Debug)]
pub struct ClusterConfig {
    /// Whether `process.roles` has `broker`.
    pub is_broker: bool,
    /// Whether `process.roles` has `controller`.
    pub is_controller: bool,
    /// `controller.quorum.voters`, or else `controller.quorum.bootstrap.servers`. Empty for a node on its own.
    pub founders: Vec<Founder>,
    /// The first of `controller.listener.names`, in upper case.
    pub listener_name: String,
    /// `controller.quorum.fetch.timeout.ms`.
    pub quorum_fetch_timeout_ms: u64,
    /// `controller.quorum.election.timeout.ms`.
    pub quorum_election_timeout_ms: u64,
    pub broker_heartbeat_interval_ms: u64,
    pub broker_session_timeout_ms: u64,
    pub controlled_shutdown_enable: bool,
    /// `leader.imbalance.check.interval.seconds`. `None` without `auto.leader.rebalance.enable`.
    pub leader_rebalance_interval_ms: Option<u64>,
}

/// How this node copies partitions from their leaders. A field is named after its key, less `replica.`.
#[derive(Clone, Debug)]
pub struct ReplicationConfig {
    /// The listener that other brokers use, in upper case.
    pub listener: String,
    /// `num.replica.fetchers`.
    pub fetchers: usize,
    /// `ringway.fetcher.shards`.
    pub fetcher_shards: usize,
    pub fetch_max_bytes: usize,
    pub fetch_min_bytes: usize,
    pub fetch_response_max_bytes: usize,
    pub fetch_wait_max_ms: u64,
    pub fetch_backoff_ms: u64,
    pub lag_time_max_ms: u64,
    pub socket_timeout_ms: u64,
    /// `None` leaves the size to the kernel.
    pub socket_receive_buffer_bytes: Option<usize>,
    /// `socket.connection.setup.timeout.ms`.
    pub connection_setup_timeout_ms: u64,
    pub high_watermark_checkpoint_interval_ms: u64,
    /// Whether `replica.selector.class` is Apache's rack-aware one.
    pub is_rack_aware: bool,
    /// `leader.replication.throttled.rate`, in bytes per second.
    pub leader_throttled_rate: Option<u64>,
    /// `follower.replication.throttled.rate`, likewise.
    pub follower_throttled_rate: Option<u64>,
}

impl ClusterConfig {
    /// Whether the settings make this node the only voter, so that it waits for no other.
    pub fn is_alone(&self, node: NodeId) -> bool {
        self.is_controller && self.founders.iter().all(|founder| founder.node == Some(node))
    }

    pub(super) fn build(settings: &Settings) -> Result<Self, Problem> {
        let rebalance_interval_ms =
            at_least(settings, "leader.imbalance.check.interval.seconds", 1).saturating_mul(1000);
        Ok(Self {
            is_broker: has_role(settings, "broker"),
            is_controller: has_role(settings, "controller"),
            founders: founders(settings)?,
            listener_name: settings.list("controller.listener.names").next().unwrap_or_default().to_ascii_uppercase(),
            quorum_fetch_timeout_ms: at_least(settings, "controller.quorum.fetch.timeout.ms", 1),
            quorum_election_timeout_ms: at_least(settings, "controller.quorum.election.timeout.ms", 1),
            broker_heartbeat_interval_ms: at_least(settings, "broker.heartbeat.interval.ms", 1),
            broker_session_timeout_ms: at_least(settings, "broker.session.timeout.ms", 1),
            controlled_shutdown_enable: settings.get("controlled.shutdown.enable"),
            leader_rebalance_interval_ms: settings
                .get::<bool>("auto.leader.rebalance.enable")
                .then_some(rebalance_interval_ms),
        })
    }
}

impl ReplicationConfig {
    /// How many of `shards` have connections and partitions. The rest, which come last, only fetch from leaders.
    pub fn serving_shards(&self, shards: usize) -> usize {
        shards.saturating_sub(self.fetcher_shards).max(1)
    }

    pub(super) fn build(settings: &Settings, listeners: &[Listener]) -> Self {
        Self {
            listener: inter_broker_name(settings, listeners),
            fetchers: settings.get("num.replica.fetchers"),
            fetcher_shards: settings.get("ringway.fetcher.shards"),
            fetch_max_bytes: settings.get("replica.fetch.max.bytes"),
            fetch_min_bytes: at_least(settings, "replica.fetch.min.bytes", 0) as usize,
            fetch_response_max_bytes: settings.get("replica.fetch.response.max.bytes"),
            fetch_wait_max_ms: at_least(settings, "replica.fetch.wait.max.ms", 0),
            fetch_backoff_ms: settings.get("replica.fetch.backoff.ms"),
            lag_time_max_ms: at_least(settings, "replica.lag.time.max.ms", 1),
            socket_timeout_ms: at_least(settings, "replica.socket.timeout.ms", 1),
            socket_receive_buffer_bytes: Some(at_least(settings, "replica.socket.receive.buffer.bytes", 0) as usize)
                .filter(|size_bytes| *size_bytes > 0),
            connection_setup_timeout_ms: at_least(settings, "socket.connection.setup.timeout.ms", 1),
            is_rack_aware: settings.non_empty("replica.selector.class").is_some(),
            leader_throttled_rate: settings.optional("leader.replication.throttled.rate"),
            follower_throttled_rate: settings.optional("follower.replication.throttled.rate"),
            high_watermark_checkpoint_interval_ms: at_least(
                settings,
                "replica.high.watermark.checkpoint.interval.ms",
                1,
            ),
        }
    }
}

pub(super) fn has_role(settings: &Settings, role: &str) -> bool {
    settings.list(ROLES).any(|listed| listed == role)
}

/// Reads a key for which Apache accepts negative numbers, though they mean nothing.
fn at_least(settings: &Settings, name: &str, least: i64) -> u64 {
    settings.get::<i64>(name).max(least).cast_unsigned()
}

fn founders(settings: &Settings) -> Result<Vec<Founder>, Problem> {
    let address = |text: &str| {
        let (host, port) = parse_address(text).filter(|(host, _)| !host.is_empty())?;
        Some(Address { host: host.to_owned(), port })
    };
    let voter = |text: &str| {
        let (id, rest) = text.split_once('@')?;
        Some(Founder { node: Some(NodeId::from_wire(id.parse().ok()?)?), address: address(rest)? })
    };
    let server = |text: &str| Some(Founder { node: None, address: address(text)? });

    let Some(voters) = settings.list(VOTERS).map(voter).collect::<Option<Vec<_>>>() else {
        return Err(settings.problem(VOTERS, "is not a list of id@host:port").suggest(VOTERS, "1@localhost:9093"));
    };
    let Some(servers) = settings.list(BOOTSTRAP_SERVERS).map(server).collect::<Option<Vec<_>>>() else {
        let problem = settings.problem(BOOTSTRAP_SERVERS, "is not a list of host:port");
        return Err(problem.suggest(BOOTSTRAP_SERVERS, "localhost:9093"));
    };
    Ok(if voters.is_empty() { servers } else { voters })
}
