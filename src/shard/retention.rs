//! Applies retention to a shard's logs, many at once.
//!
//! Each removal waits for the disk, so one log at a time falls behind producers that keep the disk busy.

use std::cell::RefCell;
use std::collections::HashSet;
use std::rc::Rc;

use super::upkeep::repeat;
use super::{Partition, Shard};
use crate::runtime::{self, Notify};
use crate::types::PartitionId;

/// For each shard and log folder.
const LOGS_AT_ONCE: usize = 32;

/// The logs of one folder whose retention is under way.
#[derive(Default)]
struct Running {
    logs: RefCell<HashSet<PartitionId>>,
    ended: Notify,
}

impl Shard {
    /// Each folder has its own round, so that a slow one holds up no other.
    pub(super) fn start_retention(&'static self) {
        let config = &self.node.config;
        for disk in self.node.storage.disks() {
            let running = Rc::new(Running::default());
            repeat(config.log_initial_task_delay_ms, config.log_retention_check_interval_ms, async move || {
                for partition in self.partitions() {
                    if std::ptr::eq(partition.log.dir.disk(), disk) {
                        running.begin(partition).await;
                    }
                    runtime::yield_if_needed().await;
                }
            });
        }
    }
}

impl Running {
    /// Waits only for a place. A log that is still busy with an earlier round is left for the next.
    async fn begin(self: &Rc<Self>, partition: Rc<Partition>) {
        self.ended.until(|| self.logs.borrow().len() < LOGS_AT_ONCE).await;
        if !self.logs.borrow_mut().insert(partition.id()) {
            return;
        }
        let running = self.clone();
        runtime::run_now(async move {
            // A failure has taken the folder offline, which the other partitions find out for themselves.
            let _ = partition.announcing_start(partition.log.apply_retention(runtime::now().wall_ms)).await;
            running.logs.borrow_mut().remove(&partition.id());
            running.ended.wake_all();
        });
    }
}
