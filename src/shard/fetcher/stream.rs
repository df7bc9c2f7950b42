//! One fetch session with one leader, for some of a shard's partitions.
//!
//! - A request names only the partitions that are due: those whose position is new, or was answered with
//!   anything but a high watermark. The leader remembers the rest.
//! - A position is sent only while all before it is written, because the leader takes it as proof of that.
//! - A partition that falls due while a fetch waits at the leader ends that wait.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::convert::Infallible;
use std::future::pending;
use std::rc::Rc;
use std::time::Duration;

use futures_lite::{FutureExt, future};
use rustc_hash::{FxHashMap, FxHashSet};

use super::copy::Next;
use super::link::Link;
use crate::log::Copies;
use crate::metrics::figures::FetcherFigures;
use crate::metrics::{self, Phase, Recent, Window};
use crate::peer::PeerError;
use crate::peer::fetch::{Answer, Ask};
use crate::replica::follower::{Backoff, FetchPosition};
use crate::runtime::{self, Notify, lanes::ShardId};
use crate::shard::throttles::Side;
use crate::shard::{Partition, Shard};
use crate::types::{NodeId, PartitionId};

/// The most positions in one request. The others follow in the next.
const ASKS_MAX: usize = 4096;
/// How long a fetch is put off for the writes of the last reply, whose positions it should carry.
const WRITES_WAIT_MAX: Duration = Duration::from_millis(20);
/// How often a refusal is logged again. It may follow another failure, and does not pass by itself.
const REMINDER_INTERVAL_MS: u64 = 10_000;

pub struct Stream {
    shard: &'static Shard,
    pub(super) leader: NodeId,
    link_host: ShardId,
    members: RefCell<FxHashMap<PartitionId, Member>>,
    /// In order, so that a topic's partitions go together.
    due: RefCell<BTreeSet<PartitionId>>,
    /// The first that the last request had no room for. The next begins there, or busy ones could starve it.
    resume_at: Cell<Option<PartitionId>>,
    /// Those that fall due at some time, on the monotonic clock.
    delayed: RefCell<BTreeSet<(u64, PartitionId)>>,
    /// Those whose records from the last reply are still being written.
    writing: RefCell<FxHashSet<PartitionId>>,
    is_closed: Cell<bool>,
    changed: Notify,
    is_failing: Cell<bool>,
    fetched: RefCell<Recent<Fetches>>,
}

#[derive(Default)]
struct Fetches {
    count: u64,
    /// Those after which some partition still lagged.
    full: u64,
    size_bytes: u64,
}

struct Member {
    partition: Rc<Partition>,
    /// The position that the leader holds, and will answer.
    asked: Option<FetchPosition>,
    backoff: Backoff,
}

impl Stream {
    pub(super) fn start(shard: &'static Shard, leader: NodeId, link_host: ShardId) -> Rc<Self> {
        let (members, due, resume_at, delayed, writing, is_closed, changed, is_failing, fetched) = Default::default();
        let stream = Rc::new(Self {
            shard,
            leader,
            link_host,
            members,
            due,
            resume_at,
            delayed,
            writing,
            is_closed,
            changed,
            is_failing,
            fetched,
        });
        let this = stream.clone();
        runtime::run_now(async move {
            // The change of metadata that is being applied may bring more partitions.
            future::yield_now().await;
            metrics::in_phase(Phase::Replicate, this.changed.until(|| this.is_closed.get()).or(this.run())).await;
        });
        stream
    }

    pub(super) fn len(&self) -> usize {
        self.members.borrow().len()
    }

    pub(super) fn figures(&self, window: Window) -> FetcherFigures {
        let fetched = self.fetched.borrow();
        let fetches_per_second = fetched.per_second(window, |fetches| fetches.count);
        FetcherFigures {
            leader: self.leader,
            shard: self.shard.id.index(),
            partitions: self.len(),
            is_failing: self.is_failing.get(),
            fetches_per_second,
            bytes_per_second: fetched.per_second(window, |fetches| fetches.size_bytes),
            full_share: fetched.per_second(window, |fetches| fetches.full) / fetches_per_second.max(f64::MIN_POSITIVE),
        }
    }

