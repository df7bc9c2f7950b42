use kafka_protocol::ResponseError::*;
use kafka_protocol::messages::ListTransactionsRequest;
use kafka_protocol::messages::list_transactions_response::TransactionState as Listed;

use super::Outcome::{Abort, Commit};
use super::Protocol::{V1, V2};
use super::*;
use crate::transaction::coordinator::MARKER_SILENCE_MS;

impl TestCoordinator {
    fn with_open_transaction() -> (Self, Producer) {
        Self::with_open_transaction_in(0)
    }

    fn with_open_transaction_in(epoch: i16) -> (Self, Producer) {
        let mut test = Self::new();
        let producer = Producer { epoch, ..test.ask(init(None)).unwrap() };
        let mut aged = test.coordinator.transactions()[&ID].clone();
        aged.producer = producer;
        test.coordinator.apply(Record { id: ID, value: Some(aged) });
        test.ask::<Partitions>(add(producer, 0)).unwrap();
        (test, producer)
    }

    fn producer(&mut self, request: Request) -> Result<Producer, ResponseError> {
        self.ask(request)
    }
}

fn later(producer: Producer, epochs: i16) -> Producer {
    Producer { epoch: producer.epoch + epochs, ..producer }
}

#[test]
fn a_record_has_apaches_bytes() {
    let (test, _) = TestCoordinator::with_open_transaction();
    let (key, value) = &test.log[1];
    assert_eq!(key, b"\0\0\0\x06orders");
    let (id, timeout, time) = (100i64.to_be_bytes(), TIMEOUT_MS.to_be_bytes(), test.now.wall_ms.to_be_bytes());
    let fields: [&[u8]; 9] =
        [&[0, 1], &id, &[0, 0], &timeout, &[1], b"\x02\x06topic\x02\0\0\0\0\0", &time, &time, &[0]];
    assert_eq!(*value, fields.concat());
    (0..value.len()).for_each(|length| assert!(Record::decode(key, Some(&value[..length])).is_err()));
}

#[test]
fn the_next_transaction_waits_for_the_markers_and_no_longer() {
    let (mut test, producer) = TestCoordinator::with_open_transaction();
    let next = test.producer(end(producer, Commit, V2)).unwrap();
    let (early, _, timely) = (test.send(add(next, 1)), test.pass(60), test.send(add(next, 2)));
    test.pass(40);
    assert_eq!(test.reply::<Partitions>(early), Some(Err(ConcurrentTransactions)));
    assert_eq!(test.reply::<Partitions>(timely), None);
    assert_eq!(test.write_markers().producer, next);
    assert_eq!(test.reply(timely), Some(Ok(Partitions::new())));
    assert_eq!(test.coordinator.transactions()[&ID].partitions, [partition(2)].into());
}

#[test]
fn a_repeated_end_waits_for_the_markers_and_none_is_reversible() {
    for protocol in [V1, V2] {
        let (mut test, producer) = TestCoordinator::with_open_transaction();
        let next = test.producer(end(producer, Commit, protocol)).unwrap();
        assert_eq!(next, later(producer, (protocol == V2).into()));
        for is_marked in [false, true] {
            let repeat = test.send(end(producer, Commit, protocol));
            if is_marked {
                test.write_markers();
            }
            let records = test.log.len();
            test.pass(test.config.wait_max_ms);
            assert_eq!(test.reply(repeat), Some(if is_marked { Ok(next) } else { Err(ConcurrentTransactions) }));
            assert_eq!(test.producer(end(producer, Abort, protocol)), Err(InvalidTxnState));
            assert_eq!(test.producer(end(later(producer, 2), Commit, protocol)), Err(ProducerFenced));
            assert_eq!(test.log.len(), records);
        }
    }
}

#[test]
fn an_empty_transaction_can_only_be_aborted_and_only_in_the_newer_protocol() {
    let mut test = TestCoordinator::new();
    let producer = test.producer(init(None)).unwrap();
    for (outcome, protocol) in [(Commit, V1), (Abort, V1), (Commit, V2)] {
        assert_eq!(test.producer(end(producer, outcome, protocol)), Err(InvalidTxnState));
    }
    assert_eq!(test.producer(end(producer, Abort, V2)), Ok(later(producer, 1)));
    assert_eq!((test.phase(), test.orders.len()), (Phase::Complete(Abort), 0));
}

