//! The error that a client is told.

use std::borrow::Cow;

use kafka_protocol::ResponseError;
use kafka_protocol::protocol::StrBytes;
use serde::{Deserialize, Serialize};

/// The longest message sent. Messages quote client input, and a string field holds 32,767 bytes at most.
const MESSAGE_MAX_BYTES: usize = 4096;

/// Apache's error code for a refusal, and a message that names the cause and the setting.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(from = "Coded", into = "Coded")]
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

/// The form in which an error travels between nodes.
type Coded = (i16, Option<String>);

impl From<ApiError> for Coded {
    fn from(error: ApiError) -> Self {
        (error.code(), error.wire_message().map(|message| message.to_string()))
    }
}

impl From<Coded> for ApiError {
    fn from((code, message): Coded) -> Self {
        let kind = ResponseError::try_from_code(code).unwrap_or(ResponseError::UnknownServerError);
        Self { kind, message: message.map(Cow::Owned) }
    }
}

impl From<ResponseError> for ApiError {
    fn from(kind: ResponseError) -> Self {
        Self { kind, message: None }
    }
}
