use kafka_protocol::ResponseError::*;

use super::Protocol::{V1, V2};
use super::*;

const PRODUCER: Producer = Producer { id: ProducerId(1), epoch: 3 };

fn abort(protocol: Protocol, epoch: i16, serial: i64) -> Decision {
    let marker = Marker { outcome: Outcome::Abort, coordinator_epoch: 5 };
    Decision { producer: Producer { epoch, ..PRODUCER }, marker, protocol, serial: Some(serial) }
}

#[test]
fn one_question_serves_a_transaction_and_its_batches_keep_their_order() {
    let mut leader = TestLeader::default();
    (0..3).for_each(|sequence| leader.produce(V1, (PRODUCER, sequence, sequence as u64)));
    assert_eq!(leader.log, []);
    leader.answer(PRODUCER.id, Ok(()));
    leader.produce(V1, (PRODUCER, 3, 3));
    assert_eq!((leader.asks.len(), leader.log), (1, (0..4).map(Entry::Data).collect()));
}

#[test]
fn an_answer_that_a_marker_overtook_opens_nothing() {
    let mut leader = TestLeader::default();
    leader.produce(V1, (PRODUCER, 0, 0));
    leader.mark(&abort(V1, 3, 0)).unwrap();
    leader.answer(PRODUCER.id, Ok(()));
    assert_eq!(leader.asks.len(), 2);
    leader.answer(PRODUCER.id, Err(TransactionAbortable));
    assert_eq!((leader.answers, leader.producers.first_open()), (vec![(0, Err(TransactionAbortable))], None));
}

#[test]
fn in_the_newer_protocol_only_the_transactions_own_marker_stops_it() {
    for (marker_epoch, answer) in [(3, Ok(())), (4, Err(InvalidProducerEpoch))] {
        let mut leader = TestLeader::default();
        leader.produce(V2, (PRODUCER, 0, 0));
        leader.mark(&abort(V2, marker_epoch, 0)).unwrap();
        leader.answer(PRODUCER.id, Ok(()));
        assert_eq!((leader.asks.len(), leader.answers), (1, vec![(0, answer)]));
    }
}

#[test]
fn a_later_batch_does_not_take_the_place_of_a_first_that_was_refused() {
    for protocol in [V1, V2] {
        let mut leader = TestLeader::default();
        for (sequence, answer) in [(0, Err(NotCoordinator)), (1, Ok(())), (0, Ok(()))] {
            leader.produce(protocol, (PRODUCER, sequence, sequence as u64));
            leader.answer(PRODUCER.id, answer);
        }
        assert_eq!(leader.answers, [(0, Err(NotCoordinator)), (1, Err(OutOfOrderSequenceNumber)), (0, Ok(()))]);
    }
}

#[test]
fn a_late_marker_does_not_end_the_next_transaction() {
    let mut leader = TestLeader::default();
    leader.mark(&abort(V1, 3, 8)).unwrap();
    leader.produce(V1, (PRODUCER, 0, 0));
    leader.answer(PRODUCER.id, Ok(()));
    assert_eq!(leader.mark(&abort(V1, 3, 8)), Ok(()));
    assert_eq!(leader.mark(&abort(V1, 3, 7)), Ok(()));
    let deposed = Decision { marker: Marker { outcome: Outcome::Abort, coordinator_epoch: 4 }, ..abort(V1, 3, 9) };
    assert_eq!(leader.mark(&deposed), Err(TransactionCoordinatorFenced));
    assert_eq!(leader.mark(&abort(V1, 2, 9)), Err(InvalidProducerEpoch));
    assert_eq!(leader.gate.coordinator_epoch(PRODUCER.id), Some(LeaderEpoch(5)));

    leader.producers.expire(i64::MAX, 1);
    assert_eq!(Producers::from_stored(leader.producers.to_stored()).first_open(), Some(Offset(1)));
}

#[test]
fn only_so_many_writes_wait_and_each_that_leaves_makes_room() {
    let mut leader = TestLeader::default();
    let write = |id| (Producer::from_wire(id, 0), 0, id as u64);
    (0..20_000).for_each(|id| leader.produce(V2, write(id)));
    assert_eq!((leader.asks.len(), leader.answers.first()), (16_384, Some(&(16_384, Err(ConcurrentTransactions)))));
    leader.answer(ProducerId(0), Ok(()));
    (20_000..20_002).for_each(|id| leader.produce(V2, write(id)));
    assert_eq!(leader.asks.len(), 16_385);
}
