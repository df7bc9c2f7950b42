//! Framing, versions and errors of the Kafka wire protocol.
//!
//! A frame here is a request without the four bytes of its size. Bytes from a client reach the
//! `kafka-protocol` decoders only through [`guard`].

mod error;
pub mod examine;
mod frame;
mod layout;
mod layouts;
mod malformed;
#[cfg(test)]
mod tests;
mod walk;

pub use error::ApiError;
pub use examine::EXAMINE_KEY;
pub use frame::{EncodeError, Guarded, RequestHead, decode, decode_reply, encode_response, guard, request_name};
pub use malformed::Malformed;
pub use walk::ELEMENT_MAX_BYTES;

/// The private parsers that the targets in `fuzz/` call.
#[cfg(any(fuzzing, test))]
pub mod fuzzing {
    pub use super::layout::{Field, Kind, Layout};
    pub use super::layouts::{LAYOUTS, REPLY_LAYOUTS};
}
