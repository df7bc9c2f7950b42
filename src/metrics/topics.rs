//! Counts what a shard does for each topic, and the recent work of each partition.
//!
//! A topic's counts outlive a partition that moves away, so they never fall while the topic exists.

use std::cell::RefCell;
use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::figures::{Rates, Traffic};
use super::histogram::{Durations, Spread};
use super::window::{Recent, Window};
use crate::runtime;
use crate::types::TopicId;

/// A batch takes about as long to handle as this many of its bytes do.
const BATCH_WORK_BYTES: f64 = 2048.0;

#[derive(Default)]
struct Topics {
    by_id: FxHashMap<TopicId, Rc<RefCell<Traffic>>>,
    /// The sum over the topics that were deleted.
    deleted: Traffic,
    flushes: Durations,
}

thread_local!(static TOPICS: RefCell<Topics> = RefCell::default());

/// Adds to the counts of a topic. Only one that is in the metadata may be named, which bounds them.
#[inline]
pub fn count_topic(id: TopicId, count: impl FnOnce(&mut Traffic)) {
    TOPICS.with_borrow_mut(|topics| count(&mut topics.by_id.entry(id).or_default().borrow_mut()));
}

/// Counts one sync of a segment. `forced` names its topic if `flush.messages` or `flush.ms` asked for it.
pub fn count_flush(duration_us: u64, forced: Option<TopicId>) {
    TOPICS.with_borrow_mut(|topics| topics.flushes.record(duration_us, 1));
    if let Some(topic) = forced {
        count_topic(topic, |traffic| {
            traffic.forced_flushes += 1;
            traffic.forced_flush_us += duration_us;
        });
    }
}

/// One shard's counts.
pub struct TopicCounts {
    pub by_id: FxHashMap<TopicId, Traffic>,
    pub total: Traffic,
    pub flushes: Spread,
}

impl TopicCounts {
    pub async fn of_this_shard(window: Window) -> Self {
        let (ids, mut total, flushes): (Vec<_>, _, _) = TOPICS.with_borrow(|topics| {
            (topics.by_id.keys().copied().collect(), topics.deleted, topics.flushes.spread(window))
        });
        let mut by_id = FxHashMap::with_capacity_and_hasher(ids.len(), Default::default());
        for (step, id) in ids.into_iter().enumerate() {
            by_id.extend(TOPICS.with_borrow(|topics| Some((id, *topics.by_id.get(&id)?.borrow()))));
            by_id.get(&id).inspect(|traffic| total.add(traffic));
            runtime::yield_at_step(step).await;
        }
        Self { by_id, total, flushes }
    }

    /// Keeps only the sum of the counts of the topics that no longer exist.
    pub async fn forget_deleted(exists: impl Fn(TopicId) -> bool) {
        let ids: Vec<_> = TOPICS.with_borrow(|topics| topics.by_id.keys().copied().collect());
        for (step, id) in ids.into_iter().enumerate() {
            if !exists(id) {
                TOPICS
                    .with_borrow_mut(|topics| topics.by_id.remove(&id).inspect(|it| topics.deleted.add(&it.borrow())));
            }
            runtime::yield_at_step(step).await;
        }
    }
}

#[derive(Default)]
struct Work {
    bytes_in: u64,
    bytes_out: u64,
    batches_in: u64,
    messages_in: u64,
}

/// The counts of one partition, on its shard.
pub struct PartitionMeter {
    topic: Rc<RefCell<Traffic>>,
    work: RefCell<Recent<Work>>,
}

impl PartitionMeter {
    pub fn new(topic: TopicId) -> Self {
        Self {
            topic: TOPICS.with_borrow_mut(|topics| topics.by_id.entry(topic).or_default().clone()),
            work: RefCell::default(),
        }
    }

    /// A leader has taken a batch.
    #[inline]
    pub fn on_appended(&self, size_bytes: usize, messages: i32) {
        let (mut topic, mut work) = (self.topic.borrow_mut(), self.work.borrow_mut());
        let (work, messages) = (work.present(), u64::from(messages.unsigned_abs()));
        topic.bytes_in += size_bytes as u64;
        topic.messages_in += messages;
        work.batches_in += 1;
        work.messages_in += messages;
    }

    /// A follower has taken its leader's batches.
    pub fn on_copied(&self, size_bytes: usize) {
        self.topic.borrow_mut().replication_bytes_in += size_bytes as u64;
    }

    pub fn on_written(&self, size_bytes: usize) {
        self.work.borrow_mut().present().bytes_in += size_bytes as u64;
    }

    pub fn on_read(&self, size_bytes: usize) {
        if size_bytes > 0 {
            self.work.borrow_mut().present().bytes_out += size_bytes as u64;
        }
    }

    pub fn rates(&self, window: Window) -> Rates {
        let work = self.work.borrow();
        Rates {
            bytes_in: work.per_second(window, |work| work.bytes_in),
            bytes_out: work.per_second(window, |work| work.bytes_out),
            batches_in: work.per_second(window, |work| work.batches_in),
            messages_in: work.per_second(window, |work| work.messages_in),
        }
    }
}

/// A measure by which to compare what partitions cost their shard.
pub fn work_of(rates: &Rates) -> f64 {
    rates.bytes_in + rates.bytes_out + rates.batches_in * BATCH_WORK_BYTES
}

#[cfg(test)]
mod tests {
    use futures_lite::future::block_on;

    use super::*;

    #[test]
    fn a_topic_keeps_the_counts_of_a_partition_that_left_and_the_total_those_of_a_deleted_topic() {
        let (kept, deleted) = (TopicId::random(), TopicId::random());
        PartitionMeter::new(kept).on_appended(100, 2);
        PartitionMeter::new(deleted).on_appended(30, 1);
        block_on(TopicCounts::forget_deleted(|id| id == kept));

        let counts = block_on(TopicCounts::of_this_shard(Window::now()));
        assert_eq!((counts.by_id.len(), counts.by_id[&kept].bytes_in), (1, 100));
        assert_eq!((counts.total.bytes_in, counts.total.messages_in), (130, 3));
    }
}
