//! The owner's part of a fetch: reads its partitions, and parks the fetch on them if it is short of bytes.

use std::sync::Arc;

use kafka_protocol::ResponseError;

use super::{Partition, Shard};
use crate::log::Records;
use crate::purgatory::FetchWait;
use crate::runtime;
use crate::types::{LeaderEpoch, Offset, PartitionId};

/// Where a consumer stands in a partition.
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

pub struct Fetched {
    pub records: Records,
    /// What the fetch allowed for this partition.
    pub max_bytes: usize,
    pub high_watermark: Offset,
    pub start_offset: Offset,
    /// The last epoch that the consumer and this log share, and where it ends.
    pub diverging_epoch: Option<(LeaderEpoch, Offset)>,
}

impl Fetched {
    /// What a result counts towards `fetch.min.bytes`. Bad news is enough by itself, and so is a backlog.
    pub fn credit_bytes(result: &Result<Self, ResponseError>) -> usize {
        match result {
            Ok(Self { records, .. }) if records.is_backlog && records.size_bytes() > 0 => usize::MAX,
            Ok(Self { diverging_epoch: None, records, max_bytes, .. }) if records.has_more => {
                records.size_bytes().max(*max_bytes)
            }
            Ok(Self { diverging_epoch: None, records, .. }) => records.size_bytes(),
            _ => usize::MAX,
        }
    }
}

impl Shard {
    /// Reads in order until `max_bytes` is spent. Each result comes back with the label that its read was given.
    pub async fn read_all<P>(
        &self,
        reads: Vec<(P, Read)>,
        max_bytes: usize,
        wait: Option<Arc<FetchWait>>,
    ) -> Vec<(P, Result<Fetched, ResponseError>)> {
        let mut results = Vec::with_capacity(reads.len());
        let mut spent_bytes = 0;
        let mut is_first = true;
        for (label, Read { partition: id, position }) in reads {
            let partition = self.serving(id);
            let grown_before = partition.as_ref().map_or(0, |partition| partition.grown_bytes.get());
            let room_bytes = max_bytes.saturating_sub(spent_bytes);
            let result = async { partition?.fetch(position, room_bytes, is_first).await }.await;
            // A first partition that has records but gave none has waited for memory. Once is enough.
            is_first &= !result.as_ref().is_ok_and(|found| found.records.has_more || found.records.size_bytes() > 0);
            spent_bytes += result.as_ref().map_or(0, |fetched| fetched.records.size_bytes());
            if let Some(wait) = &wait {
                self.park_fetch(wait, id, Fetched::credit_bytes(&result), position.max_bytes, grown_before);
            }
            results.push((label, result));
            runtime::yield_if_needed().await;
        }
        results
    }

    fn park_fetch(&self, wait: &Arc<FetchWait>, id: PartitionId, found: usize, max_bytes: usize, grown_before: usize) {
        // A read from the disk takes time, in which the partition may have grown or gone.
        let Ok(partition) = self.partition(id) else { return wait.credit(usize::MAX) };
        let room_bytes = max_bytes.saturating_sub(found);
        let missed_bytes = partition.grown_bytes.get().wrapping_sub(grown_before).min(room_bytes);
        wait.credit(found.saturating_add(missed_bytes));
        if !wait.is_over() {
            partition.fetches.borrow_mut().park(wait.clone(), room_bytes - missed_bytes);
        }
    }
}

impl Partition {
    async fn fetch(&self, position: Position, room_bytes: usize, at_least_one: bool) -> Result<Fetched, ResponseError> {
        self.check_leader_epoch(position.leader_epoch)?;
        let diverging_epoch = self.divergence(position)?;
        let records = match diverging_epoch {
            None => self.log.read(position.offset, position.max_bytes.min(room_bytes), at_least_one).await?,
            Some(_) => Records::default(),
        };
        let (high_watermark, start_offset) = (self.high_watermark(), self.log.start_offset());
        Ok(Fetched { records, max_bytes: position.max_bytes, high_watermark, start_offset, diverging_epoch })
    }

    fn divergence(&self, position: Position) -> Result<Option<(LeaderEpoch, Offset)>, ResponseError> {
        let Some(fetched_epoch) = position.last_fetched_epoch else { return Ok(None) };
        let end = self.end_of_epoch(fetched_epoch).filter(|_| position.offset >= self.log.start_offset());
        let (epoch, end_offset) = end.ok_or(ResponseError::OffsetOutOfRange)?;
        Ok((epoch < fetched_epoch || end_offset < position.offset).then_some((epoch, end_offset)))
    }
}
