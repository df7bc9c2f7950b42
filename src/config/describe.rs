//! Settings as DescribeConfigs reports them.

use std::collections::BTreeMap;

use super::secret::shown;
use super::table::{self, Key, Scope};
use super::value::canonical;
use super::{BrokerConfig, Settings};

/// Where a value comes from. The number is the wire's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(i8)]
pub enum ConfigSource {
    DynamicTopic = 1,
    DynamicBroker = 2,
    DynamicDefaultBroker = 3,
    StaticBroker = 4,
    Default = 5,
    DynamicLogger = 6,
}

/// The type of a key's value. The number is the wire's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(i8)]
pub enum ConfigType {
    Unknown = 0,
    Boolean = 1,
    String = 2,
    Int = 3,
    Short = 4,
    Long = 5,
    Double = 6,
    List = 7,
    Class = 8,
    Password = 9,
}

/// One of the places that could give a key its value.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Synonym {
    pub name: String,
    pub value: Option<String>,
    pub source: ConfigSource,
}

/// One key and its effective value.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ConfigEntry {
    pub name: String,
    /// `None` when the key has no value, and always for a secret.
    pub value: Option<String>,
    pub source: ConfigSource,
    /// The one that wins comes first.
    pub synonyms: Vec<Synonym>,
    pub config_type: ConfigType,
    pub read_only: bool,
    pub sensitive: bool,
    pub doc: Option<&'static str>,
}

impl ConfigEntry {
    fn new(key: &Key, name: &str, value: Option<String>, synonyms: Vec<Synonym>) -> Self {
        Self {
            name: name.to_owned(),
            value: value.filter(|_| !key.is_secret()),
            source: synonyms.first().map_or(ConfigSource::Default, |winner| winner.source),
            synonyms,
            config_type: key.config_type,
            read_only: key.scope == Scope::Broker && !key.is_changeable(),
            sensitive: key.is_secret(),
            doc: key.doc,
        }
    }

    /// An entry that no row of the table describes.
    pub fn untyped(name: &str, value: Option<String>, source: ConfigSource) -> Self {
        let (name, synonyms, config_type) = (name.to_owned(), Vec::new(), ConfigType::Unknown);
        Self { name, value, source, synonyms, config_type, read_only: false, sensitive: false, doc: None }
    }

    /// The value of an unknown key might be a secret.
    fn of_broker(name: &str, value: Option<&str>, synonyms: Vec<Synonym>) -> Self {
        let Some(key) = table::find_with_listener_prefix(name) else {
            let source = synonyms.first().map_or(ConfigSource::Default, |winner| winner.source);
            return Self { synonyms, read_only: true, sensitive: true, ..Self::untyped(name, None, source) };
        };
        Self::new(key, name, value.map(|value| shown(name, value).into()), synonyms)
    }
}

impl BrokerConfig {
    /// Every key of a topic that has these overrides, by name.
    pub fn describe_topic(&self, overrides: &BTreeMap<String, String>) -> Vec<ConfigEntry> {
        let describe = |key: &Key| {
            let mut synonyms = synonyms(&self.settings, &key.inherits);
            let Some(text) = overrides.get(key.name) else {
                return ConfigEntry::new(key, key.name, self.settings.topic_default(key), synonyms);
            };
            let value = Some(canonical(key, text).unwrap_or_else(|_| text.clone()));
            let own = Synonym { name: key.name.to_owned(), value: value.clone(), source: ConfigSource::DynamicTopic };
            synonyms.insert(0, own);
            ConfigEntry::new(key, key.name, value, synonyms)
        };
        let is_shown = |key: &&Key| !key.internal || overrides.contains_key(key.name);
        table::keys(Scope::Topic).iter().filter(is_shown).map(describe).collect()
    }

    /// Every key of this node, by name, and then its listeners' overrides.
    pub fn describe_broker(&self) -> Vec<ConfigEntry> {
        let settings = &self.settings;
        let describe = |name: &str| {
            let (key, mut names) = (table::find_with_listener_prefix(name), vec![name]);
            if let Some(key) = key.filter(|key| key.name != name) {
                names.push(key.name);
            } else if let Some(heir) = table::heir(name) {
                names.extend(heir.inherits.iter().skip_while(|other| **other != name).skip(1));
            }
            let value = settings.own(name).or_else(|| key?.default);
            let entry = ConfigEntry::of_broker(name, value, synonyms(settings, &names));
            if settings.origin(name).is_provided() {
                ConfigEntry { value: None, sensitive: true, ..entry }
            } else {
                entry
            }
        };
        let keys = table::keys(Scope::Broker).iter().filter(|key| !key.internal || settings.is_set(key.name));
        let overrides = settings.names().filter(|name| table::find(Scope::Broker, name).is_none());
        keys.map(|key| key.name).chain(overrides).map(describe).collect()
    }

