//! `access-denied`.

use std::collections::{BTreeMap, BTreeSet};

use super::Case;
use super::clients::how_often;
use crate::doctor::clients::{Asks, Sum};
use crate::doctor::denial::Denied;
use crate::doctor::finding::{Advice, Finding, Id, Severity};
use crate::doctor::words::{list, shell_word};
use crate::security::{Acl, ResourceKind};

/// A client takes its request to any node, so the refusals of all are added up. The most frequent come first.
pub fn denials(case: Case<'_>) -> Vec<Finding> {
    let mut by_right = BTreeMap::<_, Vec<&Denied>>::new();
    for denied @ Denied { denial, .. } in case.charts.iter().flat_map(|chart| &chart.clients.denied) {
        by_right.entry((&denial.user, denial.kind, &denial.name, denial.operation)).or_default().push(denied);
    }
    let mut findings: Vec<_> = by_right.values().map(|alike| finding(case, alike)).collect();
    findings.sort_by_key(|(count, _)| std::cmp::Reverse(*count));
    findings.into_iter().map(|(_, finding)| finding).collect()
}

fn finding(case: Case<'_>, alike: &[&Denied]) -> (u64, Finding) {
    let (denial, mut asks) = (&alike[0].denial, Asks::default());
    alike.iter().for_each(|denied| asks.add(&denied.asks));
    let hosts: BTreeSet<_> = alike.iter().map(|denied| denied.denial.address.to_string()).collect();
    let often = if asks.count == 1 { "once".to_owned() } else { how_often(&asks) };
    let mut evidence = format!("User {denial}, and was refused {often}, from {}.", list(&hosts, hosts.len()));

    let tool = case.tool("kafka-acls");
    let (principal, resource) = (shell_word(&format!("User:{}", denial.user)), resource(denial.kind, &denial.name));
    let grant = format!("{tool} --add --allow-principal {principal} --operation {} {resource}", denial.operation);
    let obstacles: BTreeSet<&Acl> = alike.iter().flat_map(|denied| &denied.obstacles).collect();
    let advice = if is_wildcard(&denial.user) || is_wildcard(&denial.name) {
        let change = "In an ACL, * stands for every name, so do not grant it. See what the user has.";
        Advice::new(change, format!("{tool} --list --principal {principal}"))
    } else if obstacles.is_empty() {
        Advice::new("If that user should have the right, grant it.", grant)
    } else {
        evidence += " An ACL denies it, which beats any that allows it.";
        let commands: Vec<_> = obstacles.into_iter().map(|acl| removal(&tool, acl)).chain([grant]).collect();
        let change = "If that user should have the right, remove the denial, from all whom it covers, and grant it.";
        Advice::new(change, commands.join(" && "))
    };
    (asks.count, Finding::new(Id::AccessDenied, Severity::Warning, None, &evidence, advice))
}

/// `kafka-acls` trims a name as Java does.
fn is_wildcard(name: &str) -> bool {
    name.trim_matches(|it| it <= ' ') == "*"
}

fn removal(tool: &str, acl: &Acl) -> String {
    format!(
        "{tool} --remove --force --deny-principal {} --deny-host {} --operation {} {}{}",
        shell_word(&acl.principal),
        shell_word(&acl.host),
        acl.operation,
        resource(acl.kind, &acl.name),
        if acl.is_prefixed { " --resource-pattern-type prefixed" } else { "" }
    )
}

fn resource(kind: ResourceKind, name: &str) -> String {
    let option = match kind {
        ResourceKind::Cluster => return "--cluster".into(),
        ResourceKind::Topic => "topic",
        ResourceKind::Group => "group",
        ResourceKind::TransactionalId => "transactional-id",
        ResourceKind::DelegationToken => "delegation-token",
        ResourceKind::User => "user-principal",
    };
    // A name that a client chose must not pass for an option.
    format!("--{option}{}{}", if name.starts_with('-') { '=' } else { ' ' }, shell_word(name))
}
