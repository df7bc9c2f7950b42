//! What a node knows of itself at one moment, as plain data. `Shard::figures` gathers it.
//!
//! - A count or a sum runs from the start of the process.
//! - A rate or a share covers the *window*: the last 5 to 10 seconds. A share lies between 0 and 1.
//! - Group ids come from clients. Whoever shows one must escape it.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::metadata::Partition;
use crate::types::NodeId;

/// The quantiles of a [`Timing`], each with the label that the JMX exporter gives it.
pub const QUANTILES: [(f64, &str); 6] =
    [(0.5, "0.50"), (0.75, "0.75"), (0.95, "0.95"), (0.98, "0.98"), (0.99, "0.99"), (0.999, "0.999")];

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct NodeFigures {
    pub node: NodeId,
    pub wall_ms: i64,
    /// Since the shards started.
    pub uptime_ms: u64,
    /// What the rates and shares cover. It is under 5 seconds only just after the start.
    pub window_ms: u64,
    pub shards: Vec<ShardFigures>,
    /// The kinds that have been received, by API key.
    pub requests: Vec<RequestFigures>,
    /// Every topic of the cluster, by name.
    pub topics: Vec<TopicFigures>,
    /// Over all topics, those since deleted included.
    pub traffic: Traffic,
    /// Every sync of a segment, whether forced or at a roll.
    pub flush: Timing,
    /// In the order of `log.dirs`.
    pub folders: Vec<FolderFigures>,
    /// The share of time in which produces were not read, because too many dirty pages waited for a disk.
    pub paused_share: f64,
    pub paused_ms: u64,
    /// The shares of `ringway.memory.bytes`.
    pub memory: Vec<MemoryFigures>,
    pub replication: ReplicationFigures,
    pub cluster: ClusterFigures,
    /// The groups that this node coordinates.
    pub groups: Vec<GroupFigures>,
    /// Whether there were more groups or offsets than one gathering takes.
    pub are_groups_cut: bool,
}

