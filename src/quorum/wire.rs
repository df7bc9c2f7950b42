//! Messages as bytes on a connection.
//!
//! ```text
//! each direction:  "RINGPEER"  version: u32  frame...
//! or the answer:   "RINGDENY"  size: u16  why, in UTF-8
//! frame:           size: u32  CRC-32C of the payload: u32  payload, a message in postcard
//! ```
//!
//! Numbers are big-endian. TLS and the login come first, as on any other listener.

use std::io::{self, Read};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::Message;
use crate::checksum::crc32c;
use crate::transport::Failure;

const MAGIC: [u8; 8] = *b"RINGPEER";
const DENIAL: [u8; 8] = *b"RINGDENY";
const VERSION: u32 = 1;
const HEADER_BYTES: usize = 8;
const DENIAL_MAX_BYTES: u16 = 1024;

/// Holds a snapshot of the largest image that the controller's limits allow.
pub const FRAME_MAX_BYTES: usize = 128 << 20;
/// A frame up to this size is not counted: the queue of events bounds their number. A greeting is one.
pub const SMALL_FRAME_BYTES: usize = 16 << 10;
/// The most that the larger frames of all connections may take until they are handled.
const LARGE_FRAMES_MAX_BYTES: usize = 256 << 20;

#[derive(Debug, thiserror::Error)]
pub enum WireError {
    /// It hung up or fell silent, which is no fault of form.
    #[error("the connection ended")]
    Ended(io::Error),
    #[error(
        "it hung up without a greeting; give the listener one protocol in all nodes' listener.security.protocol.map"
    )]
    HungUp,
    /// TLS, the login or the authorizer said no.
    #[error("{0}")]
    Barred(String),
    #[error("it refuses this node: {}", .0.escape_debug())]
    Denied(String),
    #[error("the listener already has {0} connections of nodes")]
    Full(usize),
    #[error("it does not speak Ringway's controller protocol; clients and tools connect to a broker's listener")]
    Stranger,
    #[error("it speaks version {0} of the controller protocol, and this build speaks only {VERSION}")]
    Version(u32),
    #[error("its message of {size_bytes} bytes is larger than the limit of {limit_bytes}")]
    TooLarge { size_bytes: usize, limit_bytes: usize },
    #[error("other large messages already take the {LARGE_FRAMES_MAX_BYTES} bytes that are set aside for them")]
    Crowded,
    #[error("its message fails its checksum or cannot be decoded")]
    Garbled,
}

impl From<io::Error> for WireError {
    fn from(error: io::Error) -> Self {
        match Failure::of(&error) {
            Some(Failure::NoAnswer) => Self::HungUp,
            Some(Failure::PlaintextClient) => {
                Self::Barred("plaintext client on TLS listener; see its listener.security.protocol.map".into())
            }
            Some(Failure::TooSlow(_)) | None => Self::Ended(error),
            Some(failure) => Self::Barred(failure.to_string()),
        }
    }
}

impl WireError {
    /// What this means to the end that dialled, if the other has yet to greet it.
    pub fn before_greeting(self) -> Self {
        use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
        match self {
            Self::Ended(error) if matches!(error.kind(), BrokenPipe | ConnectionReset | UnexpectedEof) => Self::HungUp,
            other => other,
        }
    }
}

/// Counts bytes for as long as it lives.
pub struct Share {
    total_bytes: Arc<AtomicUsize>,
    size_bytes: usize,
}

impl Share {
    /// Gives `None` if the total would pass the limit.
    pub fn take(total_bytes: &Arc<AtomicUsize>, size_bytes: usize, limit_bytes: usize) -> Option<Self> {
        let before = total_bytes.fetch_add(size_bytes, Ordering::Relaxed);
        Some(Self { total_bytes: total_bytes.clone(), size_bytes }).filter(|_| before + size_bytes <= limit_bytes)
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.total_bytes.fetch_sub(self.size_bytes, Ordering::Relaxed);
    }
}

pub fn preamble() -> Vec<u8> {
    [MAGIC.as_slice(), &VERSION.to_be_bytes()].concat()
}

/// Takes the place of the preamble.
pub fn denial(reason: &str) -> Vec<u8> {
    let reason = &reason.as_bytes()[..reason.len().min(DENIAL_MAX_BYTES.into())];
    [DENIAL.as_slice(), &(reason.len() as u16).to_be_bytes(), reason].concat()
}

pub fn read_preamble(reader: &mut impl Read) -> Result<(), WireError> {
    match read_array(reader)? {
        MAGIC => {}
        DENIAL => {
            let mut reason = vec![0; u16::from_be_bytes(read_array(reader)?).min(DENIAL_MAX_BYTES).into()];
            reader.read_exact(&mut reason)?;
            return Err(WireError::Denied(String::from_utf8_lossy(&reason).into_owned()));
        }
        _ => return Err(WireError::Stranger),
    }
    match u32::from_be_bytes(read_array(reader)?) {
        VERSION => Ok(()),
        other => Err(WireError::Version(other)),
    }
}

