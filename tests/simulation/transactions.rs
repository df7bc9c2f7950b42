//! Drives a leader's `Gate` and the `Coordinator`, as `shard::transactions` and `shard::coordinators` do.

use std::collections::{BTreeMap, VecDeque};

use kafka_protocol::ResponseError::{self, *};
use kafka_protocol::protocol::StrBytes;
use ringway::group::Token;
use ringway::transaction::*;
use ringway::types::{LeaderEpoch, Offset, ProducerId};

use crate::bugs::Bug;
use crate::log::{Content, Entry};
use crate::network::{Answer, Call, Event, Reply, Ticket, party_of};
use crate::replica::{Context, Replica, Role};
use crate::world::{STATE_PARTITION, name_of, state_of};

/// How long a gate waits for the coordinator.
const ANSWER_TIMEOUT_MS: u64 = 1000;

/// All of it lasts for one leader epoch.
#[derive(Default)]
pub struct Transactions {
    gate: Gate<(Ticket, Entry)>,
    /// The gate's open questions, by the ids of their tickets.
    questions: BTreeMap<u64, ProducerId>,
    coordinator: Option<Coordinator>,
    askers: Vec<Ticket>,
    /// Each with the high watermark that releases it.
    outbox: VecDeque<(usize, Mail)>,
    /// The markers under way, by the ids of their tickets.
    marks: BTreeMap<u64, (StrBytes, Decision, TopicPartition)>,
    alarm_ms: Option<u64>,
}

enum Mail {
    Reply(Ticket, Reply),
    Markers(MarkerOrder),
}

impl Replica {
    pub fn admit(&mut self, context: &mut Context, ticket: Ticket, claim: Claim, entry: Entry) {
        if !matches!(self.role, Role::Leader(_)) {
            return context.network.answer(context.node, ticket, Err(NotLeaderOrFollower));
        }
        let (id, sequence, now_ms) = (claim.producer.id, Some(entry.header.base_sequence()), context.network.now_ms);
        let next = self.transactions.gate.admit(now_ms, &self.log.producers, claim, sequence, (ticket, entry));
        self.work_gate(context, id, next);
    }

    fn work_gate(&mut self, context: &mut Context, id: ProducerId, mut first: Option<Next<(Ticket, Entry)>>) {
        while let Some(next) = first.take().or_else(|| self.transactions.gate.next(&self.log.producers, id)) {
            match next {
                Next::Append((ticket, entry)) => self.produce(context, ticket, entry),
                Next::Refuse((ticket, _), error) => context.network.answer(context.node, ticket, Err(error.kind)),
                Next::Ask(claim) => self.inquire(context, claim),
            }
        }
    }

    fn inquire(&mut self, context: &mut Context, Claim { id, producer, protocol }: Claim) {
        let (ticket, partitions) = (self.ticket(context), vec![name_of(self.partition)]);
        self.transactions.questions.insert(ticket.id, producer.id);
        let request = match protocol {
            Protocol::V1 => Request::Verify { id, producer, partitions },
            Protocol::V2 => Request::Add { id, producer, partitions, protocol },
        };
        let (wait_ms, reply) = match state_of(context.image, STATE_PARTITION).and_then(|state| state.leader) {
            _ if context.bug == Some(Bug::SkipsVerification) && protocol == Protocol::V1 => (0, Ok(Answer::Done)),
            Some(leader) => {
                let event = Event::Replica(STATE_PARTITION, Call::Coordinate(ticket, request));
                context.network.send(context.node, party_of(leader), event);
                (ANSWER_TIMEOUT_MS, Err(NetworkException))
            }
            None => (0, Err(CoordinatorNotAvailable)),
        };
        context.network.after(wait_ms, context.node, Event::Replica(self.partition, Call::Answer(ticket.id, reply)));
    }

    /// Takes in the coordinator's answer to the gate, or a leader's answer to a marker.
    pub fn on_answer(&mut self, context: &mut Context, ticket_id: u64, reply: Reply) {
        if let Some(producer) = self.transactions.questions.remove(&ticket_id) {
            self.transactions.gate.on_answer(producer, reply.map(drop));
            self.work_gate(context, producer, None);
        } else if let Some((id, decision, partition)) = self.transactions.marks.remove(&ticket_id) {
            let result = reply.map(drop).or_else(|error| match context.bug {
                Some(Bug::DropsRefusedMarkers) => Ok(()),
                _ => Err(error),
            });
            self.step(context, |coordinator, step| coordinator.on_marked(step, &id, &decision, [(partition, result)]));
        }
    }

    /// Gives the offset of the marker that must be committed before the coordinator is answered.
    pub fn mark(
        &mut self,
        context: &Context,
        epoch: LeaderEpoch,
        decision: &Decision,
    ) -> Result<Offset, ResponseError> {
        let (Decision { producer, marker, .. }, now) = (*decision, context.network.now());
        self.leader(epoch)?;
        let marked_until = self.transactions.gate.marked_until(decision);
        if let Some(next_offset) = marked_until.filter(|_| context.bug != Some(Bug::AppendsLateMarkers)) {
            return Ok(next_offset + -1);
        }
        self.admit_acks_all()?;
        self.log.producers.check_epoch(producer.id, producer.epoch).map_err(|error| error.kind)?;
        self.log.producers.check_marker(producer.id, marker).map_err(|error| error.kind)?;
        let header = marker.to_batch(producer.id, producer.epoch, now.wall_ms).header;
        let base_offset = self.append(Entry { header, content: Content::Marker(marker) })?;
        self.transactions.gate.on_marker(now.monotonic_ms, decision, base_offset + 1);
        Ok(base_offset)
    }

