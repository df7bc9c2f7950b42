//! An open segment file, in its folder's I/O mode.
//!
//! Any thread may use it. Its methods block, and take any position and length: alignment is handled here.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::Arc;

use bytes::Bytes;
use rustix::fs::{FallocateFlags, OFlags, SeekFrom};
use rustix::io::Errno;

use super::directory::Directory;
use super::folder::Folder;
use super::names::FileKind;
use super::partition_dir::PartitionDir;
use super::scan::ReadAt;
use crate::config::IoMode;
use crate::types::Offset;

/// The most zeros that follow the batches of a segment in page-cache mode.
pub(super) const FOLIO_BYTES: u64 = 64 << 10;

#[derive(Debug)]
pub struct SegmentFile {
    file: File,
    /// The folder's block size in direct mode, and otherwise 1.
    pub(super) alignment_bytes: usize,
    _slot: Option<Slot>,
}

/// One of the files that a shard may have open. Its clones are counted, on whichever thread they are dropped.
pub(super) type Slot = Arc<()>;

/// What the filesystem knows about a segment.
#[derive(Clone, Copy, Debug)]
pub(super) struct FileStatus {
    /// Includes any preallocated zeros.
    pub length_bytes: u64,
    pub modified_ms: i64,
}

impl SegmentFile {
    /// Creates an empty segment. It is an error if one exists.
    pub fn create(dir: &PartitionDir, base_offset: Offset) -> io::Result<Self> {
        Self::open_in(&dir.folder, &dir.open()?, base_offset, OFlags::CREATE | OFlags::EXCL)
    }

    /// Opens a segment for reading and writing.
    pub fn open(dir: &PartitionDir, base_offset: Offset) -> io::Result<Self> {
        Self::open_in(&dir.folder, &dir.open()?, base_offset, OFlags::empty())
    }

    pub(super) fn open_in(folder: &Folder, directory: &Directory, base: Offset, flags: OFlags) -> io::Result<Self> {
        Self::open_named(folder, directory, &FileKind::Log.name(base), flags)
    }

    pub(super) fn open_named(folder: &Folder, directory: &Directory, name: &str, flags: OFlags) -> io::Result<Self> {
        let (mode, alignment_bytes) = match folder.io_mode {
            IoMode::PageCache => (OFlags::empty(), 1),
            IoMode::Direct => (OFlags::DIRECT, folder.block_bytes),
        };
        let file = directory.open_file(name, OFlags::RDWR | mode | flags)?;
        Ok(Self { file, alignment_bytes, _slot: None })
    }

    /// Opens a segment to read what the disk holds, past the page cache if the filesystem can do that.
    pub(super) fn open_uncached(dir: &PartitionDir, base_offset: Offset) -> io::Result<Self> {
        let (directory, name) = (dir.open()?, FileKind::Log.name(base_offset));
        Self::open_to_read(&directory, &name, Some(dir.folder.block_bytes).filter(|_| dir.folder.has_direct_io))
    }

    /// With `block_bytes`, the reads are direct.
    pub(super) fn open_to_read(directory: &Directory, name: &str, block_bytes: Option<usize>) -> io::Result<Self> {
        let file =
            directory.open_file(name, block_bytes.map_or(OFlags::RDONLY, |_| OFlags::RDONLY | OFlags::DIRECT))?;
        Ok(Self { file, alignment_bytes: block_bytes.unwrap_or(1), _slot: None })
    }

    /// Shares the file, which keeps `slot` until it is closed.
    pub(super) fn in_slot(self, slot: Option<Slot>) -> Arc<Self> {
        Arc::new(Self { _slot: slot, ..self })
    }

    /// Reads `length` bytes, or fewer where the file ends.
    pub fn read_at(&self, position: u64, length: usize) -> io::Result<Bytes> {
        let mut buffer = Vec::new();
        let filled = self.read_into(position, length, &mut buffer)?;
        Ok(Bytes::from(buffer).slice(filled))
    }

    /// Like [`read_at`](Self::read_at), into a buffer that is grown as needed. Gives the part that holds the bytes.
    pub(super) fn read_into(&self, position: u64, length: usize, buffer: &mut Vec<u8>) -> io::Result<Range<usize>> {
        let alignment = self.alignment_bytes;
        let lead_bytes = (position % alignment as u64) as usize;
        let span_bytes = (lead_bytes + length).next_multiple_of(alignment);
        if buffer.len() < span_bytes + alignment - 1 {
            *buffer = vec![0; span_bytes + alignment - 1];
        }
        let start = buffer.as_ptr().align_offset(alignment);
        let span = &mut buffer[start..start + span_bytes];

        let mut filled = 0;
        // A direct read stops short of a block's end only at the end of the file.
        while filled < span_bytes && filled % alignment == 0 {
            match self.file.read_at(&mut span[filled..], position - lead_bytes as u64 + filled as u64) {
                Ok(0) => break,
                Ok(count) => filled += count,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        Ok(start + lead_bytes.min(filled)..start + filled.min(lead_bytes + length))
    }

    /// How much of its first `size_bytes` lies in a partial block, which a direct write there must repeat.
    pub(super) fn tail_bytes(&self, size_bytes: u64) -> usize {
        (size_bytes % self.alignment_bytes as u64) as usize
    }

    /// Reads the bytes that [`tail_bytes`](Self::tail_bytes) counts.
    pub(super) fn read_tail(&self, size_bytes: u64) -> io::Result<Bytes> {
        let tail_bytes = self.tail_bytes(size_bytes);
        self.read_at(size_bytes - tail_bytes as u64, tail_bytes)
    }

    /// Whether nothing but zeros lies from `position` on. It does not read blocks that were only allocated.
    pub(super) fn is_zeros_from(&self, mut position: u64) -> io::Result<bool> {
        let mut buffer = Vec::new();
        loop {
            position = match rustix::fs::seek(&self.file, SeekFrom::Data(position)) {
                Err(Errno::NXIO) => return Ok(true),
                found => found.unwrap_or(position),
            };
            let filled = self.read_into(position, FOLIO_BYTES as usize, &mut buffer)?;
            if filled.is_empty() || buffer[filled.clone()].iter().fold(0, |bits, byte| bits | byte) != 0 {
                return Ok(filled.is_empty());
            }
            position += filled.len() as u64;
        }
    }

    /// Makes the file's bytes and length durable.
    pub fn sync(&self) -> io::Result<()> {
        self.file.sync_data()
    }

    /// Gives a range its blocks, and leaves the file's length as it is.
    pub(super) fn allocate(&self, Range { start, end }: Range<u64>) -> io::Result<()> {
        Ok(rustix::fs::fallocate(&self.file, FallocateFlags::KEEP_SIZE, start, end - start)?)
    }

    pub(super) fn cut(&self, size_bytes: u64) -> io::Result<()> {
        self.file.set_len(size_bytes)
    }

    pub(super) fn status(&self) -> io::Result<FileStatus> {
        let metadata = self.file.metadata()?;
        let modified_ms = metadata.mtime().saturating_mul(1000).saturating_add(metadata.mtime_nsec() / 1_000_000);
        Ok(FileStatus { length_bytes: metadata.len(), modified_ms })
    }
}

impl AsFd for SegmentFile {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

impl ReadAt for SegmentFile {
    fn read_at(&self, position: u64, buffer: &mut [u8]) -> io::Result<usize> {
        if self.alignment_bytes == 1 {
            return self.file.read_at(buffer, position);
        }
        ReadAt::read_at(&self.read_at(position, buffer.len())?[..], 0, buffer)
    }
}
