//! Removes the end of a follower's log, or all of it, so that it matches its leader's.
//!
//! - Writes in flight, seals and a compaction's swap finish first. Nothing is appended or read meanwhile.
//! - The checkpoint stops vouching for the offsets in question before any is reused.
//! - Ranges that were lent to replies are revoked before their bytes change.

use std::rc::Rc;
use std::sync::Arc;

use super::recent::Recent;
use super::{Log, Segment, State, Unavailable};
use crate::log::records::Lease;
use crate::log::storage::with_descriptors;
use crate::log::truncation::{self, Kept, Truncated};
use crate::replica::epochs::Epochs;
use crate::replica::outcomes::Outcomes;
use crate::replica::producers::Producers;
use crate::replica::rewind::Rewind;
use crate::runtime;
use crate::types::Offset;

#[derive(Clone, Copy, Debug)]
pub enum Cut {
    /// Every batch that reaches this offset. If that is all of them, the log begins again there.
    From(Offset),
    /// Everything. The log begins again at this offset.
    All(Offset),
}

impl Log {
    /// `checkpoint` must store the folder's checkpoint. It is awaited only if the present one says too much.
    pub async fn cut(self: &Rc<Self>, cut: Cut, checkpoint: impl Future<Output = ()>) -> Result<(), Unavailable> {
        self.state.borrow_mut().is_cutting = true;
        self.state.borrow().compaction.cancel();
        self.write();
        self.writer_moved.until(|| !self.state.borrow().is_writing).await;
        drop(self.upkeep.take().await);

        let cut = match cut {
            Cut::From(offset) if offset <= self.start_offset() => Cut::All(offset),
            cut => cut,
        };
        if self.state.borrow_mut().stop_vouching(cut) {
            // Without the turn, because a stop holds back checkpoints and then waits for that.
            checkpoint.await;
        }
        let _turns = (self.upkeep.take().await, self.loading.take().await);
        let outcome = if self.state.borrow().is_closed || self.is_offline() {
            Err(Unavailable)
        } else {
            self.state.borrow().lease.revoke();
            self.state.borrow_mut().relocation.note_cut(if let Cut::From(offset) = cut { offset } else { Offset(0) });
            match cut {
                Cut::From(offset) => self.truncate(offset).await,
                Cut::All(offset) => self.begin_again(offset).await,
            }
        };
        let mut state = self.state.borrow_mut();
        (state.is_cutting, state.lease) = (false, Lease::default());
        outcome
    }

    async fn truncate(&self, offset: Offset) -> Result<(), Unavailable> {
        let (job, files) = {
            let state = &mut *self.state.borrow_mut();
            let place = state.place_of(offset);
            let kept = |segment: &Segment| Kept { base_offset: segment.base_offset, size_bytes: segment.written_bytes };
            let job = truncation::Job {
                dir: self.dir.now(),
                offset,
                segments: state.segments.range(..=place).map(kept).collect(),
                index: state.segments[place].index.clone(),
                interval_bytes: state.config.index_interval_bytes,
                producers: state
                    .rewind
                    .as_ref()
                    .filter(|_| state.outcomes.can_truncate(offset))
                    .and_then(|rewind| rewind.producers_at(offset)),
                now_wall_ms: runtime::now().wall_ms,
            };
            (job, state.take_files(place))
        };
        let done = self.dir.disk().syncs.run(move || (with_descriptors(|| job.run()), drop(files)).0).await;
        let Truncated { index, tail, producers, outcomes } = done.map_err(|error| self.fail(&error, "truncating"))?;

        let state = &mut *self.state.borrow_mut();
        let (base_offset, end_offset) = (index.base_offset(), index.next_offset());
        state.segments.truncate(state.place_of(base_offset) + 1);
        let active = state.active();
        (active.written_bytes, active.max_timestamp) = (index.size_bytes(), index.max_timestamp());
        (active.index, active.index_memory, active.is_sealed) = (Some(Arc::new(index)), None, false);
        (active.trusted_from, active.diagnosis) = (active.written_bytes, None);
        state.write_after(&tail);
        state.epochs.truncate(end_offset);
        if let Some(mut replayed) = outcomes {
            replayed.trim(state.outcomes.floor().min(end_offset));
            state.outcomes = replayed;
        }
        state.outcomes.truncate(end_offset);
        state.end_at(end_offset, producers);
        Ok(())
    }

    async fn begin_again(self: &Rc<Self>, offset: Offset) -> Result<(), Unavailable> {
        let (files, has_folder) = {
            let state = &mut *self.state.borrow_mut();
            state.write_after(&[]);
            (state.take_files(0), state.has_folder)
        };
        if has_folder {
            let dir = self.dir.now();
            let empty = move || with_descriptors(|| truncation::empty(&dir, offset)).map(|()| drop(files));
            self.keep_up("emptying", empty).await?;
        }
        {
            let state = &mut *self.state.borrow_mut();
            state.segments =
                [Segment { has_file: has_folder, ..Segment::empty(offset, runtime::now().wall_ms) }].into();
            (state.epochs, state.outcomes) = (Epochs::default(), Outcomes::default());
            (state.start_offset, state.high_watermark) = (offset, offset);
            state.end_at(offset, Producers::default());
        }
        // The segment's name is all that says where the log stands.
        self.open_for_writing(offset).await?;
        if !has_folder {
            let dir = self.dir.now();
            self.keep_up("syncing", move || with_descriptors(|| dir.sync())).await?;
        }
        self.state.borrow_mut().recovery_point = offset;
        Ok(())
    }
}

impl State {
    /// Lowers what the checkpoint will say to what is sure to hold after `cut`. Says whether anything changed.
    fn stop_vouching(&mut self, cut: Cut) -> bool {
        let (kept, synced) = match cut {
            Cut::From(offset) => (offset, self.segments[self.place_of(offset)].base_offset),
            Cut::All(offset) => (offset, offset.min(self.segments[0].base_offset)),
        };
        let before = (self.start_offset, self.high_watermark, self.recovery_point);
        let after = (before.0.min(kept), before.1.min(kept), before.2.min(synced));
        (self.start_offset, self.high_watermark, self.recovery_point) = after;
        self.has_folder && after != before
    }

    /// The last segment is already as it should be.
    fn end_at(&mut self, end_offset: Offset, producers: Producers) {
        self.writing_base = self.active().base_offset;
        (self.end_offset, self.next_offset) = (end_offset, end_offset);
        self.start_offset = self.start_offset.min(end_offset);
        self.high_watermark = self.high_watermark.min(end_offset);
        self.rewind = self.rewind.take().map(|_| Rewind::new(end_offset, producers.clone()));
        self.producers = producers;
        self.named_base = None;
        self.recent = Recent::default();
        self.compaction.forget_from(self.writing_base);
    }
}
