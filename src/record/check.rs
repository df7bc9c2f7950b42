//! Decides whether a producer's batch may enter the log, and in what form.
//!
//! - Faults are looked for in Apache's order and get Apache's codes.
//! - An accepted batch holds records numbered 0, 1, 2 and so on, and its header tells the truth about them.
//! - The producer's bytes are copied only if the topic or the records call for a change.

use std::ops::RangeInclusive;

use bytes::Bytes;
use kafka_protocol::ResponseError;

use super::header::{LENGTH_AT, LENGTH_END, LOG_APPEND_TIME, MAGIC, MAGIC_AT, verify_checksum};
use super::{BatchHeader, Codec, FormatError, HEADER_BYTES, Inflater, NO_TIMESTAMP, Record, Records, compress};
use crate::config::{CompressionType, TimestampType, TopicConfig};
use crate::protocol::ApiError;

/// The most records that one refusal points out.
pub const RECORD_ERRORS_MAX: usize = 100;
/// The first version of Produce whose clients can be assumed to read zstd.
const ZSTD_API_VERSION: i16 = 7;
/// The least length that any message format allows. Below it, Apache takes the framing for corrupt.
const ANY_FORMAT_LENGTH_MIN: i32 = 14;

/// A batch that is ready for the log, but for its base offset and leader epoch.
#[derive(Clone, Debug)]
pub struct CheckedBatch {
    pub bytes: Bytes,
    pub header: BatchHeader,
    /// The time that the batch was stamped with, in a `LogAppendTime` topic.
    pub log_append_time: Option<i64>,
}

/// What the producer is told about a refused batch.
#[derive(Clone, Debug, PartialEq)]
pub struct BatchError {
    pub error: ApiError,
    /// The index and fault of the first [`RECORD_ERRORS_MAX`] records that are to blame.
    pub record_errors: Vec<(i32, String)>,
}

impl From<ApiError> for BatchError {
    fn from(error: ApiError) -> Self {
        Self { error, record_errors: Vec::new() }
    }
}

impl From<FormatError> for BatchError {
    #[cold]
    fn from(error: FormatError) -> Self {
        use FormatError::*;
        let (kind, advice) = match error {
            Truncated { .. } | Length(_) | Checksum { .. } => (ResponseError::CorruptMessage, ""),
            // The checksum held, so a retry, which CORRUPT_MESSAGE invites, would only bring the same bytes.
            Magic(_) | Undecodable { .. } | Record { .. } | Count { .. } => (ResponseError::InvalidRecord, ""),
            UnknownCodec(_) => (ResponseError::UnsupportedCompressionType, ""),
            InflatesTooFar { .. } => {
                (ResponseError::MessageTooLarge, ", the limit set by socket.request.max.bytes and ringway.memory.bytes")
            }
        };
        ApiError::new(kind, format!("{error}{advice}")).into()
    }
}

/// Returns a refusal with a formatted message.
macro_rules! refuse {
    ($kind:ident, $($message:tt)+) => {
        return Err(ApiError::new(ResponseError::$kind, format!($($message)+)).into())
    };
}

/// Checks produced batches. Each shard has one, for the sake of the buffers that it reuses.
pub struct Checker {
    inflater: Inflater,
}

impl Checker {
    /// No batch may inflate to more than `inflated_max_bytes`.
    pub fn new(inflated_max_bytes: usize) -> Self {
        Self { inflater: Inflater::new(inflated_max_bytes) }
    }

    /// Lends the buffers for reading stored batches, so that a shard needs only one set.
    pub fn inflater(&mut self) -> &mut Inflater {
        &mut self.inflater
    }

    /// Checks the records that version `api_version` of Produce brought for one partition.
    pub fn check(
        &mut self,
        records: Option<Bytes>,
        rules: &TopicConfig,
        api_version: i16,
        now_wall_ms: i64,
    ) -> Result<CheckedBatch, BatchError> {
        let Some(mut bytes) = records else { refuse!(InvalidRecord, "the partition's records are null") };
        let header = only_batch(&bytes, api_version)?;
        // Apache drops what is left of a batch that was cut short after the first.
        bytes.truncate(header.size_bytes());
        check_envelope(&header, &bytes, rules)?;
        check_header(&header)?;

        let checked = self.check_body(header, bytes, rules, now_wall_ms);
        self.inflater.shrink();
        let checked = checked?;

        let (size_bytes, segment_bytes) = (checked.bytes.len(), rules.segment_bytes);
        if size_bytes as u64 > segment_bytes {
            refuse!(RecordListTooLarge, "the batch has {size_bytes} bytes, and segment.bytes is {segment_bytes}");
        }
        Ok(checked)
    }

