//! Fills a draft with the batches that a damaged segment should have, wherever they come from.

use std::io;

use super::draft::Writer;
use super::pace::{Pace, RateLimit};
use super::{Cancel, DIRECT_BUFFER_MIN_BYTES, Draft, Input, Rewritten};
use crate::log::damage::Check;
use crate::record;
use crate::types::Offset;

pub struct Refill {
    writer: Writer,
    check: Check,
    modified_ms: i64,
    /// Of the batches that have records. Replicas that are compacted alike may still keep different empty ones.
    pub filled_bytes: u64,
}

impl Refill {
    pub fn new(draft: Draft, input: Input, interval_bytes: u64) -> Self {
        Self {
            writer: Writer::new(draft, DIRECT_BUFFER_MIN_BYTES, interval_bytes),
            check: Check::new(input.segment.base_offset, input.end_offset),
            modified_ms: input.segment.modified_ms,
            filled_bytes: 0,
        }
    }

    pub fn next_offset(&self) -> Offset {
        self.check.next_offset
    }

    /// Takes the sound batches at the start of `bytes`, as far as they are in order and below `until`. It blocks.
    pub fn push(&mut self, mut bytes: &[u8], until: Offset) -> io::Result<()> {
        unthrottled(|pace| {
            while let Some(header) = record::verify_stored(bytes).ok().filter(|header| header.last_offset() < until) {
                if self.check.accept(&header).is_err() {
                    break;
                }
                self.filled_bytes += if header.record_count() > 0 { header.size_bytes() as u64 } else { 0 };
                let (batch, rest) = bytes.split_at(header.size_bytes());
                self.writer.push(batch, pace)?;
                bytes = rest;
            }
            Ok(())
        })
    }

    /// It blocks.
    pub fn finish(self) -> io::Result<Rewritten> {
        unthrottled(|pace| self.writer.finish(self.modified_ms, pace))
    }
}

/// Readers wait for a repair, so the cleaner's rate does not apply. It still gives way to the shards.
fn unthrottled<T>(work: impl FnOnce(&mut Pace<'_>) -> T) -> T {
    work(&mut Pace::new(&RateLimit::new(f64::MAX), &Cancel::default()))
}
