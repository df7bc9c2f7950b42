//! The owner's part of a consumer's fetch: reads its partitions, and has them report their changes to its session.

use std::sync::Arc;

use kafka_protocol::ResponseError;

use super::{Partition, Shard};
use crate::log::{Reader, Records};
use crate::purgatory::Feed;
use crate::replica::outcomes::Span;
use crate::runtime;
use crate::types::{LeaderEpoch, NodeId, Offset, PartitionId};

/// Where a consumer or a follower stands in a partition.
#[derive(Clone, Copy)]
pub struct Position {
    pub offset: Offset,
    pub max_bytes: usize,
    /// The epoch that the consumer believes to be current.
    pub leader_epoch: Option<LeaderEpoch>,
    /// The epoch of the record before `offset`.
    pub last_fetched_epoch: Option<LeaderEpoch>,
}

pub struct Read {
    pub partition: PartitionId,
    pub position: Position,
}

/// What a fetch says of its sender.
#[derive(Clone, PartialEq)]
pub struct Consumer {
    /// Whether its version lets a follower answer.
    pub reads_followers: bool,
    pub is_read_committed: bool,
    /// Its rack, if it named one and `replica.selector.class` is set.
    pub rack: Option<Arc<str>>,
}

/// Why a fetch gets no records from where it stands.
#[derive(Clone, Copy)]
pub enum Detour {
    /// The last epoch that its sender and this log share, and where that ends.
    Diverges(LeaderEpoch, Offset),
    /// A consumer should read from this replica.
    Nearby(NodeId),
    /// A follower needs records that the leader no longer has.
    BeforeStart,
    /// A follower is held to `leader.replication.throttled.rate`.
    Throttled { wait_ms: u64 },
}

/// What is left of a fetch's `max_bytes`.
#[derive(Clone, Copy)]
pub(super) struct Spending {
    pub room_bytes: usize,
    /// Whether the next batch is given even if it is too large.
    pub is_first: bool,
}

impl Spending {
    pub fn new(max_bytes: usize) -> Self {
        Self { room_bytes: max_bytes, is_first: true }
    }

    pub fn count(&mut self, result: &Result<Fetched, ResponseError>) {
        if let Ok(Fetched { records, .. }) = result {
            // A first partition that has records but gave none has waited for memory. Once is enough.
            self.is_first &= !records.has_more && records.size_bytes() == 0;
            self.room_bytes = self.room_bytes.saturating_sub(records.size_bytes());
        }
    }
}

pub struct Fetched {
    pub records: Records,
    /// What the fetch allowed for this partition.
    pub max_bytes: usize,
    pub high_watermark: Offset,
    pub stable_offset: Offset,
    pub start_offset: Offset,
    /// For a reader of committed data, the transactions among the records that it must skip.
    pub aborted: Vec<Span>,
    pub detour: Option<Detour>,
}

impl Fetched {
    pub fn offsets(&self) -> [Offset; 3] {
        [self.high_watermark, self.stable_offset, self.start_offset]
    }

    /// Whether it has no records, nor anything else to say beside its offsets.
    pub fn is_plain(&self) -> bool {
        self.detour.is_none() && self.records.size_bytes() == 0
    }

    /// What a result counts towards `fetch.min.bytes`. Bad news is enough by itself, and so is a backlog.
    pub fn credit_bytes(result: &Result<Self, ResponseError>) -> usize {
        match result {
            Ok(Self { records, .. }) if records.is_backlog && records.size_bytes() > 0 => usize::MAX,
            Ok(Self { detour: None, records, max_bytes, .. }) if records.has_more => {
                records.size_bytes().max(*max_bytes)
            }
            Ok(Self { detour: None | Some(Detour::Throttled { .. }), records, .. }) => records.size_bytes(),
            _ => usize::MAX,
        }
    }
}

impl Shard {
    /// Reads in order until `max_bytes` is spent. Each result comes back with the label that its read was given.
    pub async fn read_all<P>(
        &self,
        consumer: Consumer,
        reads: Vec<(P, Read)>,
        max_bytes: usize,
        feed: Option<Arc<Feed>>,
    ) -> Vec<(P, Result<Fetched, ResponseError>)> {
        let mut results = Vec::with_capacity(reads.len());
        let mut spending = Spending::new(max_bytes);
        for (label, Read { partition: id, position }) in reads {
            let result = async { self.serving(id)?.fetch(&consumer, position, spending, feed.as_ref()).await }.await;
            spending.count(&result);
            results.push((label, result));
            runtime::yield_if_needed().await;
        }
        results
    }
}

impl Partition {
    async fn fetch(
        &self,
        consumer: &Consumer,
        position: Position,
        left: Spending,
        feed: Option<&Arc<Feed>>,
    ) -> Result<Fetched, ResponseError> {
        // A read from the disk takes time, in which the partition may grow, go or change its leader.
        let sessions = if consumer.is_read_committed { &self.stable_consumers } else { &self.consumers };
        feed.into_iter().for_each(|feed| sessions.borrow_mut().watch(feed));
        self.check_leader_epoch(position.leader_epoch)?;
        if !consumer.reads_followers {
            self.check_leader(None)?;
        }
        let detour = match consumer.rack.as_ref().and_then(|rack| self.replica_in(rack, position.offset)) {
            Some(node) => Some(Detour::Nearby(node)),
            None => self.divergence(position)?.map(|(epoch, end_offset)| Detour::Diverges(epoch, end_offset)),
        };
        let max_bytes = position.max_bytes.min(left.room_bytes);
        let (records, aborted) = match detour {
            None if consumer.is_read_committed => {
                self.log.read_committed(position.offset, max_bytes, left.is_first).await?
            }
            None => (self.log.read(Reader::Consumer, position.offset, max_bytes, left.is_first).await?, Vec::new()),
            Some(_) => Default::default(),
        };
        Ok(Fetched { aborted, ..self.fetched(records, position, detour) })
    }

    pub(super) fn fetched(&self, records: Records, position: Position, detour: Option<Detour>) -> Fetched {
        self.meter.on_read(records.size_bytes());
        let (high_watermark, start_offset) = (self.high_watermark(), self.log.start_offset());
        let (stable_offset, aborted) = (self.log.stable_offset(), Vec::new());
        Fetched { records, max_bytes: position.max_bytes, high_watermark, stable_offset, start_offset, aborted, detour }
    }

    /// The follower to which a leader in another rack sends a consumer.
    fn replica_in(&self, rack: &str, offset: Offset) -> Option<NodeId> {
        let view = self.shard.known_view();
        let is_near = |node| view.image.broker(node).is_some_and(|broker| broker.rack.as_deref() == Some(rack));
        let leader = self.leader().ok().filter(|_| !is_near(self.shard.node.config.node_id))?;
        leader.nearby_replica(offset, is_near)
    }

    fn divergence(&self, position: Position) -> Result<Option<(LeaderEpoch, Offset)>, ResponseError> {
        let Some(fetched_epoch) = position.last_fetched_epoch else { return Ok(None) };
        let end = self.end_of_epoch(fetched_epoch).filter(|_| position.offset >= self.log.start_offset());
        let (epoch, end_offset) = end.ok_or(ResponseError::OffsetOutOfRange)?;
        Ok((epoch < fetched_epoch || end_offset < position.offset).then_some((epoch, end_offset)))
    }
}
