//! The rules. Each reads a [`Case`], and gives its findings.

mod access;
mod certificates;
mod clients;
mod cpu;
mod damage;
mod disk;
mod groups;
mod partitions;
mod replication;
mod settings;
mod sockets;

use super::chart::{Chart, Scope};
use super::finding::{Advice, Finding};
use super::words::shell_word;
use crate::types::NodeId;

/// The most findings of one id about one node.
const ALIKE_MAX: usize = 10;

/// What could be learnt of a cluster.
#[derive(Clone, Copy)]
pub struct Case<'a> {
    /// The address to put in commands.
    pub bootstrap: &'a str,
    /// The client's settings to name in them, if the listener needs any.
    pub command_config: Option<&'a str>,
    /// At most one for each node.
    pub charts: &'a [Chart],
    pub unreached: &'a [Unreached],
}

/// A node that the cluster lists as live, and that was not at its advertised address.
#[derive(Clone, Debug, PartialEq)]
pub struct Unreached {
    pub node: NodeId,
    pub address: String,
    pub cause: String,
    /// Whether something accepted the connection, and then gave no answer.
    pub is_silent: bool,
    /// Whether it failed TLS, the login or the authorization.
    pub is_refusal: bool,
    /// Where it did answer.
    pub found_at: Option<String>,
}

/// All findings, the worst first.
pub fn diagnose(case: Case<'_>) -> Vec<Finding> {
    let mut findings = Vec::new();
    for chart in case.charts {
        findings.extend(cpu::saturation(case, chart));
        findings.extend(damage::folders(chart));
        findings.extend(damage::segments(case, chart).take(ALIKE_MAX));
        findings.extend(disk::saturation(chart));
        findings.extend(disk::filling(case, chart));
        findings.extend(certificates::expiring(chart).take(ALIKE_MAX));
        findings.extend(partitions::too_many(chart));
        findings.extend(sockets::buffers(chart));
        findings.extend(settings::flushing_node(case, chart));
        findings.extend(clients::small_batches(chart).take(ALIKE_MAX));
        findings.extend(clients::never_arriving(case, chart));
        findings.extend(groups::evictions(case, chart).into_iter().take(ALIKE_MAX));
        findings.extend(groups::slow_heartbeats(chart).take(ALIKE_MAX));
        findings.extend(groups::idle_members(case, chart).take(ALIKE_MAX));
    }
    // A node that accepts connections and has fallen out of sync is stalled, which `under-replicated` says.
    let has_gap = |node| case.charts.iter().flat_map(|chart| &chart.gaps).any(|gap| gap.node == node);
    let misplaced = case.unreached.iter().filter(|it| !(it.is_silent && it.found_at.is_none() && has_gap(it.node)));
    findings.extend(misplaced.map(|unreached| clients::unreached(case, unreached)));
    findings.extend(access::denials(case).into_iter().take(ALIKE_MAX));
    findings.extend(clients::missing_topics(case).into_iter().take(ALIKE_MAX));
    findings.extend(replication::gaps(case));
    findings.extend(settings::flushing_topics(case));
    findings.extend(settings::weak_durability(case));
    findings.sort_by_key(|finding| (finding.severity, finding.id, finding.node));
    findings
}

impl<'a> Case<'a> {
    fn chart(self, node: NodeId) -> Option<&'a Chart> {
        self.charts.iter().find(|chart| chart.figures.node == node)
    }

    /// The start of a command for one of Apache's tools.
    fn tool(self, name: &str) -> String {
        self.command(&format!("{name}.sh"))
    }

    /// `program`, with the options that lead it to the cluster.
    fn command(self, program: &str) -> String {
        let settings = self.command_config.map(|path| format!(" --command-config {}", shell_word(path)));
        format!("{program} --bootstrap-server {}{}", shell_word(self.bootstrap), settings.unwrap_or_default())
    }

    /// A command that makes the same `change` to the settings of each topic.
    fn alter_topics<'t>(self, topics: impl IntoIterator<Item = &'t str>, change: &str) -> String {
        let alter = |topic: &str| format!("{} --alter --topic {topic} {change}", self.tool("kafka-configs"));
        match &topics.into_iter().map(shell_word).collect::<Vec<_>>()[..] {
            [only] => alter(only),
            several => format!("for topic in {}; do {}; done", several.join(" "), alter("$topic")),
        }
    }

    fn add_partitions(self, topic: &str, partitions: usize) -> String {
        format!("{} --alter --topic {} --partitions {partitions}", self.tool("kafka-topics"), shell_word(topic))
    }

    /// Takes back a broker setting, in the way in which it was made.
    fn unset(self, change: &str, node: NodeId, key: &str, scope: Scope) -> Advice {
        let (tool, key) = (self.tool("kafka-configs"), shell_word(key));
        let entity = match scope {
            Scope::Start => return Advice::restart(format!("{change} That takes a restart."), &key, i64::MAX),
            Scope::Node => format!("--entity-name {node}"),
            Scope::Cluster => "--entity-default".into(),
        };
        Advice::new(change, format!("{tool} --alter --entity-type brokers {entity} --delete-config {key}"))
    }
}
