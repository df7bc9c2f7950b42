//! Runs one coordinator: loads it, gives it the time, appends its records and releases its replies.
//!
//! - One append is under way at a time. What gathers meanwhile shares the next one.
//! - A reply leaves only when every record made before it is committed, so no client sees what a crash could undo.
//! - A new coordinator serves only once all of its log is committed, so it knows every acknowledged commit.
//! - After a failed append the coordinator knows more than its log. It is dropped, and loaded again.

use std::cell::{Cell, RefCell};
use std::mem;
use std::rc::Rc;
use std::time::Duration;

use futures_lite::FutureExt;
use kafka_protocol::ResponseError;
use slab::Slab;

use super::Reply;
use super::load::load;
use super::outbox::Outbox;
use crate::group::{Caller, Coordinator, Effects, OFFSETS_TOPIC, Request, Step, Token};
use crate::protocol::ApiError;
use crate::runtime::{self, Notify, oneshot};
use crate::shard::{Acks, Append, Partition, Shard};

/// The pause before loading again after a failure. It doubles while loads fail.
const RETRY_MIN: Duration = Duration::from_secs(1);
const RETRY_MAX: Duration = Duration::from_secs(60);

struct Running {
    coordinator: Coordinator,
    effects: Effects,
    /// The way back for each request that the coordinator has not answered, by token.
    askers: Slab<oneshot::Sender<Reply>>,
    outbox: Outbox,
    is_appending: bool,
}

pub struct Host {
    shard: &'static Shard,
    partition: Rc<Partition>,
    running: RefCell<Option<Running>>,
    /// What requests are told while no coordinator is running.
    refusal: Cell<ResponseError>,
    is_closed: Cell<bool>,
    /// When the coordinator will next be given the time.
    alarm_ms: Cell<u64>,
    alarm_moved: Notify,
    outbox_filled: Notify,
}

impl Host {
    pub fn new(shard: &'static Shard, partition: Rc<Partition>) -> Rc<Self> {
        Rc::new(Self {
            shard,
            partition,
            running: RefCell::new(None),
            refusal: Cell::new(ResponseError::CoordinatorLoadInProgress),
            is_closed: Cell::new(false),
            alarm_ms: Cell::new(0),
            alarm_moved: Notify::default(),
            outbox_filled: Notify::default(),
        })
    }

    /// With an empty log, the coordinator is running when this returns.
    pub fn start(self: Rc<Self>) {
        runtime::run_now(self.run());
    }

    /// Says whether the host goes on.
    pub fn close_unless_leader(&self) -> bool {
        if !self.partition.is_leader() {
            self.is_closed.set(true);
            self.outbox_filled.wake_all();
            self.partition.moved.wake_all();
        }
        !self.is_closed.get()
    }

    pub fn handle(&self, caller: &Caller, request: Request, asker: oneshot::Sender<Reply>) {
        if self.running.borrow().is_none() {
            return asker.send(Err(self.refusal.get().into()));
        }
        // Refusing commits here spares their groups the reload that a failed append would cost, or a vain wait.
        let lacks_replicas = || self.partition.leader().is_ok_and(|leader| leader.admit_acks_all().is_err());
        if matches!(request, Request::Commit(_)) && (self.partition.log.is_disk_full() || lacks_replicas()) {
            return asker.send(Err(ResponseError::CoordinatorNotAvailable.into()));
        }
        self.step(|coordinator, askers, step| coordinator.handle(step, Token(askers.insert(asker)), caller, request));
    }

    pub fn on_topics_changed(&self, any_deleted: bool) {
        if let Some(running) = &mut *self.running.borrow_mut() {
            running.coordinator.on_topics_changed(any_deleted);
            self.advance_alarm(running.coordinator.next_deadline());
        }
    }

    async fn run(self: Rc<Self>) {
        let mut pause = RETRY_MIN;
        while !self.is_closed.get() {
            self.refusal.set(ResponseError::CoordinatorLoadInProgress);
            if !self.until_committed().await {
                return self.refusal.set(ResponseError::CoordinatorNotAvailable);
            }
            let failure = match load(self.shard, &self.partition).await {
                _ if self.is_closed.get() => return,
                Ok(coordinator) => {
                    pause = RETRY_MIN;
                    self.serve(coordinator).await.err().map(|error| {
                        format!("an append failed. {}", error.message.unwrap_or_else(|| error.kind.to_string().into()))
                    })
                }
                Err(error) => Some(error.to_string()),
            };
            self.refusal.set(ResponseError::CoordinatorNotAvailable);
            if let Some(failure) = failure.filter(|_| !self.is_closed.get()) {
                let index = self.partition.log.dir.id.index;
                self.complain(format_args!("the groups of {OFFSETS_TOPIC}-{index} are unavailable: {failure}"));
                runtime::sleep(pause).await;
                pause = RETRY_MAX.min(pause * 2);
            }
        }
    }

    /// Runs `coordinator` until the host is closed or an append fails.
    async fn serve(self: &Rc<Self>, coordinator: Coordinator) -> Result<(), ApiError> {
        let size_bytes = &self.shard.groups.size_bytes;
        size_bytes.update(|total| total + coordinator.size_bytes());
        let (effects, askers, outbox) = Default::default();
        self.running.replace(Some(Running { coordinator, effects, askers, outbox, is_appending: false }));
        self.step(|coordinator, _, step| coordinator.start(step));

        let clock = runtime::spawn(self.clone().keep_time());
        let outcome = self.keep_appending().await;
        drop(clock);
        let dropped_bytes = self.running.take().map_or(0, |running| running.coordinator.size_bytes());
        size_bytes.update(|total| total - dropped_bytes);
        outcome
    }

