//! The sparse offset and time indexes of one segment, in memory.
//!
//! Entries are chosen as Apache chooses them, so the stored files are ones that its tools accept.
//!
//! - Every position given out is a batch boundary, or the end of the indexed bytes.
//! - A scan from there meets its batch within `index.interval.bytes` and one more batch.

use serde::{Deserialize, Serialize};

use crate::record::{BatchHeader, NO_TIMESTAMP};
use crate::types::Offset;

pub(super) const OFFSET_ENTRY_BYTES: usize = 8;
pub(super) const TIME_ENTRY_BYTES: usize = 12;

/// The indexes of a segment, and what they know of it as a whole.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SegmentIndex {
    pub(super) base_offset: Offset,
    pub(super) offsets: Vec<OffsetEntry>,
    pub(super) times: Vec<TimeEntry>,
    pub(super) extent: Extent,
}

/// The batch that starts at `position` ends with this offset.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct OffsetEntry {
    pub relative_offset: u32,
    pub position: u32,
}

/// The batch that ends with this offset is the segment's first to reach `timestamp`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct TimeEntry {
    pub timestamp: i64,
    pub relative_offset: u32,
}

/// What the batches observed so far amount to. Its fields are part of the summary's stored format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Extent {
    pub size_bytes: u64,
    pub next_offset: Offset,
    pub first_timestamp: i64,
    pub newest: TimeEntry,
}

impl SegmentIndex {
    pub fn new(base_offset: Offset) -> Self {
        let newest = TimeEntry { timestamp: NO_TIMESTAMP, relative_offset: 0 };
        let extent = Extent { size_bytes: 0, next_offset: base_offset, first_timestamp: NO_TIMESTAMP, newest };
        Self { base_offset, offsets: Vec::new(), times: Vec::new(), extent }
    }

    pub fn base_offset(&self) -> Offset {
        self.base_offset
    }

    /// The offset after the last batch observed.
    pub fn next_offset(&self) -> Offset {
        self.extent.next_offset
    }

    /// The size of all the batches observed, and so the position of the next.
    pub fn size_bytes(&self) -> u64 {
        self.extent.size_bytes
    }

    /// The greatest timestamp in the first batch, from which `segment.ms` counts; or [`NO_TIMESTAMP`].
    pub fn first_timestamp(&self) -> i64 {
        self.extent.first_timestamp
    }

    /// The greatest timestamp in the segment, or [`NO_TIMESTAMP`].
    pub fn max_timestamp(&self) -> i64 {
        self.extent.newest.timestamp
    }

    /// Whether a batch that ends at `last_offset` can come next. The files give offsets and positions 31 bits.
    pub fn can_hold(&self, last_offset: Offset) -> bool {
        let limit = i64::from(i32::MAX);
        last_offset >= self.base_offset && last_offset - self.base_offset <= limit && self.size_bytes() <= limit as u64
    }

    /// Takes in the segment's next batch, whose offsets are assigned and which it [can hold](Self::can_hold).
    pub fn observe(&mut self, header: &BatchHeader, interval_bytes: u64) {
        assert!(self.can_hold(header.last_offset()), "a segment rolls before its index overflows");
        let relative_offset = (header.last_offset() - self.base_offset) as u32;
        let position = self.extent.size_bytes;
        if position == 0 {
            self.extent.first_timestamp = header.max_timestamp();
        }
        if header.max_timestamp() > self.max_timestamp() {
            self.extent.newest = TimeEntry { timestamp: header.max_timestamp(), relative_offset };
        }
        if position - self.position_of(self.offsets.len()) > interval_bytes {
            self.offsets.push(OffsetEntry { relative_offset, position: position as u32 });
            self.times.extend(self.pending_time_entry());
        }
        self.extent.size_bytes += header.size_bytes() as u64;
        self.extent.next_offset = header.next_offset();
    }

