//! Writes the segment that will replace a group, in its folder's I/O mode.

use std::io::{self, IoSlice};

use rustix::fs::{OFlags, Timespec, Timestamps, UTIME_OMIT};

use super::pace::Pace;
use crate::log::file::SegmentFile;
use crate::log::folder::Space;
use crate::log::index::SegmentIndex;
use crate::log::names::FileKind;
use crate::log::partition_dir::PartitionDir;
use crate::log::recovery::SegmentSummary;
use crate::record::BatchHeader;
use crate::runtime::file::{start_writeback, write_all_at};
use crate::types::Offset;

/// After this much, writeback is started and the free space is looked at.
const STRIDE_BYTES: u64 = 512 << 10;

/// An empty file beside the segments, which recovery removes.
pub struct Draft {
    dir: PartitionDir,
    base_offset: Offset,
    file: SegmentFile,
}

/// A draft that is complete and synced.
pub struct Rewritten {
    pub summary: SegmentSummary,
    pub index: SegmentIndex,
}

pub(super) struct Writer {
    draft: Draft,
    index: SegmentIndex,
    interval_bytes: u64,
    alignment_bytes: usize,
    /// Padding up to `start`, which is aligned, and then the bytes that are not yet written. It never reallocates.
    buffer: Vec<u8>,
    start: usize,
    write_bytes: usize,
    position: u64,
    stride_position: u64,
}

impl Draft {
    pub fn create(dir: &PartitionDir, base_offset: Offset) -> io::Result<Self> {
        let (name, flags) = (FileKind::Draft.name(base_offset), OFlags::CREATE | OFlags::TRUNC);
        let file = SegmentFile::open_named(&dir.folder, &dir.open()?, &name, flags)?;
        Ok(Self { dir: dir.clone(), base_offset, file })
    }
}

impl Writer {
    pub fn new(draft: Draft, buffer_bytes: usize, interval_bytes: u64) -> Self {
        let alignment_bytes = draft.file.alignment_bytes;
        let write_bytes = buffer_bytes.next_multiple_of(draft.dir.folder.block_bytes);
        let mut buffer = Vec::<u8>::with_capacity(write_bytes + alignment_bytes);
        let start = buffer.as_ptr().align_offset(alignment_bytes);
        buffer.resize(start, 0);
        let index = SegmentIndex::new(draft.base_offset);
        let (position, stride_position) = (0, 0);
        Self { draft, index, interval_bytes, alignment_bytes, buffer, start, write_bytes, position, stride_position }
    }

    pub fn push(&mut self, mut batch: &[u8], pace: &mut Pace<'_>) -> io::Result<()> {
        let header = BatchHeader::parse(batch).expect("the batch was verified or just built");
        if !self.index.can_hold(header.last_offset()) {
            let message = "a segment would outgrow 2 GiB when rewritten; lower segment.bytes";
            return Err(io::Error::new(io::ErrorKind::InvalidData, message));
        }
        self.index.observe(&header, self.interval_bytes);
        while let Some(filling) = batch.split_off(..self.start + self.write_bytes - self.buffer.len()) {
            self.buffer.extend_from_slice(filling);
            self.flush(pace)?;
        }
        self.buffer.extend_from_slice(batch);
        Ok(())
    }

    /// Gives the file the age of its inputs, which retention goes by where records have no timestamps, and syncs it.
    pub fn finish(mut self, modified_ms: i64, pace: &mut Pace<'_>) -> io::Result<Rewritten> {
        let padded_bytes = (self.buffer.len() - self.start).next_multiple_of(self.alignment_bytes);
        self.buffer.resize(self.start + padded_bytes, 0);
        self.flush(pace)?;
        let Self { draft: Draft { file, base_offset, .. }, index, .. } = self;
        file.cut(index.size_bytes())?;
        let last_modification =
            Timespec { tv_sec: modified_ms.div_euclid(1000), tv_nsec: modified_ms.rem_euclid(1000) * 1_000_000 };
        let last_access = Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT };
        rustix::fs::futimens(&file, &Timestamps { last_access, last_modification })?;
        file.sync()?;
        Ok(Rewritten { summary: SegmentSummary::new(base_offset, index.extent, modified_ms), index })
    }

    fn flush(&mut self, pace: &mut Pace<'_>) -> io::Result<()> {
        let size_bytes = self.buffer.len() - self.start;
        if size_bytes == 0 {
            return Ok(());
        }
        write_all_at(&self.draft.file, &mut [IoSlice::new(&self.buffer[self.start..])], self.position)?;
        self.buffer.truncate(self.start);
        self.position += size_bytes as u64;
        pace.moved(size_bytes)?;
        if self.position - self.stride_position >= STRIDE_BYTES { self.end_stride() } else { Ok(()) }
    }

    fn end_stride(&mut self) -> io::Result<()> {
        let from = std::mem::replace(&mut self.stride_position, self.position);
        // Left to pile up, dirty pages would pause produces and delay a stop.
        start_writeback(&self.draft.file, from, self.position - from);
        // Compaction may be what frees the disk, so it gets half of the reserve. The rest keeps other writes from failing.
        let Space { free, reserve, .. } = self.draft.dir.folder.space()?;
        if free < reserve / 2 {
            let message = "the disk has no room for a new copy of a segment; free some space";
            return Err(io::Error::new(io::ErrorKind::StorageFull, message));
        }
        Ok(())
    }
}
