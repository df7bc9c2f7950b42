//! The `ssl.*` keys of a listener or a client, typed. The stores that they name are opened by `transport`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use super::table::{self, Scope};
use super::value::canonical;
use super::{Origin, Problem, Secret, SecurityProtocol, Settings};

const CLIENT_AUTH: &str = "ssl.client.auth";
const PROTOCOLS: &str = "ssl.enabled.protocols";
/// Accepted in a list, as old files have them, and never spoken.
const RETIRED_PROTOCOLS: [&str; 4] = ["TLSv1", "TLSv1.1", "SSLv3", "SSLv2Hello"];

/// Keys that name a part of Java, each with the values that ask for nothing more than Ringway does.
const PLUG_INS: [(&str, &[&str]); 5] = [
    ("ssl.engine.factory.class", &["org.apache.kafka.common.security.ssl.DefaultSslEngineFactory"]),
    ("ssl.keymanager.algorithm", &["SunX509", "NewSunX509", "PKIX", "IbmX509"]),
    ("ssl.provider", &["SunJSSE"]),
    ("ssl.trustmanager.algorithm", &["PKIX", "SunPKIX", "SunX509", "X509", "X.509", "IbmX509"]),
    ("security.providers", &[]),
];

/// Whether a listener asks its clients for a certificate.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ClientAuth {
    #[default]
    None,
    Requested,
    Required,
}

/// Where keys or certificates come from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Store {
    /// `key` is `None` in a trust store.
    Inline {
        key: Option<Secret>,
        certificates: Secret,
    },
    Pem(PathBuf),
    /// JKS or PKCS12. As in Java, the file itself says which.
    Binary {
        path: PathBuf,
        password: Option<Secret>,
    },
}

impl Store {
    pub fn path(&self) -> Option<&PathBuf> {
        match self {
            Self::Inline { .. } => None,
            Self::Pem(path) | Self::Binary { path, .. } => Some(path),
        }
    }
}

/// One end of TLS connections. A field is named after its key, less `ssl.`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TlsConfig {
    pub keystore: Option<Store>,
    pub key_password: Option<Secret>,
    /// `None` means the system's roots.
    pub truststore: Option<Store>,
    pub client_auth: ClientAuth,
    /// Whether `ssl.endpoint.identification.algorithm` is not empty.
    pub checks_host_name: bool,
    pub has_tls12: bool,
    pub has_tls13: bool,
    /// Java's names. Empty means all that Ringway has.
    pub cipher_suites: Vec<String>,
    pub principal_mapping_rules: String,
    /// Whether connections arrive here, so that there must be a key store.
    pub accepts: bool,
    /// Whether connections are opened with these settings.
    pub dials: bool,
    /// For each key that is set, its name as it was written, and where.
    written: BTreeMap<&'static str, (String, Origin)>,
}

