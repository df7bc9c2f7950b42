//! The loop that keeps five ready-made requests in flight on every connection.
//!
//! - A wake-up costs a connection one read and one write, however many requests those carry, so
//!   the client gets cheaper per request as the broker gets faster.
//! - It sleeps rather than spins, so its CPU share shows how near it is to being the limit.
//! - Every request that was sent is answered before it returns.

use std::io::{IoSlice, Read};
use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;
use rustix::net::{SendAncillaryBuffer, SendFlags, sendmsg};

use crate::connection::{PATIENCE, SIZE_BYTES, connect};
use crate::measure::{Measurement, Meter, Tally};
use crate::{Result, threads};

pub const IN_FLIGHT: usize = 5;
const INBOX_BYTES: usize = 64 << 10;

/// Sending stops at whichever comes first.
#[derive(Clone, Copy)]
pub struct Limit {
    pub duration: Duration,
    pub bytes: u64,
    /// The connections are divided between this many.
    pub threads: usize,
}

/// Reads and checks the replies of one connection.
pub trait Receiver {
    /// Called when `socket` is readable. Adds each whole reply to `tally`.
    fn receive(&mut self, socket: &TcpStream, tally: &mut Tally) -> Result<()>;
}

/// One connection, which sends `frames` in a circle.
pub struct Stream<'a, R> {
    socket: TcpStream,
    receiver: R,
    frames: &'a [Vec<u8>],
    /// Three positions on the circle, counted without wrapping: `answered <= sent <= admitted`.
    answered: usize,
    sent: usize,
    admitted: usize,
    /// How much of frame `sent` the kernel has taken.
    partial_bytes: usize,
    interest: EventFlags,
}

impl<'a, R> Stream<'a, R> {
    pub fn open(broker: SocketAddr, frames: &'a [Vec<u8>], first: usize, receiver: R) -> Result<Self> {
        let socket = connect(broker)?;
        let interest = EventFlags::IN | EventFlags::OUT;
        Ok(Self { socket, receiver, frames, answered: first, sent: first, admitted: first, partial_bytes: 0, interest })
    }

    fn frame(&self, position: usize) -> &'a [u8] {
        &self.frames[position % self.frames.len()]
    }

    /// Offers the kernel everything that is admitted, in one call.
    fn send(&mut self) -> Result<()> {
        if self.sent == self.admitted {
            return Ok(());
        }
        let mut slices: [_; IN_FLIGHT] = std::array::from_fn(|ahead| IoSlice::new(self.frame(self.sent + ahead)));
        slices[0].advance(self.partial_bytes);
        let slices = &slices[..self.admitted - self.sent];
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        self.partial_bytes += match sendmsg(&self.socket, slices, &mut SendAncillaryBuffer::default(), flags) {
            Err(Errno::AGAIN) => 0,
            result => result?,
        };
        while self.partial_bytes >= self.frame(self.sent).len() {
            self.partial_bytes -= self.frame(self.sent).len();
            self.sent += 1;
        }
        Ok(())
    }
}

pub fn replay<R: Receiver + Send>(streams: Vec<Stream<R>>, limit: Limit, meter: Meter) -> Result<Measurement> {
    meter.measure(|| drive(streams, limit))
}

pub fn drive<R: Receiver + Send>(streams: Vec<Stream<R>>, limit: Limit) -> Result<Tally> {
    let count = limit.threads.min(streams.len());
    let mut shares = Vec::from_iter((0..count).map(|_| Vec::new()));
    for (index, stream) in streams.into_iter().enumerate() {
        shares[index % count].push(stream);
    }
    let tallies = threads::each(shares, |share| drive_here(share, limit.duration, limit.bytes / count as u64))?;
    Ok(tallies.into_iter().sum())
}

fn drive_here<R: Receiver>(mut streams: Vec<Stream<R>>, duration: Duration, bytes: u64) -> Result<Tally> {
    let poller = epoll::create(epoll::CreateFlags::CLOEXEC)?;
    for (index, stream) in streams.iter().enumerate() {
        epoll::add(&poller, &stream.socket, EventData::new_u64(index as u64), stream.interest)?;
    }
    let mut events = Vec::with_capacity(streams.len());
    let patience = PATIENCE.try_into()?;

    let (started, mut tally) = (Instant::now(), Tally::default());
    loop {
        let admitting = started.elapsed() < duration && tally.bytes < bytes;
        if !admitting && streams.iter().all(|stream| stream.answered == stream.admitted) {
            return Ok(tally);
        }
        match epoll::wait(&poller, spare_capacity(&mut events), Some(&patience)) {
            Ok(0) => return Err(format!("the broker was silent for {PATIENCE:?}").into()),
            Ok(_) | Err(Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
        for epoll::Event { flags, data, .. } in events.drain(..) {
            let stream = &mut streams[data.u64() as usize];
            if flags != EventFlags::OUT {
                let before = tally.requests;
                stream.receiver.receive(&stream.socket, &mut tally)?;
                stream.answered += (tally.requests - before) as usize;
            }
            if stream.answered > stream.sent {
                return Err("the broker answered a request that was not sent".into());
            }
            if admitting {
                stream.admitted = stream.answered + IN_FLIGHT;
            }
            stream.send()?;

            let blocked = stream.sent < stream.admitted;
            let interest = if blocked { EventFlags::IN | EventFlags::OUT } else { EventFlags::IN };
            if interest != stream.interest {
                stream.interest = interest;
                epoll::modify(&poller, &stream.socket, data, interest)?;
            }
        }
    }
}

/// Receives replies that are small enough to read whole, and hands each to `check` without its size.
pub struct SmallReplies<F> {
    inbox: Vec<u8>,
    filled_bytes: usize,
    check: F,
}

impl<F: FnMut(&[u8], &mut Tally) -> Result<()>> SmallReplies<F> {
    pub fn new(check: F) -> Self {
        Self { inbox: vec![0; INBOX_BYTES], filled_bytes: 0, check }
    }
}

impl<F: FnMut(&[u8], &mut Tally) -> Result<()>> Receiver for SmallReplies<F> {
    fn receive(&mut self, mut socket: &TcpStream, tally: &mut Tally) -> Result<()> {
        if self.filled_bytes == INBOX_BYTES {
            return Err(format!("a reply is over the limit of {INBOX_BYTES} bytes").into());
        }
        let filled_bytes = match socket.read(&mut self.inbox[self.filled_bytes..])? {
            0 => return Err("the broker closed a connection".into()),
            read_bytes => self.filled_bytes + read_bytes,
        };
        let mut unread = &self.inbox[..filled_bytes];
        while let Some((size, rest)) = unread.split_first_chunk::<SIZE_BYTES>()
            && let Some((reply, rest)) = rest.split_at_checked(u32::from_be_bytes(*size) as usize)
        {
            (self.check)(reply, tally)?;
            tally.requests += 1;
            unread = rest;
        }
        self.filled_bytes = unread.len();
        self.inbox.copy_within(filled_bytes - self.filled_bytes..filled_bytes, 0);
        Ok(())
    }
}