/// What a shard can be busy with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Phase {
    /// Reading requests from sockets, and sending replies and records.
    Network,
    /// Decoding produces and checking their batches, which includes inflating and recompressing.
    Check,
    /// Giving batches their offsets.
    Append,
    /// Writing batches to segments.
    Write,
    /// Finding the records for fetches.
    Fetch,
    /// Copying from leaders.
    Replicate,
    /// Every other request, and the coordinators.
    Handle,
    /// The event loop itself, timers and upkeep.
    Loop,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ShardFigures {
    /// The share of wall time in which it had nothing to do.
    pub idle_share: f64,
    /// The same for each of the last 60 seconds, or as many as there were, oldest first.
    pub idle_history: Vec<f32>,
    /// The share of wall time in which it was on a CPU. Far less than it was busy means that it waited for one.
    pub cpu_share: f64,
    pub cpu_us: u64,
    /// One for each of [`Phase::ALL`].
    pub phases: Vec<PhaseFigures>,
    /// How long work that was ready waited for the shard, on average. A timer samples that once a second.
    pub delay_us: u64,
    pub connections: usize,
    pub partitions: usize,
    pub leaders: usize,
    /// Messages from other shards that it has not run yet.
    pub request_queue: usize,
    /// Replies that are not yet wholly with the kernel.
    pub response_queue: usize,
    /// Batches that wait for replicas.
    pub produce_purgatory: usize,
    /// Fetches that wait for records.
    pub fetch_purgatory: usize,
    /// Up to 5 of its partitions, by the work that they brought, the most first.
    pub busiest: Vec<BusyPartition>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct PhaseFigures {
    pub phase: Phase,
    /// Of wall time. The phases and the idle share add up to 1.
    pub share: f64,
    pub busy_us: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct BusyPartition {
    pub topic: Arc<str>,
    pub index: i32,
    pub rates: Rates,
    /// Of the work that all the partitions of its shard brought.
    pub share: f64,
}

/// Per second, over the window.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Rates {
    /// From producers or from a leader: what the log grows by.
    pub bytes_in: f64,
    /// Read for consumers or for followers.
    pub bytes_out: f64,
    /// From producers.
    pub batches_in: f64,
    pub messages_in: f64,
}

/// Durations. The count and the sum run from the start; the rest covers the last 30 to 60 seconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Timing {
    pub count: u64,
    pub sum_us: u64,
    pub mean_us: u64,
    /// One for each of [`QUANTILES`].
    pub quantiles_us: [u64; 6],
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RequestFigures {
    /// Apache's name. A fetch is a `FetchConsumer` or a `FetchFollower`, and counts as a `Fetch` as well.
    pub name: String,
    /// How many arrived, by version.
    pub versions: Vec<(i16, u64)>,
    pub per_second: f64,
    /// Read, and not yet answered.
    pub in_flight: usize,
    /// How often each error code was answered, 0 included. Each partition of a reply counts.
    pub errors: Vec<(i16, u64)>,
    /// From being read until being handled, and the way to the shard that owns a partition.
    pub queue: Timing,
    pub local: Timing,
    /// Waiting for replicas, records, a coordinator or the controller.
    pub remote: Timing,
    /// From the answer being known until its turn on the connection.
    pub response_queue: Timing,
    pub send: Timing,
    pub total: Timing,
    /// As `total`, but over the window.
    pub recent: Timing,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TopicFigures {
    pub name: Arc<str>,
    pub is_internal: bool,
    /// In the whole cluster.
    pub partition_count: usize,
    pub replication_factor: usize,
    pub traffic: Traffic,
    /// The sum over `partitions`.
    pub rates: Rates,
    /// This node's replicas, by index.
    pub partitions: Vec<PartitionFigures>,
}

/// What this node has done for a topic.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Traffic {
    pub bytes_in: u64,
    pub messages_in: u64,
    /// To consumers.
    pub bytes_out: u64,
    pub replication_bytes_in: u64,
    pub replication_bytes_out: u64,
    /// These four count each partition of a request. The first and the third include those that failed.
    pub produces: u64,
    pub failed_produces: u64,
    pub fetches: u64,
    pub failed_fetches: u64,
    /// The syncs that `flush.messages` or `flush.ms` asked for, and their time.
    pub forced_flushes: u64,
    pub forced_flush_us: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PartitionFigures {
    pub index: i32,
    pub shard: usize,
    /// An index into `folders`.
    pub folder: usize,
    pub leader: Option<NodeId>,
    pub is_leader: bool,
    /// How many replicas there are, how many are in sync, and how many `acks=all` needs.
    pub replicas: usize,
    pub in_sync: usize,
    pub in_sync_min: usize,
    pub out_of_sync: Vec<NodeId>,
    /// Whether fewer are in sync than the replication factor, which leaves out those that a reassignment adds.
    pub is_under_replicated: bool,
    pub size_bytes: u64,
    pub start_offset: i64,
    pub high_watermark: i64,
    pub end_offset: i64,
    /// On a follower, how many committed records its leader had beyond its end, when it last answered.
    pub lag: u64,
    pub rates: Rates,
    #[serde(default)]
    pub damaged_segments: usize,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct FolderFigures {
    pub path: String,
    pub is_offline: bool,
    /// Of its filesystem. Produces are refused while less than the reserve is free.
    pub total_bytes: u64,
    pub free_bytes: u64,
    pub reserve_bytes: u64,
    /// Of its logs.
    pub size_bytes: u64,
    /// What its logs grow by, before retention.
    pub bytes_in_per_second: f64,
    /// How many direct writes and forced syncs were under way, on average, and how long each took.
    pub waiting_writes: f64,
    pub write_wait_us: u64,
    pub damaged_segments: usize,
    /// Since the node started.
    pub repaired_segments: u64,
    pub scrubbed_bytes: u64,
    /// `None` on a filesystem that names no block device, such as tmpfs, overlayfs or NFS.
    pub device: Option<DeviceFigures>,
}

/// The kernel's figures for a block device, which include other programs' I/O.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct DeviceFigures {
    pub name: String,
    /// The share of time in which it had I/O in flight.
    pub utilisation: f64,
    pub busy_ms: u64,
    /// How many I/Os were in flight or queued, on average.
    pub queue_depth: f64,
    pub read_bytes_per_second: f64,
    pub written_bytes_per_second: f64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct MemoryFigures {
    pub share: String,
    pub used_bytes: usize,
    pub limit_bytes: usize,
    /// Whether something had to wait for it in the last second.
    pub is_short: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ReplicationFigures {
    /// This node's replicas, and those of them whose folder has failed.
    pub partitions: usize,
    pub offline_replicas: usize,
    /// These five count the partitions that this node leads.
    pub leaders: usize,
    pub under_replicated: usize,
    pub under_min_isr: usize,
    pub at_min_isr: usize,
    pub reassigning: usize,
    pub isr_shrinks: u64,
    pub isr_expands: u64,
    /// The largest `lag` among the partitions that it follows.
    pub max_lag: u64,
    pub fetchers: Vec<FetcherFigures>,
}

/// One stream of fetches from a leader.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct FetcherFigures {
    pub leader: NodeId,
    pub shard: usize,
    pub partitions: usize,
    /// Whether its last fetch failed.
    pub is_failing: bool,
    pub fetches_per_second: f64,
    pub bytes_per_second: f64,
    /// The share of its fetches that left committed records behind, for a limit on their size.
    pub full_share: f64,
}

/// The whole cluster, as this node's metadata has it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ClusterFigures {
    pub is_active_controller: bool,
    pub active_brokers: Vec<NodeId>,
    pub fenced_brokers: Vec<NodeId>,
    pub topics: usize,
    pub partitions: usize,
    /// Those without a leader.
    pub offline_partitions: usize,
    /// Those that their first replica does not lead.
    pub imbalanced_partitions: usize,
    /// Those that this node has made as the active controller.
    pub unclean_elections: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct GroupFigures {
    pub id: String,
    /// As ListGroups names it.
    pub state: String,
    pub members: usize,
    /// The sum of the lags that are known.
    pub lag: u64,
    /// By topic and index.
    pub offsets: Vec<OffsetFigures>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct OffsetFigures {
    pub topic: Arc<str>,
    pub index: i32,
    pub committed: i64,
    /// How far the high watermark is ahead. `None` if the partition's leader did not say.
    pub lag: Option<u64>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct ProcessFigures {
    pub cpu_us: u64,
    pub resident_bytes: u64,
    pub descriptors: usize,
    pub descriptors_max: u64,
    pub started_wall_ms: i64,
}

impl NodeFigures {
    /// The mean over the shards.
    pub fn idle_share(&self) -> f64 {
        self.shards.iter().map(|shard| shard.idle_share).sum::<f64>() / self.shards.len().max(1) as f64
    }

    pub fn request(&self, name: &str) -> Option<&RequestFigures> {
        self.requests.iter().find(|request| request.name == name)
    }
}

impl ClusterFigures {
    pub fn count_partition(&mut self, partition: &Partition) {
        self.partitions += 1;
        self.offline_partitions += usize::from(partition.leader.is_none());
        self.imbalanced_partitions += usize::from(partition.leader.as_ref() != partition.replicas.first());
    }
}

impl Phase {
    pub const ALL: [Self; 8] =
        [Self::Network, Self::Check, Self::Append, Self::Write, Self::Fetch, Self::Replicate, Self::Handle, Self::Loop];

    pub fn name(self) -> &'static str {
        ["network", "check", "append", "write", "fetch", "replicate", "handle", "loop"][self as usize]
    }
}

impl Timing {
    pub fn median_us(&self) -> u64 {
        self.quantiles_us[0]
    }

    pub fn p99_us(&self) -> u64 {
        self.quantiles_us[4]
    }
}

impl RequestFigures {
    pub fn count(&self) -> u64 {
        self.versions.iter().map(|(_, count)| count).sum()
    }
}

impl Rates {
    pub fn add(&mut self, other: &Self) {
        self.bytes_in += other.bytes_in;
        self.bytes_out += other.bytes_out;
        self.batches_in += other.batches_in;
        self.messages_in += other.messages_in;
    }
}

impl Traffic {
    pub fn add(&mut self, other: &Self) {
        self.bytes_in += other.bytes_in;
        self.messages_in += other.messages_in;
        self.bytes_out += other.bytes_out;
        self.replication_bytes_in += other.replication_bytes_in;
        self.replication_bytes_out += other.replication_bytes_out;
        self.produces += other.produces;
        self.failed_produces += other.failed_produces;
        self.fetches += other.fetches;
        self.failed_fetches += other.failed_fetches;
        self.forced_flushes += other.forced_flushes;
        self.forced_flush_us += other.forced_flush_us;
    }
}
