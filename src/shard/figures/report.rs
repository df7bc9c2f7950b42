//! One shard's part of the figures.

use rustc_hash::FxHashMap;

use crate::group::Standing;
use crate::metrics::figures::{BusyPartition, FetcherFigures, PartitionFigures, ShardFigures};
use crate::metrics::{self, RequestCounts, TopicCounts, Window, work_of};
use crate::runtime;
use crate::shard::role::Role;
use crate::shard::{Partition, Shard};
use crate::types::PartitionId;

const BUSIEST_MAX: usize = 5;
/// What the names of groups and of their offsets' topics may add up to, on all shards together.
const GROUPS_MAX_BYTES: usize = 8 << 20;

pub(super) struct Report {
    pub window: Window,
    pub shard: ShardFigures,
    pub requests: RequestCounts,
    pub topics: TopicCounts,
    /// Without what the metadata says of them.
    pub partitions: FxHashMap<PartitionId, PartitionFigures>,
    pub isr_shrinks: u64,
    pub isr_expands: u64,
    pub fetchers: Vec<FetcherFigures>,
    pub groups: Vec<Standing>,
    pub are_groups_cut: bool,
}

impl Report {
    pub async fn of(shard: &'static Shard) -> Self {
        let (window, (response_queue, fetch_purgatory)) = (Window::now(), metrics::waiting());
        let connections = shard.connections.get();
        let mut figures = ShardFigures { connections, response_queue, fetch_purgatory, ..metrics::shard_load() };
        let (requests, fetchers) = (RequestCounts::of_this_shard(window), shard.fetchers.figures(window));
        let partitions = walk_partitions(shard, &mut figures).await;
        let topics = TopicCounts::of_this_shard(window).await;
        let (groups, are_groups_cut) = shard.group_standings(GROUPS_MAX_BYTES / shard.node.lanes.shards().len()).await;
        let (isr_shrinks, isr_expands) = (shard.leaders.isr_shrinks.get(), shard.leaders.isr_expands.get());
        Self {
            window,
            shard: figures,
            requests,
            topics,
            partitions,
            isr_shrinks,
            isr_expands,
            fetchers,
            groups,
            are_groups_cut,
        }
    }
}

async fn walk_partitions(shard: &Shard, figures: &mut ShardFigures) -> FxHashMap<PartitionId, PartitionFigures> {
    // The ids lie together, so copying them touches no partition.
    let ids: Vec<_> = shard.partitions.borrow().keys().copied().collect();
    let mut partitions = FxHashMap::with_capacity_and_hasher(ids.len(), Default::default());
    let mut all_work = 0.0;
    for ids in ids.chunks(64) {
        runtime::yield_if_needed().await;
        let window = Window::now();
        for partition in ids.iter().filter_map(|id| shard.partition(*id).ok()) {
            let replica = partition.figures(window);
            figures.partitions += 1;
            figures.leaders += usize::from(replica.is_leader);
            figures.produce_purgatory +=
                if partition.is_replicated.get() { partition.commits.borrow().iter().len() } else { 0 };
            let work = work_of(&replica.rates);
            let rank = figures.busiest.partition_point(|busy| busy.share >= work);
            if work > 0.0 && rank < BUSIEST_MAX {
                let topic = partition.log.dir.topic_name.clone();
                figures
                    .busiest
                    .insert(rank, BusyPartition { topic, index: replica.index, rates: replica.rates, share: work });
                figures.busiest.truncate(BUSIEST_MAX);
            }
            all_work += work;
            partitions.insert(partition.id(), replica);
        }
    }
    figures.busiest.iter_mut().for_each(|busy| busy.share /= all_work);
    partitions
}

impl Partition {
    fn figures(&self, window: Window) -> PartitionFigures {
        PartitionFigures {
            index: self.id().index,
            is_leader: self.is_leader(),
            size_bytes: self.size_bytes(),
            start_offset: self.log.start_offset().0,
            high_watermark: self.high_watermark().0,
            end_offset: self.log.end_offset().0,
            lag: self.lag(),
            damaged_segments: self.log.damaged_segments().len(),
            rates: self.meter.rates(window),
            ..PartitionFigures::default()
        }
    }

    /// How many committed records its leader had beyond what this replica has taken, if it follows.
    pub(in crate::shard) fn lag(&self) -> u64 {
        let Role::Follower(follower, _) = &*self.role.borrow() else { return 0 };
        follower.leader_watermark().map_or(0, |watermark| (watermark - self.log.next_offset()).max(0).cast_unsigned())
    }
}
