//! A node's settings, typed.
//!
//! Every value here has been validated. Apache's sentinels (-1, the largest number) have become `None`.

use std::collections::BTreeMap;
use std::path::{Component, PathBuf};
use std::sync::Arc;

use indexmap::IndexSet;

use super::{
    AuthorizerConfig, ClusterConfig, GroupConfig, HttpListener, Problem, Problems, ReplicationConfig, SaslConfig,
    SecurityProtocol, Settings, Sources, TlsConfig, TopicConfig, TransactionConfig, groups, listeners, rules, topic,
};
use crate::types::NodeId;

/// The highest CPU that an affinity mask can name.
const CPU_MAX: usize = 1023;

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
    pub protocol: SecurityProtocol,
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
    /// On a broker, at least one is for clients.
    pub listeners: Vec<Listener>,
    /// The protocol of `cluster.listener_name`, which a node that is only a broker dials but does not bind.
    pub controller_protocol: SecurityProtocol,
    /// By name, for each listener with TLS that this node binds or dials.
    pub tls: BTreeMap<String, TlsConfig>,
    pub sasl: SaslConfig,
    /// `ringway.http.listener`.
    pub http_listener: Option<HttpListener>,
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
    pub producer_memory_bytes: usize,

    pub auto_create_topics_enable: bool,
    pub auto_create_max_partitions: usize,
    pub delete_topic_enable: bool,
    pub num_partitions: i32,
    pub default_replication_factor: i16,
    pub max_request_partition_size_limit: usize,

    pub log_retention_check_interval_ms: u64,
    pub log_initial_task_delay_ms: u64,
    pub log_flush_offset_checkpoint_interval_ms: u64,
    pub num_recovery_threads_per_data_dir: usize,
    /// `ringway.log.scrub.bytes.per.second` and `ringway.log.scrub.interval.ms`.
    pub scrub_bytes_per_second: u64,
    pub scrub_interval_ms: u64,
    pub producer_id_expiration_ms: i64,
    pub producer_id_expiration_check_interval_ms: u64,
    /// `metadata.log.max.record.bytes.between.snapshots`.
    pub metadata_snapshot_threshold_bytes: u64,

    /// `None` lets anyone do anything.
    pub authorizer: Option<AuthorizerConfig>,
    pub cluster: ClusterConfig,
    pub replication: ReplicationConfig,
    pub groups: Arc<GroupConfig>,
    pub transactions: Arc<TransactionConfig>,
    /// The settings of a topic that overrides nothing.
    pub topic_defaults: Arc<TopicConfig>,
    /// Every key as text, with its origin.
    pub settings: Settings,
    /// Why some dynamic settings are not in force on this node.
    pub ignored: Vec<String>,
}

impl Default for BrokerConfig {
    /// The node that starts when nothing is set.
    fn default() -> Self {
        Self::from_pairs(&[]).expect("the defaults are valid")
    }
}

impl BrokerConfig {
    /// The node that these settings give as `--set` flags, with no file or environment.
    pub fn from_pairs(pairs: &[(&str, &str)]) -> Result<Self, Problems> {
        let overrides = pairs.iter().map(|(key, value)| format!("{key}={value}")).collect();
        Sources { overrides, ..Sources::default() }.load().map(|loaded| loaded.config)
    }

