//! Headers, iterators, lookups and rebuilding.

use super::*;
use crate::types::{LeaderEpoch, Offset, ProducerId};

#[test]
fn records_read_back_in_every_codec() {
    let mut rng = Rng::with_seed(1);
    for codec in Codec::ALL.repeat(20) {
        let contents = random_contents(&mut rng);
        let batch = build(codec, &contents);
        let header = header_of(&batch);
        assert_eq!((header.codec(), header.size_bytes()), (codec, batch.len()));
        assert_eq!(Some(header.max_timestamp()), contents.iter().map(|record| record.timestamp).max());
        assert_eq!(read(&batch), Ok(contents));
    }
}

#[test]
fn a_batch_is_laid_out_as_other_clients_lay_it_out() {
    let mut builder = BatchBuilder::new(Codec::None)
        .assigned(Offset(5), LeaderEpoch(3))
        .producer(ProducerId(7), 2, 9)
        .transactional();
    builder.push(1000, Some(b"k"), None, &[(b"h", Some(b"v"))]);
    builder.push(999, None, Some(b"x"), &[]);
    let hex: String = builder.finish().iter().map(|byte| format!("{byte:02x}")).collect();
    // From the conformance suite's own builder.
    let expected = concat!(
        "000000000000000500000045000000030297499016",
        "00100000000100000000000003e800000000000003e8000000000000000700020000000900000002",
        "16000000026b0102026802760e00010201027800"
    );
    assert_eq!(hex, expected);
}

#[test]
fn assigning_offsets_changes_only_the_prefix_and_keeps_the_checksum() {
    let sent = build(Codec::None, &vec![Contents::at(1); 3]);
    let prefix = assigned_prefix(&header_of(&sent), Offset(40), LeaderEpoch(6));
    let stored = header_of(&[&prefix, &sent[PREFIX_BYTES..]].concat());
    assert_eq!(stored, header_of(&sent).assigned(Offset(40), LeaderEpoch(6)));
    assert_eq!(
        (stored.base_offset(), stored.last_offset(), stored.next_offset()),
        (Offset(40), Offset(42), Offset(43))
    );
    assert_eq!(stored.leader_epoch(), Some(LeaderEpoch(6)));
}

#[test]
fn sequence_numbers_wrap_to_zero() {
    let last_of_three = |base| {
        let builder = BatchBuilder::new(Codec::None).producer(ProducerId(1), 0, base);
        header_of(&fill(builder, &vec![Contents::at(1); 3])).last_sequence()
    };
    assert_eq!([0, i32::MAX - 2, i32::MAX - 1, i32::MAX, -1].map(last_of_three), [2, i32::MAX, 0, 1, -1]);
}

#[test]
fn a_cut_batch_ends_the_iteration_quietly_and_a_bad_header_with_an_error() {
    let batch = build(Codec::None, &[Contents::at(1)]);
    let mut log = batch.repeat(3);
    for cut in 0..=log.len() {
        assert_eq!(batches(&log[..cut]).map(Result::unwrap).count(), cut / batch.len());
    }
    log[batch.len() + header::MAGIC_AT] = 1;
    let errors: Vec<_> = batches(&log).map(Result::err).collect();
    assert_eq!(errors, [None, Some(FormatError::Magic(1))]);
    assert_eq!(BatchHeader::parse(&[0; HEADER_BYTES]), Err(FormatError::Length(0)));
}

#[test]
fn lookups_by_time_agree_with_a_linear_scan() {
    let mut rng = Rng::with_seed(2);
    let inflater = &mut Inflater::new(INFLATED_MAX_BYTES);
    for codec in Codec::ALL.repeat(20) {
        let contents = random_contents(&mut rng);
        let batch = fill(BatchBuilder::new(codec).assigned(Offset(100), LeaderEpoch(0)), &contents);
        let all = contents
            .iter()
            .zip(100..200u8)
            .map(|(r, at)| TimedOffset { offset: Offset(at.into()), timestamp: r.timestamp });

        let (wanted, start) = (NOW_MS - rng.i64(-2..40) * 500, Offset(rng.i64(95..105)));
        let expected = all.clone().find(|record| record.timestamp >= wanted && record.offset >= start);
        assert_eq!(first_record_at_or_after(&batch, wanted, start, inflater), Ok(expected));
        assert_eq!(max_timestamp_record(&batch, inflater), Ok(all.rev().max_by_key(|record| record.timestamp)));
    }
}

