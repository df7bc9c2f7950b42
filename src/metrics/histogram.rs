//! Durations in buckets, eight to each doubling, so that a quantile is off by at most a sixteenth.

use super::figures::{QUANTILES, Timing};
use super::window::{LongRecent, Window};

const STEP_BITS: u32 = 3;
const STEPS: u64 = 1 << STEP_BITS;
/// A longer duration counts as this, which is 71 minutes and makes 240 buckets.
const LONGEST_US: u64 = u32::MAX as u64;

#[derive(Clone, Default)]
pub(super) struct Histogram {
    /// As many as the longest duration needs.
    buckets: Vec<u64>,
    sum_us: u64,
}

impl Histogram {
    pub fn record(&mut self, duration_us: u64, weight: u32) {
        let capped_us = duration_us.min(LONGEST_US);
        let shift = (capped_us | STEPS).ilog2() - STEP_BITS;
        let place = (u64::from(shift) * STEPS + (capped_us >> shift)) as usize;
        self.reach(place + 1);
        self.buckets[place] += u64::from(weight);
        self.sum_us += duration_us * u64::from(weight);
    }

    fn reach(&mut self, buckets: usize) {
        self.buckets.resize(buckets.max(self.buckets.len()), 0);
    }

    fn add(&mut self, other: &Self) {
        self.reach(other.buckets.len());
        self.buckets.iter_mut().zip(&other.buckets).for_each(|(count, more)| *count += more);
        self.sum_us += other.sum_us;
    }

    /// The middle of the bucket that holds the duration of this rank, which counts from one.
    fn at_rank(&self, rank: u64) -> u64 {
        let mut below = 0;
        let reaches = |count: &u64| {
            below += count;
            below >= rank
        };
        let place = self.buckets.iter().position(reaches).unwrap_or(0) as u64;
        let shift = (place / STEPS).saturating_sub(1);
        ((place - shift * STEPS) << shift) + (1 << shift) / 2
    }
}

/// One shard's record of one kind of duration.
#[derive(Default)]
pub(super) struct Durations {
    count: u64,
    sum_us: u64,
    recent: LongRecent<Histogram>,
}

impl Durations {
    pub fn record(&mut self, duration_us: u64, weight: u32) {
        self.count += u64::from(weight);
        self.sum_us += duration_us * u64::from(weight);
        self.recent.present().record(duration_us, weight);
    }

    pub fn spread(&self, window: Window) -> Spread {
        self.spread_over(self.recent.parts(window))
    }

    /// With these in place of its own recent durations.
    pub fn spread_over<'a>(&self, parts: impl Iterator<Item = &'a Histogram>) -> Spread {
        let mut recent = Histogram::default();
        parts.for_each(|part| recent.add(part));
        Spread { count: self.count, sum_us: self.sum_us, recent }
    }
}

/// Durations in a form in which those of several shards can be added.
#[derive(Clone, Default)]
pub struct Spread {
    count: u64,
    sum_us: u64,
    recent: Histogram,
}

impl Spread {
    pub fn add(&mut self, other: &Self) {
        self.count += other.count;
        self.sum_us += other.sum_us;
        self.recent.add(&other.recent);
    }

    pub fn timing(&self) -> Timing {
        let recent: u64 = self.recent.buckets.iter().sum();
        Timing {
            count: self.count,
            sum_us: self.sum_us,
            mean_us: self.recent.sum_us / recent.max(1),
            quantiles_us: QUANTILES.map(|(share, _)| self.recent.at_rank((recent as f64 * share).ceil() as u64)),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn spread(durations: &[(u64, u32)]) -> Spread {
        let mut recorded = Durations::default();
        durations.iter().for_each(|(duration_us, weight)| recorded.record(*duration_us, *weight));
        recorded.spread(Window::now())
    }

    proptest! {
        #[test]
        fn a_duration_comes_back_within_a_sixteenth(bits in 0..32, duration_us in 0..=LONGEST_US) {
            let duration_us = duration_us >> bits;
            let median_us = spread(&[(duration_us, 1)]).timing().median_us();
            prop_assert!(median_us.abs_diff(duration_us) <= duration_us / 16, "{median_us}");
        }
    }

    #[test]
    fn quantiles_are_those_of_all_shards_together_and_go_by_weight() {
        let mut both = spread(&[(5, 980)]);
        both.add(&spread(&[(1050, 20)]));
        let expected = Timing { count: 1000, sum_us: 25_900, mean_us: 25, quantiles_us: [5, 5, 5, 5, 1088, 1088] };
        assert_eq!(both.timing(), expected);
    }

    #[test]
    fn quantiles_forget_and_sums_do_not() {
        let mut recorded = Durations::default();
        recorded.record(700, 1);
        (0..12).for_each(|_| Window::roll(0));
        assert_eq!(recorded.spread(Window::now()).timing(), Timing { count: 1, sum_us: 700, ..Timing::default() });
    }
}
