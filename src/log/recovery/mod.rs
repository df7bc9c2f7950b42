//! Brings one partition's files back to a sound log at start.
//!
//! - The log always keeps a segment, and never ends below its start offset.
//! - A crash during recovery leaves files that the next recovery brings to the same result.

mod segments;

use std::io;
use std::path::PathBuf;

use bytes::Bytes;
use rustix::fs::OFlags;

use self::segments::Scanned;
use super::checkpoint::CheckpointEntry;
use super::cleaner;
use super::damage::Damage;
use super::directory::Directory;
use super::index::{Extent, SegmentIndex};
use super::names::FileKind;
use super::partition_dir::{Listing, PartitionDir, remove_indexes, remove_oldest_segments};
use super::snapshot::Snapshot;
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

    /// Saves the next start the replay that this one needed.
    fn store_snapshot(&mut self, offset: Offset, replay: &Replay) -> io::Result<()> {
        let snapshot = Snapshot::new(offset, &replay.producers, &replay.outcomes, &replay.epochs);
        snapshot.store(&self.directory, &self.listing.snapshots, false)?;
        self.listing.snapshots.push(offset);
        Ok(())
    }

    fn path(&self, kind: FileKind, offset: Offset) -> PathBuf {
        self.dir.path().join(kind.name(offset))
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
