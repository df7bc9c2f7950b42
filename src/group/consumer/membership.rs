//! Members come, change and go, and the group's epoch and targets follow.

use std::collections::{BTreeMap, BTreeSet};

use kafka_protocol::ResponseError;

use super::assignors::{Subscriber, assign};
use super::pattern::Pattern;
use super::{Consumers, JOIN_EPOCH, Member, member_tombstones, profile_size_bytes};
use crate::config::Assignor;
use crate::group::history::Cause;
use crate::group::limits::PATTERNS_MAX;
use crate::group::records::{Assignment, ConsumerChange, GroupEpoch, Profile, Progress, TargetEpoch};
use crate::group::scope::{Scope, Timer};
use crate::group::{Caller, Text};
use crate::protocol::ApiError;
use crate::security::Acls;

const TOPICS_CHANGED: &str = "subscribed topics changed";

/// A member as it will be, checked but not yet stored.
pub struct Update {
    pub id: Text,
    /// The static member whose place it takes.
    pub replaces: Option<Text>,
    pub profile: Profile,
    /// Whose rights its regular expression is matched with, if it has one.
    pub matcher: Option<Caller>,
}

impl Consumers {
    /// Checks the limits. Nothing can refuse an update that has passed.
    pub(super) fn check_update(&self, scope: &Scope, update: &Update) -> Result<(), ApiError> {
        let old_id = update.replaces.as_ref().unwrap_or(&update.id);
        let old = self.roster.members.get(old_id).map(|member| &member.profile);
        if old == Some(&update.profile) && *old_id == update.id {
            return Ok(());
        }
        if old.is_none() {
            self.check_vacancy(scope)?;
        }
        if let Some(pattern) = update.profile.pattern.as_ref().filter(|pattern| !self.matches.contains_key(*pattern)) {
            Pattern::compile(pattern)?;
            if self.matches.len() >= PATTERNS_MAX {
                let message = format!("one group may subscribe with {PATTERNS_MAX} different regular expressions");
                return Err(ApiError::new(ResponseError::InvalidRegularExpression, message));
            }
        }
        // What a new subscription will be assigned is not known yet, so any room will do, but none will not.
        scope.check_room(old.is_none_or(|old| !subscribes_alike(old, &update.profile)).into())?;
        let old_bytes = old.map_or(0, |old| profile_size_bytes(old_id, old));
        scope.check_member_room(self.counts.profiles_bytes, old_bytes, profile_size_bytes(&update.id, &update.profile))
    }

    pub(super) fn check_vacancy(&self, scope: &Scope) -> Result<(), ApiError> {
        if self.roster.members.len() < scope.config.consumer_max_size {
            return Ok(());
        }
        let message = format!("the group is full: group.consumer.max.size is {}", scope.config.consumer_max_size);
        Err(ApiError::new(ResponseError::GroupMaxSizeReached, message))
    }

    /// Stores the update and whatever follows from it. Tells whether the member's subscription changed.
    pub(super) fn update(&mut self, scope: &mut Scope, update: Update) -> bool {
        let Update { id, replaces, profile, matcher } = update;
        if let Some(old_id) = replaces {
            let old = self.roster.members[&old_id].clone();
            self.remove(scope, &old_id, Cause::by(&old_id, "a new member took over its group.instance.id"));
            let assignment = Assignment { epoch: JOIN_EPOCH, previous_epoch: JOIN_EPOCH, ..old.assignment };
            self.store_member(scope, &id, Member { assignment, ..old });
        }
        let old = self.roster.members.get(&id).map(|member| &member.profile);
        let trigger = match old {
            // A member that reads nothing and asks for no assignor changes nobody's share.
            None if subscribes_alike(&Profile::default(), &profile) && profile.assignor.is_none() => None,
            None => Some("joined"),
            Some(old) if !subscribes_alike(old, &profile) => Some("changed its subscription"),
            Some(old) if old.assignor != profile.assignor => Some("asked for another assignor"),
            Some(_) => None,
        };
        if old != Some(&profile) {
            self.store(scope, ConsumerChange::Profile(id.clone(), Some(Box::new(profile))));
        }
        let is_rematched = matcher.is_some_and(|caller| self.match_pattern(scope, &id, &caller));
        let cause = trigger.map(|what| Cause::by(&id, what));
        self.advance_epoch(scope, cause.or_else(|| is_rematched.then(|| Cause::of_group(TOPICS_CHANGED))));
        self.assign_if_due(scope);
        trigger.is_some()
    }

