//! Chooses which of the node's logs to compact next.
//!
//! The first shard runs one task for each cleaner thread. They work through the logs that are due, dirtiest first, and
//! then ask every shard again. So a log that is always dirty cannot keep the others waiting.

use std::cell::RefCell;
use std::rc::Rc;

use super::{Partition, Shard};
use crate::log::cleaner::{Cleaner, Dirtiness};
use crate::runtime::{self, lanes::ShardId};
use crate::types::{Offset, PartitionId};

struct Due {
    dirtiness: Dirtiness,
    shard: ShardId,
    id: PartitionId,
}

/// The cleaner neither maps nor changes anything from here on. A record that might still be taken back must not
/// replace an older one.
fn cleanable_end(partition: &Partition) -> Offset {
    partition.log.stable_offset()
}

impl Shard {
    pub(super) fn start_cleaning(&'static self) {
        let cleaner: &'static Cleaner = Box::leak(Box::new(Cleaner::new(&self.node.config)));
        let queue = Rc::new(RefCell::new(Vec::new()));
        for _ in 0..cleaner.threads {
            runtime::spawn(self.keep_cleaning(cleaner, queue.clone())).detach();
        }
    }

    /// `queue` has the dirtiest log last.
    async fn keep_cleaning(&'static self, cleaner: &'static Cleaner, queue: Rc<RefCell<Vec<Due>>>) {
        let mut has_cleaned = false;
        loop {
            if !std::mem::take(&mut has_cleaned) {
                runtime::sleep(cleaner.backoff).await;
            }
            if queue.borrow().is_empty() {
                let mut due = Vec::new();
                for shard in self.node.lanes.shards() {
                    due.extend(self.on(shard, Self::logs_due).await);
                }
                due.sort_by(|one, other| one.dirtiness.0.total_cmp(&other.dirtiness.0));
                queue.replace(due);
            }
            let next = || queue.borrow_mut().pop();
            while let Some(Due { shard, id, .. }) = next() {
                has_cleaned |= self.on(shard, move |owner| owner.compact(id, cleaner)).await;
            }
        }
    }

    async fn logs_due(&'static self) -> Vec<Due> {
        let mut due = Vec::new();
        for partition in self.partitions() {
            let dirtiness = partition.log.compaction_due(cleanable_end(&partition));
            due.extend(dirtiness.map(|dirtiness| Due { dirtiness, shard: self.id, id: partition.log.dir.id }));
            runtime::yield_if_needed().await;
        }
        due
    }

    async fn compact(&'static self, id: PartitionId, cleaner: &'static Cleaner) -> bool {
        let Ok(partition) = self.partition(id) else { return false };
        let pass = partition.log.compact(cleaner, cleanable_end(&partition), self.may_lack_markers(id));
        partition.announcing_start(pass).await
    }

    /// Whether some replica may not have all that is committed. If it never saw a marker, the transaction would stay
    /// open there, or end as its producer's next one does.
    fn may_lack_markers(&self, id: PartitionId) -> bool {
        let view = self.known_view();
        let state = view.by_id(id.topic.0).ok().and_then(|placed| placed.topic.partition(id.index));
        state.is_none_or(|state| state.isr.len() < state.replicas.len())
    }
}
