//! Copies a partition's files to another log folder, and puts the copy in their place. Every call blocks.
//!
//! - The copy grows in `<topic>-<index>.<topic id>-future`. It gets its topic id file last, once all of it is synced
//!   and nothing can call the move off any more.
//! - Renaming the original away commits the move. Nothing is written between the last copying and that.
//! - So a start takes a copy into use only if it has its id and there is no original. It begins any other again.

use std::collections::{BTreeMap, HashMap};
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use rustix::fs::{Advice, OFlags};

use super::directory::{Directory, if_present};
use super::file::SegmentFile;
use super::folder::Folder;
use super::names::{self, FileKind};
use super::partition_dir::{Listing, PartitionDir, set_aside};
use super::startup::RecoveryError;
use crate::types::{Offset, PartitionId, TopicId};

/// The most that is read at once.
const BUFFER_BYTES: u64 = 1 << 20;

/// What the copy should hold.
pub(super) struct Goal {
    /// How much is written of each segment that has a file.
    pub segments: BTreeMap<Offset, u64>,
    /// The lowest offset at which the log was cut since the last goal.
    pub cut_from: Option<Offset>,
}

/// A copy under way.
pub(super) struct FutureDir {
    source: PartitionDir,
    target: PartitionDir,
    /// How much of each segment is copied and synced.
    segments: BTreeMap<Offset, u64>,
    /// The length and the time that each other file had when it was copied.
    others: HashMap<String, (u64, SystemTime)>,
}

impl FutureDir {
    /// Names the copy, without touching the disk.
    pub fn new(source: PartitionDir, folder: Arc<Folder>) -> Self {
        let target = PartitionDir { folder, ..source.clone() };
        Self { source, target, segments: BTreeMap::new(), others: HashMap::new() }
    }

    /// Makes its folder, by which a later start knows to go on with the move.
    pub fn create(&self) -> io::Result<()> {
        self.discard()?;
        std::fs::create_dir(self.path())?;
        self.target.folder.directory.sync()
    }

    pub fn discard(&self) -> io::Result<()> {
        let doomed = if_present(retire(&self.target, &future_name(&self.target)))?;
        doomed.map_or(Ok(()), std::fs::remove_dir_all)
    }

    pub fn size_bytes(&self) -> u64 {
        self.segments.values().sum()
    }

    /// How much of `goal` is not copied.
    pub fn missing_bytes(&self, goal: &Goal) -> u64 {
        let stale_from = self.stale_from(goal);
        let copied = |base: &Offset| self.segments.get(base).filter(|_| *base < stale_from).copied().unwrap_or(0);
        goal.segments.iter().map(|(base, size_bytes)| size_bytes.saturating_sub(copied(base))).sum()
    }

    /// Copies up to `max_bytes` of the segments, oldest first. Gives how many bytes that was.
    pub fn advance(&mut self, goal: &Goal, max_bytes: u64) -> io::Result<u64> {
        let stale_from = self.stale_from(goal);
        let stale = self.segments.extract_if(.., |base, _| *base >= stale_from || !goal.segments.contains_key(base));
        let stale: Vec<_> = stale.collect();
        if goal.cut_from.is_some() {
            self.others.clear();
        }
        let directory = Directory::open(&self.path())?;
        stale.into_iter().try_for_each(|(base, _)| directory.remove(&FileKind::Log.name(base)).map(drop))?;

        let mut left_bytes = max_bytes;
        for (&base, &size_bytes) in &goal.segments {
            let copied = self.segments.get(&base).copied();
            if copied.is_none_or(|copied| copied < size_bytes) && (left_bytes > 0 || size_bytes == 0) {
                let start = copied.unwrap_or(0);
                let end = size_bytes.min(start.saturating_add(left_bytes));
                self.copy_range(&directory, base, start, end)?;
                self.segments.insert(base, end);
                left_bytes -= end - start;
            }
        }
        Ok(max_bytes - left_bytes)
    }

