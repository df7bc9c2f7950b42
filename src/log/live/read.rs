//! Finds the batches that a fetch asks for.
//!
//! What is in memory, the page cache's or our own, is answered on the spot. Anything else is read by a helper
//! thread, so a consumer of old data never stalls the shard.

use std::io;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use smallvec::smallvec;

use super::Log;
use crate::config::IoMode;
use crate::log::file::SegmentFile;
use crate::log::index::SegmentIndex;
use crate::log::records::Lease;
use crate::log::scan::{self, ReadAt};
use crate::log::{Piece, Records};
use crate::record;
use crate::runtime::{self, Budget, LogThrottle, Permit, file};
use crate::types::Offset;

/// Up to this size a range is copied, which costs less than a `sendfile` call of its own.
const COPY_MAX_BYTES: usize = 16 << 10;
/// The most that one partition reads from the disk for one fetch, unless its first batch is larger.
const DISK_READ_MAX_BYTES: usize = 4 << 20;
/// A fetch that finds no memory for this long is answered without the partition's records.
const MEMORY_WAIT_MAX: Duration = Duration::from_millis(100);

#[derive(Debug, PartialEq, Eq)]
pub enum ReadError {
    OutOfRange,
    /// The log was deleted or is being cut, or the node is stopping.
    Closed,
    /// The cause is in the broker's log.
    Storage,
}

/// Who reads, which decides how far and with whose memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reader {
    /// Up to the last stable offset.
    Committed,
    /// Up to the high watermark.
    Consumer,
    /// Up to the end.
    Follower,
}

/// One read's bounds.
#[derive(Clone, Copy)]
pub(super) struct Wanted {
    pub offset: Offset,
    /// No batch that reaches this offset is read.
    pub until: Offset,
    pub max_bytes: usize,
    pub at_least_one: bool,
    memory: &'static Budget,
}

/// An open segment. It is borrowed from the log, so nothing may wait while it exists.
pub(super) struct Opened<'a> {
    pub file: &'a Arc<SegmentFile>,
    pub index: &'a SegmentIndex,
    pub written_bytes: u64,
    /// Every batch that is written lies below this.
    end_offset: Offset,
    lease: &'a Lease,
}

/// A file that fails with `WouldBlock` rather than wait for the disk.
struct Cached<'a>(&'a SegmentFile, u64);

impl ReadAt for Cached<'_> {
    fn read_at(&self, position: u64, buffer: &mut [u8]) -> io::Result<usize> {
        let size_bytes = buffer.len().min(self.1.saturating_sub(position) as usize);
        file::read_cached(self.0, &mut buffer[..size_bytes], position).map(|()| size_bytes)
    }
}

enum Attempt {
    Read(Option<Records>),
    /// The file, and the range of it in which to look.
    OnDisk(Arc<SegmentFile>, Range<u64>, Lease),
}

impl Log {
    /// Whole batches of one segment, from the one that holds `offset` on, up to `max_bytes`.
    ///
    /// With `at_least_one`, the first batch is given even if it is larger.
    pub async fn read(
        self: &Rc<Self>,
        reader: Reader,
        offset: Offset,
        max_bytes: usize,
        at_least_one: bool,
    ) -> Result<Records, ReadError> {
        let (until, memory) = match reader {
            Reader::Committed => (self.stable_offset(), self.storage.limits.replies),
            Reader::Consumer => (self.high_watermark(), self.storage.limits.replies),
            Reader::Follower => (Offset(i64::MAX), self.storage.limits.for_peers),
        };
        let mut wanted = Wanted { offset, until, max_bytes, at_least_one, memory };
        loop {
            let (base_offset, next_base) = {
                let mut state = self.state.borrow_mut();
                if state.is_cutting {
                    return Err(ReadError::Closed);
                }
                if !(state.start_offset..=state.end_offset).contains(&wanted.offset) {
                    return Err(ReadError::OutOfRange);
                }
                if self.dir.folder().io_mode == IoMode::Direct {
                    state.recent.follow();
                }
                let end_offset = until.min(state.end_offset);
                if wanted.offset >= end_offset || max_bytes == 0 && !at_least_one {
                    return Ok(Records { has_more: wanted.offset < end_offset, ..Records::default() });
                }
                let place = state.place_of(wanted.offset);
                let next_base = state.segments.get(place + 1).map(|segment| segment.base_offset);
                let next_base = next_base.filter(|base| *base < end_offset);
                if let Some(records) = state.recent.read(wanted) {
                    return Ok(Records { is_backlog: next_base.is_some(), ..records });
                }
                (state.segments[place].base_offset, next_base)
            };
            let found = match self.with_segment(base_offset, |segment| self.try_read(segment, wanted)).await? {
                None => continue,
                Some(Attempt::Read(found)) => found,
                Some(Attempt::OnDisk(file, span, lease)) => Box::pin(self.read_disk(file, span, lease, wanted)).await?,
            };
            match (found, next_base) {
                (Some(records), _) => {
                    let is_backlog = next_base.is_some();
                    return Ok(Records { has_more: records.has_more || is_backlog, is_backlog, ..records });
                }
                // Compaction took the rest of this segment.
                (None, Some(next_base)) => wanted.offset = next_base,
                (None, None) => return Ok(Records::default()),
            }
        }
    }

