//! All the transactional ids of one partition: their requests, their markers, their timers and their size.
//!
//! A request that must wait for the last transaction's markers is parked, and ruled on the moment that they are written.
//! Apache answers CONCURRENT_TRANSACTIONS, and the client sleeps before it tries again.

use std::collections::BTreeMap;
use std::mem;
use std::sync::Arc;

use kafka_protocol::ResponseError;

use super::listing::describe;
use super::record::{Phase, Transaction};
use super::rules::{Ruling, Scope};
use super::{Decision, MarkerOrder, Partitions, Record, Request, Response, Step, Text, TopicPartition};
use crate::config::TransactionConfig;
use crate::group::deadlines::Deadlines;
use crate::group::{Token, keep};
use crate::protocol::ApiError;
use crate::record::Marker;
use crate::types::{LeaderEpoch, Now, Offset};

/// Markers of which nothing is heard for this long are sent again.
pub const MARKER_SILENCE_MS: u64 = 3000;
/// The pause after a marker was refused. It doubles while that goes on.
const MARKER_RETRY_MIN_MS: u64 = 5;
const MARKER_RETRY_MAX_MS: u64 = 250;
/// What is overdue when it is loaded may only seem so, by a clock that is ahead. Its producer gets this long to go on.
const OVERDUE_GRACE_MS: i32 = 10_000;
/// Requests that may wait for one transaction's markers. A producer sends one to each shard of each leader.
const PARKED_MAX: usize = 256;
/// Timers that one step acts on, so that the shard can serve requests in between.
const TIMERS_PER_STEP: usize = 256;
/// What an id and a partition are charged against the memory budget, besides their names.
const ID_CHARGE_BYTES: usize = 1024;
const PARTITION_CHARGE_BYTES: usize = 192;

/// What a decided transaction needs until it is complete. None of it is stored.
struct Ending {
    decision: Decision,
    unmarked: Partitions,
    resend_ms: u64,
    pause_ms: u64,
    /// Oldest first, each with its deadline.
    parked: Vec<(u64, Token, Request)>,
}

/// Only the shard that leads the partition touches it.
pub struct Coordinator {
    config: Arc<TransactionConfig>,
    epoch: LeaderEpoch,
    next_serial: i64,
    transactions: BTreeMap<Text, Transaction>,
    endings: BTreeMap<Text, Ending>,
    /// By its phase, an id's timer is its timeout, its expiry, or the next thing that its ending waits for.
    timers: Deadlines<Text>,
    size_bytes: usize,
}

impl Coordinator {
    /// `end_offset` is that of the log that will be loaded. Every decision takes a record, so serials that start
    /// there are above all that an earlier load in the same `epoch` can have sent.
    pub fn new(config: Arc<TransactionConfig>, epoch: LeaderEpoch, end_offset: Offset) -> Self {
        let (transactions, endings, timers) = Default::default();
        Self { config, epoch, next_serial: end_offset.0, transactions, endings, timers, size_bytes: 0 }
    }

    /// Applies a record of the log. All of them come before [`Self::start`].
    pub fn apply(&mut self, Record { id, value }: Record) {
        self.size_bytes += value.as_ref().map_or(0, |new| charge_bytes(&id, new));
        let old = match value {
            Some(value) => self.transactions.insert(id.clone(), value),
            None => self.transactions.remove(&id),
        };
        self.size_bytes -= old.map_or(0, |old| charge_bytes(&id, &old));
    }

    /// Starts the timers, and takes up the markers that an earlier coordinator left.
    pub fn start(&mut self, step: &mut Step) {
        let mut decided = Vec::new();
        for (id, transaction) in &self.transactions {
            match due_ms(&self.config, transaction, step.now) {
                Some(due_ms) => self.timers.set(id, due_ms),
                None => decided.push((id.clone(), transaction.clone())),
            }
        }
        // A follower may still hold the record that completed it. Committing one of our own rules that follower's log
        // out, so no later coordinator can start the next transaction while our markers are on their way.
        decided.into_iter().for_each(|(id, transaction)| self.store(step, &id, Some(transaction)));
    }

