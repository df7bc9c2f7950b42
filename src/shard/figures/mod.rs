//! Gathers a node's figures: each shard reports its own part, and the one that was asked puts them together.
//!
//! Every walk over partitions, topics or groups yields, so no shard stalls however many there are.

mod lag;
mod report;

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use self::report::Report;
use super::{Shard, View};
use crate::metadata::Topic;
use crate::metrics::figures::{NodeFigures, PartitionFigures, TopicFigures};
use crate::metrics::{self, RequestCounts, Spread, TopicCounts};
use crate::runtime::{self, lanes::ShardId};
use crate::types::PartitionId;

/// How often the counts of deleted topics are dropped.
const FORGET_INTERVAL: Duration = Duration::from_secs(60);

/// When each shard last showed that it runs. Any thread may look.
pub struct Pulses {
    started_ms: u64,
    last_ms: Box<[AtomicU64]>,
}

impl Pulses {
    pub fn new(shards: usize) -> Self {
        let started_ms = runtime::now().monotonic_ms;
        Self { started_ms, last_ms: (0..shards).map(|_| started_ms.into()).collect() }
    }

    /// The shard that has been silent for longest, and for how long. One that runs beats every second.
    pub fn weakest(&self) -> (usize, Duration) {
        let (last_ms, shard) =
            self.last_ms.iter().map(|last_ms| last_ms.load(Relaxed)).zip(0..).min().unwrap_or_default();
        (shard, Duration::from_millis(runtime::now().monotonic_ms.saturating_sub(last_ms)))
    }
}

impl Shard {
    pub(super) fn start_counting(&'static self) {
        let pulse = &self.node.pulses.last_ms[self.id.index()];
        runtime::run_now(metrics::keep_time(move || pulse.store(runtime::now().monotonic_ms, Relaxed)));
        runtime::run_now(async move {
            loop {
                runtime::sleep(FORGET_INTERVAL).await;
                TopicCounts::forget_deleted(|id| self.view().image.topic_by_id(id).is_some()).await;
            }
        });
    }

    /// All that this node knows of itself. It waits up to a second for other nodes, if group lag needs them.
    pub async fn figures(&'static self) -> NodeFigures {
        let node = self.node;
        // The queues are read first, because a shard reports only once it has come to the end of its own.
        let queues: Vec<_> = node.lanes.shards().map(|shard| node.lanes.backlog(shard)).collect();
        let ask = |shard: ShardId| self.on(shard, Report::of);
        let mut reports = Vec::new();
        for report in node.lanes.shards().map(ask).collect::<Vec<_>>() {
            reports.push(report.await);
        }

        let (now, view) = (runtime::now(), self.view());
        let (folders, paused_share, paused_ms) = node.storage.figures();
        let mut figures = NodeFigures {
            node: node.config.node_id,
            wall_ms: now.wall_ms,
            uptime_ms: now.monotonic_ms - node.pulses.started_ms,
            window_ms: reports[0].window.span_us / 1000,
            folders,
            paused_share,
            paused_ms,
            memory: node.memory.figures(),
            cluster: node.quorum.figures(&view.image),
            ..NodeFigures::default()
        };
        let (mut requests, mut flushes) = (RequestCounts::default(), Spread::default());
        for (report, request_queue) in reports.iter_mut().zip(queues) {
            report.shard.request_queue = request_queue;
            figures.shards.push(std::mem::take(&mut report.shard));
            requests.add(&report.requests);
            flushes.add(&report.topics.flushes);
            figures.traffic.add(&report.topics.total);
            figures.replication.isr_shrinks += report.isr_shrinks;
            figures.replication.isr_expands += report.isr_expands;
            figures.replication.fetchers.append(&mut report.fetchers);
            figures.are_groups_cut |= report.are_groups_cut;
            runtime::yield_if_needed().await;
        }
        (figures.requests, figures.flush) = (requests.figures(), flushes.timing());
        for topic in view.image.topics() {
            self.add_topic(&mut figures, &view, topic, &mut reports).await;
        }
        let groups = reports.into_iter().map(|report| report.groups).collect();
        figures.groups = self.measure_lag(&view, &figures.topics, groups).await;
        figures
    }

    async fn add_topic(&self, figures: &mut NodeFigures, view: &View, topic: &Topic, reports: &mut [Report]) {
        let mut summary = TopicFigures {
            name: topic.name.clone(),
            is_internal: topic.is_internal,
            partition_count: topic.partitions.len(),
            replication_factor: topic.replication_factor(),
            ..TopicFigures::default()
        };
        reports.iter().filter_map(|report| report.topics.by_id.get(&topic.id)).for_each(|it| summary.traffic.add(it));
        figures.cluster.topics += 1;
        let placed = view.by_id(topic.id.0).ok();
        for (index, state) in (0..).zip(topic.partitions.iter()) {
            figures.cluster.count_partition(state);
            runtime::yield_at_step(figures.cluster.partitions).await;
            let Some(place) = placed.and_then(|placed| placed.places[index as usize]) else { continue };
            let id = PartitionId { topic: topic.id, index };
            let Some(replica) = reports[place.shard.index()].partitions.remove(&id) else { continue };
            let partition = PartitionFigures {
                shard: place.shard.index(),
                folder: place.disk,
                leader: state.leader,
                replicas: state.replicas.len(),
                in_sync: state.isr.len(),
                in_sync_min: topic.config.min_insync_replicas.min(state.replicas.len()),
                out_of_sync: state.replicas.iter().filter(|node| !state.isr.contains(node)).copied().collect(),
                is_under_replicated: state.isr.len() < state.replication_factor(),
                ..replica
            };
            count_replica(figures, &partition, state.is_reassigning());
            summary.rates.add(&partition.rates);
            summary.partitions.push(partition);
        }
        figures.topics.push(summary);
    }
}

fn count_replica(figures: &mut NodeFigures, partition: &PartitionFigures, is_reassigning: bool) {
    let (replication, folder) = (&mut figures.replication, &mut figures.folders[partition.folder]);
    folder.size_bytes += partition.size_bytes;
    folder.damaged_segments += partition.damaged_segments;
    folder.bytes_in_per_second += partition.rates.bytes_in;
    replication.partitions += 1;
    replication.offline_replicas += usize::from(folder.is_offline);
    replication.max_lag = replication.max_lag.max(partition.lag);
    if partition.is_leader {
        replication.leaders += 1;
        replication.under_replicated += usize::from(partition.is_under_replicated);
        replication.under_min_isr += usize::from(partition.in_sync < partition.in_sync_min);
        replication.at_min_isr += usize::from(partition.in_sync == partition.in_sync_min);
        replication.reassigning += usize::from(is_reassigning);
    }
}
