//! The HTTP listener: the status page, `/metrics`, `/health` and `/ready`.
//!
//! It runs on plain threads, so that it answers while the node starts and when a shard is stuck, and so that no
//! shard spends time on text or on a slow scraper. It only reads.

mod message;
mod process;
mod routes;
mod server;
mod site;
mod status;
mod token;

pub use server::{ListenError, listen};
pub use site::{Site, Stage};

/// The private parsers that the targets in `fuzz/` call.
#[cfg(any(fuzzing, test))]
pub mod fuzzing {
    pub use super::message::{Request, Status};
    pub use super::status::file;
    pub use super::token::check;
}
