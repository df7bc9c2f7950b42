//! An open directory, and the small files in it.
//!
//! Names are resolved against the descriptor, so work that began in a directory stays there even if the directory is
//! renamed and another takes its name. Every call blocks.

use std::fs::File;
use std::io::{self, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::path::Path;

use rustix::fs::{AtFlags, Mode, OFlags, RawDir};

use crate::runtime::with_room;

/// Enough for a few hundred names per system call.
const LISTING_BUFFER_BYTES: usize = 16 * 1024;
/// The largest file that is read whole. An index of a full segment with an entry for every batch stays below it.
const SMALL_FILE_MAX_BYTES: u64 = 512 << 20;
/// The first read of a small file, which is the whole of most.
const SMALL_FILE_FIRST_READ_BYTES: usize = 1024;

#[derive(Debug)]
pub(super) struct Directory(OwnedFd);

impl Directory {
    pub fn open(path: &Path) -> io::Result<Self> {
        Ok(Self(rustix::fs::open(path, OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?))
    }

    pub fn open_file(&self, name: &str, flags: OFlags) -> io::Result<File> {
        Ok(with_room(|| rustix::fs::openat(self, name, flags | OFlags::CLOEXEC, Mode::from_raw_mode(0o666)))?.into())
    }

    /// Visits the name of each entry. It reads from the descriptor's position, so it works once per `open`.
    pub fn list(&self, mut visit: impl FnMut(&str)) -> io::Result<()> {
        let mut buffer = [MaybeUninit::uninit(); LISTING_BUFFER_BYTES];
        let mut entries = RawDir::new(self, &mut buffer);
        while let Some(entry) = entries.next() {
            match &*entry?.file_name().to_string_lossy() {
                "." | ".." => {}
                name => visit(name),
            }
        }
        Ok(())
    }

    pub fn contains(&self, name: &str) -> io::Result<bool> {
        Ok(if_present(rustix::fs::statat(self, name, AtFlags::empty()))?.is_some())
    }

    /// The contents of a file, or `None` if there is no such file.
    pub fn read(&self, name: &str) -> io::Result<Option<Vec<u8>>> {
        let Some(file) = if_present(self.open_file(name, OFlags::RDONLY))? else { return Ok(None) };
        let mut contents = Vec::with_capacity(SMALL_FILE_FIRST_READ_BYTES);
        file.take(SMALL_FILE_MAX_BYTES).read_to_end(&mut contents)?;
        Ok(Some(contents))
    }

    /// Writes a file in place. A crash may tear it, so this is for contents that a checksum covers.
    pub fn write(&self, name: &str, contents: &[u8]) -> io::Result<File> {
        // Not `O_TRUNC`: ext4 answers truncate-then-write by flushing the file when it is closed.
        let file = self.open_file(name, OFlags::WRONLY | OFlags::CREATE)?;
        with_room(|| file.write_all_at(contents, 0))?;
        file.set_len(contents.len() as u64)?;
        Ok(file)
    }

    /// Replaces a file atomically and durably. Calls for one name must not overlap.
    pub fn replace(&self, name: &str, contents: &[u8]) -> io::Result<()> {
        let draft = format!(".{name}.new");
        self.write(&draft, contents)?.sync_data()?;
        self.rename(&draft, name)?;
        self.sync()
    }

    pub fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        with_room(|| rustix::fs::renameat(self, from, self, to))
    }

    /// Removes a file, and says whether it was there.
    pub fn remove(&self, name: &str) -> io::Result<bool> {
        Ok(if_present(rustix::fs::unlinkat(self, name, AtFlags::empty()))?.is_some())
    }

    /// Makes a file's contents durable, unless it has been removed meanwhile.
    pub fn sync_file(&self, name: &str) -> io::Result<()> {
        if_present(self.open_file(name, OFlags::RDONLY))?.map_or(Ok(()), |file| file.sync_data())
    }

    /// Makes the directory's entries durable.
    pub fn sync(&self) -> io::Result<()> {
        Ok(rustix::fs::fsync(self)?)
    }
}

impl AsFd for Directory {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Turns "not found" into `None`.
pub(super) fn if_present<T>(result: Result<T, impl Into<io::Error>>) -> io::Result<Option<T>> {
    match result.map_err(Into::into) {
        Ok(value) => Ok(Some(value)),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error),
    }
}
