//! What a shard does for the partitions that it leads, beside requests: it gives them the time, takes their
//! proposals to the controller, and ends the produces that have waited too long for replicas.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use futures_lite::FutureExt;
use kafka_protocol::ResponseError;

use super::{Partition, Shard};
use crate::controller::{Command, IsrChange, Outcome};
use crate::protocol::ApiError;
use crate::replica::leader::{Proposal, ProposalOutcome};
use crate::runtime::{self, LogThrottle, Notify, oneshot};
use crate::types::NodeId;

/// Leaders get the time this often, or four times in `replica.lag.time.max.ms` if that is shorter.
const TICK_MAX_MS: u64 = 500;
/// Produces that time out within this of one another share a sweep.
const SWEEP_MIN_MS: u64 = 10;
/// The most proposals in one command.
const PROPOSALS_MAX: usize = 2048;

#[derive(Default)]
pub(super) struct Leaders {
    /// At most one for each partition and partition epoch.
    proposals: RefCell<Vec<(Rc<Partition>, Proposal)>>,
    proposed: Notify,
    is_tick_wanted: Cell<bool>,
    tick_wanted: Notify,
    /// The partitions on which produces may be waiting for replicas, and when the first of those times out.
    awaiting: RefCell<Vec<Rc<Partition>>>,
    sweep_ms: Cell<Option<u64>>,
    sweep_moved: Notify,
    reports: LogThrottle,
    pub isr_shrinks: Cell<u64>,
    pub isr_expands: Cell<u64>,
}

impl Leaders {
    /// A broker that has just become active may be all that a partition's ISR was waiting for.
    pub fn tick_soon(&self) {
        self.is_tick_wanted.set(true);
        self.tick_wanted.wake_all();
    }

    /// A replica that has just been created or recovered has no ISR from before.
    pub fn count_isr_change(&self, before: &[NodeId], after: &[NodeId]) {
        let has_more = |one: &[NodeId], other: &[NodeId]| u64::from(one.iter().any(|node| !other.contains(node)));
        if !before.is_empty() {
            self.isr_shrinks.update(|count| count + has_more(before, after));
            self.isr_expands.update(|count| count + has_more(after, before));
        }
    }

    pub fn propose(&self, partition: &Rc<Partition>, proposal: Option<Proposal>) {
        if let Some(proposal) = proposal {
            self.proposals.borrow_mut().push((partition.clone(), proposal));
            self.proposed.wake_all();
        }
    }

    /// Sees to it that the produces which wait on `partition` are looked at by `deadline_ms`.
    pub fn sweep_by(&self, partition: &Rc<Partition>, deadline_ms: u64) {
        if !partition.is_awaiting.replace(true) {
            self.awaiting.borrow_mut().push(partition.clone());
        }
        if self.sweep_ms.get().is_none_or(|sweep_ms| deadline_ms < sweep_ms) {
            self.sweep_ms.set(Some(deadline_ms));
            self.sweep_moved.wake_all();
        }
    }

    async fn keep_sweeping(&self) {
        loop {
            self.sweep_moved.until(|| self.sweep_ms.get().is_some()).await;
            let (due_ms, now_ms) = (self.sweep_ms.get(), runtime::now().monotonic_ms);
            if let Some(wait_ms @ 1..) = due_ms.and_then(|due_ms| due_ms.checked_sub(now_ms)) {
                let moved = self.sweep_moved.until(|| self.sweep_ms.get() != due_ms);
                moved.or(runtime::sleep(Duration::from_millis(wait_ms))).await;
                continue;
            }
            self.sweep_ms.set(None);
            for partition in self.awaiting.take() {
                partition.is_awaiting.set(false);
                if let Some(deadline_ms) = partition.expire_produces(now_ms) {
                    self.sweep_by(&partition, deadline_ms.max(now_ms + SWEEP_MIN_MS));
                }
            }
        }
    }
}

impl Shard {
    pub(super) fn start_leading(&'static self) {
        runtime::spawn(self.keep_ticking()).detach();
        runtime::spawn(self.keep_proposing()).detach();
        runtime::spawn(self.leaders.keep_sweeping()).detach();
    }

    async fn keep_ticking(&self) {
        let leaders = &self.leaders;
        let interval = Duration::from_millis((self.node.config.replication.lag_time_max_ms / 4).clamp(1, TICK_MAX_MS));
        loop {
            let wanted = leaders.tick_wanted.until(|| leaders.is_tick_wanted.take());
            // A broker on its own has no followers, and should sleep while it is idle.
            if self.known_view().image.brokers().nth(1).is_some() {
                wanted.or(runtime::sleep(interval)).await;
            } else {
                wanted.await;
            }
            let is_ticked = |partition: &&Rc<Partition>| partition.is_replicated.get() && partition.is_leader();
            let led: Vec<_> = self.partitions.borrow().values().filter(is_ticked).cloned().collect();
            for partitions in led.chunks(256) {
                let (view, now) = (self.view(), runtime::now());
                for partition in partitions {
                    let proposal = partition.leader().ok().and_then(|mut leader| leader.tick(now, &*view.image));
                    leaders.propose(partition, proposal);
                    partition.advance();
                }
                runtime::yield_if_needed().await;
            }
        }
    }

    /// One command is under way at a time. What gathers meanwhile shares the next one.
    async fn keep_proposing(&self) {
        let Leaders { proposals, proposed, .. } = &self.leaders;
        loop {
            proposed.until(|| !proposals.borrow().is_empty()).await;
            let count = proposals.borrow().len().min(PROPOSALS_MAX);
            let taken: Vec<_> = proposals.borrow_mut().drain(..count).collect();
            let outcome = self.submit_proposals(&taken).await;
            self.catch_up();
            for (place, (partition, proposal)) in taken.iter().enumerate() {
                let error = match &outcome {
                    Ok(Outcome::Partitions(all)) if place < all.len() => all[place].as_ref().err().map(|it| it.kind),
                    Ok(_) => Some(ResponseError::RequestTimedOut),
                    Err(error) => Some(error.kind),
                };
                if let Ok(mut leader) = partition.leader() {
                    leader.on_outcome(runtime::now(), proposal, ProposalOutcome::after(error));
                }
                partition.advance();
                if error.is_none() {
                    self.report(partition, proposal);
                }
            }
        }
    }

    async fn submit_proposals(&self, proposals: &[(Rc<Partition>, Proposal)]) -> Result<Outcome, ApiError> {
        let change = |(partition, proposal): &(Rc<Partition>, Proposal)| IsrChange {
            partition: partition.id(),
            leader_epoch: proposal.leader_epoch,
            partition_epoch: proposal.partition_epoch,
            isr: proposal.isr.clone(),
        };
        let command = Command::AlterPartitions {
            broker: self.node.config.node_id,
            broker_epoch: self.node.broker_epoch,
            changes: proposals.iter().map(change).collect(),
        };
        let (sender, receiver) = oneshot::channel();
        self.node.quorum.submit(command, Box::new(|outcome| sender.send(outcome)));
        receiver.await.unwrap_or_else(|| Err(ResponseError::RequestTimedOut.into()))
    }

    fn report(&self, partition: &Partition, proposal: &Proposal) {
        if let Some(suppressed) = self.leaders.reports.admit(runtime::now().monotonic_ms) {
            let members: Vec<_> = proposal.isr.iter().map(|(node, _)| node.0).collect();
            tracing::info!("the in-sync replicas of {partition} are now {members:?}{suppressed}");
        }
    }
}
