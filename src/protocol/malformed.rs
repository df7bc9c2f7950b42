//! Why a frame is not a request. There is no reply to such a frame: its connection is closed.

/// What is wrong with a frame, in words for the log.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Malformed {
    #[error("a field needs {needed_bytes} bytes, but the request has only {left_bytes} left")]
    Truncated { needed_bytes: usize, left_bytes: usize },
    #[error("version {version} of API key {api_key} is not supported")]
    Unsupported { api_key: i16, version: i16 },
    #[error("a length or count is {0}")]
    NegativeLength(i32),
    #[error("a varint does not fit in 32 bits")]
    Varint,
    #[error("a string has {0} bytes, and the protocol allows 32767")]
    StringTooLong(usize),
    #[error("a list counts {count} elements, but the request has only {left_bytes} bytes left")]
    CountBeyondEnd { count: usize, left_bytes: usize },
    #[error(
        "the request holds more than the {elements_max} list elements and tagged fields that ringway.memory.bytes allows"
    )]
    TooManyElements { elements_max: usize },
    #[error("the request does not decode: {0}")]
    Undecodable(String),
}
