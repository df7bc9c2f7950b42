//! Gathers every shard's part of the folders' checkpoints: while the node runs, after a deletion, and as it stops.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use super::{Partition, Shard};
use crate::log::checkpoint::{self, Checkpoint, CheckpointEntry};
use crate::log::storage::with_descriptors;
use crate::runtime::lanes::ShardId;
use crate::runtime::{self, oneshot};
use crate::types::PartitionId;

/// Checkpoint entries, each with the index of its log folder.
type Entries = Vec<(usize, PartitionId, CheckpointEntry)>;

#[derive(Default)]
pub(super) struct Checkpoints {
    /// How many rounds have begun.
    rounds: Cell<u64>,
    /// What each folder's file says, once this process has written it.
    stored: RefCell<Vec<Checkpoint>>,
}

impl Shard {
    /// Stores every log's recovery point, start offset and high watermark. A folder in which that fails goes offline.
    pub async fn checkpoint(&'static self) {
        self.on(ShardId::FIRST, Self::write_checkpoints).await;
    }

    async fn write_checkpoints(&'static self) {
        let asked_in_round = self.checkpoints.rounds.get();
        let _turn = self.checkpointing.take().await;
        // A round that began after the request has already stored what it is about.
        if self.checkpoints.rounds.get() > asked_in_round {
            return;
        }
        self.checkpoints.rounds.set(asked_in_round + 1);
        let gather = |shard: &'static Shard| async move {
            let partitions = shard.partitions();
            partitions.iter().flat_map(|partition| shard.entries(partition, partition.log.checkpoint_entry())).collect()
        };
        let checkpoints = self.gather_checkpoints(gather).await;
        for (index, (disk, checkpoint)) in self.node.storage.disks().iter().zip(&checkpoints).enumerate() {
            if self.checkpoints.stored.borrow().get(index) != Some(checkpoint) && !disk.folder.is_offline() {
                let (folder, checkpoint) = (disk.folder.clone(), checkpoint.clone());
                if let Err(error) =
                    disk.syncs.run(move || with_descriptors(|| checkpoint::store(&folder, &checkpoint))).await
                {
                    disk.folder.fail(&error, "writing the checkpoint");
                }
            }
        }
        self.checkpoints.stored.replace(checkpoints);
    }

    /// Closes every shard's logs, and gives the checkpoints that hold once the folders are synced.
    /// It runs on the first shard, which writes no checkpoint afterwards.
    pub async fn close_all_logs(&'static self) -> Vec<Checkpoint> {
        std::mem::forget(self.checkpointing.take().await);
        self.gather_checkpoints(Self::close_logs).await
    }

    async fn close_logs(&'static self) -> Entries {
        let close = |partition: Rc<Partition>| {
            let (sender, receiver) = oneshot::channel();
            runtime::run_now(async move {
                sender.send(Entries::from_iter(self.entries(&partition, partition.log.close().await)))
            });
            receiver
        };
        let mut entries = Vec::new();
        for closing in self.partitions().into_iter().map(close).collect::<Vec<_>>() {
            entries.extend(closing.await.unwrap_or_default());
        }
        // What was left of a deleted partition would take up space until the next start, or become a stray there.
        while Rc::strong_count(&self.deleting) > 1 {
            runtime::sleep(Duration::from_millis(1)).await;
        }
        entries
    }

    /// Removes the files of a partition that this shard no longer has. A stop waits for that.
    pub(super) fn start_deleting(&'static self, partition: Rc<Partition>, may_return: bool) {
        let deleting = self.deleting.clone();
        runtime::run_now(async move {
            let had_folder = partition.log.delete().await;
            drop(deleting);
            if had_folder {
                if may_return {
                    // The old entry must not vouch for the new files, which wait for the name.
                    self.checkpoint().await;
                }
                partition.log.release_name();
            }
        });
    }

    async fn gather_checkpoints<F: Future<Output = Entries> + 'static>(
        &'static self,
        gather: fn(&'static Shard) -> F,
    ) -> Vec<Checkpoint> {
        let mut checkpoints = vec![Checkpoint::new(); self.node.storage.disks().len()];
        for entries in self.node.lanes.shards().map(|shard| self.on(shard, gather)).collect::<Vec<_>>() {
            for (disk, id, entry) in entries.await {
                checkpoints[disk].insert(id, entry);
            }
        }
        checkpoints
    }

    /// A log that is moving is listed in both folders, since a crash may leave it in either.
    fn entries(
        &self,
        partition: &Partition,
        entry: Option<CheckpointEntry>,
    ) -> impl Iterator<Item = (usize, PartitionId, CheckpointEntry)> {
        let (log, disks) = (&partition.log, self.node.storage.disks());
        let homes = [log.dir.disk()].into_iter().chain(log.move_progress().map(|progress| progress.target));
        homes
            .filter_map(move |home| Some((disks.iter().position(|disk| std::ptr::eq(disk, home))?, log.dir.id, entry?)))
    }
}
