//! At most one deadline for each key.
//!
//! Every heartbeat and commit postpones a deadline, so postponing only notes the new time. The queue
//! catches up when the old time comes, which means that [`Deadlines::next`] may be early, never late.

use std::collections::{BTreeMap, BTreeSet};

struct Entry {
    due_ms: u64,
    queued_ms: u64,
}

pub struct Deadlines<K> {
    entries: BTreeMap<K, Entry>,
    queue: BTreeSet<(u64, K)>,
}

impl<K> Default for Deadlines<K> {
    fn default() -> Self {
        Self { entries: BTreeMap::new(), queue: BTreeSet::new() }
    }
}

impl<K: Ord + Clone> Deadlines<K> {
    pub fn set(&mut self, key: &K, due_ms: u64) {
        match self.entries.get_mut(key) {
            Some(entry) if entry.queued_ms <= due_ms => entry.due_ms = due_ms,
            _ => self.enqueue(key, due_ms),
        }
    }

    fn enqueue(&mut self, key: &K, due_ms: u64) {
        self.cancel(key);
        self.entries.insert(key.clone(), Entry { due_ms, queued_ms: due_ms });
        self.queue.insert((due_ms, key.clone()));
    }

    pub fn cancel(&mut self, key: &K) {
        if let Some((key, entry)) = self.entries.remove_entry(key) {
            self.queue.remove(&(entry.queued_ms, key));
        }
    }

    pub fn is_set(&self, key: &K) -> bool {
        self.entries.contains_key(key)
    }

    /// The keys that are due by `until_ms`, each with its time.
    pub fn due_by(&self, until_ms: u64) -> impl Iterator<Item = (&K, u64)> {
        self.entries.iter().map(|(key, entry)| (key, entry.due_ms)).filter(move |(_, due_ms)| *due_ms <= until_ms)
    }

    pub fn next(&self) -> Option<u64> {
        self.queue.first().map(|(queued_ms, _)| *queued_ms)
    }

    /// Removes one key whose time has come, and gives it with that time.
    pub fn pop_due(&mut self, now_ms: u64) -> Option<(K, u64)> {
        loop {
            let key = self.queue.first().filter(|(queued_ms, _)| *queued_ms <= now_ms)?.1.clone();
            let due_ms = self.entries[&key].due_ms;
            if due_ms <= now_ms {
                self.cancel(&key);
                return Some((key, due_ms));
            }
            self.enqueue(&key, due_ms);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_latest_setting_of_a_deadline_counts() {
        let mut deadlines = Deadlines::default();
        for (key, due_ms) in [('a', 10), ('a', 30), ('b', 40), ('b', 20), ('c', 5)] {
            deadlines.set(&key, due_ms);
        }
        deadlines.cancel(&'c');
        assert_eq!(deadlines.pop_due(19), None);
        assert_eq!(deadlines.next(), Some(20));
        assert_eq!(deadlines.pop_due(50), Some(('b', 20)));
        assert_eq!(deadlines.pop_due(50), Some(('a', 30)));
        assert_eq!(deadlines.next(), None);
    }
}
