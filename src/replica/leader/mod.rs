//! Leader-side replication for one partition, in one leader epoch.
//!
//! Decides which followers are in sync and how far consumers may read. The caller supplies the time, and takes
//! proposals to the controller.
//!
//! - The high watermark never moves back, and stands still while the ISR is below `min.insync.replicas`.
//! - A replica leaves the ISR only once the metadata says so, because until then the controller may still elect it.
//! - A replica counts from the moment that it is proposed, until it is certain that the proposal can never pass.
//! - A produce with `acks=all` is acknowledged exactly when the high watermark has passed it.

mod progress;
#[cfg(test)]
mod tests;

use kafka_protocol::ResponseError;
use smallvec::SmallVec;

use self::progress::Progress;
use crate::metadata::{Image, Partition};
use crate::protocol::ApiError;
use crate::types::{BrokerEpoch, LeaderEpoch, NodeId, Now, Offset, PartitionEpoch};

/// The pause before the next proposal, after one that did not pass.
const PROPOSAL_RETRY_MS: u64 = 100;

/// What a leader needs to know of the other brokers.
pub trait Brokers {
    /// The epoch of a broker that is registered, and neither fenced nor shutting down.
    fn active_epoch(&self, node: NodeId) -> Option<BrokerEpoch>;
}

