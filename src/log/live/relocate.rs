//! Moves a log to another log folder while it serves.
//!
//! - Its segments are copied in steps. Compaction stands back meanwhile; retention and cuts go on.
//! - For the last step the writer rests, and appends queue up. So nothing is acknowledged that only the original has.
//! - From before the first step, the target's checkpoint has the log's entry too.

use std::io;
use std::rc::Rc;
use std::time::Duration;

use futures_lite::FutureExt;
use kafka_protocol::ResponseError;

use super::recent::Recent;
use super::{Log, Queued, State};
use crate::log::moving::{FutureDir, Goal, keep_original};
use crate::log::storage::{Disk, with_descriptors};
use crate::runtime::{self, Pool};
use crate::types::Offset;

/// The most that one step copies. The writer rests only once no more than this is left.
const STEP_BYTES: usize = 8 << 20;
/// How often a move that waits looks again.
const RETRY: Duration = Duration::from_millis(20);

/// What a move needs of its shard.
pub trait Mover {
    /// How much of `max_bytes` may be copied now, or else how many milliseconds to wait.
    fn allowance(&self, max_bytes: usize) -> Result<usize, u64>;
    fn spend(&self, size_bytes: usize);
    /// Stores the checkpoint of every folder.
    fn store_checkpoints(&self) -> impl Future<Output = ()>;
}

/// How far a move has come.
#[derive(Clone, Copy)]
pub struct Progress {
    pub target: &'static Disk,
    pub size_bytes: u64,
    /// About how many offsets the copy lacks.
    pub offset_lag: i64,
}

#[derive(Default)]
pub(super) struct Relocation {
    /// How many moves were asked for. Only the last goes on.
    requests: u64,
    running: Option<Box<Running>>,
    is_writer_resting: bool,
}

struct Running {
    request: u64,
    target: &'static Disk,
    copied_bytes: u64,
    cut_from: Option<Offset>,
}

impl Relocation {
    pub fn is_running(&self) -> bool {
        self.running.is_some()
    }

    /// The log's bytes from `offset` on are about to change.
    pub fn note_cut(&mut self, offset: Offset) {
        if let Some(running) = &mut self.running {
            running.cut_from = Some(running.cut_from.map_or(offset, |earlier| earlier.min(offset)));
        }
    }

    fn is_current(&self) -> bool {
        self.running.as_ref().is_some_and(|running| running.request == self.requests)
    }
}

impl State {
    fn goal(&mut self) -> Goal {
        let stored = self.segments.iter().filter(|segment| segment.has_file);
        let segments = stored.map(|segment| (segment.base_offset, segment.written_bytes)).collect();
        Goal { segments, cut_from: self.relocation.running.as_mut().and_then(|running| running.cut_from.take()) }
    }
}

/// Why a move ends before it is done.
enum Halt {
    /// Another was asked for, or the log was deleted.
    Cancelled,
    /// The node is stopping, or the original's folder has failed. The next start goes on from what is on disk.
    Interrupted,
    Failed(io::Error),
}

impl Log {
    pub fn move_progress(&self) -> Option<Progress> {
        let (state, size_bytes) = (self.state.borrow(), self.size_bytes());
        let Running { target, copied_bytes, .. } = **state.relocation.running.as_ref()?;
        let missing = size_bytes.saturating_sub(copied_bytes) as f64 / size_bytes.max(1) as f64;
        let offset_lag = ((state.end_offset - state.segments[0].base_offset) as f64 * missing).ceil() as i64;
        Some(Progress { target, size_bytes: copied_bytes, offset_lag })
    }

