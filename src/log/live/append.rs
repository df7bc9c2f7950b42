//! Gives a batch its offset and its place, in one synchronous step.

use std::sync::Arc;

use bytes::Buf;
use kafka_protocol::ResponseError;

use super::{Log, Queued, Segment, State};
use crate::log::snapshot::Snapshot;
use crate::protocol::ApiError;
use crate::record::{Batch, BatchHeader, CheckedBatch, Marker, PREFIX_BYTES, assigned_prefix};
use crate::replica::producers::Admission;
use crate::types::{LeaderEpoch, Offset};

/// The producers that the snapshots of one log's unfinished rolls may hold, before it rolls only when it has to.
const SNAPSHOT_PRODUCERS_MAX: usize = 1024;

/// Where a batch is, or will be once the log's end reaches `next_offset`.
#[derive(Clone, Copy, Debug)]
pub struct Appended {
    pub base_offset: Offset,
    pub next_offset: Offset,
    pub log_append_time: Option<i64>,
}

impl Log {
    /// Queues `batch`, unless it is a retry or out of order. [`Log::write`] empties the queue.
    ///
    /// What ends a transaction `uses_reserve`: it is small, and is appended even while the disk counts as full.
    pub fn append(
        &self,
        batch: CheckedBatch,
        epoch: LeaderEpoch,
        now_wall_ms: i64,
        uses_reserve: bool,
    ) -> Result<Appended, ApiError> {
        let CheckedBatch { mut bytes, header, log_append_time } = batch;
        let state = &mut *self.state.borrow_mut();
        if state.is_closed {
            return Err(ResponseError::NotLeaderOrFollower.into());
        }
        if self.is_offline() {
            return Err(self.offline_error());
        }
        if let Admission::Duplicate { base_offset, last_offset, max_timestamp } = state.producers.check(&header)? {
            return Ok(Appended { base_offset, next_offset: last_offset + 1, log_append_time: Some(max_timestamp) });
        }
        if (self.dir.disk().is_full() || state.is_starved) && !uses_reserve {
            let message = "The disk of this partition's log folder is nearly full. Free some space on it, or lower \
                           retention.bytes or retention.ms.";
            return Err(ApiError::new(ResponseError::KafkaStorageError, message));
        }

        let base_offset = state.next_offset;
        let assigned = header.assigned(base_offset, epoch);
        if state.must_roll(&assigned, now_wall_ms) {
            state.roll(now_wall_ms);
        }
        state.take_in(Batch { header: assigned, bytes: &bytes }, now_wall_ms);
        let next_offset = state.next_offset;
        bytes.advance(PREFIX_BYTES);
        let prefix = assigned_prefix(&header, base_offset, epoch);
        state.queue.push_back(Queued::Batch { prefix, rest: bytes, next_offset });
        Ok(Appended { base_offset, next_offset, log_append_time })
    }

    /// Whether appends are being refused for lack of space.
    pub fn is_disk_full(&self) -> bool {
        self.dir.disk().is_full() || self.state.borrow().is_starved
    }

    pub fn offline_error(&self) -> ApiError {
        let message = "This partition's log folder is offline after a disk error. The broker's log has the cause.";
        ApiError::new(ResponseError::KafkaStorageError, message)
    }
}

impl State {
    /// Gives a batch that has its offsets the next place in the active segment.
    pub(super) fn take_in(&mut self, batch: Batch<'_>, now_wall_ms: i64) {
        let (header, marker) = (&batch.header, Marker::read(batch));
        let interval_bytes = self.config.index_interval_bytes;
        let active = self.active();
        let index = active.index.as_mut().and_then(Arc::get_mut).expect("the active index is ours alone");
        index.observe(header, interval_bytes);
        active.max_timestamp = index.max_timestamp();
        active.modified_ms = now_wall_ms;

        self.outcomes.observe(&mut self.producers, header, marker, now_wall_ms);
        self.rewind.iter_mut().for_each(|rewind| rewind.record(header, marker, now_wall_ms));
        self.next_offset = header.next_offset();
    }

    pub(super) fn must_roll(&self, header: &BatchHeader, now_wall_ms: i64) -> bool {
        let active = self.segments.back().expect("a log has a segment");
        let index = active.index.as_ref().expect("the active segment has its index");
        let config = &self.config;
        // Age goes by the records' own clock where they have one, so that replayed data rolls as it first did.
        let age_ms = match index.first_timestamp() {
            first @ 0.. => header.max_timestamp().saturating_sub(first),
            _ => now_wall_ms - active.opened_ms,
        };
        let lag_ms = config.max_compaction_lag_ms.filter(|_| config.cleanup_policy.compact);
        let limit_ms = config.segment_ms.min(lag_ms.unwrap_or(i64::MAX));
        let jitter_ms = (config.segment_jitter_ms.min(limit_ms) as f32 * self.jitter) as i64;
        let is_due = age_ms > limit_ms - jitter_ms || index.is_full(config.segment_index_bytes);
        index.size_bytes() > 0
            && (index.size_bytes() + header.size_bytes() as u64 > config.segment_bytes
                || is_due && !self.has_many_snapshots_waiting()
                || !index.can_hold(header.last_offset()))
    }

    /// A client chooses its timestamps, so each tiny batch of a request could queue a copy of all the producers.
    fn has_many_snapshots_waiting(&self) -> bool {
        let waiting = self.segments.iter().rev().skip(1).take_while(|segment| !segment.is_sealed);
        waiting.count() * self.producers.count() > SNAPSHOT_PRODUCERS_MAX
    }

    /// Starts a new active segment. The writer creates its file when it gets there.
    pub(super) fn roll(&mut self, now_wall_ms: i64) {
        let base_offset = self.next_offset;
        let snapshot = Snapshot::new(base_offset, &self.producers, &self.outcomes, &self.epochs);
        self.segments.push_back(Segment::empty(base_offset, now_wall_ms));
        self.queue.push_back(Queued::Roll { base_offset, snapshot });
        self.jitter = fastrand::f32();
    }
}
