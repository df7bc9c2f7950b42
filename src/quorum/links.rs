//! The connections between nodes on the controller listener.
//!
//! - Each has a thread that reads and one that writes, so a slow or frozen peer holds up only its own messages.
//! - A connection that falls behind, falls silent or sends something malformed is closed. The node dials again.
//! - Messages go both ways on any of them, because a node that is only a broker has no listener to dial.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, BufReader, Write};
use std::net::{Shutdown, TcpListener, TcpStream, ToSocketAddrs};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread;
use std::time::Duration;

use super::driver::Event;
use super::members::MEMBERS_MAX;
use super::wire::{self, FRAME_MAX_BYTES, SMALL_FRAME_BYTES, Share, WireError};
use super::{Input, Message, RunId, Target};
use crate::config::Address;
use crate::runtime::{self, LogThrottle};

/// How many connections the listener keeps open: one for each node, and some that are about to end.
const ACCEPTED_MAX: usize = MEMBERS_MAX + 64;
/// What may wait to be written to one connection.
const QUEUE_MAX_FRAMES: usize = 4096;
const QUEUE_MAX_BYTES: usize = FRAME_MAX_BYTES + (32 << 20);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const ACCEPT_RETRY: Duration = Duration::from_millis(20);

pub(super) type LinkId = u64;
type Frame = (Vec<u8>, Share);

/// What the threads of the connections tell the quorum's.
pub(super) enum LinkEvent {
    Accepted(LinkId, Link),
    Received(LinkId, Box<Message>, Share),
    Ended(LinkId, WireError),
    Probed(Address, Option<io::Error>),
}

/// Dropping it closes the connection, once the frames that wait are written.
pub(super) struct Link {
    queue: SyncSender<Frame>,
    queued_bytes: Arc<AtomicUsize>,
    /// For the log.
    name: String,
    dialed: Option<Address>,
    /// Who speaks on it.
    run: Option<RunId>,
}

impl Link {
    fn new(name: String, dialed: Option<Address>) -> (Self, Receiver<Frame>) {
        let (queue, frames) = mpsc::sync_channel(QUEUE_MAX_FRAMES);
        (Self { queue, queued_bytes: Arc::default(), name, dialed, run: None }, frames)
    }
}

/// What the threads share.
struct Shared {
    events: SyncSender<Event>,
    silence_max: Duration,
    last_id: AtomicU64,
    large_bytes: Arc<AtomicUsize>,
}

/// Only the quorum's thread touches it. Nothing here blocks.
pub(super) struct Links {
    shared: Arc<Shared>,
    by_id: BTreeMap<LinkId, Link>,
    by_address: BTreeMap<Address, LinkId>,
    by_run: BTreeSet<(RunId, LinkId)>,
    probing: BTreeSet<Address>,
    /// The connection of the message being handled.
    current: Option<LinkId>,
    /// What the node has yet to be told.
    pub inputs: Vec<Input>,
    complaints: LogThrottle,
}

impl Links {
    pub fn start(listeners: Vec<TcpListener>, silence_max: Duration, events: SyncSender<Event>) -> io::Result<Self> {
        let shared = Arc::new(Shared { events, silence_max, last_id: AtomicU64::new(0), large_bytes: Arc::default() });
        for listener in listeners {
            let shared = shared.clone();
            spawn("quorum-accept", move || shared.accept(&listener))?;
        }
        let (by_id, by_address, by_run, probing, inputs, complaints) = Default::default();
        Ok(Self { shared, by_id, by_address, by_run, probing, current: None, inputs, complaints })
    }

    /// Gives a message for the node, if the event is one. Its share is to be kept while it is handled.
    pub fn on_event(&mut self, event: LinkEvent) -> Option<(Message, Share)> {
        match event {
            LinkEvent::Accepted(id, link) => drop(self.by_id.insert(id, link)),
            LinkEvent::Received(id, message, share) => {
                let run = message.sender.run;
                if *self.by_id.get_mut(&id)?.run.get_or_insert(run) == run {
                    self.by_run.insert((run, id));
                    self.current = Some(id);
                    return Some((*message, share));
                }
                self.close(id, Some("two nodes spoke on it"));
            }
            LinkEvent::Ended(id, WireError::Ended(error)) => {
                let dialed = self.by_id.get(&id)?.dialed.clone();
                self.close(id, None);
                self.inputs.extend(dialed.filter(|_| is_refusal(&error)).map(Input::Refused));
            }
            LinkEvent::Ended(id, fault) => self.close(id, Some(&fault.to_string())),
            LinkEvent::Probed(address, error) => {
                self.probing.remove(&address);
                self.inputs.extend(error.filter(is_refusal).map(|_| Input::Refused(address)));
            }
        }
        None
    }

    pub fn send(&mut self, target: Target, message: &Message) {
        let id = match target {
            Target::Address(address) => self.by_address.get(&address).copied().or_else(|| self.dial(address)),
            Target::Run(run) => self.newest_of(run),
            Target::Back => self.current,
        };
        let Some((id, link)) = id.and_then(|id| Some((id, self.by_id.get(&id)?))) else { return };
        let frame = match wire::encode_frame(message) {
            Ok(frame) => frame,
            Err(error) => return self.complain(format_args!("cannot send to {}: {error}", link.name)),
        };
        let share = Share::take(&link.queued_bytes, frame.len(), QUEUE_MAX_BYTES);
        match share.map(|share| link.queue.try_send((frame, share))) {
            // The threads of a connection that has ended are about to say why.
            Some(Ok(()) | Err(mpsc::TrySendError::Disconnected(_))) => {}
            _ => self.close(id, Some("it does not read what it is sent")),
        }
    }

