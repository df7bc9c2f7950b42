//! Reads a segment from batch to batch, trusting nothing in it, to verify it and rebuild its index.
//!
//! Memory is one window, whatever the lengths in the file claim: checksums are computed piece by piece.

use std::io;
use std::ops::Range;
use std::path::Path;

use super::file::SegmentFile;
use super::index::SegmentIndex;
use crate::checksum::crc32c_append;
use crate::record::{Batch, BatchHeader, HEADER_BYTES, MARKER_MAX_BYTES, Marker};

/// The first read is small, because a small log may be followed by megabytes of preallocated zeros.
pub(super) const WINDOW_MIN_BYTES: usize = 16 * 1024;
const WINDOW_MAX_BYTES: usize = 1024 * 1024;
/// Where a batch keeps its checksum, which covers all that follows.
const CHECKSUM_FIELD: Range<usize> = 17..21;

/// Why a walk stopped before the end of the file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(super) enum Flaw {
    /// Space that was preallocated, or a write that never completed.
    #[error("zeros")]
    Zeros,
    #[error("an incomplete batch")]
    Incomplete,
    #[error("bytes that are not a batch")]
    NotABatch,
    #[error("a batch whose offsets are out of order")]
    Offsets,
    #[error("a batch with a wrong checksum")]
    Checksum,
}

/// What to do about a batch with a wrong checksum.
#[derive(Clone, Copy)]
pub(super) enum Checksums<'a> {
    Stop,
    /// Log it against this file and go on, so that the sound batches after it stay readable.
    Report(&'a Path),
}

pub(super) struct Walk<'a> {
    file: &'a SegmentFile,
    end: u64,
    /// The end of the last batch accepted.
    position: u64,
    buffer: &'a mut Vec<u8>,
    /// The part of `buffer` that holds the file's bytes from `window_position` on.
    window: Range<usize>,
    window_position: u64,
    next_read_bytes: usize,
    read_bytes: u64,
}

impl<'a> Walk<'a> {
    /// Prepares to walk the first `end` bytes of `file`. `buffer` is scratch space, worth reusing.
    pub fn new(file: &'a SegmentFile, end: u64, buffer: &'a mut Vec<u8>) -> Self {
        Self {
            file,
            end,
            position: 0,
            buffer,
            window: 0..0,
            window_position: 0,
            next_read_bytes: WINDOW_MIN_BYTES,
            read_bytes: 0,
        }
    }

    pub fn position(&self) -> u64 {
        self.position
    }

    /// How much it has read from the file.
    pub fn read_bytes(&self) -> u64 {
        self.read_bytes
    }

    /// The header of the batch at `position`, which lies before the end, if the batch is whole and its checksum holds.
    pub fn verify_at(&mut self, position: u64) -> io::Result<Result<BatchHeader, Flaw>> {
        self.position = position;
        Ok(match self.header()? {
            Ok(header) if !self.checksum_holds(header.size_bytes())? => Err(Flaw::Checksum),
            found => found,
        })
    }

    /// Visits the batches from the boundary `from` on, and adds to `index` those that it does not cover yet.
    pub fn extend(
        &mut self,
        index: &mut SegmentIndex,
        from: u64,
        interval_bytes: u64,
        checksums: Checksums<'_>,
        mut visit: impl FnMut(&BatchHeader, Option<Marker>),
    ) -> io::Result<Option<Flaw>> {
        self.position = from;
        let mut next_offset = index.base_offset();
        while self.position < self.end {
            let header = match self.header()? {
                Ok(header) => header,
                Err(flaw) => return Ok(Some(flaw)),
            };
            // Offsets may skip, after compaction, but never go back.
            let is_in_order = next_offset <= header.base_offset() && header.base_offset() <= header.last_offset();
            if !is_in_order || !index.can_hold(header.last_offset()) {
                return Ok(Some(Flaw::Offsets));
            }
            match (self.checksum_holds(header.size_bytes())?, checksums) {
                (true, _) => visit(&header, self.marker(header)?),
                (false, Checksums::Stop) => return Ok(Some(Flaw::Checksum)),
                (false, Checksums::Report(path)) => {
                    tracing::error!("{} has {} at byte {}", path.display(), Flaw::Checksum, self.position);
                }
            }
            if self.position == index.size_bytes() {
                index.observe(&header, interval_bytes);
            }
            next_offset = header.next_offset();
            self.position += header.size_bytes() as u64;
        }
        Ok(None)
    }

    fn header(&mut self) -> io::Result<Result<BatchHeader, Flaw>> {
        let remaining_bytes = self.end - self.position;
        let bytes = self.bytes_at(self.position, remaining_bytes.min(HEADER_BYTES as u64) as usize)?;
        Ok(match BatchHeader::parse(bytes) {
            Ok(header) if header.size_bytes() as u64 <= remaining_bytes => Ok(header),
            Ok(_) => Err(Flaw::Incomplete),
            Err(_) if bytes.iter().fold(0, |bits, byte| bits | byte) == 0 => Err(Flaw::Zeros),
            Err(_) if bytes.len() < HEADER_BYTES => Err(Flaw::Incomplete),
            Err(_) => Err(Flaw::NotABatch),
        })
    }

    fn marker(&mut self, header: BatchHeader) -> io::Result<Option<Marker>> {
        let size_bytes = header.size_bytes();
        if !header.is_control() || size_bytes > MARKER_MAX_BYTES {
            return Ok(None);
        }
        Ok(Marker::read(Batch { header, bytes: &self.bytes_at(self.position, size_bytes)?[..size_bytes] }))
    }

    fn checksum_holds(&mut self, batch_bytes: usize) -> io::Result<bool> {
        let mut stored = [0; 4];
        stored.copy_from_slice(&self.bytes_at(self.position, HEADER_BYTES)?[CHECKSUM_FIELD]);
        let (mut computed, mut done_bytes) = (0, CHECKSUM_FIELD.end);
        while done_bytes < batch_bytes {
            let bytes = self.bytes_at(self.position + done_bytes as u64, 1)?;
            let piece = &bytes[..bytes.len().min(batch_bytes - done_bytes)];
            computed = crc32c_append(computed, piece);
            done_bytes += piece.len();
        }
        Ok(computed == u32::from_be_bytes(stored))
    }

    /// The file's bytes from `position` on: at least `wanted_bytes`, and whatever else the window holds.
    pub fn bytes_at(&mut self, position: u64, wanted_bytes: usize) -> io::Result<&[u8]> {
        let window_end = self.window_position + self.window.len() as u64;
        if position < self.window_position || position + wanted_bytes as u64 > window_end {
            let length = (self.end - position).min(self.next_read_bytes.max(wanted_bytes) as u64) as usize;
            self.window = self.file.read_into(position, length, self.buffer)?;
            self.window_position = position;
            self.read_bytes += length as u64;
            self.next_read_bytes = (self.next_read_bytes * 2).min(WINDOW_MAX_BYTES);
            if self.window.len() < wanted_bytes {
                return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the file is shorter than its batches"));
            }
        }
        Ok(&self.buffer[self.window.start + (position - self.window_position) as usize..self.window.end])
    }
}
