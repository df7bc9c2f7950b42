//! Named sets of settings, which every other source overrides. Each is a file in `config/profiles`.

use super::cluster::{BOOTSTRAP_SERVERS, VOTERS};
use super::load::Entry;
use super::{Origin, properties};

/// A starting point for one kind of use.
pub(super) struct Profile {
    pub name: &'static str,
    pub purpose: &'static str,
    settings: &'static str,
    /// Replaces `settings` on a node that has no others to count on.
    one_node_settings: Option<&'static str>,
}

pub(super) const PROFILES: &[Profile] = &[
    Profile {
        name: "high-throughput",
        purpose: "Large batches and deep queues, for bulk loads.",
        settings: include_str!("../../config/profiles/high-throughput.properties"),
        one_node_settings: None,
    },
    Profile {
        name: "low-latency",
        purpose: "Short queues and small fetch responses, so that little waits behind other work.",
        settings: include_str!("../../config/profiles/low-latency.properties"),
        one_node_settings: None,
    },
    Profile {
        name: "high-durability",
        purpose: "What is acknowledged survives the loss of a node or, on one node, a power cut.",
        settings: include_str!("../../config/profiles/high-durability.properties"),
        one_node_settings: Some(include_str!("../../config/profiles/high-durability.one-node.properties")),
    },
    Profile {
        name: "small",
        purpose: "One shard, little memory and a day of data, for a laptop or a test.",
        settings: include_str!("../../config/profiles/small.properties"),
        one_node_settings: None,
    },
];

impl Profile {
    pub fn entries(&self, is_one_node: bool) -> Vec<Entry> {
        let text = self.one_node_settings.filter(|_| is_one_node).unwrap_or(self.settings);
        let properties = properties::parse(text).expect("a test loads every profile");
        properties.iter().map(|each| Entry::new(&each.key, &each.value, Origin::Profile(self.name))).collect()
    }
}

/// Whether the other sources name no more than one controller.
pub(super) fn is_one_node(entries: &[Entry]) -> bool {
    let winner = |key: &str| entries.iter().rfind(|entry| entry.key == key);
    let count = |entry: &Entry| entry.value.split(',').filter(|item| !item.trim().is_empty()).count();
    [VOTERS, BOOTSTRAP_SERVERS].into_iter().filter_map(winner).all(|entry| count(entry) <= 1)
}

#[cfg(test)]
mod tests {
    use super::super::Sources;
    use super::*;

    #[test]
    fn durability_comes_from_replicas_in_a_cluster_and_from_syncs_on_one_node() {
        let load = |voters: &str| {
            let overrides =
                vec![format!("{VOTERS}={voters}"), "listeners=PLAINTEXT://a:9092,CONTROLLER://a:9093".to_owned()];
            let sources = Sources { profile: Some("high-durability".to_owned()), overrides, ..Sources::default() };
            let loaded = sources.load().unwrap();
            assert_eq!(loaded.warnings, []);
            let config = loaded.config;
            (config.settings.get::<i16>("default.replication.factor"), config.topic_defaults.flush_messages)
        };
        assert_eq!(load(""), (1, Some(1)));
        assert_eq!(load("1@a:9093"), (1, Some(1)));
        assert_eq!(load("1@a:9093,2@b:9093,3@c:9093"), (3, None));
    }
}
