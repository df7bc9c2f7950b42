//! Transactions: the [`Coordinator`] of one partition of `__transaction_state`, and the [`Gate`] at each leader.
//!
//! The caller supplies the time in a [`Step`], and carries out its [`Effects`]. What a replica keeps of transactions
//! is in `replica::producers` and `replica::outcomes`.
//!
//! - What must survive a restart changes only by applying a [`Record`], live and on load.
//! - Records are applied before they are written. So a reply or a marker may leave only once every earlier record is
//!   committed, and a coordinator whose append failed must be dropped and loaded again.
//! - Every request gets exactly one reply, though it may come in a later step.
//! - A decided transaction's markers are sent until each is known to be committed.
//! - A partition opens a transaction only while the coordinator owes it a marker.

mod coordinator;
mod gate;
mod listing;
mod messages;
mod record;
mod rules;
#[cfg(test)]
mod tests;

pub use coordinator::Coordinator;
pub use gate::{Claim, Gate, Next};
pub use listing::Filter;
pub use messages::{
    Decision, Effects, MarkerOrder, Partitions, Producer, Protocol, Request, Response, Step, TopicPartition,
};
pub use record::{Record, by_topic};
pub use rules::LAST_EPOCH;

/// An id or a name. Cloning one is cheap, and a reply can carry it as it is.
type Text = kafka_protocol::protocol::StrBytes;

/// The topic that holds every transactional id's state. `group::partition_for` gives an id's partition.
pub const STATE_TOPIC: &str = "__transaction_state";
