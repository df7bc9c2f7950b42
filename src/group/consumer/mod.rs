//! A consumer group (KIP-848): the broker assigns, and each member moves to its target at its own pace.
//!
//! A change of members, subscriptions or topics raises the group epoch. The assignor then computes
//! targets for that epoch, and each member takes the epoch once it has given up what it must.
//!
//! - A partition is given to a member only once no other holds it or has yet to confirm its revocation.
//! - Everything but the timers is stored, and records may be applied in any order that compaction leaves.

mod assignors;
mod classic_members;
mod describe;
mod heartbeat;
mod membership;
mod migration;
mod pattern;
mod re2;
mod reconcile;

use std::collections::{BTreeMap, BTreeSet};

pub use self::heartbeat::check_request;
pub use self::pattern::Pattern;
use super::Text;
use super::limits::{MEMBER_CHARGE_BYTES, NAME_CHARGE_BYTES, PARTITION_CHARGE_BYTES};
use super::records::{Assignment, Change, ConsumerChange, GroupEpoch, Profile, Progress, TargetEpoch};
use super::roster::{Roster, protocols_size_bytes};
use super::scope::Scope;
use super::signs::Attendee;
use super::tally::{Count, Tally};
use super::topics::Partitions;
use crate::security::Acls;
use crate::types::PartitionId;

/// The epoch of a new group. A member sends 0 to join, so no member may be given that.
const FIRST_EPOCH: i32 = 1;
const JOIN_EPOCH: i32 = 0;
const LEAVE_EPOCH: i32 = -1;
/// A static member that will be back keeps its partitions under this epoch.
const AWAY_EPOCH: i32 = -2;

#[derive(Clone, Debug, Default, PartialEq)]
struct Member {
    profile: Profile,
    target: Partitions,
    assignment: Assignment,
}

impl Member {
    fn attendee<'a>(&'a self, id: &'a Text) -> Attendee<'a> {
        let Profile { client_id, client_host: host, classic, rebalance_timeout_ms, .. } = &self.profile;
        let session_timeout_ms = classic.as_ref().map(|classic| classic.session_timeout_ms);
        Attendee { id, client_id, host, session_timeout_ms, poll_interval_ms: *rebalance_timeout_ms }
    }

    fn size_bytes(&self, id: &str) -> usize {
        let held = self.assignment.assigned.len() + self.assignment.revoking.len();
        profile_size_bytes(id, &self.profile) + (self.target.len() + 2 * held) * PARTITION_CHARGE_BYTES
    }
}

fn profile_size_bytes(id: &str, profile: &Profile) -> usize {
    let names = [&profile.instance, &profile.rack, &profile.pattern].into_iter().flatten().chain(&profile.topics);
    let protocols_bytes = profile.classic.as_ref().map_or(0, |classic| protocols_size_bytes(&classic.protocols));
    MEMBER_CHARGE_BYTES + id.len() + profile.client_id.len() + names_size_bytes(names) + protocols_bytes
}

fn names_size_bytes<'a>(names: impl IntoIterator<Item = &'a Text>) -> usize {
    names.into_iter().map(|name| NAME_CHARGE_BYTES + name.len()).sum()
}

/// Sums over the members.
#[derive(Debug, Default, PartialEq)]
struct Counts {
    topics: Tally<Text>,
    patterns: Tally<Text>,
    assignors: Tally<Text>,
    classic_protocols: Tally<Text>,
    classic_members: usize,
    /// Partitions that are assigned or being revoked.
    held: Tally<PartitionId>,
    /// The epochs of the members that have reached their targets.
    stable_epochs: Tally<i32>,
    profiles_bytes: usize,
    size_bytes: usize,
}

#[derive(Debug)]
pub struct Consumers {
    group_epoch: GroupEpoch,
    target_epoch: TargetEpoch,
    roster: Roster<Member>,
    /// The topics that each regular expression matches.
    matches: BTreeMap<Text, BTreeSet<Text>>,
    counts: Counts,
    /// The version of the topics that the group epoch takes into account.
    topics_version: Option<u64>,
    /// The version of the topics, and the ACLs, by which each of `matches` was found.
    matched_by: BTreeMap<Text, (u64, Option<Acls>)>,
    /// How many partitions this coordinator last shared out.
    assigned_partitions: usize,
}

impl Default for Consumers {
    fn default() -> Self {
        Self {
            group_epoch: GroupEpoch { epoch: FIRST_EPOCH, topics_hash: 0 },
            target_epoch: TargetEpoch { epoch: FIRST_EPOCH, timestamp_ms: 0 },
            roster: Roster::default(),
            matches: BTreeMap::new(),
            counts: Counts::default(),
            topics_version: None,
            matched_by: BTreeMap::new(),
            assigned_partitions: 0,
        }
    }
}

