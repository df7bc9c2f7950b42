//! One deadline for all reads and writes of a blocking connection, so that the other end gains nothing by trickling.

use std::io::{self, Read, Write};
use std::time::{Duration, Instant};

use super::BlockingStream;

/// It changes the socket's timeouts, and does not put them back.
pub struct Timed<'a> {
    stream: &'a BlockingStream,
    deadline: Instant,
}

impl<'a> Timed<'a> {
    pub fn new(stream: &'a BlockingStream, limit: Duration) -> Self {
        Self { stream, deadline: Instant::now() + limit }
    }

    /// Leaves at most `limit` from now.
    pub fn shorten(&mut self, limit: Duration) {
        self.deadline = Instant::now().checked_add(limit).map_or(self.deadline, |other| other.min(self.deadline));
    }

    fn left(&self) -> io::Result<Option<Duration>> {
        let left = self.deadline.saturating_duration_since(Instant::now());
        if left.is_zero() { Err(io::ErrorKind::TimedOut.into()) } else { Ok(Some(left)) }
    }
}

impl Read for Timed<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.stream.read_with(buffer, |socket| socket.set_read_timeout(self.left()?))
    }
}

impl Write for Timed<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.stream.socket().set_write_timeout(self.left()?)?;
        self.stream.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
