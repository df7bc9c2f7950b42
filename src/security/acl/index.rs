//! All ACLs of a cluster, in one ordered set.
//!
//! - A clone shares everything, and a change copies only its own path.
//! - Finding the ACLs of one resource and one principal takes a few searches, however many others there are.

use std::borrow::Borrow;
use std::cmp::Ordering;
use std::ops::Bound;
use std::sync::Arc;

use imbl::OrdSet;

use super::rule::WILDCARD;
use super::{Acl, Operation, ResourceKind};

/// The resources that some ACLs are for: their kind, whether the name is a prefix, and the name.
pub(super) type Pattern<'a> = (ResourceKind, bool, &'a str);

/// A place in the set, which needs no copy of any name. It sorts as [`Acl`] does.
type Key<'a> = (Pattern<'a>, &'a str, Option<(&'a str, Operation, bool)>);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Acls(Arc<Contents>);

#[derive(Clone, Debug, Default, PartialEq)]
struct Contents {
    set: OrdSet<Acl>,
    size_bytes: usize,
}

impl Acls {
    pub fn len(&self) -> usize {
        self.0.set.len()
    }

    pub fn is_empty(&self) -> bool {
        self.0.set.is_empty()
    }

    pub fn size_bytes(&self) -> usize {
        self.0.size_bytes
    }

    /// Whether one is an unchanged clone of the other. It takes no time, unlike a comparison.
    pub fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// Those of one resource pattern come together.
    pub fn iter(&self) -> impl Iterator<Item = &Acl> {
        self.0.set.iter()
    }

    pub fn contains(&self, acl: &Acl) -> bool {
        self.0.set.contains(acl)
    }

    pub fn insert(&mut self, acl: Acl) {
        let (contents, size_bytes) = (Arc::make_mut(&mut self.0), acl.size_bytes());
        if contents.set.insert(acl).is_none() {
            contents.size_bytes += size_bytes;
        }
    }

    pub fn remove(&mut self, acl: &Acl) {
        let contents = Arc::make_mut(&mut self.0);
        contents.size_bytes -= contents.set.remove(acl).map_or(0, |removed| removed.size_bytes());
    }

    pub(super) fn of_kind(&self, kind: ResourceKind) -> impl Iterator<Item = &Acl> {
        self.starting_at(((kind, false, ""), "", None)).take_while(move |acl| acl.kind == kind)
    }

    /// The ACLs of exactly this pattern, and if one is given, of exactly this principal.
    pub(super) fn of<'a>(&'a self, pattern: Pattern<'a>, principal: Option<&'a str>) -> impl Iterator<Item = &'a Acl> {
        self.starting_at((pattern, principal.unwrap_or_default(), None))
            .take_while(move |acl| acl.pattern() == pattern && principal.is_none_or(|it| it == &*acl.principal))
    }

    /// The patterns that have ACLs and that match a name.
    pub(super) fn patterns_over<'a>(&'a self, kind: ResourceKind, name: &'a str) -> impl Iterator<Item = Pattern<'a>> {
        let literals = [WILDCARD].into_iter().chain((name != WILDCARD).then_some(name));
        let literals = literals.map(move |name| (kind, false, name));
        literals.filter(|pattern| self.of(*pattern, None).next().is_some()).chain(self.prefixes_of(kind, name))
    }

    /// The prefixed patterns that have ACLs and that match a name, the longest first.
    pub(super) fn prefixes_of<'a>(&'a self, kind: ResourceKind, name: &'a str) -> impl Iterator<Item = Pattern<'a>> {
        let mut rest = name;
        std::iter::from_fn(move || {
            // The last prefix that sorts no later than `rest` either starts it, or shows how much of it can match.
            while !rest.is_empty() {
                let pattern = (kind, true, rest);
                let found = match self.of(pattern, None).next() {
                    Some(exact) => exact,
                    None => self.before((pattern, "", None)).filter(|acl| acl.kind == kind && acl.is_prefixed)?,
                };
                let shared = rest.bytes().zip(found.name.bytes()).take_while(|(ours, theirs)| ours == theirs).count();
                if shared == found.name.len() {
                    rest = &rest[..rest.floor_char_boundary(shared.saturating_sub(1))];
                    return Some(found.pattern());
                }
                rest = &rest[..rest.floor_char_boundary(shared)];
            }
            None
        })
    }

    fn starting_at<'a>(&'a self, key: Key<'a>) -> impl Iterator<Item = &'a Acl> {
        self.0.set.range::<_, dyn Keyed>((Bound::Included(&key as &dyn Keyed), Bound::Unbounded))
    }

    fn before(&self, key: Key<'_>) -> Option<&Acl> {
        self.0.set.get_prev::<dyn Keyed>(&key)
    }
}

impl Acl {
    pub(super) fn pattern(&self) -> Pattern<'_> {
        (self.kind, self.is_prefixed, &self.name)
    }
}

/// What lets the set be searched by a [`Key`].
trait Keyed {
    fn key(&self) -> Key<'_>;
}

impl Keyed for Acl {
    fn key(&self) -> Key<'_> {
        (self.pattern(), &self.principal, Some((&self.host, self.operation, self.is_allowed)))
    }
}

impl Keyed for Key<'_> {
    fn key(&self) -> Key<'_> {
        *self
    }
}

impl<'a> Borrow<dyn Keyed + 'a> for Acl {
    fn borrow(&self) -> &(dyn Keyed + 'a) {
        self
    }
}

impl PartialEq for dyn Keyed + '_ {
    fn eq(&self, other: &Self) -> bool {
        self.key() == other.key()
    }
}

impl Eq for dyn Keyed + '_ {}

impl PartialOrd for dyn Keyed + '_ {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for dyn Keyed + '_ {
    fn cmp(&self, other: &Self) -> Ordering {
        self.key().cmp(&other.key())
    }
}
