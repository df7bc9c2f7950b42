//! Elections that are asked for: of the preferred leader, or of any replica where there is no leader.

use kafka_protocol::ResponseError;

use super::change::{Changes, Draft, Election};
use super::{ByTopic, Controller, Outcome};
use crate::metadata::{Partition, Topic};
use crate::protocol::ApiError;
use crate::types::PartitionId;

impl Controller<'_> {
    pub(super) fn elect_leaders(&mut self, is_unclean: bool, partitions: Option<ByTopic<()>>) -> Outcome {
        let is_needed = |partition: &Partition| match partition.leader {
            Some(leader) => !is_unclean && partition.replicas.first() != Some(&leader),
            None => true,
        };
        let needy = |topic: &Topic| {
            let indexes =
                topic.partitions.iter().zip(0..).filter(|(it, _)| is_needed(it)).map(|(_, index)| (index, ()));
            Some((topic.name.to_string(), indexes.collect::<Vec<_>>())).filter(|(_, indexes)| !indexes.is_empty())
        };
        let partitions = partitions.unwrap_or_else(|| self.image.topics().filter_map(|topic| needy(topic)).collect());

        self.for_each_partition(partitions, |changes, topic, index, partition, ()| {
            if !is_needed(partition) || changes.has(PartitionId { topic: topic.id, index }) {
                return Err(ResponseError::ElectionNotNeeded.into());
            }
            if is_unclean {
                let leader = changes.settle(topic, index, Draft::new(partition), Election::Unclean);
                leader.map(drop).ok_or(ResponseError::EligibleLeadersNotAvailable.into())
            } else if partition.replicas.first().is_some_and(|preferred| partition.isr.contains(preferred)) {
                changes.settle(topic, index, Draft::new(partition), Election::Preferred);
                Ok(())
            } else {
                Err(ResponseError::PreferredLeaderNotAvailable.into())
            }
        })
    }

    /// Decides each partition that exists, and gathers the changes in one record.
    pub(super) fn for_each_partition<T>(
        &mut self,
        topics: ByTopic<T>,
        mut decide: impl FnMut(&mut Changes, &Topic, i32, &Partition, T) -> Result<(), ApiError>,
    ) -> Outcome {
        let mut changes = Changes::new(&self.image);
        let mut results = Vec::new();
        for (name, items) in topics {
            let topic = self.image.topic(&name);
            let decide_one = |(index, item)| match topic.and_then(|topic| Some((topic, topic.partition(index)?))) {
                Some((topic, partition)) => (index, decide(&mut changes, topic, index, partition, item)),
                None => (index, Err(ResponseError::UnknownTopicOrPartition.into())),
            };
            results.push((name, items.into_iter().map(decide_one).collect()));
        }
        self.emit_changes(changes);
        Outcome::ByTopic(results)
    }
}
