//! Finds and recovers every partition in the log folders, on several threads.
//!
//! - Deletions that a crash interrupted are finished.
//! - A folder that the metadata does not know is set aside, never removed.
//! - A log that holds less than its checkpoint says is reported before that evidence is overwritten.
//! - On return, no checkpoint or clean-stop marker vouches for more than the logs hold, so appends may begin.

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::checkpoint::{self, Checkpoint, CheckpointEntry};
use super::directory::Directory;
use super::folder::Folder;
use super::names;
use super::partition_dir::{Listing, PartitionDir, set_aside};
use super::recovery::{Recovered, Recovery};
use crate::config::TopicConfig;
use crate::controller::Loss;
use crate::types::{Offset, PartitionId};

/// Why the logs cannot be opened. Starting without one would hand out its offsets again.
#[derive(Debug, thiserror::Error)]
pub enum RecoveryError {
    #[error("cannot recover {}: {source}", path.display())]
    Io { path: PathBuf, source: io::Error },
    #[error(
        "{} and {} hold the same partition\n  try: move the one that is out of date out of log.dirs",
        .0.display(),
        .1.display()
    )]
    Duplicate(PathBuf, PathBuf),
    #[error(
        "cannot tell the controller of the logs that have lost records: {0}\n  try: start again once a majority of the \
         voters is up"
    )]
    Unreported(String),
}

/// What the metadata says of a partition that this node holds.
#[derive(Clone, Default)]
pub struct Held {
    pub config: Arc<TopicConfig>,
    /// Whether other nodes hold it too.
    pub is_replicated: bool,
}

/// The logs that hold less than their checkpoints say.
pub type Losses = BTreeMap<PartitionId, Loss>;

/// A log folder and what it remembered.
struct Opened<'a> {
    folder: &'a Arc<Folder>,
    checkpoint: Checkpoint,
    was_clean: bool,
    entries: Vec<String>,
}

/// Recovers the partitions in `folders`, on up to `threads` threads. It blocks.
///
/// `held` is given a topic's name and a partition, and answers `None` unless this node holds that partition. The
/// metadata behind it must be up to date. A partition that was never written has no folder, and so no result.
///
/// The losses given to `report` may include partitions that were deleted or moved away just before a crash.
///
/// Once it has found `producers_max` producers, each further log keeps only its share of that many. A replay brings
/// back those that were forgotten for lack of memory, and must not keep the node from starting.
pub fn recover_all(
    folders: &[Arc<Folder>],
    threads: usize,
    now_wall_ms: i64,
    producers_max: usize,
    held: impl Fn(&str, PartitionId) -> Option<Held> + Sync,
    report: impl FnOnce(Losses) -> Result<(), RecoveryError>,
) -> Result<BTreeMap<PartitionId, Recovered>, RecoveryError> {
    let at = |folder: &Folder, source| RecoveryError::Io { path: folder.path.clone(), source };
    let opened = folders.iter().map(|folder| Opened::new(folder).map_err(|error| at(folder, error)));
    let opened = opened.collect::<Result<Vec<_>, _>>()?;

    let mut jobs: Vec<_> = opened.iter().flat_map(|o| o.entries.iter().enumerate().map(move |e| (o, e))).collect();
    // Taking from the folders in turn keeps every disk busy.
    jobs.sort_by_key(|(_, (turn, _))| *turn);
    let (next_job, producers_found) = (AtomicUsize::new(0), AtomicUsize::new(0));
    let bound = |mut log: Recovered| {
        if producers_found.fetch_add(log.producers.count(), Ordering::Relaxed) > producers_max {
            log.producers.keep_at_most(producers_max.div_ceil(jobs.len()));
        }
        log
    };
    let work = || -> Result<Vec<Recovered>, RecoveryError> {
        let (mut done, mut buffer) = (Vec::new(), Vec::new());
        while let Some((opened, (_, name))) = jobs.get(next_job.fetch_add(1, Ordering::Relaxed)) {
            let recovered = opened.recover_entry(name, now_wall_ms, &held, &mut buffer).map_err(|source| {
                next_job.store(jobs.len(), Ordering::Relaxed);
                RecoveryError::Io { path: opened.folder.path.join(name), source }
            })?;
            done.extend(recovered.map(bound));
        }
        Ok(done)
    };
    let shares: Vec<_> = std::thread::scope(|scope| {
        // A thread that cannot be started only makes recovery slower.
        let spawn = |_| std::thread::Builder::new().name("recovery".into()).spawn_scoped(scope, work).ok();
        let others: Vec<_> = (1..threads.min(jobs.len())).filter_map(spawn).collect();
        let joined = others.into_iter().map(|other| other.join().expect("recovery does not panic"));
        [work()].into_iter().chain(joined).collect()
    });

    let mut partitions = BTreeMap::new();
    for share in shares {
        for recovered in share? {
            let id = recovered.dir.id;
            if let Some(twin) = partitions.insert(id, recovered) {
                return Err(RecoveryError::Duplicate(twin.dir.path(), partitions[&id].dir.path()));
            }
        }
    }
    report(opened.iter().flat_map(|opened| opened.losses(&partitions)).collect())?;
    for opened in &opened {
        opened.lower_checkpoint(&partitions).map_err(|error| at(opened.folder, error))?;
    }
    Ok(partitions)
}