#[test]
fn a_rebuilt_batch_keeps_its_span_its_producer_and_the_chosen_records() {
    let mut rng = Rng::with_seed(3);
    let inflater = &mut Inflater::new(INFLATED_MAX_BYTES);
    for codec in Codec::ALL.repeat(20) {
        let builder = BatchBuilder::new(codec).assigned(Offset(9), LeaderEpoch(2)).producer(ProducerId(4), 1, 30);
        let batch = fill(builder.transactional(), &random_contents(&mut rng));
        let (before, horizon_ms) = (header_of(&batch), rng.bool().then_some(NOW_MS + 5));

        let mut builder = BatchBuilder::rebuild(&before, horizon_ms);
        let mut kept = Vec::new();
        for record in records(&batch, inflater).unwrap().map(Result::unwrap).filter(|_| rng.u8(..3) == 0) {
            builder.keep(&record);
            kept.push((record.offset, Contents::of(&record)));
        }
        let rebuilt = builder.finish();

        let identity = |h: BatchHeader| {
            (
                h.base_offset(),
                h.last_offset(),
                h.leader_epoch(),
                h.producer_id(),
                h.last_sequence(),
                h.is_transactional(),
            )
        };
        assert_eq!(identity(header_of(&rebuilt)), identity(before));
        assert_eq!(header_of(&rebuilt).delete_horizon_ms(), horizon_ms);
        let found = records(&rebuilt, inflater).unwrap().map(Result::unwrap).map(|r| (r.offset, Contents::of(&r)));
        assert_eq!(found.collect::<Vec<_>>(), kept);
    }
}

#[test]
fn a_delete_horizon_is_set_only_once() {
    let original = header_of(&build(Codec::None, &[Contents::at(1)]));
    let first = header_of(&BatchBuilder::rebuild(&original, Some(50)).finish());
    assert_eq!(header_of(&BatchBuilder::rebuild(&first, Some(90)).finish()).delete_horizon_ms(), Some(50));
}

#[test]
fn no_mutation_panics_and_whatever_is_accepted_reads_back() {
    let mut rng = Rng::with_seed(4);
    let mut checker = Checker::new(64 * 1024);
    let rules = TopicConfig::default();
    for codec in Codec::ALL.repeat(10) {
        let sound = build(codec, &random_contents(&mut rng));
        for _ in 0..200 {
            let mut batch = sound.to_vec();
            for _ in 0..rng.usize(1..4) {
                let at = rng.usize(..batch.len());
                match rng.u8(..8) {
                    0 => batch.truncate(at + 1),
                    1 => batch.insert(at, rng.u8(..)),
                    2 => batch[at..].iter_mut().take(10).for_each(|byte| *byte = 0xff),
                    _ => batch[at] = rng.u8(..),
                }
            }
            // With its checksum mended, the damage reaches the codecs and the record walk.
            let batch = BatchHeader::parse(&batch).map(|h| forge(h, &batch[HEADER_BYTES..])).unwrap_or(batch.into());
            let _ = batches(&batch).flatten().map(|b| (b.header.next_offset(), b.header.last_sequence())).last();
            let _ = max_timestamp_record(&batch, checker.inflater());
            if let Ok(checked) = checker.check(Some(batch), &rules, LATEST_VERSION, NOW_MS) {
                assert_eq!(header_of(&checked.bytes), checked.header);
                let offsets = records(&checked.bytes, checker.inflater()).unwrap().map(|r| r.unwrap().offset.0);
                assert!(offsets.eq(0..=checked.header.last_offset().0));
            }
        }
    }
}
