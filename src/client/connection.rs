//! One connection to one broker.

use std::io::{self, Read, Write};
use std::marker::PhantomData;
use std::ops::RangeInclusive;
use std::time::Instant;

use bytes::{BufMut, Bytes};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::{ApiVersionsRequest, RequestHeader};
use kafka_protocol::protocol::{Encodable, HeaderVersion, Request, StrBytes};

use super::error::{HUNG_UP, SILENT};
use super::{Dialer, Error, Step};
use crate::protocol::{self, Malformed};
use crate::transport::{BlockingStream, Failure, Timed, login};

const SIZE_FIELD_BYTES: usize = size_of::<i32>();
const REPLY_MAX_BYTES: usize = 256 << 20;
/// The commands ask for the nodes and for one topic. Decoded, this many take at most 32 MiB.
const REPLY_ELEMENTS_MAX: usize = 128 << 10;
/// Not zero, so that a server which is no broker is unlikely to send it back by chance.
const FIRST_CORRELATION_ID: i32 = 0x5249_4e47;

/// After an error the stream may be out of step: open another.
pub struct Connection {
    address: String,
    stream: BlockingStream,
    dialer: Dialer,
    next_correlation_id: i32,
    /// How many replies are still to be read.
    awaited: usize,
    /// When to log in again, if the session ends.
    renew_at: Option<Instant>,
    versions: Vec<(i16, RangeInclusive<i16>)>,
}

/// A request that was sent, and whose reply is still to be read.
#[derive(Debug)]
#[must_use = "replies must be read, in the order of their requests"]
pub struct Pending<R> {
    correlation_id: i32,
    version: i16,
    request: PhantomData<R>,
}

impl Connection {
    /// Learns the broker's versions.
    pub(super) fn new(address: &str, stream: BlockingStream, dialer: Dialer) -> Result<Self, Error> {
        let mut connection = Self {
            address: address.to_owned(),
            stream,
            dialer,
            next_correlation_id: FIRST_CORRELATION_ID,
            awaited: 0,
            renew_at: None,
            versions: Vec::new(),
        };
        // Every broker answers version 0.
        let pending = connection.send_at(0, &ApiVersionsRequest::default())?;
        let reply = connection.receive(pending)?;
        if let Some(error) = ResponseError::try_from_code(reply.error_code) {
            return Err(connection.failure(format!("ApiVersions was refused with {error}")));
        }
        connection.versions =
            reply.api_keys.iter().map(|api| (api.api_key, api.min_version..=api.max_version)).collect();
        Ok(connection)
    }

    /// Does nothing without SASL.
    pub(super) fn log_in(&mut self) -> Result<(), Error> {
        let Some(settings) = &self.dialer.security.login else { return Ok(()) };
        let mut timed = Timed::new(&self.stream, self.dialer.timeout);
        let session = login::log_in_blocking(&mut timed, settings, self.dialer.client_id)
            .map_err(|error| Error { step: Step::Login, ..self.broken(&error) })?;
        self.renew_at = session.and_then(login::renewal_time);
        Ok(())
    }

    /// Whether the next request logs in again first. That has to wait until no reply is outstanding.
    pub fn is_renewal_due(&self) -> bool {
        self.renew_at.is_some_and(|renew_at| renew_at <= Instant::now())
    }

    /// The address as it was given.
    pub fn address(&self) -> &str {
        &self.address
    }

    /// The versions of an API that the broker advertises.
    pub fn versions(&self, api_key: i16) -> Option<RangeInclusive<i16>> {
        self.versions.iter().find(|(key, _)| *key == api_key).map(|(_, versions)| versions.clone())
    }

    /// Calls at the newest version that both sides know.
    pub fn call<R: Request>(&mut self, request: &R) -> Result<R::Response, Error> {
        self.call_within(R::VERSIONS.min..=R::VERSIONS.max, request)
    }

    /// Calls at the newest of `versions` that the broker knows, for a request whose shape depends on its version.
    pub fn call_within<R: Request>(
        &mut self,
        versions: RangeInclusive<i16>,
        request: &R,
    ) -> Result<R::Response, Error> {
        let pending = self.send(versions, request)?;
        self.receive(pending)
    }

    /// Sends without waiting for the reply, so that several requests can be in flight.
    pub fn send<R: Request>(&mut self, versions: RangeInclusive<i16>, request: &R) -> Result<Pending<R>, Error> {
        let shared = |theirs: RangeInclusive<i16>| versions.clone().rev().find(|version| theirs.contains(version));
        match self.versions(R::KEY).and_then(shared) {
            Some(version) => self.send_at(version, request),
            None => Err(self.failure(format!("it does not serve API key {} at a version in {versions:?}", R::KEY))),
        }
    }

