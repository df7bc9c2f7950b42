//! What the controller is asked, and what it answers. Both travel between nodes, in postcard.

use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{BrokerEdit, Growth, IsrChange, Loss, Move, NewTopic, QuotaEdit, ScramEdit, TopicEdit, TopicRef};
use crate::config::Address;
use crate::metadata::{Broker, Overrides, Partition, Topic};
use crate::protocol::ApiError;
use crate::security::{Acl, AclFilter};
use crate::types::{BrokerEpoch, DirectoryId, NodeId, PartitionId, TopicId};

/// A request to change the metadata. With `validate_only`, the outcome is the same but nothing changes.
///
/// One with a `broker_epoch` is refused as a whole unless that is the epoch of the broker's present run.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Command {
    /// Begins a run, fenced. `clean_epoch` is that of the last run, if it synced everything as it stopped.
    RegisterBroker {
        broker: Broker,
        clean_epoch: Option<BrokerEpoch>,
    },
    UnfenceBroker {
        broker: NodeId,
        broker_epoch: BrokerEpoch,
    },
    FenceBroker {
        broker: NodeId,
        broker_epoch: BrokerEpoch,
    },
    /// Fences a run for good.
    ShutDownBroker {
        broker: NodeId,
        broker_epoch: BrokerEpoch,
    },
    /// Reports the replicas in a log folder that has failed.
    FailReplicas {
        broker: NodeId,
        broker_epoch: BrokerEpoch,
        partitions: Vec<PartitionId>,
    },
    UnregisterBroker(NodeId),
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
    AlterBrokerConfigs {
        brokers: Vec<BrokerEdit>,
        validate_only: bool,
    },
    AllocateProducerIds,
    /// Sent by a leader.
    AlterPartitions {
        broker: NodeId,
        broker_epoch: BrokerEpoch,
        changes: Vec<IsrChange>,
    },
    /// Elects the preferred leaders, or any. Without `partitions`, it does so wherever that is needed.
    ElectLeaders {
        is_unclean: bool,
        partitions: Option<ByTopic<()>>,
    },
    Reassign {
        moves: ByTopic<Move>,
        may_change_factor: bool,
    },
    /// Reports the replicas in which a start found less than the last run had stored.
    ReportLosses {
        broker: NodeId,
        broker_epoch: BrokerEpoch,
        losses: Vec<(PartitionId, Loss)>,
    },
    AlterQuotas {
        edits: Vec<QuotaEdit>,
        validate_only: bool,
    },
    CreateAcls(Vec<Acl>),
    DeleteAcls(Vec<AclFilter>),
    AlterScram(Vec<ScramEdit>),
}

/// Something for each of some partitions, by topic name and index.
pub type ByTopic<T> = Vec<(String, Vec<(i32, T)>)>;

/// A topic as a command left it, or as it was when deleted.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TopicSummary {
    pub id: TopicId,
    pub name: Arc<str>,
    pub partition_count: usize,
    pub replication_factor: usize,
    pub overrides: Overrides,
}

/// What became of one topic of a command.
pub type TopicResult = Result<TopicSummary, ApiError>;

/// The answer to a command. A list has one result for each item of the command, in its order.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Outcome {
    Done,
    Topics(Vec<TopicResult>),
    Each(Vec<Result<(), ApiError>>),
    /// Each partition as the command left it. A change that ends a reassignment can leave it with another leader.
    Partitions(Vec<Result<Partition, ApiError>>),
    ByTopic(ByTopic<Result<(), ApiError>>),
    /// Ids that were never handed out before, and never will be again.
    ProducerIds(Range<i64>),
    Quorum(QuorumStatus),
    /// The ACLs that each filter deleted.
    Acls(Vec<Result<Vec<Acl>, ApiError>>),
}

/// The quorum, as its leader sees it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct QuorumStatus {
    pub leader: NodeId,
    pub term: u64,
    pub commit_index: u64,
    pub members: Vec<QuorumMember>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct QuorumMember {
    pub node: NodeId,
    pub directory: DirectoryId,
    pub address: Option<Address>,
    pub is_voter: bool,
    /// The last entry that it is known to hold.
    pub last_index: u64,
    /// How long ago it answered, if it ever did.
    pub silent_ms: Option<u64>,
}

impl From<&Topic> for TopicSummary {
    fn from(topic: &Topic) -> Self {
        Self {
            id: topic.id,
            name: topic.name.clone(),
            partition_count: topic.partitions.len(),
            replication_factor: topic.replication_factor(),
            overrides: topic.overrides.clone(),
        }
    }
}

impl Command {
    /// Whether it may be sent again when its answer is lost.
    pub fn is_repeatable(&self) -> bool {
        use Command::*;
        matches!(
            self,
            RegisterBroker { .. }
                | UnfenceBroker { .. }
                | ShutDownBroker { .. }
                | FailReplicas { .. }
                | ReportLosses { .. }
                | AllocateProducerIds
        )
    }

    /// Whether it stands for an admin request, and not for a broker's own business.
    pub fn is_from_client(&self) -> bool {
        use Command::*;
        matches!(
            self,
            UnregisterBroker(_)
                | CreateTopics { .. }
                | DeleteTopics(_)
                | CreatePartitions { .. }
                | AlterTopicConfigs { .. }
                | AlterBrokerConfigs { .. }
                | AlterQuotas { .. }
                | CreateAcls(_)
                | DeleteAcls(_)
                | AlterScram(_)
                | ElectLeaders { .. }
                | Reassign { .. }
        )
    }

    /// Whether an outcome has the shape that those who sent this command count on.
    pub fn is_answered_by(&self, outcome: &Outcome) -> bool {
        let has_topics = |count| matches!(outcome, Outcome::Topics(results) if results.len() == count);
        let has_each = |count| matches!(outcome, Outcome::Each(results) if results.len() == count);
        match self {
            Self::CreateTopics { topics, .. } => has_topics(topics.len()),
            Self::DeleteTopics(topics) => has_topics(topics.len()),
            Self::CreatePartitions { topics, .. } => has_topics(topics.len()),
            Self::AlterTopicConfigs { topics, .. } => has_topics(topics.len()),
            Self::AlterBrokerConfigs { brokers, .. } => has_each(brokers.len()),
            Self::AlterQuotas { edits, .. } => has_each(edits.len()),
            Self::AlterPartitions { changes, .. } => {
                matches!(outcome, Outcome::Partitions(results) if results.len() == changes.len())
            }
            Self::AlterScram(edits) => has_each(edits.len()),
            Self::CreateAcls(acls) => has_each(acls.len()),
            Self::DeleteAcls(filters) => matches!(outcome, Outcome::Acls(results) if results.len() == filters.len()),
            Self::AllocateProducerIds => matches!(outcome, Outcome::ProducerIds(_)),
            Self::ElectLeaders { .. } | Self::Reassign { .. } => matches!(outcome, Outcome::ByTopic(_)),
            Self::RegisterBroker { .. }
            | Self::UnfenceBroker { .. }
            | Self::FenceBroker { .. }
            | Self::ShutDownBroker { .. }
            | Self::FailReplicas { .. }
            | Self::ReportLosses { .. }
            | Self::UnregisterBroker(_) => *outcome == Outcome::Done,
        }
    }
}
