//! A follower's fetch, whose cost follows the partitions that changed rather than those in its session.
//!
//! - The session holds the positions that wait for an answer. Their partitions report changes to its feed.
//! - A position is answered with records, a detour or an error once, and is then forgotten. The follower sends the
//!   next when it is ready, so one slow partition never gets the same records twice.
//! - A partition that `max_bytes` left out goes first the next time.

use std::cell::Cell;
use std::future::poll_fn;
use std::task::Poll;
use std::time::Duration;

use indexmap::IndexSet;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::FetchRequest;
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::encode::Reply;
use super::session::{NEW_SESSION_EPOCH, NO_SESSION_EPOCH, TopicKey, position_of};
use super::{Limits, spend_in_order};
use crate::metrics::{self, Phase};
use crate::purgatory::Feed;
use crate::runtime::{self, Permit, lanes::Waiter};
use crate::shard::{ByShard, Demand, Detour, Fetched, Replica, Shard};
use crate::types::{BrokerEpoch, NodeId, Offset, PartitionId};

/// What one partition takes in a session.
const ENTRY_BYTES: usize = 192;

type Results = Vec<(PartitionId, Result<Fetched, ResponseError>)>;

pub struct FollowerSession {
    /// Zero if it ends with its first request.
    id: i32,
    next_epoch: i32,
    replica: Replica,
    waiter: Waiter,
    entries: FxHashMap<PartitionId, Entry>,
    /// The partitions to read next, in order.
    due: IndexSet<PartitionId, FxBuildHasher>,
    /// For this many entries.
    memory: Option<(usize, Permit)>,
}

struct Entry {
    topic: TopicKey,
    demand: Demand,
    /// The offsets in the last reply.
    reported: Option<[Offset; 3]>,
}

/// The follower that `request` claims to come from, if any.
pub fn sender_of(request: &FetchRequest) -> Option<(NodeId, BrokerEpoch)> {
    let node = NodeId::from_wire(request.replica_id.0.max(request.replica_state.replica_id.0))?;
    Some((node, BrokerEpoch(request.replica_state.replica_epoch)))
}

impl FollowerSession {
    /// Gives the session that `request` starts, or that in `kept` if it continues it.
    pub fn take(
        kept: &mut Option<Self>,
        request: &FetchRequest,
        (node, broker_epoch): (NodeId, BrokerEpoch),
        min_bytes: usize,
    ) -> Result<Self, ResponseError> {
        if matches!(request.session_epoch, NEW_SESSION_EPOCH | NO_SESSION_EPOCH) {
            *kept = None;
            let id = if request.session_epoch == NEW_SESSION_EPOCH { fastrand::i32(1..) } else { 0 };
            let (waiter, entries, due) = <(Waiter, _, _)>::default();
            let waker = waiter.remote();
            let replica = Replica { node, broker_epoch, feed: Feed::new(min_bytes, move || waker.wake()) };
            return Ok(Self { id, next_epoch: 1, replica, waiter, entries, due, memory: None });
        }
        let is_its_own = |session: &mut Self| {
            (session.id, session.replica.node, session.replica.broker_epoch) == (request.session_id, node, broker_epoch)
        };
        let session = kept.take_if(is_its_own).ok_or(ResponseError::FetchSessionIdNotFound)?;
        if session.next_epoch != request.session_epoch {
            return Err(ResponseError::InvalidFetchSessionEpoch);
        }
        Ok(Self { next_epoch: session.next_epoch.checked_add(1).unwrap_or(1), ..session })
    }

    /// Takes in the positions of `request`. Those of partitions that this node lacks are refused in `reply`.
    pub async fn update(&mut self, shard: &Shard, request: FetchRequest, uses_topic_ids: bool, reply: &mut Reply) {
        let (view, mut step) = (shard.view(), 0);
        for topic in &request.forgotten_topics_data {
            if let Ok(placed) = TopicKey::new(uses_topic_ids, &topic.topic, topic.topic_id).find(&view) {
                for &index in &topic.partitions {
                    self.entries.remove(&PartitionId { topic: placed.topic.id, index });
                }
            }
        }
        for topic in &request.topics {
            let key = TopicKey::new(uses_topic_ids, &topic.topic, topic.topic_id);
            let placed = key.find(&view);
            for asked in &topic.partitions {
                match placed.and_then(|placed| placed.owner(asked.partition)) {
                    Ok(owner) => {
                        let start_offset = Offset(asked.log_start_offset.max(0));
                        let demand = Demand { position: position_of(asked), start_offset, is_fresh: true };
                        self.entries.insert(owner.partition, Entry { topic: key.clone(), demand, reported: None });
                        self.due.insert(owner.partition);
                    }
                    Err(error) => reply.partitions.push(((key.clone(), asked.partition), Err(error))),
                }
                step += 1;
                runtime::yield_at_step(step).await;
            }
        }
    }

