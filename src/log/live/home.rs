//! Which log folder a log is in now.

use std::cell::Cell;
use std::path::PathBuf;
use std::sync::Arc;

use crate::log::folder::Folder;
use crate::log::partition_dir::PartitionDir;
use crate::log::storage::Disk;
use crate::types::PartitionId;

/// A move changes the folder only while the writer rests, and in the log's `upkeep` and `loading` turns.
pub struct Home {
    pub topic_name: Arc<str>,
    pub id: PartitionId,
    pub(super) disk: Cell<&'static Disk>,
}

impl Home {
    pub fn disk(&self) -> &'static Disk {
        self.disk.get()
    }

    pub fn folder(&self) -> &'static Arc<Folder> {
        &self.disk().folder
    }

    pub fn path(&self) -> PathBuf {
        self.now().path()
    }

    /// The partition's folder, for work on a helper thread.
    pub(super) fn now(&self) -> PartitionDir {
        PartitionDir { folder: self.folder().clone(), topic_name: self.topic_name.clone(), id: self.id }
    }
}
