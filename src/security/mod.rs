//! Who a client is, and what it may do. Nothing here reads a clock, a file or a socket.

mod principal;

pub use principal::Principal;
