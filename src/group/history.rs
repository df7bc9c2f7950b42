//! Why a group rebalanced and why it lost members, in words for the operator.
//!
//! It is kept in memory only. An event is one line, whatever a client put in its id or its reason.

use std::collections::{BTreeMap, VecDeque};
use std::fmt;

use super::Text;
use super::limits::{HISTORY_MAX_EVENTS, NAME_CHARGE_BYTES, QUOTE_MAX_BYTES};
use super::signs::{Lapse, Pulse};

/// What a member did, or what happened to it or to the group.
#[derive(Clone, Debug, PartialEq)]
pub struct Cause {
    pub member: Option<String>,
    pub what: String,
    /// The deadline that the member missed, or may have.
    pub lapse: Option<Lapse>,
}

impl Cause {
    pub fn by(member: &str, what: impl Into<String>) -> Self {
        Self { member: Some(quote(member)), what: what.into(), lapse: None }
    }

    pub fn of_group(what: &str) -> Self {
        Self { member: None, what: what.into(), lapse: None }
    }

    /// Adds the reason that the client gave, if it gave one.
    pub fn with_reason(mut self, reason: Option<&str>) -> Self {
        if let Some(reason) = reason.filter(|reason| !reason.is_empty()) {
            self.what = format!("{} (its reason: {})", self.what, quote(reason));
        }
        self
    }

    /// A member that left of its own accord. Java's consumer says so when it was not polled in time.
    pub fn left(member: &str, reason: Option<&str>) -> Self {
        let lapse = match reason.unwrap_or_default() {
            "" => Some(Lapse::Unexplained),
            reason => ["poll timeout", "max.poll"].iter().any(|sign| reason.contains(sign)).then_some(Lapse::Resigned),
        };
        Self { lapse, ..Self::by(member, "left").with_reason(reason) }
    }

    /// A session that ran out `late_ms` ago.
    pub fn silence(member: &str, setting: &str, timeout_ms: i32, late_ms: u64) -> Self {
        let timeout = Seconds(timeout_ms.max(0) as u64);
        let silence = Seconds(timeout.0 + late_ms);
        let lapse =
            Lapse::Silence { timeout_ms, silent_ms: silence.0, is_brokers_setting: setting.starts_with("group.") };
        Self { lapse: Some(lapse), ..Self::by(member, format!("no heartbeat for {silence}; {setting} is {timeout}")) }
    }

    /// A step of a rebalance that a member did not take in time.
    pub fn overdue(member: &str, step: &str, timeout_ms: i32) -> Self {
        let timeout = Seconds(timeout_ms.max(0) as u64);
        let what = format!("did not {step} within max.poll.interval.ms, {timeout}");
        Self { lapse: Some(Lapse::Overdue), ..Self::by(member, what) }
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.member {
            Some(member) => write!(formatter, "member {member}: {}", self.what),
            None => formatter.write_str(&self.what),
        }
    }
}

fn quote(text: &str) -> String {
    // Rust spells out by number what is not printable, such as the marks that reorder text.
    let is_unprintable = |character: char| character.is_control() || character.escape_debug().len() > 2;
    text[..text.floor_char_boundary(QUOTE_MAX_BYTES)].replace(is_unprintable, " ")
}

struct Seconds(u64);

impl fmt::Display for Seconds {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} s", self.0 as f64 / 1000.0)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Event {
    pub wall_ms: i64,
    pub kind: EventKind,
    pub cause: Cause,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum EventKind {
    /// The group is stable or empty again. The cause is what first disturbed it.
    Rebalanced { generation: i32, members: usize, duration_ms: u64 },
    /// A member left or was evicted.
    Removed,
}

impl Event {
    fn size_bytes(&self) -> usize {
        NAME_CHARGE_BYTES + self.cause.what.len() + self.cause.member.as_ref().map_or(0, String::len)
    }
}

impl fmt::Display for Event {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.kind {
            EventKind::Rebalanced { generation, members, duration_ms } => write!(
                formatter,
                "rebalanced in {} to generation {generation} with {members} member{}; trigger: {}",
                Seconds(duration_ms),
                if members == 1 { "" } else { "s" },
                self.cause
            ),
            EventKind::Removed => write!(formatter, "removed {}", self.cause),
        }
    }
}

#[derive(Default)]
pub struct History {
    events: VecDeque<Event>,
    size_bytes: usize,
    /// The trigger and the start of the rebalance that is under way.
    pub rebalance: Option<(Cause, u64)>,
    /// At most one for each member, whose charge covers it.
    pub(super) pulses: BTreeMap<Text, Pulse>,
}

impl History {
    pub fn push(&mut self, event: Event) {
        if self.events.len() == HISTORY_MAX_EVENTS {
            self.size_bytes -= self.events.pop_front().map_or(0, |oldest| oldest.size_bytes());
        }
        self.size_bytes += event.size_bytes();
        self.events.push_back(event);
    }

    pub fn events(&self) -> impl Iterator<Item = &Event> {
        self.events.iter()
    }

    pub fn size_bytes(&self) -> usize {
        self.size_bytes
    }
}
