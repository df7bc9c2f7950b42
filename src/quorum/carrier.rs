//! The threads that carry the controller listener's connections.
//!
//! Each connection has one that sets it up and then reads, and one that writes, so a slow or frozen peer holds up only
//! its own messages. The quorum's thread hears of an accepted one only once it has passed the gate and greeted.

use std::convert::Infallible;
use std::io::{self, BufReader, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::mpsc::{Receiver, SyncSender};
use std::thread;
use std::time::{Duration, Instant};

use super::driver::Event;
use super::gate::Gate;
use super::links::{Frame, Link, LinkEvent, LinkId, Side};
use super::lobby::{Lobby, Place};
use super::members::MEMBERS_MAX;
use super::wire::{self, FRAME_MAX_BYTES, SMALL_FRAME_BYTES, Share, WireError};
use crate::config::{Address, Listener};
use crate::transport::{BlockingStream, Timed};

/// How many connections a listener keeps open: two for each node while it renews its session, and some about to end.
const ACCEPTED_MAX: usize = 2 * MEMBERS_MAX + 64;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// For the TLS handshake, the login and the greeting together.
const SETUP_MAX: Duration = Duration::from_secs(10);
const ACCEPT_RETRY: Duration = Duration::from_millis(20);

pub(super) struct Carrier {
    pub gate: Gate,
    events: SyncSender<Event>,
    silence_max: Duration,
    last_id: AtomicU64,
    large_bytes: Arc<AtomicUsize>,
    accepted: Arc<AtomicUsize>,
}

impl Carrier {
    pub fn start(
        gate: Gate,
        listeners: Vec<(&'static Listener, TcpListener)>,
        silence_max: Duration,
        events: SyncSender<Event>,
    ) -> io::Result<Arc<Self>> {
        let (last_id, large_bytes, accepted) = Default::default();
        let carrier = Arc::new(Self { gate, events, silence_max, last_id, large_bytes, accepted });
        for (listener, socket) in listeners {
            let carrier = carrier.clone();
            spawn("quorum-accept", move || carrier.accept(listener, &socket))?;
        }
        Ok(carrier)
    }

    pub fn dial(self: &Arc<Self>, address: Address, frames: Receiver<Frame>) -> io::Result<LinkId> {
        let (carrier, id) = (self.clone(), self.next_id());
        let run = move || {
            let Err(end) = carrier.visit(id, &address, frames);
            carrier.tell(LinkEvent::Ended(id, end));
        };
        spawn("quorum-read", run).map(|()| id)
    }

    pub fn probe(self: &Arc<Self>, address: Address) -> io::Result<()> {
        let carrier = self.clone();
        spawn("quorum-probe", move || {
            let error = connect(&address).err();
            carrier.tell(LinkEvent::Probed(address, error));
        })
    }

    fn next_id(&self) -> LinkId {
        self.last_id.fetch_add(1, Ordering::Relaxed)
    }

    /// Says whether the quorum still runs.
    fn tell(&self, event: LinkEvent) -> bool {
        self.events.send(Event::Link(event)).is_ok()
    }

    fn setup_max(&self) -> Duration {
        SETUP_MAX.min(self.silence_max)
    }

    fn accept(self: Arc<Self>, listener: &'static Listener, socket: &TcpListener) {
        let lobby = Arc::new(Lobby::default());
        loop {
            let begun = socket.accept().and_then(|(socket, peer)| {
                let (carrier, place) = (self.clone(), lobby.enter(&socket, peer.ip())?);
                spawn("quorum-read", move || {
                    if let Err(fault) = carrier.host(listener, socket, peer, place) {
                        carrier.tell(LinkEvent::TurnedAway(peer.ip().to_canonical(), fault));
                    }
                })
            });
            if begun.is_err() {
                thread::sleep(ACCEPT_RETRY);
            }
        }
    }

    /// An error means that the connection never became a link.
    fn host(&self, listener: &Listener, socket: TcpStream, peer: SocketAddr, place: Place) -> Result<(), WireError> {
        let began = Instant::now();
        self.prepare(&socket)?;
        let (stream, certified) = self.gate.accept(listener, socket)?;
        let mut timed = Timed::new(&stream, self.setup_max().saturating_sub(began.elapsed()));
        let caller = self.gate.identify(listener, &mut timed, certified, peer.ip().to_canonical())?;

        let mut reader = BufReader::new(timed);
        let (version, objection) = (wire::read_preamble(&mut reader), self.gate.objection(&caller));
        if matches!(version, Ok(()) | Err(WireError::Version(_))) {
            reader.get_mut().write_all(&objection.as_deref().map_or_else(wire::preamble, wire::denial))?;
        }
        version.map_err(|fault| if matches!(fault, WireError::Denied(_)) { WireError::Stranger } else { fault })?;
        objection.map_or(Ok(()), |objection| Err(WireError::Barred(objection)))?;
        // Whoever dials begins with a greeting.
        let (greeting, share) = wire::read_frame(&mut reader, SMALL_FRAME_BYTES, &self.large_bytes)?;
        let _seat = Share::take(&self.accepted, 1, ACCEPTED_MAX).ok_or(WireError::Full(ACCEPTED_MAX))?;
        drop(place);

        let (id, (link, frames)) = (self.next_id(), Link::new(peer.to_string(), Side::Accepted(caller)));
        if self.tell(LinkEvent::Accepted(id, link)) && self.tell(LinkEvent::Received(id, Box::new(greeting), share)) {
            self.tell(LinkEvent::Ended(id, self.carry(id, &stream, reader.buffer(), frames)));
        }
        Ok(())
    }

    fn visit(&self, id: LinkId, address: &Address, frames: Receiver<Frame>) -> Result<Infallible, WireError> {
        let socket = connect(address)?;
        let (stream, lifetime) = self.introduce(socket, &address.host).map_err(WireError::before_greeting)?;
        // Half, so that the next connection has long been in use when the other end closes this one.
        self.tell(LinkEvent::Opened(id, lifetime.and_then(|lifetime| Instant::now().checked_add(lifetime / 2))));
        Err(self.carry(id, &stream, &[], frames))
    }

    /// Gives the session's lifetime too.
    fn introduce(&self, socket: TcpStream, host: &str) -> Result<(BlockingStream, Option<Duration>), WireError> {
        self.prepare(&socket)?;
        let stream = self.gate.connect(socket, host)?;
        let mut timed = Timed::new(&stream, self.setup_max());
        let lifetime = self.gate.log_in(&mut timed)?;
        timed.write_all(&wire::preamble())?;
        wire::read_preamble(&mut timed)?;
        Ok((stream, lifetime))
    }

    fn prepare(&self, socket: &TcpStream) -> io::Result<()> {
        socket.set_nodelay(true)?;
        socket.set_read_timeout(Some(self.setup_max()))
    }

    /// Passes messages both ways, and says why that ended. `early` was read along with the greeting.
    fn carry(&self, id: LinkId, stream: &BlockingStream, early: &[u8], frames: Receiver<Frame>) -> WireError {
        let read = || -> Result<Infallible, WireError> {
            stream.socket().set_read_timeout(Some(self.silence_max))?;
            stream.socket().set_write_timeout(Some(self.silence_max))?;
            let mut writing = stream.clone();
            spawn("quorum-write", move || {
                // After a failure, the reader learns of it from the shutdown.
                let _ = frames.iter().try_for_each(|(frame, _share)| writing.write_all(&frame));
                let _ = writing.socket().shutdown(Shutdown::Both);
            })?;
            let mut reader = BufReader::new(early.chain(stream));
            loop {
                let (message, share) = wire::read_frame(&mut reader, FRAME_MAX_BYTES, &self.large_bytes)?;
                if !self.tell(LinkEvent::Received(id, Box::new(message), share)) {
                    return Err(io::Error::from(io::ErrorKind::BrokenPipe).into());
                }
            }
        };
        let Err(end) = read();
        let _ = stream.socket().shutdown(Shutdown::Both);
        end
    }
}

/// The error is a refusal only if every address of the name refuses.
fn connect(address: &Address) -> io::Result<TcpStream> {
    let mut candidates: Vec<_> = (address.host.as_str(), address.port).to_socket_addrs()?.collect();
    // A listener binds the IPv4 address of its name.
    candidates.sort_by_key(|candidate| candidate.is_ipv6());
    let mut failure: Option<io::Error> = None;
    for candidate in candidates {
        match TcpStream::connect_timeout(&candidate, CONNECT_TIMEOUT) {
            Ok(stream) => return Ok(stream),
            // This machine lacks that family of addresses, which says nothing about the peer.
            Err(error) if failure.is_some() && is_unroutable(&error) => {}
            Err(error) => failure = failure.filter(|earlier| !is_refusal(earlier)).or(Some(error)),
        }
    }
    Err(failure.unwrap_or(io::ErrorKind::AddrNotAvailable.into()))
}

pub(super) fn is_refusal(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::ConnectionRefused
}

fn is_unroutable(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::AddrNotAvailable | io::ErrorKind::NetworkUnreachable)
}

fn spawn(name: &str, run: impl FnOnce() + Send + 'static) -> io::Result<()> {
    thread::Builder::new().name(name.to_owned()).spawn(run).map(drop)
}
