//! The rules for changing the metadata: a [`Command`] in, records and an [`Outcome`] out.
//!
//! The controller does no I/O, reads no clock and draws topic ids from the source that it is given.
//!
//! - Each decision sees all earlier ones, committed or not. So the caller logs the records in order, and holds
//!   every outcome back, a refusal too, until all records before it are committed.
//! - The topics of one command succeed or fail one by one, and a topic that fails leaves no record.
//! - No series of commands grows the image beyond the limits below.

mod change;
mod configs;
mod isr;
mod placement;
#[cfg(test)]
pub(crate) mod tests;
mod topics;

use std::ops::Range;
use std::sync::Arc;

use kafka_protocol::ResponseError;

pub use configs::{ConfigChange, ConfigEdit, TopicEdit};
pub use isr::IsrChange;
pub use topics::{Growth, NewTopic, TopicRef};

use crate::config::BrokerConfig;
use crate::metadata::{Broker, Image, Partition, Record, Topic};
use crate::protocol::ApiError;
use crate::types::{BrokerEpoch, NodeId, TopicId};

/// The most partitions that one request may create, as on Apache.
pub const REQUEST_PARTITIONS_MAX: usize = 10_000;

/// The most partitions in the cluster. Each takes memory on every node, even when it is empty.
pub const CLUSTER_PARTITIONS_MAX: usize = 100_000;

/// The most that the overrides of all topics may hold together.
const CLUSTER_OVERRIDES_MAX_BYTES: usize = 32 << 20;

/// How many producer ids one command hands out. A restart wastes what is left of a block.
const PRODUCER_ID_BLOCK: i64 = 1000;

/// A request to change the metadata. With `validate_only`, the outcome is the same but nothing changes.
#[derive(Clone, Debug, PartialEq)]
pub enum Command {
    RegisterBroker(Broker),
    CreateTopics {
        topics: Vec<NewTopic>,
        validate_only: bool,
    },
    DeleteTopics(Vec<TopicRef>),
    CreatePartitions {
        topics: Vec<Growth>,
        validate_only: bool,
    },
    AlterTopicConfigs {
        topics: Vec<TopicEdit>,
        validate_only: bool,
    },
    AllocateProducerIds,
    /// Sent by a leader. Refused as a whole if `broker_epoch` is not that of its present run.
    AlterPartitions {
        broker: NodeId,
        broker_epoch: BrokerEpoch,
        changes: Vec<IsrChange>,
    },
}

/// What became of one topic of a command: the topic as the command left it, or as it was when deleted.
pub type TopicResult = Result<Arc<Topic>, ApiError>;

/// The answer to a command.
#[derive(Clone, Debug, PartialEq)]
pub enum Outcome {
    Registered,
    /// One result for each topic of the command, in its order.
    Topics(Vec<TopicResult>),
    /// One result for each partition of the command, in its order: the partition as the command left it.
    /// A change that ends a reassignment can leave it with another leader.
    Partitions(Vec<Result<Partition, ApiError>>),
    /// Ids that were never handed out before, and never will be again.
    ProducerIds(Range<i64>),
}

/// The records that carry a command out, all or none, and the answer to give once they are committed.
#[derive(Debug)]
pub struct Decision {
    pub records: Vec<Record>,
    pub outcome: Result<Outcome, ApiError>,
}

/// Decides a run of commands, starting from an image.
pub struct Controller<'a> {
    /// Includes the effect of every record decided so far.
    image: Image,
    config: &'a BrokerConfig,
    draw_topic_id: &'a mut dyn FnMut() -> TopicId,
    /// The records of the command being decided.
    records: Vec<Record>,
}

impl<'a> Controller<'a> {
    pub fn new(image: Image, config: &'a BrokerConfig, draw_topic_id: &'a mut dyn FnMut() -> TopicId) -> Self {
        Self { image, config, draw_topic_id, records: Vec::new() }
    }

    pub fn decide(&mut self, command: Command) -> Decision {
        let outcome = match command {
            Command::RegisterBroker(broker) => Ok(self.register(broker)),
            Command::CreateTopics { topics, validate_only } => self
                .check_request_size(&topics)
                .map(|()| self.for_each_topic(topics, validate_only, Self::create_topic)),
            Command::DeleteTopics(topics) => Ok(self.delete_topics(&topics)),
            Command::CreatePartitions { topics, validate_only } => {
                let count_before = self.image.partition_count();
                Ok(self.for_each_topic(topics, validate_only, |this, growth| this.grow_topic(growth, count_before)))
            }
            Command::AlterTopicConfigs { topics, validate_only } => {
                Ok(self.for_each_topic(topics, validate_only, Self::alter_topic))
            }
            Command::AllocateProducerIds => Ok(self.allocate_producer_ids()),
            Command::AlterPartitions { broker, broker_epoch, changes } => {
                self.alter_partitions(broker, broker_epoch, &changes)
            }
        };
        Decision { records: std::mem::take(&mut self.records), outcome }
    }

    fn register(&mut self, broker: Broker) -> Outcome {
        // The last run may have lost its unsynced tail. New epochs let clients see that those offsets were rewritten.
        if self.image.broker(broker.id).is_some() {
            self.emit(Record::LeaderRestarted(broker.id));
        }
        self.emit(Record::Broker(broker));
        Outcome::Registered
    }

    fn allocate_producer_ids(&mut self) -> Outcome {
        let first = self.image.next_producer_id();
        let next = first.checked_add(PRODUCER_ID_BLOCK).expect("a million blocks a second would last for centuries");
        self.emit(Record::ProducerIds { next });
        Outcome::ProducerIds(first..next)
    }

    fn for_each_topic<T>(
        &mut self,
        topics: Vec<T>,
        validate_only: bool,
        mut decide: impl FnMut(&mut Self, T) -> TopicResult,
    ) -> Outcome {
        let before = validate_only.then(|| self.image.clone());
        let results = topics.into_iter().map(|topic| decide(self, topic)).collect();
        if let Some(before) = before {
            self.image = before;
            self.records.clear();
        }
        Outcome::Topics(results)
    }

    fn emit(&mut self, record: Record) {
        (self.image, _) = self.image.apply([record.clone()], self.config).expect("the record was checked first");
        self.records.push(record);
    }

    fn current_run(&self, id: NodeId, epoch: BrokerEpoch) -> Result<&Broker, ApiError> {
        let stale = || ApiError::new(ResponseError::StaleBrokerEpoch, "This run of the broker is not registered.");
        self.image.broker(id).filter(|broker| broker.epoch == epoch).ok_or_else(stale)
    }

    fn existing_topic(&self, name: &str) -> TopicResult {
        let unknown = || ApiError::new(ResponseError::UnknownTopicOrPartition, "No topic has this name.");
        self.image.topic(name).cloned().ok_or_else(unknown)
    }
}