#[test]
fn a_successor_is_answered_once_the_open_transaction_is_aborted() {
    let (mut test, zombie) = TestCoordinator::with_open_transaction();
    assert_eq!(test.producer(init(None)), Err(ConcurrentTransactions));
    let token = test.send(init(None));
    assert_eq!(test.reply::<Producer>(token), None);
    let decision = test.write_markers();
    assert_eq!((decision.marker.outcome, decision.producer), (Abort, later(zombie, 1)));
    assert_eq!(test.reply(token), Some(Ok(later(zombie, 2))));

    test.ask::<Partitions>(add(later(zombie, 2), 0)).unwrap();
    assert_eq!(test.producer(init(Some(zombie))), Err(ProducerFenced));
    assert_eq!(test.phase(), Phase::Ongoing, "a zombie aborts nothing");
}

#[test]
fn an_init_that_names_its_epoch_can_be_retried_across_a_failover() {
    let mut test = TestCoordinator::new();
    let first = test.producer(init(None)).unwrap();
    assert_eq!(test.producer(init(Some(first))), Ok(later(first, 1)));
    test.fail_over();
    assert_eq!(test.producer(init(Some(first))), Ok(later(first, 1)));
    assert_eq!(test.producer(init(None)), Ok(later(first, 2)));
    assert_eq!(test.producer(init(Some(later(first, 1)))), Err(ProducerFenced));
}

#[test]
fn an_end_in_the_last_epoch_marks_with_the_old_id_and_hands_out_a_new_one() {
    let (mut test, old) = TestCoordinator::with_open_transaction_in(LAST_EPOCH);
    test.ids = 0..0;
    assert_eq!(test.producer(end(old, Commit, V2)), Err(CoordinatorLoadInProgress));
    test.ids = 7..9;
    let new = Producer::from_wire(7, 0);
    assert_eq!(test.producer(end(old, Commit, V2)), Ok(new));
    test.fail_over();
    assert_eq!(test.write_markers().producer, later(old, 1));
    assert_eq!(test.producer(end(old, Commit, V2)), Ok(new));
    assert_eq!(test.ask::<Partitions>(add(old, 0)), Err(InvalidProducerIdMapping));
    assert_eq!(test.ask(add(new, 0)), Ok(Partitions::new()));
}

#[test]
fn a_timeout_in_the_last_epoch_needs_no_new_id_and_its_epoch_is_never_handed_out() {
    let (mut test, old) = TestCoordinator::with_open_transaction_in(LAST_EPOCH);
    test.ids = 0..0;
    test.pass(TIMEOUT_MS as u64);
    test.write_markers();
    assert_eq!(test.producer(end(old, Abort, V2)), Err(ProducerFenced));
    assert_eq!(test.ask::<Partitions>(add(later(old, 1), 0)), Err(ProducerFenced));
    test.ids = 7..9;
    for _ in 0..2 {
        assert_eq!(test.producer(init(Some(old))), Ok(Producer::from_wire(7, 0)));
    }
}

#[test]
fn a_timeout_counts_from_the_start_through_failovers() {
    let (mut test, producer) = TestCoordinator::with_open_transaction();
    test.pass(6000);
    test.ask::<Partitions>(add(producer, 1)).unwrap();
    test.fail_over();
    test.pass(3999);
    assert_eq!(test.phase(), Phase::Ongoing);
    test.pass(1);
    assert_eq!(test.write_markers().marker, Marker { outcome: Abort, coordinator_epoch: 1 });
    assert_eq!(test.producer(end(producer, Commit, V1)), Err(ProducerFenced));
    assert_eq!(test.producer(init(Some(producer))), Ok(later(producer, 1)), "it may go on");
}

#[test]
fn a_jump_of_the_wall_clock_neither_hastens_nor_delays_a_timeout() {
    for jump_ms in [1 << 30, -1 << 30] {
        let (mut test, producer) = TestCoordinator::with_open_transaction();
        test.pass(6000);
        test.now.wall_ms += jump_ms;
        test.ask::<Partitions>(add(producer, 1)).unwrap();
        test.pass(3999);
        assert_eq!(test.phase(), Phase::Ongoing);
        test.pass(1);
        assert_eq!(test.phase(), Phase::Prepare(Abort));
    }
}

