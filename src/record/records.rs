//! The records inside a batch, and lookups by time among them.
//!
//! A record is handed out only after all of its parts, headers included, were found to fill its length exactly.

use super::{Batch, BatchHeader, FormatError, HEADER_BYTES, Inflater, varint};
use crate::types::Offset;

/// A header of one record: a key, which may repeat, and a value.
pub type RecordHeader<'a> = (&'a [u8], Option<&'a [u8]>);

/// One record, as a consumer sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Record<'a> {
    pub offset: Offset,
    pub timestamp: i64,
    pub key: Option<&'a [u8]>,
    pub value: Option<&'a [u8]>,
    /// All of the record as it is encoded, length included.
    pub raw: &'a [u8],
    /// The size of the encoded record, less its length.
    pub(super) body_bytes: usize,
    /// The encoded key, value and headers, which do not depend on the batch around them.
    pub(super) contents: &'a [u8],
    encoded_headers: &'a [u8],
}

impl<'a> Record<'a> {
    #[inline(always)]
    fn read(input: &mut &'a [u8], base_offset: i64, base_timestamp: i64) -> Option<Self> {
        let start = *input;
        let body = varint::read_bytes(input)?;
        let (_unused_attributes, mut rest) = body.split_first()?;
        let timestamp = base_timestamp.wrapping_add(varint::read_i64(&mut rest)?);
        let offset = Offset(base_offset.wrapping_add(varint::read_i32(&mut rest)?.into()));
        let contents = rest;
        let key = varint::read_nullable_bytes(&mut rest)?;
        let value = varint::read_nullable_bytes(&mut rest)?;
        let header_count = u32::try_from(varint::read_i32(&mut rest)?).ok()?;
        let encoded_headers = rest;
        for _ in 0..header_count {
            read_header(&mut rest)?;
        }
        let raw = start.get(..start.len() - input.len())?;
        rest.is_empty().then_some(Self {
            offset,
            timestamp,
            key,
            value,
            raw,
            body_bytes: body.len(),
            contents,
            encoded_headers,
        })
    }

    /// The record's headers, in order.
    pub fn headers(&self) -> impl Iterator<Item = RecordHeader<'a>> + use<'a> {
        let mut rest = self.encoded_headers;
        std::iter::from_fn(move || read_header(&mut rest))
    }
}

#[inline(always)]
fn read_header<'a>(input: &mut &'a [u8]) -> Option<RecordHeader<'a>> {
    Some((varint::read_bytes(input)?, varint::read_nullable_bytes(input)?))
}

/// The records of the batch at the start of `batch`, whatever its codec.
pub fn records<'a>(batch: &'a [u8], inflater: &'a mut Inflater) -> Result<Records<'a>, FormatError> {
    let Batch { header, bytes } = Batch::parse(batch)?;
    // Compaction keeps an emptied batch for its producer's sake, and such a batch has no body to inflate.
    let body = if header.record_count == 0 { &[] } else { inflater.inflate(header.codec, &bytes[HEADER_BYTES..])? };
    Ok(Records::new(&header, body))
}

/// The iterator that [`records`] returns. An error is its last item.
#[derive(Clone, Debug)]
pub struct Records<'a> {
    rest: &'a [u8],
    index: i32,
    count: i32,
    base_offset: i64,
    base_timestamp: i64,
    log_append_time: Option<i64>,
}

impl<'a> Records<'a> {
    /// Walks a body that is not, or no longer, compressed.
    #[inline]
    pub(super) fn new(header: &BatchHeader, body: &'a [u8]) -> Self {
        Self {
            rest: body,
            index: 0,
            count: header.record_count,
            base_offset: header.base_offset,
            base_timestamp: header.base_timestamp,
            log_append_time: header.is_log_append_time().then_some(header.max_timestamp),
        }
    }
}

impl<'a> Iterator for Records<'a> {
    type Item = Result<Record<'a>, FormatError>;

    #[inline(always)]
    fn next(&mut self) -> Option<Self::Item> {
        let error = if self.index < self.count && !self.rest.is_empty() {
            if let Some(record) = Record::read(&mut self.rest, self.base_offset, self.base_timestamp) {
                self.index += 1;
                return Some(Ok(Record { timestamp: self.log_append_time.unwrap_or(record.timestamp), ..record }));
            }
            FormatError::Record { index: self.index }
        } else if self.index == self.count && self.rest.is_empty() {
            return None;
        } else {
            FormatError::Count { declared: self.count }
        };
        (self.index, self.rest) = (self.count, &[]);
        Some(Err(error))
    }
}

/// The answer to a lookup by time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TimedOffset {
    pub offset: Offset,
    pub timestamp: i64,
}

/// The first record of `batch`, from offset `start` on, whose timestamp is at least `timestamp`.
///
/// `start` is the log's start offset, which can lie inside a batch.
pub fn first_record_at_or_after(
    batch: &[u8],
    timestamp: i64,
    start: Offset,
    inflater: &mut Inflater,
) -> Result<Option<TimedOffset>, FormatError> {
    if BatchHeader::parse(batch)?.max_timestamp < timestamp {
        return Ok(None);
    }
    let found = records(batch, inflater).and_then(|records| {
        for record in records {
            let record = record?;
            if record.timestamp >= timestamp && record.offset >= start {
                return Ok(Some(TimedOffset { offset: record.offset, timestamp: record.timestamp }));
            }
        }
        Ok(None)
    });
    inflater.shrink();
    found
}

/// The first record of `batch` that has its greatest timestamp.
pub fn max_timestamp_record(batch: &[u8], inflater: &mut Inflater) -> Result<Option<TimedOffset>, FormatError> {
    let header = BatchHeader::parse(batch)?;
    first_record_at_or_after(batch, header.max_timestamp, header.base_offset(), inflater)
}
