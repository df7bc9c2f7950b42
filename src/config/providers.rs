//! `config.providers`: `${<provider>:[<path>:]<key>}` in a value stands for text from a file or a variable.
//!
//! Apache leaves a reference that it cannot resolve as it is, which can make it a password. Here that is an error.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::LazyLock;

use indexmap::IndexMap;
use regex::Regex;

use super::load::Entry;
use super::value::shortened;
use super::{Origin, Problem, Problems, file, properties};

const PROVIDERS: &str = "config.providers";
const PACKAGE: &str = "org.apache.kafka.common.config.provider.";

static REFERENCE: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"\$\{([^}:]*):(?:([^}:]*):)?([^}]*)\}").expect("the pattern is valid"));

type Entries = IndexMap<String, Entry>;

/// Each holds its limit, if it has one: `allowed.paths`, or `allowlist.pattern`.
enum Provider {
    File(Option<String>),
    Directory(Option<String>),
    Variable(Option<Regex>),
}

pub(super) fn has_reference(value: &str) -> bool {
    REFERENCE.is_match(value)
}

/// Resolves the entries whose key `is_read`. Those that fail are taken out, as are the providers' own.
pub(super) fn resolve(
    entries: &mut Entries,
    is_read: impl Fn(&str) -> bool,
    environment: &[(String, String)],
    problems: &mut Problems,
) {
    let mut providers = BTreeMap::new();
    if let Some((list, origin)) = entries.get(PROVIDERS).map(|entry| (entry.value.clone(), entry.origin.clone())) {
        for name in list.split(',').map(str::trim).filter(|name| !name.is_empty()) {
            providers.entry(name.to_owned()).or_insert_with(|| problems.keep(Provider::take(name, &origin, entries)));
        }
    }
    entries.retain(|key, entry| !is_read(key) || substitute(entry, &providers, environment, problems).is_some());
}

/// A provider that was refused is `None`, and has been reported.
fn substitute(
    entry: &mut Entry,
    providers: &BTreeMap<String, Option<Provider>>,
    environment: &[(String, String)],
    problems: &mut Problems,
) -> Option<()> {
    let problem = |cause: &str| Problem::new(&entry.key, &entry.origin, format!("{} {cause}", entry.key));
    let (mut value, mut copied_bytes) = (String::new(), 0);
    for found in REFERENCE.captures_iter(&entry.value) {
        let Some(provider) = providers.get(&found[1]) else {
            // It may be part of a password, so it is not quoted.
            let cause = format!("holds a ${{...}} whose provider is not in {PROVIDERS}, and is taken as it is written");
            problems.warnings.push(problem(&cause));
            continue;
        };
        let text = provider.as_ref()?.get(found.get(2).map_or("", |path| path.as_str()), &found[3], environment);
        let text = text.map_err(|cause| problem(&format!("refers to {}, but {cause}", shortened(&found[0]))));
        let whole = found.get(0)?;
        value += &entry.value[copied_bytes..whole.start()];
        value += &problems.keep(text)?;
        copied_bytes = whole.end();
    }
    if copied_bytes > 0 {
        entry.value = (value + &entry.value[copied_bytes..]).trim().to_owned();
        entry.origin = Origin::Provided(Box::new(entry.origin.clone()));
    }
    Some(())
}

impl Provider {
    fn take(name: &str, listed_at: &Origin, entries: &mut Entries) -> Result<Self, Problem> {
        let mut take = |ending: &str| entries.shift_remove(&format!("{PROVIDERS}.{name}.{ending}"));
        let refuse = |entry: &Entry, cause: &str| Problem::with_value(&entry.key, &entry.value, &entry.origin, cause);
        let hint = format!("{PACKAGE}FileConfigProvider, DirectoryConfigProvider or EnvVarConfigProvider");
        let Some(class) = take("class") else {
            let message = format!("{PROVIDERS} names {name}, but {PROVIDERS}.{name}.class is not set");
            return Err(Problem::new(PROVIDERS, listed_at, message).hint(hint));
        };
        match class.value.strip_prefix(PACKAGE) {
            Some("FileConfigProvider") => Ok(Self::File(take("param.allowed.paths").map(|it| it.value))),
            Some("DirectoryConfigProvider") => Ok(Self::Directory(take("param.allowed.paths").map(|it| it.value))),
            Some("EnvVarConfigProvider") => {
                let compile = |entry: Entry| {
                    Regex::new(&format!("^(?:{})$", entry.value)).map_err(|_| refuse(&entry, "is not a pattern"))
                };
                take("param.allowlist.pattern").map(compile).transpose().map(Self::Variable)
            }
            _ => Err(refuse(&class, "is a Java plug-in that Ringway cannot load").hint(hint)),
        }
    }

    /// The error is a clause, and quotes nothing that was read.
    fn get(&self, path: &str, key: &str, environment: &[(String, String)]) -> Result<String, String> {
        let read = |path: &Path| file::read_text(path).map_err(|cause| format!("the file {cause}"));
        match self {
            Self::File(_) | Self::Directory(_) if path.is_empty() => Err("it has no path before its key".into()),
            Self::File(Some(allowed)) | Self::Directory(Some(allowed)) if !is_within(path, allowed) => {
                Err("that path is not to be found within the provider's allowed.paths".into())
            }
            Self::File(_) => {
                let all = properties::parse(&read(Path::new(path))?);
                let all = all.map_err(|line| format!(r"line {line} of the file has a malformed \u"))?;
                Ok(all.into_iter().rfind(|it| it.key == key).ok_or("the file has no such key")?.value)
            }
            Self::Directory(_) if key.contains('/') => Err("the key is not a plain file name".into()),
            Self::Directory(_) => read(&Path::new(path).join(key)),
            Self::Variable(_) if !path.is_empty() => Err("a variable has no path".into()),
            Self::Variable(Some(allowed)) if !allowed.is_match(key) => {
                Err("the provider's allowlist.pattern does not match it".into())
            }
            Self::Variable(_) => {
                Ok(environment.iter().find(|(name, _)| name == key).ok_or("that variable is not set")?.1.clone())
            }
        }
    }
}