#[test]
fn a_coordinator_whose_clock_is_ahead_lets_producers_go_on() {
    let (mut test, producer) = TestCoordinator::with_open_transaction();
    let fail_over_far_ahead = |test: &mut TestCoordinator| {
        test.now.wall_ms += 1 << 30;
        test.fail_over();
        test.pass(9999);
    };
    fail_over_far_ahead(&mut test);
    test.producer(end(producer, Commit, V1)).unwrap();
    test.write_markers();
    fail_over_far_ahead(&mut test);
    test.ask::<Partitions>(add(producer, 0)).unwrap();
    fail_over_far_ahead(&mut test);
    test.pass(1);
    assert_eq!(test.phase(), Phase::Prepare(Abort), "one that has vanished still times out");
}

#[test]
fn markers_are_sent_until_they_are_written() {
    let (mut test, producer) = TestCoordinator::with_open_transaction();
    test.producer(end(producer, Commit, V1)).unwrap();
    for refusal in [NotLeaderOrFollower, UnknownTopicOrPartition, TransactionCoordinatorFenced].repeat(5) {
        let order = test.orders.pop().unwrap();
        test.report(&order, Err(refusal));
        test.pass(250);
    }
    let unanswered = test.orders.pop().unwrap();
    test.pass(MARKER_SILENCE_MS);
    assert_eq!(test.write_markers(), unanswered.decision);

    test.ask::<Partitions>(add(producer, 0)).unwrap();
    test.producer(end(producer, Commit, V1)).unwrap();
    test.report(&unanswered, Ok(()));
    assert_eq!(test.phase(), Phase::Prepare(Commit), "the late report was of the earlier transaction");
}

#[test]
fn idle_ids_expire_and_until_then_fill_only_their_share_of_memory() {
    let (mut test, producer) = TestCoordinator::with_open_transaction();
    let stranger = |number: usize| Request::Init { id: number.to_string().into(), timeout_ms: 1, held: None };
    let refusal = (0..2000).find_map(|number| test.producer(stranger(number)).err());
    assert_eq!(refusal, Some(CoordinatorNotAvailable));
    test.ask::<Partitions>(add(producer, 1)).unwrap();
    test.producer(end(producer, Commit, V1)).unwrap();
    test.pass(test.config.id_expiration_ms as u64);
    assert_eq!(test.coordinator.transactions().len(), 1, "a decided transaction never expires");
    test.write_markers();
    test.pass(test.config.id_expiration_ms as u64);
    test.fail_over();
    assert_eq!((test.coordinator.size_bytes(), test.coordinator.next_deadline()), (0, u64::MAX));
}

#[test]
fn only_ids_that_have_long_been_idle_expire_early_and_the_least_used_first() {
    let mut test = TestCoordinator::new();
    let named = |id: &'static str| Request::Init { id: id.into(), timeout_ms: 1, held: None };
    for id in ["used twice", "used twice", "used once"] {
        test.producer(named(id)).unwrap();
    }
    test.pass(test.config.max_timeout_ms as u64 - 1);
    assert_eq!(test.coordinator.stale_bytes(test.now), 0);
    test.producer(named("recent")).unwrap();
    test.pass(1);
    test.step(|coordinator, step| assert_eq!(coordinator.expire_stale(step), 1));
    assert_eq!(Vec::from_iter(test.coordinator.transactions().keys().map(|id| id.as_str())), ["recent", "used twice"]);
    test.pass(test.config.id_expiration_ms as u64);
    assert_eq!(test.coordinator.size_bytes(), 0);
}

#[test]
fn a_list_passes_every_filter() {
    let (mut test, _) = TestCoordinator::with_open_transaction();
    test.pass(50);
    let all = ListTransactionsRequest::default;
    let mut count =
        |request| test.ask::<Vec<Listed>>(Request::List(Filter::new(request).unwrap().0.into())).unwrap().len();
    assert_eq!([49, 50].map(|span_ms| count(all().with_duration_filter(span_ms))), [1, 0]);
    assert_eq!([100, 101].map(|id| count(all().with_producer_id_filters(vec![id.into()]))), [1, 0]);
    assert_eq!(["Ongoing", "Dead"].map(|state| count(all().with_state_filters(vec![state.into()]))), [1, 0]);
    assert_eq!(["o.*", "o"].map(|text| count(all().with_transactional_id_pattern(Some(text.into())))), [1, 0]);
}
