//! The error that a client is told.

use std::borrow::Cow;

use kafka_protocol::ResponseError;
use kafka_protocol::protocol::StrBytes;

/// The longest message sent. Messages quote client input, and a string field holds 32,767 bytes at most.
const MESSAGE_MAX_BYTES: usize = 4096;

/// Apache's error code for a refusal, and a message that names the cause and the setting.
#[derive(Clone, Debug, PartialEq)]
pub struct ApiError {
    pub kind: ResponseError,
    pub message: Option<Cow<'static, str>>,
}

impl ApiError {
    pub fn new(kind: ResponseError, message: impl Into<Cow<'static, str>>) -> Self {
        Self { kind, message: Some(message.into()) }
    }

    /// The value of an `error_code` field.
    pub fn code(&self) -> i16 {
        self.kind.code()
    }

    /// The value of an `error_message` field.
    pub fn wire_message(&self) -> Option<StrBytes> {
        let message = self.message.as_deref()?;
        Some(StrBytes::from_string(message[..message.floor_char_boundary(MESSAGE_MAX_BYTES)].to_owned()))
    }
}

impl From<ResponseError> for ApiError {
    fn from(kind: ResponseError) -> Self {
        Self { kind, message: None }
    }
}