    pub(super) fn add(&self, partition: &Rc<Partition>) {
        let member = Member { partition: partition.clone(), asked: None, backoff: Backoff::default() };
        self.members.borrow_mut().insert(partition.id(), member);
        self.mark_due(partition.id());
    }

    pub(super) fn remove(&self, id: PartitionId) {
        self.members.borrow_mut().remove(&id);
        self.due.borrow_mut().remove(&id);
    }

    pub(super) fn close(&self) {
        self.is_closed.set(true);
        self.changed.wake_all();
    }

    /// Has the partition's position sent with the next fetch.
    pub fn mark_due(&self, id: PartitionId) {
        self.writing.borrow_mut().remove(&id);
        self.due.borrow_mut().insert(id);
        self.changed.wake_all();
    }

    async fn run(&self) {
        let (mut backoff, mut quiet_until_ms) = (Backoff::default(), 0);
        loop {
            let Err(error) = self.converse(&mut backoff).await;
            self.is_failing.set(true);
            let now_ms = runtime::now().monotonic_ms;
            let is_reminder = error.needs_an_operator() && now_ms >= quiet_until_ms;
            if is_reminder {
                quiet_until_ms = now_ms + REMINDER_INTERVAL_MS;
            }
            if backoff.is_fresh() || is_reminder {
                let complaint = format_args!("cannot fetch from broker {}, and will keep trying: {error}", self.leader);
                self.shard.fetchers.complain(complaint);
            }
            // A partition that joins shows that the leader is up again.
            let (pause_ms, members) = (backoff.next_ms(self.backoff_max_ms()), self.len());
            self.changed.until(|| self.len() > members).or(runtime::sleep(Duration::from_millis(pause_ms))).await;
            for (id, member) in self.members.borrow_mut().iter_mut() {
                member.asked = None;
                self.due.borrow_mut().insert(*id);
            }
        }
    }

    /// Fetches over one connection, until that fails.
    async fn converse(&self, backoff: &mut Backoff) -> Result<Infallible, PeerError> {
        let link = Link::open(self.shard, self.link_host, self.shard.peer_endpoint(self.leader)?);
        loop {
            let reply = link.fetch(self.take_asks());
            let hurry = async {
                self.until_due().await;
                link.hurry();
                pending().await
            };
            let answers = reply.or(hurry).await?;
            *backoff = Backoff::default();
            self.shard.node.storage.page_cache_room().await;
            self.is_failing.set(false);
            let (mut size_bytes, mut is_full) = (0, false);
            for (answer, copies) in answers {
                self.shard.catch_up();
                size_bytes += copies.size_bytes() as u64;
                self.take_answer(&answer, copies);
                is_full =
                    is_full || self.members.borrow().get(&answer.partition).is_some_and(|it| it.partition.lag() > 0);
                runtime::yield_if_needed().await;
            }
            self.count_fetch(size_bytes, is_full);
            if !self.writing.borrow().is_empty() {
                runtime::timeout(WRITES_WAIT_MAX, self.changed.until(|| self.writing.borrow().is_empty())).await;
                self.writing.borrow_mut().clear();
            }
        }
    }

    fn count_fetch(&self, size_bytes: u64, is_full: bool) {
        let mut fetched = self.fetched.borrow_mut();
        let fetches = fetched.present();
        fetches.count += 1;
        fetches.full += u64::from(is_full);
        fetches.size_bytes += size_bytes;
    }

    async fn until_due(&self) {
        let due = self.changed.until(|| !self.due.borrow().is_empty());
        let first_ms = self.delayed.borrow().first().map(|(due_ms, _)| *due_ms);
        match first_ms.map(|due_ms| due_ms.saturating_sub(runtime::now().monotonic_ms)) {
            Some(wait_ms) => due.or(runtime::sleep(Duration::from_millis(wait_ms))).await,
            None => due.await,
        }
    }