impl TlsConfig {
    /// A client's settings, from its own `ssl.*` keys.
    pub fn for_client<'a>(lookup: impl Fn(&str) -> Option<&'a str>) -> Result<Self, Problem> {
        let named = |key: &str| Some((key.to_owned(), Origin::Default, lookup(key)?));
        Self { dials: true, ..Self::default() }.read(named)
    }

    /// A listener's own keys, or else the node's.
    pub(super) fn for_listener(
        settings: &Settings,
        (listener, protocol): (&str, SecurityProtocol),
        accepts: bool,
        dials: bool,
    ) -> Result<Self, Problem> {
        Self { accepts, dials, ..Self::default() }.read(|key| {
            let name = settings.listener_key(listener, None, key);
            // KIP-684: on SASL_SSL the node's value never counted, so only the listener's own does.
            let is_ignored = key == CLIENT_AUTH && protocol.has_sasl() && name == key;
            let value = settings.own(&name).filter(|_| !is_ignored)?;
            let origin = settings.origin(&name).clone();
            Some((name, origin, value))
        })
    }

    /// The name under which `key` was written, which may have a listener's prefix.
    pub fn name_of<'a>(&'a self, key: &'a str) -> &'a str {
        self.written.get(key).map_or(key, |(name, _)| name)
    }

    /// A problem with `key`. `cause` follows its name, and no value is shown.
    pub fn problem(&self, key: &str, cause: impl std::fmt::Display) -> Problem {
        let (name, origin) = (self.name_of(key), self.written.get(key).map_or(&Origin::Default, |(_, origin)| origin));
        Problem::new(name, origin, format!("{name} {cause}"))
    }

    fn read<'a>(mut self, lookup: impl Fn(&str) -> Option<(String, Origin, &'a str)>) -> Result<Self, Problem> {
        let mut values = Values::new();
        let is_ours = |name: &str| name.starts_with("ssl.") || name == "security.providers";
        for key in table::keys(Scope::Broker).iter().filter(|key| is_ours(key.name)) {
            let mut value = key.default.unwrap_or_default().to_owned();
            if let Some((name, origin, text)) = lookup(key.name) {
                self.written.insert(key.name, (name, origin));
                value = canonical(key, text).map_err(|cause| self.problem(key.name, cause))?;
            }
            values.extend((!value.is_empty()).then_some((key.name, value)));
        }
        self.check_plug_ins(&values)?;
        self.read_versions(&values)?;
        self.keystore = self.read_store(&values, &KEYSTORE)?;
        self.truststore = self.read_store(&values, &TRUSTSTORE)?;
        self.key_password = values.get("ssl.key.password").map(Secret::new);
        self.client_auth = match values.get(CLIENT_AUTH).map(String::as_str) {
            Some("required") => ClientAuth::Required,
            Some("requested") => ClientAuth::Requested,
            _ => ClientAuth::None,
        };
        let identification = "ssl.endpoint.identification.algorithm";
        self.checks_host_name = values.contains_key(identification);
        if values.get(identification).is_some_and(|name| !name.eq_ignore_ascii_case("https")) {
            return Err(self.problem(identification, "must be https, or empty to check no host name"));
        }
        self.cipher_suites = items(&values, "ssl.cipher.suites").map(str::to_owned).collect();
        self.principal_mapping_rules = values.remove("ssl.principal.mapping.rules").unwrap_or_default();
        Ok(self)
    }

    fn check_plug_ins(&self, values: &Values) -> Result<(), Problem> {
        for (key, harmless) in PLUG_INS {
            if let Some(value) = values.get(key).filter(|it| !harmless.iter().any(|name| name.eq_ignore_ascii_case(it)))
            {
                let problem = self.problem(key, format_args!("names {value}, a Java plug-in that Ringway cannot load"));
                return Err(problem.hint("remove it, and give the keys as PEM, PKCS12 or JKS"));
            }
        }
        Ok(())
    }

    fn read_versions(&mut self, values: &Values) -> Result<(), Problem> {
        let is_known = |name: &&str| ["TLSv1.2", "TLSv1.3"].contains(name) || RETIRED_PROTOCOLS.contains(name);
        if let Some(unknown) = items(values, PROTOCOLS).find(|name| !is_known(name)) {
            return Err(self.problem(PROTOCOLS, format_args!("names {unknown}, which is not TLSv1.2 or TLSv1.3")));
        }
        let has = |name| items(values, PROTOCOLS).any(|item| item == name);
        (self.has_tls12, self.has_tls13) = match values.contains_key(PROTOCOLS) {
            true => (has("TLSv1.2"), has("TLSv1.3")),
            false => (true, values.get("ssl.protocol").is_none_or(|newest| newest != "TLSv1.2")),
        };
        if self.has_tls12 || self.has_tls13 {
            return Ok(());
        }
        Err(self.problem(PROTOCOLS, "has neither TLSv1.2 nor TLSv1.3, and Ringway speaks nothing older"))
    }

    fn read_store(&self, values: &Values, keys: &StoreKeys) -> Result<Option<Store>, Problem> {
        let kind = values.get(keys.kind).map_or("JKS".to_owned(), |kind| kind.to_ascii_uppercase());
        let secret = |key| values.get(key).map(Secret::new);
        let (path, password) = (values.get(keys.location).map(PathBuf::from), secret(keys.password));
        let inline = keys.key.into_iter().chain([keys.certificates]).find(|key| values.contains_key(key));
        if path.is_none() && inline.is_none() {
            return Ok(None);
        }
        let refuse = |key, cause: String| Err(self.problem(key, cause));
        match (kind.as_str(), path, inline) {
            (_, Some(_), Some(inline)) => {
                refuse(inline, format!("cannot be set beside {}", self.name_of(keys.location)))
            }
            ("PEM", ..) if password.is_some() => refuse(
                keys.password,
                "cannot be set for the type PEM; an encrypted key is opened with ssl.key.password".into(),
            ),
            ("PEM", Some(path), _) => Ok(Some(Store::Pem(path))),
            ("PEM", None, _) => {
                match keys.key.into_iter().chain([keys.certificates]).find(|it| !values.contains_key(it)) {
                    Some(missing) => refuse(missing, "is not set, and an inline key store needs it".into()),
                    None => {
                        let certificates = secret(keys.certificates).unwrap_or_default();
                        Ok(Some(Store::Inline { key: keys.key.and_then(secret), certificates }))
                    }
                }
            }
            (_, _, Some(inline)) => refuse(inline, format!("holds PEM, so {} must be PEM", self.name_of(keys.kind))),
            ("JKS" | "PKCS12", Some(path), _) => Ok(Some(Store::Binary { path, password })),
            _ => refuse(keys.kind, format!("is {kind}, but Ringway reads only PEM, PKCS12 and JKS")),
        }
    }
}

