//! Record batches and their codecs, the coordinators' records, and what consumers embed in their requests.
#![no_main]

use std::io::Read;
use std::sync::LazyLock;

use ringway::config::{CompressionType, TimestampType, TopicConfig};
use ringway::group::fuzzing::{Pattern, Subscription, read_assignment, subscribed_topics, write_assignment};
use ringway::metadata::Image;
use ringway::record::{self, BatchBuilder, Checker, Codec, FormatError, HEADER_BYTES, Inflater, Marker};
use ringway::types::{Offset, ProducerId};
use ringway::{group, transaction};
use ringway_fuzz::{Seeds, after, fixture_files, joined, parts, quorum, repair_batches, target, texts};

/// A little more than the inflater's first buffer, so that it has to grow.
const INFLATED_MAX_BYTES: usize = 300 << 10;
const NOW_MS: i64 = 1000;
/// Version 3, to the topic `a`, of which it owns partition 0.
const SUBSCRIPTION: &[u8] = b"\0\x03\0\0\0\x01\0\x01a\0\0\0\x01u\0\0\0\x01\0\x01a\0\0\0\x01\0\0\0\0\0\0\0\x05\0\x01r";

static RULES: LazyLock<TopicConfig> = LazyLock::new(TopicConfig::default);
static TOPICS: LazyLock<Image> =
    LazyLock::new(|| Image::default().apply(quorum::records(), &quorum::CONFIG).unwrap().0);

target! {
    produced: produced_seeds,
    compressed: compressed_seeds,
    stored: || fixture_files("-", ".log").into_iter().chain(samples().map(|(_, batch)| batch)).collect(),
    group_record: group_seeds,
    transaction_record: || record_seeds("__transaction_state"),
    subscription: || vec![SUBSCRIPTION.into()],
    assignment: || vec![b"\0\x01\0\0\0\x01\0\x01a\0\0\0\x02\0\0\0\0\0\0\0\x01\0\0\0\x01u".into()],
    pattern: || texts(&[r"^a[\w-.]+(b|c){2,3}?$", r"\Qa.b\E\101\x41\pL\<[[:alpha:]&&[]a{"]),
}

type Contents = Vec<(Offset, i64, Option<Vec<u8>>, Option<Vec<u8>>, usize)>;

fn contents(batch: &[u8]) -> Result<Contents, FormatError> {
    let copy = |it: record::Record<'_>| {
        (it.offset, it.timestamp, it.key.map(Vec::from), it.value.map(Vec::from), it.headers().count())
    };
    record::records(batch, &mut Inflater::new(INFLATED_MAX_BYTES))?.map(|record| record.map(copy)).collect()
}

/// Makes `batch` say that it is as long as it is, and repairs its checksum.
fn sealed(mut batch: Vec<u8>) -> Vec<u8> {
    if let Some(length) = batch.len().checked_sub(12) {
        batch[8..12].copy_from_slice(&(length as u32).to_be_bytes());
    }
    repair_batches(&mut batch);
    batch
}

fn produced(input: &[u8]) {
    use CompressionType::*;
    let [flags, batch @ ..] = input else { return };
    let mut rules = RULES.clone();
    rules.compression_type =
        *[Producer, Uncompressed, Gzip, Snappy, Lz4, Zstd].get(usize::from(flags & 7)).unwrap_or(&Producer);
    rules.cleanup_policy.compact = flags & 0x08 != 0;
    if flags & 0x10 != 0 {
        rules.message_timestamp_type = TimestampType::LogAppendTime;
    }
    if flags & 0x20 != 0 {
        rules.max_message_bytes = 200;
    }
    let sent = if flags & 0x80 == 0 { sealed(batch.to_vec()) } else { batch.to_vec() };
    let version = if flags & 0x40 == 0 { 9 } else { 3 };
    let checked = Checker::new(INFLATED_MAX_BYTES).check(Some(sent.clone().into()), &rules, version, NOW_MS);
    let checked = match checked {
        Ok(checked) => checked,
        Err(error) => return assert!(error.record_errors.len() <= record::RECORD_ERRORS_MAX),
    };
    assert_eq!(record::verify_stored(&checked.bytes), Ok(checked.header));
    assert!(checked.bytes.len() <= rules.max_message_bytes);
    let kept = contents(&checked.bytes).expect("what is stored can be read");
    assert!(kept.iter().map(|it| it.0.0).eq(0..checked.header.record_count().into()));
    assert_eq!(kept.iter().map(|it| it.1).max().unwrap().max(-1), checked.header.max_timestamp().max(-1));
    let untimed = |records: Contents| Vec::from_iter(records.into_iter().map(|it| (it.2, it.3, it.4)));
    assert_eq!(untimed(kept), untimed(contents(&sent).unwrap()));
}

