//! All the groups of one offsets partition: finds a request's group, and keeps their timers and their size.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::sync::Arc;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::ListGroupsRequest;
use kafka_protocol::messages::list_groups_response::ListedGroup;

use super::deadlines::Deadlines;
use super::history::History;
use super::limits::{GROUP_CHARGE_BYTES, GROUPS_PER_STEP, MEMBERS_SPARE, NEW_GROUPS_SPARE};
use super::offsets::charge_bytes;
use super::pending::Key;
use super::records::Change;
use super::scope::{Scope, Timer};
use super::state::State;
use super::{Caller, Event, Eviction, Record, Request, Response, Signs, Standing, Step, Text, Token, Topics, keep};
use crate::config::GroupConfig;
use crate::protocol::ApiError;
use crate::record::Outcome;
use crate::types::ProducerId;

#[derive(Default)]
struct Group {
    id: Text,
    state: State,
    timers: Deadlines<Timer>,
    history: History,
}

impl Group {
    fn size_bytes(&self) -> usize {
        match self.state.exists() {
            true => GROUP_CHARGE_BYTES + self.id.len() + self.state.size_bytes() + self.history.size_bytes(),
            false => 0,
        }
    }
}

/// A walk over all groups, a slice in each step, that deletes the offsets of deleted topics.
struct Sweep {
    next: Bound<Text>,
    applies_retention: bool,
}

/// Only the shard that owns the partition touches it.
pub struct Coordinator {
    config: Arc<GroupConfig>,
    groups: BTreeMap<Text, Box<Group>>,
    /// When each group's earliest timer is due.
    wakeups: Deadlines<Text>,
    /// The groups and partitions for which each open transaction has committed offsets.
    transactions: BTreeMap<ProducerId, BTreeSet<(Text, Key)>>,
    sweep: Option<Sweep>,
    retention_due_ms: u64,
    topics_version: u64,
    size_bytes: usize,
    random: fastrand::Rng,
}

impl Coordinator {
    /// Member ids are drawn from `seed`, so it must differ from one load to the next.
    pub fn new(config: Arc<GroupConfig>, seed: u64) -> Self {
        Self {
            config,
            groups: BTreeMap::new(),
            wakeups: Deadlines::default(),
            transactions: BTreeMap::new(),
            sweep: None,
            retention_due_ms: u64::MAX,
            topics_version: 0,
            size_bytes: 0,
            random: fastrand::Rng::with_seed(seed),
        }
    }

    pub fn set_config(&mut self, config: &Arc<GroupConfig>) {
        if !Arc::ptr_eq(&self.config, config) {
            self.config = config.clone();
        }
    }

    /// Applies a record of the log. All of them come before [`Self::start`].
    pub fn load(&mut self, record: &Record) {
        self.note_transaction(record);
        self.change(&record.group, |state| match (&record.change, record.transaction) {
            (Change::Offset { topic, partition, value: Some(value) }, Some((producer, _))) => {
                state.offsets.pending.add(&(topic.clone(), *partition), producer, value.clone());
            }
            (change, _) => state.apply(&record.group, change),
        });
    }

    /// Applies a marker of the log, live or on load.
    pub fn end_transaction(&mut self, producer: ProducerId, outcome: Outcome) {
        for (group, key) in self.transactions.remove(&producer).unwrap_or_default() {
            self.size_bytes -= charge_bytes(&group, &key.0, "");
            self.change(&group, |state| state.end_transaction(&group, &key, producer, outcome));
        }
    }

    fn note_transaction(&mut self, Record { group, change, transaction }: &Record) {
        if let (Some((producer, _)), Change::Offset { topic, partition, .. }) = (transaction, change)
            && self.transactions.entry(*producer).or_default().insert((group.clone(), (topic.clone(), *partition)))
        {
            self.size_bytes += charge_bytes(group, topic, "");
        }
    }

    /// Changes what is stored of a group, and keeps the group only if it then exists.
    fn change(&mut self, id: &Text, apply: impl FnOnce(&mut State)) {
        let group =
            self.groups.entry(id.clone()).or_insert_with(|| Box::new(Group { id: id.clone(), ..Group::default() }));
        self.size_bytes -= group.size_bytes();
        apply(&mut group.state);
        self.size_bytes += group.size_bytes();
        if !group.state.exists() {
            self.groups.remove(id);
            self.wakeups.cancel(id);
        }
    }

