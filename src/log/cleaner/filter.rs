//! Decides what stays of each batch, by Apache's rules.
//!
//! - A record goes if a later one has its key, if it has no key, or if it is a tombstone past its batch's delete horizon.
//! - A batch gets its horizon only from the pass that maps it, which is the pass that removes what its tombstones hide.
//! - Nothing changes from the end of the mapped offsets on.

use std::ops::Range;

use bytes::Bytes;

use super::key_map::KeyMap;
use super::pace::Pace;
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
    pub now_wall_ms: i64,
    pub delete_retention_ms: i64,
    pub inflater: Inflater,
}

impl Filter {
    /// Maps a batch's keys, or says that the map has filled. Batches must come in order.
    pub fn map(&mut self, batch: Batch<'_>, pace: &mut Pace<'_>) -> Result<bool, FormatError> {
        if !batch.header.is_control() && batch.header.next_offset() > self.mapped.end {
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

    /// With `ends_segment`, the batch stays even if none of its records do.
    pub fn judge(&mut self, batch: Batch<'_>, ends_segment: bool, pace: &mut Pace<'_>) -> Result<Verdict, FormatError> {
        let (keys, mapped) = (&self.keys, &self.mapped);
        let header = batch.header;
        if header.is_control() || header.base_offset() >= mapped.end {
            return Ok(Verdict::Keep);
        }
        let is_past_horizon = header.delete_horizon_ms().is_some_and(|horizon_ms| horizon_ms <= self.now_wall_ms);
        let stays = |record: &Record<'_>| {
            let is_latest = |key| keys.last_offset(key).is_none_or(|last| last <= record.offset);
            record.offset >= mapped.end
                || (record.value.is_some() || !is_past_horizon) && record.key.is_some_and(is_latest)
        };

        let records = record::records(batch.bytes, &mut self.inflater)?;
        let (mut staying, mut has_tombstone) = (Vec::new(), false);
        for record in records.clone() {
            let record = record?;
            pace.count_record();
            let stays = stays(&record);
            has_tombstone |= stays && record.value.is_none();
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
        let needs_horizon =
            has_tombstone && header.delete_horizon_ms().is_none() && mapped.contains(&header.last_offset());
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