    fn check_body(
        &mut self,
        sent: BatchHeader,
        bytes: Bytes,
        rules: &TopicConfig,
        now_wall_ms: i64,
    ) -> Result<CheckedBatch, BatchError> {
        let body = self.inflater.inflate(sent.codec, &bytes[HEADER_BYTES..])?;
        // A producer's claim of log append time is dropped, so the records' own timestamps are what counts.
        let mut header = BatchHeader { flags: sent.flags & !LOG_APPEND_TIME, ..sent };
        header.max_timestamp = RecordRules::new(&sent, rules, now_wall_ms).check(Records::new(&header, body))?;

        let log_append_time = (rules.message_timestamp_type == TimestampType::LogAppendTime).then_some(now_wall_ms);
        if let Some(stamp) = log_append_time {
            header.flags |= LOG_APPEND_TIME;
            header.max_timestamp = stamp;
        }
        let level;
        (header.codec, level) = stored_codec(sent.codec, rules);
        if header == sent {
            return Ok(CheckedBatch { bytes, header, log_append_time });
        }

        let (codec, limit_bytes) = (header.codec, rules.max_message_bytes);
        let mut changed = if codec == sent.codec {
            bytes.to_vec()
        } else if let Some(recompressed) = compress::unsealed_batch(codec, level, body, limit_bytes) {
            recompressed
        } else {
            refuse!(
                MessageTooLarge,
                "with codec {codec}, which the topic's compression.type asks for, \
                 the batch is larger than max.message.bytes, which is {limit_bytes}"
            );
        };
        header.seal(&mut changed);
        Ok(CheckedBatch { bytes: changed.into(), header, log_append_time })
    }
}

/// The header of the one whole batch that a partition's records must be.
fn only_batch(bytes: &[u8], api_version: i16) -> Result<BatchHeader, BatchError> {
    let Some(batch) = whole_entry(bytes)? else {
        refuse!(InvalidRecord, "the partition's {} bytes of records hold no whole batch", bytes.len());
    };
    let magic = batch[MAGIC_AT].cast_signed();
    if magic != MAGIC {
        return Err(FormatError::Magic(magic).into());
    }
    // Damage on the way explains a header that makes no sense, and is worth a retry.
    let header = BatchHeader::parse(batch).map_err(|error| verify_checksum(batch).err().unwrap_or(error))?;
    if header.codec == Codec::Zstd && api_version < ZSTD_API_VERSION {
        refuse!(UnsupportedCompressionType, "zstd needs Produce version {ZSTD_API_VERSION}, not {api_version}");
    }
    if whole_entry(&bytes[batch.len()..])?.is_some() {
        refuse!(InvalidRecord, "a Produce request may hold only one batch for each partition");
    }
    Ok(header)
}

/// The entry of any message format at the start of `bytes`, if all of it is there.
#[inline]
fn whole_entry(bytes: &[u8]) -> Result<Option<&[u8]>, BatchError> {
    let Some(length) = bytes.get(LENGTH_AT..).and_then(<[u8]>::first_chunk) else { return Ok(None) };
    let length = i32::from_be_bytes(*length);
    if length < ANY_FORMAT_LENGTH_MIN {
        return Err(FormatError::Length(length).into());
    }
    match bytes.get(MAGIC_AT).map(|magic| magic.cast_signed()) {
        None | Some(0..=MAGIC) => Ok(bytes.get(..LENGTH_END + length as usize)),
        Some(magic) => refuse!(CorruptMessage, "the batch has magic {magic}, which is no message format"),
    }
}

fn check_envelope(header: &BatchHeader, batch: &[u8], rules: &TopicConfig) -> Result<(), BatchError> {
    if header.base_offset != 0 {
        refuse!(InvalidRecord, "a producer's batch must have base offset 0, not {}", header.base_offset());
    }
    let (size_bytes, limit_bytes) = (batch.len(), rules.max_message_bytes);
    if size_bytes > limit_bytes {
        refuse!(
            MessageTooLarge,
            "the batch has {size_bytes} bytes, and the topic's max.message.bytes \
             (by default the broker's message.max.bytes) is {limit_bytes}"
        );
    }
    Ok(verify_checksum(batch)?)
}

fn check_header(header: &BatchHeader) -> Result<(), BatchError> {
    let BatchHeader { record_count, last_offset_delta, producer_id, base_sequence, .. } = *header;
    if record_count <= 0 {
        refuse!(InvalidRecord, "the batch counts {record_count} records, and must hold at least one");
    }
    if last_offset_delta != record_count - 1 {
        refuse!(InvalidRecord, "the batch counts {record_count} records, but its last is number {last_offset_delta}");
    }
    if header.is_control() {
        refuse!(InvalidRecord, "only a broker may write a control batch");
    }
    if producer_id >= 0 && base_sequence < 0 {
        refuse!(InvalidRecord, "the batch has producer id {producer_id}, but its sequence is {base_sequence}");
    }
    Ok(())
}

fn stored_codec(sent: Codec, rules: &TopicConfig) -> (Codec, Option<i32>) {
    match rules.compression_type {
        CompressionType::Producer => (sent, None),
        CompressionType::Uncompressed => (Codec::None, None),
        CompressionType::Gzip => (Codec::Gzip, Some(rules.compression_gzip_level)),
        CompressionType::Snappy => (Codec::Snappy, None),
        CompressionType::Lz4 => (Codec::Lz4, None),
        CompressionType::Zstd => (Codec::Zstd, Some(rules.compression_zstd_level)),
    }
}

