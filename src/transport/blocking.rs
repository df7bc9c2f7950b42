//! A connection on a plain thread, with or without TLS.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Instant;

use super::session::{RECORD_BYTES, Session, sealed_bytes};
use super::stream::{BURST_BYTES, HANDSHAKE_MAX};
use super::{Failure, Tls};
use crate::security::Principal;

/// Clones share the connection: one thread may read while another writes. The socket's timeouts apply.
/// A read that times out loses nothing. After a write has failed, nothing more can be sent over TLS.
#[derive(Clone)]
pub struct BlockingStream(Arc<Shared>);

struct Shared {
    socket: TcpStream,
    /// Never locked while the socket is waited for.
    session: Option<Mutex<Session>>,
    /// Locked for a whole write, so that records leave in order. True once one was cut short.
    is_cut: Mutex<bool>,
}

impl BlockingStream {
    pub fn plain(socket: TcpStream) -> Self {
        Self::new(socket, None)
    }

    /// Shakes hands with a client if there is `tls`, and names it by its certificate.
    pub fn accept(socket: TcpStream, tls: Option<&Tls>) -> io::Result<(Self, Principal)> {
        let Some(tls) = tls else { return Ok((Self::plain(socket), Principal::anonymous())) };
        let session = shake_hands(&socket, tls.accept()?)?;
        let principal = tls.principal(&session)?;
        Ok((Self::new(socket, Some(session)), principal))
    }

    /// Shakes hands with `host` if there is `tls`.
    pub fn connect(socket: TcpStream, tls: Option<&Tls>, host: &str) -> io::Result<Self> {
        let session = tls.map(|tls| shake_hands(&socket, tls.connect(host)?)).transpose()?;
        Ok(Self::new(socket, session))
    }

    fn new(socket: TcpStream, session: Option<Session>) -> Self {
        Self(Arc::new(Shared { socket, session: session.map(Mutex::new), is_cut: Mutex::new(false) }))
    }

    /// For timeouts, addresses and `shutdown`. Over TLS, nothing may be read from it or written to it.
    pub fn socket(&self) -> &TcpStream {
        &self.0.socket
    }

    /// Tells a TLS peer that nothing more will be sent, so that it can tell a close from a cut.
    pub fn finish(&self) -> io::Result<()> {
        let Some(session) = &self.0.session else { return Ok(()) };
        self.send(session, 0, Session::seal_close)
    }

    fn send(
        &self,
        session: &Mutex<Session>,
        plain_bytes: usize,
        seal: impl FnOnce(&mut Session, &mut [u8]) -> io::Result<usize>,
    ) -> io::Result<()> {
        let mut is_cut = lock(&self.0.is_cut);
        if std::mem::replace(&mut *is_cut, true) {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        let (mut records, mut session) = (vec![0; sealed_bytes(plain_bytes)], lock(session));
        let size_bytes = seal(&mut session, &mut records)?;
        let earlier = std::mem::take(&mut session.outgoing);
        drop(session);
        self.socket().write_all(&earlier)?;
        self.socket().write_all(&records[..size_bytes])?;
        *is_cut = false;
        Ok(())
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("a panic aborts")
}

/// The whole of it takes at most the socket's read timeout, or `HANDSHAKE_MAX` if that is shorter.
fn shake_hands(mut socket: &TcpStream, mut session: Session) -> io::Result<Session> {
    let timeouts = (socket.read_timeout()?, socket.write_timeout()?);
    let limit = timeouts.0.map_or(HANDSHAKE_MAX, |own| own.min(HANDSHAKE_MAX));
    let (began, too_slow) = (Instant::now(), || Failure::TooSlow(limit.as_secs()));
    let (mut received, mut size_bytes) = ([0; RECORD_BYTES], 0);
    loop {
        let outcome = session.receive(&received[..size_bytes]);
        let left = Some(limit.checked_sub(began.elapsed()).filter(|left| !left.is_zero()).ok_or_else(too_slow)?);
        socket.set_read_timeout(left).and(socket.set_write_timeout(left))?;
        outcome.and(socket.write_all(&std::mem::take(&mut session.outgoing)))?;
        if !session.is_handshaking() {
            return socket.set_read_timeout(timeouts.0).and(socket.set_write_timeout(timeouts.1)).map(|()| session);
        }
        size_bytes = match socket.read(&mut received) {
            Ok(size_bytes @ 1..) => size_bytes,
            Err(error) if matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) => 0,
            _ => return Err(session.hung_up()),
        };
    }
}

impl BlockingStream {
    /// `prepare` runs before each wait for the socket, of which one record may take many.
    pub(super) fn read_with(
        &self,
        buffer: &mut [u8],
        prepare: impl Fn(&TcpStream) -> io::Result<()>,
    ) -> io::Result<usize> {
        let receive = |buffer: &mut [u8]| prepare(self.socket()).and_then(|()| self.socket().read(buffer));
        let Some(shared) = &self.0.session else { return receive(buffer) };
        loop {
            let mut session = lock(shared);
            if session.has_plain() || session.is_closed {
                return Ok(session.take_plain(buffer.len(), |plain| buffer[..plain.len()].copy_from_slice(plain)));
            }
            drop(session);
            let mut received = [0; RECORD_BYTES];
            match receive(&mut received)? {
                0 => return Ok(0),
                size_bytes => lock(shared).receive(&received[..size_bytes])?,
            }
        }
    }
}

impl Read for &BlockingStream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.read_with(buffer, |_| Ok(()))
    }
}

impl Write for &BlockingStream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let Some(session) = &self.0.session else { return self.socket().write(bytes) };
        let plain = &bytes[..bytes.len().min(BURST_BYTES)];
        self.send(session, plain.len(), |session, records| session.seal(plain, records)).map(|()| plain.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Read for BlockingStream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        (&*self).read(buffer)
    }
}

impl Write for BlockingStream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        (&*self).write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
