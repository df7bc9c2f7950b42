//! What the status page shows, cut to a size that does not grow with the cluster.
//!
//! Each list keeps the rows that matter most, and says how many there were.

use std::cmp::Reverse;

use serde::Serialize;

use crate::doctor::Finding;
use crate::metrics::figures::{
    ClusterFigures, FolderFigures, GroupFigures, NodeFigures, PartitionFigures, Rates, ReplicationFigures,
    RequestFigures, ShardFigures, TopicFigures, Traffic,
};
use crate::types::NodeId;

const ROWS_MAX: usize = 100;
/// A client may give a group 32 KiB of id.
const GROUP_ID_MAX_BYTES: usize = 255;

#[derive(Serialize)]
pub struct Summary<'a> {
    version: &'static str,
    node: NodeId,
    uptime_ms: u64,
    findings: &'a [Finding],
    cluster: &'a ClusterFigures,
    traffic: &'a Traffic,
    shards: &'a [ShardFigures],
    requests: Vec<Request<'a>>,
    topics: Listing<Topic<'a>>,
    replication: &'a ReplicationFigures,
    troubled_replicas: Listing<Replica<'a>>,
    groups: Listing<Group>,
    are_groups_cut: bool,
    folders: &'a [FolderFigures],
}

#[derive(Serialize)]
struct Listing<T> {
    total: usize,
    rows: Vec<T>,
}

#[derive(Serialize)]
struct Request<'a> {
    name: &'a str,
    per_second: f64,
    median_us: u64,
    p99_us: u64,
    /// The means of queue, local, remote, response queue and send.
    parts_us: [u64; 5],
}

#[derive(Serialize)]
struct Topic<'a> {
    name: &'a str,
    is_internal: bool,
    partitions: usize,
    replication_factor: usize,
    size_bytes: u64,
    rates: Rates,
}

#[derive(Serialize)]
struct Replica<'a> {
    topic: &'a str,
    #[serde(flatten)]
    figures: &'a PartitionFigures,
}

#[derive(Serialize)]
struct Group {
    id: String,
    state: String,
    members: usize,
    lag: u64,
    /// Whether some partition's lag is unknown.
    is_lag_partial: bool,
    furthest_behind: Option<String>,
}

impl<'a> Summary<'a> {
    pub fn new(figures: &'a NodeFigures, findings: &'a [Finding]) -> Self {
        // Every fetch counts under a finer name as well.
        let mut requests: Vec<_> = figures.requests.iter().filter(|it| it.name != "Fetch").map(Request::new).collect();
        requests.sort_by(|one, other| other.per_second.total_cmp(&one.per_second));

        let busiest =
            |topic: &&TopicFigures| (topic.is_internal, Reverse((topic.rates.bytes_in + topic.rates.bytes_out) as u64));
        let replicas = figures
            .topics
            .iter()
            .flat_map(|topic| topic.partitions.iter().map(|figures| Replica { topic: &topic.name, figures }));
        let troubled = replicas.filter(|it| it.figures.leader.is_none() || it.figures.is_under_replicated);
        let worst = |Replica { figures, .. }: &Replica| {
            (figures.leader.is_some(), figures.in_sync >= figures.in_sync_min, Reverse(figures.lag))
        };
        Self {
            version: env!("CARGO_PKG_VERSION"),
            node: figures.node,
            uptime_ms: figures.uptime_ms,
            findings,
            cluster: &figures.cluster,
            traffic: &figures.traffic,
            shards: &figures.shards,
            requests,
            topics: Listing::new(figures.topics.iter(), busiest, Topic::new),
            replication: &figures.replication,
            troubled_replicas: Listing::new(troubled, worst, |replica| replica),
            groups: Listing::new(figures.groups.iter(), |group| Reverse(group.lag), Group::new),
            are_groups_cut: figures.are_groups_cut,
            folders: &figures.folders,
        }
    }
}

impl<T> Listing<T> {
    /// Keeps the items of the lowest `rank`. Equals stay in their order, so that idle rows do not jump about.
    fn new<I, K: Ord>(items: impl Iterator<Item = I>, rank: impl Fn(&I) -> K, row: impl Fn(I) -> T) -> Self {
        let mut ranked: Vec<_> = items.enumerate().map(|(place, item)| ((rank(&item), place), item)).collect();
        let total = ranked.len();
        if total > ROWS_MAX {
            ranked.select_nth_unstable_by(ROWS_MAX, |one, other| one.0.cmp(&other.0));
            ranked.truncate(ROWS_MAX);
        }
        ranked.sort_unstable_by(|one, other| one.0.cmp(&other.0));
        Self { total, rows: ranked.into_iter().map(|(_, item)| row(item)).collect() }
    }
}

impl<'a> Request<'a> {
    fn new(request: &'a RequestFigures) -> Self {
        let RequestFigures { name, per_second, queue, local, remote, response_queue, send, recent, .. } = request;
        Self {
            name,
            per_second: *per_second,
            median_us: recent.median_us(),
            p99_us: recent.p99_us(),
            parts_us: [queue, local, remote, response_queue, send].map(|part| part.mean_us),
        }
    }
}

impl<'a> Topic<'a> {
    fn new(topic: &'a TopicFigures) -> Self {
        Self {
            name: &topic.name,
            is_internal: topic.is_internal,
            partitions: topic.partition_count,
            replication_factor: topic.replication_factor,
            size_bytes: topic.partitions.iter().map(|partition| partition.size_bytes).sum(),
            rates: topic.rates,
        }
    }
}

impl Group {
    fn new(group: &GroupFigures) -> Self {
        let (kept, cut) = group.id.split_at(group.id.floor_char_boundary(GROUP_ID_MAX_BYTES));
        let furthest = group.offsets.iter().filter(|offset| offset.lag > Some(0)).max_by_key(|offset| offset.lag);
        Self {
            id: format!("{kept}{}", if cut.is_empty() { "" } else { "…" }),
            state: group.state.clone(),
            members: group.members,
            lag: group.lag,
            is_lag_partial: group.offsets.iter().any(|offset| offset.lag.is_none()),
            furthest_behind: furthest.map(|offset| format!("{}-{}", offset.topic, offset.index)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_large_node_is_cut_to_the_rows_that_matter_most() {
        let replica = |index| PartitionFigures {
            index,
            leader: (index != 7).then_some(NodeId(1)),
            is_under_replicated: index % 2 == 0,
            ..PartitionFigures::default()
        };
        let topic = |number: u32| TopicFigures {
            name: format!("topic-{number}").into(),
            rates: Rates { bytes_in: if number == 900 { 1.0 } else { 0.0 }, ..Rates::default() },
            partitions: (0..10).map(replica).collect(),
            ..TopicFigures::default()
        };
        let group = |lag| GroupFigures { id: "é".repeat(16_000), lag, ..GroupFigures::default() };
        let figures = NodeFigures {
            topics: (0..1000).map(topic).collect(),
            groups: (0..200).map(group).collect(),
            ..NodeFigures::default()
        };

        let summary = Summary::new(&figures, &[]);
        let Summary { topics, troubled_replicas, groups, .. } = &summary;
        assert_eq!((topics.total, topics.rows[0].name, topics.rows[1].name), (1000, "topic-900", "topic-0"));
        assert_eq!(troubled_replicas.total, 6000);
        assert!(troubled_replicas.rows.iter().all(|replica| replica.figures.leader.is_none()));
        assert_eq!((groups.rows.len(), groups.rows[0].lag), (ROWS_MAX, 199));
        assert!(serde_json::to_vec(&summary).unwrap().len() < 128 << 10);
    }
}
