//! What nodes say to each other on the controller listener.
//!
//! Postcard stores a variant by its position and a field by its order, so these types are the format. Each message
//! stands alone: any may be lost, late or out of order.

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::members::RaftId;
use super::store::{Payload, Snapshot};
use crate::config::Address;
use crate::controller::{Command, Outcome};
use crate::protocol::ApiError;
use crate::types::{DirectoryId, NodeId};

/// Names one run of a node's process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct RunId(pub Uuid);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Message {
    pub sender: Sender,
    pub body: Body,
}

/// Who is speaking.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sender {
    pub node: NodeId,
    pub directory: DirectoryId,
    pub run: RunId,
    /// Its controller listener. A node that is only a broker has none.
    pub address: Option<Address>,
    /// `None` if it has neither joined a cluster nor been told of one by `CLUSTER_ID`.
    pub cluster_id: Option<String>,
    /// `None` while its log is empty.
    pub founding: Option<DirectoryId>,
}

impl Sender {
    pub fn raft_id(&self) -> RaftId {
        RaftId::new(self.node, self.directory)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Body {
    /// The heartbeat that every node sends to every controller, so that a new leader already knows who is alive.
    Greeting {
        dialed: Address,
    },
    /// Answers a greeting.
    Welcome {
        dialed: Address,
        has_partitions: bool,
    },
    /// Says why the receiver is not admitted. It is final if the sender has reason to think that it is in the right.
    Refusal {
        reason: String,
        is_final: bool,
    },
    /// Asks a run to prove that it outlived the start of another with its node id.
    Challenge {
        rival: RunId,
    },
    /// Answers a challenge.
    Proof {
        rival: RunId,
    },
    Raft {
        to: RaftId,
        term: u64,
        step: Step,
    },
    /// Goes to the leader.
    Request {
        id: u64,
        request: Request,
    },
    /// `None` if the sender cannot decide now, and has done nothing.
    Answer {
        id: u64,
        verdict: Option<Verdict>,
    },
}

impl Body {
    /// Whether a node needs it to catch up with a leader, or to learn that it must not. None of these is a vote.
    pub(super) fn is_for_a_follower(&self) -> bool {
        match self {
            Self::Raft { step, .. } => matches!(step, Step::Append { .. } | Step::Heartbeat { .. } | Step::Snapshot(_)),
            Self::Refusal { .. } | Self::Challenge { .. } | Self::Answer { .. } => true,
            Self::Greeting { .. } | Self::Welcome { .. } | Self::Proof { .. } | Self::Request { .. } => false,
        }
    }
}

/// What only the leader can answer.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Request {
    Change(Command),
    DescribeQuorum,
}

/// An outcome that holds if the entry at `index` is committed with this `term`. Otherwise nothing was changed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Verdict {
    pub index: u64,
    pub term: u64,
    pub outcome: Result<Outcome, ApiError>,
}

/// A place in the log.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Position {
    pub index: u64,
    pub term: u64,
}

/// The messages of Raft that are in use.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Step {
    /// Each entry comes with its term.
    Append {
        after: Position,
        entries: Vec<(u64, Payload)>,
        commit: u64,
    },
    /// With a `mismatch`, the entries after `index` were not taken, and the leader should try from there.
    Appended {
        index: u64,
        mismatch: Option<Position>,
        commit: u64,
    },
    Heartbeat {
        commit: u64,
    },
    Alive {
        commit: u64,
    },
    Campaign {
        is_trial: bool,
        is_handover: bool,
        last: Position,
        commit: Position,
    },
    Vote {
        is_trial: bool,
        is_granted: bool,
        commit: Position,
    },
    Snapshot(Snapshot),
    /// The leader is stopping, and has picked the receiver.
    TakeOver,
}

impl Request {
    /// Whether doing it twice is as good as doing it once.
    pub(super) fn is_repeatable(&self) -> bool {
        match self {
            Self::Change(command) => command.is_repeatable(),
            Self::DescribeQuorum => true,
        }
    }

    pub(super) fn is_from_client(&self) -> bool {
        matches!(self, Self::Change(command) if command.is_from_client())
    }

    pub(super) fn is_answered_by(&self, outcome: &Outcome) -> bool {
        match self {
            Self::Change(command) => command.is_answered_by(outcome),
            Self::DescribeQuorum => matches!(outcome, Outcome::Quorum(_)),
        }
    }
}
