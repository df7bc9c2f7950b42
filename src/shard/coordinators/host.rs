//! Runs one coordinator: loads it, gives it the time, appends its records and releases its replies.
//!
//! - The records of one pass of the event loop share a batch, which does not wait for the one before to commit.
//! - A reply leaves only when every record made before it is committed, so no client sees what a crash could undo.
//! - A new coordinator serves only once all of its log is committed, so it knows all that was acknowledged.
//! - After a failed append the coordinator knows more than its log. It is dropped, and loaded again.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::mem;
use std::rc::Rc;
use std::time::Duration;

use futures_lite::FutureExt;
use kafka_protocol::ResponseError;

use super::load::load;
use super::outbox::{Mail, Outbox};
use super::{Machine, Turn};
use crate::metrics::{self, Phase};
use crate::protocol::ApiError;
use crate::runtime::{self, Notify};
use crate::shard::Partition;
use crate::types::{LeaderEpoch, Offset};

/// The pause before loading again after a failure. It doubles while loads fail.
const RETRY_MIN: Duration = Duration::from_secs(1);
const RETRY_MAX: Duration = Duration::from_secs(60);

struct Running<M: Machine> {
    machine: M,
    outbox: Outbox<M>,
    /// Oldest first.
    waiting: VecDeque<Waiting<M>>,
    failure: Option<ApiError>,
}

struct Waiting<M: Machine> {
    /// The high watermark that releases it.
    needed: Offset,
    deadline_ms: u64,
    mail: Mail<M>,
}

pub struct Host<M: Machine> {
    pub partition: Rc<Partition>,
    leader_epoch: LeaderEpoch,
    running: RefCell<Option<Running<M>>>,
    /// What requests are told while no coordinator is running.
    refusal: Cell<ResponseError>,
    is_closed: Cell<bool>,
    /// When the coordinator will next be given the time.
    alarm_ms: Cell<u64>,
    alarm_moved: Notify,
}

impl<M: Machine> Host<M> {
    pub(super) fn new(partition: Rc<Partition>) -> Rc<Self> {
        Rc::new(Self {
            leader_epoch: partition.leader_epoch.get(),
            partition,
            running: RefCell::new(None),
            refusal: Cell::new(ResponseError::CoordinatorLoadInProgress),
            is_closed: Cell::new(false),
            alarm_ms: Cell::new(0),
            alarm_moved: Notify::default(),
        })
    }

    /// With an empty log, the coordinator is running when this returns.
    pub(super) fn start(self: Rc<Self>) {
        runtime::run_now(metrics::in_phase(Phase::Handle, self.run()));
    }

    /// Says whether the host goes on.
    pub(super) fn close_unless_leader(&self) -> bool {
        if self.partition.check_leader(M::LASTS_ONE_EPOCH.then_some(self.leader_epoch)).is_err() {
            self.is_closed.set(true);
            self.partition.moved.wake_all();
        }
        !self.is_closed.get()
    }

    /// Refusing what `appends` while that cannot succeed spares the others a reload, and the asker a vain wait.
    pub(super) fn check_ready(&self, appends: bool) -> Result<(), ResponseError> {
        let lacks_replicas = || self.partition.leader().is_ok_and(|leader| leader.admit_acks_all().is_err());
        match &*self.running.borrow() {
            None => Err(self.refusal.get()),
            Some(running) if running.failure.is_some() => Err(ResponseError::CoordinatorNotAvailable),
            _ if appends && (self.partition.log.is_disk_full() || lacks_replicas()) => {
                Err(ResponseError::CoordinatorNotAvailable)
            }
            _ => Ok(()),
        }
    }

    /// Looks at the coordinator, if it is running.
    pub(super) fn peek<T>(&self, look: impl FnOnce(&M) -> T) -> Option<T> {
        self.running.borrow().as_ref().map(|running| look(&running.machine))
    }

    /// Changes the coordinator, if it is running, in a way that has no effects.
    pub(super) fn change(&self, change: impl FnOnce(&mut M)) {
        if let Some(Running { machine, .. }) = &mut *self.running.borrow_mut() {
            self.account(machine, change);
        }
    }

