//! A node's effective settings as text, each with its origin.
//!
//! Every value held is canonical, so the typed readers cannot fail. They take names that are
//! written in the code, and panic on one that the table lacks.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use super::sasl::JaasFile;
use super::secret::shown;
use super::table::{self, Key, Scope};
use super::value::unit_ms;
use super::{ConfigSource, Origin, Problem};

/// What is printed in place of a secret.
pub(super) const HIDDEN: &str = "[hidden]";

/// The values that differ from the table's, or that were set. All others are the table's defaults.
#[derive(Clone, Default)]
pub struct Settings {
    values: BTreeMap<String, (String, Origin)>,
    /// What was set while the node ran, for it alone and for the whole cluster. Only here may a key be unknown.
    for_node: BTreeMap<String, String>,
    for_cluster: BTreeMap<String, String>,
    pub(super) jaas_file: Option<Arc<JaasFile>>,
}

/// One line of `ringway check`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Effective {
    pub key: String,
    /// A secret is hidden.
    pub value: String,
    pub origin: Origin,
    pub is_acted_on: bool,
}

impl Settings {
    pub(super) fn insert(&mut self, name: &str, canonical_value: String, origin: Origin) {
        self.values.insert(name.to_owned(), (canonical_value, origin));
    }

    /// Changes a default that depends on the other settings.
    pub(super) fn default_to(&mut self, name: &str, canonical_value: &str) {
        if !self.is_set(name) {
            self.insert(name, canonical_value.to_owned(), Origin::Default);
        }
    }

    pub(super) fn with_dynamic(
        &self,
        for_cluster: BTreeMap<String, String>,
        for_node: BTreeMap<String, String>,
    ) -> Self {
        Self { values: self.values.clone(), for_node, for_cluster, jaas_file: self.jaas_file.clone() }
    }

    /// The value of a broker key, or `None` when it has none.
    pub fn text(&self, name: &str) -> Option<&str> {
        self.own(name).or_else(|| table::known(Scope::Broker, name).default)
    }

    /// The number of a key that was set for one listener.
    pub fn for_listener<T: FromStr>(&self, listener: &str, name: &str) -> Option<T> {
        self.own(&format!("listener.name.{}.{name}", listener.to_ascii_lowercase())).map(|text| typed(name, text))
    }

    /// The name that gives a listener its `name`: `listener.name.<listener>.[<mechanism>.]<name>` if set, else `name`.
    pub fn listener_key(&self, listener: &str, mechanism: Option<&str>, name: &str) -> String {
        let prefix = format!("listener.name.{}.", listener.to_ascii_lowercase());
        let for_mechanism = mechanism.map(|mechanism| format!("{prefix}{}.{name}", mechanism.to_ascii_lowercase()));
        let mut own = for_mechanism.into_iter().chain([format!("{prefix}{name}")]);
        own.find(|own| self.own(own).is_some()).unwrap_or_else(|| name.to_owned())
    }

    /// The value under [`listener_key`](Self::listener_key).
    pub fn listener_text(&self, listener: &str, mechanism: Option<&str>, name: &str) -> Option<&str> {
        self.text(&self.listener_key(listener, mechanism, name))
    }

    /// The dynamic settings that win, by name. A secret is hidden, and so is the value of an unknown key.
    pub fn dynamic(&self) -> BTreeMap<String, String> {
        let entry = |(name, value): (&String, &String)| {
            let is_secret = table::find_with_listener_prefix(name).is_none_or(Key::is_secret);
            (name.clone(), if is_secret { HIDDEN.into() } else { shown(name, value).into() })
        };
        self.for_cluster.iter().chain(&self.for_node).map(entry).collect()
    }

    /// What one source says of a key, whether or not it wins.
    pub(super) fn in_source(&self, name: &str, source: ConfigSource) -> Option<&str> {
        let fixed = |is_set| self.values.get(name).filter(|(_, origin)| (*origin != Origin::Default) == is_set);
        match source {
            ConfigSource::DynamicBroker => self.for_node.get(name).map(String::as_str),
            ConfigSource::DynamicDefaultBroker => self.for_cluster.get(name).map(String::as_str),
            ConfigSource::StaticBroker => fixed(true).map(|(value, _)| value.as_str()),
            ConfigSource::Default => {
                fixed(false).map(|(value, _)| value.as_str()).or_else(|| table::find(Scope::Broker, name)?.default)
            }
            ConfigSource::DynamicTopic | ConfigSource::DynamicLogger => None,
        }
    }

    /// Whether the value that the node started with came from a config provider.
    pub(super) fn is_provided(&self, name: &str) -> bool {
        self.values.get(name).is_some_and(|(_, origin)| origin.is_provided())
    }

