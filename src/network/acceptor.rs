//! Binds the listeners, and hands each new connection to the shard that has fewest.
//!
//! Each listener has a plain thread. A ring that waited on it would keep the port open for some time after
//! `kill -9`, since the kernel takes rings down later: a prompt restart would fail, and peers would not be refused.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::time::Duration;
use std::{io, thread};

use socket2::{Domain, SockRef, Type};

use super::limits::Limits;
use super::{Census, Network, watchdog};
use crate::config::{BrokerConfig, Listener};
use crate::runtime::{self, lanes::Lanes};
use crate::shard::Shard;

/// The pause after a failed accept, and between looks at a full house.
const RETRY: Duration = Duration::from_millis(20);

#[derive(Debug, thiserror::Error)]
#[error("cannot listen on {name}://{host}:{port}: {cause}\n  try: {}", advice(.cause, *.port))]
pub struct BindError {
    name: String,
    host: String,
    port: u16,
    cause: io::Error,
}

fn advice(cause: &io::Error, port: u16) -> String {
    match cause.kind() {
        io::ErrorKind::AddrInUse => {
            format!("stop the program that has the port (`ss -ltnp sport = :{port}`), or set another in listeners")
        }
        io::ErrorKind::PermissionDenied => "a port above 1023 in listeners".into(),
        _ => "an address of this machine in listeners; the address for clients goes in advertised.listeners".into(),
    }
}

/// Binds `listener`, failing if another program has the port.
pub fn bind(listener: &Listener, config: &BrokerConfig) -> Result<TcpListener, BindError> {
    let Listener { name, host, port, .. } = listener;
    let bound = on_host(host, *port, |address| listen(address, config));
    bound.map_err(|cause| BindError { name: name.clone(), host: host.clone(), port: *port, cause })
}

/// Binds a port to which the `socket.*` settings do not apply.
pub fn bind_plain(host: &str, port: u16, backlog: i32) -> io::Result<TcpListener> {
    on_host(host, port, |address| {
        let socket = open(address)?;
        socket.bind(&address.into())?;
        socket.listen(backlog).map(|()| socket.into())
    })
}

fn on_host(host: &str, port: u16, listen: impl Fn(SocketAddr) -> io::Result<TcpListener>) -> io::Result<TcpListener> {
    match host {
        // As on the JVM, a wildcard covers both families where the machine has IPv6.
        "" | "0.0.0.0" => {
            listen((Ipv6Addr::UNSPECIFIED, port).into()).or_else(|_| listen((Ipv4Addr::UNSPECIFIED, port).into()))
        }
        host => resolve(host, port).and_then(listen),
    }
}

/// Prefers IPv4, as Java clients do.
fn resolve(host: &str, port: u16) -> io::Result<SocketAddr> {
    (host, port).to_socket_addrs()?.min_by_key(SocketAddr::is_ipv6).ok_or(io::ErrorKind::AddrNotAvailable.into())
}

fn open(address: SocketAddr) -> io::Result<socket2::Socket> {
    let socket = socket2::Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    Ok(socket)
}

fn listen(address: SocketAddr, config: &BrokerConfig) -> io::Result<TcpListener> {
    let socket = open(address)?;
    // Connections inherit these, and the receive buffer must be known before the handshake picks a window scale.
    if let Some(size_bytes) = config.socket_receive_buffer_bytes {
        socket.set_recv_buffer_size(size_bytes)?;
    }
    if let Some(size_bytes) = config.socket_send_buffer_bytes {
        socket.set_send_buffer_size(size_bytes)?;
    }
    socket.bind(&address.into())?;
    socket.listen(config.socket_listen_backlog_size)?;
    Ok(socket.into())
}

/// Accepts connections from now on.
pub fn accept(
    lanes: &'static Lanes,
    socket: TcpListener,
    listener: &'static Listener,
    census: &'static Census,
) -> io::Result<()> {
    let run = move || {
        let network = Network::current();
        let mut limits = Limits::new(&census.node.newest_image(), listener);
        for accepted in socket.incoming() {
            limits.follow(&census.node.newest_image(), listener);
            let pause_ms = census.pause_ms(listener, &limits, runtime::now().monotonic_ms);
            if pause_ms > 0 {
                network.complain(format_args!("new connections wait: they exceed max.connection.creation.rate"));
                thread::sleep(Duration::from_millis(pause_ms));
            }
            // Like Apache, make a client wait for a place rather than turn it away.
            while let Some(limit) = census.exhausted_limit(listener, &limits) {
                network.complain(format_args!("new connections wait: {limit}"));
                thread::sleep(RETRY);
                limits.follow(&census.node.newest_image(), listener);
            }
            match accepted {
                Ok(stream) => hand_over(lanes, stream, listener, census, &limits),
                Err(error) => {
                    network.complain(format_args!("cannot accept a connection on {}: {error}", listener.name));
                    thread::sleep(RETRY);
                }
            }
        }
    };
    thread::Builder::new().name("acceptor".into()).spawn(run).map(drop)
}

fn hand_over(lanes: &Lanes, stream: TcpStream, listener: &'static Listener, census: &'static Census, limits: &Limits) {
    // This fails only if the client has already left.
    let Ok(peer) = prepare(&stream) else { return };
    let rated = census.check_rate(peer.ip(), limits, runtime::now().monotonic_ms);
    match (census.admit(listener, peer.ip(), limits), rated) {
        (Ok(seat), Ok(())) => lanes.send(seat.shard, move || {
            runtime::spawn(watchdog::serve(Shard::current(), stream, peer, listener, seat)).detach();
        }),
        (Ok(seat), Err(delay_ms)) => {
            let cause = "that address is over its connection_creation_rate";
            Network::current().complain(format_args!("closed the connection from {peer}: {cause}"));
            // Holding it first slows a client that would connect again at once.
            lanes.send(seat.shard, move || {
                runtime::run_now(async move {
                    runtime::sleep(Duration::from_millis(delay_ms)).await;
                    drop((stream, seat));
                });
            });
        }
        (Err(limit), _) => Network::current().complain(format_args!(
            "closed the connection from {peer}: that address has the {limit} that max.connections.per.ip allows"
        )),
    }
}

fn prepare(stream: &TcpStream) -> io::Result<SocketAddr> {
    stream.set_nonblocking(true)?;
    stream.set_nodelay(true)?;
    SockRef::from(stream).set_keepalive(true)?;
    let peer = stream.peer_addr()?;
    Ok(SocketAddr::new(peer.ip().to_canonical(), peer.port()))
}
