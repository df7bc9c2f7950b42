//! Holds the copying of throttled replicas to a rate.
//!
//! A fetch's size is known only afterwards, so it goes on credit, and the next waits until that is paid off.

use crate::types::Now;

/// Unused allowance is kept for this long.
const BURST_US: u64 = 200_000;

/// Replicas in sync spend without waiting. What they run up beyond this is forgiven, as Apache's window forgets it.
const DEBT_MAX_US: u64 = 11_000_000;

/// One direction of one broker's throttled traffic.
#[derive(Debug, Default)]
pub struct Pace {
    /// When the bytes so far will have been earned, at the rate that held when they were spent.
    paid_until_us: u64,
    bytes_per_second: u64,
}

impl Pace {
    /// How long the next fetch must wait.
    pub fn wait_ms(&mut self, now: Now, bytes_per_second: u64) -> u64 {
        let now_us = now.monotonic_ms * 1000;
        if bytes_per_second != self.bytes_per_second {
            // An operator who raises the rate should not wait out a debt at the old one.
            let owed = self.paid_until_us.saturating_sub(now_us).saturating_mul(self.bytes_per_second.max(1));
            self.paid_until_us = now_us.saturating_add(owed / bytes_per_second.max(1));
            self.bytes_per_second = bytes_per_second;
        }
        self.paid_until_us.saturating_sub(now_us).div_ceil(1000)
    }

    pub fn spend(&mut self, now: Now, bytes_per_second: u64, size_bytes: usize) {
        self.wait_ms(now, bytes_per_second);
        let now_us = now.monotonic_ms * 1000;
        let cost_us = (size_bytes as u64).saturating_mul(1_000_000) / bytes_per_second.max(1);
        let from_us = self.paid_until_us.max(now_us.saturating_sub(BURST_US));
        if from_us < now_us + DEBT_MAX_US {
            self.paid_until_us = from_us.saturating_add(cost_us);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(monotonic_ms: u64) -> Now {
        Now { monotonic_ms, wall_ms: 0 }
    }

    #[test]
    fn a_greedy_fetcher_gets_the_rate() {
        let (mut pace, mut sent_bytes) = (Pace::default(), 0);
        for ms in (0..10_000).step_by(50) {
            while pace.wait_ms(at(ms), 100_000) == 0 {
                pace.spend(at(ms), 100_000, 3000);
                sent_bytes += 3000;
            }
        }
        assert!((990_000..1_010_000).contains(&sent_bytes), "{sent_bytes}");
    }

    #[test]
    fn traffic_that_never_waits_runs_up_a_bounded_debt() {
        let mut pace = Pace::default();
        (0..1000).for_each(|_| pace.spend(at(0), 1000, 1000));
        assert_eq!(pace.wait_ms(at(0), 1000), DEBT_MAX_US / 1000);
    }

    #[test]
    fn a_higher_rate_shortens_the_wait_at_once() {
        let mut pace = Pace::default();
        pace.spend(at(0), 1, 1_000_000);
        assert_eq!(pace.wait_ms(at(0), 1_000_000), 1000);
    }
}
