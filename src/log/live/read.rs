//! Finds the batches that a fetch asks for.
//!
//! What is in memory, the page cache's or our own, is answered on the spot. Anything else is read by a helper
//! thread, so a consumer of old data never stalls the shard.
//!
//! What has lain on the disk has its headers checked. The helper verifies checksums too, and decides every doubtful case.

use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use smallvec::smallvec;

use super::Log;
use crate::config::IoMode;
use crate::log::chain::Chain;
use crate::log::damage::Damage;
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
/// The most that one partition reads from the disk, or checks, for one fetch, unless its first batch is larger.
const DISK_READ_MAX_BYTES: usize = 4 << 20;
/// A fetch that finds no memory for this long is answered without the partition's records.
const MEMORY_WAIT_MAX: Duration = Duration::from_millis(100);

#[derive(Debug, PartialEq, Eq)]
pub enum ReadError {
    OutOfRange,
    /// The log was deleted or is being cut, or the node is stopping.
    Closed,
    /// The cause of this and the next is in the broker's log.
    Storage,
    Damaged,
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
    /// Every batch that is written to it lies below this.
    end_offset: Offset,
    /// `None` if the segment is known to be damaged.
    trusted_from: Option<u64>,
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
    Read(Records),
    OnDisk(Arc<SegmentFile>, Chain, Lease),
}

