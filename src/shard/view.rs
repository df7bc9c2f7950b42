//! The metadata as shards see it: an image, and the place of each partition on this node.

use std::sync::{Arc, OnceLock};

use imbl::shared_ptr::DefaultSharedPtr;
use kafka_protocol::ResponseError;
use rustc_hash::FxBuildHasher;
use uuid::Uuid;

use crate::config::BrokerConfig;
use crate::group::partition_for;
use crate::metadata::{Delta, Image, TOPIC_NAME_MAX_BYTES, Topic};
use crate::runtime::lanes::ShardId;
use crate::types::{PartitionId, TopicId};

#[derive(Clone, Default)]
pub struct View {
    pub image: Arc<Image>,
    pub(super) topics: imbl::GenericHashMap<TopicId, Placed, FxBuildHasher, DefaultSharedPtr>,
}

/// A topic, and where its partitions are.
#[derive(Clone)]
pub struct Placed {
    pub topic: Arc<Topic>,
    /// By index. A partition has one if its replicas name this node.
    pub(super) places: Arc<[Option<Place>]>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Place {
    pub shard: ShardId,
    /// An index into `log.dirs`.
    pub disk: usize,
    /// Whether this node was the preferred leader when the place was chosen.
    pub is_preferred: bool,
}

/// A partition, and the shard to ask about it.
#[derive(Clone, Copy)]
pub struct Owner {
    pub shard: ShardId,
    pub partition: PartitionId,
}

impl View {
    /// This node's settings, the dynamic ones included.
    pub fn config(&self) -> &Arc<BrokerConfig> {
        self.image.config().expect("shards start once there is metadata")
    }

    pub fn by_id(&self, id: Uuid) -> Result<&Placed, ResponseError> {
        self.topics.get(&TopicId(id)).ok_or(ResponseError::UnknownTopicId)
    }

    pub fn by_name(&self, name: &str) -> Result<&Placed, ResponseError> {
        // Handlers ask once for each partition, and a client's name may have 32 KiB to hash.
        let topic = (name.len() <= TOPIC_NAME_MAX_BYTES).then(|| self.image.topic(name)).flatten();
        topic.and_then(|topic| self.topics.get(&topic.id)).ok_or(ResponseError::UnknownTopicOrPartition)
    }

    /// The way to the partition of an internal topic that holds a group or a transactional id.
    pub fn coordinator(&self, topic: &str, key: &str) -> Result<Owner, ResponseError> {
        let owner = |placed: &Placed| placed.owner(partition_for(key, placed.topic.partitions.len() as i32));
        self.by_name(topic).and_then(owner).map_err(|_| ResponseError::NotCoordinator)
    }
}

impl Placed {
    /// The way to this node's replica, whether it leads or follows.
    pub fn owner(&self, index: i32) -> Result<Owner, ResponseError> {
        let place = usize::try_from(index).ok().and_then(|index| self.places.get(index));
        let shard =
            place.ok_or(ResponseError::UnknownTopicOrPartition)?.ok_or(ResponseError::NotLeaderOrFollower)?.shard;
        Ok(Owner { shard, partition: PartitionId { topic: self.topic.id, index } })
    }
}

/// One link in the chain of changes that every shard follows. Linking it publishes it to all shards at once.
pub struct Update {
    pub(super) view: View,
    pub(super) delta: Delta,
    pub(super) next: OnceLock<Arc<Update>>,
}

impl Update {
    pub(super) fn next(&self) -> Option<Arc<Update>> {
        self.next.get().cloned()
    }
}
