//! A coordinator and partition leaders on a virtual clock.

mod chaos;
mod coordinator;
mod gate;

use std::collections::BTreeMap;
use std::sync::Arc;

use kafka_protocol::ResponseError;

use super::record::Phase;
use super::*;
use crate::config::{BrokerConfig, TransactionConfig};
use crate::group::Token;
use crate::record::{BatchBuilder, BatchHeader, Codec, Marker, Outcome};
use crate::replica::producers::{Admission, Producers};
use crate::types::{LeaderEpoch, Now, Offset, ProducerId};

const ID: Text = Text::from_static_str("orders");
const TIMEOUT_MS: i32 = 10_000;

fn partition(index: i32) -> TopicPartition {
    ("topic".into(), index)
}

/// A coordinator whose appends commit at once.
struct TestCoordinator {
    coordinator: Coordinator,
    config: Arc<TransactionConfig>,
    epoch: LeaderEpoch,
    now: Now,
    ids: std::ops::Range<i64>,
    /// Keys and values.
    log: Vec<(Vec<u8>, Vec<u8>)>,
    replies: BTreeMap<Token, Result<Response, ResponseError>>,
    orders: Vec<MarkerOrder>,
    tokens: usize,
}

impl TestCoordinator {
    fn new() -> Self {
        let config = BrokerConfig::from_pairs(&[("ringway.transaction.memory.bytes", "1048576")]).unwrap().transactions;
        Self {
            coordinator: Coordinator::new(config.clone(), LeaderEpoch(0), Offset(0)),
            config,
            epoch: LeaderEpoch(0),
            now: Now { monotonic_ms: 0, wall_ms: 1_800_000_000_000 },
            ids: 100..i64::MAX,
            log: Vec::new(),
            replies: BTreeMap::new(),
            orders: Vec::new(),
            tokens: 0,
        }
    }

    fn step(&mut self, call: impl FnOnce(&mut Coordinator, &mut Step)) {
        let (mut effects, new_producer_id) = (Effects::default(), &mut || self.ids.next().map(ProducerId));
        let room_bytes = self.config.memory_bytes.saturating_sub(self.coordinator.size_bytes());
        call(&mut self.coordinator, &mut Step { now: self.now, new_producer_id, room_bytes, effects: &mut effects });
        for record in effects.records {
            let (mut key, mut value) = Default::default();
            record.encode(&mut key, &mut value);
            self.log.push((key, value));
        }
        for (token, reply) in effects.replies {
            assert!(self.replies.insert(token, reply.map_err(|error| error.kind)).is_none(), "one reply each");
        }
        self.orders.extend(effects.markers);
    }

    /// Loads the log into a new coordinator, which must come to the same state.
    fn fail_over(&mut self) {
        self.epoch.0 += 1;
        let mut loaded = Coordinator::new(self.config.clone(), self.epoch, Offset(self.log.len() as i64));
        for (key, value) in &self.log {
            loaded.apply(Record::decode(key, Some(&value[..]).filter(|value| !value.is_empty())).unwrap().unwrap());
        }
        assert_eq!(loaded.transactions(), self.coordinator.transactions());
        assert_eq!(loaded.size_bytes(), self.coordinator.size_bytes());
        self.coordinator = loaded;
        self.step(Coordinator::start);
    }

    fn pass(&mut self, span_ms: u64) {
        self.now = Now { monotonic_ms: self.now.monotonic_ms + span_ms, wall_ms: self.now.wall_ms + span_ms as i64 };
        while self.coordinator.next_deadline() <= self.now.monotonic_ms {
            self.step(Coordinator::tick);
        }
    }

    fn send(&mut self, request: Request) -> Token {
        self.tokens += 1;
        let token = Token(self.tokens);
        self.step(|coordinator, step| coordinator.handle(step, token, request));
        token
    }

