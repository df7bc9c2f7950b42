//! Warns of listeners' settings that are valid, but that no listener reads. Some would leave one open.

use super::{BrokerConfig, Mechanism, Problem, SecurityProtocol, table};

const CLIENT_AUTH: &str = "ssl.client.auth";

pub(super) fn warnings(config: &BrokerConfig) -> impl Iterator<Item = Problem> {
    let ignored = |name: &str| {
        let message = format!("{name} is ignored: {}", why_unread(config, name)?);
        Some(Problem::new(name, config.settings.origin(name), message))
    };
    config.settings.names().filter_map(ignored).chain(client_auth(config))
}

pub(super) fn why_unread(config: &BrokerConfig, name: &str) -> Option<String> {
    let settings = &config.settings;
    let key = table::find_with_listener_prefix(name).filter(|key| key.unsupported_as(name).is_none())?;
    let prefix = name.strip_prefix("listener.name.")?.strip_suffix(key.name)?.strip_suffix('.')?;
    let (listener, mechanism) = prefix.split_once('.').map_or((prefix, None), |(one, other)| (one, Some(other)));
    // Nodes of different roles often share a file, so a listener that is only mapped counts too.
    let mapped = settings.list("listener.security.protocol.map").filter_map(|pair| pair.split(':').next());
    let mut known = mapped.chain(settings.list("controller.listener.names")).chain(["http"]);
    let is_mechanism = |text: &str| text == "gssapi" || Mechanism::parse(&text.to_ascii_uppercase()).is_some();
    let is_clear = config.listeners.iter().any(|it| it.name.eq_ignore_ascii_case(listener) && !it.protocol.has_tls());
    Some(if prefix != prefix.to_ascii_lowercase() {
        "a listener and a mechanism are written in lower case".to_owned()
    } else if !known.any(|known| known.trim().eq_ignore_ascii_case(listener)) {
        format!("there is no listener {listener}")
    } else if mechanism.is_some_and(|text| !is_mechanism(text) || !key.is_for_sasl()) {
        format!("{} is not a mechanism that has such a setting", mechanism?)
    } else if is_clear && key.name.starts_with("ssl.") {
        format!("listener {listener} has no TLS")
    } else {
        return None;
    })
}

fn client_auth(config: &BrokerConfig) -> Option<Problem> {
    let settings = &config.settings;
    settings.text(CLIENT_AUTH).filter(|value| *value != "none")?;
    let mut with_both = config.listeners.iter().filter(|listener| listener.protocol == SecurityProtocol::SaslSsl);
    let name = &with_both.find(|it| settings.listener_key(&it.name, None, CLIENT_AUTH) == CLIENT_AUTH)?.name;
    let problem = settings.problem(CLIENT_AUTH, &format!("does not count on {name}, which is a SASL_SSL listener"));
    Some(problem.suggest(&format!("listener.name.{}.{CLIENT_AUTH}", name.to_ascii_lowercase()), "required"))
}

#[cfg(test)]
mod tests {
    use crate::config::Sources;

    fn warnings(name: &str, value: &str) -> String {
        let usual = [
            "listeners=PLAINTEXT://:1,SASL_SSL://:2",
            "listener.security.protocol.map=PLAINTEXT:PLAINTEXT,SASL_SSL:SASL_SSL,CONTROLLER:PLAINTEXT",
            "sasl.enabled.mechanisms=SCRAM-SHA-256",
        ];
        let mut sources = Sources { overrides: usual.map(str::to_owned).into(), ..Sources::default() };
        match name.starts_with("KAFKA_") {
            true => sources.environment.push((name.into(), value.into())),
            false => sources.overrides.push(format!("{name}={value}")),
        }
        sources.load().unwrap().warning_lines().concat()
    }

    #[test]
    fn a_demand_for_certificates_that_reaches_no_listener_is_warned_of() {
        for (name, words) in [
            ("ssl.client.auth", "does not count on SASL_SSL"),
            ("listener.name.plaintext.ssl.client.auth", "has no TLS"),
            ("listener.name.SASL_SSL.ssl.client.auth", "lower case"),
            ("listener.name.sasl_ssl.plain.ssl.client.auth", "plain is not a mechanism that has"),
            ("KAFKA_LISTENER_NAME_SASL_SSL_SSL_CLIENT_AUTH", "there is no listener sasl"),
        ] {
            assert!(warnings(name, "required").contains(words), "{name}");
        }
        assert_eq!(warnings("KAFKA_LISTENER_NAME_SASL__SSL_SSL_CLIENT_AUTH", "required"), "");
        assert_eq!(warnings("KAFKA_LISTENER_NAME_SASL__SSL_SCRAM___SHA___256_CONNECTIONS_MAX_REAUTH_MS", "1"), "");
    }
}
