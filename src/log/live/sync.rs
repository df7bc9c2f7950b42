//! Makes a log durable: seals, `flush.messages` and `flush.ms`, and the end of its life.
//!
//! Only a sync that succeeded moves the recovery point. One that failed is never tried again.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use super::{Log, Unavailable};
use crate::log::checkpoint::CheckpointEntry;
use crate::log::file::SegmentFile;
use crate::log::index::SegmentIndex;
use crate::log::seal::seal;
use crate::log::snapshot::Snapshot;
use crate::log::storage::with_descriptors;
use crate::metrics;
use crate::runtime::{self, Pool};
use crate::types::Offset;

impl Log {
    /// Finishes the segment that ends at `next_base`.
    pub(super) async fn seal(self: Rc<Self>, base_offset: Offset, snapshot: Snapshot, next_base: Offset) {
        let index = self.state.borrow_mut().segment(base_offset).and_then(|segment| segment.index.clone());
        let index = index.expect("a segment keeps its index until it is sealed");
        let _turn = self.upkeep.take().await;
        let began_us = runtime::monotonic_us();
        if self.store_index(index.clone(), snapshot, true).await.is_ok() {
            metrics::count_flush(runtime::monotonic_us() - began_us, None);
            self.keep_sealed_index(base_offset, index);
            self.advance_recovery_point(next_base);
        }
    }

    /// Stores what belongs beside a segment that will not grow. The caller has the turn, and held no file
    /// while it waited for that.
    async fn store_index(&self, index: Arc<SegmentIndex>, snapshot: Snapshot, sync: bool) -> Result<(), Unavailable> {
        let (dir, base_offset) = (self.dir.now(), index.base_offset());
        let file = self.state.borrow_mut().segment(base_offset).and_then(|segment| segment.file.clone());
        let store = move || {
            let file = file.clone().map_or_else(|| SegmentFile::open(&dir, base_offset).map(Arc::new), Ok)?;
            seal(&dir, &file, &index, Some(&snapshot), sync)
        };
        self.keep_up("sealing a segment in", move || with_descriptors(store)).await
    }

    pub(super) fn must_sync_before_answering(&self, end_offset: Offset) -> bool {
        let state = self.state.borrow();
        let unsynced = (end_offset - state.recovery_point) as u64;
        state.config.flush_ms == Some(0) || state.config.flush_messages.is_some_and(|limit| unsynced >= limit)
    }

    /// Makes everything below `end_offset` durable. `file` is the segment being written.
    pub(super) async fn sync(&self, end_offset: Offset, file: Arc<SegmentFile>) -> Result<(), Unavailable> {
        let (base_offset, lease) = (self.state.borrow().writing_base, self.state.borrow().lease.clone());
        // The seals of all earlier segments are ahead in the line.
        let _turn = self.upkeep.take().await;
        // After a cut, these offsets are those of other batches.
        if lease.is_revoked() {
            return Ok(());
        }
        let unnamed = (self.state.borrow().named_base < Some(base_offset)).then(|| self.dir.now());
        let work = move || file.sync().and_then(|()| unnamed.map_or(Ok(()), |dir| with_descriptors(|| dir.sync())));
        let began_us = runtime::monotonic_us();
        self.dir.disk().wait_for(self.keep_up("syncing", work)).await?;
        metrics::count_flush(runtime::monotonic_us() - began_us, Some(self.dir.id.topic));
        self.state.borrow_mut().named_base = Some(base_offset);
        self.advance_recovery_point(end_offset);
        Ok(())
    }

