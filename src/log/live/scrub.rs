//! Looks for damage before a reader meets it, and keeps what is known of each segment's.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::io;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::Log;
use crate::log::damage::{Check, Damage};
use crate::log::file::SegmentFile;
use crate::log::names::FileKind;
use crate::log::storage::with_descriptors;
use crate::log::walk::Walk;
use crate::runtime;
use crate::types::{Offset, PartitionId};

/// What is checked in one go. Meanwhile the log's older segments cannot be opened or replaced.
const STEP_BYTES: u64 = 768 << 10;
/// What a step counts as at least, so that the rate also bounds the seeks for small files.
const STEP_MIN_BYTES: u64 = 64 << 10;

thread_local!(static NEWLY_DAMAGED: RefCell<BTreeSet<PartitionId>> = RefCell::default());

/// The logs of this shard in which damage was found since the last call.
pub fn take_newly_damaged() -> BTreeSet<PartitionId> {
    NEWLY_DAMAGED.take()
}

/// A segment that is known to be damaged.
pub struct DamagedSegment {
    pub path: PathBuf,
    pub base_offset: Offset,
    /// From the first that is in doubt to the segment's end.
    pub offsets: Range<Offset>,
    pub cause: String,
    /// Why the last repair failed.
    pub obstacle: Option<String>,
}

/// What a segment keeps of its damage.
pub(super) struct Diagnosis {
    pub damage: Damage,
    pub obstacle: Option<String>,
}

impl Log {
    /// Records and logs damage, once for each segment.
    pub fn note_damage(&self, damage: Damage) {
        let state = &mut *self.state.borrow_mut();
        let (place, is_gone) = (state.place_of(damage.offset), damage.offset < state.segments[0].base_offset);
        let segment = &mut state.segments[place];
        match &mut segment.diagnosis {
            _ if is_gone => {}
            Some(known) if known.damage.offset <= damage.offset => {}
            Some(known) => known.damage = damage,
            None => {
                tracing::error!(
                    "{} is damaged from offset {} on: {damage}. `ringway doctor` says what to do",
                    self.segment_path(segment.base_offset).display(),
                    damage.offset,
                );
                segment.diagnosis = Some(Box::new(Diagnosis { damage, obstacle: None }));
                NEWLY_DAMAGED.with_borrow_mut(|damaged| damaged.insert(self.dir.id));
            }
        }
    }

    /// Those that still have records for readers, oldest first.
    pub fn damaged_segments(&self) -> Vec<DamagedSegment> {
        let state = self.state.borrow();
        let damaged = state.segments.iter().enumerate().filter_map(|(place, segment)| {
            let Diagnosis { damage, obstacle } = segment.diagnosis.as_deref()?;
            Some(DamagedSegment {
                path: self.segment_path(segment.base_offset),
                base_offset: segment.base_offset,
                offsets: damage.offset..state.end_of(place),
                cause: damage.cause.clone(),
                obstacle: obstacle.clone(),
            })
        });
        damaged.filter(|segment| segment.offsets.end > state.start_offset).collect()
    }

    /// Checks every batch that the log holds now, at the pace that `bytes_per_second` gives at each step.
    pub async fn scrub(&self, bytes_per_second: impl Fn() -> u64) {
        let (mut offset, end_offset) = (self.start_offset(), self.end_offset());
        while let Some(next) = self.scrub_segment(offset, &bytes_per_second).await.filter(|next| *next < end_offset) {
            offset = next;
        }
    }

    /// Checks the segment that holds `offset`, unless it is cut, replaced or removed meanwhile. Gives the next offset.
    async fn scrub_segment(&self, offset: Offset, bytes_per_second: &impl Fn() -> u64) -> Option<Offset> {
        let (base_offset, size_bytes, opened_ms, end_offset, lease) = {
            let state = self.state.borrow();
            let place = state.place_of(offset);
            let segment = Some(&state.segments[place]).filter(|segment| segment.has_file)?;
            let end_offset = Some(state.end_of(place)).filter(|end| *end > offset.max(segment.base_offset))?;
            (segment.base_offset, segment.written_bytes, segment.opened_ms, end_offset, state.lease.clone())
        };
        let is_sealed_if_same = || {
            let mut state = self.state.borrow_mut();
            let is_at_rest = !(state.is_closed || state.is_cutting || lease.is_revoked() || self.is_offline());
            state.segment(base_offset).filter(|it| is_at_rest && it.opened_ms == opened_ms).map(|it| it.is_sealed)
        };
        let mut check = Check::new(base_offset, end_offset);
        loop {
            let turn = self.loading.take().await;
            let Some(is_sealed) = is_sealed_if_same().filter(|_| bytes_per_second() > 0) else { break };
            let (dir, disk) = (self.dir.now(), self.dir.disk());
            let step = move || {
                let (mut buffer, mut read_bytes) = (Vec::new(), 0);
                let checked = with_descriptors(|| -> io::Result<()> {
                    // The disk's own bytes are the ones to check, but a direct read would hold up appends.
                    let open = if is_sealed { SegmentFile::open_uncached } else { SegmentFile::open };
                    let file = open(&dir, base_offset)?;
                    let mut walk = Walk::new(&file, size_bytes, &mut buffer);
                    let advanced = check.advance(&mut walk, size_bytes.min(check.position + STEP_BYTES));
                    read_bytes = walk.read_bytes();
                    advanced.and_then(|()| if check.position == size_bytes { check.finish() } else { Ok(()) })
                });
                (checked, check, read_bytes)
            };
            let (checked, read_bytes);
            let before = check.position;
            (checked, check, read_bytes) = disk.reads.run(step).await;
            drop(turn);
            disk.scrubbed_bytes.fetch_add(check.position - before, Relaxed);
            let is_over = checked.is_err() || check.position == size_bytes;
            if is_over && is_sealed_if_same().is_some() {
                self.take_verdict(base_offset, check, checked);
            }
            let pause_s = read_bytes.max(STEP_MIN_BYTES) as f64 / bytes_per_second().max(STEP_MIN_BYTES) as f64;
            runtime::sleep(Duration::from_secs_f64(pause_s)).await;
            if is_over {
                break;
            }
        }
        Some(end_offset)
    }

    fn take_verdict(&self, base_offset: Offset, check: Check, checked: io::Result<()>) {
        match checked.map_err(|error| Damage::of_error(&error, check.sound_offset).ok_or(error)) {
            Err(Ok(damage)) => self.note_damage(damage),
            Err(Err(error)) => _ = self.report(&error),
            Ok(()) => {
                let mut state = self.state.borrow_mut();
                let is_disproved = |known: &mut Box<Diagnosis>| known.damage.offset < check.end_offset;
                if state.segment(base_offset).and_then(|segment| segment.diagnosis.take_if(is_disproved)).is_some() {
                    tracing::info!("{} reads as sound again", self.segment_path(base_offset).display());
                }
            }
        }
    }

    fn segment_path(&self, base_offset: Offset) -> PathBuf {
        self.dir.path().join(FileKind::Log.name(base_offset))
    }
}
