//! What AlterConfigs and IncrementalAlterConfigs share: everything but the form of a change.

use std::collections::HashSet;

use indexmap::IndexMap;
use kafka_protocol::protocol::StrBytes;

use super::admin::{self, RESOURCE_BROKER, RESOURCE_LOGGER, RESOURCE_TOPIC, invalid_request};
use super::commands::{self, NO_TIMEOUT, once_each, submit_edits};
use super::{Context, loggers};
use crate::config::dynamic_caveat;
use crate::controller::{BrokerEdit, Command, ConfigEdit, TopicEdit};
use crate::metadata::Overrides;
use crate::protocol::ApiError;
use crate::security::Operation;

/// The type and the name of something that has settings.
pub type Resource<'a> = (i8, &'a StrBytes);

/// The most caveats in one answer's message.
const CAVEATS_MAX: usize = 16;

/// An `error_code` and an `error_message`. A change that succeeds has a message if it does not take effect at once.
pub type Answer = (i16, Option<StrBytes>);

/// Carries out each resource's edit, and gives each resource its result, once and in the request's order.
pub async fn submit<'a>(
    context: &Context,
    edits: impl Iterator<Item = (Resource<'a>, Result<ConfigEdit, ApiError>)>,
    validate_only: bool,
) -> IndexMap<Resource<'a>, Answer> {
    let distinct = once_each(edits);
    let mut results: IndexMap<_, _> = distinct.keys().map(|resource| (*resource, Ok(None))).collect();
    let (mut brokers, mut topics) = (Vec::new(), Vec::new());
    for (resource @ (kind, name), edit) in distinct {
        let edit =
            admin::authorize_settings(context, Operation::AlterConfigs, kind, name).map_err(ApiError::from).and(edit);
        match kind {
            RESOURCE_LOGGER => {
                results[&resource] =
                    edit.and_then(|edit| loggers::alter(context, name, edit, validate_only)).map(|()| None);
            }
            RESOURCE_BROKER => {
                let checked = async { broker_edit(context, name, edit?).await }.await;
                results[&resource] = Ok(checked.as_ref().ok().and_then(|(_, caveats)| caveats.clone()));
                brokers.push((resource, checked.map(|(edit, _)| edit)));
            }
            _ => topics.push((resource, edit)),
        }
        crate::runtime::yield_if_needed().await;
    }

    let topics =
        topics.into_iter().map(|(resource, edit)| (resource, edit.and_then(|edit| topic_edit(resource, edit))));
    let command = |topics| Command::AlterTopicConfigs { topics, validate_only };
    for (resource, result) in commands::submit_topics(context, NO_TIMEOUT, topics, command).await {
        if let (Ok(topic), false) = (&result, validate_only) {
            tracing::info!("changed the settings of topic {}", topic.name);
            admin::warn_of_unused_keys(topic);
        }
        results[&resource] = result.map(|_| None);
    }

    let command = |brokers| Command::AlterBrokerConfigs { brokers, validate_only };
    for (resource, result) in submit_edits(context, brokers, command).await {
        if let Err(error) = result {
            results[&resource] = Err(error);
        }
    }
    let answer = |result| match result {
        Ok(caveats) => (0, caveats),
        refused => admin::error_fields(&refused),
    };
    results.into_iter().map(|(resource, result)| (resource, answer(result))).collect()
}

/// Refuses a list of changes in which a key comes twice.
pub fn check_distinct<'a>(mut keys: impl Iterator<Item = &'a StrBytes>) -> Result<(), ApiError> {
    let mut seen = HashSet::new();
    match keys.find(|key| !seen.insert(*key)) {
        Some(key) => Err(invalid_request(format!("The request changes {key} more than once."))),
        None => Ok(()),
    }
}

/// Copies a value that must not be null.
pub fn required_value(key: &str, value: Option<&StrBytes>) -> Result<String, ApiError> {
    value.map(StrBytes::to_string).ok_or_else(|| invalid_request(format!("The value of {key} cannot be null.")))
}

fn topic_edit((kind, name): Resource<'_>, edit: ConfigEdit) -> Result<TopicEdit, ApiError> {
    match kind {
        RESOURCE_TOPIC if name.is_empty() => Err(invalid_request("Name a topic: their defaults are the broker's.")),
        RESOURCE_TOPIC => Ok(TopicEdit { name: name.to_string(), edit }),
        _ => Err(admin::without_settings(kind)),
    }
}

/// Checks an edit against this node's own settings, and gives the caveats of the keys that it changes.
///
/// The empty name stands for the defaults of every broker.
async fn broker_edit(
    context: &Context,
    name: &str,
    edit: ConfigEdit,
) -> Result<(BrokerEdit, Option<StrBytes>), ApiError> {
    let broker = (!name.is_empty()).then(|| admin::check_own_id(context, name)).transpose()?;
    let (edit, view, none) = (BrokerEdit { broker, edit }, context.shard.view(), Overrides::new());
    let (stored, after) = (|scope| view.image.broker_overrides(scope).unwrap_or(&none), edit.result(&view.image)?);
    let (cluster, node) = match broker {
        Some(_) => (stored(None), &after),
        None => (&after, stored(Some(context.config().node_id))),
    };
    view.config().check_dynamic(cluster, node).map_err(invalid_request)?;

    let before = stored(broker);
    let removed = before.keys().filter(|key| !after.contains_key(*key));
    let changed = after.keys().filter(|key| before.get(*key) != after.get(*key)).chain(removed);
    let caveats: Vec<_> = changed.filter_map(|key| dynamic_caveat(view.config(), key)).take(CAVEATS_MAX).collect();

    // A value that is set again counts too, since that is how a changed file is announced.
    let next = view.config().with_dynamic(cluster, node);
    let is_touched = |listener: &&String| {
        let prefix = format!("listener.name.{}.ssl.", listener.to_ascii_lowercase());
        match &edit.edit {
            ConfigEdit::Change(changes) => changes.iter().any(|(key, _)| key.starts_with(&prefix)),
            ConfigEdit::Replace(_) => after.keys().chain(before.keys()).any(|key| key.starts_with(&prefix)),
        }
    };
    let touched: Vec<_> = next.tls.keys().filter(is_touched).cloned().collect();
    if !touched.is_empty() {
        crate::transport::listeners::check(next, touched).await.map_err(invalid_request)?;
    }
    Ok((edit, (!caveats.is_empty()).then(|| caveats.join("; ").into())))
}
