//! Compacts a log in service: the shard plans and swaps, and a cleaner thread does the work between.
//!
//! - The folder changes only in the log's `upkeep` turn, and segments only in its `loading` turn as well. So no
//!   deletion, stop or opening of a segment meets half a swap. A reader that has the old file goes on reading it.
//! - A swap happens only if its inputs, and the later segments whose keys it went by, are as the plan found them.
//! - A failure before the swap harms nothing, and sets only this log aside.

use std::io;
use std::rc::Rc;
use std::sync::Arc;

use super::recent::Recent;
use super::{Log, Segment, State};
use crate::log::cleaner::{self, Cancel, Cleaner, Dirtiness, Draft, Input, Pass, Plan, Rewritten};
use crate::log::damage::Damage;
use crate::log::file::SegmentFile;
use crate::log::partition_dir::PartitionDir;
use crate::log::recovery::SegmentSummary;
use crate::log::storage::with_descriptors;
use crate::runtime;
use crate::types::Offset;

/// How long a log is left alone after a failure that may pass, such as a full disk.
const RETRY_MS: u64 = 60_000;

#[derive(Default)]
pub(super) struct Compaction {
    /// Below this offset, each key appears once.
    pub cleaned_offset: Offset,
    /// How far the last pass was meant to get. If its map filled first, the log stays due.
    goal_offset: Offset,
    /// A pass, or a repair.
    pub running: Option<Cancel>,
    /// On the monotonic clock.
    pub set_aside_until_ms: u64,
    /// How often segments were replaced.
    pub swaps: u64,
}

impl Compaction {
    pub fn is_running(&self) -> bool {
        self.running.is_some()
    }

    /// The log was cut, and its offsets from `offset` on will hold other records.
    pub fn forget_from(&mut self, offset: Offset) {
        (self.cleaned_offset, self.goal_offset) = (self.cleaned_offset.min(offset), self.goal_offset.min(offset));
    }

    /// Ends the running pass, which then swaps and records nothing more.
    pub fn cancel(&self) {
        self.running.iter().for_each(Cancel::set);
    }
}

impl State {
    /// The closed and synced segments from `place` on.
    pub(super) fn inputs(&self, place: usize) -> impl Iterator<Item = Input> {
        let pairs = self.segments.range(place..).zip(self.segments.range(place + 1..));
        pairs.take_while(|(segment, _)| segment.is_sealed).map(|(segment, next)| {
            let Segment { base_offset, written_bytes, first_timestamp, max_timestamp, modified_ms, .. } = *segment;
            let segment =
                SegmentSummary { base_offset, size_bytes: written_bytes, first_timestamp, max_timestamp, modified_ms };
            Input { segment, end_offset: next.base_offset }
        })
    }

    /// The place of the first of `planned`, if the pass goes on and the log still has all of them, unchanged.
    pub(super) fn place_of_planned(&self, planned: &[Input]) -> io::Result<usize> {
        let place = self.place_of(planned[0].segment.base_offset);
        let is_unchanged = self.inputs(place).take(planned.len()).eq(planned.iter().copied());
        if is_unchanged && !self.is_pass_cancelled() { Ok(place) } else { Err(io::ErrorKind::Interrupted.into()) }
    }

    fn is_pass_cancelled(&self) -> bool {
        self.compaction.running.as_ref().is_none_or(Cancel::is_set)
    }

    /// Appends roll by `max.compaction.lag.ms` too, but the last records of a quiet log would wait for ever.
    fn is_active_overdue(&self, now_wall_ms: i64) -> bool {
        let active = self.segments.back().expect("a log has a segment");
        let since_ms = active.index.as_ref().map_or(0, |index| index.first_timestamp()).max(active.opened_ms);
        let lag_ms = self.config.max_compaction_lag_ms;
        active.written_bytes > 0 && lag_ms.is_some_and(|lag_ms| now_wall_ms.saturating_sub(since_ms) > lag_ms)
    }
}

impl Log {
    /// How dirty the log is below `cleanable_end`, if a pass is due. It also rolls an active segment that is overdue.
    pub fn compaction_due(self: &Rc<Self>, cleanable_end: Offset) -> Option<Dirtiness> {
        let now_wall_ms = runtime::now().wall_ms;
        if self.may_compact() && self.state.borrow().is_active_overdue(now_wall_ms) {
            self.state.borrow_mut().roll(now_wall_ms);
            self.write();
        }
        self.plan(cleanable_end, now_wall_ms).map(|plan| plan.dirtiness)
    }

