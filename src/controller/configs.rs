//! Changing a topic's settings.
//!
//! All changes to one topic are checked together, because some keys bound others, and one fault refuses them all.

use indexmap::IndexSet;
use kafka_protocol::ResponseError;

use super::{CLUSTER_OVERRIDES_MAX_BYTES, Controller, TopicResult};
use crate::config::{ConfigType, topic_key_type};
use crate::metadata::{Overrides, Record, check_topic_name, overrides_size_bytes};
use crate::protocol::ApiError;

/// The longest string that DescribeConfigs can carry before version 4.
const VALUE_MAX_BYTES: usize = i16::MAX as usize;

/// What to do to one topic's overrides.
#[derive(Clone, Debug, PartialEq)]
pub struct TopicEdit {
    pub name: String,
    pub edit: ConfigEdit,
}

/// The two ways to alter settings.
#[derive(Clone, Debug, PartialEq)]
pub enum ConfigEdit {
    /// Every key that is left out returns to its default.
    Replace(Overrides),
    /// Only these keys change. Each appears once.
    Change(Vec<(String, ConfigChange)>),
}

/// What to do to one key.
#[derive(Clone, Debug, PartialEq)]
pub enum ConfigChange {
    Set(String),
    Delete,
    /// Adds those of these comma-separated items that the list lacks.
    Append(String),
    Subtract(String),
}

impl Controller<'_> {
    pub(super) fn alter_topic(&mut self, TopicEdit { name, edit }: TopicEdit) -> TopicResult {
        check_topic_name(&name)?;
        // As on Apache, a bad value is reported ahead of a missing topic.
        let topic = self.existing_topic(&name);
        let current = topic.as_ref().map(|topic| topic.overrides.clone()).unwrap_or_default();
        let overrides = match edit {
            ConfigEdit::Replace(overrides) => overrides,
            ConfigEdit::Change(changes) => self.changed_overrides(&current, changes)?,
        };
        self.check_overrides(&overrides, &current)?;

        let topic = topic?.id;
        if overrides != current {
            self.emit(Record::TopicOverrides { topic, overrides });
        }
        self.existing_topic(&name)
    }

    /// Checks that `overrides` can take the place of a topic's `current` ones.
    pub(super) fn check_overrides(&self, overrides: &Overrides, current: &Overrides) -> Result<(), ApiError> {
        for (key, value) in overrides {
            check_value_size(key, value)?;
        }
        self.config.topic_config(overrides).map_err(|problem| invalid_config(problem.message))?;

        let others_bytes = self.image.overrides_size_bytes() - overrides_size_bytes(current);
        if others_bytes + overrides_size_bytes(overrides) > CLUSTER_OVERRIDES_MAX_BYTES {
            let message = format!("The settings of all topics may hold {CLUSTER_OVERRIDES_MAX_BYTES} bytes together.");
            return Err(ApiError::new(ResponseError::PolicyViolation, message));
        }
        Ok(())
    }

    fn changed_overrides(
        &self,
        current: &Overrides,
        changes: Vec<(String, ConfigChange)>,
    ) -> Result<Overrides, ApiError> {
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
                    let list = self.effective_list(current, &key)?;
                    // An empty item is kept, for the check of the whole value to refuse.
                    join(items(&list).chain(added.split(',').map(str::trim)).collect::<IndexSet<_>>())
                }
                ConfigChange::Subtract(removed) => {
                    check_value_size(&key, &removed)?;
                    let removed: IndexSet<&str> = items(&removed).collect();
                    join(items(&self.effective_list(current, &key)?).filter(|item| !removed.contains(item)))
                }
            };
            overrides.insert(key, value);
        }
        Ok(overrides)
    }

    /// The list that is in force for the topic, whether it is its own or the broker's.
    fn effective_list(&self, overrides: &Overrides, key: &str) -> Result<String, ApiError> {
        if topic_key_type(key).map_err(|problem| invalid_config(problem.message))? != ConfigType::List {
            return Err(invalid_config(format!("{key} is not a list, so it can only be set or deleted.")));
        }
        Ok(overrides.get(key).cloned().or_else(|| self.config.topic_default(key)).unwrap_or_default())
    }
}

fn items(list: &str) -> impl Iterator<Item = &str> {
    list.split(',').map(str::trim).filter(|item| !item.is_empty())
}

fn join<'a>(items: impl IntoIterator<Item = &'a str>) -> String {
    items.into_iter().collect::<Vec<_>>().join(",")
}

fn check_value_size(key: &str, value: &str) -> Result<(), ApiError> {
    if value.len() > VALUE_MAX_BYTES {
        return Err(invalid_config(format!("The value of {key} is longer than {VALUE_MAX_BYTES} bytes.")));
    }
    Ok(())
}

fn invalid_config(message: String) -> ApiError {
    ApiError::new(ResponseError::InvalidConfig, message)
}
