//! A bounded table that forgets: it holds what happened in the present period, and in the one before.

use std::collections::BTreeMap;

pub struct Recent<K, V> {
    period_ms: u64,
    keys_max: usize,
    /// The number of the period that `present` is for.
    period: u64,
    present: BTreeMap<K, V>,
    previous: BTreeMap<K, V>,
}

impl<K: Ord, V: Default> Recent<K, V> {
    pub fn new(period_ms: u64, keys_max: usize) -> Self {
        Self { period_ms, keys_max, period: 0, present: BTreeMap::new(), previous: BTreeMap::new() }
    }

    /// The key's value for this period, or `None` if it is new and the period has no room left.
    pub fn entry(&mut self, now_ms: u64, key: K) -> Option<&mut V> {
        self.advance(now_ms);
        (self.present.len() < self.keys_max || self.present.contains_key(&key))
            .then(|| self.present.entry(key).or_default())
    }

    /// Oldest first. A key comes twice if it was seen in both periods.
    pub fn entries(&mut self, now_ms: u64) -> impl Iterator<Item = (&K, &V)> {
        self.advance(now_ms);
        self.previous.iter().chain(&self.present)
    }

    /// How much time the entries cover.
    pub fn span_ms(&self, now_ms: u64) -> u64 {
        (self.period_ms + now_ms % self.period_ms).min(now_ms)
    }

    fn advance(&mut self, now_ms: u64) {
        let period = now_ms / self.period_ms;
        if period > self.period {
            self.previous = std::mem::take(&mut self.present);
            if period > self.period + 1 {
                self.previous.clear();
            }
            self.period = period;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_keeps_two_periods_of_a_few_keys() {
        let mut recent = Recent::<char, u32>::new(10, 2);
        for key in ['a', 'b', 'a'] {
            *recent.entry(5, key).unwrap() += 1;
        }
        assert_eq!(recent.entry(9, 'c'), None);
        *recent.entry(10, 'c').unwrap() += 1;
        assert_eq!(recent.entries(19).collect::<Vec<_>>(), [(&'a', &2), (&'b', &1), (&'c', &1)]);
        assert_eq!(recent.entries(30).count(), 0);
    }
}
