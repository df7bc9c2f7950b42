//! Parked requests: data that waits for a partition to grow.
//!
//! Nothing here holds a task, a lane slot or a payload. The deadline of a fetch is kept by its connection.

mod feed;

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

pub use feed::{Feed, Watchers};

use crate::types::Offset;

/// Beyond this many, a partition's uncommitted writes are counted together.
const UNCOMMITTED_WRITES_MAX: usize = 256;

/// A fetch that waits for `fetch.min.bytes`. Every shard that owns one of its partitions credits it.
pub struct FetchWait {
    missing_bytes: AtomicUsize,
    wake: Box<dyn Fn() + Send + Sync>,
}

impl FetchWait {
    pub fn new(min_bytes: usize, wake: impl Fn() + Send + Sync + 'static) -> Arc<Self> {
        Arc::new(Self { missing_bytes: AtomicUsize::new(min_bytes), wake: Box::new(wake) })
    }

    pub fn is_over(&self) -> bool {
        self.missing_bytes.load(SeqCst) == 0
    }

    /// Counts bytes towards the minimum. Only the credit that reaches it wakes the fetch.
    pub fn credit(&self, size_bytes: usize) {
        let subtract = |missing: usize| (missing > 0).then(|| missing.saturating_sub(size_bytes));
        if self.missing_bytes.fetch_update(SeqCst, SeqCst, subtract).is_ok_and(|missing| missing <= size_bytes) {
            (self.wake)();
        }
    }

    /// Ends the wait without waking anyone, so that the partitions forget it.
    pub fn cancel(&self) {
        self.missing_bytes.store(0, SeqCst);
    }
}

/// The fetches that are parked on one partition: at most one for each connection.
#[derive(Default)]
pub struct ParkedFetches {
    /// Each with the bytes that this partition may still add to it.
    waits: Vec<(Arc<FetchWait>, usize)>,
    grown_bytes: usize,
}

impl ParkedFetches {
    /// All the growth so far. It wraps around.
    pub fn grown_bytes(&self) -> usize {
        self.grown_bytes
    }

    pub fn park(&mut self, wait: Arc<FetchWait>, room_bytes: usize) {
        // Sweeping only before the list would grow keeps parking cheap however many wait.
        if self.waits.len() == self.waits.capacity() {
            self.waits.retain(|(wait, _)| !wait.is_over());
        }
        self.waits.push((wait, room_bytes));
    }

    pub fn on_growth(&mut self, grown_bytes: usize) {
        self.grown_bytes = self.grown_bytes.wrapping_add(grown_bytes);
        self.waits.retain_mut(|(wait, room_bytes)| {
            let counted_bytes = grown_bytes.min(*room_bytes);
            *room_bytes -= counted_bytes;
            wait.credit(counted_bytes);
            !wait.is_over()
        });
    }

    /// Has every fetch look again, because its answer has changed in some other way.
    pub fn wake_all(&mut self) {
        self.waits.drain(..).for_each(|(wait, _)| wait.credit(usize::MAX));
    }
}

/// The sizes of the writes above one partition's high watermark. Parked fetches count them as it passes.
#[derive(Default)]
pub struct Uncommitted(VecDeque<(Offset, usize)>);

impl Uncommitted {
    pub fn on_written(&mut self, end_offset: Offset, size_bytes: usize) {
        let merged = (self.0.len() == UNCOMMITTED_WRITES_MAX).then(|| self.0.pop_back()).flatten();
        self.0.push_back((end_offset, size_bytes + merged.map_or(0, |(_, merged_bytes)| merged_bytes)));
    }

    /// About how many bytes lie in `passed`, which is not empty. What was written before a restart is not known.
    pub fn on_committed(&mut self, mut passed: Range<Offset>) -> Option<usize> {
        let mut passed_bytes = 0;
        while !passed.is_empty() {
            let (end_offset, size_bytes) = self.0.front_mut()?;
            if *end_offset > passed.end {
                let share = (passed.end - passed.start) as f64 / (*end_offset - passed.start) as f64;
                let share_bytes = (*size_bytes as f64 * share) as usize;
                *size_bytes -= share_bytes;
                return Some((passed_bytes + share_bytes).max(1));
            }
            (passed.start, passed_bytes) = (*end_offset, passed_bytes + *size_bytes);
            self.0.pop_front();
        }
        Some(passed_bytes)
    }
}

