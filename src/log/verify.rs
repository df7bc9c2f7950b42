//! Checks a stopped node's log folder, and changes nothing in it.
//!
//! What a crash leaves behind, and files that a start can rebuild, are worth a note but are not damage.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};

use rustix::fs::FlockOperation;
use rustix::io::Errno;
use serde::Serialize;

use super::aborts;
use super::checkpoint::{self, Checkpoint, CheckpointEntry};
use super::damage::{Check, Damage};
use super::directory::Directory;
use super::file::SegmentFile;
use super::identity::{FORMAT_VERSION, Identity, Unreadable};
use super::index_files::Summary;
use super::names::{self, FileKind};
use super::partition_dir::Listing;
use super::snapshot::Snapshot;
use super::walk::{Flaw, Walk};
use crate::types::{Offset, PartitionId};

const UNSOUND: &str = "it fails its checksum";

/// Why a folder cannot be checked.
#[derive(Debug, thiserror::Error)]
pub enum VerifyError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("a node is running on it\n  try: stop the node, or ask `ringway doctor` what its scrub has found")]
    Locked,
    #[error("it has no {}, so it is no log folder of Ringway's\n  try: name an entry of log.dirs", names::IDENTITY)]
    Foreign,
    #[error("it has format version {0}, and this Ringway reads up to {FORMAT_VERSION}\n  try: a newer Ringway")]
    NewerFormat(u32),
}

#[derive(Debug, Serialize)]
pub struct Remark {
    pub path: PathBuf,
    pub message: String,
}

#[derive(Debug, Default, Serialize)]
pub struct Report {
    pub partitions: usize,
    pub segments: usize,
    pub size_bytes: u64,
    /// Records or state are lost, or a start would be refused.
    pub damage: Vec<Remark>,
    /// The next start puts these right.
    pub notes: Vec<Remark>,
}

/// A folder that no node can start on for as long as this lives.
pub struct Verifier {
    path: PathBuf,
    directory: Directory,
    was_clean: bool,
    buffer: Vec<u8>,
    pub report: Report,
}

/// One partition's folder.
struct Partition {
    path: PathBuf,
    directory: Directory,
    entry: CheckpointEntry,
}

impl Verifier {
    pub fn run(path: &Path) -> Result<Self, VerifyError> {
        let directory = Directory::open(path)?;
        match rustix::fs::flock(&directory, FlockOperation::NonBlockingLockShared) {
            Err(Errno::WOULDBLOCK) => return Err(VerifyError::Locked),
            locked => locked.map_err(io::Error::from)?,
        }
        let identity = Identity::decode(&directory.read(names::IDENTITY)?.ok_or(VerifyError::Foreign)?);
        let (buffer, report) = Default::default();
        let mut this = Self { path: path.to_owned(), directory, was_clean: false, buffer, report };
        match identity {
            Err(Unreadable::Newer(version)) => return Err(VerifyError::NewerFormat(version)),
            Err(Unreadable::Damaged) => this.damage(path.join(names::IDENTITY), UNSOUND),
            Ok(_) => {}
        }
        this.was_clean = checkpoint::clean_epoch_in(&this.directory)?.is_some();
        let checkpoint = checkpoint::read(&this.directory)?.unwrap_or_else(|| {
            this.damage(path.join(names::CHECKPOINT), UNSOUND);
            Checkpoint::new()
        });
        this.check_partitions(checkpoint)?;
        Ok(this)
    }

    pub fn damage(&mut self, path: PathBuf, message: impl ToString) {
        self.report.damage.push(Remark { path, message: message.to_string() });
    }

    pub fn note(&mut self, path: PathBuf, message: impl ToString) {
        self.report.notes.push(Remark { path, message: message.to_string() });
    }

    fn check_partitions(&mut self, mut checkpoint: Checkpoint) -> io::Result<()> {
        let mut entries = BTreeSet::new();
        self.directory.list(|name| _ = entries.insert(name.to_owned()))?;
        for name in entries {
            names::parse_future_folder(&name).and_then(|id| checkpoint.remove(&id));
            let path = self.path.join(&name);
            let Some((_, index)) = names::parse_partition_folder(&name).filter(|_| path.is_dir()) else { continue };
            let directory = Directory::open(&path)?;
            let listing = Listing::read(&directory)?;
            let Some(topic) = listing.topic else {
                self.note(path, "it names no topic id, so a start sets it aside");
                continue;
            };
            let entry = checkpoint.remove(&PartitionId { topic, index }).unwrap_or_default();
            self.report.partitions += 1;
            let partition = Partition { path, directory, entry };
            self.check_segments(&partition, &listing)?;
            self.check_state(&partition, &listing)?;
        }
        // After a crash, the checkpoint may still list a partition that was deleted.
        let remark = if self.was_clean { Self::damage } else { Self::note };
        for (PartitionId { topic, index }, _) in checkpoint.iter().filter(|(_, it)| it.recovery_point > Offset(0)) {
            remark(self, self.path.clone(), format!("partition {index} of the topic with id {topic} has no folder"));
        }
        Ok(())
    }

