//! Reads the small parts of a large frame, and has the kernel discard the rest without copying it.
//!
//! It never reads past the frame's end, so a socket with a reply waiting always polls as readable.

use std::net::TcpStream;

use rustix::net::{RecvFlags, recv};

use crate::Result;
use crate::connection::SIZE_BYTES;

/// A discard needs no memory, but the call still takes a buffer of its length.
const BUFFER_BYTES: usize = 1 << 20;
/// Below this, copying costs less than the two system calls that a discard leads to.
const SHORTEST_DISCARD_BYTES: usize = 8 << 10;
const SHORT_READ_BYTES: usize = 256;

/// Where frames come from.
pub trait Source {
    /// Blocks for at least one byte, and returns 0 at the end. With `discard` it need not fill `buffer`.
    fn receive(&mut self, buffer: &mut [u8], discard: bool) -> Result<usize>;
}

impl Source for &TcpStream {
    fn receive(&mut self, buffer: &mut [u8], discard: bool) -> Result<usize> {
        Ok(recv(*self, buffer, if discard { RecvFlags::TRUNC } else { RecvFlags::empty() })?.0)
    }
}

pub struct Skimmer {
    buffer: Vec<u8>,
    start: usize,
    end: usize,
    /// The part of the frame that is still in the socket.
    unreceived_bytes: usize,
    /// Doubles with each read and falls back after a discard, which suits small and large batches.
    read_ahead_bytes: usize,
}

pub struct Frame<'a> {
    skimmer: &'a mut Skimmer,
    source: &'a mut dyn Source,
}

impl Skimmer {
    pub fn new() -> Self {
        Self { buffer: vec![0; BUFFER_BYTES], start: 0, end: 0, unreceived_bytes: 0, read_ahead_bytes: 0 }
    }

    /// Blocks until the next frame begins. The caller must `finish` it.
    pub fn next_frame<'a>(&'a mut self, source: &'a mut dyn Source) -> Result<Frame<'a>> {
        (self.unreceived_bytes, self.read_ahead_bytes) = (SIZE_BYTES, SIZE_BYTES);
        let mut frame = Frame { skimmer: self, source };
        let size = frame.take().map_err(|error| format!("no reply from the broker: {error}"))?;
        frame.skimmer.unreceived_bytes = u32::from_be_bytes(size) as usize;
        frame.skimmer.read_ahead_bytes = SHORT_READ_BYTES;
        Ok(frame)
    }

    /// Receives between one and `most_bytes` bytes at `end`.
    fn receive(&mut self, source: &mut dyn Source, most_bytes: usize, discard: bool) -> Result<usize> {
        if self.unreceived_bytes == 0 {
            return Err("a reply is shorter than its fields".into());
        }
        let most_bytes = most_bytes.min(self.unreceived_bytes).min(BUFFER_BYTES - self.end);
        let received_bytes = source.receive(&mut self.buffer[self.end..][..most_bytes], discard)?;
        if received_bytes == 0 {
            return Err("the broker closed a connection".into());
        }
        self.unreceived_bytes -= received_bytes;
        Ok(received_bytes)
    }

    fn read_more(&mut self, source: &mut dyn Source) -> Result<()> {
        self.buffer.copy_within(self.start..self.end, 0);
        (self.start, self.end) = (0, self.end - self.start);
        self.end += self.receive(source, self.read_ahead_bytes, false)?;
        self.read_ahead_bytes = (self.read_ahead_bytes * 2).min(BUFFER_BYTES);
        Ok(())
    }
}

impl Frame<'_> {
    pub fn take<const N: usize>(&mut self) -> Result<[u8; N]> {
        let skimmer = &mut *self.skimmer;
        loop {
            if let Some(&bytes) = skimmer.buffer[skimmer.start..skimmer.end].first_chunk() {
                skimmer.start += N;
                return Ok(bytes);
            }
            skimmer.read_more(self.source)?;
        }
    }

    pub fn skip(&mut self, mut bytes: usize) -> Result<()> {
        let skimmer = &mut *self.skimmer;
        while bytes > skimmer.end - skimmer.start {
            bytes -= skimmer.end - skimmer.start;
            (skimmer.start, skimmer.end) = (0, 0);
            if bytes < SHORTEST_DISCARD_BYTES {
                skimmer.read_more(self.source)?;
            } else {
                bytes -= skimmer.receive(self.source, bytes, true)?;
                skimmer.read_ahead_bytes = SHORT_READ_BYTES;
            }
        }
        skimmer.start += bytes;
        Ok(())
    }

    pub fn varint(&mut self) -> Result<usize> {
        let mut value = 0;
        for shift in (0..32).step_by(7) {
            let [byte] = self.take()?;
            value |= usize::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok(value);
            }
        }
        Err("a varint in a reply is longer than five bytes".into())
    }

    /// The length of a compact array or string. Null counts as empty.
    pub fn length(&mut self) -> Result<usize> {
        Ok(self.varint()?.saturating_sub(1))
    }

    pub fn skip_tagged_fields(&mut self) -> Result<()> {
        for _ in 0..self.varint()? {
            self.varint()?;
            let bytes = self.varint()?;
            self.skip(bytes)?;
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<()> {
        self.skip(self.skimmer.end - self.skimmer.start + self.skimmer.unreceived_bytes)
    }
}
