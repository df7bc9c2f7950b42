//! Merges the sources of a node's settings, and reports every problem with the result.
//!
//! Later wins: default, profile, file, `KAFKA_*` variables, `--set`. Only the value that
//! wins is checked, so a later source can mend an earlier one. The caller brings the sources.

use indexmap::IndexMap;

use super::profile::{self, PROFILES, Profile};
use super::sasl::JaasFile;
use super::secret::shown;
use super::table::{self, Key, Scope};
use super::value::{canonical, shortened, suggestion};
use super::{BrokerConfig, Origin, Problem, Problems, Settings, environment, file, providers, rules, unread};

/// Several times the number of real keys. Each unknown one is compared with all of those.
const FILE_MAX_ENTRIES: usize = 2000;

const CLUSTER_ID: &str = "CLUSTER_ID";
const CLUSTER_ID_MAX_BYTES: usize = 255;

/// Everything that a node's settings come from.
pub struct Sources {
    pub profile: Option<String>,
    /// The file's path, whose ending gives its format, and its bytes.
    pub file: Option<(String, Vec<u8>)>,
    /// All of the process's variables.
    pub environment: Vec<(String, String)>,
    /// Each `key=value` of `--set`.
    pub overrides: Vec<String>,
    /// What a listener with no host advertises.
    pub host_name: String,
}

/// Settings that a node can start with.
#[derive(Debug)]
pub struct Loaded {
    pub config: BrokerConfig,
    pub warnings: Vec<Problem>,
}

/// A key and its value, as written.
pub(super) struct Entry {
    pub key: String,
    pub value: String,
    pub origin: Origin,
    /// Whether the value seems to end in a comment, which the properties format does not have.
    pub has_comment: bool,
}

impl Entry {
    pub fn new(key: &str, value: &str, origin: Origin) -> Self {
        Self { key: key.trim().to_owned(), value: value.trim().to_owned(), origin, has_comment: false }
    }

    pub fn check(&self, key: &Key) -> Result<String, Problem> {
        if key.is_secret() {
            return Ok(self.value.clone());
        }
        let refuse = |cause: &str| Problem::with_value(&self.key, &self.value, &self.origin, cause);
        if self.has_comment {
            let problem = refuse(r"holds a comment, which must have a line of its own (\# is a literal #)");
            let value = shown(&self.key, &self.value);
            return Err(problem.suggest(&self.key, value.split('#').next().unwrap_or_default().trim_end()));
        }
        let quotes = ['"', '\'', '“', '”', '‘', '’'];
        let unbracketed = self.value.trim_start_matches(['[', ' ']);
        if unbracketed.starts_with(quotes) {
            let bare = unbracketed.trim_end_matches(']').replace(quotes, "");
            return Err(
                refuse("has quotes, which would be part of the value").suggest(&self.key, &shown(&self.key, &bare))
            );
        }
        canonical(key, &self.value).map_err(|cause| match suggestion(key, &self.value) {
            Some(value) => refuse(&cause).suggest(&self.key, &value),
            None => refuse(&cause),
        })
    }

    fn unknown(&self) -> Problem {
        let name = shortened(&self.key);
        let reason = if let Some(broker_name) = table::find(Scope::Topic, name).and_then(|key| key.inherits.first()) {
            format!("it is a topic's setting, whose default is set with {broker_name}")
        } else if name.starts_with("zookeeper.") {
            "Ringway keeps its metadata itself, without ZooKeeper".to_owned()
        } else if name == "cluster.id" {
            format!("the variable {CLUSTER_ID} names a new cluster")
        } else if let Some(real) = table::nearest(Scope::Broker, name) {
            format!("there is no such setting. The nearest is {real}")
        } else {
            "there is no such setting".to_owned()
        };
        Problem::new(name, &self.origin, format!("{} is ignored: {reason}", name.escape_debug()))
    }
}

