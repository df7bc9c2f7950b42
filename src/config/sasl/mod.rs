//! What each SASL listener accepts, and how this node logs in to the others.
//!
//! Only what a listener would use is checked, because Apache's defaults name GSSAPI, which Ringway lacks.

mod initial;
mod login;
mod oauth;
mod scope;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

pub use initial::{INITIAL_USERS, InitialUser, ScramSecret};
pub use login::{Credentials, SaslLogin};
pub(super) use oauth::file_url_path;
pub use oauth::{Location, TokenRules, TokenSource};
use serde::{Deserialize, Serialize};

pub(super) use self::scope::JaasFile;
use self::scope::{JAAS_LINE, Scope};
use super::{BrokerConfig, Problem, Problems, Secret, Settings};

const ENABLED: &str = "sasl.enabled.mechanisms";
const INTER_BROKER_MECHANISM: &str = "sasl.mechanism.inter.broker.protocol";
const CONTROLLER_MECHANISM: &str = "sasl.mechanism.controller.protocol";
const MECHANISMS: &str = "PLAIN, SCRAM-SHA-256, SCRAM-SHA-512 and OAUTHBEARER";

/// The hash of a SCRAM mechanism. It is stored in the metadata.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum ScramHash {
    Sha256,
    Sha512,
}

impl ScramHash {
    /// How many rounds of PBKDF2 a credential may take, as on Apache.
    pub const ITERATIONS: std::ops::RangeInclusive<u32> = 4096..=16384;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mechanism {
    Plain,
    Scram(ScramHash),
    OAuthBearer,
}

impl Mechanism {
    /// The name must be in upper case, as on the wire.
    pub fn parse(name: &str) -> Option<Self> {
        let all = [Self::Plain, Self::Scram(ScramHash::Sha256), Self::Scram(ScramHash::Sha512), Self::OAuthBearer];
        all.into_iter().find(|mechanism| mechanism.name() == name)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Plain => "PLAIN",
            Self::Scram(ScramHash::Sha256) => "SCRAM-SHA-256",
            Self::Scram(ScramHash::Sha512) => "SCRAM-SHA-512",
            Self::OAuthBearer => "OAUTHBEARER",
        }
    }

    /// As a setting may spell it. The error follows the key in a sentence.
    fn from_setting(name: &str) -> Result<Self, String> {
        Self::parse(&name.to_ascii_uppercase())
            .ok_or_else(|| format!("names the SASL mechanism {name:.40}, and Ringway has only {MECHANISMS}"))
    }
}

impl fmt::Display for Mechanism {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.name())
    }
}

/// What a client's claim is checked against.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Check {
    /// Each user's password.
    Plain(BTreeMap<String, Secret>),
    /// The credentials are in the metadata.
    Scram(ScramHash),
    OAuthBearer(TokenRules),
}

/// One enabled mechanism of a listener.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Offer {
    pub check: Check,
    /// `connections.max.reauth.ms`.
    pub session_max_ms: Option<u64>,
}

impl Offer {
    pub fn mechanism(&self) -> Mechanism {
        match self.check {
            Check::Plain(_) => Mechanism::Plain,
            Check::Scram(hash) => Mechanism::Scram(hash),
            Check::OAuthBearer(_) => Mechanism::OAuthBearer,
        }
    }

    fn build(scope: &Scope<'_>) -> Result<Self, Problem> {
        scope.check_classes()?;
        let check = match scope.mechanism {
            Mechanism::Plain => {
                let mut passwords = BTreeMap::new();
                // Of several modules that know a user, the first counts.
                for module in scope.required_modules()?.into_iter().rev() {
                    let user = |(name, password): (String, _)| Some((name.strip_prefix("user_")?.to_owned(), password));
                    passwords.extend(module.options.into_iter().filter_map(user));
                }
                Check::Plain(passwords)
            }
            Mechanism::Scram(hash) => scope.modules().map(|_| Check::Scram(hash))?,
            Mechanism::OAuthBearer => Check::OAuthBearer(TokenRules::build(scope)?),
        };
        let session_max_ms = scope.number::<i64>("connections.max.reauth.ms")?.filter(|ms| *ms > 0);
        Ok(Self { check, session_max_ms: session_max_ms.map(i64::unsigned_abs) })
    }
}

/// The rules for logging in to one listener.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SaslListener {
    pub name: String,
    /// Never empty.
    pub offers: Vec<Offer>,
    /// `sasl.server.max.receive.size`.
    pub frame_max_bytes: usize,
    /// `connection.failed.authentication.delay.ms`.
    pub failure_delay_ms: u64,
    /// `ringway.sasl.login.timeout.ms`.
    pub timeout_ms: u64,
}

