//! One producer, three partitions and a coordinator that fails over, on a network that delays, repeats and loses.

use std::collections::BTreeSet;

use super::*;

const PARTITIONS: usize = 3;

#[derive(Clone)]
enum Message {
    Produce(usize, Write),
    Request(Request),
    Ask(usize, Claim),
    Answer(usize, ProducerId, Result<(), ResponseError>),
    Mark(usize, MarkerOrder),
    Marked(usize, MarkerOrder, Result<(), ResponseError>),
}

struct World {
    random: fastrand::Rng,
    protocol: Protocol,
    coordinator: TestCoordinator,
    leaders: [TestLeader; PARTITIONS],
    network: Vec<Message>,
    /// The leaders that wait for the coordinator.
    asking: BTreeMap<Token, (usize, ProducerId)>,
}

impl World {
    fn step(&mut self) {
        match self.random.usize(..400) {
            0 => {
                self.coordinator.fail_over();
                let dropped = std::mem::take(&mut self.asking).into_values();
                self.network
                    .extend(dropped.map(|(at, id)| Message::Answer(at, id, Err(ResponseError::NotCoordinator))));
            }
            1..60 => self.coordinator.pass(self.random.u64(..200)),
            _ if self.network.is_empty() => self.coordinator.pass(100),
            _ => {
                let message = self.network.swap_remove(self.random.usize(..self.network.len()));
                // A leader gets exactly one answer to a question. Anything else may come never or twice.
                match (&message, self.random.usize(..10)) {
                    (Message::Ask(..) | Message::Answer(..), _) | (_, 3..) => self.deliver(message),
                    (_, 0) => {}
                    _ => {
                        self.network.push(message.clone());
                        self.deliver(message);
                    }
                }
            }
        }
        for order in self.coordinator.orders.drain(..) {
            self.network.extend(order.partitions.iter().map(|(_, at)| Message::Mark(*at as usize, order.clone())));
        }
        for (token, (at, id)) in self.asking.clone() {
            if let Some(reply) = self.coordinator.reply::<Partitions>(token) {
                self.asking.remove(&token);
                let all_in = |missing: Partitions| missing.is_empty().then_some(());
                let answer = reply.and_then(|missing| all_in(missing).ok_or(ResponseError::TransactionAbortable));
                self.network.push(Message::Answer(at, id, answer));
            }
        }
        for (at, leader) in self.leaders.iter_mut().enumerate() {
            self.network.extend(leader.asks.drain(..).map(|claim| Message::Ask(at, claim)));
        }
    }

    fn deliver(&mut self, message: Message) {
        match message {
            Message::Produce(at, write) => self.leaders[at].produce(self.protocol, write),
            Message::Request(request) => drop(self.coordinator.send(request)),
            Message::Ask(at, Claim { id, producer, protocol }) => {
                let partitions = vec![partition(at as i32)];
                let token = self.coordinator.send(match protocol {
                    Protocol::V1 => Request::Verify { id, producer, partitions },
                    Protocol::V2 => Request::Add { id, producer, partitions, protocol },
                });
                self.asking.insert(token, (at, producer.id));
            }
            Message::Answer(at, id, answer) => self.leaders[at].answer(id, answer),
            Message::Mark(at, order) => {
                let result = self.leaders[at].mark(&order.decision);
                self.network.push(Message::Marked(at, order, result));
            }
            Message::Marked(at, order, result) => {
                self.coordinator.report(&MarkerOrder { partitions: [partition(at as i32)].into(), ..order }, result);
            }
        }
    }

    /// Retries as a client does. Only the newer protocol is proof against late copies of its requests.
    fn ask<T: TryFrom<Response, Error = ()>>(&mut self, request: &Request) -> Result<T, ResponseError> {
        if self.protocol == Protocol::V2 && matches!(request, Request::End { .. }) {
            self.network.push(Message::Request(request.clone()));
        }
        loop {
            let (token, epoch) = (self.coordinator.send(request.clone()), self.coordinator.epoch);
            while self.coordinator.epoch == epoch {
                match self.coordinator.reply(token) {
                    Some(Err(ResponseError::ConcurrentTransactions)) => break,
                    Some(reply) => return reply,
                    None => self.step(),
                }
            }
        }
    }

    fn write(&mut self, at: usize, write @ (producer, _, value): Write) -> Result<(), ResponseError> {
        if self.protocol == Protocol::V1 {
            self.ask::<Partitions>(&add(producer, at as i32))?;
        }
        for _ in 0..10 {
            self.network.push(Message::Produce(at, write));
            (0..10).for_each(|_| self.step());
            if self.leaders[at].answers.contains(&(value, Ok(()))) {
                return Ok(());
            }
        }
        Err(ResponseError::RequestTimedOut)
    }
}

#[test]
fn exactly_the_acknowledged_commits_are_read_and_nothing_stays_open() {
    for seed in 0..200 {
        let mut world = World {
            random: fastrand::Rng::with_seed(seed),
            protocol: if seed % 2 == 0 { Protocol::V1 } else { Protocol::V2 },
            coordinator: TestCoordinator::new(),
            leaders: Default::default(),
            network: Vec::new(),
            asking: BTreeMap::new(),
        };
        let mut producer: Producer = world.ask(&init(None)).unwrap();
        let (mut sequence, mut committed) = (0, BTreeSet::new());
        for value in 0..30 {
            let written = (0..PARTITIONS).try_for_each(|at| world.write(at, (producer, sequence, value)));
            let outcome = Outcome::from_wire(world.random.bool());
            let ended = written.and_then(|()| world.ask(&end(producer, outcome, world.protocol)));
            if ended.is_ok() && outcome == Outcome::Commit {
                committed.insert(value);
            }
            let next = ended.or_else(|_| world.ask(&init(None))).unwrap();
            (producer, sequence) = (next, if next == producer { sequence + 1 } else { 0 });
        }
        (0..2000).for_each(|_| world.step());

        assert!(!committed.is_empty(), "seed {seed}");
        for leader in &world.leaders {
            assert_eq!(leader.producers.first_open(), None, "seed {seed}");
            let transactions = leader.log.split_inclusive(|entry| matches!(entry, Entry::Marker(_)));
            let read = transactions.filter_map(|entries| entries.strip_suffix(&[Entry::Marker(Outcome::Commit)]));
            let expected: Vec<_> = committed.iter().copied().map(Entry::Data).collect();
            assert!(read.flatten().eq(&expected), "seed {seed}");
        }
    }
}
