//! Members that speak the classic protocol in a consumer group, as they do during a rolling upgrade.
//!
//! Such a member's generation is its member epoch. It is told to rejoin whenever it has a step to
//! take, its join reports what it holds, and its sync fetches what it may hold. Nothing is parked.

use kafka_protocol::ResponseError;
use kafka_protocol::messages::leave_group_request::MemberIdentity;
use kafka_protocol::messages::{HeartbeatRequest, JoinGroupResponse, SyncGroupRequest, SyncGroupResponse};

use super::membership::Update;
use super::{Consumers, Member};
use crate::group::classic::Join;
use crate::group::embedded::{CONSUMER_PROTOCOL_TYPE, Subscription, write_assignment};
use crate::group::history::Cause;
use crate::group::records::{ClassicMetadata, Profile, Progress, Protocol};
use crate::group::roster::keep_protocols;
use crate::group::scope::{Scope, Timer};
use crate::group::{Response, Text, keep};
use crate::protocol::ApiError;

impl Consumers {
    /// Answers the join, unless it returns an error.
    pub fn classic_join(&mut self, scope: &mut Scope, join: &Join) -> Result<(), ApiError> {
        let request = join.request;
        let protocols = keep_protocols(&request.protocols);
        let is_common = |one: &Protocol| self.counts.classic_protocols.get(&one.name) == self.counts.classic_members;
        if &*request.protocol_type != CONSUMER_PROTOCOL_TYPE || !protocols.iter().any(is_common) {
            return Err(ResponseError::InconsistentGroupProtocol.into());
        }
        if join.must_ask_for_id() {
            self.check_vacancy(scope)?;
            let id = join.new_member_id(scope);
            join.hand_out_id(scope, id);
            return Ok(());
        }
        let protocol = protocols[0].clone();
        let subscription = Subscription::read(&protocol.metadata, scope.topics)
            .map_err(|_| ResponseError::InconsistentGroupProtocol)?;
        let (id, replaces) = match (request.member_id.is_empty(), join.instance()) {
            (true, instance) => (join.new_member_id(scope), self.roster.holder_of(instance).cloned()),
            (false, None) => (keep(&request.member_id), None),
            (false, instance) => (self.roster.identify(&request.member_id, instance)?.0, None),
        };
        let old_instance = self.roster.members.get(&id).and_then(|member| member.profile.instance.clone());
        let profile = Profile {
            instance: join.instance().map(|instance| keep(instance)).or(old_instance),
            rack: subscription.rack,
            client_id: keep(&join.caller.client_id),
            client_host: join.caller.host(),
            topics: subscription.topics,
            rebalance_timeout_ms: join.rebalance_timeout_ms(),
            classic: Some(ClassicMetadata { session_timeout_ms: request.session_timeout_ms, protocols }),
            ..Profile::default()
        };
        let update = Update { id: id.clone(), replaces, profile, matcher: None };
        self.check_update(scope, &update)?;

        let is_resubscribed = self.update(scope, update);
        self.reconcile(scope, &id, Some(&subscription.owned), is_resubscribed);
        self.renew_session(scope, &id);
        scope.start(Timer::Step(id.clone()), join.rebalance_timeout_ms());
        let response = JoinGroupResponse::default()
            .with_generation_id(self.roster.members[&id].assignment.epoch)
            .with_protocol_type(Some(CONSUMER_PROTOCOL_TYPE.into()))
            .with_protocol_name(Some(protocol.name))
            .with_member_id(id);
        scope.reply(join.token, Response::Join(response));
        Ok(())
    }

    /// Finds the sender of a request, and the protocol that it was told to use.
    fn classic_member(
        &self,
        id: &Text,
        instance: Option<&Text>,
        generation: i32,
    ) -> Result<(Text, &Member, &Protocol), ResponseError> {
        let (id, member) = self.roster.identify(id, instance)?;
        let classic = member.profile.classic.as_ref().ok_or(ResponseError::UnknownMemberId)?;
        if generation != member.assignment.epoch {
            return Err(ResponseError::IllegalGeneration);
        }
        Ok((id, member, &classic.protocols[0]))
    }

    pub fn classic_sync(
        &self,
        scope: &mut Scope,
        request: &SyncGroupRequest,
    ) -> Result<SyncGroupResponse, ResponseError> {
        let (id, member, protocol) =
            self.classic_member(&request.member_id, request.group_instance_id.as_ref(), request.generation_id)?;
        if request.protocol_type.as_deref().is_some_and(|asked| asked != CONSUMER_PROTOCOL_TYPE)
            || request.protocol_name.as_ref().is_some_and(|asked| *asked != protocol.name)
        {
            return Err(ResponseError::InconsistentGroupProtocol);
        }
        // A member that is revoking keeps its old epoch, and learns from this sync what to give up.
        if member.assignment.epoch != self.target_epoch.epoch && member.assignment.progress != Progress::Revoking {
            return Err(demand_rejoin(scope, id, member));
        }
        self.renew_session(scope, &id);
        scope.timers.cancel(&Timer::Step(id));
        Ok(SyncGroupResponse::default()
            .with_protocol_type(Some(CONSUMER_PROTOCOL_TYPE.into()))
            .with_protocol_name(Some(protocol.name.clone()))
            .with_assignment(write_assignment(&protocol.metadata, member.assignment.assigned.keys(), scope.topics)))
    }

    pub fn classic_heartbeat(&mut self, scope: &mut Scope, request: &HeartbeatRequest) -> Result<(), ResponseError> {
        let (id, ..) =
            self.classic_member(&request.member_id, request.group_instance_id.as_ref(), request.generation_id)?;
        self.hear(scope, &id);
        self.advance_epoch(scope, None);
        self.assign_if_due(scope);

        let member = &self.roster.members[&id];
        let mut missing = member.target.iter().filter(|one| !member.assignment.assigned.contains_key(one));
        let has_step = match member.assignment.progress {
            Progress::Stable => false,
            Progress::Revoking => true,
            Progress::Waiting => !missing.any(|partition| self.is_held_by_another(member, partition)),
        };
        if has_step || member.assignment.epoch != self.target_epoch.epoch {
            return Err(demand_rejoin(scope, id, member));
        }
        Ok(())
    }

    /// Removes a member that a LeaveGroup names, and gives the cause: see [`Self::remove`].
    pub fn classic_leave(&mut self, scope: &mut Scope, leaver: &MemberIdentity) -> Result<Cause, ResponseError> {
        let id = self.roster.identify_leaver(leaver)?;
        let cause = Cause::left(&id, leaver.reason.as_deref());
        self.remove(scope, &id, cause.clone());
        Ok(cause)
    }
}

/// The member's time runs from when it is first told.
fn demand_rejoin(scope: &mut Scope, id: Text, member: &Member) -> ResponseError {
    let timer = Timer::Step(id);
    if !scope.timers.is_set(&timer) {
        scope.start(timer, member.profile.rebalance_timeout_ms);
    }
    ResponseError::RebalanceInProgress
}
