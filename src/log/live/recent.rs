//! The latest writes of a log in direct mode, kept for the consumers that follow its end.
//!
//! A log keeps them only while it is being read, so a write that nobody follows costs no copy.

use std::collections::VecDeque;

use bytes::Bytes;

use super::Queued;
use super::read::Wanted;
use super::write::Run;
use crate::log::{Piece, Records};
use crate::record::batches;
use crate::runtime::{Budget, Permit};
use crate::types::Offset;

/// The most that one partition keeps, beside its last write.
const KEPT_MAX_BYTES: usize = 4 << 20;
const KEPT_WRITES_MAX: usize = 1024;

#[derive(Default)]
pub(super) struct Recent {
    /// Consecutive writes up to the log's end, each with the offset at which it starts.
    writes: VecDeque<(Offset, Bytes)>,
    size_bytes: usize,
    was_read: bool,
    is_followed: bool,
}

impl Recent {
    pub fn remember(&mut self, run: Run, queue: &VecDeque<Queued>, base_offset: Offset, budget: &'static Budget) {
        if !self.is_followed {
            return;
        }
        while self.size_bytes > KEPT_MAX_BYTES || self.writes.len() >= KEPT_WRITES_MAX {
            self.size_bytes -= self.writes.pop_front().map_or(0, |(_, bytes)| bytes.len());
        }
        let Some(permit) = budget.try_reserve_spare(run.size_bytes) else {
            (self.writes, self.size_bytes) = Default::default();
            return;
        };
        let mut copy = Vec::with_capacity(run.size_bytes);
        run.slices(queue).for_each(|slice| copy.extend_from_slice(slice));
        self.writes.push_back((base_offset, Permit::attach(permit, copy)));
        self.size_bytes += run.size_bytes;
    }

    /// Notes that a consumer is there, even one that has nothing to read yet.
    pub fn follow(&mut self) {
        (self.was_read, self.is_followed) = (true, true);
    }

    /// Forgets everything unless a consumer came since the last call.
    pub fn forget_if_unread(&mut self) {
        if !std::mem::take(&mut self.was_read) {
            *self = Self::default();
        }
    }

    /// The batches that are `wanted`, if they are here.
    pub fn read(&self, Wanted { offset, until, max_bytes, at_least_one, .. }: Wanted) -> Option<Records> {
        let first = self.writes.partition_point(|(base_offset, _)| *base_offset <= offset).checked_sub(1)?;
        let mut records = Records::default();
        let mut size_bytes = 0;
        for (_, write) in self.writes.range(first..).take_while(|(base_offset, _)| *base_offset < until) {
            let mut wanted = 0..0;
            for batch in batches(write).map_while(Result::ok).take_while(|batch| batch.header.last_offset() < until) {
                let batch_bytes = batch.bytes.len();
                if batch.header.last_offset() < offset {
                    wanted = wanted.end + batch_bytes..wanted.end + batch_bytes;
                    continue;
                }
                if size_bytes == 0 {
                    records.first_batch_bytes = batch_bytes;
                }
                if size_bytes + batch_bytes > max_bytes && !(at_least_one && size_bytes == 0) {
                    records.has_more = true;
                    break;
                }
                wanted.end += batch_bytes;
                size_bytes += batch_bytes;
            }
            if !wanted.is_empty() {
                records.pieces.push(Piece::Memory(write.slice(wanted)));
            }
            if records.has_more {
                break;
            }
        }
        Some(records)
    }
}