    fn reply<T: TryFrom<Response, Error = ()>>(&mut self, token: Token) -> Option<Result<T, ResponseError>> {
        self.replies.remove(&token).map(|reply| reply.map(|response| response.try_into().unwrap()))
    }

    fn ask<T: TryFrom<Response, Error = ()>>(&mut self, request: Request) -> Result<T, ResponseError> {
        let token = self.send(request);
        self.reply(token).expect("it is answered at once")
    }

    fn report(&mut self, order: &MarkerOrder, result: Result<(), ResponseError>) {
        let results = order.partitions.iter().map(|partition| (partition.clone(), result));
        self.step(|coordinator, step| coordinator.on_marked(step, &order.id, &order.decision, results));
    }

    fn write_markers(&mut self) -> Decision {
        let order = self.orders.pop().expect("markers are due");
        self.report(&order, Ok(()));
        order.decision
    }

    fn phase(&self) -> Phase {
        self.coordinator.transactions()[&ID].phase
    }
}

fn init(held: Option<Producer>) -> Request {
    Request::Init { id: ID, timeout_ms: TIMEOUT_MS, held }
}

fn add(producer: Producer, index: i32) -> Request {
    Request::Add { id: ID, producer, partitions: vec![partition(index)], protocol: Protocol::V1 }
}

fn end(producer: Producer, outcome: Outcome, protocol: Protocol) -> Request {
    Request::End { id: ID, producer, outcome, protocol }
}

/// A write: its producer, its sequence and a value.
type Write = (Producer, i32, u64);

#[derive(Debug, PartialEq)]
enum Entry {
    Data(u64),
    Marker(Outcome),
}

/// A leader with a gate, whose log takes one offset for each entry.
#[derive(Default)]
struct TestLeader {
    gate: Gate<Write>,
    producers: Producers,
    log: Vec<Entry>,
    asks: Vec<Claim>,
    answers: Vec<(u64, Result<(), ResponseError>)>,
}

impl TestLeader {
    fn produce(&mut self, protocol: Protocol, write @ (producer, sequence, _): Write) {
        let next = self.gate.admit(0, &self.producers, Claim { id: ID, producer, protocol }, Some(sequence), write);
        self.drive(producer.id, next);
    }

    fn answer(&mut self, id: ProducerId, answer: Result<(), ResponseError>) {
        self.gate.on_answer(id, answer);
        self.drive(id, None);
    }

    fn drive(&mut self, id: ProducerId, mut first: Option<Next<Write>>) {
        while let Some(next) = first.take().or_else(|| self.gate.next(&self.producers, id)) {
            match next {
                Next::Ask(claim) => self.asks.push(claim),
                Next::Refuse((.., value), error) => self.answers.push((value, Err(error.kind))),
                Next::Append((producer, sequence, value)) => {
                    let mut builder = BatchBuilder::new(Codec::None).producer(id, producer.epoch, sequence);
                    builder.push(0, None, None, &[]);
                    let appended = self.append(&builder.transactional().finish_checked().header, Entry::Data(value));
                    self.answers.push((value, appended));
                }
            }
        }
    }

    fn mark(&mut self, decision: &Decision) -> Result<(), ResponseError> {
        let Decision { producer, marker, .. } = *decision;
        if self.gate.marked_until(decision).is_none() {
            let header = marker.to_batch(producer.id, producer.epoch, 0).header;
            self.producers.check_marker(producer.id, marker).map_err(|error| error.kind)?;
            self.append(&header, Entry::Marker(marker.outcome))?;
            self.producers.end(&header, marker);
            self.gate.on_marker(0, decision, Offset(self.log.len() as i64));
        }
        Ok(())
    }

    fn append(&mut self, header: &BatchHeader, entry: Entry) -> Result<(), ResponseError> {
        if self.producers.check(header).map_err(|error| error.kind)? == Admission::New {
            self.producers.record(header, Offset(self.log.len() as i64), 0);
            self.log.push(entry);
        }
        Ok(())
    }
}
