//! The ways in which bytes fail to be a record batch.

use super::{Codec, HEADER_BYTES};

/// Why bytes are not a sound batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum FormatError {
    #[error("the batch needs {needed_bytes} bytes, but only {present_bytes} are there")]
    Truncated { needed_bytes: usize, present_bytes: usize },
    #[error("the batch's length field is {0}, which leaves no room for its {HEADER_BYTES}-byte header")]
    Length(i32),
    #[error("the batch has magic {0}, and only message format 2 is supported")]
    Magic(i8),
    #[error("the batch names compression codec {0}, which does not exist")]
    UnknownCodec(u8),
    #[error("the batch's CRC field is {stored:#010x}, but its bytes give {computed:#010x}")]
    Checksum { stored: u32, computed: u32 },
    #[error("the batch's body is not valid {codec} data: {reason}")]
    Undecodable { codec: Codec, reason: &'static str },
    #[error("the batch inflates to more than {limit_bytes} bytes")]
    InflatesTooFar { limit_bytes: usize },
    #[error("record {index} of the batch is cut short, or its parts do not add up to its length")]
    Record { index: i32 },
    #[error("the batch's body does not hold the {declared} records that its header counts")]
    Count { declared: i32 },
}
