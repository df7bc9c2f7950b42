//! Non-blocking sockets on a shard's ring.

use std::io::{self, IoSlice};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::BytesMut;
use futures_lite::{AsyncRead, AsyncWrite};
use glommio::net::TcpStream;
use rustix::net::{SendAncillaryBuffer, SendFlags};

use super::slices;

/// A connected stream socket, tied to the shard that made it.
pub struct Socket {
    stream: TcpStream,
    has_waited: bool,
}

impl Socket {
    /// `socket` must be non-blocking, or `sendfile` would stall the shard.
    pub fn new(socket: OwnedFd) -> Self {
        // SAFETY: the descriptor is a stream socket, and we give up our ownership of it.
        Self { stream: unsafe { TcpStream::from_raw_fd(socket.into_raw_fd()) }, has_waited: false }
    }

    pub fn poll_read(&mut self, context: &mut Context<'_>, buffer: &mut [u8]) -> Poll<io::Result<usize>> {
        let read = Pin::new(&mut self.stream).poll_read(context, buffer);
        if std::mem::replace(&mut self.has_waited, read.is_pending()) && read.is_ready() {
            slices::begin_slice();
        }
        read
    }

    /// Appends `carried` and then at most `limit_bytes` from the socket to `buffer`, which must have the room.
    /// Nothing is appended unless something was read. Gives the number of bytes read.
    pub fn poll_append(
        &mut self,
        context: &mut Context<'_>,
        buffer: &mut BytesMut,
        carried: &[u8],
        limit_bytes: usize,
    ) -> Poll<io::Result<usize>> {
        let spare = &mut buffer.spare_capacity_mut()[carried.len()..][..limit_bytes];
        // SAFETY: glommio only passes the slice to `recv`, which writes it and never reads it.
        // Zeroing it first would cost a pass over every byte received.
        let spare = unsafe { std::slice::from_raw_parts_mut(spare.as_mut_ptr().cast::<u8>(), spare.len()) };
        let read_bytes = ready!(self.poll_read(context, spare))?;
        if read_bytes > 0 {
            buffer.extend_from_slice(carried);
            // SAFETY: `recv` initialised that many bytes right after those just appended.
            unsafe { buffer.set_len(buffer.len() + read_bytes) };
        }
        Poll::Ready(Ok(read_bytes))
    }

    /// Sends bytes, and waits for room if there is none. This is glommio's only way to wait for that.
    pub fn poll_write(&mut self, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(context, bytes)
    }

    /// Sends what fits now. With `more_follows`, the kernel holds a partial packet back for it.
    pub fn try_write_vectored(&self, slices: &[IoSlice<'_>], more_follows: bool) -> io::Result<usize> {
        let flags = SendFlags::NOSIGNAL | if more_follows { SendFlags::MORE } else { SendFlags::empty() };
        Ok(match slices {
            [only] => rustix::net::send(self, only, flags),
            _ => rustix::net::sendmsg(self, slices, &mut SendAncillaryBuffer::default(), flags),
        }?)
    }

    /// Sends what fits now of a range of `file`, without copying it.
    pub fn try_send_file(&self, file: impl AsFd, mut position: u64, size_bytes: usize) -> io::Result<usize> {
        Ok(rustix::fs::sendfile(self, file, Some(&mut position), size_bytes)?)
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the stream keeps the descriptor open for as long as it is borrowed.
        unsafe { BorrowedFd::borrow_raw(self.stream.as_raw_fd()) }
    }
}