/// The values that are not empty, by their keys without a prefix.
type Values = BTreeMap<&'static str, String>;

fn items<'a>(values: &'a Values, key: &str) -> impl Iterator<Item = &'a str> + use<'a> {
    values.get(key).into_iter().flat_map(|list| list.split(',')).map(str::trim).filter(|item| !item.is_empty())
}

/// The keys that describe one store.
pub struct StoreKeys {
    pub kind: &'static str,
    pub location: &'static str,
    pub password: &'static str,
    pub key: Option<&'static str>,
    pub certificates: &'static str,
}

pub const KEYSTORE: StoreKeys = StoreKeys {
    kind: "ssl.keystore.type",
    location: "ssl.keystore.location",
    password: "ssl.keystore.password",
    key: Some("ssl.keystore.key"),
    certificates: "ssl.keystore.certificate.chain",
};

pub const TRUSTSTORE: StoreKeys = StoreKeys {
    kind: "ssl.truststore.type",
    location: "ssl.truststore.location",
    password: "ssl.truststore.password",
    key: None,
    certificates: "ssl.truststore.certificates",
};

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::BrokerConfig;

    fn node(more: &[(&str, &str)]) -> Result<BrokerConfig, String> {
        let mut pairs = vec![
            ("listeners", "PLAINTEXT://:1,A://:2,B://:3"),
            ("listener.security.protocol.map", "PLAINTEXT:PLAINTEXT,A:SSL,B:SSL,CONTROLLER:PLAINTEXT"),
            ("ssl.keystore.location", "all.jks"),
        ];
        pairs.extend(more);
        BrokerConfig::from_pairs(&pairs).map_err(|problems| problems.to_string())
    }

    #[test]
    fn a_listeners_own_key_beats_the_nodes() {
        let tls = node(&[("listener.name.b.ssl.keystore.location", "b.jks")]).unwrap().tls;
        let path = |name: &str| tls[name].keystore.as_ref().unwrap().path().unwrap().to_str().unwrap();
        assert_eq!((path("A"), path("B"), tls.len()), ("all.jks", "b.jks", 2));
        assert_eq!(tls["B"].name_of(KEYSTORE.location), "listener.name.b.ssl.keystore.location");
    }

    #[test]
    fn on_sasl_ssl_only_the_listeners_own_client_auth_counts() {
        let settings = node(&[(CLIENT_AUTH, "required"), ("listener.name.b.ssl.client.auth", "requested")]);
        let settings = settings.unwrap().settings;
        let auth = |listener| TlsConfig::for_listener(&settings, listener, true, false).unwrap().client_auth;
        assert_eq!(auth(("A", SecurityProtocol::Ssl)), ClientAuth::Required);
        assert_eq!(auth(("A", SecurityProtocol::SaslSsl)), ClientAuth::None);
        assert_eq!(auth(("B", SecurityProtocol::SaslSsl)), ClientAuth::Requested);
    }

    #[test]
    fn what_cannot_work_is_refused_by_name_only_where_a_listener_would_use_it() {
        for (key, value) in [
            ("ssl.engine.factory.class", "com.example.Engine"),
            ("security.providers", "com.example.Provider"),
            ("ssl.keystore.type", "BCFKS"),
            ("ssl.keystore.key", "hunter2"),
            ("ssl.truststore.certificates", "hunter2"),
            (PROTOCOLS, "TLSv1.1"),
            (PROTOCOLS, "TLS1.3"),
            ("ssl.endpoint.identification.algorithm", "none"),
        ] {
            let report = node(&[(key, value)]).unwrap_err();
            assert!(report.contains(key) && !report.contains("hunter2"), "{report}");
            BrokerConfig::from_pairs(&[(key, value)]).unwrap();
        }
    }
}
