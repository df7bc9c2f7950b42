//! Reads batches that may have been damaged since they were written, so that a reader gets an error and never a jump.
//!
//! Where each batch begins at the offset at which the one before it ends, their lengths and offsets vouch for each
//! other. A gap may be compaction's or a damaged field's, and only checksums and the next batch can tell which.

use std::io;

use bytes::Bytes;

use super::damage::Damage;
use super::file::SegmentFile;
use super::index::SegmentIndex;
use super::scan::{Headers, ReadAt};
use super::walk::{Flaw, Walk};
use crate::record::{self, BatchHeader, HEADER_BYTES};
use crate::types::Offset;

/// A longer batch is verified in pieces before any memory is set aside for it.
const BELIEVED_MAX_BYTES: usize = 4 << 20;

/// A segment's batches, from the index entry before some offset on.
#[derive(Clone, Copy)]
pub struct Chain {
    pub from: u64,
    pub end: u64,
    /// What the index says of the first batch: its last offset, unless it is the segment's first.
    first_last_offset: Option<Offset>,
    pub base_offset: Offset,
    end_offset: Offset,
}

/// One batch of a chain.
#[derive(Clone, Copy)]
pub struct Link {
    pub position: u64,
    pub header: BatchHeader,
    /// Where the batch before it ends.
    due: Offset,
}

impl Chain {
    /// The segment's batches end at the position `end`, and with the offset before `end_offset`.
    pub fn to(offset: Offset, index: &SegmentIndex, end: u64, end_offset: Offset) -> Self {
        let (from, first_last_offset) = index.entry_for_offset(offset).unzip();
        Self { from: from.unwrap_or(0), end, first_last_offset, base_offset: index.base_offset(), end_offset }
    }

    /// Whether the headers up to the first beyond `limit` follow each other without a gap.
    pub fn is_unbroken(&self, source: &impl ReadAt, limit: u64) -> io::Result<bool> {
        let (mut headers, mut before) = (Headers::new(source, self.from, self.end), None);
        while before.is_none_or(|last: Link| last.position <= limit) {
            let Some((position, header)) = headers.find(|_| true)? else {
                return Ok(before.is_some_and(|last| last.header.next_offset() == self.end_offset));
            };
            let link = self.link(position, header, before);
            if header.base_offset() != link.due {
                return Ok(false);
            }
            before = Some(link);
        }
        Ok(true)
    }

    /// The first batch whose last offset is at least `offset`. It blocks.
    pub fn find(&self, file: &SegmentFile, offset: Offset) -> io::Result<Option<Link>> {
        let (mut headers, mut before) = (Headers::new(file, self.from, self.end), None);
        let verify = |Link { position, .. }: Link| -> io::Result<()> {
            let verified = Walk::new(file, self.end, &mut Vec::new()).verify_at(position)?;
            Ok(verified.map(drop).map_err(|flaw| Damage::new(offset, position, flaw))?)
        };
        while let Some((position, header)) = headers.find(|_| true)? {
            let link = self.link(position, header, before);
            let has_gap = header.base_offset() > link.due;
            let belies_index = has_gap && before.is_none() && self.first_last_offset.is_some();
            let is_in_order = [link.due, header.base_offset(), header.last_offset(), self.end_offset + -1].is_sorted();
            if belies_index || !is_in_order {
                return Err(Damage::new(offset, position, Flaw::Offsets).into());
            }
            if header.last_offset() >= offset {
                // The length of the batch before may have swallowed those of the gap.
                before.filter(|_| has_gap).map(verify).transpose()?;
                Some(link).filter(|_| header.size_bytes() > BELIEVED_MAX_BYTES).map(verify).transpose()?;
                return Ok(Some(link));
            }
            before = Some(link);
        }
        let ends_at = before.map_or(self.base_offset, |last| last.header.next_offset());
        Damage::of_gap(ends_at, self.end_offset).map_or(Ok(None), |damage| Err(damage.into()))
    }

    /// Sound batches from `first` on, up to `max_bytes`. Damage is an error only to the read that starts at it.
    pub fn read(&self, file: &SegmentFile, first: Link, max_bytes: usize) -> io::Result<Bytes> {
        if first.header.size_bytes() > max_bytes {
            return Ok(Bytes::new());
        }
        // The last batch is judged by the header after it.
        let length = (max_bytes + HEADER_BYTES).min((self.end - first.position) as usize);
        let mut bytes = file.read_at(first.position, length)?;
        let (mut sound_bytes, mut due) = (0, first.due);
        loop {
            match self.judge(&bytes[sound_bytes..], due) {
                Ok(header) if sound_bytes + header.size_bytes() <= max_bytes => {
                    (sound_bytes, due) = (sound_bytes + header.size_bytes(), header.next_offset());
                }
                Err(flaw) if sound_bytes == 0 => {
                    return Err(Damage::new(due.max(self.base_offset), first.position, flaw).into());
                }
                _ => break,
            }
        }
        bytes.truncate(sound_bytes);
        Ok(bytes)
    }

    fn link(&self, position: u64, header: BatchHeader, before: Option<Link>) -> Link {
        let indexed = self.first_last_offset.map(|last| last + -i64::from(header.last_offset_delta()));
        let due = before.map(|before| before.header.next_offset()).or(indexed).unwrap_or(self.base_offset);
        Link { position, header, due }
    }

    fn judge(&self, bytes: &[u8], due: Offset) -> Result<BatchHeader, Flaw> {
        let header = record::verify_stored(bytes).map_err(|error| match error {
            record::FormatError::Checksum { .. } => Flaw::Checksum,
            record::FormatError::Truncated { .. } => Flaw::Incomplete,
            _ => Flaw::NotABatch,
        })?;
        let next = BatchHeader::parse(&bytes[header.size_bytes()..]).ok().filter(|_| header.base_offset() > due);
        let bound = next.map_or(self.end_offset, |next| next.base_offset().min(self.end_offset));
        if header.base_offset() >= due && header.next_offset() <= bound { Ok(header) } else { Err(Flaw::Offsets) }
    }
}
