//! A shard's periodic work: retention, expiry of producers, idle files and checkpoints.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use super::{Partition, Shard};
use crate::log;
use crate::log::checkpoint::{self, Checkpoint, CheckpointEntry};
use crate::log::storage::with_descriptors;
use crate::runtime::lanes::ShardId;
use crate::runtime::{self, oneshot};
use crate::types::PartitionId;

/// What nobody has used for between one and two of these is given back.
const IDLE_SWEEP_MS: u64 = 10_000;
const CLOCK_CHECK_MS: u64 = 1000;
/// Smaller steps of the wall clock are not worth a warning.
const JUMP_MIN_MS: i64 = 10_000;

/// Checkpoint entries, each with the index of its log folder.
pub type Entries = Vec<(usize, PartitionId, CheckpointEntry)>;

#[derive(Default)]
pub(super) struct Checkpoints {
    /// How many rounds have begun.
    rounds: Cell<u64>,
    /// What each folder's file says, once this process has written it.
    stored: RefCell<Vec<Checkpoint>>,
}

impl Shard {
    pub(super) fn start_upkeep(&'static self) {
        let config = &self.node.config;
        let delay_ms = config.log_initial_task_delay_ms;
        repeat(delay_ms, config.log_retention_check_interval_ms, async move || {
            for partition in self.partitions() {
                // A failure has taken the folder offline, which the other partitions find out for themselves.
                let _ = partition.announcing_start(partition.log.apply_retention(runtime::now().wall_ms)).await;
                runtime::yield_if_needed().await;
            }
        });
        let expiry_ms = config.producer_id_expiration_check_interval_ms;
        let last_round = Cell::new(runtime::now());
        repeat(expiry_ms, expiry_ms, async move || {
            // A jump counts only from the next round on, by when the active producers have written again.
            let now = runtime::now();
            let wall_ms = now.wall_ms - now.jump_ms(last_round.replace(now)).max(0);
            for partition in self.partitions() {
                partition.log.expire_producers(wall_ms, self.config().producer_id_expiration_ms);
                partition.gate.borrow_mut().expire(now.monotonic_ms);
                runtime::yield_if_needed().await;
            }
        });
        repeat(IDLE_SWEEP_MS, IDLE_SWEEP_MS, async move || {
            log::close_idle_segments();
            for partition in self.partitions() {
                if !partition.is_watched() {
                    partition.log.forget_unread();
                }
                partition.log.trim_if_idle().await;
                runtime::yield_if_needed().await;
            }
        });
        if self.id == ShardId::FIRST {
            self.start_cleaning();
            watch_wall_clock();
            repeat(delay_ms, config.log_flush_offset_checkpoint_interval_ms, async move || self.checkpoint().await);
            let interval_ms = config.replication.high_watermark_checkpoint_interval_ms;
            repeat(interval_ms, interval_ms, async move || {
                // The high watermark of an only replica is its end, which recovery finds.
                if self.view().image.brokers().nth(1).is_some() {
                    self.checkpoint().await;
                }
            });
        }
    }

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

fn watch_wall_clock() {
    let last = Cell::new(runtime::now());
    repeat(CLOCK_CHECK_MS, CLOCK_CHECK_MS, async move || {
        let now = runtime::now();
        let jump_ms = now.jump_ms(last.replace(now));
        if jump_ms.abs() >= JUMP_MIN_MS {
            tracing::warn!(
                "the wall clock jumped {} s {}; timeouts do not follow it, but retention.ms, offsets.retention.minutes, \
                 message.timestamp.after.max.ms and the expiry of certificates and tokens do",
                jump_ms.abs() / 1000,
                if jump_ms > 0 { "ahead" } else { "back" },
            );
        }
    });
}

fn repeat(delay_ms: u64, interval_ms: u64, work: impl AsyncFn() + 'static) {
    let repeated = async move {
        runtime::sleep(Duration::from_millis(delay_ms)).await;
        loop {
            work().await;
            runtime::sleep(Duration::from_millis(interval_ms.max(1))).await;
        }
    };
    runtime::spawn(repeated).detach();
}
