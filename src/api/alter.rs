//! What AlterConfigs and IncrementalAlterConfigs share: everything but the form of a change.

use std::collections::HashSet;

use kafka_protocol::protocol::StrBytes;

use super::Context;
use super::admin::{self, RESOURCE_BROKER, RESOURCE_TOPIC, invalid_request};
use crate::controller::{Command, ConfigEdit, TopicEdit, TopicResult};
use crate::protocol::ApiError;

/// The type and the name of something that has settings.
pub type Resource<'a> = (i8, &'a StrBytes);

/// Carries out each resource's edit, and gives each resource its result.
pub async fn submit<'a>(
    context: &Context,
    edits: impl Iterator<Item = (Resource<'a>, Result<ConfigEdit, ApiError>)>,
    validate_only: bool,
) -> Vec<(Resource<'a>, TopicResult)> {
    let topics = edits.map(|(resource, edit)| (resource, edit.and_then(|edit| topic_edit(resource, edit))));
    let command = |topics| Command::AlterTopicConfigs { topics, validate_only };
    let results = admin::submit_topics(context, topics, command).await;
    if !validate_only {
        for topic in results.iter().filter_map(|(_, result)| result.as_ref().ok()) {
            tracing::info!("changed the settings of topic {}", topic.name);
            admin::warn_of_unused_keys(topic);
        }
    }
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
        RESOURCE_BROKER => Err(invalid_request(
            "A broker's settings cannot be changed while it runs. Change its configuration and restart it.",
        )),
        _ => Err(invalid_request(format!("Only a topic's settings can be changed, not those of type {kind}."))),
    }
}
