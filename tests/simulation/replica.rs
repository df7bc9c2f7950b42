//! Drives one replica's `Leader` or `Follower`, as `shard::role`, `shard::supply` and `shard::fetcher` do.

use std::collections::BTreeMap;
use std::mem;

use kafka_protocol::ResponseError::{self, FencedLeaderEpoch, NotLeaderOrFollower, UnknownLeaderEpoch};
use ringway::config::BrokerConfig;
use ringway::metadata::{Image, Partition};
use ringway::replica::follower::{Backoff, FetchPosition, FetchReply, Follower, Reaction, Standing};
use ringway::replica::leader::{ElectedLog, FollowerFetch, Leader, LeaderSettings, Proposal, ProposalOutcome};
use ringway::replica::producers::{Admission, Producers};
use ringway::types::{BrokerEpoch, LeaderEpoch, Offset};

use crate::bugs::{Bug, SeenBrokers};
use crate::checks::Ledger;
use crate::log::{Entry, Log, index, offset};
use crate::network::{Answer, Call, Event, Network, Party, Ticket, node_id, party_of};
use crate::transactions::Transactions;

/// The most batches in a reply. It is small, so that catching up takes many steps.
const FETCH_BATCHES_MAX: usize = 12;
const FETCH_TIMEOUT_MS: u64 = 500;

/// What a replica sees of its node and of the world.
pub struct Context<'a> {
    pub network: &'a mut Network,
    pub ledger: &'a mut Ledger,
    pub bug: Option<Bug>,
    pub node: Party,
    pub broker_epoch: BrokerEpoch,
    pub config: &'a BrokerConfig,
    pub image: &'a Image,
}

pub enum Role {
    Idle,
    Leader(Leader),
    Follower(Follower),
}

pub struct Replica {
    pub partition: usize,
    pub log: Log,
    pub role: Role,
    pub leader_epoch: LeaderEpoch,
    pub transactions: Transactions,
    /// The appends that wait for the high watermark to pass them.
    pub commits: Vec<(Offset, Ticket)>,
    /// The followers' fetches that wait for records.
    parked: BTreeMap<Party, (Ticket, FetchPosition)>,
    /// This follower's fetch that is under way: its id, its deadline and its position.
    asked: Option<(u64, u64, FetchPosition)>,
    backoff: Backoff,
    is_writing: bool,
}

impl Replica {
    pub fn new(partition: usize, log: Log) -> Self {
        let (leader_epoch, transactions, commits, parked, asked, backoff, is_writing) = Default::default();
        let role = Role::Idle;
        Self { partition, log, role, leader_epoch, transactions, commits, parked, asked, backoff, is_writing }
    }

    /// Takes the role that the metadata gives it.
    pub fn update(&mut self, context: &mut Context, state: &Partition) {
        let (node, now) = (node_id(context.node), context.network.now());
        let is_new_epoch = mem::replace(&mut self.leader_epoch, state.leader_epoch) != state.leader_epoch;
        let min_insync_replicas = match context.bug {
            Some(Bug::CommitsBelowMinIsr) => 1,
            _ => context.config.topic_defaults.min_insync_replicas,
        };
        match (&mut self.role, state.leader) {
            (Role::Leader(leader), _) if !is_new_epoch => leader.update(now, state, min_insync_replicas),
            (Role::Follower(_), _) if !is_new_epoch => {}
            (_, Some(leader)) if leader == node => {
                let (broker_epoch, lag_time_max_ms) =
                    (context.broker_epoch, context.config.replication.lag_time_max_ms);
                let settings = LeaderSettings { node, broker_epoch, min_insync_replicas, lag_time_max_ms };
                let epoch_start = self.log.next_offset();
                self.log.epochs.assign(state.leader_epoch, epoch_start);
                let (high_watermark, end_offset) = (offset(self.log.high_watermark), offset(self.log.written));
                let log = ElectedLog { high_watermark, end_offset, epoch_start };
                self.replace_role(context, Role::Leader(Leader::new(now, settings, state, log)));
                if context.bug == Some(Bug::ForgetsProducers) {
                    self.log.producers = Producers::default();
                }
            }
            (_, leader) => {
                self.resign(context);
                if let Some(leader) = leader {
                    self.role = Role::Follower(Follower::new(leader, state.leader_epoch));
                    if context.bug == Some(Bug::TruncatesToWatermark) {
                        self.truncate(context, self.log.high_watermark);
                    }
                }
            }
        }
        self.settle(context);
    }

    pub fn resign(&mut self, context: &mut Context) {
        self.replace_role(context, Role::Idle);
        for (_, ticket) in self.commits.drain(..) {
            context.network.answer(context.node, ticket, Err(NotLeaderOrFollower));
        }
    }

    fn replace_role(&mut self, context: &mut Context, role: Role) {
        (self.role, self.transactions, self.asked, self.backoff) =
            (role, Transactions::default(), None, Backoff::default());
        self.release_fetches(context, true);
    }

