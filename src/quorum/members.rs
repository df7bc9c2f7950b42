//! Who takes part in the quorum.
//!
//! - A member is one metadata log of one node. A node that lost its log comes back as another member.
//! - Only the node ids that founded the cluster have a seat, and a seat holds one voter at a time.

use std::collections::BTreeSet;

use raft::prelude::{ConfChange, ConfChangeType, ConfState};
use serde::{Deserialize, Serialize};

use crate::config::Address;
use crate::types::{DirectoryId, NodeId};

/// The most nodes in a cluster.
pub const MEMBERS_MAX: usize = 1024;

/// Raft's name for a member: the node's id above 32 bits of its log's id. Never zero, which Raft reserves.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct RaftId(pub u64);

impl RaftId {
    pub fn new(node: NodeId, directory: DirectoryId) -> Self {
        let (high, low) = directory.0.as_u64_pair();
        let mixed = high ^ low;
        Self(u64::from(node.0.cast_unsigned()) << 32 | u64::from((mixed ^ mixed >> 32) as u32).max(1))
    }

    pub fn node(self) -> NodeId {
        NodeId((self.0 >> 32) as i32)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    pub node: NodeId,
    /// Drawn when its metadata log was created.
    pub directory: DirectoryId,
    /// Its controller listener. A node that is only a broker has none.
    pub address: Option<Address>,
    pub is_voter: bool,
}

impl Member {
    pub fn raft_id(&self) -> RaftId {
        RaftId::new(self.node, self.directory)
    }
}

/// One step from one membership to the next. It adds or removes one voter at most, so majorities overlap.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum MemberChange {
    Put(Member),
    Remove(RaftId),
}

impl MemberChange {
    pub(super) fn to_raft(&self) -> ConfChange {
        let (change_type, RaftId(node_id)) = match self {
            Self::Put(member) if member.is_voter => (ConfChangeType::AddNode, member.raft_id()),
            Self::Put(member) => (ConfChangeType::AddLearnerNode, member.raft_id()),
            Self::Remove(id) => (ConfChangeType::RemoveNode, *id),
        };
        ConfChange { change_type, node_id, ..ConfChange::default() }
    }
}

/// The default is that of a node which has not joined a cluster.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Membership {
    /// The founder's directory. It tells apart two clusters that were given the same id.
    pub founding: Option<DirectoryId>,
    pub seats: BTreeSet<NodeId>,
    pub members: Vec<Member>,
}

impl Membership {
    pub fn get(&self, id: RaftId) -> Option<&Member> {
        self.members.iter().find(|member| member.raft_id() == id)
    }

    pub fn voters(&self) -> impl Iterator<Item = &Member> {
        self.members.iter().filter(|member| member.is_voter)
    }

    pub(super) fn apply(&mut self, change: &MemberChange) {
        let id = RaftId(change.to_raft().node_id);
        self.members.retain(|member| member.raft_id() != id);
        if let MemberChange::Put(member) = change {
            self.members.push(member.clone());
            self.members.sort_by_key(Member::raft_id);
        }
    }

    /// Whether Raft can run with it.
    pub(super) fn is_sound(&self) -> bool {
        let ids: BTreeSet<RaftId> = self.members.iter().map(Member::raft_id).collect();
        self.founding.is_some()
            && self.voters().next().is_some()
            && ids.len() == self.members.len()
            && ids.len() <= MEMBERS_MAX
    }

    pub(super) fn to_raft(&self) -> ConfState {
        let ids = |is_voter| self.members.iter().filter(move |it| it.is_voter == is_voter).map(|it| it.raft_id().0);
        ConfState::from((ids(true), ids(false)))
    }
}
