//! How a classic group moves from phase to phase, and whom it evicts when time runs out.

use bytes::Bytes;
use kafka_protocol::ResponseError;

use super::{Classic, Member, Phase};
use crate::group::history::Cause;
use crate::group::limits::FIRST_JOIN_MAX_MS;
use crate::group::scope::{Scope, Timer};
use crate::group::{Response, Text};

/// The shortest wait for absent static members, whose own timeouts may be zero.
const ABSENT_WAIT_MIN_MS: i32 = 1000;

impl Classic {
    /// Starts a rebalance, or sees whether the one under way can go on.
    pub fn rebalance(&mut self, scope: &mut Scope, cause: Cause) {
        scope.rebalance_started(cause);
        match self.phase {
            Phase::Empty => {
                let delay_ms = scope.config.initial_rebalance_delay_ms.max(0);
                let remaining_ms = (self.rebalance_timeout_ms() - delay_ms).max(0);
                self.phase = Phase::Gathering { remaining_ms, has_newcomer: false };
                scope.start(Timer::Phase, delay_ms);
            }
            Phase::Syncing | Phase::Stable => {
                if self.phase == Phase::Syncing {
                    self.abandon_sync(scope);
                }
                self.phase = Phase::Joining;
                scope.start(Timer::Phase, self.rebalance_timeout_ms());
            }
            Phase::Gathering { .. } | Phase::Joining => {}
        }
        self.finish_join_if_complete(scope);
    }

    fn abandon_sync(&mut self, scope: &mut Scope) {
        for id in self.select(|_| true) {
            self.change(&id, |member| {
                member.assignment = Bytes::new();
                if let Some(token) = member.parked_sync.take() {
                    scope.refuse(Some(token), ResponseError::RebalanceInProgress);
                    scope.start(Timer::Session(id.clone()), member.session_timeout_ms);
                }
            });
        }
    }

    pub(super) fn finish_join_if_complete(&mut self, scope: &mut Scope) {
        if self.phase == Phase::Joining && self.parked_joins == self.roster.members.len() && self.pending.is_empty() {
            self.finish_join(scope);
        }
    }

    /// Starts the next generation with those that have joined, and with the static members in any case.
    fn finish_join(&mut self, scope: &mut Scope) {
        self.evict_overdue(scope, "rejoin", |member| member.parked_join.is_none() && member.instance.is_none());
        let members = &self.roster.members;
        let has_joined = |id: &&Text| members[*id].parked_join.is_some();
        let leader = self.leader.iter().chain(members.keys()).find(has_joined).cloned();
        if leader.is_none() && !members.is_empty() {
            self.phase = Phase::Joining;
            return scope.start(Timer::Phase, self.rebalance_timeout_ms().max(ABSENT_WAIT_MIN_MS));
        }

        self.generation = self.generation.checked_add(1).unwrap_or(1);
        self.leader = leader;
        self.protocol = self.vote();
        if self.roster.members.is_empty() {
            scope.timers.cancel(&Timer::Phase);
            self.store(scope, self.snapshot(scope.now.wall_ms));
            return scope.rebalance_finished(self.generation, 0);
        }
        self.phase = Phase::Syncing;
        scope.start(Timer::Phase, self.rebalance_timeout_ms());
        for id in self.select(|_| true) {
            let response = self.joined(&id);
            self.change(&id, |member| {
                (member.is_new, member.owes_sync) = (false, true);
                scope.start(Timer::Session(id.clone()), member.session_timeout_ms);
                if let Some(token) = member.parked_join.take() {
                    scope.reply(token, Response::Join(response));
                }
            });
        }
    }

    /// Acts on a timer that fell due `late_ms` ago.
    pub fn expire(&mut self, scope: &mut Scope, timer: Timer, late_ms: u64) {
        match (timer, self.phase) {
            (Timer::Session(id), _) => self.expire_session(scope, &id, late_ms),
            (Timer::Phase, Phase::Gathering { remaining_ms, has_newcomer: true }) if remaining_ms > 0 => {
                let delay_ms = scope.config.initial_rebalance_delay_ms.clamp(0, remaining_ms);
                self.phase = Phase::Gathering { remaining_ms: remaining_ms - delay_ms, has_newcomer: false };
                scope.start(Timer::Phase, delay_ms);
            }
            (Timer::Phase, Phase::Gathering { .. } | Phase::Joining) => self.finish_join(scope),
            (Timer::Phase, Phase::Syncing | Phase::Stable) => {
                if let Some(cause) = self.evict_overdue(scope, "sync", |member| member.owes_sync) {
                    self.rebalance(scope, cause);
                }
            }
            (Timer::Phase, Phase::Empty) | (Timer::Step(_), _) => {}
        }
    }

    fn expire_session(&mut self, scope: &mut Scope, id: &Text, late_ms: u64) {
        if self.remove_pending(scope, id) {
            return self.finish_join_if_complete(scope);
        }
        let cause = match self.roster.members.get(id) {
            Some(member) if member.is_new => {
                Cause::by(id, format!("its first join did not complete in {} s", FIRST_JOIN_MAX_MS / 1000))
            }
            Some(member) if member.parked_join.is_none() && member.parked_sync.is_none() => {
                Cause::silence(id, "session.timeout.ms", member.session_timeout_ms, late_ms)
            }
            // A member cannot send heartbeats while it waits. Its session starts again with the answer.
            _ => return,
        };
        self.remove(scope, id, cause.clone());
        self.rebalance(scope, cause);
    }

    /// Gives the cause of the last eviction, if there was one.
    fn evict_overdue(&mut self, scope: &mut Scope, step: &str, is_overdue: impl Fn(&Member) -> bool) -> Option<Cause> {
        let timeout_ms = self.rebalance_timeout_ms();
        let mut last = None;
        for id in self.select(is_overdue) {
            let cause = last.insert(Cause::overdue(&id, step, timeout_ms));
            self.remove(scope, &id, cause.clone());
        }
        last
    }

    /// The caller must then rebalance.
    pub(super) fn remove(&mut self, scope: &mut Scope, id: &Text, cause: Cause) {
        if let Some((id, mut member)) = self.take(id) {
            member.release(scope, ResponseError::UnknownMemberId);
            scope.report_lapse(&member.attendee(&id), &cause);
            scope.member_removed(&id, cause);
            if self.leader == Some(id) {
                self.leader = self.roster.members.keys().next().cloned();
            }
        }
    }

    fn select(&self, is_wanted: impl Fn(&Member) -> bool) -> Vec<Text> {
        self.roster.members.iter().filter(|(_, member)| is_wanted(member)).map(|(id, _)| id.clone()).collect()
    }

    /// The longest that any member asked for.
    fn rebalance_timeout_ms(&self) -> i32 {
        self.roster.members.values().map(|member| member.rebalance_timeout_ms).fold(0, i32::max)
    }
}
