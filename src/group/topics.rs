//! What a coordinator needs to know about topics, and sets of their partitions.

use std::collections::BTreeSet;

use crate::metadata::Image;
use crate::types::{PartitionId, TopicId};

pub type Partitions = BTreeSet<PartitionId>;

/// The topics that exist. They must be at least as recent as the coordinator's log, because the
/// offsets of a topic that is missing are deleted.
pub trait Topics {
    /// A topic's id and its number of partitions.
    fn find(&self, name: &str) -> Option<(TopicId, i32)>;
    fn name_of(&self, id: TopicId) -> Option<&str>;
    fn names(&self) -> Box<dyn Iterator<Item = &str> + '_>;
}

impl Topics for Image {
    fn find(&self, name: &str) -> Option<(TopicId, i32)> {
        self.topic(name).map(|topic| (topic.id, topic.partitions.len() as i32))
    }

    fn name_of(&self, id: TopicId) -> Option<&str> {
        self.topic_by_id(id).map(|topic| &*topic.name)
    }

    fn names(&self) -> Box<dyn Iterator<Item = &str> + '_> {
        Box::new(self.topics().map(|topic| &*topic.name))
    }
}

/// Gathers partitions, which must come in order, under their topics, as every message lists them.
pub fn by_topic<'a>(partitions: impl IntoIterator<Item = &'a PartitionId>) -> Vec<(TopicId, Vec<i32>)> {
    let mut topics: Vec<(TopicId, Vec<i32>)> = Vec::new();
    for partition in partitions {
        match topics.last_mut() {
            Some((topic, indexes)) if *topic == partition.topic => indexes.push(partition.index),
            _ => topics.push((partition.topic, vec![partition.index])),
        }
    }
    topics
}