    /// Calls `look` with a segment once it is open, or gives `None` if it no longer exists.
    pub(super) async fn with_segment<T>(
        self: &Rc<Self>,
        base_offset: Offset,
        look: impl Fn(Opened<'_>) -> io::Result<T>,
    ) -> Result<Option<T>, ReadError> {
        loop {
            {
                let state = &mut *self.state.borrow_mut();
                if state.is_closed || state.is_cutting {
                    return Err(ReadError::Closed);
                }
                let place = state.place_of(base_offset);
                let (segment, end_offset, lease) = (&mut state.segments[place], state.end_offset, &state.lease);
                if segment.base_offset != base_offset {
                    return Ok(None);
                }
                segment.was_used = true;
                if let (Some(file), Some(index)) = (&segment.file, &segment.index) {
                    let looked = look(Opened { file, index, written_bytes: segment.written_bytes, end_offset, lease });
                    return looked.map(Some).map_err(|error| self.report(&error));
                }
            }
            Box::pin(self.load(base_offset)).await.map_err(|error| self.report(&error))?;
        }
    }

    fn try_read(&self, segment: Opened<'_>, wanted: Wanted) -> io::Result<Attempt> {
        let from = segment.index.position_for_offset(wanted.offset);
        if self.dir.folder().io_mode == IoMode::PageCache {
            match self.read_cached(&segment, from, wanted) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                found => return found.map(Attempt::Read),
            }
        }
        Ok(Attempt::OnDisk(segment.file.clone(), from..segment.written_bytes, segment.lease.clone()))
    }

    fn read_cached(&self, segment: &Opened<'_>, from: u64, wanted: Wanted) -> io::Result<Option<Records>> {
        let Opened { file, index, mut written_bytes, end_offset, lease } = *segment;
        let source = Cached(file, written_bytes);
        let Some((position, first)) = scan::find_offset(&source, from, written_bytes, wanted.offset)? else {
            return Ok(None);
        };
        if first.last_offset() >= wanted.until {
            return Ok(Some(Records::default()));
        }
        if wanted.until < end_offset.min(index.next_offset()) {
            let near = index.position_for_offset(wanted.until).max(position);
            // A consumer that is far behind stops short of the high watermark anyway.
            if near <= position + wanted.max_bytes as u64 {
                let beyond = scan::find_offset(&source, near, written_bytes, wanted.until)?;
                written_bytes = beyond.map_or(written_bytes, |(position, _)| position);
            }
        }
        let first_batch_bytes = first.size_bytes();
        let limit = position + wanted.max_bytes as u64;
        let end = match first_batch_bytes > wanted.max_bytes {
            true if wanted.at_least_one => position + first_batch_bytes as u64,
            true => return Ok(Some(Records { has_more: true, ..Records::default() })),
            false if limit >= written_bytes => written_bytes,
            false => scan::last_boundary(&source, index.position_at_or_before(limit).max(position), limit)?,
        };
        let size_bytes = (end - position) as usize;
        let memory = (size_bytes <= COPY_MAX_BYTES).then(|| wanted.memory.try_reserve_spare(size_bytes));
        let piece = match memory.flatten() {
            Some(permit) => {
                let mut copy = vec![0; size_bytes];
                file::read_cached(&**file, &mut copy, position)?;
                Piece::Memory(Permit::attach(permit, copy))
            }
            None if self.may_lend_file() && file::is_cached(&**file, position, size_bytes as u64) => {
                Piece::File { file: file.clone(), lease: lease.clone(), position, size_bytes }
            }
            None => return Err(io::ErrorKind::WouldBlock.into()),
        };
        Ok(Some(Records {
            file_end_bound: matches!(piece, Piece::File { .. }).then(|| index.offset_bound(end)),
            pieces: smallvec![piece],
            first_batch_bytes,
            has_more: end < written_bytes,
            is_backlog: false,
        }))
    }

