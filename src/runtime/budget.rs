//! A share of `ringway.memory.bytes`, which all shards draw on.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::Duration;

use bytes::Bytes;

use super::{now, sleep};

/// Reservations above this leave the last eighth alone, so that a few huge ones cannot shut out all others.
const LARGE_BYTES: usize = 2 << 20;
/// The last sixteenth is for those up to this size.
const SMALL_BYTES: usize = 64 << 10;
/// A refusal counts as a shortage for this long.
const SHORTAGE_LASTS_MS: u64 = 1000;

pub struct Budget {
    limit_bytes: usize,
    used_bytes: AtomicUsize,
    short_until_ms: AtomicU64,
}

/// Reserved bytes, which are given back when this is dropped.
pub struct Permit {
    budget: &'static Budget,
    size_bytes: usize,
}

impl Budget {
    /// How long to wait before asking again. Memory comes back on any shard, and a shortage is rare,
    /// so waiters poll and releasing stays a single subtraction.
    pub const RETRY: Duration = Duration::from_millis(2);

    pub fn new(limit_bytes: usize) -> &'static Self {
        Box::leak(Box::new(Self { limit_bytes, used_bytes: AtomicUsize::new(0), short_until_ms: AtomicU64::new(0) }))
    }

    pub fn limit_bytes(&self) -> usize {
        self.limit_bytes
    }

    pub fn used_bytes(&self) -> usize {
        self.used_bytes.load(Relaxed)
    }

    /// Reserves memory that the caller cannot do without.
    pub fn try_reserve(&'static self, size_bytes: usize) -> Option<Permit> {
        let spared_bytes = match size_bytes {
            ..=SMALL_BYTES => 0,
            size_bytes if size_bytes <= LARGE_BYTES => self.limit_bytes / 16,
            _ => self.limit_bytes / 8,
        };
        let permit = self.reserve_below(self.limit_bytes - spared_bytes, size_bytes);
        if permit.is_none() {
            self.short_until_ms.store(now().monotonic_ms + SHORTAGE_LASTS_MS, Relaxed);
        }
        permit
    }

    /// Reserves memory that only makes things faster. It comes from the first third of the budget.
    pub fn try_reserve_spare(&'static self, size_bytes: usize) -> Option<Permit> {
        self.reserve_below(self.limit_bytes / 3, size_bytes)
    }

    /// Waits for room. What could never fit counts as half the budget, so that it goes through alone.
    pub async fn reserve(&'static self, size_bytes: usize) -> Permit {
        loop {
            match self.try_reserve(size_bytes.min(self.limit_bytes / 2)) {
                Some(permit) => return permit,
                None => sleep(Self::RETRY).await,
            }
        }
    }

    /// Counts memory that is already allocated, even beyond the limit.
    pub fn charge(&'static self, size_bytes: usize) -> Permit {
        self.used_bytes.fetch_add(size_bytes, Relaxed);
        Permit { budget: self, size_bytes }
    }

    /// Whether someone was refused a moment ago.
    pub fn is_short(&self) -> bool {
        now().monotonic_ms < self.short_until_ms.load(Relaxed)
    }

    fn reserve_below(&'static self, ceiling_bytes: usize, size_bytes: usize) -> Option<Permit> {
        let grow = |used: usize| used.checked_add(size_bytes).filter(|total| *total <= ceiling_bytes);
        self.used_bytes.fetch_update(Relaxed, Relaxed, grow).ok()?;
        Some(Permit { budget: self, size_bytes })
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
        self.budget.used_bytes.fetch_sub(self.size_bytes, Relaxed);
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
