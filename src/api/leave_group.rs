//! LeaveGroup: members leave, or an operator removes them.

use std::ops::RangeInclusive;

use kafka_protocol::messages::leave_group_request::MemberIdentity;
use kafka_protocol::messages::leave_group_response::MemberResponse;
use kafka_protocol::messages::{LeaveGroupRequest, LeaveGroupResponse};

use super::{Context, coordinators};
use crate::group::Request;
use crate::security::{Operation, Resource};

pub const VERSIONS: RangeInclusive<i16> = 0..=5;
const BATCHED_SINCE: i16 = 3;

pub async fn handle(context: &Context, request: LeaveGroupRequest) -> LeaveGroupResponse {
    let is_batched = context.version >= BATCHED_SINCE;
    let members =
        if is_batched { request.members } else { vec![MemberIdentity::default().with_member_id(request.member_id)] };
    if let [member] = &members[..]
        && context.may(Operation::Read, Resource::Group(&request.group_id))
    {
        context.shard.observer().on_leave(context.peer, &request.group_id, &member.member_id);
    }
    let response = LeaveGroupResponse::default();
    match coordinators::ask::<Vec<MemberResponse>>(context, Request::Leave { group: request.group_id.0, members }).await
    {
        Ok(members) if is_batched => response.with_members(members),
        Ok(members) => response.with_error_code(members.first().map_or(0, |member| member.error_code)),
        Err(error) => response.with_error_code(error.code()),
    }
}
