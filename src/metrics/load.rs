//! How busy a shard is, and with what. Its clock also ends the samplers' seconds and the window's periods.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::time::Duration;

use super::figures::{Phase, PhaseFigures, ShardFigures};
use super::phases::{self, PHASES};
use super::requests;
use super::window::Window;
use crate::runtime;

const SECOND_US: u64 = 1_000_000;
const PERIOD_SECONDS: u64 = 5;
const HISTORY_SECONDS: usize = 60;

/// Sums since the shard started.
#[derive(Clone, Copy, Default)]
struct Totals {
    at_us: u64,
    busy_us: [u64; PHASES],
    cpu_us: u64,
    seconds: u64,
    late_us: u64,
}

#[derive(Default)]
struct Load {
    totals: Totals,
    /// The totals at the start of the period before this one, and at the start of this one.
    marks: [Totals; 2],
    idle_history: VecDeque<f32>,
}

thread_local!(static LOAD: RefCell<Load> = RefCell::default());

impl Totals {
    fn measure(&mut self) {
        let now_us = runtime::monotonic_us();
        let busy_us = runtime::take_busy_us().min(now_us - self.at_us);
        let spent_us = divide(busy_us, phases::take_spent_ns());
        self.busy_us.iter_mut().zip(spent_us).for_each(|(total, spent)| *total += spent);
        (self.at_us, self.cpu_us) = (now_us, runtime::thread_cpu_us());
    }

    fn share(&self, since: &Self, time_us: impl Fn(&Self) -> u64) -> f64 {
        ((time_us(self) - time_us(since)) as f64 / (self.at_us - since.at_us).max(1) as f64).min(1.0)
    }

    fn idle_share(&self, since: &Self) -> f64 {
        1.0 - self.share(since, |totals| totals.busy_us.iter().sum())
    }
}

/// The busy time is exact and the phases' times are estimates. What they leave of it is the event loop's.
fn divide(busy_us: u64, estimates_ns: [u64; PHASES]) -> [u64; PHASES] {
    let scale = (busy_us as f64 / estimates_ns.iter().sum::<u64>().max(1) as f64).min(1e-3);
    let mut spent_us = estimates_ns.map(|estimate_ns| (estimate_ns as f64 * scale) as u64);
    spent_us[Phase::Loop as usize] = busy_us.saturating_sub(spent_us.iter().sum());
    spent_us
}

/// Runs on each shard for ever, and calls `beat` once a second.
pub async fn keep_time(beat: impl Fn()) {
    let mut last = Totals { at_us: runtime::monotonic_us(), cpu_us: runtime::thread_cpu_us(), ..Totals::default() };
    Window::begin(last.at_us);
    LOAD.set(Load { totals: last, marks: [last; 2], idle_history: VecDeque::with_capacity(HISTORY_SECONDS) });
    loop {
        beat();
        let due_us = runtime::monotonic_us() + SECOND_US;
        runtime::sleep(Duration::from_micros(SECOND_US)).await;
        LOAD.with_borrow_mut(|Load { totals, marks, idle_history }| {
            totals.measure();
            totals.seconds += 1;
            totals.late_us += totals.at_us.saturating_sub(due_us);
            idle_history.pop_front_if(|_| totals.seconds > HISTORY_SECONDS as u64);
            idle_history.push_back(totals.idle_share(&last) as f32);
            last = *totals;
            if totals.seconds % PERIOD_SECONDS == 0 {
                Window::roll(totals.at_us);
                *marks = [marks[1], *totals];
            }
        });
        phases::end_second();
        requests::end_second();
    }
}

/// This shard's figures about time. The others are left at zero.
pub fn shard_load() -> ShardFigures {
    LOAD.with_borrow_mut(|Load { totals, marks: [since, _], idle_history }| {
        totals.measure();
        let phase = |phase: Phase| {
            let busy_us = |totals: &Totals| totals.busy_us[phase as usize];
            PhaseFigures { phase, share: totals.share(since, busy_us), busy_us: busy_us(totals) }
        };
        ShardFigures {
            idle_share: totals.idle_share(since),
            idle_history: idle_history.iter().copied().collect(),
            cpu_share: totals.share(since, |totals| totals.cpu_us),
            cpu_us: totals.cpu_us,
            phases: Phase::ALL.map(phase).into(),
            delay_us: (totals.late_us - since.late_us) / (totals.seconds - since.seconds).max(1),
            ..ShardFigures::default()
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_phases_add_up_to_the_busy_time_whether_the_estimates_fall_short_or_overshoot() {
        let estimates_ns = [300_000, 100_000, 0, 0, 0, 0, 0, 0];
        assert_eq!(divide(1000, estimates_ns), [300, 100, 0, 0, 0, 0, 0, 600]);
        assert_eq!(divide(200, estimates_ns), [150, 50, 0, 0, 0, 0, 0, 0]);
        assert_eq!(divide(0, [0; PHASES]), [0; PHASES]);
    }
}
