//! Frames, and blocking calls and retries for the steps that are not timed request by request.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::time::{Duration, Instant};

use kafka_protocol::ResponseError;
use kafka_protocol::messages::{RequestHeader, ResponseHeader};
use kafka_protocol::protocol::{Decodable, Encodable, HeaderVersion, Request, StrBytes};

use crate::{Error, Result};

/// The longest wait for a broker to do anything.
pub const PATIENCE: Duration = Duration::from_millis(PATIENCE_MS as u64);
pub const PATIENCE_MS: i32 = 300_000;
pub const SIZE_BYTES: usize = 4;
const SHORTEST_PAUSE: Duration = Duration::from_micros(200);
const MAX_REPLY_BYTES: usize = 16 << 20;

/// A request, with the one version at which this client sends it.
pub trait Call: Request {
    const VERSION: i16;
}

pub fn resolve(host: &str, port: i32) -> Result<SocketAddr> {
    Ok((host, u16::try_from(port)?).to_socket_addrs()?.next().ok_or_else(|| format!("{host} has no address"))?)
}

pub fn connect(broker: SocketAddr) -> Result<TcpStream> {
    let socket = TcpStream::connect(broker).map_err(|error| format!("cannot connect to {broker}: {error}"))?;
    socket.set_nodelay(true)?;
    socket.set_read_timeout(Some(PATIENCE))?;
    socket.set_write_timeout(Some(PATIENCE))?;
    Ok(socket)
}

/// The request as it goes on the wire, size first.
pub fn frame<R: Call>(request: &R) -> Result<Vec<u8>> {
    let mut frame = vec![0; SIZE_BYTES];
    RequestHeader::default()
        .with_request_api_key(R::KEY)
        .with_request_api_version(R::VERSION)
        .with_client_id(Some(StrBytes::from_static_str("flood")))
        .encode(&mut frame, R::header_version(R::VERSION))?;
    request.encode(&mut frame, R::VERSION)?;
    let size = u32::try_from(frame.len() - SIZE_BYTES)?;
    frame[..SIZE_BYTES].copy_from_slice(&size.to_be_bytes());
    Ok(frame)
}

/// Decodes a reply that comes without its size.
pub fn decode<R: Call>(mut reply: &[u8]) -> Result<R::Response> {
    ResponseHeader::decode(&mut reply, R::Response::header_version(R::VERSION))?;
    Ok(R::Response::decode(&mut reply, R::VERSION)?)
}

pub fn call<R: Call>(mut socket: &TcpStream, request: &R) -> Result<R::Response> {
    socket.write_all(&frame(request)?)?;
    receive::<R>(socket)
}

pub fn receive<R: Call>(mut socket: &TcpStream) -> Result<R::Response> {
    let mut size = [0; SIZE_BYTES];
    socket.read_exact(&mut size)?;
    let size = u32::from_be_bytes(size) as usize;
    if size > MAX_REPLY_BYTES {
        return Err(format!("a reply of {size} bytes is over the limit of {MAX_REPLY_BYTES}").into());
    }
    let mut reply = vec![0; size];
    socket.read_exact(&mut reply)?;
    decode::<R>(&reply)
}

pub fn check(request_name: &str, error_code: i16) -> Result<()> {
    match ResponseError::try_from_code(error_code) {
        None => Ok(()),
        Some(error) => Err(format!("{request_name} failed with error {error_code}, {error}").into()),
    }
}

/// Pauses for a hundredth of the time waited so far. That adds at most 1% to a measured time, and
/// takes little CPU from a broker that is slow to start.
pub struct Retries {
    started: Instant,
}

impl Retries {
    pub fn start() -> Self {
        Self { started: Instant::now() }
    }

    pub fn pause(&self, cause: Error) -> Result<()> {
        let waited = self.started.elapsed();
        if waited > PATIENCE {
            return Err(format!("gave up after {PATIENCE:?}: {cause}").into());
        }
        std::thread::sleep((waited / 100).max(SHORTEST_PAUSE));
        Ok(())
    }

    /// Pauses after an error that may pass, and fails on any other.
    pub fn succeeded(&self, request_name: &str, error_code: i16) -> Result<bool> {
        let may_pass = ResponseError::try_from_code(error_code)
            .is_some_and(|error| error.is_retriable() || error == ResponseError::ConcurrentTransactions);
        match check(request_name, error_code) {
            Err(cause) if may_pass => self.pause(cause).map(|()| false),
            result => result.map(|()| true),
        }
    }
}
