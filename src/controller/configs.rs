//! Changing the settings of a topic, and the throttles of a broker.
//!
//! All changes to one topic are checked together, because some keys bound others, and one fault refuses them all.

use indexmap::IndexSet;
use kafka_protocol::ResponseError;
use serde::{Deserialize, Serialize};

use super::change::{Changes, Draft, Election};
use super::{CLUSTER_OVERRIDES_MAX_BYTES, Controller, Found};
use crate::config::{ConfigType, topic_key_type};
use crate::metadata::{Overrides, Record, THROTTLE_KEYS, check_topic_name, overrides_size_bytes};
use crate::protocol::ApiError;
use crate::types::NodeId;

/// The longest string that DescribeConfigs can carry before version 4.
const VALUE_MAX_BYTES: usize = i16::MAX as usize;

/// What to do to one topic's overrides.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TopicEdit {
    pub name: String,
    pub edit: ConfigEdit,
}

/// What to do to the dynamic settings of one broker, or with `None`, to the defaults of every broker.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BrokerEdit {
    pub broker: Option<NodeId>,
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
            ConfigEdit::Change(changes) => self.changed_overrides(&current, changes)?,
        };
        self.check_overrides(&overrides, &current)?;

        let topic = topic?.id;
        if overrides != current {
            self.emit(Record::TopicOverrides { topic, overrides });
            // The new settings may allow an election, or let the high watermark pass the eligible replicas.
            let (topic, mut changes) = (self.existing_topic(&name)?, Changes::new(&self.image));
            for (partition, index) in topic.partitions.iter().zip(0..) {
                if partition.leader.is_none() || !partition.eligible.is_empty() {
                    changes.settle(&topic, index, Draft::new(partition), Election::IfNeeded);
                }
            }
            self.emit_changes(changes);
        }
        self.existing_topic(&name)
    }

    pub(super) fn alter_broker(
        &mut self,
        BrokerEdit { broker, edit }: BrokerEdit,
        validate_only: bool,
    ) -> Result<(), ApiError> {
        let current = self.image.broker_overrides(broker).cloned().unwrap_or_default();
        let (mut overrides, changes) = match edit {
            ConfigEdit::Replace(all) => {
                (Overrides::new(), all.into_iter().map(|(key, value)| (key, ConfigChange::Set(value))).collect())
            }
            ConfigEdit::Change(changes) => (current.clone(), changes),
        };
        for (key, change) in changes {
            match change {
                // Tools delete keys whether or not they are set.
                ConfigChange::Delete => overrides.remove(&key),
                ConfigChange::Set(value) => overrides.insert(key.clone(), rate(&key, &value)?.to_string()),
                _ => return Err(invalid_config(format!("{key} is not a list, so it can only be set or deleted."))),
            };
        }
        if let Some(id) = broker.filter(|id| self.image.broker(*id).is_none() && !overrides.is_empty()) {
            return Err(ApiError::new(ResponseError::BrokerIdNotRegistered, format!("Broker {id} is not registered.")));
        }
        if overrides != current && !validate_only {
            self.emit(Record::BrokerOverrides { broker, overrides });
        }
        Ok(())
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

fn rate(key: &str, value: &str) -> Result<i64, ApiError> {
    let [leader, follower] = THROTTLE_KEYS;
    let problem = match value.trim().parse() {
        _ if !THROTTLE_KEYS.contains(&key) => format!(
            "Only {leader} and {follower} can be changed while a broker runs. For {key}, change its configuration and restart it."
        ),
        Ok(rate @ 0..) => return Ok(rate),
        _ => format!("{key} must be a number of bytes per second, from 0 up."),
    };
    Err(ApiError::new(ResponseError::InvalidRequest, problem))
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