impl SaslListener {
    fn build(settings: &Settings, name: &str) -> Result<Self, Problem> {
        let mut offers: Vec<Offer> = Vec::new();
        let key = settings.listener_key(name, None, ENABLED);
        let way_out = |problem: Problem| {
            problem.suggest(&format!("listener.name.{}.{ENABLED}", name.to_lowercase()), "SCRAM-SHA-512")
        };
        for text in settings.list(&key) {
            let lacking = |cause| way_out(settings.problem(&key, &format!("for listener {name} {cause}")));
            let mechanism = Mechanism::from_setting(text).map_err(lacking)?;
            if offers.iter().all(|offer| offer.mechanism() != mechanism) {
                offers.push(Offer::build(&Scope::of_listener(settings, name, mechanism))?);
            }
        }
        if offers.is_empty() {
            return Err(way_out(settings.problem(&key, &format!("leaves listener {name} without a mechanism"))));
        }
        let number = |key| settings.get::<i64>(&settings.listener_key(name, None, key));
        Ok(Self {
            name: name.to_owned(),
            offers,
            // On Apache a negative size is no limit, which leaves that of every request.
            frame_max_bytes: usize::try_from(number("sasl.server.max.receive.size"))
                .unwrap_or_else(|_| settings.get("socket.request.max.bytes")),
            failure_delay_ms: number("connection.failed.authentication.delay.ms").unsigned_abs(),
            timeout_ms: number("ringway.sasl.login.timeout.ms").unsigned_abs(),
        })
    }
}

#[derive(Clone, Debug, Default)]
pub struct SaslConfig {
    listeners: Vec<Arc<SaslListener>>,
    /// For the listener between brokers. `None` if that has no SASL, or this node is alone and has no credentials.
    pub inter_broker: Option<Arc<SaslLogin>>,
    /// For the controllers' listener, likewise.
    pub controller: Option<Arc<SaslLogin>>,
    /// The SCRAM users that a new cluster is founded with.
    pub initial_users: Vec<InitialUser>,
}

impl SaslConfig {
    /// `None` for a listener without SASL.
    pub fn listener(&self, name: &str) -> Option<&Arc<SaslListener>> {
        self.listeners.iter().find(|listener| listener.name == name)
    }

    pub fn offers(&self) -> impl Iterator<Item = &Offer> {
        self.listeners.iter().flat_map(|listener| &listener.offers)
    }

    pub(super) fn build(node: &BrokerConfig, problems: &mut Problems) -> Self {
        let (settings, mut config) = (&node.settings, Self::default());
        for listener in node.listeners.iter().filter(|listener| listener.protocol.has_sasl()) {
            config.listeners.extend(problems.keep(SaslListener::build(settings, &listener.name)).map(Arc::new));
        }
        config.initial_users = problems.keep(initial::users(settings)).unwrap_or_default();
        if !problems.errors.is_empty() {
            return config;
        }
        let name = &node.replication.listener;
        if config.listener(name).is_some() {
            config.inter_broker = config.own_login(node, name, INTER_BROKER_MECHANISM, problems);
        }
        let name = &node.cluster.listener_name;
        if node.controller_protocol.has_sasl() {
            config.controller = config.own_login(node, name, CONTROLLER_MECHANISM, problems);
        }
        warn_of_unread_lines(settings, problems);
        config
    }

    fn own_login(
        &self,
        node: &BrokerConfig,
        listener: &str,
        key: &str,
        problems: &mut Problems,
    ) -> Option<Arc<SaslLogin>> {
        let settings = &node.settings;
        let offers = self.listener(listener).map(|listener| &listener.offers);
        let usual = offers.map_or("SCRAM-SHA-512", |offers| offers[0].mechanism().name());
        let refuse =
            |cause: String| settings.problem(key, &format!("for listener {listener} {cause}")).suggest(key, usual);
        let mechanism = Mechanism::from_setting(settings.text(key).unwrap_or_default()).map_err(refuse);
        let mechanism = mechanism.and_then(|mechanism| match offers {
            Some(offers) if offers.iter().all(|offer| offer.mechanism() != mechanism) => {
                Err(refuse(format!("is not among its {ENABLED}")))
            }
            _ => Ok(mechanism),
        });
        // A node that is alone dials nobody, so it needs no login unless it was asked to have one.
        let is_alone = node.cluster.is_alone(node.node_id);
        let choices = [key, "inter.broker.listener.name", "security.inter.broker.protocol"];
        let is_chosen = key == CONTROLLER_MECHANISM || choices.iter().any(|choice| settings.is_set(choice));
        if mechanism.is_err() && is_alone && !is_chosen {
            return None;
        }
        match SaslLogin::build(&Scope::of_listener(settings, listener, problems.keep(mechanism)?)) {
            Ok(login) => return Some(Arc::new(login)),
            Err(problem) if is_alone => {
                let message = format!("{}, so no other node can work with this one", problem.message);
                problems.warnings.push(Problem { message, ..problem });
            }
            Err(problem) => problems.errors.push(problem),
        }
        None
    }
}

/// As on Apache, a broker reads a JAAS line only under both a listener and a mechanism.
fn warn_of_unread_lines(settings: &Settings, problems: &mut Problems) {
    let lacks_mechanism = |prefix: &str| prefix.trim_start_matches("listener.name.").matches('.').count() < 2;
    for name in settings.names().filter(|name| name.strip_suffix(JAAS_LINE).is_some_and(lacks_mechanism)) {
        let problem = Problem::new(name, settings.origin(name), format!("{name} is ignored: it names no mechanism"));
        problems.warnings.push(problem.hint(format!("write it as listener.name.<listener>.<mechanism>.{JAAS_LINE}")));
    }
}
