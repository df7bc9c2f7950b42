//! Who a client is, and what it may do. Nothing here reads a clock, a file or a socket.

mod mapping;
mod principal;

pub use mapping::PrincipalRules;
pub use principal::Principal;
