//! Counts that forget: each is kept for the present period and the one before.
//!
//! Nothing visits a count when a period ends. It catches up when it is next touched, so idle partitions cost nothing.

use std::cell::Cell;

use crate::runtime;

/// How many short periods make a long one.
const LONG_PERIODS: u32 = 6;

thread_local! {
    static PERIOD: Cell<u32> = const { Cell::new(0) };
    /// When the period before the present one began, and when the present one did.
    static STARTS_US: Cell<[u64; 2]> = const { Cell::new([0; 2]) };
}

/// What a shard's counts cover now.
#[derive(Clone, Copy)]
pub struct Window {
    period: u32,
    pub span_us: u64,
}

impl Window {
    pub fn now() -> Self {
        Self { period: PERIOD.get(), span_us: (runtime::monotonic_us() - STARTS_US.get()[0]).max(1) }
    }

    pub fn per_second(self, count: u64) -> f64 {
        count as f64 * 1e6 / self.span_us as f64
    }

    pub(super) fn begin(now_us: u64) {
        STARTS_US.set([now_us; 2]);
    }

    pub(super) fn roll(now_us: u64) {
        PERIOD.set(PERIOD.get() + 1);
        STARTS_US.set([STARTS_US.get()[1], now_us]);
    }
}

/// A count whose periods are `PERIODS` of the shard's.
#[derive(Clone, Default)]
pub struct Recent<T, const PERIODS: u32 = 1> {
    period: u32,
    present: T,
    previous: T,
}

pub(super) type LongRecent<T> = Recent<T, LONG_PERIODS>;

impl<T: Default, const PERIODS: u32> Recent<T, PERIODS> {
    /// The part to add to.
    pub fn present(&mut self) -> &mut T {
        let period = PERIOD.get() / PERIODS;
        if period != self.period {
            let ended = std::mem::take(&mut self.present);
            self.previous = if period == self.period + 1 { ended } else { T::default() };
            self.period = period;
        }
        &mut self.present
    }

    /// The parts that lie in `window`.
    pub fn parts(&self, window: Window) -> impl Iterator<Item = &T> {
        // A gathering that yields may see a count that has moved on since its window was taken.
        let age = (window.period / PERIODS).saturating_sub(self.period);
        [&self.present, &self.previous].into_iter().take(2usize.saturating_sub(age as usize))
    }

    pub fn per_second(&self, window: Window, count: impl Fn(&T) -> u64) -> f64 {
        window.per_second(self.parts(window).map(count).sum())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_count_lasts_for_its_own_period_and_the_next() {
        let (mut short, mut long) = (Recent::<u64>::default(), LongRecent::<u64>::default());
        let sum = |recent: &Recent<u64>| recent.parts(Window::now()).sum::<u64>();
        *short.present() += 1;
        *long.present() += 1;
        Window::roll(0);
        *short.present() += 10;
        assert_eq!(sum(&short), 11);
        Window::roll(0);
        assert_eq!(sum(&short), 10);
        Window::roll(0);
        assert_eq!(sum(&short), 0);
        *short.present() += 100;
        assert_eq!(sum(&short), 100);
        assert_eq!(long.parts(Window::now()).sum::<u64>(), 1);
    }
}
