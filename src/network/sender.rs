//! Writes a connection's replies: bytes in one vectored call, file ranges with `sendfile`.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::task::{Context, Poll, ready};

use smallvec::SmallVec;

use super::Close;
use super::watchdog::Activity;
use crate::log::Piece;
use crate::runtime::Socket;
use crate::transport::Stream;

/// The most slices in one call.
const SLICES_MAX: usize = 64;

/// Ready once all of `pieces` is with the kernel.
pub fn poll_send(
    context: &mut Context<'_>,
    stream: &mut Stream,
    pieces: &mut VecDeque<Piece>,
    activity: &Activity,
) -> Poll<Result<(), Close>> {
    let Some(socket) = stream.as_plain() else {
        return activity.sealer.borrow_mut().poll_send(context, stream, pieces, activity);
    };
    while !pieces.is_empty() {
        check_lease(&pieces[0])?;
        let sent = match try_send(socket, pieces) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                activity.on_send_blocked();
                ready!(poll_send_first_byte(context, socket, &pieces[0]))
            }
            sent => sent,
        };
        match sent {
            Ok(0) => return Poll::Ready(Err(Close::Segment(io::ErrorKind::UnexpectedEof.into()))),
            Ok(sent_bytes) => advance(pieces, sent_bytes),
            Err(error) if error.raw_os_error() == Some(libc::EIO) => return Poll::Ready(Err(Close::Segment(error))),
            Err(_) => return Poll::Ready(Err(Close::Left)),
        }
    }
    activity.sending_since_ms.set(None);
    Poll::Ready(Ok(()))
}

fn try_send(socket: &Socket, pieces: &VecDeque<Piece>) -> io::Result<usize> {
    if let Piece::File { file, position, size_bytes, .. } = &pieces[0] {
        return socket.try_send_file(file, *position, *size_bytes);
    }
    let in_memory = pieces.iter().take(SLICES_MAX).map_while(|piece| match piece {
        Piece::Memory(bytes) => Some(IoSlice::new(bytes)),
        Piece::File { .. } => None,
    });
    let slices: SmallVec<[IoSlice<'_>; 8]> = in_memory.collect();
    socket.try_write_vectored(&slices, slices.len() < pieces.len())
}

/// The only way to wait for room in the socket is to have the runtime send something.
fn poll_send_first_byte(context: &mut Context<'_>, socket: &mut Socket, piece: &Piece) -> Poll<io::Result<usize>> {
    let mut first = [0];
    match piece {
        Piece::Memory(bytes) => first[0] = bytes[0],
        Piece::File { file, position, .. } => {
            if rustix::io::pread(file, &mut first, *position)? == 0 {
                return Poll::Ready(Ok(0));
            }
        }
    }
    socket.poll_write(context, &first)
}

/// A truncation revokes its leases before it changes the file, so whoever copies a range checks after the read.
pub(super) fn check_lease(piece: &Piece) -> Result<(), Close> {
    if matches!(piece, Piece::File { lease, .. } if lease.is_revoked()) { Err(Close::Revoked) } else { Ok(()) }
}

pub(super) fn advance(pieces: &mut VecDeque<Piece>, mut sent_bytes: usize) {
    while sent_bytes > 0 {
        let front = &mut pieces[0];
        if sent_bytes < front.len() {
            return front.advance(sent_bytes);
        }
        sent_bytes -= front.len();
        pieces.pop_front();
    }
}
