//! Which brokers hold a new partition.
//!
//! - A partition's replicas are distinct, registered brokers.
//! - All new partitions of a topic have the same number of them.

use std::sync::Arc;

use kafka_protocol::ResponseError;

use crate::metadata::{Image, Partition};
use crate::protocol::ApiError;
use crate::types::NodeId;

/// Deals `count` partitions out to the brokers in turn, carrying on where the cluster's last partition left off.
pub(super) fn spread(image: &Image, count: usize, replication_factor: usize) -> Result<Arc<[Partition]>, ApiError> {
    let brokers: Vec<NodeId> = image.brokers().map(|broker| broker.id).collect();
    if !(1..=brokers.len()).contains(&replication_factor) {
        let message = format!(
            "A replication factor of {replication_factor} cannot be met by the {} registered broker(s). \
             Where the request gives none, it comes from default.replication.factor.",
            brokers.len()
        );
        return Err(ApiError::new(ResponseError::InvalidReplicationFactor, message));
    }
    let starting_at = |first| brokers.iter().copied().cycle().skip(first).take(replication_factor).collect();
    let turns: Vec<Partition> =
        (0..brokers.len()).map(starting_at).map(|it: Arc<[NodeId]>| Partition::new(it.clone(), it)).collect();
    Ok(turns.iter().cycle().skip(image.partition_count() % turns.len()).take(count).cloned().collect())
}

/// Checks the replicas that a client chose for each partition.
pub(super) fn assign(
    image: &Image,
    assignments: Vec<Vec<NodeId>>,
    replication_factor: usize,
) -> Result<Arc<[Partition]>, ApiError> {
    let place = |replicas: Vec<NodeId>| {
        check_replicas(image, &replicas, replication_factor).map_err(invalid_assignment)?;
        Ok(Partition::new(replicas.as_slice().into(), replicas.into()))
    };
    assignments.into_iter().map(place).collect()
}

pub(super) fn invalid_assignment(message: String) -> ApiError {
    ApiError::new(ResponseError::InvalidReplicaAssignment, message)
}

fn check_replicas(image: &Image, replicas: &[NodeId], replication_factor: usize) -> Result<(), String> {
    if replicas.is_empty() {
        return Err("The assignment gives a partition no replicas.".to_owned());
    }
    // However long the list, this ends within one step more than there are brokers.
    for (position, replica) in replicas.iter().enumerate() {
        if image.broker(*replica).is_none() {
            return Err(format!("The assignment names broker {replica}, which is not registered."));
        }
        if replicas[..position].contains(replica) {
            return Err(format!("The assignment names broker {replica} twice for one partition."));
        }
    }
    if replicas.len() != replication_factor {
        let count = replicas.len();
        return Err(format!("The assignment gives a partition {count} replica(s); others have {replication_factor}."));
    }
    Ok(())
}