    /// Starts the sessions of the loaded members.
    pub fn start(&mut self, step: &mut Step) {
        for id in self.groups.keys().cloned().collect::<Vec<_>>() {
            self.visit(step, &id, |state, scope| state.start_timers(scope));
        }
        self.retention_due_ms = step.now.monotonic_ms.saturating_add(self.config.offsets_retention_check_interval_ms);
        self.on_topics_changed(true);
    }

    pub fn handle(&mut self, step: &mut Step, token: Token, caller: &Caller, request: Request) {
        let needs_name = matches!(
            request,
            Request::Join(_)
                | Request::Sync(_)
                | Request::Heartbeat(_)
                | Request::Leave { .. }
                | Request::DeleteOffsets { .. }
                | Request::DescribeConsumers(_)
        );
        let earlier_records = step.effects.records.len();
        let outcome = match (request.group().cloned(), request) {
            (_, Request::ConsumerHeartbeat(_) | Request::DescribeConsumers(_))
                if !self.config.serves_consumer_protocol =>
            {
                let message = "group.coordinator.rebalance.protocols does not list consumer";
                Err(ApiError::new(ResponseError::UnsupportedVersion, message))
            }
            (Some(id), _) if id.is_empty() && needs_name => Err(ResponseError::InvalidGroupId.into()),
            (_, Request::List(filters)) => Ok(Some(Response::List(self.list(&filters)))),
            (id, request) => {
                self.visit(step, &id.unwrap_or_default(), |state, scope| state.handle(scope, token, caller, request))
            }
        };
        step.effects.records[earlier_records..].iter().for_each(|record| self.note_transaction(record));
        step.effects.replies.extend(outcome.transpose().map(|reply| (token, reply)));
    }

    /// Each consumer group looks at its topics again when it next hears from a member.
    pub fn on_topics_changed(&mut self, any_deleted: bool) {
        self.topics_version += 1;
        if any_deleted {
            let applies_retention = self.sweep.as_ref().is_some_and(|sweep| sweep.applies_retention);
            self.sweep = Some(Sweep { next: Bound::Unbounded, applies_retention });
        }
    }

    /// When [`Self::tick`] is next needed, on the monotonic clock. It is in the past while work is left over.
    pub fn next_deadline(&self) -> u64 {
        if self.sweep.is_some() { 0 } else { self.wakeups.next().unwrap_or(u64::MAX).min(self.retention_due_ms) }
    }

    /// Does a bounded part of what is due.
    pub fn tick(&mut self, step: &mut Step) {
        let now_ms = step.now.monotonic_ms;
        for _ in 0..GROUPS_PER_STEP {
            let Some((id, _)) = self.wakeups.pop_due(now_ms) else { break };
            self.visit(step, &id, |state, scope| {
                while let Some((timer, due_ms)) = scope.timers.pop_due(now_ms) {
                    state.expire(scope, timer, now_ms - due_ms);
                }
            });
        }
        if self.sweep.is_none() && self.retention_due_ms <= now_ms {
            self.retention_due_ms = now_ms.saturating_add(self.config.offsets_retention_check_interval_ms);
            self.sweep = Some(Sweep { next: Bound::Unbounded, applies_retention: true });
        }
        let Some(Sweep { next, applies_retention }) = self.sweep.take() else { return };
        let slice = self.groups.range((next, Bound::Unbounded)).take(GROUPS_PER_STEP);
        let ids: Vec<_> = slice.map(|(id, _)| id.clone()).collect();
        for id in &ids {
            self.visit(step, id, |state, scope| {
                state.delete_orphaned_offsets(scope);
                if applies_retention {
                    state.apply_retention(scope);
                }
            });
        }
        self.sweep =
            ids.get(GROUPS_PER_STEP - 1).map(|id| Sweep { next: Bound::Excluded(id.clone()), applies_retention });
    }

    /// What the groups are charged against the memory budget.
    pub fn size_bytes(&self) -> usize {
        self.size_bytes
    }

