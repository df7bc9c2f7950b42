//! Brings one partition's files back to a sound log at start.
//!
//! - What lies past the recovery point is verified, and so is the last segment's tail. The log is cut at the first bad
//!   batch there: direct writes complete out of order, so data after a hole was never acknowledged.
//! - A closed segment below the recovery point is not read unless something must be rebuilt from it. Damage in it is
//!   reported, never cut.
//! - The log always keeps a segment, and never ends below its start offset.
//! - A crash during recovery leaves files that the next recovery brings to the same result.

use std::io;
use std::path::PathBuf;

use bytes::Bytes;
use rustix::fs::OFlags;

use super::checkpoint::CheckpointEntry;
use super::cleaner;
use super::damage::Damage;
use super::directory::Directory;
use super::file::{FOLIO_BYTES, FileStatus, SegmentFile};
use super::index::{Extent, SegmentIndex, TimeEntry};
use super::index_files::Summary;
use super::names::FileKind;
use super::partition_dir::{Listing, PartitionDir, remove_indexes, remove_oldest_segments, remove_segment};
use super::seal::close_segment;
use super::snapshot::Snapshot;
use super::walk::{Checksums, Flaw, WINDOW_MIN_BYTES, Walk};
use crate::config::IoMode;
use crate::record::{BatchHeader, Marker};
use crate::replica::epochs::Epochs;
use crate::replica::outcomes::Outcomes;
use crate::replica::producers::Producers;
use crate::types::Offset;

/// A partition's log as recovery leaves it. No file is open.
#[derive(Debug)]
pub struct Recovered {
    pub dir: PartitionDir,
    /// Oldest first, and never empty. The last is the active one, whose file ends with its last batch.
    pub segments: Vec<SegmentSummary>,
    pub active_index: SegmentIndex,
    /// In direct mode, the active segment's last partial block, which the next write must repeat.
    pub active_tail: Bytes,
    pub next_offset: Offset,
    pub start_offset: Offset,
    /// At least the active segment's base offset: recovery syncs the segments before it.
    pub recovery_point: Offset,
    /// The checkpoint's, kept within the log.
    pub high_watermark: Offset,
    /// The log is compacted below this.
    pub cleaned_offset: Offset,
    pub producers: Producers,
    pub outcomes: Outcomes,
    pub epochs: Epochs,
    /// In synced segments that had to be read.
    pub damage: Vec<Damage>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SegmentSummary {
    pub base_offset: Offset,
    pub size_bytes: u64,
    /// The greatest timestamp in the first batch, or -1.
    pub first_timestamp: i64,
    /// -1 if no batch has a timestamp.
    pub max_timestamp: i64,
    pub modified_ms: i64,
}

impl SegmentSummary {
    pub(super) fn new(base_offset: Offset, extent: Extent, modified_ms: i64) -> Self {
        let Extent { size_bytes, first_timestamp, newest, .. } = extent;
        Self { base_offset, size_bytes, first_timestamp, max_timestamp: newest.timestamp, modified_ms }
    }
}

/// The recovery of one partition.
pub(super) struct Recovery<'a> {
    pub dir: PartitionDir,
    pub directory: Directory,
    pub listing: Listing,
    pub checkpoint: CheckpointEntry,
    pub was_clean: bool,
    pub interval_bytes: u64,
    pub now_wall_ms: i64,
    /// Scratch space for reading segments.
    pub buffer: &'a mut Vec<u8>,
}

/// Producers, transactions and epochs: a snapshot, and the batches replayed on top of it.
#[derive(Default)]
struct Replay {
    snapshot_offset: Offset,
    producers: Producers,
    outcomes: Outcomes,
    epochs: Epochs,
    /// What it had to leave out.
    damage: Vec<Damage>,
}

/// A segment that is open, with its summary if that is sound.
struct Segment {
    base_offset: Offset,
    file: SegmentFile,
    status: FileStatus,
    summary: Option<Summary>,
}

/// What reading a segment found.
struct Scanned {
    index: SegmentIndex,
    flaw: Option<Flaw>,
    tail: Bytes,
}

