//! File calls that a shard may make itself, because they do not wait for the disk.

use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::path::Path;

use glommio::io::{DmaFile, OpenOptions};
use rustix::io::{Errno, ReadWriteFlags};

/// Writes all of `slices` to the page cache.
pub fn write_all_at(file: impl AsFd, mut slices: &mut [IoSlice<'_>], mut position: u64) -> io::Result<()> {
    while !slices.is_empty() {
        match rustix::io::pwritev(&file, slices, position) {
            Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
            Ok(written_bytes) => {
                position += written_bytes as u64;
                IoSlice::advance_slices(&mut slices, written_bytes);
            }
            Err(Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}

/// Fills `buffer` from the page cache, or fails with `WouldBlock` if some of it is only on disk.
pub fn read_cached(file: impl AsFd, buffer: &mut [u8], position: u64) -> io::Result<()> {
    let read = rustix::io::preadv2(&file, &mut [IoSliceMut::new(buffer)], position, ReadWriteFlags::NOWAIT);
    match read {
        Ok(read_bytes) if read_bytes == buffer.len() => Ok(()),
        // A filesystem that cannot promise not to wait is read by a helper thread too.
        Ok(_) | Err(Errno::AGAIN | Errno::OPNOTSUPP | Errno::INTR) => Err(io::ErrorKind::WouldBlock.into()),
        Err(error) => Err(error.into()),
    }
}

/// As [`read_cached`], but also on a filesystem that cannot promise not to wait, if the range is in the page cache.
pub fn read_resident(file: impl AsFd, buffer: &mut [u8], position: u64) -> io::Result<()> {
    read_cached(&file, buffer, position).or_else(|error| {
        let may_read = error.kind() == io::ErrorKind::WouldBlock && is_cached(&file, position, buffer.len() as u64);
        if may_read && rustix::io::pread(&file, &mut *buffer, position)? == buffer.len() { Ok(()) } else { Err(error) }
    })
}

/// Whether a range is in the page cache, so that `sendfile` will not wait for the disk.
pub fn is_cached(file: impl AsFd, position: u64, size_bytes: u64) -> bool {
    let last = position + size_bytes - 1;
    let page_bytes = rustix::param::page_size() as u64;
    match cached_pages(file.as_fd(), position, size_bytes) {
        Some(pages) => pages > last / page_bytes - position / page_bytes,
        // Before Linux 6.5 a sample has to do.
        None => [position, position.midpoint(last), last].iter().all(|at| read_cached(&file, &mut [0], *at).is_ok()),
    }
}

fn cached_pages(file: BorrowedFd<'_>, position: u64, size_bytes: u64) -> Option<u64> {
    /// The same on every architecture, and not yet in libc.
    const SYS_CACHESTAT: libc::c_long = 451;
    let range = [position, size_bytes];
    let mut counts = [0_u64; 5];
    // SAFETY: the arrays have the layouts of `struct cachestat_range` and `struct cachestat`, and outlive the call.
    let result = unsafe { libc::syscall(SYS_CACHESTAT, file.as_raw_fd(), range.as_ptr(), counts.as_mut_ptr(), 0) };
    (result == 0).then_some(counts[0])
}

/// Starts writing a range's dirty pages to the disk. A failure shows at the next sync.
///
/// This one is for helper threads, since it waits while the disk's queue is full.
pub fn start_writeback(file: impl AsFd, position: u64, size_bytes: u64) {
    let descriptor = file.as_fd().as_raw_fd();
    // SAFETY: the call takes no pointer, and the descriptor is open.
    unsafe { libc::sync_file_range(descriptor, position as _, size_bytes as _, libc::SYNC_FILE_RANGE_WRITE) };
}

/// A file that is written through the ring, past the page cache.
pub struct DirectFile(DmaFile);

impl DirectFile {
    pub async fn open(path: &Path) -> io::Result<Self> {
        Ok(Self(OpenOptions::new().write(true).dma_open(path).await?))
    }

    /// Makes the file `size_bytes` long, so that writes below that do not have to extend it.
    pub async fn allocate(&self, size_bytes: u64) -> io::Result<()> {
        Ok(self.0.pre_allocate(size_bytes, false).await?)
    }

    /// Writes the `size_bytes` that `fill` provides. Both the size and the position must be whole blocks.
    pub async fn write_at(&self, position: u64, size_bytes: usize, fill: impl FnOnce(&mut [u8])) -> io::Result<()> {
        let mut buffer = self.0.alloc_dma_buffer(size_bytes);
        fill(buffer.as_bytes_mut());
        match self.0.write_at(buffer, position).await? {
            written_bytes if written_bytes == size_bytes => Ok(()),
            written_bytes => {
                let message = format!("only {written_bytes} of {size_bytes} bytes were written");
                Err(io::Error::new(io::ErrorKind::WriteZero, message))
            }
        }
    }
}
