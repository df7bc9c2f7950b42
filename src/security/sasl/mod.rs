//! SASL logins, for both ends: frames in, frames out.
//!
//! The caller brings the time, the random bytes and the stored credentials. A frame that comes in has lost its four
//! bytes of size, and one that goes out has them.

mod client;
mod failure;
mod oauth;
mod plain;
mod scram;
mod server;
#[cfg(test)]
mod tests;
mod token;

pub use client::{Client, ClientError, ClientStep, Proof};
pub use failure::{Failure, harmless};
pub use scram::ScramCredential;
pub use server::{AUTHENTICATE_VERSIONS, Directory, HANDSHAKE_VERSIONS, Server, Session, Step};
pub use token::{Bearer, KeySet, TokenError, expiry_ms};

/// Random bytes from the operating system, fresh for each login.
pub type Entropy = [u8; 24];
