//! Removes the oldest segments: by `retention.ms`, by `retention.bytes`, and below the start offset.

use std::rc::Rc;

use super::write::UNSEALED_MAX;
use super::{Log, State, Unavailable};
use crate::log::storage::with_descriptors;
use crate::types::Offset;

/// Seals and syncs get their turn after this many. No more than half as many segments can be finished between two turns,
/// so retention gains on any writer.
const SEGMENTS_PER_TURN: usize = 2 * UNSEALED_MAX as usize;

impl Log {
    /// Hides the records below `offset`, which is at most the high watermark, and gives the start that results.
    pub fn advance_start(&self, offset: Offset) -> Offset {
        let mut state = self.state.borrow_mut();
        if offset > state.start_offset {
            state.start_offset = offset;
            state.epochs.trim_start(offset);
        }
        state.start_offset
    }

    pub async fn apply_retention(self: &Rc<Self>, now_wall_ms: i64) -> Result<(), Unavailable> {
        let kept_base = {
            let mut state = self.state.borrow_mut();
            let expired = state.expired_segments(now_wall_ms);
            // Removing the inputs of a running pass would waste it. The pass applies retention when it ends.
            if expired == 0 || state.compaction.is_running() || state.is_closed || state.is_cutting || self.is_offline()
            {
                return Ok(());
            }
            // A log always keeps a segment, or its offsets would start again.
            if expired == state.segments.len() {
                state.roll(now_wall_ms);
            }
            state.segments[expired].base_offset
        };
        self.write();
        self.writer_moved.until(|| self.state.borrow().writing_base >= kept_base || self.is_offline()).await;
        while !self.remove_some_below(kept_base, now_wall_ms).await? {}
        Ok(())
    }

    /// Says whether it has removed the last of them.
    async fn remove_some_below(&self, kept_base: Offset, now_wall_ms: i64) -> Result<bool, Unavailable> {
        // Their seals come first, and store the producers that the deleted batches would have told of.
        let _turn = self.upkeep.take().await;
        let is_writing_them = self.state.borrow().writing_base < kept_base;
        if self.state.borrow().is_closed || is_writing_them || kept_base > self.high_watermark() {
            return Err(Unavailable);
        }
        let (count, start_offset) = {
            let state = self.state.borrow();
            // The topic's settings may have been raised during the wait.
            let count = state.place_of(kept_base).min(state.expired_segments(now_wall_ms));
            (count, state.segments[count].base_offset)
        };
        if count == 0 {
            return Ok(true);
        }
        self.advance_start(start_offset);
        let removed: Vec<_> = self.state.borrow_mut().segments.drain(..count.min(SEGMENTS_PER_TURN)).collect();
        let (dir, bases) = (self.dir.now(), Vec::from_iter(removed.iter().map(|segment| segment.base_offset)));
        // The last close of an unlinked file frees its blocks, which is too slow for a shard.
        let delete = move || with_descriptors(|| dir.delete_segments(&bases)).map(|()| drop(removed));
        self.keep_up_on(&self.dir.disk().removals, "deleting a segment in", delete).await?;
        let floor = self.state.borrow().segments[0].base_offset;
        self.forget_aborts(floor).await.map(|()| count <= SEGMENTS_PER_TURN)
    }
}

impl State {
    /// How many segments can go, from the oldest on.
    fn expired_segments(&self, now_wall_ms: i64) -> usize {
        let config = &self.config;
        let retention_ms = config.retention_ms.filter(|_| config.cleanup_policy.delete);
        let retention_bytes = config.retention_bytes.filter(|_| config.cleanup_policy.delete);
        let mut remaining_bytes: u64 = self.segments.iter().map(|segment| segment.written_bytes).sum();
        let ends = self.segments.iter().skip(1).map(|next| Some(next.base_offset)).chain([None]);
        let expired = self.segments.iter().zip(ends).take_while(|(segment, next_base)| {
            let is_complete = next_base.unwrap_or(self.next_offset) <= self.high_watermark;
            let is_empty_and_active = next_base.is_none() && segment.written_bytes == 0;
            let newest_ms = if segment.max_timestamp >= 0 { segment.max_timestamp } else { segment.modified_ms };
            remaining_bytes -= segment.written_bytes;
            is_complete
                && !is_empty_and_active
                && (next_base.is_some_and(|next_base| next_base <= self.start_offset)
                    || retention_bytes.is_some_and(|limit| remaining_bytes >= limit)
                    || retention_ms.is_some_and(|limit| now_wall_ms.saturating_sub(newest_ms) > limit))
        });
        expired.count()
    }
}
