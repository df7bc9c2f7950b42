//! What the quorum's thread shows of the controller to any other, without a lock.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use crate::metadata::{Delta, Image, Partition};
use crate::metrics::figures::ClusterFigures;
use crate::types::PartitionId;

#[derive(Default)]
pub(super) struct Gauges {
    pub is_leading: AtomicBool,
    unclean_elections: AtomicU64,
}

impl Gauges {
    pub fn on_publish(&self, before: &Image, after: &Image, delta: &Delta) {
        if !self.is_leading.load(Relaxed) {
            return;
        }
        let whole = delta.changed.iter().filter_map(|id| before.topic_by_id(*id));
        let whole = whole.flat_map(|topic| (0..topic.partitions.len() as i32).map(|index| (topic.id, index)));
        let single = delta.partitions.iter().flat_map(|(topic, indexes)| indexes.iter().map(|index| (*topic, *index)));
        let ids = whole.chain(single).map(|(topic, index)| PartitionId { topic, index });
        let changes = ids.filter_map(|id| before.partition(id).zip(after.partition(id)));
        self.unclean_elections
            .fetch_add(changes.filter(|(before, after)| is_unclean(before, after)).count() as u64, Relaxed);
    }

    /// The counts of topics and partitions are left at zero.
    pub fn figures(&self, image: &Image) -> ClusterFigures {
        let brokers = |is_fenced| image.brokers().filter(|it| it.is_fenced == is_fenced).map(|it| it.id).collect();
        ClusterFigures {
            is_active_controller: self.is_leading.load(Relaxed),
            active_brokers: brokers(false),
            fenced_brokers: brokers(true),
            unclean_elections: self.unclean_elections.load(Relaxed),
            ..ClusterFigures::default()
        }
    }
}

/// A replica that a reassignment adds can join the ISR and take the lead in one change.
fn is_unclean(before: &Partition, after: &Partition) -> bool {
    let was_complete = |node| before.isr.contains(node) || before.eligible.contains(node);
    let completes_move = before.leader.is_some() && before.is_reassigning() && !after.is_reassigning();
    after.leader.is_some() && !completes_move && !after.isr.iter().any(was_complete)
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::types::NodeId;

    fn nodes(ids: &[i32]) -> Arc<[NodeId]> {
        ids.iter().copied().map(NodeId).collect()
    }

    #[test]
    fn an_election_is_unclean_only_if_no_complete_replica_is_in_the_new_isr() {
        let led_by = |isr: &[i32]| Partition::new(nodes(&[1, 2, 3]), nodes(isr));
        assert!(is_unclean(&led_by(&[1]), &led_by(&[2])));
        assert!(!is_unclean(&led_by(&[1, 2]), &led_by(&[2])));
        assert!(!is_unclean(&led_by(&[1]), &led_by(&[])));
        assert!(!is_unclean(&Partition { eligible: nodes(&[2]), ..led_by(&[]) }, &led_by(&[2])));
        assert!(!is_unclean(&Partition { adding: nodes(&[2]), ..led_by(&[1]) }, &led_by(&[2])));
    }
}