    pub(super) fn store_member(&mut self, scope: &mut Scope, id: &Text, member: Member) {
        self.store(scope, ConsumerChange::Profile(id.clone(), Some(Box::new(member.profile))));
        self.store(scope, ConsumerChange::Target(id.clone(), Some(member.target)));
        self.store(scope, ConsumerChange::Assignment(id.clone(), Some(member.assignment)));
    }

    /// The caller must then advance the epoch, or turn the group into a classic one.
    pub fn remove(&mut self, scope: &mut Scope, id: &Text, cause: Cause) {
        if let Some(member) = self.roster.members.get(id) {
            scope.report_lapse(&member.attendee(id), &cause);
        }
        member_tombstones(id).into_iter().for_each(|tombstone| self.store(scope, tombstone));
        scope.member_removed(id, cause);
    }

    /// Raises the group epoch if there is a `cause`, or if the subscribed topics have changed.
    pub fn advance_epoch(&mut self, scope: &mut Scope, cause: Option<Cause>) {
        let is_stale = self.topics_version != Some(scope.topics_version);
        if cause.is_none() && !is_stale {
            return;
        }
        self.topics_version = Some(scope.topics_version);
        self.forget_unused_patterns(scope);
        let topics_hash = self.topics_hash(scope);
        let are_topics_changed = topics_hash != self.group_epoch.topics_hash;
        let Some(cause) = cause.or_else(|| are_topics_changed.then(|| Cause::of_group(TOPICS_CHANGED))) else {
            return;
        };
        let epoch = self.group_epoch.epoch.checked_add(1).unwrap_or(super::FIRST_EPOCH);
        self.store(scope, ConsumerChange::GroupEpoch(Some(GroupEpoch { epoch, topics_hash })));
        scope.rebalance_started(cause);
        if self.is_empty() {
            self.store(scope, ConsumerChange::TargetEpoch(Some(TargetEpoch { epoch, timestamp_ms: 0 })));
            scope.rebalance_finished(epoch, 0);
        }
    }

    /// Matches a member's pattern among the topics that it may describe, if those may have changed, and tells whether
    /// they did. As on Apache, members with the same pattern share the matches.
    fn match_pattern(&mut self, scope: &mut Scope, id: &Text, caller: &Caller) -> bool {
        let Some(pattern) = self.roster.members[id].profile.pattern.clone() else { return false };
        let acls = caller.rights.as_ref().map(|rights| &rights.acls);
        let is_current = |(version, known): &(u64, Option<Acls>)| {
            *version == scope.topics_version && known.as_ref().zip(acls).is_none_or(|(known, acls)| known.is_same(acls))
        };
        if scope.is_full || self.matched_by.get(&pattern).is_some_and(is_current) {
            return false;
        }
        self.matched_by.insert(pattern.clone(), (scope.topics_version, acls.cloned()));
        let mut topics = Pattern::compile(&pattern).map(|compiled| compiled.select(scope.topics)).unwrap_or_default();
        topics.retain(|topic| caller.may_describe(topic));
        let is_changed = self.matches.get(&pattern) != Some(&topics);
        if is_changed {
            self.store(scope, ConsumerChange::pattern(pattern, topics, scope.now.wall_ms));
        }
        is_changed
    }

    fn forget_unused_patterns(&mut self, scope: &mut Scope) {
        let unused = self.matches.keys().filter(|pattern| self.counts.patterns.get(pattern) == 0);
        for pattern in Vec::from_iter(unused.cloned()) {
            self.matched_by.remove(&pattern);
            self.store(scope, ConsumerChange::Pattern(pattern, None));
        }
    }