impl Brokers for Image {
    fn active_epoch(&self, node: NodeId) -> Option<BrokerEpoch> {
        self.broker(node).filter(|broker| broker.is_active()).map(|broker| broker.epoch)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct LeaderSettings {
    pub node: NodeId,
    pub broker_epoch: BrokerEpoch,
    /// The topic's `min.insync.replicas`.
    pub min_insync_replicas: usize,
    /// `replica.lag.time.max.ms`.
    pub lag_time_max_ms: u64,
}

/// The leader's log at its election.
#[derive(Clone, Copy, Debug)]
pub struct ElectedLog {
    pub high_watermark: Offset,
    /// The end of what is written.
    pub end_offset: Offset,
    /// The offset that the new epoch's first record gets. It is past the end while writes are under way.
    pub epoch_start: Offset,
}

/// A follower's fetch, whose leader epoch is current and whose log does not diverge from the leader's.
#[derive(Clone, Copy, Debug)]
pub struct FollowerFetch {
    pub replica: NodeId,
    pub broker_epoch: BrokerEpoch,
    pub offset: Offset,
    pub start_offset: Offset,
}

/// An ISR to ask the controller for. Its outcome must be reported with [`Leader::on_outcome`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Proposal {
    pub leader_epoch: LeaderEpoch,
    pub partition_epoch: PartitionEpoch,
    /// Each member with the run of it that the leader has watched.
    pub isr: Vec<(NodeId, BrokerEpoch)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProposalOutcome {
    /// The new state reaches the leader through [`Leader::update`], before or after this.
    Accepted,
    Refused,
    /// No answer came. The proposal may have passed, or may yet.
    Unknown,
}

impl ProposalOutcome {
    /// Reads the controller's error, if there was one.
    pub fn after(error: Option<ResponseError>) -> Self {
        use ResponseError::{FencedLeaderEpoch, InvalidUpdateVersion, RequestTimedOut};
        match error {
            None => Self::Accepted,
            // The newer state that the last two speak of may be the work of this very proposal, if it was sent twice.
            Some(RequestTimedOut | InvalidUpdateVersion | FencedLeaderEpoch) => Self::Unknown,
            Some(_) => Self::Refused,
        }
    }
}

#[derive(Clone, Debug)]
pub struct Leader {
    settings: LeaderSettings,
    epoch: LeaderEpoch,
    partition_epoch: PartitionEpoch,
    epoch_start: Offset,
    end_offset: Offset,
    high_watermark: Offset,
    followers: Vec<Progress>,
    /// Whether a proposal of this partition epoch awaits its outcome.
    is_proposing: bool,
    /// Whether a proposal of this partition epoch may have passed unseen. Only a new partition epoch settles that.
    is_in_doubt: bool,
    propose_from_ms: u64,
}

impl Leader {
    pub fn new(now: Now, settings: LeaderSettings, partition: &Partition, log: ElectedLog) -> Self {
        let mut leader = Self {
            settings,
            epoch: partition.leader_epoch,
            partition_epoch: partition.partition_epoch,
            epoch_start: log.epoch_start,
            end_offset: log.end_offset,
            high_watermark: log.high_watermark.min(log.end_offset),
            followers: Vec::new(),
            is_proposing: false,
            is_in_doubt: false,
            propose_from_ms: 0,
        };
        leader.update(now, partition, settings.min_insync_replicas);
        leader
    }

    /// Takes in the partition's state from the metadata. A new leader epoch needs a new `Leader`.
    pub fn update(&mut self, now: Now, partition: &Partition, min_insync_replicas: usize) {
        assert_eq!(partition.leader_epoch, self.epoch, "a leader lasts for one epoch");
        if partition.partition_epoch < self.partition_epoch {
            return;
        }
        if partition.partition_epoch > self.partition_epoch {
            // Whatever was proposed from the old state has either passed, and shows in this one, or never will.
            self.partition_epoch = partition.partition_epoch;
            (self.is_proposing, self.is_in_doubt, self.propose_from_ms) = (false, false, 0);
            self.followers.iter_mut().for_each(|follower| follower.is_proposed = false);
        }
        self.settings.min_insync_replicas = min_insync_replicas;
        self.followers.retain(|follower| partition.replicas.contains(&follower.node));
        for &node in partition.replicas.iter().filter(|node| **node != self.settings.node) {
            let place = self.followers.iter().position(|follower| follower.node == node).unwrap_or_else(|| {
                self.followers.push(Progress::new(node));
                self.followers.len() - 1
            });
            self.followers[place].place(now, partition.isr.contains(&node), partition.offline.contains(&node));
        }
        self.advance_high_watermark();
    }

    pub fn high_watermark(&self) -> Offset {
        self.high_watermark
    }

    /// The high watermark, once it is sure to be no lower than any that an earlier leader gave out.
    pub fn confirmed_high_watermark(&self) -> Result<Offset, ResponseError> {
        if self.high_watermark < self.epoch_start {
            return Err(ResponseError::OffsetNotAvailable);
        }
        Ok(self.high_watermark)
    }

    pub fn has_follower(&self, replica: NodeId) -> bool {
        self.followers.iter().any(|follower| follower.node == replica)
    }

    pub fn is_in_sync(&self, replica: NodeId) -> bool {
        self.followers.iter().any(|follower| follower.node == replica && follower.is_in_isr)
    }

    /// Whether a produce with `acks=all` may be appended.
    pub fn admit_acks_all(&self) -> Result<(), ApiError> {
        let (in_sync, needed) = (self.isr_size(), self.isr_size_min());
        if in_sync >= needed {
            return Ok(());
        }
        let message = format!("Only {in_sync} replicas are in sync, and min.insync.replicas asks for {needed}.");
        Err(ApiError::new(ResponseError::NotEnoughReplicas, message))
    }

    /// The leader's own log is written up to `end_offset`.
    pub fn on_written(&mut self, end_offset: Offset) {
        self.end_offset = end_offset;
        self.advance_high_watermark();
    }

    /// A fetch at `offset` proves that the follower holds every earlier record.
    pub fn on_follower_fetch(
        &mut self,
        now: Now,
        fetch: FollowerFetch,
        brokers: &impl Brokers,
    ) -> Result<Option<Proposal>, ResponseError> {
        // A follower may hear of a reassignment before its leader does, and this error has it try again.
        let follower = self.followers.iter_mut().find(|follower| follower.node == fetch.replica);
        let follower = follower.ok_or(ResponseError::UnknownLeaderEpoch)?;
        if fetch.offset > self.end_offset {
            return Err(ResponseError::OffsetOutOfRange);
        }
        follower.on_fetch(now, fetch, self.end_offset, brokers)?;
        let proposal = if follower.is_in_isr { None } else { self.propose(now, brokers) };
        self.advance_high_watermark();
        Ok(proposal)
    }

    /// Lets time pass. Call it at least twice in each `replica.lag.time.max.ms`.
    pub fn tick(&mut self, now: Now, brokers: &impl Brokers) -> Option<Proposal> {
        self.followers.iter_mut().for_each(|follower| follower.tick(now, self.end_offset));
        let proposal = self.propose(now, brokers);
        self.advance_high_watermark();
        proposal
    }

    pub fn on_outcome(&mut self, now: Now, proposal: &Proposal, outcome: ProposalOutcome) {
        if (proposal.leader_epoch, proposal.partition_epoch) != (self.epoch, self.partition_epoch) {
            return;
        }
        self.is_proposing = false;
        self.propose_from_ms = now.monotonic_ms + PROPOSAL_RETRY_MS;
        self.is_in_doubt |= outcome != ProposalOutcome::Refused;
        // A refusal says nothing about an earlier attempt that is still on its way.
        if !self.is_in_doubt {
            self.followers.iter_mut().for_each(|follower| follower.is_proposed = false);
            self.advance_high_watermark();
        }
    }

    /// The lowest start offset among the replicas that are up, given the leader's own. DeleteRecords waits for it.
    pub fn low_watermark(&self, start_offset: Offset, brokers: &impl Brokers) -> Offset {
        let up = self.followers.iter().filter(|it| !it.is_offline && brokers.active_epoch(it.node).is_some());
        up.map(Progress::start_offset).fold(start_offset, Offset::min)
    }

    /// The most advanced follower that `is_near`, is in sync and can serve `offset`.
    pub fn nearby_replica(&self, offset: Offset, is_near: impl Fn(NodeId) -> bool) -> Option<NodeId> {
        let fit = self.followers.iter().filter(|it| it.is_in_isr && it.can_serve(offset) && is_near(it.node));
        fit.max_by_key(|follower| follower.end_offset()).map(|follower| follower.node)
    }

    fn isr_size(&self) -> usize {
        1 + self.followers.iter().filter(|follower| follower.is_in_isr).count()
    }

    fn isr_size_min(&self) -> usize {
        self.settings.min_insync_replicas.min(1 + self.followers.len())
    }

    fn advance_high_watermark(&mut self) {
        // Replicas that left too small an ISR stay eligible to lead, so nothing may be committed without them.
        if self.isr_size() >= self.isr_size_min() {
            let awaited = self.followers.iter().filter(|follower| follower.is_awaited());
            let replicated = awaited.map(Progress::end_offset).fold(self.end_offset, Offset::min);
            self.high_watermark = self.high_watermark.max(replicated);
        }
    }

    /// Proposes the ISR that there should be, if that differs from the present one or a doubt must be ended.
    fn propose(&mut self, now: Now, brokers: &impl Brokers) -> Option<Proposal> {
        if self.is_proposing || now.monotonic_ms < self.propose_from_ms {
            return None;
        }
        // What an earlier leader committed lies below the epoch's start, even if our high watermark does not show it.
        let complete_from = self.high_watermark.max(self.epoch_start);
        let belongs = |follower: &Progress| {
            follower.keeps_up(now, self.end_offset, self.settings.lag_time_max_ms)
                && (follower.is_in_isr || follower.end_offset() >= complete_from && follower.is_admissible(brokers))
        };
        let wanted: SmallVec<[bool; 8]> = self.followers.iter().map(belongs).collect();
        if !self.is_in_doubt && self.followers.iter().map(|follower| follower.is_in_isr).eq(wanted.iter().copied()) {
            return None;
        }
        self.is_proposing = true;
        let mut isr = vec![(self.settings.node, self.settings.broker_epoch)];
        for (follower, _) in self.followers.iter_mut().zip(wanted).filter(|(_, is_wanted)| *is_wanted) {
            follower.is_proposed = true;
            // The controller looks at the epochs of newcomers only, and those have all fetched.
            isr.push((follower.node, follower.broker_epoch().unwrap_or_default()));
        }
        Some(Proposal { leader_epoch: self.epoch, partition_epoch: self.partition_epoch, isr })
    }
}
