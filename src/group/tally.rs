//! Counts how many members share each thing, so that no request has to ask them all.

use std::collections::BTreeMap;

/// A key is present exactly while its count is above zero.
#[derive(Clone, Debug, PartialEq)]
pub struct Tally<K>(BTreeMap<K, usize>);

impl<K> Default for Tally<K> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

/// Whether a member is being counted in or out.
#[derive(Clone, Copy, PartialEq)]
pub enum Count {
    In,
    Out,
}

impl Count {
    pub fn adjust(self, total: &mut usize, amount: usize) {
        match self {
            Count::In => *total += amount,
            Count::Out => *total -= amount,
        }
    }
}

impl<K: Ord + Clone> Tally<K> {
    pub fn adjust<'a>(&mut self, count: Count, keys: impl IntoIterator<Item = &'a K>)
    where
        K: 'a,
    {
        for key in keys {
            let total = self.0.entry(key.clone()).or_default();
            count.adjust(total, 1);
            if *total == 0 {
                self.0.remove(key);
            }
        }
    }

    pub fn get(&self, key: &K) -> usize {
        self.0.get(key).copied().unwrap_or(0)
    }

    pub fn keys(&self) -> impl ExactSizeIterator<Item = &K> {
        self.0.keys()
    }

    /// The key with the highest count, and of several the first.
    pub fn most_common(&self) -> Option<&K> {
        self.0.iter().rev().max_by_key(|(_, count)| **count).map(|(key, _)| key)
    }
}
