//! `ringway.http.listener`.

use super::listeners::parse_address;
use super::{Address, Problem, Settings};

pub(super) const KEY: &str = "ringway.http.listener";
/// Where a node that has no settings file listens.
pub(super) const DEFAULT: &str = "127.0.0.1:9644";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HttpListener {
    /// An empty host means every interface, and port zero any free port.
    pub address: Address,
    /// Whether the operator asked for it. If not, the node starts without it when the port is taken.
    pub is_required: bool,
}

impl HttpListener {
    pub(super) fn build(settings: &Settings) -> Result<Option<Self>, Problem> {
        let Some(text) = settings.non_empty(KEY) else { return Ok(None) };
        let malformed = || settings.problem(KEY, "is not host:port, or empty for none").suggest(KEY, DEFAULT);
        let (host, port) = parse_address(text).ok_or_else(malformed)?;
        Ok(Some(Self { address: Address { host: host.to_owned(), port }, is_required: settings.is_set(KEY) }))
    }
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
}
