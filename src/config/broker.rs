//! A node's settings, typed.
//!
//! Every value here has been validated. Apache's sentinels (-1, the largest number) have become `None`.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use super::TopicConfig;
use crate::types::NodeId;

/// One address that the node binds, and the address that clients are told for it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Listener {
    /// In upper case, as Apache compares and reports names.
    pub name: String,
    /// A name or an address, without brackets. Empty means every interface.
    pub host: String,
    /// Zero means any free port.
    pub port: u16,
    /// Never empty.
    pub advertised_host: String,
    /// Zero means the port that was bound.
    pub advertised_port: u16,
    /// Whether `controller.listener.names` names it, so that it is not for clients.
    pub is_controller: bool,
}

/// How segments are written and read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum IoMode {
    #[default]
    PageCache,
    Direct,
}

impl std::fmt::Display for IoMode {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str(match self {
            Self::PageCache => "page-cache",
            Self::Direct => "direct",
        })
    }
}

/// The settings of one node. A field is named after its key, unless its comment names another.
#[derive(Clone, Debug)]
pub struct BrokerConfig {
    pub node_id: NodeId,
    /// `CLUSTER_ID` in the environment.
    pub cluster_id: Option<String>,
    /// `broker.rack`.
    pub rack: Option<String>,
    /// At least one is for clients.
    pub listeners: Vec<Listener>,
    /// Never empty.
    pub log_dirs: Vec<PathBuf>,
    /// The first of `log_dirs` unless it is set.
    pub metadata_log_dir: PathBuf,

    /// `ringway.shards`.
    pub shards: Option<usize>,
    /// `ringway.cpus`, in the order written and without repeats. Never an empty list.
    pub cpus: Option<Vec<usize>>,
    /// `num.network.threads` plus `num.io.threads`, when either is set: the most shards to start by default.
    pub thread_cap: Option<usize>,
    /// `ringway.log.io.mode`.
    pub io_mode: IoMode,
    /// `ringway.memory.bytes`.
    pub memory_bytes: Option<u64>,

    /// `None` leaves the size to the kernel.
    pub socket_send_buffer_bytes: Option<usize>,
    /// `None` leaves the size to the kernel.
    pub socket_receive_buffer_bytes: Option<usize>,
    pub socket_request_max_bytes: usize,
    pub socket_listen_backlog_size: i32,
    pub queued_max_requests: usize,
    /// `None` keeps idle connections for ever.
    pub connections_max_idle_ms: Option<u64>,
    pub max_connections: usize,
    pub max_connections_per_ip: usize,
    /// By host name or address, as written.
    pub max_connections_per_ip_overrides: BTreeMap<String, usize>,
    pub fetch_max_bytes: usize,
    /// `max.incremental.fetch.session.cache.slots`.
    pub fetch_session_slots: usize,

    pub auto_create_topics_enable: bool,
    pub delete_topic_enable: bool,
    pub num_partitions: i32,
    pub default_replication_factor: i16,
    pub max_request_partition_size_limit: usize,

    pub log_retention_check_interval_ms: u64,
    pub log_initial_task_delay_ms: u64,
    pub log_segment_delete_delay_ms: u64,
    pub log_flush_offset_checkpoint_interval_ms: u64,
    /// `None` when no interval is set.
    pub log_flush_scheduler_interval_ms: Option<u64>,
    pub num_recovery_threads_per_data_dir: usize,
    pub producer_id_expiration_ms: i64,
    pub producer_id_expiration_check_interval_ms: u64,
    pub transaction_max_timeout_ms: i32,
    /// `metadata.log.max.record.bytes.between.snapshots`.
    pub metadata_snapshot_threshold_bytes: u64,

    /// The settings of a topic that overrides nothing.
    pub topic_defaults: Arc<TopicConfig>,
}