    async fn read_disk(
        &self,
        file: Arc<SegmentFile>,
        Range { start: from, end }: Range<u64>,
        lease: Lease,
        wanted: Wanted,
    ) -> Result<Option<Records>, ReadError> {
        let nothing_yet = Records { has_more: true, ..Records::default() };
        let mut size_bytes = wanted.max_bytes.min(DISK_READ_MAX_BYTES).min((end - from) as usize);
        // A second round is needed only if the first batch is larger than what was reserved.
        loop {
            let Some(permit) = self.reserve_for_read(size_bytes, wanted).await else { return Ok(Some(nothing_yet)) };
            let file = file.clone();
            let read = move || {
                let Some((position, first)) = scan::find_offset(&*file, from, end, wanted.offset)? else {
                    return Ok(None);
                };
                let mut bytes = scan::read_batches(&file, position, end, wanted.offset, size_bytes, false)?;
                let mut has_more = position + (bytes.len() as u64) < end && first.last_offset() < wanted.until;
                let visible = record::batches(&bytes).flatten().take_while(|it| it.header.last_offset() < wanted.until);
                let visible_bytes = visible.map(|batch| batch.bytes.len()).sum();
                has_more &= visible_bytes == bytes.len();
                bytes.truncate(visible_bytes);
                Ok(Some((first.size_bytes(), has_more, bytes)))
            };
            let found: io::Result<_> = self.dir.disk().reads.run(read).await;
            if lease.is_revoked() {
                return Err(ReadError::Closed);
            }
            let Some((first_batch_bytes, has_more, bytes)) = found.map_err(|error| self.report(&error))? else {
                return Ok(None);
            };
            if !bytes.is_empty() {
                let pieces = smallvec![Piece::Memory(Permit::attach(permit, bytes))];
                return Ok(Some(Records {
                    pieces,
                    first_batch_bytes,
                    file_end_bound: None,
                    has_more,
                    is_backlog: false,
                }));
            }
            if !has_more {
                return Ok(Some(Records::default()));
            }
            if first_batch_bytes > wanted.max_bytes && !wanted.at_least_one {
                return Ok(Some(nothing_yet));
            }
            size_bytes = first_batch_bytes;
        }
    }

    /// The fetch's other partitions may hold the very memory that this needs. So only a fetch that has nothing
    /// yet waits, and not for long.
    async fn reserve_for_read(&self, size_bytes: usize, wanted: Wanted) -> Option<Permit> {
        let replies = wanted.memory;
        if !wanted.at_least_one {
            return replies.try_reserve(size_bytes);
        }
        let mut permit = runtime::timeout(MEMORY_WAIT_MAX, replies.reserve(size_bytes)).await?;
        permit.resize(size_bytes);
        Some(permit)
    }

    /// A failed read loses nothing, so the folder stays in service.
    pub(super) fn report(&self, error: &io::Error) -> ReadError {
        thread_local!(static THROTTLE: LogThrottle = LogThrottle::default());
        if let Some(suppressed) = THROTTLE.with(|throttle| throttle.admit(runtime::now().monotonic_ms)) {
            tracing::error!("cannot read a segment in {}: {error}{suppressed}", self.dir.path().display());
        }
        ReadError::Storage
    }

    /// Drops the recent writes that no consumer has asked for since the last call.
    pub fn forget_unread(&self) {
        self.state.borrow_mut().recent.forget_if_unread();
    }
}
