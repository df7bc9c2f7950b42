//! One TLS connection, without I/O: records in, plaintext out, and the reverse.
//!
//! The caller lends the large buffers. Between calls a session holds only what is left over, so an idle one holds none.

use std::io;

use bytes::{Buf, BytesMut};
use rustls::client::UnbufferedClientConnection;
use rustls::server::UnbufferedServerConnection;
use rustls::unbuffered::{ConnectionState, EncodeError, EncodeTlsData, UnbufferedStatus};

use super::Failure;

/// The most plaintext in a record, with the most that a suite adds to it.
pub const RECORD_BYTES: usize = (16 << 10) + OVERHEAD_BYTES;
const OVERHEAD_BYTES: usize = 29;
/// The most that may wait for the rest of a handshake message. Java allows half of this.
pub const INCOMING_MAX_BYTES: usize = 64 << 10;
/// The most of TLS's own messages that may wait for an end that does not read.
const OUTGOING_MAX_BYTES: usize = 1 << 20;
const HANDSHAKE_RECORD: u8 = 0x16;

/// Room for the records of so much plaintext, and for a key update among them.
pub const fn sealed_bytes(plain_bytes: usize) -> usize {
    plain_bytes + (plain_bytes / (16 << 10) + 8) * OVERHEAD_BYTES
}

pub enum Side {
    Server(UnbufferedServerConnection),
    Client(UnbufferedClientConnection),
}

pub struct Session {
    side: Side,
    /// Received, but not yet a whole record or handshake message.
    pub incoming: Vec<u8>,
    /// Decrypted, but not yet taken.
    plain: BytesMut,
    /// To be sent before anything else.
    pub outgoing: Vec<u8>,
    /// Whether the other end has said that it will send no more.
    pub is_closed: bool,
    has_heard: bool,
    /// After an error rustls must not be asked to go on.
    has_failed: bool,
}

/// What to do once no more records can be opened.
enum Then<'a> {
    Rest,
    Seal { plain: &'a [u8], records: &'a mut [u8] },
    Close { records: &'a mut [u8] },
}

enum Step {
    Again,
    PeerClosed,
    /// With the size of what was sealed, if anything was.
    Done(Option<usize>),
}

impl Session {
    pub fn new(side: Side) -> Self {
        let (incoming, plain, outgoing) = Default::default();
        Self { side, incoming, plain, outgoing, is_closed: false, has_heard: false, has_failed: false }
    }

    fn common(&self) -> &rustls::CommonState {
        match &self.side {
            Side::Server(connection) => connection,
            Side::Client(connection) => connection,
        }
    }

    pub fn is_handshaking(&self) -> bool {
        self.common().is_handshaking()
    }

    pub fn peer_certificate(&self) -> Option<&[u8]> {
        Some(self.common().peer_certificates()?.first()?)
    }

    /// What to report when the socket ends during the handshake.
    pub fn hung_up(&self) -> io::Error {
        match self.side {
            Side::Client(_) if !self.has_heard => Failure::NoAnswer.into(),
            _ => io::ErrorKind::UnexpectedEof.into(),
        }
    }

    /// What was received and not yet taken, whether or not it is decrypted.
    pub fn unread_bytes(&self) -> usize {
        self.plain.len() + self.incoming.len()
    }

    pub fn has_plain(&self) -> bool {
        !self.plain.is_empty()
    }

    /// Gives `take` at most `limit_bytes` of what is already decrypted. Says how much that was.
    pub fn take_plain(&mut self, limit_bytes: usize, take: impl FnOnce(&[u8])) -> usize {
        let size_bytes = limit_bytes.min(self.plain.len());
        take(&self.plain[..size_bytes]);
        self.plain.advance(size_bytes);
        if self.plain.is_empty() {
            self.plain = BytesMut::new();
        }
        size_bytes
    }

    /// Opens the records in `incoming` and then `received`, and keeps their plaintext.
    pub fn receive(&mut self, received: &[u8]) -> io::Result<()> {
        let mut records = std::mem::take(&mut self.incoming);
        records.extend_from_slice(received);
        self.open(&mut records, 0, |_| {}).map(drop)
    }

    /// Opens `records`, which begin with what `incoming` held. `take` gets the first `limit_bytes` of plaintext,
    /// and the rest is kept. Says how much it got.
    pub fn open(&mut self, records: &mut [u8], limit_bytes: usize, take: impl FnMut(&[u8])) -> io::Result<usize> {
        if let Some(first) = records.first().filter(|_| !self.has_heard) {
            self.has_heard = true;
            if *first != HANDSHAKE_RECORD && matches!(self.side, Side::Server(_)) {
                return Err(Failure::PlaintextClient.into());
            }
        }
        self.run(records, limit_bytes, take, Then::Rest).map(|(taken_bytes, _)| taken_bytes)
    }