    async fn keep_appending(&self) -> Result<(), ApiError> {
        let partition = self.partition.id();
        let commit_timeout = Duration::from_millis(self.shard.node.config.groups.offsets_commit_timeout_ms);
        loop {
            let has_work = || self.with(|running| running.is_appending || running.outbox.has_records());
            self.outbox_filled.until(|| self.is_closed.get() || has_work()).await;
            if self.is_closed.get() {
                return Ok(());
            }
            let (appends, replies) = self.with(|running| {
                running.is_appending = true;
                let appends = running.outbox.take_batches().map(|batch| ((), Append { partition, batch })).collect();
                (appends, mem::take(&mut running.outbox.replies))
            });
            let (sender, outcomes) = oneshot::channel();
            self.shard.append_all(Acks::Leader, appends, sender);
            let outcomes = outcomes.await.expect("every append is answered");
            outcomes.into_iter().try_for_each(|((), outcome)| outcome.appended.map(drop))?;
            let is_committed = runtime::timeout(commit_timeout, self.until_committed()).await;
            if is_committed == Some(false) {
                return Err(self.partition.log.offline_error());
            }
            if is_committed.is_some() {
                replies.into_iter().for_each(|(asker, reply)| asker.send(reply));
                self.with(|running| {
                    running.is_appending = false;
                    running.release_if_committed();
                });
            } else {
                // The records stay in the log, as the coordinator has them, and later replies wait for them too.
                self.complain(format_args!("{} was not replicated within offsets.commit.timeout.ms", self.partition));
                let waiting = self.with(|running| mem::take(&mut running.outbox.replies));
                for (asker, _) in replies.into_iter().chain(waiting) {
                    asker.send(Err(ResponseError::CoordinatorNotAvailable.into()));
                }
            }
        }
    }

    /// Waits until the high watermark has passed all that was appended. Gives false if the host or its log ends first.
    async fn until_committed(&self) -> bool {
        let Partition { log, moved, .. } = &*self.partition;
        let is_committed = || log.high_watermark() == log.next_offset();
        moved.until(|| self.is_closed.get() || is_committed() || log.is_offline()).await;
        is_committed() && !self.is_closed.get()
    }

    async fn keep_time(self: Rc<Self>) {
        loop {
            let due_ms = self.with(|running| running.coordinator.next_deadline());
            self.alarm_ms.set(due_ms);
            match due_ms.checked_sub(runtime::now().monotonic_ms) {
                Some(wait_ms @ 1..) => {
                    let moved = self.alarm_moved.until(|| self.alarm_ms.get() < due_ms);
                    moved.or(runtime::sleep(Duration::from_millis(wait_ms))).await;
                }
                _ => {
                    self.step(|coordinator, _, step| coordinator.tick(step));
                    runtime::yield_if_needed().await;
                }
            }
        }
    }

    fn advance_alarm(&self, due_ms: u64) {
        if due_ms < self.alarm_ms.get() {
            self.alarm_ms.set(due_ms);
            self.alarm_moved.wake_all();
        }
    }

    fn with<T>(&self, work: impl FnOnce(&mut Running) -> T) -> T {
        work(self.running.borrow_mut().as_mut().expect("the coordinator is running"))
    }

    /// Makes one call to the coordinator, and carries out its effects.
    fn step(&self, call: impl FnOnce(&mut Coordinator, &mut Slab<oneshot::Sender<Reply>>, &mut Step)) {
        // Catching up with the metadata calls back into this host, so it comes before the borrow.
        let (view, now) = (self.shard.view(), runtime::now());
        let size_bytes = &self.shard.groups.size_bytes;
        self.with(|running| {
            let Running { coordinator, effects, askers, outbox, .. } = running;
            let room_bytes = self.shard.node.config.groups.memory_bytes.saturating_sub(size_bytes.get());
            let others_bytes = size_bytes.get() - coordinator.size_bytes();
            call(coordinator, askers, &mut Step { now, topics: &*view.image, room_bytes, effects });
            size_bytes.set(others_bytes + coordinator.size_bytes());
            self.advance_alarm(coordinator.next_deadline());

            for (group, event) in effects.events.drain(..) {
                tracing::info!("group {:?} {event}", &*group);
            }
            if !effects.records.is_empty() {
                outbox.push(effects.records.drain(..), now.wall_ms);
                self.outbox_filled.wake_all();
            }
            for (Token(token), reply) in effects.replies.drain(..) {
                // Most group replies have no field for a message, so the operator must learn of a limit from the log.
                if let Err(ApiError { kind, message: Some(message) }) = &reply
                    && matches!(kind, ResponseError::CoordinatorNotAvailable | ResponseError::GroupMaxSizeReached)
                {
                    self.complain(format_args!("refused a request to a group: {message}"));
                }
                outbox.replies.push((askers.remove(token), reply));
            }
            running.release_if_committed();
        });
    }

    fn complain(&self, complaint: std::fmt::Arguments) {
        if let Some(suppressed) = self.shard.groups.complaints.admit(runtime::now().monotonic_ms) {
            tracing::warn!("{complaint}{suppressed}");
        }
    }
}

impl Running {
    fn release_if_committed(&mut self) {
        if !self.is_appending && !self.outbox.has_records() {
            self.outbox.replies.drain(..).for_each(|(asker, reply)| asker.send(reply));
        }
    }
}
