//! ConsumerGroupHeartbeat, and the checks on a member's commits and fetches.

use kafka_protocol::ResponseError;
use kafka_protocol::messages::consumer_group_heartbeat_response::{self as response, TopicPartitions};
use kafka_protocol::messages::{ConsumerGroupHeartbeatRequest, ConsumerGroupHeartbeatResponse};

use super::membership::Update;
use super::{AWAY_EPOCH, Consumers, JOIN_EPOCH, LEAVE_EPOCH, Member};
use crate::config::GroupConfig;
use crate::group::history::Cause;
use crate::group::records::{Assignment, ConsumerChange, Owned, Profile};
use crate::group::scope::{Scope, Timer};
use crate::group::topics::{Partitions, by_topic};
use crate::group::{Caller, Commit, Text, keep};
use crate::protocol::ApiError;
use crate::types::{PartitionId, TopicId};

/// The first version of OffsetCommit whose errors a member of this protocol understands.
const COMMIT_VERSION_MIN: i16 = 9;

/// Refuses a heartbeat that is wrong whatever the state of its group.
pub fn check_request(
    config: &GroupConfig,
    version: i16,
    request: &ConsumerGroupHeartbeatRequest,
) -> Result<(), ApiError> {
    let is_blank = |text: &Text| text.trim().is_empty();
    let is_join = request.member_epoch == JOIN_EPOCH;
    let faults = [
        (is_blank(&request.member_id) && (version >= 1 || !is_join), "the member id is empty"),
        (is_blank(&request.group_id), "the group id is empty"),
        (request.instance_id.as_ref().is_some_and(is_blank), "the instance id is empty"),
        (request.rack_id.as_ref().is_some_and(is_blank), "the rack id is empty"),
        (is_join && request.rebalance_timeout_ms == -1, "a join must give its rebalance timeout"),
        (
            is_join && !request.topic_partitions.as_ref().is_some_and(Vec::is_empty),
            "a join must give an empty list of owned partitions",
        ),
        (
            is_join && request.subscribed_topic_names.is_none() && request.subscribed_topic_regex.is_none(),
            "a join must give topic names or a regular expression",
        ),
        (request.member_epoch == AWAY_EPOCH && request.instance_id.is_none(), "epoch -2 needs an instance id"),
        (request.member_epoch < AWAY_EPOCH, "the member epoch is below -2"),
    ];
    if let Some((_, message)) = faults.into_iter().find(|(is_faulty, _)| *is_faulty) {
        return Err(ApiError::new(ResponseError::InvalidRequest, message));
    }
    let offered = || config.consumer_assignors.iter().map(|assignor| assignor.name());
    match &request.server_assignor {
        Some(wanted) if !offered().any(|name| name == &**wanted) => {
            let offered = offered().collect::<Vec<_>>().join(",");
            let message = format!("there is no assignor {wanted}: group.consumer.assignors is {offered}");
            Err(ApiError::new(ResponseError::UnsupportedAssignor, message))
        }
        _ => Ok(()),
    }
}

impl Consumers {
    /// Checks a heartbeat that joins or stays, and changes nothing.
    pub fn prepare_heartbeat(
        &self,
        scope: &mut Scope,
        caller: &Caller,
        request: &ConsumerGroupHeartbeatRequest,
    ) -> Result<Update, ApiError> {
        let instance = request.instance_id.as_ref();
        let (id, replaces) = if request.member_epoch == JOIN_EPOCH {
            let holder = self.roster.holder_of(instance);
            let is_active = |member: &Member| member.assignment.epoch != AWAY_EPOCH && member.profile.classic.is_none();
            if let Some(holder) = holder.filter(|id| is_active(&self.roster.members[*id])) {
                let message = format!("member {holder} still holds this group.instance.id");
                return Err(ApiError::new(ResponseError::UnreleasedInstanceId, message));
            }
            let id = match request.member_id.is_empty() {
                true => keep(&TopicId(scope.random_uuid()).to_string()),
                false => keep(&request.member_id),
            };
            (id.clone(), holder.filter(|holder| **holder != id).cloned())
        } else {
            let (id, member) = self.roster.identify(&request.member_id, instance)?;
            check_epoch(&member.assignment, request)?;
            (id, None)
        };
        let old = self.roster.members.get(replaces.as_ref().unwrap_or(&id));
        let profile = updated_profile(old.map(|member| member.profile.clone()).unwrap_or_default(), caller, request);
        let update = Update { id, replaces, matcher: profile.pattern.is_some().then(|| caller.clone()), profile };
        self.check_update(scope, &update)?;
        Ok(update)
    }

    pub fn heartbeat(
        &mut self,
        scope: &mut Scope,
        request: &ConsumerGroupHeartbeatRequest,
        update: Update,
    ) -> ConsumerGroupHeartbeatResponse {
        let id = update.id.clone();
        let missed_reply = self.roster.members.get(&id).is_some_and(|old| old.assignment.epoch != request.member_epoch);
        let is_resubscribed = self.update(scope, update);
        // Only partitions that the member could hold matter, which bounds the set whatever it claims.
        let owned: Option<Partitions> =
            claimed(request).map(|claimed| claimed.filter(|one| self.counts.held.get(one) > 0).collect());
        let is_changed = self.reconcile(scope, &id, owned.as_ref(), is_resubscribed);
        self.hear(scope, &id);

        // A client sends every field after an error, when it may have missed a reply.
        let has_subscription = request.subscribed_topic_names.is_some() || request.subscribed_topic_regex.is_some();
        let is_full = request.rebalance_timeout_ms != -1 && has_subscription && owned.is_some();
        let assignment = &self.roster.members[&id].assignment;
        ConsumerGroupHeartbeatResponse::default()
            .with_member_epoch(assignment.epoch)
            .with_heartbeat_interval_ms(scope.config.consumer_heartbeat_interval_ms)
            .with_assignment((is_full || is_changed || missed_reply).then(|| to_wire(&assignment.assigned)))
            .with_member_id(Some(id))
    }

