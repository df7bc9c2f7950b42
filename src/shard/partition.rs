//! One replica on its shard: the log, its role, and the requests that wait for it.
//!
//! Whatever may move the high watermark is followed by [`Partition::advance`], which releases them.

use std::cell::{Cell, RefCell};
use std::cmp::Ordering;
use std::fmt;
use std::ops::Range;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::Duration;

use kafka_protocol::ResponseError;

use super::Shard;
use super::produce::Ticket;
use super::role::Role;
use super::transactions::Held;
use crate::config::TopicConfig;
use crate::log::folder::Folder;
use crate::log::partition_dir::PartitionDir;
use crate::log::scan::TimestampMatch;
use crate::log::{Log, ReadError, Reader};
use crate::metrics::{PartitionMeter, Trace};
use crate::protocol::ApiError;
use crate::purgatory::{ParkedProduces, Uncommitted, Watchers};
use crate::record::NO_TIMESTAMP;
use crate::runtime::{self, Notify};
use crate::transaction::Gate;
use crate::types::{LeaderEpoch, NodeId, Offset, PartitionId};

pub struct Partition {
    pub log: Rc<Log>,
    pub(super) meter: PartitionMeter,
    pub(super) shard: &'static Shard,
    pub(super) role: RefCell<Role>,
    pub(super) leader_epoch: Cell<LeaderEpoch>,
    /// The produces that wait for their write.
    pub(super) writes: RefCell<ParkedProduces<Ticket>>,
    /// The timed ones among `commits` that are not yet written. The write ends their local time.
    pub(super) timed_writes: RefCell<ParkedProduces<Arc<Trace>>>,
    /// The produces that wait for the high watermark.
    pub(super) commits: RefCell<ParkedProduces<Ticket>>,
    pub(super) gate: RefCell<Gate<Held>>,
    /// The producers of the log and the gate, as the shard has counted them.
    pub(super) producer_entries: Cell<usize>,
    /// The sessions that follow the high watermark, the last stable offset, and the end.
    pub(super) consumers: RefCell<Watchers>,
    pub(super) stable_consumers: RefCell<Watchers>,
    pub(super) followers: RefCell<Watchers>,
    pub(super) uncommitted: RefCell<Uncommitted>,
    /// What lies between the last stable offset and the high watermark.
    unstable: RefCell<Uncommitted>,
    /// Woken when the role, the high watermark or a follower may have moved.
    pub(super) moved: Notify,
    pub(super) is_replicated: Cell<bool>,
    pub(super) is_in_isr: Cell<bool>,
    /// As the metadata last had it.
    pub(super) isr: Cell<Arc<[NodeId]>>,
    pub(super) is_cutting: Cell<bool>,
    /// Whether the shard will write its queue at the end of this pass.
    pub(super) is_unwritten: Cell<bool>,
    /// Whether the shard will look for produces that have timed out.
    pub(super) is_awaiting: Cell<bool>,
}

impl fmt::Display for Partition {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}-{}", self.log.dir.topic_name, self.id().index)
    }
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
            ReadError::Damaged => Self::CorruptMessage,
        }
    }
}

impl Partition {
    pub(super) fn new(shard: &'static Shard, dir: PartitionDir, config: Arc<TopicConfig>) -> Rc<Self> {
        Rc::new_cyclic(|this: &Weak<Self>| {
            let this = this.clone();
            let on_progress = move |grown_bytes| this.upgrade().map_or((), |this| this.settle(grown_bytes));
            Self {
                meter: PartitionMeter::new(dir.id.topic),
                log: Log::empty(shard.node.storage, dir, config, on_progress),
                shard,
                role: RefCell::new(Role::Idle),
                leader_epoch: Cell::default(),
                writes: RefCell::default(),
                timed_writes: RefCell::default(),
                commits: RefCell::default(),
                gate: RefCell::default(),
                producer_entries: Cell::new(0),
                consumers: RefCell::default(),
                stable_consumers: RefCell::default(),
                followers: RefCell::default(),
                uncommitted: RefCell::default(),
                unstable: RefCell::default(),
                moved: Notify::default(),
                is_replicated: Cell::new(false),
                is_in_isr: Cell::new(false),
                isr: Cell::default(),
                is_cutting: Cell::new(false),
                is_unwritten: Cell::new(false),
                is_awaiting: Cell::new(false),
            }
        })
    }

