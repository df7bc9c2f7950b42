//! Changes of the ISR, which only a partition's leader may ask for.
//!
//! - A request counts only if it was made from the partition's present state, by the present run of its leader.
//! - A replica is admitted only in the run that the leader saw catch up (KIP-903): a later run may have an empty disk.

use kafka_protocol::ResponseError;
use serde::{Deserialize, Serialize};

use super::change::{Changes, Draft, Election};
use super::{Controller, Outcome};
use crate::metadata::Partition;
use crate::protocol::ApiError;
use crate::types::{BrokerEpoch, LeaderEpoch, NodeId, PartitionEpoch, PartitionId};

/// The ISR that a leader wants, and the state from which it decided so.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct IsrChange {
    pub partition: PartitionId,
    pub leader_epoch: LeaderEpoch,
    pub partition_epoch: PartitionEpoch,
    /// Each member with the epoch of its last fetch. That of one which is in the ISR already is not looked at.
    pub isr: Vec<(NodeId, BrokerEpoch)>,
}

impl Controller<'_> {
    pub(super) fn alter_partitions(
        &mut self,
        broker: NodeId,
        broker_epoch: BrokerEpoch,
        wanted: &[IsrChange],
    ) -> Result<Outcome, ApiError> {
        self.current_run(broker, broker_epoch)?;
        let mut changes = Changes::new(&self.image);
        // A leader that lost an answer asks for the ISR that it has, so that its earlier request can no longer pass.
        changes.renews_epochs = true;
        let checked: Vec<_> = wanted.iter().map(|change| self.alter_partition(broker, change, &mut changes)).collect();
        self.emit_changes(changes);

        let result = |(check, change): (Result<(), ResponseError>, &IsrChange)| {
            check?;
            Ok(self.image.partition(change.partition).expect("it was checked").clone())
        };
        Ok(Outcome::Partitions(checked.into_iter().zip(wanted).map(result).collect()))
    }

    fn alter_partition(&self, broker: NodeId, change: &IsrChange, changes: &mut Changes) -> Result<(), ResponseError> {
        let topic = self.image.topic_by_id(change.partition.topic).ok_or(ResponseError::UnknownTopicId)?;
        let partition = topic.partition(change.partition.index).ok_or(ResponseError::UnknownTopicOrPartition)?;
        if changes.has(change.partition) {
            return Err(ResponseError::InvalidUpdateVersion);
        }
        self.check_isr_change(broker, partition, change)?;

        let mut draft = Draft::new(partition);
        draft.isr = change.isr.iter().map(|(member, _)| *member).collect();
        changes.settle(topic, change.partition.index, draft, Election::IfNeeded);
        Ok(())
    }

    fn check_isr_change(&self, broker: NodeId, partition: &Partition, change: &IsrChange) -> Result<(), ResponseError> {
        if change.leader_epoch != partition.leader_epoch {
            return Err(ResponseError::FencedLeaderEpoch);
        }
        if partition.leader != Some(broker) {
            return Err(ResponseError::InvalidRequest);
        }
        if change.partition_epoch != partition.partition_epoch {
            return Err(ResponseError::InvalidUpdateVersion);
        }
        let is_member = |replica: &NodeId| change.isr.iter().any(|(member, _)| member == replica);
        // This also refuses a list that names a replica twice.
        if !is_member(&broker) || partition.replicas.iter().filter(|it| is_member(it)).count() != change.isr.len() {
            return Err(ResponseError::InvalidRequest);
        }
        let may_join = |(member, epoch): &(NodeId, BrokerEpoch)| {
            let is_that_run = self.image.broker(*member).is_some_and(|it| it.is_active() && it.epoch == *epoch);
            partition.isr.contains(member) || (is_that_run && !partition.offline.contains(member))
        };
        if change.isr.iter().all(may_join) { Ok(()) } else { Err(ResponseError::IneligibleReplica) }
    }
}
