//! The folder of one partition, `<topic>-<index>`.
//!
//! Successive lives of a topic share that name, so the folder records its topic id, and all work in it checks the id
//! first. Late work for an earlier life fails with `NotFound` and leaves the current one alone.

use std::io;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use rustix::fs::{Mode, OFlags};

use super::directory::{Directory, if_present};
use super::folder::Folder;
use super::names::{self, FileKind};
use crate::runtime::with_room;
use crate::types::{Offset, PartitionId, TopicId};

/// Where one life of one partition is stored. It holds no descriptor, and is cheap to clone and send to a helper.
#[derive(Clone, Debug)]
pub struct PartitionDir {
    pub folder: Arc<Folder>,
    pub topic_name: Arc<str>,
    pub id: PartitionId,
}

/// The files in a partition's folder. Each list is in ascending order.
#[derive(Debug, Default)]
pub(super) struct Listing {
    pub topic: Option<TopicId>,
    pub segments: Vec<Offset>,
    pub snapshots: Vec<Offset>,
    /// The segments that have a summary or an index, whether or not they still exist.
    pub indexed: Vec<Offset>,
    pub cleaned: Vec<Offset>,
    pub aborts: Vec<Offset>,
    pub drafts: Vec<Offset>,
    /// Each swap is durably finished before the next begins, so there is at most one.
    pub swaps: Vec<Range<Offset>>,
}

impl PartitionDir {
    /// Names the folder, without touching the disk.
    pub fn new(folder: Arc<Folder>, topic_name: &str, id: PartitionId) -> Self {
        Self { folder, topic_name: topic_name.into(), id }
    }

    pub fn path(&self) -> PathBuf {
        self.folder.path.join(self.name())
    }

    fn name(&self) -> String {
        names::partition_folder(&self.topic_name, self.id.index)
    }

    /// Makes the folder unless it exists, and syncs nothing.
    ///
    /// The folder of another life is set aside, where that life's [`delete`](Self::delete) still finds it. Ids have no
    /// order, so the caller must not let an earlier life's `create` run after a later one's.
    pub fn create(&self) -> io::Result<()> {
        let _naming = self.folder.lock_names();
        let make =
            || with_room(|| rustix::fs::mkdirat(&self.folder.directory, self.name(), Mode::from_raw_mode(0o777)));
        match make() {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                let occupant = Listing::read(&Directory::open(&self.path())?)?.topic;
                if occupant == Some(self.id.topic) {
                    return Ok(());
                }
                set_aside(&self.folder, &self.topic_name, self.id.index, occupant)?;
                make()?;
            }
            made => made?,
        }
        let id_file = format!("{}/{}", self.name(), names::topic_id_file(self.id.topic));
        self.folder.directory.open_file(&id_file, OFlags::WRONLY | OFlags::CREATE).map(drop)
    }

    /// Removes this life's folder, if there is one. It is durably renamed first, so a crash cannot leave half a log.
    pub fn delete(&self) -> io::Result<()> {
        let retired = |topic, suffix| names::retired_folder(&self.topic_name, self.id.index, topic, suffix);
        let doomed = retired(TopicId::random(), names::DELETED_SUFFIX);
        {
            let _naming = self.folder.lock_names();
            let is_in_place = if_present(self.open())?.is_some();
            let current = if is_in_place { self.name() } else { retired(self.id.topic, names::STRAY_SUFFIX) };
            if if_present(self.folder.directory.rename(&current, &doomed))?.is_none() {
                return Ok(());
            }
        }
        self.folder.directory.sync()?;
        std::fs::remove_dir_all(self.folder.path.join(doomed))
    }

    /// Removes the oldest segments, in ascending order, and their indexes. Whoever has one open can still read it.
    pub fn delete_segments(&self, bases: &[Offset]) -> io::Result<()> {
        if_present(self.open())?.map_or(Ok(()), |directory| remove_oldest_segments(&directory, bases))
    }

    /// Makes durable the folder itself, its topic id and the names of its segments.
    ///
    /// Syncing a new segment's bytes is not enough for them to be found after a power cut.
    pub fn sync(&self) -> io::Result<()> {
        self.sync_names(&self.open()?)
    }

    pub(super) fn sync_names(&self, directory: &Directory) -> io::Result<()> {
        directory.sync()?;
        self.folder.directory.sync()
    }

    pub(super) fn open(&self) -> io::Result<Directory> {
        let directory = Directory::open(&self.path())?;
        if directory.contains(&names::topic_id_file(self.id.topic))? {
            return Ok(directory);
        }
        let message = format!("{} no longer belongs to topic id {}", self.path().display(), self.id.topic);
        Err(io::Error::new(io::ErrorKind::NotFound, message))
    }
}

impl Listing {
    pub fn read(directory: &Directory) -> io::Result<Self> {
        let mut listing = Self::default();
        directory.list(|name| match FileKind::parse(name) {
            Some((FileKind::Log, offset)) => listing.segments.push(offset),
            Some((FileKind::Snapshot, offset)) => listing.snapshots.push(offset),
            Some((FileKind::Cleaned, offset)) => listing.cleaned.push(offset),
            Some((FileKind::Aborts, offset)) => listing.aborts.push(offset),
            Some((FileKind::Draft, offset)) => listing.drafts.push(offset),
            Some((_, offset)) => listing.indexed.push(offset),
            None => {
                listing.topic = listing.topic.or_else(|| names::parse_topic_id_file(name));
                listing.swaps.extend(names::parse_swap_file(name));
            }
        })?;
        for offsets in [
            &mut listing.segments,
            &mut listing.snapshots,
            &mut listing.indexed,
            &mut listing.cleaned,
            &mut listing.aborts,
            &mut listing.drafts,
        ] {
            offsets.sort_unstable();
            offsets.dedup();
        }
        Ok(listing)
    }
}

/// Renames a partition's folder out of the way, and gives its new name. The data is kept for the operator.
pub(super) fn set_aside(folder: &Folder, topic_name: &str, index: i32, topic: Option<TopicId>) -> io::Result<String> {
    let stray = |topic| names::retired_folder(topic_name, index, topic, names::STRAY_SUFFIX);
    let name = match topic.map(stray) {
        Some(name) if !folder.directory.contains(&name)? => name,
        _ => stray(TopicId::random()),
    };
    folder.directory.rename(&names::partition_folder(topic_name, index), &name)?;
    Ok(name)
}

/// The segment goes first: recovery removes indexes that have none, but would rebuild those of a segment that is left.
pub(super) fn remove_segment(directory: &Directory, base_offset: Offset) -> io::Result<()> {
    directory.remove(&FileKind::Log.name(base_offset))?;
    remove_indexes(directory, base_offset)
}

/// Oldest first and each durably, since a power cut that brought one back and not the next would leave a gap in the log.
pub(super) fn remove_oldest_segments(directory: &Directory, bases: &[Offset]) -> io::Result<()> {
    if bases.is_empty() {
        return Ok(());
    }
    // The name of the segment that follows may be unsynced, and after a kill, so may the removal before these.
    directory.sync()?;
    bases.iter().try_for_each(|base| remove_segment(directory, *base).and_then(|()| directory.sync()))
}

pub(super) fn remove_indexes(directory: &Directory, base_offset: Offset) -> io::Result<()> {
    FileKind::DERIVED.iter().try_for_each(|kind| directory.remove(&kind.name(base_offset)).map(drop))
}
