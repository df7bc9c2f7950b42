//! The leader's part of a follower's fetch: notes how far the follower has come, and reads what it lacks.

use std::rc::Rc;
use std::sync::Arc;

use kafka_protocol::ResponseError;

use super::fetch::{Detour, Spending};
use super::throttles::Side;
use super::{Fetched, Partition, Position, Shard};
use crate::log::{Reader, Records};
use crate::purgatory::Feed;
use crate::replica::follower::{FetchPosition, Standing};
use crate::replica::leader::FollowerFetch;
use crate::runtime;
use crate::types::{BrokerEpoch, NodeId, Offset, PartitionId};

/// The run of a broker that fetches, and the way to tell its session of changes.
#[derive(Clone)]
pub struct Replica {
    pub node: NodeId,
    pub broker_epoch: BrokerEpoch,
    pub feed: Arc<Feed>,
}

/// Where a follower stands in one partition.
#[derive(Clone, Copy)]
pub struct Demand {
    pub position: Position,
    pub start_offset: Offset,
    /// Whether the follower has just sent this, rather than left it standing.
    pub is_fresh: bool,
}

impl Shard {
    /// Reads in order until `max_bytes` is spent. Each result comes back with the label that its demand was given.
    pub async fn supply_all<P>(
        &self,
        replica: Replica,
        demands: Vec<(P, PartitionId, Demand)>,
        max_bytes: usize,
    ) -> Vec<(P, Result<Fetched, ResponseError>)> {
        // All progress counts before anything is read, so that no produce waits for a disk.
        let (view, now) = (self.view(), runtime::now());
        let judge = |(label, id, demand): (P, PartitionId, Demand)| {
            let judged = self.serving(id).and_then(|partition| {
                let (standing, fetch) = partition.compare(&replica, demand)?;
                if standing == Standing::Matches && demand.is_fresh {
                    let proposal = partition.leader()?.on_follower_fetch(now, fetch, &*view.image)?;
                    self.leaders.propose(&partition, proposal);
                    partition.advance();
                }
                Ok((partition, standing))
            });
            (label, demand.position, judged)
        };
        let judged: Vec<_> = demands.into_iter().map(judge).collect();
        let (mut results, mut spending) = (Vec::with_capacity(judged.len()), Spending::new(max_bytes));
        for (label, position, judged) in judged {
            let result = match judged {
                Ok((partition, standing)) => partition.supply(&replica, position, standing, spending).await,
                Err(error) => Err(error),
            };
            spending.count(&result);
            results.push((label, result));
            runtime::yield_if_needed().await;
        }
        results
    }
}

impl Partition {
    fn compare(&self, replica: &Replica, demand: Demand) -> Result<(Standing, FollowerFetch), ResponseError> {
        let Demand { position: Position { offset, leader_epoch, last_fetched_epoch, .. }, start_offset, .. } = demand;
        self.check_leader_epoch(leader_epoch)?;
        if !self.leader()?.has_follower(replica.node) {
            // A follower may hear of a reassignment before its leader does, and the first error has it try again.
            let unknown = leader_epoch.map(|_| ResponseError::UnknownLeaderEpoch);
            return Err(unknown.unwrap_or(ResponseError::NotLeaderOrFollower));
        }
        let leader_epoch = self.leader_epoch.get();
        let position = FetchPosition { leader_epoch, offset, last_epoch: last_fetched_epoch, start_offset };
        let fetch = FollowerFetch { replica: replica.node, broker_epoch: replica.broker_epoch, offset, start_offset };
        Ok((self.log.with_local(|log| position.standing(log))?, fetch))
    }

    async fn supply(
        self: &Rc<Self>,
        replica: &Replica,
        position: Position,
        standing: Standing,
        spending: Spending,
    ) -> Result<Fetched, ResponseError> {
        // The reads before this one, and this one too, take time in which the leader may change.
        let still_leads = || self.check_leader_epoch(position.leader_epoch).and_then(|()| self.leader());
        let is_in_sync = still_leads()?.is_in_sync(replica.node);
        self.followers.borrow_mut().watch(&replica.feed);
        let throttle = self.throttle(Side::Leader);
        let holding = throttle.as_ref().filter(|_| !is_in_sync && position.offset < self.log.end_offset());
        let allowed = match standing {
            Standing::Matches => holding
                .map_or(Ok(position.max_bytes), |throttle| throttle.allowance(position.max_bytes))
                .map_err(|wait_ms| Detour::Throttled { wait_ms }),
            Standing::BeforeStart => Err(Detour::BeforeStart),
            Standing::Diverges(epoch, end_offset) => Err(Detour::Diverges(epoch, end_offset)),
        };
        let records = match allowed {
            Ok(max_bytes) => {
                let max_bytes = max_bytes.min(spending.room_bytes);
                self.log.read(Reader::Follower, position.offset, max_bytes, spending.is_first).await?
            }
            Err(_) => Records::default(),
        };
        drop(still_leads()?);
        throttle.inspect(|throttle| throttle.spend(records.size_bytes()));
        Ok(self.fetched(records, position, allowed.err()))
    }
}
