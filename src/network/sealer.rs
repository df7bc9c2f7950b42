//! Writes a connection's replies over TLS, where file ranges have to pass through memory.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io;
use std::pin::Pin;
use std::sync::{Arc, LazyLock};
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use futures_lite::FutureExt;

use super::Close;
use super::sender::{advance, check_lease};
use super::watchdog::Activity;
use crate::log::Piece;
use crate::runtime::{self, Permit, Pool, file};
use crate::shard::Shard;
use crate::transport::{BURST_BYTES, Stream};

/// For a range that has left the page cache since it was chosen, while its consumer was slow.
static COLD_READS: LazyLock<Pool> = LazyLock::new(|| Pool::new("cold-read", 4));

thread_local!(static GATHERED: RefCell<Box<[u8]>> = RefCell::new(vec![0; BURST_BYTES].into()));

/// Gives the start of the first piece, if that is what was waited for.
type Wait = Pin<Box<dyn Future<Output = io::Result<Option<Bytes>>>>>;

#[derive(Default)]
pub struct Sealer {
    wait: Option<Wait>,
    /// Counts records that wait for room in the socket against the memory for replies.
    unsent: Option<Permit>,
}

impl Sealer {
    /// Ready once all of `pieces` is with the kernel.
    pub fn poll_send(
        &mut self,
        context: &mut Context<'_>,
        stream: &mut Stream,
        pieces: &mut VecDeque<Piece>,
        activity: &Activity,
    ) -> Poll<Result<(), Close>> {
        while !pieces.is_empty() {
            if let Some(wait) = &mut self.wait {
                let read = ready!(wait.poll(context));
                self.wait = None;
                check_lease(&pieces[0])?;
                if let Some(start) = read.map_err(Close::Segment)? {
                    advance(pieces, start.len());
                    pieces.push_front(Piece::Memory(start));
                }
            }
            if pieces.pop_front_if(|piece| piece.is_empty()).is_some() {
                continue;
            }
            let written = match stream.poll_written(context) {
                Poll::Ready(Ok(0)) => GATHERED.with_borrow_mut(|buffer| {
                    let plain = gather(pieces, &mut buffer[..stream.burst_bytes()])?;
                    Ok::<_, Close>(if plain.is_empty() {
                        Poll::Ready(Ok(0))
                    } else {
                        stream.poll_write(context, plain)
                    })
                })?,
                earlier => earlier,
            };
            let Poll::Ready(written) = written else {
                activity.on_send_blocked();
                self.unsent.get_or_insert_with(|| Shard::current().node.memory.replies.charge(stream.unsent_bytes()));
                return Poll::Pending;
            };
            self.unsent = None;
            match written.map_err(|_| Close::Left)? {
                0 => self.wait = Some(read_cold(&pieces[0], stream.burst_bytes())),
                sent_bytes => {
                    advance(pieces, sent_bytes);
                    // Encrypting a large reply takes many slices.
                    self.wait = (!pieces.is_empty()).then(pause);
                }
            }
        }
        activity.sending_since_ms.set(None);
        Poll::Ready(Ok(()))
    }
}

/// The start of `pieces` as one slice. It stops short of what is only on disk, and so may be empty.
fn gather<'a>(pieces: &'a VecDeque<Piece>, buffer: &'a mut [u8]) -> Result<&'a [u8], Close> {
    if let Piece::Memory(bytes) = &pieces[0]
        && (pieces.len() == 1 || bytes.len() >= buffer.len())
    {
        return Ok(bytes);
    }
    let mut filled_bytes = 0;
    for piece in pieces {
        let size_bytes = piece.len().min(buffer.len() - filled_bytes);
        let room = &mut buffer[filled_bytes..][..size_bytes];
        match piece {
            Piece::Memory(bytes) => room.copy_from_slice(&bytes[..size_bytes]),
            Piece::File { file, position, .. } => {
                let read = file::read_resident(file, room, *position);
                check_lease(piece)?;
                match read {
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                    read => read.map_err(Close::Segment)?,
                }
            }
        }
        filled_bytes += size_bytes;
        if filled_bytes == buffer.len() {
            break;
        }
    }
    Ok(&buffer[..filled_bytes])
}

fn pause() -> Wait {
    Box::pin(async {
        runtime::yield_if_needed().await;
        Ok(None)
    })
}

fn read_cold(piece: &Piece, limit_bytes: usize) -> Wait {
    let Piece::File { file, position, size_bytes, .. } = piece else { unreachable!("memory is always gathered") };
    let (file, position, size_bytes) = (Arc::clone(file), *position, limit_bytes.min(*size_bytes));
    let permit = Shard::current().node.memory.replies.charge(size_bytes);
    Box::pin(COLD_READS.run(move || {
        let mut start = vec![0; size_bytes];
        match rustix::io::pread(&file, &mut start[..], position)? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            read_bytes => start.truncate(read_bytes),
        }
        Ok(Some(Permit::attach(permit, start)))
    }))
}
