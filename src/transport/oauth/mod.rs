//! What OAUTHBEARER needs from an identity provider: its keys for a listener, and a token for a client.
//!
//! Everything here may wait for a file or a server, so a shard must not call it.

mod http;
mod keys;
mod token;

use std::fs::File;
use std::io::Read;

pub use keys::{begin, check_files, check_token};
pub use token::token;

/// The most that a key set or a token may hold.
const DOCUMENT_MAX_BYTES: u64 = 1 << 20;

/// The error follows the file's name in a sentence.
fn read_file(path: &str) -> Result<Vec<u8>, String> {
    let mut bytes = Vec::new();
    match File::open(path).and_then(|file| file.take(DOCUMENT_MAX_BYTES + 1).read_to_end(&mut bytes)) {
        Ok(size_bytes) if size_bytes as u64 <= DOCUMENT_MAX_BYTES => Ok(bytes),
        Ok(_) => Err(format!("is larger than {DOCUMENT_MAX_BYTES} bytes")),
        Err(error) => Err(format!("cannot be read: {error}")),
    }
}
