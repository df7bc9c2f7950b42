//! JoinGroup for a classic group: who is let in, and whether that calls for a rebalance.

use kafka_protocol::ResponseError;
use kafka_protocol::messages::join_group_response::JoinGroupResponseMember;
use kafka_protocol::messages::{JoinGroupRequest, JoinGroupResponse};

use super::{Classic, Member, Phase, pending_size_bytes};
use crate::group::history::Cause;
use crate::group::limits::{FIRST_JOIN_MAX_MS, MEMBER_ID_PREFIX_MAX_BYTES, PENDING_IDS_MAX};
use crate::group::roster::{keep_protocols, protocols_size_bytes};
use crate::group::scope::{Scope, Timer};
use crate::group::{Caller, Response, Text, Token, keep};
use crate::protocol::ApiError;

/// From this version a leader can be told not to assign.
const SKIP_ASSIGNMENT_VERSION: i16 = 9;

/// A join and its sender.
pub struct Join<'a> {
    pub token: Token,
    pub caller: &'a Caller,
    pub request: &'a JoinGroupRequest,
}

impl Join<'_> {
    pub fn instance(&self) -> Option<&Text> {
        self.request.group_instance_id.as_ref()
    }

    pub fn rebalance_timeout_ms(&self) -> i32 {
        if self.caller.version == 0 { self.request.session_timeout_ms } else { self.request.rebalance_timeout_ms }
    }

    /// Whether the client can be sent back for its id first, so that its retries add no further members.
    pub fn must_ask_for_id(&self) -> bool {
        self.request.member_id.is_empty() && self.instance().is_none() && self.caller.version >= 4
    }

    pub fn new_member_id(&self, scope: &mut Scope) -> Text {
        let prefix = self.instance().unwrap_or(&self.caller.client_id);
        let prefix = &prefix[..prefix.floor_char_boundary(MEMBER_ID_PREFIX_MAX_BYTES)];
        keep(&format!("{prefix}-{}", scope.random_uuid()))
    }

    pub fn hand_out_id(&self, scope: &mut Scope, id: Text) {
        let response = JoinGroupResponse::default().with_error_code(ResponseError::MemberIdRequired.code());
        scope.reply(self.token, Response::Join(response.with_member_id(id)));
    }

    pub fn cause(&self, id: &str, what: &str) -> Cause {
        Cause::by(id, what).with_reason(self.request.reason.as_deref())
    }

    fn to_member(&self) -> Member {
        Member {
            instance: self.instance().map(|instance| keep(instance)),
            client_id: keep(&self.caller.client_id),
            client_host: self.caller.host(),
            rebalance_timeout_ms: self.rebalance_timeout_ms(),
            session_timeout_ms: self.request.session_timeout_ms,
            protocols: keep_protocols(&self.request.protocols),
            parked_join: Some(self.token),
            ..Member::default()
        }
    }
}

impl Classic {
    /// Answers or parks the join, unless it returns an error.
    pub fn join(&mut self, scope: &mut Scope, join: &Join) -> Result<(), ApiError> {
        self.check_admission(scope, join)?;
        let id = &join.request.member_id;
        if id.is_empty() {
            let id = join.new_member_id(scope);
            return match self.roster.holder_of(join.instance()).cloned() {
                Some(old_id) => self.replace(scope, join, &old_id, id),
                None if join.must_ask_for_id() => self.promise(scope, join, id),
                None => self.admit(scope, join, id),
            };
        }
        match self.pending.get(id) {
            Some(id) if join.instance().is_none() => self.admit(scope, join, id.clone()),
            _ => self.rejoin(scope, join),
        }
    }

    fn check_admission(&self, scope: &Scope, join: &Join) -> Result<(), ApiError> {
        let (request, members) = (join.request, &self.roster.members);
        let known = members.get(self.roster.holder_of(join.instance()).unwrap_or(&request.member_id));
        let has_place = match self.phase {
            // Places go to whoever joins first, so a group shrinks to a limit that was lowered.
            Phase::Gathering { .. } | Phase::Joining => {
                known.is_some_and(|member| member.parked_join.is_some()) || self.parked_joins < scope.config.max_size
            }
            _ => known.is_some() || members.len() < scope.config.max_size,
        };
        if !has_place {
            let message = format!("the group is full: group.max.size is {}", scope.config.max_size);
            return Err(ApiError::new(ResponseError::GroupMaxSizeReached, message));
        }
        let is_same_type = if members.is_empty() {
            !request.protocol_type.is_empty()
        } else {
            request.protocol_type == self.protocol_type
        };
        if !is_same_type || !request.protocols.iter().any(|protocol| self.is_offered_by_all(&protocol.name)) {
            return Err(ResponseError::InconsistentGroupProtocol.into());
        }
        Ok(())
    }

