//! Writes to the page cache.
//!
//! The kernel's work on an append goes by the folio, and it makes a folio no larger than the write that first reaches
//! it. So a busy log fills its writes up with zeros to the next [`FOLIO_BYTES`], which those after overwrite, and has
//! its blocks allocated ahead. That takes a write of 15 KiB from 0.8 s of CPU per GiB to 0.3.
//!
//! - Zeros follow the batches for as long as allocated blocks do, so sealing and recovery, which cut those, free them.
//! - What is allocated ahead follows the log's rate, and a log that slows down is cut back to its batches.

use std::io::{self, IoSlice};
use std::rc::Rc;
use std::sync::Arc;

use smallvec::SmallVec;

use super::Log;
use super::write::Run;
use crate::log::file::{FOLIO_BYTES, SegmentFile};
use crate::log::storage::is_out_of_descriptors;
use crate::runtime::file;

/// A log counts as busy once it has written this much since the last call of [`Log::trim_if_idle`].
const BUSY_BYTES: u64 = 256 << 10;
/// Blocks are allocated for twice what the log has written since then, up to this.
const GROWTH_MAX_BYTES: u64 = 32 << 20;

static ZEROS: [u8; FOLIO_BYTES as usize] = [0; FOLIO_BYTES as usize];

/// What lies beyond the batches of the segment being written.
#[derive(Default)]
pub(super) struct BufferedWriter {
    busy_bytes: u64,
    /// Up to where blocks were asked for.
    asked_bytes: u64,
    /// Up to where they were granted, so that zeros cannot fill the disk.
    allocated_bytes: u64,
    /// Where the zeros end.
    padded_bytes: u64,
}

impl BufferedWriter {
    /// How far to allocate before a write that ends at `end`, if at all.
    fn growth(&mut self, end: u64, segment_bytes: u64) -> Option<u64> {
        let is_due = self.busy_bytes >= BUSY_BYTES && end >= self.asked_bytes && end < segment_bytes;
        is_due.then(|| {
            let wanted_bytes = end + (2 * self.busy_bytes).min(GROWTH_MAX_BYTES);
            self.asked_bytes = wanted_bytes.next_multiple_of(FOLIO_BYTES).min(segment_bytes);
            self.asked_bytes
        })
    }

    /// Counts a write of `size_bytes` that ends at `end`, and gives the zeros that follow it.
    fn padding(&mut self, end: u64, size_bytes: u64) -> &'static [u8] {
        self.busy_bytes += size_bytes;
        if end < self.padded_bytes || end >= self.allocated_bytes {
            return &[];
        }
        self.padded_bytes = (end + 1).next_multiple_of(FOLIO_BYTES).min(self.allocated_bytes);
        &ZEROS[..(self.padded_bytes - end) as usize]
    }
}

impl Log {
    pub(super) async fn write_buffered(&self, run: Run, file: &Arc<SegmentFile>, position: u64) -> io::Result<()> {
        let end = position + run.size_bytes as u64;
        let growth = {
            let state = &mut *self.state.borrow_mut();
            state.buffered.growth(end, state.config.segment_bytes)
        };
        if let Some(grown_bytes) = growth.filter(|_| self.dir.folder().has_large_folios) {
            Box::pin(self.allocate(file.clone(), position, grown_bytes)).await;
        }
        let state = &mut *self.state.borrow_mut();
        let padding = state.buffered.padding(end, run.size_bytes as u64);
        let slices = run.slices(&state.queue).chain(Some(padding).filter(|zeros| !zeros.is_empty()));
        file::write_all_at(&**file, &mut slices.map(IoSlice::new).collect::<SmallVec<[_; 32]>>(), position)
    }

    /// This only saves time, so where it is unsupported or does not fit, the writes go on without.
    async fn allocate(&self, file: Arc<SegmentFile>, position: u64, end: u64) {
        let disk = self.dir.disk();
        if disk.try_take_room(end - position) && disk.opens.run(move || file.allocate(position..end)).await.is_ok() {
            self.state.borrow_mut().buffered.allocated_bytes = end;
        }
    }

    /// Gives back the zeros and blocks beyond the last batch, unless the log has been busy since the last call.
    pub async fn trim_if_idle(self: &Rc<Self>) {
        let (base_offset, size_bytes, file) = {
            let mut state = self.state.borrow_mut();
            let is_at_work = state.is_writing || state.is_closed || state.is_cutting || self.is_offline();
            let was_busy = std::mem::take(&mut state.buffered.busy_bytes) >= BUSY_BYTES;
            if was_busy || is_at_work || state.buffered.allocated_bytes == 0 {
                return;
            }
            state.is_writing = true;
            (state.writing_base, state.writing().written_bytes, state.writing().file.clone())
        };
        let dir = self.dir.now();
        let trim = move || file.map_or_else(|| SegmentFile::open(&dir, base_offset).map(Arc::new), Ok)?.cut(size_bytes);
        match self.dir.disk().opens.run(trim).await {
            Ok(()) => self.state.borrow_mut().buffered = BufferedWriter::default(),
            // The next call tries again.
            Err(error) if is_out_of_descriptors(&error) => {}
            Err(error) => _ = self.fail(&error, "trimming a segment in"),
        }
        self.state.borrow_mut().is_writing = false;
        self.write();
        self.writer_moved.wake_all();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn zeros_follow_the_batches_exactly_while_blocks_do_and_stay_within_the_segment() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut writer, segment_bytes) = (BufferedWriter::default(), random.u64(1..8 << 20));
            let (mut end, mut length_bytes) = (0, 0);
            while end < segment_bytes {
                let size_bytes = if random.bool() { 1 << random.u32(6..19) } else { random.u64(61..50_000) };
                let size_bytes = size_bytes.min(segment_bytes - end);
                end += size_bytes;
                if let Some(grown_bytes) = writer.growth(end, segment_bytes).filter(|_| random.u8(..4) > 0) {
                    writer.allocated_bytes = grown_bytes;
                }
                length_bytes = length_bytes.max(end + writer.padding(end, size_bytes).len() as u64);
                assert_eq!(length_bytes > end, writer.allocated_bytes > end, "seed {seed}");
                assert!(length_bytes <= segment_bytes.min(end + FOLIO_BYTES), "seed {seed}");
                assert!(length_bytes == end || end > BUSY_BYTES, "seed {seed}");
            }
        }
    }
}
