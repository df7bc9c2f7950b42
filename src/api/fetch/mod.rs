//! Fetch: reads from the owners of the partitions, parks if they have too little, and reads again.

mod encode;
mod follower;
mod quota;
mod session;
mod watch;

use std::cell::Cell;
use std::ops::RangeInclusive;
use std::pin::pin;
use std::time::{Duration, Instant};

use futures_lite::FutureExt;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::FetchRequest;

pub use session::FetchSessions;

use self::encode::Reply;
use self::follower::FollowerSession;
use self::session::Session;
use self::watch::Terms;
use super::output::KEPT_BYTES;
use super::{Context, Output, Refusal, Request, decode};
use crate::metrics::{self, Kind, Phase};
use crate::runtime::{self, Permit};
use crate::security::{Operation, Resource};
use crate::shard::{ByShard, Consumer, Fetched, Read};

pub const VERSIONS: RangeInclusive<i16> = 4..=18;
const FOLLOWERS_ANSWER_SINCE: i16 = 11;
const TOPIC_IDS_SINCE: i16 = 13;
pub const READ_COMMITTED: i8 = 1;

/// What a request says about all of its partitions.
#[derive(Clone, Copy)]
struct Limits {
    max_bytes: usize,
    min_bytes: usize,
    max_wait: Duration,
}

pub async fn answer(
    context: &Context,
    Request { head, frame }: Request,
    sessions: &mut FetchSessions,
    is_hurried: &Cell<bool>,
    output: &mut Output,
) -> Result<(), Refusal> {
    let node = context.shard.node;
    let is_short = frame.len() <= KEPT_BYTES;
    let (request, permit) = decode::<FetchRequest>(&node.memory, frame, head.version, context.is_peer).await?;
    match is_short && permit.is_none() && !context.is_peer {
        true => node.memory.room_for_narrow_fetch().await,
        false => context.room_for_reply().await,
    }
    let max_bytes = at_least_zero(request.max_bytes).min(node.config.fetch_max_bytes);
    let limits = Limits {
        max_bytes,
        min_bytes: at_least_zero(request.min_bytes).min(max_bytes),
        max_wait: Duration::from_millis(at_least_zero(request.max_wait_ms) as u64),
    };
    let is_read_committed = request.isolation_level == READ_COMMITTED;
    let mut reply = Reply::new(head.correlation_id, head.version, is_read_committed);
    let uses_topic_ids = head.version >= TOPIC_IDS_SINCE;
    let sender = follower::sender_of(&request);
    let is_impostor = sender.is_some() && context.authorize(Operation::ClusterAction, Resource::Cluster).is_err();
    if let Some(sender) = sender.filter(|_| !is_impostor) {
        match FollowerSession::take(&mut sessions.follower, &request, sender, limits.min_bytes) {
            Ok(mut session) => {
                session.update(context.shard, request, uses_topic_ids, &mut reply).await;
                // What waits is the session, which is counted by itself.
                drop(permit);
                sessions.follower = session.answer(context.shard, limits, is_hurried, &mut reply).await;
            }
            Err(error) => reply.error = Some(error),
        }
    } else {
        let is_near = node.config.replication.is_rack_aware && !request.rack_id.is_empty();
        let rack = is_near.then(|| request.rack_id.as_str().into());
        let consumer = Consumer { reads_followers: head.version >= FOLLOWERS_ANSWER_SINCE, is_read_committed, rack };
        match sessions.take(request, uses_topic_ids, node.session_room()).await {
            Ok(mut session) => {
                let limits = quota::narrow(context, limits);
                let fetched = match is_impostor {
                    true => session.positions().map(|_| Err(ResponseError::TopicAuthorizationFailed)).collect(),
                    false => fetch(context, &consumer, &mut session, limits, permit.as_ref()).await,
                };
                let is_sent = quota::admit(context, &fetched, &mut sessions.was_withheld);
                reply.throttle_ms = context.delay_ms.get() as i32;
                if is_sent {
                    reply.partitions = session.select(fetched).await;
                }
                // A session starts only with a full reply.
                if is_sent || session.is_incremental() {
                    reply.session_id = session.id();
                    sessions.put_back(session);
                }
            }
            Err(error) => reply.error = Some(error),
        }
    }
    let (envelope, records) =
        reply.encode(&context.shard.view(), context.listener, Kind::new(head.api_key, context.is_peer)).await;
    output.splice(envelope, records);
    Ok(())
}