    /// Forgets the batches from the last indexed one below `offset` on. Observing those that stay completes it.
    pub fn rewind_before(&mut self, offset: Offset) {
        let relative = offset.0.saturating_sub(self.base_offset.0);
        self.offsets.truncate(self.offsets.partition_point(|entry| i64::from(entry.relative_offset) < relative));
        let Some(last) = self.offsets.pop() else { return *self = Self::new(self.base_offset) };
        // The time index was brought up to date with that batch, which is about to be observed again.
        self.times.truncate(self.times.partition_point(|entry| entry.relative_offset <= last.relative_offset));
        self.extent.newest = self.times.last().copied().unwrap_or(Self::new(self.base_offset).extent.newest);
        self.extent.size_bytes = last.position.into();
    }

    /// An offset above all batches before `position`, and at most an index interval or so past them.
    pub fn offset_bound(&self, position: u64) -> Offset {
        let next = self.offsets.get(self.offsets.partition_point(|entry| u64::from(entry.position) < position));
        next.map_or(self.next_offset(), |entry| self.base_offset + entry.relative_offset.into())
    }

    /// The entry for the greatest timestamp, if the time index does not have it yet.
    pub(super) fn pending_time_entry(&self) -> Option<TimeEntry> {
        let indexed = self.times.last().map_or(NO_TIMESTAMP, |entry| entry.timestamp);
        (self.max_timestamp() > indexed).then_some(self.extent.newest)
    }

    /// Where to scan from for the first batch whose last offset is at least `offset`.
    pub fn position_for_offset(&self, offset: Offset) -> u64 {
        self.entry_for_offset(offset).map_or(0, |(position, _)| position)
    }

    /// That position and the last offset of the batch there, unless it is the segment's start.
    pub(super) fn entry_for_offset(&self, offset: Offset) -> Option<(u64, Offset)> {
        let relative = offset.0.saturating_sub(self.base_offset.0);
        let entries = self.offsets.partition_point(|entry| i64::from(entry.relative_offset) <= relative);
        let entry = self.offsets[..entries].last()?;
        Some((entry.position.into(), self.base_offset + entry.relative_offset.into()))
    }

    /// The last indexed batch boundary that is not after `position`.
    pub fn position_at_or_before(&self, position: u64) -> u64 {
        self.position_of(self.offsets.partition_point(|entry| u64::from(entry.position) <= position))
    }

    /// Where to scan from for the first batch with a timestamp of at least `timestamp`. The end, if there is none.
    pub fn position_for_timestamp(&self, timestamp: i64) -> u64 {
        if timestamp > self.max_timestamp() {
            return self.size_bytes();
        }
        if timestamp <= NO_TIMESTAMP {
            return 0;
        }
        // Each offset entry brings the time index up to date. So at the last one before the first time entry that is
        // late enough, every timestamp was still too early, however long the timestamps stood still before it.
        let late_enough = self.times.partition_point(|entry| entry.timestamp < timestamp);
        let bound = self.times.get(late_enough).unwrap_or(&self.extent.newest).relative_offset;
        self.position_of(self.offsets.partition_point(|entry| entry.relative_offset < bound))
    }

    /// The position of the last of the first `entries` offset entries.
    fn position_of(&self, entries: usize) -> u64 {
        self.offsets[..entries].last().map_or(0, |entry| entry.position.into())
    }

    /// Whether either file has reached `segment.index.bytes`. The time index keeps a slot for its closing entry.
    pub fn is_full(&self, segment_index_bytes: u64) -> bool {
        let limit_bytes = segment_index_bytes as usize;
        self.offsets.len() >= limit_bytes / OFFSET_ENTRY_BYTES || self.times.len() + 1 >= limit_bytes / TIME_ENTRY_BYTES
    }

    pub fn memory_bytes(&self) -> usize {
        size_of::<Self>()
            + self.offsets.capacity() * size_of::<OffsetEntry>()
            + self.times.capacity() * size_of::<TimeEntry>()
    }
}
