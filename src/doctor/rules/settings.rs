//! `forced-flush` and `weak-durability`: settings that cost speed, or safety.

use std::collections::{BTreeMap, BTreeSet};

use super::Case;
use crate::doctor::chart::{Chart, Scope, TopicNote};
use crate::doctor::finding::{Advice, Finding, Id, Severity};
use crate::doctor::words::{count, list, shell_word, time};

const INSTEAD: &str = "Replicas keep records safe without it: use acks=all with min.insync.replicas=2.";

/// The node's own `log.flush.*`. The first node speaks for a setting of the whole cluster.
pub fn flushing_node(case: Case<'_>, chart: &Chart) -> Option<Finding> {
    let node = chart.figures.node;
    let is_first = case.charts.first().is_some_and(|first| first.figures.node == node);
    let (key, value, scope) = chart.setup.flush_settings.iter().find(|set| set.2 != Scope::Cluster || is_first)?;
    let (notes, total) = &chart.flushed;
    let applies = match total {
        0 => "will make every new topic sync its log".into(),
        _ => format!("forces syncs on {}", list(notes.iter().map(|note| &note.name), *total)),
    };
    let evidence = format!("{key}={value} {applies}. {}", cost(notes));
    let advice = case.unset(&format!("Unset {key}. {INSTEAD}"), node, key, *scope);
    let node = Some(node).filter(|_| *scope != Scope::Cluster);
    Some(Finding::new(Id::ForcedFlush, Severity::Warning, node, &evidence, advice))
}

/// Topics' own `flush.messages` and `flush.ms`.
pub fn flushing_topics(case: Case<'_>) -> Vec<Finding> {
    let (notes, _) = merged(case, |chart| &chart.flushed);
    // A tool refuses to delete a key that a topic does not have, so those with the same keys go together.
    let mut by_keys = BTreeMap::<_, Vec<_>>::new();
    for note in notes {
        let is_finite = |(_, value): &&(String, String)| value.trim().parse() != Ok(i64::MAX);
        let keys: BTreeSet<_> = note.flush_overrides.iter().filter(is_finite).map(|(key, _)| key.clone()).collect();
        by_keys.entry(Vec::from_iter(keys).join(",")).or_default().push(note);
    }
    let finding = |(keys, notes): (String, Vec<TopicNote>)| {
        let described = notes.iter().map(|note| {
            let settings: Vec<_> = note.flush_overrides.iter().map(|(key, value)| format!("{key}={value}")).collect();
            format!("{} ({})", note.name, settings.join(", "))
        });
        let evidence = format!("Syncs are forced on {}. {}", list(described, notes.len()), cost(&notes));
        let command = case.alter_topics(names(&notes), &format!("--delete-config {}", shell_word(&keys)));
        let advice = Advice::new(format!("Unset {}. {INSTEAD}", keys.replace(',', " and ")), command);
        Finding::new(Id::ForcedFlush, Severity::Warning, None, &evidence, advice)
    };
    by_keys.into_iter().filter(|(keys, _)| !keys.is_empty()).map(finding).collect()
}

fn cost(notes: &[TopicNote]) -> String {
    let flushes: f64 = notes.iter().map(|note| note.flushes as f64).sum();
    let total_ms: f64 = notes.iter().map(|note| note.flush_us as f64 / 1000.0).sum();
    match flushes > 0.0 {
        true => format!(
            "Since the start, {flushes} syncs took {} each, {} in all.",
            time(total_ms / flushes),
            time(total_ms)
        ),
        false => "There have been 0 such syncs since the start, so their cost is not yet measured.".into(),
    }
}

pub fn weak_durability(case: Case<'_>) -> impl Iterator<Item = Finding> {
    let finding = |(notes, total): (Vec<TopicNote>, usize), risk: &str, change: &str, setting: &str| {
        let described =
            notes.iter().map(|note| format!("{} ({})", note.name, count(note.replication_factor, "replica")));
        let evidence = format!("{} {} {risk}", list(described, total), if total == 1 { "has" } else { "have" });
        let advice = Advice::new(change, case.alter_topics(names(&notes), &format!("--add-config {setting}")));
        (total > 0).then(|| Finding::new(Id::WeakDurability, Severity::Warning, None, &evidence, advice))
    };
    let lone_acks = finding(
        merged(case, |chart| &chart.lone_acks),
        "min.insync.replicas=1. Once followers fall behind, acks=all is answered by the leader alone, and its disk \
         holds the only copy.",
        "Require two copies. With only two replicas, acks=all then stops while either is down.",
        "min.insync.replicas=2",
    );
    let unclean = finding(
        merged(case, |chart| &chart.unclean),
        "unclean.leader.election.enable=true. A replica that lacks acknowledged records may become the leader, \
         which drops them.",
        "Elect only complete replicas. A partition then waits for one to return.",
        "unclean.leader.election.enable=false",
    );
    lone_acks.into_iter().chain(unclean)
}

/// The topics that any node notes, with their costs added up, and at least how many there are.
fn merged(case: Case<'_>, notes_of: fn(&Chart) -> &(Vec<TopicNote>, usize)) -> (Vec<TopicNote>, usize) {
    let (mut by_name, mut total) = (BTreeMap::<&str, TopicNote>::new(), 0);
    for (notes, count) in case.charts.iter().map(notes_of) {
        total = total.max(*count);
        for note in notes {
            let add = |known: &mut TopicNote| {
                known.flushes = known.flushes.saturating_add(note.flushes);
                known.flush_us = known.flush_us.saturating_add(note.flush_us);
            };
            by_name.entry(&note.name).and_modify(add).or_insert_with(|| note.clone());
        }
    }
    let total = total.max(by_name.len());
    (by_name.into_values().collect(), total)
}

fn names(notes: &[TopicNote]) -> impl Iterator<Item = &str> {
    notes.iter().map(|note| note.name.as_str())
}
