//! One log folder: an entry of `log.dirs`, or `metadata.log.dir`.
//!
//! - A [`Folder`] holds the folder's lock for as long as it lives.
//! - Any thread may use it. A folder that has gone offline stays so until the broker restarts.

use std::io;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rustix::fs::{AtFlags, OFlags, StatxFlags};
use rustix::io::Errno;

pub use super::claim::{FolderError, Folders, open_folders, open_folders_to_join};
use super::directory::Directory;
use super::names;
use crate::config::IoMode;
use crate::runtime::{Ballast, machine};
use crate::types::DirectoryId;

/// Produces are refused once less than this is free, or less than [`RESERVE_PERCENT`] of a small filesystem.
const RESERVE_MAX_BYTES: u64 = 1 << 30;
const RESERVE_PERCENT: u64 = 5;
/// Half of the reserve, up to this, is held as ballast.
const BALLAST_MAX_BYTES: u64 = 32 << 20;
/// Bounds on the block size that a filesystem claims. Network filesystems claim megabytes.
const BLOCK_MIN_BYTES: usize = 4096;
const BLOCK_MAX_BYTES: usize = 64 * 1024;
const EXT4_MAGIC: u32 = 0xef53;
const XFS_MAGIC: u32 = 0x5846_5342;

#[derive(Debug)]
pub struct Folder {
    /// Absolute, with links resolved.
    pub path: PathBuf,
    pub directory_id: DirectoryId,
    /// The mode in use, which is not the configured one if `lacks_direct_io`.
    pub io_mode: IoMode,
    /// Direct I/O was asked for, and this filesystem has none.
    pub lacks_direct_io: bool,
    /// What direct I/O aligns positions, lengths and memory to. A power of two.
    pub block_bytes: usize,
    /// Whether the page cache holds what is written here in units larger than a page.
    pub(super) has_large_folios: bool,
    pub(super) has_direct_io: bool,
    pub(super) directory: Directory,
    ballast: Option<Arc<Ballast>>,
    offline: AtomicBool,
    naming: Mutex<()>,
    checkpointing: Mutex<()>,
}

/// The room on a folder's filesystem, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Space {
    pub total: u64,
    /// What an ordinary user may still write, and the folder's ballast.
    pub free: u64,
    /// Produces are refused while `free` is below this.
    pub reserve: u64,
}

impl Space {
    fn of(directory: &Directory) -> io::Result<Self> {
        let figures = rustix::fs::fstatvfs(directory)?;
        let total = figures.f_blocks.saturating_mul(figures.f_frsize);
        let free = figures.f_bavail.saturating_mul(figures.f_frsize);
        Ok(Self { total, free, reserve: (total / 100 * RESERVE_PERCENT).min(RESERVE_MAX_BYTES) })
    }

    /// What may be written before the reserve is reached. Some filesystems, such as ramfs, state no size at all.
    pub fn headroom_bytes(&self) -> i64 {
        let signed = |size_bytes| i64::try_from(size_bytes).unwrap_or(i64::MAX);
        if self.total == 0 { i64::MAX } else { signed(self.free) - signed(self.reserve) }
    }
}

impl Folder {
    /// Wraps a directory that is locked and has its identity file.
    pub(super) fn new(path: PathBuf, directory: Directory, id: DirectoryId, wanted: IoMode) -> io::Result<Self> {
        let claimed_bytes = rustix::fs::fstatvfs(&directory)?.f_bsize as usize;
        let block_bytes = claimed_bytes.clamp(BLOCK_MIN_BYTES, BLOCK_MAX_BYTES).next_power_of_two();
        let has_direct_io = has_direct_io(&directory, block_bytes)?;
        let lacks_direct_io = wanted == IoMode::Direct && !has_direct_io;
        let ballast = Ballast::beside(&directory, (Space::of(&directory)?.reserve / 2).min(BALLAST_MAX_BYTES));
        Ok(Self {
            path,
            directory_id: id,
            io_mode: if lacks_direct_io { IoMode::PageCache } else { wanted },
            lacks_direct_io,
            block_bytes,
            has_large_folios: has_large_folios(&directory)?,
            has_direct_io,
            directory,
            ballast,
            offline: AtomicBool::new(false),
            naming: Mutex::new(()),
            checkpointing: Mutex::new(()),
        })
    }

    /// Takes the folder offline because `what` failed. Only the first failure is logged.
    pub fn fail(&self, error: &io::Error, what: &str) {
        if !self.offline.swap(true, Ordering::AcqRel) {
            tracing::error!(
                "log folder {} is offline: {what}: {error}. Its partitions answer KAFKA_STORAGE_ERROR until the disk is \
                 repaired and the broker restarted",
                self.path.display()
            );
        }
    }

    pub fn is_offline(&self) -> bool {
        self.offline.load(Ordering::Acquire)
    }

    pub fn space(&self) -> io::Result<Space> {
        let space = Space::of(&self.directory)?;
        Ok(Space { free: space.free + self.ballast.as_ref().map_or(0, |ballast| ballast.held_bytes()), ..space })
    }

    /// Takes the ballast's space, if that leaves as much again.
    pub fn fill_ballast(&self) {
        let wanted = self.ballast.as_ref().filter(|ballast| ballast.held_bytes() < ballast.full_bytes);
        let fitting = wanted.filter(|ballast| self.space().is_ok_and(|space| space.free >= 2 * ballast.full_bytes));
        fitting.into_iter().for_each(|ballast| ballast.fill());
    }

    /// Frees some space for records. The last eighth is for the files without which nothing can be deleted.
    pub(super) fn shed_ballast(&self) -> bool {
        self.ballast.as_ref().is_some_and(|ballast| ballast.shed(ballast.full_bytes / 8))
    }

    /// Makes everything on the folder's filesystem durable, with one call in place of one per file.
    pub fn sync_all(&self) -> io::Result<()> {
        Ok(rustix::fs::syncfs(&self.directory)?)
    }

    /// Held from looking at whose a partition's folder is until acting on that.
    pub(super) fn lock_names(&self) -> MutexGuard<'_, ()> {
        self.naming.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Held while the checkpoint is replaced.
    pub(super) fn lock_checkpoint(&self) -> MutexGuard<'_, ()> {
        self.checkpointing.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn has_large_folios(directory: &Directory) -> io::Result<bool> {
    let since = match rustix::fs::fstatfs(directory)?.f_type as u32 {
        EXT4_MAGIC => [6, 16],
        XFS_MAGIC => [6, 6],
        _ => return Ok(false),
    };
    Ok(machine::kernel_version() >= since)
}

fn has_direct_io(directory: &Directory, block_bytes: usize) -> io::Result<bool> {
    let file = match directory.open_file(names::IDENTITY, OFlags::RDONLY | OFlags::DIRECT) {
        Err(error) if Errno::from_io_error(&error) == Some(Errno::INVAL) => return Ok(false),
        opened => opened?,
    };
    // Some filesystems accept the flag and then buffer. Since Linux 6.1 they admit it with an alignment of zero.
    Ok(match rustix::fs::statx(&file, "", AtFlags::EMPTY_PATH, StatxFlags::DIOALIGN) {
        Ok(status) if status.stx_mask & StatxFlags::DIOALIGN.bits() != 0 => {
            (1..=block_bytes).contains(&(status.stx_dio_offset_align as usize))
        }
        _ => true,
    })
}
