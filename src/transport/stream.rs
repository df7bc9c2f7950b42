//! A connection on a shard, with or without TLS.
//!
//! Records pass through a buffer that the shard's connections share, many to a system call. A connection keeps
//! only part of a record that has yet to arrive, or the rest of one write that the kernel did not take.

use std::cell::RefCell;
use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::sync::{Arc, LazyLock};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::BytesMut;

use super::session::{INCOMING_MAX_BYTES, RECORD_BYTES, Session, sealed_bytes};
use super::{Failure, Tls};
use crate::runtime::{self, Pool, Socket, machine};
use crate::security::Principal;

/// The most plaintext that one read or one write carries.
pub const BURST_BYTES: usize = 256 << 10;
/// What a write carries after the kernel has refused part of one, so that a slow reader ties up little memory.
const CAUTIOUS_BURST_BYTES: usize = 64 << 10;
pub const HANDSHAKE_MAX: Duration = Duration::from_secs(10);
const HANDSHAKE_THREADS_MAX: usize = 8;

/// Signing takes up to milliseconds, which the shard's other connections must not wait for.
static HANDSHAKES: LazyLock<Pool> =
    LazyLock::new(|| Pool::new("handshake", (machine::allowed_cpus().len() / 2).clamp(1, HANDSHAKE_THREADS_MAX)));

thread_local! {
    static RECORDS: RefCell<Box<[u8]>> = RefCell::new(vec![0; INCOMING_MAX_BYTES + sealed_bytes(BURST_BYTES)].into());
}

/// Only the shard that made it may use it.
pub struct Stream {
    socket: Socket,
    secure: Option<Box<Secure>>,
}

struct Secure {
    session: Session,
    /// How much of the session's `outgoing` is with the kernel.
    flushed_bytes: usize,
    /// The plaintext of a write that is sealed, but not yet all with the kernel.
    unreported_bytes: usize,
    is_congested: bool,
}

impl Stream {
    pub fn plain(socket: Socket) -> Self {
        Self { socket, secure: None }
    }

    /// Shakes hands with a client if there is `tls`, and names it by its certificate.
    pub async fn accept(socket: Socket, tls: Option<&Tls>) -> io::Result<(Self, Principal)> {
        let Some(tls) = tls else { return Ok((Self::plain(socket), Principal::anonymous())) };
        let stream = Self::shake_hands(socket, tls.accept()?).await?;
        let principal = tls.principal(&stream.secure.as_ref().expect("it shook hands").session)?;
        Ok((stream, principal))
    }

    /// Shakes hands with `host` if there is `tls`. The socket may still be connecting.
    pub async fn connect(socket: Socket, tls: Option<&Tls>, host: &str) -> io::Result<Self> {
        let Some(tls) = tls else { return Ok(Self::plain(socket)) };
        let mut session = tls.connect(host)?;
        session.receive(&[])?;
        Self::shake_hands(socket, session).await
    }

    async fn shake_hands(mut socket: Socket, session: Session) -> io::Result<Self> {
        let mut secure = Box::new(Secure { session, flushed_bytes: 0, unreported_bytes: 0, is_congested: false });
        let exchange = async move {
            loop {
                poll_fn(|context| secure.poll_flush(context, &mut socket)).await?;
                if !secure.session.is_handshaking() {
                    return Ok(Self { socket, secure: Some(secure) });
                }
                let received = poll_fn(|context| poll_some(context, &mut socket)).await;
                let received = received.ok_or_else(|| secure.session.hung_up())?;
                let outcome;
                (secure, outcome) = digest(secure, received).await;
                if let Err(error) = outcome {
                    // The alert tells the other end why.
                    let _ = socket.try_write_vectored(&[IoSlice::new(&secure.session.outgoing)], false);
                    return Err(error);
                }
            }
        };
        let finished = runtime::timeout(HANDSHAKE_MAX, exchange).await;
        finished.unwrap_or_else(|| Err(Failure::TooSlow(HANDSHAKE_MAX.as_secs()).into()))
    }

    /// For the kernel's figures and options. Over TLS, nothing may be read from it or written to it.
    pub fn socket(&self) -> &Socket {
        &self.socket
    }

    /// The socket, if bytes may go to it as they are.
    pub fn as_plain(&mut self) -> Option<&mut Socket> {
        self.secure.is_none().then_some(&mut self.socket)
    }

    /// Whether there is something to read that the socket no longer shows.
    pub fn has_unread(&self) -> bool {
        self.secure.as_ref().is_some_and(|secure| secure.session.has_plain())
    }

    /// How much can be read without waiting for the other end. Over TLS, that includes the records' overhead.
    pub fn arrived_bytes(&self) -> usize {
        let with_kernel_bytes = rustix::io::ioctl_fionread(&self.socket).unwrap_or(0) as usize;
        with_kernel_bytes + self.secure.as_ref().map_or(0, |secure| secure.session.unread_bytes())
    }

    /// The memory that waits for room in the socket.
    pub fn unsent_bytes(&self) -> usize {
        self.secure.as_ref().map_or(0, |secure| secure.session.outgoing.len())
    }

    /// As [`Socket::poll_append`].
    #[inline]
    pub fn poll_append(
        &mut self,
        context: &mut Context<'_>,
        buffer: &mut BytesMut,
        mut carried: &[u8],
        limit_bytes: usize,
    ) -> Poll<io::Result<usize>> {
        let Some(secure) = &mut self.secure else {
            return self.socket.poll_append(context, buffer, carried, limit_bytes);
        };
        secure.poll_read(context, &mut self.socket, limit_bytes, |plain| {
            buffer.extend_from_slice(std::mem::take(&mut carried));
            buffer.extend_from_slice(plain);
        })
    }

