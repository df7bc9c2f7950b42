//! What one partition remembers of its idempotent producers, and of their open transactions.
//!
//! It tells a retry from a new batch, and refuses gaps and stale epochs, by Apache's rules.
//!
//! - A retry is recognised by its sequence numbers alone, among the producer's last five batches.
//! - An unknown producer may start at any sequence: its state may have expired, and it cannot know.
//! - A producer is never forgotten while it has a transaction open.
//! - Checking and recording a known producer's batch allocates nothing.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use kafka_protocol::ResponseError;
use kafka_protocol::messages::describe_producers_response::ProducerState;
use serde::{Deserialize, Serialize};

use super::outcomes::Span;
use crate::protocol::ApiError;
use crate::record::{BatchHeader, Marker};
use crate::types::{Offset, ProducerId};

/// What one producer of one partition is charged against `ringway.producer.memory.bytes`.
pub const PRODUCER_CHARGE_BYTES: usize = 384;
/// The most producers that a partition remembers. Beyond it the quietest are forgotten early.
pub const PRODUCERS_MAX: usize = 65_536;
/// How many are forgotten at once, so that finding them costs little per new producer.
const EVICTED_AT_ONCE: usize = PRODUCERS_MAX / 16;
/// The most open transactions, so that there are always producers to forget.
const OPEN_MAX: usize = PRODUCERS_MAX / 2;
/// A producer has at most this many batches in flight.
const BATCHES_KEPT: usize = 5;

/// What to do with a batch that is in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Admission {
    New,
    /// The log already holds it, here.
    Duplicate {
        base_offset: Offset,
        last_offset: Offset,
        max_timestamp: i64,
    },
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Producers {
    /// A tree, because clients choose the keys and a cheap hash could be flooded.
    known: BTreeMap<ProducerId, Producer>,
    /// The first offset of each open transaction.
    open: BTreeSet<Offset>,
}

/// [`Producers`] as a snapshot holds them.
///
/// A variant never changes, so neither may the fields of the types in it. More state is a new variant at the end.
#[derive(Debug, Serialize, Deserialize)]
pub enum StoredProducers {
    V1(Vec<(ProducerId, Producer)>),
}

/// One producer's epoch and latest batches.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Producer {
    epoch: i16,
    /// By the broker's clock, so that replaying old records does not expire a live producer.
    last_seen_ms: i64,
    /// Oldest first.
    batches: VecDeque<Appended>,
    /// The end and the time of its last batch of any kind.
    last_offset: Offset,
    last_timestamp: i64,
    /// Where its open transaction starts.
    open_from: Option<Offset>,
    /// That of its last marker, or -1.
    coordinator_epoch: i32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Appended {
    base_sequence: i32,
    last_sequence: i32,
    base_offset: Offset,
    last_offset: Offset,
    max_timestamp: i64,
}

impl Producers {
    /// Judges a batch at the leader. It changes nothing, so a batch that is refused later leaves no trace.
    pub fn check(&self, header: &BatchHeader) -> Result<Admission, ApiError> {
        let Some(id) = header.producer_id() else { return Ok(Admission::New) };
        let producer = self.known.get(&id);
        if let Some(duplicate) = producer.map(|producer| producer.check(id, header)).transpose()?.flatten() {
            return Ok(duplicate);
        }
        match (producer.and_then(|producer| producer.open_from), header.is_transactional()) {
            (Some(_), false) => {
                let message =
                    format!("producer {id} has a transaction open, but sent a batch that is not transactional");
                Err(ApiError::new(ResponseError::InvalidTxnState, message))
            }
            (None, true) if !header.is_control() && self.open.len() >= OPEN_MAX => {
                let message = format!("a partition may have {OPEN_MAX} transactions open at once");
                Err(ApiError::new(ResponseError::NotEnoughReplicas, message))
            }
            _ => Ok(Admission::New),
        }
    }

    pub fn check_epoch(&self, id: ProducerId, epoch: i16) -> Result<(), ApiError> {
        self.known.get(&id).map_or(Ok(()), |producer| producer.check_epoch(id, epoch))
    }

