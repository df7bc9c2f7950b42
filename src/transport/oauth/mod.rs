//! What OAUTHBEARER needs from an identity provider: its keys for a listener, and a token for a client.
//!
//! Everything here may wait for a file or a server, so a shard must not call it.

mod http;
mod keys;
mod token;

pub use keys::{check_files, check_token, follow};
pub use token::token;

/// The most that a key set or a token may hold.
const DOCUMENT_MAX_BYTES: u64 = 1 << 20;
