//! Measures what clients use, and says how long one that is over its quota must wait. The caller supplies the time.
//!
//! - A client has one meter for the whole node, so its quota holds however its connections lie on the shards.
//! - That meter is behind a lock, which only the requests of a client that has a quota take.

mod allowance;
mod ledger;
mod rate;

pub use allowance::Allowance;
pub use ledger::Ledger;
pub use rate::{Rate, Windows};
