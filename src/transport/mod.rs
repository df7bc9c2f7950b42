//! TLS, and what SASL needs from outside the process, for every kind of connection.

mod blocking;
mod certificate;
mod der;
mod failure;
mod legacy;
pub mod listeners;
pub mod login;
pub mod oauth;
mod pem;
mod session;
mod stores;
mod stream;
mod timed;
mod tls;
mod trust;

pub use blocking::BlockingStream;
pub use certificate::Summary;
pub use failure::Failure;
pub use stream::{BURST_BYTES, Stream};
pub use timed::Timed;
pub use tls::{Tls, provider};

/// The private parsers that the targets in `fuzz/` call.
#[cfg(any(fuzzing, test))]
pub mod fuzzing {
    pub use super::pem::blocks;
    pub use super::stores::{identity, trusted};
    pub use super::trust::Trust;
}
