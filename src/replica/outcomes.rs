//! The transactions that have ended in one partition: those that still hold readers back, and those that aborted.
//!
//! Aborts are kept in the order of their markers. The older ones leave memory in chunks, which the log stores.

use std::collections::VecDeque;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::producers::Producers;
use crate::record::{BatchHeader, Marker, Outcome};
use crate::types::{Offset, ProducerId};

/// The aborts in one chunk. Twice as many are the most that stay in memory while the disk keeps up.
pub const CHUNK_ABORTS: usize = 4096;

/// Beyond this many, readers need not wait for the oldest marker. Its outcome is final before it is committed.
const UNCOMMITTED_MAX: usize = 4096;

/// Where one transaction lies in the log.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Span {
    pub producer: ProducerId,
    pub first_offset: Offset,
    pub marker_offset: Offset,
}

impl Span {
    pub fn overlaps(&self, offsets: &Range<Offset>) -> bool {
        self.marker_offset >= offsets.start && self.first_offset < offsets.end
    }
}

/// What is remembered of some stored aborts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Chunk {
    /// The lowest of all.
    pub first_offset: Offset,
    /// The highest of all. It names the chunk.
    pub marker_offset: Offset,
}

/// Its fields are stored in snapshots, so they never change.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Outcomes {
    /// Those whose marker the high watermark has not passed.
    uncommitted: VecDeque<Span>,
    chunks: VecDeque<Chunk>,
    /// The aborts after the last chunk.
    recent: VecDeque<Span>,
    /// An abort whose marker is below this has no records left.
    floor: Offset,
}

impl Outcomes {
    /// Takes a log's next batch into its `producers`, and notes the transaction that it may end.
    #[inline]
    pub fn observe(
        &mut self,
        producers: &mut Producers,
        header: &BatchHeader,
        marker: Option<Marker>,
        now_wall_ms: i64,
    ) {
        producers.record(header, header.base_offset(), now_wall_ms);
        if let Some(marker) = marker
            && let Some(span) = producers.end(header, marker)
        {
            self.record(span, marker.outcome);
        }
    }

    pub fn record(&mut self, span: Span, outcome: Outcome) {
        if self.uncommitted.len() == UNCOMMITTED_MAX {
            self.uncommitted.pop_front();
        }
        self.uncommitted.push_back(span);
        if outcome == Outcome::Abort {
            self.recent.push_back(span);
        }
    }

    pub fn commit(&mut self, high_watermark: Offset) {
        while self.uncommitted.pop_front_if(|span| span.marker_offset < high_watermark).is_some() {}
    }

    /// The last stable offset: every transaction that starts below it has a committed marker.
    pub fn stable_offset(&self, first_open: Option<Offset>, high_watermark: Offset) -> Offset {
        let uncommitted = self.uncommitted.iter().filter(|span| span.marker_offset >= high_watermark);
        uncommitted.map(|span| span.first_offset).chain(first_open).fold(high_watermark, Offset::min)
    }

    /// Whether any abort may have records from `offset` on.
    pub fn has_aborts_from(&self, offset: Offset) -> bool {
        let last = self.recent.back().map(|span| span.marker_offset);
        last.or_else(|| Some(self.chunks.back()?.marker_offset)) >= Some(offset)
    }

    /// The stored chunks that may have aborts with records in `offsets`, and those in memory that do.
    pub fn aborted(&self, offsets: &Range<Offset>) -> (Vec<Chunk>, Vec<Span>) {
        let chunks = self.chunks.range(self.chunks.partition_point(|chunk| chunk.marker_offset < offsets.start)..);
        let recent = self.recent.range(self.recent.partition_point(|span| span.marker_offset < offsets.start)..);
        let chunks = chunks.filter(|chunk| chunk.first_offset < offsets.end);
        (chunks.copied().collect(), recent.filter(|span| span.overlaps(offsets)).copied().collect())
    }

    /// A chunk's aborts count only from this marker offset on.
    pub fn floor(&self) -> Offset {
        self.floor
    }

    pub fn chunks(&self) -> impl Iterator<Item = &Chunk> {
        self.chunks.iter()
    }