impl<'a> Opened<'a> {
    fn new(folder: &'a Arc<Folder>) -> io::Result<Self> {
        let mut entries = Vec::new();
        Directory::open(&folder.path)?.list(|name| {
            if names::parse_partition_folder(name).is_some() || names::is_deleted_folder(name) {
                entries.push(name.to_owned());
            }
        })?;
        // After a kill, the checkpoint that recovery goes by may not have its name on the disk yet.
        folder.directory.sync()?;
        let checkpoint = checkpoint::load(folder)?;
        Ok(Self { folder, checkpoint, was_clean: checkpoint::take_clean_marker(folder)?, entries })
    }

    fn recover_entry(
        &self,
        name: &str,
        now_wall_ms: i64,
        held: impl Fn(&str, PartitionId) -> Option<Held>,
        buffer: &mut Vec<u8>,
    ) -> io::Result<Option<Recovered>> {
        let path = self.folder.path.join(name);
        let Some((topic_name, index)) = names::parse_partition_folder(name) else {
            return std::fs::remove_dir_all(path).map(|()| None);
        };
        let directory = match Directory::open(&path) {
            // Somebody's file, such as `notes-1`.
            Err(error) if error.kind() == io::ErrorKind::NotADirectory => return Ok(None),
            opened => opened?,
        };
        let listing = Listing::read(&directory)?;
        let id = listing.topic.map(|topic| PartitionId { topic, index });
        let Some((id, Held { config, is_replicated })) = id.and_then(|id| Some((id, held(topic_name, id)?))) else {
            // An empty folder is a creation that a crash interrupted.
            if std::fs::remove_dir(&path).is_err() {
                let new_name = set_aside(self.folder, topic_name, index, listing.topic)?;
                tracing::warn!(
                    "{} belongs to no partition of this node, so it is now {new_name}; remove it to free its space",
                    path.display()
                );
            }
            return Ok(None);
        };
        let checkpoint = self.checkpoint.get(&id).copied().unwrap_or_default();
        if is_replicated && listing.segments.is_empty() && was_written(&checkpoint) {
            // Going on from the old end would pass for a full copy, and as the leader it would move every start there.
            let new_name = set_aside(self.folder, topic_name, index, listing.topic)?;
            tracing::warn!("{} has no segments, so it is now {new_name}; remove it", path.display());
            return Ok(None);
        }
        if is_replicated && !self.was_clean {
            // A kill may have caught a truncation whose removals were unsynced. They must not return behind new batches.
            // One `syncfs` would do, but it would wait for all that the kill left in the page cache.
            directory.sync()?;
        }
        let recovery = Recovery {
            dir: PartitionDir::new(Arc::clone(self.folder), topic_name, id),
            directory,
            listing,
            checkpoint,
            was_clean: self.was_clean,
            interval_bytes: config.index_interval_bytes,
            now_wall_ms,
            buffer,
        };
        recovery.run().map(Some)
    }

    fn losses(&self, partitions: &BTreeMap<PartitionId, Recovered>) -> impl Iterator<Item = (PartitionId, Loss)> {
        self.checkpoint.iter().filter_map(|(id, entry)| match partitions.get(id) {
            None => was_written(entry).then_some((*id, Loss::Disk)),
            Some(found) => (found.next_offset < entry.recovery_point).then_some((*id, Loss::Tail)),
        })
    }

    /// Where a log was cut or is gone, its old entry would vouch for batches that are yet to be written.
    fn lower_checkpoint(&self, partitions: &BTreeMap<PartitionId, Recovered>) -> io::Result<()> {
        let lower = |(id, entry): (&PartitionId, &CheckpointEntry)| {
            let end = partitions.get(id).filter(|found| Arc::ptr_eq(&found.dir.folder, self.folder))?.next_offset;
            let (recovery_point, high_watermark) = (entry.recovery_point.min(end), entry.high_watermark.min(end));
            Some((*id, CheckpointEntry { recovery_point, high_watermark, ..*entry }))
        };
        let lowered: Checkpoint = self.checkpoint.iter().filter_map(lower).collect();
        if lowered == self.checkpoint { Ok(()) } else { checkpoint::store(self.folder, &lowered) }
    }
}

fn was_written(entry: &CheckpointEntry) -> bool {
    entry.recovery_point.max(entry.high_watermark) > Offset(0)
}
