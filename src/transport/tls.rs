//! One end's TLS settings, with its stores opened.

use std::io;
use std::sync::Arc;

use rustls::client::{Resumption, UnbufferedClientConnection};
use rustls::crypto::{CryptoProvider, ring};
use rustls::pki_types::ServerName;
use rustls::server::{NoServerSessionStorage, UnbufferedServerConnection};
use rustls::sign::SingleCertAndKey;
use rustls::version::{TLS12, TLS13};
use rustls::{ClientConfig, ServerConfig, SupportedCipherSuite, SupportedProtocolVersion};

use super::certificate::Summary;
use super::session::{Session, Side};
use super::trust::Trust;
use super::{Failure, stores};
use crate::config::{ClientAuth, KEYSTORE, Problem, TlsConfig};
use crate::security::{Principal, PrincipalRules};

const CIPHER_SUITES: &str = "ssl.cipher.suites";
const MAPPING_RULES: &str = "ssl.principal.mapping.rules";

/// It never changes. New certificates make a new one, which only new connections use.
#[derive(Debug)]
pub struct Tls {
    pub config: TlsConfig,
    /// This end's certificate, and then its issuers.
    pub chain: Vec<Summary>,
    /// The trust store's certificates. Empty for the system's roots.
    pub trusted: Vec<Summary>,
    server: Option<Arc<ServerConfig>>,
    client: Option<(Arc<ClientConfig>, Arc<Trust>)>,
    rules: PrincipalRules,
}

impl Tls {
    /// Reads files and derives keys from passwords, so a shard must not call it.
    pub fn load(config: &TlsConfig) -> Result<Arc<Self>, Problem> {
        let rules = PrincipalRules::parse(&config.principal_mapping_rules);
        let rules = rules.map_err(|cause| config.problem(MAPPING_RULES, cause))?;
        let identity = config.keystore.as_ref().map(|store| stores::identity(config, store)).transpose()?;
        let own_roots = config.truststore.as_ref().map(|store| stores::trusted(config, store)).transpose()?;
        let chain = identity.iter().flat_map(|it| &it.cert).filter_map(|it| Summary::of(it)).collect();
        let trusted = own_roots.iter().flatten().filter_map(|it| Summary::of(it)).collect();
        let (provider, versions) = algorithms(config)?;
        if config.accepts {
            let unset = || config.problem(KEYSTORE.location, "is not set, and a TLS listener needs a key");
            let key = &identity.as_ref().ok_or_else(unset)?.key;
            if !provider.cipher_suites.iter().any(|suite| suite.usable_for_signature_algorithm(key.algorithm())) {
                return Err(config.problem(CIPHER_SUITES, format_args!("has none for an {:?} key", key.algorithm())));
            }
        }
        let identity = identity.map(|it| Arc::new(SingleCertAndKey::from(it)));
        let asks_clients = config.accepts && config.client_auth != ClientAuth::None;
        let trust = (asks_clients || config.dials).then(|| {
            Arc::new(Trust::new(own_roots, config.client_auth == ClientAuth::Required, config.checks_host_name))
        });

        // No session is resumed, so every connection's certificate is checked against the stores of the moment.
        let server = identity.clone().filter(|_| config.accepts).map(|identity| {
            let builder = ServerConfig::builder_with_provider(provider.clone()).with_protocol_versions(&versions);
            let builder = builder.expect("each version has a suite");
            let builder = match trust.clone().filter(|_| asks_clients) {
                Some(trust) => builder.with_client_cert_verifier(trust),
                None => builder.with_no_client_auth(),
            };
            let mut server = builder.with_cert_resolver(identity);
            server.session_storage = Arc::new(NoServerSessionStorage {});
            (server.send_tls13_tickets, server.ignore_client_order) = (0, true);
            Arc::new(server)
        });
        let client = trust.filter(|_| config.dials).map(|trust| {
            let builder = ClientConfig::builder_with_provider(provider).with_protocol_versions(&versions);
            let builder =
                builder.expect("each version has a suite").dangerous().with_custom_certificate_verifier(trust.clone());
            let mut client = match identity {
                Some(identity) => builder.with_client_cert_resolver(identity),
                None => builder.with_no_client_auth(),
            };
            client.resumption = Resumption::disabled();
            (Arc::new(client), trust)
        });
        Ok(Arc::new(Self { config: config.clone(), chain, trusted, server, client, rules }))
    }

