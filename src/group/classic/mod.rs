//! A classic group: the members join, one of them assigns, and all of them sync.
//!
//! - The group is stored whole each time it becomes stable or empty. A rebalance in between is not
//!   stored: after a restart the members find the last generation, and rejoin.
//! - The members always have a protocol in common, and a group with members has a leader.
//! - A join is parked only while the group is `Gathering` or `Joining`, and a sync only while it is `Syncing`.

mod join;
mod rebalance;
mod requests;

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use kafka_protocol::ResponseError;

pub use self::join::Join;
use super::embedded::{CONSUMER_PROTOCOL_TYPE, read_assignment, subscribed_topics};
use super::limits::{MEMBER_CHARGE_BYTES, NAME_CHARGE_BYTES};
use super::records::{Change, Protocol, Snapshot, SnapshotMember};
use super::roster::{Roster, protocols_size_bytes};
use super::scope::{Scope, Timer};
use super::signs::Attendee;
use super::tally::{Count, Tally};
use super::{Text, Token, Topics};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Phase {
    #[default]
    Empty,
    /// The first rebalance waits for more members, for as long as they keep coming.
    Gathering {
        remaining_ms: i32,
        has_newcomer: bool,
    },
    Joining,
    Syncing,
    Stable,
}

#[derive(Debug, Default)]
pub struct Member {
    pub instance: Option<Text>,
    pub client_id: Text,
    pub client_host: Text,
    pub rebalance_timeout_ms: i32,
    pub session_timeout_ms: i32,
    /// In order of preference. Only the group's chosen one is stored.
    pub protocols: Vec<Protocol>,
    pub assignment: Bytes,
    /// It has not yet been told of any generation.
    is_new: bool,
    owes_sync: bool,
    parked_join: Option<Token>,
    parked_sync: Option<Token>,
}

impl Member {
    pub fn new(stored: SnapshotMember, protocols: Vec<Protocol>) -> Self {
        Self {
            instance: stored.instance,
            client_id: stored.client_id,
            client_host: stored.client_host,
            rebalance_timeout_ms: stored.rebalance_timeout_ms,
            session_timeout_ms: stored.session_timeout_ms,
            protocols,
            assignment: stored.assignment,
            ..Self::default()
        }
    }

    pub fn metadata(&self, protocol: Option<&Text>) -> Bytes {
        self.protocols
            .iter()
            .find(|one| Some(&one.name) == protocol)
            .map(|one| one.metadata.clone())
            .unwrap_or_default()
    }

    pub(super) fn attendee<'a>(&'a self, id: &'a Text) -> Attendee<'a> {
        Attendee {
            id,
            client_id: &self.client_id,
            host: &self.client_host,
            session_timeout_ms: Some(self.session_timeout_ms),
            poll_interval_ms: self.rebalance_timeout_ms,
        }
    }

    fn size_bytes(&self, id: &str) -> usize {
        let names_bytes = id.len() + self.client_id.len() + self.instance.as_deref().map_or(0, str::len);
        MEMBER_CHARGE_BYTES + names_bytes + protocols_size_bytes(&self.protocols) + self.assignment.len()
    }

    /// Answers whatever it has parked.
    fn release(&mut self, scope: &mut Scope, error: ResponseError) {
        scope.refuse(self.parked_join.take(), error);
        scope.refuse(self.parked_sync.take(), error);
    }
}

#[derive(Debug, Default)]
pub struct Classic {
    pub phase: Phase,
    pub generation: i32,
    /// Empty for a group that only keeps offsets.
    pub protocol_type: Text,
    pub protocol: Option<Text>,
    leader: Option<Text>,
    /// When it last became stable or empty.
    pub settled_ms: i64,
    pub roster: Roster<Member>,
    /// Ids that were handed out, and that a rebalance waits for.
    pending: BTreeSet<Text>,
    offered: Tally<Text>,
    parked_joins: usize,
    size_bytes: usize,
}

impl Classic {
    /// A group of these members that is about to be stored. There must be one, and they must share a protocol.
    pub fn of_consumers(generation: i32, members: impl Iterator<Item = (Text, Member)>) -> Self {
        let mut group = Self { generation, protocol_type: CONSUMER_PROTOCOL_TYPE.into(), ..Self::default() };
        members.for_each(|(id, member)| group.insert(id, member));
        group.leader = group.roster.members.keys().next().cloned();
        group.protocol = group.vote();
        group
    }

    /// Becomes the stored group. Members that are here already keep what is not stored of them.
    pub fn apply(&mut self, snapshot: &Snapshot) {
        let ids: Vec<_> = self.roster.members.keys().cloned().collect();
        let mut present: BTreeMap<_, _> = ids.iter().filter_map(|id| self.take(id)).collect();
        for stored in &snapshot.members {
            let chosen =
                Protocol { name: snapshot.protocol.clone().unwrap_or_default(), metadata: stored.metadata.clone() };
            let Member { protocols, owes_sync, parked_sync, .. } = present.remove(&stored.id).unwrap_or_default();
            let protocols = if protocols.contains(&chosen) { protocols } else { vec![chosen] };
            self.insert(stored.id.clone(), Member { owes_sync, parked_sync, ..Member::new(stored.clone(), protocols) });
        }
        self.phase = if snapshot.members.is_empty() { Phase::Empty } else { Phase::Stable };
        self.generation = snapshot.generation;
        self.protocol_type = snapshot.protocol_type.clone();
        self.protocol = snapshot.protocol.clone();
        self.leader = snapshot.leader.clone();
        self.settled_ms = snapshot.timestamp_ms;
    }