    /// Brings the indexes, the snapshots and all else but the segments up to date.
    pub fn copy_others(&mut self) -> io::Result<()> {
        let (source, directory) = (self.source.open()?, Directory::open(&self.path())?);
        let mut names = Vec::new();
        source.list(|name| {
            let is_other = |(kind, _)| !matches!(kind, FileKind::Log | FileKind::Draft);
            names.extend(FileKind::parse(name).is_some_and(is_other).then(|| name.to_owned()));
        })?;
        let mut copied = HashMap::new();
        for name in names {
            let Some(original) = if_present(source.open_file(&name, OFlags::RDONLY))? else { continue };
            let status = original.metadata()?;
            let version = (status.len(), status.modified()?);
            if self.others.remove(&name) != Some(version) {
                let mut copy = directory.open_file(&name, OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC)?;
                io::copy(&mut original.take(status.len()), &mut copy)?;
                copy.sync_data()?;
            }
            copied.insert(name, version);
        }
        self.others = copied;

        let mut stale = Vec::new();
        directory.list(|name| {
            let is_segment =
                matches!(FileKind::parse(name), Some((FileKind::Log, base)) if self.segments.contains_key(&base));
            stale.extend((!is_segment && !self.others.contains_key(name)).then(|| name.to_owned()));
        })?;
        stale.iter().try_for_each(|name| directory.remove(name).map(drop))
    }

    /// Copies all that is left of a log at rest. Gives the last partial block, which direct writes repeat.
    pub fn copy_rest(&mut self, goal: &Goal) -> io::Result<Bytes> {
        self.advance(goal, u64::MAX)?;
        self.copy_others()?;
        let (folder, directory) = (&self.target.folder, Directory::open(&self.path())?);
        let (&base, &size_bytes) = goal.segments.last_key_value().expect("a log that has a folder has a segment");
        let tail = SegmentFile::open_in(folder, &directory, base, OFlags::empty())?.read_tail(size_bytes)?;
        directory.sync().map(|()| tail)
    }

    /// Lets a start that finds no original use the copy. So the original must take no further append.
    pub fn mark_complete(&self) -> io::Result<()> {
        let directory = Directory::open(&self.path())?;
        directory.open_file(&names::topic_id_file(self.target.id.topic), OFlags::WRONLY | OFlags::CREATE)?;
        directory.sync()
    }

    /// Commits the move. Gives the new path of the original, which is for the caller to remove.
    pub fn retire_source(&self) -> io::Result<PathBuf> {
        retire(&self.source, &names::partition_folder(&self.source.topic_name, self.source.id.index))
    }

    pub fn take_into_use(&self) -> io::Result<()> {
        take_into_use(&self.target)
    }

    pub fn path(&self) -> PathBuf {
        self.target.folder.path.join(future_name(&self.target))
    }

    /// The base of the first copied segment that a cut may have changed.
    fn stale_from(&self, goal: &Goal) -> Offset {
        let Some(cut_from) = goal.cut_from else { return Offset(i64::MAX) };
        self.segments.range(..=cut_from).next_back().map_or(cut_from, |(base, _)| *base)
    }

