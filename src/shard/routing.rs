//! Calls from a connection's shard to the shards that own partitions: one message for each, or a plain call.

use std::rc::Rc;

use kafka_protocol::ResponseError;
use smallvec::SmallVec;

use super::{Owner, Partition, Shard};
use crate::metrics::{self, Phase};
use crate::runtime::lanes::ShardId;
use crate::runtime::{self, oneshot};
use crate::types::PartitionId;

/// The parts of a request, grouped by the shard that they go to.
pub struct ByShard<T>(SmallVec<[(ShardId, Vec<T>); 2]>);

impl<T> Default for ByShard<T> {
    fn default() -> Self {
        Self(SmallVec::new())
    }
}

impl<T> ByShard<T> {
    pub fn push(&mut self, shard: ShardId, part: T) {
        match self.0.iter_mut().find(|(known, _)| *known == shard) {
            Some((_, parts)) => parts.push(part),
            None => self.0.push((shard, vec![part])),
        }
    }
}

impl<T> IntoIterator for ByShard<T> {
    type Item = (ShardId, Vec<T>);
    type IntoIter = smallvec::IntoIter<[Self::Item; 2]>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.into_iter()
    }
}

impl Shard {
    /// Has `target` run `work`, after everything that this shard sent it before.
    pub fn tell(&'static self, target: ShardId, work: impl FnOnce(&'static Shard) + Send + 'static) {
        let run = move |shard: &'static Shard| {
            shard.catch_up();
            work(shard);
        };
        if target == self.id {
            return run(self);
        }
        let run = move |shard| metrics::during(Phase::Handle, || run(shard));
        match self.billing.payer() {
            None => self.node.lanes.send(target, move || run(Shard::current())),
            Some(payer) => self.node.lanes.send(target, move || {
                let shard = Shard::current();
                shard.billing.pass_to(Some(&payer));
                run(shard);
                shard.billing.pass_to(None);
            }),
        }
    }

    /// Starts `work` on `target` at once. It runs to its end even if the result is never awaited.
    pub fn on<W, F>(&'static self, target: ShardId, work: W) -> impl Future<Output = F::Output> + use<W, F>
    where
        W: FnOnce(&'static Shard) -> F + Send + 'static,
        F: Future<Output: Send> + 'static,
    {
        let (sender, receiver) = oneshot::channel();
        self.tell(target, move |shard| runtime::run_now(async move { sender.send(work(shard).await) }));
        async { receiver.await.expect("a shard finishes what it starts") }
    }

    /// Has each question's owner `answer` it, and gives the results in the order of the questions.
    pub async fn ask_owners<Q, T, F>(
        &'static self,
        questions: impl Iterator<Item = Result<(Owner, Q), ResponseError>>,
        answer: fn(Rc<Partition>, Q) -> F,
    ) -> Vec<Result<T, ResponseError>>
    where
        Q: Send + 'static,
        T: Send + 'static,
        F: Future<Output = Result<T, ResponseError>> + 'static,
    {
        let mut results = Vec::new();
        let mut by_shard = ByShard::default();
        for (place, question) in questions.enumerate() {
            results.push(Err(question.as_ref().err().copied().unwrap_or(ResponseError::UnknownServerError)));
            if let Ok((owner, question)) = question {
                by_shard.push(owner.shard, (place, owner.partition, question));
            }
            runtime::yield_at_step(place).await;
        }
        let ask = |(target, questions): (_, Vec<_>)| {
            self.on(target, move |shard| async move {
                let mut answers = Vec::new();
                for (place, id, question) in questions {
                    answers.push((place, async { answer(shard.serving(id)?, question).await }.await));
                    runtime::yield_if_needed().await;
                }
                answers
            })
        };
        for answers in by_shard.into_iter().map(ask).collect::<Vec<_>>() {
            answers.await.into_iter().for_each(|(place, result)| results[place] = result);
        }
        results
    }

    /// A partition of this shard that can be read.
    pub(super) fn serving(&self, id: PartitionId) -> Result<Rc<Partition>, ResponseError> {
        Some(self.partition(id)?)
            .filter(|partition| !partition.log.is_offline())
            .ok_or(ResponseError::KafkaStorageError)
    }
}