    /// Checks what the table cannot, and types the values. `None` when `problems` holds any error.
    pub(super) fn build(
        settings: Settings,
        cluster_id: Option<String>,
        host_name: &str,
        problems: &mut Problems,
    ) -> Option<Self> {
        rules::check(&settings, problems);
        groups::check(&settings, problems);
        let listeners = listeners::resolve(&settings, host_name, problems);
        let security = listeners.as_ref().and_then(|listeners| listeners::secure(&settings, listeners, problems));
        let log_dirs = problems.keep(log_dirs(&settings));
        let metadata_log_dir = settings.non_empty("metadata.log.dir");
        let metadata_log_dir =
            metadata_log_dir.and_then(|path| problems.keep(folder(&settings, "metadata.log.dir", path)));
        let authorizer = problems.keep(AuthorizerConfig::build(&settings));
        let http_listener = HttpListener::build(&settings, &mut problems.warnings);
        let http_listener = problems.keep(http_listener);
        let cpus = problems.keep(cpus(&settings));
        let per_ip_overrides = problems.keep(per_ip_overrides(&settings));
        let cluster = problems.keep(ClusterConfig::build(&settings));
        if !problems.errors.is_empty() {
            return None;
        }

        let (log_dirs, listeners) = (log_dirs?, listeners?);
        let (controller_protocol, mut tls) = security?;
        problems
            .keep(http_listener.iter().flatten().try_for_each(|http| http.add_tls(&settings, &listeners, &mut tls)))?;
        let thread_keys = ["num.network.threads", "num.io.threads"];
        let threads: usize = thread_keys.iter().map(|name| settings.get::<usize>(name)).sum();
        let buffer_bytes = |name| usize::try_from(settings.get::<i64>(name)).ok().filter(|&size| size > 0);
        let interval_ms = |name| u64::try_from(settings.get::<i64>(name)).ok().filter(|&ms| ms != i64::MAX as u64);
        let config = Self {
            node_id: NodeId(settings.get("node.id")),
            cluster_id,
            rack: settings.non_empty("broker.rack").map(str::to_owned),
            authorizer: authorizer?,
            cluster: cluster?,
            replication: ReplicationConfig::build(&settings, &listeners),
            listeners,
            controller_protocol,
            tls,
            sasl: SaslConfig::default(),
            http_listener: http_listener?,
            metadata_log_dir: metadata_log_dir.unwrap_or_else(|| log_dirs[0].clone()),
            log_dirs,
            shards: settings.optional("ringway.shards"),
            cpus: cpus.filter(|cpus| !cpus.is_empty()),
            thread_cap: thread_keys.iter().any(|name| settings.is_set(name)).then_some(threads),
            io_mode: if settings.text("ringway.log.io.mode") == Some("direct") {
                IoMode::Direct
            } else {
                IoMode::PageCache
            },
            memory_bytes: settings.optional("ringway.memory.bytes"),
            socket_send_buffer_bytes: buffer_bytes("socket.send.buffer.bytes"),
            socket_receive_buffer_bytes: buffer_bytes("socket.receive.buffer.bytes"),
            connections_max_idle_ms: interval_ms("connections.max.idle.ms"),
            max_connections_per_ip_overrides: per_ip_overrides?,
            fetch_session_slots: settings.get("max.incremental.fetch.session.cache.slots"),
            metadata_snapshot_threshold_bytes: settings.get("metadata.log.max.record.bytes.between.snapshots"),
            socket_request_max_bytes: settings.get("socket.request.max.bytes"),
            socket_listen_backlog_size: settings.get("socket.listen.backlog.size"),
            queued_max_requests: settings.get("queued.max.requests"),
            max_connections: settings.get("max.connections"),
            max_connections_per_ip: settings.get("max.connections.per.ip"),
            fetch_max_bytes: settings.get("fetch.max.bytes"),
            auto_create_topics_enable: settings.get("auto.create.topics.enable"),
            auto_create_max_partitions: settings.get("ringway.auto.create.max.partitions"),
            producer_memory_bytes: settings.get("ringway.producer.memory.bytes"),
            delete_topic_enable: settings.get("delete.topic.enable"),
            num_partitions: settings.get("num.partitions"),
            default_replication_factor: settings.get("default.replication.factor"),
            max_request_partition_size_limit: settings.get("max.request.partition.size.limit"),
            log_retention_check_interval_ms: settings.get("log.retention.check.interval.ms"),
            log_initial_task_delay_ms: settings.get("log.initial.task.delay.ms"),
            log_flush_offset_checkpoint_interval_ms: settings.get("log.flush.offset.checkpoint.interval.ms"),
            num_recovery_threads_per_data_dir: settings.get("num.recovery.threads.per.data.dir"),
            scrub_bytes_per_second: settings.get("ringway.log.scrub.bytes.per.second"),
            scrub_interval_ms: settings.get("ringway.log.scrub.interval.ms"),
            producer_id_expiration_ms: settings.get("producer.id.expiration.ms"),
            producer_id_expiration_check_interval_ms: settings.get("producer.id.expiration.check.interval.ms"),
            groups: Arc::new(GroupConfig::new(&settings)),
            transactions: Arc::new(TransactionConfig::new(&settings)),
            topic_defaults: Arc::new(topic::defaults(&settings)),
            settings,
            ignored: Vec::new(),
        };
        let sasl = SaslConfig::build(&config, problems);
        problems.errors.is_empty().then_some(Self { sasl, ..config })
    }
}

fn log_dirs(settings: &Settings) -> Result<Vec<PathBuf>, Problem> {
    let name = if settings.text("log.dirs").is_some() { "log.dirs" } else { "log.dir" };
    let folders = settings.list(name).map(|path| folder(settings, name, path)).collect::<Result<Vec<_>, _>>()?;
    let parts = |path: &PathBuf| path.components().filter(|part| *part != Component::CurDir).collect::<PathBuf>();
    if folders.is_empty() {
        Err(settings.problem(name, "names no folder").suggest(name, "/var/lib/ringway"))
    } else if folders.iter().map(parts).collect::<IndexSet<_>>().len() < folders.len() {
        Err(settings.problem(name, "names one folder twice").hint("list each folder once"))
    } else {
        Ok(folders)
    }
}

