//! Who a client is, and what it may do. Nothing here reads a clock, a file or a socket.

mod acl;
mod mapping;
mod principal;
pub mod sasl;

pub use acl::{
    Acl, AclFilter, Acls, Operation, Operations, PatternFilter, Resource, ResourceKind, Subject, java_spelling,
};
pub use mapping::PrincipalRules;
pub use principal::Principal;
