//! A listener's side of one login, from the first frame to a session or a failure.
//!
//! - It decodes only ApiVersions, SaslHandshake and SaslAuthenticate, and keeps no frame.
//! - A failure is final.
//! - A renewal (KIP-368) can end only in the mechanism and the user of the session that it renews.

use std::ops::RangeInclusive;
use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::{
    ApiKey, ApiVersionsRequest, ApiVersionsResponse, SaslAuthenticateRequest, SaslAuthenticateResponse,
    SaslHandshakeRequest, SaslHandshakeResponse,
};
use kafka_protocol::protocol::{Encodable, HeaderVersion, Message};

use super::scram::Challenge;
use super::{Bearer, Entropy, Failure, ScramCredential, TokenError, harmless, oauth, plain};
use crate::config::{Check, Mechanism, SaslListener, ScramHash, TokenRules};
use crate::protocol::{self, RequestHead};
use crate::security::Principal;

pub const HANDSHAKE_VERSIONS: RangeInclusive<i16> = 0..=1;
pub const AUTHENTICATE_VERSIONS: RangeInclusive<i16> = 0..=2;
/// These requests have no lists, so this counts only tagged fields that nobody knows.
const ELEMENTS_MAX: usize = 32;

/// What a login needs from outside.
pub trait Directory {
    fn scram_credential(&self, hash: ScramHash, user: &str) -> Option<ScramCredential>;

    /// Is called only by a step for which [`Server::is_next_step_slow`] held.
    fn check_token(&self, token: &str, rules: &TokenRules) -> Result<Bearer, TokenError>;

    fn wall_ms(&self) -> i64;
}

/// What a login has proved.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Session {
    pub principal: Principal,
    pub mechanism: Mechanism,
    /// After this long, the connection is served only once it has logged in again.
    pub lifetime_ms: Option<u64>,
}

/// What to do about a frame.
#[derive(Debug)]
pub enum Step {
    /// Send what [`Server::answer_versions`] gives, and read on. There is no request if its version is unknown.
    ApiVersions(RequestHead, Option<ApiVersionsRequest>),
    /// Send it, and read on.
    Reply(Bytes),
    /// Send it, and serve the client.
    Done(Bytes, Session),
    /// Wait for the listener's `failure_delay_ms`, send it unless it is empty, and close.
    Failed(Bytes, Failure),
}

enum State {
    Greeting {
        knows_versions: bool,
    },
    /// `is_bare` after SaslHandshake v0, when tokens travel with a size and nothing else.
    Exchange {
        offer: usize,
        is_bare: bool,
        challenge: Option<Box<Challenge>>,
    },
    /// The client has been told that its token is bad, and must acknowledge that.
    Refused {
        is_bare: bool,
        failure: Failure,
    },
    /// Whatever comes next fails, without an answer.
    Doomed(Failure),
    Over,
}

enum Progress {
    Challenge(String),
    Proved(String, Session),
}

pub struct Server {
    listener: Arc<SaslListener>,
    entropy: Entropy,
    renewed: Option<Session>,
    state: State,
}

impl Server {
    /// `renewed` is the connection's session, if it has one.
    pub fn new(listener: Arc<SaslListener>, entropy: Entropy, renewed: Option<Session>) -> Self {
        Self { listener, entropy, renewed, state: State::Greeting { knows_versions: false } }
    }

    /// The length of the frame that these four bytes announce, if it may be read.
    pub fn check_size(&self, size: [u8; 4]) -> Result<usize, Failure> {
        let (declared, limit_bytes) = (i32::from_be_bytes(size), self.listener.frame_max_bytes);
        match usize::try_from(declared) {
            Ok(size_bytes) if size_bytes <= limit_bytes => Ok(size_bytes),
            _ if size.starts_with(&[0x16, 0x03]) => Err(Failure::Tls),
            _ => Err(Failure::TooLarge { size_bytes: declared.into(), limit_bytes }),
        }
    }

    /// Whether the next step checks a signature, and may fetch keys. No other takes more than microseconds.
    pub fn is_next_step_slow(&self) -> bool {
        matches!(self.state, State::Exchange { offer, .. } if self.listener.offers[offer].mechanism() == Mechanism::OAuthBearer)
    }

