//! SaslAuthenticate outside a login. Within one it is taken by its connection.

use kafka_protocol::ResponseError;
use kafka_protocol::messages::{SaslAuthenticateRequest, SaslAuthenticateResponse};

use super::Context;
pub use crate::security::sasl::AUTHENTICATE_VERSIONS as VERSIONS;

pub async fn handle(context: &Context, _: SaslAuthenticateRequest) -> SaslAuthenticateResponse {
    let message = match context.listener.protocol.has_sasl() {
        true => "SaslAuthenticate request received after successful authentication",
        false => "This listener has no SASL. Check security.protocol.",
    };
    let response = SaslAuthenticateResponse::default().with_error_code(ResponseError::IllegalSaslState.code());
    response.with_error_message(Some(message.into()))
}