    /// Judges a marker at the leader, besides what [`Self::check`] makes of its header.
    pub fn check_marker(&self, id: ProducerId, marker: Marker) -> Result<(), ApiError> {
        match self.known.get(&id).map(|producer| producer.coordinator_epoch) {
            Some(seen) if seen > marker.coordinator_epoch => {
                let message = format!("producer {id} has had a marker from coordinator epoch {seen}");
                Err(ApiError::new(ResponseError::TransactionCoordinatorFenced, message))
            }
            _ => Ok(()),
        }
    }

    /// Notes a batch that was appended at `base_offset`, live or on replay. For a marker, [`Self::end`] must follow.
    pub fn record(&mut self, header: &BatchHeader, base_offset: Offset, now_wall_ms: i64) {
        let Some(id) = header.producer_id() else { return };
        let (epoch, last_offset) = (header.producer_epoch(), base_offset + header.last_offset_delta().into());
        let producer = self.known.entry(id).or_insert_with(|| Producer { coordinator_epoch: -1, ..Default::default() });
        (producer.last_seen_ms, producer.last_offset) = (now_wall_ms, last_offset);
        producer.last_timestamp = header.max_timestamp();
        if producer.epoch != epoch {
            producer.epoch = epoch;
            producer.batches.clear();
        }
        // Markers and offset commits are the broker's own, and take no sequence numbers.
        if header.base_sequence() >= 0 {
            if producer.batches.len() == BATCHES_KEPT {
                producer.batches.pop_front();
            }
            producer.batches.reserve_exact(BATCHES_KEPT - producer.batches.len());
            producer.batches.push_back(Appended {
                base_sequence: header.base_sequence(),
                last_sequence: header.last_sequence(),
                base_offset,
                last_offset,
                max_timestamp: header.max_timestamp(),
            });
        }
        if header.is_transactional() && !header.is_control() && producer.open_from.is_none() {
            producer.open_from = Some(base_offset);
            self.open.insert(base_offset);
        }
        if self.known.len() > PRODUCERS_MAX {
            self.keep_at_most(self.known.len() - EVICTED_AT_ONCE);
        }
    }

    /// Applies the marker whose header was just recorded, and gives the transaction that it ends, if one was open.
    pub fn end(&mut self, header: &BatchHeader, marker: Marker) -> Option<Span> {
        let id = header.producer_id()?;
        let producer = self.known.get_mut(&id)?;
        producer.coordinator_epoch = marker.coordinator_epoch;
        let first_offset = producer.open_from.take()?;
        self.open.remove(&first_offset);
        Some(Span { producer: id, first_offset, marker_offset: producer.last_offset })
    }

    pub fn knows(&self, id: ProducerId) -> bool {
        self.known.contains_key(&id)
    }

    /// Whether the producer has a transaction open in `epoch`.
    pub fn is_open(&self, id: ProducerId, epoch: i16) -> bool {
        self.known.get(&id).is_some_and(|producer| producer.epoch == epoch && producer.open_from.is_some())
    }

    /// Where the oldest open transaction starts.
    pub fn first_open(&self) -> Option<Offset> {
        self.open.first().copied()
    }

    pub fn describe(&self) -> Vec<ProducerState> {
        let describe = |(id, producer): (&ProducerId, &Producer)| {
            ProducerState::default()
                .with_producer_id(id.0.into())
                .with_producer_epoch(producer.epoch.into())
                .with_last_sequence(producer.batches.back().map_or(-1, |last| last.last_sequence))
                .with_last_timestamp(producer.last_timestamp)
                .with_coordinator_epoch(producer.coordinator_epoch)
                .with_current_txn_start_offset(Offset::to_wire(producer.open_from))
        };
        self.known.iter().map(describe).collect()
    }

