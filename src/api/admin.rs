//! What the administrative requests share: rights to settings, wire forms and refusals.

use kafka_protocol::ResponseError;
use kafka_protocol::messages::{BrokerId, TopicName};
use kafka_protocol::protocol::StrBytes;

use super::Context;
use crate::config::unsupported_topic_overrides;
use crate::controller::TopicSummary;
use crate::metadata::{Topic, check_topic_name};
use crate::protocol::ApiError;
use crate::security::{Operation, Resource};
use crate::types::NodeId;

/// Apache's numbers for the kinds of resource that have settings.
pub const RESOURCE_TOPIC: i8 = 2;
pub const RESOURCE_BROKER: i8 = 4;
pub const RESOURCE_LOGGER: i8 = 8;
pub const RESOURCE_GROUP: i8 = 32;

/// The most that the settings in one answer may take before they are encoded: those of about 10,000 topics.
const SETTINGS_MAX_BYTES: usize = 96 << 20;

/// The room for settings in one answer. A name of a few bytes asks for kilobytes of them.
pub fn settings_room_bytes(context: &Context) -> usize {
    context.shard.node.memory.replies.limit_bytes().min(SETTINGS_MAX_BYTES)
}

/// The value of an `authorized_operations` field, which old versions can encode only when it was not asked for.
pub fn operations_if(context: &Context, is_asked: bool, resource: Resource<'_>) -> i32 {
    match resource {
        _ if !is_asked => i32::MIN,
        Resource::Cluster if !context.may(Operation::Describe, resource) => 0,
        _ => context.access().operations(resource).to_wire(resource),
    }
}

/// Checks a right to the settings of a resource, as the wire names it.
pub fn authorize_settings(context: &Context, operation: Operation, kind: i8, name: &str) -> Result<(), ResponseError> {
    let resource = match kind {
        RESOURCE_TOPIC => Resource::Topic(name),
        RESOURCE_GROUP => Resource::Group(name),
        _ => Resource::Cluster,
    };
    context.authorize(operation, resource)
}

/// Checks a right to a topic, for which the same right to the cluster will do too.
pub fn authorize_topic_or_cluster(context: &Context, operation: Operation, name: &str) -> Result<(), ResponseError> {
    if context.may(operation, Resource::Cluster) { Ok(()) } else { context.authorize(operation, Resource::Topic(name)) }
}

pub fn text(text: &str) -> StrBytes {
    StrBytes::from_string(text.to_owned())
}

pub fn name_of(topic: &Topic) -> TopicName {
    TopicName(text(&topic.name))
}

pub fn broker_ids(nodes: &[NodeId]) -> Vec<BrokerId> {
    nodes.iter().map(|node| BrokerId(node.0)).collect()
}

pub fn node_ids(brokers: &[BrokerId]) -> Vec<NodeId> {
    brokers.iter().map(|broker| NodeId(broker.0)).collect()
}

/// Why there is no topic of this name.
pub fn missing_topic(name: &str) -> ApiError {
    check_topic_name(name).err().unwrap_or_else(|| ResponseError::UnknownTopicOrPartition.into())
}

pub fn invalid_request(message: impl Into<std::borrow::Cow<'static, str>>) -> ApiError {
    ApiError::new(ResponseError::InvalidRequest, message)
}

/// Refuses a kind of resource that has no settings here.
pub fn without_settings(kind: i8) -> ApiError {
    invalid_request(format!("Only topics and brokers have settings, not resources of type {kind}."))
}

/// Refuses the name of a broker's resource unless it is this broker's id.
pub fn check_own_id(context: &Context, name: &str) -> Result<NodeId, ApiError> {
    let id = context.config().node_id;
    let other = || invalid_request(format!("This is broker {id}. Name a broker by its id, and ask that broker."));
    (name.trim().parse() == Ok(id.0)).then_some(id).ok_or_else(other)
}

/// The `error_code` and `error_message` fields of a result.
pub fn error_fields<T>(result: &Result<T, ApiError>) -> (i16, Option<StrBytes>) {
    result.as_ref().err().map_or((0, None), |error| (error.code(), error.wire_message()))
}

/// Tells the operator of a new topic.
pub fn log_created(topic: &TopicSummary) {
    tracing::info!("created topic {} with {} partition(s)", topic.name, topic.partition_count);
    warn_of_unused_keys(topic);
}

/// A key that is stored but has no effect must not pass in silence.
pub fn warn_of_unused_keys(topic: &TopicSummary) {
    for (key, reason) in unsupported_topic_overrides(&topic.overrides) {
        tracing::warn!("topic {}: {key} is stored but has no effect: {reason}", topic.name);
    }
}
