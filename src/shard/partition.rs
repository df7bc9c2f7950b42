//! One partition on its shard: the log, the leader epoch, and the requests that wait for it.
//!
//! With a single replica, the high watermark is the end of what is written.

use std::cell::{Cell, RefCell};
use std::cmp::Ordering;
use std::rc::{Rc, Weak};
use std::sync::Arc;

use kafka_protocol::ResponseError;

use super::produce::Ticket;
use crate::config::TopicConfig;
use crate::log::folder::Folder;
use crate::log::partition_dir::PartitionDir;
use crate::log::recovery::Recovered;
use crate::log::scan::TimestampMatch;
use crate::log::storage::Storage;
use crate::log::{Log, ReadError};
use crate::protocol::ApiError;
use crate::purgatory::{ParkedFetches, ParkedProduces};
use crate::record::NO_TIMESTAMP;
use crate::types::{LeaderEpoch, Offset};

pub struct Partition {
    pub log: Rc<Log>,
    pub(super) leader_epoch: Cell<LeaderEpoch>,
    pub(super) produces: RefCell<ParkedProduces<Ticket>>,
    pub(super) fetches: RefCell<ParkedFetches>,
    /// All that was written since the shard took the partition on.
    pub(super) grown_bytes: Cell<usize>,
    /// Whether the shard will write its queue at the end of this pass.
    pub(super) is_unwritten: Cell<bool>,
}

/// What ListOffsets can ask for.
#[derive(Clone, Copy)]
pub enum Lookup {
    Start,
    End,
    Time(i64),
    MaxTimestamp,
    /// The last record in tiered storage, of which there is none.
    LastTiered,
}

impl From<ReadError> for ResponseError {
    fn from(error: ReadError) -> Self {
        match error {
            ReadError::OutOfRange => Self::OffsetOutOfRange,
            ReadError::Closed => Self::NotLeaderOrFollower,
            ReadError::Storage => Self::KafkaStorageError,
        }
    }
}

impl Partition {
    pub(super) fn new(storage: &'static Storage, dir: PartitionDir, config: Arc<TopicConfig>) -> Rc<Self> {
        Rc::new_cyclic(|this: &Weak<Self>| {
            let this = this.clone();
            let on_progress = move |grown_bytes| this.upgrade().map_or((), |this| this.settle(grown_bytes));
            Self {
                log: Log::empty(storage, dir, config, on_progress),
                leader_epoch: Cell::default(),
                produces: RefCell::default(),
                fetches: RefCell::default(),
                grown_bytes: Cell::new(0),
                is_unwritten: Cell::new(false),
            }
        })
    }

    pub(super) fn restore(&self, recovered: Recovered) {
        self.log.restore(recovered);
        self.log.begin_epoch(self.leader_epoch.get());
    }

    pub(super) fn update(&self, config: Arc<TopicConfig>, leader_epoch: LeaderEpoch) {
        self.log.set_config(config);
        self.leader_epoch.set(leader_epoch);
        self.log.begin_epoch(leader_epoch);
    }

    pub(super) async fn delete(self: Rc<Self>) {
        self.fail_waiters(&ResponseError::UnknownTopicOrPartition.into());
        self.log.clone().delete().await;
    }

    pub fn folder(&self) -> &Arc<Folder> {
        &self.log.dir.folder
    }

    pub fn size_bytes(&self) -> u64 {
        self.log.size_bytes()
    }

    pub fn high_watermark(&self) -> Offset {
        self.log.end_offset()
    }

    /// Compares the epoch that a client believes to be current, if it named one.
    pub fn check_leader_epoch(&self, claimed: Option<LeaderEpoch>) -> Result<(), ResponseError> {
        match claimed.map(|claimed| claimed.cmp(&self.leader_epoch.get())) {
            Some(Ordering::Less) => Err(ResponseError::FencedLeaderEpoch),
            Some(Ordering::Greater) => Err(ResponseError::UnknownLeaderEpoch),
            _ => Ok(()),
        }
    }

    pub fn end_of_epoch(&self, epoch: LeaderEpoch) -> Option<(LeaderEpoch, Offset)> {
        self.log.epochs().end_of(epoch, self.log.end_offset())
    }

    pub async fn look_up(&self, lookup: Lookup) -> Result<Option<TimestampMatch>, ResponseError> {
        let untimed = |offset, leader_epoch| Some(TimestampMatch { offset, timestamp: NO_TIMESTAMP, leader_epoch });
        Ok(match lookup {
            Lookup::Start => untimed(self.log.start_offset(), self.log.epochs().epoch_at(self.log.start_offset())),
            Lookup::End => untimed(self.high_watermark(), Some(self.leader_epoch.get())),
            Lookup::Time(timestamp) => self.log.find_time(timestamp).await?,
            Lookup::MaxTimestamp => self.log.find_max_timestamp().await?,
            Lookup::LastTiered => None,
        })
    }

    /// Hides the records below `offset`, or all of them, and gives the new start.
    pub fn delete_records(&self, offset: Option<Offset>) -> Result<Offset, ResponseError> {
        let policy = self.log.config().cleanup_policy;
        if policy.compact && !policy.delete {
            return Err(ResponseError::PolicyViolation);
        }
        let offset = offset.unwrap_or(self.high_watermark());
        if !(Offset(0)..=self.high_watermark()).contains(&offset) {
            return Err(ResponseError::OffsetOutOfRange);
        }
        Ok(self.log.advance_start(offset))
    }

    /// Releases the requests that the log's new end satisfies, or all of them if the log has failed.
    fn settle(&self, grown_bytes: usize) {
        self.grown_bytes.set(self.grown_bytes.get().wrapping_add(grown_bytes));
        let high_watermark = self.high_watermark();
        while self.produces.borrow_mut().pop_satisfied(high_watermark).is_some() {}
        self.fetches.borrow_mut().on_growth(grown_bytes);
        if self.log.is_offline() {
            self.fail_waiters(&self.log.offline_error());
        }
    }

    fn fail_waiters(&self, error: &ApiError) {
        while let Some(ticket) = self.produces.borrow_mut().pop_any() {
            ticket.fail(error.clone());
        }
        self.fetches.borrow_mut().wake_all();
    }
}