    /// Reads the reply to the oldest request in flight.
    pub fn receive<R: Request>(&mut self, pending: Pending<R>) -> Result<R::Response, Error> {
        let mut reply = self.read_reply(pending.correlation_id)?;
        if R::Response::header_version(pending.version) >= 1 {
            // The count of the header's tagged fields, of which Apache defines none.
            if reply.first() != Some(&0) {
                return Err(self.failure("the reply's header has unknown fields"));
            }
            reply = reply.slice(1..);
        }
        protocol::decode_reply::<R>(reply, pending.version, REPLY_ELEMENTS_MAX).map_err(|fault| match fault {
            Malformed::TooManyElements { .. } => {
                self.failure(format!("its reply has more than {REPLY_ELEMENTS_MAX} list elements"))
            }
            Malformed::CountBeyondEnd { count, left_bytes } => {
                self.failure(format!("its reply counts {count} list elements in {left_bytes} bytes"))
            }
            Malformed::Undecodable(cause) => self.failure(format!("its reply does not decode: {cause}")),
            _ => self.failure("its reply is malformed"),
        })
    }

    /// Calls an API of Ringway's own, whether or not it is advertised.
    ///
    /// `body` follows the client id, and the answer is what follows the correlation id: neither header has tagged fields.
    pub fn call_raw(&mut self, api_key: i16, version: i16, body: &[u8]) -> Result<Bytes, Error> {
        let (correlation_id, mut frame) = self.start_frame(api_key, version, 1);
        frame.put_slice(body);
        self.write_frame(frame)?;
        self.read_reply(correlation_id)
    }

    fn send_at<R: Request>(&mut self, version: i16, request: &R) -> Result<Pending<R>, Error> {
        let (correlation_id, mut frame) = self.start_frame(R::KEY, version, R::header_version(version));
        request
            .encode(&mut frame, version)
            .map_err(|error| self.failure(format!("the request does not encode at version {version}: {error:#}")))?;
        self.write_frame(frame)?;
        Ok(Pending { correlation_id, version, request: PhantomData })
    }

    fn start_frame(&mut self, api_key: i16, version: i16, header_version: i16) -> (i32, Vec<u8>) {
        let correlation_id = self.next_correlation_id;
        self.next_correlation_id = correlation_id.wrapping_add(1);
        let mut frame = vec![0; SIZE_FIELD_BYTES];
        RequestHeader::default()
            .with_request_api_key(api_key)
            .with_request_api_version(version)
            .with_correlation_id(correlation_id)
            .with_client_id(Some(StrBytes::from_static_str(self.dialer.client_id)))
            .encode(&mut frame, header_version)
            .expect("a header with a short client id encodes");
        (correlation_id, frame)
    }

    fn write_frame(&mut self, mut frame: Vec<u8>) -> Result<(), Error> {
        let size_bytes =
            i32::try_from(frame.len() - SIZE_FIELD_BYTES).map_err(|_| self.failure("the request is over 2 GiB"))?;
        frame[..SIZE_FIELD_BYTES].copy_from_slice(&size_bytes.to_be_bytes());
        if self.awaited == 0 && self.is_renewal_due() {
            self.log_in()?;
        }
        self.awaited += 1;
        Timed::new(&self.stream, self.dialer.timeout).write_all(&frame).map_err(|error| self.broken(&error))
    }

    fn read_reply(&mut self, correlation_id: i32) -> Result<Bytes, Error> {
        self.awaited = self.awaited.saturating_sub(1);
        let mut reader = Timed::new(&self.stream, self.dialer.timeout);
        let mut word = [0; SIZE_FIELD_BYTES];
        reader.read_exact(&mut word).map_err(|error| self.broken(&error))?;
        let size_bytes = u32::from_be_bytes(word) as usize;
        if !(SIZE_FIELD_BYTES..=REPLY_MAX_BYTES).contains(&size_bytes) {
            return Err(self.failure(match word {
                [b'H', b'T', b'T', b'P'] => "it answers in HTTP".to_owned(),
                [0x15 | 0x16, 3, ..] => return Err(Error::new(&self.address, Step::Tls, "it answers in TLS")),
                _ => format!("its answer starts with \"{}\", which is no Kafka reply", word.escape_ascii()),
            }));
        }
        reader.read_exact(&mut word).map_err(|error| self.broken(&error))?;
        if i32::from_be_bytes(word) != correlation_id {
            return Err(self.failure("its answer is not a Kafka reply to the request"));
        }
        let mut reply = vec![0; size_bytes - SIZE_FIELD_BYTES];
        reader.read_exact(&mut reply).map_err(|error| self.broken(&error))?;
        Ok(reply.into())
    }

    fn failure(&self, cause: impl std::fmt::Display) -> Error {
        Error::new(&self.address, Step::Protocol, cause)
    }

    fn broken(&self, error: &io::Error) -> Error {
        use io::ErrorKind::{BrokenPipe, ConnectionReset, TimedOut, UnexpectedEof, WouldBlock};
        match error.kind() {
            // In TLS 1.3, a client learns that its certificate is refused only after its handshake.
            _ if Failure::of(error).is_some() => Error::new(&self.address, Step::Tls, error),
            TimedOut | WouldBlock => self.failure(format!("{SILENT} {:?}", self.dialer.timeout)),
            UnexpectedEof | ConnectionReset | BrokenPipe => self.failure(HUNG_UP),
            _ => self.failure(error),
        }
    }
}