    /// Sends some of `bytes`, and says how much is with the kernel. After `Pending`, offer the same bytes again.
    pub fn poll_write(&mut self, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        match ready!(self.poll_written(context))? {
            0 => {}
            sent_bytes => return Poll::Ready(Ok(sent_bytes)),
        }
        let size_bytes = bytes.len().min(self.burst_bytes());
        let Some(secure) = &mut self.secure else { return self.socket.poll_write(context, bytes) };
        secure.begin_write(&self.socket, &bytes[..size_bytes])?;
        self.poll_written(context)
    }

    pub async fn write_all(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            match poll_fn(|context| self.poll_write(context, bytes)).await? {
                0 => return Err(io::ErrorKind::WriteZero.into()),
                sent_bytes => bytes = &bytes[sent_bytes..],
            }
        }
        Ok(())
    }

    /// Finishes a [`poll_write`](Self::poll_write) that was left pending, without its bytes. Gives zero if none was.
    pub fn poll_written(&mut self, context: &mut Context<'_>) -> Poll<io::Result<usize>> {
        let Some(secure) = &mut self.secure else { return Poll::Ready(Ok(0)) };
        ready!(secure.poll_flush(context, &mut self.socket))?;
        Poll::Ready(Ok(std::mem::take(&mut secure.unreported_bytes)))
    }

    /// The most that the next write over TLS will take.
    pub fn burst_bytes(&self) -> usize {
        if self.secure.as_ref().is_some_and(|secure| secure.is_congested) { CAUTIOUS_BURST_BYTES } else { BURST_BYTES }
    }
}

impl Drop for Stream {
    /// Says goodbye if the socket has room, so that the other end can tell a close from a cut.
    fn drop(&mut self) {
        let mut record = [0; sealed_bytes(0)];
        if let Some(secure) = self.secure.as_mut().filter(|secure| secure.session.outgoing.is_empty())
            && let Ok(size_bytes) = secure.session.seal_close(&mut record)
        {
            let _ = self.socket.try_write_vectored(&[IoSlice::new(&record[..size_bytes])], false);
        }
    }
}

/// `None` when the connection has ended.
fn poll_some(context: &mut Context<'_>, socket: &mut Socket) -> Poll<Option<Vec<u8>>> {
    RECORDS.with_borrow_mut(|records| {
        let read = ready!(socket.poll_read(context, &mut records[..RECORD_BYTES]));
        Poll::Ready(read.ok().filter(|size_bytes| *size_bytes > 0).map(|size_bytes| records[..size_bytes].to_vec()))
    })
}

/// Has a helper thread work through `received`, unless the connection is given up while that waits its turn.
async fn digest(mut secure: Box<Secure>, received: Vec<u8>) -> (Box<Secure>, io::Result<()>) {
    let interest = Arc::new(());
    let watch = Arc::downgrade(&interest);
    let work = move || {
        let outcome = if watch.strong_count() > 0 { secure.session.receive(&received) } else { Ok(()) };
        (secure, outcome)
    };
    HANDSHAKES.run(work).await
}

impl Secure {
    fn poll_read(
        &mut self,
        context: &mut Context<'_>,
        socket: &mut Socket,
        limit_bytes: usize,
        mut take: impl FnMut(&[u8]),
    ) -> Poll<io::Result<usize>> {
        let session = &mut self.session;
        if session.has_plain() {
            return Poll::Ready(Ok(session.take_plain(limit_bytes, take)));
        }
        RECORDS.with_borrow_mut(|records| {
            // At most a record more than was asked for is decrypted, and has to be kept.
            let wanted_bytes = sealed_bytes(limit_bytes.min(BURST_BYTES)).max(RECORD_BYTES);
            let mut fruitless_bytes = 0;
            while !session.is_closed {
                let held_bytes = session.incoming.len();
                let read_bytes = ready!(socket.poll_read(context, &mut records[held_bytes..][..wanted_bytes]))?;
                if read_bytes == 0 {
                    break;
                }
                records[..held_bytes].copy_from_slice(&session.incoming);
                match session.open(&mut records[..held_bytes + read_bytes], limit_bytes, &mut take)? {
                    0 => fruitless_bytes += read_bytes,
                    taken_bytes => return Poll::Ready(Ok(taken_bytes)),
                }
                // An end that sends records without data must not keep the shard here.
                if fruitless_bytes > INCOMING_MAX_BYTES {
                    return Poll::Ready(Err(Failure::TooLarge(INCOMING_MAX_BYTES).into()));
                }
            }
            Poll::Ready(Ok(0))
        })
    }

    fn begin_write(&mut self, socket: &Socket, plain: &[u8]) -> io::Result<()> {
        RECORDS.with_borrow_mut(|records| {
            let size_bytes = self.session.seal(plain, records)?;
            let mut unsent = &records[..size_bytes];
            if self.session.outgoing.is_empty() {
                match socket.try_write_vectored(&[IoSlice::new(unsent)], false) {
                    Ok(sent_bytes) => unsent = &unsent[sent_bytes..],
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                    Err(error) => return Err(error),
                }
            }
            self.session.outgoing.extend_from_slice(unsent);
            (self.unreported_bytes, self.is_congested) = (plain.len(), !unsent.is_empty());
            Ok(())
        })
    }

    fn poll_flush(&mut self, context: &mut Context<'_>, socket: &mut Socket) -> Poll<io::Result<()>> {
        while self.flushed_bytes < self.session.outgoing.len() {
            match ready!(socket.poll_write(context, &self.session.outgoing[self.flushed_bytes..]))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                sent_bytes => self.flushed_bytes += sent_bytes,
            }
        }
        (self.session.outgoing, self.flushed_bytes) = (Vec::new(), 0);
        Poll::Ready(Ok(()))
    }
}