    /// Moves the log to `target`, in place of any move under way, and says whether this call got it there.
    ///
    /// `answer` is called once the move has begun, or is not needed. Nothing may cancel this.
    pub async fn move_to(
        self: &Rc<Self>,
        target: &'static Disk,
        mover: &impl Mover,
        answer: impl FnOnce(Result<(), ResponseError>),
    ) -> bool {
        let is_under_way = self.move_progress().is_some_and(|progress| std::ptr::eq(progress.target, target));
        if is_under_way && self.state.borrow().relocation.is_current() {
            answer(Ok(()));
            return false;
        }
        self.state.borrow_mut().relocation.requests += 1;
        let request = self.state.borrow().relocation.requests;
        let _turn = self.moving.take().await;
        let refusal = match self.state.borrow() {
            state if state.is_closed => Some(Err(ResponseError::ReplicaNotAvailable)),
            state if state.relocation.requests != request || std::ptr::eq(self.dir.disk(), target) => Some(Ok(())),
            _ => target.is_full().then_some(Err(ResponseError::KafkaStorageError)),
        };
        if let Some(result) = refusal {
            answer(result);
            return false;
        }

        let from = self.dir.path();
        let mut copy = Copier(Some(FutureDir::new(self.dir.now(), target.folder.clone())));
        let running = Running { request, target, copied_bytes: 0, cut_from: None };
        self.state.borrow_mut().relocation.running = Some(Box::new(running));
        let mut outcome = copy.run(&target.opens, |copy| copy.create()).await.map_err(Halt::Failed);
        answer(outcome.as_ref().copied().map_err(|_| ResponseError::KafkaStorageError));
        if outcome.is_ok() {
            tracing::info!("moving {} to {}", from.display(), target.folder.path.display());
            outcome = self.copy_and_switch(target, &mut copy, mover).await;
        }
        match &outcome {
            Ok(()) => tracing::info!("moved {} to {}", from.display(), target.folder.path.display()),
            Err(Halt::Interrupted) => {}
            Err(Halt::Cancelled) => tracing::info!("cancelled the move of {}", from.display()),
            Err(Halt::Failed(error)) => {
                let to = target.folder.path.display();
                tracing::error!("cannot move {} to {to}, so it stays where it is: {error}", from.display());
            }
        }
        if matches!(outcome, Err(Halt::Cancelled | Halt::Failed(_))) {
            // If this fails too, the next move or the next start removes the copy.
            let _ = copy.run(&target.syncs, |copy| copy.discard()).await;
        }
        self.state.borrow_mut().relocation.running = None;
        outcome.is_ok()
    }

    /// Ends any move, and waits until its copy is gone.
    pub(super) async fn cancel_move(&self) {
        self.state.borrow_mut().relocation.requests += 1;
        drop(self.moving.take().await);
    }

    /// The writer's part of a move: it has written all that came before, and waits.
    pub(super) async fn rest_for_move(&self) {
        {
            let mut state = self.state.borrow_mut();
            state.queue.pop_front();
            state.relocation.is_writer_resting = true;
        }
        self.writer_moved.wake_all();
        self.writer_moved.until(|| !self.state.borrow().relocation.is_writer_resting).await;
    }

    fn check_move(&self, target: &Disk) -> Result<(), Halt> {
        match self.state.borrow() {
            state if !state.relocation.is_current() => Err(Halt::Cancelled),
            state if state.is_closed || self.is_offline() => Err(Halt::Interrupted),
            _ if target.folder.is_offline() => Err(Halt::Failed(io::Error::other("that folder is offline"))),
            _ if target.is_full() => Err(Halt::Failed(io::ErrorKind::StorageFull.into())),
            _ => Ok(()),
        }
    }

    async fn copy_and_switch(
        self: &Rc<Self>,
        target: &'static Disk,
        copy: &mut Copier,
        mover: &impl Mover,
    ) -> Result<(), Halt> {
        self.state.borrow().compaction.cancel();
        // A stop holds checkpoints back for good.
        let halted = async {
            loop {
                runtime::sleep(RETRY).await;
                self.check_move(target)?;
            }
        };
        let stored = async {
            mover.store_checkpoints().await;
            Ok(())
        };
        stored.or(halted).await?;

        let mut has_caught_up = false;
        loop {
            self.check_move(target)?;
            let is_busy = self.state.borrow().is_cutting || self.state.borrow().compaction.is_running();
            let max_bytes = match mover.allowance(STEP_BYTES) {
                Ok(max_bytes) if !is_busy => max_bytes.max(1) as u64,
                waiting => {
                    runtime::sleep(waiting.map_or_else(Duration::from_millis, |_| RETRY)).await;
                    continue;
                }
            };
            let goal = self.state.borrow_mut().goal();
            let missing_bytes = copy.get().missing_bytes(&goal);
            let is_near = missing_bytes <= max_bytes;
            // Paying first keeps many moves from each taking the same allowance.
            mover.spend(missing_bytes.min(max_bytes) as usize);
            if is_near && has_caught_up && goal.cut_from.is_none() {
                return self.switch(target, copy).await;
            }
            let (first_base, has_folder) = (self.state.borrow().segments[0].base_offset, !goal.segments.is_empty());
            let step = move |copy: &mut FutureDir| {
                let copied_bytes = copy.advance(&goal, max_bytes)?;
                if is_near && has_folder { copy.copy_others() } else { Ok(()) }.map(|()| copied_bytes)
            };
            let stepped = copy.run(&self.storage.moves, step).await;
            let state = &mut *self.state.borrow_mut();
            let running = state.relocation.running.as_mut().expect("only this task ends the move");
            running.copied_bytes = copy.get().size_bytes();
            match stepped {
                Ok(copied_bytes) => {
                    self.storage.note_written(target, copied_bytes);
                    has_caught_up = is_near;
                }
                // A cut or retention took files from under the step.
                Err(_) if running.cut_from.is_some() || state.segments[0].base_offset != first_base => {}
                Err(error) => return Err(Halt::Failed(error)),
            }
        }
    }

