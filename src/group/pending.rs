//! The offsets that open transactions have committed in one group. They count only once their transaction does.
//!
//! Of the offsets that count, the one whose record is last in the log wins, because that is the one that compaction keeps.

use std::collections::BTreeMap;

use super::Text;
use super::limits::OFFSET_CHARGE_BYTES;
use super::records::StoredOffset;
use crate::record::Outcome;
use crate::types::ProducerId;

/// A topic and a partition.
pub type Key = (Text, i32);

#[derive(Debug, Default, PartialEq)]
pub struct Pending {
    /// In the order of the log, and never empty. `None` is an offset that a later one has overruled.
    offsets: BTreeMap<Key, Vec<(ProducerId, Option<StoredOffset>)>>,
    size_bytes: usize,
}

fn charge_bytes(offset: &Option<StoredOffset>) -> usize {
    OFFSET_CHARGE_BYTES + offset.as_ref().map_or(0, |offset| offset.metadata.len())
}

impl Pending {
    pub fn add(&mut self, key: &Key, producer: ProducerId, offset: StoredOffset) {
        self.offsets.entry(key.clone()).or_default();
        self.change(key, |offsets| {
            offsets.retain(|(other, _)| *other != producer);
            offsets.push((producer, Some(offset)));
        });
    }

    /// Notes a plain commit, or with `is_deleted` a tombstone.
    pub fn overrule(&mut self, topic: &Text, partition: i32, is_deleted: bool) {
        if !self.is_empty() {
            self.change(&(topic.clone(), partition), |offsets| match is_deleted {
                true => offsets.clear(),
                false => offsets.iter_mut().for_each(|(_, offset)| *offset = None),
            });
        }
    }

    /// Gives the offset that counts from now on, if it is the producer's.
    pub fn end(&mut self, key: &Key, producer: ProducerId, outcome: Outcome) -> Option<StoredOffset> {
        self.change(key, |offsets| {
            let place = offsets.iter().position(|(other, _)| *other == producer)?;
            let offset = offsets.remove(place).1.filter(|_| outcome == Outcome::Commit)?;
            offsets[..place].iter_mut().for_each(|(_, earlier)| *earlier = None);
            Some(offset)
        })?
    }

    pub fn contains(&self, topic: &Text, partition: i32) -> bool {
        !self.is_empty() && self.offsets.contains_key(&(topic.clone(), partition))
    }

    /// The offsets that may yet count for one partition.
    pub fn candidates(&self, key: &Key) -> impl Iterator<Item = &StoredOffset> {
        self.offsets.get(key).into_iter().flatten().filter_map(|(_, offset)| offset.as_ref())
    }

    pub fn keys(&self) -> impl Iterator<Item = &Key> {
        self.offsets.keys()
    }

    pub fn is_empty(&self) -> bool {
        self.offsets.is_empty()
    }

    pub fn size_bytes(&self) -> usize {
        self.size_bytes
    }

    fn change<T>(
        &mut self,
        key: &Key,
        work: impl FnOnce(&mut Vec<(ProducerId, Option<StoredOffset>)>) -> T,
    ) -> Option<T> {
        let offsets = self.offsets.get_mut(key)?;
        self.size_bytes -= offsets.iter().map(|(_, offset)| charge_bytes(offset)).sum::<usize>();
        let result = work(offsets);
        self.size_bytes += offsets.iter().map(|(_, offset)| charge_bytes(offset)).sum::<usize>();
        if offsets.is_empty() {
            self.offsets.remove(key);
        }
        Some(result)
    }
}
