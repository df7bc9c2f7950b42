//! The table of every key, which drives parsing, validation, DescribeConfigs and `docs/settings.md`.
//!
//! The rows are in `keys.tsv`, sorted by scope and key. Empty columns at the end of a row are left out.
//!
//! | Column | Holds |
//! |---|---|
//! | `support` | `acted`, or the word in [`MISSING_FEATURES`] for why the key has no effect |
//! | `default` | A value, perhaps empty, or `null` |
//! | `valid` | `low..high` and words, with bars between; `anycase:` before words; or `replicas` |
//! | `flags` | `dynamic`: Apache can change it while running. `internal`: described only when set |
//! | `inherits` | The broker keys that give a topic key its default, the one that wins first |

use std::sync::LazyLock;

use super::ConfigType;

/// A longer name is no misspelling of a key, and comparing it with every key would be slow.
const NEAREST_NAME_MAX_BYTES: usize = 128;

/// The keys that are acted on as `listener.name.<listener>.<key>` too.
const LISTENER_KEYS: [&str; 2] = ["max.connection.creation.rate", "max.connections"];

/// The words of the `support` column other than `acted`, each with the reason that a warning gives.
pub(super) const MISSING_FEATURES: &[(&str, &str)] = &[
    ("tokens", "Ringway has no delegation tokens"),
    ("kerberos", "Ringway has no Kerberos"),
    ("assertions", "Ringway asks for a token only with a client id and secret, not with an assertion"),
    ("metrics", "Ringway has no metrics reporters"),
    ("share", "Ringway has no share groups or streams groups"),
    ("tiering", "Ringway has no tiered storage"),
    ("later", "Ringway does not implement it"),
    ("plugins", "Ringway cannot load Java classes"),
    ("unneeded", "it tunes a part of Apache Kafka that Ringway builds another way"),
];

static KEYS: LazyLock<Vec<Key>> =
    LazyLock::new(|| include_str!("keys.tsv").lines().skip(1).map(Key::from_row).collect());

/// What a key configures.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Scope {
    Broker,
    Topic,
}

/// One row of the table.
#[derive(Debug)]
pub(super) struct Key {
    pub scope: Scope,
    pub name: &'static str,
    /// Why the key has no effect. `None` when Ringway acts on it.
    pub unsupported: Option<&'static str>,
    pub config_type: ConfigType,
    pub default: Option<&'static str>,
    pub valid: &'static str,
    pub dynamic: bool,
    pub internal: bool,
    pub inherits: Vec<&'static str>,
    pub doc: Option<&'static str>,
}

impl Key {
    fn from_row(row: &'static str) -> Self {
        let mut columns = row.split('\t');
        let [scope, name, support, config_type, default, valid, flags, inherits, doc] =
            std::array::from_fn(|_| columns.next().unwrap_or_default());
        let reason = || MISSING_FEATURES.iter().find(|(word, _)| *word == support).expect("a known support word").1;
        Self {
            scope: if scope == "topic" { Scope::Topic } else { Scope::Broker },
            name,
            unsupported: (support != "acted").then(reason),
            config_type: match config_type {
                "boolean" => ConfigType::Boolean,
                "string" => ConfigType::String,
                "int" => ConfigType::Int,
                "short" => ConfigType::Short,
                "long" => ConfigType::Long,
                "double" => ConfigType::Double,
                "list" => ConfigType::List,
                "class" => ConfigType::Class,
                "password" => ConfigType::Password,
                other => panic!("keys.tsv gives {name} the unknown type {other}"),
            },
            default: (default != "null").then_some(default),
            valid,
            dynamic: flags.contains("dynamic"),
            internal: flags.contains("internal"),
            inherits: inherits.split_terminator(',').collect(),
            doc: (!doc.is_empty()).then_some(doc),
        }
    }