    fn copy_range(&self, directory: &Directory, base: Offset, start: u64, end: u64) -> io::Result<()> {
        let original = SegmentFile::open(&self.source, base)?;
        let emptied = if start == 0 { OFlags::TRUNC } else { OFlags::empty() };
        let copy = directory.open_file(&FileKind::Log.name(base), OFlags::WRONLY | OFlags::CREATE | emptied)?;
        let mut buffer = Vec::new();
        for position in (start..end).step_by(BUFFER_BYTES as usize) {
            let length = (end - position).min(BUFFER_BYTES) as usize;
            let filled = original.read_into(position, length, &mut buffer)?;
            if filled.len() < length {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            copy.write_all_at(&buffer[filled], position)?;
        }
        // Retention goes by this time where records have none.
        copy.set_modified(
            SystemTime::UNIX_EPOCH + Duration::from_millis(original.status()?.modified_ms.max(0) as u64),
        )?;
        copy.sync_data()?;
        // Nobody reads the copy yet, and direct I/O must not find its pages in the cache.
        let _ = rustix::fs::fadvise(&copy, 0, None, Advice::DontNeed);
        Ok(())
    }
}

fn future_name(dir: &PartitionDir) -> String {
    names::retired_folder(&dir.topic_name, dir.id.index, dir.id.topic, names::FUTURE_SUFFIX)
}

/// The name under which a retired folder is kept for the operator.
fn stray_name(name: &str, suffix: &str) -> String {
    format!("{}{}", name.trim_end_matches(suffix), names::STRAY_SUFFIX)
}

/// Durably gives a folder a name that any start removes.
fn retire(dir: &PartitionDir, name: &str) -> io::Result<PathBuf> {
    let doomed = names::retired_folder(&dir.topic_name, dir.id.index, TopicId::random(), names::DELETED_SUFFIX);
    dir.folder.directory.rename(name, &doomed)?;
    dir.folder.directory.sync().map(|()| dir.folder.path.join(doomed))
}

/// Durably saves a retired original from the next start.
pub fn keep_original(doomed: &Path) {
    let name = doomed.file_name().unwrap_or_default().to_string_lossy();
    let kept = doomed.with_file_name(stray_name(&name, names::DELETED_SUFFIX));
    let sync = |()| Directory::open(kept.parent().expect("it is in a log folder"))?.sync();
    match std::fs::rename(doomed, &kept).and_then(sync) {
        Ok(()) => tracing::error!("the original of that move is kept as {}, until you remove it", kept.display()),
        Err(error) => tracing::error!("copy {} before the next start removes it: {error}", doomed.display()),
    }
}

fn take_into_use(dir: &PartitionDir) -> io::Result<()> {
    let (folder, name) = (&dir.folder, names::partition_folder(&dir.topic_name, dir.id.index));
    let _naming = folder.lock_names();
    if let Some(occupant) = if_present(Directory::open(&dir.path()))? {
        set_aside(folder, &dir.topic_name, dir.id.index, Listing::read(&occupant)?.topic)?;
    }
    folder.directory.rename(&future_name(dir), &name)?;
    folder.directory.sync()
}

/// Settles the moves that the last run left. Gives those that are to begin again, each with the index of its target.
///
/// `held` gives the name of a partition's topic, if this node holds that partition.
pub fn recover(
    folders: &[Arc<Folder>],
    held: impl Fn(PartitionId) -> Option<Arc<str>>,
) -> Result<Vec<(PartitionId, usize)>, RecoveryError> {
    let mut unfinished = Vec::new();
    for (index, folder) in folders.iter().enumerate() {
        let mut settle_all = || {
            let mut futures = Vec::new();
            Directory::open(&folder.path)?.list(|name| {
                futures.extend(names::parse_future_folder(name).map(|id| (name.to_owned(), id)));
            })?;
            for (name, id) in futures {
                let target = held(id).map(|topic_name| PartitionDir::new(folder.clone(), &topic_name, id));
                match target.filter(|target| future_name(target) == name) {
                    Some(target) => unfinished.extend(settle(folders, &target)?.then_some((id, index))),
                    None => clear_away(folder, &name)?,
                }
            }
            Ok(())
        };
        settle_all().map_err(|source| RecoveryError::Io { path: folder.path.clone(), source })?;
    }
    Ok(unfinished)
}

/// Says whether the move is to begin again.
fn settle(folders: &[Arc<Folder>], target: &PartitionDir) -> io::Result<bool> {
    let mut has_original = false;
    for folder in folders {
        has_original |= if_present(PartitionDir { folder: folder.clone(), ..target.clone() }.open())?.is_some();
    }
    let copy = Directory::open(&target.folder.path.join(future_name(target)))?;
    if !has_original && copy.contains(&names::topic_id_file(target.id.topic))? {
        tracing::info!("finishing the move to {}", target.path().display());
        return take_into_use(target).map(|()| false);
    }
    std::fs::remove_dir_all(retire(target, &future_name(target))?).map(|()| true)
}

/// A copy that is complete may be the only one, so like any partition that the metadata lacks, it is kept.
fn clear_away(folder: &Folder, name: &str) -> io::Result<()> {
    let path = folder.path.join(name);
    if Listing::read(&Directory::open(&path)?)?.topic.is_none() {
        return std::fs::remove_dir_all(path);
    }
    let stray = stray_name(name, names::FUTURE_SUFFIX);
    tracing::warn!("{} belongs to no partition of this node, so it is now {stray}; remove it", path.display());
    folder.directory.rename(name, &stray)
}
