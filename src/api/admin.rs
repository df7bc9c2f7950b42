//! What the requests that describe and change topics have in common.

use std::hash::Hash;

use indexmap::IndexMap;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::{BrokerId, TopicName};
use kafka_protocol::protocol::StrBytes;

use super::Context;
use crate::config::unsupported_topic_overrides;
use crate::controller::{Command, Outcome, TopicResult};
use crate::metadata::{Partition, Topic, check_topic_name};
use crate::protocol::ApiError;
use crate::types::NodeId;

/// Apache's numbers for the kinds of resource that have settings.
pub const RESOURCE_TOPIC: i8 = 2;
pub const RESOURCE_BROKER: i8 = 4;

/// Without an authorizer, anyone may do anything. These are bits 3 to 8 (read, write, create, delete, alter,
/// describe), 10 and 11 (describe and alter settings).
pub const TOPIC_OPERATIONS: i32 = 0b1101_1111_1000;

/// Bits 5 (create) and 7 to 12 (alter, describe, cluster action, describe and alter settings, idempotent write).
pub const CLUSTER_OPERATIONS: i32 = 0b1_1111_1010_0000;

/// The most that the settings in one answer may take before they are encoded: those of about 10,000 topics.
const SETTINGS_MAX_BYTES: usize = 96 << 20;

/// The room for settings in one answer. A name of a few bytes asks for kilobytes of them.
pub fn settings_room_bytes(context: &Context) -> usize {
    context.shard.node.memory.replies.limit_bytes().min(SETTINGS_MAX_BYTES)
}

/// The value of an `authorized_operations` field, which old versions can encode only when it was not asked for.
pub fn operations_if(is_asked: bool, operations: i32) -> i32 {
    if is_asked { operations } else { i32::MIN }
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

/// The error code and the leader with which a partition is described.
pub fn leader_of(partition: &Partition) -> (i16, BrokerId) {
    let error_code = if partition.leader.is_some() { 0 } else { ResponseError::LeaderNotAvailable.code() };
    (error_code, BrokerId(NodeId::to_wire(partition.leader)))
}

/// Why there is no topic of this name.
pub fn missing_topic(name: &str) -> ApiError {
    check_topic_name(name).err().unwrap_or_else(|| ResponseError::UnknownTopicOrPartition.into())
}

pub fn invalid_request(message: impl Into<std::borrow::Cow<'static, str>>) -> ApiError {
    ApiError::new(ResponseError::InvalidRequest, message)
}

/// The `error_code` and `error_message` fields of a result.
pub fn error_fields<T>(result: &Result<T, ApiError>) -> (i16, Option<StrBytes>) {
    result.as_ref().err().map_or((0, None), |error| (error.code(), error.wire_message()))
}

/// Sends the controller one command for the items that passed their own checks, and gives each key its result.
///
/// A key that comes more than once is refused, and answered once. The order is the request's.
pub async fn submit_topics<K: Hash + Eq, T>(
    context: &Context,
    items: impl IntoIterator<Item = (K, Result<T, ApiError>)>,
    command: impl FnOnce(Vec<T>) -> Command,
) -> Vec<(K, TopicResult)> {
    let mut by_key = IndexMap::new();
    for (key, item) in items {
        let repeated = |item: &mut _| *item = Err(invalid_request("The request names this more than once."));
        by_key.entry(key).and_modify(repeated).or_insert(item);
    }
    let mut accepted = Vec::new();
    let checked: Vec<(K, Result<(), ApiError>)> =
        by_key.into_iter().map(|(key, item)| (key, item.map(|item| accepted.push(item)))).collect();

    let outcome =
        if accepted.is_empty() { Ok(Outcome::Topics(Vec::new())) } else { context.submit(command(accepted)).await };
    let mut results = outcome.map(|outcome| match outcome {
        Outcome::Topics(results) => results.into_iter(),
        other => unreachable!("a command about topics was answered with {other:?}"),
    });
    let mut next_result = || match &mut results {
        Ok(results) => results.next().expect("the controller answers every topic"),
        Err(error) => Err(error.clone()),
    };
    checked.into_iter().map(|(key, check)| (key, check.and_then(|()| next_result()))).collect()
}

/// Tells the operator of a new topic.
pub fn log_created(topic: &Topic) {
    tracing::info!("created topic {} with {} partition(s)", topic.name, topic.partitions.len());
    warn_of_unused_keys(topic);
}

/// A key that is stored but has no effect must not pass in silence.
pub fn warn_of_unused_keys(topic: &Topic) {
    for (key, reason) in unsupported_topic_overrides(&topic.overrides) {
        tracing::warn!("topic {}: {key} is stored but has no effect: {reason}", topic.name);
    }
}