    /// Why the key has no effect under `name`, which may have a listener's prefix.
    pub fn unsupported_as(&self, name: &str) -> Option<&'static str> {
        let is_for_all =
            self.name != name && !LISTENER_KEYS.contains(&self.name) && !self.is_for_tls() && !self.is_for_sasl();
        self.unsupported.or(is_for_all.then_some("Ringway cannot set it for single listeners"))
    }

    /// Whether each listener reads the key for its TLS and its principals.
    fn is_for_tls(&self) -> bool {
        self.name.starts_with("ssl.") && !self.name.starts_with("ssl.allow.")
            || ["principal.builder.class", "security.providers"].contains(&self.name)
    }

    /// Whether each listener reads the key for its logins.
    pub fn is_for_sasl(&self) -> bool {
        let others =
            ["connection.failed.authentication.delay.ms", "connections.max.reauth.ms", "ringway.sasl.login.timeout.ms"];
        self.name.starts_with("sasl.") && !self.name.starts_with("sasl.mechanism.") || others.contains(&self.name)
    }

    pub fn is_secret(&self) -> bool {
        self.config_type == ConfigType::Password
    }
}

/// The keys of a scope, by name.
pub(super) fn keys(scope: Scope) -> &'static [Key] {
    let (broker, topic) = KEYS.split_at(KEYS.partition_point(|key| key.scope == Scope::Broker));
    if scope == Scope::Broker { broker } else { topic }
}

pub(super) fn find(scope: Scope, name: &str) -> Option<&'static Key> {
    let keys = keys(scope);
    keys.binary_search_by_key(&name, |key| key.name).ok().map(|index| &keys[index])
}

/// The key of a name that is written in the code, never of one from input.
pub(super) fn known(scope: Scope, name: &str) -> &'static Key {
    find(scope, name).unwrap_or_else(|| panic!("keys.tsv lacks {name}"))
}

/// The broker key that `name` sets, for the node or as `listener.name.<listener>.[<mechanism>.]<key>`.
pub(super) fn find_with_listener_prefix(name: &str) -> Option<&'static Key> {
    let Some(scoped) = name.strip_prefix("listener.name.") else {
        return find(Scope::Broker, name);
    };
    scoped.match_indices('.').take(2).find_map(|(dot, _)| find(Scope::Broker, &scoped[dot + 1..]))
}

/// The topic key that takes its default from a broker key.
pub(super) fn heir(broker_name: &str) -> Option<&'static Key> {
    keys(Scope::Topic).iter().find(|key| key.inherits.contains(&broker_name))
}

/// The real key whose spelling is closest to `name`.
pub(super) fn nearest(scope: Scope, name: &str) -> Option<&'static str> {
    if name.len() > NEAREST_NAME_MAX_BYTES {
        return None;
    }
    let name = name.to_lowercase().replace(['_', '-'], ".");
    keys(scope).iter().map(|key| key.name).min_by_key(|real| strsim::osa_distance(real, &name))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::value::canonical;

    #[test]
    fn rows_are_sorted_and_unique() {
        assert!(KEYS.is_sorted_by(|a, b| (a.scope, a.name) < (b.scope, b.name)));
    }

    #[test]
    fn every_default_is_valid_and_canonical() {
        for key in KEYS.iter() {
            if let Some(default) = key.default {
                assert_eq!(canonical(key, default).as_deref(), Ok(default), "{}", key.name);
            }
        }
    }

    #[test]
    fn every_key_that_is_acted_on_is_described() {
        for key in KEYS.iter().filter(|key| key.unsupported.is_none()) {
            assert!(key.doc.is_some(), "{} needs a description", key.name);
        }
    }

    #[test]
    fn a_topic_key_and_its_broker_keys_are_supported_together() {
        for key in keys(Scope::Topic) {
            for name in &key.inherits {
                assert_eq!(known(Scope::Broker, name).unsupported, key.unsupported, "{name}");
            }
        }
    }

    #[test]
    fn a_listener_prefix_may_name_a_mechanism() {
        let found = |name| find_with_listener_prefix(name).map(|key| key.name);
        assert_eq!(found("listener.name.inside.max.connections"), Some("max.connections"));
        assert_eq!(found("listener.name.inside.scram-sha-256.sasl.jaas.config"), Some("sasl.jaas.config"));
        assert_eq!(found("listener.name.inside.no.such.key"), None);
    }

    #[test]
    fn the_nearest_key_ignores_case_and_separators() {
        assert_eq!(nearest(Scope::Broker, "log.retension.hours"), Some("log.retention.hours"));
        assert_eq!(nearest(Scope::Broker, "NUM_PARTITIONS"), Some("num.partitions"));
        assert_eq!(nearest(Scope::Topic, &"x".repeat(30_000)), None);
    }
}
