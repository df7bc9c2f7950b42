//! A topic as the image holds it, and the rules for topic names.

use std::sync::Arc;

use kafka_protocol::ResponseError;

use super::{Overrides, Partition, Partitions};
use crate::config::TopicConfig;
use crate::protocol::ApiError;
use crate::types::TopicId;

/// Leaves room for a dash and a partition number in a file name of 255 bytes.
pub const TOPIC_NAME_MAX_BYTES: usize = 249;

/// The topics in which coordinators keep their state.
const INTERNAL_TOPICS: [&str; 3] = ["__consumer_offsets", "__transaction_state", "__share_group_state"];

/// One life of a topic.
#[derive(Clone, Debug, PartialEq)]
pub struct Topic {
    pub id: TopicId,
    pub name: Arc<str>,
    /// By partition index. Never empty.
    pub partitions: Partitions,
    pub overrides: Overrides,
    /// The overrides, on top of this node's defaults.
    pub config: Arc<TopicConfig>,
    pub is_internal: bool,
}

impl Topic {
    /// That of its first partition, which new ones get too.
    pub fn replication_factor(&self) -> usize {
        self.partitions.get(0).map_or(0, Partition::replication_factor)
    }

    /// Finds a partition by an index from the wire, which may be anything.
    pub fn partition(&self, index: i32) -> Option<&Partition> {
        self.partitions.get(usize::try_from(index).ok()?)
    }
}

/// Whether a coordinator keeps its state in the topic of this name.
pub fn is_internal_topic(name: &str) -> bool {
    INTERNAL_TOPICS.contains(&name)
}

/// Refuses a name that no topic can have. A name that passes is safe as part of a file name.
pub fn check_topic_name(name: &str) -> Result<(), ApiError> {
    let is_legal = |character: char| character.is_ascii_alphanumeric() || matches!(character, '.' | '_' | '-');
    let problem = if matches!(name, "" | "." | "..") {
        "A topic's name cannot be empty, '.' or '..'.".to_owned()
    } else if let Some(character) = name.chars().find(|&character| !is_legal(character)) {
        format!("A topic's name cannot contain {character:?}: use ASCII letters, digits, '.', '_' and '-'.")
    } else if name.len() > TOPIC_NAME_MAX_BYTES {
        format!("A topic's name has at most {TOPIC_NAME_MAX_BYTES} characters, and this one has {}.", name.len())
    } else {
        return Ok(());
    };
    Err(ApiError::new(ResponseError::InvalidTopicException, problem))
}

/// The size of the keys and values.
pub fn overrides_size_bytes(overrides: &Overrides) -> usize {
    overrides.iter().map(|(key, value)| key.len() + value.len()).sum()
}

/// What a name with a dot or an underscore becomes in metric names, which do not tell the two apart.
pub(super) fn collision_key(name: &str) -> Option<Arc<str>> {
    name.contains(['.', '_']).then(|| name.replace('.', "_").into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_legal_only_if_it_is_safe_in_a_path() {
        for name in ["a", "...", "_A.z-9", &"x".repeat(249)] {
            assert_eq!(check_topic_name(name), Ok(()), "{name}");
        }
        for name in ["", ".", "..", "a b", "../a", "é", "a\0", &"x".repeat(250)] {
            assert_eq!(check_topic_name(name).unwrap_err().kind, ResponseError::InvalidTopicException, "{name}");
        }
    }
}