    /// The value that wins, unless that is the table's.
    pub(super) fn own(&self, name: &str) -> Option<&str> {
        self.changed(name).or_else(|| self.values.get(name).map(|(value, _)| value)).map(String::as_str)
    }

    fn changed(&self, name: &str) -> Option<&String> {
        self.for_node.get(name).or_else(|| self.for_cluster.get(name))
    }

    /// The number or boolean of a broker key that may have none.
    pub fn optional<T: FromStr>(&self, name: &str) -> Option<T> {
        self.text(name).map(|text| typed(name, text))
    }

    /// The number or boolean of a broker key that has a default. `T` must hold the key's whole range.
    pub fn get<T: FromStr>(&self, name: &str) -> T {
        typed(name, self.text(name).unwrap_or_default())
    }

    /// The items of a broker key's list.
    pub fn list(&self, name: &str) -> impl Iterator<Item = &str> + use<'_> {
        self.text(name).unwrap_or_default().split(',').map(str::trim).filter(|item| !item.is_empty())
    }

    /// The value of a broker key, where an empty one counts as none.
    pub(super) fn non_empty(&self, name: &str) -> Option<&str> {
        self.text(name).filter(|text| !text.is_empty())
    }

    pub(super) fn origin(&self, name: &str) -> &Origin {
        if self.changed(name).is_some() {
            return &Origin::Dynamic;
        }
        self.values.get(name).map_or(&Origin::Default, |(_, origin)| origin)
    }

    pub(super) fn is_set(&self, name: &str) -> bool {
        *self.origin(name) != Origin::Default
    }

    /// A problem with the value of a key that is not a secret.
    pub(super) fn problem(&self, name: &str, cause: &str) -> Problem {
        Problem::with_value(name, self.text(name).unwrap_or_default(), self.origin(name), cause)
    }

    /// The broker key that gives a topic key its default.
    pub(super) fn giver(&self, topic_key: &Key) -> Option<&'static str> {
        topic_key.inherits.iter().copied().find(|name| self.text(name).is_some())
    }

    /// The value of a topic key for a topic that does not set it.
    pub(super) fn topic_default(&self, topic_key: &Key) -> Option<String> {
        let Some(giver) = self.giver(topic_key) else {
            return topic_key.default.map(str::to_owned);
        };
        let Some(scale) = unit_ms(giver) else {
            return self.text(giver).map(str::to_owned);
        };
        let time_ms = self.get::<i64>(giver).saturating_mul(scale);
        // Any negative retention, in any unit, means no limit.
        Some(if topic_key.name == "retention.ms" { time_ms.max(-1) } else { time_ms }.to_string())
    }

    /// Every key that has a value, by name. A time that may be set in several units is also given in milliseconds.
    pub fn effective(&self) -> Vec<Effective> {
        let mut values = self.values.clone();
        let dynamic = self.for_cluster.iter().chain(&self.for_node);
        values.extend(dynamic.map(|(name, value)| (name.clone(), (value.clone(), Origin::Dynamic))));
        for key in table::keys(Scope::Topic).iter().filter(|key| key.inherits.len() > 1) {
            if let (Some(giver), Some(value)) = (self.giver(key), self.topic_default(key)) {
                values.insert(key.inherits[0].to_owned(), (value, self.origin(giver).clone()));
            }
        }
        for key in table::keys(Scope::Broker) {
            if let Some(default) = key.default {
                values.entry(key.name.to_owned()).or_insert_with(|| (default.to_owned(), Origin::Default));
            }
        }
        let line = |(name, (value, origin)): (String, (String, Origin))| {
            let key = table::find_with_listener_prefix(&name)?;
            let is_acted_on = key.unsupported_as(&name).is_none();
            let is_secret = key.is_secret() || origin.is_provided();
            let value = if is_secret { HIDDEN.into() } else { shown(&name, &value).into() };
            Some(Effective { key: name, value, origin, is_acted_on })
        };
        values.into_iter().filter_map(line).collect()
    }

    /// The names that hold a value of their own, listener overrides among them.
    pub(super) fn names(&self) -> impl Iterator<Item = &str> {
        let names = self.values.keys().chain(self.for_node.keys()).chain(self.for_cluster.keys());
        names.map(String::as_str).collect::<BTreeSet<_>>().into_iter()
    }
}

/// Names only, since some values are secrets.
impl fmt::Debug for Settings {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_set().entries(self.names()).finish()
    }
}

pub(super) fn typed<T: FromStr>(name: &str, canonical_value: &str) -> T {
    canonical_value.parse().unwrap_or_else(|_| panic!("{name} is read as a type that does not match keys.tsv"))
}
