//! What the group requests share: the offsets topic, and the way to a group's coordinator.

use std::collections::HashSet;
use std::hash::Hash;

use kafka_protocol::ResponseError;

use super::{Context, rights};
use crate::config::GroupConfig;
use crate::controller::NewTopic;
use crate::group::{Caller, Commit, OFFSETS_TOPIC, Request, Response, Rights};
use crate::protocol::ApiError;
use crate::runtime;
use crate::shard::Owner;
use crate::transaction::Claim;

/// How many of one request's groups or transactions are dealt with at once.
const ROUND_MAX: usize = 256;

/// The offsets topic, as it is created on first use.
pub fn offsets_topic(config: &GroupConfig) -> NewTopic {
    let segment_bytes = config.offsets_topic_segment_bytes.to_string();
    let configs = [("cleanup.policy", "compact"), ("compression.type", "producer"), ("segment.bytes", &segment_bytes)];
    NewTopic {
        name: OFFSETS_TOPIC.to_owned(),
        partitions: Some(config.offsets_topic_num_partitions),
        replication_factor: Some(config.offsets_topic_replication_factor),
        assignments: Vec::new(),
        configs: configs.map(|(key, value)| (key.to_owned(), Some(value.to_owned()))).into(),
    }
}

/// Sends `request` to its group's coordinator, if the client has the right.
///
/// `T` is the content of that request's [`Response`].
pub fn ask<T>(context: &Context, request: Request) -> impl Future<Output = Result<T, ApiError>> + use<T>
where
    T: TryFrom<Response, Error = ()>,
{
    let group = request.group().expect("only a list is for no one group");
    let owner = rights::check_group(context, &request).and_then(|()| owner_of(context, group));
    let asked = owner.map(|owner| ask_owner(context, owner, request));
    async { asked?.await }
}

pub async fn commit_in_transaction(context: &Context, claim: Claim, commit: Commit) -> Result<(), ApiError> {
    context.shard.commit_in_transaction(owner_of(context, &commit.group)?, caller(context), claim, commit).await
}

fn owner_of(context: &Context, group: &str) -> Result<Owner, ResponseError> {
    context.shard.view().coordinator(OFFSETS_TOPIC, group)
}

fn caller(context: &Context) -> Caller {
    let rights = |config| Rights { config, acls: context.image().acls().clone(), principal: context.principal.clone() };
    let rights = context.config().authorizer.as_ref().map(rights);
    Caller { rights, version: context.version, client_id: context.client_id.clone(), address: context.peer.ip() }
}

/// Sends `request` to the coordinator of one offsets partition.
pub fn ask_owner<T>(
    context: &Context,
    owner: Owner,
    request: Request,
) -> impl Future<Output = Result<T, ApiError>> + use<T>
where
    T: TryFrom<Response, Error = ()>,
{
    let reply = context.shard.ask_coordinator(owner, caller(context), request);
    async { Ok(reply.await?.try_into().expect("a coordinator answers in kind")) }
}

/// Asks about many groups, and gives each label with its answer.
///
/// A label that comes again is left out, or a small request could ask for a large group a million times.
pub async fn ask_each<L, T>(
    context: &Context,
    requests: impl Iterator<Item = (L, Request)>,
) -> Vec<(L, Result<T, ApiError>)>
where
    L: Clone + Eq + Hash,
    T: TryFrom<Response, Error = ()>,
{
    let mut seen = HashSet::new();
    let start = |(label, request)| {
        let answer = ask(context, request);
        async { (label, answer.await) }
    };
    in_rounds(requests.filter(|(label, _)| seen.insert(label.clone())).map(start)).await
}

/// Awaits work that starts when `started` gives it, a bounded part at a time.
pub async fn in_rounds<F: Future>(mut started: impl Iterator<Item = F>) -> Vec<F::Output> {
    let mut results = Vec::new();
    loop {
        let under_way: Vec<_> = started.by_ref().take(ROUND_MAX).collect();
        if under_way.is_empty() {
            return results;
        }
        for work in under_way {
            results.push(work.await);
        }
        runtime::yield_if_needed().await;
    }
}

/// The value of an `error_code` field.
pub fn error_code<T>(outcome: &Result<T, ApiError>) -> i16 {
    outcome.as_ref().err().map_or(0, ApiError::code)
}
