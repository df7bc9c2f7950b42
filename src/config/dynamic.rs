//! Settings that change while a node runs. A node's own beat the cluster's, which beat those that it started with.

use std::collections::BTreeMap;

use super::error::quote;
use super::table::{self, Key, Scope};
use super::value::{canonical, shortened};
use super::{BrokerConfig, ConfigType, Origin, Problem, Problems, Settings, providers, unread};

/// Keys that are read only as a node starts. A change is stored, and waits for the next start.
const AT_NEXT_START: [&str; 3] = ["num.io.threads", "num.network.threads", "num.recovery.threads.per.data.dir"];

/// Apache can change these. Ringway needs them before it has the metadata that would hold the change.
const BOUND_AT_START: [&str; 3] = ["config.providers", "listeners", "listener.security.protocol.map"];

/// As on Apache, one change may at most halve or double these.
const THREAD_COUNTS: [&str; 6] = [
    "background.threads",
    "log.cleaner.threads",
    "num.io.threads",
    "num.network.threads",
    "num.recovery.threads.per.data.dir",
    "num.replica.fetchers",
];

/// The keys that may be set for one listener of every node at once.
const CLUSTER_LISTENER_KEYS: [&str; 3] = ["max.connection.creation.rate", "max.connections", "num.network.threads"];

/// Keys and values as a client spelled them.
type Written = BTreeMap<String, String>;

impl Key {
    pub(super) fn is_changeable(&self) -> bool {
        self.dynamic && !BOUND_AT_START.contains(&self.name)
    }
}

impl BrokerConfig {
    /// This node with these dynamic settings in place of any that it has.
    ///
    /// The cluster's were checked against another node's file. Those that do not fit this one's are left out, and
    /// [`ignored`](Self::ignored) says why.
    pub fn with_dynamic(&self, cluster: &Written, node: &Written) -> Self {
        if cluster.is_empty() && node.is_empty() && self.settings.dynamic().is_empty() {
            return Self { ignored: Vec::new(), ..self.clone() };
        }
        let (mut cluster, mut node, mut ignored) = (cluster.clone(), node.clone(), Vec::new());
        loop {
            let errors = match self.try_dynamic(&cluster, &node) {
                Ok(config) => return Self { ignored, ..config },
                Err(errors) => errors,
            };
            assert!(!(cluster.is_empty() && node.is_empty()), "the settings that a node started with are valid");
            let is_blamed = |name: &String| errors.iter().any(|error| error.message.contains(name.as_str()));
            let is_any_blamed = cluster.keys().chain(node.keys()).any(is_blamed);
            [&mut cluster, &mut node]
                .into_iter()
                .for_each(|set| set.retain(|name, _| is_any_blamed && !is_blamed(name)));
            ignored.extend(errors.into_iter().map(|error| error.message));
        }
    }

    /// Says why this node, as it runs now, could not take these dynamic settings in place of its own.
    pub fn check_dynamic(&self, cluster: &Written, node: &Written) -> Result<(), String> {
        let errors = match self.try_dynamic(cluster, node) {
            Ok(next) => return check_steps(&self.settings, &next.settings),
            Err(errors) => errors,
        };
        // What is already being ignored must not stand in the way of other changes.
        let mut fresh = errors.into_iter().map(|error| error.message).filter(|error| !self.ignored.contains(error));
        fresh.next().map_or(Ok(()), Err)
    }

    fn try_dynamic(&self, cluster: &Written, node: &Written) -> Result<Self, Vec<Problem>> {
        let layer = |written: &Written| {
            let valid = |(name, text): (&String, &String)| {
                let key = table::find_with_listener_prefix(name);
                let value = key.map_or(Ok(text.clone()), |key| canonical(key, text));
                let refuse = |cause: String| vec![Problem::with_value(name, text, &Origin::Dynamic, &cause)];
                Ok((name.clone(), value.map_err(refuse)?))
            };
            written.iter().map(valid).collect::<Result<Written, Vec<Problem>>>()
        };
        let (settings, mut problems) = (self.settings.with_dynamic(layer(cluster)?, layer(node)?), Problems::default());
        let config = Self::build(settings, self.cluster_id.clone(), "localhost", &mut problems);
        Ok(Self { listeners: self.listeners.clone(), ..config.ok_or(problems.errors)? })
    }
}

fn check_steps(before: &Settings, after: &Settings) -> Result<(), String> {
    for name in THREAD_COUNTS.into_iter().filter(|name| *after.origin(name) == Origin::Dynamic) {
        let (old, new) = (before.get::<i64>(name), after.get::<i64>(name));
        let (least, most) = ((old / 2).max(1), (old * 2).max(1));
        if new != old && !(least..=most).contains(&new) {
            let cause = format!("is too far from {old}: one change may take it to between {least} and {most}");
            return Err(quote(name, &new.to_string(), &cause));
        }
    }
    Ok(())
}