/// Why a segment gave neither records nor an error.
enum Miss {
    /// It ends before the offset, and rightly so.
    Gap,
    /// What was wrong with it may no longer be.
    Replaced,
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
                Some(Attempt::Read(records)) => Ok(records),
                Some(Attempt::OnDisk(file, chain, lease)) => {
                    Box::pin(self.read_disk(file, chain, lease, wanted)).await?
                }
            };
            match (found, next_base) {
                (Ok(records), _) => {
                    let is_backlog = next_base.is_some();
                    return Ok(Records { has_more: records.has_more || is_backlog, is_backlog, ..records });
                }
                (Err(Miss::Replaced), _) => {}
                (Err(Miss::Gap), Some(next_base)) => wanted.offset = next_base,
                (Err(Miss::Gap), None) => return Ok(Records::default()),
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
                let end_offset = state.end_of(place);
                let (segment, lease) = (&mut state.segments[place], &state.lease);
                if segment.base_offset != base_offset {
                    return Ok(None);
                }
                segment.was_used = true;
                if let (Some(file), Some(index)) = (&segment.file, &segment.index) {
                    let (written_bytes, trusted_from) = (segment.written_bytes, segment.trusted_from);
                    let trusted_from = Some(trusted_from).filter(|_| segment.diagnosis.is_none());
                    let looked = look(Opened { file, index, written_bytes, end_offset, trusted_from, lease });
                    return looked.map(Some).map_err(|error| self.report(&error));
                }
            }
            Box::pin(self.load(base_offset)).await.map_err(|error| self.report(&error))?;
        }
    }

    fn try_read(&self, segment: Opened<'_>, wanted: Wanted) -> io::Result<Attempt> {
        let chain = Chain::to(wanted.offset, segment.index, segment.written_bytes, segment.end_offset);
        let cached = segment.trusted_from.filter(|_| self.dir.folder().io_mode == IoMode::PageCache);
        Ok(match cached.map(|trusted_from| self.read_cached(&segment, chain, trusted_from, wanted)) {
            Some(Ok(records)) => Attempt::Read(records),
            _ => Attempt::OnDisk(segment.file.clone(), chain, segment.lease.clone()),
        })
    }

    /// Any failure, be it only a doubt, leaves the read to a helper thread.
    fn read_cached(
        &self,
        segment: &Opened<'_>,
        chain: Chain,
        trusted_from: u64,
        mut wanted: Wanted,
    ) -> io::Result<Records> {
        let Opened { file, index, mut written_bytes, end_offset, lease, .. } = *segment;
        let source = Cached(file, written_bytes);
        let found = scan::find_offset(&source, chain.from, written_bytes, wanted.offset)?;
        let found = found.filter(|(_, first)| first.base_offset() <= wanted.offset);
        let (position, first) = found.ok_or(io::ErrorKind::WouldBlock)?;
        if position < trusted_from {
            wanted.max_bytes = wanted.max_bytes.min(DISK_READ_MAX_BYTES.max(first.size_bytes()));
            if !chain.is_unbroken(&source, position + wanted.max_bytes.max(first.size_bytes()) as u64)? {
                return Err(io::ErrorKind::WouldBlock.into());
            }
        }
        if first.last_offset() >= wanted.until {
            return Ok(Records::default());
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
            true => return Ok(Records { has_more: true, ..Records::default() }),
            false if limit >= written_bytes => written_bytes,
            false => scan::last_boundary(&source, index.position_at_or_before(limit).max(position), limit)?,
        };
        let size_bytes = (end - position) as usize;
        let memory = (size_bytes <= COPY_MAX_BYTES).then(|| wanted.memory.try_reserve_spare(size_bytes));
        let pieces = match memory.flatten() {
            Some(permit) => {
                let mut copy = vec![0; size_bytes];
                file::read_cached(&**file, &mut copy, position)?;
                smallvec![Piece::Memory(Permit::attach(permit, copy))]
            }
            None if self.may_lend_file() && file::is_cached(&**file, position, size_bytes as u64) => {
                Piece::lend(file, lease, position, size_bytes)?
            }
            None => return Err(io::ErrorKind::WouldBlock.into()),
        };
        Ok(Records {
            file_end_bound: matches!(pieces.last(), Some(Piece::File { .. })).then(|| index.offset_bound(end)),
            pieces,
            first_batch_bytes,
            has_more: end < written_bytes,
            is_backlog: false,
        })
    }

    async fn read_disk(
        &self,
        file: Arc<SegmentFile>,
        chain: Chain,
        lease: Lease,
        wanted: Wanted,
    ) -> Result<Result<Records, Miss>, ReadError> {
        let (nothing_yet, swaps) =
            (Records { has_more: true, ..Records::default() }, self.state.borrow().compaction.swaps);
        let mut size_bytes =
            wanted.max_bytes.min(DISK_READ_MAX_BYTES).min(chain.end.saturating_sub(chain.from) as usize);
        // The kernel reads ahead, so what comes from the page cache next may have come from the disk.
        self.state.borrow_mut().segment(chain.base_offset).into_iter().for_each(|it| it.trusted_from = chain.end);
        // A second round is needed only if the first batch is larger than what was reserved.
        loop {
            let Some(permit) = self.reserve_for_read(size_bytes, wanted).await else { return Ok(Ok(nothing_yet)) };
            let file = file.clone();
            let read = move || {
                let Some(first) = chain.find(&file, wanted.offset)? else { return Ok(None) };
                let mut bytes = chain.read(&file, first, size_bytes)?;
                let visible = record::batches(&bytes).flatten().take_while(|it| it.header.last_offset() < wanted.until);
                let visible_bytes = visible.map(|batch| batch.bytes.len()).sum();
                let has_more = first.position + (bytes.len() as u64) < chain.end && visible_bytes == bytes.len();
                bytes.truncate(visible_bytes);
                Ok(Some((first.header.size_bytes(), has_more, bytes)))
            };
            let found: io::Result<_> = self.dir.disk().reads.run(read).await;
            if lease.is_revoked() {
                return Err(ReadError::Closed);
            }
            let (first_batch_bytes, has_more, bytes) = match found {
                Ok(Some(found)) => found,
                Ok(None) => return Ok(Err(Miss::Gap)),
                Err(_) if self.state.borrow().compaction.swaps != swaps => return Ok(Err(Miss::Replaced)),
                Err(error) => return Err(self.report_at(wanted.offset, &error)),
            };
            if !bytes.is_empty() {
                let pieces = smallvec![Piece::Memory(Permit::attach(permit, bytes))];
                return Ok(Ok(Records {
                    pieces,
                    first_batch_bytes,
                    file_end_bound: None,
                    has_more,
                    is_backlog: false,
                }));
            }
            if !has_more {
                return Ok(Ok(Records::default()));
            }
            if first_batch_bytes > wanted.max_bytes && !wanted.at_least_one {
                return Ok(Ok(nothing_yet));
            }
            size_bytes = first_batch_bytes;
        }
    }

    fn report_at(&self, offset: Offset, error: &io::Error) -> ReadError {
        let Some(damage) = Damage::of_error(error, offset) else { return self.report(error) };
        self.note_damage(damage);
        ReadError::Damaged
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