    /// The keys that were set for the whole cluster, whatever this node has of its own.
    pub fn describe_cluster(written: &BTreeMap<String, String>) -> Vec<ConfigEntry> {
        let describe = |(name, text): (&String, &String)| {
            ConfigEntry::of_broker(name, Some(text), vec![synonym(name, text, ConfigSource::DynamicDefaultBroker)])
        };
        written.iter().map(describe).collect()
    }
}

fn synonym(name: &str, value: &str, source: ConfigSource) -> Synonym {
    let is_secret = table::find_with_listener_prefix(name).is_none_or(Key::is_secret);
    Synonym { name: name.to_owned(), value: (!is_secret).then(|| shown(name, value).into()), source }
}

/// What each source says under `names`, from the node's own dynamic settings to the defaults.
///
/// As on Apache, the list starts at the first entry for the first name. So a topic whose
/// retention comes from `log.retention.hours` has no synonyms, and reports a default.
fn synonyms(settings: &Settings, names: &[&str]) -> Vec<Synonym> {
    use ConfigSource::*;
    let one = move |name: &str, source| {
        let found = synonym(name, settings.in_source(name, source)?, source);
        Some(if source == StaticBroker && settings.is_provided(name) {
            Synonym { value: None, ..found }
        } else {
            found
        })
    };
    let from = |source| names.iter().filter_map(move |name| one(name, source));
    let all = [DynamicBroker, DynamicDefaultBroker, StaticBroker, Default].into_iter().flat_map(from);
    all.skip_while(|entry| entry.name != names[0]).collect()
}

#[cfg(test)]
mod tests {
    use super::ConfigSource::{Default, DynamicTopic, StaticBroker};
    use super::*;
    use crate::config::topic::tests::overrides;

    fn named<'a>(entries: &'a [ConfigEntry], name: &str) -> &'a ConfigEntry {
        entries.iter().find(|entry| entry.name == name).unwrap()
    }

    fn chain(entry: &ConfigEntry) -> Vec<(&str, &str, ConfigSource)> {
        entry.synonyms.iter().map(|each| (each.name.as_str(), each.value.as_deref().unwrap(), each.source)).collect()
    }

    #[test]
    fn synonyms_run_from_the_topic_to_the_default() {
        let broker = BrokerConfig::from_pairs(&[("message.max.bytes", "7000")]).unwrap();
        let entries = broker.describe_topic(&overrides(&[("max.message.bytes", " 5000")]));
        let entry = named(&entries, "max.message.bytes");
        assert_eq!((entry.value.as_deref(), entry.source, entry.read_only), (Some("5000"), DynamicTopic, false));
        assert_eq!(
            chain(entry),
            [
                ("max.message.bytes", "5000", DynamicTopic),
                ("message.max.bytes", "7000", StaticBroker),
                ("message.max.bytes", "1048588", Default)
            ]
        );
        assert!(entries.iter().all(|entry| entry.name != "internal.segment.bytes"));
    }

    #[test]
    fn a_retention_in_hours_is_reported_in_milliseconds_as_a_default() {
        let entries =
            BrokerConfig::from_pairs(&[("log.retention.hours", "1")]).unwrap().describe_topic(&overrides(&[]));
        let entry = named(&entries, "retention.ms");
        assert_eq!((entry.value.as_deref(), entry.source), (Some("3600000"), Default));
    }

    #[test]
    fn a_broker_reports_sources_and_no_secrets() {
        let jaas = "listener.name.inside.plain.sasl.jaas.config";
        let pairs = [("num.partitions", "4"), ("ssl.key.password", "hunter2"), (jaas, "hunter2")];
        let broker = BrokerConfig::from_pairs(&pairs).unwrap();
        let entries = broker.describe_broker();

        let partitions = named(&entries, "num.partitions");
        assert_eq!(chain(partitions), [("num.partitions", "4", StaticBroker), ("num.partitions", "1", Default)]);
        assert!(partitions.read_only && !named(&entries, "log.retention.ms").read_only);
        assert!(named(&entries, jaas).sensitive);
        assert!(!format!("{entries:?} {broker:?} {:?}", broker.settings.effective()).contains("hunter2"));
    }
}
