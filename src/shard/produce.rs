//! The owner's part of a produce: appends now, writes at the end of the pass, and answers after the write
//! or, with `acks=all`, once the high watermark has passed it.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use kafka_protocol::ResponseError;

use super::transactions::Held;
use super::{Partition, Shard};
use crate::log::Appended;
use crate::metrics::{self, Phase, Trace};
use crate::protocol::ApiError;
use crate::record::CheckedBatch;
use crate::runtime::lanes::{self, ShardId};
use crate::runtime::{self, oneshot};
use crate::transaction::Claim;
use crate::types::{Now, Offset, PartitionId};

/// A pass that has gathered this much writes it at once, while it is still in the processor's cache.
const GATHERED_MAX_BYTES: usize = 2 << 20;

/// What an append waits for.
#[derive(Clone, Copy)]
pub enum Acks {
    Leader,
    /// The timeout bounds the wait for the other replicas, never that for the leader's own write.
    All {
        timeout_ms: u64,
    },
}

pub struct Append {
    pub partition: PartitionId,
    pub batch: CheckedBatch,
    /// Present if the batch is transactional.
    pub claim: Option<Box<Claim>>,
}

pub struct AppendOutcome {
    pub appended: Result<Appended, ApiError>,
    pub start_offset: Option<Offset>,
}

/// Resolves once each of some appends is acknowledged or refused.
pub type Outcomes<P> = oneshot::Receiver<Vec<(P, AppendOutcome)>>;

/// The outcomes of one message's appends, which are sent when the last [`Ticket`] for them is dropped.
struct Answer<P> {
    outcomes: RefCell<Vec<(P, AppendOutcome)>>,
    sender: Option<oneshot::Sender<Vec<(P, AppendOutcome)>>>,
    /// Present if the produce is being timed.
    trace: Option<Arc<Trace>>,
}

impl<P> Drop for Answer<P> {
    fn drop(&mut self) {
        self.trace.iter().for_each(|trace| trace.answer());
        if let Some(sender) = self.sender.take() {
            sender.send(self.outcomes.take());
        }
    }
}

trait Fill {
    fn fill(&self, slot: usize, appended: Result<Appended, ApiError>);
    fn clear_start(&self, slot: usize);
    fn trace(&self) -> Option<Arc<Trace>>;
}

impl<P> Fill for Answer<P> {
    fn fill(&self, slot: usize, appended: Result<Appended, ApiError>) {
        self.outcomes.borrow_mut()[slot].1.appended = appended;
    }

    fn clear_start(&self, slot: usize) {
        self.outcomes.borrow_mut()[slot].1.start_offset = None;
    }

    fn trace(&self) -> Option<Arc<Trace>> {
        self.trace.clone()
    }
}

/// An append under way. Once it is in the log, dropping this acknowledges it, so only a safe one may be dropped without
/// `fail`. Before that, dropping this says that the node does not lead.
pub(super) struct Ticket {
    answer: Rc<dyn Fill>,
    slot: usize,
    /// On the monotonic clock.
    pub deadline_ms: u64,
}

impl Ticket {
    pub fn fail(self, error: ApiError) {
        self.answer.fill(self.slot, Err(error));
    }

    /// Fails an append at the gate. As on Apache, only an error about its sequence tells where the log starts.
    pub fn turn_away(self, error: ApiError) {
        if error.kind != ResponseError::OutOfOrderSequenceNumber {
            self.answer.clear_start(self.slot);
        }
        self.fail(error);
    }

    /// Fails the append if its deadline has come, and says whether it has.
    pub fn time_out(&self, now_ms: u64) -> bool {
        let message = "The batch is in the leader's log, but not every in-sync replica had it within timeout_ms.";
        let is_late = self.deadline_ms <= now_ms;
        if is_late {
            self.answer.fill(self.slot, Err(ApiError::new(ResponseError::RequestTimedOut, message)));
        }
        is_late
    }
}

impl Shard {
    /// Has `owner` append, in order. Each outcome comes back with the label that its append was given.
    pub fn append_on<P>(
        &'static self,
        owner: ShardId,
        acks: Acks,
        appends: Vec<(P, Append)>,
        trace: Option<Arc<Trace>>,
    ) -> Outcomes<P>
    where
        P: Send + 'static,
    {
        let (sender, receiver) = oneshot::channel();
        let sent_at_us = trace.as_ref().map_or(0, |_| runtime::monotonic_us());
        self.tell(owner, move |shard| {
            let _stay = metrics::enter(Phase::Append);
            trace.iter().for_each(|trace| trace.arrive(sent_at_us));
            let (now, mut asks) = (runtime::now(), Vec::new());
            shard.answer_each(
                appends,
                sender,
                trace,
                |append| append.partition,
                |partition, append, ticket| match append.claim {
                    None => partition.append(append.batch, acks, now, ticket),
                    Some(claim) => partition.admit(*claim, Held::Batch(append.batch, acks, ticket), &mut asks),
                },
            );
            shard.verify(asks);
            if shard.unwritten_bytes.get() >= GATHERED_MAX_BYTES {
                shard.write_appended();
            }
        });
        receiver
    }

