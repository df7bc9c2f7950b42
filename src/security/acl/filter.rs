//! The filters of DescribeAcls and DeleteAcls. They compare text: a wildcard in one finds only ACLs that have it.

use serde::{Deserialize, Serialize};

use super::{Acl, Acls, Operation, ResourceKind};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum PatternFilter {
    /// Literal and prefixed patterns with exactly the name.
    #[default]
    Any,
    /// Every pattern that applies to a resource of the name.
    Match,
    Literal,
    Prefixed,
}

/// `None` lets anything through.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct AclFilter {
    pub kind: Option<ResourceKind>,
    pub pattern: PatternFilter,
    pub name: Option<String>,
    pub principal: Option<String>,
    pub host: Option<String>,
    pub operation: Option<Operation>,
    pub is_allowed: Option<bool>,
}

impl AclFilter {
    /// Each ACL that had to be looked at, as `Some` if it passes. So the caller can count the work, or yield.
    pub fn search<'a>(&'a self, acls: &'a Acls) -> impl Iterator<Item = Option<&'a Acl>> {
        let kinds = ResourceKind::EACH.into_iter().filter(|kind| self.kind.is_none_or(|wanted| wanted == *kind));
        kinds.flat_map(|kind| self.candidates(acls, kind)).map(|acl| self.passes(acl).then_some(acl))
    }

    fn candidates<'a>(&'a self, acls: &'a Acls, kind: ResourceKind) -> Box<dyn Iterator<Item = &'a Acl> + 'a> {
        let of = move |pattern| acls.of(pattern, self.principal.as_deref());
        match (self.name.as_deref(), self.pattern) {
            (None, _) => Box::new(acls.of_kind(kind)),
            (Some(name), PatternFilter::Match) => Box::new(acls.patterns_over(kind, name).flat_map(of)),
            (Some(name), _) => Box::new([(kind, false, name), (kind, true, name)].into_iter().flat_map(of)),
        }
    }

    /// Checks all but the kind and the name.
    fn passes(&self, acl: &Acl) -> bool {
        let other_pattern = if acl.is_prefixed { PatternFilter::Literal } else { PatternFilter::Prefixed };
        self.pattern != other_pattern
            && self.principal.as_deref().is_none_or(|principal| principal == &*acl.principal)
            && self.host.as_deref().is_none_or(|host| host == &*acl.host)
            && self.operation.is_none_or(|operation| operation == acl.operation)
            && self.is_allowed.is_none_or(|is_allowed| is_allowed == acl.is_allowed)
    }
}
