//! What a producer may send, and the code and message for what it may not.

use kafka_protocol::ResponseError::{self, *};

use super::*;
use crate::config::{CleanupPolicy, CompressionType, TimestampType};
use crate::record::header::{CONTROL, LENGTH_AT, LENGTH_END, LOG_APPEND_TIME, MAGIC_AT};
use crate::types::{Offset, ProducerId};

const HOUR_MS: i64 = 3_600_000;

fn defaults() -> TopicConfig {
    TopicConfig::default()
}

fn three(codec: Codec) -> Bytes {
    build(codec, &vec![Contents::at(NOW_MS); 3])
}

fn edited(batch: &[u8], edit: impl FnOnce(&mut BatchHeader)) -> Bytes {
    let mut header = header_of(batch);
    edit(&mut header);
    forge(header, &batch[HEADER_BYTES..])
}

fn overwritten(batch: &[u8], at: usize, bytes: &[u8]) -> Vec<u8> {
    [&batch[..at], bytes, &batch[at + bytes.len()..]].concat()
}

#[track_caller]
fn code(batch: &[u8]) -> ResponseError {
    check(batch, &defaults()).unwrap_err().error.kind
}

/// Asserts the refusal's code, and that its message names `setting`. Gives the indexes of the records it blames.
#[track_caller]
fn assert_refused(batch: &[u8], rules: &TopicConfig, kind: ResponseError, setting: &str) -> Vec<i32> {
    let refusal = check(batch, rules).unwrap_err();
    assert_eq!(refusal.error.kind, kind);
    assert!(refusal.error.message.as_ref().unwrap().contains(setting), "{refusal:?}");
    refusal.record_errors.iter().map(|(index, _)| *index).collect()
}

#[test]
fn a_sound_batch_is_accepted_without_a_copy() {
    let mut rng = Rng::with_seed(7);
    let mut checker = Checker::new(INFLATED_MAX_BYTES);
    for codec in Codec::ALL.repeat(10) {
        let sent = build(codec, &random_contents(&mut rng));
        let checked = checker.check(Some(sent.clone()), &defaults(), LATEST_VERSION, NOW_MS).unwrap();
        assert_eq!(checked.bytes.as_ptr_range(), sent.as_ptr_range());
        assert_eq!((checked.header, checked.log_append_time), (header_of(&sent), None));
    }
}

#[test]
fn a_change_to_any_byte_but_the_leader_epoch_is_refused() {
    let mut rng = Rng::with_seed(8);
    for codec in Codec::ALL {
        let sound = build(codec, &random_contents(&mut rng));
        for at in 0..sound.len() {
            let damaged = overwritten(&sound, at, &[sound[at] ^ rng.u8(1..)]);
            assert_eq!(check(&damaged, &defaults()).is_ok(), (LENGTH_END..MAGIC_AT).contains(&at), "{codec} at {at}");
            if at > MAGIC_AT {
                assert_eq!(code(&damaged), CorruptMessage);
                assert!(verify_stored(&damaged).is_err());
            }
        }
    }
}

#[test]
fn a_partition_takes_exactly_one_whole_batch() {
    let batch = three(Codec::None);
    let null = Checker::new(0).check(None, &defaults(), LATEST_VERSION, NOW_MS);
    assert_eq!(null.unwrap_err().error.kind, InvalidRecord);
    for cut in 0..batch.len() {
        assert_eq!(code(&batch[..cut]), InvalidRecord);
        assert_eq!(check(&[&batch[..], &batch[..cut]].concat(), &defaults()).unwrap().bytes, batch);
    }
    assert_eq!(code(&batch.repeat(2)), InvalidRecord);
    assert_eq!(code(&build(Codec::None, &[])), InvalidRecord);
}

#[test]
fn bad_framing_gets_apaches_codes() {
    let batch = three(Codec::None);
    let with_length = |length: i32| code(&overwritten(&batch, LENGTH_AT, &length.to_be_bytes()));
    assert_eq!([-1, 10, 30].map(with_length), [CorruptMessage; 3]);
    assert_eq!([5000, i32::MAX].map(with_length), [InvalidRecord; 2]);
    let with_magic = |magic| code(&overwritten(&batch, MAGIC_AT, &[magic]));
    assert_eq!([0, 1, 3, 255].map(with_magic), [InvalidRecord, InvalidRecord, CorruptMessage, CorruptMessage]);
    assert_eq!(code(&edited(&batch, |header| header.flags = 6)), UnsupportedCompressionType);
}