    /// Forgets the aborts whose marker is below `floor`, and gives the chunks that are no longer needed.
    ///
    /// An abort must be forgotten before its marker is removed, or consumers would skip the producer's later records.
    pub fn trim(&mut self, floor: Offset) -> Vec<Chunk> {
        self.floor = self.floor.max(floor);
        while self.recent.pop_front_if(|span| span.marker_offset < floor).is_some() {}
        self.chunks.drain(..self.chunks.partition_point(|chunk| chunk.marker_offset < floor)).collect()
    }

    /// Whether [`Self::truncate`] can go back to `end_offset`. Only an unclean election cuts what is committed.
    pub fn can_truncate(&self, end_offset: Offset) -> bool {
        end_offset >= self.floor && self.chunks.back().is_none_or(|chunk| chunk.marker_offset < end_offset)
    }

    /// Forgets the markers from `end_offset` on.
    pub fn truncate(&mut self, end_offset: Offset) {
        self.uncommitted.retain(|span| span.marker_offset < end_offset);
        self.recent.retain(|span| span.marker_offset < end_offset);
    }

    pub fn has_chunk_due(&self) -> bool {
        let uncommitted_from = self.uncommitted.front().map_or(Offset(i64::MAX), |span| span.marker_offset);
        self.recent.len() >= 2 * CHUNK_ABORTS && self.recent[CHUNK_ABORTS - 1].marker_offset < uncommitted_from
    }

    /// The oldest aborts in memory, if it is time to store them.
    pub fn due_chunk(&self) -> Option<(Chunk, Vec<Span>)> {
        let spans: Vec<_> = self.has_chunk_due().then(|| self.recent.range(..CHUNK_ABORTS).copied().collect())?;
        let first_offset = spans.iter().map(|span| span.first_offset).min()?;
        Some((Chunk { first_offset, marker_offset: spans.last()?.marker_offset }, spans))
    }

    /// Drops from memory what is now stored, unless that has changed meanwhile. Says whether the chunk is in use.
    pub fn on_stored(&mut self, chunk: Chunk, spans: &[Span]) -> bool {
        let is_unchanged = self.recent.iter().take(spans.len()).eq(spans);
        if is_unchanged {
            self.recent.drain(..spans.len());
            self.recent.shrink_to(4 * CHUNK_ABORTS);
            self.chunks.push_back(chunk);
        }
        is_unchanged
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn span(first: i64, marker: i64) -> Span {
        Span { producer: ProducerId(first), first_offset: Offset(first), marker_offset: Offset(marker) }
    }

    #[test]
    fn a_transaction_holds_readers_back_until_its_marker_is_committed() {
        let mut outcomes = Outcomes::default();
        outcomes.record(span(3, 5), Outcome::Commit);
        outcomes.record(span(1, 6), Outcome::Abort);
        let stable = |open: Option<i64>, committed| outcomes.stable_offset(open.map(Offset), Offset(committed)).0;
        assert_eq!([stable(None, 0), stable(None, 6), stable(None, 7), stable(Some(4), 7)], [0, 1, 7, 4]);
        outcomes.truncate(Offset(6));
        assert_eq!(outcomes.aborted(&(Offset(0)..Offset(9))), (vec![], vec![]));
    }

    #[test]
    fn stored_or_not_every_abort_that_overlaps_is_found() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut outcomes, mut all, mut files) = (Outcomes::default(), Vec::new(), std::collections::BTreeMap::new());
        for marker in 1..5 * CHUNK_ABORTS as i64 {
            let length = if random.usize(..2000) == 0 { 9000 } else { random.i64(1..20) };
            all.push(span((marker - length).max(0), marker));
            outcomes.record(all[all.len() - 1], Outcome::Abort);
            outcomes.commit(Offset(marker));
            if let Some((chunk, spans)) = outcomes.due_chunk() {
                assert!(outcomes.on_stored(chunk, &spans));
                files.insert(chunk.marker_offset, spans);
            }
            assert!(outcomes.recent.len() < 2 * CHUNK_ABORTS);
        }
        assert_eq!(outcomes.trim(Offset(5000)).len(), 1);
        for start in (5000..21_000).step_by(500) {
            let offsets = Offset(start)..Offset(start + random.i64(1..3000));
            let (chunks, recent) = outcomes.aborted(&offsets);
            let stored = chunks.iter().flat_map(|chunk| &files[&chunk.marker_offset]);
            let overlaps = |span: &&Span| span.overlaps(&offsets);
            assert!(stored.filter(overlaps).chain(&recent).eq(all.iter().filter(overlaps)));
        }
    }
}
