//! Holds a producer's first write of a transaction at the partition's gate, and asks its coordinator.

use std::rc::Rc;
use std::time::Duration;

use kafka_protocol::ResponseError;

use crate::group::partition_for;
use crate::peer::transactions::Inquiry;
use crate::protocol::ApiError;
use crate::record::CheckedBatch;
use crate::runtime;
use crate::shard::coordinators::WaitingCommit;
use crate::shard::produce::Ticket;
use crate::shard::{Acks, Partition, Shard};
use crate::transaction::{Claim, Next, Partitions, Protocol, Request, STATE_TOPIC, TopicPartition};
use crate::types::{LeaderEpoch, ProducerId};

/// A write whose coordinator is on a node that says nothing for this long is refused, and its client tries again.
const REMOTE_WAIT_MAX: Duration = Duration::from_secs(5);

/// A transactional write. One that is dropped is told that this node no longer leads.
pub enum Held {
    Batch(CheckedBatch, Acks, Ticket),
    Commit(Box<WaitingCommit>),
}

/// A question that a partition's gate has, in some leader epoch.
pub struct Ask {
    claim: Claim,
    partition: Rc<Partition>,
    leader_epoch: LeaderEpoch,
}

impl Partition {
    /// Appends `held` now, or once the `asks` that this may add to are answered. The partition must lead.
    pub(in crate::shard) fn admit(self: &Rc<Self>, claim: Claim, held: Held, asks: &mut Vec<Ask>) {
        let producer = claim.producer.id;
        let sequence = if let Held::Batch(batch, ..) = &held { Some(batch.header.base_sequence()) } else { None };
        let next = if claim.protocol == Protocol::V1 && !self.shard.config().transactions.partition_verification_enable
        {
            Some(Next::Append(held))
        } else {
            self.gate.borrow_mut().admit(runtime::now().monotonic_ms, &self.log.producers(), claim, sequence, held)
        };
        self.work_gate(producer, next, asks);
        self.count_producers();
    }

    fn work_gate(self: &Rc<Self>, producer: ProducerId, mut first: Option<Next<Held>>, asks: &mut Vec<Ask>) {
        while let Some(next) = first.take().or_else(|| self.gate.borrow_mut().next(&self.log.producers(), producer)) {
            match next {
                Next::Append(Held::Batch(batch, acks, ticket)) => self.append(batch, acks, runtime::now(), ticket),
                Next::Append(Held::Commit(commit)) => commit.append(),
                Next::Refuse(Held::Batch(.., ticket), error) => ticket.turn_away(error),
                Next::Refuse(Held::Commit(commit), error) => commit.refuse(error),
                Next::Ask(claim) => {
                    asks.push(Ask { claim, partition: self.clone(), leader_epoch: self.leader_epoch.get() })
                }
            }
        }
    }

    fn name(&self) -> TopicPartition {
        (self.log.dir.topic_name.to_string().into(), self.id().index)
    }
}

impl Shard {
    /// Puts one question to each coordinator, for all of its transaction's partitions.
    pub(in crate::shard) fn verify(&'static self, mut asks: Vec<Ask>) {
        asks.sort_by(|one, other| one.claim.cmp(&other.claim));
        while let Some(last) = asks.last() {
            let alike = asks.split_off(asks.partition_point(|ask| ask.claim < last.claim));
            runtime::run_now(async move {
                let partitions = alike.iter().map(|ask| ask.partition.name()).collect();
                let known =
                    alike.iter().map(|ask| ask.partition.gate.borrow().coordinator_epoch(ask.claim.producer.id));
                let answers =
                    self.inquire(Inquiry { claim: alike[0].claim.clone(), partitions }, known.max().flatten()).await;
                let mut asks = Vec::new();
                for (place, Ask { claim, partition, leader_epoch }) in alike.into_iter().enumerate() {
                    // Another epoch has another gate.
                    if partition.check_leader(Some(leader_epoch)).is_ok() {
                        let answer = answers.as_ref().map_or_else(|error| Err(*error), |answers| answers[place]);
                        partition.gate.borrow_mut().on_answer(claim.producer.id, answer);
                        partition.work_gate(claim.producer.id, None, &mut asks);
                    }
                }
                self.verify(asks);
            });
        }
    }

    /// Gives an answer for each partition, from a coordinator of `epoch_min` or later.
    async fn inquire(
        &'static self,
        inquiry: Inquiry,
        epoch_min: Option<LeaderEpoch>,
    ) -> Result<Vec<Result<(), ResponseError>>, ResponseError> {
        let leader = self.known_view().image.topic(STATE_TOPIC).and_then(|topic| {
            let state = &topic.partitions[partition_for(&inquiry.claim.id, topic.partitions.len() as i32) as usize];
            // In the newer protocol the marker has fenced whatever a deposed coordinator could vouch for.
            state.leader.filter(|_| inquiry.claim.protocol == Protocol::V2 || Some(state.leader_epoch) >= epoch_min)
        });
        let leader = leader.ok_or(ResponseError::CoordinatorNotAvailable)?;
        if leader != self.node.config.node_id {
            let answers = runtime::timeout(REMOTE_WAIT_MAX, self.inquiries.send(self, leader, inquiry)).await;
            return answers.flatten().ok_or(ResponseError::NetworkException);
        }
        let Inquiry { claim: Claim { id, producer, protocol }, partitions } = inquiry;
        let request = match protocol {
            Protocol::V1 => Request::Verify { id, producer, partitions: partitions.clone() },
            Protocol::V2 => Request::Add { id, producer, partitions: partitions.clone(), protocol },
        };
        let missing: Partitions = self.ask_transactions(request).await.map_err(|error: ApiError| error.kind)?;
        let answer =
            |partition| if missing.contains(partition) { Err(ResponseError::TransactionAbortable) } else { Ok(()) };
        Ok(partitions.iter().map(answer).collect())
    }
}
