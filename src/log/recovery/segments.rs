//! Finds where a log's sound batches end, and makes its segments end there.
//!
//! - What lies past the recovery point is verified, and so is the last segment's tail. The log is cut at the first bad
//!   batch there: direct writes complete out of order, so data after a hole was never acknowledged.
//! - A closed segment below the recovery point is not read unless something must be rebuilt from it. Damage in it is
//!   reported, never cut.

use std::io;

use bytes::Bytes;
use rustix::fs::OFlags;

use super::{Recovery, Replay, SegmentSummary};
use crate::config::IoMode;
use crate::log::damage::Damage;
use crate::log::file::{FOLIO_BYTES, FileStatus, SegmentFile};
use crate::log::index::{Extent, SegmentIndex, TimeEntry};
use crate::log::index_files::Summary;
use crate::log::names::FileKind;
use crate::log::partition_dir::{remove_indexes, remove_oldest_segments, remove_segment};
use crate::log::seal::close_segment;
use crate::log::walk::{Checksums, Flaw, WINDOW_MIN_BYTES, Walk};
use crate::types::Offset;

/// A segment that is open, with its summary if that is sound.
struct Segment {
    base_offset: Offset,
    file: SegmentFile,
    status: FileStatus,
    summary: Option<Summary>,
}

/// What reading a segment found.
pub(super) struct Scanned {
    pub index: SegmentIndex,
    flaw: Option<Flaw>,
    pub tail: Bytes,
}

