//! Cuts a partition's files, on a helper thread.
//!
//! - What describes the removed batches is durably gone before they are, and they lie past the recovery point, where
//!   everything is verified after a crash. So a crash at any step leaves a prefix of the log.
//! - The cut is synced, or a power cut could mix new batches with those that they replace.

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use rustix::fs::OFlags;

use super::directory::Directory;
use super::file::SegmentFile;
use super::index::SegmentIndex;
use super::names::FileKind;
use super::partition_dir::{Listing, PartitionDir, remove_indexes, remove_segment};
use super::scan;
use super::snapshot::Snapshot;
use crate::replica::outcomes::Outcomes;
use crate::replica::producers::Producers;
use crate::types::Offset;

/// The removal of every batch that reaches `offset`.
pub(super) struct Job {
    pub dir: PartitionDir,
    pub offset: Offset,
    /// Oldest first. The last is the one that holds `offset`.
    pub segments: Vec<Kept>,
    /// That of the last of `segments`, if it is in memory.
    pub index: Option<Arc<SegmentIndex>>,
    pub interval_bytes: u64,
    /// The producers as of `offset`. Without them, the log is replayed from the last snapshot.
    pub producers: Option<Producers>,
    pub now_wall_ms: i64,
}

#[derive(Clone, Copy)]
pub(super) struct Kept {
    pub base_offset: Offset,
    pub size_bytes: u64,
}

pub(super) struct Truncated {
    pub index: SegmentIndex,
    /// In direct mode, the segment's last partial block.
    pub tail: Bytes,
    pub producers: Producers,
    /// If the log was replayed.
    pub outcomes: Option<Outcomes>,
}

impl Job {
    pub fn run(&self) -> io::Result<Truncated> {
        let &Kept { base_offset, size_bytes } = self.segments.last().expect("a log keeps a segment");
        let (directory, file) = (self.dir.open()?, SegmentFile::open(&self.dir, base_offset)?);
        let mut index = match &self.index {
            Some(index) => SegmentIndex::clone(index),
            None => SegmentIndex::load(&self.dir, base_offset, &file, size_bytes, self.interval_bytes)?,
        };
        index.rewind_before(self.offset);
        scan::visit_below(&file, index.size_bytes(), size_bytes, self.offset, |header, _| {
            index.observe(header, self.interval_bytes);
        })?;
        let kept_bytes = index.size_bytes();
        let tail = file.read_tail(kept_bytes)?;

        let listing = Listing::read(&directory)?;
        let (producers, outcomes) = match &self.producers {
            Some(producers) => (producers.clone(), None),
            None => self
                .replay(&directory, &listing, index.next_offset())
                .map(|(producers, outcomes)| (producers, Some(outcomes)))?,
        };
        remove_after(&directory, &listing, Some((base_offset, index.next_offset())))?;
        // An empty successor stands in until the cut is synced, so that a start after a kill syncs it before any append.
        let stand_in = (1..size_bytes).contains(&kept_bytes).then(|| index.next_offset());
        if let Some(offset) = stand_in {
            SegmentFile::open_in(&self.dir.folder, &directory, offset, OFlags::CREATE)?;
        }
        file.cut(kept_bytes)?;
        file.sync()?;
        if let Some(offset) = stand_in {
            remove_segment(&directory, offset)?;
            directory.sync()?;
        }
        Ok(Truncated { index, tail, producers, outcomes })
    }

    fn replay(
        &self,
        directory: &Directory,
        listing: &Listing,
        end_offset: Offset,
    ) -> io::Result<(Producers, Outcomes)> {
        let (mut from, mut producers, mut outcomes) = (Offset(0), Producers::default(), Outcomes::default());
        for &offset in listing.snapshots.iter().rev().filter(|offset| **offset <= end_offset) {
            if let Some(stored) = Snapshot::load(directory, offset)? {
                (from, (producers, outcomes, _)) = (offset, stored);
                break;
            }
        }
        let first = self.segments.partition_point(|segment| segment.base_offset <= from).saturating_sub(1);
        for segment in &self.segments[first..] {
            let file = SegmentFile::open(&self.dir, segment.base_offset)?;
            let written_ms = file.status()?.modified_ms.min(self.now_wall_ms);
            scan::visit_below(&file, 0, segment.size_bytes, end_offset, |header, marker| {
                if header.base_offset() >= from {
                    outcomes.observe(&mut producers, header, marker, written_ms);
                }
            })?;
        }
        Ok((producers, outcomes))
    }
}

/// Durably replaces the segments, and all that describes them, by an empty one at `offset`.
pub(super) fn empty(dir: &PartitionDir, offset: Offset) -> io::Result<()> {
    let directory = dir.open()?;
    let mut listing = Listing::read(&directory)?;
    // The oldest becomes the new one, because a start takes a folder without segments for a lost log.
    let oldest = if listing.segments.is_empty() { offset } else { listing.segments.remove(0) };
    remove_after(&directory, &listing, None)?;
    let file = SegmentFile::open_in(&dir.folder, &directory, oldest, OFlags::CREATE)?;
    file.cut(0)?;
    file.sync()?;
    directory.rename(&FileKind::Log.name(oldest), &FileKind::Log.name(offset))?;
    dir.sync_names(&directory)
}

/// `kept` has the base and the end of the last listed segment that stays, if one does.
fn remove_after(directory: &Directory, listing: &Listing, kept: Option<(Offset, Offset)>) -> io::Result<()> {
    let (base_offset, end_offset) = kept.unzip();
    let snapshots = listing.snapshots.iter().filter(|offset| Some(**offset) > end_offset);
    let mut marks: Vec<_> = listing.cleaned.iter().filter(|offset| Some(**offset) > base_offset).collect();
    // What stays is still compacted, and recovery goes by the mark to forget the aborts whose markers may be gone.
    let lowered = base_offset.and_then(|base_offset| Some((*marks.pop()?, base_offset)));
    if let Some((mark, base_offset)) = lowered {
        directory.rename(&FileKind::Cleaned.name(mark), &FileKind::Cleaned.name(base_offset))?;
    }
    let marks = marks.into_iter();
    let names = snapshots.map(|it| FileKind::Snapshot.name(*it)).chain(marks.map(|it| FileKind::Cleaned.name(*it)));
    let names: Vec<_> = names.collect();
    let indexed: Vec<_> = listing.indexed.iter().filter(|offset| Some(**offset) >= base_offset).collect();
    if lowered.is_some() || !names.is_empty() || !indexed.is_empty() {
        names.iter().try_for_each(|name| directory.remove(name).map(drop))?;
        indexed.into_iter().try_for_each(|offset| remove_indexes(directory, *offset))?;
        directory.sync()?;
    }
    let later: Vec<_> = listing.segments.iter().rev().filter(|offset| Some(**offset) > base_offset).collect();
    later.iter().try_for_each(|offset| remove_segment(directory, **offset))?;
    if later.is_empty() { Ok(()) } else { directory.sync() }
}
