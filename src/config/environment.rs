//! Settings from `KAFKA_*` variables, named as Apache's Docker image names them.

const PREFIX: &str = "KAFKA_";

/// Variables of Apache's scripts and images, after the prefix.
const LAUNCHER_NAMES: [&str; 6] = ["HOME", "VERSION", "DEBUG", "OPTS", "USER", "URL"];
const LAUNCHER_PREFIXES: [&str; 4] = ["LOG4J_", "TOOLS_LOG4J_", "JMX_", "JVM_"];

/// The key that a variable sets, or `None` when it is not meant as a setting.
pub(super) fn key_of(name: &str, value: &str) -> Option<String> {
    let rest = name.strip_prefix(PREFIX)?;
    let is_for_launcher = LAUNCHER_NAMES.contains(&rest)
        || LAUNCHER_PREFIXES.iter().any(|prefix| rest.starts_with(prefix))
        || rest.ends_with("_OPTS");
    if is_for_launcher || is_kubernetes_link(name, value) {
        return None;
    }
    Some(rest.to_lowercase().replace('_', ".").replace("...", "-").replace("..", "_"))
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
