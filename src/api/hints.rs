//! Leader hints (KIP-951): a client that asked the wrong broker is told which one leads, and where that is.

use crate::config::Listener;
use crate::metadata::{Broker, Endpoint, Image};
use crate::shard::Placed;
use crate::types::{LeaderEpoch, NodeId};

/// The leader of a partition, if it has one, and its epoch.
pub fn leader_of(placed: &Placed, index: i32) -> Option<(Option<NodeId>, LeaderEpoch)> {
    placed.topic.partition(index).map(|partition| (partition.leader, partition.leader_epoch))
}

/// Each of `leaders` once, with its endpoint on `listener`.
pub fn endpoints<'a>(
    image: &'a Image,
    listener: &'a Listener,
    mut leaders: Vec<NodeId>,
) -> impl Iterator<Item = (&'a Broker, &'a Endpoint)> {
    leaders.sort_unstable();
    leaders.dedup();
    let brokers = leaders.into_iter().filter_map(|leader| image.broker(leader));
    brokers.filter_map(|broker| Some((broker, broker.endpoint(&listener.name)?)))
}
