//! What the requests that describe and change topics have in common.

use std::hash::Hash;

use indexmap::IndexMap;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::{BrokerId, TopicName};
use kafka_protocol::protocol::StrBytes;

use super::Context;
use crate::config::unsupported_topic_overrides;
use crate::controller::{ByTopic, Command, Outcome, TopicResult, TopicSummary};
use crate::metadata::{Broker, Endpoint, Image, Partition, Topic, check_topic_name};
use crate::protocol::ApiError;
use crate::security::{Operation, Resource};
use crate::types::NodeId;

/// Apache's numbers for the kinds of resource that have settings.
pub const RESOURCE_TOPIC: i8 = 2;
pub const RESOURCE_BROKER: i8 = 4;
pub const RESOURCE_LOGGER: i8 = 8;
pub const RESOURCE_GROUP: i8 = 32;

/// Leaves a request that has no `timeout_ms` to the quorum's own limit.
pub const NO_TIMEOUT: i32 = 0;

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

/// The brokers that clients are told of, with their addresses on a listener.
pub fn live_brokers<'a>(image: &'a Image, listener: &'a str) -> impl Iterator<Item = (&'a Broker, &'a Endpoint)> {
    image.brokers().filter(|broker| !broker.is_fenced).filter_map(|broker| Some((broker, broker.endpoint(listener)?)))
}

/// The broker that clients should take admin requests to. Any will do, since each forwards them.
pub fn controller_id(context: &Context, image: &Image) -> BrokerId {
    let live = live_brokers(image, &context.listener.name).map(|(broker, _)| broker.id);
    BrokerId(NodeId::to_wire(live.min_by_key(|id| *id != context.config().node_id)))
}

/// What the clients of one listener can reach.
pub struct Reach {
    /// Sorted.
    brokers: Vec<NodeId>,
    /// What a leader that lacks the listener is reported as.
    missing_listener: ResponseError,
}

impl Reach {
    pub fn new(context: &Context, image: &Image, missing_listener: ResponseError) -> Self {
        let brokers = live_brokers(image, &context.listener.name).map(|(broker, _)| broker.id).collect();
        Self { brokers, missing_listener }
    }

    /// The error code and the leader with which a partition is described.
    pub fn leader_of(&self, partition: &Partition) -> (i16, BrokerId) {
        match partition.leader {
            Some(leader) if self.has(leader) => (0, BrokerId(leader.0)),
            Some(_) => (self.missing_listener.code(), BrokerId(-1)),
            None => (ResponseError::LeaderNotAvailable.code(), BrokerId(-1)),
        }
    }

    pub fn offline_replicas(&self, partition: &Partition) -> Vec<BrokerId> {
        let is_offline = |node: &&NodeId| !self.has(**node) || partition.offline.contains(node);
        partition.replicas.iter().filter(is_offline).map(|node| BrokerId(node.0)).collect()
    }

    fn has(&self, node: NodeId) -> bool {
        self.brokers.binary_search(&node).is_ok()
    }
}

/// The partitions of a command, to be answered if it fails as a whole.
pub fn indexes_of<T>(topics: &ByTopic<T>) -> ByTopic<()> {
    topics.iter().map(|(name, items)| (name.clone(), items.iter().map(|(index, _)| (*index, ())).collect())).collect()
}

/// The result of each partition, which is the command's own if that is an error.
pub fn results_by_topic(outcome: Result<Outcome, ApiError>, asked: ByTopic<()>) -> ByTopic<Result<(), ApiError>> {
    match outcome {
        Ok(Outcome::ByTopic(results)) => results,
        Ok(other) => unreachable!("a command about partitions was answered with {other:?}"),
        Err(error) => {
            let refuse =
                |items: Vec<(i32, ())>| items.iter().map(|(index, ())| (*index, Err(error.kind.into()))).collect();
            asked.into_iter().map(|(name, items)| (name, refuse(items))).collect()
        }
    }
}

/// Why there is no topic of this name.
pub fn missing_topic(name: &str) -> ApiError {
    check_topic_name(name).err().unwrap_or_else(|| ResponseError::UnknownTopicOrPartition.into())
}

pub fn invalid_request(message: impl Into<std::borrow::Cow<'static, str>>) -> ApiError {
    ApiError::new(ResponseError::InvalidRequest, message)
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

/// [`submit_each`], for a command about topics.
pub async fn submit_topics<K: Hash + Eq, T>(
    context: &Context,
    timeout_ms: i32,
    topics: impl IntoIterator<Item = (K, Result<T, ApiError>)>,
    command: impl FnOnce(Vec<T>) -> Command,
) -> Vec<(K, TopicResult)> {
    let unpack = |outcome| if let Outcome::Topics(results) = outcome { Some(results) } else { None };
    submit_each(context, timeout_ms, topics, command, unpack).await
}

/// Sends the controller one command for the items that passed their own checks, and gives each key its result.
///
/// A key that comes more than once is refused, and answered once. The order is the request's.
pub async fn submit_each<K: Hash + Eq, T, R>(
    context: &Context,
    timeout_ms: i32,
    items: impl IntoIterator<Item = (K, Result<T, ApiError>)>,
    command: impl FnOnce(Vec<T>) -> Command,
    unpack: impl FnOnce(Outcome) -> Option<Vec<Result<R, ApiError>>>,
) -> Vec<(K, Result<R, ApiError>)> {
    let mut by_key = IndexMap::new();
    for (key, item) in items {
        let repeated = |item: &mut _| *item = Err(invalid_request("The request names this more than once."));
        by_key.entry(key).and_modify(repeated).or_insert(item);
    }
    let mut accepted = Vec::new();
    let checked: Vec<(K, Result<(), ApiError>)> =
        by_key.into_iter().map(|(key, item)| (key, item.map(|item| accepted.push(item)))).collect();

    let mut results = Ok(Vec::new().into_iter());
    if !accepted.is_empty() {
        let outcome = context.submit_within(command(accepted), timeout_ms).await;
        results = outcome.map(|outcome| unpack(outcome).expect("the controller answers in kind").into_iter());
    }
    let mut next_result = || match &mut results {
        Ok(results) => results.next().expect("the controller answers every item"),
        Err(error) => Err(error.clone()),
    };
    checked.into_iter().map(|(key, check)| (key, check.and_then(|()| next_result()))).collect()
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
