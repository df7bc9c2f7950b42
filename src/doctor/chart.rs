//! All that the rules know of one node. It travels as JSON, so a reader skips the fields that it does not know.
//!
//! Its size does not grow with the number of partitions, groups or clients: lists keep the most telling few.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::Clients;
use crate::group::Signs;
use crate::metrics::figures::NodeFigures;
use crate::types::NodeId;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Chart {
    pub cluster_id: String,
    /// Without its topics and groups.
    pub figures: NodeFigures,
    pub setup: Setup,
    pub holdings: Holdings,
    /// How many partitions the topics of each shard's busiest partitions have.
    pub widths: BTreeMap<String, usize>,
    /// The logs that grow fastest.
    pub growth: Vec<Growth>,
    /// For each folder, the largest topic that retention applies to.
    pub largest: Vec<Option<Growth>>,
    /// Of the whole cluster: the brokers that have replicas out of sync.
    pub gaps: Vec<Gap>,
    /// Of the whole cluster, each with the number of topics that it stands for.
    pub flushed: (Vec<TopicNote>, usize),
    pub lone_acks: (Vec<TopicNote>, usize),
    pub unclean: (Vec<TopicNote>, usize),
    /// The first few of this node's damaged segments.
    pub damage: Vec<DamageNote>,
    pub clients: Clients,
    /// The groups that this node coordinates, if they show any.
    pub groups: Vec<Signs>,
    /// Of the group that was asked about, oldest first. `None` if this node does not have it.
    pub history: Option<Vec<Happening>>,
}

/// The node's settings, and what its machine allows.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Setup {
    /// The cores that the process may use, and the shards that have connections and partitions.
    pub cores: usize,
    pub serving_shards: usize,
    /// `num.io.threads` and `num.network.threads`, if their sum decides the number of shards.
    pub capping_threads: Option<(usize, usize)>,
    /// Whether `ringway.shards` or `ringway.cpus` does.
    pub capping_key: Option<String>,
    pub machine_memory_bytes: u64,
    pub descriptors_max: u64,
    pub open_segments_max: usize,
    pub recovery_threads: usize,
    pub retention_check_ms: u64,
    pub creates_topics: bool,
    /// `log.flush.*`, where set: each key, its value, and where it was set.
    pub flush_settings: Vec<(String, String, Scope)>,
    /// Each listener's name, and the address that it advertises.
    pub advertised: Vec<(String, String)>,
    pub expiries: Vec<Expiry>,
    pub send_buffer: Buffer,
    pub receive_buffer: Buffer,
    pub fetchers: usize,
    pub fetch_max_bytes: usize,
    pub fetch_response_max_bytes: usize,
}

/// The certificate that ends first, of those in one store that a listener depends on.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Expiry {
    pub listener: String,
    pub subject: String,
    /// Negative once it has ended.
    pub left_ms: i64,
    /// The key that gives the store, as it was written.
    pub setting: String,
    /// `None` if the setting holds the certificate itself.
    pub path: Option<String>,
}

/// Where a broker setting was made.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Scope {
    Start,
    Node,
    Cluster,
}

/// What bounds the sockets' buffers in one direction.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Buffer {
    /// `socket.*.buffer.bytes`, unless it is -1.
    pub fixed_bytes: Option<u64>,
    /// The three numbers of `net.ipv4.tcp_*mem`. The kernel tunes a buffer up to the last.
    pub tuned_bytes: Option<[u64; 3]>,
}

/// This node's replicas.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Holdings {
    pub replicas: usize,
    /// Those that have records, and so files.
    pub stored: usize,
    /// About how much a start after a crash would have to verify.
    pub unsynced_bytes: u64,
}

/// One topic's logs in one folder.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Growth {
    pub topic: String,
    pub folder: usize,
    pub partitions: usize,
    pub size_bytes: u64,
    pub bytes_per_second: f64,
    /// How much of it was written since the node started.
    pub written_bytes: u64,
    pub retention_ms: Option<i64>,
    pub retention_bytes: Option<u64>,
    pub segment_bytes: u64,
}

/// A segment that cannot be read back.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct DamageNote {
    pub topic: String,
    pub partition: i32,
    pub path: String,
    /// The first offset that is in doubt, and the one after the segment.
    pub offsets: (i64, i64),
    pub cause: String,
    pub is_replicated: bool,
    /// Why the last repair failed.
    pub obstacle: Option<String>,
}

/// The replicas of one broker that are out of sync. Those that a reassignment is adding do not count.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Gap {
    pub node: NodeId,
    pub is_down: bool,
    pub partitions: usize,
    pub examples: Vec<String>,
    /// How many of them each broker leads.
    pub leaders: BTreeMap<NodeId, usize>,
    pub leaderless: usize,
    /// Those that have a leader, and refuse `acks=all`.
    pub under_min_isr: usize,
    pub in_failed_folder: usize,
    pub throttle: Option<Throttle>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Throttle {
    pub key: String,
    /// The broker that applies it.
    pub node: NodeId,
    pub bytes_per_second: u64,
    pub scope: Scope,
}

/// A topic with a setting that deserves a finding.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct TopicNote {
    pub name: String,
    pub replication_factor: usize,
    /// Its own `flush.messages` and `flush.ms`.
    pub flush_overrides: Vec<(String, String)>,
    /// On this node, since it started.
    pub flushes: u64,
    pub flush_us: u64,
}

/// One line of a group's history.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Happening {
    pub wall_ms: i64,
    pub event: String,
}
