//! Producers that retry as Kafka's do, and `read_committed` consumers. They tell the ledger what they were told.

use std::collections::{BTreeMap, BTreeSet};

use kafka_protocol::ResponseError::*;
use kafka_protocol::protocol::StrBytes;
use ringway::record::Outcome;
use ringway::transaction::{Claim, Producer, Protocol, Request};
use ringway::types::ProducerId;

use crate::bugs::Bug;
use crate::checks::{Fate, Ledger};
use crate::log::{Content, Entry, offset};
use crate::network::{Answer, Call, Event, NODES_MAX, Network, Party, Reply, Ticket, party_of};
use crate::world::{DATA_PARTITIONS, STATE_PARTITION, World, name_of, state_of};

const IN_FLIGHT_MAX: u64 = 5;
const REQUEST_TIMEOUT_MS: u64 = 400;
const RETRY_MS: u64 = 80;
const TRANSACTION_TIMEOUT_MS: i32 = 2000;
/// Between two looks of a producer at its timers.
const WAKE_MS: u64 = 40;

pub struct Clients {
    /// One for each data partition, and then the transactional ones.
    producers: Vec<Client>,
    /// How far the consumer of each data partition has read.
    pub positions: [usize; DATA_PARTITIONS],
    pub is_winding_down: bool,
}

struct Client {
    kind: Kind,
    /// The requests that have no answer yet, by id: when each is sent again, its partition, and itself.
    pending: BTreeMap<u64, (u64, usize, Call)>,
    idle_until_ms: u64,
    is_done: bool,
}

enum Kind {
    Idempotent { partition: usize, count: u64 },
    Transactional(Session),
}

struct Session {
    id: StrBytes,
    protocol: Protocol,
    /// Whether it commits once more when the faults stop. Otherwise it vanishes, and leaves what it has open.
    stays: bool,
    producer: Option<Producer>,
    sequences: [i32; DATA_PARTITIONS],
    /// The open transaction's number, and the partitions that it has yet to write to.
    open: Option<(usize, Vec<usize>)>,
    is_added: bool,
    /// Whether a write of this epoch was given up, and may still arrive.
    has_stray: bool,
}

impl Clients {
    pub fn new(random: &mut fastrand::Rng) -> Self {
        let idempotent = (0..DATA_PARTITIONS).map(|partition| Kind::Idempotent { partition, count: 0 });
        let transactional = [("older", Protocol::V1), ("newer", Protocol::V2)].map(|(id, protocol)| {
            let (producer, sequences, open, is_added, has_stray) = Default::default();
            let stays = random.bool();
            let id = id.into();
            Kind::Transactional(Session { id, protocol, stays, producer, sequences, open, is_added, has_stray })
        });
        let client = |kind| Client { kind, pending: BTreeMap::new(), idle_until_ms: 0, is_done: false };
        let producers = idempotent.chain(transactional).map(client).collect();
        Self { producers, positions: [0; DATA_PARTITIONS], is_winding_down: false }
    }

    pub fn start(&self, network: &mut Network) {
        (0..self.producers.len()).for_each(|place| network.after(0, NODES_MAX + place, Event::Wake));
    }

    pub fn busy(&self) -> Option<Party> {
        self.producers.iter().position(|client| !client.is_done).map(|place| NODES_MAX + place)
    }

    /// In the older protocol nothing tells a late EndTxn from one for the next transaction of the same epoch, which is
    /// why KIP-890 made the newer. Such a copy is the one thing that is never delivered.
    pub fn is_beyond_protocol(&self, event: &Event) -> bool {
        let Event::Replica(_, Call::Coordinate(ticket, Request::End { producer, protocol: Protocol::V1, .. })) = event
        else {
            return false;
        };
        let Client { kind, pending, .. } = &self.producers[ticket.party - NODES_MAX];
        let has_next = |session: &Session| session.producer == Some(*producer) && session.open.is_some();
        matches!(kind, Kind::Transactional(session) if has_next(session)) && !pending.contains_key(&ticket.id)
    }
}

