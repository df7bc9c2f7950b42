//! A share of `ringway.memory.bytes`, which all shards draw on.
//!
//! What a thread gives back waits in a pocket of its own for its next reservation, so that in a steady state no two
//! shards write to the same cache line. The pockets are emptied before anyone is refused what they need.

use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::Duration;

use bytes::Bytes;

use super::{monotonic_us, now, sleep};

/// Reservations above this leave the last eighth alone, so that a few huge ones cannot shut out all others.
const LARGE_BYTES: usize = 2 << 20;
/// The last sixteenth is for those up to this size.
const SMALL_BYTES: usize = 64 << 10;
/// A refusal counts as a shortage for this long.
const SHORTAGE_LASTS_MS: u64 = 1000;
/// A thread's waiters ask again at least this far apart, so that thousands of them leave it time to serve.
const RETRY_SPACING_US: u64 = 50;

const POCKETS: usize = 64;
/// A pocket is emptied when it holds more than one part in this many of the budget.
const POCKET_MAX_SHARE: usize = 4 * POCKETS;

pub struct Budget {
    limit_bytes: usize,
    short_until_ms: AtomicU64,
    /// What is in use or in a pocket.
    taken_bytes: Line,
    pockets: [Line; POCKETS],
}

/// A count that shares its cache line with nothing.
#[derive(Default)]
#[repr(align(128))]
struct Line(AtomicUsize);

/// Reserved bytes, which are given back when this is dropped.
pub struct Permit {
    budget: &'static Budget,
    size_bytes: usize,
}

impl Budget {
    /// How long to wait before asking again. Memory comes back on any shard, and a shortage is rare,
    /// so waiters poll and releasing stays a single addition.
    pub const RETRY: Duration = Duration::from_millis(2);

    /// [`Self::RETRY`], or longer while this thread has many waiters. Each asks again before the shortage is forgotten.
    pub fn retry_delay() -> Duration {
        thread_local!(static LAST_RETRY_US: Cell<u64> = const { Cell::new(0) });
        let now_us = monotonic_us();
        let delay_us = (LAST_RETRY_US.get() + RETRY_SPACING_US).saturating_sub(now_us);
        let delay = Duration::from_micros(delay_us).clamp(Self::RETRY, Duration::from_millis(SHORTAGE_LASTS_MS / 2));
        LAST_RETRY_US.set(now_us + delay.as_micros() as u64);
        delay
    }

