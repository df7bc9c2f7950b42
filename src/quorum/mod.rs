//! The metadata quorum: a log that Raft commits across the nodes, and the controller that runs on its leader.
//!
//! [`QuorumNode`] holds every rule and does no I/O. [`Quorum`] runs it with real threads, sockets and files.
//!
//! - A change is synced by a majority of the voters, then published, then answered.
//! - Any node takes commands, and forwards them to the leader.
//! - The thread that ticks and heartbeats waits for no disk and no peer.

mod blob;
mod carrier;
mod disk;
mod driver;
mod error;
mod gate;
mod gauges;
mod journal;
mod links;
mod lobby;
mod members;
mod message;
mod node;
mod store;
#[cfg(test)]
mod tests;
mod wire;

pub use driver::{Publish, Quorum, QuorumHandle, Reply, Report};
pub use error::QuorumError;
pub use journal::verify;
pub use members::{MEMBERS_MAX, Member, MemberChange, Membership, RaftId};
pub use message::{Body, Message, Position, Request, RunId, Sender, Step, Verdict};
pub use node::{Effect, Input, Milestone, QuorumNode, REQUESTS_MAX, Setup, TICK_MS, Target, Write};
pub use store::{Owner, Payload, Snapshot, Stored};

fn encode(value: &impl serde::Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("plain data has a postcard form")
}

/// The private parsers that the targets in `fuzz/` call.
#[cfg(any(fuzzing, test))]
pub mod fuzzing {
    pub use super::wire::{WireError, denial, encode_frame, preamble, read_frame, read_preamble};

    pub fn read_log(folder: &std::path::Path) -> Result<Vec<super::Stored>, super::QuorumError> {
        super::disk::Log::open(folder).map(|(_, frames)| frames)
    }
}
