//! DeleteTopics, by name or, from version 6, by id.

use std::ops::RangeInclusive;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::delete_topics_response::DeletableTopicResult;
use kafka_protocol::messages::{DeleteTopicsRequest, DeleteTopicsResponse, TopicName};
use uuid::Uuid;

use super::{Context, admin, commands};
use crate::controller::{Command, TopicRef};
use crate::protocol::ApiError;
use crate::security::{Operation, Resource};
use crate::types::TopicId;

pub const VERSIONS: RangeInclusive<i16> = 1..=6;

/// Older clients do not know the code TOPIC_DELETION_DISABLED.
const FIRST_VERSION_WITH_DISABLED_CODE: i16 = 3;
const QUOTA_ERROR_SINCE: i16 = 5;

pub async fn handle(context: &Context, request: DeleteTopicsRequest) -> DeleteTopicsResponse {
    // The rights to an id are those to its name, so this node must not be behind the controller.
    let is_unknown = |id: Uuid| !id.is_nil() && context.image().topic_by_id(TopicId(id)).is_none();
    if context.config().authorizer.is_some() && request.topics.iter().any(|topic| is_unknown(topic.topic_id)) {
        let _ = context.current_image(request.timeout_ms).await;
    }
    let by_name = request.topic_names.into_iter().map(|name| (Some(name), Uuid::nil()));
    let asked = by_name.chain(request.topics.into_iter().map(|topic| (topic.name, topic.topic_id)));
    let topics = asked.map(|(name, id)| {
        let topic = topic_to_delete(context, name.as_ref(), id);
        ((name, id), topic)
    });

    let mut response = DeleteTopicsResponse::default();
    for ((name, id), result) in
        commands::submit_topics(context, request.timeout_ms, topics, Command::DeleteTopics).await
    {
        let (error_code, error_message) = admin::error_fields(&result);
        let (name, id) = result.map_or((name.or_else(|| visible_name(context, id)), id), |topic| {
            tracing::info!("deleted topic {}", topic.name);
            (Some(TopicName(admin::text(&topic.name))), topic.id.0)
        });
        let answer = DeletableTopicResult::default().with_name(name).with_topic_id(id);
        response.responses.push(answer.with_error_code(error_code).with_error_message(error_message));
    }
    response
}

fn topic_to_delete(context: &Context, name: Option<&TopicName>, id: Uuid) -> Result<TopicRef, ApiError> {
    if !context.config().delete_topic_enable {
        let is_old = context.version < FIRST_VERSION_WITH_DISABLED_CODE;
        let kind = if is_old { ResponseError::InvalidRequest } else { ResponseError::TopicDeletionDisabled };
        return Err(ApiError::new(kind, "Topics cannot be deleted while delete.topic.enable is false."));
    }
    let image = context.image();
    let (topic, known) = match (name, id.is_nil()) {
        (Some(name), true) => (TopicRef::Name(name.to_string()), image.topic(name)),
        (None, false) => (TopicRef::Id(TopicId(id)), image.topic_by_id(TopicId(id))),
        _ => return Err(admin::invalid_request("Give either the topic's name or its id.")),
    };
    authorize(context, name.map(|name| name.as_str()), known.map(|known| &*known.name))?;
    context.charge_mutations(known.map_or(0, |known| known.partitions.len()), QUOTA_ERROR_SINCE).map(|()| topic)
}

/// Only a client that may describe a name learns whether a topic has it. `known` is the name of the topic found.
fn authorize(context: &Context, asked: Option<&str>, known: Option<&str>) -> Result<(), ResponseError> {
    if context.may(Operation::Delete, Resource::Cluster) {
        return Ok(());
    }
    let topic = Resource::Topic(asked.or(known).ok_or(ResponseError::UnknownTopicId)?);
    if known.is_none() && !context.may(Operation::Delete, topic) && context.may(Operation::Describe, topic) {
        return Err(ResponseError::UnknownTopicOrPartition);
    }
    context.authorize(Operation::Delete, topic)?;
    asked.map_or(Ok(()), |_| context.authorize(Operation::Describe, topic))
}

fn visible_name(context: &Context, id: Uuid) -> Option<TopicName> {
    let name = admin::name_of(context.image().topic_by_id(TopicId(id))?);
    let topic = Resource::Topic(&name);
    (!context.may(Operation::Delete, topic) && context.may(Operation::Describe, topic)).then_some(name)
}