/// Whatever the inflater takes, a consumer's streaming decoder must read the same.
fn compressed(input: &[u8]) {
    let [codec, count, body @ ..] = input else { return };
    let batch = |codec: Codec, body: &[u8]| {
        let mut header = BatchBuilder::new(Codec::None).finish().to_vec();
        (header[22], header[HEADER_BYTES - 1]) = (codec as u8, (*count).max(1));
        sealed(after(&header, body))
    };
    let codec = Codec::ALL[usize::from(*codec) % Codec::ALL.len()];
    let ours = contents(&batch(codec, body));
    if matches!(ours, Err(FormatError::Undecodable { .. } | FormatError::InflatesTooFar { .. })) || body.is_empty() {
        return;
    }
    let mut inflated = Vec::new();
    let read = match codec {
        Codec::Gzip => flate2::read::MultiGzDecoder::new(body).read_to_end(&mut inflated),
        Codec::Lz4 => lz4_flex::frame::FrameDecoder::new(body).read_to_end(&mut inflated),
        Codec::Zstd => zstd::Decoder::new(Trickle(body)).unwrap().read_to_end(&mut inflated),
        Codec::None | Codec::Snappy => return,
    };
    assert!(read.expect("a consumer can read it") <= INFLATED_MAX_BYTES);
    assert_eq!(ours, contents(&batch(Codec::None, &inflated)));
}

/// Gives a little at a time, since zstd leaves its streaming decoder out when it has a whole frame.
struct Trickle<'a>(&'a [u8]);

impl Read for Trickle<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        self.0.by_ref().take(8).read(buffer)
    }
}

/// What compaction keeps of a batch must read as it did.
fn stored(input: &[u8]) {
    let inflater = &mut Inflater::new(INFLATED_MAX_BYTES);
    for batch in record::batches(input).flatten() {
        let _ =
            (Marker::read(batch), batch.header.last_sequence(), record::max_timestamp_record(batch.bytes, inflater));
        let Ok(before) = contents(batch.bytes) else { continue };
        let mut builder = BatchBuilder::rebuild(&batch.header, Some(NOW_MS));
        record::records(batch.bytes, inflater).unwrap().for_each(|record| builder.keep(&record.unwrap()));
        if !batch.header.is_log_append_time() || batch.header.max_timestamp() >= record::NO_TIMESTAMP {
            assert_eq!(contents(&builder.finish()), Ok(before));
        }
    }
}

macro_rules! round_trip {
    ($record:ty, $input:expr) => {{
        let parts = parts($input);
        let Ok(Some(record)) = <$record>::decode(parts[0], parts.get(1).copied()) else { return };
        let (mut key, mut value) = Default::default();
        record.encode(&mut key, &mut value);
        assert_eq!(<$record>::decode(&key, Some(&value[..]).filter(|it| !it.is_empty())), Ok(Some(record)));
    }};
}

fn group_record(input: &[u8]) {
    round_trip!(group::Record, input)
}

fn transaction_record(input: &[u8]) {
    round_trip!(transaction::Record, input)
}

fn subscription(input: &[u8]) {
    if let Ok(subscription) = Subscription::read(input, &*TOPICS) {
        assert_eq!(subscribed_topics(input), Ok(subscription.topics));
        assert!(subscription.owned.iter().all(|id| TOPICS.partition(*id).is_some()));
    }
}

fn assignment(input: &[u8]) {
    if let Ok((partitions, _)) = read_assignment(input, &*TOPICS) {
        assert_eq!(read_assignment(&write_assignment(input, &partitions, &*TOPICS), &*TOPICS).unwrap().0, partitions);
    }
}

fn pattern(input: &[u8]) {
    let Ok(text) = str::from_utf8(input) else { return };
    let _ = Pattern::compile(text).map(|pattern| pattern.matches("a.topic-1"));
    if text.is_ascii() && text.len() < 100 && !text.contains(r"\E") {
        let quoted = Pattern::compile(&format!(r"\Q{text}\E")).unwrap();
        assert!(quoted.matches(text) && !quoted.matches(&format!("{text}a")));
    }
}

fn samples() -> impl Iterator<Item = (Codec, Vec<u8>)> {
    Codec::ALL.into_iter().map(|codec| {
        let mut builder = BatchBuilder::new(codec).producer(ProducerId(1), 0, 0);
        builder.push(NOW_MS, Some(b"key"), Some(&b"value".repeat(20)), &[(b"header", Some(b"text"))]);
        builder.push(NOW_MS + 1, Some(b"key"), None, &[]);
        (codec, builder.finish().to_vec())
    })
}

fn produced_seeds() -> Seeds {
    samples().flat_map(|(_, batch)| [0, 1, 2, 3, 4, 5, 0x38].map(|flags| after(&[flags], &batch))).collect()
}

fn compressed_seeds() -> Seeds {
    let large = Codec::ALL[1..].iter().map(|&codec| {
        let mut builder = BatchBuilder::new(codec);
        (0..2).for_each(|_| builder.push(NOW_MS, None, Some(&[0; 140 << 10]), &[]));
        (codec, builder.finish().to_vec())
    });
    samples().chain(large).map(|(codec, batch)| after(&[codec as u8, 2], &batch[HEADER_BYTES..])).collect()
}

fn record_seeds(topic: &str) -> Seeds {
    let segments = fixture_files(topic, ".log");
    let batches = segments.iter().flat_map(|segment| record::batches(segment).flatten());
    let records = batches.flat_map(|batch| contents(batch.bytes).unwrap());
    records.map(|(_, _, key, value, _)| joined(key.into_iter().chain(value))).collect()
}

/// The fixture's, and one for the topics that a pattern matched.
fn group_seeds() -> Seeds {
    let matches = joined([&b"\0\x10\0\x01g\0\x01p"[..], &after(b"\0\0\x02\x02a", [0; 17])]);
    record_seeds("__consumer_offsets").into_iter().chain([matches]).collect()
}
