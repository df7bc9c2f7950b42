//! What the rules of one group may see and do during one step.

use kafka_protocol::ResponseError;
use uuid::Uuid;

use super::deadlines::Deadlines;
use super::history::{Cause, Event, EventKind, History};
use super::limits::MEMBERS_MAX_BYTES;
use super::records::Change;
use super::signs::{Attendee, Lapse, Pulse};
use super::{Effects, Record, Response, Text, Token, Topics};
use crate::config::GroupConfig;
use crate::protocol::ApiError;
use crate::types::Now;

/// What a group waits for. A member's timers carry its stored id, never a slice of a request.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Timer {
    /// A classic group waits for its members to join, or to sync.
    Phase,
    /// A member, or an id that was handed out, must be heard from.
    Session(Text),
    /// A member of a consumer group must take its next step in a rebalance.
    Step(Text),
}

pub struct Scope<'a> {
    pub group: &'a Text,
    pub now: Now,
    pub config: &'a GroupConfig,
    pub topics: &'a dyn Topics,
    /// Changes whenever `topics` may have.
    pub topics_version: u64,
    pub room_bytes: usize,
    /// Whether even the room for assignments is spent. Those that would grow then wait.
    pub is_full: bool,
    pub timers: &'a mut Deadlines<Timer>,
    pub history: &'a mut History,
    pub random: &'a mut fastrand::Rng,
    pub effects: &'a mut Effects,
}

impl Scope<'_> {
    /// Queues a change that the caller has just applied.
    pub fn append(&mut self, change: Change) {
        self.effects.records.push(Record { group: self.group.clone(), change, transaction: None });
    }

    pub fn reply(&mut self, token: Token, response: Response) {
        self.effects.replies.push((token, Ok(response)));
    }

    /// Refuses a parked request, if there is one.
    pub fn refuse(&mut self, token: Option<Token>, error: ResponseError) {
        self.effects.replies.extend(token.map(|token| (token, Err(error.into()))));
    }

    pub fn start(&mut self, timer: Timer, delay_ms: i32) {
        self.timers.set(&timer, self.now.monotonic_ms + delay_ms.max(0) as u64);
    }

    pub fn random_uuid(&mut self) -> Uuid {
        uuid::Builder::from_random_bytes(self.random.u128(..).to_be_bytes()).into_uuid()
    }

    /// Checks that the coordinator may grow. Clients retry after this error, and room returns as groups expire.
    pub fn check_room(&self, growth_bytes: usize) -> Result<(), ApiError> {
        if growth_bytes <= self.room_bytes {
            return Ok(());
        }
        let message = "groups and offsets fill ringway.group.memory.bytes; delete unused groups, or raise it";
        Err(ApiError::new(ResponseError::CoordinatorNotAvailable, message))
    }

    /// Checks that members who hold `held_bytes` may go from `old_bytes` to `new_bytes` for some of it.
    pub fn check_member_room(&self, held_bytes: usize, old_bytes: usize, new_bytes: usize) -> Result<(), ApiError> {
        let growth_bytes = new_bytes.saturating_sub(old_bytes);
        if growth_bytes > 0 && held_bytes + growth_bytes > MEMBERS_MAX_BYTES {
            let message = format!("the members of one group may hold {MEMBERS_MAX_BYTES} bytes of metadata");
            return Err(ApiError::new(ResponseError::GroupMaxSizeReached, message));
        }
        self.check_room(growth_bytes)
    }

    /// Notes what disturbed the group, unless it is rebalancing already.
    pub fn rebalance_started(&mut self, cause: Cause) {
        self.history.rebalance.get_or_insert((cause, self.now.monotonic_ms));
    }

    pub fn rebalance_finished(&mut self, generation: i32, members: usize) {
        if let Some((cause, started_ms)) = self.history.rebalance.take() {
            let duration_ms = self.now.monotonic_ms - started_ms;
            self.note(EventKind::Rebalanced { generation, members, duration_ms }, cause);
        }
    }

    /// Notes a heartbeat. `member` must be the stored id.
    pub fn heard(&mut self, member: &Text, generation: i32, timeout_ms: i32) {
        let now_ms = self.now.monotonic_ms;
        match self.history.pulses.get_mut(member) {
            Some(pulse) => pulse.beat(now_ms, generation, timeout_ms),
            None => drop(self.history.pulses.insert(member.clone(), Pulse::new(now_ms, generation))),
        }
    }

    /// Reports a member that is about to be removed, if `cause` is a deadline that it missed.
    pub(super) fn report_lapse(&mut self, member: &Attendee, cause: &Cause) {
        // Its first heartbeat comes a little after it joins. One that has only just come cannot have been slow to poll.
        let has_stayed =
            |pulse: &Pulse| self.now.monotonic_ms - pulse.first_ms >= member.poll_interval_ms.max(0) as u64 / 2;
        let is_credible =
            |lapse: &Lapse| *lapse != Lapse::Unexplained || self.history.pulses.get(member.id).is_some_and(has_stayed);
        if let Some(lapse) = cause.lapse.filter(is_credible) {
            self.effects.evictions.push(member.evicted(self.group, self.now.wall_ms, lapse));
        }
    }

    /// Stops a member's timers, and notes why it is gone.
    pub fn member_removed(&mut self, member: &Text, cause: Cause) {
        self.stop_timers(member);
        self.history.pulses.remove(member);
        self.note(EventKind::Removed, cause);
    }

    pub fn stop_timers(&mut self, member: &Text) {
        self.timers.cancel(&Timer::Session(member.clone()));
        self.timers.cancel(&Timer::Step(member.clone()));
    }

    fn note(&mut self, kind: EventKind, cause: Cause) {
        let event = Event { wall_ms: self.now.wall_ms, kind, cause };
        self.history.push(event.clone());
        self.effects.events.push((self.group.clone(), event));
    }
}
