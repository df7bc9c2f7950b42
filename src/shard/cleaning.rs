//! Chooses which of the node's logs to compact next.
//!
//! The first shard runs one task for each cleaner thread. They work through the logs that are due, dirtiest first, and
//! then ask every shard again. So a log that is always dirty cannot keep the others waiting.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use futures_lite::FutureExt;

use super::{Partition, Shard};
use crate::config::BrokerConfig;
use crate::log::cleaner::{Cleaner, Dirtiness, THREADS_MAX};
use crate::runtime::{self, lanes::ShardId};
use crate::types::{Offset, PartitionId};

struct Due {
    dirtiness: Dirtiness,
    shard: ShardId,
    id: PartitionId,
}

/// What the cleaning tasks share.
struct Cleaning {
    /// With the settings that it was made from.
    cleaner: RefCell<(Arc<Cleaner>, Arc<BrokerConfig>)>,
    /// The dirtiest log comes last.
    queue: RefCell<Vec<Due>>,
}

impl Cleaning {
    /// The cleaner that the settings in force give.
    fn cleaner(&self, shard: &Shard) -> Arc<Cleaner> {
        let (cleaner, config) = &mut *self.cleaner.borrow_mut();
        if !Arc::ptr_eq(config, &shard.config()) {
            *config = shard.config().clone();
            *cleaner = Arc::new(cleaner.reconfigured(config));
        }
        cleaner.clone()
    }
}

/// The cleaner neither maps nor changes anything from here on. A record that might still be taken back must not
/// replace an older one.
fn cleanable_end(partition: &Partition) -> Offset {
    partition.log.stable_offset()
}

impl Shard {
    pub(super) fn start_cleaning(&'static self) {
        let cleaner = RefCell::new((Arc::new(Cleaner::new(&self.config())), self.config().clone()));
        let cleaning = Rc::new(Cleaning { cleaner, queue: RefCell::default() });
        let start_tasks = async move {
            for number in 0..THREADS_MAX {
                self.reconfigured.until(|| number < cleaning.cleaner(self).threads).await;
                runtime::spawn(self.keep_cleaning(number, cleaning.clone())).detach();
            }
        };
        runtime::spawn(start_tasks).detach();
    }

    /// The task rests while `log.cleaner.threads` is not above its `number`.
    async fn keep_cleaning(&'static self, number: usize, cleaning: Rc<Cleaning>) {
        let (queue, mut has_cleaned) = (&cleaning.queue, false);
        let is_wanted = || number < cleaning.cleaner(self).threads;
        loop {
            if !std::mem::take(&mut has_cleaned) {
                let backoff = cleaning.cleaner(self).backoff;
                runtime::sleep(backoff).or(self.reconfigured.until(|| cleaning.cleaner(self).backoff != backoff)).await;
            }
            self.reconfigured.until(is_wanted).await;
            if queue.borrow().is_empty() {
                let mut due = Vec::new();
                for shard in self.node.lanes.shards() {
                    due.extend(self.on(shard, Self::logs_due).await);
                }
                due.sort_by(|one, other| one.dirtiness.0.total_cmp(&other.dirtiness.0));
                queue.replace(due);
            }
            let next = || is_wanted().then(|| queue.borrow_mut().pop()).flatten();
            while let Some(Due { shard, id, .. }) = next() {
                let cleaner = cleaning.cleaner(self);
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

    async fn compact(&'static self, id: PartitionId, cleaner: Arc<Cleaner>) -> bool {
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