    fn take_asks(&self) -> Vec<Ask> {
        let now_ms = runtime::now().monotonic_ms;
        let (mut members, mut due) = (self.members.borrow_mut(), self.due.borrow_mut());
        let mut delayed = self.delayed.borrow_mut();
        while delayed.first().is_some_and(|(due_ms, _)| *due_ms <= now_ms) {
            due.extend(delayed.pop_first().map(|(_, id)| id));
        }
        let turn = take_turn(&mut due, &self.resume_at);
        let mut asks = Vec::with_capacity(turn.len());
        for id in turn {
            let Some(Member { partition, asked, .. }) = members.get_mut(&id) else { continue };
            // One that is busy falls due again when it is done.
            let Some(position) = partition.position() else { continue };
            let max_bytes = self.shard.node.config.replication.fetch_max_bytes;
            let throttle = partition.throttle(Side::Follower).filter(|_| !partition.is_in_isr.get());
            match throttle.map_or(Ok(max_bytes), |throttle| throttle.allowance(max_bytes)) {
                Ok(max_bytes) => {
                    *asked = Some(position);
                    asks.push(Ask { partition: id, position, max_bytes });
                }
                Err(wait_ms) => drop(delayed.insert((now_ms + wait_ms, id))),
            }
        }
        asks
    }

    fn take_answer(&self, answer: &Answer, copies: Copies) {
        let id = answer.partition;
        let asked = |member: &mut Member| Some((member.partition.clone(), member.asked.take()?));
        let Some((partition, asked)) = self.members.borrow_mut().get_mut(&id).and_then(asked) else { return };
        let next = partition.copy(asked, answer.result, copies);

        let mut members = self.members.borrow_mut();
        let Some(member) = members.get_mut(&id) else { return };
        match next {
            Next::Wait => member.asked = Some(asked),
            Next::Ask => self.mark_due(id),
            Next::Write => drop(self.writing.borrow_mut().insert(id)),
            Next::Cut => {}
            Next::Retry(cause) => {
                let (was_fresh, pause_ms) = (member.backoff.is_fresh(), member.backoff.next_ms(self.backoff_max_ms()));
                self.delayed.borrow_mut().insert((runtime::now().monotonic_ms + pause_ms, id));
                if let Some(cause) = cause.filter(|_| was_fresh) {
                    let complaint = format_args!("cannot copy {partition} from broker {}: {cause}", self.leader);
                    self.shard.fetchers.complain(complaint);
                }
                return;
            }
        }
        member.backoff = Backoff::default();
    }

    fn backoff_max_ms(&self) -> u64 {
        self.shard.node.config.replication.fetch_backoff_ms
    }
}

/// Takes as many of `due` as one request holds, going round from `resume_at`.
fn take_turn(due: &mut BTreeSet<PartitionId>, resume_at: &Cell<Option<PartitionId>>) -> Vec<PartitionId> {
    let mut later = resume_at.get().map(|id| due.split_off(&id)).unwrap_or_default();
    let turn = std::iter::from_fn(|| later.pop_first().or_else(|| due.pop_first())).take(ASKS_MAX).collect();
    resume_at.set(later.first().or(due.first()).copied());
    due.append(&mut later);
    turn
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::types::TopicId;

    #[test]
    fn partitions_that_are_always_due_starve_no_others() {
        let topic = TopicId::random();
        let all: BTreeSet<_> = (0..ASKS_MAX as i32 * 5 / 2).map(|index| PartitionId { topic, index }).collect();
        let resume_at = Cell::default();
        let asked: BTreeSet<_> = (0..3).flat_map(|_| take_turn(&mut all.clone(), &resume_at)).collect();
        assert_eq!(asked, all);
    }
}
