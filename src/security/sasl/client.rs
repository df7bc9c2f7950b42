//! A client's side of one login, or of a renewal, which is the same. It needs a broker of Kafka 2.2 or later.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use bytes::{Buf, BufMut, Bytes, BytesMut};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::{
    RequestHeader, SaslAuthenticateRequest, SaslAuthenticateResponse, SaslHandshakeRequest, SaslHandshakeResponse,
};
use kafka_protocol::protocol::{Decodable, Encodable, Request, StrBytes};

use super::{Entropy, harmless, oauth, plain, scram};
use crate::config::{Mechanism, ScramHash, Secret};

/// Of both requests. It has the session's lifetime, and no tagged fields.
const VERSION: i16 = 1;
/// Far from the ids of other requests, as a Java client's are.
const FIRST_CORRELATION_ID: i32 = i32::MAX - 7;
const MECHANISMS_MAX: u32 = 100;

/// What a client logs in with.
#[derive(Clone, Debug)]
pub enum Proof {
    Plain { user: String, password: Secret },
    Scram { hash: ScramHash, user: String, password: Secret },
    Token(Secret),
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ClientError {
    #[error("the listener has no SASL, or wants no new login yet; check security.protocol")]
    NoSasl,
    #[error("the listener does not enable {asked}, only {enabled}")]
    NotEnabled { asked: Mechanism, enabled: String },
    #[error("the {mechanism} login was refused: {reason}")]
    Refused { mechanism: Mechanism, reason: String },
    #[error("the server could not prove that it knows the SCRAM credential")]
    Impostor,
    #[error("the answer to a SASL request is malformed")]
    Malformed,
}

#[derive(Debug)]
pub enum ClientStep {
    /// Send it, and bring the reply.
    Send(Bytes),
    /// With a lifetime, log in again or reconnect before it is over.
    Done { lifetime_ms: Option<u64> },
}

/// What the next reply answers.
enum Sent {
    Handshake,
    Opening,
    /// With the answer that is expected.
    ScramProof(Secret),
    Acknowledgement,
}

pub struct Client {
    proof: Proof,
    client_id: StrBytes,
    nonce: String,
    correlation_id: i32,
    sent: Sent,
}

impl Client {
    /// The most that a reply need hold.
    pub const REPLY_MAX_BYTES: usize = 64 << 10;

    /// Also gives the first frame to send.
    pub fn begin(proof: Proof, client_id: &str, entropy: Entropy) -> (Self, Bytes) {
        let (client_id, nonce) = (client_id.to_owned().into(), URL_SAFE_NO_PAD.encode(entropy));
        let client = Self { proof, client_id, nonce, correlation_id: FIRST_CORRELATION_ID, sent: Sent::Handshake };
        let frame = client.frame(&SaslHandshakeRequest::default().with_mechanism(client.mechanism().name().into()));
        (client, frame)
    }

    /// Whether the next step runs PBKDF2, which takes milliseconds.
    pub fn is_next_step_slow(&self) -> bool {
        matches!((&self.proof, &self.sent), (Proof::Scram { .. }, Sent::Opening))
    }

    pub fn step(&mut self, mut reply: Bytes) -> Result<ClientStep, ClientError> {
        if reply.try_get_i32().ok() != Some(self.correlation_id) {
            return Err(ClientError::Malformed);
        }
        if matches!(self.sent, Sent::Handshake) {
            self.check_handshake(reply)?;
            let opening = match &self.proof {
                Proof::Plain { user, password } => plain::message(user, password),
                Proof::Scram { user, .. } => scram::greeting(user, &self.nonce),
                Proof::Token(token) => oauth::message(token),
            };
            return Ok(self.send(opening, Sent::Opening));
        }
        let response = SaslAuthenticateResponse::decode(&mut reply, VERSION).map_err(|_| ClientError::Malformed)?;
        if response.error_code != 0 || matches!(self.sent, Sent::Acknowledgement) {
            let reason = response.error_message.as_deref().unwrap_or("no reason was given");
            let reason = reason.chars().filter(|each| !each.is_control()).take(300).collect();
            return Err(ClientError::Refused { mechanism: self.mechanism(), reason });
        }
        let token = str::from_utf8(&response.auth_bytes).map_err(|_| ClientError::Malformed)?;
        match (&self.proof, &self.sent) {
            (Proof::Scram { hash, user, password }, Sent::Opening) => {
                let proved = scram::prove(*hash, user, password, &self.nonce, token);
                let (message, verdict) = proved.ok_or(ClientError::Malformed)?;
                Ok(self.send(message, Sent::ScramProof(verdict)))
            }
            (_, Sent::ScramProof(verdict)) if !verdict.matches(token.as_bytes()) => Err(ClientError::Impostor),
            (Proof::Token(_), _) if !token.is_empty() => Ok(self.send(oauth::SEPARATOR.into(), Sent::Acknowledgement)),
            _ => {
                Ok(ClientStep::Done { lifetime_ms: response.session_lifetime_ms.try_into().ok().filter(|ms| *ms > 0) })
            }
        }
    }

    fn mechanism(&self) -> Mechanism {
        match self.proof {
            Proof::Plain { .. } => Mechanism::Plain,
            Proof::Scram { hash, .. } => Mechanism::Scram(hash),
            Proof::Token(_) => Mechanism::OAuthBearer,
        }
    }

    fn check_handshake(&self, mut reply: Bytes) -> Result<(), ClientError> {
        // The decoder sizes its list by the count that follows the error code.
        if !reply.get(2..).is_some_and(|mut rest| rest.try_get_u32().is_ok_and(|count| count <= MECHANISMS_MAX)) {
            return Err(ClientError::Malformed);
        }
        let response = SaslHandshakeResponse::decode(&mut reply, VERSION).map_err(|_| ClientError::Malformed)?;
        match ResponseError::try_from_code(response.error_code) {
            None => Ok(()),
            Some(ResponseError::IllegalSaslState) => Err(ClientError::NoSasl),
            Some(ResponseError::UnsupportedSaslMechanism) => {
                let enabled: Vec<_> = response.mechanisms.iter().map(StrBytes::as_str).collect();
                Err(ClientError::NotEnabled { asked: self.mechanism(), enabled: harmless(&enabled.join(",")) })
            }
            Some(error) => Err(ClientError::Refused { mechanism: self.mechanism(), reason: error.to_string() }),
        }
    }

    fn send(&mut self, token: String, sent: Sent) -> ClientStep {
        (self.correlation_id, self.sent) = (self.correlation_id + 1, sent);
        ClientStep::Send(self.frame(&SaslAuthenticateRequest::default().with_auth_bytes(token.into())))
    }

    fn frame<R: Request>(&self, request: &R) -> Bytes {
        let header = RequestHeader::default()
            .with_request_api_key(R::KEY)
            .with_request_api_version(VERSION)
            .with_correlation_id(self.correlation_id)
            .with_client_id(Some(self.client_id.clone()));
        let mut frame = BytesMut::new();
        frame.put_u32(0);
        let encoded = header.encode(&mut frame, R::header_version(VERSION));
        encoded.and_then(|()| request.encode(&mut frame, VERSION)).expect("these requests fit their version");
        let size_bytes = frame.len() as u32 - 4;
        frame[..4].copy_from_slice(&size_bytes.to_be_bytes());
        frame.freeze()
    }
}
