//! Builds a batch from new records, or from those that compaction keeps of an old one.

use bytes::Bytes;

use super::header::{CONTROL, DELETE_HORIZON, TRANSACTIONAL};
use super::{BatchHeader, CheckedBatch, Codec, HEADER_BYTES, NO_TIMESTAMP, Record, RecordHeader, compress, varint};
use crate::types::{LeaderEpoch, Offset, ProducerId};

/// A batch under construction. The caller keeps it below 2 GiB.
#[derive(Clone, Debug)]
pub struct BatchBuilder {
    header: BatchHeader,
    level: Option<i32>,
    /// Room for the header, then the records, not yet compressed.
    bytes: Vec<u8>,
    /// The record being encoded, whose length must be known before it is appended.
    record: Vec<u8>,
}

impl BatchBuilder {
    /// Starts a batch as a producer without idempotence would: at offset 0, with no leader epoch.
    pub fn new(codec: Codec) -> Self {
        Self::with_header(BatchHeader {
            base_offset: 0,
            length: 0,
            leader_epoch: -1,
            codec,
            flags: 0,
            last_offset_delta: -1,
            base_timestamp: NO_TIMESTAMP,
            max_timestamp: NO_TIMESTAMP,
            producer_id: -1,
            producer_epoch: -1,
            base_sequence: -1,
            record_count: 0,
        })
    }

    /// Starts a batch to replace `original`, which [`keep`](Self::keep) then fills.
    ///
    /// It spans the same offsets and sequence numbers however few records stay, so that producer state can
    /// still be rebuilt from it. A delete horizon that `original` already has stands.
    pub fn rebuild(original: &BatchHeader, delete_horizon_ms: Option<i64>) -> Self {
        let mut header = BatchHeader { record_count: 0, ..*original };
        if let Some(horizon_ms) = original.delete_horizon_ms().or(delete_horizon_ms) {
            header.flags |= DELETE_HORIZON;
            header.base_timestamp = horizon_ms;
        }
        Self::with_header(header)
    }

    fn with_header(header: BatchHeader) -> Self {
        Self { header, level: None, bytes: vec![0; HEADER_BYTES], record: Vec::new() }
    }

    /// Gives the batch its place in a log.
    #[must_use]
    pub fn assigned(mut self, base_offset: Offset, epoch: LeaderEpoch) -> Self {
        self.header = self.header.assigned(base_offset, epoch);
        self
    }

    #[must_use]
    pub fn producer(mut self, id: ProducerId, epoch: i16, base_sequence: i32) -> Self {
        self.header = BatchHeader { producer_id: id.0, producer_epoch: epoch, base_sequence, ..self.header };
        self
    }

    #[must_use]
    pub fn transactional(mut self) -> Self {
        self.header.flags |= TRANSACTIONAL;
        self
    }

    #[must_use]
    pub fn control(mut self) -> Self {
        self.header.flags |= CONTROL;
        self
    }

    /// Spans one offset more, without a record for it.
    #[must_use]
    pub fn skipping_one(mut self) -> Self {
        self.header.last_offset_delta += 1;
        self
    }

    /// Forgets the timestamps of the batch being rebuilt.
    #[must_use]
    pub fn untimed(mut self) -> Self {
        self.header.max_timestamp = NO_TIMESTAMP;
        self
    }

    /// Compresses at `level` and not at the codec's default.
    #[must_use]
    pub fn level(mut self, level: i32) -> Self {
        self.level = Some(level);
        self
    }

    /// Adds a record at the next offset.
    pub fn push(&mut self, timestamp: i64, key: Option<&[u8]>, value: Option<&[u8]>, headers: &[RecordHeader<'_>]) {
        self.header.last_offset_delta += 1;
        self.append(self.header.last_offset_delta.into(), timestamp, |out| {
            varint::write_nullable_bytes(out, key);
            varint::write_nullable_bytes(out, value);
            varint::write(out, headers.len() as i64);
            for &(header_key, header_value) in headers {
                varint::write_nullable_bytes(out, Some(header_key));
                varint::write_nullable_bytes(out, header_value);
            }
        });
    }

    /// Adds a record of the batch being rebuilt, at the offset that it had.
    pub fn keep(&mut self, record: &Record<'_>) {
        let offset_delta = record.offset.0.wrapping_sub(self.header.base_offset);
        self.append(offset_delta, record.timestamp, |out| out.extend_from_slice(record.contents));
    }

    fn append(&mut self, offset_delta: i64, timestamp: i64, write_contents: impl FnOnce(&mut Vec<u8>)) {
        let header = &mut self.header;
        if header.record_count == 0 {
            header.base_timestamp = header.delete_horizon_ms().unwrap_or(timestamp);
            header.max_timestamp = NO_TIMESTAMP;
        }
        header.max_timestamp = header.max_timestamp.max(timestamp);
        header.record_count += 1;

        self.record.clear();
        // The format defines no attribute for a record.
        self.record.push(0);
        varint::write(&mut self.record, timestamp.wrapping_sub(header.base_timestamp));
        varint::write(&mut self.record, offset_delta);
        write_contents(&mut self.record);
        varint::write_nullable_bytes(&mut self.bytes, Some(&self.record));
    }

    pub fn record_count(&self) -> i32 {
        self.header.record_count
    }

    /// The size that the batch has so far, before compression.
    pub fn uncompressed_size_bytes(&self) -> usize {
        self.bytes.len()
    }

    /// Compresses the records and fills in the header. A batch without records is a bare header.
    pub fn finish(self) -> Bytes {
        let Self { mut header, level, mut bytes, .. } = self;
        if header.record_count == 0 {
            header.codec = Codec::None;
        }
        if header.codec != Codec::None {
            bytes = compress::unsealed_batch(header.codec, level, &bytes[HEADER_BYTES..], usize::MAX)
                .expect("compressing into memory fails only at the size limit");
        }
        header.seal(&mut bytes);
        bytes.into()
    }

    /// Finishes a batch that the broker appends for itself.
    pub fn finish_checked(self) -> CheckedBatch {
        let bytes = self.finish();
        let header = BatchHeader::parse(&bytes).expect("the builder wrote it");
        CheckedBatch { bytes, header, log_append_time: None }
    }
}
