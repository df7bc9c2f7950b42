//! Creating, growing and deleting topics.
//!
//! Checks run in Apache's order, so that a request with several faults gets the same error code.

use std::sync::Arc;

use kafka_protocol::ResponseError;
use rustc_hash::FxHashSet;
use serde::{Deserialize, Serialize};

use super::placement::{self, invalid_assignment};
use super::{CLUSTER_PARTITIONS_MAX, Controller, Found, Outcome, REQUEST_PARTITIONS_MAX};
use crate::metadata::{Overrides, Partition, Record, check_topic_name};
use crate::protocol::ApiError;
use crate::types::{NodeId, TopicId};

/// Apache's name for its metadata log, which its tools treat specially.
pub const METADATA_TOPIC: &str = "__cluster_metadata";

/// A topic to create. The default leaves everything but the name to the broker's settings.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct NewTopic {
    pub name: String,
    pub partitions: Option<i32>,
    pub replication_factor: Option<i16>,
    /// Partition indexes with their replicas, in place of the two numbers.
    pub assignments: Vec<(i32, Vec<NodeId>)>,
    pub configs: Vec<(String, Option<String>)>,
}

/// A topic to give more partitions.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Growth {
    pub name: String,
    /// How many it should have in all.
    pub count: i32,
    /// The replicas of each added partition.
    pub assignments: Option<Vec<Vec<NodeId>>>,
}

/// A topic to delete.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum TopicRef {
    Name(String),
    Id(TopicId),
}