    pub fn new(limit_bytes: usize) -> &'static Self {
        let (short_until_ms, taken_bytes) = Default::default();
        let pockets = std::array::from_fn(|_| Line::default());
        Box::leak(Box::new(Self { limit_bytes, short_until_ms, taken_bytes, pockets }))
    }

    pub fn limit_bytes(&self) -> usize {
        self.limit_bytes
    }

    pub fn used_bytes(&self) -> usize {
        let pocketed_bytes = self.pockets.iter().map(|pocket| pocket.0.load(Relaxed)).sum();
        self.taken_bytes.0.load(Relaxed).saturating_sub(pocketed_bytes)
    }

    /// Reserves memory that the caller cannot do without.
    pub fn try_reserve(&'static self, size_bytes: usize) -> Option<Permit> {
        self.try_reserve_sparing(size_bytes, 0)
    }

    /// Likewise, but leaves at least `spared_bytes` to those with a better claim.
    pub fn try_reserve_sparing(&'static self, size_bytes: usize, spared_bytes: usize) -> Option<Permit> {
        let spared_bytes = spared_bytes.max(match size_bytes {
            ..=SMALL_BYTES => 0,
            size_bytes if size_bytes <= LARGE_BYTES => self.limit_bytes / 16,
            _ => self.limit_bytes / 8,
        });
        let permit = self.reserve_below(self.limit_bytes - spared_bytes, size_bytes, &self.pockets);
        if permit.is_none() {
            self.note_shortage();
        }
        permit
    }

    /// Whether no more than the first third is taken.
    pub fn has_spare(&self) -> bool {
        self.taken_bytes.0.load(Relaxed) <= self.limit_bytes / 3
    }

    /// Whether charges have taken it past `times` its limit. The caller must then hold back, so that is a shortage.
    pub fn is_overdrawn(&self, times: usize) -> bool {
        let is_overdrawn = self.taken_bytes.0.load(Relaxed) / times > self.limit_bytes;
        if is_overdrawn {
            self.note_shortage();
        }
        is_overdrawn
    }

    fn note_shortage(&self) {
        self.short_until_ms.store(now().monotonic_ms + SHORTAGE_LASTS_MS, Relaxed);
    }

    /// Reserves memory that only makes things faster. It comes from the first third of the budget.
    pub fn try_reserve_spare(&'static self, size_bytes: usize) -> Option<Permit> {
        // A full cache is refused all the time, and must not empty the other threads' pockets for that.
        self.reserve_below(self.limit_bytes / 3, size_bytes, std::slice::from_ref(self.pocket()))
    }

    /// Waits for room. What could never fit counts as half the budget, so that it goes through alone.
    pub async fn reserve(&'static self, size_bytes: usize) -> Permit {
        loop {
            match self.try_reserve(size_bytes.min(self.limit_bytes / 2)) {
                Some(permit) => return permit,
                None => sleep(Self::retry_delay()).await,
            }
        }
    }

    /// Counts memory that is already allocated, even beyond the limit.
    pub fn charge(&'static self, size_bytes: usize) -> Permit {
        if !self.take_from_pocket(size_bytes) {
            self.taken_bytes.0.fetch_add(size_bytes, Relaxed);
        }
        Permit { budget: self, size_bytes }
    }

    /// Whether someone was refused a moment ago.
    pub fn is_short(&self) -> bool {
        now().monotonic_ms < self.short_until_ms.load(Relaxed)
    }

    fn reserve_below(&'static self, ceiling_bytes: usize, size_bytes: usize, pockets: &[Line]) -> Option<Permit> {
        let grow = |taken: usize| taken.checked_add(size_bytes).filter(|total| *total <= ceiling_bytes);
        let take = || self.taken_bytes.0.fetch_update(Relaxed, Relaxed, grow).is_ok();
        let is_pocketed = self.taken_bytes.0.load(Relaxed) <= ceiling_bytes && self.take_from_pocket(size_bytes);
        let is_granted = is_pocketed || take() || {
            pockets.iter().for_each(|pocket| self.empty(pocket));
            take()
        };
        is_granted.then(|| Permit { budget: self, size_bytes })
    }

    fn pocket(&self) -> &Line {
        static THREADS: AtomicUsize = AtomicUsize::new(0);
        thread_local!(static PLACE: usize = THREADS.fetch_add(1, Relaxed) % POCKETS);
        &self.pockets[PLACE.with(|place| *place)]
    }

    fn take_from_pocket(&self, size_bytes: usize) -> bool {
        self.pocket().0.fetch_update(Relaxed, Relaxed, |held| held.checked_sub(size_bytes)).is_ok()
    }

    fn give_back(&self, size_bytes: usize) {
        let pocket = self.pocket();
        if pocket.0.fetch_add(size_bytes, Relaxed) + size_bytes > self.limit_bytes / POCKET_MAX_SHARE {
            self.empty(pocket);
        }
    }

    fn empty(&self, pocket: &Line) {
        if pocket.0.load(Relaxed) > 0 {
            self.taken_bytes.0.fetch_sub(pocket.0.swap(0, Relaxed), Relaxed);
        }
    }
}

impl Permit {
    /// Keeps the reservation until the last slice of `bytes` is dropped, on whichever shard that is.
    pub fn attach(permit: impl AsRef<Permit> + Send + 'static, bytes: impl AsRef<[u8]> + Send + 'static) -> Bytes {
        struct Reserved<B, P>(B, P);
        impl<B: AsRef<[u8]>, P> AsRef<[u8]> for Reserved<B, P> {
            fn as_ref(&self) -> &[u8] {
                self.0.as_ref()
            }
        }
        Bytes::from_owner(Reserved(bytes, permit))
    }

