//! The fixed header of a batch, and its checksum.
//!
//! The checksum leaves out the base offset, the length, the leader epoch and the magic byte, so a
//! leader assigns offsets without touching the rest of the batch.

use std::fmt;

use bytes::BufMut;

use super::FormatError;
use crate::checksum::crc32c;
use crate::types::{LeaderEpoch, Offset, ProducerId};

/// The size of a batch that holds no records.
pub const HEADER_BYTES: usize = 61;
/// The size of the part that a leader rewrites: base offset, length and leader epoch.
pub const PREFIX_BYTES: usize = 16;
/// The timestamp of a record that has none.
pub const NO_TIMESTAMP: i64 = -1;

pub(super) const MAGIC: i8 = 2;
pub(super) const LENGTH_AT: usize = 8;
/// The length field counts the bytes from here on.
pub(super) const LENGTH_END: usize = 12;
pub(super) const MAGIC_AT: usize = 16;
const CRC_AT: usize = 17;
/// The checksum covers the bytes from here on.
const CRC_END: usize = 21;

const CODEC_MASK: u16 = 0x07;
pub(super) const LOG_APPEND_TIME: u16 = 0x08;
pub(super) const TRANSACTIONAL: u16 = 0x10;
pub(super) const CONTROL: u16 = 0x20;
pub(super) const DELETE_HORIZON: u16 = 0x40;

/// How a batch's records are compressed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Codec {
    None = 0,
    Gzip = 1,
    Snappy = 2,
    Lz4 = 3,
    Zstd = 4,
}

impl Codec {
    /// Every codec, in the order of their ids.
    pub const ALL: [Codec; 5] = [Codec::None, Codec::Gzip, Codec::Snappy, Codec::Lz4, Codec::Zstd];
}

impl fmt::Display for Codec {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(["none", "gzip", "snappy", "lz4", "zstd"][*self as usize])
    }
}

/// What the first [`HEADER_BYTES`] of a batch say.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BatchHeader {
    pub(super) base_offset: i64,
    pub(super) length: i32,
    pub(super) leader_epoch: i32,
    pub(super) codec: Codec,
    /// The attributes, less the codec's bits.
    pub(super) flags: u16,
    pub(super) last_offset_delta: i32,
    pub(super) base_timestamp: i64,
    pub(super) max_timestamp: i64,
    pub(super) producer_id: i64,
    pub(super) producer_epoch: i16,
    pub(super) base_sequence: i32,
    pub(super) record_count: i32,
}

impl BatchHeader {
    /// Reads the header at the start of `bytes`. The rest of the batch need not be there.
    #[inline]
    pub fn parse(bytes: &[u8]) -> Result<Self, FormatError> {
        let Some(header) = bytes.first_chunk::<HEADER_BYTES>() else {
            return Err(FormatError::Truncated { needed_bytes: HEADER_BYTES, present_bytes: bytes.len() });
        };
        let length = i32::from_be_bytes(field(header, LENGTH_AT));
        if length < (HEADER_BYTES - LENGTH_END) as i32 {
            return Err(FormatError::Length(length));
        }
        let magic = header[MAGIC_AT].cast_signed();
        if magic != MAGIC {
            return Err(FormatError::Magic(magic));
        }
        let attributes = u16::from_be_bytes(field(header, CRC_END));
        let codec_id = (attributes & CODEC_MASK) as u8;
        Ok(Self {
            base_offset: i64::from_be_bytes(field(header, 0)),
            length,
            leader_epoch: i32::from_be_bytes(field(header, LENGTH_END)),
            codec: *Codec::ALL.get(usize::from(codec_id)).ok_or(FormatError::UnknownCodec(codec_id))?,
            flags: attributes & !CODEC_MASK,
            last_offset_delta: i32::from_be_bytes(field(header, 23)),
            base_timestamp: i64::from_be_bytes(field(header, 27)),
            max_timestamp: i64::from_be_bytes(field(header, 35)),
            producer_id: i64::from_be_bytes(field(header, 43)),
            producer_epoch: i16::from_be_bytes(field(header, 51)),
            base_sequence: i32::from_be_bytes(field(header, 53)),
            record_count: i32::from_be_bytes(field(header, 57)),
        })
    }

    /// Writes this header over the start of `batch`, with the length and checksum that its body calls for.
    pub(super) fn seal(&mut self, batch: &mut [u8]) {
        self.length = i32::try_from(batch.len() - LENGTH_END).expect("a batch is smaller than 2 GiB");
        let mut out = &mut batch[..HEADER_BYTES];
        out.put_slice(&self.prefix());
        out.put_i8(MAGIC);
        out.put_u32(0);
        out.put_u16(self.flags | self.codec as u16);
        out.put_i32(self.last_offset_delta);
        out.put_i64(self.base_timestamp);
        out.put_i64(self.max_timestamp);
        out.put_i64(self.producer_id);
        out.put_i16(self.producer_epoch);
        out.put_i32(self.base_sequence);
        out.put_i32(self.record_count);
        let crc = crc32c(&batch[CRC_END..]);
        batch[CRC_AT..CRC_END].copy_from_slice(&crc.to_be_bytes());
    }

    fn prefix(&self) -> [u8; PREFIX_BYTES] {
        let mut prefix = [0; PREFIX_BYTES];
        prefix[..LENGTH_AT].copy_from_slice(&self.base_offset.to_be_bytes());
        prefix[LENGTH_AT..LENGTH_END].copy_from_slice(&self.length.to_be_bytes());
        prefix[LENGTH_END..].copy_from_slice(&self.leader_epoch.to_be_bytes());
        prefix
    }