    /// Encrypts `plain` into `records`, which has [`sealed_bytes`] of room, and gives their size.
    /// They must be sent after `outgoing`.
    pub fn seal(&mut self, plain: &[u8], records: &mut [u8]) -> io::Result<usize> {
        self.finish_with(Then::Seal { plain, records })
    }

    /// Likewise, for the record that says that nothing more will be sent.
    pub fn seal_close(&mut self, records: &mut [u8]) -> io::Result<usize> {
        self.finish_with(Then::Close { records })
    }

    fn finish_with(&mut self, then: Then<'_>) -> io::Result<usize> {
        let mut incoming = std::mem::take(&mut self.incoming);
        let (_, sealed_bytes) = self.run(&mut incoming, 0, |_| {}, then)?;
        sealed_bytes.ok_or(io::ErrorKind::BrokenPipe.into())
    }

    fn run(
        &mut self,
        mut records: &mut [u8],
        limit_bytes: usize,
        mut take: impl FnMut(&[u8]),
        mut then: Then<'_>,
    ) -> io::Result<(usize, Option<usize>)> {
        if std::mem::replace(&mut self.has_failed, true) {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        let mut taken_bytes = 0;
        let mut deliver = |payload: &[u8]| {
            let (now, later) = payload.split_at(payload.len().min(limit_bytes - taken_bytes));
            if !now.is_empty() {
                take(now);
            }
            taken_bytes += now.len();
            self.plain.extend_from_slice(later);
        };
        let sealed_bytes = loop {
            let (used_bytes, step) = self.side.step(records, &mut deliver, &mut self.outgoing, &mut then);
            records = &mut records[used_bytes..];
            match step {
                Ok(Step::Again) => {}
                Ok(Step::PeerClosed) => self.is_closed = true,
                Ok(Step::Done(sealed_bytes)) => break sealed_bytes,
                Err(error) => {
                    // rustls gives out what it has queued, the alert among it, before it reads on.
                    while self.side.wants_write() {
                        drop(self.side.step(&mut [], &mut |_| {}, &mut self.outgoing, &mut Then::Rest));
                    }
                    return Err(error);
                }
            }
        };
        if records.len() > INCOMING_MAX_BYTES || self.outgoing.len() > OUTGOING_MAX_BYTES {
            return Err(Failure::TooLarge(INCOMING_MAX_BYTES).into());
        }
        (self.incoming, self.has_failed) = (records.to_vec(), false);
        Ok((taken_bytes, sealed_bytes))
    }
}

impl Side {
    fn wants_write(&self) -> bool {
        match self {
            Self::Server(connection) => connection.wants_write(),
            Self::Client(connection) => connection.wants_write(),
        }
    }

    /// Also says how much of `records` is finished with.
    fn step(
        &mut self,
        records: &mut [u8],
        deliver: &mut impl FnMut(&[u8]),
        outgoing: &mut Vec<u8>,
        then: &mut Then<'_>,
    ) -> (usize, io::Result<Step>) {
        match self {
            Self::Server(connection) => act(connection.process_tls_records(records), deliver, outgoing, then),
            Self::Client(connection) => act(connection.process_tls_records(records), deliver, outgoing, then),
        }
    }
}

fn act<Data>(
    UnbufferedStatus { mut discard, state }: UnbufferedStatus<'_, '_, Data>,
    deliver: &mut impl FnMut(&[u8]),
    outgoing: &mut Vec<u8>,
    then: &mut Then<'_>,
) -> (usize, io::Result<Step>) {
    let act_on = || {
        match state.map_err(Failure::from)? {
            ConnectionState::ReadTraffic(mut traffic) => {
                while let Some(record) = traffic.next_record().transpose().map_err(Failure::from)? {
                    discard += record.discard;
                    deliver(record.payload);
                }
            }
            ConnectionState::EncodeTlsData(message) => queue(message, outgoing)?,
            ConnectionState::TransmitTlsData(queued) => queued.done(),
            ConnectionState::PeerClosed => return Ok(Step::PeerClosed),
            ConnectionState::WriteTraffic(mut traffic) => {
                let sealed = match then {
                    Then::Rest => None,
                    Then::Seal { plain, records } => Some(traffic.encrypt(plain, records)),
                    Then::Close { records } => Some(traffic.queue_close_notify(records)),
                };
                return sealed.transpose().map(Step::Done).map_err(io::Error::other);
            }
            _ => return Ok(Step::Done(None)),
        }
        Ok(Step::Again)
    };
    let step = act_on();
    (discard, step)
}

fn queue<Data>(mut message: EncodeTlsData<'_, Data>, outgoing: &mut Vec<u8>) -> io::Result<()> {
    let start = outgoing.len();
    if let Err(EncodeError::InsufficientSize(needed)) = message.encode(&mut []) {
        outgoing.resize(start + needed.required_size, 0);
        message.encode(&mut outgoing[start..]).map_err(io::Error::other)?;
    }
    Ok(())
}
