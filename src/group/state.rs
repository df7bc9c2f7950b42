//! One group: its offsets, and its members under whichever protocol it speaks now.
//!
//! Requests are routed to the protocol here, and this is where a group changes from one to the other.
//! Its offsets stay as they are when it does.

use std::collections::BTreeSet;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::leave_group_request::MemberIdentity;
use kafka_protocol::messages::leave_group_response::MemberResponse;
use kafka_protocol::messages::list_groups_response::ListedGroup;
use kafka_protocol::messages::{ConsumerGroupHeartbeatRequest, ConsumerGroupHeartbeatResponse, GroupId};

use super::classic::{Classic, Join, Phase};
use super::consumer::{Consumers, check_request};
use super::embedded::CONSUMER_PROTOCOL_TYPE;
use super::history::Cause;
use super::offsets::Offsets;
use super::pending::Key;
use super::records::{Change, ConsumerChange};
use super::scope::{Scope, Timer};
use super::{Caller, Commit, Request, Response, Text, Token};
use crate::protocol::ApiError;
use crate::record::Outcome;
use crate::types::ProducerId;

/// From this version a commit to a group that does not exist is told so.
const COMMIT_NOT_FOUND_VERSION: i16 = 9;

#[derive(Debug)]
pub enum Members {
    Classic(Box<Classic>),
    Consumers(Box<Consumers>),
}

impl Default for Members {
    fn default() -> Self {
        Self::Classic(Box::default())
    }
}

#[derive(Debug, Default)]
pub struct State {
    pub members: Members,
    pub offsets: Offsets,
    /// A group that never had members outlives its last offset, until it is deleted or expires.
    had_offsets: bool,
}

impl State {
    pub fn apply(&mut self, group: &str, change: &Change) {
        match (change, &mut self.members) {
            (Change::Offset { topic, partition, value }, _) => {
                self.offsets.apply(group, topic, *partition, value.as_ref());
            }
            (Change::Classic(Some(snapshot)), Members::Classic(classic)) => classic.apply(snapshot),
            (Change::Classic(None), Members::Classic(_))
            | (Change::Consumer(ConsumerChange::GroupEpoch(None)), Members::Consumers(_)) => {
                (self.members, self.had_offsets) = (Members::default(), false);
            }
            (Change::Consumer(change), Members::Consumers(consumers)) => consumers.apply(change),
            // Compaction may have removed what a tombstone deleted, or the tombstone that ended the other protocol.
            (Change::Classic(None), Members::Consumers(_)) => {}
            (Change::Consumer(change), Members::Classic(_)) if change.is_tombstone() => {}
            (Change::Classic(Some(_)), Members::Consumers(_)) => {
                self.members = Members::default();
                self.apply(group, change);
            }
            (Change::Consumer(_), Members::Classic(_)) => {
                self.members = Members::Consumers(Box::default());
                self.apply(group, change);
            }
        }
    }

    pub fn end_transaction(&mut self, group: &str, key: &Key, producer: ProducerId, outcome: Outcome) {
        self.had_offsets |= self.offsets.pending.contains(&key.0, key.1);
        self.offsets.end_transaction(group, key, producer, outcome);
    }

    pub fn exists(&self) -> bool {
        let is_blank = matches!(&self.members, Members::Classic(classic) if classic.is_blank());
        !is_blank || self.had_offsets || !self.offsets.is_empty()
    }

    pub fn size_bytes(&self) -> usize {
        self.offsets.size_bytes()
            + match &self.members {
                Members::Classic(classic) => classic.size_bytes(),
                Members::Consumers(consumers) => consumers.size_bytes(),
            }
    }

    fn is_empty(&self) -> bool {
        match &self.members {
            Members::Classic(classic) => classic.phase == Phase::Empty,
            Members::Consumers(consumers) => consumers.is_empty(),
        }
    }

