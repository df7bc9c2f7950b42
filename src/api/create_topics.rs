//! CreateTopics. The answer waits until this node has the new topics.

use std::ops::RangeInclusive;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::create_topics_request::CreatableTopic;
use kafka_protocol::messages::create_topics_response::{CreatableTopicConfigs, CreatableTopicResult};
use kafka_protocol::messages::{CreateTopicsRequest, CreateTopicsResponse};
use kafka_protocol::protocol::StrBytes;

use super::{Context, admin, commands};
use crate::config::ConfigEntry;
use crate::controller::{Command, NewTopic, REQUEST_PARTITIONS_MAX, TopicSummary};
use crate::protocol::ApiError;
use crate::security::{Operation, Resource};

pub const VERSIONS: RangeInclusive<i16> = 2..=7;

const FIRST_VERSION_WITH_SETTINGS: i16 = 5;
const QUOTA_ERROR_SINCE: i16 = 6;

pub async fn handle(context: &Context, request: CreateTopicsRequest) -> CreateTopicsResponse {
    let validate_only = request.validate_only;
    let check = |topic: &CreatableTopic| {
        admin::authorize_topic_or_cluster(context, Operation::Create, &topic.name)?;
        charge(context, topic).map(|()| new_topic(topic))
    };
    let topics = request.topics.iter().map(|topic| (&topic.name, check(topic)));
    let results = commands::submit_topics(context, request.timeout_ms, topics, |topics| Command::CreateTopics {
        topics,
        validate_only,
    })
    .await;

    let mut response = CreateTopicsResponse::default();
    let mut room_bytes = admin::settings_room_bytes(context);
    for (name, result) in results {
        let (error_code, error_message) = admin::error_fields(&result);
        let answer = result.as_ref().map(|topic| describe(context, topic, &mut room_bytes)).unwrap_or_default();
        response
            .topics
            .push(answer.with_name(name.clone()).with_error_code(error_code).with_error_message(error_message));
        if let (Ok(topic), false) = (result, validate_only) {
            admin::log_created(&topic);
        }
    }
    response
}

/// A topic that is sure to be refused costs nothing.
fn charge(context: &Context, topic: &CreatableTopic) -> Result<(), ApiError> {
    let count = match topic.num_partitions {
        _ if context.image().topic(&topic.name).is_some() => 0,
        _ if !topic.assignments.is_empty() => topic.assignments.len(),
        -1 => context.config().num_partitions as usize,
        count => count.try_into().unwrap_or(0),
    };
    context.charge_mutations(if count <= REQUEST_PARTITIONS_MAX { count } else { 0 }, QUOTA_ERROR_SINCE)
}

fn new_topic(topic: &CreatableTopic) -> NewTopic {
    let assignments = topic.assignments.iter();
    let configs = topic.configs.iter();
    NewTopic {
        name: topic.name.to_string(),
        partitions: Some(topic.num_partitions).filter(|&count| count != -1),
        replication_factor: Some(topic.replication_factor).filter(|&factor| factor != -1),
        assignments: assignments.map(|it| (it.partition_index, admin::node_ids(&it.broker_ids))).collect(),
        configs: configs.map(|it| (it.name.to_string(), it.value.as_deref().map(str::to_owned))).collect(),
    }
}

fn describe(context: &Context, topic: &TopicSummary, room_bytes: &mut usize) -> CreatableTopicResult {
    if context.version < FIRST_VERSION_WITH_SETTINGS {
        return CreatableTopicResult::default();
    }
    let answer = CreatableTopicResult::default().with_topic_id(topic.id.0);
    if !context.may(Operation::DescribeConfigs, Resource::Topic(&topic.name)) {
        return answer.with_topic_config_error_code(ResponseError::TopicAuthorizationFailed.code());
    }
    let answer = answer
        .with_num_partitions(topic.partition_count as i32)
        .with_replication_factor(topic.replication_factor as i16);
    if *room_bytes == 0 {
        // The topic exists all the same. Only a client that asks for its settings sees this code.
        return answer.with_topic_config_error_code(ResponseError::PolicyViolation.code());
    }
    let describe_entry = |entry: ConfigEntry| {
        let text_bytes = entry.name.len() + entry.value.as_ref().map_or(0, String::len);
        *room_bytes = room_bytes.saturating_sub(size_of::<CreatableTopicConfigs>() + text_bytes);
        CreatableTopicConfigs::default()
            .with_name(StrBytes::from_string(entry.name))
            .with_value(entry.value.map(StrBytes::from_string))
            .with_read_only(entry.read_only)
            .with_config_source(entry.source as i8)
            .with_is_sensitive(entry.sensitive)
    };
    answer.with_configs(Some(
        context.config_in_force().describe_topic(&topic.overrides).into_iter().map(describe_entry).collect(),
    ))
}
