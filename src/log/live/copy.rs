//! Appends a leader's batches as they are: with their offsets and epochs, and in the buffer that they came in.
//!
//! Offsets may skip and batches may be empty, because the leader's log may be compacted.

use bytes::{Buf, Bytes};

use super::{Log, Queued, State};
use crate::log::index::SegmentIndex;
use crate::log::names::OFFSETS;
use crate::record::{self, BatchHeader, FormatError, PREFIX_BYTES};
use crate::runtime;
use crate::types::{LeaderEpoch, Offset};

/// Whole batches from a leader, whose checksums hold.
pub struct Copies {
    bytes: Bytes,
    /// What was wrong with the batch after them.
    flaw: Option<FormatError>,
}

/// Why a follower did not append all that it got. The batches before the one in question were appended.
#[derive(Debug, thiserror::Error)]
pub enum CopyError {
    #[error("the batch from offset {0} on is damaged: {1}")]
    Damaged(Offset, FormatError),
    #[error("the batch at offset {0} does not follow the log's end, which is {1}")]
    OutOfOrder(Offset, Offset),
    #[error("the batch at offset {0} is from a leader epoch that cannot come next")]
    Epoch(Offset),
    #[error("its log folder is full or offline")]
    Unavailable,
    #[error("the broker is stopping")]
    Closed,
}

impl Copies {
    /// Keeps the sound batches at the start of `bytes`. Only a batch after the first may be cut short.
    pub fn check(mut bytes: Bytes) -> Self {
        let (mut sound_bytes, mut flaw) = (0, None);
        while sound_bytes < bytes.len() {
            match record::verify_stored(&bytes[sound_bytes..]) {
                Ok(header) => sound_bytes += header.size_bytes(),
                Err(FormatError::Truncated { .. }) if sound_bytes > 0 => break,
                Err(error) => {
                    flaw = Some(error);
                    break;
                }
            }
        }
        bytes.truncate(sound_bytes);
        Self { bytes, flaw }
    }

    /// Whether the leader sent nothing.
    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty() && self.flaw.is_none()
    }

    pub fn size_bytes(&self) -> usize {
        self.bytes.len()
    }

    /// A follower cuts its log back to this. A leader that was cut under its reply may have sent any bytes, so only a
    /// sound batch counts.
    pub fn first_offset(&self) -> Option<Offset> {
        BatchHeader::parse(&self.bytes).ok().and_then(|first| Offset::from_wire(first.base_offset().0))
    }
}

impl Log {
    /// Queues the batches up to the first that is out of order, or whose epoch is not one that it `accepts`.
    pub fn append_copies(
        &self,
        Copies { bytes, flaw }: Copies,
        accepts: impl Fn(Option<LeaderEpoch>) -> bool,
    ) -> Result<(), CopyError> {
        let state = &mut *self.state.borrow_mut();
        if state.is_closed {
            return Err(CopyError::Closed);
        }
        if self.is_offline() || self.dir.disk().is_full() || state.is_starved {
            return Err(CopyError::Unavailable);
        }
        let now_wall_ms = runtime::now().wall_ms;
        let (mut unqueued, mut taken_bytes) = (bytes.clone(), 0);
        let outcome = record::batches(&bytes).map_while(Result::ok).try_for_each(|batch| {
            let header = &batch.header;
            let epoch = state.check_copy(header).and_then(|epoch| {
                Some(epoch).filter(|epoch| accepts(Some(*epoch))).ok_or(CopyError::Epoch(header.base_offset()))
            })?;
            if state.must_roll(header, now_wall_ms) {
                state.queue_copies(unqueued.split_to(std::mem::take(&mut taken_bytes)));
                state.roll(now_wall_ms);
            }
            if !state.active().index.as_ref().is_some_and(|index| index.can_hold(header.last_offset())) {
                // The gap is wider than an index can span.
                state.next_offset = header.base_offset();
                state.roll(now_wall_ms);
            }
            state.epochs.assign(epoch, header.base_offset());
            state.take_in(batch, now_wall_ms);
            taken_bytes += batch.bytes.len();
            Ok(())
        });
        state.queue_copies(unqueued.split_to(taken_bytes));
        outcome.and(flaw.map_or(Ok(()), |flaw| Err(CopyError::Damaged(state.next_offset, flaw))))
    }
}

impl State {
    /// Looks at the fields that no checksum covers, and gives the batch's epoch.
    fn check_copy(&self, header: &BatchHeader) -> Result<LeaderEpoch, CopyError> {
        let base_offset = header.base_offset();
        let is_in_order = base_offset >= self.next_offset
            && OFFSETS.contains(&header.next_offset())
            && SegmentIndex::new(base_offset).can_hold(header.last_offset());
        if !is_in_order {
            return Err(CopyError::OutOfOrder(base_offset, self.next_offset));
        }
        let last_epoch = self.epochs.epoch_at(self.next_offset + -1);
        header.leader_epoch().filter(|epoch| Some(*epoch) >= last_epoch).ok_or(CopyError::Epoch(base_offset))
    }

    /// All of `batches` take one place in the queue, and so share a write.
    fn queue_copies(&mut self, mut batches: Bytes) {
        if let Some(&prefix) = batches.first_chunk() {
            batches.advance(PREFIX_BYTES);
            self.queue.push_back(Queued::Batch { prefix, rest: batches, next_offset: self.next_offset });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::record::{BatchBuilder, Codec};

    #[test]
    fn only_a_sound_batch_says_where_the_copies_start() {
        let mut builder = BatchBuilder::new(Codec::None).assigned(Offset(7), LeaderEpoch(1));
        builder.push(0, None, Some(b"value"), &[]);
        let mut batch = builder.finish().to_vec();
        assert_eq!(Copies::check(batch.clone().into()).first_offset(), Some(Offset(7)));
        *batch.last_mut().unwrap() ^= 1;
        assert_eq!(Copies::check(batch.into()).first_offset(), None);
    }
}