    fn check_segments(&mut self, partition: &Partition, listing: &Listing) -> io::Result<()> {
        let is_replaced = |base: &Offset| listing.swaps.iter().any(|offsets| offsets.contains(base));
        let kept = listing.segments.iter().filter(|base| !is_replaced(base)).map(|it| (*it, FileKind::Log.name(*it)));
        let swaps = listing.swaps.iter().map(|offsets| (offsets.start, names::swap_file(offsets)));
        let mut segments: Vec<_> = kept.chain(swaps).collect();
        segments.sort();
        if segments.is_empty() && partition.entry.recovery_point > Offset(0) {
            self.damage(partition.path.clone(), "it has no segments");
        }
        for (place, (base_offset, name)) in segments.iter().enumerate() {
            let next_base = segments.get(place + 1).map(|(base, _)| *base);
            let is_hidden = next_base.is_some_and(|next_base| next_base <= partition.entry.start_offset);
            if !is_hidden && !self.check_segment(partition, *base_offset, name, next_base)? {
                break;
            }
        }
        Ok(())
    }

    /// Says whether a start would keep the segments after this one.
    fn check_segment(
        &mut self,
        Partition { path, directory, entry }: &Partition,
        base_offset: Offset,
        name: &str,
        next_base: Option<Offset>,
    ) -> io::Result<bool> {
        let (path, file) = (path.join(name), SegmentFile::open_to_read(directory, name, None)?);
        let (size_bytes, summary) = (file.status()?.length_bytes, Summary::load(directory, base_offset)?);
        self.report.segments += 1;
        self.report.size_bytes += size_bytes;

        let stopped_at = Some(entry.recovery_point).filter(|point| self.was_clean && *point > Offset(0));
        let mut check = Check::new(base_offset, next_base.or(stopped_at).unwrap_or(Offset(i64::MAX)));
        let mut walk = Walk::new(&file, size_bytes, &mut self.buffer);
        let mut checked = check.advance(&mut walk, size_bytes);
        if checked.is_ok() || matches!(walk.verify_at(check.position), Ok(Err(Flaw::Zeros))) && !self.was_clean {
            // The last segment must reach the recovery point. Zeros after all of the batches are a crash's padding.
            check.end_offset = next_base.unwrap_or(entry.recovery_point);
            checked = check.finish();
        }
        let Err(error) = checked else {
            if next_base.is_some() && summary.map(|it| it.load_index(directory)).transpose()?.flatten().is_none() {
                self.note(path, "its indexes are missing or damaged, and will be rebuilt");
            }
            return Ok(true);
        };
        let damage = Damage::of_error(&error, check.sound_offset).ok_or(error)?;
        // A roll syncs a segment before it writes the summary.
        let is_sealed_at = |next_base| summary.is_some_and(|summary| summary.extent.next_offset == next_base);
        let was_synced = self.was_clean
            || check.next_offset < entry.recovery_point
            || next_base.is_some_and(|next_base| next_base <= entry.recovery_point || is_sealed_at(next_base));
        if was_synced {
            self.damage(path, format!("damaged from offset {} on: {damage}", damage.offset));
        } else {
            self.note(
                path,
                format!("a start will cut the log at offset {}, past its last sync: {damage}", check.next_offset),
            );
        }
        Ok(was_synced)
    }

    fn check_state(&mut self, Partition { path, directory, .. }: &Partition, listing: &Listing) -> io::Result<()> {
        let mut named = BTreeSet::new();
        for &offset in &listing.snapshots {
            match Snapshot::load(directory, offset)? {
                Some((_, outcomes, _)) => named.extend(outcomes.chunks().map(|chunk| chunk.marker_offset)),
                None => self
                    .note(path.join(FileKind::Snapshot.name(offset)), "it is damaged, and will be rebuilt if needed"),
            }
        }
        // A start removes the others, which a power cut may have torn.
        for &offset in listing.aborts.iter().filter(|offset| named.contains(offset)) {
            if aborts::read(directory, offset)?.is_none() {
                let message = format!("{UNSOUND}; remove it, and a start will rebuild it");
                self.damage(path.join(FileKind::Aborts.name(offset)), message);
            }
        }
        Ok(())
    }
}
