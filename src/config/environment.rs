//! Settings from `KAFKA_*` variables, named as Apache's Docker image names them.

use std::path::Path;

use super::load::Entry;
use super::{Origin, Problem, file};

const PREFIX: &str = "KAFKA_";
pub(super) const JAVA_OPTIONS: &str = "KAFKA_OPTS";

/// Where the image looks for the files that [`FILE_VARIABLES`] name.
pub(super) const SECRETS: &str = "/etc/kafka/secrets";
/// Each with the key that gets the file's path or, if it is a password, its text.
const FILE_VARIABLES: [(&str, &str); 5] = [
    ("KAFKA_SSL_KEYSTORE_FILENAME", "ssl.keystore.location"),
    ("KAFKA_SSL_KEYSTORE_CREDENTIALS", "ssl.keystore.password"),
    ("KAFKA_SSL_KEY_CREDENTIALS", "ssl.key.password"),
    ("KAFKA_SSL_TRUSTSTORE_FILENAME", "ssl.truststore.location"),
    ("KAFKA_SSL_TRUSTSTORE_CREDENTIALS", "ssl.truststore.password"),
];

/// Variables of Apache's scripts and images, after the prefix.
const LAUNCHER_NAMES: [&str; 6] = ["HOME", "VERSION", "DEBUG", "OPTS", "USER", "URL"];
const LAUNCHER_PREFIXES: [&str; 4] = ["LOG4J_", "TOOLS_LOG4J_", "JMX_", "JVM_"];

/// The key that a variable sets, or `None` when it is not meant as a setting.
pub(super) fn key_of(name: &str, value: &str) -> Option<String> {
    let rest = name.strip_prefix(PREFIX)?;
    let is_for_launcher = LAUNCHER_NAMES.contains(&rest)
        || LAUNCHER_PREFIXES.iter().any(|prefix| rest.starts_with(prefix))
        || rest.ends_with("_OPTS");
    let names_file = FILE_VARIABLES.iter().any(|(variable, _)| *variable == name);
    if is_for_launcher || names_file || is_kubernetes_link(name, value) {
        return None;
    }
    Some(rest.to_lowercase().replace('_', ".").replace("...", "-").replace("..", "_"))
}

/// What Apache's scripts would pass to the JVM.
pub(super) fn java_options(environment: &[(String, String)]) -> &str {
    environment.iter().find(|(name, _)| name == JAVA_OPTIONS).map_or("", |(_, options)| options)
}

/// The settings that name a file in `folder`, unless the key has a variable of its own.
pub(super) fn secret_files(environment: &[(String, String)], folder: &Path) -> Vec<Result<Entry, Problem>> {
    let find = |wanted: &str| environment.iter().find(|(name, value)| name == wanted && !value.is_empty());
    let entry = |(variable, key): (&str, &str)| {
        let (_, name) = find(variable).filter(|_| find(&variable_name(key)).is_none())?;
        let (path, origin) = (folder.join(name), Origin::Environment(variable.to_owned()));
        let value = if key.ends_with(".password") { file::read_text(&path) } else { Ok(path.display().to_string()) };
        // The name is left out, since the password itself is often put there by mistake.
        let unreadable = |cause| format!("the file in {} that should hold {key} {cause}", folder.display());
        Some(match value {
            Ok(value) => Ok(Entry::new(key, &value, origin)),
            Err(cause) => Err(Problem::new(key, &origin, unreadable(cause))),
        })
    };
    FILE_VARIABLES.into_iter().filter_map(entry).collect()
}

/// Kubernetes gives every pod variables for each service, and Kafka's are often named `kafka…`.
fn is_kubernetes_link(name: &str, value: &str) -> bool {
    name.ends_with("_SERVICE_HOST")
        || name.contains("_SERVICE_PORT")
        || (name.ends_with("_PORT") && value.contains("://"))
        || name.split_once("_PORT_").is_some_and(|(_, port)| port.starts_with(|first: char| first.is_ascii_digit()))
}

/// The variable that sets a key.
pub(super) fn variable_name(key: &str) -> String {
    format!("{PREFIX}{}", key.replace('_', "__").replace('-', "___").replace('.', "_").to_uppercase())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::table::{Scope, keys};

    #[test]
    fn every_key_has_a_variable() {
        let scoped = "listener.name.sasl_ssl.scram-sha-256.sasl.jaas.config";
        assert_eq!(variable_name(scoped), "KAFKA_LISTENER_NAME_SASL__SSL_SCRAM___SHA___256_SASL_JAAS_CONFIG");
        for name in keys(Scope::Broker).iter().map(|key| key.name).chain([scoped]) {
            assert_eq!(key_of(&variable_name(name), "1").as_deref(), Some(name));
        }
    }

    #[test]
    fn the_images_own_variables_name_stores_and_password_files() {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("creds"), "hunter2\n").unwrap();
        let environment = [
            ("KAFKA_SSL_KEYSTORE_FILENAME", "node.jks"),
            ("KAFKA_SSL_KEYSTORE_CREDENTIALS", "creds"),
            ("KAFKA_SSL_KEY_CREDENTIALS", "hunter2"),
            ("KAFKA_SSL_TRUSTSTORE_CREDENTIALS", "missing"),
            ("KAFKA_SSL_TRUSTSTORE_PASSWORD", "own"),
        ];
        let found = secret_files(&environment.map(|(name, value)| (name.into(), value.into())), folder.path());
        let [Ok(store), Ok(password), Err(problem)] = &found[..] else { panic!("two entries and an error") };
        assert_eq!((&*store.key, Path::new(&store.value)), ("ssl.keystore.location", &*folder.path().join("node.jks")));
        assert_eq!((&*password.key, &*password.value), ("ssl.keystore.password", "hunter2"));
        assert!(problem.key == "ssl.key.password" && !problem.message.contains("hunter2"));
        assert_eq!(key_of("KAFKA_SSL_KEYSTORE_FILENAME", "node.jks"), None);
    }

    #[test]
    fn variables_of_launchers_and_kubernetes_are_not_settings() {
        for (name, value) in [
            ("PATH", "/bin"),
            ("KAFKA_HEAP_OPTS", "-Xmx1G"),
            ("KAFKA_LOG4J_ROOT_LOGLEVEL", "WARN"),
            ("KAFKA_JMX_PORT", "9999"),
            ("KAFKA_HOME", "/opt/kafka"),
            ("KAFKA_PORT", "tcp://10.0.0.1:9092"),
            ("KAFKA_PORT_9092_TCP_ADDR", "10.0.0.1"),
            ("KAFKA_HEADLESS_SERVICE_PORT_CLIENT", "9092"),
        ] {
            assert_eq!(key_of(name, value), None, "{name}");
        }
    }
}
