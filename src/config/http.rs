//! The `ringway.http.*` keys.

use std::collections::BTreeMap;
use std::net::IpAddr;

use super::listeners::parse_address;
use super::{Address, Listener, Problem, Secret, SecurityProtocol, Settings, TlsConfig};

pub(super) const KEY: &str = "ringway.http.listener";
/// Where a node that has no settings file listens.
pub(super) const DEFAULT: &str = "127.0.0.1:9644";
const TLS: &str = "ringway.http.tls.enable";
const TOKEN: &str = "ringway.http.token";
/// Nothing slows a guesser down, so the token must be beyond guessing.
const TOKEN_MIN_BYTES: usize = 16;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HttpListener {
    /// An empty host means every interface, and port zero any free port.
    pub address: Address,
    /// Whether the operator asked for it. If not, the node starts without it when the port is taken.
    pub is_required: bool,
    pub has_tls: bool,
    pub token: Option<Secret>,
}

impl HttpListener {
    /// Its name among the listeners with TLS, so that `listener.name.http.ssl.*` are its own keys.
    pub const NAME: &str = "HTTP";

    pub(super) fn build(settings: &Settings, warnings: &mut Vec<Problem>) -> Result<Option<Self>, Problem> {
        let Some(text) = settings.non_empty(KEY) else { return Ok(None) };
        let malformed = || settings.problem(KEY, "is not host:port, or empty for none").suggest(KEY, DEFAULT);
        let (host, port) = parse_address(text).ok_or_else(malformed)?;
        let listener = Self {
            address: Address { host: host.to_owned(), port },
            is_required: settings.is_set(KEY),
            has_tls: settings.get(TLS),
            token: token(settings)?,
        };
        warnings.extend(listener.exposure(settings));
        Ok(Some(listener))
    }

    /// Adds its TLS settings to those of the other listeners.
    pub(super) fn add_tls(
        &self,
        settings: &Settings,
        others: &[Listener],
        tls: &mut BTreeMap<String, TlsConfig>,
    ) -> Result<(), Problem> {
        if !self.has_tls {
            return Ok(());
        }
        if tls.contains_key(Self::NAME) || others.iter().any(|other| other.name == Self::NAME) {
            let problem = settings.problem(TLS, "takes the keys of the listener name HTTP, which another listener has");
            return Err(problem.hint("rename that listener"));
        }
        // As on SASL_SSL, the node's ssl.client.auth does not count: scrapers and probes seldom have certificates.
        let own = TlsConfig::for_listener(settings, (Self::NAME, SecurityProtocol::SaslSsl), true, false)?;
        tls.insert(Self::NAME.to_owned(), own);
        Ok(())
    }

    fn exposure(&self, settings: &Settings) -> Option<Problem> {
        let host = &self.address.host;
        if host.eq_ignore_ascii_case("localhost") || host.parse().is_ok_and(|it: IpAddr| it.is_loopback()) {
            return None;
        }
        let (risk, missing) = match (&self.token, self.has_tls) {
            (Some(_), true) => return None,
            (Some(_), false) => ("its token and its answers travel in the clear", format!("{TLS}=true")),
            (None, true) => ("anyone there may read the names of topics, groups and clients", TOKEN.to_owned()),
            (None, false) => {
                ("anyone there may read the names of topics, groups and clients", format!("{TOKEN} and {TLS}=true"))
            }
        };
        let problem = settings.problem(KEY, &format!("is open to other machines, and {risk}"));
        Some(problem.hint(format!("set {missing}, or listen on {DEFAULT}")))
    }
}

fn token(settings: &Settings) -> Result<Option<Secret>, Problem> {
    let Some(text) = settings.non_empty(TOKEN) else { return Ok(None) };
    if text.len() >= TOKEN_MIN_BYTES && text.bytes().all(|byte| byte.is_ascii_graphic()) {
        return Ok(Some(Secret::new(text)));
    }
    let message = format!("{TOKEN} must be one word of at least {TOKEN_MIN_BYTES} ASCII characters");
    Err(Problem::new(TOKEN, settings.origin(TOKEN), message).hint("what `openssl rand -hex 16` prints"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::{BrokerConfig, Sources};

    fn listener(value: &str) -> Option<(String, bool)> {
        let listener = BrokerConfig::from_pairs(&[(KEY, value)]).unwrap().http_listener?;
        Some((listener.address.to_string(), listener.is_required))
    }

    #[test]
    fn it_is_on_by_default_only_without_a_file() {
        let default = BrokerConfig::default().http_listener.unwrap();
        assert_eq!((default.address.to_string(), default.is_required), (DEFAULT.into(), false));
        let file = Some(("server.properties".into(), b"node.id=1".to_vec()));
        assert_eq!(Sources { file, ..Sources::default() }.load().unwrap().config.http_listener, None);
    }

    #[test]
    fn it_is_an_address_or_empty() {
        assert_eq!(listener("[::1]:80"), Some(("[::1]:80".into(), true)));
        assert_eq!(listener(""), None);
        for bad in ["9644", "http://localhost:9644", "localhost:99999"] {
            assert!(BrokerConfig::from_pairs(&[(KEY, bad)]).unwrap_err().to_string().contains(KEY));
        }
    }

    #[test]
    fn beyond_loopback_it_warns_of_what_it_lacks() {
        let hint = |address: &str, more: &[&str]| {
            let overrides = more.iter().map(|pair| pair.to_string()).chain([format!("{KEY}={address}")]).collect();
            let warnings = Sources { overrides, ..Sources::default() }.load().unwrap().warnings;
            warnings.into_iter().find(|warning| warning.key == KEY).map(|warning| warning.hint.unwrap())
        };
        let (token, tls) = ("ringway.http.token=0123456789abcdef", "ringway.http.tls.enable=true");
        for near in ["127.0.0.2:1", "[::1]:1", "localhost:1"] {
            assert_eq!(hint(near, &[]), None);
        }
        assert!(hint(":1", &[]).unwrap().starts_with("set ringway.http.token and ringway.http.tls.enable=true,"));
        assert!(hint("0.0.0.0:1", &[tls]).unwrap().starts_with("set ringway.http.token,"));
        assert!(hint("example.com:1", &[token]).unwrap().starts_with("set ringway.http.tls.enable=true,"));
        assert_eq!(hint(":1", &[token, tls]), None);
    }

    #[test]
    fn a_token_that_is_short_or_cannot_be_sent_is_refused_unseen() {
        for bad in ["hunter2", "hunter2 hunter2 hunter2", "hunter2-hunter2-ü"] {
            let report = BrokerConfig::from_pairs(&[(TOKEN, bad)]).unwrap_err().to_string();
            assert!(report.contains(TOKEN) && !report.contains("hunter2"), "{report}");
        }
    }
}
