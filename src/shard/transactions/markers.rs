//! Takes a coordinator's markers to the leaders of their partitions, and appends them there.

use std::collections::BTreeMap;
use std::rc::Rc;

use kafka_protocol::ResponseError;

use crate::group::OFFSETS_TOPIC;
use crate::log::Appended;
use crate::peer::transactions::{Delivery, PARTITIONS_PER_REQUEST};
use crate::protocol::ApiError;
use crate::runtime::lanes::ShardId;
use crate::runtime::{self, oneshot};
use crate::shard::coordinators::{Host, Transactions};
use crate::shard::{Acks, ByShard, Outcomes, Partition, Shard};
use crate::transaction::{Decision, MarkerOrder, TopicPartition};
use crate::types::{LeaderEpoch, NodeId, Now, PartitionId};

/// How long a leader waits for a coordinator's marker to commit, before it says so and is asked again. It is short,
/// so that one slow partition does not hold up the others in its request.
pub const MARKER_WAIT_MS: u64 = 250;

/// One marker, on its way to a partition of this node.
pub struct Mark {
    pub partition: PartitionId,
    /// The leader epoch that a coordinator meant it for.
    pub leader_epoch: Option<LeaderEpoch>,
    pub decision: Decision,
}

impl Shard {
    /// Has `owner` append markers. Each outcome comes back with its label, once the marker is committed or refused.
    pub fn mark_on<P: Send + 'static>(
        &'static self,
        owner: ShardId,
        timeout_ms: u64,
        marks: Vec<(P, Mark)>,
    ) -> Outcomes<P> {
        let (sender, receiver) = oneshot::channel();
        self.tell(owner, move |shard| {
            let now = runtime::now();
            shard.answer_each(
                marks,
                sender,
                None,
                |mark| mark.partition,
                |partition, mark, ticket| {
                    let appended = partition.mark(&mark, now);
                    partition.acknowledge(appended, Acks::All { timeout_ms }, now, ticket);
                },
            );
        });
        receiver
    }

    /// Sends each marker once, and tells `host` what becomes of it.
    pub(in crate::shard) fn send_markers(&'static self, host: &Rc<Host<Transactions>>, orders: Vec<MarkerOrder>) {
        let (view, orders, mut local) = (self.known_view(), Rc::new(orders), ByShard::default());
        for (number, order) in orders.iter().enumerate() {
            let (mut settled, mut remote) = (Vec::new(), BTreeMap::<_, Vec<_>>::new());
            for name @ (topic, index) in &order.partitions {
                let found = view.by_name(topic).ok().and_then(|placed| Some((placed, placed.topic.partition(*index)?)));
                let Some((placed, state)) = found else {
                    // Whoever added the partition knew of it before we led, so its topic has been deleted.
                    settled.push((name.clone(), Ok(())));
                    continue;
                };
                match (state.leader, placed.owner(*index)) {
                    (Some(node), _) if node != self.node.config.node_id => {
                        remote.entry(node).or_default().push((name.clone(), state.leader_epoch));
                    }
                    (Some(_), Ok(owner)) => {
                        let (partition, leader_epoch) = (owner.partition, Some(state.leader_epoch));
                        local.push(
                            owner.shard,
                            ((number, name.clone()), Mark { partition, leader_epoch, decision: order.decision }),
                        );
                    }
                    _ => settled.push((name.clone(), Err(ResponseError::LeaderNotAvailable))),
                }
            }
            if !settled.is_empty() {
                host.on_marked(order, settled);
            }
            for (node, partitions) in remote {
                for partitions in partitions.chunks(PARTITIONS_PER_REQUEST) {
                    let (host, orders, partitions) = (host.clone(), orders.clone(), partitions.to_vec());
                    runtime::run_now(async move { self.deliver(&host, &orders[number], node, partitions).await });
                }
            }
        }
        for (owner, marks) in local {
            let (host, orders, outcomes) = (host.clone(), orders.clone(), self.mark_on(owner, MARKER_WAIT_MS, marks));
            runtime::run_now(async move {
                let outcomes = outcomes.await.expect("owners answer");
                for of_one in outcomes.chunk_by(|((one, _), _), ((other, _), _)| one == other) {
                    let results = of_one.iter().map(|((_, name), outcome)| {
                        (name.clone(), outcome.appended.as_ref().map(drop).map_err(|error| error.kind))
                    });
                    host.on_marked(&orders[of_one[0].0.0], results);
                }
            });
        }
    }

    async fn deliver(
        &'static self,
        host: &Rc<Host<Transactions>>,
        order: &MarkerOrder,
        node: NodeId,
        partitions: Vec<(TopicPartition, LeaderEpoch)>,
    ) {
        let (partitions, leader_epochs): (Vec<_>, _) = partitions.into_iter().unzip();
        let delivery = Delivery { decision: order.decision, partitions: partitions.clone(), leader_epochs };
        let results = self.deliveries.send(self, node, delivery).await.unwrap_or_default();
        let results = results.into_iter().chain(std::iter::repeat(Err(ResponseError::NetworkException)));
        host.on_marked(order, partitions.into_iter().zip(results));
    }
}

impl Partition {
    fn mark(&self, Mark { leader_epoch, decision, .. }: &Mark, now: Now) -> Result<Appended, ApiError> {
        let Decision { producer, marker, .. } = *decision;
        self.check_leader(*leader_epoch)?;
        if let Some(next_offset) = self.gate.borrow().marked_until(decision) {
            return Ok(Appended { base_offset: next_offset + -1, next_offset, log_append_time: None });
        }
        self.leader()?.admit_acks_all()?;
        self.log.producers().check_epoch(producer.id, producer.epoch)?;
        self.log.producers().check_marker(producer.id, marker)?;
        let batch = marker.to_batch(producer.id, producer.epoch, now.wall_ms);
        let append = || self.log.append(batch, self.leader_epoch.get(), now.wall_ms, true);
        let appended = match &*self.log.dir.topic_name {
            OFFSETS_TOPIC => {
                self.shard.groups.get(self.id()).ok_or(ResponseError::NotLeaderOrFollower)?.mark(decision, append)
            }
            _ => append(),
        }?;
        self.gate.borrow_mut().on_marker(now.monotonic_ms, decision, appended.next_offset);
        Ok(appended)
    }
}
