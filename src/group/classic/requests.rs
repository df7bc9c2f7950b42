//! What a classic group does with every request but a join.

use std::collections::BTreeMap;

use bytes::Bytes;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::describe_groups_response::{DescribedGroup, DescribedGroupMember};
use kafka_protocol::messages::leave_group_request::MemberIdentity;
use kafka_protocol::messages::{HeartbeatRequest, SyncGroupRequest, SyncGroupResponse};

use super::{Classic, Member, Phase};
use crate::group::history::Cause;
use crate::group::records::Snapshot;
use crate::group::scope::{Scope, Timer};
use crate::group::{Commit, Response, Text, Token};
use crate::protocol::ApiError;

impl Classic {
    fn current_member(
        &self,
        id: &Text,
        instance: Option<&Text>,
        generation: i32,
    ) -> Result<(Text, &Member), ResponseError> {
        let found = self.roster.identify(id, instance)?;
        if generation == self.generation { Ok(found) } else { Err(ResponseError::IllegalGeneration) }
    }

    fn is_joining(&self) -> bool {
        matches!(self.phase, Phase::Gathering { .. } | Phase::Joining)
    }

    /// Answers or parks the sync, unless it returns an error.
    pub fn sync(&mut self, scope: &mut Scope, token: Token, request: &SyncGroupRequest) -> Result<(), ApiError> {
        let (id, _) =
            self.current_member(&request.member_id, request.group_instance_id.as_ref(), request.generation_id)?;
        let differs = |asked: &Option<Text>, own: Option<&Text>| asked.as_ref().zip(own).is_some_and(|(a, b)| a != b);
        if differs(&request.protocol_type, Some(&self.protocol_type))
            || differs(&request.protocol_name, self.protocol.as_ref())
        {
            return Err(ResponseError::InconsistentGroupProtocol.into());
        }
        if self.is_joining() {
            return Err(ResponseError::RebalanceInProgress.into());
        }
        let is_assigning = self.phase == Phase::Syncing && self.leader.as_ref() == Some(&id);
        let assigned = is_assigning.then(|| self.with_assignments(scope, request)).transpose()?;

        let member = self.roster.members.get_mut(&id).expect("the member was just found");
        member.owes_sync = false;
        scope.refuse(member.parked_sync.replace(token), ResponseError::RebalanceInProgress);
        if let Some(snapshot) = assigned {
            let ids: Vec<_> = self.roster.members.keys().cloned().collect();
            self.store(scope, snapshot);
            scope.rebalance_finished(self.generation, ids.len());
            ids.into_iter().for_each(|id| self.answer_sync(scope, id));
        } else if self.phase == Phase::Stable {
            self.answer_sync(scope, id);
        }
        Ok(())
    }

    /// The group as the leader has assigned it. A member that the leader left out gets nothing.
    fn with_assignments(&self, scope: &Scope, request: &SyncGroupRequest) -> Result<Snapshot, ApiError> {
        let given: BTreeMap<_, _> = request.assignments.iter().map(|one| (&one.member_id, &one.assignment)).collect();
        let share = |id: &Text| given.get(id).map_or(&[][..], |assignment| assignment);
        let old_bytes = self.roster.members.values().map(|member| member.assignment.len()).sum();
        scope.check_member_room(
            self.size_bytes,
            old_bytes,
            self.roster.members.keys().map(|id| share(id).len()).sum(),
        )?;
        let mut snapshot = self.snapshot(scope.now.wall_ms);
        snapshot.members.iter_mut().for_each(|member| member.assignment = Bytes::copy_from_slice(share(&member.id)));
        Ok(snapshot)
    }

    fn answer_sync(&mut self, scope: &mut Scope, id: Text) {
        let Some(member) = self.roster.members.get_mut(&id) else { return };
        let Some(token) = member.parked_sync.take() else { return };
        let response = SyncGroupResponse::default()
            .with_protocol_type(Some(self.protocol_type.clone()))
            .with_protocol_name(self.protocol.clone())
            .with_assignment(member.assignment.clone());
        scope.reply(token, Response::Sync(response));
        scope.start(Timer::Session(id), member.session_timeout_ms);
    }

    pub fn heartbeat(&self, scope: &mut Scope, request: &HeartbeatRequest) -> Result<(), ResponseError> {
        let (id, member) =
            self.current_member(&request.member_id, request.group_instance_id.as_ref(), request.generation_id)?;
        scope.heard(&id, self.generation, member.session_timeout_ms);
        scope.start(Timer::Session(id), member.session_timeout_ms);
        if self.is_joining() { Err(ResponseError::RebalanceInProgress) } else { Ok(()) }
    }

    /// Gives the outcome for each of `leavers`.
    pub fn leave(&mut self, scope: &mut Scope, leavers: &[MemberIdentity]) -> Vec<Result<(), ResponseError>> {
        let mut trigger = None;
        let leave = |leaver: &MemberIdentity| {
            if !self.remove_pending(scope, &leaver.member_id) {
                let id = self.roster.identify_leaver(leaver)?;
                let cause = Cause::left(&id, leaver.reason.as_deref());
                trigger.get_or_insert_with(|| cause.clone());
                self.remove(scope, &id, cause);
            }
            Ok(())
        };
        let outcomes = leavers.iter().map(leave).collect();
        match trigger {
            Some(cause) => self.rebalance(scope, cause),
            None => self.finish_join_if_complete(scope),
        }
        outcomes
    }

    /// Checks who commits. A member's commit also counts as its heartbeat.
    pub fn admit_commit(&self, scope: &mut Scope, commit: &Commit) -> Result<(), ResponseError> {
        if commit.generation < 0 && self.phase == Phase::Empty {
            return Ok(());
        }
        let (id, member) = self.current_member(&commit.member, commit.instance.as_ref(), commit.generation)?;
        if commit.transaction.is_some() {
            return Ok(());
        }
        if self.phase == Phase::Syncing {
            return Err(ResponseError::RebalanceInProgress);
        }
        scope.start(Timer::Session(id), member.session_timeout_ms);
        Ok(())
    }

    /// Only a stable group shows its protocol, metadata and assignments.
    pub fn describe(&self) -> DescribedGroup {
        let protocol = self.protocol.as_ref().filter(|_| self.phase == Phase::Stable);
        let members = self.roster.members.iter().map(|(id, member)| {
            DescribedGroupMember::default()
                .with_member_id(id.clone())
                .with_group_instance_id(member.instance.clone())
                .with_client_id(member.client_id.clone())
                .with_client_host(member.client_host.clone())
                .with_member_metadata(member.metadata(protocol))
                .with_member_assignment(protocol.map(|_| member.assignment.clone()).unwrap_or_default())
        });
        DescribedGroup::default()
            .with_group_state(self.state_name().into())
            .with_protocol_type(self.protocol_type.clone())
            .with_protocol_data(protocol.cloned().unwrap_or_default())
            .with_members(members.collect())
    }
}