impl Default for Sources {
    fn default() -> Self {
        Self {
            profile: None,
            file: None,
            environment: Vec::new(),
            overrides: Vec::new(),
            host_name: "localhost".to_owned(),
        }
    }
}

impl Sources {
    pub fn load(&self) -> Result<Loaded, Problems> {
        let mut problems = Problems::default();
        let mut settings = Settings::default();
        let mut entries = self.winners(&mut problems);
        let is_known = |name: &str| table::find_with_listener_prefix(name).is_some();
        providers::resolve(&mut entries, is_known, &self.environment, &mut problems);
        for entry in entries.values() {
            let Some(key) = table::find_with_listener_prefix(&entry.key) else {
                problems.warnings.push(entry.unknown());
                continue;
            };
            if let Some(value) = problems.keep(entry.check(key)) {
                problems.warnings.extend(unsupported(entry, key));
                settings.insert(&entry.key, value, entry.origin.clone());
            }
        }
        let cluster_id = problems.keep(self.cluster_id()).flatten();
        rules::apply_defaults(&mut settings, self.file.is_some());
        JaasFile::load(&mut settings, &self.environment);

        let refused = problems.errors.len();
        let config = BrokerConfig::build(settings, cluster_id, &self.host_name, &mut problems);
        problems.warnings.extend(config.iter().flat_map(unread::warnings));
        drop_consequences(&mut problems, refused);
        match config {
            Some(config) => Ok(Loaded { config, warnings: problems.warnings }),
            None => Err(problems),
        }
    }

    /// The last entry for each key.
    fn winners(&self, problems: &mut Problems) -> IndexMap<String, Entry> {
        let profile = problems.keep(self.find_profile()).flatten();
        let mut entries = Vec::new();
        if let Some((path, bytes)) = &self.file {
            entries.extend(file_entries(path, bytes, problems));
        }
        let named_files = environment::secret_files(&self.environment, environment::SECRETS.as_ref());
        entries.extend(named_files.into_iter().filter_map(|entry| problems.keep(entry)));
        for (name, value) in &self.environment {
            let key = environment::key_of(name, value);
            entries.extend(key.map(|key| Entry::new(&key, value, Origin::Environment(name.clone()))));
        }
        entries.extend(self.overrides.iter().filter_map(|text| problems.keep(override_entry(text))));
        if let Some(profile) = profile {
            entries.splice(..0, profile.entries(profile::is_one_node(&entries)));
        }

        let mut winners = IndexMap::<String, Entry>::new();
        for entry in entries {
            if let Some(earlier) = winners.get(&entry.key)
                && matches!([&earlier.origin, &entry.origin], [Origin::File { .. }, Origin::File { .. }])
                && earlier.value != entry.value
            {
                let message = format!("{} is set again, which replaces the value at {}", entry.key, earlier.origin);
                problems.warnings.push(Problem::new(&entry.key, &entry.origin, message));
            }
            winners.insert(entry.key.clone(), entry);
        }
        winners
    }

    fn find_profile(&self) -> Result<Option<&'static Profile>, Problem> {
        let Some(name) = &self.profile else { return Ok(None) };
        let Some(profile) = PROFILES.iter().find(|profile| profile.name == name) else {
            let known: String =
                PROFILES.iter().map(|each| format!("\n    {:<18}{}", each.name, each.purpose)).collect();
            let problem = Problem::new("", &Origin::Default, format!("--profile {name}: there is no such profile"));
            return Err(problem.hint(format!("one of these{known}")));
        };
        Ok(Some(profile))
    }

    fn cluster_id(&self) -> Result<Option<String>, Problem> {
        let id = self.environment.iter().find(|(name, _)| name == CLUSTER_ID).map_or("", |(_, id)| id.trim());
        if id.len() > CLUSTER_ID_MAX_BYTES || !id.bytes().all(|byte| byte.is_ascii_graphic()) {
            let cause = format!("is not one word of at most {CLUSTER_ID_MAX_BYTES} ASCII characters");
            let problem = Problem::with_value(CLUSTER_ID, id, &Origin::Default, &cause);
            return Err(problem.hint("unset it, and a new cluster picks its own id"));
        }
        Ok((!id.is_empty()).then(|| id.to_owned()))
    }
}

