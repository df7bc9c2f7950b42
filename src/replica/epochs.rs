//! Where each leader epoch of one partition starts.
//!
//! Clients and followers compare this history with their own to find where two logs diverge.
//!
//! - Epochs and their start offsets both strictly increase.
//! - An epoch in which nothing was written is forgotten once a later one starts at the same offset.

use serde::{Deserialize, Serialize};

use crate::types::{LeaderEpoch, Offset};

/// The leader epochs of one partition. It holds at most one entry per retained batch, plus the current epoch.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Epochs {
    starts: Vec<(LeaderEpoch, Offset)>,
}

/// [`Epochs`] as a snapshot holds them. A variant never changes; a new format is a new variant at the end.
#[derive(Debug, Serialize, Deserialize)]
pub enum StoredEpochs {
    V1(Vec<(LeaderEpoch, Offset)>),
}

impl Epochs {
    /// Notes that `epoch` holds the records from `start_offset` on. Repeating it for each batch changes nothing.
    pub fn assign(&mut self, epoch: LeaderEpoch, start_offset: Offset) {
        if self.starts.last().is_some_and(|&(latest, start)| latest == epoch && start <= start_offset) {
            return;
        }
        let kept = self.starts.partition_point(|&(known, start)| known <= epoch && start < start_offset);
        self.starts.truncate(kept);
        // A replica that led without writing may now be copying more of the epoch before.
        if self.latest() != Some(epoch) {
            self.starts.push((epoch, start_offset));
        }
    }

    pub fn latest(&self) -> Option<LeaderEpoch> {
        self.starts.last().map(|&(epoch, _)| epoch)
    }

    /// The newest known epoch that is not after `epoch`, and the offset at which it ends.
    ///
    /// An epoch older than all that are known ends where the known history starts. One from the future has no end.
    pub fn end_of(&self, epoch: LeaderEpoch, log_end: Offset) -> Option<(LeaderEpoch, Offset)> {
        if self.latest() == Some(epoch) {
            return Some((epoch, log_end));
        }
        let (earlier, later) = self.starts.split_at(self.starts.partition_point(|&(known, _)| known <= epoch));
        let &(_, end) = later.first()?;
        Some((earlier.last().map_or(epoch, |&(known, _)| known), end))
    }

    /// The epoch in which `offset` was written, or will be.
    pub fn epoch_at(&self, offset: Offset) -> Option<LeaderEpoch> {
        self.slot_of(offset).map(|slot| self.starts[slot].0)
    }

    /// Forgets the history below the log's new start.
    pub fn trim_start(&mut self, offset: Offset) {
        if let Some(slot) = self.slot_of(offset) {
            self.starts.drain(..slot);
            self.starts[0].1 = offset;
        }
    }

    /// Forgets the epochs that have no record below `end_offset`.
    pub fn truncate(&mut self, end_offset: Offset) {
        self.starts.truncate(self.starts.partition_point(|&(_, start)| start < end_offset));
    }

    fn slot_of(&self, offset: Offset) -> Option<usize> {
        self.starts.partition_point(|&(_, start)| start <= offset).checked_sub(1)
    }

    pub fn to_stored(&self) -> StoredEpochs {
        StoredEpochs::V1(self.starts.clone())
    }

    pub fn from_stored(StoredEpochs::V1(starts): StoredEpochs) -> Self {
        Self { starts }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn history(starts: &[(i32, i64)]) -> Epochs {
        let mut epochs = Epochs::default();
        for &(epoch, start) in starts {
            epochs.assign(LeaderEpoch(epoch), Offset(start));
        }
        epochs
    }

    #[test]
    fn an_epoch_ends_where_the_next_known_one_starts() {
        let epochs = history(&[(2, 10), (2, 15), (5, 20), (6, 30)]);
        let end_of = |epoch| epochs.end_of(LeaderEpoch(epoch), Offset(42)).map(|(found, end)| (found.0, end.0));
        assert_eq!(end_of(1), Some((1, 10)));
        assert_eq!(end_of(2), Some((2, 20)));
        assert_eq!(end_of(4), Some((2, 20)));
        assert_eq!(end_of(6), Some((6, 42)));
        assert_eq!(end_of(7), None);
    }

    #[test]
    fn an_epoch_without_records_gives_way_to_the_next() {
        assert_eq!(history(&[(0, 0), (1, 3), (2, 3)]), history(&[(0, 0), (2, 3)]));
    }

    #[test]
    fn an_epoch_that_goes_on_after_an_empty_one_keeps_its_start() {
        assert_eq!(history(&[(2, 0), (3, 5), (5, 9), (3, 9)]), history(&[(2, 0), (3, 5)]));
    }

    #[test]
    fn an_assignment_replaces_the_history_that_contradicts_it() {
        assert_eq!(history(&[(0, 0), (3, 5), (4, 9), (2, 12)]), history(&[(0, 0), (2, 12)]));
    }

    #[test]
    fn trimming_keeps_the_epoch_of_the_new_start() {
        let mut epochs = history(&[(0, 0), (1, 10), (2, 20)]);
        epochs.trim_start(Offset(15));
        epochs.trim_start(Offset(3));
        assert_eq!(epochs, history(&[(1, 15), (2, 20)]));
        let found = [14, 15, 19, 20].map(|offset| LeaderEpoch::to_wire(epochs.epoch_at(Offset(offset))));
        assert_eq!(found, [-1, 1, 1, 2]);
    }
}
