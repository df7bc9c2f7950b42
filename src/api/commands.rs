//! Makes one command for the controller of a request's items, and gives each item its result.

use std::hash::Hash;

use indexmap::IndexMap;

use super::Context;
use super::admin::invalid_request;
use crate::controller::{ByTopic, Command, Outcome, TopicResult};
use crate::protocol::ApiError;

/// Leaves a request that has no `timeout_ms` to the quorum's own limit.
pub const NO_TIMEOUT: i32 = 0;

/// [`submit_each`], for a command about topics.
pub async fn submit_topics<K: Hash + Eq, T>(
    context: &Context,
    timeout_ms: i32,
    topics: impl IntoIterator<Item = (K, Result<T, ApiError>)>,
    command: impl FnOnce(Vec<T>) -> Command,
) -> Vec<(K, TopicResult)> {
    let unpack = |outcome| if let Outcome::Topics(results) = outcome { Some(results) } else { None };
    submit_each(context, timeout_ms, topics, command, unpack).await
}

/// [`submit_each`], for a command that says only whether each item succeeded.
pub async fn submit_edits<K: Hash + Eq, T>(
    context: &Context,
    edits: impl IntoIterator<Item = (K, Result<T, ApiError>)>,
    command: impl FnOnce(Vec<T>) -> Command,
) -> Vec<(K, Result<(), ApiError>)> {
    let unpack = |outcome| if let Outcome::Each(results) = outcome { Some(results) } else { None };
    submit_each(context, NO_TIMEOUT, edits, command, unpack).await
}

/// Sends the controller one command for the items that passed their own checks, and gives each key its result.
pub async fn submit_each<K: Hash + Eq, T, R>(
    context: &Context,
    timeout_ms: i32,
    items: impl IntoIterator<Item = (K, Result<T, ApiError>)>,
    command: impl FnOnce(Vec<T>) -> Command,
    unpack: impl FnOnce(Outcome) -> Option<Vec<Result<R, ApiError>>>,
) -> Vec<(K, Result<R, ApiError>)> {
    let mut accepted = Vec::new();
    let checked: Vec<(K, Result<(), ApiError>)> =
        once_each(items).into_iter().map(|(key, item)| (key, item.map(|item| accepted.push(item)))).collect();

    let mut results = Ok(Vec::new().into_iter());
    if !accepted.is_empty() {
        let outcome = context.submit_within(command(accepted), timeout_ms).await;
        results = outcome.map(|outcome| unpack(outcome).expect("the controller answers in kind").into_iter());
    }
    let mut next_result = || match &mut results {
        Ok(results) => results.next().expect("the controller answers every item"),
        Err(error) => Err(error.clone()),
    };
    checked.into_iter().map(|(key, check)| (key, check.and_then(|()| next_result()))).collect()
}

/// A key that comes more than once is refused, and answered once. The order is the request's.
pub fn once_each<K: Hash + Eq, T>(
    items: impl IntoIterator<Item = (K, Result<T, ApiError>)>,
) -> IndexMap<K, Result<T, ApiError>> {
    let mut by_key = IndexMap::new();
    for (key, item) in items {
        let repeated = |item: &mut _| *item = Err(invalid_request("The request names this more than once."));
        by_key.entry(key).and_modify(repeated).or_insert(item);
    }
    by_key
}

/// The partitions of a command, to be answered if it fails as a whole.
pub fn indexes_of<T>(topics: &ByTopic<T>) -> ByTopic<()> {
    topics.iter().map(|(name, items)| (name.clone(), items.iter().map(|(index, _)| (*index, ())).collect())).collect()
}

/// The result of each partition, which is the command's own if that is an error.
pub fn results_by_topic(outcome: Result<Outcome, ApiError>, asked: ByTopic<()>) -> ByTopic<Result<(), ApiError>> {
    match outcome {
        Ok(Outcome::ByTopic(results)) => results,
        Ok(other) => unreachable!("a command about partitions was answered with {other:?}"),
        Err(error) => {
            let refuse =
                |items: Vec<(i32, ())>| items.iter().map(|(index, ())| (*index, Err(error.kind.into()))).collect();
            asked.into_iter().map(|(name, items)| (name, refuse(items))).collect()
        }
    }
}
