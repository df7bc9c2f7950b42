//! Compaction: the blocking work, on files alone. `live::compaction` drives it for a log in service.
//!
//! A pass maps each key of the dirty range to its last offset, then rewrites the log from its start, one group of
//! segments at a time. Each group becomes a draft, which a swap puts in its place.
//!
//! - Groups are swapped oldest first, each durably, so a tombstone never goes before the values that it hides.
//! - A rewritten segment ends with the batch that its last input ended with, if only as a header. So compaction leaves
//!   no gap between segments, which recovery would take for lost writes.
//! - Until a swap, nothing that a reader or recovery relies on has changed.

mod draft;
mod filter;
mod key_map;
mod pace;
mod pass;
mod plan;
mod reader;
mod refill;
mod swap;
#[cfg(test)]
mod tests;
mod transactions;

use std::sync::Arc;
use std::time::Duration;

pub(super) use self::draft::{Draft, Rewritten};
pub(super) use self::pace::Cancel;
use self::pace::RateLimit;
pub(super) use self::pass::Pass;
pub use self::plan::Dirtiness;
pub(super) use self::plan::{Input, Plan};
pub(super) use self::refill::Refill;
pub(super) use self::swap::{discard_draft, recover, store_cleaned_offset, swap};
use crate::config::{BrokerConfig, IoMode};
use crate::runtime::Pool;

pub const THREADS_MAX: usize = 64;
const BUFFER_MIN_BYTES: usize = 64 << 10;
const BUFFER_MAX_BYTES: usize = 64 << 20;
/// Direct I/O has no read-ahead or write-behind, so only large calls keep a disk busy. Appends would queue behind
/// still larger ones.
const DIRECT_BUFFER_MIN_BYTES: usize = 1 << 20;
/// A stored batch may date from a time of higher limits, so lowering them does not take the cleaner below this.
const BATCH_LIMIT_MIN_BYTES: usize = 100 << 20;

/// The cleaner's threads and settings, which all shards share.
pub struct Cleaner {
    /// How many logs are cleaned at once. With none, nothing is compacted.
    pub threads: usize,
    /// The wait when no log is due.
    pub backoff: Duration,
    pub(super) pool: Arc<Pool>,
    /// What one pass may spend on its keys.
    map_bytes: usize,
    load_factor: f64,
    buffer_bytes: usize,
    /// The most that a batch may take, stored or inflated.
    batch_max_bytes: usize,
    rate: RateLimit,
}

impl Cleaner {
    /// Starts no thread and takes no memory until there is something to clean.
    pub fn new(config: &BrokerConfig) -> Self {
        let settings = &config.settings;
        let threads = settings.get::<usize>("log.cleaner.threads").min(THREADS_MAX);
        let share = |name| usize::try_from(settings.get::<i64>(name)).unwrap_or(0) / threads.max(1);
        Self {
            threads: if settings.get("log.cleaner.enable") { threads } else { 0 },
            backoff: Duration::from_millis(settings.get::<u64>("log.cleaner.backoff.ms").max(1)),
            pool: Arc::new(Pool::new("log-cleaner", THREADS_MAX)),
            map_bytes: share("log.cleaner.dedupe.buffer.size"),
            load_factor: settings.get("log.cleaner.io.buffer.load.factor"),
            buffer_bytes: (share("log.cleaner.io.buffer.size") / 2).clamp(BUFFER_MIN_BYTES, BUFFER_MAX_BYTES),
            batch_max_bytes: config.socket_request_max_bytes.max(BATCH_LIMIT_MIN_BYTES),
            rate: RateLimit::new(settings.get("log.cleaner.io.max.bytes.per.second")),
        }
    }

    /// A cleaner with other settings, and the same threads. A pass keeps the one that it began with.
    pub fn reconfigured(&self, config: &BrokerConfig) -> Self {
        Self { pool: self.pool.clone(), ..Self::new(config) }
    }

    /// The size of one read or write.
    fn buffer_bytes(&self, mode: IoMode) -> usize {
        match mode {
            IoMode::PageCache => self.buffer_bytes,
            IoMode::Direct => self.buffer_bytes.max(DIRECT_BUFFER_MIN_BYTES),
        }
    }
}
