//! Who holds a partition and who leads it, and the list of a topic's partitions.
//!
//! - The leader is in the ISR. The ISR and the eligible replicas are disjoint parts of the replicas.
//! - Each of them holds every record below the high watermark.

use std::ops::Index;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::types::{LeaderEpoch, NodeId, PartitionEpoch};

/// How many partitions are copied when one of them changes.
const CHUNK_PARTITIONS: usize = 64;

/// The state of one partition.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Partition {
    pub leader: Option<NodeId>,
    /// Rises when the leader changes, and when a replica is taken away. Not when only the ISR changes.
    pub leader_epoch: LeaderEpoch,
    /// Rises with every change.
    pub partition_epoch: PartitionEpoch,
    /// The preferred leader comes first. During a reassignment, it has the old replicas and the new.
    pub replicas: Arc<[NodeId]>,
    /// Empty when there is no leader.
    pub isr: Arc<[NodeId]>,
    /// Those that left an ISR too small for the high watermark to move, and so are still complete (KIP-966).
    pub eligible: Arc<[NodeId]>,
    /// Those that may have lost records since they were complete, the best first. It leads if no complete one is left.
    pub last_known: Arc<[NodeId]>,
    /// Those that a reassignment brings in.
    pub adding: Arc<[NodeId]>,
    /// Those that a reassignment will take away.
    pub removing: Arc<[NodeId]>,
    /// Those whose log folder has failed, until their broker restarts.
    pub offline: Arc<[NodeId]>,
}

impl Partition {
    /// A new partition. It is empty, so every replica that is up is in sync, and the first of them leads.
    pub fn new(replicas: Arc<[NodeId]>, isr: Arc<[NodeId]>) -> Self {
        Self { leader: isr.first().copied(), replicas, isr, ..Self::default() }
    }

    pub fn is_reassigning(&self) -> bool {
        !self.adding.is_empty() || !self.removing.is_empty()
    }

    /// The number of replicas, less those that a reassignment is still adding.
    pub fn replication_factor(&self) -> usize {
        self.replicas.len().saturating_sub(self.adding.len())
    }

    /// Whether the two differ in nothing but their epochs.
    pub fn is_placed_like(&self, other: &Self) -> bool {
        self.leader == other.leader && self.lists() == other.lists()
    }

    fn lists(&self) -> [&[NodeId]; 7] {
        [&self.replicas, &self.isr, &self.eligible, &self.last_known, &self.adding, &self.removing, &self.offline]
    }
}

/// A topic's partitions, by index. A clone shares everything, and a change copies only its neighbours.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Partitions {
    /// All but the last are full.
    chunks: Arc<[Arc<[Partition]>]>,
}

impl Partitions {
    pub fn len(&self) -> usize {
        self.chunks.last().map_or(0, |last| (self.chunks.len() - 1) * CHUNK_PARTITIONS + last.len())
    }

    pub fn is_empty(&self) -> bool {
        self.chunks.is_empty()
    }

    pub fn get(&self, index: usize) -> Option<&Partition> {
        self.chunks.get(index / CHUNK_PARTITIONS)?.get(index % CHUNK_PARTITIONS)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Partition> + Clone {
        self.chunks.iter().flat_map(|chunk| chunk.iter())
    }

    pub(super) fn get_mut(&mut self, index: usize) -> Option<&mut Partition> {
        let chunk = Arc::make_mut(&mut self.chunks).get_mut(index / CHUNK_PARTITIONS)?;
        Arc::make_mut(chunk).get_mut(index % CHUNK_PARTITIONS)
    }
}

impl Index<usize> for Partitions {
    type Output = Partition;

    fn index(&self, index: usize) -> &Partition {
        &self.chunks[index / CHUNK_PARTITIONS][index % CHUNK_PARTITIONS]
    }
}

impl FromIterator<Partition> for Partitions {
    fn from_iter<I: IntoIterator<Item = Partition>>(partitions: I) -> Self {
        let mut partitions = partitions.into_iter().peekable();
        let chunk = || partitions.peek().is_some().then(|| partitions.by_ref().take(CHUNK_PARTITIONS).collect());
        Self { chunks: std::iter::from_fn(chunk).collect() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_copies_one_chunk_and_leaves_the_original_alone() {
        let before: Partitions = std::iter::repeat_n(Partition::default(), 200).collect();
        let mut after = before.clone();
        after.get_mut(70).unwrap().leader = Some(NodeId(1));

        assert_eq!((before[70].leader, after[70].leader), (None, Some(NodeId(1))));
        assert_eq!((after.len(), after.iter().count(), after.get(200)), (200, 200, None));
        let shared = before.chunks.iter().zip(after.chunks.iter()).map(|(old, new)| Arc::ptr_eq(old, new));
        assert_eq!(shared.collect::<Vec<_>>(), [true, false, true, true]);
    }
}