    pub fn handle(&mut self, step: &mut Step, token: Token, request: Request) {
        self.serve(step, step.now.monotonic_ms.saturating_add(self.config.wait_max_ms), token, request);
    }

    /// Takes in what became of some of an order's markers. A partition whose topic is gone counts as marked.
    pub fn on_marked(
        &mut self,
        step: &mut Step,
        id: &Text,
        decision: &Decision,
        results: impl IntoIterator<Item = (TopicPartition, Result<(), ResponseError>)>,
    ) {
        let Some(ending) = self.endings.get_mut(id).filter(|ending| ending.decision == *decision) else { return };
        for (partition, result) in results {
            match result {
                // A partition that has seen a higher epoch holds nothing open in this one.
                Ok(()) | Err(ResponseError::InvalidProducerEpoch) => drop(ending.unmarked.remove(&partition)),
                Err(_) => ending.resend_ms = ending.resend_ms.min(step.now.monotonic_ms + ending.pause_ms),
            }
        }
        self.advance_ending(step, id);
    }

    /// When [`Self::tick`] is next needed, on the monotonic clock. It is in the past while work is left over.
    pub fn next_deadline(&self) -> u64 {
        self.timers.next().unwrap_or(u64::MAX)
    }

    /// Does a bounded part of what is due.
    pub fn tick(&mut self, step: &mut Step) {
        for _ in 0..TIMERS_PER_STEP {
            let Some((id, _)) = self.timers.pop_due(step.now.monotonic_ms) else { return };
            let transaction = &self.transactions[&id];
            match transaction.phase {
                Phase::Ongoing => {
                    let fenced = transaction.fenced(&mut scope(step));
                    self.store(step, &id, Some(fenced));
                    step.effects.timed_out.push(id);
                }
                Phase::Prepare(_) => self.advance_ending(step, &id),
                Phase::Empty | Phase::Complete(_) => self.store(step, &id, None),
            }
        }
    }

    /// What the ids are charged against the memory budget.
    pub fn size_bytes(&self) -> usize {
        self.size_bytes
    }

    /// Whether `id` is new, and would be refused when the shard has `room_bytes` left.
    pub fn is_crowded(&self, id: &Text, room_bytes: usize) -> bool {
        !self.transactions.contains_key(id) && room_bytes < self.room_for_new_id(id)
    }

    /// What the ids are charged that have been idle for longer than any transaction may last.
    pub fn stale_bytes(&self, now: Now) -> usize {
        self.stale(now).map(|(id, transaction, _)| charge_bytes(id, transaction)).sum()
    }

    /// Expires some of the stale ids early, and says how many. An epoch counts an id's uses, so the lowest go first.
    pub fn expire_stale(&mut self, step: &mut Step) -> usize {
        let rank =
            |(id, transaction, due_ms): (&Text, &Transaction, u64)| (transaction.producer.epoch, due_ms, id.clone());
        let mut ranked: Vec<_> = self.stale(step.now).map(rank).collect();
        let count = TIMERS_PER_STEP.min(ranked.len() / 2);
        if count > 0 {
            ranked.select_nth_unstable(count);
        }
        for (.., id) in &ranked[..count] {
            self.timers.cancel(id);
            self.store(step, id, None);
        }
        count
    }

    /// Goes by the timers of their expiry, which a jump of the wall clock does not move.
    fn stale(&self, now: Now) -> impl Iterator<Item = (&Text, &Transaction, u64)> {
        let early_ms = self.config.id_expiration_ms.saturating_sub(self.config.max_timeout_ms).max(0) as u64;
        let due = self.timers.due_by(now.monotonic_ms + early_ms);
        due.map(|(id, due_ms)| (id, &self.transactions[id], due_ms))
            .filter(|(_, transaction, _)| matches!(transaction.phase, Phase::Empty | Phase::Complete(_)))
    }

    #[cfg(test)]
    pub(super) fn transactions(&self) -> &BTreeMap<Text, Transaction> {
        &self.transactions
    }

