//! The group coordinator for one partition of `__consumer_offsets`.
//!
//! It keeps classic groups, consumer groups (KIP-848) and their committed offsets. The caller
//! supplies the time and the topics in a [`Step`], and carries out its [`Effects`].
//!
//! - What must survive a restart changes only by applying a [`Record`], live and on load.
//! - Records are applied before they are written. So a reply may leave only once every earlier record
//!   is committed, and a coordinator whose append failed must be dropped and loaded again.
//! - Every request gets exactly one reply, though a join or a sync may get it in a later step.
//! - Whatever is kept is copied out of the request and counted in [`Coordinator::size_bytes`].

mod classic;
pub(crate) mod codec;
mod consumer;
mod coordinator;
pub(crate) mod deadlines;
mod embedded;
mod history;
mod limits;
mod messages;
mod offsets;
mod pending;
mod records;
mod roster;
mod scope;
mod signs;
mod standing;
mod state;
mod tally;
#[cfg(test)]
mod tests;
mod topics;

pub use codec::Malformed;
pub(crate) use consumer::Pattern;
pub use coordinator::Coordinator;
pub use history::{Cause, Event, EventKind};
pub(crate) use messages::responses;
pub use messages::{Caller, Commit, Effects, NewOffset, Request, Response, Rights, Step, Token};
pub use records::Record;
pub use signs::{Eviction, IdleMembers, Lapse, Signs, SlowHeart, excerpt};
pub use standing::Standing;
pub use topics::Topics;

/// An id or a name. Cloning one is cheap, and a reply can carry it as it is.
type Text = kafka_protocol::protocol::StrBytes;

/// The topic that holds every group's records.
pub const OFFSETS_TOPIC: &str = "__consumer_offsets";

/// The partition of the offsets topic that holds a group. Tools compute it too, with Java's string hash.
pub fn partition_for(group: &str, partition_count: i32) -> i32 {
    let hash = group.encode_utf16().fold(0i32, |hash, unit| hash.wrapping_mul(31).wrapping_add(unit.into()));
    hash.checked_abs().unwrap_or(0) % partition_count
}

/// Copies text that is to be kept. A slice of a request would hold the whole request in memory.
pub(crate) fn keep(text: &str) -> Text {
    Text::from_string(text.to_owned())
}

/// The private parsers that the targets in `fuzz/` call.
#[cfg(any(fuzzing, test))]
pub mod fuzzing {
    pub use super::consumer::Pattern;
    pub use super::embedded::{Subscription, read_assignment, subscribed_topics, write_assignment};
}
