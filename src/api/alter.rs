//! What AlterConfigs and IncrementalAlterConfigs share: everything but the form of a change.

use std::collections::HashSet;

use indexmap::IndexMap;
use kafka_protocol::protocol::StrBytes;

use super::Context;
use super::admin::{self, NO_TIMEOUT, RESOURCE_BROKER, RESOURCE_TOPIC, invalid_request};
use crate::controller::{BrokerEdit, Command, ConfigEdit, Outcome, TopicEdit};
use crate::protocol::ApiError;
use crate::types::NodeId;

/// The type and the name of something that has settings.
pub type Resource<'a> = (i8, &'a StrBytes);

/// Carries out each resource's edit, and gives each resource its result, once and in the request's order.
pub async fn submit<'a>(
    context: &Context,
    edits: impl Iterator<Item = (Resource<'a>, Result<ConfigEdit, ApiError>)>,
    validate_only: bool,
) -> IndexMap<Resource<'a>, Result<(), ApiError>> {
    let mut results = IndexMap::new();
    let edits = edits.inspect(|(resource, _)| drop(results.insert(*resource, Ok(()))));
    let (brokers, topics): (Vec<_>, Vec<_>) = edits.partition(|((kind, _), _)| *kind == RESOURCE_BROKER);

    let topics =
        topics.into_iter().map(|(resource, edit)| (resource, edit.and_then(|edit| topic_edit(resource, edit))));
    let command = |topics| Command::AlterTopicConfigs { topics, validate_only };
    for (resource, result) in admin::submit_topics(context, NO_TIMEOUT, topics, command).await {
        if let (Ok(topic), false) = (&result, validate_only) {
            tracing::info!("changed the settings of topic {}", topic.name);
            admin::warn_of_unused_keys(topic);
        }
        results.insert(resource, result.map(drop));
    }

    let brokers =
        brokers.into_iter().map(|(resource, edit)| (resource, edit.and_then(|edit| broker_edit(resource, edit))));
    let command = |brokers| Command::AlterBrokerConfigs { brokers, validate_only };
    let unpack = |outcome| if let Outcome::Brokers(results) = outcome { Some(results) } else { None };
    results.extend(admin::submit_each(context, NO_TIMEOUT, brokers, command, unpack).await);
    results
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
        _ => Err(invalid_request(format!("Only topics and brokers have settings, not resources of type {kind}."))),
    }
}

/// The empty name stands for the defaults of every broker.
fn broker_edit((_, name): Resource<'_>, edit: ConfigEdit) -> Result<BrokerEdit, ApiError> {
    match name.trim().parse().ok().and_then(NodeId::from_wire) {
        None if !name.is_empty() => Err(invalid_request("Name a broker by its id, or leave the name empty for all.")),
        broker => Ok(BrokerEdit { broker, edit }),
    }
}