    /// Returns once someone is refused by the budget that `permit` is from, and never if there is none.
    pub async fn until_wanted(permit: Option<&Self>) {
        let Some(Self { budget, .. }) = permit else { return std::future::pending().await };
        loop {
            sleep(Duration::from_millis(SHORTAGE_LASTS_MS / 2)).await;
            if budget.is_short() {
                return;
            }
        }
    }

    /// Corrects the reservation to what was really allocated.
    pub fn resize(&mut self, size_bytes: usize) {
        *self = self.budget.charge(size_bytes);
    }
}

impl AsRef<Permit> for Permit {
    fn as_ref(&self) -> &Permit {
        self
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.budget.give_back(self.size_bytes);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    #[test]
    fn large_reservations_leave_room_for_small_ones() {
        let budget = Budget::new(64 * MIB);
        let _large = budget.try_reserve(56 * MIB).unwrap();
        assert!(!budget.is_short());
        assert!(budget.try_reserve(3 * MIB).is_none());
        assert!(budget.is_short());
        let _medium = [budget.try_reserve(2 * MIB).unwrap(), budget.try_reserve(2 * MIB).unwrap()];
        assert!(budget.try_reserve(MIB).is_none());
        assert!(budget.try_reserve(SMALL_BYTES).is_some());
        assert!(budget.try_reserve_spare(1).is_none());
    }

    #[test]
    fn what_other_threads_gave_back_is_there_for_all_and_the_limit_holds() {
        let budget = Budget::new(MIB);
        let held_bytes = AtomicUsize::new(0);
        std::thread::scope(|scope| {
            for seed in 0..4 {
                let (mut random, held_bytes) = (fastrand::Rng::with_seed(seed), &held_bytes);
                scope.spawn(move || {
                    for size_bytes in
                        std::iter::repeat_with(|| random.usize(..MIB / 2) >> random.u32(..10)).take(20_000)
                    {
                        if let Some(_permit) = budget.try_reserve(size_bytes) {
                            assert!(held_bytes.fetch_add(size_bytes, Relaxed) + size_bytes <= MIB);
                            held_bytes.fetch_sub(size_bytes, Relaxed);
                        }
                    }
                });
            }
        });
        assert_eq!(budget.used_bytes(), 0);
        let all: Vec<_> = std::iter::from_fn(|| budget.try_reserve(SMALL_BYTES)).collect();
        assert_eq!((all.len() * SMALL_BYTES, budget.used_bytes()), (MIB, MIB));
    }

    #[test]
    fn a_small_amount_waits_in_its_threads_pocket_until_another_needs_it() {
        let budget = Budget::new(MIB);
        std::thread::spawn(move || drop(budget.try_reserve(1000))).join().unwrap();
        assert_eq!((budget.used_bytes(), budget.taken_bytes.0.load(Relaxed)), (0, 1000));
        let _most = budget.charge(MIB - 1001);
        assert!(budget.try_reserve(1002).is_none());
        assert!(budget.try_reserve(1001).is_some());
    }

    #[test]
    fn a_crowd_of_waiters_asks_less_often_but_keeps_the_shortage_known() {
        assert_eq!(Budget::retry_delay(), Budget::RETRY);
        let longest = (0..100_000).map(|_| Budget::retry_delay()).max().unwrap();
        assert!(longest > 10 * Budget::RETRY && longest < Duration::from_millis(SHORTAGE_LASTS_MS));
    }

    #[test]
    fn memory_comes_back_with_the_last_slice() {
        let budget = Budget::new(100);
        let bytes = Permit::attach(budget.try_reserve(100).unwrap(), vec![0; 100]);
        let slice = bytes.slice(1..2);
        drop(bytes);
        assert!(budget.try_reserve(1).is_none());
        drop(slice);
        assert!(budget.try_reserve(100).is_some());
    }
}