    pub fn listed(&self, id: &Text) -> ListedGroup {
        let (kind, protocol_type, state) = match &self.members {
            Members::Classic(classic) => ("classic", classic.protocol_type.clone(), classic.state_name()),
            Members::Consumers(consumers) => ("consumer", CONSUMER_PROTOCOL_TYPE.into(), consumers.state_name()),
        };
        ListedGroup::default()
            .with_group_id(GroupId(id.clone()))
            .with_protocol_type(protocol_type)
            .with_group_state(state.into())
            .with_group_type(kind.into())
    }

    /// Gives `None` if the reply has been made or parked under `token`. An error has changed nothing.
    pub fn handle(
        &mut self,
        scope: &mut Scope,
        token: Token,
        caller: &Caller,
        request: Request,
    ) -> Result<Option<Response>, ApiError> {
        let (exists, requires_stable) = (self.exists(), matches!(request, Request::FetchStable(_)));
        let not_found = |what: &str| ApiError::new(ResponseError::GroupIdNotFound, format!("there is no such {what}"));
        Ok(Some(match (request, &mut self.members) {
            (Request::Join(request), _) => {
                return self.join(scope, &Join { token, caller, request: &request }).map(|()| None);
            }
            (Request::Sync(request), Members::Classic(classic)) => {
                return classic.sync(scope, token, &request).map(|()| None);
            }
            (Request::Sync(request), Members::Consumers(group)) => Response::Sync(group.classic_sync(scope, &request)?),
            (Request::Heartbeat(request), Members::Classic(group)) => Response::Done(group.heartbeat(scope, &request)?),
            (Request::Heartbeat(request), Members::Consumers(group)) => {
                Response::Done(group.classic_heartbeat(scope, &request)?)
            }
            (Request::Leave { members, .. }, _) => Response::Leave(self.leave(scope, members)),
            (Request::ConsumerHeartbeat(request), _) => {
                Response::ConsumerHeartbeat(self.consumer_heartbeat(scope, caller, &request)?)
            }
            (Request::Commit(commit), _) => Response::Done(self.commit(scope, caller.version, commit)?),
            (Request::Fetch(request) | Request::FetchStable(request), members) => {
                if let Members::Consumers(consumers) = members {
                    consumers.admit_fetch(request.member_id.as_ref(), request.member_epoch)?;
                }
                let mut topics = self.offsets.fetch(scope, request.topics);
                if requires_stable {
                    self.offsets.refuse_unstable(&mut topics);
                }
                Response::Fetch(topics)
            }
            (Request::Describe(_), Members::Classic(classic)) if exists => Response::Describe(classic.describe()),
            (Request::Describe(_), _) => return Err(not_found("classic group")),
            (Request::DescribeConsumers(_), Members::Consumers(group)) => {
                Response::DescribeConsumers(group.describe(scope))
            }
            (Request::DescribeConsumers(_), _) => return Err(not_found("consumer group")),
            (Request::Delete(_) | Request::DeleteOffsets { .. }, _) if !exists => return Err(not_found("group")),
            (Request::Delete(_), _) => Response::Done(self.delete(scope)?),
            (Request::DeleteOffsets { topics, .. }, _) => Response::DeleteOffsets(self.delete_offsets(scope, &topics)?),
            (Request::List(_), _) => unreachable!("a list is for no one group"),
        }))
    }

    fn join(&mut self, scope: &mut Scope, join: &Join) -> Result<(), ApiError> {
        let (min_ms, max_ms) = (scope.config.min_session_timeout_ms, scope.config.max_session_timeout_ms);
        if !(min_ms..=max_ms).contains(&join.request.session_timeout_ms) {
            return Err(ResponseError::InvalidSessionTimeout.into());
        }
        if !self.exists() && !join.request.member_id.is_empty() {
            return Err(ResponseError::UnknownMemberId.into());
        }
        match &mut self.members {
            Members::Classic(classic) => classic.join(scope, join),
            Members::Consumers(consumers) if consumers.is_empty() => {
                // A first join stores nothing, so the new group can be tried before the old one is ended.
                let mut classic = Box::<Classic>::default();
                classic.join(scope, join)?;
                self.end_protocol(scope);
                self.members = Members::Classic(classic);
                Ok(())
            }
            Members::Consumers(consumers) => {
                consumers.classic_join(scope, join)?;
                // It may have replaced the last member that spoke the consumer protocol.
                let cause = (!consumers.is_settled()).then(|| Cause::of_group("went back to the classic protocol"));
                if join.instance().is_some() {
                    self.downgrade(scope, cause);
                }
                Ok(())
            }
        }
    }

