//! Moving a partition to other brokers.
//!
//! During a move the partition has its old replicas and its new ones. The old ones leave in the same change that
//! brings the last new one into the ISR.

use kafka_protocol::ResponseError;

use super::change::{Draft, Election};
use super::placement::{check_replicas, invalid_assignment};
use super::{ByTopic, Controller, Outcome};
use crate::metadata::{Partition, Topic};
use crate::protocol::ApiError;
use crate::types::{NodeId, PartitionId};

/// The replicas that a partition should have, or `None` to cancel its move.
pub type Move = Option<Vec<NodeId>>;

impl Controller<'_> {
    pub(super) fn reassign(&mut self, moves: ByTopic<Move>, may_change_factor: bool) -> Outcome {
        let image = self.image.clone();
        self.for_each_partition(moves, |changes, topic, index, partition, target| {
            if changes.has(PartitionId { topic: topic.id, index }) {
                return Err(ApiError::new(ResponseError::InvalidRequest, "The request moves this partition twice."));
            }
            let draft = match target {
                Some(target) => {
                    check_replicas(&image, &target).map_err(invalid_assignment)?;
                    begin(partition, &target, may_change_factor)?
                }
                None => cancel(topic, partition)?,
            };
            changes.settle(topic, index, draft, Election::IfNeeded);
            Ok(())
        })
    }
}

fn begin(partition: &Partition, target: &[NodeId], may_change_factor: bool) -> Result<Draft, ApiError> {
    let factor = partition.replication_factor();
    if !may_change_factor && target.len() != factor {
        let message = format!("The move would change the replication factor from {factor} to {}.", target.len());
        return Err(ApiError::new(ResponseError::InvalidReplicationFactor, message));
    }
    // One that an earlier move was still adding is no more one of the original replicas than before.
    let is_original = |node: &NodeId| partition.replicas.contains(node) && !partition.adding.contains(node);
    let is_complete = |node: &NodeId| partition.isr.contains(node) || partition.eligible.contains(node);
    let leaving = partition.replicas.iter().filter(|node| !target.contains(node));

    let mut draft = Draft::new(partition);
    draft.adding = target.iter().copied().filter(|node| !is_original(node)).collect();
    draft.removing = leaving.copied().filter(|node| is_original(node) || is_complete(node)).collect();
    draft.replicas = target.iter().chain(&draft.removing).copied().collect();
    Ok(draft)
}

fn cancel(topic: &Topic, partition: &Partition) -> Result<Draft, ApiError> {
    if !partition.is_reassigning() {
        return Err(ResponseError::NoReassignmentInProgress.into());
    }
    let complete = || partition.isr.iter().chain(partition.eligible.iter());
    let loses_records = complete().next().is_some() && complete().all(|node| partition.adding.contains(node));
    if loses_records && !topic.config.unclean_leader_election_enable {
        let message = "Only the new replicas hold all records. Cancelling needs unclean.leader.election.enable.";
        return Err(invalid_assignment(message.to_owned()));
    }
    let mut draft = Draft::new(partition);
    draft.replicas.retain(|node| !partition.adding.contains(node));
    draft.adding.clear();
    draft.removing.clear();
    Ok(draft)
}