    /// The header as it reads once a leader has given the batch its place in the log.
    #[must_use]
    pub fn assigned(&self, base_offset: Offset, epoch: LeaderEpoch) -> Self {
        Self { base_offset: base_offset.0, leader_epoch: epoch.0, ..*self }
    }

    pub fn base_offset(&self) -> Offset {
        Offset(self.base_offset)
    }

    /// The last offset that the batch spans, even if compaction has removed that record.
    pub fn last_offset(&self) -> Offset {
        // No checksum covers the base offset, so it can be anything.
        Offset(self.base_offset.saturating_add(self.last_offset_delta.into()))
    }

    /// The offset that follows the batch.
    pub fn next_offset(&self) -> Offset {
        Offset(self.last_offset().0.saturating_add(1))
    }

    pub fn last_offset_delta(&self) -> i32 {
        self.last_offset_delta
    }

    /// The size of the whole batch, header included.
    pub fn size_bytes(&self) -> usize {
        LENGTH_END + self.length as usize
    }

    pub fn leader_epoch(&self) -> Option<LeaderEpoch> {
        LeaderEpoch::from_wire(self.leader_epoch)
    }

    /// The greatest timestamp of any record, or [`NO_TIMESTAMP`].
    pub fn max_timestamp(&self) -> i64 {
        self.max_timestamp
    }

    pub fn producer_id(&self) -> Option<ProducerId> {
        ProducerId::from_wire(self.producer_id)
    }

    pub fn producer_epoch(&self) -> i16 {
        self.producer_epoch
    }

    /// The first record's sequence number, or -1 in a batch without any.
    pub fn base_sequence(&self) -> i32 {
        self.base_sequence
    }

    /// The last record's sequence number, or -1 in a batch without any. After `i32::MAX` comes 0.
    pub fn last_sequence(&self) -> i32 {
        if self.base_sequence < 0 { -1 } else { self.base_sequence.wrapping_add(self.last_offset_delta) & i32::MAX }
    }

    pub fn codec(&self) -> Codec {
        self.codec
    }

    pub fn record_count(&self) -> i32 {
        self.record_count
    }

    /// Whether every record's timestamp is [`max_timestamp`](Self::max_timestamp), which the broker set.
    pub fn is_log_append_time(&self) -> bool {
        self.flags & LOG_APPEND_TIME != 0
    }

    pub fn is_transactional(&self) -> bool {
        self.flags & TRANSACTIONAL != 0
    }

    pub fn is_control(&self) -> bool {
        self.flags & CONTROL != 0
    }

    /// The time from which compaction may drop the batch's tombstones and markers, once it has set one.
    pub fn delete_horizon_ms(&self) -> Option<i64> {
        (self.flags & DELETE_HORIZON != 0).then_some(self.base_timestamp)
    }
}

#[inline]
fn field<const N: usize>(header: &[u8; HEADER_BYTES], at: usize) -> [u8; N] {
    std::array::from_fn(|index| header[at + index])
}

/// The first bytes of a batch as the log stores them. The rest is stored as it came.
pub fn assigned_prefix(header: &BatchHeader, base_offset: Offset, epoch: LeaderEpoch) -> [u8; PREFIX_BYTES] {
    header.assigned(base_offset, epoch).prefix()
}

/// Checks that `bytes` starts with a whole batch whose checksum holds.
pub fn verify_stored(bytes: &[u8]) -> Result<BatchHeader, FormatError> {
    let batch = Batch::parse(bytes)?;
    verify_checksum(batch.bytes)?;
    Ok(batch.header)
}

/// Checks the checksum of exactly one batch.
pub(super) fn verify_checksum(batch: &[u8]) -> Result<(), FormatError> {
    let Some(header) = batch.first_chunk::<HEADER_BYTES>() else {
        return Err(FormatError::Truncated { needed_bytes: HEADER_BYTES, present_bytes: batch.len() });
    };
    let stored = u32::from_be_bytes(field(header, CRC_AT));
    let computed = crc32c(&batch[CRC_END..]);
    if stored == computed { Ok(()) } else { Err(FormatError::Checksum { stored, computed }) }
}

/// One whole batch. Its checksum has not been looked at.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Batch<'a> {
    pub header: BatchHeader,
    /// All of the batch, header included.
    pub bytes: &'a [u8],
}

impl<'a> Batch<'a> {
    /// Takes the batch at the start of `bytes`.
    #[inline]
    pub fn parse(bytes: &'a [u8]) -> Result<Self, FormatError> {
        let header = BatchHeader::parse(bytes)?;
        let (needed_bytes, present_bytes) = (header.size_bytes(), bytes.len());
        let bytes = bytes.get(..needed_bytes).ok_or(FormatError::Truncated { needed_bytes, present_bytes })?;
        Ok(Self { header, bytes })
    }
}

/// The whole batches in `bytes`. A cut batch at the end is left out, and a bad header is the last item.
pub fn batches(bytes: &[u8]) -> Batches<'_> {
    Batches { rest: bytes }
}

/// The iterator that [`batches`] returns.
#[derive(Clone, Debug)]
pub struct Batches<'a> {
    rest: &'a [u8],
}

impl<'a> Iterator for Batches<'a> {
    type Item = Result<Batch<'a>, FormatError>;

    fn next(&mut self) -> Option<Self::Item> {
        match Batch::parse(self.rest) {
            Ok(batch) => {
                self.rest = &self.rest[batch.bytes.len()..];
                Some(Ok(batch))
            }
            Err(FormatError::Truncated { .. }) => None,
            Err(error) => {
                self.rest = &[];
                Some(Err(error))
            }
        }
    }
}