    pub fn handle(&mut self, context: &mut Context, call: Call) {
        match call {
            Call::Written => {
                (self.log.written, self.is_writing) = (self.log.entries.len(), false);
                if let Role::Leader(leader) = &mut self.role {
                    leader.on_written(offset(self.log.written));
                }
            }
            Call::Refetch(id) => drop(self.asked.take_if(|(asked, ..)| *asked == id)),
            Call::Fetch(ticket, broker_epoch, position) => {
                match self.note_fetch(context, ticket, broker_epoch, position) {
                    Ok(()) => drop(self.parked.insert(ticket.party, (ticket, position))),
                    Err(error) => self.send(context, ticket.party, Call::Fetched(ticket.id, Err(error))),
                }
            }
            Call::Fetched(id, answer) => self.copy(context, id, answer),
            Call::Produce(ticket, None, entry) => self.produce(context, ticket, entry),
            Call::Produce(ticket, Some(claim), entry) => self.admit(context, ticket, claim, entry),
            Call::Mark(ticket, leader_epoch, decision) => {
                let appended = self.mark(context, leader_epoch, &decision);
                self.acknowledge(context, ticket, appended);
            }
            Call::Coordinate(ticket, request) => self.coordinate(context, ticket, request),
            Call::Answer(id, reply) => self.on_answer(context, id, reply),
            Call::Alarm => self.on_alarm(context),
        }
        self.settle(context);
    }

    pub fn tick(&mut self, context: &mut Context) {
        if let Role::Leader(leader) = &mut self.role {
            let proposal = leader.tick(context.network.now(), &SeenBrokers::at_tick(context));
            self.propose(context, proposal);
        }
        self.release_fetches(context, true);
        self.asked.take_if(|(_, deadline_ms, _)| *deadline_ms <= context.network.now_ms);
        if context.network.chance(100) {
            self.log.synced = self.log.written;
        }
        if context.network.chance(200) {
            self.log.checkpoint = self.log.high_watermark;
        }
        self.settle(context);
    }

    pub fn on_outcome(&mut self, context: &mut Context, proposal: &Proposal, error: Option<ResponseError>) {
        if let Role::Leader(leader) = &mut self.role {
            leader.on_outcome(context.network.now(), proposal, ProposalOutcome::after(error));
        }
        self.settle(context);
    }

    /// Does all that follows from a change.
    fn settle(&mut self, context: &mut Context) {
        let before = self.log.high_watermark;
        let after = match &self.role {
            Role::Leader(leader) => index(leader.high_watermark()),
            Role::Follower(follower) => index(follower.high_watermark(offset(before), offset(self.log.written))),
            Role::Idle => before,
        };
        if after > before {
            self.log.commit(after);
            context.ledger.on_commit(context.node, self.partition, &self.log.entries[before..after]);
        }
        let safe = if context.bug == Some(Bug::AcknowledgesAtWrite) { self.log.written } else { after };
        for (base_offset, ticket) in self.commits.extract_if(.., |(base_offset, _)| index(*base_offset) < safe) {
            context.network.answer(context.node, ticket, Ok(Answer::Appended(base_offset)));
        }
        self.host(context);
        self.release_fetches(context, false);
        if !self.log.is_written() && !mem::replace(&mut self.is_writing, true) {
            let write_ms = context.network.latency_ms() / 4;
            context.network.after(write_ms, context.node, Event::Replica(self.partition, Call::Written));
        }
        if let Role::Follower(follower) = &self.role
            && self.asked.is_none()
            && self.log.is_written()
        {
            let (position, ticket) = (follower.position(self.log.local()), self.ticket(context));
            self.asked = Some((ticket.id, context.network.now_ms + FETCH_TIMEOUT_MS, position));
            self.send(context, party_of(follower.leader()), Call::Fetch(ticket, context.broker_epoch, position));
        }
    }

    pub fn ticket(&self, context: &mut Context) -> Ticket {
        Ticket { party: context.node, partition: self.partition, id: context.network.new_id() }
    }

    fn send(&self, context: &mut Context, to: Party, call: Call) {
        context.network.send(context.node, to, Event::Replica(self.partition, call));
    }

    /// The leader, if this replica leads in the `claimed` epoch.
    pub fn leader(&mut self, claimed: LeaderEpoch) -> Result<&mut Leader, ResponseError> {
        match &mut self.role {
            _ if claimed < self.leader_epoch => Err(FencedLeaderEpoch),
            _ if claimed > self.leader_epoch => Err(UnknownLeaderEpoch),
            Role::Leader(leader) => Ok(leader),
            _ => Err(NotLeaderOrFollower),
        }
    }

    pub fn produce(&mut self, context: &mut Context, ticket: Ticket, entry: Entry) {
        let appended = self.admit_acks_all().and_then(|()| self.append(entry));
        self.acknowledge(context, ticket, appended);
    }

    pub fn admit_acks_all(&mut self) -> Result<(), ResponseError> {
        self.leader(self.leader_epoch)?.admit_acks_all().map_err(|error| error.kind)
    }

