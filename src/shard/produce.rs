//! The owner's part of a produce: appends now, writes at the end of the pass, and answers after the write
//! or, with `acks=all`, once the high watermark has passed it.

use std::cell::RefCell;
use std::rc::Rc;

use kafka_protocol::ResponseError;

use super::{Partition, Shard};
use crate::log::Appended;
use crate::protocol::ApiError;
use crate::record::CheckedBatch;
use crate::runtime::lanes::{self, ShardId};
use crate::runtime::{self, oneshot};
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
}

impl<P> Drop for Answer<P> {
    fn drop(&mut self) {
        if let Some(sender) = self.sender.take() {
            sender.send(self.outcomes.take());
        }
    }
}

trait Fail {
    fn fail(&self, slot: usize, error: ApiError);
}

impl<P> Fail for Answer<P> {
    fn fail(&self, slot: usize, error: ApiError) {
        self.outcomes.borrow_mut()[slot].1.appended = Err(error);
    }
}

/// A parked append. Dropping it acknowledges the append, so only a safe one may be dropped without `fail`.
pub(super) struct Ticket {
    answer: Rc<dyn Fail>,
    slot: usize,
    /// On the monotonic clock.
    pub deadline_ms: u64,
}

impl Ticket {
    pub fn fail(self, error: ApiError) {
        self.answer.fail(self.slot, error);
    }

    /// Fails the append if its deadline has come, and says whether it has.
    pub fn time_out(&self, now_ms: u64) -> bool {
        let message = "The batch is in the leader's log, but not every in-sync replica had it within timeout_ms.";
        let is_late = self.deadline_ms <= now_ms;
        if is_late {
            self.answer.fail(self.slot, ApiError::new(ResponseError::RequestTimedOut, message));
        }
        is_late
    }
}

impl Shard {
    /// Has `owner` append, in order. Each outcome comes back with the label that its append was given.
    pub fn append_on<P>(&'static self, owner: ShardId, acks: Acks, appends: Vec<(P, Append)>) -> Outcomes<P>
    where
        P: Send + 'static,
    {
        let (sender, receiver) = oneshot::channel();
        self.tell(owner, move |shard| shard.append_all(acks, appends, sender));
        receiver
    }

    /// Appends to this shard's partitions in the roles that they have now, without looking for newer metadata.
    pub(super) fn append_all<P: 'static>(
        &self,
        acks: Acks,
        appends: Vec<(P, Append)>,
        sender: oneshot::Sender<Vec<(P, AppendOutcome)>>,
    ) {
        let outcomes = RefCell::new(Vec::with_capacity(appends.len()));
        let (answer, now) = (Rc::new(Answer { outcomes, sender: Some(sender) }), runtime::now());
        for (slot, (label, Append { partition, batch })) in appends.into_iter().enumerate() {
            let outcome = match self.partition(partition).and_then(|it| it.check_leader(None).map(|()| it)) {
                Ok(partition) => {
                    self.unwritten_bytes.update(|bytes| bytes + batch.bytes.len());
                    let start_offset = Some(partition.log.start_offset());
                    let appended = partition.append(batch, acks, now);
                    if let Ok(Appended { next_offset, .. }) = appended {
                        let ticket = Ticket { answer: answer.clone(), slot, deadline_ms: u64::MAX };
                        self.park(partition, next_offset, acks, now, ticket);
                    }
                    AppendOutcome { appended, start_offset }
                }
                Err(error) => AppendOutcome { appended: Err(error.into()), start_offset: None },
            };
            answer.outcomes.borrow_mut().push((label, outcome));
        }
        if self.unwritten_bytes.get() >= GATHERED_MAX_BYTES {
            self.write_appended();
        } else {
            lanes::request_pass();
        }
    }

    /// Only the retry of a batch that is already safe has nothing to wait for.
    fn park(&self, partition: Rc<Partition>, needed: Offset, acks: Acks, now: Now, mut ticket: Ticket) {
        let is_written = needed <= partition.log.end_offset();
        match acks {
            Acks::All { timeout_ms } if needed > partition.high_watermark() => {
                if partition.is_replicated.get() {
                    ticket.deadline_ms = now.monotonic_ms + timeout_ms;
                    self.leaders.sweep_by(&partition, ticket.deadline_ms);
                }
                partition.commits.borrow_mut().park(needed, ticket);
            }
            Acks::Leader if !is_written => partition.writes.borrow_mut().park(needed, ticket),
            _ => {}
        }
        if !is_written && !partition.is_unwritten.replace(true) {
            self.unwritten.borrow_mut().push(partition);
        }
    }

    /// Gives each partition one write for all that was appended to it since the last call.
    pub(super) fn write_appended(&self) {
        self.unwritten_bytes.set(0);
        // A write may start a task that appends at once, so the list is not borrowed across it.
        while let Some(partition) = { self.unwritten.borrow_mut().pop() } {
            partition.is_unwritten.set(false);
            partition.log.write();
        }
    }
}

impl Partition {
    fn append(&self, batch: CheckedBatch, acks: Acks, now: Now) -> Result<Appended, ApiError> {
        if matches!(acks, Acks::All { .. }) {
            self.leader()?.admit_acks_all()?;
        }
        self.log.append(batch, self.leader_epoch.get(), now.wall_ms)
    }
}
