//! DescribeTopicPartitions: topics in name order, a page of partitions at a time.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::describe_topic_partitions_response::{
    Cursor, DescribeTopicPartitionsResponsePartition, DescribeTopicPartitionsResponseTopic,
};
use kafka_protocol::messages::{DescribeTopicPartitionsRequest, DescribeTopicPartitionsResponse, TopicName};

use super::Context;
use super::admin::{self, broker_ids, text};
use super::reach::Reach;
use crate::metadata::{Image, Partition, is_internal_topic};
use crate::security::{Operation, Resource};

pub const VERSIONS: RangeInclusive<i16> = 0..=0;

pub async fn handle(context: &Context, request: DescribeTopicPartitionsRequest) -> DescribeTopicPartitionsResponse {
    let names: BTreeSet<&str> = request.topics.iter().map(|topic| topic.name.as_str()).collect();
    let start = match &request.cursor {
        None => ("", 0),
        Some(cursor) => match usize::try_from(cursor.partition_index) {
            Ok(index) if names.is_empty() || names.contains(cursor.topic_name.as_str()) => {
                (cursor.topic_name.as_str(), index)
            }
            _ => {
                let refuse = |name| named(name).with_error_code(ResponseError::InvalidRequest.code());
                return DescribeTopicPartitionsResponse::default().with_topics(names.into_iter().map(refuse).collect());
            }
        },
    };

    let asked = usize::try_from(request.response_partition_limit).unwrap_or(0);
    let limit = asked.min(context.config().max_request_partition_size_limit).max(1);
    let image = context.image();
    let reach = Reach::new(context, &image, ResponseError::ListenerNotFound);
    if names.is_empty() {
        let all = image.topics_from(start.0).map(|topic| &*topic.name);
        let visible = all.filter(|name| context.may(Operation::Describe, Resource::Topic(name)));
        return page(context, &image, &reach, visible, start, limit);
    }
    let is_visible = |name: &&str| context.authorize(Operation::Describe, Resource::Topic(name)).is_ok();
    let (visible, hidden): (Vec<_>, Vec<_>) = names.range(start.0..).copied().partition(is_visible);
    let mut response = page(context, &image, &reach, visible.into_iter(), start, limit);
    let refuse =
        |name| named(name).with_is_internal(false).with_error_code(ResponseError::TopicAuthorizationFailed.code());
    response.topics.extend(hidden.into_iter().map(refuse));
    response
}

/// Describes up to `limit` partitions, beginning with a partition of a topic, and says where the next page begins.
fn page<'a>(
    context: &Context,
    image: &Image,
    reach: &Reach,
    names: impl Iterator<Item = &'a str>,
    (start_name, start_index): (&str, usize),
    limit: usize,
) -> DescribeTopicPartitionsResponse {
    let cursor = |name, index: usize| {
        Some(Cursor::default().with_topic_name(TopicName(text(name))).with_partition_index(index as i32))
    };
    let mut response = DescribeTopicPartitionsResponse::default();
    let mut room = limit;
    for name in names {
        if room == 0 {
            return response.with_next_cursor(cursor(name, 0));
        }
        let answer =
            named(name).with_topic_authorized_operations(admin::operations_if(context, true, Resource::Topic(name)));
        let Some(topic) = image.topic(name) else {
            response.topics.push(answer.with_error_code(admin::missing_topic(name).code()));
            continue;
        };

        let first = if name == start_name { start_index } else { 0 };
        let partitions: Vec<_> =
            topic.partitions.iter().zip(0..).skip(first).take(room).map(|it| describe(reach, it)).collect();
        let end = first + partitions.len();
        room -= partitions.len();
        response.topics.push(answer.with_topic_id(topic.id.0).with_partitions(partitions));
        if end < topic.partitions.len() {
            return response.with_next_cursor(cursor(name, end));
        }
    }
    response
}

fn named(name: &str) -> DescribeTopicPartitionsResponseTopic {
    let topic = DescribeTopicPartitionsResponseTopic::default();
    topic.with_name(Some(TopicName(text(name)))).with_is_internal(is_internal_topic(name))
}

fn describe(reach: &Reach, (partition, index): (&Partition, i32)) -> DescribeTopicPartitionsResponsePartition {
    let (error_code, leader) = reach.leader_of(partition);
    DescribeTopicPartitionsResponsePartition::default()
        .with_error_code(error_code)
        .with_partition_index(index)
        .with_leader_id(leader)
        .with_leader_epoch(partition.leader_epoch.0)
        .with_replica_nodes(broker_ids(&partition.replicas))
        .with_isr_nodes(broker_ids(&partition.isr))
        .with_eligible_leader_replicas(Some(broker_ids(&partition.eligible)))
        .with_last_known_elr(Some(broker_ids(&partition.last_known)))
        .with_offline_replicas(reach.offline_replicas(partition))
}