    pub fn id(&self) -> PartitionId {
        self.log.dir.id
    }

    pub fn folder(&self) -> &Arc<Folder> {
        self.log.dir.folder()
    }

    pub fn size_bytes(&self) -> u64 {
        self.log.size_bytes()
    }

    pub fn high_watermark(&self) -> Offset {
        self.log.high_watermark()
    }

    /// Compares the epoch that a client believes to be current, if it named one.
    pub fn check_leader_epoch(&self, claimed: Option<LeaderEpoch>) -> Result<(), ResponseError> {
        match claimed.map(|claimed| claimed.cmp(&self.leader_epoch.get())) {
            Some(Ordering::Less) => Err(ResponseError::FencedLeaderEpoch),
            Some(Ordering::Greater) => Err(ResponseError::UnknownLeaderEpoch),
            _ => Ok(()),
        }
    }

    /// Like [`check_leader_epoch`](Self::check_leader_epoch), for what only the leader answers.
    pub fn check_leader(&self, claimed: Option<LeaderEpoch>) -> Result<(), ResponseError> {
        self.check_leader_epoch(claimed).and_then(|()| self.leader().map(drop))
    }

    pub fn end_of_epoch(&self, epoch: LeaderEpoch) -> Option<(LeaderEpoch, Offset)> {
        self.log.epochs().end_of(epoch, self.log.end_offset())
    }

    /// A consumer is told nothing past what it may read, and no end that is lower than an earlier leader's.
    pub async fn look_up(&self, lookup: Lookup, reader: Reader) -> Result<Option<TimestampMatch>, ResponseError> {
        let untimed = |offset, leader_epoch| Some(TimestampMatch { offset, timestamp: NO_TIMESTAMP, leader_epoch });
        let visible_end = || match reader {
            Reader::Committed => self.log.stable_offset(),
            Reader::Consumer => self.high_watermark(),
            Reader::Follower => self.log.end_offset(),
        };
        let end = || match reader {
            Reader::Follower => Ok(visible_end()),
            _ => self.leader()?.confirmed_high_watermark().map(|_| visible_end()),
        };
        let found = match lookup {
            Lookup::Start => {
                return Ok(untimed(self.log.start_offset(), self.log.epochs().epoch_at(self.log.start_offset())));
            }
            Lookup::End => return Ok(untimed(end()?, Some(self.leader_epoch.get()))),
            Lookup::Time(timestamp) => self.log.find_time(timestamp).await?,
            Lookup::MaxTimestamp => self.log.find_max_timestamp().await?,
            Lookup::LastTiered => return Ok(None),
        };
        match found.filter(|found| found.offset < visible_end()) {
            None => end().map(|_| None),
            visible => Ok(visible),
        }
    }

    /// Hides the records below `offset`, or all that are committed, and gives that offset.
    pub fn delete_records(&self, offset: Option<Offset>) -> Result<Offset, ResponseError> {
        self.check_leader(None)?;
        let policy = self.log.config().cleanup_policy;
        if policy.compact && !policy.delete {
            return Err(ResponseError::PolicyViolation);
        }
        let offset = offset.unwrap_or(self.high_watermark());
        if !(Offset(0)..=self.high_watermark()).contains(&offset) {
            return Err(ResponseError::OffsetOutOfRange);
        }
        self.log.advance_start(offset);
        self.announce_start();
        Ok(offset)
    }

    /// Does `work`, and tells the fetch sessions if it moved the start. They would otherwise hear only with the next write.
    pub(super) async fn announcing_start<T>(&self, work: impl Future<Output = T>) -> T {
        let before = self.log.start_offset();
        let outcome = work.await;
        if self.log.start_offset() > before {
            self.announce_start();
        }
        outcome
    }

    fn announce_start(&self) {
        self.sessions().iter().for_each(|sessions| sessions.borrow_mut().tell(self.id(), usize::MAX));
    }

    /// Whether a fetch session waits for its next write.
    pub(super) fn is_watched(&self) -> bool {
        self.sessions().iter().any(|sessions| sessions.borrow().has_any())
    }

    fn sessions(&self) -> [&RefCell<Watchers>; 3] {
        [&self.consumers, &self.stable_consumers, &self.followers]
    }

