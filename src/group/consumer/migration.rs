//! Turns a live classic group into a consumer group and back. Members keep their ids and partitions.

use kafka_protocol::ResponseError;

use super::{Consumers, FIRST_EPOCH, Member};
use crate::group::Text;
use crate::group::classic::{self, Classic, Phase};
use crate::group::codec::Malformed;
use crate::group::embedded::{Subscription, read_assignment, write_assignment};
use crate::group::records::{Assignment, ClassicMetadata, ConsumerChange, Profile, SnapshotMember};
use crate::group::scope::Scope;
use crate::protocol::ApiError;
use crate::types::PartitionId;

impl Consumers {
    /// The consumer group that would take the place of `classic`. Nothing is stored: see [`Self::store_whole`].
    pub fn upgraded_from(scope: &Scope, classic: &Classic) -> Result<Self, ApiError> {
        let mut group = Self::default();
        let members = &classic.roster.members;
        if members.is_empty() {
            return Ok(group);
        }
        if !classic.has_consumers() {
            return Err(cannot_upgrade("its members are not consumers"));
        }
        if !scope.config.allows_upgrade {
            return Err(cannot_upgrade("group.consumer.migration.policy forbids it"));
        }
        if members.len() > scope.config.consumer_max_size {
            return Err(cannot_upgrade("it has more members than group.consumer.max.size"));
        }
        let epoch = classic.generation.max(FIRST_EPOCH);
        group.group_epoch.epoch = epoch;
        group.target_epoch.epoch = epoch;
        for (id, member) in members {
            let upgraded = upgrade_member(scope, classic, member)?;
            group.change(id.clone(), |member| *member = upgraded);
            scope.check_member_room(classic.size_bytes(), classic.size_bytes(), group.counts.profiles_bytes)?;
        }
        // The leader's assignment stands if it is up to date. Otherwise the topics count as changed.
        if classic.phase == Phase::Stable && group.is_fully_assigned(scope) {
            group.group_epoch.topics_hash = group.topics_hash(scope);
        }
        Ok(group)
    }

    /// Whether each partition of the subscribed topics is held by exactly one member.
    fn is_fully_assigned(&self, scope: &Scope) -> bool {
        let mut topics = self.counts.topics.keys().filter_map(|name| scope.topics.find(name));
        topics.all(|(topic, count)| (0..count).all(|index| self.counts.held.get(&PartitionId { topic, index }) == 1))
    }

    /// Builds the group again from its own records, and queues them.
    pub fn store_whole(self, scope: &mut Scope) -> Self {
        let mut stored = Self::default();
        stored.store(scope, ConsumerChange::GroupEpoch(Some(self.group_epoch)));
        stored.store(scope, ConsumerChange::TargetEpoch(Some(self.target_epoch)));
        self.roster.members.into_iter().for_each(|(id, member)| stored.store_member(scope, &id, member));
        stored
    }

    /// The classic group to take this one's place, once only classic members remain. Nothing is stored.
    pub fn downgraded(&self, scope: &Scope) -> Option<Classic> {
        let size = self.roster.members.len();
        let is_allowed = scope.config.allows_downgrade && size <= scope.config.max_size;
        let members = self.roster.members.iter().filter_map(|(id, member)| downgrade_member(scope, id, member));
        (is_allowed && size > 0 && size == self.counts.classic_members)
            .then(|| Classic::of_consumers(self.group_epoch.epoch, members))
    }
}

fn cannot_upgrade(why: &str) -> ApiError {
    let message = format!("this is a classic group, and it cannot become a consumer group: {why}");
    ApiError::new(ResponseError::GroupIdNotFound, message)
}

fn upgrade_member(scope: &Scope, group: &Classic, member: &classic::Member) -> Result<Member, ApiError> {
    let malformed = |Malformed| cannot_upgrade("a member's subscription or assignment is malformed");
    // Before its first generation a group has not chosen a protocol.
    let chosen = member.protocols.iter().find(|protocol| Some(&protocol.name) == group.protocol.as_ref());
    let metadata = &chosen.unwrap_or(&member.protocols[0]).metadata;
    let subscription = Subscription::read(metadata, scope.topics).map_err(malformed)?;
    let (target, user_data) = read_assignment(&member.assignment, scope.topics).map_err(malformed)?;
    if !user_data.is_empty() {
        return Err(cannot_upgrade("its assignor sends data of its own, which the broker's assignors would lose"));
    }
    let profile = Profile {
        instance: member.instance.clone(),
        rack: subscription.rack,
        client_id: member.client_id.clone(),
        client_host: member.client_host.clone(),
        topics: subscription.topics,
        rebalance_timeout_ms: member.rebalance_timeout_ms,
        classic: Some(ClassicMetadata {
            session_timeout_ms: member.session_timeout_ms,
            protocols: member.protocols.clone(),
        }),
        ..Profile::default()
    };
    let epoch = group.generation;
    let assigned = target.iter().map(|partition| (*partition, epoch)).collect();
    let assignment = Assignment { epoch, previous_epoch: epoch, assigned, ..Assignment::default() };
    Ok(Member { profile, target, assignment })
}

fn downgrade_member(scope: &Scope, id: &Text, member: &Member) -> Option<(Text, classic::Member)> {
    let (profile, classic) = (&member.profile, member.profile.classic.as_ref()?);
    let metadata = classic.protocols[0].metadata.clone();
    let stored = SnapshotMember {
        id: id.clone(),
        instance: profile.instance.clone(),
        client_id: profile.client_id.clone(),
        client_host: profile.client_host.clone(),
        rebalance_timeout_ms: profile.rebalance_timeout_ms,
        session_timeout_ms: classic.session_timeout_ms,
        assignment: write_assignment(&metadata, member.assignment.assigned.keys(), scope.topics),
        metadata,
    };
    Some((id.clone(), classic::Member::new(stored, classic.protocols.clone())))
}
