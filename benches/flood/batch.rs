//! Builds uncompressed record batches that may be sent any number of times.
//!
//! They carry no producer id, so no broker takes a replay for a duplicate.

use crc_fast::crc32_iscsi as crc32c;
use std::time::SystemTime;

use bytes::{BufMut, Bytes};

/// The base offset and the length, which the length itself does not count.
pub const PREFIX_BYTES: usize = 12;
pub const HEADER_BYTES: usize = 61;
const CRC_AT: usize = 17;
pub const ATTRIBUTES_AT: usize = 21;
pub const LAST_OFFSET_DELTA_AT: usize = 23;
const PRODUCER_AT: usize = 43;
pub const RECORD_COUNT_AT: usize = 57;
const MAGIC: u8 = 2;
const TRANSACTIONAL: i16 = 0x10;
pub const CONTROL: i16 = 0x20;

/// A batch of `records` records without keys, whose values are random.
pub fn build(records: i32, value_bytes: usize) -> Bytes {
    build_with((0..records).map(|_| None), value_bytes, now_ms())
}

pub fn now_ms() -> i64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as i64
}

/// A batch with a record for each of `keys`.
pub fn build_with(keys: impl ExactSizeIterator<Item = Option<u64>>, value_bytes: usize, timestamp_ms: i64) -> Bytes {
    let (records, mut random, mut value) = (keys.len() as i32, fastrand::Rng::new(), vec![0; value_bytes]);
    let mut checked = Vec::new();
    checked.put_i16(0); // Attributes.
    checked.put_i32(records - 1); // Last offset delta.
    checked.put_i64(timestamp_ms); // First timestamp.
    checked.put_i64(timestamp_ms); // Greatest timestamp.
    checked.put_i64(-1); // Producer id.
    checked.put_i16(-1); // Producer epoch.
    checked.put_i32(-1); // First sequence.
    checked.put_i32(records);
    for (offset_delta, key) in (0..).zip(keys) {
        let mut record = vec![0, 0]; // Attributes and timestamp delta.
        put_varint(&mut record, offset_delta);
        put_varint(&mut record, key.map_or(-1, |key| size_of_val(&key) as i64));
        record.extend(key.into_iter().flat_map(u64::to_be_bytes));
        put_varint(&mut record, value_bytes as i64);
        random.fill(&mut value);
        record.extend(&value);
        put_varint(&mut record, 0); // No headers.
        put_varint(&mut checked, record.len() as i64);
        checked.extend(record);
    }

    let mut counted = Vec::new();
    counted.put_i32(-1); // Leader epoch.
    counted.put_u8(MAGIC);
    counted.put_u32(crc32c(&checked));
    counted.extend(checked);

    let mut batch = Vec::new();
    batch.put_i64(0); // Base offset.
    batch.put_u32(counted.len() as u32);
    batch.extend(counted);
    batch.into()
}

/// `batch` as the first that a transactional producer sends to a partition in this epoch.
pub fn in_transaction(batch: &[u8], producer_id: i64, epoch: i16) -> Bytes {
    let mut batch = batch.to_vec();
    (&mut batch[ATTRIBUTES_AT..]).put_i16(TRANSACTIONAL);
    let mut producer = &mut batch[PRODUCER_AT..];
    producer.put_i64(producer_id);
    producer.put_i16(epoch);
    producer.put_i32(0); // First sequence.
    let crc = crc32c(&batch[ATTRIBUTES_AT..]);
    (&mut batch[CRC_AT..]).put_u32(crc);
    batch.into()
}

fn put_varint(out: &mut Vec<u8>, value: i64) {
    let mut zigzag = ((value << 1) ^ (value >> 63)) as u64;
    while zigzag >= 0x80 {
        out.push(zigzag as u8 | 0x80);
        zigzag >>= 7;
    }
    out.push(zigzag as u8);
}