    async fn switch(self: &Rc<Self>, target: &'static Disk, copy: &mut Copier) -> Result<(), Halt> {
        let is_resting = || self.state.borrow().relocation.is_writer_resting;
        self.state.borrow_mut().queue.push_back(Queued::Move);
        self.write();
        self.writer_moved.until(|| is_resting() || !self.state.borrow().is_writing).await;
        if !is_resting() {
            return Err(Halt::Interrupted);
        }
        let switched = self.switch_at_rest(target, copy).await;
        self.state.borrow_mut().relocation.is_writer_resting = false;
        self.writer_moved.wake_all();
        switched?.await;
        Ok(())
    }

    /// Gives the removal of the original, which the writer need not wait for.
    async fn switch_at_rest(&self, target: &'static Disk, copy: &mut Copier) -> Result<impl Future<Output = ()>, Halt> {
        let _turns = (self.upkeep.take().await, self.loading.take().await);
        let (source, goal) = (self.dir.disk(), self.state.borrow_mut().goal());
        let tail = copy.run(&target.syncs, move |copy| copy.copy_rest(&goal)).await.map_err(Halt::Failed)?;
        self.check_move(target)?;
        if let Err(error) = copy.run(&target.syncs, |copy| copy.mark_complete()).await {
            // The mark may be there all the same, and the next append would make it untrue.
            if let Err(error) = copy.run(&target.syncs, |copy| copy.discard()).await {
                let copy = copy.get().path();
                tracing::error!("remove {}, which a start may take for a complete copy: {error}", copy.display());
            }
            return Err(Halt::Failed(error));
        }
        let doomed = copy.run(&source.syncs, |copy| copy.retire_source()).await.map_err(|error| {
            self.fail(&error, "moving");
            Halt::Interrupted
        })?;
        let renamed = copy.run(&target.syncs, |copy| copy.take_into_use()).await;
        self.dir.disk.set(target);
        if let Err(error) = renamed {
            self.fail(&error, "moving to");
            // The copy is on a disk that has just failed, so the original may be all that is left.
            source.syncs.run(move || keep_original(&doomed)).await;
            return Err(Halt::Interrupted);
        }

        let state = &mut *self.state.borrow_mut();
        let files = state.take_files(0);
        for segment in state.segments.iter_mut().filter(|segment| segment.is_sealed) {
            (segment.index, segment.index_memory) = (None, None);
        }
        state.write_after(&tail);
        (state.recent, state.relocation.running) = (Recent::default(), None);
        Ok(source.purges.run(move || {
            drop(files);
            if let Err(error) = with_descriptors(|| std::fs::remove_dir_all(&doomed)) {
                tracing::warn!("cannot remove {}, which the next start will try again: {error}", doomed.display());
            }
        }))
    }
}

/// A copy, which goes to a helper thread for each job and comes back.
struct Copier(Option<FutureDir>);

impl Copier {
    fn get(&self) -> &FutureDir {
        self.0.as_ref().expect("a move does one job at a time")
    }

    async fn run<T, J>(&mut self, pool: &Pool, job: J) -> io::Result<T>
    where
        T: Send + 'static,
        J: Fn(&mut FutureDir) -> io::Result<T> + Send + 'static,
    {
        let mut copy = self.0.take().expect("a move does one job at a time");
        let (result, copy) = pool.run(move || (with_descriptors(|| job(&mut copy)), copy)).await;
        self.0 = Some(copy);
        result
    }
}