    /// Makes one call to the coordinator, if it is running, and carries out its effects.
    pub(super) fn step(self: &Rc<Self>, call: impl FnOnce(&mut M, &mut Turn<M>)) {
        let Partition { shard, log, moved, .. } = &*self.partition;
        // Catching up with the metadata calls back into this host, so it comes before the borrow.
        let (view, now) = (shard.view(), runtime::now());
        let mut running = self.running.borrow_mut();
        let Some(Running { machine, outbox, failure: None, .. }) = running.as_mut().filter(|_| !self.is_closed.get())
        else {
            return;
        };
        let room_bytes = M::hosts(shard).room_bytes(shard);
        self.account(machine, |machine| call(machine, &mut Turn { now, view: &view, room_bytes, outbox }));
        if outbox.has_records() || log.high_watermark() < log.next_offset() {
            return moved.wake_all();
        }
        let mail = mem::take(&mut outbox.mail);
        drop(running);
        self.release(mail);
    }

    /// Appends the records that have gathered, so that they come before whatever is appended next.
    pub(super) fn flush(&self) {
        let Partition { shard, log, leader_epoch, moved, meter, .. } = &*self.partition;
        let mut running = self.running.borrow_mut();
        let Some(Running { outbox, waiting, failure: failure @ None, .. }) = running.as_mut() else { return };
        if self.is_closed.get() || !self.partition.is_leader() {
            return;
        }
        let (now, epoch) = (runtime::now(), leader_epoch.get());
        if outbox.has_records() {
            let mut batches =
                outbox.take_batches().inspect(|it| meter.on_appended(it.bytes.len(), it.header.record_count()));
            *failure = batches.find_map(|batch| log.append(batch, epoch, now.wall_ms, M::USES_RESERVE).err());
            shard.write_soon(&self.partition);
        }
        if failure.is_some() {
            moved.wake_all();
        } else if !outbox.mail.is_empty() {
            let deadline_ms = now.monotonic_ms + shard.node.config.groups.offsets_commit_timeout_ms;
            waiting.push_back(Waiting { needed: log.next_offset(), deadline_ms, mail: mem::take(&mut outbox.mail) });
        }
    }

    fn account(&self, machine: &mut M, change: impl FnOnce(&mut M)) {
        let size_bytes = &M::hosts(self.partition.shard).size_bytes;
        let others_bytes = size_bytes.get() - machine.size_bytes();
        change(machine);
        size_bytes.set(others_bytes + machine.size_bytes());
        let due_ms = machine.next_deadline();
        if due_ms < self.alarm_ms.get() {
            self.alarm_ms.set(due_ms);
            self.alarm_moved.wake_all();
        }
    }

    fn release(self: &Rc<Self>, Mail { replies, orders }: Mail<M>) {
        for (asker, reply) in replies {
            // Most replies have no field for a message, so the operator must learn of a limit from the log.
            if let Err(ApiError { kind, message: Some(message) }) = &reply
                && matches!(kind, ResponseError::CoordinatorNotAvailable | ResponseError::GroupMaxSizeReached)
            {
                self.complain(format_args!("a coordinator of {} refused a request: {message}", M::SUBJECTS));
            }
            asker.send(reply);
        }
        if !orders.is_empty() {
            M::carry_out(self, orders);
        }
    }

    async fn run(self: Rc<Self>) {
        let (Partition { log, moved, .. }, mut pause) = (&*self.partition, RETRY_MIN);
        while !self.is_closed.get() {
            self.refusal.set(ResponseError::CoordinatorLoadInProgress);
            moved.until(|| self.is_closed.get() || log.high_watermark() == log.next_offset()).await;
            if self.is_closed.get() {
                return;
            }
            let failure = match load(&self.partition).await {
                _ if self.is_closed.get() => return,
                Ok(machine) => {
                    pause = RETRY_MIN;
                    self.serve(machine).await.err().map(|error| {
                        format!("an append failed. {}", error.message.unwrap_or_else(|| error.kind.to_string().into()))
                    })
                }
                Err(error) => Some(error.to_string()),
            };
            self.refusal.set(ResponseError::CoordinatorNotAvailable);
            if let Some(failure) = failure.filter(|_| !self.is_closed.get()) {
                self.complain(format_args!("the {} of {} are unavailable: {failure}", M::SUBJECTS, self.partition));
                runtime::sleep(pause).await;
                pause = RETRY_MAX.min(pause * 2);
            }
        }
    }

