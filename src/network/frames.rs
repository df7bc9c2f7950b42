//! Cuts a connection's bytes into requests.
//!
//! Small requests are read many at a time into a block that the shard's connections share. A large one gets
//! a buffer of its own, reserved whole before it is read. An idle connection holds no buffer.
//!
//! A client may never send what it announces, so the last of the memory is kept for requests that will surely end.

use std::io;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes, BytesMut};

use super::watchdog::Activity;
use super::{Close, Network};
use crate::runtime::{self, Alarm, Budget, Permit};
use crate::shard::Memory;
use crate::transport::Stream;

const SIZE_BYTES: usize = 4;
/// A request larger than this gets a buffer of its own.
const SMALL_BYTES: usize = 48 << 10;
const BLOCK_BYTES: usize = 512 << 10;
const READ_BYTES: usize = 128 << 10;
/// After a large request the next is probably large too, and whatever is read of it has to be copied.
const CAUTIOUS_READ_BYTES: usize = 512;

/// Where the bytes come from: a [`Stream`], or a fuzzer.
pub trait Source {
    fn poll_append(
        &mut self,
        context: &mut Context<'_>,
        buffer: &mut BytesMut,
        carried: &[u8],
        limit_bytes: usize,
    ) -> Poll<io::Result<usize>>;

    fn arrived_bytes(&self) -> usize;
}

impl Source for Stream {
    #[inline]
    fn poll_append(
        &mut self,
        context: &mut Context<'_>,
        buffer: &mut BytesMut,
        carried: &[u8],
        limit_bytes: usize,
    ) -> Poll<io::Result<usize>> {
        Stream::poll_append(self, context, buffer, carried, limit_bytes)
    }

    fn arrived_bytes(&self) -> usize {
        Stream::arrived_bytes(self)
    }
}

/// The block that a shard reads into. It stays reserved until the last request in it is finished.
#[derive(Default)]
pub struct Arena {
    block: BytesMut,
    permit: Option<Arc<Permit>>,
}

impl Arena {
    /// Room for `size_bytes`, unless memory is tight.
    fn room(&mut self, size_bytes: usize, budget: &'static Budget) -> Option<(&mut BytesMut, &Arc<Permit>)> {
        // Unfinished requests are copied out and charged, so even a block that is at hand can lead to any amount.
        if !budget.has_spare() {
            return None;
        }
        if !self.block.try_reclaim(size_bytes) {
            *self = Self::default();
            self.permit = Some(Arc::new(budget.try_reserve_spare(BLOCK_BYTES)?));
            self.block = BytesMut::with_capacity(BLOCK_BYTES);
        }
        Some((&mut self.block, self.permit.as_ref()?))
    }
}

/// A request that is being read into its own buffer.
struct Partial {
    buffer: BytesMut,
    size_bytes: usize,
    permit: Permit,
}

#[derive(Default)]
pub struct Frames {
    /// Read but not yet returned. It starts with a size.
    buffered: Bytes,
    /// Whether `buffered` keeps a shared block alive.
    pins_block: bool,
    partial: Option<Partial>,
    last_was_large: bool,
    memory_alarm: Alarm,
    /// Whether the client has sent a whole produce.
    pub has_produced: bool,
}

impl Frames {
    /// The next request, without its size.
    pub fn poll_next(
        &mut self,
        context: &mut Context<'_>,
        socket: &mut impl Source,
        memory: &Memory,
        activity: &Activity,
    ) -> Poll<Result<Bytes, Close>> {
        loop {
            if let Some(partial) = &mut self.partial {
                while partial.buffer.len() < partial.size_bytes {
                    // Taking the next size along saves a call when large requests follow one another.
                    let wanted_bytes = partial.size_bytes + SIZE_BYTES - partial.buffer.len();
                    ready!(receive(context, socket, &mut partial.buffer, &[], wanted_bytes, activity))?;
                }
                let Partial { mut buffer, size_bytes, permit } = self.partial.take().expect("it was just seen");
                self.keep(&buffer[size_bytes..]);
                buffer.truncate(size_bytes);
                activity.receiving_since_ms.set(None);
                return Poll::Ready(Ok(Permit::attach(permit, buffer)));
            }
            let size_bytes = self.buffered.first_chunk().map(|size| check_size(*size, memory)).transpose()?;
            if let Some(size_bytes) = size_bytes {
                self.last_was_large = size_bytes > SMALL_BYTES;
                if self.buffered.len() >= SIZE_BYTES + size_bytes {
                    activity.receiving_since_ms.set(None);
                    self.buffered.advance(SIZE_BYTES);
                    return Poll::Ready(Ok(self.buffered.split_to(size_bytes)));
                }
            }
            let progress = self.poll_more(context, socket, memory, activity, size_bytes);
            // If the request is large, the wait is for memory rather than for the client.
            if progress.is_pending() && self.pins_block && self.release_block(memory) && !self.last_was_large {
                activity.receiving_since_ms.update(|since| since.or(Some(activity.last_ms.get())));
            }
            ready!(progress)?;
        }
    }