    /// The id of the group that follows `after`, and its standing if that fits in `room_bytes`.
    pub fn next_standing(&self, after: Option<&Text>, room_bytes: &mut usize) -> Option<(Text, Option<Standing>)> {
        let Group { id, state, .. } = self.group_after(after)?;
        Some((id.clone(), Standing::of(id, state, room_bytes)))
    }

    /// A group's latest rebalances and removals, oldest first.
    pub fn history(&self, group: &Text) -> impl Iterator<Item = &Event> {
        self.groups.get(group).into_iter().flat_map(|group| group.history.events())
    }

    pub fn has_group(&self, group: &Text) -> bool {
        self.groups.contains_key(group)
    }

    /// The group that follows `last` in the order of ids, and what is amiss in it.
    pub fn signs_after(&self, last: Option<&Text>, topics: &dyn Topics) -> Option<(Text, Option<Signs>)> {
        let Group { id, state, history, .. } = self.group_after(last)?;
        Some((id.clone(), state.signs(id, history, topics)))
    }

    /// Whether the evicted client is back with a longer timeout.
    pub fn has_remedied(&self, eviction: &Eviction) -> bool {
        self.groups.get(&keep(&eviction.group)).is_some_and(|group| group.state.has_remedied(eviction))
    }

    #[cfg(test)]
    pub(super) fn states(&self) -> impl Iterator<Item = (&Text, &State)> {
        self.groups.iter().map(|(id, group)| (id, &group.state))
    }

    fn group_after(&self, last: Option<&Text>) -> Option<&Group> {
        let start = last.map_or(Bound::Unbounded, Bound::Excluded);
        self.groups.range::<Text, _>((start, Bound::Unbounded)).next().map(|(_, group)| &**group)
    }

    fn list(&self, filters: &ListGroupsRequest) -> Vec<ListedGroup> {
        // There are few states and types, so each filter is searched once for each, however many groups there are.
        let mut verdicts = BTreeMap::new();
        let passes = |filter: &[Text], value: &Text| {
            filter.is_empty() || filter.iter().any(|wanted| wanted.trim().eq_ignore_ascii_case(value))
        };
        let is_wanted = |group: &ListedGroup| {
            *verdicts.entry((group.group_state.clone(), group.group_type.clone())).or_insert_with(|| {
                passes(&filters.states_filter, &group.group_state) && passes(&filters.types_filter, &group.group_type)
            })
        };
        self.groups.iter().map(|(id, group)| group.state.listed(id)).filter(is_wanted).collect()
    }

    /// Runs `rule` on a group, a blank one if there is none, and keeps the group only if it then exists.
    fn visit<T>(&mut self, step: &mut Step, id: &Text, rule: impl FnOnce(&mut State, &mut Scope) -> T) -> T {
        let mut blank = None;
        let (group, spared_bytes) = match self.groups.get_mut(id) {
            Some(group) => (group, self.config.memory_bytes / MEMBERS_SPARE),
            None => (
                blank.insert(Box::new(Group { id: keep(id), ..Group::default() })),
                self.config.memory_bytes / NEW_GROUPS_SPARE + GROUP_CHARGE_BYTES + id.len(),
            ),
        };
        self.size_bytes -= group.size_bytes();
        let wakeup_ms = group.timers.next();
        let mut scope = Scope {
            group: &group.id,
            now: step.now,
            config: &self.config,
            topics: step.topics,
            topics_version: self.topics_version,
            room_bytes: step.room_bytes.saturating_sub(spared_bytes),
            is_full: step.room_bytes == 0,
            timers: &mut group.timers,
            history: &mut group.history,
            random: &mut self.random,
            effects: step.effects,
        };
        let outcome = rule(&mut group.state, &mut scope);
        self.size_bytes += group.size_bytes();

        let exists = group.state.exists();
        match group.timers.next().filter(|_| exists) {
            // A wake-up that is in the past may just have been taken off the queue.
            Some(due_ms) if Some(due_ms) == wakeup_ms && due_ms > step.now.monotonic_ms => {}
            Some(due_ms) => self.wakeups.set(&group.id, due_ms),
            None => self.wakeups.cancel(id),
        }
        match blank {
            Some(group) if exists => drop(self.groups.insert(group.id.clone(), group)),
            None if !exists => drop(self.groups.remove(id)),
            _ => {}
        }
        outcome
    }
}
