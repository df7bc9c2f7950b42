//! ListPartitionReassignments: the partitions that are moving. One that is named twice is listed once.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use kafka_protocol::messages::list_partition_reassignments_response::{
    OngoingPartitionReassignment, OngoingTopicReassignment,
};
use kafka_protocol::messages::{ListPartitionReassignmentsRequest, ListPartitionReassignmentsResponse};

use super::Context;
use super::admin::{broker_ids, name_of};
use crate::metadata::Topic;
use crate::security::{Operation, Resource};

pub const VERSIONS: RangeInclusive<i16> = 0..=0;

pub async fn handle(
    context: &Context,
    request: ListPartitionReassignmentsRequest,
) -> ListPartitionReassignmentsResponse {
    let current = async {
        context.authorize(Operation::Describe, Resource::Cluster)?;
        context.current_image(request.timeout_ms).await
    };
    let image = match current.await {
        Ok(image) => image,
        Err(error) => {
            let response = ListPartitionReassignmentsResponse::default().with_error_code(error.code());
            return response.with_error_message(error.wire_message());
        }
    };
    let topics = match &request.topics {
        None => image.topics().filter_map(|topic| moving(topic, 0..topic.partitions.len() as i32)).collect(),
        Some(topics) => {
            let mut asked = BTreeMap::<&str, BTreeSet<i32>>::new();
            topics.iter().for_each(|topic| asked.entry(&topic.name).or_default().extend(&topic.partition_indexes));
            asked.into_iter().filter_map(|(name, indexes)| moving(image.topic(name)?, indexes)).collect()
        }
    };
    ListPartitionReassignmentsResponse::default().with_error_message(None).with_topics(topics)
}

fn moving(topic: &Topic, indexes: impl IntoIterator<Item = i32>) -> Option<OngoingTopicReassignment> {
    let describe = |index| {
        let partition = topic.partition(index).filter(|partition| partition.is_reassigning())?;
        let described = OngoingPartitionReassignment::default()
            .with_partition_index(index)
            .with_replicas(broker_ids(&partition.replicas))
            .with_adding_replicas(broker_ids(&partition.adding))
            .with_removing_replicas(broker_ids(&partition.removing));
        Some(described)
    };
    let partitions: Vec<_> = indexes.into_iter().filter_map(describe).collect();
    (!partitions.is_empty())
        .then(|| OngoingTopicReassignment::default().with_name(name_of(topic)).with_partitions(partitions))
}
