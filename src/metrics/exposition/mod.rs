//! A node's figures as Prometheus text. `docs/metrics.md` lists every name.

mod apache;
mod own;

use super::figures::{ClusterFigures, NodeFigures, ProcessFigures};
use super::text::Text;

pub const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

/// What a node has to tell, by its roles and how far it has started.
pub enum Subject<'a> {
    Starting,
    Controller(&'a ClusterFigures),
    Broker(&'a NodeFigures),
}

/// `state` is Apache's number for a broker's state, if the node is a broker.
pub fn render(subject: Subject<'_>, state: Option<u8>, process: &ProcessFigures) -> String {
    let mut text = Text::default();
    own::process(&mut text, process);
    if let Some(state) = state {
        let help = "1 starting, 2 recovering, 3 running, 6 stopping.";
        text.gauge("kafka_server_kafkaserver_brokerstate", help).value(state);
    }
    apache::logins(&mut text);
    match subject {
        Subject::Starting => {}
        Subject::Controller(cluster) => apache::controller(&mut text, cluster),
        Subject::Broker(node) => {
            apache::controller(&mut text, &node.cluster);
            apache::broker(&mut text, node);
            own::broker(&mut text, node);
        }
    }
    text.0
}

fn seconds(time_us: u64) -> f64 {
    time_us as f64 / 1e6
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn every_name_is_declared_once_and_is_in_the_manual() {
        let text = render(Subject::Broker(&NodeFigures::default()), Some(3), &ProcessFigures::default());
        let manual = include_str!("../../../docs/metrics.md");
        let words: BTreeSet<_> = manual.split('`').map(|quoted| quoted.trim_start_matches('…')).collect();
        let is_listed = |name: &str| {
            let mut cuts = name.match_indices('_').map(|(place, _)| name.split_at(place + 1));
            words.contains(name) || cuts.any(|(head, tail)| words.contains(head) && words.contains(tail))
        };
        let mut seen = BTreeSet::new();
        for name in text.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next()) {
            assert!(seen.insert(name), "{name} is declared twice");
            let stem = name.strip_suffix("_count").or(name.strip_suffix("_sum")).unwrap_or(name);
            assert!(is_listed(stem) || is_listed(name), "docs/metrics.md lacks {name}");
        }
    }
}
