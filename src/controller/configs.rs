//! Changing the settings of a topic.
//!
//! All changes to one topic are checked together, because some keys bound others, and one fault refuses them all.

use indexmap::IndexSet;
use kafka_protocol::ResponseError;
use serde::{Deserialize, Serialize};

use super::change::{Changes, depends_on_settings};
use super::{CLUSTER_OVERRIDES_MAX_BYTES, Controller, Found};
use crate::config::{ConfigType, topic_key_type};
use crate::metadata::{Overrides, Record, check_topic_name, overrides_size_bytes};
use crate::protocol::ApiError;

/// The longest string that DescribeConfigs can carry before version 4.
const VALUE_MAX_BYTES: usize = i16::MAX as usize;

/// What to do to one topic's overrides.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TopicEdit {
    pub name: String,
    pub edit: ConfigEdit,
}

/// The two ways to alter settings.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ConfigEdit {
    /// Every key that is left out returns to its default.
    Replace(Overrides),
    /// Only these keys change. Each appears once.
    Change(Vec<(String, ConfigChange)>),
}

/// What to do to one key.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ConfigChange {
    Set(String),
    Delete,
    /// Adds those of these comma-separated items that the list lacks.
    Append(String),
    Subtract(String),
}

impl Controller<'_> {
    pub(super) fn alter_topic(&mut self, TopicEdit { name, edit }: TopicEdit) -> Found {
        check_topic_name(&name)?;
        // As on Apache, a bad value is reported ahead of a missing topic.
        let topic = self.existing_topic(&name);
        let current = topic.as_ref().map(|topic| topic.overrides.clone()).unwrap_or_default();
        let overrides = match edit {
            ConfigEdit::Replace(overrides) => overrides,
            ConfigEdit::Change(changes) => changed_overrides(&current, changes, |key| self.inherited_list(key))?,
        };
        self.check_overrides(&overrides, &current)?;

        let topic = topic?.id;
        if overrides != current {
            self.emit(Record::TopicOverrides { topic, overrides });
            let (topic, mut changes) = (self.existing_topic(&name)?, Changes::new(&self.image));
            changes.revise(&topic, depends_on_settings, |_| ());
            self.emit_changes(changes);
        }
        self.existing_topic(&name)
    }

    /// Checks that `overrides` can take the place of a topic's `current` ones.
    pub(super) fn check_overrides(&self, overrides: &Overrides, current: &Overrides) -> Result<(), ApiError> {
        for (key, value) in overrides {
            check_value_size(key, value)?;
        }
        self.config_in_force().topic_config(overrides).map_err(|problem| invalid_config(problem.message))?;

        let others_bytes = self.image.overrides_size_bytes() - overrides_size_bytes(current);
        if others_bytes + overrides_size_bytes(overrides) > CLUSTER_OVERRIDES_MAX_BYTES {
            let message = format!("The settings of all topics may hold {CLUSTER_OVERRIDES_MAX_BYTES} bytes together.");
            return Err(ApiError::new(ResponseError::PolicyViolation, message));
        }
        Ok(())
    }

    /// The list that is in force for a topic that has none of its own.
    fn inherited_list(&self, key: &str) -> Result<String, ApiError> {
        if topic_key_type(key).map_err(|problem| invalid_config(problem.message))? != ConfigType::List {
            return Err(not_a_list(key));
        }
        Ok(self.config_in_force().topic_default(key).unwrap_or_default())
    }
}

/// `inherited_list` gives the list that APPEND and SUBTRACT start from, or refuses a key that is not one.
pub(super) fn changed_overrides(
    current: &Overrides,
    changes: Vec<(String, ConfigChange)>,
    inherited_list: impl Fn(&str) -> Result<String, ApiError>,
) -> Result<Overrides, ApiError> {
    let list_of = |key: &str| inherited_list(key).map(|inherited| current.get(key).cloned().unwrap_or(inherited));
    let mut overrides = current.clone();
    for (key, change) in changes {
        let value = match change {
            ConfigChange::Set(value) => value,
            ConfigChange::Delete => {
                overrides.remove(&key);
                continue;
            }
            ConfigChange::Append(added) => {
                check_value_size(&key, &added)?;
                // An empty item is kept, for the check of the whole value to refuse.
                join(items(&list_of(&key)?).chain(added.split(',').map(str::trim)).collect::<IndexSet<_>>())
            }
            ConfigChange::Subtract(removed) => {
                check_value_size(&key, &removed)?;
                let removed: IndexSet<&str> = items(&removed).collect();
                join(items(&list_of(&key)?).filter(|item| !removed.contains(item)))
            }
        };
        overrides.insert(key, value);
    }
    Ok(overrides)
}

pub(super) fn not_a_list(key: &str) -> ApiError {
    invalid_config(format!("{key} is not a list, so it can only be set or deleted."))
}

fn items(list: &str) -> impl Iterator<Item = &str> {
    list.split(',').map(str::trim).filter(|item| !item.is_empty())
}

fn join<'a>(items: impl IntoIterator<Item = &'a str>) -> String {
    items.into_iter().collect::<Vec<_>>().join(",")
}

pub(super) fn check_value_size(key: &str, value: &str) -> Result<(), ApiError> {
    if value.len() > VALUE_MAX_BYTES {
        return Err(invalid_config(format!("The value of {key} is longer than {VALUE_MAX_BYTES} bytes.")));
    }
    Ok(())
}

pub(super) fn invalid_config(message: String) -> ApiError {
    ApiError::new(ResponseError::InvalidConfig, message)
}
