//! What the doctor learns from a coordinator: who was evicted and why, who is close to it, and who has nothing to do.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::history::History;
use super::limits::QUOTE_MAX_BYTES;
use super::state::{Members, State};
use super::{Text, Topics};

/// A heartbeat is slow if it comes after more than half of the session. This many in a row are a habit.
const SLOW_BEATS_MIN: u8 = 2;

/// Which of its deadlines a member missed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Lapse {
    /// Its session ran out. Under the consumer protocol, the broker sets how long that lasts.
    Silence { timeout_ms: i32, silent_ms: u64, is_brokers_setting: bool },
    /// It did not take a step of a rebalance in time.
    Overdue,
    /// It left, and said that it was not polled in time.
    Resigned,
    /// It left and gave no reason, which is also what librdkafka does when it is not polled in time.
    Unexplained,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Eviction {
    pub group: String,
    pub member: String,
    pub client_id: String,
    pub host: String,
    pub wall_ms: i64,
    pub lapse: Lapse,
    /// Its `max.poll.interval.ms`.
    pub poll_interval_ms: i32,
}

/// What is amiss in one group now.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Signs {
    pub group: String,
    pub idle: Option<IdleMembers>,
    pub slow_heart: Option<SlowHeart>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct IdleMembers {
    pub members: usize,
    pub idle: usize,
    /// Of all the topics that the group reads.
    pub partitions: usize,
    /// The topic with most partitions, and their number.
    pub widest: (String, usize),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SlowHeart {
    pub member: String,
    pub client_id: String,
    pub host: String,
    pub interval_ms: u64,
    pub timeout_ms: i32,
}

/// A member of either protocol.
pub(super) struct Attendee<'a> {
    pub id: &'a Text,
    pub client_id: &'a str,
    pub host: &'a str,
    /// `None` if the broker sets it.
    pub session_timeout_ms: Option<i32>,
    pub poll_interval_ms: i32,
}

/// The heartbeats of one member, on the monotonic clock.
#[derive(Clone, Copy)]
pub(super) struct Pulse {
    pub first_ms: u64,
    last_ms: u64,
    generation: i32,
    interval_ms: u64,
    slow_beats: u8,
}

impl Pulse {
    pub fn new(now_ms: u64, generation: i32) -> Self {
        Self { first_ms: now_ms, last_ms: now_ms, generation, interval_ms: 0, slow_beats: 0 }
    }

    /// A member sends none while it rejoins, so only those of one generation are compared.
    pub fn beat(&mut self, now_ms: u64, generation: i32, timeout_ms: i32) {
        if generation == self.generation {
            self.interval_ms = now_ms - self.last_ms;
            let is_slow = self.interval_ms > timeout_ms.max(0) as u64 / 2;
            self.slow_beats = if is_slow { self.slow_beats.saturating_add(1) } else { 0 };
        }
        (self.last_ms, self.generation) = (now_ms, generation);
    }
}

/// A copy of as much of a client's text as is worth keeping.
pub fn excerpt(text: &str) -> String {
    text[..text.floor_char_boundary(QUOTE_MAX_BYTES)].to_owned()
}

impl Attendee<'_> {
    pub fn evicted(&self, group: &str, wall_ms: i64, lapse: Lapse) -> Eviction {
        let (group, member, client_id) = (excerpt(group), excerpt(self.id), excerpt(self.client_id));
        Eviction {
            group,
            member,
            client_id,
            host: self.host(),
            wall_ms,
            lapse,
            poll_interval_ms: self.poll_interval_ms,
        }
    }

    /// Without the slash that Java's tools expect.
    fn host(&self) -> String {
        excerpt(self.host.trim_start_matches('/'))
    }
}

impl State {
    fn attendees(&self) -> Box<dyn Iterator<Item = Attendee<'_>> + '_> {
        match &self.members {
            Members::Classic(group) => Box::new(group.roster.members.iter().map(|(id, member)| member.attendee(id))),
            Members::Consumers(group) => Box::new(group.attendees()),
        }
    }

    pub(super) fn signs(&self, id: &str, history: &History, topics: &dyn Topics) -> Option<Signs> {
        let slow_heart = self.attendees().find_map(|member| {
            let pulse = history.pulses.get(member.id).filter(|pulse| pulse.slow_beats >= SLOW_BEATS_MIN)?;
            Some(SlowHeart {
                timeout_ms: member.session_timeout_ms?,
                interval_ms: pulse.interval_ms,
                member: excerpt(member.id),
                client_id: excerpt(member.client_id),
                host: member.host(),
            })
        });
        let idle = self.idle_members(topics);
        (slow_heart.is_some() || idle.is_some()).then(|| Signs { group: excerpt(id), idle, slow_heart })
    }

    fn idle_members(&self, topics: &dyn Topics) -> Option<IdleMembers> {
        let members = Some(self.attendees().count()).filter(|members| *members > 1)?;
        let (subscribed, unassigned): (BTreeSet<Text>, _) = match &self.members {
            Members::Classic(group) => (group.subscribed_topics()?, group.unassigned(topics)?),
            Members::Consumers(group) => (group.subscribed_topics(), group.unassigned()),
        };
        let widths = subscribed.iter().filter_map(|name| Some((name, topics.find(name)?.1 as usize)));
        let partitions = widths.clone().map(|(_, width)| width).sum();
        let (topic, width) = widths.max_by_key(|(_, width)| *width)?;
        // An assignor that shares out each topic by itself leaves members idle although the sum would do for all.
        let idle = unassigned.max(members.saturating_sub(partitions));
        (members > width && idle > 0).then(|| IdleMembers {
            members,
            idle,
            partitions,
            widest: (topic.to_string(), width),
        })
    }

    /// Whether the evicted client is back, and every member of its name has more time than it had.
    pub(super) fn has_remedied(&self, eviction: &Eviction) -> bool {
        let mut namesakes =
            self.attendees().filter(|member| excerpt(member.client_id) == eviction.client_id).peekable();
        namesakes.peek().is_some()
            && namesakes.all(|member| match eviction.lapse {
                Lapse::Silence { timeout_ms, .. } => {
                    member.session_timeout_ms.is_some_and(|now_ms| now_ms > timeout_ms)
                }
                _ => member.poll_interval_ms > eviction.poll_interval_ms,
            })
    }
}
