//! Keeps what all of a shard's partitions remember of producers within `ringway.producer.memory.bytes`.
//!
//! - Nobody is refused. The partitions that remember most forget their quietest producers early.
//! - Whoever adds producers makes the room, a partition at a time, so that no flood can outrun it.

use std::cell::{Cell, RefCell};
use std::rc::{Rc, Weak};

use super::{Partition, Shard};
use crate::replica::producers::PRODUCER_CHARGE_BYTES;
use crate::runtime::{self, LogThrottle};

/// After this long, producers may have expired and partitions gone, so all are counted again.
const PLAN_LASTS_MS: u64 = 1000;

#[derive(Default)]
pub(super) struct ProducerMemory {
    /// The sum of what the partitions last reported. It may be too high.
    entries: Cell<usize>,
    /// How far beyond the limit that may go before the next plan, because open transactions cannot be forgotten.
    tolerated: Cell<usize>,
    plan: RefCell<Plan>,
    complaints: LogThrottle,
}

/// How to get down to seven eighths of the limit.
#[derive(Default)]
struct Plan {
    kept_entries: usize,
    /// The partitions that have more than that. The fullest is last.
    crowded: Vec<Weak<Partition>>,
    ends_ms: u64,
}

impl Partition {
    /// Follows whatever may have added producers to the log or to the gate.
    pub(super) fn count_producers(&self) {
        let memory = &self.shard.producer_memory;
        if self.report_producers() && memory.entries.get() > self.shard.producers_max() + memory.tolerated.get() {
            self.shard.forget_producers();
        }
    }

    /// Says whether there are more than before.
    fn report_producers(&self) -> bool {
        let entries = self.log.producer_entries() + self.gate.borrow().producer_count();
        let before = self.producer_entries.replace(entries);
        self.shard.producer_memory.entries.update(|total| (total + entries).saturating_sub(before));
        entries > before
    }

    /// The gate gives way first, since anyone can fill it with writes that are refused.
    fn keep_producer_entries(&self, entries: usize) {
        self.gate.borrow_mut().keep_at_most(entries.saturating_sub(self.log.producer_entries()).max(entries / 3));
        self.log.keep_producer_entries(entries.saturating_sub(self.gate.borrow().producer_count()));
        self.report_producers();
    }
}

impl Shard {
    fn producers_max(&self) -> usize {
        self.node.config.producer_memory_bytes / PRODUCER_CHARGE_BYTES
    }

    fn forget_producers(&self) {
        let (memory, limit, now_ms) = (&self.producer_memory, self.producers_max(), runtime::now().monotonic_ms);
        let mut plan = memory.plan.borrow_mut();
        if now_ms < plan.ends_ms && self.follow_plan(&mut plan, now_ms) {
            return;
        }
        *plan = self.make_plan(now_ms);
        let fits = self.follow_plan(&mut plan, now_ms);
        memory.tolerated.set(if fits { 0 } else { memory.entries.get() - limit + limit / 16 });
    }

    fn make_plan(&self, now_ms: u64) -> Plan {
        let mut partitions = self.partitions();
        for partition in &partitions {
            partition.report_producers();
        }
        partitions.sort_unstable_by_key(|partition| partition.producer_entries.get());
        let counts = Vec::from_iter(partitions.iter().map(|partition| partition.producer_entries.get()));
        self.producer_memory.entries.set(counts.iter().sum());
        let kept_entries = fair_share(&counts, self.producers_max() / 8 * 7);
        let crowded = partitions.iter().filter(|partition| partition.producer_entries.get() > kept_entries);
        Plan { kept_entries, crowded: crowded.map(Rc::downgrade).collect(), ends_ms: now_ms + PLAN_LASTS_MS }
    }

    /// Goes no further than it must, and says whether that was enough.
    fn follow_plan(&self, plan: &mut Plan, now_ms: u64) -> bool {
        let memory = &self.producer_memory;
        while memory.entries.get() > self.producers_max() {
            let Some(next) = plan.crowded.pop() else { return false };
            let Some(partition) = next.upgrade() else { continue };
            partition.keep_producer_entries(plan.kept_entries);
            if let Some(suppressed) = memory.complaints.admit(now_ms) {
                tracing::warn!(
                    "producer ids fill ringway.producer.memory.bytes, so {partition} has forgotten its quietest early; \
                     have applications keep their producers, lower producer.id.expiration.ms, or raise it{suppressed}"
                );
            }
        }
        true
    }
}

/// The most that each may keep for the sum to be within `total`. The counts are in ascending order.
fn fair_share(counts: &[usize], mut total: usize) -> usize {
    for (place, count) in counts.iter().enumerate() {
        let share = total / (counts.len() - place);
        if *count > share {
            return share;
        }
        total -= count;
    }
    usize::MAX
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_small_partitions_do_not_need_is_shared_by_the_large() {
        assert_eq!(fair_share(&[0, 10, 500, 9000], 210), 100);
        assert_eq!(fair_share(&[50, 50], 100), usize::MAX);
        assert_eq!(fair_share(&[1, 1, 1], 2), 0);
    }
}