impl Consumers {
    pub fn apply(&mut self, change: &ConsumerChange) {
        match change.clone() {
            ConsumerChange::GroupEpoch(epoch) => self.group_epoch = epoch.unwrap_or(self.group_epoch),
            ConsumerChange::TargetEpoch(epoch) => self.target_epoch = epoch.unwrap_or(self.target_epoch),
            ConsumerChange::Profile(id, None) => drop(self.take(&id)),
            ConsumerChange::Target(id, None) | ConsumerChange::Assignment(id, None)
                if !self.roster.members.contains_key(&id) => {}
            ConsumerChange::Profile(id, Some(profile)) => self.change(id, |member| member.profile = *profile),
            ConsumerChange::Target(id, target) => self.change(id, |member| member.target = target.unwrap_or_default()),
            ConsumerChange::Assignment(id, assignment) => {
                self.change(id, |member| member.assignment = assignment.unwrap_or_default());
            }
            ConsumerChange::Pattern(pattern, matches) => {
                self.counts.size_bytes -= self.matches.remove(&pattern).map_or(0, |old| names_size_bytes(&old));
                if let Some(matches) = matches {
                    self.counts.size_bytes += names_size_bytes(&matches.topics);
                    self.matches.insert(pattern, matches.topics);
                }
            }
        }
    }

    fn store(&mut self, scope: &mut Scope, change: ConsumerChange) {
        self.apply(&change);
        scope.append(Change::Consumer(change));
    }

    /// The records that delete the group. The last is the one that ends it.
    pub fn tombstones(&self) -> Vec<ConsumerChange> {
        let members = self.roster.members.keys().flat_map(member_tombstones);
        let patterns = self.matches.keys().map(|pattern| ConsumerChange::Pattern(pattern.clone(), None));
        members.chain(patterns).chain([ConsumerChange::TargetEpoch(None), ConsumerChange::GroupEpoch(None)]).collect()
    }

    pub fn member_count(&self) -> usize {
        self.roster.members.len()
    }

    pub fn is_empty(&self) -> bool {
        self.roster.members.is_empty()
    }

    pub fn size_bytes(&self) -> usize {
        self.counts.size_bytes
    }

    pub fn state_name(&self) -> &'static str {
        match (self.is_empty(), self.is_settled()) {
            (true, _) => "Empty",
            (false, true) => "Stable",
            (false, false) if self.group_epoch.epoch != self.target_epoch.epoch => "Assigning",
            (false, false) => "Reconciling",
        }
    }

    /// Whether every member has reached its target for the group's epoch.
    pub fn is_settled(&self) -> bool {
        self.counts.stable_epochs.get(&self.group_epoch.epoch) == self.roster.members.len()
    }

    pub fn subscribed_topics(&self) -> BTreeSet<Text> {
        self.counts.topics.keys().chain(self.matches.values().flatten()).cloned().collect()
    }

    pub(super) fn attendees(&self) -> impl Iterator<Item = Attendee<'_>> {
        self.roster.members.iter().map(|(id, member)| member.attendee(id))
    }

    /// How many members the assignor has left without a partition.
    pub fn unassigned(&self) -> usize {
        let is_assigned = self.group_epoch.epoch == self.target_epoch.epoch;
        self.roster.members.values().filter(|member| is_assigned && member.target.is_empty()).count()
    }

    /// The names that one member subscribes to. Some may come twice.
    fn topics_of<'a>(&'a self, profile: &'a Profile) -> impl Iterator<Item = &'a Text> {
        let matched = profile.pattern.as_ref().and_then(|pattern| self.matches.get(pattern));
        profile.topics.iter().chain(matched.into_iter().flatten())
    }

    fn count(&mut self, count: Count, id: &Text, member: &Member) {
        let (profile, assignment, counts) = (&member.profile, &member.assignment, &mut self.counts);
        self.roster.index_instance(count, id, profile.instance.as_ref());
        counts.topics.adjust(count, &profile.topics);
        counts.patterns.adjust(count, &profile.pattern);
        counts.assignors.adjust(count, &profile.assignor);
        if let Some(classic) = &profile.classic {
            counts.classic_protocols.adjust(count, classic.protocols.iter().map(|protocol| &protocol.name));
            count.adjust(&mut counts.classic_members, 1);
        }
        counts.held.adjust(count, assignment.assigned.keys().chain(assignment.revoking.keys()));
        counts.stable_epochs.adjust(count, (assignment.progress == Progress::Stable).then_some(&assignment.epoch));
        count.adjust(&mut counts.profiles_bytes, profile_size_bytes(id, profile));
        count.adjust(&mut counts.size_bytes, member.size_bytes(id));
    }

    fn take(&mut self, id: &Text) -> Option<Member> {
        let member = self.roster.members.remove(id)?;
        self.count(Count::Out, id, &member);
        Some(member)
    }

    /// Changes a member, which is created if this is the first of its records.
    fn change(&mut self, id: Text, change: impl FnOnce(&mut Member)) {
        let mut member = self.take(&id).unwrap_or_default();
        change(&mut member);
        self.count(Count::In, &id, &member);
        self.roster.members.insert(id, member);
    }
}

fn member_tombstones(id: &Text) -> [ConsumerChange; 3] {
    [
        ConsumerChange::Assignment(id.clone(), None),
        ConsumerChange::Target(id.clone(), None),
        ConsumerChange::Profile(id.clone(), None),
    ]
}
