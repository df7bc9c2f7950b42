//! The rules for changing the metadata: a [`Command`] in, records and an [`Outcome`] out.
//!
//! The controller does no I/O, reads no clock and draws topic ids from the source that it is given.
//!
//! - Each decision sees all earlier ones, committed or not. So the caller logs the records in order, and holds
//!   every outcome back, a refusal too, until all records before it are committed.
//! - The topics of one command succeed or fail one by one, and a topic that fails leaves no record.
//! - No series of commands grows the image beyond the limits below.

mod acls;
mod broker_configs;
mod brokers;
mod change;
mod command;
mod configs;
mod elections;
mod isr;
mod placement;
mod quotas;
mod reassignment;
mod scram;
#[cfg(test)]
pub(crate) mod tests;
mod topics;

use std::sync::Arc;

use kafka_protocol::ResponseError;

pub use broker_configs::BrokerEdit;
pub use change::Loss;
pub use command::{ByTopic, Command, Outcome, QuorumMember, QuorumStatus, TopicResult, TopicSummary};
pub use configs::{ConfigChange, ConfigEdit, TopicEdit};
pub use isr::IsrChange;
pub use quotas::QuotaEdit;
pub use reassignment::Move;
pub use scram::ScramEdit;
pub use topics::{Growth, METADATA_TOPIC, NewTopic, TopicRef};

use crate::config::BrokerConfig;
use crate::metadata::{Broker, Image, Record, Topic};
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

type Found = Result<Arc<Topic>, ApiError>;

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
            Command::RegisterBroker { broker, clean_epoch } => Ok(self.register(broker, clean_epoch)),
            Command::UnfenceBroker { broker, broker_epoch } => self.unfence(broker, broker_epoch),
            Command::FenceBroker { broker, broker_epoch } => self.fence(broker, broker_epoch, false),
            Command::ShutDownBroker { broker, broker_epoch } => self.fence(broker, broker_epoch, true),
            Command::FailReplicas { broker, broker_epoch, partitions } => {
                self.fail_replicas(broker, broker_epoch, &partitions)
            }
            Command::ReportLosses { broker, broker_epoch, losses } => self.note_losses(broker, broker_epoch, &losses),
            Command::UnregisterBroker(broker) => self.unregister(broker),
            Command::ElectLeaders { is_unclean, partitions } => Ok(self.elect_leaders(is_unclean, partitions)),
            Command::Reassign { moves, may_change_factor } => Ok(self.reassign(moves, may_change_factor)),
            Command::AlterBrokerConfigs { brokers, validate_only } => {
                Ok(Outcome::Each(brokers.into_iter().map(|edit| self.alter_broker(edit, validate_only)).collect()))
            }
            Command::AlterQuotas { edits, validate_only } => {
                Ok(Outcome::Each(edits.into_iter().map(|edit| self.alter_quotas(edit, validate_only)).collect()))
            }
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
            Command::AlterScram(edits) => Ok(Outcome::Each(edits.into_iter().map(|it| self.alter_scram(it)).collect())),
            Command::CreateAcls(acls) => self.create_acls(acls),
            Command::DeleteAcls(filters) => Ok(self.delete_acls(&filters)),
            Command::AllocateProducerIds => Ok(self.allocate_producer_ids()),
            Command::AlterPartitions { broker, broker_epoch, changes } => {
                self.alter_partitions(broker, broker_epoch, &changes)
            }
        };
        Decision { records: std::mem::take(&mut self.records), outcome }
    }

    /// The image with the effect of every record decided so far.
    pub fn into_image(self) -> Image {
        self.image
    }

    /// This node's settings, the dynamic ones included.
    fn config_in_force(&self) -> &BrokerConfig {
        self.image.config().map_or(self.config, Arc::as_ref)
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
        mut decide: impl FnMut(&mut Self, T) -> Found,
    ) -> Outcome {
        let before = validate_only.then(|| self.image.clone());
        let results =
            topics.into_iter().map(|topic| decide(self, topic).map(|topic| TopicSummary::from(&*topic))).collect();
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

    fn existing_topic(&self, name: &str) -> Found {
        let unknown = || ApiError::new(ResponseError::UnknownTopicOrPartition, "No topic has this name.");
        self.image.topic(name).cloned().ok_or_else(unknown)
    }
}
