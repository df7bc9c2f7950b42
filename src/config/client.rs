//! A Java client's properties file, as `--command-config` names it. Only what secures a connection is read.

use indexmap::IndexMap;

use super::load::Entry;
use super::table::{self, Scope};
use super::value::shortened;
use super::{Problem, Problems, SaslLogin, SecurityProtocol, TlsConfig, environment, file, providers};

const PROTOCOL: &str = "security.protocol";
const MECHANISM: &str = "sasl.mechanism";

/// The default is a connection in the clear.
#[derive(Debug, Default)]
pub struct ClientConfig {
    pub tls: Option<TlsConfig>,
    pub login: Option<SaslLogin>,
    pub warnings: Vec<Problem>,
}

impl ClientConfig {
    /// Of `variables`, `KAFKA_OPTS` may name a JAAS file, and a config provider may read any.
    pub fn parse(path: &str, bytes: &[u8], variables: &[(String, String)]) -> Result<Self, Problem> {
        let mut entries: IndexMap<_, _> =
            file::entries(path, bytes)?.into_iter().map(|it| (it.key.clone(), it)).collect();
        entries.sort_keys();
        let mut problems = Problems::default();
        providers::resolve(&mut entries, is_for_security, variables, &mut problems);
        problems.errors.into_iter().next().map_or(Ok(()), Err)?;
        let java_options = environment::java_options(variables);
        let mut protocol = SecurityProtocol::default();
        for entry in entries.values().filter(|entry| is_for_security(&entry.key)) {
            if let Some(key) = table::find(Scope::Broker, &entry.key) {
                entry.check(key)?;
            } else if entry.key == PROTOCOL {
                let cause = "is not PLAINTEXT, SSL, SASL_PLAINTEXT or SASL_SSL";
                let unknown = || Problem::with_value(PROTOCOL, &entry.value, &entry.origin, cause);
                protocol = SecurityProtocol::parse(&entry.value).ok_or_else(unknown)?;
            }
        }
        let lookup = |key: &str| entries.get(key).map(|entry| entry.value.as_str());
        let placed = |problem: Problem| match entries.get(&problem.key) {
            Some(entry) => Problem { origin: entry.origin.clone(), ..problem },
            None => problem,
        };
        let login = || SaslLogin::for_client(&|key| lookup(key).map(str::to_owned), java_options);
        Ok(Self {
            tls: protocol.has_tls().then(|| TlsConfig::for_client(lookup)).transpose().map_err(placed)?,
            login: protocol.has_sasl().then(login).transpose().map_err(placed)?,
            warnings: entries.values().filter_map(|entry| warning(entry, protocol)).chain(problems.warnings).collect(),
        })
    }
}

fn is_for_security(key: &str) -> bool {
    ["security.", "ssl.", "sasl."].iter().any(|prefix| key.starts_with(prefix))
}

/// A file that is shared with a producer or a consumer has many other keys, which need no word.
fn warning(Entry { key, origin, .. }: &Entry, protocol: SecurityProtocol) -> Option<Problem> {
    let is_known = [PROTOCOL, MECHANISM].contains(&key.as_str()) || table::find(Scope::Broker, key).is_some();
    let is_unused = key.starts_with("ssl.") && !protocol.has_tls() || key.starts_with("sasl.") && !protocol.has_sasl();
    let reason = if !is_known && is_for_security(&key.to_ascii_lowercase()) {
        "the file must have a Java client's keys, and this is none that the commands read".to_owned()
    } else if is_unused {
        format!("{PROTOCOL} is {}", protocol.name())
    } else {
        return None;
    };
    Some(Problem::new(key, origin, format!("{} is ignored: {reason}", shortened(key).escape_debug())))
}

#[cfg(test)]
mod tests {
    use super::*;

    const LOGIN: &str = "sasl.mechanism=PLAIN\nsasl.jaas.config=org.apache.kafka.common.security.plain.PlainLoginModule \\\n\
                         required username=\"alice\" password=\"hunter2\";\n";

    fn parse(text: &str) -> Result<ClientConfig, String> {
        ClientConfig::parse("client.properties", text.as_bytes(), &[]).map_err(|problem| problem.to_string())
    }

    #[test]
    fn the_protocol_says_which_keys_count() {
        let read = |protocol: &str| {
            let config = parse(&format!("acks=all\nsecurity.protocol = {protocol} \r\n{LOGIN}")).unwrap();
            (config.tls.is_some(), config.login.is_some(), config.warnings.len())
        };
        assert_eq!(read("sasl_ssl"), (true, true, 0));
        assert_eq!(read("SASL_PLAINTEXT"), (false, true, 0));
        assert_eq!(read("SSL"), (true, false, 2));
    }

    #[test]
    fn a_mistake_is_named_with_its_line_and_without_a_secret() {
        for (text, words) in [
            ("\nsecurity.protocol=TLS", "client.properties:2: security.protocol"),
            ("security.protocol=SSL\nssl.truststore.location=\"ca.jks\"", ":2: ssl.truststore.location"),
            ("security.protocol=SASL_SSL\nsasl.mechanism=PLAIN\nsasl.jaas.config=hunter2", ":3: sasl.jaas.config"),
        ] {
            let report = parse(text).unwrap_err();
            assert!(report.contains(words) && !report.contains("hunter2"), "{report}");
        }
    }

    #[test]
    fn the_keys_of_other_clients_are_not_passed_over_in_silence() {
        let warnings = parse("security.protocol=SSL\nssl.ca.location=ca.crt\nsasl.password=hunter2").unwrap().warnings;
        assert_eq!(warnings.iter().map(|it| &it.key).collect::<Vec<_>>(), ["sasl.password", "ssl.ca.location"]);
        assert!(!format!("{warnings:?}").contains("hunter2"));
    }
}
