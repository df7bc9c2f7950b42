//! Fetch sessions (KIP-227): the partitions that a client keeps asking for, and what it was last told of each.
//!
//! A session belongs to its connection and ends with it. A client that reconnects is told that its session
//! is gone, which the protocol allows at any time, and starts another.

use std::collections::VecDeque;
use std::hash::{BuildHasher, Hash, Hasher, RandomState};
use std::sync::{Arc, LazyLock};

use indexmap::IndexMap;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::FetchRequest;
use kafka_protocol::messages::fetch_request::FetchPartition;
use uuid::Uuid;

use super::at_least_zero;
use super::follower::FollowerSession;
use crate::api::Named;
use crate::runtime::{self, Permit};
use crate::shard::{Fetched, Placed, Position, SessionRoom, View};
use crate::types::{LeaderEpoch, Offset};

/// Real clients keep one.
const SESSIONS_PER_CONNECTION_MAX: usize = 4;
/// What one partition takes in a session, with a share of its topic's name.
const ENTRY_BYTES: usize = 256;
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
    /// The high watermark and start offset in the last reply.
    reported: Option<[Offset; 3]>,
    was_served: bool,
}

/// What makes a session outlive its request.
struct Lease {
    id: i32,
    next_epoch: i32,
    _slot: Permit,
    memory: Option<Permit>,
}

/// The partitions of one fetch, in the order in which they are served.
pub struct Session {
    entries: IndexMap<PartitionKey, Entry>,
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
            Session { entries: IndexMap::new(), uses_topic_ids, is_incremental: false, lease }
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

    pub fn positions(&self) -> impl Iterator<Item = (&PartitionKey, &Position)> {
        self.entries.iter().map(|(key, entry)| (key, &entry.position))
    }

    /// Picks, from one result for each position, those that the client does not know yet.
    pub async fn select(
        &mut self,
        results: Vec<Result<Fetched, ResponseError>>,
    ) -> Vec<(PartitionKey, Result<Fetched, ResponseError>)> {
        let mut selected = Vec::new();
        for (step, ((key, entry), result)) in self.entries.iter_mut().zip(results).enumerate() {
            let fetched = result.as_ref().ok();
            let offsets = fetched.map(Fetched::offsets);
            entry.was_served = fetched.is_some_and(|fetched| fetched.records.size_bytes() > 0);
            let is_plain = fetched.is_some_and(|fetched| fetched.detour.is_none());
            if std::mem::replace(&mut entry.reported, offsets) != offsets || entry.was_served || !is_plain {
                selected.push((key.clone(), result));
            }
            runtime::yield_at_step(step).await;
        }
        // Those that were served go last, so that `max_bytes` starves nobody.
        if self.is_incremental && !self.entries.values().is_sorted_by_key(|entry| entry.was_served) {
            self.entries.sort_by(|_, left, _, right| left.was_served.cmp(&right.was_served));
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
                let position = position_of(partition);
                let entry = self.entries.entry((topic_key.clone(), partition.partition));
                entry.or_insert(Entry { position, reported: None, was_served: false }).position = position;
                step += 1;
                runtime::yield_at_step(step).await;
            }
        }
        if self.is_incremental && !request.forgotten_topics_data.is_empty() {
            let mut forgotten = std::collections::HashSet::new();
            for topic in &request.forgotten_topics_data {
                let topic_key = key(&topic.topic, topic.topic_id);
                for index in &topic.partitions {
                    forgotten.insert((topic_key.clone(), *index));
                    step += 1;
                    runtime::yield_at_step(step).await;
                }
            }
            self.entries.retain(|key, _| !forgotten.contains(key));
        }
    }

    /// Moves on to the next epoch, or gives the session up if it is empty or there is no memory for it.
    fn renew(&mut self, room: SessionRoom) -> Result<(), ResponseError> {
        let Some(lease) = &mut self.lease else { return Ok(()) };
        lease.next_epoch = lease.next_epoch.checked_add(1).unwrap_or(1);
        lease.memory = None;
        let name_bytes = |(topic, _): &PartitionKey| if let TopicKey::Name(_, name) = topic { name.len() } else { 0 };
        lease.memory = room.memory.try_reserve(self.entries.keys().map(|key| ENTRY_BYTES + name_bytes(key)).sum());
        if lease.memory.is_none() && self.is_incremental {
            return Err(ResponseError::FetchSessionIdNotFound);
        }
        if lease.memory.is_none() || self.is_incremental && self.entries.is_empty() {
            self.lease = None;
        }
        Ok(())
    }
}
