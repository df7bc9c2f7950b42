//! What each request does to one transactional id, by Apache's rules. Nothing here changes anything.

use kafka_protocol::ResponseError::{self, InvalidProducerIdMapping, InvalidTxnState, ProducerFenced};

use super::record::{Phase, Transaction};
use super::{Partitions, Producer, Protocol, Response, TopicPartition};
use crate::group::keep;
use crate::record::Outcome;
use crate::types::ProducerId;

/// The last epoch that a producer gets. The one above it is for the markers that fence this one.
pub const LAST_EPOCH: i16 = i16::MAX - 1;

pub struct Scope<'a> {
    pub now_wall_ms: i64,
    pub new_producer_id: &'a mut dyn FnMut() -> Option<ProducerId>,
}

impl Scope<'_> {
    /// Clients retry after this error, and the driver fetches more ids meanwhile.
    fn require_producer_id(&mut self) -> Result<ProducerId, ResponseError> {
        (self.new_producer_id)().ok_or(ResponseError::CoordinatorLoadInProgress)
    }
}

pub enum Ruling {
    Answer(Response),
    Store(Transaction, Response),
    /// The open transaction is aborted, and the client is told to ask again.
    Fence(Transaction),
}

impl Transaction {
    pub(super) fn first(scope: &mut Scope, timeout_ms: i32) -> Result<Ruling, ResponseError> {
        let producer = Producer { id: scope.require_producer_id()?, epoch: 0 };
        Ok(Ruling::Store(Self::empty(scope, producer, timeout_ms), Response::Producer(producer)))
    }

    fn empty(scope: &Scope, producer: Producer, timeout_ms: i32) -> Self {
        Self {
            producer,
            last_epoch: None,
            previous_id: None,
            next_id: None,
            timeout_ms,
            phase: Phase::Empty,
            protocol: Protocol::V1,
            partitions: Partitions::new(),
            started_ms: -1,
            updated_ms: scope.now_wall_ms,
        }
    }

    pub(super) fn init(
        &self,
        scope: &mut Scope,
        timeout_ms: i32,
        held: Option<Producer>,
    ) -> Result<Ruling, ResponseError> {
        let is_retry = held.is_some_and(|held| Some(held.epoch) == self.last_epoch && self.follows(held));
        // Apache aborts the open transaction before it looks at the epoch, which lets a zombie abort its successor's.
        if held.is_some_and(|held| held != self.producer) && (!is_retry || self.phase == Phase::Ongoing) {
            return Err(ProducerFenced);
        }
        if self.phase == Phase::Ongoing {
            return Ok(Ruling::Fence(self.fenced(scope)));
        }
        let (producer, previous_id) = match self.producer {
            Producer { epoch: ..=LAST_EPOCH, .. } if is_retry => (self.producer, self.previous_id),
            Producer { id, epoch: epoch @ ..LAST_EPOCH } => (Producer { id, epoch: epoch + 1 }, None),
            Producer { id, .. } => (Producer { id: scope.require_producer_id()?, epoch: 0 }, Some(id)),
        };
        let last_epoch = held.map(|held| held.epoch);
        let next = Self { last_epoch, previous_id, ..Self::empty(scope, producer, timeout_ms) };
        Ok(Ruling::Store(next, Response::Producer(producer)))
    }

    pub(super) fn add(
        &self,
        scope: &Scope,
        producer: Producer,
        partitions: &[TopicPartition],
        protocol: Protocol,
    ) -> Result<Ruling, ResponseError> {
        let missing = self.missing(producer, partitions)?;
        let (is_ongoing, done) = (self.phase == Phase::Ongoing, Response::Missing(Partitions::new()));
        if is_ongoing && missing.is_empty() {
            return Ok(Ruling::Answer(done));
        }
        let started_ms = if is_ongoing { self.started_ms } else { scope.now_wall_ms };
        let mut next =
            Self { phase: Phase::Ongoing, protocol, started_ms, updated_ms: scope.now_wall_ms, ..self.clone() };
        next.partitions.extend(missing.into_iter().map(|(topic, index)| (keep(&topic), index)));
        Ok(Ruling::Store(next, done))
    }

