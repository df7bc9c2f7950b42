//! The writer, which empties a log's queue. All the batches that are ready share one write.

use std::collections::VecDeque;
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use super::{Log, Queued, Unavailable};
use crate::config::IoMode;
use crate::log::file::SegmentFile;
use crate::purgatory::shrink_if_drained;
use crate::record::PREFIX_BYTES;
use crate::runtime;
use crate::types::Offset;

/// A batch takes two of the 1,024 slices that `pwritev` allows, and the zeros after them one.
const RUN_BATCHES_MAX: usize = 511;
/// A run ends with the batch that brings it to this size.
const RUN_MAX_BYTES: usize = 4 << 20;
/// Each finished segment holds its index and a snapshot until it is sealed. With this many, the next roll waits.
pub(super) const UNSEALED_MAX: u64 = 16;
const FULL_DISK_RETRY: Duration = Duration::from_millis(100);

/// The batches at the front of the queue that go into one write.
#[derive(Clone, Copy, Default)]
pub(super) struct Run {
    pub batches: usize,
    pub size_bytes: usize,
    pub next_offset: Offset,
}

impl Run {
    fn at_front(queue: &VecDeque<Queued>) -> Self {
        let mut run = Self::default();
        for queued in queue.iter().take(RUN_BATCHES_MAX) {
            match queued {
                Queued::Batch { rest, next_offset, .. } if run.size_bytes < RUN_MAX_BYTES => {
                    let size_bytes = run.size_bytes + PREFIX_BYTES + rest.len();
                    run = Self { batches: run.batches + 1, size_bytes, next_offset: *next_offset };
                }
                _ => break,
            }
        }
        run
    }

    /// The run's bytes, in order.
    pub fn slices(self, queue: &VecDeque<Queued>) -> impl Iterator<Item = &[u8]> {
        queue.iter().take(self.batches).flat_map(|queued| match queued {
            Queued::Batch { prefix, rest, .. } => [&prefix[..], rest],
            Queued::Roll { .. } | Queued::Move => unreachable!("a run has only batches"),
        })
    }
}

impl Log {
    /// Writes what is queued. In page-cache mode that is usually done when this returns.
    pub fn write(self: &Rc<Self>) {
        {
            let mut state = self.state.borrow_mut();
            if state.is_writing || state.queue.is_empty() {
                return;
            }
            state.is_writing = true;
        }
        let log = self.clone();
        runtime::run_now(async move {
            if log.write_queue().await.is_err() {
                log.state.borrow_mut().queue.clear();
                (log.on_progress)(0);
            }
            log.state.borrow_mut().is_writing = false;
            log.writer_moved.wake_all();
        });
    }

    async fn write_queue(self: &Rc<Self>) -> Result<(), Unavailable> {
        while !self.state.borrow().queue.is_empty() {
            if self.is_offline() {
                return Err(Unavailable);
            }
            let (base_offset, open) = {
                let mut state = self.state.borrow_mut();
                (state.writing_base, state.writing().use_file())
            };
            // The slow steps are boxed, so that the usual write allocates little.
            let file = match open {
                Some(file) => file,
                None => Box::pin(self.open_for_writing(base_offset)).await?,
            };
            let run = Run::at_front(&self.state.borrow().queue);
            if run.batches == 0 {
                drop(file);
                if matches!(self.state.borrow().queue[0], Queued::Move) {
                    Box::pin(self.rest_for_move()).await;
                } else {
                    Box::pin(self.enter_next_segment()).await?;
                }
            } else {
                self.write_run(run, file).await?;
            }
        }
        Ok(())
    }

    async fn write_run(self: &Rc<Self>, run: Run, file: Arc<SegmentFile>) -> Result<(), Unavailable> {
        let position = self.state.borrow_mut().writing().written_bytes;
        loop {
            let written = match self.dir.folder().io_mode {
                IoMode::PageCache => self.write_buffered(run, &file, position).await,
                IoMode::Direct => Box::pin(self.dir.disk().wait_for(self.write_direct(run, position))).await,
            };
            let Err(error) = written else { break };
            Box::pin(self.wait_for_room(error)).await?;
        }
        self.storage.note_written(self.dir.disk(), run.size_bytes as u64);
        if self.must_sync_before_answering(run.next_offset) {
            Box::pin(self.sync(run.next_offset, file)).await?;
        }
        {
            let state = &mut *self.state.borrow_mut();
            state.recent.remember(run, &state.queue, state.end_offset, self.storage.limits.caches);
            state.queue.drain(..run.batches);
            shrink_if_drained(&mut state.queue);
            state.writing().written_bytes += run.size_bytes as u64;
            (state.end_offset, state.is_starved) = (run.next_offset, false);
        }
        self.schedule_sync();
        (self.on_progress)(run.size_bytes);
        self.writer_moved.wake_all();
        Ok(())
    }

    /// Fails the folder, unless the write failed for lack of space. Its batches have their offsets, so they can only wait.
    async fn wait_for_room(&self, error: io::Error) -> Result<(), Unavailable> {
        let disk = self.dir.disk();
        // A direct write that stops short gives no cause.
        let is_short = error.kind() == io::ErrorKind::WriteZero;
        if error.kind() != io::ErrorKind::StorageFull
            && !(is_short && disk.space().await.is_some_and(|space| space.headroom_bytes() <= 0))
        {
            return Err(self.fail(&error, "writing to"));
        }
        self.storage.note_full(disk);
        if disk.opens.run(move || disk.folder.shed_ballast()).await {
            return Ok(());
        }
        if !std::mem::replace(&mut self.state.borrow_mut().is_starved, true) {
            tracing::warn!("a write to {} waits until there is space: {error}", self.dir.path().display());
        }
        runtime::sleep(FULL_DISK_RETRY).await;
        let state = self.state.borrow();
        match (state.is_deleted, state.is_closed || self.is_offline()) {
            // Its produces have been refused already.
            (true, _) => Err(Unavailable),
            (false, true) => Err(self.fail(&error, "writing to")),
            (false, false) => Ok(()),
        }
    }

    /// Creates the next segment, and leaves the finished one to be sealed meanwhile.
    async fn enter_next_segment(self: &Rc<Self>) -> Result<(), Unavailable> {
        let Some(Queued::Roll { base_offset, snapshot }) = self.state.borrow_mut().queue.pop_front() else {
            unreachable!("the caller has seen the roll");
        };
        self.upkeep.until_fewer_than(UNSEALED_MAX).await;
        self.open_for_writing(base_offset).await?;
        let finished_base = {
            let mut state = self.state.borrow_mut();
            state.write_after(&[]);
            std::mem::replace(&mut state.writing_base, base_offset)
        };
        runtime::run_now(self.clone().seal(finished_base, snapshot, base_offset));
        self.writer_moved.wake_all();
        Ok(())
    }
}