    /// Sees to it that what was just written is synced within `flush.ms`.
    pub(super) fn schedule_sync(self: &Rc<Self>) {
        let delay = {
            let mut state = self.state.borrow_mut();
            match state.config.flush_ms {
                // A timer from before `flush.ms` was lowered would come too late.
                Some(delay_ms @ 1..) if state.flush_timer_ms.is_none_or(|running_ms| delay_ms < running_ms) => {
                    state.flush_timer_ms = Some(delay_ms);
                    Duration::from_millis(delay_ms)
                }
                _ => return,
            }
        };
        let log = Rc::downgrade(self);
        runtime::run_now(async move {
            runtime::sleep(delay).await;
            if let Some(log) = log.upgrade() {
                // A failure has taken the folder offline, and nobody waits for this.
                let _ = log.sync_written().await;
            }
        });
    }

    async fn sync_written(self: &Rc<Self>) -> Result<(), Unavailable> {
        self.state.borrow_mut().flush_timer_ms = None;
        loop {
            let (base_offset, end_offset, file) = {
                let mut state = self.state.borrow_mut();
                if state.is_closed || state.is_cutting || state.end_offset <= state.recovery_point {
                    return Ok(());
                }
                (state.writing_base, state.end_offset, state.writing().use_file())
            };
            match file {
                Some(file) => return self.sync(end_offset, file).await,
                None => self.load(base_offset).await.map_err(|error| self.fail(&error, "opening a segment in"))?,
            }
        }
    }

    /// Refuses further appends, writes those that are queued, and stores the active segment's index.
    ///
    /// The entry is true only once the caller has synced the folder.
    pub async fn close(self: &Rc<Self>) -> Option<CheckpointEntry> {
        self.finish_writing().await;
        let _turn = self.upkeep.take().await;
        let entry = self.checkpoint_entry()?;
        let (index, snapshot) = {
            let mut state = self.state.borrow_mut();
            (
                state.active().index.clone()?,
                Snapshot::new(state.next_offset, &state.producers, &state.outcomes, &state.epochs),
            )
        };
        self.store_index(index, snapshot, false).await.ok()?;
        Some(CheckpointEntry { recovery_point: self.end_offset(), ..entry })
    }

    /// Removes the log's folder, once nothing is at work in it. If it had one, `release_name` must follow.
    pub async fn delete(self: &Rc<Self>) -> bool {
        self.state.borrow_mut().is_deleted = true;
        futures_lite::future::zip(self.cancel_move(), self.finish_writing()).await;
        let _turns = (self.upkeep.take().await, self.loading.take().await);
        let has_folder = self.state.borrow().has_folder;
        if has_folder {
            let (dir, files) = (self.dir.now(), self.state.borrow_mut().take_files(0));
            let work = move || with_descriptors(|| dir.delete()).map(|()| drop(files));
            let _ = self.keep_up_on(&self.dir.disk().purges, "deleting", work).await;
        }
        has_folder
    }

    /// Lets a later life of the partition create its folder.
    pub fn release_name(&self) {
        self.storage.release_name(&self.dir.now());
    }

    async fn finish_writing(self: &Rc<Self>) {
        self.state.borrow_mut().is_closed = true;
        self.state.borrow().compaction.cancel();
        self.write();
        self.writer_moved.until(|| !self.state.borrow().is_writing).await;
    }

    /// Runs a slow change to the folder on a helper thread, unless the folder is offline. The caller has the turn.
    pub(super) async fn keep_up(
        &self,
        what: &str,
        work: impl FnOnce() -> std::io::Result<()> + Send + 'static,
    ) -> Result<(), Unavailable> {
        self.keep_up_on(&self.dir.disk().syncs, what, work).await
    }

    pub(super) async fn keep_up_on(
        &self,
        pool: &Pool,
        what: &str,
        work: impl FnOnce() -> std::io::Result<()> + Send + 'static,
    ) -> Result<(), Unavailable> {
        if self.is_offline() {
            return Err(Unavailable);
        }
        pool.run(work).await.map_err(|error| self.fail(&error, what))
    }

    fn advance_recovery_point(&self, offset: Offset) {
        let mut state = self.state.borrow_mut();
        if !state.is_cutting {
            state.recovery_point = state.recovery_point.max(offset);
        }
    }
}
