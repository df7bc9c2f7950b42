//! Disk space that is held back for the moment at which another program has taken all the rest.
//!
//! Checkpoints, indexes and the metadata log must still be written then, or nothing could be deleted to make room.
//! The space is that of a file without a name, so the kernel frees it when the process ends.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, Weak};

use rustix::fs::{FallocateFlags, Mode, OFlags};

/// One part in this many is freed at a time. Most writes that need it are small, and the other program takes the rest.
const SHED_SHARE: u64 = 8;
const SHED_MIN_BYTES: u64 = 16 << 10;

static ALL: Mutex<Vec<Weak<Ballast>>> = Mutex::new(Vec::new());

#[derive(Debug)]
pub struct Ballast {
    file: File,
    pub full_bytes: u64,
    held_bytes: Mutex<u64>,
}

impl Ballast {
    /// An empty one, unless the filesystem has no files without names.
    pub fn beside(directory: impl AsFd, full_bytes: u64) -> Option<Arc<Self>> {
        let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
        let file = rustix::fs::openat(directory, ".", flags, Mode::WUSR).ok()?.into();
        let ballast = Arc::new(Self { file, full_bytes, held_bytes: Mutex::new(0) });
        let mut all = ALL.lock().expect("a panic aborts");
        all.retain(|other| other.strong_count() > 0);
        all.push(Arc::downgrade(&ballast));
        Some(ballast)
    }

    pub fn held_bytes(&self) -> u64 {
        *self.held_bytes.lock().expect("a panic aborts")
    }

    /// Takes all of its space, or no more than it had.
    pub fn fill(&self) {
        let mut held_bytes = self.held_bytes.lock().expect("a panic aborts");
        if *held_bytes < self.full_bytes {
            match rustix::fs::fallocate(&self.file, FallocateFlags::empty(), 0, self.full_bytes) {
                Ok(()) => *held_bytes = self.full_bytes,
                Err(_) => _ = self.file.set_len(*held_bytes),
            }
        }
    }

    /// Frees a part of it, unless that leaves less than `kept_bytes`.
    pub fn shed(&self, kept_bytes: u64) -> bool {
        let mut held_bytes = self.held_bytes.lock().expect("a panic aborts");
        let left_bytes = held_bytes.saturating_sub((*held_bytes / SHED_SHARE).max(SHED_MIN_BYTES));
        let is_shed = (kept_bytes..*held_bytes).contains(&left_bytes) && self.file.set_len(left_bytes).is_ok();
        if is_shed {
            *held_bytes = left_bytes;
        }
        is_shed
    }
}

/// Runs `work` again while it fails for lack of space and there is ballast to shed. It must not sync: a sync that
/// failed proves nothing the second time.
pub fn with_room<T, E: Into<io::Error>>(mut work: impl FnMut() -> Result<T, E>) -> io::Result<T> {
    loop {
        match work().map_err(Into::into) {
            Err(error) if error.kind() == io::ErrorKind::StorageFull && shed_each() => {}
            result => return result,
        }
    }
}

/// The error does not say which filesystem is full. Those that have room take their ballast back within a second.
fn shed_each() -> bool {
    let all: Vec<_> = ALL.lock().expect("a panic aborts").iter().filter_map(Weak::upgrade).collect();
    all.iter().filter(|ballast| ballast.shed(0)).count() > 0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_few_small_writes_leave_most_of_it_and_the_last_can_have_all() {
        const FULL_BYTES: u64 = 1 << 20;
        let file = tempfile::tempfile().unwrap();
        let ballast = Ballast { file, full_bytes: FULL_BYTES, held_bytes: Mutex::new(FULL_BYTES) };
        assert!((0..4).all(|_| ballast.shed(0)) && ballast.held_bytes() > FULL_BYTES / 2);
        while ballast.shed(FULL_BYTES / 8) {}
        assert!((FULL_BYTES / 8..FULL_BYTES / 6).contains(&ballast.held_bytes()));
        while ballast.shed(0) {}
        assert_eq!((ballast.held_bytes(), ballast.file.metadata().unwrap().len()), (0, 0));
    }
}