    fn leave(&mut self, scope: &mut Scope, leavers: Vec<MemberIdentity>) -> Vec<MemberResponse> {
        let outcomes = match &mut self.members {
            Members::Classic(classic) => classic.leave(scope, &leavers),
            Members::Consumers(consumers) => {
                let causes: Vec<_> = leavers.iter().map(|leaver| consumers.classic_leave(scope, leaver)).collect();
                self.after_removal(scope, causes.iter().flatten().next().cloned());
                causes.into_iter().map(|cause| cause.map(drop)).collect()
            }
        };
        let answer = |(leaver, outcome): (MemberIdentity, Result<(), ResponseError>)| {
            MemberResponse::default()
                .with_member_id(leaver.member_id)
                .with_group_instance_id(leaver.group_instance_id)
                .with_error_code(outcome.err().map_or(0, |error| error.code()))
        };
        leavers.into_iter().zip(outcomes).map(answer).collect()
    }

    fn consumer_heartbeat(
        &mut self,
        scope: &mut Scope,
        caller: &Caller,
        request: &ConsumerGroupHeartbeatRequest,
    ) -> Result<ConsumerGroupHeartbeatResponse, ApiError> {
        check_request(scope.config, caller.version, request)?;
        match &mut self.members {
            Members::Consumers(consumers) if request.member_epoch < 0 => {
                let cause = consumers.leave(scope, request)?;
                self.after_removal(scope, cause);
                let response = ConsumerGroupHeartbeatResponse::default().with_member_epoch(request.member_epoch);
                Ok(response.with_member_id(Some(request.member_id.clone())))
            }
            Members::Consumers(consumers) => {
                let update = consumers.prepare_heartbeat(scope, caller, request)?;
                Ok(consumers.heartbeat(scope, request, update))
            }
            Members::Classic(classic) if request.member_epoch == 0 => {
                let planned = Consumers::upgraded_from(scope, classic)?;
                let update = planned.prepare_heartbeat(scope, caller, request)?;
                if !classic.is_blank() {
                    self.end_protocol(scope);
                }
                let mut consumers = planned.store_whole(scope);
                consumers.start_timers(scope);
                let response = consumers.heartbeat(scope, request, update);
                self.members = Members::Consumers(Box::new(consumers));
                Ok(response)
            }
            Members::Classic(_) => {
                Err(ApiError::new(ResponseError::GroupIdNotFound, "there is no such consumer group"))
            }
        }
    }

    /// Shares out what the members that a consumer group has just lost were holding, if it lost any.
    fn after_removal(&mut self, scope: &mut Scope, cause: Option<Cause>) {
        if cause.is_some() {
            self.downgrade(scope, cause.clone());
            if let Members::Consumers(consumers) = &mut self.members {
                consumers.advance_epoch(scope, cause);
            }
        }
    }

    /// Becomes a classic group if only classic members remain, and then rebalances if there is a `cause`.
    fn downgrade(&mut self, scope: &mut Scope, cause: Option<Cause>) {
        let Members::Consumers(consumers) = &self.members else { return };
        let Some(mut classic) = consumers.downgraded(scope) else { return };
        self.end_protocol(scope);
        *scope.timers = Default::default();
        classic.store(scope, classic.snapshot(scope.now.wall_ms));
        classic.start_timers(scope);
        if let Some(cause) = cause {
            classic.rebalance(scope, cause);
        }
        self.members = Members::Classic(Box::new(classic));
    }

    /// Deletes everything of the group but its offsets.
    fn end_protocol(&mut self, scope: &mut Scope) {
        let tombstones = match &mut self.members {
            Members::Classic(classic) => {
                classic.dissolve(scope);
                vec![Change::Classic(None)]
            }
            Members::Consumers(consumers) => consumers.tombstones().into_iter().map(Change::Consumer).collect(),
        };
        for tombstone in tombstones {
            self.apply(scope.group, &tombstone);
            scope.append(tombstone);
        }
    }

