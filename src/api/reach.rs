//! The brokers as the clients of one listener see them.

use kafka_protocol::ResponseError;
use kafka_protocol::messages::BrokerId;

use super::Context;
use crate::metadata::{Broker, Endpoint, Image, Partition};
use crate::types::NodeId;

/// The brokers that clients are told of, with their addresses on a listener.
pub fn live_brokers<'a>(image: &'a Image, listener: &'a str) -> impl Iterator<Item = (&'a Broker, &'a Endpoint)> {
    image.brokers().filter(|broker| !broker.is_fenced).filter_map(|broker| Some((broker, broker.endpoint(listener)?)))
}

/// The broker that clients should take admin requests to. Any will do, since each forwards them.
pub fn controller_id(context: &Context, image: &Image) -> BrokerId {
    let live = live_brokers(image, &context.listener.name).map(|(broker, _)| broker.id);
    BrokerId(NodeId::to_wire(live.min_by_key(|id| *id != context.config().node_id)))
}

/// What the clients of one listener can reach.
pub struct Reach {
    /// Sorted.
    brokers: Vec<NodeId>,
    /// What a leader that lacks the listener is reported as.
    missing_listener: ResponseError,
}

impl Reach {
    pub fn new(context: &Context, image: &Image, missing_listener: ResponseError) -> Self {
        let brokers = live_brokers(image, &context.listener.name).map(|(broker, _)| broker.id).collect();
        Self { brokers, missing_listener }
    }

    /// The error code and the leader with which a partition is described.
    pub fn leader_of(&self, partition: &Partition) -> (i16, BrokerId) {
        match partition.leader {
            Some(leader) if self.has(leader) => (0, BrokerId(leader.0)),
            Some(_) => (self.missing_listener.code(), BrokerId(-1)),
            None => (ResponseError::LeaderNotAvailable.code(), BrokerId(-1)),
        }
    }

    pub fn offline_replicas(&self, partition: &Partition) -> Vec<BrokerId> {
        let is_offline = |node: &&NodeId| !self.has(**node) || partition.offline.contains(node);
        partition.replicas.iter().filter(is_offline).map(|node| BrokerId(node.0)).collect()
    }

    fn has(&self, node: NodeId) -> bool {
        self.brokers.binary_search(&node).is_ok()
    }
}