impl Loaded {
    /// The warnings for a start-up log, with the keys that have no effect gathered into one line.
    pub fn warning_lines(&self) -> Vec<String> {
        let (unsupported, others): (Vec<_>, Vec<_>) = self.warnings.iter().partition(|warning| warning.is_unsupported);
        let mut lines: Vec<String> = others.iter().map(ToString::to_string).collect();
        if !unsupported.is_empty() {
            let keys = unsupported.iter().map(|warning| warning.key.as_str()).collect::<Vec<_>>().join(", ");
            lines.push(format!("stored but not acted on (`ringway check` says why): {keys}"));
        }
        lines
    }
}

fn file_entries(path: &str, bytes: &[u8], problems: &mut Problems) -> Vec<Entry> {
    let mut entries = problems.keep(file::entries(path, bytes)).unwrap_or_default();
    if let Some(extra) = entries.get(FILE_MAX_ENTRIES) {
        let message = format!("a settings file holds at most {FILE_MAX_ENTRIES} keys");
        problems.errors.push(Problem::new("", &extra.origin, message).hint("check that this is the right file"));
        return Vec::new();
    }
    // A secret that spans lines without backslashes reads as unknown keys, which must not be printed.
    let mut secret: Option<String> = None;
    entries.retain(|entry| {
        if let Some(name) =
            secret.as_ref().filter(|_| !entry.key.contains('.') && table::find(Scope::Broker, &entry.key).is_none())
        {
            let problem =
                Problem::new(name, &entry.origin, format!("this line is ignored, and may be the rest of {name}"));
            problems.warnings.push(problem.hint("end the line before it with a backslash"));
            return false;
        }
        secret = table::find_with_listener_prefix(&entry.key).filter(|key| key.is_secret()).map(|_| entry.key.clone());
        true
    });
    entries
}

fn override_entry(text: &str) -> Result<Entry, Problem> {
    let name = text.split(['=', ':', ' ']).next().unwrap_or_default();
    match text.split_once('=') {
        Some((key, value)) if !key.trim().is_empty() => Ok(Entry::new(key, value, Origin::CommandLine)),
        _ => Err(Problem::new(name, &Origin::CommandLine, format!("{name:?} is not in the form key=value"))
            .hint("--set num.partitions=3")),
    }
}

/// The warning for a valid entry that has no effect.
fn unsupported(entry: &Entry, key: &Key) -> Option<Problem> {
    let reason = key.unsupported_as(&entry.key)?;
    let message = format!("{} is stored but not acted on: {reason}", entry.key);
    Some(Problem { is_unsupported: true, ..Problem::new(&entry.key, &entry.origin, message) })
}