    /// Acts on a heartbeat with a negative epoch. If the member is gone, gives the cause: see [`Self::remove`].
    pub fn leave(
        &mut self,
        scope: &mut Scope,
        request: &ConsumerGroupHeartbeatRequest,
    ) -> Result<Option<Cause>, ApiError> {
        let (id, member) = self.roster.identify(&request.member_id, request.instance_id.as_ref())?;
        if request.member_epoch == LEAVE_EPOCH {
            let cause = Cause::left(&id, None);
            self.remove(scope, &id, cause.clone());
            return Ok(Some(cause));
        }
        // Its successor starts at the join epoch, and holds these partitions from then.
        let assigned = member.assignment.assigned.keys().map(|partition| (*partition, JOIN_EPOCH)).collect();
        let previous_epoch = member.assignment.previous_epoch;
        let away = Assignment { epoch: AWAY_EPOCH, previous_epoch, assigned, ..Assignment::default() };
        scope.timers.cancel(&Timer::Step(id.clone()));
        self.store(scope, ConsumerChange::Assignment(id, Some(away)));
        Ok(None)
    }

    /// An older epoch may still commit the partitions that the member has held ever since.
    pub fn admit_commit(&self, version: i16, commit: &Commit) -> Result<(), ResponseError> {
        if commit.generation < 0 && self.is_empty() {
            return Ok(());
        }
        let (_, member) = self.roster.identify(&commit.member, None)?;
        if member.profile.classic.is_none() && version < COMMIT_VERSION_MIN && commit.transaction.is_none() {
            return Err(ResponseError::UnsupportedVersion);
        }
        let Assignment { epoch, assigned, revoking, .. } = &member.assignment;
        let mut partitions = commit.offsets.iter().map(|new| PartitionId { topic: new.topic_id, index: new.partition });
        let was_held = |one| assigned.get(&one).or(revoking.get(&one)).is_some_and(|since| *since <= commit.generation);
        let is_allowed = commit.generation == *epoch || (commit.generation < *epoch && partitions.all(was_held));
        match commit.transaction {
            _ if is_allowed => Ok(()),
            Some(_) => Err(ResponseError::IllegalGeneration),
            None => Err(stale_epoch(member)),
        }
    }

    /// Tools name no member, and are not checked.
    pub fn admit_fetch(&self, id: Option<&Text>, epoch: i32) -> Result<(), ResponseError> {
        if id.is_none() && epoch < 0 {
            return Ok(());
        }
        let member = id.and_then(|id| self.roster.members.get(id)).ok_or(ResponseError::UnknownMemberId)?;
        if member.assignment.epoch == epoch { Ok(()) } else { Err(stale_epoch(member)) }
    }
}

fn stale_epoch(member: &Member) -> ResponseError {
    if member.profile.classic.is_some() { ResponseError::IllegalGeneration } else { ResponseError::StaleMemberEpoch }
}

/// The previous epoch is forgiven if the member can only have missed the reply that raised it.
fn check_epoch(assignment: &Assignment, request: &ConsumerGroupHeartbeatRequest) -> Result<(), ApiError> {
    let (sent, epoch) = (request.member_epoch, assignment.epoch);
    let holds_only_its_own =
        || claimed(request).is_some_and(|mut claimed| claimed.all(|one| assignment.assigned.contains_key(&one)));
    if sent == epoch || (sent < epoch && sent == assignment.previous_epoch && holds_only_its_own()) {
        return Ok(());
    }
    let message = format!("the member's epoch is {epoch}, not {sent}: it must give up its partitions and join again");
    Err(ApiError::new(ResponseError::FencedMemberEpoch, message))
}

fn claimed(request: &ConsumerGroupHeartbeatRequest) -> Option<impl Iterator<Item = PartitionId>> {
    let topics = request.topic_partitions.as_ref()?.iter();
    Some(topics.flat_map(|one| one.partitions.iter().map(|&index| PartitionId { topic: TopicId(one.topic_id), index })))
}

/// A field that a heartbeat leaves out has not changed.
fn updated_profile(old: Profile, caller: &Caller, request: &ConsumerGroupHeartbeatRequest) -> Profile {
    let newest = |sent: &Option<Text>, old: Option<Text>| sent.as_deref().map(keep).or(old);
    let names = request.subscribed_topic_names.as_ref();
    Profile {
        instance: newest(&request.instance_id, old.instance),
        rack: newest(&request.rack_id, old.rack),
        client_id: keep(&caller.client_id),
        client_host: caller.host(),
        topics: names.map_or(old.topics, |names| names.iter().map(|name| keep(name)).collect()),
        pattern: newest(&request.subscribed_topic_regex, old.pattern).filter(|pattern| !pattern.is_empty()),
        rebalance_timeout_ms: match request.rebalance_timeout_ms {
            -1 => old.rebalance_timeout_ms,
            sent => sent,
        },
        assignor: newest(&request.server_assignor, old.assignor),
        classic: None,
    }
}

fn to_wire(assigned: &Owned) -> response::Assignment {
    let topics = by_topic(assigned.keys()).into_iter();
    let topics = topics.map(|(id, indexes)| TopicPartitions::default().with_topic_id(id.0).with_partitions(indexes));
    response::Assignment::default().with_topic_partitions(topics.collect())
}
