//! The clock, the seed and the queue of events, which are all that joins the nodes and the clients.

use std::collections::BTreeMap;

use kafka_protocol::ResponseError;
use ringway::quorum::Input;
use ringway::replica::follower::{FetchPosition, FetchReply};
use ringway::replica::leader::Proposal;
use ringway::transaction::{Claim, Decision, Producer, Request};
use ringway::types::{BrokerEpoch, LeaderEpoch, NodeId, Now, Offset};

use crate::log::Entry;

/// A node's id, or from [`NODES_MAX`] on, a client.
pub type Party = usize;
pub const NODES_MAX: usize = 5;
/// The longest that a message is held up.
const DELAY_MAX_MS: u64 = 2000;

#[derive(Clone, Debug)]
pub enum Event {
    Quorum(Input),
    /// The oldest write to the metadata log is on disk.
    Flushed,
    /// The broker has read its logs.
    Recovered(BrokerEpoch),
    Propose(usize, Proposal),
    Replica(usize, Call),
    /// To a client.
    Answer(u64, Reply),
    /// A client's timer.
    Wake,
}

/// What happens to one replica.
#[derive(Clone, Debug)]
pub enum Call {
    Written,
    /// The pause after the fetch with this id is over.
    Refetch(u64),
    /// The coordinator's timer.
    Alarm,
    Fetch(Ticket, BrokerEpoch, FetchPosition),
    Fetched(u64, Result<(FetchReply, Vec<Entry>), ResponseError>),
    Produce(Ticket, Option<Claim>, Entry),
    Mark(Ticket, LeaderEpoch, Decision),
    Coordinate(Ticket, Request),
    Answer(u64, Reply),
}

pub type Reply = Result<Answer, ResponseError>;

#[derive(Clone, Copy, Debug)]
pub enum Answer {
    Appended(Offset),
    Producer(Producer),
    Done,
}

/// The way back for a reply. `partition` names the replica that asked, if a node did.
#[derive(Clone, Copy, Debug)]
pub struct Ticket {
    pub party: Party,
    pub partition: usize,
    pub id: u64,
}

/// Control and data use different connections, so one may fail without the other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Plane {
    Control,
    Data,
}

#[derive(Debug)]
pub struct Envelope {
    pub from: Party,
    pub to: Party,
    /// The run of the receiver that it is meant for.
    pub run: u32,
    pub event: Event,
}

/// The chances, in a thousand, of what may befall a message.
#[derive(Clone, Copy, Debug, Default)]
pub struct Weather {
    pub dropped: u32,
    pub delayed: u32,
    pub repeated: u32,
}

pub struct Network {
    pub random: fastrand::Rng,
    pub now_ms: u64,
    pub weather: Weather,
    /// Until when nothing gets from the first party to the second.
    pub cuts: BTreeMap<(Party, Party, Plane), u64>,
    /// Rises whenever a node starts or ends, which voids all that was on its way there.
    pub runs: [u32; NODES_MAX],
    /// When the last message that was held up arrives.
    pub stragglers_until_ms: u64,
    /// By time, and then by order of posting.
    queue: BTreeMap<(u64, u64), Box<Envelope>>,
    last_id: u64,
}

impl Network {
    pub fn new(seed: u64) -> Self {
        let (weather, cuts, runs, queue) = Default::default();
        let random = fastrand::Rng::with_seed(seed);
        Self { random, now_ms: 0, weather, cuts, runs, stragglers_until_ms: 0, queue, last_id: 0 }
    }

    pub fn now(&self) -> Now {
        Now { monotonic_ms: self.now_ms, wall_ms: 1_800_000_000_000 + self.now_ms.cast_signed() }
    }

    pub fn new_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    pub fn chance(&mut self, per_thousand: u32) -> bool {
        self.random.u32(..1000) < per_thousand
    }

    /// A time that is short, unless the weather holds things up.
    pub fn latency_ms(&mut self) -> u64 {
        if !self.chance(self.weather.delayed) {
            return self.random.u64(1..=8);
        }
        let longest_ms = DELAY_MAX_MS >> self.random.u32(..5);
        let delay_ms = self.random.u64(..longest_ms);
        self.stragglers_until_ms = self.stragglers_until_ms.max(self.now_ms + delay_ms);
        delay_ms
    }

    /// Sets a timer, which only the end of the party's run cancels.
    pub fn after(&mut self, delay_ms: u64, party: Party, event: Event) {
        self.post(delay_ms, party, party, event);
    }

    pub fn send(&mut self, from: Party, to: Party, event: Event) {
        let plane = if matches!(event, Event::Quorum(_)) { Plane::Control } else { Plane::Data };
        let is_cut = self.cuts.get(&(from, to, plane)).is_some_and(|until_ms| self.now_ms < *until_ms);
        if is_cut || self.chance(self.weather.dropped) {
            return;
        }
        let is_retried = matches!(event, Event::Replica(_, Call::Produce(..) | Call::Mark(..) | Call::Coordinate(..)));
        if is_retried && self.chance(self.weather.repeated) {
            self.send_late(from, to, event.clone());
        }
        let latency_ms = self.latency_ms();
        self.post(latency_ms, from, to, event);
    }

    pub fn send_late(&mut self, from: Party, to: Party, event: Event) {
        let delay_ms = self.random.u64(..DELAY_MAX_MS / 4);
        self.stragglers_until_ms = self.stragglers_until_ms.max(self.now_ms + delay_ms);
        self.post(delay_ms, from, to, event);
    }

    pub fn answer(&mut self, from: Party, Ticket { party, partition, id }: Ticket, reply: Reply) {
        let is_node = party < NODES_MAX;
        let event = if is_node { Event::Replica(partition, Call::Answer(id, reply)) } else { Event::Answer(id, reply) };
        self.send(from, party, event);
    }

    /// Moves the clock to the next event, or to `limit_ms` if there is none before.
    pub fn next_before(&mut self, limit_ms: u64) -> Option<Box<Envelope>> {
        while let Some(first) = self.queue.first_entry().filter(|first| first.key().0 < limit_ms) {
            let ((due_ms, _), envelope) = first.remove_entry();
            if envelope.run == self.run_of(envelope.to) {
                self.now_ms = due_ms;
                return Some(envelope);
            }
        }
        self.now_ms = limit_ms;
        None
    }

    pub fn deliver_at(&mut self, due_ms: u64, envelope: Box<Envelope>) {
        let order = self.new_id();
        self.queue.insert((due_ms, order), envelope);
    }

    fn post(&mut self, delay_ms: u64, from: Party, to: Party, event: Event) {
        self.deliver_at(self.now_ms + delay_ms, Box::new(Envelope { from, to, run: self.run_of(to), event }));
    }

    fn run_of(&self, party: Party) -> u32 {
        self.runs.get(party).copied().unwrap_or(0)
    }
}

pub fn node_id(party: Party) -> NodeId {
    NodeId(party as i32)
}

pub fn party_of(node: NodeId) -> Party {
    node.0 as Party
}
