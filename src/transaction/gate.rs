//! A leader's check that it opens no transaction that will never get a marker (KIP-890).
//!
//! A producer's first batch of a transaction waits here, while its coordinator verifies or adds the partition.
//!
//! - A producer's batches leave in the order in which they came.
//! - An answer counts only if no marker can have ended the transaction since the question was asked.
//! - A late copy of a marker is not appended, because it could end the producer's next transaction.
//! - A gate lasts for one leader epoch.

use std::collections::{BTreeMap, VecDeque};

use kafka_protocol::ResponseError;

use super::{Decision, Producer, Protocol, Text};
use crate::protocol::ApiError;
use crate::replica::producers::{PRODUCERS_MAX, Producers};
use crate::types::{LeaderEpoch, Offset, ProducerId};

/// The batches that one producer may have waiting. A client has at most five in flight.
const HELD_MAX: usize = 16;
/// Those of all producers, so that most entries are idle and can be forgotten.
const HELD_IN_ALL_MAX: usize = PRODUCERS_MAX / 4;
/// How often a question is asked, if a marker overtakes it each time.
const ASKS_MAX: u8 = 3;
/// How long an idle producer is remembered: far longer than a request can be under way.
const IDLE_MAX_MS: u64 = 15 * 60_000;

/// What a write says of its transaction.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Claim {
    pub id: Text,
    pub producer: Producer,
    /// With `V2` the coordinator is asked to add the partition, and with `V1` whether it was added.
    pub protocol: Protocol,
}

/// What the driver must do for a producer.
#[derive(Debug, PartialEq)]
pub enum Next<T> {
    /// Append it before anything else happens.
    Append(T),
    Refuse(T, ApiError),
    /// Ask the coordinator, and give the gate exactly one answer within a bounded time.
    Ask(Claim),
}

pub struct Gate<T> {
    producers: BTreeMap<ProducerId, Entry<T>>,
    held: usize,
}

struct Entry<T> {
    held: VecDeque<Held<T>>,
    question: Option<Question>,
    /// The epoch and lowest sequence that were refused. A later batch must not start the log in that one's place.
    refused: Option<(i16, i32)>,
    /// The coordinator epoch and serial of the last marker, and the offset after it.
    marked: Option<(i32, i64, Offset)>,
    used_ms: u64,
}

struct Held<T> {
    claim: Claim,
    sequence: Option<i32>,
    asks: u8,
    item: T,
}

struct Question {
    claim: Claim,
    is_overtaken: bool,
    answer: Option<Result<(), ResponseError>>,
}

impl<T> Default for Gate<T> {
    fn default() -> Self {
        Self { producers: BTreeMap::new(), held: 0 }
    }
}

impl<T> Gate<T> {
    /// Takes a transactional write, which has no `sequence` if it commits offsets. A write to an open transaction comes
    /// straight back. Either way, [`Self::next`] must then be called until it gives nothing.
    pub fn admit(
        &mut self,
        now_ms: u64,
        known: &Producers,
        claim: Claim,
        sequence: Option<i32>,
        item: T,
    ) -> Option<Next<T>> {
        let Producer { id, epoch } = claim.producer;
        if known.is_open(id, epoch) && self.producers.get(&id).is_none_or(|entry| entry.held.is_empty()) {
            return Some(Next::Append(item));
        }
        let is_full = self.held == HELD_IN_ALL_MAX;
        let entry = self.entry(now_ms, id);
        if is_full || entry.held.len() == HELD_MAX {
            return Some(entry.refuse(Held { claim, sequence, asks: 0, item }, ResponseError::ConcurrentTransactions));
        }
        entry.held.push_back(Held { claim, sequence, asks: 0, item });
        self.held += 1;
        None
    }

    /// Takes in the coordinator's answer. [`Self::next`] must then be called until it gives nothing.
    pub fn on_answer(&mut self, id: ProducerId, answer: Result<(), ResponseError>) {
        if let Some(entry) = self.producers.get_mut(&id)
            && let Some(question) = entry.question.take()
            && !(question.is_overtaken && answer.is_ok())
        {
            entry.question = Some(Question { answer: Some(answer), ..question });
        }
    }