    fn promise(&mut self, scope: &mut Scope, join: &Join, id: Text) -> Result<(), ApiError> {
        if self.pending.len() >= PENDING_IDS_MAX {
            let message = format!("{PENDING_IDS_MAX} member ids were handed out and have not been used");
            return Err(ApiError::new(ResponseError::CoordinatorNotAvailable, message));
        }
        scope.check_room(pending_size_bytes(&id))?;
        self.add_pending(scope, id.clone(), join.request.session_timeout_ms);
        join.hand_out_id(scope, id);
        Ok(())
    }

    fn admit(&mut self, scope: &mut Scope, join: &Join, id: Text) -> Result<(), ApiError> {
        let member = Member { is_new: true, ..join.to_member() };
        scope.check_member_room(self.size_bytes, 0, member.size_bytes(&id))?;
        self.remove_pending(scope, &id);
        if self.roster.members.is_empty() {
            self.protocol_type = keep(&join.request.protocol_type);
            self.leader = Some(id.clone());
        }
        if let Phase::Gathering { has_newcomer, .. } = &mut self.phase {
            *has_newcomer = true;
        }
        self.insert(id.clone(), member);
        scope.start(Timer::Session(id.clone()), FIRST_JOIN_MAX_MS);
        self.rebalance(scope, join.cause(&id, "joined"));
        Ok(())
    }

    fn rejoin(&mut self, scope: &mut Scope, join: &Join) -> Result<(), ApiError> {
        let (id, member) = self.roster.identify(&join.request.member_id, join.instance())?;
        let offer = join.to_member();
        let is_changed = member.protocols != offer.protocols;
        // A leader rejoins a stable group when it sees the topics change. Anyone else may have lost a reply.
        let is_leader = self.leader.as_ref() == Some(&id);
        if !is_changed && (self.phase == Phase::Syncing || (self.phase == Phase::Stable && !is_leader)) {
            scope.reply(join.token, Response::Join(self.joined(&id)));
            return Ok(());
        }
        let (old_bytes, new_bytes) = (protocols_size_bytes(&member.protocols), protocols_size_bytes(&offer.protocols));
        scope.check_member_room(self.size_bytes, old_bytes, new_bytes)?;
        self.change(&id, |member| {
            scope.refuse(member.parked_join.replace(join.token), ResponseError::RebalanceInProgress);
            member.protocols = offer.protocols;
            member.rebalance_timeout_ms = offer.rebalance_timeout_ms;
            member.session_timeout_ms = offer.session_timeout_ms;
        });
        let what = if is_changed { "rejoined with new metadata" } else { "rejoined as the leader" };
        self.rebalance(scope, join.cause(&id, what));
        Ok(())
    }

    /// A static member has restarted. It takes over from its old self, if possible without a rebalance.
    fn replace(&mut self, scope: &mut Scope, join: &Join, old_id: &Text, id: Text) -> Result<(), ApiError> {
        let old = &self.roster.members[old_id];
        let member = Member { assignment: old.assignment.clone(), ..join.to_member() };
        scope.check_member_room(self.size_bytes, old.size_bytes(old_id), member.size_bytes(&id))?;
        self.change(old_id, |old| old.release(scope, ResponseError::FencedInstanceId));
        self.take(old_id);
        scope.member_removed(old_id, Cause::by(old_id, "a new member took over its group.instance.id"));
        scope.start(Timer::Session(id.clone()), member.session_timeout_ms);
        self.insert(id.clone(), member);
        let was_leader = self.leader.as_ref() == Some(old_id);
        if was_leader {
            self.leader = Some(id.clone());
        }
        if self.phase != Phase::Stable || self.vote() != self.protocol {
            self.rebalance(scope, join.cause(&id, "restarted as a static member"));
            return Ok(());
        }

        self.change(&id, |member| member.parked_join = None);
        self.store(scope, self.snapshot(self.settled_ms));
        let mut response = self.joined(&id);
        if join.caller.version >= SKIP_ASSIGNMENT_VERSION {
            response.skip_assignment = was_leader;
        } else if was_leader {
            // A stable group would ignore a new assignment, so an older client must not learn that it leads.
            response = response.with_leader(old_id.clone()).with_members(Vec::new());
        }
        scope.reply(join.token, Response::Join(response));
        Ok(())
    }

    /// The answer to a member's join in this generation.
    pub(super) fn joined(&self, id: &Text) -> JoinGroupResponse {
        let shown = self.roster.members.iter().take_while(|_| self.leader.as_ref() == Some(id));
        let members = shown.map(|(id, member)| {
            JoinGroupResponseMember::default()
                .with_member_id(id.clone())
                .with_group_instance_id(member.instance.clone())
                .with_metadata(member.metadata(self.protocol.as_ref()))
        });
        JoinGroupResponse::default()
            .with_generation_id(self.generation)
            .with_protocol_type(Some(self.protocol_type.clone()))
            .with_protocol_name(self.protocol.clone())
            .with_leader(self.leader.clone().unwrap_or_default())
            .with_member_id(id.clone())
            .with_members(members.collect())
    }
}