    /// Why the login has already failed, in case the client leaves before it is told.
    pub fn foregone_failure(&self) -> Option<&Failure> {
        match &self.state {
            State::Refused { failure, .. } | State::Doomed(failure) => Some(failure),
            _ => None,
        }
    }

    pub fn step(&mut self, frame: Bytes, directory: &dyn Directory) -> Step {
        let step = match std::mem::replace(&mut self.state, State::Over) {
            State::Greeting { knows_versions } => self.greet(frame, knows_versions),
            State::Exchange { offer, is_bare, challenge } => {
                let mechanism = self.listener.offers[offer].mechanism();
                self.exchange(frame, is_bare, mechanism, |this, token| {
                    this.evaluate(token, offer, is_bare, challenge, directory)
                })
            }
            State::Refused { is_bare, failure } => {
                self.exchange(frame, is_bare, Mechanism::OAuthBearer, |_, _| Err(failure))
            }
            State::Doomed(failure) => Err(failure),
            State::Over => Err(Failure::OutOfTurn("a request".to_owned())),
        };
        step.unwrap_or_else(|failure| Step::Failed(Bytes::new(), failure))
    }

    /// The reply to a [`Step::ApiVersions`].
    pub fn answer_versions(&mut self, head: &RequestHead, response: &ApiVersionsResponse) -> Bytes {
        self.state = State::Greeting { knows_versions: response.error_code == 0 };
        let is_unsupported = response.error_code == ResponseError::UnsupportedVersion.code();
        encode(&RequestHead { version: if is_unsupported { 0 } else { head.version }, ..head.clone() }, response)
    }

    fn greet(&mut self, frame: Bytes, knows_versions: bool) -> Result<Step, Failure> {
        let head = RequestHead::parse(&frame)?;
        match ApiKey::try_from(head.api_key) {
            Ok(ApiKey::ApiVersions) if !knows_versions => {
                let is_known = (0..=ApiVersionsRequest::VERSIONS.max).contains(&head.version);
                let request = is_known.then(|| protocol::decode(frame, head.version, ELEMENTS_MAX)).transpose()?;
                Ok(Step::ApiVersions(head, request))
            }
            Ok(ApiKey::ApiVersions) => Err(Failure::OutOfTurn("a second ApiVersions".to_owned())),
            Ok(ApiKey::SaslHandshake) => Ok(self.shake(&head, &protocol::decode(frame, head.version, ELEMENTS_MAX)?)),
            _ => Err(Failure::NoSasl(protocol::request_name(head.api_key))),
        }
    }

    fn shake(&mut self, head: &RequestHead, request: &SaslHandshakeRequest) -> Step {
        let enabled: Vec<_> = self.listener.offers.iter().map(|offer| offer.mechanism().name()).collect();
        let response = SaslHandshakeResponse::default().with_mechanisms(enabled.iter().map(|&it| it.into()).collect());
        let Some(offer) = enabled.iter().position(|name| *name == request.mechanism.as_str()) else {
            let response = response.with_error_code(ResponseError::UnsupportedSaslMechanism.code());
            let failure = Failure::NotEnabled { asked: harmless(&request.mechanism), enabled: enabled.join(", ") };
            return Step::Failed(encode(head, &response), failure);
        };
        let after = self.listener.offers[offer].mechanism();
        self.state = match self.renewed.as_ref().filter(|session| session.mechanism != after) {
            Some(session) => State::Doomed(Failure::ChangedMechanism { before: session.mechanism, after }),
            None => State::Exchange { offer, is_bare: head.version == 0, challenge: None },
        };
        Step::Reply(encode(head, &response))
    }

