//! Warns when a topic whose records have keys gets more partitions, because producers then send most keys elsewhere.
//!
//! Whether it has keys is read from the ends of its logs at that moment. So produces pay nothing for it, and it holds
//! after a restart.

use std::rc::Rc;

use kafka_protocol::ResponseError;

use super::{Partition, Shard, Update, View};
use crate::log::Reader;
use crate::record::{self, Batch};
use crate::runtime;
use crate::runtime::lanes::ShardId;
use crate::types::Offset;

/// How many of this node's replicas of the topic are looked at.
const PARTITIONS_MAX: usize = 32;
/// How many batches are read of each, since the last ones may be transactions' markers.
const BATCHES_MAX: usize = 4;

impl Shard {
    /// The first shard speaks for the node.
    pub(super) fn warn_of_moved_keys(&self, before: &View, update: &Update) {
        if self.id != ShardId::FIRST {
            return;
        }
        let mut grown = Vec::new();
        for id in &update.delta.changed {
            if let (Ok(old), Ok(new)) = (before.by_id(id.0), update.view.by_id(id.0))
                && new.topic.partitions.len() > old.topic.partitions.len()
            {
                grown.push((old.clone(), new.topic.partitions.len()));
            }
        }
        if grown.is_empty() {
            return;
        }
        runtime::run_now(async move {
            for (old, to) in grown {
                let (name, from) = (&old.topic.name, old.topic.partitions.len());
                let owners = (0..from as i32).filter_map(|index| old.owner(index).ok()).take(PARTITIONS_MAX);
                let answers = Self::current().ask_owners(owners.map(|owner| Ok((owner, ()))), ends_with_keys).await;
                if answers.contains(&Ok(true)) {
                    tracing::warn!(
                        "topic {name} has keyed records and grew from {from} to {to} partitions: about {}% of keys \
                         move to another partition, so their new records may be read before their old ones; \
                         partitions cannot shrink",
                        moved_percent(from, to)
                    );
                }
            }
        });
    }
}

async fn ends_with_keys(partition: Rc<Partition>, (): ()) -> Result<bool, ResponseError> {
    let mut end = partition.high_watermark();
    for _ in 0..BATCHES_MAX {
        let read = partition.log.read(Reader::Consumer, Offset(end.0 - 1), 0, true);
        let bytes = read.await?.to_vec().map_err(|_| ResponseError::KafkaStorageError)?;
        let Ok(Batch { header, bytes }) = Batch::parse(&bytes) else { break };
        if !header.is_control() {
            let mut checker = partition.shard.checker();
            let records = record::records(bytes, checker.inflater());
            let has_keys = records.is_ok_and(|records| records.flatten().any(|record| record.key.is_some()));
            checker.inflater().shrink();
            return Ok(has_keys);
        }
        end = header.base_offset();
    }
    Ok(false)
}

/// A key's partition is its hash modulo the count. The two remainders agree for `gcd` of every `to` hashes.
fn moved_percent(from: usize, to: usize) -> usize {
    let (mut divisor, mut rest) = (to, from);
    while rest > 0 {
        (divisor, rest) = (rest, divisor % rest);
    }
    100 * (to - divisor) / to
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_share_of_moved_keys_is_what_counting_them_gives() {
        for (from, to) in [(1, 2), (3, 4), (6, 12), (6, 8), (12, 40)] {
            let moved = (0..from * to).filter(|hash| hash % from != hash % to).count();
            assert_eq!(moved_percent(from, to), 100 * moved / (from * to));
        }
    }
}