fn is_within(path: &str, allowed: &str) -> bool {
    let real = |path: &str| Path::new(path.trim()).canonicalize().ok();
    allowed.is_empty()
        || real(path).is_some_and(|path| allowed.split(',').filter_map(real).any(|top| path.starts_with(top)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::{ClientConfig, Credentials, Loaded, Sources, check_dynamic_key};

    /// `@` stands for a folder with the files `all` and `one`.
    fn with_providers<T>(lines: &str, load: impl FnOnce(Vec<u8>, Vec<(String, String)>) -> T) -> T {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("all"), "key=old\nkey = hunter2-a\nsize=7000\nquoted=\"hunter2\"").unwrap();
        std::fs::write(folder.path().join("one"), "hunter2-b\n").unwrap();
        let text = format!(
            "{PROVIDERS}=file, dir,env\n{PROVIDERS}.file.class={PACKAGE}FileConfigProvider\n\
             {PROVIDERS}.dir.class={PACKAGE}DirectoryConfigProvider\n{lines}"
        );
        let class = ("KAFKA_CONFIG_PROVIDERS_ENV_CLASS".into(), format!("{PACKAGE}EnvVarConfigProvider"));
        let environment = vec![class, ("WORD".into(), "hunter2-c".into())];
        load(text.replace('@', folder.path().to_str().unwrap()).into_bytes(), environment)
    }

    fn node(lines: &str) -> Result<Loaded, String> {
        with_providers(&format!("log.dirs=data\n{lines}"), |bytes, environment| {
            let sources = Sources { file: Some(("s.properties".into(), bytes)), environment, ..Sources::default() };
            sources.load().map_err(|problems| problems.to_string())
        })
    }

    #[test]
    fn values_come_from_files_folders_and_variables_and_are_shown_nowhere() {
        let lines = "ssl.key.password=${file:@/all:key}\nssl.keystore.password=${dir:@:one}\n\
                     broker.rack=<${env:WORD}|${file:@/all:key}>\nmessage.max.bytes=${file:@/all:size}\n\
                     config.providers.dir.param.allowed.paths=/nowhere, @\n\
                     config.providers.env.param.allowlist.pattern=W.*";
        let Loaded { config, warnings } = node(lines).unwrap();
        assert_eq!(warnings, []);
        let values = ["ssl.key.password", "ssl.keystore.password", "broker.rack"].map(|key| config.settings.text(key));
        assert_eq!(values, ["hunter2-a", "hunter2-b", "<hunter2-c|hunter2-a>"].map(Some));
        assert_eq!(config.topic_defaults.max_message_bytes, 7000);
        let shown = format!("{:?} {:?}", config.settings.effective(), config.describe_broker());
        assert!(!shown.contains("hunter2") && !shown.contains("\"7000\""));
    }

    #[test]
    fn what_cannot_be_resolved_stops_the_start_by_name() {
        for (lines, words) in [
            ("config.providers.file.class=a.Vault\nssl.key.password=${file:a:b}", "a.Vault"),
            ("config.providers=vault", "config.providers.vault.class is not set"),
            ("ssl.key.password=${file:@/all:other}", "no such key"),
            ("ssl.key.password=${file:@/none:key}", "cannot be read"),
            ("ssl.key.password=${file:key}", "no path"),
            ("ssl.key.password=${dir:@:./one}", "plain file name"),
            ("ssl.key.password=${dir:@/..:one}\nconfig.providers.dir.param.allowed.paths=@", "allowed.paths"),
            ("ssl.key.password=${env:OTHER}", "is not set"),
            ("ssl.key.password=${env:WORD}\nconfig.providers.env.param.allowlist.pattern=WOR", "allowlist.pattern"),
            ("num.partitions=${env:WORD}", "num.partitions = \"[hidden]\" is not a whole number"),
            ("broker.rack=${file:@/all:quoted}", "has quotes"),
        ] {
            let report = node(lines).unwrap_err();
            assert!(report.contains(words) && !report.contains("hunter2"), "{report}");
        }
    }

    #[test]
    fn a_reference_is_never_taken_for_a_password_in_silence() {
        let warnings = node("ssl.key.password=${hunter2:x}").unwrap().warnings;
        assert!(warnings[0].message.contains("as it is written") && !warnings[0].message.contains("hunter2"));
        let refusal = check_dynamic_key("listener.name.a.ssl.key.password", "${file:/a:b}", true).unwrap_err();
        assert!(refusal.contains("config provider"));
        assert!(check_dynamic_key(PROVIDERS, "file", true).is_err());
    }

    #[test]
    fn a_commands_file_has_providers_too() {
        let lines = "config.providers=env\nconfig.providers.env.class=org.apache.kafka.common.config.provider.\
                     EnvVarConfigProvider\nsecurity.protocol=SASL_PLAINTEXT\nsasl.mechanism=PLAIN\nsasl.jaas.config=\
                     org.apache.kafka.common.security.plain.PlainLoginModule required username=a password=\"${env:WORD}\";";
        let config = with_providers(lines, |bytes, environment| ClientConfig::parse("c", &bytes, &environment));
        let Credentials::Password { password, .. } = config.unwrap().login.unwrap().credentials else { panic!() };
        assert_eq!(password.reveal(), "hunter2-c");
    }
}