    /// Unwraps a token for `evaluate`, and wraps what that gives.
    fn exchange(
        &mut self,
        frame: Bytes,
        is_bare: bool,
        mechanism: Mechanism,
        evaluate: impl FnOnce(&mut Self, &[u8]) -> Result<Progress, Failure>,
    ) -> Result<Step, Failure> {
        if is_bare {
            let sized = |token: String| [&(token.len() as u32).to_be_bytes(), token.as_bytes()].concat().into();
            return Ok(match evaluate(self, &frame)? {
                Progress::Challenge(token) => Step::Reply(sized(token)),
                Progress::Proved(token, session) => Step::Done(sized(token), session),
            });
        }
        let head = RequestHead::parse(&frame)?;
        if head.api_key != ApiKey::SaslAuthenticate as i16 {
            return Ok(out_of_turn(&head));
        }
        let request: SaslAuthenticateRequest = protocol::decode(frame, head.version, ELEMENTS_MAX)?;
        let response = SaslAuthenticateResponse::default();
        Ok(match evaluate(self, &request.auth_bytes) {
            Ok(Progress::Challenge(token)) => Step::Reply(encode(&head, &response.with_auth_bytes(token.into()))),
            Ok(Progress::Proved(token, session)) => {
                let lifetime_ms = session.lifetime_ms.filter(|_| head.version > 0).unwrap_or_default().cast_signed();
                let response = response.with_auth_bytes(token.into()).with_session_lifetime_ms(lifetime_ms);
                Step::Done(encode(&head, &response), session)
            }
            Err(failure) => {
                let response = response.with_error_code(ResponseError::SaslAuthenticationFailed.code());
                let message = failure.told(mechanism, self.renewed.is_some());
                Step::Failed(encode(&head, &response.with_error_message(Some(message.into()))), failure)
            }
        })
    }

    fn evaluate(
        &mut self,
        token: &[u8],
        index: usize,
        is_bare: bool,
        challenge: Option<Box<Challenge>>,
        directory: &dyn Directory,
    ) -> Result<Progress, Failure> {
        let offer = &self.listener.offers[index];
        let mechanism = offer.mechanism();
        let message = str::from_utf8(token).map_err(|_| Failure::BadMessage(mechanism))?;
        let (user, reply, token_left_ms) = match (&offer.check, challenge) {
            (Check::Plain(passwords), _) => (plain::check(message, passwords)?.to_owned(), String::new(), None),
            (Check::Scram(hash), None) => {
                let (challenge, reply) = Challenge::begin(*hash, message, &self.entropy, directory)?;
                self.state = State::Exchange { offer: index, is_bare, challenge: Some(Box::new(challenge)) };
                return Ok(Progress::Challenge(reply));
            }
            (Check::Scram(_), Some(challenge)) => challenge.finish(message).map(|it| (challenge.user, it, None))?,
            (Check::OAuthBearer(rules), _) => {
                let (acting_as, token) = oauth::parse(message).ok_or(Failure::BadMessage(mechanism))?;
                let Bearer { user, expires_wall_ms } = match directory.check_token(token, rules) {
                    Ok(bearer) => bearer,
                    Err(error) => {
                        self.state = State::Refused { is_bare, failure: Failure::Token(error) };
                        return Ok(Progress::Challenge(oauth::REFUSAL.to_owned()));
                    }
                };
                Failure::check_acting_as(&user, &acting_as)?;
                (user, String::new(), Some((expires_wall_ms - directory.wall_ms()).max(0).unsigned_abs()))
            }
        };
        if let Some(before) = self.renewed.as_ref().map(|session| session.principal.name()).filter(|it| *it != user) {
            return Err(Failure::ChangedUser { before: harmless(before), after: harmless(&user) });
        }
        let lifetime_ms = token_left_ms.into_iter().chain(offer.session_max_ms).min();
        Ok(Progress::Proved(reply, Session { principal: Principal::user(&user), mechanism, lifetime_ms }))
    }
}

/// Only the requests of a login are told ILLEGAL_SASL_STATE. To tell any other would mean decoding it for a stranger.
fn out_of_turn(head: &RequestHead) -> Step {
    let code = ResponseError::IllegalSaslState.code();
    let reply = match ApiKey::try_from(head.api_key) {
        Ok(ApiKey::SaslHandshake) => encode(head, &SaslHandshakeResponse::default().with_error_code(code)),
        Ok(ApiKey::ApiVersions) => encode(head, &ApiVersionsResponse::default().with_error_code(code)),
        _ => Bytes::new(),
    };
    Step::Failed(reply, Failure::OutOfTurn(protocol::request_name(head.api_key)))
}

/// Empty if the request's version has no such response.
fn encode(head: &RequestHead, response: &(impl Encodable + HeaderVersion)) -> Bytes {
    let mut frame = BytesMut::new();
    let encoded = protocol::encode_response(&mut frame, head.correlation_id, head.version, response);
    encoded.map_or_else(|_| Bytes::new(), |()| frame.freeze())
}