    /// Runs `machine` until the host is closed or an append fails.
    async fn serve(self: &Rc<Self>, machine: M) -> Result<(), ApiError> {
        let size_bytes = &M::hosts(self.partition.shard).size_bytes;
        size_bytes.update(|total| total + machine.size_bytes());
        self.running.replace(Some(Running {
            machine,
            outbox: Outbox::default(),
            waiting: VecDeque::new(),
            failure: None,
        }));
        self.step(M::start);

        let clock = runtime::spawn(self.clone().keep_time());
        let outcome = self.keep_appending().await;
        drop(clock);
        let dropped_bytes = self.running.take().map_or(0, |running| running.machine.size_bytes());
        size_bytes.update(|total| total - dropped_bytes);
        outcome
    }

    async fn keep_appending(self: &Rc<Self>) -> Result<(), ApiError> {
        let Partition { log, moved, is_replicated, .. } = &*self.partition;
        while !self.is_closed.get() {
            self.flush();
            let failure = self.with(|running| running.failure.clone());
            failure.or_else(|| log.is_offline().then(|| log.offline_error())).map_or(Ok(()), Err)?;

            // The wait for the leader's own disk has no limit.
            let deadline =
                |running: &mut Running<M>| Some(running.waiting.front().filter(|_| is_replicated.get())?.deadline_ms);
            let deadline_ms = self.with(deadline);
            let is_committed = |waiting: &Waiting<M>| waiting.needed <= log.high_watermark();
            let has_work = |running: &mut Running<M>| {
                let Running { outbox, waiting, failure, .. } = &*running;
                let is_unflushed = outbox.has_records() || !outbox.mail.is_empty();
                is_unflushed
                    || failure.is_some()
                    || waiting.front().is_some_and(is_committed)
                    || deadline(running) != deadline_ms
            };
            let stirred = moved.until(|| self.is_closed.get() || log.is_offline() || self.with(has_work));
            match deadline_ms.map(|deadline_ms| deadline_ms.saturating_sub(runtime::now().monotonic_ms)) {
                Some(wait_ms) => drop(runtime::timeout(Duration::from_millis(wait_ms), stirred).await),
                None => stirred.await,
            }

            let now_ms = runtime::now().monotonic_ms;
            let is_over = |waiting: &mut Waiting<M>| {
                is_committed(waiting) || is_replicated.get() && waiting.deadline_ms <= now_ms
            };
            // Once the node follows, the high watermark is that of another leader's records.
            while self.close_unless_leader()
                && let Some(waiting) = self.with(|running| running.waiting.pop_front_if(is_over))
            {
                if is_committed(&waiting) { self.release(waiting.mail) } else { self.give_up(waiting.mail) }
            }
            runtime::yield_if_needed().await;
        }
        Ok(())
    }

    /// The records stay in the log, as the coordinator has them, and later replies wait for them too. It repeats an
    /// order of which it hears nothing.
    fn give_up(&self, mail: Mail<M>) {
        self.complain(format_args!("{} was not replicated within offsets.commit.timeout.ms", self.partition));
        mail.replies.into_iter().for_each(|(asker, _)| asker.send(Err(ResponseError::CoordinatorNotAvailable.into())));
    }

    async fn keep_time(self: Rc<Self>) {
        while self.check_ready(false).is_ok() && !self.is_closed.get() {
            let due_ms = self.with(|running| running.machine.next_deadline());
            self.alarm_ms.set(due_ms);
            match due_ms.checked_sub(runtime::now().monotonic_ms) {
                Some(wait_ms @ 1..) => {
                    let moved = self.alarm_moved.until(|| self.alarm_ms.get() < due_ms);
                    moved.or(runtime::sleep(Duration::from_millis(wait_ms))).await;
                }
                _ => {
                    self.step(M::tick);
                    runtime::yield_if_needed().await;
                }
            }
        }
    }

    fn with<T>(&self, work: impl FnOnce(&mut Running<M>) -> T) -> T {
        work(self.running.borrow_mut().as_mut().expect("the coordinator is running"))
    }

    pub(super) fn complain(&self, complaint: std::fmt::Arguments) {
        if let Some(suppressed) = M::hosts(self.partition.shard).complaints.admit(runtime::now().monotonic_ms) {
            tracing::warn!("{complaint}{suppressed}");
        }
    }
}
