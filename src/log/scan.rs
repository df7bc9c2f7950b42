//! Finds batches in a segment, scanning on from a position that its index gave.
//!
//! `from` is always a batch boundary, and `end` the end of the written bytes. Checksums are not verified here; a
//! header that makes no sense is an `InvalidData` error.

use std::io;

use super::file::SegmentFile;
use crate::record::{self, Batch, BatchHeader, HEADER_BYTES, Inflater, MARKER_MAX_BYTES, Marker};
use crate::types::{LeaderEpoch, Offset};

/// With the default `index.interval.bytes`, one window holds every header between two index entries.
const WINDOW_BYTES: usize = 4096 + HEADER_BYTES;

/// Somewhere to read a segment's bytes from. Its errors, such as `WouldBlock`, reach the caller unchanged.
pub trait ReadAt {
    /// Fills the start of `buffer`, and says how much of it. Zero means the end.
    fn read_at(&self, position: u64, buffer: &mut [u8]) -> io::Result<usize>;
}

impl ReadAt for [u8] {
    fn read_at(&self, position: u64, buffer: &mut [u8]) -> io::Result<usize> {
        io::Read::read(&mut self.get(position as usize..).unwrap_or_default(), buffer)
    }
}

/// A record that a search by time found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TimestampMatch {
    pub offset: Offset,
    pub timestamp: i64,
    pub leader_epoch: Option<LeaderEpoch>,
}

/// Steps from header to header through a window on the stack.
pub(super) struct Headers<'a, S: ?Sized> {
    source: &'a S,
    position: u64,
    end: u64,
    window: [u8; WINDOW_BYTES],
    window_position: u64,
    window_bytes: usize,
}

impl<'a, S: ReadAt + ?Sized> Headers<'a, S> {
    pub fn new(source: &'a S, from: u64, end: u64) -> Self {
        Self { source, position: from, end, window: [0; WINDOW_BYTES], window_position: from, window_bytes: 0 }
    }

    /// The next batch and its position, if all of it lies before the end.
    fn next_whole(&mut self) -> io::Result<Option<(u64, BatchHeader)>> {
        let position = self.position;
        if position + HEADER_BYTES as u64 > self.end {
            return Ok(None);
        }
        if position + HEADER_BYTES as u64 > self.window_position + self.window_bytes as u64 {
            self.refill()?;
        }
        let bytes = &self.window[(position - self.window_position) as usize..self.window_bytes];
        let header = BatchHeader::parse(bytes).map_err(|error| damage(position, error))?;
        if position + header.size_bytes() as u64 > self.end {
            return Ok(None);
        }
        self.position += header.size_bytes() as u64;
        Ok(Some((position, header)))
    }

    fn marker(&self, position: u64, header: BatchHeader) -> io::Result<Option<Marker>> {
        if !header.is_control() || header.size_bytes() > MARKER_MAX_BYTES {
            return Ok(None);
        }
        let mut buffer = [0; MARKER_MAX_BYTES];
        let bytes = &mut buffer[..header.size_bytes()];
        let held = &self.window[(position - self.window_position) as usize..self.window_bytes];
        let mut filled = held.len().min(bytes.len());
        bytes[..filled].copy_from_slice(&held[..filled]);
        while filled < bytes.len() {
            match self.source.read_at(position + filled as u64, &mut bytes[filled..])? {
                0 => return Err(damage(position, "the file ends early")),
                count => filled += count,
            }
        }
        Ok(Marker::read(Batch { header, bytes }))
    }

    /// The next batch that is `wanted`. The end must be a batch boundary.
    pub fn find(&mut self, wanted: impl Fn(&BatchHeader) -> bool) -> io::Result<Option<(u64, BatchHeader)>> {
        while let Some((position, header)) = self.next_whole()? {
            if wanted(&header) {
                return Ok(Some((position, header)));
            }
        }
        if self.position < self.end { Err(damage(self.position, "a batch runs past the end")) } else { Ok(None) }
    }

    fn refill(&mut self) -> io::Result<()> {
        let length = (self.end - self.position).min(WINDOW_BYTES as u64) as usize;
        (self.window_position, self.window_bytes) = (self.position, 0);
        while self.window_bytes < HEADER_BYTES {
            let position = self.position + self.window_bytes as u64;
            match self.source.read_at(position, &mut self.window[self.window_bytes..length])? {
                0 => return Err(damage(position, "the file ends early")),
                count => self.window_bytes += count,
            }
        }
        Ok(())
    }
}

fn damage(position: u64, cause: impl std::fmt::Display) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("at byte {position}, {cause}"))
}

/// The position and header of the first batch whose last offset is at least `offset`.
pub fn find_offset(
    source: &(impl ReadAt + ?Sized),
    from: u64,
    end: u64,
    offset: Offset,
) -> io::Result<Option<(u64, BatchHeader)>> {
    Headers::new(source, from, end).find(|header| header.last_offset() >= offset)
}

/// Gives `visit` the header of each batch that lies wholly below `offset`, and its marker if it is one.
pub fn visit_below(
    source: &(impl ReadAt + ?Sized),
    from: u64,
    end: u64,
    offset: Offset,
    mut visit: impl FnMut(&BatchHeader, Option<Marker>),
) -> io::Result<()> {
    let mut headers = Headers::new(source, from, end);
    while let Some((position, header)) = headers.next_whole()?.filter(|(_, header)| header.last_offset() < offset) {
        visit(&header, headers.marker(position, header)?);
    }
    Ok(())
}

/// The last batch boundary that is not after `limit`, and at least `from`. Nothing at or after `limit` is read.
pub fn last_boundary(source: &(impl ReadAt + ?Sized), from: u64, limit: u64) -> io::Result<u64> {
    let mut headers = Headers::new(source, from, limit);
    while headers.next_whole()?.is_some() {}
    Ok(headers.position)
}

/// The first record, from `min_offset` on, whose timestamp is at least `timestamp`. It blocks.
pub fn find_timestamp(
    file: &SegmentFile,
    from: u64,
    end: u64,
    timestamp: i64,
    min_offset: Offset,
    inflater: &mut Inflater,
) -> io::Result<Option<TimestampMatch>> {
    let mut headers = Headers::new(file, from, end);
    let may_match = |header: &BatchHeader| header.max_timestamp() >= timestamp && header.last_offset() >= min_offset;
    while let Some((position, header)) = headers.find(may_match)? {
        let batch = file.read_at(position, header.size_bytes())?;
        let found = record::first_record_at_or_after(&batch, timestamp, min_offset, inflater);
        if let Some(found) = found.map_err(|error| damage(position, error))? {
            let leader_epoch = header.leader_epoch();
            return Ok(Some(TimestampMatch { offset: found.offset, timestamp: found.timestamp, leader_epoch }));
        }
    }
    Ok(None)
}
