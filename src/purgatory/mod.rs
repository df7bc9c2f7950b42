//! Parked requests: data that waits for a partition to grow.
//!
//! Nothing here holds a task, a lane slot or a payload. The deadline of a fetch is kept by its connection.

mod feed;

use std::collections::VecDeque;
use std::ops::Range;

pub use feed::{Feed, Watchers};

use crate::types::Offset;

/// Beyond this many, a partition's uncommitted writes are counted together.
const UNCOMMITTED_WRITES_MAX: usize = 256;
/// A queue that a wide request has stretched beyond this gives its memory back once it is empty.
const QUEUE_KEPT_MAX: usize = 256;

/// Keeps one request from leaving megabytes behind in each partition or connection that it touches.
pub fn shrink_if_drained<T>(queue: &mut VecDeque<T>) {
    if queue.capacity() > QUEUE_KEPT_MAX && queue.is_empty() {
        *queue = VecDeque::new();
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
        shrink_if_drained(&mut self.waiting);
        self.waiting.pop_front_if(|(needed, _)| *needed <= high_watermark).map(|(_, produce)| produce)
    }

    /// Drops those that need no more than `end_offset` and that `is_over`.
    pub fn drop_if(&mut self, end_offset: Offset, is_over: impl Fn(&T) -> bool) {
        self.waiting.retain(|(needed, produce)| *needed > end_offset || !is_over(produce));
        shrink_if_drained(&mut self.waiting);
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = &T> {
        self.waiting.iter().map(|(_, produce)| produce)
    }

    pub fn pop_any(&mut self) -> Option<T> {
        shrink_if_drained(&mut self.waiting);
        self.waiting.pop_front().map(|(_, produce)| produce)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn written_bytes_count_once_as_the_watermark_passes_them() {
        let mut uncommitted = Uncommitted::default();
        assert_eq!(uncommitted.on_committed(Offset(0)..Offset(10)), None);
        (2..1000).for_each(|write| uncommitted.on_written(Offset(10 * write), 100));
        assert_eq!(uncommitted.on_committed(Offset(10)..Offset(25)), Some(150));
        assert_eq!(uncommitted.on_committed(Offset(25)..Offset(9990)), Some(99_650));
    }

    #[test]
    fn a_stretched_queue_gives_its_memory_back_however_it_is_emptied() {
        let ways: [fn(&mut ParkedProduces<u8>); 3] = [
            |parked| while parked.pop_satisfied(Offset(1)).is_some() {},
            |parked| while parked.pop_any().is_some() {},
            |parked| parked.drop_if(Offset(1), |_| true),
        ];
        for empty in ways {
            let mut parked = ParkedProduces::default();
            (0..=QUEUE_KEPT_MAX).for_each(|_| parked.park(Offset(1), 0));
            empty(&mut parked);
            assert_eq!(parked.waiting.capacity(), 0);
        }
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
