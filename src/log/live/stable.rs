//! What a log tells readers of committed data: how far they may read, and which transactions they must skip.

use std::cell::Ref;
use std::io;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use super::{Log, ReadError, Reader, Unavailable};
use crate::log::partition_dir::PartitionDir;
use crate::log::storage::with_descriptors;
use crate::log::{Records, aborts};
use crate::replica::outcomes::{Chunk, Span};
use crate::replica::producers::Producers;
use crate::runtime;
use crate::types::Offset;

/// The aborts with records in some offsets. The older ones have yet to be read from the disk.
pub(super) struct Aborted {
    offsets: Range<Offset>,
    chunks: Vec<Chunk>,
    recent: Vec<Span>,
}

impl Aborted {
    /// Gives them in the order of their markers. It blocks if there are chunks.
    pub fn load(self, dir: &PartitionDir) -> io::Result<Vec<Span>> {
        let mut spans = Vec::new();
        for chunk in self.chunks {
            let stored = with_descriptors(|| aborts::load(dir, chunk))?;
            spans.extend(stored.into_iter().filter(|span| span.overlaps(&self.offsets)));
        }
        spans.extend(self.recent);
        Ok(spans)
    }
}

impl Log {
    pub fn producers(&self) -> Ref<'_, Producers> {
        Ref::map(self.state.borrow(), |state| &state.producers)
    }

    /// How many producers are in memory. A log that has other replicas holds each twice.
    pub fn producer_entries(&self) -> usize {
        let state = self.state.borrow();
        state.producers.count() + state.rewind.as_ref().map_or(0, |rewind| rewind.producer_count())
    }

    /// Forgets the quietest producers, until about `entries` remain.
    pub fn keep_producer_entries(&self, entries: usize) {
        let state = &mut *self.state.borrow_mut();
        let count = if state.rewind.is_some() { entries / 2 } else { entries };
        state.producers.keep_at_most(count);
        state.rewind.iter_mut().for_each(|rewind| rewind.keep_at_most(count));
    }

    /// The last stable offset. It lies between the start and the high watermark.
    pub fn stable_offset(&self) -> Offset {
        let state = self.state.borrow();
        state.outcomes.stable_offset(state.producers.first_open(), state.high_watermark).max(state.start_offset)
    }

    /// Reads below the last stable offset, and gives the aborted transactions that may have records in the result.
    pub async fn read_committed(
        self: &Rc<Self>,
        offset: Offset,
        max_bytes: usize,
        at_least_one: bool,
    ) -> Result<(Records, Vec<Span>), ReadError> {
        let floor = || self.state.borrow().outcomes.floor();
        loop {
            let (floor_before, stable_offset, folder) = (floor(), self.stable_offset(), self.dir.folder());
            let records = self.read(Reader::Committed, offset, max_bytes, at_least_one).await?;
            let found = if records.pieces.is_empty() || !self.state.borrow().outcomes.has_aborts_from(offset) {
                Ok(Vec::new())
            } else {
                match self.aborted(offset..records.end_bound().min(stable_offset)) {
                    Aborted { chunks, recent, .. } if chunks.is_empty() => Ok(recent),
                    aborted => {
                        let dir = self.dir.now();
                        Box::pin(self.dir.disk().reads.run(move || aborted.load(&dir))).await
                    }
                }
            };
            if found.is_err() {
                // A move to another log folder has this turn while it takes the files away.
                drop(self.loading.take().await);
                if !Arc::ptr_eq(folder, self.dir.folder()) {
                    continue;
                }
            }
            // Otherwise the records may be from a file that has since been removed, and their aborts forgotten.
            if floor() == floor_before || floor() <= offset {
                return found.map(|spans| (records, spans)).map_err(|error| self.report(&error));
            }
        }
    }

    pub(super) fn aborted(&self, offsets: Range<Offset>) -> Aborted {
        let outcomes = &self.state.borrow().outcomes;
        let offsets = offsets.start.max(outcomes.floor())..offsets.end;
        let (chunks, recent) = outcomes.aborted(&offsets);
        Aborted { offsets, chunks, recent }
    }

    /// Moves the oldest aborts from memory to the disk, if there are enough of them.
    pub(super) fn store_aborts_if_due(self: &Rc<Self>) {
        let mut state = self.state.borrow_mut();
        if !state.outcomes.has_chunk_due() || std::mem::replace(&mut state.is_storing_aborts, true) {
            return;
        }
        drop(state);
        let log = self.clone();
        runtime::run_now(async move {
            // After a failure the folder is offline, and nothing more is tried.
            while let Ok(has_stored) = log.store_chunk().await {
                if !has_stored {
                    return log.state.borrow_mut().is_storing_aborts = false;
                }
            }
        });
    }

    async fn store_chunk(&self) -> Result<bool, Unavailable> {
        let _turn = self.upkeep.take().await;
        let due =
            Some(self.state.borrow()).filter(|state| !state.is_closed).and_then(|state| state.outcomes.due_chunk());
        let Some((chunk, spans)) = due else { return Ok(false) };
        let (dir, stored) = (self.dir.now(), spans.clone());
        self.keep_up("storing aborts in", move || with_descriptors(|| aborts::store(&dir, chunk, &stored))).await?;
        // A chunk that is not taken into use is removed at the next start.
        self.state.borrow_mut().outcomes.on_stored(chunk, &spans);
        Ok(true)
    }

    /// Forgets the aborts whose markers are below `floor`, and whose records are gone. The caller has the turn.
    pub(super) async fn forget_aborts(&self, floor: Offset) -> Result<(), Unavailable> {
        let (dir, chunks) = (self.dir.now(), self.state.borrow_mut().outcomes.trim(floor));
        if chunks.is_empty() {
            return Ok(());
        }
        self.keep_up("removing aborts in", move || with_descriptors(|| aborts::remove(&dir, &chunks))).await
    }
}