    /// Fills `reply`, and gives the session back if it goes on. It waits no longer once `is_hurried` is set.
    pub async fn answer(
        mut self,
        shard: &'static Shard,
        limits: Limits,
        is_hurried: &Cell<bool>,
        reply: &mut Reply,
    ) -> Option<Self> {
        let deadline_ms = runtime::now().monotonic_ms + limits.max_wait.as_millis() as u64;
        loop {
            let results = self.read(shard, limits.max_bytes).await;
            let is_eager = shard.node.config.replication.is_rack_aware;
            let credits = results.iter().map(|(id, result)| self.entries[id].credit_bytes(result, is_eager));
            let missing_bytes = credits.fold(limits.min_bytes, usize::saturating_sub);
            let left_ms = deadline_ms.saturating_sub(runtime::now().monotonic_ms);
            if missing_bytes == 0 || left_ms == 0 || is_hurried.get() || !reply.partitions.is_empty() {
                self.settle(results, reply);
                break;
            }
            let wait_ms = results.iter().filter_map(|(_, result)| held_ms(result)).fold(left_ms, u64::min);
            let has_news = |(id, result): &(_, _)| is_left_out(result) || self.entries[id].is_news(result);
            self.due.extend(results.into_iter().filter(has_news).map(|(id, _)| id));
            let (feed, waiter) = (&self.replica.feed, &self.waiter);
            let fed = poll_fn(|context| {
                waiter.register(context);
                if is_hurried.get() || feed.has(missing_bytes) { Poll::Ready(()) } else { Poll::Pending }
            });
            metrics::parked(runtime::timeout(Duration::from_millis(wait_ms), fed)).await;
        }
        // A session that has its memory keeps it, however much of the share a frozen peer's replies hold.
        let capacity = self.entries.capacity();
        if self.memory.as_ref().is_none_or(|(covered, _)| *covered < capacity) {
            self.memory = None;
            self.memory = shard.node.memory.for_peers.try_reserve(capacity * ENTRY_BYTES).map(|it| (capacity, it));
        }
        reply.session_id = if self.memory.is_some() { self.id } else { 0 };
        (reply.session_id != 0).then_some(self)
    }

    /// Reads the partitions that are due or have changed.
    async fn read(&mut self, shard: &'static Shard, max_bytes: usize) -> Results {
        self.due.extend(self.replica.feed.take());
        let (view, mut demands) = (shard.view(), ByShard::default());
        let (mut ids, mut results) = (Vec::with_capacity(self.due.len()), Vec::with_capacity(self.due.len()));
        for id in self.due.drain(..) {
            let Some(Entry { demand, .. }) = self.entries.get_mut(&id) else { continue };
            let owner = view.by_id(id.topic.0).and_then(|placed| placed.owner(id.index));
            owner.iter().for_each(|owner| demands.push(owner.shard, (results.len(), id, *demand)));
            demand.is_fresh = false;
            ids.push(id);
            results.push(Err(owner.err().unwrap_or(ResponseError::UnknownServerError)));
        }
        drop(view);
        let ask = |(owner, demands)| {
            let replica = self.replica.clone();
            shard.on(owner, move |owner| metrics::in_phase(Phase::Fetch, owner.supply_all(replica, demands, max_bytes)))
        };
        for answers in demands.into_iter().map(ask).collect::<Vec<_>>() {
            answers.await.into_iter().for_each(|(place, result)| results[place] = result);
        }
        spend_in_order(&mut results, max_bytes);
        ids.into_iter().zip(results).collect()
    }

    fn settle(&mut self, results: Results, reply: &mut Reply) {
        for (id, result) in results {
            if is_left_out(&result) {
                self.due.insert(id);
            }
            let entry = self.entries.get_mut(&id).expect("it was just read");
            if entry.is_news(&result) {
                entry.reported = result.as_ref().ok().map(Fetched::offsets);
                let key = (entry.topic.clone(), id.index);
                if ends_wait(&result) {
                    self.entries.remove(&id);
                }
                reply.partitions.push((key, result));
            }
        }
    }
}

impl Entry {
    fn is_news(&self, result: &Result<Fetched, ResponseError>) -> bool {
        ends_wait(result) || result.as_ref().ok().map(Fetched::offsets) != self.reported
    }

    /// DeleteRecords waits for followers to hear of a new start. With `is_eager`, consumers wait for the watermark.
    fn credit_bytes(&self, result: &Result<Fetched, ResponseError>, is_eager: bool) -> usize {
        let is_awaited = |fetched: &Fetched| is_eager || fetched.start_offset > self.demand.start_offset;
        if result.as_ref().is_ok_and(is_awaited) && self.is_news(result) {
            return usize::MAX;
        }
        Fetched::credit_bytes(result)
    }
}

fn held_ms(result: &Result<Fetched, ResponseError>) -> Option<u64> {
    if let Ok(Fetched { detour: Some(Detour::Throttled { wait_ms }), .. }) = result { Some(*wait_ms) } else { None }
}

/// Whether the partition has records for the follower, and gave none.
fn is_left_out(result: &Result<Fetched, ResponseError>) -> bool {
    let lacks_room = |fetched: &Fetched| fetched.records.has_more && fetched.records.size_bytes() == 0;
    held_ms(result).is_some() || result.as_ref().is_ok_and(lacks_room)
}

/// Whether the follower will send a new position after this.
fn ends_wait(result: &Result<Fetched, ResponseError>) -> bool {
    held_ms(result).is_none() && !result.as_ref().is_ok_and(Fetched::is_plain)
}
