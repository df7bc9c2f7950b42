//! What the cluster has agreed on: brokers, topics, partitions and their settings.
//!
//! The quorum's log holds [`Record`]s. Applying them in order gives an [`Image`], which shards share and never change,
//! and a [`Delta`], which says where it differs from the one before.

mod image;
mod partition;
mod quotas;
mod records;
mod scram;
mod topic;

pub use image::{Delta, Image, ImageError};
pub use partition::{Partition, Partitions};
pub use quotas::{Entity, Limit, QuotaKey, QuotaValues, Quotas, Who};
pub use records::{Broker, DecodeError, Endpoint, FEATURE_LEVEL, Overrides, PartitionChange, Record};
pub use scram::ScramUsers;
pub use topic::{TOPIC_NAME_MAX_BYTES, Topic, check_topic_name, is_internal_topic, overrides_size_bytes};
