//! A connection's SASL login, and its renewals.
//!
//! Until it has logged in, a connection takes nothing from `ringway.memory.bytes`, is no peer, and has a deadline.

use std::net::SocketAddr;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use bytes::Bytes;
use kafka_protocol::messages::ApiKey;

use super::Close;
use crate::config::SaslListener;
use crate::metrics::logins::{self, Event};
use crate::protocol::RequestHead;
use crate::runtime::{self, Budget, Permit, Pool};
use crate::security::sasl::{Failure, Server, Session, Step, harmless};
use crate::shard::Shard;
use crate::transport::Stream;
use crate::transport::login::{Accounts, RENEWAL_PAUSE_MS, entropy, read_body, read_size};
use crate::{api, logging};

/// What each connection may hold of a frame before it has logged in. That is room for any usual token.
const OWN_BYTES: usize = 16 << 10;
/// What larger frames may hold, on all connections together.
const SHARED_BYTES: usize = 16 << 20;

static LARGE_FRAMES: LazyLock<&'static Budget> = LazyLock::new(|| Budget::new(SHARED_BYTES));
static TOKEN_CHECKERS: LazyLock<Pool> = LazyLock::new(|| Pool::new("token", 4));
/// A connection that has timed out leaves its job behind, so the jobs need a limit of their own.
static QUEUED_TOKENS: LazyLock<&'static Budget> = LazyLock::new(|| Budget::new(SHARED_BYTES));

/// A session that runs out.
pub struct Lease {
    session: Session,
    ends_ms: u64,
    renewable_from_ms: u64,
}

impl Lease {
    /// `None` for a session that never ends, which cannot be renewed either.
    pub fn begin(session: Session, renewal_began_ms: Option<u64>) -> Option<Box<Self>> {
        let ends_ms = runtime::now().monotonic_ms.saturating_add(session.lifetime_ms?);
        Some(Box::new(Self {
            session,
            ends_ms,
            renewable_from_ms: renewal_began_ms.map_or(0, |ms| ms + RENEWAL_PAUSE_MS),
        }))
    }

    /// Gives the session if this request begins its renewal, and refuses any other once it has run out.
    pub fn admit(&self, head: &RequestHead, listener: &str) -> Result<Option<Session>, Close> {
        let now_ms = runtime::now().monotonic_ms;
        if head.api_key == ApiKey::SaslHandshake as i16 && now_ms >= self.renewable_from_ms {
            return Ok(Some(self.session.clone()));
        }
        if now_ms < self.ends_ms {
            return Ok(None);
        }
        logins::count(listener, Event::Expired);
        Err(Close::SessionExpired(harmless(self.session.principal.name())))
    }
}

/// The connection, as a login uses it.
pub trait Wire {
    /// A frame that `server` has room for, without its size.
    async fn receive(&mut self, server: &Server) -> Result<Bytes, Close>;
    async fn send(&mut self, frame: Bytes) -> Result<(), Close>;
}

/// Reads exactly one frame from a client that has not logged in.
pub async fn receive_from_stranger(stream: &mut Stream, server: &Server) -> Result<Bytes, Close> {
    let size_bytes = server.check_size(read_size(stream).await?)?;
    let mut permit = None;
    let frame = read_body(stream, size_bytes, |held_bytes| {
        if held_bytes > OWN_BYTES {
            permit = None;
            permit = Some(LARGE_FRAMES.try_reserve(held_bytes).ok_or(Close::LoginsFull)?);
        }
        Ok::<_, Close>(())
    });
    let frame = frame.await?;
    Ok(match permit {
        Some(permit) => Permit::attach(permit, frame),
        None => frame,
    })
}

/// Runs a login to its end. A renewal brings its session, and the SaslHandshake that has been read.
pub async fn run(
    wire: &mut impl Wire,
    shard: &'static Shard,
    (listener, peer): (&str, SocketAddr),
    renewal: Option<(Session, Bytes)>,
) -> Result<Session, Close> {
    let rules: Arc<SaslListener> = shard.view().config().sasl.listener(listener).expect("it has SASL").clone();
    let (renewed, first) = renewal.unzip();
    let (success, refusal) = match renewed {
        Some(_) => (Event::Reauthenticated, Event::RefusedAgain),
        None => (Event::Authenticated, Event::Refused),
    };
    let exchange = exchange(wire, shard, Server::new(rules.clone(), entropy(), renewed), first);
    let outcome = runtime::timeout(Duration::from_millis(rules.timeout_ms), exchange).await;
    let (reply, failure) = match outcome.unwrap_or(Err(Close::LoginTimedOut(rules.timeout_ms))) {
        Ok(Ok(session)) => {
            logins::count(listener, success);
            let user = harmless(session.principal.name());
            tracing::debug!(target: logging::REQUESTS, "{user} logged in with {} from {peer}", session.mechanism);
            return Ok(session);
        }
        Ok(Err(refused)) => refused,
        Err(Close::Login(failure)) => (Bytes::new(), failure),
        Err(other) => return Err(other),
    };
    logins::count(listener, refusal);
    runtime::sleep(Duration::from_millis(rules.failure_delay_ms)).await;
    if !reply.is_empty() {
        // The failure matters more than whether the client stayed to hear of it.
        runtime::timeout(Duration::from_millis(rules.timeout_ms), wire.send(reply)).await;
    }
    Err(Close::Login(failure))
}

/// Gives the session, or a failure with its reply, which is still to be sent.
async fn exchange(
    wire: &mut impl Wire,
    shard: &'static Shard,
    mut server: Server,
    mut first: Option<Bytes>,
) -> Result<Result<Session, (Bytes, Failure)>, Close> {
    loop {
        let frame = match first.take() {
            Some(frame) => frame,
            None => wire
                .receive(&server)
                .await
                .map_err(|close| server.foregone_failure().cloned().map_or(close, Close::Login))?,
        };
        let accounts = Accounts { image: shard.view().image.clone(), config: shard.node.config.clone() };
        let step;
        (step, server) = if server.is_next_step_slow() {
            let permit = QUEUED_TOKENS.try_reserve(frame.len().max(OWN_BYTES / 8)).ok_or(Close::LoginsFull)?;
            let frame = Permit::attach(permit, frame);
            TOKEN_CHECKERS.run(move || (server.step(frame, &accounts), server)).await
        } else {
            (server.step(frame, &accounts), server)
        };
        match step {
            Step::ApiVersions(head, request) => {
                let response = api::versions_before_login(shard, head.version, request);
                wire.send(server.answer_versions(&head, &response)).await?;
            }
            Step::Reply(reply) => wire.send(reply).await?,
            Step::Done(reply, session) => return wire.send(reply).await.map(|()| Ok(session)),
            Step::Failed(reply, failure) => return Ok(Err((reply, failure))),
        }
        runtime::yield_if_needed().await;
    }
}
