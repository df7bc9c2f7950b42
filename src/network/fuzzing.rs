//! Cuts frames without a socket, and holds the result against the plain reading of the same bytes.

use std::io;
use std::task::{Context, Poll, Waker};

use bytes::{Bytes, BytesMut};

use super::frames::{Frames, Source};
use super::watchdog::Activity;
use super::{Close, Network};
use crate::config::BrokerConfig;
use crate::shard::Memory;

pub const FRAME_MAX_BYTES: usize = 600 << 10;
/// Enough that no read of a few MiB has to wait for memory, which would take a shard's timer.
const MEMORY_BYTES: usize = 256 << 20;

/// How a connection's bytes arrive.
#[derive(Debug)]
pub struct Arrival<'a> {
    /// The most that each read brings, where 0 is a read that would block. After these, reads bring all there is.
    pub pieces: &'a [usize],
    /// Whether others hold so much memory that the shard reads into no shared block.
    pub is_tight: bool,
    pub is_peer: bool,
}

struct Pieces<'a> {
    rest: &'a [u8],
    sizes: std::slice::Iter<'a, usize>,
}

impl Source for Pieces<'_> {
    fn poll_append(
        &mut self,
        _: &mut Context<'_>,
        buffer: &mut BytesMut,
        carried: &[u8],
        limit_bytes: usize,
    ) -> Poll<io::Result<usize>> {
        assert!(limit_bytes > 0, "a read of nothing would look like a hang-up");
        assert!(buffer.capacity() - buffer.len() >= carried.len() + limit_bytes, "a socket needs the room");
        let size_bytes = match self.sizes.next() {
            Some(0) => return Poll::Pending,
            Some(piece_bytes) => limit_bytes.min(*piece_bytes),
            None => limit_bytes,
        };
        let size_bytes = size_bytes.min(self.rest.len());
        if size_bytes > 0 {
            buffer.extend_from_slice(carried);
            buffer.extend_from_slice(self.rest.split_off(..size_bytes).expect("that much is left"));
        }
        Poll::Ready(Ok(size_bytes))
    }

    fn arrived_bytes(&self) -> usize {
        self.rest.len()
    }
}

/// Panics unless `sent` is cut as its sizes say, ends for the right reason, and all memory comes back.
pub fn check_cutting(sent: &[u8], arrival: &Arrival<'_>) {
    thread_local!(static MEMORY: Memory = {
        let config = BrokerConfig::from_pairs(&[("socket.request.max.bytes", &FRAME_MAX_BYTES.to_string())]);
        Memory::new(MEMORY_BYTES, 1, &config.expect("the setting is valid"))
    });
    MEMORY.with(|memory| {
        let others = arrival.is_tight.then(|| memory.requests.charge(memory.requests.limit_bytes() / 2));
        let (frames, close) = cut(sent, arrival, memory);
        let mut rest = sent;
        for frame in frames {
            let size = (frame.len() as u32).to_be_bytes();
            rest = rest.strip_prefix(&size).and_then(|rest| rest.strip_prefix(&*frame)).expect("it is what was sent");
        }
        match (rest.first_chunk().map(|size| i32::from_be_bytes(*size)), close) {
            (None, Close::Left) | (Some(..0), Close::NegativeSize(_)) => {}
            (Some(size), Close::Left) => assert!((rest.len() - 3..=FRAME_MAX_BYTES).contains(&(size as usize))),
            (Some(size @ 0..), Close::TooLarge { .. } | Close::Tls) => assert!(size as usize > FRAME_MAX_BYTES),
            (size, close) => panic!("at a size of {size:?}, the connection was closed because {close}"),
        }
        drop((others, Network::current().arena.take()));
        assert_eq!((memory.requests.used_bytes(), memory.for_peers.used_bytes()), (0, 0));
    });
}

/// All frames are kept to the end, so that it shows if a later read writes over one.
fn cut(sent: &[u8], arrival: &Arrival<'_>, memory: &Memory) -> (Vec<Bytes>, Close) {
    let mut source = Pieces { rest: sent, sizes: arrival.pieces.iter() };
    let (mut cutter, activity, mut frames) = (Frames::default(), Activity::default(), Vec::new());
    activity.is_peer.set(arrival.is_peer);
    loop {
        match cutter.poll_next(&mut Context::from_waker(Waker::noop()), &mut source, memory, &activity) {
            Poll::Ready(Ok(frame)) => frames.push(frame),
            Poll::Ready(Err(close)) => return (frames, close),
            Poll::Pending => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_are_cut_alike_however_their_bytes_arrive() {
        for seed in 0..500 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut of_any_magnitude = |max: usize| random.usize(..=max) >> random.u32(..20);
            let mut sent = Vec::new();
            for number in 0..of_any_magnitude(1 << 20) % 12 {
                let size_bytes = of_any_magnitude(FRAME_MAX_BYTES);
                sent.extend((size_bytes as u32).to_be_bytes());
                sent.extend(Vec::from_iter(number as u8..=250).repeat(size_bytes / 200 + 1).drain(..size_bytes));
            }
            let pieces = Vec::from_iter((0..200).map(|_| of_any_magnitude(1 << 17)));
            match seed % 5 {
                0 => sent.truncate(random.usize(..=sent.len())),
                1 => sent.extend(random.u32(..).to_be_bytes()),
                _ => {}
            }
            check_cutting(&sent, &Arrival { pieces: &pieces, is_tight: random.bool(), is_peer: random.bool() });
        }
    }
}
