//! One ACL, and the words that it is made of. [`Acl`] and the types in it are part of the metadata's stored form.

use std::fmt;
use std::sync::Arc;

use kafka_protocol::ResponseError;
use serde::{Deserialize, Serialize};

use super::host;

/// Every name, or every host.
pub(super) const WILDCARD: &str = "*";
pub(super) const EVERY_USER: &str = "User:*";
const CLUSTER_NAME: &str = "kafka-cluster";
/// The wire's numbers start here, after those for "unknown" and "any".
const FIRST_CODE: i8 = 2;
/// What an ACL counts as beside its text.
const FIELDS_BYTES: usize = 64;

/// In the order of the wire's numbers, and named as `kafka-acls` names them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Operation {
    All,
    Read,
    Write,
    Create,
    Delete,
    Alter,
    Describe,
    ClusterAction,
    DescribeConfigs,
    AlterConfigs,
    IdempotentWrite,
    CreateTokens,
    DescribeTokens,
    TwoPhaseCommit,
}

/// A set of operations, with the bits of an `authorized_operations` field.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Operations(pub(super) i32);

/// In the order of the wire's numbers. No request here is about the last two, but their ACLs are kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum ResourceKind {
    Topic,
    Group,
    Cluster,
    TransactionalId,
    DelegationToken,
    User,
}

/// What a request acts on. It need not exist.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resource<'a> {
    Topic(&'a str),
    Group(&'a str),
    Cluster,
    TransactionalId(&'a str),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Acl {
    pub kind: ResourceKind,
    /// Whether it is for all names that start with `name`.
    pub is_prefixed: bool,
    pub name: Arc<str>,
    pub principal: Arc<str>,
    pub host: Arc<str>,
    pub operation: Operation,
    pub is_allowed: bool,
}

impl Operation {
    #[rustfmt::skip]
    pub(super) const EACH: [Self; 14] = [
        Self::All, Self::Read, Self::Write, Self::Create, Self::Delete, Self::Alter, Self::Describe,
        Self::ClusterAction, Self::DescribeConfigs, Self::AlterConfigs, Self::IdempotentWrite, Self::CreateTokens,
        Self::DescribeTokens, Self::TwoPhaseCommit,
    ];

    pub fn from_wire(code: i8) -> Option<Self> {
        Self::EACH.into_iter().find(|operation| operation.to_wire() == code)
    }

    pub fn to_wire(self) -> i8 {
        self as i8 + FIRST_CODE
    }
}

impl fmt::Display for Operation {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, formatter)
    }
}

impl Operations {
    pub const ALL: Self = Self(-1);

    fn of(operations: &[Operation]) -> Self {
        Self(operations.iter().fold(0, |bits, operation| bits | 1 << operation.to_wire()))
    }

    pub fn contains(self, operation: Operation) -> bool {
        self.0 & 1 << operation.to_wire() != 0
    }

    /// The value of an `authorized_operations` field, which has only those that suit the resource.
    pub fn to_wire(self, resource: Resource<'_>) -> i32 {
        use Operation::*;
        let suitable: &[Operation] = match resource {
            Resource::Topic(_) => &[Read, Write, Create, Delete, Alter, Describe, DescribeConfigs, AlterConfigs],
            Resource::Group(_) => &[Read, Delete, Describe, DescribeConfigs, AlterConfigs],
            Resource::Cluster => {
                &[Create, Alter, Describe, ClusterAction, DescribeConfigs, AlterConfigs, IdempotentWrite]
            }
            Resource::TransactionalId(_) => &[Write, Describe, TwoPhaseCommit],
        };
        self.0 & Self::of(suitable).0
    }
}

impl ResourceKind {
    pub(super) const EACH: [Self; 6] =
        [Self::Topic, Self::Group, Self::Cluster, Self::TransactionalId, Self::DelegationToken, Self::User];

    pub fn from_wire(code: i8) -> Option<Self> {
        Self::EACH.into_iter().find(|kind| kind.to_wire() == code)
    }

    pub fn to_wire(self) -> i8 {
        self as i8 + FIRST_CODE
    }
}

impl<'a> Resource<'a> {
    pub fn new(kind: ResourceKind, name: &'a str) -> Option<Self> {
        [Self::Topic(name), Self::Group(name), Self::Cluster, Self::TransactionalId(name)]
            .into_iter()
            .find(|resource| resource.kind() == kind)
    }

    pub fn kind(self) -> ResourceKind {
        match self {
            Self::Topic(_) => ResourceKind::Topic,
            Self::Group(_) => ResourceKind::Group,
            Self::Cluster => ResourceKind::Cluster,
            Self::TransactionalId(_) => ResourceKind::TransactionalId,
        }
    }

    pub fn name(self) -> &'a str {
        match self {
            Self::Topic(name) | Self::Group(name) | Self::TransactionalId(name) => name,
            Self::Cluster => CLUSTER_NAME,
        }
    }

    /// What a client that lacks a right to it is told.
    pub fn refusal(self) -> ResponseError {
        match self {
            Self::Topic(_) => ResponseError::TopicAuthorizationFailed,
            Self::Group(_) => ResponseError::GroupAuthorizationFailed,
            Self::Cluster => ResponseError::ClusterAuthorizationFailed,
            Self::TransactionalId(_) => ResponseError::TransactionalIdAuthorizationFailed,
        }
    }
}

impl fmt::Display for Resource<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Topic(name) => write!(formatter, "topic {name}"),
            Self::Group(name) => write!(formatter, "group {name}"),
            Self::Cluster => formatter.write_str("the cluster"),
            Self::TransactionalId(name) => write!(formatter, "transactional id {name}"),
        }
    }
}

impl Acl {
    /// Says why it may not be created.
    pub fn check(&self) -> Result<(), String> {
        if self.kind == ResourceKind::Cluster && &*self.name != CLUSTER_NAME {
            Err(format!("The cluster's name in an ACL is {CLUSTER_NAME}."))
        } else if self.name.is_empty() {
            Err(format!("The resource's name is empty. Give {WILDCARD} for every name."))
        } else if !self.principal.contains(':') {
            Err(format!("The principal {0:.100} has no type. Try User:{0:.100}.", self.principal))
        } else {
            host::check(&self.host)
        }
    }

    pub fn size_bytes(&self) -> usize {
        FIELDS_BYTES + self.name.len() + self.principal.len() + self.host.len()
    }

    /// The operations that it speaks of. Only an allowing one implies others.
    pub(super) fn operations(&self) -> Operations {
        use Operation::*;
        match (self.operation, self.is_allowed) {
            (All, _) => Operations::ALL,
            (operation @ (Read | Write | Delete | Alter), true) => Operations::of(&[operation, Describe]),
            (AlterConfigs, true) => Operations::of(&[AlterConfigs, DescribeConfigs]),
            (operation, _) => Operations::of(&[operation]),
        }
    }
}