/// Refuses what only a shell would expand: the data would land in a folder named `~` or `$HOME`.
fn folder(settings: &Settings, name: &str, path: &str) -> Result<PathBuf, Problem> {
    if path.starts_with(['~', '$']) || path.contains("${") {
        return Err(settings
            .problem(name, "holds a ~ or a variable, which is not expanded")
            .hint("write the path in full"));
    }
    Ok(PathBuf::from(path))
}

fn cpus(settings: &Settings) -> Result<Vec<usize>, Problem> {
    let name = "ringway.cpus";
    let mut cpus = IndexSet::new();
    for item in settings.list(name) {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        match (first.trim().parse::<usize>(), last.trim().parse()) {
            (Ok(first), Ok(last)) if first <= last && last <= CPU_MAX => cpus.extend(first..=last),
            _ => {
                let cause = format!("is not a list of CPUs and rising ranges, from 0 to {CPU_MAX}");
                return Err(settings.problem(name, &cause).suggest(name, "0-3,8"));
            }
        }
    }
    Ok(Vec::from_iter(cpus))
}

fn per_ip_overrides(settings: &Settings) -> Result<BTreeMap<String, usize>, Problem> {
    let name = "max.connections.per.ip.overrides";
    let pair = |item: &str| {
        let (host, count) = item.rsplit_once(':')?;
        let host = host.trim().trim_matches(['[', ']']);
        Some((host.to_owned(), count.trim().parse().ok()?)).filter(|_| !host.is_empty())
    };
    let Some(overrides) = settings.list(name).map(pair).collect::<Option<BTreeMap<_, _>>>() else {
        return Err(settings.problem(name, "is not a list of host:count pairs").suggest(name, "127.0.0.1:200"));
    };
    if overrides.is_empty() && settings.get::<usize>("max.connections.per.ip") == 0 {
        let problem = settings.problem("max.connections.per.ip", "would refuse every client");
        return Err(problem.hint(format!("raise it, or admit some addresses with {name}")));
    }
    Ok(overrides)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::table::{Scope, keys};

    #[test]
    fn with_nothing_set_there_is_one_node_on_loopback() {
        let config = BrokerConfig::default();
        let [listener] = &config.listeners[..] else { panic!("one listener") };
        assert_eq!((listener.host.as_str(), listener.port), ("localhost", 9092));
        assert_eq!((listener.advertised_host.as_str(), listener.advertised_port), ("localhost", 9092));
        assert_eq!(config.log_dirs, [PathBuf::from("./ringway-data")]);
        assert_eq!(config.metadata_log_dir, config.log_dirs[0]);
        assert_eq!((config.node_id, config.thread_cap, config.socket_send_buffer_bytes), (NodeId(1), None, None));
    }

    #[test]
    fn one_thread_count_caps_shards_with_the_others_default() {
        assert_eq!(BrokerConfig::from_pairs(&[("num.io.threads", "2")]).unwrap().thread_cap, Some(5));
    }

    #[test]
    fn cpus_are_numbers_and_ranges() {
        let cpus = |text| BrokerConfig::from_pairs(&[("ringway.cpus", text)]).map(|config| config.cpus).ok();
        assert_eq!(cpus("4-6, 0,5"), Some(Some(vec![4, 5, 6, 0])));
        assert_eq!(cpus(""), Some(None));
        assert_eq!([cpus("3-1"), cpus("0-99999999999"), cpus("all")], [None, None, None]);
    }

    #[test]
    fn log_dirs_wins_over_log_dir() {
        let folders = |pairs| BrokerConfig::from_pairs(pairs).unwrap().log_dirs;
        assert_eq!(folders(&[("log.dir", "a")]), [PathBuf::from("a")]);
        assert_eq!(folders(&[("log.dirs", "b,c"), ("log.dir", "a")]), [PathBuf::from("b"), PathBuf::from("c")]);
    }

    #[test]
    fn folders_and_address_limits_that_cannot_work_are_refused() {
        for (key, value) in [
            ("log.dirs", ""),
            ("log.dirs", "data,./data/"),
            ("log.dir", "~/data"),
            ("metadata.log.dir", "/data/${NODE}"),
            ("max.connections.per.ip", "0"),
            ("max.connections.per.ip.overrides", "localhost"),
        ] {
            assert_eq!(BrokerConfig::from_pairs(&[(key, value)]).unwrap_err().errors[0].key, key, "{value}");
        }
    }

    #[test]
    fn every_extreme_that_validates_can_be_typed() {
        for key in keys(Scope::Broker).iter().filter(|key| key.doc.is_some() || key.name.starts_with("transaction.")) {
            for number in [i64::MIN, -1, 0, i32::MAX.into(), i64::MAX] {
                if let Err(problems) = BrokerConfig::from_pairs(&[(key.name, &number.to_string())]) {
                    assert!(problems.to_string().contains(key.name), "{problems}");
                }
            }
        }
    }
}
