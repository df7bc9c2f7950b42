//! Puts a draft in the place of its inputs, so that a crash at any step leaves either all of them or only the draft.
//!
//! - A `.draft` counts for nothing, and recovery removes it.
//! - Renaming it to `.swap` commits it. That name says which offsets it replaces, so recovery can finish.
//! - The inputs' indexes are durably gone before the new segment takes the name that they describe.
//! - The offset up to which the log is clean is the name of an empty file. An older name only costs a longer pass.

use std::io;
use std::ops::Range;

use rustix::fs::OFlags;

use super::Input;
use crate::log::directory::Directory;
use crate::log::index::SegmentIndex;
use crate::log::names::{self, FileKind};
use crate::log::partition_dir::{Listing, PartitionDir};
use crate::log::storage::with_descriptors;
use crate::types::Offset;

/// One change to a partition's folder. A power cut may undo any of those since the last `Sync`.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Step {
    Rename(String, String),
    Remove(String),
    Sync,
}

impl Step {
    pub fn apply(&self, directory: &Directory) -> io::Result<()> {
        match self {
            Self::Rename(from, to) => directory.rename(from, to),
            Self::Remove(name) => directory.remove(name).map(drop),
            Self::Sync => directory.sync(),
        }
    }
}

pub(super) fn steps(group: &[Input]) -> Vec<Step> {
    let bases: Vec<_> = group.iter().map(|input| input.segment.base_offset).collect();
    let draft = FileKind::Draft.name(bases[0]);
    // One rename replaces one segment atomically.
    let [_, .., last] = group else { return replacing_steps(draft, bases[0], &[]) };
    let committed = names::swap_file(&(bases[0]..last.end_offset));
    let mut steps = vec![Step::Rename(draft, committed.clone()), Step::Sync];
    steps.extend(replacing_steps(committed, bases[0], &bases[1..]));
    steps
}

fn replacing_steps(source: String, base_offset: Offset, merged: &[Offset]) -> Vec<Step> {
    let indexes = [base_offset].into_iter().chain(merged.iter().copied());
    let indexes = indexes.flat_map(|base| FileKind::DERIVED.map(|kind| kind.name(base)));
    let removals = indexes.chain(merged.iter().map(|base| FileKind::Log.name(*base))).map(Step::Remove);
    removals.chain([Step::Sync, Step::Rename(source, FileKind::Log.name(base_offset)), Step::Sync]).collect()
}

/// Replaces `group` by its synced draft. After an error, only recovery can tell which of the two the folder holds.
pub fn swap(dir: &PartitionDir, group: &[Input], index: &SegmentIndex) -> io::Result<()> {
    let directory = with_descriptors(|| dir.open())?;
    steps(group).iter().try_for_each(|step| step.apply(&directory))?;
    if let Err(error) = index.store(&directory) {
        tracing::warn!(
            "cannot store a segment's indexes in {}, so they will be rebuilt: {error}",
            dir.path().display()
        );
    }
    Ok(())
}

pub fn discard_draft(dir: &PartitionDir, base_offset: Offset) -> io::Result<()> {
    dir.open()?.remove(&FileKind::Draft.name(base_offset)).map(drop)
}

/// Records that the log is clean below `offset`. The swaps that made it so are already durable.
pub fn store_cleaned_offset(dir: &PartitionDir, offset: Offset) -> io::Result<()> {
    let directory = dir.open()?;
    let (mut marks, name) = (Listing::read(&directory)?.cleaned, FileKind::Cleaned.name(offset));
    // A power cut must leave one of the two: recovery goes by it to forget the aborts whose markers may be gone.
    match marks.pop() {
        Some(newest) => directory.rename(&FileKind::Cleaned.name(newest), &name)?,
        None => drop(directory.open_file(&name, OFlags::WRONLY | OFlags::CREATE)?),
    }
    let mut outdated = marks.into_iter().filter(|stored| *stored != offset);
    outdated.try_for_each(|stored| directory.remove(&FileKind::Cleaned.name(stored)).map(drop))
}

/// Undoes or finishes what a crash interrupted, and brings `listing` up to date.
pub(in crate::log) fn recover(directory: &Directory, listing: &mut Listing) -> io::Result<()> {
    for base_offset in listing.drafts.drain(..) {
        directory.remove(&FileKind::Draft.name(base_offset))?;
    }
    for offsets in std::mem::take(&mut listing.swaps) {
        let Range { start, end } = offsets;
        let merged: Vec<_> = listing.segments.extract_if(.., |base| start < *base && *base < end).collect();
        // After a mere kill, the commit may not be durable yet.
        directory.sync()?;
        replacing_steps(names::swap_file(&offsets), start, &merged)
            .iter()
            .try_for_each(|step| step.apply(directory))?;
        if let Err(place) = listing.segments.binary_search(&start) {
            listing.segments.insert(place, start);
        }
    }
    Ok(())
}
