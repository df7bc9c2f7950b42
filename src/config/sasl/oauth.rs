//! OAUTHBEARER: which tokens a listener accepts, and where a client gets one.

use std::collections::BTreeMap;
use std::fmt;

use super::scope::{JAAS_LINE, LOGIN_HANDLER, PACKAGE, SERVER_HANDLER, Scope};
use crate::config::secret::shown_url;
use crate::config::{Problem, Secret};

const JWKS_URL: &str = "sasl.oauthbearer.jwks.endpoint.url";
const TOKEN_URL: &str = "sasl.oauthbearer.token.endpoint.url";
const CLIENT_ID: &str = "sasl.oauthbearer.client.credentials.client.id";
const CLIENT_SECRET: &str = "sasl.oauthbearer.client.credentials.client.secret";
/// For each of connecting and reading, unless a key says otherwise.
const HTTP_TIMEOUT_MS: u64 = 10_000;

/// Where keys or a token come from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Location {
    File(String),
    Http {
        url: String,
        /// The `ssl.*` options of the JAAS module, which is where Apache takes a trust store for the provider from.
        tls_options: BTreeMap<String, Secret>,
        connect_timeout_ms: u64,
        read_timeout_ms: u64,
    },
}

impl Location {
    fn build(scope: &Scope<'_>, key: &str, url: String) -> Result<Self, Problem> {
        if let Some(path) = file_url_path(&url) {
            return Ok(Self::File(path));
        }
        let is_http = |uri: ureq::http::Uri| matches!(uri.scheme_str(), Some("http" | "https")) && uri.host().is_some();
        if !url.parse().is_ok_and(is_http) {
            return Err(scope.problem(key, "is not a URL that begins with https://, http:// or file:"));
        }
        let timeout_ms = |key| Ok(scope.number(key)?.filter(|ms| *ms > 0).unwrap_or(HTTP_TIMEOUT_MS));
        Ok(Self::Http {
            url,
            tls_options: options(scope)?.into_iter().filter(|(name, _)| name.starts_with("ssl.")).collect(),
            connect_timeout_ms: timeout_ms("sasl.login.connect.timeout.ms")?,
            read_timeout_ms: timeout_ms("sasl.login.read.timeout.ms")?,
        })
    }
}

impl fmt::Display for Location {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File(path) => formatter.write_str(path),
            Self::Http { url, .. } => formatter.write_str(&shown_url(url)),
        }
    }
}

/// A field is named after its key, less `sasl.oauthbearer.`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TokenRules {
    pub jwks: Location,
    pub jwks_refresh_ms: u64,
    pub jwks_retry_backoff_ms: u64,
    pub jwks_retry_backoff_max_ms: u64,
    /// Empty admits any.
    pub expected_audience: Vec<String>,
    pub expected_issuer: Option<String>,
    pub clock_skew_ms: i64,
    pub sub_claim_name: String,
    pub scope_claim_name: String,
}

impl TokenRules {
    pub(super) fn build(scope: &Scope<'_>) -> Result<Self, Problem> {
        let Some(url) = scope.text(JWKS_URL) else {
            let cause = match scope.text(SERVER_HANDLER) {
                Some(_) => "is not set, so no token's signature could be checked".to_owned(),
                None => unsecured("Validator"),
            };
            let problem = scope.problem(JWKS_URL, &cause);
            return Err(problem.suggest(&scope.own_name(JWKS_URL), "https://<provider>/.well-known/jwks.json"));
        };
        let expected = |claim: &str| {
            let [key, waiver] = ["expected", "allow.unverified"].map(|kind| format!("sasl.oauthbearer.{kind}.{claim}"));
            let value = scope.text(&key);
            if value.is_none() && scope.text(&waiver).as_deref() != Some("true") {
                let problem = scope.problem(&key, &format!("is not set, so a token's {claim} could not be checked"));
                return Err(problem.hint(format!("set it, or admit any {claim} with {waiver}=true")));
            }
            Ok(value)
        };
        let number = |key| Ok(scope.number::<u64>(key)?.unwrap_or_default());
        let name = |key, usual: &str| scope.text(key).unwrap_or_else(|| usual.to_owned());
        let audience = expected("audience")?.unwrap_or_default();
        Ok(Self {
            jwks: Location::build(scope, JWKS_URL, url)?,
            jwks_refresh_ms: number("sasl.oauthbearer.jwks.endpoint.refresh.ms")?,
            jwks_retry_backoff_ms: number("sasl.oauthbearer.jwks.endpoint.retry.backoff.ms")?,
            jwks_retry_backoff_max_ms: number("sasl.oauthbearer.jwks.endpoint.retry.backoff.max.ms")?,
            expected_audience: audience.split_terminator(',').map(|each| each.trim().to_owned()).collect(),
            expected_issuer: expected("issuer")?,
            clock_skew_ms: number("sasl.oauthbearer.clock.skew.seconds")?.cast_signed() * 1000,
            sub_claim_name: name("sasl.oauthbearer.sub.claim.name", "sub"),
            scope_claim_name: name("sasl.oauthbearer.scope.claim.name", "scope"),
        })
    }
}

