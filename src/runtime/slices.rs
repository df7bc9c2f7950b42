//! Shares a shard between its tasks, and sees to it that a busy shard still looks at its sockets and timers.
//!
//! glommio's own preemption cannot do this. If it falls due after the ring has woken tasks and before the first
//! of them runs, the executor goes to sleep with those tasks unrun. So its timer is set never to fire, and a task
//! that has had its slice waits here until the executor has run out of work and polled the ring.

use std::cell::Cell;
use std::task::Poll;
use std::time::{Duration, Instant};

use futures_lite::future::poll_once;
use glommio::timer::Timer;

use super::{Notify, timeout};

/// How long a task may run before it lets the others, and the ring, have a turn.
const SLICE: Duration = Duration::from_micros(300);
const STEPS_PER_LOOK: usize = 256;
/// A burst of completions can preempt as well. These bound the sleep that may follow.
const BUSY_TICK: Duration = Duration::from_millis(5);
const IDLE_TICK: Duration = Duration::from_millis(250);

struct Slices {
    ends: Cell<Instant>,
    was_busy: Cell<bool>,
    /// Counts the rounds, in each of which the ring is polled and the waiting tasks go on.
    round: Cell<u64>,
    is_round_wanted: Cell<bool>,
    round_wanted: Notify,
    round_over: Notify,
}

fn slices() -> &'static Slices {
    thread_local! {
        static SLICES: &'static Slices = Box::leak(Box::new(Slices {
            ends: Cell::new(Instant::now()),
            was_busy: Cell::new(false),
            round: Cell::new(0),
            is_round_wanted: Cell::new(false),
            round_wanted: Notify::default(),
            round_over: Notify::default(),
        }));
    }
    SLICES.with(|slices| *slices)
}

/// Gives the running task a fresh slice. Only a task that has just waited for the ring may call this.
pub(super) fn begin_slice() {
    let slices = slices();
    slices.ends.set(Instant::now() + SLICE);
    slices.was_busy.set(true);
}

/// Lets everything else on the shard run, if this task has had its slice. Long work calls it at every step.
pub async fn yield_if_needed() {
    let slices = slices();
    if Instant::now() >= slices.ends.get() {
        let round = slices.round.get();
        slices.is_round_wanted.set(true);
        slices.round_wanted.wake_all();
        slices.round_over.until(|| slices.round.get() != round).await;
        begin_slice();
    }
}

/// As [`yield_if_needed`], for steps that cost less than a look at the clock. `step` counts them.
pub async fn yield_at_step(step: usize) {
    if step % STEPS_PER_LOOK == STEPS_PER_LOOK - 1 {
        yield_if_needed().await;
    }
}

/// Runs beside a shard's other tasks, for ever.
pub(super) async fn keep_rounds() {
    let slices = slices();
    loop {
        let tick = if slices.was_busy.take() { BUSY_TICK } else { IDLE_TICK };
        if timeout(tick, slices.round_wanted.until(|| slices.is_round_wanted.get())).await.is_some() {
            wait_for_the_ring().await;
            slices.is_round_wanted.set(false);
            slices.round.set(slices.round.get() + 1);
            slices.round_over.wake_all();
        }
    }
}

/// Timers fire only where the ring is polled, but one that is already due never waits.
async fn wait_for_the_ring() {
    let mut delay = Duration::from_nanos(250);
    let mut timer = Timer::new(delay);
    while poll_once(&mut timer).await.is_some() {
        delay *= 2;
        timer = Timer::new(delay);
    }
    let mut has_waited = false;
    std::future::poll_fn(|_| if std::mem::replace(&mut has_waited, true) { Poll::Ready(()) } else { Poll::Pending })
        .await;
}

#[cfg(test)]
mod tests {
    use std::rc::Rc;
    use std::sync::mpsc;

    use crate::runtime::{ShardThread, machine, sleep, spawn};

    use super::*;

    #[test]
    fn a_task_that_never_waits_does_not_keep_timers_from_firing() {
        let (sender, finished) = mpsc::channel();
        ShardThread::start(0, machine::allowed_cpus()[0]).unwrap().run(move || async move {
            let fired = Rc::new(Cell::new(false));
            let flag = fired.clone();
            let _timer = spawn(async move {
                sleep(Duration::from_millis(2)).await;
                flag.set(true);
            });
            while !fired.get() {
                yield_if_needed().await;
            }
            sender.send(slices().round.get()).unwrap();
        });
        assert!(finished.recv().unwrap() > 0);
    }
}
