//! OffsetFetch: reads groups' committed offsets.

use std::collections::HashMap;
use std::ops::RangeInclusive;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::offset_fetch_request::{
    OffsetFetchRequestGroup, OffsetFetchRequestTopic, OffsetFetchRequestTopics,
};
use kafka_protocol::messages::offset_fetch_response::{
    OffsetFetchResponseGroup, OffsetFetchResponsePartition, OffsetFetchResponsePartitions, OffsetFetchResponseTopic,
    OffsetFetchResponseTopics,
};
use kafka_protocol::messages::{OffsetFetchRequest, OffsetFetchResponse};

use super::Context;
use super::coordinators::{ask, ask_each, error_code};
use crate::group::Request;
use crate::security::{Operation, Resource};

pub const VERSIONS: RangeInclusive<i16> = 1..=9;
const GROUP_ERROR_SINCE: i16 = 2;
const BATCHED_SINCE: i16 = 8;

pub async fn handle(context: &Context, request: OffsetFetchRequest) -> OffsetFetchResponse {
    let is_for_all = match context.version {
        BATCHED_SINCE.. => request.groups.iter().any(|group| group.topics.is_none()),
        _ => request.topics.is_none(),
    };
    let _turn = if is_for_all { Some(context.shard.node.memory.turn_for_listing().await) } else { None };
    if context.version < BATCHED_SINCE {
        return fetch_one_group(context, request).await;
    }
    let fetch = kind_of(&request);
    let mut hidden = HashMap::new();
    let asked = request.groups.into_iter().map(|mut group| {
        hidden.entry(group.group_id.clone()).or_insert_with(|| withhold(context, &mut group));
        (group.group_id.clone(), fetch(group))
    });
    let groups = ask_each(context, asked).await.into_iter().map(|(id, topics)| {
        let topics = topics.map(|topics| complete(context, topics, hidden.remove(&id).unwrap_or_default()));
        let group = OffsetFetchResponseGroup::default().with_group_id(id).with_error_code(error_code(&topics));
        group.with_topics(topics.unwrap_or_default())
    });
    OffsetFetchResponse::default().with_groups(groups.collect())
}

/// Takes the topics that the client may not describe out of its question.
fn withhold(context: &Context, group: &mut OffsetFetchRequestGroup) -> Vec<OffsetFetchRequestTopics> {
    // A client that is refused the whole group lacks nothing else yet.
    let topics = group.topics.as_mut().filter(|_| context.may(Operation::Describe, Resource::Group(&group.group_id)));
    let is_hidden = |topic: &mut OffsetFetchRequestTopics| {
        context.authorize(Operation::Describe, Resource::Topic(&topic.name)).is_err()
    };
    topics.map(|topics| topics.extract_if(.., is_hidden).collect()).unwrap_or_default()
}

/// Leaves out what a question for all topics must not show, and refuses the topics that were withheld.
fn complete(
    context: &Context,
    mut topics: Vec<OffsetFetchResponseTopics>,
    hidden: Vec<OffsetFetchRequestTopics>,
) -> Vec<OffsetFetchResponseTopics> {
    topics.retain(|topic| context.may(Operation::Describe, Resource::Topic(&topic.name)));
    let refusal = OffsetFetchResponsePartitions::default()
        .with_committed_offset(-1)
        .with_error_code(ResponseError::TopicAuthorizationFailed.code());
    topics.extend(hidden.into_iter().map(|topic| {
        let partitions = topic.partition_indexes.into_iter().map(|index| refusal.clone().with_partition_index(index));
        OffsetFetchResponseTopics::default().with_name(topic.name).with_partitions(partitions.collect())
    }));
    topics
}

fn kind_of(request: &OffsetFetchRequest) -> fn(OffsetFetchRequestGroup) -> Request {
    if request.require_stable { Request::FetchStable } else { Request::Fetch }
}

/// The older versions say the same with other structs.
async fn fetch_one_group(context: &Context, request: OffsetFetchRequest) -> OffsetFetchResponse {
    let newer = |topic: &OffsetFetchRequestTopic| {
        OffsetFetchRequestTopics::default()
            .with_name(topic.name.clone())
            .with_partition_indexes(topic.partition_indexes.clone())
    };
    let fetch = kind_of(&request);
    let topics = request.topics.as_ref().map(|topics| topics.iter().map(newer).collect());
    let mut group = OffsetFetchRequestGroup::default().with_group_id(request.group_id).with_topics(topics);
    let (response, hidden) = (OffsetFetchResponse::default(), withhold(context, &mut group));
    match ask::<Vec<_>>(context, fetch(group)).await {
        Ok(topics) => response.with_topics(complete(context, topics, hidden).into_iter().map(older).collect()),
        Err(error) if context.version >= GROUP_ERROR_SINCE => response.with_error_code(error.code()),
        Err(error) => {
            response.with_topics(request.topics.into_iter().flatten().map(|one| refused(one, error.code())).collect())
        }
    }
}

fn older(topic: OffsetFetchResponseTopics) -> OffsetFetchResponseTopic {
    let partitions = topic.partitions.into_iter().map(|one| {
        OffsetFetchResponsePartition::default()
            .with_partition_index(one.partition_index)
            .with_committed_offset(one.committed_offset)
            .with_committed_leader_epoch(one.committed_leader_epoch)
            .with_metadata(one.metadata)
            .with_error_code(one.error_code)
    });
    OffsetFetchResponseTopic::default().with_name(topic.name).with_partitions(partitions.collect())
}

fn refused(topic: OffsetFetchRequestTopic, code: i16) -> OffsetFetchResponseTopic {
    let refusal = OffsetFetchResponsePartition::default().with_committed_offset(-1).with_error_code(code);
    let partitions = topic.partition_indexes.into_iter().map(|index| refusal.clone().with_partition_index(index));
    OffsetFetchResponseTopic::default().with_name(topic.name).with_partitions(partitions.collect())
}
