//! One pass over one log: maps the dirty keys, then rewrites groups of segments. Every method blocks.

use std::io;
use std::num::NonZeroU64;
use std::sync::Arc;
use std::time::Duration;

use rustix::fs::Advice;

use super::draft::Writer;
use super::filter::{Filter, Verdict};
use super::key_map::KeyMap;
use super::pace::Pace;
use super::plan::size_bytes;
use super::reader::{Reader, uncleanable};
use super::transactions::{Aborts, Unended};
use super::{Cancel, Cleaner, Draft, Input, Plan, Rewritten};
use crate::config::TopicConfig;
use crate::log::file::SegmentFile;
use crate::log::partition_dir::PartitionDir;
use crate::record::Inflater;
use crate::replica::outcomes::Span;
use crate::types::Offset;

/// Inputs of this size stay open until after the swap, so that their pages are freed at the cleaner's pace and not in
/// one long unlink. A group has at most 32 of them.
const HELD_MIN_BYTES: u64 = 32 << 20;
const RELEASE_STEP_BYTES: u64 = 1 << 20;
/// Replies that are being sent from a replaced file get a second to finish before its pages go.
const REPLY_WAIT: Duration = Duration::from_millis(5);
const REPLY_WAITS_MAX: usize = 200;

pub struct Pass {
    cleaner: Arc<Cleaner>,
    dir: PartitionDir,
    interval_bytes: u64,
    cancel: Cancel,
    filter: Filter,
    held: Vec<(SegmentFile, u64)>,
}

impl Pass {
    /// `producer_ends` has the last offset of each live producer.
    pub fn new(
        cleaner: Arc<Cleaner>,
        dir: PartitionDir,
        config: &TopicConfig,
        producer_ends: Vec<Offset>,
        now_wall_ms: i64,
        cancel: Cancel,
    ) -> Self {
        let filter = Filter {
            keys: KeyMap::new(cleaner.map_bytes, cleaner.load_factor, uuid::Uuid::new_v4().as_bytes()),
            mapped: Offset(0)..Offset(0),
            producer_ends,
            aborts: Aborts::default(),
            unended: Unended::default(),
            markers_kept_from: Offset(0),
            now_wall_ms,
            delete_retention_ms: config.delete_retention_ms,
            inflater: Inflater::new(cleaner.batch_max_bytes),
        };
        Self { cleaner, dir, interval_bytes: config.index_interval_bytes, cancel, filter, held: Vec::new() }
    }

    /// Maps the plan's dirty keys until the map is full, and gives the offset up to which this pass cleans.
    ///
    /// `aborted` has every abort with records in the plan's inputs.
    pub fn map_keys(&mut self, plan: &Plan, aborted: Vec<Span>) -> io::Result<Offset> {
        self.filter.aborts = Aborts::new(aborted);
        self.filter.markers_kept_from = if plan.keeps_markers { Offset(0) } else { plan.dirty.start };
        let mut pace = Pace::new(&self.cleaner.rate, &self.cancel);
        self.filter.producer_ends.sort_unstable();
        self.filter.mapped = plan.dirty.start..plan.dirty.start;
        for input in plan.inputs.iter().filter(|input| input.end_offset > plan.dirty.start) {
            let mut reader = Reader::open(&self.cleaner, &self.dir, *input)?;
            while let Some((batch, _)) = reader.next(&mut pace)? {
                if !self.filter.map(batch, &mut pace).map_err(|error| uncleanable(input, error))? {
                    return Ok(self.filter.mapped.end);
                }
            }
        }
        self.filter.mapped.end = plan.dirty.end;
        Ok(plan.dirty.end)
    }

    /// The offset below which the group's batches are known to stay as they are, or `None` if the whole group does.
    pub fn first_change(&mut self, group: &[Input]) -> io::Result<Option<Offset>> {
        let [input] = group else { return Ok(Some(Offset(0))) };
        let mut pace = Pace::new(&self.cleaner.rate, &self.cancel);
        let (mut reader, unended) = (Reader::open(&self.cleaner, &self.dir, *input)?, self.filter.unended.clone());
        while let Some((batch, is_last)) = reader.next(&mut pace)? {
            if !matches!(
                self.filter.judge(batch, is_last, &mut pace).map_err(|error| uncleanable(input, error))?,
                Verdict::Keep
            ) {
                // The rewrite reads the same batches again.
                self.filter.unended = unended;
                return Ok(Some(batch.header.base_offset()));
            }
        }
        Ok(None)
    }

    /// Fills `draft` with what stays of `group`.
    pub fn rewrite(&mut self, group: &[Input], first_change: Offset, draft: Draft) -> io::Result<Rewritten> {
        let mut pace = Pace::new(&self.cleaner.rate, &self.cancel);
        let buffer_bytes = self.cleaner.buffer_bytes(self.dir.folder.io_mode).min(size_bytes(group) as usize + 1);
        let mut writer = Writer::new(draft, buffer_bytes, self.interval_bytes);
        let mut modified_ms = 0;
        for input in group {
            let mut reader = Reader::open(&self.cleaner, &self.dir, *input)?;
            while let Some((batch, is_last)) = reader.next(&mut pace)? {
                let verdict = if batch.header.base_offset() < first_change {
                    self.filter.unended.observe(&batch.header);
                    Verdict::Keep
                } else {
                    let ends_segment = is_last && Some(input) == group.last();
                    self.filter.judge(batch, ends_segment, &mut pace).map_err(|error| uncleanable(input, error))?
                };
                match verdict {
                    Verdict::Keep => writer.push(batch.bytes, &mut pace)?,
                    Verdict::Replace(bytes) => writer.push(&bytes, &mut pace)?,
                    Verdict::Drop => {}
                }
            }
            modified_ms = input.segment.modified_ms;
            if input.segment.size_bytes >= HELD_MIN_BYTES {
                self.held.push((reader.into_file(), input.segment.size_bytes));
            }
        }
        writer.finish(modified_ms, &mut pace)
    }

    /// Closes the files that a swap has unlinked, which is when the kernel frees them.
    pub fn release(&mut self, replaced: Vec<Arc<SegmentFile>>) -> io::Result<()> {
        // A shard would wait for the disk to send pages that are gone, and its close would be the slow one.
        let is_lent = || replaced.iter().any(|file| Arc::strong_count(file) > 1);
        for _ in (0..REPLY_WAITS_MAX).take_while(|_| !self.held.is_empty() && is_lent()) {
            std::thread::sleep(REPLY_WAIT);
        }
        drop(replaced);
        let mut pace = Pace::new(&self.cleaner.rate, &self.cancel);
        for (file, size_bytes) in self.held.drain(..) {
            for position in (0..size_bytes).step_by(RELEASE_STEP_BYTES as usize) {
                // Only advice: whatever it leaves goes with the close.
                let _ = rustix::fs::fadvise(&file, position, NonZeroU64::new(RELEASE_STEP_BYTES), Advice::DontNeed);
                pace.give_way()?;
            }
        }
        Ok(())
    }
}
