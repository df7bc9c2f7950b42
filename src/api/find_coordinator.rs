//! FindCoordinator. No node coordinates groups or transactions, so the answer is that none is available.
//!
//! It is advertised all the same, because librdkafka takes it as the sign that a broker understands lz4.

use std::ops::RangeInclusive;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::find_coordinator_response::Coordinator;
use kafka_protocol::messages::{BrokerId, FindCoordinatorRequest, FindCoordinatorResponse};
use kafka_protocol::protocol::StrBytes;

use super::Context;

pub const VERSIONS: RangeInclusive<i16> = 0..=6;

const FIRST_VERSION_WITH_MANY_KEYS: i16 = 4;
const FIRST_VERSION_WITH_SHARE_KEYS: i16 = 6;

const KEY_GROUP: i8 = 0;
const KEY_TRANSACTION: i8 = 1;
const KEY_SHARE: i8 = 2;

pub async fn handle(context: &Context, request: FindCoordinatorRequest) -> FindCoordinatorResponse {
    let is_known = matches!(request.key_type, KEY_GROUP | KEY_TRANSACTION)
        || (request.key_type == KEY_SHARE && context.version >= FIRST_VERSION_WITH_SHARE_KEYS);
    let (error, message) = if is_known {
        (ResponseError::CoordinatorNotAvailable, "This broker has no groups or transactions.")
    } else {
        (ResponseError::InvalidRequest, "No coordinator has keys of this type.")
    };
    let message = Some(StrBytes::from_static_str(message));

    let response = FindCoordinatorResponse::default();
    if context.version < FIRST_VERSION_WITH_MANY_KEYS {
        return response
            .with_error_code(error.code())
            .with_error_message(message)
            .with_node_id(BrokerId(-1))
            .with_port(-1);
    }
    let nobody = Coordinator::default().with_node_id(BrokerId(-1)).with_port(-1);
    let refusal = nobody.with_error_code(error.code()).with_error_message(message);
    response.with_coordinators(request.coordinator_keys.into_iter().map(|key| refusal.clone().with_key(key)).collect())
}