    pub fn disconnect(&mut self, reason: &str) {
        if let Some(id) = self.current.take() {
            self.close(id, Some(reason));
        }
    }

    pub fn probe(&mut self, address: Address) {
        let (shared, probed) = (self.shared.clone(), address.clone());
        let probe = move || {
            let error = connect(&probed).err();
            shared.tell(LinkEvent::Probed(probed, error));
        };
        if !self.probing.contains(&address) && spawn("quorum-probe", probe).is_ok() {
            self.probing.insert(address);
        }
    }

    /// An older one may be dead without having said so.
    fn newest_of(&self, run: RunId) -> Option<LinkId> {
        self.by_run.range((run, 0)..=(run, LinkId::MAX)).next_back().map(|(_, id)| *id)
    }

    fn dial(&mut self, address: Address) -> Option<LinkId> {
        let (link, frames) = Link::new(address.to_string(), Some(address.clone()));
        let (shared, id, dialed) = (self.shared.clone(), self.shared.next_id(), address.clone());
        let run = move || match connect(&dialed) {
            Ok(stream) => shared.serve(id, stream, frames, FRAME_MAX_BYTES),
            Err(error) => drop(shared.tell(LinkEvent::Ended(id, error.into()))),
        };
        spawn("quorum-read", run).ok()?;
        self.by_id.insert(id, link);
        self.by_address.insert(address, id);
        Some(id)
    }

    fn close(&mut self, id: LinkId, fault: Option<&str>) {
        let Some(link) = self.by_id.remove(&id) else { return };
        if let Some(fault) = fault {
            self.complain(format_args!("closed the controller connection with {}: {fault}", link.name));
        }
        if let Some(address) = &link.dialed {
            self.by_address.remove(address);
        }
        if let Some(run) = link.run {
            self.by_run.remove(&(run, id));
            self.inputs.extend(self.newest_of(run).is_none().then_some(Input::Lost(run)));
        }
    }

    fn complain(&self, complaint: std::fmt::Arguments<'_>) {
        if let Some(suppressed) = self.complaints.admit(runtime::now().monotonic_ms) {
            tracing::warn!("{complaint}{suppressed}");
        }
    }
}

impl Shared {
    fn next_id(&self) -> LinkId {
        self.last_id.fetch_add(1, Ordering::Relaxed)
    }

    /// Says whether the quorum still runs.
    fn tell(&self, event: LinkEvent) -> bool {
        self.events.send(Event::Link(event)).is_ok()
    }

    fn accept(self: Arc<Self>, listener: &TcpListener) {
        let open = Arc::default();
        loop {
            let (Some(place), Ok((stream, peer))) = (Share::take(&open, 1, ACCEPTED_MAX), listener.accept()) else {
                thread::sleep(ACCEPT_RETRY);
                continue;
            };
            let (link, frames) = Link::new(peer.to_string(), None);
            let (shared, id) = (self.clone(), self.next_id());
            if !self.tell(LinkEvent::Accepted(id, link)) {
                return;
            }
            let run = move || {
                // Whoever dials begins with a greeting.
                shared.serve(id, stream, frames, SMALL_FRAME_BYTES);
                drop(place);
            };
            if let Err(error) = spawn("quorum-read", run) {
                self.tell(LinkEvent::Ended(id, error.into()));
            }
        }
    }

    fn serve(&self, id: LinkId, stream: TcpStream, frames: Receiver<Frame>, first_max_bytes: usize) {
        let stream = Arc::new(stream);
        let Err(end) = self.read(id, &stream, frames, first_max_bytes);
        let _ = stream.shutdown(Shutdown::Both);
        self.tell(LinkEvent::Ended(id, end));
    }

    fn read(
        &self,
        id: LinkId,
        stream: &Arc<TcpStream>,
        frames: Receiver<Frame>,
        mut limit_bytes: usize,
    ) -> Result<std::convert::Infallible, WireError> {
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(self.silence_max))?;
        stream.set_write_timeout(Some(self.silence_max))?;
        let writing = stream.clone();
        spawn("quorum-write", move || {
            let mut stream = &*writing;
            let greeted = stream.write_all(&wire::preamble());
            // After a failure, the reader learns of it from the shutdown.
            let _ = greeted.and_then(|()| frames.iter().try_for_each(|(frame, _share)| stream.write_all(&frame)));
            let _ = stream.shutdown(Shutdown::Both);
        })?;

        let mut reader = BufReader::new(&**stream);
        wire::read_preamble(&mut reader)?;
        loop {
            let (message, share) = wire::read_frame(&mut reader, limit_bytes, &self.large_bytes)?;
            limit_bytes = FRAME_MAX_BYTES;
            if !self.tell(LinkEvent::Received(id, Box::new(message), share)) {
                return Err(io::Error::from(io::ErrorKind::BrokenPipe).into());
            }
        }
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

fn is_refusal(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::ConnectionRefused
}

fn is_unroutable(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::AddrNotAvailable | io::ErrorKind::NetworkUnreachable)
}

fn spawn(name: &str, run: impl FnOnce() + Send + 'static) -> io::Result<()> {
    thread::Builder::new().name(name.to_owned()).spawn(run).map(drop)
}