    /// The lowest start among the replicas that are up, once it is at least `offset`.
    pub async fn low_watermark_from(&self, offset: Offset, deadline_ms: u64) -> Result<Offset, ResponseError> {
        let lowest = || Ok(self.leader()?.low_watermark(self.log.start_offset(), &*self.shard.known_view().image));
        let reached = self.moved.until(|| !lowest().is_ok_and(|lowest| lowest < offset));
        let wait = Duration::from_millis(deadline_ms.saturating_sub(runtime::now().monotonic_ms));
        runtime::timeout(wait, reached).await.map_or(Err(ResponseError::RequestTimedOut), |()| lowest())
    }

    /// Takes in the log's new end, or its failure.
    fn settle(&self, grown_bytes: usize) {
        let end_offset = self.log.end_offset();
        if grown_bytes > 0 {
            self.meter.on_written(grown_bytes);
            self.uncommitted.borrow_mut().on_written(end_offset, grown_bytes);
            self.followers.borrow_mut().tell(self.id(), grown_bytes);
        }
        match &mut *self.role.borrow_mut() {
            Role::Leader(leader) => leader.on_written(end_offset),
            Role::Follower(_, stream) if self.log.is_written() => stream.mark_due(self.id()),
            _ => {}
        }
        while self.writes.borrow_mut().pop_satisfied(end_offset).is_some() {}
        while let Some(trace) = self.timed_writes.borrow_mut().pop_satisfied(end_offset) {
            trace.await_replicas();
        }
        self.advance();
        if self.log.is_offline() {
            self.fail_waiters(&self.log.offline_error());
            self.wake_readers();
        }
    }

    /// Brings the log's high watermark, and a follower's start, up to what the role says.
    pub(super) fn advance(&self) {
        let before = self.high_watermark();
        let (after, start_offset) = match &*self.role.borrow() {
            Role::Leader(leader) => (leader.high_watermark(), None),
            Role::Follower(follower, _) => {
                let high_watermark = follower.high_watermark(before, self.log.end_offset());
                (high_watermark, follower.start_offset(high_watermark))
            }
            Role::Idle => (before, None),
        };
        if after > before {
            let stable_before = self.log.stable_offset();
            self.log.commit(after);
            while self.commits.borrow_mut().pop_satisfied(after).is_some() {}
            let grown_bytes = self.uncommitted.borrow_mut().on_committed(before..after).unwrap_or(usize::MAX);
            self.consumers.borrow_mut().tell(self.id(), grown_bytes);
            let stable_bytes = self.stable_growth(before..after, stable_before..self.log.stable_offset(), grown_bytes);
            self.stable_consumers.borrow_mut().tell(self.id(), stable_bytes);
            // Followers need to hear of it at once only where consumers read from them.
            let urgency_bytes = if self.shard.node.config.replication.is_rack_aware { usize::MAX } else { 0 };
            self.followers.borrow_mut().tell(self.id(), urgency_bytes);
        }
        if let Some(start_offset) = start_offset.filter(|offset| *offset > self.log.start_offset()) {
            self.log.advance_start(start_offset);
            self.announce_start();
        }
        self.moved.wake_all();
    }

    /// The size of `stable`. It and `committed` are what the two offsets have just passed.
    fn stable_growth(&self, committed: Range<Offset>, stable: Range<Offset>, committed_bytes: usize) -> usize {
        if stable == committed {
            return committed_bytes;
        }
        let mut unstable = self.unstable.borrow_mut();
        unstable.on_written(committed.end, committed_bytes.min(i32::MAX as usize));
        if stable.is_empty() { 0 } else { unstable.on_committed(stable).unwrap_or(usize::MAX) }
    }

    /// Fails the produces whose wait for replicas is over, and gives the earliest deadline of the others.
    pub(super) fn expire_produces(&self, now_ms: u64) -> Option<u64> {
        let mut commits = self.commits.borrow_mut();
        commits.drop_if(self.log.end_offset(), |ticket| ticket.time_out(now_ms));
        commits.iter().map(|ticket| ticket.deadline_ms).min()
    }

    pub(super) fn fail_waiters(&self, error: &ApiError) {
        self.timed_writes.take();
        for parked in [&self.writes, &self.commits] {
            while let Some(ticket) = parked.borrow_mut().pop_any() {
                ticket.fail(error.clone());
            }
        }
    }

    /// Has every fetch look again, because its answer has changed in some other way than by growth.
    pub(super) fn wake_readers(&self) {
        self.sessions().iter().for_each(|sessions| sessions.borrow_mut().dismiss(self.id()));
        self.moved.wake_all();
    }
}
