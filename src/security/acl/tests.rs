use std::collections::BTreeSet;

use super::Operation::*;
use super::*;
use crate::config::AuthorizerConfig;
use crate::security::Principal;

/// A name that ends in `+` is a prefix.
fn acl(is_allowed: bool, user: &str, operation: Operation, name: &str) -> Acl {
    Acl {
        kind: ResourceKind::Topic,
        is_prefixed: name.ends_with('+'),
        name: name.trim_end_matches('+').into(),
        principal: format!("User:{user}").into(),
        host: "*".into(),
        operation,
        is_allowed,
    }
}

fn set_of(acls: &[Acl]) -> Acls {
    let mut set = Acls::default();
    acls.iter().for_each(|acl| set.insert(acl.clone()));
    set
}

fn local(principal: &Principal) -> Subject<'_> {
    Subject { principal, address: [127, 0, 0, 1].into() }
}

fn allowed(acls: &[Acl], config: &AuthorizerConfig, topic: &str) -> Vec<Operation> {
    let operations = set_of(acls).operations(config, local(&Principal::user("alice")), Resource::Topic(topic));
    [Read, Write, Describe, DescribeConfigs].into_iter().filter(|it| operations.contains(*it)).collect()
}

#[test]
fn only_an_allowing_acl_implies_describing() {
    let config = AuthorizerConfig::default();
    let (read, no_reads) = (acl(true, "alice", Read, "t"), acl(false, "*", Read, "*"));
    assert_eq!(allowed(&[read.clone(), no_reads], &config, "t"), [Describe]);
    assert_eq!(allowed(&[read, acl(false, "alice", Describe, "t+")], &config, "t"), [Read]);
    assert_eq!(allowed(&[acl(true, "*", AlterConfigs, "t")], &config, "t"), [DescribeConfigs]);
}

#[test]
fn anyones_acl_closes_a_resource_that_was_open_to_everyone() {
    let config = AuthorizerConfig { is_open_without_acls: true, ..AuthorizerConfig::default() };
    let bobs = [acl(true, "bob", Read, "or+")];
    assert_eq!((allowed(&bobs, &config, "orders").len(), allowed(&bobs, &config, "o").len()), (0, 4));
}

#[test]
fn a_host_is_an_address_as_java_spells_it_or_a_range() {
    for (host, address, is_covered) in [
        ("127.0.0.1", "::ffff:127.0.0.1", true),
        ("0:0:0:0:0:0:0:1", "::1", true),
        ("::1", "::1", false),
        ("localhost", "127.0.0.1", false),
        ("10.1.0.9/16", "10.1.255.255", true),
        ("10.1.0.0/16", "10.2.0.0", false),
        ("0.0.0.0/0", "9.9.9.9", true),
        ("0.0.0.0/0", "::1", false),
        ("2001:db8::/32", "2001:db8:1::1", true),
        ("::1/128", "::", false),
    ] {
        assert_eq!(host::covers(host, address.parse().unwrap()), is_covered, "{host} {address}");
    }
    for bad in ["", "10.0.0.0/33", "10.0.0/8", "host/8", "::/129", "::ffff:10.0.0.0/104"] {
        assert!(host::check(bad).is_err(), "{bad}");
    }
}

#[test]
fn a_topic_can_be_written_unless_every_grant_is_covered_by_a_denial() {
    let writes = |granted: &str, denied: &str| {
        let acls = set_of(&[acl(true, "alice", Write, granted), acl(false, "*", All, denied)]);
        let alice = Principal::user("alice");
        acls.writes_some_topic(&AuthorizerConfig::default(), local(&alice)).any(|does| does)
    };
    assert!(writes("ab", "a") && writes("a+", "a") && writes("a+", "ab+") && writes("*", "h+"));
    assert!(!writes("a", "a") && !writes("ab", "a+") && !writes("a+", "a+") && !writes("a+", "*"));
}

#[test]
fn the_index_finds_what_a_look_at_every_acl_does() {
    let mut random = fastrand::Rng::with_seed(8);
    let name = |random: &mut fastrand::Rng| -> String {
        (0..random.usize(1..5)).filter_map(|_| random.choice(['a', 'b', 'é', 'è', '*'])).collect()
    };
    let (config, alice) = (AuthorizerConfig::default(), Principal::user("alice"));
    for _ in 0..200 {
        let draw = |_| Acl {
            kind: random.choice([ResourceKind::Topic, ResourceKind::Group]).unwrap(),
            is_prefixed: random.bool(),
            ..acl(
                random.u8(..4) > 0,
                random.choice(["alice", "alic", "bob", "*"]).unwrap(),
                random.choice([All, Read, Write]).unwrap(),
                &name(&mut random),
            )
        };
        let mut all: BTreeSet<Acl> = (0..120).map(draw).collect();
        let mut acls = set_of(&Vec::from_iter(all.clone()));
        all.extract_if(.., |_| random.u8(..3) == 0).for_each(|removed| acls.remove(&removed));
        assert_eq!(acls.size_bytes(), all.iter().map(Acl::size_bytes).sum::<usize>());
        for _ in 0..30 {
            let group = name(&mut random);
            let applies = |acl: &&Acl| match acl.is_prefixed {
                true => group.starts_with(&*acl.name),
                false => *acl.name == *group || &*acl.name == "*",
            };
            let expected = Vec::from_iter(all.iter().filter(|acl| acl.kind == ResourceKind::Group).filter(applies));
            let (kind, name) = (Some(ResourceKind::Group), Some(group.clone()));
            let filter = AclFilter { kind, name, pattern: PatternFilter::Match, ..AclFilter::default() };
            let mut found = Vec::from_iter(filter.search(&acls).flatten());
            found.sort();
            assert_eq!(found, expected);

            found.retain(|acl| ["User:alice", "User:*"].contains(&&*acl.principal) && acl.operation != Write);
            let reads = acls.operations(&config, local(&alice), Resource::Group(&group)).contains(Read);
            assert_eq!(reads, !found.is_empty() && found.iter().all(|acl| acl.is_allowed));
        }
    }
}