/// Says why `name` cannot have this dynamic value, whatever else is set. As on Apache, an unknown key can.
pub fn check_dynamic_key(name: &str, value: &str, is_for_one_node: bool) -> Result<(), String> {
    let Some(key) = table::find_with_listener_prefix(name) else { return Ok(()) };
    let (is_for_listener, name) = (key.name != name, shortened(name));
    let is_for_security = key.name.starts_with("ssl.") || key.name.starts_with("sasl.");
    // Where keys and tokens come from is not for a client to choose: a `file:` URL would reach this node's files.
    if (!is_for_listener || key.name.starts_with("sasl.")) && !key.is_changeable() {
        // Tools and scripts look for Apache's opening words.
        Err(format!(
            "Cannot update these configs dynamically: {name}. Set it in the node's file, and restart the node."
        ))
    } else if !is_for_listener && is_for_security {
        Err(format!("{name} can be changed only for one listener, as listener.name.<listener>.{name}."))
    } else if !is_for_one_node && is_for_listener && !CLUSTER_LISTENER_KEYS.contains(&key.name) {
        Err(format!("{name} can be changed only for one broker at a time."))
    } else if providers::has_reference(value) {
        Err(format!("{name} refers to a config provider, which only the settings that a node starts with can do."))
    } else if !is_for_listener && key.name == "max.connections" && value.trim().parse() == Ok(0) {
        Err(quote(name, value, "would also refuse the connection that could undo it"))
    } else {
        canonical(key, value).map(drop).map_err(|cause| quote(name, value, &cause))
    }
}

/// The default of a broker key that is a list. APPEND and SUBTRACT start from this.
pub fn broker_list_default(name: &str) -> Option<&'static str> {
    let key = table::find(Scope::Broker, name).filter(|key| key.config_type == ConfigType::List)?;
    Some(key.default.unwrap_or_default())
}

/// What an operator should hear when a dynamic value of this key does not take effect at once.
pub fn dynamic_caveat(config: &BrokerConfig, name: &str) -> Option<String> {
    if AT_NEXT_START.contains(&name) {
        return Some(format!("{name} takes effect at the next start"));
    }
    let key = table::find_with_listener_prefix(name);
    let reason = key.map_or(Some("there is no such setting"), |key| key.unsupported_as(name));
    let reason = reason.map(str::to_owned).or_else(|| unread::why_unread(config, name))?;
    Some(format!("{} is stored but not acted on: {}", shortened(name), shortened(&reason)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::topic::tests::overrides;

    #[test]
    fn a_nodes_own_value_beats_the_clusters_and_a_removal_returns_to_the_file() {
        let file = BrokerConfig::from_pairs(&[("message.max.bytes", "9"), ("log.retention.hours", "1")]).unwrap();
        let cluster = overrides(&[("message.max.bytes", "8"), ("log.retention.ms", " 5")]);
        let changed = file.with_dynamic(&cluster, &overrides(&[("message.max.bytes", "7")]));
        assert_eq!((changed.topic_defaults.max_message_bytes, changed.topic_defaults.retention_ms), (7, Some(5)));
        assert_eq!(changed.with_dynamic(&Written::new(), &Written::new()).topic_defaults, file.topic_defaults);
    }

    #[test]
    fn what_does_not_fit_this_nodes_file_is_ignored_and_blocks_nothing_else() {
        let file = BrokerConfig::from_pairs(&[("log.cleaner.max.compaction.lag.ms", "10")]).unwrap();
        let cluster = overrides(&[("log.cleaner.min.compaction.lag.ms", "20"), ("message.max.bytes", "8")]);
        assert!(file.check_dynamic(&cluster, &Written::new()).is_err());

        let changed = file.with_dynamic(&cluster, &Written::new());
        assert_eq!((changed.topic_defaults.min_compaction_lag_ms, changed.topic_defaults.max_message_bytes), (0, 8));
        assert_eq!(changed.ignored.len(), 1);
        assert_eq!(changed.check_dynamic(&cluster, &overrides(&[("log.roll.ms", "1")])), Ok(()));
    }

    #[test]
    fn a_thread_count_is_at_most_halved_or_doubled() {
        let check = |count| BrokerConfig::default().check_dynamic(&overrides(&[("num.io.threads", count)]), &[].into());
        assert_eq!(["3", "4", "16", "17"].map(|count| check(count).is_ok()), [false, true, true, false]);
    }

    #[test]
    fn every_extreme_of_a_changeable_key_is_refused_or_taken() {
        let config = BrokerConfig::default();
        for key in table::keys(Scope::Broker).iter().filter(|key| key.is_changeable()) {
            for value in [i64::MIN, -1, 0, i32::MAX.into(), i64::MAX].map(|number| number.to_string()) {
                config.with_dynamic(&overrides(&[(key.name, &value)]), &Written::new());
            }
        }
    }
}