#[test]
fn a_header_that_lies_or_oversteps_is_an_invalid_record() {
    let edits: [fn(&mut BatchHeader); 9] = [
        |header| (header.record_count, header.last_offset_delta) = (4, 3),
        |header| (header.record_count, header.last_offset_delta) = (2, 1),
        |header| (header.record_count, header.last_offset_delta) = (i32::MAX, i32::MAX - 1),
        |header| (header.record_count, header.last_offset_delta) = (i32::MIN, i32::MAX),
        |header| header.last_offset_delta = 7,
        |header| header.last_offset_delta = 1,
        |header| header.base_offset = 9,
        |header| header.flags = CONTROL,
        |header| header.producer_id = 7,
    ];
    for codec in Codec::ALL {
        assert_eq!(edits.map(|edit| code(&edited(&three(codec), edit))), [InvalidRecord; 9]);
    }
}

#[test]
fn a_body_that_does_not_decode_is_an_invalid_record() {
    let plain = three(Codec::None);
    for codec in Codec::ALL {
        let header = header_of(&three(codec));
        let cut = compress::unsealed_batch(codec, None, &plain[HEADER_BYTES..plain.len() - 2], usize::MAX).unwrap();
        for body in [&[0x7f; 40], &[][..], &cut[HEADER_BYTES..]] {
            assert_eq!(code(&forge(header, body)), InvalidRecord, "{codec}");
        }
    }
}

#[test]
fn records_numbered_out_of_order_are_refused_and_pointed_out() {
    for codec in Codec::ALL {
        let (batch, mut inflater) = (three(codec), Inflater::new(INFLATED_MAX_BYTES));
        let mut builder = BatchBuilder::rebuild(&header_of(&batch), None);
        for (record, offset) in records(&batch, &mut inflater).unwrap().zip([0, 2, 1]) {
            let mut record = record.unwrap();
            record.offset = Offset(offset);
            builder.keep(&record);
        }
        assert_eq!(assert_refused(&builder.finish(), &defaults(), InvalidRecord, "numbered 2"), [1, 2]);
    }
}

#[test]
fn zstd_needs_version_seven() {
    let at_version = |version| Checker::new(1000).check(Some(three(Codec::Zstd)), &defaults(), version, NOW_MS);
    assert_eq!(at_version(6).unwrap_err().error.kind, UnsupportedCompressionType);
    assert!(at_version(7).is_ok());
}

#[test]
fn the_size_limits_count_the_whole_batch() {
    let (fits, larger) = (build(Codec::None, &[Contents::zeros(100)]), build(Codec::None, &[Contents::zeros(101)]));
    let small_messages = TopicConfig { max_message_bytes: fits.len(), ..defaults() };
    let small_segments = TopicConfig { segment_bytes: fits.len() as u64, ..defaults() };
    assert!(check(&fits, &small_messages).is_ok() && check(&fits, &small_segments).is_ok());
    assert_refused(&larger, &small_messages, MessageTooLarge, "max.message.bytes");
    assert_refused(&larger, &small_segments, RecordListTooLarge, "segment.bytes");
    assert_refused(&overwritten(&larger, 100, b"damage"), &small_messages, MessageTooLarge, "max.message.bytes");
}

#[test]
fn the_size_limit_applies_to_compressed_bytes_and_again_after_recompression() {
    let contents = [Contents::zeros(5000)];
    let (batch, plain_bytes) = (build(Codec::Gzip, &contents), build(Codec::None, &contents).len());
    let rules = TopicConfig { max_message_bytes: plain_bytes - 1, ..defaults() };
    assert!(check(&batch, &rules).is_ok());
    let rules = TopicConfig { compression_type: CompressionType::Uncompressed, ..rules };
    assert_refused(&batch, &rules, MessageTooLarge, "max.message.bytes");
    assert!(check(&batch, &TopicConfig { max_message_bytes: plain_bytes, ..rules }).is_ok());
}

#[test]
fn a_batch_that_inflates_beyond_the_cap_is_too_large() {
    let bomb = build(Codec::Zstd, &[Contents::zeros(INFLATED_MAX_BYTES)]);
    assert_refused(&bomb, &defaults(), MessageTooLarge, "socket.request.max.bytes");
}

