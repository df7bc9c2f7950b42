//! Opens segments when they are needed, and closes the least used when a shard has too many.
//!
//! - Closing is always safe: whoever is using a file holds a reference of their own.
//! - A file counts until its last user lets go. Whoever waits for a slot holds none, and replies, which a client
//!   can hold up, never get the last ones. So that wait always ends.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::Duration;

use super::{Log, Segment, Unavailable};
use crate::log::file::{SegmentFile, Slot};
use crate::log::index::SegmentIndex;
use crate::log::storage::with_descriptors;
use crate::runtime;
use crate::types::Offset;

/// How often to look for a name or a slot that another thread may give back.
const RETRY: Duration = Duration::from_millis(2);

thread_local! {
    /// This shard's open segments, longest unexamined first.
    static OPEN: RefCell<VecDeque<(Weak<Log>, Offset)>> = RefCell::default();
    static SLOT: Slot = Slot::default();
}

fn slots_taken() -> usize {
    SLOT.with(Arc::strong_count) - 1
}

impl Segment {
    pub(super) fn use_file(&mut self) -> Option<Arc<SegmentFile>> {
        self.was_used = true;
        self.file.clone()
    }
}

impl Log {
    /// Opens a segment that is not sealed, creating it and the partition's folder if need be.
    pub(super) async fn open_for_writing(
        self: &Rc<Self>,
        base_offset: Offset,
    ) -> Result<Arc<SegmentFile>, Unavailable> {
        let has_folder = self.state.borrow().has_folder;
        while !has_folder && !self.storage.try_use_name(&self.dir.now()) {
            // A later life may have taken the name, and will not let go.
            if self.state.borrow().is_closed {
                return Err(Unavailable);
            }
            runtime::sleep(RETRY).await;
        }
        let has_file = {
            let mut state = self.state.borrow_mut();
            state.has_folder = true;
            state.segment(base_offset).is_some_and(|segment| segment.has_file)
        };
        let (dir, slot) = (self.dir.now(), self.take_slot().await);
        let open = move || {
            if !has_folder {
                with_descriptors(|| dir.create())?;
            }
            with_descriptors(|| if has_file { SegmentFile::open } else { SegmentFile::create }(&dir, base_offset))
        };
        let file = self.dir.disk().opens.run(open).await.map_err(|error| self.fail(&error, "opening a segment in"))?;
        let file = file.in_slot(Some(slot));
        self.keep_open(base_offset, file.clone());
        Ok(file)
    }

    /// Tries to make a segment's file and index ready for reading. The caller looks again, since it may be gone.
    pub(super) async fn load(self: &Rc<Self>, base_offset: Offset) -> io::Result<()> {
        let _turn = self.loading.take().await;
        let (file, lacks_index, size_bytes, interval_bytes) = {
            let mut state = self.state.borrow_mut();
            let (interval_bytes, is_closed) = (state.config.index_interval_bytes, state.is_closed);
            match state.segment(base_offset) {
                Some(segment) if !is_closed && (segment.file.is_none() || segment.index.is_none()) => {
                    (segment.file.clone(), segment.index.is_none(), segment.written_bytes, interval_bytes)
                }
                _ => return Ok(()),
            }
        };
        let dir = self.dir.now();
        let slot = if file.is_none() { Some(self.take_slot().await) } else { None };
        let load = move || -> io::Result<_> {
            let open = || with_descriptors(|| SegmentFile::open(&dir, base_offset)).map(|file| file.in_slot(slot));
            let file = file.map_or_else(open, Ok)?;
            let load_index = || SegmentIndex::load(&dir, base_offset, &file, size_bytes, interval_bytes);
            let index = lacks_index.then(|| with_descriptors(load_index)).transpose()?;
            Ok((file, index))
        };
        let loaded = self.dir.disk().reads.run(load).await;
        if self.state.borrow_mut().segment(base_offset).is_some() {
            let (file, index) = loaded?;
            self.keep_open(base_offset, file);
            if let Some(index) = index {
                self.keep_sealed_index(base_offset, Arc::new(index));
            }
        }
        Ok(())
    }

    /// Counts a sealed segment's index against the caches, closing other segments to make room.
    pub(super) fn keep_sealed_index(&self, base_offset: Offset, index: Arc<SegmentIndex>) {
        let caches = self.storage.limits.caches;
        if caches.try_reserve(index.memory_bytes()).is_none() {
            close_idle_segments();
        }
        if let Some(segment) = self.state.borrow_mut().segment(base_offset) {
            segment.is_sealed = true;
            segment.first_timestamp = index.first_timestamp();
            // An index is dropped when its file is closed, so one without a file must go now.
            segment.index = Some(index).filter(|_| segment.file.is_some());
            segment.index_memory = segment.index.as_ref().map(|index| caches.charge(index.memory_bytes()));
        }
    }

    async fn take_slot(&self) -> Slot {
        while slots_taken() >= self.storage.limits.open_segments_per_shard {
            if OPEN.with_borrow(VecDeque::is_empty) {
                runtime::sleep(RETRY).await;
            } else {
                examine_oldest(true);
            }
        }
        SLOT.with(Arc::clone)
    }

    /// Whether a reply may keep a file open for as long as its client takes. If not, the records are copied.
    pub(super) fn may_lend_file(&self) -> bool {
        let slots = self.storage.limits.open_segments_per_shard;
        slots_taken() < slots - slots / 8
    }

    fn keep_open(self: &Rc<Self>, base_offset: Offset, file: Arc<SegmentFile>) {
        // The last quarter is for files that are closed here but still in use.
        while OPEN.with_borrow(VecDeque::len) >= (self.storage.limits.open_segments_per_shard * 3 / 4).max(1) {
            examine_oldest(true);
        }
        let mut state = self.state.borrow_mut();
        let Some(segment) = state.segment(base_offset) else { return };
        (segment.has_file, segment.was_used) = (true, true);
        if segment.file.replace(file).is_none() {
            OPEN.with_borrow_mut(|open| open.push_back((Rc::downgrade(self), base_offset)));
        }
    }

    /// Closes a segment unless it was used since the last time. Says whether it is still open.
    fn close_if_unused(&self, base_offset: Offset, even_if_active: bool) -> bool {
        let mut state = self.state.borrow_mut();
        let is_being_written = base_offset == state.writing_base;
        let Some(segment) = state.segment(base_offset).filter(|segment| segment.file.is_some()) else { return false };
        if std::mem::take(&mut segment.was_used) || !segment.is_sealed && !even_if_active {
            return true;
        }
        segment.file = None;
        if segment.is_sealed {
            (segment.index, segment.index_memory, segment.trusted_from) = (None, None, segment.written_bytes);
        }
        if is_being_written {
            state.direct.close_file();
        }
        false
    }
}

fn examine_oldest(even_if_active: bool) {
    let Some((log, base_offset)) = OPEN.with_borrow_mut(VecDeque::pop_front) else { return };
    if log.upgrade().is_some_and(|log| log.close_if_unused(base_offset, even_if_active)) {
        OPEN.with_borrow_mut(|open| open.push_back((log, base_offset)));
    }
}

/// Closes this shard's sealed segments that nobody has read since the last call, and drops their indexes.
pub fn close_idle_segments() {
    (0..OPEN.with_borrow(VecDeque::len)).for_each(|_| examine_oldest(false));
}
