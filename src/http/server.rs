//! Accepts connections, and gives each a thread for its one request.

use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;
use std::{io, thread};

use tracing::info;

use super::message::{READ_MAX, Request};
use super::{Site, routes, token};
use crate::config::{Address, HttpListener};
use crate::network;
use crate::transport::{BlockingStream, listeners};

/// With this many, a new connection takes the place of another.
const CONNECTIONS_MAX: usize = 16;
/// How long it waits for a place to come free by itself, and then for the one that it has taken.
const PATIENCE: Duration = Duration::from_millis(50);
const EVICTION_MAX: Duration = Duration::from_secs(1);
/// The pause after a failed accept.
const RETRY: Duration = Duration::from_millis(50);
const BACKLOG: i32 = 128;

#[derive(Debug, thiserror::Error)]
#[error(
    "cannot listen for HTTP on {address}: {cause}\n  try: a free port on an address of this machine in \
     ringway.http.listener, or set it to nothing to do without"
)]
pub struct ListenError {
    address: Address,
    cause: io::Error,
}

struct Client {
    stream: TcpStream,
    has_asked: AtomicBool,
}

#[derive(Default)]
struct Clients {
    /// Oldest first.
    open: Mutex<Vec<Arc<Client>>>,
    left: Condvar,
}

/// A client's place, which is given up when this is dropped.
struct Seat(Arc<Clients>, Arc<Client>);

/// Serves `site` until the process ends.
pub fn listen(listener: &HttpListener, site: &'static Site) -> Result<(), ListenError> {
    let Address { host, port } = &listener.address;
    let (own, scheme) = (Arc::new(listener.clone()), if listener.has_tls { "https" } else { "http" });
    let start = || {
        let socket = network::bind_plain(host, *port, BACKLOG)?;
        let bound = socket.local_addr()?;
        thread::Builder::new().name("http".into()).spawn(move || accept(&socket, &own, site)).map(|_| bound)
    };
    match start() {
        Ok(bound) => info!("metrics are at {scheme}://{bound}/metrics"),
        Err(cause) if listener.is_required => return Err(ListenError { address: listener.address.clone(), cause }),
        Err(cause) => {
            info!("metrics are off, unless ringway.http.listener names another port: {}: {cause}", listener.address)
        }
    }
    Ok(())
}

fn accept(socket: &TcpListener, listener: &Arc<HttpListener>, site: &'static Site) {
    let clients = Arc::new(Clients::default());
    for accepted in socket.incoming() {
        let Ok(stream) = accepted else {
            thread::sleep(RETRY);
            continue;
        };
        if let Some(seat) = clients.admit(stream) {
            let listener = listener.clone();
            // If there is no thread to be had, the connection is closed.
            let _ = thread::Builder::new().name("http-client".into()).spawn(move || seat.serve(&listener, site));
        }
    }
}

impl Clients {
    /// Clients that send nothing, or take nothing, must not lock out a probe of the node's health.
    fn admit(self: &Arc<Self>, stream: TcpStream) -> Option<Seat> {
        let is_full = |open: &mut Vec<_>| open.len() >= CONNECTIONS_MAX;
        let wait = |open, limit| self.left.wait_timeout_while(open, limit, is_full).expect("a panic aborts").0;
        let mut open = wait(self.open.lock().expect("a panic aborts"), PATIENCE);
        if is_full(&mut open) {
            let silent = open.iter().find(|client| !client.has_asked.load(Relaxed));
            // This fails only if it has left already.
            let _ = silent.unwrap_or(&open[0]).stream.shutdown(Shutdown::Both);
            open = wait(open, EVICTION_MAX);
        }
        (!is_full(&mut open)).then(|| {
            let client = Arc::new(Client { stream, has_asked: AtomicBool::new(false) });
            open.push(client.clone());
            Seat(self.clone(), client)
        })
    }
}

impl Seat {
    /// A client that has left, stalled or failed its handshake is not worth a line in the log.
    fn serve(self, listener: &HttpListener, site: &'static Site) -> io::Result<()> {
        let Client { stream, has_asked } = &*self.1;
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(READ_MAX))?;
        let tls = listener.has_tls.then(|| listeners::current(HttpListener::NAME).expect("its stores were opened"));
        let (stream, _) = BlockingStream::accept(stream.try_clone()?, tls.as_deref())?;
        let request = Request::receive(&stream);
        let with_body = !request.as_ref().is_ok_and(|request| !request.wants_body);
        let request = request.and_then(|request| token::check(listener.token.as_ref(), &request).map(|()| request));
        has_asked.store(request.is_ok(), Relaxed);
        let response =
            request.and_then(|request| routes::answer(&request.path, site)).unwrap_or_else(|refusal| refusal);
        response.send(&stream, with_body)
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.0.open.lock().expect("a panic aborts").retain(|client| !Arc::ptr_eq(client, &self.1));
        self.0.left.notify_one();
    }
}
