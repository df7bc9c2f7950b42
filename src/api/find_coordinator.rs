//! FindCoordinator: the node that leads a group's or a transactional id's partition, whose topic is created on first use.
//!
//! No node coordinates share groups, so for those the answer is that none is available.

use std::ops::RangeInclusive;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::find_coordinator_response::Coordinator;
use kafka_protocol::messages::{BrokerId, FindCoordinatorRequest, FindCoordinatorResponse};
use kafka_protocol::protocol::StrBytes;

use super::{Context, admin, metadata};
use crate::group::{OFFSETS_TOPIC, partition_for};
use crate::metadata::Image;
use crate::protocol::ApiError;
use crate::security::{Operation, Resource};
use crate::transaction::STATE_TOPIC;

pub const VERSIONS: RangeInclusive<i16> = 0..=6;

const FIRST_VERSION_WITH_MANY_KEYS: i16 = 4;
const FIRST_VERSION_WITH_SHARE_KEYS: i16 = 6;

const KEY_GROUP: i8 = 0;
const KEY_TRANSACTION: i8 = 1;
const KEY_SHARE: i8 = 2;

pub async fn handle(context: &Context, request: FindCoordinatorRequest) -> FindCoordinatorResponse {
    let topic = match request.key_type {
        KEY_GROUP => Some(OFFSETS_TOPIC),
        KEY_TRANSACTION => Some(STATE_TOPIC),
        _ => None,
    };
    let has_many_keys = context.version >= FIRST_VERSION_WITH_MANY_KEYS;
    let keys = if has_many_keys { request.coordinator_keys } else { vec![request.key] };
    let keys: Vec<_> = keys.into_iter().map(|key| (authorize(context, request.key_type, &key), key)).collect();
    metadata::create_missing(context, topic.filter(|_| keys.iter().any(|(authorized, _)| authorized.is_ok()))).await;
    let image = context.image();
    let answer = |(authorized, key): (Result<(), ResponseError>, StrBytes)| {
        let found =
            authorized.map_err(ApiError::from).and_then(|()| match (topic, request.key_type, context.version) {
                (Some(topic), ..) => locate(&image, topic, &context.listener.name, &key),
                (_, KEY_SHARE, FIRST_VERSION_WITH_SHARE_KEYS..) => Err(unavailable("This broker has no share groups.")),
                _ => Err(admin::invalid_request("No coordinator has keys of this type.")),
            });
        let (code, message) = admin::error_fields(&found);
        let nobody = |_| Coordinator::default().with_node_id(BrokerId(-1)).with_port(-1);
        found.unwrap_or_else(nobody).with_key(key).with_error_code(code).with_error_message(message)
    };

    let response = FindCoordinatorResponse::default();
    let mut answers = keys.into_iter().map(answer);
    if has_many_keys {
        return response.with_coordinators(answers.collect());
    }
    let only = answers.next().expect("there is one key");
    response
        .with_error_code(only.error_code)
        .with_error_message(only.error_message)
        .with_node_id(only.node_id)
        .with_host(only.host)
        .with_port(only.port)
}

fn authorize(context: &Context, key_type: i8, key: &str) -> Result<(), ResponseError> {
    match (key_type, context.version) {
        (KEY_GROUP, _) => context.authorize(Operation::Describe, Resource::Group(key)),
        (KEY_TRANSACTION, _) => context.authorize(Operation::Describe, Resource::TransactionalId(key)),
        (KEY_SHARE, FIRST_VERSION_WITH_SHARE_KEYS..) => context.authorize(Operation::ClusterAction, Resource::Cluster),
        _ => Ok(()),
    }
}

fn locate(image: &Image, topic: &str, listener: &str, key: &str) -> Result<Coordinator, ApiError> {
    let missing = || unavailable("The coordinators' topic could not be created. The broker's log has the cause.");
    let partitions = &image.topic(topic).ok_or_else(missing)?.partitions;
    let leader = partitions[partition_for(key, partitions.len() as i32) as usize].leader;
    let reachable = leader.and_then(|id| Some((id, image.broker(id)?.endpoint(listener)?)));
    let (id, endpoint) = reachable.ok_or_else(|| unavailable("The coordinator's partition has no leader."))?;
    let coordinator = Coordinator::default().with_node_id(BrokerId(id.0));
    Ok(coordinator.with_host(admin::text(&endpoint.host)).with_port(endpoint.port.into()))
}

fn unavailable(message: &'static str) -> ApiError {
    ApiError::new(ResponseError::CoordinatorNotAvailable, message)
}
