use super::*;
use crate::log::aborts;
use crate::record::{Marker, Outcome, assigned_prefix};
use crate::replica::outcomes::{Chunk, Outcomes, Span};

const TRANSACTIONS: i64 = 300;

/// Each transaction takes two offsets, and every other one aborts. The sizes put markers across every window's edge.
fn log_of_transactions(mode: IoMode) -> TestLog {
    let mut log = TestLog::new(mode);
    for number in 0..TRANSACTIONS {
        let mut data = BatchBuilder::new(Codec::None).producer(ProducerId(7), 0, number as i32).transactional();
        data.push(0, None, Some(&vec![0; number as usize]), &[]);
        log.write(data.assigned(log.next_offset, LeaderEpoch(0)).finish());
        let marker = Marker { outcome: Outcome::from_wire(number % 2 == 1), coordinator_epoch: 0 };
        let batch = marker.to_batch(ProducerId(7), 0, 0);
        let prefix = assigned_prefix(&batch.header, log.next_offset, LeaderEpoch(0));
        log.write([&prefix, &batch.bytes[prefix.len()..]].concat().into());
    }
    log
}

fn first_offsets(outcomes: &Outcomes) -> Vec<i64> {
    outcomes.aborted(&(Offset(0)..Offset(i64::MAX))).1.iter().map(|span| span.first_offset.0).collect()
}

#[test]
fn a_replay_finds_every_abort_and_a_cut_marker_opens_its_transaction_again() {
    for mode in MODES {
        let (log, last_abort) = (log_of_transactions(mode), 2 * TRANSACTIONS - 4);
        let recovered = log.recover();
        assert_eq!(first_offsets(&recovered.outcomes), Vec::from_iter((0..=last_abort).step_by(4)));
        assert_eq!(recovered.producers.first_open(), None);

        let truncated = truncation::truncate(&log, Offset(last_abort + 1));
        assert_eq!(first_offsets(&truncated.outcomes.unwrap()), Vec::from_iter((0..last_abort).step_by(4)));
        assert_eq!(truncated.producers.first_open(), Some(Offset(last_abort)));
    }
}

#[test]
fn a_file_of_aborts_keeps_its_format_and_goes_if_no_snapshot_names_it() {
    let log = TestLog::new(IoMode::PageCache);
    let (first_offset, marker_offset) = (Offset(2), Offset(5));
    let (chunk, spans) =
        (Chunk { first_offset, marker_offset }, [Span { producer: ProducerId(7), first_offset, marker_offset }]);
    aborts::store(&log.dir, chunk, &spans).unwrap();
    assert_eq!(formats::hex(&log.path(FileKind::Aborts, 5)), "52574142f25656720001040a010e040a");
    assert_eq!(aborts::load(&log.dir, chunk).unwrap(), spans);
    log.recover();
    assert!(aborts::load(&log.dir, chunk).is_err());
}