/// A refused value is replaced by its default for the later checks, so what they say of that key would mislead.
fn drop_consequences(problems: &mut Problems, refused: usize) {
    let later = problems.errors.split_off(refused);
    let explains = |cause: &Problem, problem: &Problem| match cause.key.as_str() {
        // A file that could not be read leaves all of its keys at their defaults.
        "" => matches!(cause.origin, Origin::File { .. }),
        key => problem.message.contains(key),
    };
    let causes = problems.errors.clone();
    let stands_alone = |problem: &Problem| !causes.iter().any(|cause| explains(cause, problem));
    problems.errors.extend(later.into_iter().filter(stands_alone));

    let errors = &problems.errors;
    problems.warnings.retain(|warning| errors.iter().all(|error| error.key != warning.key));
    // The only warning without an origin is about a key that is not set, which a refusal may explain.
    problems.warnings.retain(|warning| refused == 0 || warning.origin != Origin::Default);
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_file(text: &str) -> Sources {
        let text = format!("log.dirs=data\n{text}");
        Sources { file: Some(("server.properties".to_owned(), text.into_bytes())), ..Sources::default() }
    }

    #[test]
    fn a_later_source_wins_and_mends_an_earlier_one() {
        let sources = Sources {
            profile: Some("small".to_owned()),
            environment: vec![("KAFKA_NUM_PARTITIONS".into(), "3".into()), ("KAFKA_NODE_ID".into(), "3".into())],
            overrides: vec!["node.id=4".to_owned()],
            ..with_file("ringway.shards=2\nnum.partitions=many\nnode.id=2")
        };
        let config = sources.load().unwrap().config;
        assert_eq!(config.memory_bytes, Some(256 << 20));
        assert_eq!((config.shards, config.num_partitions, config.node_id.0), (Some(2), 3, 4));
        assert_eq!(config.settings.origin("ringway.shards").to_string(), "server.properties:2");
    }

    #[test]
    fn an_error_names_the_line_the_cause_and_the_way_out() {
        assert_eq!(
            with_file("log.retention.hours=7d").load().unwrap_err().to_string(),
            "error: server.properties:2: log.retention.hours = \"7d\" is not a whole number of hours\n  \
             try: log.retention.hours=168\n"
        );
    }

    #[test]
    fn every_problem_is_reported_but_not_its_consequences() {
        let text =
            "node.id=two\ncontroller.quorum.voters=2@a:1\nbroker.rack=\"a\"\nlisteners=INSIDE://:1\nnum.partition=1";
        let problems = Sources { profile: Some("fast".to_owned()), ..with_file(text) }.load().unwrap_err();
        let keys: Vec<_> = problems.errors.iter().map(|error| error.key.as_str()).collect();
        assert_eq!(keys, ["", "node.id", "broker.rack", "listeners"]);
        assert!(problems.warnings[0].message.ends_with("The nearest is num.partitions"));
    }

    #[test]
    fn a_key_without_effect_warns_and_says_why() {
        for (text, words) in [
            ("retention.ms=1", "whose default is set with log.retention.ms"),
            ("remote.log.reader.threads=1", "no tiered storage"),
            ("listener.name.a.num.network.threads=1", "single listeners"),
            ("log.retention.ms=1\nlog.retention.hours=1", "because log.retention.ms is set"),
            ("num.partitions=1\nnum.partitions=2", "replaces the value at server.properties:2"),
        ] {
            let loaded = with_file(text).load().unwrap();
            assert!(loaded.warnings[0].message.contains(words), "{:?}", loaded.warnings);
            assert_eq!(loaded.warning_lines().len(), 1);
        }
    }

    #[test]
    fn no_problem_quotes_a_secret() {
        let text = "ssl.key.pasword=hunter2\nssl.key.password=\"hunter2 # x\nssl.keystore.key=BEGIN\nhunter2\nhunter2b";
        let sources = Sources { overrides: vec!["ssl.key.password:hunter2".to_owned()], ..with_file(text) };
        let problems = sources.load().unwrap_err();
        assert_eq!(problems.errors.len(), 1);
        assert!(!format!("{problems:?}").contains("hunter2"), "{problems}");
    }

    #[test]
    fn every_profile_loads_cleanly_and_an_unknown_one_lists_them() {
        let load = |name: &str| Sources { profile: Some(name.to_owned()), ..Sources::default() }.load();
        for profile in PROFILES {
            assert_eq!(load(profile.name).unwrap().warnings, []);
            assert!(load("fast").unwrap_err().to_string().contains(profile.name));
        }
    }

    #[test]
    fn the_environment_may_name_the_cluster() {
        let load =
            |id: &str| Sources { environment: vec![(CLUSTER_ID.into(), id.into())], ..Sources::default() }.load();
        assert_eq!(load("abc").unwrap().config.cluster_id.as_deref(), Some("abc"));
        assert_eq!(load("").unwrap().config.cluster_id, None);
        assert_eq!(load("a b").unwrap_err().errors[0].key, CLUSTER_ID);
    }
}