impl Controller<'_> {
    /// Refuses the whole request if it asks for too many partitions, before anything is allocated for them.
    pub(super) fn check_request_size(&self, topics: &[NewTopic]) -> Result<(), ApiError> {
        let size = |topic: &NewTopic| match topic.assignments.len() {
            0 => self.partitions_asked(topic),
            assigned => assigned,
        };
        check_request_partitions(topics.iter().map(size).fold(0, usize::saturating_add))
    }

    pub(super) fn create_topic(&mut self, mut topic: NewTopic) -> Found {
        self.check_new_name(&topic.name)?;
        let overrides = creation_overrides(std::mem::take(&mut topic.configs))?;
        self.check_overrides(&overrides, &Overrides::new())?;
        let name: Arc<str> = topic.name.as_str().into();
        let partitions = if topic.assignments.is_empty() { self.spread(&topic)? } else { self.assign(topic)? };
        self.check_cluster_room(partitions.len())?;

        let id = (self.draw_topic_id)();
        self.emit(Record::Topic { id, name: Arc::clone(&name), partitions, overrides });
        self.existing_topic(&name)
    }

    /// `count_before` is the cluster's number of partitions when the request began.
    pub(super) fn grow_topic(&mut self, growth: Growth, count_before: usize) -> Found {
        let topic = self.existing_topic(&growth.name)?;
        let current = topic.partitions.len();
        let added = usize::try_from(growth.count).unwrap_or(0).saturating_sub(current);
        if added == 0 {
            let message = format!("The topic has {current} partition(s), and {} would be no increase.", growth.count);
            return Err(ApiError::new(ResponseError::InvalidPartitions, message));
        }
        if let Some(assigned) = growth.assignments.as_ref().map(Vec::len).filter(|&assigned| assigned != added) {
            return Err(invalid_assignment(format!("The request adds {added} partition(s), but assigns {assigned}.")));
        }
        check_request_partitions(self.image.partition_count() - count_before + added)?;
        self.check_cluster_room(added)?;

        let replication_factor = topic.replication_factor();
        let partitions = match growth.assignments {
            Some(assignments) => placement::assign(&self.image, assignments, replication_factor)?,
            None => placement::spread(&self.image, added, replication_factor)?,
        };
        self.emit(Record::PartitionsAdded { topic: topic.id, partitions });
        self.existing_topic(&growth.name)
    }

    pub(super) fn delete_topics(&mut self, topics: &[TopicRef]) -> Outcome {
        let found: Vec<Found> = topics.iter().map(|topic| self.find(topic)).collect();
        let mut seen = FxHashSet::default();
        let repeated: FxHashSet<TopicId> =
            found.iter().flatten().map(|topic| topic.id).filter(|&id| !seen.insert(id)).collect();

        self.for_each_topic(found, false, |this, found| {
            let topic = found?;
            if repeated.contains(&topic.id) {
                let message = "The request gives this topic both by name and by id.";
                return Err(ApiError::new(ResponseError::InvalidRequest, message));
            }
            this.emit(Record::TopicDeleted(topic.id));
            Ok(topic)
        })
    }

    fn find(&self, topic: &TopicRef) -> Found {
        let unknown_id = || ApiError::new(ResponseError::UnknownTopicId, "No topic has this id.");
        match topic {
            TopicRef::Name(name) => self.existing_topic(name),
            TopicRef::Id(id) => self.image.topic_by_id(*id).cloned().ok_or_else(unknown_id),
        }
    }

    fn check_new_name(&self, name: &str) -> Result<(), ApiError> {
        check_topic_name(name)?;
        if name == METADATA_TOPIC {
            return Err(ApiError::new(ResponseError::InvalidRequest, format!("The name {name} is reserved.")));
        }
        if self.image.topic(name).is_some() {
            // Scripts search the output of `kafka-topics` for these very words.
            return Err(ApiError::new(ResponseError::TopicAlreadyExists, format!("Topic '{name}' already exists.")));
        }
        if let Some(other) = self.image.colliding_name(name) {
            let message = format!("'{name}' collides with topic '{other}': metric names treat '.' and '_' alike.");
            return Err(ApiError::new(ResponseError::InvalidTopicException, message));
        }
        Ok(())
    }

    /// A negative count comes out as zero.
    fn partitions_asked(&self, topic: &NewTopic) -> usize {
        usize::try_from(topic.partitions.unwrap_or(self.config.num_partitions)).unwrap_or(0)
    }

    fn spread(&self, topic: &NewTopic) -> Result<Arc<[Partition]>, ApiError> {
        let replication_factor = topic.replication_factor.unwrap_or(self.config.default_replication_factor);
        let Ok(replication_factor @ 1..) = usize::try_from(replication_factor) else {
            let message = "The replication factor must be at least 1, or -1 for default.replication.factor.";
            return Err(ApiError::new(ResponseError::InvalidReplicationFactor, message));
        };
        let count = self.partitions_asked(topic);
        if count == 0 {
            let message = "The number of partitions must be at least 1, or -1 for num.partitions.";
            return Err(ApiError::new(ResponseError::InvalidPartitions, message));
        }
        placement::spread(&self.image, count, replication_factor)
    }

    fn assign(&self, mut topic: NewTopic) -> Result<Arc<[Partition]>, ApiError> {
        if topic.partitions.is_some() || topic.replication_factor.is_some() {
            let message = "With an assignment, the number of partitions and the replication factor must both be -1.";
            return Err(ApiError::new(ResponseError::InvalidRequest, message));
        }
        topic.assignments.sort_by_key(|(index, _)| *index);
        let (indexes, assignments): (Vec<i32>, Vec<Vec<NodeId>>) = topic.assignments.into_iter().unzip();
        if let Some((missing, _)) = (0..).zip(indexes).find(|(expected, index)| expected != index) {
            let message = format!("The assignment must list each partition once, from 0 up, but not so at {missing}.");
            return Err(invalid_assignment(message));
        }
        let replication_factor = assignments.first().map_or(0, Vec::len);
        placement::assign(&self.image, assignments, replication_factor)
    }

    fn check_cluster_room(&self, added: usize) -> Result<(), ApiError> {
        let current = self.image.partition_count();
        if current + added > CLUSTER_PARTITIONS_MAX {
            let message = format!(
                "The cluster has {current} partitions, and {added} more would pass its limit of \
                 {CLUSTER_PARTITIONS_MAX}. Delete topics to make room."
            );
            return Err(ApiError::new(ResponseError::PolicyViolation, message));
        }
        Ok(())
    }
}

fn check_request_partitions(count: usize) -> Result<(), ApiError> {
    if count > REQUEST_PARTITIONS_MAX {
        let message = format!(
            "One request may create {REQUEST_PARTITIONS_MAX} partitions, and this one asks for {count}. \
             Add them in several steps."
        );
        return Err(ApiError::new(ResponseError::PolicyViolation, message));
    }
    Ok(())
}

/// Of a key that is given twice, the last value counts.
fn creation_overrides(configs: Vec<(String, Option<String>)>) -> Result<Overrides, ApiError> {
    let with_value = |(key, value): (String, Option<String>)| match value {
        Some(value) => Ok((key, value)),
        None => Err(ApiError::new(ResponseError::InvalidConfig, format!("The value of {key} cannot be null."))),
    };
    configs.into_iter().map(with_value).collect()
}