impl Client {
    fn on_answer(&mut self, network: &mut Network, ledger: &mut Ledger, id: u64, reply: Reply) {
        let Some((resend_ms, partition, call)) = self.pending.get_mut(&id) else { return };
        if let (Call::Produce(.., entry), Ok(Answer::Appended(base_offset))) = (&*call, reply) {
            ledger.on_acknowledged(*partition, base_offset, entry);
        }
        match (&mut self.kind, reply) {
            (
                Kind::Transactional(session),
                Err(
                    ProducerFenced
                    | InvalidProducerEpoch
                    | InvalidTxnState
                    | TransactionAbortable
                    | InvalidProducerIdMapping,
                ),
            ) => (session.producer, session.open) = (None, None),
            (_, Err(_)) => return *resend_ms = (*resend_ms).min(network.now_ms + RETRY_MS),
            (Kind::Idempotent { .. }, Ok(_)) => {}
            (Kind::Transactional(session), Ok(answer)) => session.on_success(ledger, call, answer),
        }
        self.pending.remove(&id);
    }

    /// Makes the next request, if it is time for one.
    fn advance(&mut self, network: &mut Network, ledger: &mut Ledger, party: Party, is_winding_down: bool) {
        let ticket = Ticket { party, partition: 0, id: network.new_id() };
        let next = match &mut self.kind {
            Kind::Idempotent { .. } if is_winding_down => return self.is_done = self.pending.is_empty(),
            Kind::Transactional(session) if is_winding_down && !session.stays => {
                self.pending.clear();
                return self.is_done = true;
            }
            _ if network.now_ms < self.idle_until_ms => return,
            Kind::Idempotent { partition, count } => {
                // A leader lets an unknown producer start anywhere, so only a connection's order protects the first.
                if let Some((.., Call::Produce(.., oldest))) = self.pending.values().next()
                    && let Content::Numbered(oldest) = oldest.content
                    && (oldest == 0 || *count - oldest == IN_FLIGHT_MAX)
                {
                    return;
                }
                let producer = Producer { id: ProducerId(*partition as i64), epoch: 0 };
                let entry = Entry::new(Some((producer, *count as i32)), Content::Numbered(*count));
                *count += 1;
                self.idle_until_ms = network.now_ms + network.random.u64(..150);
                (*partition, Call::Produce(ticket, None, entry))
            }
            Kind::Transactional(session) => {
                if !self.pending.is_empty() && (is_winding_down || !network.chance(20)) {
                    return;
                }
                let is_impatient = !self.pending.is_empty();
                if let Some((_, (_, partition, call))) = self.pending.pop_first()
                    && let Some(leader) = state_of(&ledger.image, partition).and_then(|state| state.leader)
                {
                    network.send_late(party, party_of(leader), Event::Replica(partition, call));
                }
                session.next(network, ledger, ticket, is_impatient, is_winding_down)
            }
        };
        self.pending.insert(ticket.id, (0, next.0, next.1));
        if !is_winding_down && network.chance(20) {
            self.idle_until_ms = network.now_ms + network.random.u64(..3000);
        }
    }
}

impl Session {
    /// An impatient client gives up on its last request, a copy of which arrives later.
    fn next(
        &mut self,
        network: &mut Network,
        ledger: &mut Ledger,
        ticket: Ticket,
        is_impatient: bool,
        must_commit: bool,
    ) -> (usize, Call) {
        let (id, protocol) = (self.id.clone(), self.protocol);
        let coordinate = |request| (STATE_PARTITION, Call::Coordinate(ticket, request));
        let is_undecided =
            self.open.as_ref().is_some_and(|(number, _)| ledger.transactions[*number].fate == Fate::Open);
        // Only a new epoch fences the write that was given up. In the newer protocol the abort brings one, and in the
        // older the client asks for it after the abort.
        self.has_stray |= is_impatient && protocol == Protocol::V1;
        if (is_impatient && !is_undecided) || (self.has_stray && self.open.is_none()) {
            (self.producer, self.open, self.has_stray) = (None, None, false);
        }
        let Some(producer) = self.producer else {
            return coordinate(Request::Init { id, timeout_ms: TRANSACTION_TIMEOUT_MS, held: None });
        };
        let (number, unwritten) = self.open.get_or_insert_with(|| {
            let writes: Vec<_> =
                (0..network.random.usize(1..=3)).map(|_| network.random.usize(..DATA_PARTITIONS)).collect();
            self.is_added = protocol == Protocol::V2;
            (ledger.begin(writes.len()), writes)
        });
        if !std::mem::replace(&mut self.is_added, true) {
            let partitions = unwritten.iter().map(|partition| name_of(*partition)).collect();
            return coordinate(Request::Add { id, producer, partitions, protocol });
        }
        if let Some(partition) = unwritten.pop().filter(|_| !is_impatient) {
            let entry = Entry::new(Some((producer, self.sequences[partition])), Content::Transactional(*number));
            self.sequences[partition] += 1;
            return (partition, Call::Produce(ticket, Some(Claim { id, producer, protocol }), entry));
        }
        let outcome = Outcome::from_wire(!is_impatient && (must_commit || network.chance(700)));
        ledger.transactions[*number].fate = if outcome == Outcome::Commit { Fate::InDoubt } else { Fate::Aborted };
        coordinate(Request::End { id, producer, outcome, protocol })
    }