#[test]
fn a_topic_may_limit_each_record_of_a_compressed_batch() {
    let rules = TopicConfig { max_decompressed_message_bytes: 26, ..defaults() };
    assert!(check(&build(Codec::Lz4, &vec![Contents::zeros(20); 5]), &rules).is_ok());
    assert!(check(&build(Codec::None, &[Contents::zeros(21)]), &rules).is_ok());
    assert_refused(&build(Codec::Lz4, &[Contents::zeros(21)]), &rules, InvalidRecord, "max.decompressed.message.bytes");
}

#[test]
fn a_compacted_topic_needs_keys_and_a_bad_timestamp_outranks_that() {
    let rules = TopicConfig { cleanup_policy: CleanupPolicy { delete: true, compact: true }, ..defaults() };
    let keyed = |timestamp| Contents { key: Some(Vec::new()), ..Contents::at(timestamp) };
    let mut contents = vec![keyed(NOW_MS), Contents::at(NOW_MS)];
    assert_eq!(assert_refused(&build(Codec::None, &contents), &rules, InvalidRecord, "cleanup.policy"), [1]);
    contents.push(keyed(i64::MAX));
    assert_eq!(assert_refused(&build(Codec::None, &contents), &rules, InvalidTimestamp, "2 of"), [1, 2]);
}

#[test]
fn timestamps_may_reach_their_bounds_or_be_absent() {
    let rules = TopicConfig { message_timestamp_before_max_ms: Some(HOUR_MS), ..defaults() };
    let at = |timestamp| build(Codec::None, &[Contents::at(timestamp)]);
    for timestamp in [NOW_MS - HOUR_MS, NOW_MS + HOUR_MS, NO_TIMESTAMP] {
        assert!(check(&at(timestamp), &rules).is_ok());
    }
    for timestamp in [NOW_MS - HOUR_MS - 1, i64::MIN] {
        assert_refused(&at(timestamp), &rules, InvalidTimestamp, "message.timestamp.before.max.ms");
    }
    assert_refused(&at(NOW_MS + HOUR_MS + 1), &rules, InvalidTimestamp, "message.timestamp.after.max.ms");
}

#[test]
fn a_refusal_points_out_a_bounded_number_of_records() {
    let batch = build(Codec::None, &vec![Contents::at(i64::MAX); 500]);
    assert_eq!(assert_refused(&batch, &defaults(), InvalidTimestamp, "500 of").len(), RECORD_ERRORS_MAX);
}

#[test]
fn a_false_max_timestamp_and_a_claim_of_log_append_time_are_corrected() {
    for codec in Codec::ALL {
        let truthful = build(codec, &[2000, 3000, 1000].map(Contents::at));
        for claim in [(NO_TIMESTAMP, 0), (1500, 0), (9999, 0), (1500, LOG_APPEND_TIME)] {
            let sent = edited(&truthful, |header| (header.max_timestamp, header.flags) = claim);
            assert_eq!(check(&sent, &defaults()).unwrap().bytes, truthful);
        }
    }
}

#[test]
fn log_append_time_replaces_any_timestamp_but_only_the_broker_may_claim_it() {
    let rules = TopicConfig { message_timestamp_type: TimestampType::LogAppendTime, ..defaults() };
    for codec in Codec::ALL {
        let checked = check(&build(codec, &[1, NOW_MS + 100 * HOUR_MS].map(Contents::at)), &rules).unwrap();
        assert_eq!((checked.log_append_time, header_of(&checked.bytes)), (Some(NOW_MS), checked.header));
        assert_eq!(read(&checked.bytes).unwrap(), [NOW_MS; 2].map(Contents::at));
        assert_refused(&checked.bytes, &rules, InvalidTimestamp, "LogAppendTime");
    }
}

#[test]
fn a_topics_compression_type_changes_the_codec_and_nothing_else() {
    use CompressionType::*;
    let mut rng = Rng::with_seed(9);
    for (compression_type, stored) in [Uncompressed, Gzip, Snappy, Lz4, Zstd].into_iter().zip(Codec::ALL) {
        for sent in Codec::ALL {
            let contents = random_contents(&mut rng);
            let batch = |codec| fill(BatchBuilder::new(codec).producer(ProducerId(3), 1, 8).transactional(), &contents);
            let checked = check(&batch(sent), &TopicConfig { compression_type, ..defaults() }).unwrap();
            assert_eq!((checked.header, checked.bytes), (header_of(&batch(stored)), batch(stored)));
        }
    }
}
