//! Which brokers hold a new partition.
//!
//! - A partition's replicas are distinct, registered brokers, and at least one of them is active.
//! - All new partitions of a topic have the same number of them.
//! - Unless the client chooses, no rack gets a second replica while another has none.

use std::collections::BTreeMap;
use std::sync::Arc;

use kafka_protocol::ResponseError;

use crate::metadata::{Broker, Image, Partition};
use crate::protocol::ApiError;
use crate::types::NodeId;

/// Deals `count` partitions out to the active brokers in turn, carrying on where the cluster's last one left off.
pub(super) fn spread(image: &Image, count: usize, replication_factor: usize) -> Result<Arc<[Partition]>, ApiError> {
    let brokers = alternating_racks(image);
    let leaders: Vec<usize> = (0..brokers.len()).filter(|place| brokers[*place].is_active()).collect();
    if leaders.is_empty() || !(1..=brokers.len()).contains(&replication_factor) {
        let message = format!(
            "A replication factor of {replication_factor} cannot be met by the {} registered broker(s), of which {} \
             are up. Where the request gives none, it comes from default.replication.factor.",
            brokers.len(),
            leaders.len()
        );
        return Err(ApiError::new(ResponseError::InvalidReplicationFactor, message));
    }
    // Each round gives a leader other followers, so that its partitions spread over all brokers when it fails.
    let period = leaders.len() * (brokers.len() - 1).max(1);
    let place = |turn: usize| {
        let replicas = pick(&brokers, leaders[turn % leaders.len()], turn / leaders.len(), replication_factor);
        new_partition(image, replicas)
    };
    let turns: Vec<Partition> = (image.partition_count()..).take(count.min(period)).map(place).collect();
    Ok(turns.iter().cycle().take(count).cloned().collect())
}

/// The first broker of each rack, then the second of each, and so on.
fn alternating_racks(image: &Image) -> Vec<&Broker> {
    let mut counts = BTreeMap::new();
    let mut ranked = Vec::new();
    for broker in image.brokers() {
        ranked.push((*counts.entry(&broker.rack).and_modify(|count| *count += 1).or_insert(0), broker));
    }
    ranked.sort_by_key(|(rank, broker)| (*rank, &broker.rack));
    ranked.into_iter().map(|(_, broker)| broker).collect()
}

fn pick(brokers: &[&Broker], leader: usize, round: usize, replication_factor: usize) -> Vec<NodeId> {
    let mut others = [&brokers[leader + 1..], &brokers[..leader]].concat();
    let shift = round % others.len().max(1);
    others.rotate_left(shift);

    let mut replicas = vec![brokers[leader].id];
    let mut by_rack = BTreeMap::from([(&brokers[leader].rack, 1)]);
    while replicas.len() < replication_factor {
        let cost = |place: &usize| (by_rack.get(&others[*place].rack).copied(), !others[*place].is_active());
        let follower = others.remove((0..others.len()).min_by_key(cost).expect("there are enough brokers"));
        *by_rack.entry(&follower.rack).or_default() += 1;
        replicas.push(follower.id);
    }
    replicas
}

fn new_partition(image: &Image, replicas: Vec<NodeId>) -> Partition {
    let isr = replicas.iter().copied().filter(|node| image.broker(*node).is_some_and(Broker::is_active)).collect();
    Partition::new(replicas.into(), isr)
}

/// Checks the replicas that a client chose for each partition.
pub(super) fn assign(
    image: &Image,
    assignments: Vec<Vec<NodeId>>,
    replication_factor: usize,
) -> Result<Arc<[Partition]>, ApiError> {
    let place = |replicas: Vec<NodeId>| {
        check_replicas(image, &replicas)?;
        let count = replicas.len();
        if count != replication_factor {
            return Err(format!(
                "The assignment gives a partition {count} replica(s); others have {replication_factor}."
            ));
        }
        let partition = Some(new_partition(image, replicas)).filter(|partition| partition.leader.is_some());
        partition.ok_or_else(|| "The assignment gives a partition only brokers that are down.".to_owned())
    };
    assignments.into_iter().map(place).collect::<Result<_, _>>().map_err(invalid_assignment)
}

pub(super) fn invalid_assignment(message: String) -> ApiError {
    ApiError::new(ResponseError::InvalidReplicaAssignment, message)
}

pub(super) fn check_replicas(image: &Image, replicas: &[NodeId]) -> Result<(), String> {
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
    Ok(())
}