    pub fn append(&mut self, Entry { header, content }: Entry) -> Result<Offset, ResponseError> {
        if let Admission::Duplicate { base_offset, .. } = self.log.producers.check(&header).map_err(|it| it.kind)? {
            return Ok(base_offset);
        }
        let base_offset = self.log.next_offset();
        self.log.take_in(Entry { header: header.assigned(base_offset, self.leader_epoch), content });
        Ok(base_offset)
    }

    fn acknowledge(&mut self, context: &mut Context, ticket: Ticket, appended: Result<Offset, ResponseError>) {
        match appended {
            Ok(base_offset) => self.commits.push((base_offset, ticket)),
            Err(error) => context.network.answer(context.node, ticket, Err(error)),
        }
    }

    fn note_fetch(
        &mut self,
        context: &mut Context,
        ticket: Ticket,
        broker_epoch: BrokerEpoch,
        position: FetchPosition,
    ) -> Result<(), ResponseError> {
        let (replica, standing) = (node_id(ticket.party), position.standing(self.log.local()));
        let leader = self.leader(position.leader_epoch)?;
        if !leader.has_follower(replica) {
            return Err(UnknownLeaderEpoch);
        }
        if standing? == Standing::Matches {
            let brokers = SeenBrokers::at_fetch(context);
            let FetchPosition { offset, start_offset, .. } = position;
            let fetch = FollowerFetch { replica, broker_epoch: brokers.epoch(broker_epoch), offset, start_offset };
            let proposal = leader.on_follower_fetch(context.network.now(), fetch, &brokers)?;
            self.propose(context, proposal);
        }
        Ok(())
    }

    fn propose(&mut self, context: &mut Context, proposal: Option<Proposal>) {
        let (Some(proposal), Role::Leader(leader)) = (proposal, &mut self.role) else { return };
        if context.bug == Some(Bug::LeavesOutProposed) {
            leader.on_outcome(context.network.now(), &proposal, ProposalOutcome::Refused);
        }
        let queued_ms = context.network.latency_ms();
        context.network.after(queued_ms, context.node, Event::Propose(self.partition, proposal));
    }

    /// Answers the parked fetches that have news, or all of them.
    fn release_fetches(&mut self, context: &mut Context, is_time_up: bool) {
        let log = &self.log;
        let is_due = |_: &Party, (_, position): &mut (Ticket, FetchPosition)| {
            is_time_up
                || index(position.offset) != log.written
                || position.standing(log.local()) != Ok(Standing::Matches)
        };
        for (party, (ticket, position)) in self.parked.extract_if(.., is_due).collect::<Vec<_>>() {
            let answer = self.leader(position.leader_epoch).map(drop).and_then(|()| self.supply(position));
            self.send(context, party, Call::Fetched(ticket.id, answer));
        }
    }

    fn supply(&self, position: FetchPosition) -> Result<(FetchReply, Vec<Entry>), ResponseError> {
        let Log { entries, written, high_watermark, .. } = &self.log;
        let (diverging_epoch, entries) = match position.standing(self.log.local())? {
            Standing::Matches => (None, &entries[index(position.offset)..*written]),
            Standing::Diverges(epoch, end_offset) => (Some((epoch, end_offset)), &[][..]),
            Standing::BeforeStart => unreachable!("these logs keep their start"),
        };
        let first_offset = entries.first().map(|entry| entry.header.base_offset());
        let high_watermark = offset(*high_watermark);
        let reply = FetchReply { high_watermark, start_offset: Offset(0), diverging_epoch, first_offset };
        Ok((reply, entries[..entries.len().min(FETCH_BATCHES_MAX)].to_vec()))
    }

    fn copy(&mut self, context: &mut Context, id: u64, answer: Result<(FetchReply, Vec<Entry>), ResponseError>) {
        let Some((.., asked)) = self.asked.filter(|(asked, ..)| *asked == id) else { return };
        let Role::Follower(follower) = &mut self.role else { return };
        let Ok((reply, entries)) = answer else {
            let pause_ms = self.backoff.next_ms(context.config.replication.fetch_backoff_ms);
            return context.network.after(pause_ms, context.node, Event::Replica(self.partition, Call::Refetch(id)));
        };
        (self.asked, self.backoff) = (None, Backoff::default());
        match follower.on_reply(asked, reply, self.log.local()) {
            Reaction::Ignore => {}
            Reaction::Append => {
                let accepted = entries.into_iter().take_while(|entry| follower.accepts(entry.header.leader_epoch()));
                accepted.for_each(|entry| self.log.take_in(entry));
            }
            Reaction::Truncate(end_offset) => self.truncate(context, index(end_offset)),
            Reaction::Replace(_) | Reaction::Restart(_) => unreachable!("these logs keep their start"),
        }
    }

    fn truncate(&mut self, context: &mut Context, end: usize) {
        self.log.truncate(end);
        context.ledger.is_audit_due = true;
        context.ledger.count("truncations");
    }
}