pub fn encode_frame(message: &Message) -> Result<Vec<u8>, WireError> {
    let mut frame = postcard::to_extend(message, vec![0; HEADER_BYTES]).expect("every message has a postcard form");
    let (header, payload) = frame.split_at_mut(HEADER_BYTES);
    if payload.len() > FRAME_MAX_BYTES {
        return Err(WireError::TooLarge { size_bytes: payload.len(), limit_bytes: FRAME_MAX_BYTES });
    }
    header[..4].copy_from_slice(&(payload.len() as u32).to_be_bytes());
    header[4..].copy_from_slice(&crc32c(payload).to_be_bytes());
    Ok(frame)
}

/// A large frame is counted in `large_bytes` until its share is dropped.
pub fn read_frame(
    reader: &mut impl Read,
    limit_bytes: usize,
    large_bytes: &Arc<AtomicUsize>,
) -> Result<(Message, Share), WireError> {
    let size_bytes = u32::from_be_bytes(read_array(reader)?) as usize;
    let checksum = u32::from_be_bytes(read_array(reader)?);
    if size_bytes > limit_bytes {
        return Err(WireError::TooLarge { size_bytes, limit_bytes });
    }
    let share = match size_bytes {
        ..=SMALL_FRAME_BYTES => Share::take(large_bytes, 0, usize::MAX),
        _ => Share::take(large_bytes, size_bytes, LARGE_FRAMES_MAX_BYTES),
    };
    let share = share.ok_or(WireError::Crowded)?;
    let mut payload = vec![0; size_bytes];
    reader.read_exact(&mut payload)?;
    match (crc32c(&payload) == checksum).then(|| postcard::take_from_bytes(&payload)) {
        Some(Ok((message, []))) => Ok((message, share)),
        _ => Err(WireError::Garbled),
    }
}

fn read_array<const N: usize>(reader: &mut impl Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    reader.read_exact(&mut bytes).map(|()| bytes)
}

#[cfg(test)]
mod tests {
    use uuid::Uuid;

    use super::*;
    use crate::quorum::{Body, Payload, Position, RaftId, RunId, Sender, Step};
    use crate::types::{DirectoryId, NodeId};

    fn append(records: Vec<u8>) -> Message {
        let (directory, run) =
            (DirectoryId(Uuid::from_bytes(*b"directory-of-one")), RunId(Uuid::from_bytes(*b"this-incarnation")));
        let sender =
            Sender { node: NodeId(1), directory, run, address: None, cluster_id: Some("c".into()), founding: None };
        let entries = vec![(4, Payload::Records(records.into()))];
        let step = Step::Append { after: Position { index: 2, term: 3 }, entries, commit: 1 };
        Message { sender, body: Body::Raft { to: RaftId(9), term: 5, step } }
    }

    fn read(mut bytes: &[u8]) -> Result<Message, WireError> {
        read_frame(&mut bytes, SMALL_FRAME_BYTES, &Arc::default()).map(|(message, _)| message)
    }

    /// If this fails, nodes of two releases no longer understand each other: add a variant instead.
    #[test]
    fn the_form_of_a_message_is_frozen() {
        let frame = encode_frame(&append(b"r".into())).unwrap();
        let payload =
            b"\x02\x10directory-of-one\x10this-incarnation\0\x01\x01c\0\x05\x09\x05\0\x02\x03\x01\x04\0\x01r\x01";
        assert_eq!(&frame[HEADER_BYTES..], payload);
        assert_eq!(read(&frame).unwrap(), append(b"r".into()));
    }

    #[test]
    fn any_cut_or_changed_byte_is_refused() {
        let frame = encode_frame(&append(b"r".into())).unwrap();
        for position in 0..frame.len() {
            let mut changed = frame.clone();
            changed[position] ^= 0x41;
            assert!(read(&changed).is_err() && read(&frame[..position]).is_err(), "byte {position}");
        }
    }

    #[test]
    fn random_payloads_with_a_right_checksum_do_not_panic() {
        let mut random = fastrand::Rng::with_seed(1);
        let start = encode_frame(&append(Vec::new())).unwrap()[HEADER_BYTES..][..40].to_vec();
        for _ in 0..20_000 {
            let noise = (0..random.usize(..40)).map(|_| if random.u8(..8) == 0 { 0xff } else { random.u8(..16) });
            let payload: Vec<u8> = start.iter().copied().chain(noise).collect();
            let header = [payload.len() as u32, crc32c(&payload)].map(u32::to_be_bytes).concat();
            let _ = read(&[header, payload].concat());
        }
    }

    #[test]
    fn large_frames_share_one_allowance() {
        let frame = encode_frame(&append(vec![0; SMALL_FRAME_BYTES])).unwrap();
        let taken = Arc::new(AtomicUsize::new(LARGE_FRAMES_MAX_BYTES - frame.len()));
        let read = || read_frame(&mut &frame[..], FRAME_MAX_BYTES, &taken);
        let first = read().unwrap();
        assert!(matches!(read(), Err(WireError::Crowded)));
        drop(first);
        assert!(read().is_ok());
    }
}
