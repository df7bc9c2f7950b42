//! Holds produces back while the kernel has too many dirty pages, but lets those of light writers through.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

/// What one connection may write during one pause.
const CREDIT_BYTES: usize = 256 << 10;

/// One thread begins and ends pauses, and all shards ask.
#[derive(Default)]
pub(super) struct Pause {
    /// Odd during a pause, so it also tells one from the next.
    changes: AtomicU64,
    /// What all connections together may still write during this one.
    spare_bytes: AtomicUsize,
}

/// What a connection has written during a pause.
#[derive(Default)]
pub struct Credit {
    pause: u64,
    spent_bytes: usize,
}

impl Pause {
    pub fn is_on(&self) -> bool {
        self.changes.load(Relaxed) % 2 == 1
    }

    pub fn begin(&self, spare_bytes: usize) {
        self.spare_bytes.store(spare_bytes, Relaxed);
        self.changes.fetch_add(1, Relaxed);
    }

    pub fn end(&self) {
        self.changes.fetch_add(1, Relaxed);
    }

    pub fn admits(&self, credit: &mut Credit, size_bytes: usize) -> bool {
        let pause = self.changes.load(Relaxed);
        if pause.is_multiple_of(2) {
            return true;
        }
        if credit.pause != pause {
            *credit = Credit { pause, spent_bytes: 0 };
        }
        credit.spent_bytes += size_bytes;
        credit.spent_bytes <= CREDIT_BYTES
            && self.spare_bytes.fetch_update(Relaxed, Relaxed, |spare| spare.checked_sub(size_bytes)).is_ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pause_stops_heavy_writers_and_bounds_what_light_ones_add() {
        let (pause, mut heavy) = (Pause::default(), Credit::default());
        assert!(pause.admits(&mut heavy, usize::MAX));
        for _ in 0..2 {
            pause.begin(CREDIT_BYTES + 5000);
            assert!(pause.is_on() && pause.admits(&mut heavy, CREDIT_BYTES));
            assert!(!pause.admits(&mut heavy, 1));
            let light = (0..100).filter(|_| pause.admits(&mut Credit::default(), 1000));
            assert_eq!(light.count(), 5);
            pause.end();
            assert!(!pause.is_on() && pause.admits(&mut heavy, CREDIT_BYTES));
        }
    }
}
