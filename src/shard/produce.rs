//! The owner's part of a produce: appends now, writes at the end of the pass, and answers after the write.

use std::cell::RefCell;
use std::rc::Rc;

use super::{Partition, Shard};
use crate::log::Appended;
use crate::protocol::ApiError;
use crate::record::CheckedBatch;
use crate::runtime::lanes::{self, ShardId};
use crate::runtime::{self, oneshot};
use crate::types::{Offset, PartitionId};

/// A pass that has gathered this much writes it at once, while it is still in the processor's cache.
const GATHERED_MAX_BYTES: usize = 2 << 20;

pub struct Append {
    pub partition: PartitionId,
    pub batch: CheckedBatch,
}

pub struct AppendOutcome {
    pub appended: Result<Appended, ApiError>,
    pub start_offset: Option<Offset>,
}

/// Resolves once each of some appends is written or refused.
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

/// A parked append. Dropping it acknowledges the append, so only a written one may be dropped without `fail`.
pub(super) struct Ticket {
    answer: Rc<dyn Fail>,
    slot: usize,
}

impl Ticket {
    pub fn fail(self, error: ApiError) {
        self.answer.fail(self.slot, error);
    }
}

impl Shard {
    /// Has `owner` append, in order. Each outcome comes back with the label that its append was given.
    pub fn append_on<P: Send + 'static>(&'static self, owner: ShardId, appends: Vec<(P, Append)>) -> Outcomes<P> {
        let (sender, receiver) = oneshot::channel();
        self.tell(owner, move |shard| {
            let outcomes = RefCell::new(Vec::with_capacity(appends.len()));
            shard.append_all(appends, &Rc::new(Answer { outcomes, sender: Some(sender) }));
        });
        receiver
    }

    fn append_all<P: 'static>(&self, appends: Vec<(P, Append)>, answer: &Rc<Answer<P>>) {
        let now_wall_ms = runtime::now().wall_ms;
        for (slot, (label, Append { partition, batch })) in appends.into_iter().enumerate() {
            let outcome = match self.partition(partition) {
                Ok(partition) => {
                    self.unwritten_bytes.update(|bytes| bytes + batch.bytes.len());
                    let start_offset = Some(partition.log.start_offset());
                    let appended = partition.log.append(batch, partition.leader_epoch.get(), now_wall_ms);
                    if let Ok(Appended { next_offset, .. }) = appended {
                        self.park(partition, next_offset, Ticket { answer: answer.clone(), slot });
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

    fn park(&self, partition: Rc<Partition>, needed: Offset, ticket: Ticket) {
        // Only the retry of a batch that is already written has nothing to wait for.
        if needed > partition.high_watermark() {
            partition.produces.borrow_mut().park(needed, ticket);
            if !partition.is_unwritten.replace(true) {
                self.unwritten.borrow_mut().push(partition);
            }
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