/// The produces that wait for one partition's end or high watermark, in the order of the offsets that they need.
pub struct ParkedProduces<T> {
    waiting: VecDeque<(Offset, T)>,
}

impl<T> Default for ParkedProduces<T> {
    fn default() -> Self {
        Self { waiting: VecDeque::new() }
    }
}

impl<T> ParkedProduces<T> {
    /// Parks `produce` until the high watermark is `needed`. A retry needs less than the produces before it.
    pub fn park(&mut self, needed: Offset, produce: T) {
        let place = self.waiting.iter().rposition(|(earlier, _)| *earlier <= needed).map_or(0, |last| last + 1);
        self.waiting.insert(place, (needed, produce));
    }

    pub fn pop_satisfied(&mut self, high_watermark: Offset) -> Option<T> {
        self.waiting.pop_front_if(|(needed, _)| *needed <= high_watermark).map(|(_, produce)| produce)
    }

    /// Drops those that need no more than `end_offset` and that `is_over`.
    pub fn drop_if(&mut self, end_offset: Offset, is_over: impl Fn(&T) -> bool) {
        self.waiting.retain(|(needed, produce)| *needed > end_offset || !is_over(produce));
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = &T> {
        self.waiting.iter().map(|(_, produce)| produce)
    }

    pub fn pop_any(&mut self) -> Option<T> {
        self.waiting.pop_front().map(|(_, produce)| produce)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn counted_wait(min_bytes: usize) -> (Arc<FetchWait>, Arc<AtomicUsize>) {
        let wakes = Arc::new(AtomicUsize::new(0));
        let counter = wakes.clone();
        (FetchWait::new(min_bytes, move || _ = counter.fetch_add(1, SeqCst)), wakes)
    }

    #[test]
    fn a_partition_counts_for_no_more_than_the_fetch_would_take_from_it() {
        let (wait, wakes) = counted_wait(150);
        let (mut first, mut second) = (ParkedFetches::default(), ParkedFetches::default());
        first.park(wait.clone(), 100);
        second.park(wait, 100);

        first.on_growth(1000);
        second.on_growth(49);
        assert_eq!(wakes.load(SeqCst), 0);
        second.on_growth(1);
        first.wake_all();
        assert_eq!(wakes.load(SeqCst), 1);
    }

    #[test]
    fn fetches_that_timed_out_do_not_pile_up_on_a_quiet_partition() {
        let mut parked = ParkedFetches::default();
        for _ in 0..1000 {
            let (wait, _) = counted_wait(1);
            parked.park(wait.clone(), 1);
            wait.cancel();
        }
        assert!(parked.waits.len() <= 4);
    }

    #[test]
    fn written_bytes_count_once_as_the_watermark_passes_them() {
        let mut uncommitted = Uncommitted::default();
        assert_eq!(uncommitted.on_committed(Offset(0)..Offset(10)), None);
        (2..1000).for_each(|write| uncommitted.on_written(Offset(10 * write), 100));
        assert_eq!(uncommitted.on_committed(Offset(10)..Offset(25)), Some(150));
        assert_eq!(uncommitted.on_committed(Offset(25)..Offset(9990)), Some(99_650));
    }

    #[test]
    fn a_retry_is_released_with_its_original_and_no_sooner() {
        let mut parked = ParkedProduces::default();
        parked.park(Offset(3), "original");
        parked.park(Offset(6), "next");
        parked.park(Offset(3), "retry");

        assert_eq!(parked.pop_satisfied(Offset(2)), None);
        let released: Vec<_> = std::iter::from_fn(|| parked.pop_satisfied(Offset(3))).collect();
        assert_eq!(released, ["original", "retry"]);
        assert_eq!(parked.pop_any(), Some("next"));
    }
}
