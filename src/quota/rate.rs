//! Apache Kafka's two ways to measure against a quota: a rate over windows, and a bucket of tokens.

use std::collections::VecDeque;

use crate::config::Settings;

const WINDOWS_MAX: u64 = 1000;

/// The time over which a rate is measured.
#[derive(Clone, Copy, Debug)]
pub struct Windows {
    pub count: u64,
    pub size_ms: u64,
}

impl Windows {
    /// Those of `<prefix>.window.num` and `<prefix>.window.size.seconds`.
    pub fn named(settings: &Settings, prefix: &str) -> Self {
        let number = |ending| settings.get::<u64>(&format!("{prefix}.window.{ending}"));
        Self { count: number("num").min(WINDOWS_MAX), size_ms: number("size.seconds") * 1000 }
    }

    pub fn span_ms(self) -> u64 {
        self.count * self.size_ms
    }
}

struct Sample {
    start_ms: u64,
    last_ms: u64,
    amount: f64,
}

/// What was used in each of the last windows.
#[derive(Default)]
pub struct Rate {
    /// Oldest first.
    samples: VecDeque<Sample>,
}

impl Rate {
    /// A negative amount takes back what was just recorded.
    pub fn record(&mut self, amount: f64, now_ms: u64, windows: Windows) {
        self.forget(now_ms, windows);
        match self.samples.back_mut().filter(|sample| now_ms < sample.start_ms + windows.size_ms) {
            Some(sample) => (sample.amount, sample.last_ms) = (sample.amount + amount, now_ms),
            None => self.samples.push_back(Sample { start_ms: now_ms, last_ms: now_ms, amount }),
        }
    }

    /// The pause after which the rate would be down to `per_second`.
    pub fn delay_ms(&mut self, per_second: f64, now_ms: u64, windows: Windows) -> u64 {
        self.forget(now_ms, windows);
        let elapsed_ms = self.samples.front().map_or(0, |oldest| now_ms.saturating_sub(oldest.start_ms));
        // A client that has just begun is measured as if it had been silent before, which allows it a burst.
        let missing = (windows.count - 1).saturating_sub(elapsed_ms / windows.size_ms);
        let measured_ms = (elapsed_ms + missing * windows.size_ms).max(1);
        let earned_ms = self.samples.iter().map(|sample| sample.amount).sum::<f64>() / per_second * 1000.0;
        ((earned_ms - measured_ms as f64).round() as u64).min(i32::MAX as u64)
    }

    /// Whether it is as good as new.
    pub fn is_idle(&self, now_ms: u64, windows: Windows) -> bool {
        self.samples.back().is_none_or(|newest| newest.last_ms + windows.span_ms() <= now_ms)
    }

    fn forget(&mut self, now_ms: u64, windows: Windows) {
        while self.samples.pop_front_if(|oldest| oldest.last_ms + windows.span_ms() <= now_ms).is_some() {}
    }
}

/// Lets a client spend a burst at once, and go into debt with its last request.
#[derive(Default)]
pub(super) struct Bucket {
    /// How many tokens are missing from a full bucket.
    spent: f64,
    last_ms: u64,
}

impl Bucket {
    /// Takes `tokens`, and gives the time until the debt is paid.
    pub fn spend(&mut self, tokens: f64, per_second: f64, now_ms: u64, windows: Windows) -> u64 {
        let earned = now_ms.saturating_sub(self.last_ms) as f64 / 1000.0 * per_second;
        (self.spent, self.last_ms) = ((self.spent - earned).max(0.0) + tokens, now_ms.max(self.last_ms));
        ((self.spent / per_second * 1000.0 - windows.span_ms() as f64).round() as u64).min(i32::MAX as u64)
    }

    pub fn is_idle(&self, now_ms: u64, windows: Windows) -> bool {
        self.spent == 0.0 || self.last_ms + windows.span_ms() <= now_ms
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const WINDOWS: Windows = Windows { count: 11, size_ms: 1000 };

    #[test]
    fn a_new_client_may_spend_ten_seconds_at_once_and_waits_out_the_rest() {
        let mut rate = Rate::default();
        rate.record(100_000.0, 5, WINDOWS);
        assert_eq!(rate.delay_ms(10_000.0, 5, WINDOWS), 0);
        rate.record(40_000.0, 5, WINDOWS);
        assert_eq!(rate.delay_ms(10_000.0, 5, WINDOWS), 4000);
        assert_eq!(rate.delay_ms(10_000.0, 11_005, WINDOWS), 0);
    }

    #[test]
    fn a_greedy_client_that_waits_as_it_is_told_gets_its_rate() {
        let (mut rate, mut now_ms, mut sent) = (Rate::default(), 0, 0.0);
        while now_ms < 1_000_000 {
            rate.record(500.0, now_ms, WINDOWS);
            sent += 500.0;
            now_ms += rate.delay_ms(10_000.0, now_ms, WINDOWS).max(1);
            assert!(rate.samples.len() <= 13);
        }
        assert!((9_500_000.0..10_500_000.0).contains(&sent), "{sent}");
    }

    #[test]
    fn a_bucket_allows_a_burst_and_is_paid_back_at_the_rate() {
        let mut bucket = Bucket::default();
        assert_eq!(bucket.spend(8.0, 1.0, 0, WINDOWS), 0);
        assert_eq!(bucket.spend(8.0, 1.0, 0, WINDOWS), 5000);
        assert_eq!(bucket.spend(0.0, 1.0, 2000, WINDOWS), 3000);
        assert_eq!(bucket.spend(12.0, 1.0, 100_000, WINDOWS), 1000);
    }
}