    fn serve(&mut self, step: &mut Step, deadline_ms: u64, token: Token, request: Request) {
        let id = request.id().cloned().unwrap_or_default();
        let must_wait = self.endings.contains_key(&id) && !matches!(request, Request::Describe(_));
        let reply = match self.rule(step, &id, &request) {
            Err(error) => Err(error.into()),
            Ok(_) if must_wait => return self.park(step, &id, (deadline_ms, token, request)),
            Ok(Ruling::Answer(response)) => Ok(response),
            Ok(Ruling::Store(next, response)) => self.check_room(step, &id, &next).map(|()| {
                self.store(step, &id, Some(next));
                response
            }),
            Ok(Ruling::Fence(aborted)) => {
                self.store(step, &id, Some(aborted));
                Err(ResponseError::ConcurrentTransactions.into())
            }
        };
        step.effects.replies.push((token, reply));
    }

    fn rule(&self, step: &mut Step, id: &Text, request: &Request) -> Result<Ruling, ResponseError> {
        let (scope, found) = (&mut scope(step), self.transactions.get(id));
        // A decision is final, so whatever would be refused after the markers can be refused before them.
        let completed = found.and_then(|transaction| match transaction.phase {
            Phase::Prepare(outcome) => Some(transaction.completed(outcome, scope.now_wall_ms)),
            _ => None,
        });
        let known = completed.as_ref().or(found).ok_or(ResponseError::InvalidProducerIdMapping);
        let answer = |response| Ok(Ruling::Answer(response));
        match *request {
            Request::List(ref filter) => {
                let listed = self.transactions.iter().filter_map(|(id, one)| filter.list(id, one, scope.now_wall_ms));
                answer(Response::List(listed.collect()))
            }
            _ if id.is_empty() => Err(ResponseError::InvalidRequest),
            Request::Init { timeout_ms, .. } if !(1..=self.config.max_timeout_ms).contains(&timeout_ms) => {
                Err(ResponseError::InvalidTransactionTimeout)
            }
            Request::Init { timeout_ms, held, .. } => match known {
                Ok(known) => known.init(scope, timeout_ms, held),
                Err(_) => Transaction::first(scope, timeout_ms),
            },
            Request::Add { producer, ref partitions, protocol, .. } => {
                known?.add(scope, producer, partitions, protocol)
            }
            Request::Verify { producer, ref partitions, .. } => {
                answer(Response::Missing(known?.missing(producer, partitions)?))
            }
            Request::End { producer, outcome, protocol, .. } => known?.end(scope, producer, outcome, protocol),
            Request::Describe(_) => {
                let found = found.ok_or(ResponseError::TransactionalIdNotFound)?;
                let unmarked = self.endings.get(id).map_or(&found.partitions, |ending| &ending.unmarked);
                answer(Response::Describe(describe(found, unmarked)))
            }
        }
    }

    /// A new id has no partitions yet. It must leave the last eighth, so that new ids cannot stall the known ones.
    fn room_for_new_id(&self, id: &Text) -> usize {
        ID_CHARGE_BYTES + id.len() + self.config.memory_bytes / 8
    }

    /// Clients retry after this error.
    fn check_room(&self, step: &Step, id: &Text, next: &Transaction) -> Result<(), ApiError> {
        let needed_bytes = match self.transactions.get(id) {
            Some(old) => charge_bytes(id, next).saturating_sub(charge_bytes(id, old)),
            None => self.room_for_new_id(id),
        };
        if needed_bytes <= step.room_bytes {
            return Ok(());
        }
        let message = "transactional ids fill ringway.transaction.memory.bytes; raise it, or lower \
                       transactional.id.expiration.ms";
        Err(ApiError::new(ResponseError::CoordinatorNotAvailable, message))
    }

    /// Appends and applies a record, and sets in motion what its phase calls for.
    fn store(&mut self, step: &mut Step, id: &Text, value: Option<Transaction>) {
        let id = self.transactions.get_key_value(id).map_or_else(|| keep(id), |(kept, _)| kept.clone());
        let was_open = self.transactions.get(&id).is_some_and(|old| old.phase == Phase::Ongoing);
        let record = Record { id: id.clone(), value };
        step.effects.records.push(record.clone());
        self.apply(record);
        let Some(transaction) = self.transactions.get(&id) else { return };
        if was_open && transaction.phase == Phase::Ongoing {
            // Its timer stands. Another look at the wall clock would count a jump against it.
        } else if let Some(due_ms) = due_ms(&self.config, transaction, step.now) {
            self.timers.set(&id, due_ms);
        } else if let Transaction { phase: Phase::Prepare(outcome), producer, protocol, .. } = *transaction {
            let marker = Marker { outcome, coordinator_epoch: self.epoch.0 };
            let decision = Decision { producer, marker, protocol, serial: Some(self.next_serial) };
            self.next_serial += 1;
            let unmarked = transaction.partitions.clone();
            let ending = Ending { decision, unmarked, resend_ms: 0, pause_ms: 0, parked: Vec::new() };
            self.endings.insert(id.clone(), ending);
            self.advance_ending(step, &id);
        }
    }