    pub(super) fn missing(&self, producer: Producer, wanted: &[TopicPartition]) -> Result<Partitions, ResponseError> {
        self.check(producer)?;
        Ok(wanted.iter().filter(|partition| !self.partitions.contains(partition)).cloned().collect())
    }

    pub(super) fn end(
        &self,
        scope: &mut Scope,
        producer: Producer,
        outcome: Outcome,
        protocol: Protocol,
    ) -> Result<Ruling, ResponseError> {
        let repeat = || match self.phase == Phase::Complete(outcome) {
            true if self.producer.epoch > LAST_EPOCH => Err(ProducerFenced),
            true => Ok(Ruling::Answer(Response::Producer(self.producer))),
            false => Err(InvalidTxnState),
        };
        if protocol == Protocol::V2 && self.follows(producer) {
            return if matches!(self.phase, Phase::Complete(_)) { repeat() } else { Err(ProducerFenced) };
        }
        self.check(producer)?;
        let decided = match (protocol, self.phase, outcome) {
            (Protocol::V1, Phase::Ongoing, _) => Self { protocol, ..self.prepared(scope, outcome) },
            (Protocol::V1, ..) => return repeat(),
            // A producer that does not know whether it has added anything must be able to abort.
            (Protocol::V2, Phase::Ongoing, _) | (Protocol::V2, _, Outcome::Abort) => {
                let next_id = (producer.epoch == LAST_EPOCH).then(|| scope.require_producer_id()).transpose()?;
                self.prepared(scope, outcome).with_next_epoch(next_id)
            }
            (Protocol::V2, ..) => return Err(InvalidTxnState),
        };
        let successor = decided.successor();
        Ok(Ruling::Store(decided, Response::Producer(successor)))
    }

    /// The open transaction aborted against its producer's will. That never waits for a new id: the next init can.
    pub(super) fn fenced(&self, scope: &mut Scope) -> Self {
        let next_id = (self.producer.epoch == LAST_EPOCH).then(|| (scope.new_producer_id)()).flatten();
        self.prepared(scope, Outcome::Abort).with_next_epoch(next_id)
    }

    /// What a decided transaction becomes once its markers are written.
    pub(super) fn completed(&self, outcome: Outcome, now_wall_ms: i64) -> Self {
        Self {
            producer: self.successor(),
            previous_id: self.next_id.map(|_| self.producer.id),
            next_id: None,
            phase: Phase::Complete(outcome),
            partitions: Partitions::new(),
            updated_ms: now_wall_ms,
            ..*self
        }
    }

    fn prepared(&self, scope: &Scope, outcome: Outcome) -> Self {
        let started_ms = if self.phase == Phase::Ongoing { self.started_ms } else { scope.now_wall_ms };
        Self { phase: Phase::Prepare(outcome), started_ms, updated_ms: scope.now_wall_ms, ..self.clone() }
    }

    fn with_next_epoch(self, next_id: Option<ProducerId>) -> Self {
        let Producer { id, epoch } = self.producer;
        let producer = Producer { id, epoch: epoch.saturating_add(1) };
        Self { producer, last_epoch: Some(epoch), next_id, protocol: Protocol::V2, ..self }
    }

    fn successor(&self) -> Producer {
        self.next_id.map_or(self.producer, |id| Producer { id, epoch: 0 })
    }

    /// Whether the producer came right after `earlier`.
    fn follows(&self, earlier: Producer) -> bool {
        match self.producer {
            Producer { epoch: 0, .. } => self.previous_id == Some(earlier.id) && earlier.epoch == LAST_EPOCH,
            Producer { id, epoch } => earlier == Producer { id, epoch: epoch - 1 },
        }
    }

    fn check(&self, producer: Producer) -> Result<(), ResponseError> {
        if producer.id != self.producer.id {
            return Err(InvalidProducerIdMapping);
        }
        if producer.epoch == self.producer.epoch && producer.epoch <= LAST_EPOCH { Ok(()) } else { Err(ProducerFenced) }
    }
}
