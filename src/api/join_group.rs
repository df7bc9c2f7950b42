//! JoinGroup: a classic member enters a rebalance. The reply comes once the other members have too.

use std::ops::RangeInclusive;

use kafka_protocol::messages::{JoinGroupRequest, JoinGroupResponse};

use super::{Context, coordinators};
use crate::group::Request;

pub const VERSIONS: RangeInclusive<i16> = 0..=9;
const NULLABLE_PROTOCOL_SINCE: i16 = 7;

pub async fn handle(context: &Context, request: JoinGroupRequest) -> JoinGroupResponse {
    context.shard.observer().on_join(context.peer, &request.group_id);
    // Copied, so that the request's bytes are not held while it waits.
    let member_id = request.member_id.to_string();
    let mut response = coordinators::ask(context, Request::Join(request)).await.unwrap_or_else(|error| {
        JoinGroupResponse::default().with_error_code(error.code()).with_member_id(member_id.into())
    });
    if response.error_code != 0 && context.version >= NULLABLE_PROTOCOL_SINCE {
        response.protocol_name = None;
    }
    response
}
