//! Finds records by time.

use std::rc::Rc;

use super::{Log, ReadError};
use crate::log::scan::{self, TimestampMatch};
use crate::record::Inflater;
use crate::types::Offset;

impl Log {
    /// The first record whose timestamp is at least `timestamp`.
    pub async fn find_time(self: &Rc<Self>, timestamp: i64) -> Result<Option<TimestampMatch>, ReadError> {
        loop {
            let swaps = self.state.borrow().compaction.swaps;
            let found = self.search_segments(timestamp).await?;
            // A merge may have moved records into a segment that the search had already left behind.
            if self.state.borrow().compaction.swaps == swaps {
                return Ok(found);
            }
        }
    }

    async fn search_segments(self: &Rc<Self>, timestamp: i64) -> Result<Option<TimestampMatch>, ReadError> {
        let mut searched = None;
        while let Some(base_offset) = self.next_candidate(searched, timestamp) {
            searched = Some(base_offset);
            let span = self.with_segment(base_offset, |segment| {
                Ok((segment.file.clone(), segment.index.position_for_timestamp(timestamp), segment.written_bytes))
            });
            let Some((file, from, end)) = span.await?.filter(|(_, from, end)| from < end) else { continue };
            let (start_offset, inflated_max_bytes) = (self.start_offset(), self.storage.limits.inflated_max_bytes);
            let search = move || {
                scan::find_timestamp(&file, from, end, timestamp, start_offset, &mut Inflater::new(inflated_max_bytes))
            };
            if let Some(found) = self.storage.searches.run(search).await.map_err(|error| self.report(&error))? {
                return Ok(Some(found));
            }
        }
        Ok(None)
    }

    /// The first record that has the log's greatest timestamp.
    pub async fn find_max_timestamp(self: &Rc<Self>) -> Result<Option<TimestampMatch>, ReadError> {
        let (greatest, assigned_end) = {
            let state = self.state.borrow();
            (state.segments.iter().map(|segment| segment.max_timestamp).max(), state.next_offset)
        };
        // The timestamp may belong to a batch that is still queued.
        self.write();
        self.writer_moved.until(|| self.end_offset() >= assigned_end || !self.state.borrow().is_writing).await;
        match greatest {
            Some(timestamp @ 0..) => self.find_time(timestamp).await,
            _ => Ok(None),
        }
    }

    fn next_candidate(&self, searched: Option<Offset>, timestamp: i64) -> Option<Offset> {
        let state = self.state.borrow();
        let mut later = state.segments.range(state.place_of(searched.unwrap_or(state.start_offset))..);
        let found = later.find(|segment| {
            Some(segment.base_offset) > searched && segment.max_timestamp >= timestamp && segment.written_bytes > 0
        });
        found.map(|segment| segment.base_offset)
    }
}