    /// FNV-1a over the ids and sizes of the subscribed topics, or 0 for none. It is stored, so it must never change.
    pub(super) fn topics_hash(&self, scope: &Scope) -> i64 {
        const BASIS: u64 = 0xcbf2_9ce4_8422_2325;
        let topics = self.subscribed_topics().into_iter().filter_map(|name| scope.topics.find(&name));
        let bytes = topics.flat_map(|(id, count)| id.0.into_bytes().into_iter().chain(count.to_be_bytes()));
        (bytes.fold(BASIS, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)) ^ BASIS) as i64
    }

    /// The assignor that most members asked for, or else the broker's first.
    pub(super) fn assignor(&self, scope: &Scope) -> Assignor {
        let (offered, wanted) = (&scope.config.consumer_assignors, self.counts.assignors.most_common());
        let chosen = offered.iter().find(|assignor| wanted.is_some_and(|name| assignor.name() == &**name));
        chosen.or(offered.first()).copied().unwrap_or(Assignor::Uniform)
    }

    /// Computes new targets. The interval lets one run of the assignor serve a whole burst of joins.
    pub(super) fn assign_if_due(&mut self, scope: &mut Scope) {
        let last = self.target_epoch;
        let waited_ms = scope.now.wall_ms.saturating_sub(last.timestamp_ms);
        let is_too_soon = (0..scope.config.consumer_assignment_interval_ms.into()).contains(&waited_ms);
        if last.epoch == self.group_epoch.epoch || (is_too_soon && last.timestamp_ms != 0) {
            return;
        }
        let found: BTreeMap<_, _> = self
            .subscribed_topics()
            .into_iter()
            .filter_map(|name| Some((name.clone(), scope.topics.find(&name)?)))
            .collect();
        let partitions = found.values().map(|(_, count)| *count as usize).sum::<usize>();
        let held = || self.roster.members.values().map(|member| member.target.len()).sum();
        if scope.is_full && partitions > self.assigned_partitions.max(held()) {
            return;
        }
        self.assigned_partitions = partitions;
        // Static members go by instance id, so that their ranges stay put when they restart.
        let mut members: Vec<_> = self.roster.members.iter().collect();
        members.sort_by_key(|(_, member)| (member.profile.instance.is_none(), &member.profile.instance));
        let subscribers = members.iter().map(|(_, member)| Subscriber {
            topics: self
                .topics_of(&member.profile)
                .filter_map(|name| Some(found.get(name)?.0))
                .collect::<BTreeSet<_>>(),
            previous: &member.target,
        });
        let targets =
            assign(self.assignor(scope), &found.values().copied().collect(), &subscribers.collect::<Vec<_>>());
        let changed = members.into_iter().zip(targets).filter(|((_, member), target)| member.target != *target);
        let changes: Vec<_> =
            changed.map(|((id, _), target)| ConsumerChange::Target(id.clone(), Some(target))).collect();
        changes.into_iter().for_each(|change| self.store(scope, change));
        let next = TargetEpoch { epoch: self.group_epoch.epoch, timestamp_ms: scope.now.wall_ms };
        self.store(scope, ConsumerChange::TargetEpoch(Some(next)));
    }

    /// Gives every member a whole session in which to find this coordinator, and time to finish revoking.
    pub fn start_timers(&self, scope: &mut Scope) {
        for (id, member) in &self.roster.members {
            self.renew_session(scope, id);
            if member.assignment.progress == Progress::Revoking {
                scope.start(Timer::Step(id.clone()), member.profile.rebalance_timeout_ms);
            }
        }
    }

    /// Renews the session of a member that has sent a heartbeat.
    pub(super) fn hear(&self, scope: &mut Scope, id: &Text) {
        let member = &self.roster.members[id];
        let (_, timeout_ms) = session_timeout(scope, &member.profile);
        scope.heard(id, member.assignment.epoch, timeout_ms);
        scope.start(Timer::Session(id.clone()), timeout_ms);
    }

    pub(super) fn renew_session(&self, scope: &mut Scope, id: &Text) {
        let (_, timeout_ms) = session_timeout(scope, &self.roster.members[id].profile);
        scope.start(Timer::Session(id.clone()), timeout_ms);
    }

    /// Evicts the member whose timer fell due `late_ms` ago, and gives the cause. See [`Self::remove`].
    pub fn expire(&mut self, scope: &mut Scope, timer: Timer, late_ms: u64) -> Option<Cause> {
        let (Timer::Session(id) | Timer::Step(id)) = &timer else { return None };
        let profile = &self.roster.members.get(id)?.profile;
        let cause = if matches!(timer, Timer::Session(_)) {
            let (setting, timeout_ms) = session_timeout(scope, profile);
            Cause::silence(id, setting, timeout_ms, late_ms)
        } else {
            let step = if profile.classic.is_some() { "rejoin and sync" } else { "give up its revoked partitions" };
            Cause::overdue(id, step, profile.rebalance_timeout_ms)
        };
        self.remove(scope, id, cause.clone());
        Some(cause)
    }
}

fn subscribes_alike(one: &Profile, other: &Profile) -> bool {
    one.topics == other.topics && one.pattern == other.pattern
}

/// The setting that bounds a member's silence, and its value.
fn session_timeout(scope: &Scope, profile: &Profile) -> (&'static str, i32) {
    match &profile.classic {
        Some(classic) => ("session.timeout.ms", classic.session_timeout_ms),
        None => ("group.consumer.session.timeout.ms", scope.config.consumer_session_timeout_ms),
    }
}
