//! Record batches in message format 2: reading, checking and building them.
//!
//! - No input makes anything here panic, or inflate beyond the caller's limit.
//! - Reading an uncompressed batch allocates nothing.

mod builder;
mod check;
mod compress;
mod error;
mod header;
mod inflate;
mod marker;
mod records;
#[cfg(test)]
mod tests;
pub(crate) mod varint;

pub use builder::BatchBuilder;
pub use check::{BatchError, CheckedBatch, Checker, RECORD_ERRORS_MAX};
pub use error::FormatError;
pub use header::{
    Batch, BatchHeader, Batches, Codec, HEADER_BYTES, NO_TIMESTAMP, PREFIX_BYTES, assigned_prefix, batches,
    verify_stored,
};
pub use inflate::Inflater;
pub use marker::{MARKER_MAX_BYTES, Marker, Outcome};
pub use records::{
    Record, RecordHeader, Records, TimedOffset, first_record_at_or_after, max_timestamp_record, records,
};