/// What each record of one batch must satisfy.
struct RecordRules {
    needs_key: bool,
    /// Set if the producer claimed log append time, and Apache would not overlook that.
    refuses_claim: bool,
    timestamps: RangeInclusive<i64>,
    body_max_bytes: usize,
}

#[derive(Clone, Copy)]
enum Fault {
    TooLarge,
    NoKey,
    ClaimsLogAppendTime,
    Timestamp,
    Misnumbered,
}

impl RecordRules {
    fn new(sent: &BatchHeader, rules: &TopicConfig, now_wall_ms: i64) -> Self {
        let broker_stamps = rules.message_timestamp_type == TimestampType::LogAppendTime;
        let oldest = rules.message_timestamp_before_max_ms.map_or(i64::MIN, |ms| now_wall_ms.saturating_sub(ms));
        let newest = rules.message_timestamp_after_max_ms.map_or(i64::MAX, |ms| now_wall_ms.saturating_add(ms));
        Self {
            needs_key: rules.cleanup_policy.compact,
            refuses_claim: sent.is_log_append_time() && (broker_stamps || sent.max_timestamp == NO_TIMESTAMP),
            timestamps: if broker_stamps { i64::MIN..=i64::MAX } else { oldest..=newest },
            body_max_bytes: if sent.codec == Codec::None { usize::MAX } else { rules.max_decompressed_message_bytes },
        }
    }

    /// Gives the greatest timestamp. This is the broker's hottest loop, so it leaves explaining to a second walk.
    fn check(&self, records: Records<'_>) -> Result<i64, BatchError> {
        let mut max_timestamp = NO_TIMESTAMP;
        for (record, index) in records.clone().zip(0..) {
            match record {
                Ok(record) if self.fault(&record, index).is_none() => {
                    max_timestamp = max_timestamp.max(record.timestamp);
                }
                _ => return Err(self.explain(records)),
            }
        }
        Ok(max_timestamp)
    }

    #[inline(always)]
    fn fault(&self, record: &Record<'_>, index: i64) -> Option<Fault> {
        if record.body_bytes > self.body_max_bytes {
            Some(Fault::TooLarge)
        } else if self.needs_key && record.key.is_none() {
            Some(Fault::NoKey)
        } else if self.refuses_claim {
            Some(Fault::ClaimsLogAppendTime)
        } else if !self.timestamps.contains(&record.timestamp) && record.timestamp != NO_TIMESTAMP {
            Some(Fault::Timestamp)
        } else if record.offset.0 != index {
            Some(Fault::Misnumbered)
        } else {
            None
        }
    }

    /// Finds every fault in a batch that has one. A broken structure outranks a bad timestamp, and that the rest.
    #[cold]
    #[inline(never)]
    fn explain(&self, records: Records<'_>) -> BatchError {
        let mut kind = ResponseError::InvalidRecord;
        let mut record_errors = Vec::new();
        let mut faulty_count = 0;
        for (record, index) in records.zip(0..=i32::MAX) {
            let record = match record {
                Ok(record) => record,
                Err(error) => return error.into(),
            };
            let Some(fault) = self.fault(&record, index.into()) else { continue };
            match fault {
                Fault::TooLarge => {
                    return ApiError::new(ResponseError::InvalidRecord, self.describe(fault, &record)).into();
                }
                Fault::ClaimsLogAppendTime | Fault::Timestamp => kind = ResponseError::InvalidTimestamp,
                Fault::NoKey | Fault::Misnumbered => {}
            }
            faulty_count += 1;
            if record_errors.len() < RECORD_ERRORS_MAX {
                record_errors.push((index, self.describe(fault, &record)));
            }
        }
        // Before version 8 the reply has no room for record errors, and many clients never show them.
        let first = record_errors.first().map(|(index, why)| format!("; the first, at index {index}: {why}"));
        let message = format!("{faulty_count} of the batch's records were refused{}", first.unwrap_or_default());
        BatchError { error: ApiError::new(kind, message), record_errors }
    }

    fn describe(&self, fault: Fault, record: &Record<'_>) -> String {
        let Record { timestamp, offset, body_bytes, .. } = *record;
        let (oldest, newest, limit_bytes) = (*self.timestamps.start(), *self.timestamps.end(), self.body_max_bytes);
        match fault {
            Fault::TooLarge => {
                format!("a record inflates to {body_bytes} bytes, and max.decompressed.message.bytes is {limit_bytes}")
            }
            Fault::NoKey => "a record needs a key when cleanup.policy includes compact".to_owned(),
            Fault::ClaimsLogAppendTime => "only a broker may set the timestamp type to LogAppendTime".to_owned(),
            Fault::Timestamp if timestamp < oldest => {
                format!("timestamp {timestamp} is before {oldest}, the limit set by message.timestamp.before.max.ms")
            }
            Fault::Timestamp => {
                format!("timestamp {timestamp} is after {newest}, the limit set by message.timestamp.after.max.ms")
            }
            Fault::Misnumbered => format!("the record is numbered {offset}, but records must count up from 0"),
        }
    }
}
