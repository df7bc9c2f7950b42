//! Decides what stays of each batch, by Apache's rules.
//!
//! - A record goes if a later one has its key, if it has no key, or if it is a tombstone past its batch's delete horizon.
//! - A batch gets its horizon only from the pass that maps it, which is the pass that removes what its tombstones hide.
//! - Aborted records go, and hide nothing.
//! - A marker becomes a tombstone once nothing is left of its transaction and the log has forgotten any abort for it.
//!   None does while a replica is out of sync: that one may hold the records, and lack the marker.
//! - Nothing changes from the end of the mapped offsets on.

use std::ops::Range;

use bytes::Bytes;

use super::key_map::KeyMap;
use super::pace::Pace;
use super::transactions::{Aborts, Unended};
use crate::record::{self, Batch, BatchBuilder, FormatError, Inflater, Record};
use crate::types::Offset;

pub(super) enum Verdict {
    Keep,
    Drop,
    Replace(Bytes),
}

pub(super) struct Filter {
    pub keys: KeyMap,
    /// The offsets whose keys are all in `keys`.
    pub mapped: Range<Offset>,
    /// Where each live producer's last batch ends, in ascending order.
    pub producer_ends: Vec<Offset>,
    pub aborts: Aborts,
    /// As of the last batch that was judged.
    pub unended: Unended,
    /// No marker from here on becomes a tombstone.
    pub markers_kept_from: Offset,
    pub now_wall_ms: i64,
    pub delete_retention_ms: i64,
    pub inflater: Inflater,
}

impl Filter {
    /// Maps a batch's keys, or says that the map has filled. Batches must come in order.
    pub fn map(&mut self, batch: Batch<'_>, pace: &mut Pace<'_>) -> Result<bool, FormatError> {
        if !batch.header.is_control()
            && batch.header.next_offset() > self.mapped.end
            && !self.aborts.contains(&batch.header)
        {
            for record in record::records(batch.bytes, &mut self.inflater)? {
                let Record { offset, key, .. } = record?;
                pace.count_record();
                if offset >= self.mapped.end {
                    if key.is_some_and(|key| !self.keys.insert(key, offset)) {
                        return Ok(false);
                    }
                    self.mapped.end = offset + 1;
                }
            }
        }
        self.mapped.end = self.mapped.end.max(batch.header.next_offset());
        Ok(true)
    }

    /// With `ends_segment`, the batch stays even if none of its records do. Batches must come in order.
    pub fn judge(&mut self, batch: Batch<'_>, ends_segment: bool, pace: &mut Pace<'_>) -> Result<Verdict, FormatError> {
        let (keys, mapped) = (&self.keys, &self.mapped);
        let header = batch.header;
        let is_spent_marker = self.unended.observe(&header) && header.last_offset() < self.markers_kept_from;
        if header.is_control() && !is_spent_marker || header.base_offset() >= mapped.end {
            return Ok(Verdict::Keep);
        }
        let is_past_horizon = header.delete_horizon_ms().is_some_and(|horizon_ms| horizon_ms <= self.now_wall_ms);
        let is_aborted = self.aborts.contains(&header);
        let is_tombstone = |record: &Record<'_>| is_spent_marker || record.value.is_none();
        let stays = |record: &Record<'_>| {
            let is_latest = |key| is_spent_marker || keys.last_offset(key).is_none_or(|last| last <= record.offset);
            let has_expired = is_past_horizon && is_tombstone(record);
            !is_aborted && (record.offset >= mapped.end || !has_expired && record.key.is_some_and(is_latest))
        };

        let records = record::records(batch.bytes, &mut self.inflater)?;
        let (mut staying, mut has_tombstone) = (Vec::new(), false);
        for record in records.clone() {
            let record = record?;
            pace.count_record();
            let stays = stays(&record);
            has_tombstone |= stays && is_tombstone(&record);
            staying.push(stays);
        }

        if !staying.contains(&true) {
            let is_needed =
                header.next_offset() == mapped.end || self.producer_ends.binary_search(&header.last_offset()).is_ok();
            let emptied = || BatchBuilder::rebuild(&header, None);
            return Ok(match (is_needed, ends_segment) {
                (false, false) => Verdict::Drop,
                _ if staying.is_empty() => Verdict::Keep,
                (true, _) => Verdict::Replace(emptied().finish()),
                // Apache would drop it, so lookups by time and retention must not see it.
                (false, true) => Verdict::Replace(emptied().untimed().finish()),
            });
        }
        let needs_horizon = has_tombstone
            && header.delete_horizon_ms().is_none()
            && (is_spent_marker || mapped.contains(&header.last_offset()));
        if !needs_horizon && !staying.contains(&false) {
            return Ok(Verdict::Keep);
        }
        let horizon_ms = needs_horizon.then(|| self.now_wall_ms.saturating_add(self.delete_retention_ms));
        let mut builder = BatchBuilder::rebuild(&header, horizon_ms);
        for (record, _) in records.zip(staying).filter(|(_, stays)| *stays) {
            builder.keep(&record?);
            pace.count_record();
        }
        Ok(Verdict::Replace(builder.finish()))
    }
}
