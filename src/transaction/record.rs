//! The records of `__transaction_state`, in Apache's format, so that its tools can read them.
//!
//! Each holds all of one transactional id's state, so compaction may keep only the last.

use super::{Partitions, Producer, Protocol, Text, TopicPartition};
use crate::group::codec::{Malformed, Reader, Writer};
use crate::record::Outcome;
use crate::types::ProducerId;

const KEY_TYPE: i16 = 0;
const FLEXIBLE_VERSION: i16 = 1;

const TAG_PREVIOUS_ID: usize = 0;
const TAG_NEXT_ID: usize = 1;
const TAG_PROTOCOL: usize = 2;
/// Ours, far from Apache's. It keeps this in memory only, so that its failover fences a producer that was retrying.
const TAG_LAST_EPOCH: usize = 10_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Empty,
    Ongoing,
    /// Decided, and waiting for its markers.
    Prepare(Outcome),
    Complete(Outcome),
}

impl Phase {
    /// With Apache's names, in the order of its numbers.
    pub const ALL: [(Self, &str); 6] = [
        (Self::Empty, "Empty"),
        (Self::Ongoing, "Ongoing"),
        (Self::Prepare(Outcome::Commit), "PrepareCommit"),
        (Self::Prepare(Outcome::Abort), "PrepareAbort"),
        (Self::Complete(Outcome::Commit), "CompleteCommit"),
        (Self::Complete(Outcome::Abort), "CompleteAbort"),
    ];

    fn number(self) -> usize {
        Self::ALL.iter().position(|(phase, _)| *phase == self).expect("every phase is listed")
    }

    pub fn name(self) -> &'static str {
        Self::ALL[self.number()].1
    }
}

/// A transactional id's producer, and its latest transaction.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Transaction {
    pub producer: Producer,
    /// The epoch before this one, if its holder may still be retrying the request that raised it.
    pub last_epoch: Option<i16>,
    /// The id that ran out of epochs, until the next epoch of the new one.
    pub previous_id: Option<ProducerId>,
    /// The id that takes over once the markers are written.
    pub next_id: Option<ProducerId>,
    pub timeout_ms: i32,
    pub phase: Phase,
    pub protocol: Protocol,
    pub partitions: Partitions,
    /// -1 before the producer's first transaction.
    pub started_ms: i64,
    pub updated_ms: i64,
}

/// The new state of one id. `None` is a tombstone.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    pub(super) id: Text,
    pub(super) value: Option<Transaction>,
}

impl Record {
    /// Replaces the contents of both buffers. `value` is left empty for a tombstone.
    pub fn encode(&self, key: &mut Vec<u8>, value: &mut Vec<u8>) {
        key.clear();
        value.clear();
        Writer::new(key).int16(KEY_TYPE).text(&self.id);
        if let Some(transaction) = &self.value {
            transaction.write(&mut Writer::new(value));
        }
    }

    /// Gives `None` for a type of record that this version does not know, which a later one may have written.
    pub fn decode(key: &[u8], value: Option<&[u8]>) -> Result<Option<Self>, Malformed> {
        let mut key = Reader::new(key);
        if key.int16()? != KEY_TYPE {
            return Ok(None);
        }
        Ok(Some(Self { id: key.text()?, value: value.map(Reader::new).map(Transaction::read).transpose()? }))
    }
}

impl Transaction {
    fn write(&self, writer: &mut Writer) {
        writer.int16(FLEXIBLE_VERSION).is_flexible = true;
        writer.int64(self.producer.id.0).int16(self.producer.epoch).int32(self.timeout_ms);
        writer.int8(self.phase.number() as i8).array(by_topic(&self.partitions), |writer, (topic, indexes)| {
            writer.text(&topic).array(indexes, Writer::int32).end()
        });
        let (previous_id, next_id) = [self.previous_id, self.next_id].map(|id| id.map(|id| id.0.to_be_bytes())).into();
        let protocol = (self.protocol == Protocol::V2).then_some(2i16.to_be_bytes());
        writer.int64(self.updated_ms).int64(self.started_ms).end_with_fields(&[
            (TAG_PREVIOUS_ID, previous_id.as_ref().map(|bytes| &bytes[..])),
            (TAG_NEXT_ID, next_id.as_ref().map(|bytes| &bytes[..])),
            (TAG_PROTOCOL, protocol.as_ref().map(|bytes| &bytes[..])),
            (TAG_LAST_EPOCH, self.last_epoch.map(i16::to_be_bytes).as_ref().map(|bytes| &bytes[..])),
        ]);
    }

    fn read(mut reader: Reader) -> Result<Self, Malformed> {
        reader.is_flexible = match reader.int16()? {
            0 => false,
            FLEXIBLE_VERSION => true,
            _ => return Err(Malformed),
        };
        let producer = Producer::from_wire(reader.int64()?, reader.int16()?);
        let timeout_ms = reader.int32()?;
        let (phase, _) = *Phase::ALL.get(reader.int8()? as usize).ok_or(Malformed)?;
        let topics: Vec<Vec<TopicPartition>> = reader.array(|reader| {
            let topic = reader.text()?;
            let partitions = reader.array(|reader| Ok((topic.clone(), reader.int32()?)))?;
            reader.end().map(|_| partitions)
        })?;
        let mut transaction = Self {
            producer,
            last_epoch: None,
            previous_id: None,
            next_id: None,
            timeout_ms,
            phase,
            protocol: Protocol::V1,
            partitions: topics.into_iter().flatten().collect(),
            updated_ms: reader.int64()?,
            started_ms: reader.int64()?,
        };
        reader.end_with_fields(|tag, mut field| {
            match tag {
                TAG_PREVIOUS_ID => transaction.previous_id = ProducerId::from_wire(field.int64()?),
                TAG_NEXT_ID => transaction.next_id = ProducerId::from_wire(field.int64()?),
                TAG_PROTOCOL => transaction.protocol = Protocol::of(field.int16()?, 2),
                TAG_LAST_EPOCH => transaction.last_epoch = Some(field.int16()?),
                _ => {}
            }
            Ok(())
        })?;
        Ok(transaction)
    }
}

/// Gathers neighbouring partitions under their topics, as every message lists them.
pub fn by_topic<'a>(partitions: impl IntoIterator<Item = &'a TopicPartition>) -> Vec<(Text, Vec<i32>)> {
    let mut topics: Vec<(Text, Vec<i32>)> = Vec::new();
    for (name, index) in partitions {
        match topics.last_mut() {
            Some((topic, indexes)) if topic == name => indexes.push(*index),
            _ => topics.push((name.clone(), vec![*index])),
        }
    }
    topics
}