    fn commit(&mut self, scope: &mut Scope, version: i16, commit: Commit) -> Result<(), ApiError> {
        match &self.members {
            _ if commit.is_anonymous() => Ok(()),
            _ if commit.generation >= 0 && !self.exists() => Err(match version >= COMMIT_NOT_FOUND_VERSION {
                true => ResponseError::GroupIdNotFound,
                false => ResponseError::IllegalGeneration,
            }),
            Members::Classic(classic) => classic.admit_commit(scope, &commit),
            Members::Consumers(consumers) => consumers.admit_commit(version, &commit),
        }?;
        self.offsets.commit(scope, commit)
    }

    /// `None` if the members may be reading any topic.
    fn subscribed_topics(&self) -> Option<BTreeSet<Text>> {
        match &self.members {
            Members::Classic(classic) => classic.subscribed_topics(),
            Members::Consumers(consumers) => Some(consumers.subscribed_topics()),
        }
    }

    fn delete_offsets(&mut self, scope: &mut Scope, topics: &[(Text, Vec<i32>)]) -> Result<Vec<bool>, ResponseError> {
        if matches!(&self.members, Members::Classic(classic) if !self.is_empty() && !classic.has_consumers()) {
            return Err(ResponseError::NonEmptyGroup);
        }
        self.had_offsets |= !self.offsets.is_empty();
        let subscribed = self.subscribed_topics();
        let delete = |(topic, partitions): &(Text, Vec<i32>)| {
            let is_spared = subscribed.as_ref().is_none_or(|subscribed| subscribed.contains(topic));
            if !is_spared {
                self.offsets.delete(scope, topic, partitions);
            }
            is_spared
        };
        Ok(topics.iter().map(delete).collect())
    }

    fn delete(&mut self, scope: &mut Scope) -> Result<(), ResponseError> {
        if !self.is_empty() {
            return Err(ResponseError::NonEmptyGroup);
        }
        self.offsets.delete_all(scope);
        self.end_protocol(scope);
        Ok(())
    }

    pub fn delete_orphaned_offsets(&mut self, scope: &mut Scope) {
        self.had_offsets |= !self.offsets.is_empty();
        self.offsets.delete_orphans(scope);
    }

    /// Deletes the old offsets of topics that no member reads, and the group once nothing is left of it.
    pub fn apply_retention(&mut self, scope: &mut Scope) {
        let (emptied_ms, expects_members) = match &self.members {
            Members::Classic(classic) if classic.phase == Phase::Empty => {
                (classic.settled_ms, classic.has_pending_ids())
            }
            Members::Classic(classic) if classic.phase != Phase::Stable => return,
            _ => (0, false),
        };
        let Some(subscribed) = self.subscribed_topics() else { return };
        self.offsets.delete_where(scope, |scope, topic, stored| {
            let by_default_ms = stored.committed_ms.max(emptied_ms).saturating_add(scope.config.offsets_retention_ms);
            !subscribed.contains(topic) && stored.expires_ms.unwrap_or(by_default_ms) <= scope.now.wall_ms
        });
        if self.is_empty() && self.offsets.is_empty() && !expects_members {
            self.end_protocol(scope);
        }
    }

    pub fn start_timers(&self, scope: &mut Scope) {
        match &self.members {
            Members::Classic(classic) => classic.start_timers(scope),
            Members::Consumers(consumers) => consumers.start_timers(scope),
        }
    }

    /// Acts on a timer that fell due `late_ms` ago.
    pub fn expire(&mut self, scope: &mut Scope, timer: Timer, late_ms: u64) {
        match &mut self.members {
            Members::Classic(classic) => classic.expire(scope, timer, late_ms),
            Members::Consumers(consumers) => {
                let cause = consumers.expire(scope, timer, late_ms);
                self.after_removal(scope, cause);
            }
        }
    }
}