    pub(super) fn accept(&self) -> io::Result<Session> {
        let config = self.server.clone().ok_or_else(|| io::Error::other("these TLS settings are a client's"))?;
        Ok(Session::new(Side::Server(UnbufferedServerConnection::new(config).map_err(io::Error::other)?)))
    }

    pub(super) fn connect(&self, host: &str) -> io::Result<Session> {
        dial(self.client.as_ref().ok_or_else(for_servers_only)?.0.clone(), host)
    }

    /// Only for a rehearsal in memory, which has no host.
    pub(super) fn connect_to_any_host(&self) -> io::Result<Session> {
        let (config, trust) = self.client.as_ref().ok_or_else(for_servers_only)?;
        let mut config = ClientConfig::clone(config);
        config.dangerous().set_certificate_verifier(Arc::new(trust.for_any_host()));
        dial(Arc::new(config), "localhost")
    }

    /// The client of a finished handshake.
    pub(super) fn principal(&self, session: &Session) -> io::Result<Principal> {
        let Some(certificate) = session.peer_certificate() else { return Ok(Principal::anonymous()) };
        let subject = Summary::of(certificate).map(|summary| summary.subject);
        let principal = subject.as_deref().and_then(|subject| self.rules.principal(subject));
        principal.ok_or_else(|| Failure::Unmapped(subject.unwrap_or_default()).into())
    }
}

/// Every algorithm that ring has.
#[allow(deprecated, reason = "rustls deprecates ring for having no post-quantum key exchange, which docs/tls.md says")]
pub fn provider() -> CryptoProvider {
    ring::default_provider()
}

fn for_servers_only() -> io::Error {
    io::Error::other("these TLS settings are a server's")
}

fn dial(config: Arc<ClientConfig>, host: &str) -> io::Result<Session> {
    let name = ServerName::try_from(host.to_owned());
    let name = name.map_err(|_| io::Error::other(format!("{host} is not a name that a certificate can have")))?;
    Ok(Session::new(Side::Client(UnbufferedClientConnection::new(config, name).map_err(io::Error::other)?)))
}

type Algorithms = (Arc<CryptoProvider>, Vec<&'static SupportedProtocolVersion>);

/// As in Java, a version for which `ssl.cipher.suites` has no suite is not spoken.
fn algorithms(config: &TlsConfig) -> Result<Algorithms, Problem> {
    let mut provider = provider();
    let (suites, listed) = (&mut provider.cipher_suites, &config.cipher_suites);
    let all: Vec<_> = suites.iter().map(java_name).collect();
    let rank = |suite: &SupportedCipherSuite| match listed.is_empty() {
        // The cheapest comes first.
        true => Some(usize::from(!java_name(suite).contains("AES_128"))),
        false => listed.iter().position(|name| *name == java_name(suite)),
    };
    let is_enabled = |version| if version == &TLS13 { config.has_tls13 } else { config.has_tls12 };
    suites.retain(|suite| is_enabled(suite.version()) && rank(suite).is_some());
    suites.sort_by_key(rank);
    if suites.is_empty() {
        let problem = config.problem(CIPHER_SUITES, "has no suite that Ringway offers in ssl.enabled.protocols");
        return Err(problem.hint(format!("remove it, or choose from {}", all.join(","))));
    }
    let versions =
        [&TLS13, &TLS12].into_iter().filter(|it| suites.iter().any(|suite| suite.version() == *it)).collect();
    Ok((Arc::new(provider), versions))
}

fn java_name(suite: &SupportedCipherSuite) -> String {
    suite.suite().as_str().unwrap_or_default().replace("TLS13_", "TLS_")
}
