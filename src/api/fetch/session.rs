//! Fetch sessions (KIP-227): the partitions that a client keeps asking for, and what it was last told of each.
//!
//! - A session belongs to its connection and ends with it. A client that reconnects is told that its session
//!   is gone, which the protocol allows at any time, and starts another.
//! - A fetch reads only the partitions that are due, so its cost follows those that changed. One is due until it has
//!   been read to its end and the client knows all of that, and again once it reports a change.

use std::collections::hash_map::Entry::{Occupied, Vacant};
use std::collections::{BTreeMap, HashMap, VecDeque};
use std::hash::{BuildHasher, Hash, Hasher, RandomState};
use std::sync::{Arc, LazyLock};

use kafka_protocol::ResponseError;
use kafka_protocol::messages::FetchRequest;
use kafka_protocol::messages::fetch_request::FetchPartition;
use uuid::Uuid;

use super::at_least_zero;
use super::follower::FollowerSession;
use super::watch::{Terms, Watch};
use crate::api::Named;
use crate::runtime::{self, Permit};
use crate::shard::{Fetched, Placed, Position, SessionRoom, View};
use crate::types::{LeaderEpoch, Offset};

/// Real clients keep one.
const SESSIONS_PER_CONNECTION_MAX: usize = 4;
/// What one partition takes in a session and on its owner, beside its topic's name.
const ENTRY_BYTES: usize = 256;
/// A session that has forgotten this many partitions more than it holds starts to watch afresh, which lets them go.
const FORGOTTEN_SPARE: usize = 64;
pub const NEW_SESSION_EPOCH: i32 = 0;
pub const NO_SESSION_EPOCH: i32 = -1;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum TopicKey {
    /// With its hash, which would otherwise be computed again for each of its partitions.
    Name(u64, Arc<str>),
    Id(Uuid),
}

pub type PartitionKey = (TopicKey, i32);

impl Hash for TopicKey {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        match self {
            Self::Name(hash, _) => hash.hash(hasher),
            Self::Id(id) => id.hash(hasher),
        }
    }
}

impl TopicKey {
    pub fn new(uses_topic_ids: bool, name: &str, id: Uuid) -> Self {
        static NAMES: LazyLock<RandomState> = LazyLock::new(RandomState::new);
        if uses_topic_ids { Self::Id(id) } else { Self::Name(NAMES.hash_one(name), name.into()) }
    }

    pub fn find<'a>(&self, view: &'a View) -> Result<&'a Placed, ResponseError> {
        self.named().find(view)
    }

    fn entry_bytes(&self) -> usize {
        ENTRY_BYTES + if let Self::Name(_, name) = self { name.len() } else { 0 }
    }

    pub fn named(&self) -> Named<'_> {
        match self {
            Self::Name(_, name) => Named::ByName(name),
            Self::Id(id) => Named::ById(*id),
        }
    }
}

pub fn position_of(partition: &FetchPartition) -> Position {
    Position {
        offset: Offset(partition.fetch_offset),
        max_bytes: at_least_zero(partition.partition_max_bytes),
        leader_epoch: LeaderEpoch::from_wire(partition.current_leader_epoch),
        last_fetched_epoch: LeaderEpoch::from_wire(partition.last_fetched_epoch),
    }
}

struct Entry {
    position: Position,
    /// Its place in the order of serving.
    rank: u64,
    /// The offsets in the last reply.
    reported: Option<[Offset; 3]>,
}

impl Entry {
    fn is_news(&self, result: &Result<Fetched, ResponseError>) -> bool {
        !result.as_ref().is_ok_and(|fetched| fetched.is_plain() && self.reported == Some(fetched.offsets()))
    }
}

/// Whether the partition will have nothing to say until it changes.
fn is_at_end(result: &Result<Fetched, ResponseError>) -> bool {
    result.as_ref().is_ok_and(|fetched| fetched.is_plain() && !fetched.records.has_more)
}

/// What makes a session outlive its request.
struct Lease {
    id: i32,
    next_epoch: i32,
    _slot: Permit,
    memory: Option<Permit>,
}

