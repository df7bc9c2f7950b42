//! SaslHandshake outside a login. One that begins a login, or renews it, is taken by its connection.

use kafka_protocol::ResponseError;
use kafka_protocol::messages::{SaslHandshakeRequest, SaslHandshakeResponse};

use super::Context;
pub use crate::security::sasl::HANDSHAKE_VERSIONS as VERSIONS;

pub async fn handle(_: &Context, _: SaslHandshakeRequest) -> SaslHandshakeResponse {
    SaslHandshakeResponse::default().with_error_code(ResponseError::IllegalSaslState.code())
}