    /// Runs one pass below `cleanable_end` if one is due, and says whether it got to its end.
    pub async fn compact(self: &Rc<Self>, cleaner: Arc<Cleaner>, cleanable_end: Offset, keeps_markers: bool) -> bool {
        let began = runtime::now();
        let Some(plan) = self.plan(cleanable_end, began.wall_ms) else { return false };
        let cancel = Cancel::default();
        let pass = {
            let state = &mut *self.state.borrow_mut();
            state.compaction.running = Some(cancel.clone());
            state.compaction.goal_offset = plan.dirty.end;
            let producer_ends = state.producers.last_offsets().collect();
            Pass::new(cleaner.clone(), self.dir.now(), &state.config, producer_ends, began.wall_ms, cancel)
        };
        let mut worker = Worker { cleaner: cleaner.clone(), pass: Some(pass) };
        let outcome = self.run_pass(&mut worker, Arc::new(Plan { keeps_markers, ..plan })).await;
        // Freeing the map and closing unlinked files is too slow for a shard.
        cleaner.pool.run(move || drop(worker)).await;

        let path = self.dir.path();
        let is_cancelled = self.state.borrow().is_pass_cancelled();
        self.state.borrow_mut().compaction.running = None;
        match &outcome {
            Ok(Cleaned { offset, removed_bytes }) => tracing::info!(
                "compacted {} up to offset {offset} in {} ms, which freed {removed_bytes} bytes",
                path.display(),
                runtime::now().monotonic_ms - began.monotonic_ms,
            ),
            Err(error) if is_cancelled || error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => {
                let (until_ms, until) = match error.kind() {
                    io::ErrorKind::InvalidData => (u64::MAX, "until the next start"),
                    _ => (runtime::now().monotonic_ms + RETRY_MS, "for a minute"),
                };
                self.state.borrow_mut().compaction.set_aside_until_ms = until_ms;
                match Damage::within(error) {
                    Some(damage) => self.note_damage(damage),
                    None => {
                        tracing::error!("cannot compact {}, so it is left as it is {until}: {error}", path.display())
                    }
                }
            }
        }
        // Retention stood back meanwhile, and might never find a busy log between two passes. It logs its own failure.
        let _ = self.apply_retention(runtime::now().wall_ms).await;
        outcome.is_ok()
    }

    fn may_compact(&self) -> bool {
        let state = self.state.borrow();
        state.config.cleanup_policy.compact
            && self.may_rewrite()
            && state.compaction.set_aside_until_ms <= runtime::now().monotonic_ms
    }

    /// Whether segments may be replaced.
    pub(super) fn may_rewrite(&self) -> bool {
        let state = self.state.borrow();
        let is_taken = state.compaction.is_running() || state.relocation.is_running();
        !(is_taken || state.is_closed || state.is_cutting || self.is_offline())
    }

    fn plan(&self, cleanable_end: Offset, now_wall_ms: i64) -> Option<Plan> {
        let state = self.may_compact().then(|| self.state.borrow())?;
        let Compaction { cleaned_offset, goal_offset, .. } = state.compaction;
        let inputs = state.inputs(0).take_while(|input| input.end_offset <= cleanable_end).collect();
        Plan::new(inputs, cleaned_offset, &state.config, now_wall_ms)
            .filter(|plan| plan.is_due || plan.dirty.start < goal_offset)
    }

    async fn run_pass(&self, worker: &mut Worker, plan: Arc<Plan>) -> io::Result<Cleaned> {
        let mapped = plan.clone();
        let (aborted, dir) = (self.aborted(Offset(0)..plan.dirty.end), self.dir.now());
        let offset = worker.run(move |pass| pass.map_keys(&mapped, aborted.load(&dir)?)).await;
        // What was read of a segment that changed meanwhile proves nothing, not even damage.
        self.state.borrow().place_of_planned(&plan.inputs)?;
        let offset = offset?;
        let groups = plan.groups(offset, &self.config());
        let mut removed_bytes = 0;
        for group in groups {
            removed_bytes += self.clean_group(worker, &plan.inputs[group.start..], group.len()).await?;
        }
        self.change_folder(move |dir| cleaner::store_cleaned_offset(dir, offset)).await?;
        let _turn = self.upkeep.take().await;
        if self.state.borrow().is_pass_cancelled() {
            return Err(io::ErrorKind::Interrupted.into());
        }
        self.state.borrow_mut().compaction.cleaned_offset = offset;
        self.forget_aborts(offset).await.map_err(|_| io::ErrorKind::Interrupted)?;
        Ok(Cleaned { offset, removed_bytes })
    }

