//! Builds uncompressed record batches that may be sent any number of times.
//!
//! They carry no producer id, so no broker takes a replay for a duplicate.

use std::time::SystemTime;

use bytes::{BufMut, Bytes};

/// The base offset and the length, which the length itself does not count.
pub const PREFIX_BYTES: usize = 12;
pub const HEADER_BYTES: usize = 61;
const MAGIC: u8 = 2;

/// A batch of `records` records without keys, whose values are random.
pub fn build(records: i32, value_bytes: usize) -> Bytes {
    let now_ms = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as i64;
    let mut checked = Vec::new();
    checked.put_i16(0); // Attributes.
    checked.put_i32(records - 1); // Last offset delta.
    checked.put_i64(now_ms); // First timestamp.
    checked.put_i64(now_ms); // Greatest timestamp.
    checked.put_i64(-1); // Producer id.
    checked.put_i16(-1); // Producer epoch.
    checked.put_i32(-1); // First sequence.
    checked.put_i32(records);
    for offset_delta in 0..records {
        let mut record = vec![0, 0]; // Attributes and timestamp delta.
        put_varint(&mut record, offset_delta.into());
        put_varint(&mut record, -1); // No key.
        put_varint(&mut record, value_bytes as i64);
        record.extend(std::iter::repeat_with(|| fastrand::u8(..)).take(value_bytes));
        put_varint(&mut record, 0); // No headers.
        put_varint(&mut checked, record.len() as i64);
        checked.extend(record);
    }

    let mut counted = Vec::new();
    counted.put_i32(-1); // Leader epoch.
    counted.put_u8(MAGIC);
    counted.put_u32(crc32c::crc32c(&checked));
    counted.extend(checked);

    let mut batch = Vec::new();
    batch.put_i64(0); // Base offset.
    batch.put_u32(counted.len() as u32);
    batch.extend(counted);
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