    /// Forgets the producers that have written nothing for `expiration_ms` (`producer.id.expiration.ms`).
    pub fn expire(&mut self, now_wall_ms: i64, expiration_ms: i64) {
        self.known.retain(|_, producer| {
            producer.open_from.is_some() || now_wall_ms.saturating_sub(producer.last_seen_ms) < expiration_ms
        });
    }

    /// The last offset of each producer's last batch, which compaction must keep. A marker counts only if it
    /// is all that there is of the producer's epoch.
    pub fn last_offsets(&self) -> impl Iterator<Item = Offset> {
        self.known
            .values()
            .map(|producer| producer.batches.back().map_or(producer.last_offset, |last| last.last_offset))
    }

    pub fn count(&self) -> usize {
        self.known.len()
    }

    /// Forgets the quietest producers that have no transaction open, until `count` remain.
    ///
    /// Goes by offsets, not by the clock, so that a replay forgets the same producers.
    pub fn keep_at_most(&mut self, count: usize) {
        let Some(surplus @ 1..) = self.known.len().checked_sub(count) else { return };
        let closed = self.known.iter().filter(|(_, producer)| producer.open_from.is_none());
        let mut ranked: Vec<_> = closed.map(|(id, producer)| (producer.last_offset, *id)).collect();
        if ranked.len() > surplus {
            ranked.select_nth_unstable(surplus);
        }
        for (_, id) in ranked.iter().take(surplus) {
            self.known.remove(id);
        }
    }

    pub fn to_stored(&self) -> StoredProducers {
        StoredProducers::V1(self.known.iter().map(|(id, producer)| (*id, producer.clone())).collect())
    }

    pub fn from_stored(StoredProducers::V1(known): StoredProducers) -> Self {
        let open = known.iter().filter_map(|(_, producer)| producer.open_from).collect();
        Self { known: known.into_iter().collect(), open }
    }
}

impl Producer {
    fn check_epoch(&self, id: ProducerId, epoch: i16) -> Result<(), ApiError> {
        if epoch >= self.epoch {
            return Ok(());
        }
        let message = format!("producer {id} sent epoch {epoch}, but has already reached {}", self.epoch);
        Err(ApiError::new(ResponseError::InvalidProducerEpoch, message))
    }