    /// Cleans the first `count` of `planned` into one segment, and gives the bytes that this removed.
    async fn clean_group(&self, worker: &mut Worker, planned: &[Input], count: usize) -> io::Result<u64> {
        let group: Arc<[Input]> = planned[..count].into();
        let (base_offset, inputs) = (group[0].segment.base_offset, group.clone());
        let first_change = worker.run(move |pass| pass.first_change(&inputs)).await;
        self.state.borrow().place_of_planned(planned)?;
        let Some(first_change) = first_change? else { return Ok(0) };

        let draft = self.change_folder(move |dir| Draft::create(dir, base_offset)).await?;
        let inputs = group.clone();
        let rewritten = worker.run(move |pass| pass.rewrite(&inputs, first_change, draft)).await;
        let swapped = async {
            self.state.borrow().place_of_planned(planned)?;
            let rewritten = rewritten?;
            let kept_bytes = rewritten.summary.size_bytes;
            Ok((self.swap(planned, group.clone(), rewritten).await?, kept_bytes))
        };
        match swapped.await {
            Ok((replaced, kept_bytes)) => {
                worker.run(move |pass| pass.release(replaced)).await?;
                Ok(group.iter().map(|input| input.segment.size_bytes).sum::<u64>().saturating_sub(kept_bytes))
            }
            Err(error) => {
                self.discard_draft(base_offset).await;
                Err(error)
            }
        }
    }

    /// If this fails, the next draft of that segment or the next start removes it.
    pub(super) async fn discard_draft(&self, base_offset: Offset) {
        let dir = self.dir.now();
        let _ = self.dir.disk().syncs.run(move || cleaner::discard_draft(&dir, base_offset)).await;
    }

    /// Gives the open files of the segments that were replaced.
    pub(super) async fn swap(
        &self,
        planned: &[Input],
        group: Arc<[Input]>,
        new: Rewritten,
    ) -> io::Result<Vec<Arc<SegmentFile>>> {
        let _turns = (self.upkeep.take().await, self.loading.take().await);
        let place = self.state.borrow().place_of_planned(planned)?;
        let (dir, count, Rewritten { summary, index }) = (self.dir.now(), group.len(), new);
        let swapped = self.keep_up("replacing compacted segments in", move || cleaner::swap(&dir, &group, &index));
        swapped.await.map_err(|_| io::ErrorKind::Interrupted)?;

        let state = &mut *self.state.borrow_mut();
        let replaced = state.segments.drain(place..place + count).filter_map(|segment| segment.file).collect();
        state.segments.insert(place, Segment::stored(&summary, runtime::now().wall_ms));
        state.recent = Recent::default();
        state.compaction.swaps += 1;
        Ok(replaced)
    }

    /// Adds a file to the folder, unless the pass is cancelled: the folder may be on its way out.
    pub(super) async fn change_folder<T: Send + 'static>(
        &self,
        change: impl Fn(&PartitionDir) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let _turn = self.upkeep.take().await;
        if self.state.borrow().is_pass_cancelled() || self.is_offline() {
            return Err(io::ErrorKind::Interrupted.into());
        }
        let dir = self.dir.now();
        self.dir.disk().syncs.run(move || with_descriptors(|| change(&dir))).await
    }
}

/// What a pass achieved.
struct Cleaned {
    offset: Offset,
    removed_bytes: u64,
}

/// A pass, which goes to a cleaner thread for each job and comes back.
struct Worker {
    cleaner: Arc<Cleaner>,
    pass: Option<Pass>,
}

impl Worker {
    async fn run<T: Send + 'static>(&mut self, job: impl FnOnce(&mut Pass) -> T + Send + 'static) -> T {
        let mut pass = self.pass.take().expect("a pass does one job at a time");
        let (result, pass) = self.cleaner.pool.run(move || (job(&mut pass), pass)).await;
        self.pass = Some(pass);
        result
    }
}
