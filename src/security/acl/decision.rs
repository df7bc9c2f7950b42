//! What the ACLs let one client do.
//!
//! - A super user may do anything. For anyone else, an ACL that denies beats every one that allows.
//! - `allow.everyone.if.no.acl.found` opens only a resource that no ACL matches, whoever that ACL is for.

use std::net::IpAddr;

use super::index::Pattern;
use super::rule::{EVERY_USER, WILDCARD};
use super::{Acl, Acls, Operation, Operations, Resource, ResourceKind, host};
use crate::config::AuthorizerConfig;
use crate::security::Principal;

/// The name by which Apache asks whether a client may write to topics that no ACL names.
const ANY_TOPIC: &str = "hardcode";

/// Who asks, and from where.
#[derive(Clone, Copy, Debug)]
pub struct Subject<'a> {
    pub principal: &'a Principal,
    pub address: IpAddr,
}

impl Acls {
    /// All that `subject` may do to `resource`.
    pub fn operations(&self, config: &AuthorizerConfig, subject: Subject<'_>, resource: Resource<'_>) -> Operations {
        if config.super_users.contains(subject.principal.as_str()) {
            return Operations::ALL;
        }
        let (mut allowed, mut denied, mut has_acls) = (0, 0, false);
        for pattern in self.patterns_over(resource.kind(), resource.name()) {
            has_acls = true;
            for acl in self.about(pattern, subject) {
                *(if acl.is_allowed { &mut allowed } else { &mut denied }) |= acl.operations().0;
            }
        }
        if !has_acls && config.is_open_without_acls { Operations::ALL } else { Operations(allowed & !denied) }
    }

    /// The ACLs that deny this, which no other can make up for.
    pub fn denying<'a>(
        &'a self,
        subject: Subject<'a>,
        operation: Operation,
        resource: Resource<'a>,
    ) -> impl Iterator<Item = &'a Acl> {
        let patterns = self.patterns_over(resource.kind(), resource.name());
        patterns.flat_map(move |pattern| self.denials_of(pattern, subject, operation))
    }

    /// Whether there could be a topic that `subject` may write to.
    ///
    /// It may have to look at every ACL, so it comes in steps, between which the caller may yield. One `true` decides.
    pub fn writes_some_topic<'a>(
        &'a self,
        config: &AuthorizerConfig,
        subject: Subject<'a>,
    ) -> impl Iterator<Item = bool> + use<'a> {
        let (kind, write) = (ResourceKind::Topic, Operation::Write);
        let is_denied = move |pattern| self.denials_of(pattern, subject, write).next().is_some();
        let is_open = self.operations(config, subject, Resource::Topic(ANY_TOPIC)).contains(write);
        let is_shut = is_denied((kind, false, WILDCARD));
        let opens = move |acl: &'a Acl| {
            acl.is_allowed
                && acl.operations().contains(write)
                && [subject.principal.as_str(), EVERY_USER].contains(&&*acl.principal)
                && host::covers(&acl.host, subject.address)
                && !is_denied(acl.pattern())
                && (acl.pattern() == (kind, false, WILDCARD) || !self.prefixes_of(kind, &acl.name).any(is_denied))
        };
        std::iter::once(is_open).chain(self.of_kind(kind).take_while(move |_| !is_shut).map(opens))
    }

    fn denials_of<'a>(
        &'a self,
        pattern: Pattern<'a>,
        subject: Subject<'a>,
        operation: Operation,
    ) -> impl Iterator<Item = &'a Acl> {
        self.about(pattern, subject).filter(move |acl| !acl.is_allowed && acl.operations().contains(operation))
    }

    fn about<'a>(&'a self, pattern: Pattern<'a>, subject: Subject<'a>) -> impl Iterator<Item = &'a Acl> {
        let principals = [subject.principal.as_str(), EVERY_USER].into_iter();
        let acls = principals.flat_map(move |principal| self.of(pattern, Some(principal)));
        acls.filter(move |acl| host::covers(&acl.host, subject.address))
    }
}