impl Recovery<'_> {
    /// Gives every segment that stays, and what reading the last one found.
    pub(super) fn recover_segments(&mut self, replay: &mut Replay) -> io::Result<(Vec<SegmentSummary>, Scanned)> {
        let mut segments = Vec::with_capacity(self.listing.segments.len());
        let mut has_sealed = false;
        let (segment, active) = loop {
            let segment = self.open(self.listing.segments[segments.len()])?;
            let Some(&next_base) = self.listing.segments.get(segments.len() + 1) else {
                if !segments.is_empty() && replay.snapshot_offset < segment.base_offset {
                    self.store_snapshot(segment.base_offset, replay)?;
                    has_sealed = true;
                }
                let scanned = self.scan_last(&segment, replay)?;
                break (segment, scanned);
            };
            if self.is_synced(next_base) {
                segments.push(segment.summarize(self.recover_synced(&segment, next_base, replay)?));
                continue;
            }
            let scanned = self.scan(&segment, Checksums::Stop, replay)?;
            if segment.is_complete(&scanned, next_base) {
                close_segment(&self.directory, &segment.file, &scanned.index, true)?;
                segments.push(segment.summarize(scanned.index.extent));
            } else if next_base <= self.checkpoint.start_offset {
                // All that it lost had been deleted, so the later segments still hold a prefix of the log.
                let deleted: Vec<_> = self.listing.segments.drain(..=segments.len()).collect();
                remove_oldest_segments(&self.directory, &deleted)?;
                segments.clear();
            } else {
                self.remove_segments_after(segments.len(), scanned.index.next_offset())?;
                break (segment, scanned);
            }
            has_sealed = true;
        };
        self.cut(&segment, &active)?;
        if has_sealed {
            // As after any seal, retention and compaction may now remove the batches that a snapshot is made from.
            for &offset in &self.listing.snapshots {
                self.directory.sync_file(&FileKind::Snapshot.name(offset))?;
            }
            self.dir.sync_names(&self.directory)?;
        }
        segments.push(segment.summarize(active.index.extent));
        Ok((segments, active))
    }

    /// Whether the batches below `offset` are beyond the reach of a crash.
    fn is_synced(&self, offset: Offset) -> bool {
        self.was_clean || offset <= self.checkpoint.recovery_point
    }

    fn open(&self, base_offset: Offset) -> io::Result<Segment> {
        let file = SegmentFile::open_in(&self.dir.folder, &self.directory, base_offset, OFlags::empty())?;
        let is_indexed = self.listing.indexed.binary_search(&base_offset).is_ok();
        let summary = if is_indexed { Summary::load(&self.directory, base_offset)? } else { None };
        Ok(Segment { base_offset, status: file.status()?, file, summary })
    }

    fn recover_synced(&mut self, segment: &Segment, next_base: Offset, replay: &mut Replay) -> io::Result<Extent> {
        let extent = segment.summary.map(|summary| summary.extent);
        let extent = extent.filter(|extent| extent.size_bytes == segment.status.length_bytes);
        if let Some(extent) = extent.filter(|_| next_base <= replay.snapshot_offset) {
            return Ok(extent);
        }
        let path = self.path(FileKind::Log, segment.base_offset);
        let scanned = self.scan(segment, Checksums::Report(&path), replay)?;
        let (found, sealed) = (scanned.index.extent, segment.summary.map(|summary| summary.extent));
        let has_shrunk = sealed.is_some_and(|sealed| sealed.size_bytes > found.size_bytes);
        if segment.is_complete(&scanned, next_base) || (scanned.flaw.is_none() && !has_shrunk) {
            close_segment(&self.directory, &segment.file, &scanned.index, false)?;
            return Ok(found);
        }
        // It keeps its whole length, so that readers run into the damage and not past it.
        let offset = found.next_offset.min(next_base + -1);
        replay.damage.push(Damage::new(offset, found.size_bytes, scanned.flaw.unwrap_or(Flaw::Incomplete)));
        let newest = TimeEntry { timestamp: found.newest.timestamp.max(segment.status.modified_ms), ..found.newest };
        Ok(sealed.unwrap_or(Extent { size_bytes: segment.status.length_bytes, newest, ..found }))
    }

    /// Reads the last segment: all of it, or only from near the end of what a stored and synced index covers.
    fn scan_last(&mut self, segment: &Segment, replay: &mut Replay) -> io::Result<Scanned> {
        // A small segment is read in one call, which is cheaper than loading its indexes.
        let saves_reading = |summary: &Summary| {
            (WINDOW_MIN_BYTES as u64..=segment.status.length_bytes).contains(&summary.extent.size_bytes)
                && self.is_synced(summary.extent.next_offset)
                && summary.extent.next_offset <= replay.snapshot_offset
        };
        let summary = segment.summary.filter(saves_reading);
        if let Some(index) = summary.map(|summary| summary.load_index(&self.directory)).transpose()?.flatten() {
            let covered_bytes = index.size_bytes();
            let (scanned, sound_bytes) = self.scan_from(segment, index, Checksums::Stop, replay)?;
            if sound_bytes >= covered_bytes && sound_bytes == scanned.index.size_bytes() {
                return Ok(scanned);
            }
        }
        self.scan(segment, Checksums::Stop, replay)
    }

    fn scan(&mut self, segment: &Segment, checksums: Checksums<'_>, replay: &mut Replay) -> io::Result<Scanned> {
        Ok(self.scan_from(segment, SegmentIndex::new(segment.base_offset), checksums, replay)?.0)
    }

    /// Reads on from the last entry of `index`. Also gives the position at which the sound batches end.
    fn scan_from(
        &mut self,
        segment: &Segment,
        mut index: SegmentIndex,
        checksums: Checksums<'_>,
        replay: &mut Replay,
    ) -> io::Result<(Scanned, u64)> {
        let written_ms = segment.status.modified_ms.min(self.now_wall_ms);
        let from = index.position_at_or_before(index.size_bytes());
        let mut walk = Walk::new(&segment.file, segment.status.length_bytes, self.buffer);
        let flaw = walk.extend(&mut index, from, self.interval_bytes, checksums, |header, marker| {
            replay.apply(header, marker, written_ms)
        })?;

        let end = walk.position();
        let tail = match segment.file.tail_bytes(end) {
            0 => Bytes::new(),
            tail_bytes => Bytes::copy_from_slice(&walk.bytes_at(end - tail_bytes as u64, tail_bytes)?[..tail_bytes]),
        };
        Ok((Scanned { index, flaw, tail }, end))
    }

    /// Newest first and durably, before the cut that would hide why they must go.
    fn remove_segments_after(&mut self, slot: usize, end: Offset) -> io::Result<()> {
        for base_offset in self.listing.segments.split_off(slot + 1).into_iter().rev() {
            let path = self.path(FileKind::Log, base_offset);
            tracing::warn!("removing {}: the log before it is sound only up to offset {end}", path.display());
            remove_segment(&self.directory, base_offset)?;
        }
        self.directory.sync()
    }

    /// Makes the active segment's file end with its last sound batch.
    fn cut(&self, segment: &Segment, scanned: &Scanned) -> io::Result<()> {
        let size_bytes = scanned.index.size_bytes();
        let says_too_much = |extent: Extent| extent.size_bytes > size_bytes || !self.is_synced(extent.next_offset);
        if segment.summary.is_some_and(|summary| says_too_much(summary.extent)) {
            // New batches will take the place of those that these indexes describe. Or they are of a stop that was
            // killed before its sync, and would later pass for the proof of a seal.
            remove_indexes(&self.directory, segment.base_offset)?;
            self.directory.sync()?;
        }
        let Some(flaw) = scanned.flaw else { return Ok(()) };
        // After a crash, busy partitions end in zeros, which deserve neither a warning nor a sync. But batches beyond
        // a hole do: if another power cut undid this cut, they could follow those that are written next.
        let may_be_padding =
            self.dir.folder.io_mode == IoMode::Direct || segment.status.length_bytes - size_bytes <= FOLIO_BYTES;
        let is_padding = flaw == Flaw::Zeros && may_be_padding && segment.file.is_zeros_from(size_bytes)?;
        segment.file.cut(size_bytes)?;
        if is_padding && scanned.index.next_offset() >= self.checkpoint.recovery_point {
            return Ok(());
        }
        tracing::warn!(
            "cut {} bytes from {}, which had {flaw} at byte {size_bytes}; the log now ends at offset {}",
            segment.status.length_bytes - size_bytes,
            self.path(FileKind::Log, segment.base_offset).display(),
            scanned.index.next_offset(),
        );
        segment.file.sync()
    }
}

impl Segment {
    /// Whether the scan found every batch that was written before the segment at `next_base` began.
    ///
    /// The log rolls at its end, so a gap means lost batches unless a follower had to leave it. The summary alone
    /// cannot tell, since it may be that of a stop after which the segment grew.
    fn is_complete(&self, scanned: &Scanned, next_base: Offset) -> bool {
        let Extent { next_offset, size_bytes, .. } = scanned.index.extent;
        let is_as_sealed = self.summary.is_some_and(|summary| summary.extent.size_bytes == size_bytes);
        let is_wide_gap = next_offset < next_base && Damage::of_gap(next_offset, next_base).is_none();
        match scanned.flaw {
            None => next_offset == next_base || (is_wide_gap && is_as_sealed),
            Some(flaw) => next_offset == next_base && flaw == Flaw::Zeros,
        }
    }

    fn summarize(&self, extent: Extent) -> SegmentSummary {
        SegmentSummary::new(self.base_offset, extent, self.status.modified_ms)
    }
}