/// A file that holds a token, or an endpoint that grants one for `client_credentials`.
#[derive(Clone, Debug, PartialEq)]
pub struct TokenSource {
    pub location: Location,
    /// Empty for a file, as is the secret.
    pub client_id: String,
    pub client_secret: Secret,
    pub scope: Option<String>,
    /// `sasl.login.refresh.window.factor`: the part of a token's life for which it is used again.
    pub reuse_factor: f64,
}

impl TokenSource {
    pub(super) fn build(scope: &Scope<'_>) -> Result<Self, Problem> {
        let Some(url) = scope.text(TOKEN_URL) else {
            let cause = match scope.text(LOGIN_HANDLER) {
                Some(_) => "is not set, so there is no token to log in with".to_owned(),
                None => unsecured("Login"),
            };
            return Err(scope
                .problem(TOKEN_URL, &cause)
                .suggest(&scope.own_name(TOKEN_URL), "https://<provider>/token"));
        };
        let (location, options) = (Location::build(scope, TOKEN_URL, url)?, options(scope)?);
        let given = |key, option| scope.text(key).or_else(|| Some(options.get(option)?.reveal().to_owned()));
        let required = |key, option| match given(key, option) {
            None if matches!(location, Location::Http { .. }) => {
                Err(scope.problem(key, &format!("is not set, and {JAAS_LINE} has no {option}")))
            }
            value => Ok(value.unwrap_or_default()),
        };
        Ok(Self {
            client_id: required(CLIENT_ID, "clientId")?,
            client_secret: Secret::new(required(CLIENT_SECRET, "clientSecret")?),
            scope: given("sasl.oauthbearer.scope", "scope"),
            reuse_factor: scope.number("sasl.login.refresh.window.factor")?.unwrap_or_default(),
            location,
        })
    }
}

fn unsecured(role: &str) -> String {
    let class = format!("{PACKAGE}oauthbearer.internals.unsecured.OAuthBearerUnsecured{role}CallbackHandler");
    format!("is not set, which leaves OAUTHBEARER to unsigned tokens and to {class}, which Ringway lacks")
}

fn options(scope: &Scope<'_>) -> Result<BTreeMap<String, Secret>, Problem> {
    Ok(scope.modules()?.into_iter().next().map(|module| module.options).unwrap_or_default())
}

/// The path of `file:/path` or `file:///path`, with its `%20`s decoded.
pub fn file_url_path(url: &str) -> Option<String> {
    let path = url.get(..5).filter(|scheme| scheme.eq_ignore_ascii_case("file:")).and(url.get(5..))?;
    let path = path.strip_prefix("//localhost").or(path.strip_prefix("//")).unwrap_or(path);
    let mut parts = path.split('%');
    let mut bytes = parts.next()?.as_bytes().to_vec();
    for part in parts {
        match part.get(..2).and_then(|digits| u8::from_str_radix(digits, 16).ok()) {
            Some(byte) => bytes.extend([byte].into_iter().chain(part[2..].bytes())),
            None => bytes.extend([b'%'].into_iter().chain(part.bytes())),
        }
    }
    Some(String::from_utf8_lossy(&bytes).into_owned())
}
