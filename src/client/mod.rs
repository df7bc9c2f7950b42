//! A small blocking Kafka client, for the commands. A broker never uses it.
//!
//! - Every failure names the step at which it happened, and what to try.
//! - Every wait has a deadline, except the lookup of a name, which has the resolver's own.

mod cluster;
mod connection;
mod dialer;
mod error;
#[cfg(test)]
mod tests;

pub use cluster::{Cluster, Node};
pub use connection::{Connection, Pending};
pub use dialer::{Dialer, Security};
pub use error::{Error, Step};
