//! Picks the events to time: all of them while they are few, and a random sample of a flood.

use std::cell::Cell;

/// About this many of a sampler's events are timed in a second.
const TIMED_PER_SECOND: u32 = 1000;
const STRIDE_MAX: u32 = 1 << 16;

pub(super) struct Sampler {
    /// How many events go untimed before the next is.
    skipped: Cell<u32>,
    /// One event in this many is timed, on average.
    stride: Cell<u32>,
    /// How many were timed at this stride, and how many events those of this second stood for.
    timed: Cell<u32>,
    seen: Cell<u32>,
}

impl Default for Sampler {
    fn default() -> Self {
        Self::new()
    }
}

impl Sampler {
    pub const fn new() -> Self {
        Self { skipped: Cell::new(0), stride: Cell::new(1), timed: Cell::new(0), seen: Cell::new(0) }
    }

    /// Whether to time this event, and if so how many it stands for.
    #[inline]
    pub fn pick(&self) -> Option<u32> {
        let Some(skipped) = self.skipped.get().checked_sub(1) else { return Some(self.draw()) };
        self.skipped.set(skipped);
        None
    }

    #[cold]
    fn draw(&self) -> u32 {
        let weight = self.stride.get();
        self.seen.update(|seen| seen.saturating_add(weight));
        self.timed.update(|timed| timed + 1);
        if self.timed.get() > 2 * TIMED_PER_SECOND {
            self.set_stride(weight * 4);
        }
        // Even steps would fall in with a client's own rhythm.
        self.skipped.set(fastrand::u32(..2 * self.stride.get() - 1));
        weight
    }

    /// Suits the stride to the second that has ended.
    pub fn end_second(&self) {
        self.set_stride(self.seen.take() / TIMED_PER_SECOND);
        self.skipped.update(|skipped| skipped.min(2 * (self.stride.get() - 1)));
    }

    fn set_stride(&self, stride: u32) {
        self.stride.set(stride.clamp(1, STRIDE_MAX));
        self.timed.set(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn second(sampler: &Sampler, events: usize) -> Vec<u32> {
        let weights = (0..events).filter_map(|_| sampler.pick()).collect();
        sampler.end_second();
        weights
    }

    #[test]
    fn a_flood_is_sampled_and_the_weights_add_up_to_it() {
        fastrand::seed(1);
        let sampler = Sampler::new();
        for timed_max in [12_000, 1200, 1200] {
            let weights = second(&sampler, 1_000_000);
            assert!(weights.len() < timed_max, "{}", weights.len());
            assert!((900_000..1_100_000).contains(&weights.iter().sum::<u32>()));
        }
    }

    #[test]
    fn every_event_is_timed_while_they_are_few_even_after_a_flood() {
        let sampler = Sampler::new();
        assert_eq!(second(&sampler, 1500), [1; 1500]);
        second(&sampler, 1_000_000);
        second(&sampler, 0);
        assert_eq!(second(&sampler, 10), [1; 10]);
    }
}
