//! Keeps the cleaner out of the way: of the shards, of the disk's other users, and of a stop.
//!
//! The thread gives up its core after every short slice of work, so a shard that shares the core hardly waits. A low
//! scheduling priority would do that too, but would leave the cleaner a hundredth of a busy core, and the disk to fill.

use std::io;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

const SLICE_MIN: Duration = Duration::from_micros(50);
const SLICE_MAX: Duration = Duration::from_millis(2);
/// A slice lasts this fraction of the time that others just took, which leaves the cleaner a quarter of a busy core.
const SLICE_DIVISOR: u32 = 3;
/// A large batch takes many slices, but reading the clock costs as much as a small record.
const RECORDS_PER_LOOK: usize = 64;
/// How long a throttled pass can take to notice that it was cancelled.
const SLEEP_MAX: Duration = Duration::from_millis(50);
/// Time that was not used counts for this long, so that the work between two calls does not lower the rate.
const CREDIT_MAX: Duration = Duration::from_millis(100);

/// Tells a pass on another thread to give up.
#[derive(Clone, Default)]
pub struct Cancel(Arc<AtomicBool>);

impl Cancel {
    pub fn set(&self) {
        self.0.store(true, Relaxed);
    }

    pub fn is_set(&self) -> bool {
        self.0.load(Relaxed)
    }
}

/// `log.cleaner.io.max.bytes.per.second`, for the reads and writes of all the threads together.
pub(super) struct RateLimit {
    bytes_per_second: f64,
    /// When the bytes moved so far are paid for.
    paid_at: Mutex<Instant>,
}

impl RateLimit {
    pub fn new(bytes_per_second: f64) -> Self {
        Self { bytes_per_second: bytes_per_second.max(1.0), paid_at: Mutex::new(Instant::now()) }
    }

    /// Gives the time until which the caller must wait.
    fn charge(&self, size_bytes: usize, now: Instant) -> Instant {
        let mut paid_at = self.paid_at.lock().expect("a panic aborts");
        let from = now.checked_sub(CREDIT_MAX).unwrap_or(now).max(*paid_at);
        *paid_at = from + Duration::from_secs_f64(size_bytes as f64 / self.bytes_per_second);
        *paid_at
    }
}

/// The pace of one job. Its methods fail with `Interrupted` once the pass is cancelled.
pub(super) struct Pace<'a> {
    rate: &'a RateLimit,
    cancel: &'a Cancel,
    slice_ends: Instant,
    records: usize,
}

impl<'a> Pace<'a> {
    pub fn new(rate: &'a RateLimit, cancel: &'a Cancel) -> Self {
        Self { rate, cancel, slice_ends: Instant::now() + SLICE_MIN, records: 0 }
    }

    /// Lets other threads run if the slice is over.
    pub fn give_way(&mut self) -> io::Result<()> {
        self.yield_if_due();
        if self.cancel.is_set() { Err(io::ErrorKind::Interrupted.into()) } else { Ok(()) }
    }

    /// Gives way inside a batch, where the pass cannot give up.
    pub fn count_record(&mut self) {
        self.records += 1;
        if self.records.is_multiple_of(RECORDS_PER_LOOK) {
            self.yield_if_due();
        }
    }

    fn yield_if_due(&mut self) {
        let now = Instant::now();
        if now >= self.slice_ends {
            thread::yield_now();
            let back = Instant::now();
            self.slice_ends = back + ((back - now) / SLICE_DIVISOR).clamp(SLICE_MIN, SLICE_MAX);
        }
    }

    /// Accounts for a read or a write.
    pub fn moved(&mut self, size_bytes: usize) -> io::Result<()> {
        let until = self.rate.charge(size_bytes, Instant::now());
        while let Some(wait) = until.checked_duration_since(Instant::now()).filter(|_| !self.cancel.is_set()) {
            thread::sleep(wait.min(SLEEP_MAX));
        }
        self.give_way()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_are_paid_for_in_turn_and_idle_time_earns_little() {
        let rate = RateLimit::new(1000.0);
        let later = Instant::now() + Duration::from_secs(60);
        assert_eq!(rate.charge(2000, later), later - CREDIT_MAX + Duration::from_secs(2));
        assert_eq!(rate.charge(1000, later), later - CREDIT_MAX + Duration::from_secs(3));
    }

    #[test]
    fn a_cancelled_pass_does_not_wait_out_its_debt() {
        let (rate, cancel) = (RateLimit::new(1.0), Cancel::default());
        cancel.set();
        assert_eq!(Pace::new(&rate, &cancel).moved(1 << 30).unwrap_err().kind(), io::ErrorKind::Interrupted);
    }
}