impl Recovery<'_> {
    pub fn run(mut self) -> io::Result<Recovered> {
        cleaner::recover(&self.directory, &mut self.listing)?;
        for &base_offset in &self.listing.indexed {
            if self.listing.segments.binary_search(&base_offset).is_err() {
                remove_indexes(&self.directory, base_offset)?;
            }
        }
        if self.listing.segments.is_empty() {
            self.restart_at(self.checkpoint.start_offset.max(self.checkpoint.recovery_point))?;
        }
        // The end is known only after a pass. Another is needed only if the log has lost what a checkpoint or a
        // snapshot knew of, and each then removes its cause.
        loop {
            let mut replay = self.load_snapshot()?;
            let (segments, active) = self.recover_segments(&mut replay)?;
            let next_offset = active.index.next_offset();
            if next_offset < self.checkpoint.start_offset {
                self.restart_at(self.checkpoint.start_offset)?;
            } else if next_offset < replay.snapshot_offset {
                self.remove_snapshots_after(next_offset)?;
            } else {
                // The active segment is never clean. If a mark says so, the log was cut and its offsets will be reused.
                while let Some(stale) = self.listing.cleaned.pop_if(|mark| *mark > active.index.base_offset()) {
                    self.directory.remove(&FileKind::Cleaned.name(stale))?;
                }
                self.remove_needless_aborts(&mut replay.outcomes)?;
                return Ok(self.finish(segments, active, replay));
            }
        }
    }

    fn finish(self, segments: Vec<SegmentSummary>, active: Scanned, mut replay: Replay) -> Recovered {
        let next_offset = active.index.next_offset();
        let start_offset = self.checkpoint.start_offset.max(segments[0].base_offset);
        replay.epochs.trim_start(start_offset);
        Recovered {
            dir: self.dir,
            segments,
            next_offset,
            start_offset,
            recovery_point: self.checkpoint.recovery_point.clamp(active.index.base_offset(), next_offset),
            high_watermark: self.checkpoint.high_watermark.clamp(start_offset, next_offset),
            cleaned_offset: self.listing.cleaned.last().copied().unwrap_or_default(),
            active_index: active.index,
            active_tail: active.tail,
            producers: replay.producers,
            outcomes: replay.outcomes,
            epochs: replay.epochs,
            damage: replay.damage,
        }
    }

    /// Replaces all segments by an empty one, so that the offsets below `offset` are not handed out again.
    fn restart_at(&mut self, offset: Offset) -> io::Result<()> {
        self.directory.open_file(&FileKind::Log.name(offset), OFlags::WRONLY | OFlags::CREATE)?;
        remove_oldest_segments(&self.directory, &std::mem::replace(&mut self.listing.segments, vec![offset]))?;
        if offset > Offset(0) { self.dir.sync_names(&self.directory) } else { Ok(()) }
    }

    fn load_snapshot(&mut self) -> io::Result<Replay> {
        while let Some(&snapshot_offset) = self.listing.snapshots.last() {
            if let Some((producers, mut outcomes, epochs)) = Snapshot::load(&self.directory, snapshot_offset)? {
                outcomes.trim(self.aborts_floor().min(snapshot_offset));
                if outcomes.chunks().all(|chunk| self.listing.aborts.binary_search(&chunk.marker_offset).is_ok()) {
                    return Ok(Replay { snapshot_offset, producers, outcomes, epochs, damage: Vec::new() });
                }
            }
            tracing::warn!(
                "{} is damaged or lacks one of its .aborts files, and will be rebuilt",
                self.path(FileKind::Snapshot, snapshot_offset).display()
            );
            self.remove_snapshots_after(snapshot_offset + -1)?;
        }
        Ok(Replay::default())
    }

    /// No aborted record is left below this offset.
    fn aborts_floor(&self) -> Offset {
        self.listing.segments[0].max(self.listing.cleaned.last().copied().unwrap_or_default())
    }

    fn remove_needless_aborts(&self, outcomes: &mut Outcomes) -> io::Result<()> {
        outcomes.trim(self.aborts_floor());
        let needed: Vec<_> = outcomes.chunks().map(|chunk| chunk.marker_offset).collect();
        let mut needless = self.listing.aborts.iter().filter(|offset| needed.binary_search(offset).is_err());
        needless.try_for_each(|offset| self.directory.remove(&FileKind::Aborts.name(*offset)).map(drop))
    }

    /// Durably, or a power cut could bring back a snapshot of batches whose offsets have since been reused.
    fn remove_snapshots_after(&mut self, offset: Offset) -> io::Result<()> {
        while let Some(stale) = self.listing.snapshots.pop_if(|snapshot| *snapshot > offset) {
            self.directory.remove(&FileKind::Snapshot.name(stale))?;
        }
        self.directory.sync()
    }

    fn recover_segments(&mut self, replay: &mut Replay) -> io::Result<(Vec<SegmentSummary>, Scanned)> {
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

    /// Saves the next start the replay that this one needed.
    fn store_snapshot(&mut self, offset: Offset, replay: &Replay) -> io::Result<()> {
        let snapshot = Snapshot::new(offset, &replay.producers, &replay.outcomes, &replay.epochs);
        snapshot.store(&self.directory, &self.listing.snapshots, false)?;
        self.listing.snapshots.push(offset);
        Ok(())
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

    fn path(&self, kind: FileKind, offset: Offset) -> PathBuf {
        self.dir.path().join(kind.name(offset))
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

impl Replay {
    fn apply(&mut self, header: &BatchHeader, marker: Option<Marker>, written_ms: i64) {
        if header.base_offset() >= self.snapshot_offset {
            self.outcomes.observe(&mut self.producers, header, marker, written_ms);
            if let Some(epoch) = header.leader_epoch() {
                self.epochs.assign(epoch, header.base_offset());
            }
        }
    }
}
