//! The name under which a connection acts.

use std::fmt;
use std::sync::Arc;

const USER_PREFIX: &str = "User:";

/// Always of Apache's type `User`. Cloning it is cheap.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Principal(Arc<str>);

impl Principal {
    pub fn user(name: &str) -> Self {
        Self(format!("{USER_PREFIX}{name}").into())
    }

    /// A client that showed neither a certificate nor a password.
    pub fn anonymous() -> Self {
        Self::user("ANONYMOUS")
    }

    /// `alice`, as quotas name it.
    pub fn name(&self) -> &str {
        &self.0[USER_PREFIX.len()..]
    }

    /// `User:alice`, as ACLs name it.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Principal {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}
