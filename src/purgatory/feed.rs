//! Tells a fetch session which of its partitions have changed, so that it need not look at the others.

use std::sync::{Arc, Mutex, MutexGuard, Weak};

use rustc_hash::FxHashMap;

use crate::types::PartitionId;

/// The changes that one session has yet to look at. Every shard that owns one of its partitions adds to it.
pub struct Feed {
    /// Whether the session waits for more than one byte, so that every write counts.
    counts_bytes: bool,
    news: Mutex<News>,
    wake: Box<dyn Fn() + Send + Sync>,
}

#[derive(Default)]
struct News {
    /// A partition is listed at most once between two reads of it.
    partitions: Vec<PartitionId>,
    size_bytes: usize,
    /// Set while the session waits.
    wanted_bytes: Option<usize>,
}

impl Feed {
    pub fn new(min_bytes: usize, wake: impl Fn() + Send + Sync + 'static) -> Arc<Self> {
        Arc::new(Self { counts_bytes: min_bytes > 1, news: Mutex::default(), wake: Box::new(wake) })
    }

    /// The partitions that changed since the last call.
    pub fn take(&self) -> Vec<PartitionId> {
        std::mem::take(&mut *self.news()).partitions
    }

    /// Whether the changes amount to `wanted_bytes`. If not, the session is woken once they do.
    pub fn has(&self, wanted_bytes: usize) -> bool {
        let mut news = self.news();
        news.wanted_bytes = (news.size_bytes < wanted_bytes).then_some(wanted_bytes);
        news.wanted_bytes.is_none()
    }

    fn add(&self, partition: Option<PartitionId>, added_bytes: usize) {
        let mut news = self.news();
        news.partitions.extend(partition);
        let size_bytes = news.size_bytes.saturating_add(added_bytes);
        news.size_bytes = size_bytes;
        if news.wanted_bytes.take_if(|wanted_bytes| *wanted_bytes <= size_bytes).is_some() {
            drop(news);
            (self.wake)();
        }
    }

    fn news(&self) -> MutexGuard<'_, News> {
        self.news.lock().expect("a panic aborts")
    }
}

/// The sessions that follow one partition, by the address of their feed. Those that have ended are swept out before
/// the table grows.
///
/// A follower that has reconnected has two for a moment, and the old one may be the last to read.
#[derive(Default)]
pub struct Watchers(FxHashMap<usize, Watcher>);

struct Watcher {
    feed: Weak<Feed>,
    counts_bytes: bool,
    /// What the feed was told since the session last read the partition.
    told_bytes: Option<usize>,
}

impl Watchers {
    /// Has `feed` told of whatever changes from now on.
    pub fn watch(&mut self, feed: &Arc<Feed>) {
        let address = Arc::as_ptr(feed).addr();
        if let Some(watcher) = self.0.get_mut(&address) {
            watcher.told_bytes = None;
            return;
        }
        if self.0.len() == self.0.capacity() {
            self.0.retain(|_, watcher| watcher.feed.strong_count() > 0);
            self.0.reserve(self.0.len());
        }
        let counts_bytes = feed.counts_bytes;
        self.0.insert(address, Watcher { feed: Arc::downgrade(feed), counts_bytes, told_bytes: None });
    }

    pub fn has_any(&self) -> bool {
        self.0.values().any(|watcher| watcher.feed.strong_count() > 0)
    }

    /// Reports a change that counts as `size_bytes`. One of no size goes along with the session's next reply.
    pub fn tell(&mut self, partition: PartitionId, size_bytes: usize) {
        for Watcher { feed, counts_bytes, told_bytes } in self.0.values_mut() {
            if told_bytes.is_none_or(|told_bytes| size_bytes > 0 && (told_bytes == 0 || *counts_bytes)) {
                match feed.upgrade() {
                    Some(feed) => feed.add(told_bytes.is_none().then_some(partition), size_bytes),
                    None => *counts_bytes = false,
                }
                *told_bytes = Some(told_bytes.unwrap_or(0).saturating_add(size_bytes));
            }
        }
    }

    /// Has every session look again at once, and forgets them.
    pub fn dismiss(&mut self, partition: PartitionId) {
        self.tell(partition, usize::MAX);
        self.0.clear();
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicUsize;
    use std::sync::atomic::Ordering::SeqCst;

    use super::*;
    use crate::types::TopicId;

    fn watched(min_bytes: usize) -> (Watchers, Arc<Feed>, Arc<AtomicUsize>, PartitionId) {
        let (mut watchers, wakes) = (Watchers::default(), Arc::new(AtomicUsize::new(0)));
        let counter = wakes.clone();
        let feed = Feed::new(min_bytes, move || _ = counter.fetch_add(1, SeqCst));
        watchers.watch(&feed);
        assert!(!feed.has(min_bytes));
        (watchers, feed, wakes, PartitionId { topic: TopicId::random(), index: 0 })
    }

    #[test]
    fn a_partition_is_listed_once_until_it_is_read_again() {
        let (mut watchers, feed, wakes, partition) = watched(1);
        watchers.tell(partition, 0);
        assert_eq!(wakes.load(SeqCst), 0, "a new high watermark can wait");
        watchers.tell(partition, 10);
        assert_eq!((wakes.load(SeqCst), feed.take()), (1, vec![partition]));
        watchers.tell(partition, 10);
        assert_eq!(feed.take(), []);
        watchers.watch(&feed);
        watchers.tell(partition, 10);
        assert_eq!(feed.take(), [partition]);
    }

    #[test]
    fn a_late_read_by_an_abandoned_session_does_not_silence_its_successor() {
        let (mut watchers, feed, _, partition) = watched(1);
        (0..100).for_each(|_| watchers.watch(&Feed::new(1, || ())));
        watchers.tell(partition, 10);
        assert_eq!(feed.take(), [partition]);
        assert!(watchers.0.len() <= 4, "sessions that have ended do not pile up");
        assert!(watchers.has_any());
        drop(feed);
        assert!(!watchers.has_any());
    }

    #[test]
    fn writes_add_up_to_the_minimum() {
        let (mut watchers, feed, wakes, partition) = watched(25);
        (0..2).for_each(|_| watchers.tell(partition, 10));
        assert_eq!(wakes.load(SeqCst), 0);
        watchers.tell(partition, 10);
        assert!(wakes.load(SeqCst) == 1 && feed.has(25));
    }
}