/// The partitions of one fetch.
#[derive(Default)]
pub struct Session {
    entries: HashMap<PartitionKey, Entry>,
    entries_bytes: usize,
    /// By rank.
    due: BTreeMap<u64, PartitionKey>,
    last_rank: u64,
    watch: Option<Watch>,
    /// How many partitions were forgotten, and may still report to `watch`.
    forgotten: usize,
    uses_topic_ids: bool,
    is_incremental: bool,
    lease: Option<Lease>,
}

#[derive(Default)]
pub struct FetchSessions {
    /// The most recently used comes last.
    sessions: VecDeque<Session>,
    pub(super) follower: Option<FollowerSession>,
    /// Whether the last reply was withheld because of a quota.
    pub(super) was_withheld: bool,
}

impl FetchSessions {
    /// Gives the session that `request` continues or starts, brought up to date.
    pub async fn take(
        &mut self,
        request: FetchRequest,
        uses_topic_ids: bool,
        room: SessionRoom,
    ) -> Result<Session, ResponseError> {
        let place = self.sessions.iter().position(|session| session.id() == request.session_id);
        let mut session = if matches!(request.session_epoch, NEW_SESSION_EPOCH | NO_SESSION_EPOCH) {
            place.and_then(|place| self.sessions.remove(place));
            let slot = (request.session_epoch == NEW_SESSION_EPOCH).then(|| room.slots.try_reserve(1)).flatten();
            let lease = slot.map(|slot| Lease { id: fastrand::i32(1..), next_epoch: 0, _slot: slot, memory: None });
            Session { uses_topic_ids, lease, ..Session::default() }
        } else {
            let place = place.ok_or(ResponseError::FetchSessionIdNotFound)?;
            self.sessions[place].check_next(request.session_epoch, uses_topic_ids)?;
            Session { is_incremental: true, ..self.sessions.remove(place).expect("it was just found") }
        };
        session.update(request).await;
        session.renew(room)?;
        Ok(session)
    }

    pub fn put_back(&mut self, session: Session) {
        if session.lease.is_some() {
            if self.sessions.len() == SESSIONS_PER_CONNECTION_MAX {
                self.sessions.pop_front();
            }
            self.sessions.push_back(session);
        }
    }
}

impl Session {
    /// Zero if the session ends with this request.
    pub fn id(&self) -> i32 {
        self.lease.as_ref().map_or(0, |lease| lease.id)
    }

