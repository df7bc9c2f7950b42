//! One connection to another broker, which carries one request at a time.

use std::cell::Cell;
use std::future::{pending, poll_fn};
use std::io;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use bytes::{Buf, BufMut, Bytes, BytesMut};
use futures_lite::FutureExt;
use kafka_protocol::messages::{ApiVersionsRequest, RequestHeader};
use kafka_protocol::protocol::{Encodable, HeaderVersion, Request, StrBytes};
use socket2::{Domain, Type};

use super::{CLIENT_ID_PREFIX, PeerError, Reader};
use crate::config::BrokerConfig;
use crate::metadata::Endpoint;
use crate::runtime::{self, Budget, Permit, Pool, Socket};
use crate::transport::{Stream, listeners, login};

const SIZE_BYTES: usize = 4;
/// One read takes a reply's size and this much of what follows, which is all of a reply without records.
const FIRST_READ_BYTES: usize = 2 << 10;
/// Room for the fields around the records of the largest reply.
const FIELDS_MAX_BYTES: usize = 8 << 20;
/// While others wait for memory, a reply that holds some may stand still for this long.
const STALL_MAX: Duration = Duration::from_millis(500);

static RESOLVERS: LazyLock<Pool> = LazyLock::new(|| Pool::new("resolver", 8));

/// Only the shard that opened it may use it.
pub struct Connection {
    stream: Stream,
    config: &'static BrokerConfig,
    memory: &'static Budget,
    client_id: StrBytes,
    /// That of the last request.
    correlation_id: i32,
    /// That of a nudge whose reply is still to be skipped.
    nudge_id: Option<i32>,
    /// When to log in again, if the session ends.
    renew_at: Option<Instant>,
    /// Read but not yet taken. It starts with a size.
    buffered: BytesMut,
}

impl Connection {
    /// Connects to the first of the endpoint's addresses that answers. Replies count against `memory`.
    pub async fn open(
        endpoint: &Endpoint,
        config: &'static BrokerConfig,
        memory: &'static Budget,
    ) -> Result<Self, PeerError> {
        let limit = Duration::from_millis(config.replication.connection_setup_timeout_ms);
        let too_slow = || PeerError::TimedOut("socket.connection.setup.timeout.ms");
        let addresses = runtime::timeout(limit, resolve(&endpoint.host, endpoint.port)).await.ok_or_else(too_slow)?;
        let mut failure = io::Error::from(io::ErrorKind::AddrNotAvailable).into();
        for address in addresses.map_err(|error| PeerError::Resolve(endpoint.host.clone(), error))? {
            match runtime::timeout(limit, Self::greet(address, &endpoint.host, config, memory)).await {
                Some(Ok(connection)) => return Ok(connection),
                Some(Err(error)) => failure = error,
                None => failure = too_slow(),
            }
        }
        Err(failure)
    }

    /// The first request is a small one, because the peer learns from it whose memory the others may use.
    async fn greet(
        address: SocketAddr,
        host: &str,
        config: &'static BrokerConfig,
        memory: &'static Budget,
    ) -> Result<Self, PeerError> {
        let tls = listeners::current(&config.replication.listener);
        let mut connection = Self {
            stream: Stream::connect(begin_connecting(address, config)?, tls.as_deref(), host).await?,
            config,
            memory,
            client_id: format!("{CLIENT_ID_PREFIX}{}", config.node_id).into(),
            correlation_id: 0,
            nudge_id: None,
            renew_at: None,
            buffered: BytesMut::new(),
        };
        let greeted = async {
            connection.log_in().await?;
            connection.call(&ApiVersionsRequest::default(), 0, Duration::ZERO, pending()).await
        };
        match greeted.await {
            Ok(_) => Ok(connection),
            Err(PeerError::Closed) => Err(PeerError::HungUp),
            Err(error) => Err(error),
        }
    }

    /// Does nothing without SASL. No reply may be outstanding.
    async fn log_in(&mut self) -> Result<(), PeerError> {
        let Some(own) = &self.config.sasl.inter_broker else { return Ok(()) };
        let lifetime = login::log_in(&mut self.stream, own, &self.client_id).await.map_err(|error| {
            let listener = &self.config.replication.listener;
            match login::explain_refusal(&error, own, listener, "sasl.mechanism.inter.broker.protocol") {
                Some(refusal) => PeerError::Login(refusal),
                None if error.kind() == io::ErrorKind::UnexpectedEof => PeerError::Closed,
                None => error.into(),
            }
        })?;
        self.renew_at = lifetime.and_then(login::renewal_time);
        Ok(())
    }

    fn is_renewal_due(&self) -> bool {
        self.renew_at.is_some_and(|renew_at| renew_at <= Instant::now())
    }

    /// Sends `request`, and gives the body of its reply. The peer may hold it for `wait`, beside the socket's timeout.
    ///
    /// If `hurry` resolves before the reply begins, the peer is nudged with a second request, which ends that wait.
    pub async fn call<R: Request>(
        &mut self,
        request: &R,
        version: i16,
        wait: Duration,
        hurry: impl Future<Output = ()>,
    ) -> Result<Reader, PeerError> {
        let limit = wait + Duration::from_millis(self.config.replication.socket_timeout_ms);
        let exchange = async {
            if self.is_renewal_due() {
                self.skip_nudge().await?;
                self.log_in().await?;
            }
            let correlation_id = self.send(request, version).await?;
            self.skip_nudge().await?;
            let hurried = async {
                hurry.await;
                Ok(true)
            };
            // A nudge that came after the end of the session would close the connection.
            if async { self.peek_size().await.map(|_| false) }.or(hurried).await? && !self.is_renewal_due() {
                self.nudge_id = Some(self.send(&ApiVersionsRequest::default(), 0).await?);
            }
            let mut reply = self.receive(correlation_id).await?;
            if R::Response::header_version(version) >= 1 {
                reply.skip_tags()?;
            }
            Ok(reply)
        };
        runtime::timeout(limit, exchange).await.unwrap_or(Err(PeerError::TimedOut("replica.socket.timeout.ms")))
    }