    pub fn next(&mut self, known: &Producers, id: ProducerId) -> Option<Next<T>> {
        let entry = self.producers.get_mut(&id)?;
        let answer = match &entry.question {
            Some(Question { answer: None, .. }) => return None,
            Some(question) if entry.held.front().is_some_and(|held| held.claim == question.claim) => question.answer,
            _ => {
                entry.question = None;
                None
            }
        };
        let Some(mut held) = entry.held.pop_front() else {
            entry.held.shrink_to_fit();
            return None;
        };
        self.held -= 1;
        let epoch = held.claim.producer.epoch;
        if let Err(error) = known.check_epoch(id, epoch) {
            return Some(Next::Refuse(held.item, error));
        }
        Some(match answer {
            _ if known.is_open(id, epoch) => Next::Append(held.item),
            Some(Ok(())) => entry.open(known, held),
            Some(Err(error)) => entry.refuse(held, error),
            None if held.asks == ASKS_MAX => entry.refuse(held, ResponseError::ConcurrentTransactions),
            None => {
                let claim = held.claim.clone();
                held.asks += 1;
                entry.held.push_front(held);
                self.held += 1;
                entry.question = Some(Question { claim: claim.clone(), is_overtaken: false, answer: None });
                Next::Ask(claim)
            }
        })
    }

    /// The epoch of the last coordinator that sent the producer a marker. An earlier one must not be asked: it may not
    /// know that it is deposed, and vouch for the transaction that the marker ended.
    pub fn coordinator_epoch(&self, id: ProducerId) -> Option<LeaderEpoch> {
        self.producers.get(&id)?.marked.map(|(epoch, ..)| LeaderEpoch(epoch))
    }

    /// If the log already has this decision's marker or a later one's, the high watermark that commits it.
    pub fn marked_until(&self, decision: &Decision) -> Option<Offset> {
        let (coordinator_epoch, serial, next_offset) = self.producers.get(&decision.producer.id)?.marked?;
        (coordinator_epoch == decision.marker.coordinator_epoch && decision.serial? <= serial).then_some(next_offset)
    }

    /// Notes that a marker was appended just below `next_offset`.
    pub fn on_marker(&mut self, now_ms: u64, decision: &Decision, next_offset: Offset) {
        let entry = self.entry(now_ms, decision.producer.id);
        let marked = decision.serial.map(|serial| (decision.marker.coordinator_epoch, serial, next_offset));
        entry.marked = marked.or(entry.marked);
        if let Some(question) = &mut entry.question {
            // In the newer protocol the last transaction's marker bears this one's epoch, and usually comes just now.
            question.is_overtaken |= decision.protocol == Protocol::V1 || decision.producer != question.claim.producer;
        }
    }

    pub fn expire(&mut self, now_ms: u64) {
        self.producers.retain(|_, entry| !entry.held.is_empty() || now_ms - entry.used_ms < IDLE_MAX_MS);
    }

    pub fn producer_count(&self) -> usize {
        self.producers.len()
    }

    /// Forgets idle producers until `count` remain, and first those that never had a marker.
    pub fn keep_at_most(&mut self, count: usize) {
        let Some(surplus @ 1..) = self.producers.len().checked_sub(count) else { return };
        let idle = self.producers.iter().filter(|(_, entry)| entry.held.is_empty());
        let mut ranked: Vec<_> = idle.map(|(id, entry)| (entry.marked.is_some(), entry.used_ms, *id)).collect();
        ranked.sort_unstable();
        ranked.iter().take(surplus).for_each(|(.., id)| drop(self.producers.remove(id)));
    }

    fn entry(&mut self, now_ms: u64, id: ProducerId) -> &mut Entry<T> {
        if self.producers.len() >= PRODUCERS_MAX && !self.producers.contains_key(&id) {
            self.keep_at_most(PRODUCERS_MAX / 4 * 3);
        }
        let blank = || Entry { held: VecDeque::new(), question: None, refused: None, marked: None, used_ms: now_ms };
        let entry = self.producers.entry(id).or_insert_with(blank);
        entry.used_ms = now_ms;
        entry
    }
}

impl<T> Entry<T> {
    /// The log checks the sequences of producers that it knows, and lets any other start where it likes.
    fn open(&mut self, known: &Producers, held: Held<T>) -> Next<T> {
        let Producer { id, epoch } = held.claim.producer;
        let first = match (held.claim.protocol, self.refused) {
            _ if known.knows(id) => None,
            (Protocol::V2, _) => Some(0),
            (Protocol::V1, refused) => refused.filter(|(refused, _)| *refused == epoch).map(|(_, sequence)| sequence),
        };
        if let Some((sequence, first)) = held.sequence.zip(first).filter(|(sequence, first)| sequence > first) {
            let message = format!("producer {id} sent sequence {sequence} in epoch {epoch}, but {first} is next");
            return Next::Refuse(held.item, ApiError::new(ResponseError::OutOfOrderSequenceNumber, message));
        }
        self.refused = None;
        Next::Append(held.item)
    }

    fn refuse(&mut self, held: Held<T>, error: ResponseError) -> Next<T> {
        if let Some(sequence) = held.sequence {
            let epoch = held.claim.producer.epoch;
            let earlier = self.refused.filter(|(refused, lowest)| *refused == epoch && *lowest < sequence);
            self.refused = earlier.or(Some((epoch, sequence)));
        }
        Next::Refuse(held.item, error.into())
    }
}
