//! Which phase a shard is in, and how long it has spent in each.
//!
//! A phase is entered only for work that does not wait, so its time is all busy time. Phases nest, and the
//! innermost counts. Outside them all the shard is in its event loop or asleep, and nothing is timed.

use std::cell::Cell;
use std::future::poll_fn;
use std::pin::pin;
use std::time::Instant;

use super::Phase;
use super::sampler::Sampler;

pub(super) const PHASES: usize = Phase::ALL.len();

struct Phases {
    present: Cell<Phase>,
    /// When the present stay began and how many it stands for, if it is being timed.
    timed: Cell<Option<(Instant, u32)>>,
    samplers: [Sampler; PHASES],
    spent_ns: [Cell<u64>; PHASES],
}

thread_local! {
    static STATE: Phases = const {
        Phases {
            present: Cell::new(Phase::Loop),
            timed: Cell::new(None),
            samplers: [const { Sampler::new() }; PHASES],
            spent_ns: [const { Cell::new(0) }; PHASES],
        }
    };
}

/// Returns to the phase before when it is dropped. It must not live across an await.
#[must_use]
pub struct Stay(Phase);

#[inline]
pub fn enter(phase: Phase) -> Stay {
    Stay(switch(phase))
}

impl Drop for Stay {
    #[inline]
    fn drop(&mut self) {
        switch(self.0);
    }
}

#[inline]
pub fn during<T>(phase: Phase, work: impl FnOnce() -> T) -> T {
    let _stay = enter(phase);
    work()
}

/// Counts the time in which `work` runs, but not that in which it waits, towards `phase`.
pub async fn in_phase<T>(phase: Phase, work: impl Future<Output = T>) -> T {
    let mut work = pin!(work);
    poll_fn(|context| during(phase, || work.as_mut().poll(context))).await
}

#[inline]
fn switch(next: Phase) -> Phase {
    STATE.with(|phases| {
        let left = phases.present.replace(next);
        if let Some((since, weight)) = phases.timed.get() {
            phases.timed.set(None);
            phases.spent_ns[left as usize]
                .update(|spent| spent + since.elapsed().as_nanos() as u64 * u64::from(weight));
        }
        if next != Phase::Loop
            && let Some(weight) = phases.samplers[next as usize].pick()
        {
            phases.timed.set(Some((Instant::now(), weight)));
        }
        left
    })
}

/// The estimates of the time in each phase since the last call.
pub(super) fn take_spent_ns() -> [u64; PHASES] {
    STATE.with(|phases| phases.spent_ns.each_ref().map(Cell::take))
}

pub(super) fn end_second() {
    STATE.with(|phases| phases.samplers.iter().for_each(Sampler::end_second));
}

#[cfg(test)]
mod tests {
    use std::thread::sleep;
    use std::time::Duration;

    use super::*;

    #[test]
    fn time_counts_for_the_innermost_phase_and_outside_them_for_none() {
        let pause = Duration::from_millis(5);
        sleep(pause);
        let began = Instant::now();
        {
            let _network = enter(Phase::Network);
            sleep(pause);
            let _write = enter(Phase::Write);
            sleep(2 * pause);
        }
        let elapsed = began.elapsed();
        sleep(pause);
        let spent = take_spent_ns().map(Duration::from_nanos);
        assert!(spent[Phase::Network as usize] >= pause && spent[Phase::Write as usize] >= 2 * pause);
        assert!(spent.iter().sum::<Duration>() <= elapsed);
    }
}