    async fn skip_nudge(&mut self) -> Result<(), PeerError> {
        let Some(nudge_id) = self.nudge_id.take() else { return Ok(()) };
        self.receive(nudge_id).await.map(drop)
    }

    async fn send<R: Request>(&mut self, request: &R, version: i16) -> Result<i32, PeerError> {
        self.correlation_id = self.correlation_id.wrapping_add(1);
        let header = RequestHeader::default()
            .with_request_api_key(R::KEY)
            .with_request_api_version(version)
            .with_correlation_id(self.correlation_id)
            .with_client_id(Some(self.client_id.clone()));
        let mut frame = BytesMut::with_capacity(512);
        frame.put_i32(0);
        let encoded = header.encode(&mut frame, R::header_version(version));
        encoded.and_then(|()| request.encode(&mut frame, version)).expect("our own requests fit their versions");
        let size_bytes = (frame.len() - SIZE_BYTES) as u32;
        frame[..SIZE_BYTES].copy_from_slice(&size_bytes.to_be_bytes());
        self.stream.write_all(&frame).await?;
        Ok(self.correlation_id)
    }

    /// The size of the next reply. Cancelling this loses nothing.
    async fn peek_size(&mut self) -> Result<usize, PeerError> {
        loop {
            if let Some(size) = self.buffered.first_chunk() {
                return Ok(u32::from_be_bytes(*size) as usize);
            }
            self.buffered.reserve(FIRST_READ_BYTES);
            read(&mut self.stream, &mut self.buffered, FIRST_READ_BYTES).await?;
        }
    }

    async fn receive(&mut self, correlation_id: i32) -> Result<Reader, PeerError> {
        let size_bytes = self.peek_size().await?;
        // A batch may exceed the fetch size, but it once came in a request.
        let records_max_bytes = self.config.replication.fetch_response_max_bytes + self.config.socket_request_max_bytes;
        if size_bytes > records_max_bytes + FIELDS_MAX_BYTES {
            return Err(PeerError::Malformed("it is larger than socket.request.max.bytes allows"));
        }
        self.buffered.advance(SIZE_BYTES);
        let mut reply = Reader(if size_bytes <= self.buffered.len() {
            self.buffered.split_to(size_bytes).freeze()
        } else {
            self.receive_rest(size_bytes).await?
        });
        if reply.i32()? == correlation_id { Ok(reply) } else { Err(PeerError::Malformed("it answers another request")) }
    }

    async fn receive_rest(&mut self, size_bytes: usize) -> Result<Bytes, PeerError> {
        let permit = self.memory.reserve(size_bytes).await;
        let mut frame = BytesMut::with_capacity(size_bytes);
        frame.extend_from_slice(&self.buffered);
        self.buffered.clear();
        let (memory, has_moved) = (self.memory, Cell::new(false));
        let filled = async {
            while let missing_bytes @ 1.. = size_bytes - frame.len() {
                read(&mut self.stream, &mut frame, missing_bytes).await?;
                has_moved.set(true);
                runtime::yield_if_needed().await;
            }
            Ok(())
        };
        // All peers' replies share the memory, so one that froze in mid-reply would hold up the others.
        let stalled = async {
            loop {
                runtime::sleep(STALL_MAX).await;
                if !has_moved.take() && memory.is_short() {
                    return Err(PeerError::Stalled);
                }
            }
        };
        filled.or(stalled).await?;
        Ok(Permit::attach(permit, frame))
    }
}

async fn read(stream: &mut Stream, buffer: &mut BytesMut, limit_bytes: usize) -> Result<(), PeerError> {
    match poll_fn(|context| stream.poll_append(context, buffer, &[], limit_bytes)).await? {
        0 => Err(PeerError::Closed),
        _ => Ok(()),
    }
}

/// IPv4 comes first, as it does for listeners.
async fn resolve(host: &str, port: u16) -> io::Result<Vec<SocketAddr>> {
    if let Ok(address) = host.parse::<IpAddr>() {
        return Ok(vec![(address, port).into()]);
    }
    let name = (host.to_owned(), port);
    let mut addresses: Vec<_> = RESOLVERS.run(move || name.to_socket_addrs()).await?.collect();
    addresses.sort_by_key(SocketAddr::is_ipv6);
    Ok(addresses)
}

/// The first write waits for the handshake, and reports its failure.
fn begin_connecting(address: SocketAddr, config: &BrokerConfig) -> io::Result<Socket> {
    let socket = socket2::Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
    socket.set_tcp_nodelay(true)?;
    socket.set_keepalive(true)?;
    if let Some(size_bytes) = config.replication.socket_receive_buffer_bytes {
        socket.set_recv_buffer_size(size_bytes)?;
    }
    match socket.connect(&address.into()) {
        Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
        _ => Ok(Socket::new(socket.into())).inspect(Socket::resend_promptly),
    }
}
