//! Records that wait to be appended together, and the replies that wait for them.

use super::Reply;
use crate::group::Record;
use crate::record::{BatchBuilder, BatchHeader, CheckedBatch, Codec};
use crate::runtime::oneshot;

/// A batch that has reached this size is ended where the records allow it.
const BATCH_TARGET_BYTES: usize = 512 << 10;
/// What the buffer for a value may keep after a large one.
const VALUE_KEPT_BYTES: usize = 4 << 10;

#[derive(Default)]
pub struct Outbox {
    batches: Vec<BatchBuilder>,
    pub replies: Vec<(oneshot::Sender<Reply>, Reply)>,
    key: Vec<u8>,
    value: Vec<u8>,
}

impl Outbox {
    pub fn has_records(&self) -> bool {
        !self.batches.is_empty()
    }

    /// Adds the records of one step. Those that depend on each other share a batch, so a crash keeps all or none.
    pub fn push(&mut self, records: impl Iterator<Item = Record>, now_wall_ms: i64) {
        for (position, record) in records.enumerate() {
            let may_cut = position == 0 || record.stands_alone();
            if self.batches.last().is_none_or(|last| may_cut && last.uncompressed_size_bytes() >= BATCH_TARGET_BYTES) {
                self.batches.push(BatchBuilder::new(Codec::None));
            }
            record.encode(&mut self.key, &mut self.value);
            let value = Some(&self.value[..]).filter(|value| !value.is_empty());
            self.batches.last_mut().expect("one was just made").push(now_wall_ms, Some(&self.key), value, &[]);
        }
        self.value.clear();
        self.value.shrink_to(VALUE_KEPT_BYTES);
    }

    pub fn take_batches(&mut self) -> impl Iterator<Item = CheckedBatch> {
        self.batches.drain(..).map(BatchBuilder::finish).map(|bytes| {
            let header = BatchHeader::parse(&bytes).expect("the builder wrote it");
            CheckedBatch { bytes, header, log_append_time: None }
        })
    }
}
