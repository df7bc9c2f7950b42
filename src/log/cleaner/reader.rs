//! Reads a closed segment from batch to batch, in large sequential calls.
//!
//! A batch is handed out only if its checksum holds and its offsets are in order. Otherwise a damaged key could remove
//! another's value, and a rewritten batch would give damaged bytes a sound checksum.

use std::fmt::Display;
use std::io;
use std::ops::Range;

use super::pace::Pace;
use super::{Cleaner, Input};
use crate::log::damage::Damage;
use crate::log::file::SegmentFile;
use crate::log::names::FileKind;
use crate::log::partition_dir::PartitionDir;
use crate::log::storage::with_descriptors;
use crate::log::walk::Walk;
use crate::record::{self, Batch, BatchHeader, HEADER_BYTES};
use crate::types::Offset;

pub(super) struct Reader {
    file: SegmentFile,
    input: Input,
    read_bytes: usize,
    batch_max_bytes: usize,
    buffer: Vec<u8>,
    /// The part of `buffer` that holds the file's bytes from `position` on.
    window: Range<usize>,
    position: u64,
    next_offset: Offset,
}

impl Reader {
    pub fn open(cleaner: &Cleaner, dir: &PartitionDir, input: Input) -> io::Result<Self> {
        let file = with_descriptors(|| SegmentFile::open(dir, input.segment.base_offset))?;
        if file.status()?.length_bytes != input.segment.size_bytes {
            let cause = "its length is not that of its batches".into();
            return Err(Damage { offset: input.segment.base_offset, cause }.into());
        }
        Ok(Self {
            file,
            input,
            read_bytes: cleaner.buffer_bytes(dir.folder.io_mode),
            batch_max_bytes: cleaner.batch_max_bytes,
            buffer: Vec::new(),
            window: 0..0,
            position: 0,
            next_offset: input.segment.base_offset,
        })
    }

    /// The next batch, and whether it is the segment's last.
    pub fn next(&mut self, pace: &mut Pace<'_>) -> io::Result<Option<(Batch<'_>, bool)>> {
        if self.position == self.input.segment.size_bytes {
            // A merge would make a lost segment look like compaction's work.
            return Damage::of_gap(self.next_offset, self.input.end_offset).map_or(Ok(None), |gap| Err(gap.into()));
        }
        pace.give_way()?;
        self.fill(HEADER_BYTES, pace)?;
        let header = BatchHeader::parse(&self.buffer[self.window.clone()]).map_err(|error| self.damage(error))?;
        self.fill(header.size_bytes(), pace)?;
        let bytes = &self.buffer[self.window.start..][..header.size_bytes()];
        record::verify_stored(bytes).map_err(|error| self.damage(error))?;
        let offsets = [self.next_offset, header.base_offset(), header.last_offset()];
        if !offsets.is_sorted() || header.last_offset() >= self.input.end_offset {
            return Err(self.damage("a batch's offsets are out of order"));
        }
        self.next_offset = header.next_offset();
        self.window.start += bytes.len();
        self.position += bytes.len() as u64;
        Ok(Some((Batch { header, bytes }, self.position == self.input.segment.size_bytes)))
    }

    pub fn into_file(self) -> SegmentFile {
        self.file
    }

    fn fill(&mut self, wanted_bytes: usize, pace: &mut Pace<'_>) -> io::Result<()> {
        if self.window.len() >= wanted_bytes {
            return Ok(());
        }
        let remaining_bytes = (self.input.segment.size_bytes - self.position) as usize;
        if wanted_bytes > remaining_bytes {
            return Err(self.damage(format_args!("a batch claims {wanted_bytes} bytes")));
        }
        if wanted_bytes > self.batch_max_bytes {
            // Only its checksum can tell a damaged length from a batch that is too large.
            let mut walk = Walk::new(&self.file, self.input.segment.size_bytes, &mut self.buffer);
            walk.verify_at(self.position)?.map_err(|flaw| self.damage(flaw))?;
            let cause = format_args!("the batch at byte {} has {wanted_bytes} bytes", self.position);
            return Err(uncleanable(&self.input, cause));
        }
        // The next header comes along, so that a run of large batches takes one read each.
        let length = self.read_bytes.max(wanted_bytes + HEADER_BYTES).min(remaining_bytes);
        self.window = self.file.read_into(self.position, length, &mut self.buffer)?;
        if self.window.len() < wanted_bytes {
            return Err(self.damage("the file ends early"));
        }
        pace.moved(length)
    }

    fn damage(&self, cause: impl Display) -> io::Error {
        let offset = self.next_offset.min(self.input.end_offset + -1);
        Damage { offset, cause: format!("at byte {}, {cause}", self.position) }.into()
    }
}

/// A batch that is as it was written, and cannot be cleaned. Neither trying again nor a repair would cure that.
pub(super) fn uncleanable(input: &Input, cause: impl Display) -> io::Error {
    let name = FileKind::Log.name(input.segment.base_offset);
    io::Error::new(io::ErrorKind::InvalidData, format!("{name} is damaged: {cause}"))
}
