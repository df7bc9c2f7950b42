//! Writes past the page cache.
//!
//! A write must cover whole blocks, so each repeats the partial block that the one before it left, and pads
//! its own with zeros. The block layer splits a large write and runs the parts concurrently.

use std::io;
use std::rc::Rc;

use super::Log;
use super::write::Run;
use crate::log::names::FileKind;
use crate::log::storage::{DESCRIPTOR_RETRIES_MAX, DESCRIPTOR_RETRY, is_out_of_descriptors};
use crate::runtime::{self, file::DirectFile};

/// The file grows ahead of the writes by as much as it already holds, within these bounds.
const GROWTH_MIN_BYTES: u64 = 32 << 10;
const GROWTH_MAX_BYTES: u64 = 32 << 20;

/// The state of direct writes to the segment being written.
#[derive(Default)]
pub(super) struct DirectWriter {
    file: Option<Rc<DirectFile>>,
    allocated_bytes: u64,
    /// What the last, partial block holds.
    tail: Vec<u8>,
}

impl DirectWriter {
    pub fn after(tail: &[u8]) -> Self {
        Self { tail: tail.to_vec(), ..Self::default() }
    }

    pub fn close_file(&mut self) {
        self.file = None;
    }
}

impl Log {
    pub(super) async fn write_direct(&self, run: Run, position: u64) -> io::Result<()> {
        let file = self.direct_file().await?;
        let block_bytes = self.dir.folder().block_bytes;
        let (tail_bytes, allocated_bytes) = {
            let direct = &self.state.borrow().direct;
            (direct.tail.len(), direct.allocated_bytes)
        };
        let start = position - tail_bytes as u64;
        let filled_bytes = tail_bytes + run.size_bytes;
        let size_bytes = filled_bytes.next_multiple_of(block_bytes);
        let end = start + size_bytes as u64;
        if end > allocated_bytes {
            let grown_bytes =
                (end + end.clamp(GROWTH_MIN_BYTES, GROWTH_MAX_BYTES)).next_multiple_of(block_bytes as u64);
            // This only saves time. Where it is unsupported or does not fit, the write extends the file.
            if self.dir.disk().try_take_room(grown_bytes - end) {
                let _ = file.allocate(grown_bytes).await;
            }
            self.state.borrow_mut().direct.allocated_bytes = grown_bytes;
        }
        let mut tail = Vec::new();
        let fill = |buffer: &mut [u8]| {
            let state = self.state.borrow();
            let mut copied_bytes = 0;
            for slice in std::iter::once(&state.direct.tail[..]).chain(run.slices(&state.queue)) {
                buffer[copied_bytes..][..slice.len()].copy_from_slice(slice);
                copied_bytes += slice.len();
            }
            buffer[filled_bytes..].fill(0);
            buffer[filled_bytes - filled_bytes % block_bytes..filled_bytes].clone_into(&mut tail);
        };
        file.write_at(start, size_bytes, fill).await?;
        self.state.borrow_mut().direct.tail = tail;
        Ok(())
    }

    async fn direct_file(&self) -> io::Result<Rc<DirectFile>> {
        if let Some(file) = &self.state.borrow().direct.file {
            return Ok(file.clone());
        }
        let path = self.dir.path().join(FileKind::Log.name(self.state.borrow().writing_base));
        let mut opened = DirectFile::open(&path).await;
        for _ in 0..DESCRIPTOR_RETRIES_MAX {
            if !opened.as_ref().is_err_and(is_out_of_descriptors) {
                break;
            }
            runtime::sleep(DESCRIPTOR_RETRY).await;
            opened = DirectFile::open(&path).await;
        }
        let file = Rc::new(opened?);
        let mut state = self.state.borrow_mut();
        // It counts against the cap on open files only together with the segment's other descriptor.
        if state.writing().file.is_some() {
            state.direct.file = Some(file.clone());
        }
        Ok(file)
    }
}
