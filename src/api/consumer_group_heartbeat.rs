//! ConsumerGroupHeartbeat: a member of a consumer group joins, stays or leaves, and learns its partitions.

use std::ops::RangeInclusive;

use kafka_protocol::messages::{ConsumerGroupHeartbeatRequest, ConsumerGroupHeartbeatResponse};

use super::{Context, coordinators};
use crate::group::Request;

pub const VERSIONS: RangeInclusive<i16> = 0..=1;
const JOIN_EPOCH: i32 = 0;
const LEAVE_EPOCH: i32 = -1;

pub async fn handle(context: &Context, request: ConsumerGroupHeartbeatRequest) -> ConsumerGroupHeartbeatResponse {
    match request.member_epoch {
        JOIN_EPOCH => context.shard.observer().on_join(context.peer, &request.group_id),
        LEAVE_EPOCH => context.shard.observer().on_leave(context.peer, &request.group_id, &request.member_id),
        _ => {}
    }
    coordinators::ask(context, Request::ConsumerHeartbeat(request)).await.unwrap_or_else(|error| {
        ConsumerGroupHeartbeatResponse::default().with_error_code(error.code()).with_error_message(error.wire_message())
    })
}
