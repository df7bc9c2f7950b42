//! SyncGroup: a classic leader hands in the assignment, and every member waits for its share.

use std::ops::RangeInclusive;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::{SyncGroupRequest, SyncGroupResponse};

use super::{Context, coordinators};
use crate::group::Request;

pub const VERSIONS: RangeInclusive<i16> = 0..=5;
const NAMES_PROTOCOL_SINCE: i16 = 5;

pub async fn handle(context: &Context, request: SyncGroupRequest) -> SyncGroupResponse {
    let refuse = |code| SyncGroupResponse::default().with_error_code(code);
    if context.version >= NAMES_PROTOCOL_SINCE && (request.protocol_type.is_none() || request.protocol_name.is_none()) {
        return refuse(ResponseError::InconsistentGroupProtocol.code());
    }
    coordinators::ask(context, Request::Sync(request)).await.unwrap_or_else(|error| refuse(error.code()))
}