    /// Whether the client knew it before this request.
    pub fn is_incremental(&self) -> bool {
        self.is_incremental
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn watch(&self) -> Option<&Watch> {
        self.watch.as_ref()
    }

    /// Marks as due what has changed since the last call. Only a fetch that `may_wait` or goes on needs to know.
    pub async fn catch_up(&mut self, view: &View, terms: Terms, may_wait: bool) {
        if let Some(watch) = self.watch.as_ref().filter(|watch| watch.terms == terms) {
            for (step, id) in watch.feed.take().into_iter().enumerate() {
                let Ok(placed) = view.by_id(id.topic.0) else { continue };
                let key = (TopicKey::new(self.uses_topic_ids, &placed.topic.name, id.topic.0), id.index);
                if let Some(entry) = self.entries.get(&key) {
                    self.due.insert(entry.rank, key);
                }
                runtime::yield_at_step(step).await;
            }
            return;
        }
        self.watch = (may_wait || self.lease.is_some()).then(|| Watch::new(terms));
        if self.due.len() < self.entries.len() {
            for (step, (key, entry)) in self.entries.iter().enumerate() {
                self.due.insert(entry.rank, key.clone());
                runtime::yield_at_step(step).await;
            }
        }
    }

    /// The partitions that are due, in the order in which they are served.
    pub fn positions(&self) -> impl Iterator<Item = (&PartitionKey, &Position)> {
        self.due.values().map(|key| (key, &self.entries[key].position))
    }

    /// Takes one result for each position, of a fetch that will wait and read again.
    pub async fn set_aside(&mut self, results: Vec<Result<Fetched, ResponseError>>) {
        for (step, ((rank, key), result)) in std::mem::take(&mut self.due).into_iter().zip(results).enumerate() {
            if !is_at_end(&result) || self.entries[&key].is_news(&result) {
                self.due.insert(rank, key);
            }
            runtime::yield_at_step(step).await;
        }
    }

    /// Picks, from one result for each position, those that the client does not know yet.
    pub async fn select(
        &mut self,
        results: Vec<Result<Fetched, ResponseError>>,
    ) -> Vec<(PartitionKey, Result<Fetched, ResponseError>)> {
        let mut selected = Vec::new();
        for (step, (key, result)) in std::mem::take(&mut self.due).into_values().zip(results).enumerate() {
            let entry = self.entries.get_mut(&key).expect("what is due has an entry");
            // Those that were served go last, so that `max_bytes` starves nobody.
            if self.is_incremental && result.as_ref().is_ok_and(|fetched| fetched.records.size_bytes() > 0) {
                self.last_rank += 1;
                entry.rank = self.last_rank;
            }
            if self.lease.is_some() && !is_at_end(&result) {
                self.due.insert(entry.rank, key.clone());
            }
            if entry.is_news(&result) {
                entry.reported = result.as_ref().ok().map(Fetched::offsets);
                selected.push((key, result));
            }
            runtime::yield_at_step(step).await;
        }
        selected
    }

    fn check_next(&self, epoch: i32, uses_topic_ids: bool) -> Result<(), ResponseError> {
        if self.lease.as_ref().is_none_or(|lease| lease.next_epoch != epoch) {
            return Err(ResponseError::InvalidFetchSessionEpoch);
        }
        if self.uses_topic_ids != uses_topic_ids {
            return Err(ResponseError::FetchSessionTopicIdError);
        }
        Ok(())
    }

    async fn update(&mut self, request: FetchRequest) {
        let uses_topic_ids = self.uses_topic_ids;
        let key = |name: &str, id| TopicKey::new(uses_topic_ids, name, id);
        let mut step = 0;
        for topic in &request.topics {
            let topic_key = key(&topic.topic, topic.topic_id);
            for partition in &topic.partitions {
                self.ask((topic_key.clone(), partition.partition), position_of(partition));
                step += 1;
                runtime::yield_at_step(step).await;
            }
        }
        let is_incremental = self.is_incremental;
        for topic in request.forgotten_topics_data.iter().filter(|_| is_incremental) {
            let topic_key = key(&topic.topic, topic.topic_id);
            for index in &topic.partitions {
                if let Some(entry) = self.entries.remove(&(topic_key.clone(), *index)) {
                    self.entries_bytes -= topic_key.entry_bytes();
                    self.due.remove(&entry.rank);
                    self.forgotten += 1;
                }
                step += 1;
                runtime::yield_at_step(step).await;
            }
        }
        if self.forgotten > self.entries.len() + FORGOTTEN_SPARE {
            (self.watch, self.forgotten) = (None, 0);
        }
    }

    fn ask(&mut self, key: PartitionKey, position: Position) {
        let entry = match self.entries.entry(key.clone()) {
            Occupied(known) => known.into_mut(),
            Vacant(new) => {
                self.entries_bytes += key.0.entry_bytes();
                self.last_rank += 1;
                new.insert(Entry { position, rank: self.last_rank, reported: None })
            }
        };
        entry.position = position;
        self.due.insert(entry.rank, key);
    }

    /// Moves on to the next epoch, or gives the session up if it is empty or there is no memory for it.
    fn renew(&mut self, room: SessionRoom) -> Result<(), ResponseError> {
        let Some(lease) = &mut self.lease else { return Ok(()) };
        lease.next_epoch = lease.next_epoch.checked_add(1).unwrap_or(1);
        lease.memory = None;
        // The table keeps the room of partitions that were forgotten.
        let vacant_bytes = (self.entries.capacity() - self.entries.len()) * size_of::<(PartitionKey, Entry)>();
        lease.memory = room.memory.try_reserve(self.entries_bytes + vacant_bytes);
        if lease.memory.is_none() && self.is_incremental {
            return Err(ResponseError::FetchSessionIdNotFound);
        }
        if lease.memory.is_none() || self.is_incremental && self.entries.is_empty() {
            self.lease = None;
        }
        Ok(())
    }
}