    fn on_success(&mut self, ledger: &mut Ledger, call: &Call, answer: Answer) {
        let Answer::Producer(producer) = answer else { return };
        if let (Call::Coordinate(_, Request::End { outcome: Outcome::Commit, .. }), Some((number, _))) =
            (call, &self.open)
        {
            ledger.transactions[*number].fate = Fate::Committed;
            ledger.count(if self.protocol == Protocol::V1 {
                "commits in the older protocol"
            } else {
                "commits in the newer protocol"
            });
        }
        self.open = None;
        if self.producer.replace(producer) != Some(producer) {
            self.sequences = [0; DATA_PARTITIONS];
        }
    }
}

impl World {
    pub fn on_client_event(&mut self, party: Party, event: Event) {
        let Self { network, ledger, nodes, clients: Clients { producers, is_winding_down, .. }, .. } = self;
        let client = &mut producers[party - NODES_MAX];
        match event {
            _ if client.is_done => return,
            Event::Answer(id, reply) => {
                let is_commit =
                    |call: &Call| matches!(call, Call::Coordinate(_, Request::End { outcome: Outcome::Commit, .. }));
                let has_committed = reply.is_ok() && client.pending.get(&id).is_some_and(|(.., call)| is_commit(call));
                client.on_answer(network, ledger, id, reply);
                if has_committed {
                    // It goes on at its next wake.
                    return client.is_done = *is_winding_down;
                }
            }
            _ => network.after(WAKE_MS, party, Event::Wake),
        }
        client.advance(network, ledger, party, *is_winding_down);
        for (resend_ms, partition, call) in client.pending.values_mut() {
            if *resend_ms <= network.now_ms {
                // Any node may be asked for the leader, and may be out of date.
                let guide = nodes[network.random.usize(..nodes.len())].quorum.as_ref();
                if let Some(leader) = guide.and_then(|quorum| state_of(quorum.image(), *partition)?.leader) {
                    *resend_ms = network.now_ms + REQUEST_TIMEOUT_MS;
                    network.send(party, party_of(leader), Event::Replica(*partition, call.clone()));
                }
            }
        }
    }

    /// Each consumer reads from some replica, and drops aborted records as a client does: by the list that it is sent.
    pub fn consume(&mut self) {
        for (partition, position) in self.clients.positions.iter_mut().enumerate() {
            let node = &self.nodes[self.network.random.usize(..self.nodes.len())];
            let Some(replica) = node.replicas.get(&partition).filter(|_| node.broker_epoch.is_some()) else { continue };
            let log = &replica.log;
            let end =
                if self.bug == Some(Bug::ReadsPastStableOffset) { log.high_watermark } else { log.stable_offset() };
            if end <= *position {
                continue;
            }
            let (_, aborts) = log.outcomes.aborted(&(offset(*position)..offset(end)));
            let mut aborts: Vec<_> = aborts.iter().map(|span| (span.first_offset, span.producer)).collect();
            let mut aborting = BTreeSet::new();
            for Entry { header, content } in &log.entries[std::mem::replace(position, end)..end] {
                aborting.extend(aborts.extract_if(.., |(first, _)| *first <= header.base_offset()).map(|(_, id)| id));
                let producer = header.producer_id().expect("every client is idempotent");
                match content {
                    Content::Marker(marker) if marker.outcome == Outcome::Abort => drop(aborting.remove(&producer)),
                    Content::Transactional(number) if !aborting.contains(&producer) => self.ledger.on_read(*number),
                    _ => {}
                }
            }
        }
    }
}
