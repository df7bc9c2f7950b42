//! Runs a SASL login over a stream. Nothing is read beyond its last frame.

use std::future::poll_fn;
use std::io::{self, Read, Write};
use std::sync::{Arc, LazyLock};
use std::thread;
use std::time::{Duration, Instant};

use bytes::{Bytes, BytesMut};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::api_versions_response::ApiVersion;
use kafka_protocol::messages::{ApiKey, ApiVersionsResponse};
use ring::rand::SystemRandom;

use super::{Stream, Timed, oauth};
use crate::config::{BrokerConfig, Credentials, InitialUser, Mechanism, SaslListener, SaslLogin};
use crate::config::{ScramHash, ScramSecret, TokenRules};
use crate::metadata::Image;
use crate::metrics::logins::{self, Event};
use crate::runtime::{self, Pool};
use crate::security::sasl::{AUTHENTICATE_VERSIONS, Bearer, Client, ClientError, ClientStep, Directory, Entropy};
use crate::security::sasl::{HANDSHAKE_VERSIONS, Proof, ScramCredential, Server, Session, Step, TokenError};

/// As on Apache, a client may begin to renew its session once in this time.
pub const RENEWAL_PAUSE_MS: u64 = 1000;
const SIZE_BYTES: usize = 4;
/// A frame's buffer grows by this much, as its bytes arrive.
const READ_BYTES: usize = 4 << 10;

/// Apart from those that check clients' tokens, so that strangers cannot hold up this node's own logins.
static PROVERS: LazyLock<Pool> = LazyLock::new(|| Pool::new("login", 2));

pub fn entropy() -> Entropy {
    ring::rand::generate(&SystemRandom::new()).expect("the kernel gives random bytes").expose()
}

/// Readies a node's listeners for logins.
pub fn begin(config: &BrokerConfig) {
    let listeners = config.listeners.iter().filter(|listener| listener.protocol.has_sasl());
    listeners.for_each(|listener| logins::declare(&listener.name));
    oauth::follow(config);
}

/// What a node checks logins against.
#[derive(Clone)]
pub struct Accounts {
    pub image: Arc<Image>,
    pub config: Arc<BrokerConfig>,
}

impl Directory for Accounts {
    fn scram_credential(&self, hash: ScramHash, user: &str) -> Option<ScramCredential> {
        if !self.image.cluster_id().is_empty() {
            return self.image.scram().get(user, hash).cloned();
        }
        // A node that has no metadata yet must let in those who bring it. Its own password is the newest that it knows.
        let own = self.config.sasl.controller.as_deref().and_then(|login| match &login.credentials {
            Credentials::Password { user, password } if login.mechanism == Mechanism::Scram(hash) => {
                let (iterations, secret) = (*ScramHash::ITERATIONS.start(), ScramSecret::Password(password.clone()));
                Some(InitialUser { name: user.clone(), hash, iterations, salt: None, secret })
            }
            _ => None,
        });
        let mut known = own.iter().chain(self.config.sasl.initial_users.iter().rev());
        known.find(|known| known.hash == hash && known.name == user).map(|known| ScramCredential::of(known, &entropy()))
    }

    fn check_token(&self, token: &str, rules: &TokenRules) -> Result<Bearer, TokenError> {
        oauth::check_token(token, rules)
    }

    fn wall_ms(&self) -> i64 {
        runtime::now().wall_ms
    }
}