    pub fn coordinate(&mut self, context: &mut Context, ticket: Ticket, request: Request) {
        let refusal = match self.admit_acks_all() {
            Err(NotLeaderOrFollower) => Some(NotCoordinator),
            _ if self.transactions.coordinator.is_none() => Some(CoordinatorLoadInProgress),
            Err(_) if !matches!(request, Request::Verify { .. }) => Some(CoordinatorNotAvailable),
            _ => None,
        };
        if let Some(error) = refusal {
            return context.network.answer(context.node, ticket, Err(error));
        }
        let token = Token(self.transactions.askers.len());
        self.transactions.askers.push(ticket);
        self.step(context, |coordinator, step| coordinator.handle(step, token, request));
    }

    pub fn on_alarm(&mut self, context: &mut Context) {
        self.transactions.alarm_ms.take_if(|alarm_ms| *alarm_ms <= context.network.now_ms);
        self.step(context, Coordinator::tick);
    }

    /// Loads the coordinator once all of its log is committed, and lets go of what waited for the high watermark.
    pub fn host(&mut self, context: &mut Context) {
        if self.partition != STATE_PARTITION || !matches!(self.role, Role::Leader(_)) {
            return;
        }
        if self.transactions.coordinator.is_none() && self.log.high_watermark == self.log.entries.len() {
            self.load(context);
        }
        let is_hasty = context.bug == Some(Bug::ActsOnUncommittedState);
        let is_due = |(needed, _): &mut (usize, Mail)| *needed <= self.log.high_watermark || is_hasty;
        let released: Vec<_> = std::iter::from_fn(|| self.transactions.outbox.pop_front_if(is_due)).collect();
        for (_, mail) in released {
            match mail {
                Mail::Reply(ticket, reply) => context.network.answer(context.node, ticket, reply),
                Mail::Markers(order) => self.send_markers(context, order),
            }
        }
    }

    fn load(&mut self, context: &mut Context) {
        let config = context.config.transactions.clone();
        let mut coordinator = Coordinator::new(config, self.leader_epoch, self.log.next_offset());
        for entry in &self.log.entries {
            let Content::State(key, value) = &entry.content else { unreachable!("only the coordinator appends here") };
            let record = Record::decode(key, Some(&value[..]).filter(|value| !value.is_empty()));
            coordinator.apply(record.ok().flatten().expect("a coordinator reads what it wrote"));
        }
        self.transactions.coordinator = Some(coordinator);
        self.step(context, Coordinator::start);
    }

    fn send_markers(&mut self, context: &mut Context, MarkerOrder { id, decision, partitions }: MarkerOrder) {
        for name in partitions {
            let (ticket, partition) = (self.ticket(context), name.1 as usize);
            self.transactions.marks.insert(ticket.id, (id.clone(), decision, name));
            let state = state_of(context.image, partition).expect("no topic is deleted");
            match state.leader {
                Some(leader) => {
                    let event = Event::Replica(partition, Call::Mark(ticket, state.leader_epoch, decision));
                    context.network.send(context.node, party_of(leader), event);
                }
                None => context.network.answer(context.node, ticket, Err(LeaderNotAvailable)),
            }
        }
    }

    /// Makes one call to the coordinator, if it is running, and carries out its effects.
    fn step(&mut self, context: &mut Context, call: impl FnOnce(&mut Coordinator, &mut Step)) {
        let Some(coordinator) = &mut self.transactions.coordinator else { return };
        let (now, mut effects) = (context.network.now(), Effects::default());
        let new_producer_id = &mut || Some(ProducerId(context.network.new_id().cast_signed()));
        call(coordinator, &mut Step { now, new_producer_id, room_bytes: usize::MAX, effects: &mut effects });

        let due_ms = coordinator.next_deadline();
        if due_ms < self.transactions.alarm_ms.unwrap_or(u64::MAX) {
            self.transactions.alarm_ms = Some(due_ms);
            let wait_ms = due_ms.saturating_sub(now.monotonic_ms);
            context.network.after(wait_ms, context.node, Event::Replica(self.partition, Call::Alarm));
        }
        effects.timed_out.iter().for_each(|_| context.ledger.count("transactions that timed out"));
        for record in effects.records {
            let (mut key, mut value) = Default::default();
            record.encode(&mut key, &mut value);
            self.append(Entry::new(None, Content::State(key, value))).expect("it has no producer to be out of order");
        }
        let (Transactions { askers, outbox, .. }, needed) = (&mut self.transactions, self.log.entries.len());
        for (Token(token), reply) in effects.replies {
            let reply = match reply {
                Ok(Response::Producer(producer)) => Ok(Answer::Producer(producer)),
                Ok(Response::Missing(missing)) if !missing.is_empty() => Err(TransactionAbortable),
                Ok(_) => Ok(Answer::Done),
                Err(error) => Err(error.kind),
            };
            outbox.push_back((needed, Mail::Reply(askers[token], reply)));
        }
        outbox.extend(effects.markers.into_iter().map(|order| (needed, Mail::Markers(order))));
    }
}