fn at_least_zero(number: i32) -> usize {
    usize::try_from(number).unwrap_or(0)
}

async fn fetch(
    context: &Context,
    consumer: &Consumer,
    session: &mut Session,
    limits: Limits,
    permit: Option<&Permit>,
) -> Vec<Result<Fetched, ResponseError>> {
    let mut may_wait = limits.min_bytes > 0 && !limits.max_wait.is_zero() && !session.is_empty();
    let deadline = Instant::now() + limits.max_wait;
    // A fetch may always be answered early, and must not sit on memory that others wait for.
    let mut is_wanted = pin!(async {
        Permit::until_wanted(permit).await;
        false
    });
    loop {
        let view = context.shard.view();
        session.catch_up(&view, Terms::new(context.shard, &view, consumer, limits.min_bytes), may_wait).await;
        drop(view);
        let fetched = read(context, consumer, session, limits).await;
        let missing_bytes = fetched.iter().map(Fetched::credit_bytes).fold(limits.min_bytes, usize::saturating_sub);
        if missing_bytes == 0 || !may_wait {
            return fetched;
        }
        session.set_aside(fetched).await;
        let grown = async {
            session.watch().expect("a fetch that may wait has one").until_grown_by(missing_bytes).await;
            true
        };
        let wait = runtime::timeout(deadline.saturating_duration_since(Instant::now()), is_wanted.as_mut().or(grown));
        may_wait = metrics::parked(wait).await == Some(true) && Instant::now() < deadline;
    }
}

/// Gives one result for each of the session's positions, in order. The client's rights are checked each time.
async fn read(
    context: &Context,
    consumer: &Consumer,
    session: &Session,
    limits: Limits,
) -> Vec<Result<Fetched, ResponseError>> {
    let mut results = Vec::new();
    let mut reads = ByShard::default();
    let (shard, view, mut last) = (context.shard, context.shard.view(), None);
    for ((topic, index), position) in session.positions() {
        let placed = match last {
            Some((last_topic, placed)) if last_topic == topic => placed,
            // A peer repairs its copy from this one. It may follow any topic, so it needs no right to read them.
            _ if context.is_peer => topic.named().find(&view),
            _ => context.access().topic(&view, Operation::Read, topic.named()),
        };
        last = Some((topic, placed));
        results.push(Err(match placed.and_then(|placed| placed.owner(*index)) {
            Err(error) => error,
            Ok(owner) => {
                reads.push(owner.shard, (results.len(), Read { partition: owner.partition, position: *position }));
                ResponseError::NotLeaderOrFollower
            }
        }));
        runtime::yield_at_step(results.len()).await;
    }
    drop(view);
    let ask = |(owner, reads)| {
        let (consumer, feed) = (consumer.clone(), session.watch().map(|watch| watch.feed.clone()));
        shard.on(owner, move |owner| {
            metrics::in_phase(Phase::Fetch, owner.read_all(consumer, reads, limits.max_bytes, feed))
        })
    };
    for answers in reads.into_iter().map(ask).collect::<Vec<_>>() {
        answers.await.into_iter().for_each(|(place, result)| results[place] = result);
    }
    spend_in_order(&mut results, limits.max_bytes);
    results
}

/// Each owner had all of `max_bytes` to spend. Only the first batch of the whole reply may exceed the limits.
fn spend_in_order(results: &mut [Result<Fetched, ResponseError>], max_bytes: usize) {
    let mut spent_bytes = 0;
    for fetched in results.iter_mut().flatten() {
        if spent_bytes > 0 {
            fetched.records.limit(max_bytes.saturating_sub(spent_bytes).min(fetched.max_bytes));
            if fetched.records.pieces.is_empty() {
                fetched.aborted.clear();
            }
        }
        spent_bytes += fetched.records.size_bytes();
    }
}
