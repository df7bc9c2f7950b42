//! Which other nodes are alive, and which run speaks for each node id.
//!
//! - One run holds a node id at a time. Another gets it once the holder has hung up or fallen silent, and is refused
//!   if the holder proves that both were alive together.
//! - A node is gone once its connections have ended and its address turns a new one away. Safety rests on epochs, so
//!   a mistake here costs a failover and nothing more.

use std::collections::{BTreeMap, BTreeSet};

use super::{Effect, QuorumNode, Target};
use crate::config::Address;
use crate::metadata::Broker;
use crate::quorum::members::{MEMBERS_MAX, RaftId};
use crate::quorum::message::{Body, RunId, Sender};
use crate::types::NodeId;

/// For this long after a connection ends, a new one is tried at every tick. A dying process closes its listener last.
pub const EAGER_TICKS: u64 = 20;
/// Between later tries.
pub const REDIAL_TICKS: u64 = 5;

pub struct Peer {
    pub sender: Sender,
    pub heard: u64,
    /// When it last answered this node's Raft messages, which shows that it can hear too.
    pub answered: u64,
    /// When its last connection ended, if it has none.
    pub lost: Option<u64>,
}

#[derive(Default)]
pub struct Peers {
    by_node: BTreeMap<NodeId, Peer>,
    gone: BTreeSet<NodeId>,
}

impl Peers {
    pub fn get(&self, node: NodeId) -> Option<&Peer> {
        self.by_node.get(&node)
    }

    /// Those that have a connection.
    pub fn linked(&self) -> impl Iterator<Item = &Peer> {
        self.by_node.values().filter(|peer| peer.lost.is_none())
    }

    /// The connected run of a member.
    pub fn run_of(&self, member: RaftId) -> Option<RunId> {
        let peer = self.get(member.node()).filter(|peer| peer.lost.is_none() && peer.sender.raft_id() == member)?;
        Some(peer.sender.run)
    }

    pub fn is_gone(&self, node: NodeId) -> bool {
        self.gone.contains(&node)
    }

    /// A node that was never heard has been silent since this run began.
    pub fn silent_ticks(&self, node: NodeId, now: u64) -> u64 {
        now - self.get(node).map_or(0, |peer| peer.heard)
    }

    pub fn note_answer(&mut self, node: NodeId, now: u64) {
        if let Some(peer) = self.by_node.get_mut(&node) {
            peer.answered = now;
        }
    }

    pub fn prune(&mut self, now: u64, session_ticks: u64) {
        self.by_node.retain(|_, peer| peer.lost.is_none() || now - peer.heard <= session_ticks);
    }
}

impl QuorumNode {
    /// Notes that `sender` is alive, and says whether it speaks for its node id.
    pub(super) fn hear(&mut self, sender: &Sender) -> bool {
        let (node, now) = (sender.node, self.now);
        let is_full = self.peers.by_node.len() >= MEMBERS_MAX;
        match self.peers.by_node.get_mut(&node) {
            Some(peer) if peer.sender.run == sender.run => {
                (peer.heard, peer.lost) = (now, None);
                peer.sender.clone_from(sender);
                self.peers.gone.remove(&node);
                return true;
            }
            None if is_full => return false,
            _ => {}
        }

        if let Some(holder) = self.peers.get(node) {
            let is_member = |sender: &Sender| self.membership().get(sender.raft_id()).is_some();
            let is_alive = holder.lost.is_none() && now - holder.heard <= 2 * self.heartbeat_ticks() + REDIAL_TICKS;
            if is_alive && (is_member(&holder.sender) || !is_member(sender)) {
                self.send(Target::Run(holder.sender.run), Body::Challenge { rival: sender.run });
                return false;
            }
            self.forget_if_leader(node);
        }
        self.peers.by_node.insert(node, Peer { sender: sender.clone(), heard: now, answered: now, lost: None });
        self.peers.gone.remove(&node);
        self.greet_unanswered();
        self.review();
        true
    }

    pub(super) fn refuse_rival(&mut self, holder: &Sender, rival: RunId) {
        let reason = duplicate_id(holder.node);
        self.complain(format!("refused a second node with node.id {}", holder.node));
        self.send(Target::Run(rival), Body::Refusal { reason, is_final: true });
    }

    pub(super) fn on_lost(&mut self, run: RunId) {
        let Some(peer) = self.peers.by_node.values_mut().find(|peer| peer.sender.run == run) else { return };
        peer.lost = Some(self.now);
        let node = peer.sender.node;
        self.redial(node);
        self.probe_lost_brokers();
    }

    /// A node that is only a broker has no controller listener, so its listener for other brokers is tried.
    pub(super) fn probe_lost_brokers(&mut self) {
        let is_due = |broker: &&Broker| {
            let peer = self.peers.get(broker.id).filter(|peer| peer.sender.address.is_none());
            let lost_ticks = peer.and_then(|peer| Some(self.now - peer.lost?));
            let is_turn = lost_ticks.is_some_and(|count| count < EAGER_TICKS || count.is_multiple_of(REDIAL_TICKS));
            is_turn && !broker.is_fenced && !self.peers.is_gone(broker.id)
        };
        if self.setup.config.cluster.is_controller {
            let due: Vec<_> = self.image().brokers().filter(is_due).filter_map(|it| self.probed_address(it)).collect();
            self.effects.extend(due.into_iter().map(Effect::Probe));
        }
    }

    fn probed_address(&self, broker: &Broker) -> Option<Address> {
        let endpoint = broker.endpoint(&self.setup.config.replication.listener).or(broker.endpoints.first())?;
        Some(Address { host: endpoint.host.clone(), port: endpoint.port })
    }

    pub(super) fn on_refused(&mut self, address: &Address) {
        let members = self.membership().members.iter().filter(|member| member.address.as_ref() == Some(address));
        let brokers = self.image().brokers().filter(|broker| self.probed_address(broker).as_ref() == Some(address));
        let dialed = self.contacts.get(address).and_then(|contact| contact.node);
        let nodes: Vec<NodeId> = members.map(|it| it.node).chain(brokers.map(|it| it.id)).chain(dialed).collect();
        for node in nodes {
            let is_linked = node == self.node_id() || self.peers.get(node).is_some_and(|peer| peer.lost.is_none());
            if !is_linked && self.peers.gone.insert(node) {
                self.forget_if_leader(node);
                self.review();
            }
        }
    }

    fn forget_if_leader(&mut self, node: NodeId) {
        if self.consensus.leader().is_some_and(|leader| leader.node() == node) {
            tracing::info!("node {node}, which led the quorum, has stopped");
            let is_ahead = |other: &NodeId| *other < self.node_id() && *other != node && !self.peers.is_gone(*other);
            let rank = self.membership().voters().map(|voter| voter.node).filter(is_ahead).count();
            self.consensus.forget_leader(rank);
        }
    }
}

pub fn duplicate_id(node: NodeId) -> String {
    format!("another running node of the cluster has node.id {node}\n  try: give each node a node.id of its own")
}