    fn park(&mut self, step: &mut Step, id: &Text, waiter: (u64, Token, Request)) {
        let ending = self.endings.get_mut(id).expect("only an ending is waited for");
        if ending.parked.len() == PARKED_MAX {
            return step.effects.replies.push((waiter.1, Err(ResponseError::ConcurrentTransactions.into())));
        }
        ending.parked.push(waiter);
        self.advance_ending(step, id);
    }

    /// Completes a decided transaction if it has all its markers. Otherwise does what is due, and sets its timer.
    fn advance_ending(&mut self, step: &mut Step, id: &Text) {
        let (id, transaction) = self.transactions.get_key_value(id).expect("an ending has its transaction");
        let (id, now_ms) = (id.clone(), step.now.monotonic_ms);
        let ending = self.endings.get_mut(&id).expect("a decided transaction has an ending");
        if ending.unmarked.is_empty() {
            let parked = mem::take(&mut ending.parked);
            let completed = transaction.completed(ending.decision.marker.outcome, step.now.wall_ms);
            self.endings.remove(&id);
            self.store(step, &id, Some(completed));
            return parked
                .into_iter()
                .for_each(|(until_ms, token, request)| self.serve(step, until_ms, token, request));
        }
        if ending.resend_ms <= now_ms {
            let (decision, partitions) = (ending.decision, ending.unmarked.clone());
            step.effects.markers.push(MarkerOrder { id: id.clone(), decision, partitions });
            ending.resend_ms = now_ms + MARKER_SILENCE_MS;
            ending.pause_ms = (ending.pause_ms * 2).clamp(MARKER_RETRY_MIN_MS, MARKER_RETRY_MAX_MS);
        }
        for (_, token, _) in ending.parked.extract_if(.., |(deadline_ms, ..)| *deadline_ms <= now_ms) {
            step.effects.replies.push((token, Err(ResponseError::ConcurrentTransactions.into())));
        }
        let first_deadline_ms = ending.parked.first().map_or(u64::MAX, |(deadline_ms, ..)| *deadline_ms);
        self.timers.set(&id, ending.resend_ms.min(first_deadline_ms));
    }
}

fn scope<'a>(step: &'a mut Step) -> Scope<'a> {
    Scope { now_wall_ms: step.now.wall_ms, new_producer_id: step.new_producer_id }
}

/// When an open transaction times out, or an idle id expires. A decided transaction does neither.
fn due_ms(config: &TransactionConfig, transaction: &Transaction, now: Now) -> Option<u64> {
    let (since_ms, span_ms) = match transaction.phase {
        Phase::Ongoing => (transaction.started_ms, transaction.timeout_ms),
        Phase::Empty | Phase::Complete(_) => (transaction.updated_ms, config.id_expiration_ms),
        Phase::Prepare(_) => return None,
    };
    // The clock of the node that stored the time may be ahead of ours.
    let passed_ms = now.wall_ms.saturating_sub(since_ms).max(0);
    let left_ms = match i64::from(span_ms).saturating_sub(passed_ms) {
        ..=0 => span_ms.clamp(0, OVERDUE_GRACE_MS).into(),
        left_ms => left_ms,
    };
    Some(now.monotonic_ms + left_ms as u64)
}

fn charge_bytes(id: &str, transaction: &Transaction) -> usize {
    let partitions = transaction.partitions.iter().map(|(topic, _)| PARTITION_CHARGE_BYTES + topic.len());
    ID_CHARGE_BYTES + id.len() + partitions.sum::<usize>()
}
