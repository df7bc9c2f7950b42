//! Tests that span building, reading and checking, and the batches that they share.

mod checking;
mod codecs;
mod reading;

use bytes::Bytes;
use fastrand::Rng;

use super::*;
use crate::config::TopicConfig;

const NOW_MS: i64 = 1_800_000_000_000;
const INFLATED_MAX_BYTES: usize = 8 << 20;
const LATEST_VERSION: i16 = 13;

/// What a producer puts in a record.
#[derive(Clone, Debug, PartialEq)]
struct Contents {
    timestamp: i64,
    key: Option<Vec<u8>>,
    value: Option<Vec<u8>>,
    headers: Vec<(Vec<u8>, Option<Vec<u8>>)>,
}

impl Contents {
    fn at(timestamp: i64) -> Self {
        Self { timestamp, key: None, value: Some(b"value".to_vec()), headers: Vec::new() }
    }

    fn zeros(size_bytes: usize) -> Self {
        Self { value: Some(vec![0; size_bytes]), ..Self::at(NOW_MS) }
    }

    fn of(record: &Record<'_>) -> Self {
        Self {
            timestamp: record.timestamp,
            key: record.key.map(<[u8]>::to_vec),
            value: record.value.map(<[u8]>::to_vec),
            headers: record.headers().map(|(key, value)| (key.to_vec(), value.map(<[u8]>::to_vec))).collect(),
        }
    }
}

fn random_bytes(rng: &mut Rng, max_bytes: usize) -> Option<Vec<u8>> {
    let alphabet = rng.u8(..);
    (rng.u8(..5) > 0).then(|| (0..rng.usize(..=max_bytes)).map(|_| rng.u8(..=alphabet)).collect())
}

fn random_contents(rng: &mut Rng) -> Vec<Contents> {
    let record = |rng: &mut Rng| Contents {
        timestamp: if rng.u8(..10) == 0 { NO_TIMESTAMP } else { NOW_MS - rng.i64(0..20) * 1000 },
        key: random_bytes(rng, 8),
        value: random_bytes(rng, 200),
        headers: (0..rng.u8(..3)).map(|_| (random_bytes(rng, 1).unwrap_or_default(), random_bytes(rng, 5))).collect(),
    };
    (0..rng.usize(1..12)).map(|_| record(rng)).collect()
}

fn fill(mut builder: BatchBuilder, contents: &[Contents]) -> Bytes {
    for record in contents {
        let headers: Vec<_> = record.headers.iter().map(|(key, value)| (&key[..], value.as_deref())).collect();
        builder.push(record.timestamp, record.key.as_deref(), record.value.as_deref(), &headers);
    }
    builder.finish()
}

fn build(codec: Codec, contents: &[Contents]) -> Bytes {
    fill(BatchBuilder::new(codec), contents)
}

/// A batch with a true length and checksum, whatever `header` claims and `body` holds.
fn forge(mut header: BatchHeader, body: &[u8]) -> Bytes {
    let mut batch = [&[0; HEADER_BYTES], body].concat();
    header.seal(&mut batch);
    batch.into()
}

fn header_of(batch: &[u8]) -> BatchHeader {
    verify_stored(batch).unwrap()
}

fn read(batch: &[u8]) -> Result<Vec<Contents>, FormatError> {
    records(batch, &mut Inflater::new(INFLATED_MAX_BYTES))?.map(|record| Ok(Contents::of(&record?))).collect()
}

fn check(batch: &[u8], rules: &TopicConfig) -> Result<CheckedBatch, BatchError> {
    Checker::new(INFLATED_MAX_BYTES).check(Some(Bytes::copy_from_slice(batch)), rules, LATEST_VERSION, NOW_MS)
}
