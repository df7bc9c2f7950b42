//! ConsumerGroupHeartbeat: a member of a consumer group joins, stays or leaves, and learns its partitions.

use std::ops::RangeInclusive;

use kafka_protocol::messages::{ConsumerGroupHeartbeatRequest, ConsumerGroupHeartbeatResponse, TopicName};

use super::{Context, coordinators};
use crate::group::Request;
use crate::security::{Operation, Resource};

pub const VERSIONS: RangeInclusive<i16> = 0..=1;
const JOIN_EPOCH: i32 = 0;
const LEAVE_EPOCH: i32 = -1;

pub async fn handle(context: &Context, request: ConsumerGroupHeartbeatRequest) -> ConsumerGroupHeartbeatResponse {
    let describe = |name: &TopicName| context.authorize(Operation::Describe, Resource::Topic(name));
    let authorized = context.authorize(Operation::Read, Resource::Group(&request.group_id));
    if let Err(error) = authorized.and_then(|()| request.subscribed_topic_names.iter().flatten().try_for_each(describe))
    {
        return ConsumerGroupHeartbeatResponse::default().with_error_code(error.code());
    }
    match request.member_epoch {
        JOIN_EPOCH => context.shard.observer().on_join(context.peer, &request.group_id),
        LEAVE_EPOCH => context.shard.observer().on_leave(context.peer, &request.group_id, &request.member_id),
        _ => {}
    }
    coordinators::ask(context, Request::ConsumerHeartbeat(request)).await.unwrap_or_else(|error| {
        ConsumerGroupHeartbeatResponse::default().with_error_code(error.code()).with_error_message(error.wire_message())
    })
}