    /// Gives `append` each item whose partition this shard leads, and answers once all their tickets are dropped.
    pub(super) fn answer_each<P: 'static, T>(
        &self,
        items: Vec<(P, T)>,
        sender: oneshot::Sender<Vec<(P, AppendOutcome)>>,
        trace: Option<Arc<Trace>>,
        partition_of: impl Fn(&T) -> PartitionId,
        mut append: impl FnMut(&Rc<Partition>, T, Ticket),
    ) {
        let answer =
            Rc::new(Answer { outcomes: RefCell::new(Vec::with_capacity(items.len())), sender: Some(sender), trace });
        for (slot, (label, item)) in items.into_iter().enumerate() {
            let partition = self.partition(partition_of(&item)).and_then(|it| it.check_leader(None).map(|()| it));
            let refusal = partition.as_ref().err().copied().unwrap_or(ResponseError::NotLeaderOrFollower);
            let start_offset = partition.as_ref().ok().map(|partition| partition.log.start_offset());
            answer.outcomes.borrow_mut().push((label, AppendOutcome { appended: Err(refusal.into()), start_offset }));
            if let Ok(partition) = partition {
                append(&partition, item, Ticket { answer: answer.clone(), slot, deadline_ms: u64::MAX });
            }
        }
    }

    /// Has the partition's queue written at the end of this pass.
    pub(super) fn write_soon(&self, partition: &Rc<Partition>) {
        if !partition.is_unwritten.replace(true) {
            self.unwritten.borrow_mut().push(partition.clone());
            lanes::request_pass();
        }
    }

    /// Gives each partition one write for all that was appended to it since the last call.
    pub(super) fn write_appended(&self) {
        self.unwritten_bytes.set(0);
        // A write may start a task that appends at once, so the list is not borrowed across it.
        while let Some(partition) = { self.unwritten.borrow_mut().pop() } {
            let _stay = metrics::enter(Phase::Write);
            partition.is_unwritten.set(false);
            partition.log.write();
            partition.count_producers();
        }
    }
}

impl Partition {
    pub(super) fn append(self: &Rc<Self>, batch: CheckedBatch, acks: Acks, now: Now, ticket: Ticket) {
        let (size_bytes, messages) = (batch.bytes.len(), batch.header.record_count());
        self.shard.unwritten_bytes.update(|bytes| bytes + size_bytes);
        let append = || {
            if matches!(acks, Acks::All { .. }) {
                self.leader()?.admit_acks_all()?;
            }
            self.log.append(batch, self.leader_epoch.get(), now.wall_ms, false)
        };
        self.acknowledge(append().inspect(|_| self.meter.on_appended(size_bytes, messages)), acks, now, ticket);
    }

    /// Parks the ticket until `appended` is safe. Only a refusal, or the retry of what is safe, has nothing to wait for.
    pub(super) fn acknowledge(
        self: &Rc<Self>,
        appended: Result<Appended, ApiError>,
        acks: Acks,
        now: Now,
        mut ticket: Ticket,
    ) {
        let needed = appended.as_ref().map_or(Offset(0), |appended| appended.next_offset);
        ticket.answer.fill(ticket.slot, appended);
        let is_written = needed <= self.log.end_offset();
        match acks {
            Acks::All { timeout_ms } if needed > self.high_watermark() => {
                if self.is_replicated.get() {
                    ticket.deadline_ms = now.monotonic_ms + timeout_ms;
                    self.shard.leaders.sweep_by(self, ticket.deadline_ms);
                    if let Some(trace) = ticket.answer.trace().filter(|_| !is_written) {
                        self.timed_writes.borrow_mut().park(needed, trace);
                    }
                }
                self.commits.borrow_mut().park(needed, ticket);
            }
            Acks::Leader if !is_written => self.writes.borrow_mut().park(needed, ticket),
            _ => {}
        }
        if !is_written {
            self.shard.write_soon(self);
        }
    }
}