    pub fn snapshot(&self, timestamp_ms: i64) -> Snapshot {
        let members = self.roster.members.iter().map(|(id, member)| SnapshotMember {
            id: id.clone(),
            instance: member.instance.clone(),
            client_id: member.client_id.clone(),
            client_host: member.client_host.clone(),
            rebalance_timeout_ms: member.rebalance_timeout_ms,
            session_timeout_ms: member.session_timeout_ms,
            metadata: member.metadata(self.protocol.as_ref()),
            assignment: member.assignment.clone(),
        });
        Snapshot {
            protocol_type: self.protocol_type.clone(),
            generation: self.generation,
            protocol: self.protocol.clone(),
            leader: self.leader.clone(),
            timestamp_ms,
            members: members.collect(),
        }
    }

    pub fn store(&mut self, scope: &mut Scope, snapshot: Snapshot) {
        self.apply(&snapshot);
        scope.append(Change::Classic(Some(snapshot)));
    }

    /// Gives every member a whole session in which to find this coordinator.
    pub fn start_timers(&self, scope: &mut Scope) {
        for (id, member) in &self.roster.members {
            scope.start(Timer::Session(id.clone()), member.session_timeout_ms);
        }
    }

    /// Answers every parked request and stops every timer, before the group is replaced or deleted.
    pub fn dissolve(&mut self, scope: &mut Scope) {
        self.roster.members.values_mut().for_each(|member| member.release(scope, ResponseError::RebalanceInProgress));
        *scope.timers = Default::default();
    }

    /// Whether it has never had a member, and expects none.
    pub fn is_blank(&self) -> bool {
        self.protocol_type.is_empty() && !self.has_pending_ids()
    }

    pub fn has_pending_ids(&self) -> bool {
        !self.pending.is_empty()
    }

    pub fn size_bytes(&self) -> usize {
        self.size_bytes + self.protocol_type.len()
    }

    pub fn state_name(&self) -> &'static str {
        match self.phase {
            Phase::Empty => "Empty",
            Phase::Gathering { .. } | Phase::Joining => "PreparingRebalance",
            Phase::Syncing => "CompletingRebalance",
            Phase::Stable => "Stable",
        }
    }

    pub fn has_consumers(&self) -> bool {
        &*self.protocol_type == CONSUMER_PROTOCOL_TYPE
    }

    /// The topics that the members read, if that can be known.
    pub fn subscribed_topics(&self) -> Option<BTreeSet<Text>> {
        let mut topics = BTreeSet::new();
        for member in self.roster.members.values() {
            let metadata = self.has_consumers().then(|| member.metadata(self.protocol.as_ref()))?;
            topics.extend(subscribed_topics(&metadata).ok()?);
        }
        Some(topics)
    }

    /// How many members were given no partition. `None` during a rebalance, when that is not known.
    pub fn unassigned(&self, topics: &dyn Topics) -> Option<usize> {
        let is_idle =
            |member: &&Member| read_assignment(&member.assignment, topics).is_ok_and(|(given, _)| given.is_empty());
        (self.phase == Phase::Stable).then(|| self.roster.members.values().filter(is_idle).count())
    }

    /// The protocol that most members prefer, among those that all of them offer.
    fn vote(&self) -> Option<Text> {
        let mut votes = Tally::default();
        for member in self.roster.members.values() {
            let mut names = member.protocols.iter().map(|protocol| &protocol.name);
            votes.adjust(Count::In, names.find(|name| self.is_offered_by_all(name)));
        }
        votes.most_common().cloned()
    }

    fn is_offered_by_all(&self, protocol: &Text) -> bool {
        self.offered.get(protocol) == self.roster.members.len()
    }

    fn count(&mut self, count: Count, id: &Text, member: &Member) {
        self.roster.index_instance(count, id, member.instance.as_ref());
        self.offered.adjust(count, member.protocols.iter().map(|protocol| &protocol.name));
        count.adjust(&mut self.parked_joins, member.parked_join.is_some().into());
        count.adjust(&mut self.size_bytes, member.size_bytes(id));
    }

    fn insert(&mut self, id: Text, member: Member) {
        self.count(Count::In, &id, &member);
        self.roster.members.insert(id, member);
    }

    fn take(&mut self, id: &Text) -> Option<(Text, Member)> {
        let (id, member) = self.roster.members.remove_entry(id)?;
        self.count(Count::Out, &id, &member);
        Some((id, member))
    }

    /// Changes a member in a way that the counts must follow.
    fn change(&mut self, id: &Text, change: impl FnOnce(&mut Member)) {
        if let Some((id, mut member)) = self.take(id) {
            change(&mut member);
            self.insert(id, member);
        }
    }

    fn add_pending(&mut self, scope: &mut Scope, id: Text, timeout_ms: i32) {
        self.size_bytes += pending_size_bytes(&id);
        scope.start(Timer::Session(id.clone()), timeout_ms);
        self.pending.insert(id);
    }

    /// Whether the id was pending.
    fn remove_pending(&mut self, scope: &mut Scope, id: &Text) -> bool {
        let was_pending = self.pending.remove(id);
        if was_pending {
            self.size_bytes -= pending_size_bytes(id);
            scope.stop_timers(id);
        }
        was_pending
    }
}

fn pending_size_bytes(id: &str) -> usize {
    2 * NAME_CHARGE_BYTES + id.len()
}
