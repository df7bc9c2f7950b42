//! Framing, versions and errors of the Kafka wire protocol.

mod error;

pub use error::ApiError;