    /// Lets go of the shared block before a wait. Says whether anything has been read and not yet returned.
    pub fn release_block(&mut self, memory: &Memory) -> bool {
        if std::mem::take(&mut self.pins_block) {
            let rest = std::mem::take(&mut self.buffered);
            if !rest.is_empty() {
                self.buffered = Permit::attach(memory.requests.charge(rest.len()), rest.to_vec());
            }
        }
        !self.buffered.is_empty()
    }

    /// Reads more of the request at the front, whose size may not be known yet, or reserves a buffer for it.
    fn poll_more(
        &mut self,
        context: &mut Context<'_>,
        socket: &mut impl Source,
        memory: &Memory,
        activity: &Activity,
        size_bytes: Option<usize>,
    ) -> Poll<Result<(), Close>> {
        if size_bytes.is_none_or(|size_bytes| size_bytes <= SMALL_BYTES) {
            let wanted_bytes = if self.last_was_large { CAUTIOUS_READ_BYTES } else { READ_BYTES };
            let mut arena = Network::current().arena.borrow_mut();
            if let Some((block, permit)) = arena.room(self.buffered.len() + wanted_bytes, memory.requests) {
                ready!(receive(context, socket, block, &self.buffered, wanted_bytes, activity))?;
                self.buffered = Permit::attach(permit.clone(), block.split());
                self.pins_block = true;
                return Poll::Ready(Ok(()));
            }
        }
        let Some(size_bytes) = size_bytes else {
            let mut size = BytesMut::with_capacity(SIZE_BYTES);
            ready!(receive(context, socket, &mut size, &self.buffered, SIZE_BYTES - self.buffered.len(), activity))?;
            self.keep(&size);
            return Poll::Ready(Ok(()));
        };
        let permit = match activity.is_peer.get() {
            true => memory.for_peers.try_reserve(size_bytes),
            false => self.try_reserve(memory.requests, socket, size_bytes),
        };
        let Some(permit) = permit else {
            // The wait is ours, so it does not count as the client's idleness.
            activity.touch();
            activity.receiving_since_ms.set(None);
            // An idle block would stay reserved for ever.
            Network::current().arena.take();
            return self.memory_alarm.wake_within(context, Budget::retry_delay());
        };
        let mut buffer = BytesMut::with_capacity(size_bytes + SIZE_BYTES);
        buffer.extend_from_slice(&self.buffered[SIZE_BYTES..]);
        self.keep(&[]);
        self.partial = Some(Partial { buffer, size_bytes, permit });
        activity.receiving_since_ms.set(Some(runtime::now().monotonic_ms));
        Poll::Ready(Ok(()))
    }

    /// The last sixth is for clients that have produced before, and the last sixteenth for what has wholly arrived.
    /// The largest request still fits beside the shards' blocks, since it takes half and they at most a third.
    fn try_reserve(&self, budget: &'static Budget, socket: &impl Source, size_bytes: usize) -> Option<Permit> {
        let spared_bytes = budget.limit_bytes() / if self.has_produced { 16 } else { 6 };
        budget.try_reserve_sparing(size_bytes, spared_bytes).or_else(|| {
            let has_arrived = self.buffered.len() + socket.arrived_bytes() >= SIZE_BYTES + size_bytes;
            has_arrived.then(|| budget.try_reserve(size_bytes))?
        })
    }

    fn keep(&mut self, rest: &[u8]) {
        self.buffered = Bytes::copy_from_slice(rest);
        self.pins_block = false;
    }
}

fn receive(
    context: &mut Context<'_>,
    socket: &mut impl Source,
    buffer: &mut BytesMut,
    carried: &[u8],
    limit_bytes: usize,
    activity: &Activity,
) -> Poll<Result<(), Close>> {
    let read = ready!(socket.poll_append(context, buffer, carried, limit_bytes));
    activity.on_read();
    Poll::Ready(if read? > 0 { Ok(()) } else { Err(Close::Left) })
}

fn check_size(size: [u8; SIZE_BYTES], memory: &Memory) -> Result<usize, Close> {
    let declared = i32::from_be_bytes(size);
    let size_bytes = usize::try_from(declared).map_err(|_| Close::NegativeSize(declared))?;
    let limits = [
        (memory.socket_request_max_bytes, "socket.request.max.bytes"),
        (memory.request_max_bytes(), "ringway.memory.bytes"),
    ];
    match limits.into_iter().find(|(limit_bytes, _)| size_bytes > *limit_bytes) {
        None => Ok(size_bytes),
        Some(_) if size.starts_with(&[0x16, 0x03]) => Err(Close::Tls),
        Some((limit_bytes, setting)) => Err(Close::TooLarge { size_bytes, limit_bytes, setting }),
    }
}
