//! Heartbeat: a classic member stays in its group, and learns of a rebalance.

use std::ops::RangeInclusive;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::{HeartbeatRequest, HeartbeatResponse};

use super::{Context, coordinators};
use crate::group::Request;

pub const VERSIONS: RangeInclusive<i16> = 0..=4;

pub async fn handle(context: &Context, request: HeartbeatRequest) -> HeartbeatResponse {
    HeartbeatResponse::default().with_error_code(match coordinators::ask(context, Request::Heartbeat(request)).await {
        // As on Apache, a member is left in peace while its group loads. Its session starts afterwards.
        Err(error) if error.kind != ResponseError::CoordinatorLoadInProgress => error.code(),
        Ok(()) | Err(_) => 0,
    })
}
