//! Finishes a segment's files, when the log rolls and when the broker stops.
//!
//! A crash at any step is harmless: recovery does again whatever it finds undone.

use std::io;

use super::directory::Directory;
use super::file::SegmentFile;
use super::index::SegmentIndex;
use super::partition_dir::{Listing, PartitionDir};
use super::snapshot::Snapshot;

/// Cuts the segment to the batches that `index` has observed, and stores its indexes and the snapshot. It blocks.
///
/// Every write to the segment must have completed. With `sync`, the segment is durable on return, and the recovery
/// point may pass it once the earlier segments are too.
pub fn seal(
    dir: &PartitionDir,
    file: &SegmentFile,
    index: &SegmentIndex,
    snapshot: Option<&Snapshot>,
    sync: bool,
) -> io::Result<()> {
    let directory = dir.open()?;
    close_segment(&directory, file, index, sync)?;
    if let Some(snapshot) = snapshot {
        snapshot.store(&directory, &Listing::read(&directory)?.snapshots, sync)?;
    }
    if sync { dir.sync_names(&directory) } else { Ok(()) }
}

pub(super) fn close_segment(
    directory: &Directory,
    file: &SegmentFile,
    index: &SegmentIndex,
    sync: bool,
) -> io::Result<()> {
    // Cutting nothing would still change the modification time, which retention may go by.
    if file.status()?.length_bytes > index.size_bytes() {
        file.cut(index.size_bytes())?;
    }
    if sync {
        file.sync()?;
    }
    index.store(directory)
}
