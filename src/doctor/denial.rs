//! A right that a client asked for and lacks.

use std::fmt;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::clients::Asks;
use super::words::harmless;
use crate::config::BrokerConfig;
use crate::metadata::Image;
use crate::security::{Acl, Operation, Principal, Resource, ResourceKind, Subject};

/// Advice needs whole names, so this is far more than other observations keep.
const NAME_MAX_BYTES: usize = 512;
/// The most denying ACLs that are charted for one right.
const OBSTACLES_MAX: usize = 4;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Denial {
    pub user: String,
    pub operation: Operation,
    pub kind: ResourceKind,
    pub name: String,
    pub address: IpAddr,
}

/// A denial that still stands.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Denied {
    pub denial: Denial,
    pub asks: Asks,
    /// The ACLs that deny it. While there are any, no grant helps.
    pub obstacles: Vec<Acl>,
}

impl Denial {
    pub fn new(subject: Subject<'_>, operation: Operation, resource: Resource<'_>) -> Self {
        let cut = |name: &str| name[..name.floor_char_boundary(NAME_MAX_BYTES)].to_owned();
        let (user, name) = (cut(subject.principal.name()), cut(resource.name()));
        Self { user, operation, kind: resource.kind(), name, address: subject.address.to_canonical() }
    }

    /// `None` if the right has been granted since.
    pub(super) fn review(self, asks: Asks, image: &Image, config: &BrokerConfig) -> Option<Denied> {
        let (principal, resource) = (Principal::user(&self.user), Resource::new(self.kind, &self.name)?);
        let subject = Subject { principal: &principal, address: self.address };
        // The right to write to any topic stands in for this one.
        let is_made_up_for = |it| image.acls().writes_some_topic(it, subject).any(|does| does);
        if image.allows(config, subject, self.operation, resource)
            || self.operation == Operation::IdempotentWrite && config.authorizer.as_ref().is_some_and(is_made_up_for)
        {
            return None;
        }
        let obstacles = image.acls().denying(subject, self.operation, resource).take(OBSTACLES_MAX).cloned().collect();
        Some(Denied { denial: self, asks, obstacles })
    }
}

impl fmt::Display for Denial {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let resource = Resource::new(self.kind, &self.name).map_or_else(|| self.name.clone(), |it| it.to_string());
        write!(formatter, "{} lacks {} on {}", harmless(&self.user), self.operation, harmless(&resource))
    }
}
