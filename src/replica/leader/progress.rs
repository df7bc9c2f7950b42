//! What a leader knows of one follower.
//!
//! A follower keeps up if it lately held all that the leader had at some moment. One that has everything keeps up
//! without fetching at all, so an idle partition costs no traffic.

use kafka_protocol::ResponseError;

use super::{Brokers, FollowerFetch};
use crate::types::{BrokerEpoch, NodeId, Now, Offset};

/// How long the high watermark waits for a follower that is about to join the ISR. Under steady load it would
/// otherwise always be one fetch ahead of it.
const JOIN_WAIT_MS: u64 = 500;

#[derive(Clone, Debug)]
pub(super) struct Progress {
    pub node: NodeId,
    /// As the metadata has it.
    pub is_in_isr: bool,
    /// Whether a proposal that names it may have passed.
    pub is_proposed: bool,
    /// Whether its log folder has failed.
    pub is_offline: bool,
    last_fetch: Option<Seen>,
    caught_up_ms: Option<u64>,
    joining_until_ms: Option<u64>,
}

#[derive(Clone, Copy, Debug)]
struct Seen {
    fetch: FollowerFetch,
    at_ms: u64,
    leader_end: Offset,
}

impl Progress {
    pub fn new(node: NodeId) -> Self {
        Self {
            node,
            is_in_isr: false,
            is_proposed: false,
            is_offline: false,
            last_fetch: None,
            caught_up_ms: None,
            joining_until_ms: None,
        }
    }

    pub fn place(&mut self, now: Now, is_in_isr: bool, is_offline: bool) {
        if is_in_isr != self.is_in_isr {
            // A new member gets the whole lag time to show itself, and one that has left must catch up again.
            self.caught_up_ms = is_in_isr.then_some(now.monotonic_ms);
            self.joining_until_ms = None;
        }
        (self.is_in_isr, self.is_offline) = (is_in_isr, is_offline);
    }

    pub fn on_fetch(
        &mut self,
        now: Now,
        fetch: FollowerFetch,
        leader_end: Offset,
        brokers: &impl Brokers,
    ) -> Result<(), ResponseError> {
        // The fetch of an earlier run says nothing about what this one has on its disk.
        if self.broker_epoch() > Some(fetch.broker_epoch) {
            return Err(ResponseError::NotLeaderOrFollower);
        }
        // One run never cuts a log that matches, so a fetch from further back was overtaken on its way here.
        let position = |fetch: FollowerFetch| (fetch.broker_epoch, fetch.offset, fetch.start_offset);
        if self.last_fetch.is_some_and(|seen| position(seen.fetch) > position(fetch)) {
            return Ok(());
        }
        let previous = self.last_fetch.replace(Seen { fetch, at_ms: now.monotonic_ms, leader_end });
        let caught_up_ms = match previous {
            _ if fetch.offset >= leader_end => Some(now.monotonic_ms),
            Some(previous) if fetch.offset >= previous.leader_end => Some(previous.at_ms),
            _ => None,
        };
        self.caught_up_ms = self.caught_up_ms.max(caught_up_ms);
        if !self.is_in_isr && self.is_admissible(brokers) {
            self.joining_until_ms = caught_up_ms.map(|ms| ms + JOIN_WAIT_MS).filter(|ms| *ms > now.monotonic_ms);
        }
        Ok(())
    }

    pub fn tick(&mut self, now: Now, leader_end: Offset) {
        self.joining_until_ms.take_if(|until_ms| *until_ms <= now.monotonic_ms);
        if self.has_everything(leader_end) {
            self.caught_up_ms = Some(now.monotonic_ms);
        }
    }

    /// Nothing is assumed of a follower that has not fetched in this epoch.
    pub fn end_offset(&self) -> Offset {
        self.last_fetch.map_or(Offset(0), |seen| seen.fetch.offset)
    }

    pub fn start_offset(&self) -> Offset {
        self.last_fetch.map_or(Offset(0), |seen| seen.fetch.start_offset)
    }

    pub fn broker_epoch(&self) -> Option<BrokerEpoch> {
        self.last_fetch.map(|seen| seen.fetch.broker_epoch)
    }

    pub fn can_serve(&self, offset: Offset) -> bool {
        self.last_fetch.is_some() && (self.start_offset()..=self.end_offset()).contains(&offset)
    }

    /// Whether the high watermark must not pass it.
    pub fn is_awaited(&self) -> bool {
        self.is_in_isr || self.is_proposed || self.joining_until_ms.is_some()
    }

    pub fn keeps_up(&self, now: Now, leader_end: Offset, lag_time_max_ms: u64) -> bool {
        self.has_everything(leader_end)
            || self.caught_up_ms.is_some_and(|ms| now.monotonic_ms.saturating_sub(ms) <= lag_time_max_ms)
    }

    /// Whether the run that fetched is the one that is up now.
    pub fn is_admissible(&self, brokers: &impl Brokers) -> bool {
        !self.is_offline && self.broker_epoch().is_some_and(|epoch| brokers.active_epoch(self.node) == Some(epoch))
    }

    fn has_everything(&self, leader_end: Offset) -> bool {
        self.last_fetch.is_some_and(|seen| seen.fetch.offset >= leader_end)
    }
}
