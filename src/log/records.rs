//! Stored batches on their way to a consumer.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use bytes::{Buf, Bytes};
use smallvec::{SmallVec, smallvec};

use super::file::SegmentFile;
use crate::record::{self, PREFIX_BYTES};
use crate::runtime::file::read_cached;
use crate::types::Offset;

/// Every page and folio ends at a multiple of this.
const PAGE_MIN_BYTES: u64 = 4096;

/// Holds until its log is cut. A range that was found before then may have other bytes since.
#[derive(Clone, Default)]
pub struct Lease(Arc<AtomicBool>);

impl Lease {
    pub fn is_revoked(&self) -> bool {
        self.0.load(SeqCst)
    }

    pub(super) fn revoke(&self) {
        self.0.store(true, SeqCst);
    }
}

/// Some bytes to send.
pub enum Piece {
    Memory(Bytes),
    /// A range that was in the page cache a moment ago. It stays readable even if the segment is deleted.
    File {
        file: Arc<SegmentFile>,
        lease: Lease,
        position: u64,
        size_bytes: usize,
    },
}

impl Piece {
    /// Whole batches that are in the page cache, as a range of their file.
    ///
    /// A socket holds the pages that were sent from it, and a cut zeroes the rest of the page in which it falls. No
    /// checksum would show that of a base offset, and a follower cuts its log back to the first that it gets. So a
    /// first prefix that spans two pages is copied.
    pub(super) fn lend(
        file: &Arc<SegmentFile>,
        lease: &Lease,
        position: u64,
        size_bytes: usize,
    ) -> io::Result<SmallVec<[Self; 1]>> {
        let mut range = Self::File { file: file.clone(), lease: lease.clone(), position, size_bytes };
        if position % PAGE_MIN_BYTES + PREFIX_BYTES as u64 <= PAGE_MIN_BYTES {
            return Ok(smallvec![range]);
        }
        let mut prefix = vec![0; PREFIX_BYTES];
        read_cached(&**file, &mut prefix, position)?;
        range.advance(PREFIX_BYTES);
        Ok(smallvec![Self::Memory(prefix.into()), range])
    }

    pub fn len(&self) -> usize {
        match self {
            Self::Memory(bytes) => bytes.len(),
            Self::File { size_bytes, .. } => *size_bytes,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Drops bytes from the front.
    pub fn advance(&mut self, dropped_bytes: usize) {
        match self {
            Self::Memory(bytes) => bytes.advance(dropped_bytes),
            Self::File { position, size_bytes, .. } => {
                *position += dropped_bytes as u64;
                *size_bytes -= dropped_bytes;
            }
        }
    }

    fn truncate(&mut self, kept_bytes: usize) {
        match self {
            Self::Memory(bytes) => bytes.truncate(kept_bytes),
            Self::File { size_bytes, .. } => *size_bytes = kept_bytes.min(*size_bytes),
        }
    }
}

/// Consecutive batches of one partition.
#[derive(Default)]
pub struct Records {
    pub pieces: SmallVec<[Piece; 1]>,
    pub(super) first_batch_bytes: usize,
    /// An offset above all of the batches, if they are in a file.
    pub(super) file_end_bound: Option<Offset>,
    /// Whether the log goes on after these.
    pub has_more: bool,
    /// Whether they start before the last segment, so that no append can add to them.
    pub is_backlog: bool,
}

impl Records {
    pub fn size_bytes(&self) -> usize {
        self.pieces.iter().map(Piece::len).sum()
    }

    /// An offset above all of the batches, and not far above.
    pub(super) fn end_bound(&self) -> Offset {
        let bound = match self.pieces.last() {
            Some(Piece::Memory(bytes)) => record::batches(bytes).flatten().last().map(|last| last.header.next_offset()),
            _ => self.file_end_bound,
        };
        bound.unwrap_or(Offset(i64::MAX))
    }

    /// Copies the batches for the broker's own use. Call it at once, while file ranges are still in the page cache.
    pub fn to_vec(&self) -> io::Result<Vec<u8>> {
        let mut copy = Vec::with_capacity(self.size_bytes());
        for piece in &self.pieces {
            copy.extend_from_slice(&match piece {
                Piece::Memory(bytes) => bytes.clone(),
                Piece::File { file, position, size_bytes, .. } => file.read_at(*position, *size_bytes)?,
            });
        }
        Ok(copy)
    }

    /// Keeps at most `max_bytes`, or nothing if the first batch does not fit. As on Apache, the last batch
    /// may be cut short: clients ignore it.
    pub fn limit(&mut self, max_bytes: usize) {
        self.has_more |= self.size_bytes() > max_bytes;
        let mut room_bytes = if self.first_batch_bytes <= max_bytes { max_bytes } else { 0 };
        self.pieces.retain(|piece| {
            piece.truncate(room_bytes);
            room_bytes -= piece.len();
            !piece.is_empty()
        });
    }
}
