//! Access control lists, decided as Apache's `StandardAuthorizer` decides them.

mod decision;
mod filter;
mod host;
mod index;
mod rule;
#[cfg(test)]
mod tests;

pub use decision::Subject;
pub use filter::{AclFilter, PatternFilter};
pub use host::java_spelling;
pub use index::Acls;
pub use rule::{Acl, Operation, Operations, Resource, ResourceKind};