/// A login that either end refused is an error of the kind `PermissionDenied`.
fn refusal(cause: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> io::Error {
    io::Error::new(io::ErrorKind::PermissionDenied, cause)
}

/// For the log of a node that could not log in to `listener`. `None` if the connection failed, and not the login.
pub fn explain_refusal(error: &io::Error, login: &SaslLogin, listener: &str, mechanism_key: &str) -> Option<String> {
    let cause = error.get_ref().filter(|_| error.kind() == io::ErrorKind::PermissionDenied)?;
    let setting = match cause.downcast_ref() {
        Some(ClientError::NotEnabled { .. }) => mechanism_key.to_owned(),
        Some(ClientError::NoSasl | ClientError::Malformed) => "listener.security.protocol.map".to_owned(),
        _ => format!("listener.name.{listener}.{}.sasl.jaas.config", login.mechanism).to_lowercase(),
    };
    Some(format!("this node cannot log in: {cause}; see {setting}"))
}

/// When to renew, on the same connection, a session that has just begun: halfway, but no sooner than a broker allows.
pub fn renewal_time(lifetime: Duration) -> Option<Instant> {
    Instant::now().checked_add((lifetime / 2).max(Duration::from_millis(RENEWAL_PAUSE_MS + 10)))
}

fn proof(login: &SaslLogin) -> io::Result<Proof> {
    Ok(match (login.credentials.clone(), login.mechanism) {
        (Credentials::Token(source), _) => Proof::Token(oauth::token(&source).map_err(refusal)?),
        (Credentials::Password { user, password }, Mechanism::Scram(hash)) => Proof::Scram { hash, user, password },
        (Credentials::Password { user, password }, _) => Proof::Plain { user, password },
    })
}

fn reply_size(size: [u8; SIZE_BYTES]) -> io::Result<usize> {
    let size_bytes = u32::from_be_bytes(size) as usize;
    if size_bytes <= Client::REPLY_MAX_BYTES { Ok(size_bytes) } else { Err(refusal(ClientError::Malformed)) }
}

/// Logs in, or in again, from a shard, and gives the session's lifetime. The caller sets the deadline.
pub async fn log_in(stream: &mut Stream, login: &Arc<SaslLogin>, client_id: &str) -> io::Result<Option<Duration>> {
    let login = login.clone();
    let (mut client, mut frame) = Client::begin(PROVERS.run(move || proof(&login)).await?, client_id, entropy());
    loop {
        stream.write_all(&frame).await?;
        let size_bytes = reply_size(read_size(stream).await?)?;
        let reply = read_body(stream, size_bytes, |_| Ok::<_, io::Error>(())).await?;
        let step;
        (step, client) = match client.is_next_step_slow() {
            true => PROVERS.run(move || (client.step(reply), client)).await,
            false => (client.step(reply), client),
        };
        match step.map_err(refusal)? {
            ClientStep::Send(next) => frame = next,
            ClientStep::Done { lifetime_ms } => return Ok(lifetime_ms.map(Duration::from_millis)),
        }
    }
}

pub async fn read_size(stream: &mut Stream) -> io::Result<[u8; SIZE_BYTES]> {
    let size = read_body(stream, SIZE_BYTES, |_| Ok::<_, io::Error>(())).await?;
    Ok(*size.first_chunk().expect("that many were read"))
}

/// Takes memory only as bytes arrive, and first tells `on_growth` how much it will then hold.
pub async fn read_body<E: From<io::Error>>(
    stream: &mut Stream,
    size_bytes: usize,
    mut on_growth: impl FnMut(usize) -> Result<(), E>,
) -> Result<Bytes, E> {
    let mut body = BytesMut::new();
    while body.len() < size_bytes {
        if body.len() == body.capacity() {
            let capacity_bytes = size_bytes.min(READ_BYTES.max(2 * body.len()));
            on_growth(capacity_bytes)?;
            let earlier = std::mem::replace(&mut body, BytesMut::with_capacity(capacity_bytes));
            body.extend_from_slice(&earlier);
        }
        let wanted_bytes = size_bytes.min(body.capacity()) - body.len();
        if poll_fn(|context| stream.poll_append(context, &mut body, &[], wanted_bytes)).await? == 0 {
            return Err(io::Error::from(io::ErrorKind::UnexpectedEof).into());
        }
    }
    Ok(body.freeze())
}

/// As [`log_in`], from a thread that may block.
pub fn log_in_blocking(stream: &mut Timed<'_>, login: &SaslLogin, client_id: &str) -> io::Result<Option<Duration>> {
    let (mut client, mut frame) = Client::begin(proof(login)?, client_id, entropy());
    loop {
        stream.write_all(&frame)?;
        match client.step(read_frame(&mut *stream, reply_size)?).map_err(refusal)? {
            ClientStep::Send(next) => frame = next,
            ClientStep::Done { lifetime_ms } => return Ok(lifetime_ms.map(Duration::from_millis)),
        }
    }
}

fn read_frame(mut stream: impl Read, check: impl Fn([u8; SIZE_BYTES]) -> io::Result<usize>) -> io::Result<Bytes> {
    let (mut size, mut frame) = ([0; SIZE_BYTES], Vec::new());
    stream.read_exact(&mut size)?;
    let size_bytes = check(size)?;
    if stream.take(size_bytes as u64).read_to_end(&mut frame)? < size_bytes {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    Ok(frame.into())
}

/// A listener's side of a login, on a thread that may block, within the listener's deadline.
pub fn admit_blocking(
    stream: &mut Timed<'_>,
    listener: &Arc<SaslListener>,
    accounts: &Accounts,
) -> io::Result<Session> {
    stream.shorten(Duration::from_millis(listener.timeout_ms));
    let mut server = Server::new(listener.clone(), entropy(), None);
    loop {
        let frame = read_frame(&mut *stream, |size| server.check_size(size).map_err(refusal))?;
        match server.step(frame, accounts) {
            Step::ApiVersions(head, request) => {
                stream.write_all(&server.answer_versions(&head, &login_versions(request.is_some())))?;
            }
            Step::Reply(reply) => stream.write_all(&reply)?,
            Step::Done(reply, session) => {
                logins::count(&listener.name, Event::Authenticated);
                return stream.write_all(&reply).map(|()| session);
            }
            Step::Failed(reply, failure) => {
                logins::count(&listener.name, Event::Refused);
                thread::sleep(Duration::from_millis(listener.failure_delay_ms));
                // The failure matters more than whether the client stayed to hear of it.
                let _ = stream.write_all(&reply);
                return Err(refusal(failure));
            }
        }
    }
}

/// The ApiVersions of a listener that has no Kafka requests but those of a login.
fn login_versions(is_known: bool) -> ApiVersionsResponse {
    let served = [
        (ApiKey::SaslHandshake, HANDSHAKE_VERSIONS),
        (ApiKey::ApiVersions, 0..=4),
        (ApiKey::SaslAuthenticate, AUTHENTICATE_VERSIONS),
    ];
    let advertised = served.map(|(key, versions)| {
        ApiVersion::default()
            .with_api_key(key as i16)
            .with_min_version(*versions.start())
            .with_max_version(*versions.end())
    });
    let error_code = if is_known { 0 } else { ResponseError::UnsupportedVersion.code() };
    ApiVersionsResponse::default().with_error_code(error_code).with_api_keys(advertised.into())
}
