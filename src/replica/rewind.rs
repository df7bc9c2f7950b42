//! Keeps what it takes to undo the uncommitted batches' effect on a partition's producers.
//!
//! After a failover, writes wait for followers that must first cut their tails. Without this, each would have to
//! read its active segment again.

use std::collections::VecDeque;

use super::producers::Producers;
use crate::record::{BatchHeader, Marker};
use crate::types::Offset;

/// The most uncommitted batches that can be undone from memory.
const BATCHES_MAX: usize = 1024;

/// The producers as of some offset, and the idempotent batches since.
#[derive(Clone, Debug)]
pub struct Rewind {
    offset: Offset,
    producers: Producers,
    /// Each with the time at which it was appended.
    since: VecDeque<(BatchHeader, Option<Marker>, i64)>,
}

impl Rewind {
    /// `producers` reflects every batch below `offset`.
    pub fn new(offset: Offset, producers: Producers) -> Self {
        Self { offset, producers, since: VecDeque::new() }
    }

    /// Notes a batch whose offsets are assigned.
    pub fn record(&mut self, header: &BatchHeader, marker: Option<Marker>, now_wall_ms: i64) {
        if header.producer_id().is_some() {
            self.since.push_back((*header, marker, now_wall_ms));
            if self.since.len() > BATCHES_MAX {
                self.commit(self.since[0].0.next_offset());
            }
        }
    }

    /// Gives up the means to go back below `offset`.
    pub fn commit(&mut self, offset: Offset) {
        while let Some((header, marker, at_ms)) = self.since.pop_front_if(|(header, ..)| header.next_offset() <= offset)
        {
            self.producers.record(&header, header.base_offset(), at_ms);
            if let Some(marker) = marker {
                self.producers.end(&header, marker);
            }
            self.offset = header.next_offset();
        }
    }

    pub fn expire(&mut self, now_wall_ms: i64, expiration_ms: i64) {
        self.producers.expire(now_wall_ms, expiration_ms);
    }

    pub fn producer_count(&self) -> usize {
        self.producers.count()
    }

    pub fn keep_at_most(&mut self, producers: usize) {
        self.producers.keep_at_most(producers);
    }

    /// The producers as they were when the log ended at `offset`, if that is within reach.
    pub fn producers_at(&self, offset: Offset) -> Option<Producers> {
        (offset >= self.offset).then(|| {
            let mut then = self.clone();
            then.commit(offset);
            then.producers
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::record::{BatchBuilder, Codec};
    use crate::types::{LeaderEpoch, ProducerId};

    #[test]
    fn rewinding_gives_the_producers_that_there_were_or_none() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut rewind, mut history) = (Rewind::new(Offset(0), Producers::default()), vec![Producers::default()]);
        for offset in 0..BATCHES_MAX + 50 {
            let mut builder = BatchBuilder::new(Codec::None).producer(ProducerId(random.i64(0..3)), 0, offset as i32);
            builder.push(0, None, None, &[]);
            let header = BatchHeader::parse(&builder.finish()).unwrap().assigned(Offset(offset as i64), LeaderEpoch(0));
            let mut producers = history[offset].clone();
            producers.record(&header, header.base_offset(), 0);
            history.push(producers);
            rewind.record(&header, None, 0);
        }
        assert_eq!(rewind.producers_at(Offset(49)), None);
        rewind.commit(Offset(1000));
        assert_eq!(rewind.producers_at(Offset(999)), None);
        for (offset, producers) in history.iter().enumerate().skip(1000) {
            assert_eq!(rewind.producers_at(Offset(offset as i64)).as_ref(), Some(producers));
        }
    }
}
