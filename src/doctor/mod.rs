//! The doctor: what is observed about clients, and the rules that turn figures into findings.
//!
//! Each node writes a [`Chart`]. The rules read the charts of as many nodes as could be asked, and nothing else.
//!
//! - A healthy cluster, idle or comfortably loaded, has no findings.
//! - A finding has its evidence in figures, and one change to make.
//! - Whatever a client chose to call itself, a finding is printable text.

mod chart;
mod clients;
mod denial;
mod finding;
mod observer;
mod recent;
mod rules;
mod survey;
#[cfg(test)]
mod tests;
pub mod words;

pub use chart::{Buffer, Chart, DamageNote, Expiry, Happening, Setup};
pub use clients::{Batches, Client, Clients, Link};
pub use denial::Denial;
pub use finding::{Finding, Id, Severity};
pub use observer::{Observations, Observer, Spell};
pub use rules::{Case, Unreached, diagnose};
pub use survey::{Likeness, Survey};