    /// Gives the earlier copy of a batch that is a retry.
    fn check(&self, id: ProducerId, header: &BatchHeader) -> Result<Option<Admission>, ApiError> {
        let (epoch, sequence) = (header.producer_epoch(), header.base_sequence());
        self.check_epoch(id, epoch)?;
        let mut expected = 0;
        if epoch == self.epoch {
            let is_same =
                |sent: &&Appended| (sent.base_sequence, sent.last_sequence) == (sequence, header.last_sequence());
            if let Some(&Appended { base_offset, last_offset, max_timestamp, .. }) = self.batches.iter().find(is_same) {
                return Ok(Some(Admission::Duplicate { base_offset, last_offset, max_timestamp }));
            }
            expected = self.batches.back().map_or(0, |last| last.last_sequence.checked_add(1).unwrap_or(0));
        }
        if sequence >= 0 && sequence != expected {
            let message = format!("producer {id} sent sequence {sequence} in epoch {epoch}, but {expected} is next");
            return Err(ApiError::new(ResponseError::OutOfOrderSequenceNumber, message));
        }
        Ok(None)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::record::{BatchBuilder, Codec};

    const OUT_OF_ORDER: Result<i64, ResponseError> = Err(ResponseError::OutOfOrderSequenceNumber);

    #[derive(Default)]
    struct TestPartition {
        producers: Producers,
        end: Offset,
        now_ms: i64,
    }

    impl TestPartition {
        /// Gives the base offset that the producer is told.
        fn send(&mut self, id: i64, epoch: i16, sequence: i32, records: i64) -> Result<i64, ResponseError> {
            let mut builder = BatchBuilder::new(Codec::None).producer(ProducerId(id), epoch, sequence);
            (0..records).for_each(|_| builder.push(0, None, None, &[]));
            let header = BatchHeader::parse(&builder.finish()).unwrap();
            match self.producers.check(&header).map_err(|error| error.kind)? {
                Admission::Duplicate { base_offset, .. } => Ok(base_offset.0),
                Admission::New => {
                    self.producers.record(&header, self.end, self.now_ms);
                    self.end = self.end + records;
                    Ok(self.end.0 - records)
                }
            }
        }
    }

    #[test]
    fn a_retry_of_one_of_the_last_five_batches_gets_its_first_offset() {
        let mut partition = TestPartition::default();
        let mut send_seven = || (0..7).map(|batch| partition.send(1, 0, 2 * batch, 2)).collect::<Vec<_>>();
        let first = send_seven();
        let retried = send_seven();
        assert_eq!(retried[..2], [OUT_OF_ORDER; 2]);
        assert_eq!(retried[2..], first[2..]);
        assert_eq!(partition.end, Offset(14));
    }

    #[test]
    fn a_gap_or_a_partial_overlap_is_out_of_order() {
        let mut partition = TestPartition::default();
        partition.send(1, 0, 0, 4).unwrap();
        for (sequence, records) in [(5, 1), (0, 3), (0, 5), (1, 3), (3, 2)] {
            assert_eq!(partition.send(1, 0, sequence, records), OUT_OF_ORDER);
        }
        assert_eq!(partition.send(1, 0, 4, 1), Ok(4));
    }

    #[test]
    fn a_higher_epoch_starts_at_zero_and_fences_the_lower() {
        let mut partition = TestPartition::default();
        partition.send(1, 0, 0, 2).unwrap();
        assert_eq!(partition.send(1, 3, 2, 1), OUT_OF_ORDER);
        assert_eq!(partition.send(1, 3, 0, 2), Ok(2));
        assert_eq!(partition.send(1, 0, 0, 2), Err(ResponseError::InvalidProducerEpoch));
    }

    #[test]
    fn sequences_wrap_between_and_inside_batches() {
        for (records, following) in [(2, 0), (5, 3)] {
            let mut partition = TestPartition::default();
            assert_eq!(partition.send(1, 0, i32::MAX - 1, records), Ok(0));
            assert_eq!(partition.send(1, 0, following + 1, 1), OUT_OF_ORDER);
            assert_eq!(partition.send(1, 0, following, 1), Ok(records));
        }
    }

    #[test]
    fn an_expired_producer_may_resume_at_any_sequence() {
        let mut partition = TestPartition::default();
        partition.send(1, 0, 0, 1).unwrap();
        partition.now_ms = 1;
        partition.send(2, 0, 0, 1).unwrap();
        partition.producers.expire(100, 100);
        assert_eq!(partition.send(1, 0, 50, 1), Ok(2));
        assert_eq!(partition.send(2, 0, 50, 1), OUT_OF_ORDER);
    }

    #[test]
    fn making_room_spares_the_latest_producers_and_open_transactions() {
        let mut partition = TestPartition::default();
        (0..10).for_each(|id| assert_eq!(partition.send(id, 0, 0, 1), Ok(id)));
        partition.producers.known.get_mut(&ProducerId(2)).unwrap().open_from = Some(Offset(2));
        for (count, kept) in [(3, vec![2, 8, 9]), (0, vec![2])] {
            partition.producers.keep_at_most(count);
            assert_eq!(Vec::from_iter(partition.producers.known.keys().map(|id| id.0)), kept);
        }
    }

    #[test]
    fn beyond_the_cap_the_quietest_producers_are_forgotten() {
        let mut partition = TestPartition::default();
        for id in 0..PRODUCERS_MAX as i64 {
            partition.send(id, 0, 0, 1).unwrap();
        }
        partition.send(0, 0, 1, 1).unwrap();
        partition.send(i64::MAX, 0, 0, 1).unwrap();
        assert!(partition.producers.known.len() <= PRODUCERS_MAX);
        assert_eq!(partition.send(0, 0, 50, 1), OUT_OF_ORDER);
        assert!(partition.send(1, 0, 50, 1).is_ok());
    }
}
