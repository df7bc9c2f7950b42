//! The records of the metadata log, and their stored form.
//!
//! Postcard stores a variant by its position and a field by its order, so these types are the format.
//!
//! - A variant, and every type inside it, is frozen once released. A new shape is a new variant at the end.
//! - A new variant is written only once the committed feature level says that every node can read it.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{Entity, Partition, QuotaValues};
use crate::config::ScramHash;
use crate::security::Acl;
use crate::security::sasl::ScramCredential;
use crate::types::{BrokerEpoch, DirectoryId, NodeId, TopicId};

/// The highest feature level that this build understands, and the one that a new cluster starts at.
pub const FEATURE_LEVEL: u16 = 1;

/// The first byte of an encoded list of records.
const FORMAT_VERSION: u8 = 1;

/// The settings that a topic has of its own, as the client spelled them.
pub type Overrides = BTreeMap<String, String>;

/// One change to the metadata.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Record {
    /// Opens every snapshot.
    Cluster { id: String, feature_level: u16 },
    /// Replaces any earlier registration of the same node.
    Broker(Broker),
    /// Creates a topic.
    Topic { id: TopicId, name: Arc<str>, partitions: Arc<[Partition]>, overrides: Overrides },
    /// Adds partitions after a topic's last one.
    PartitionsAdded { topic: TopicId, partitions: Arc<[Partition]> },
    /// Replaces all of a topic's overrides.
    TopicOverrides { topic: TopicId, overrides: Overrides },
    /// Deletes a topic, and frees its name.
    TopicDeleted(TopicId),
    /// Every producer id below `next` has been handed out.
    ProducerIds { next: i64 },
    /// Gives partitions new states. Many share one, so that a failover takes a few bytes for each.
    PartitionsChanged { states: Vec<Partition>, topics: Vec<(TopicId, Vec<PartitionChange>)> },
    /// Forgets a broker.
    BrokerUnregistered(NodeId),
    /// Replaces all dynamic settings of one broker, or with `None`, the defaults of every broker.
    BrokerOverrides { broker: Option<NodeId>, overrides: Overrides },
    /// Replaces all quotas of one entity.
    Quotas { entity: Entity, values: QuotaValues },
    /// Adds ACLs.
    AclsAdded(Vec<Acl>),
    /// Removes ACLs.
    AclsRemoved(Vec<Acl>),
    /// Replaces a user's credential for one mechanism, or with `None`, deletes it.
    ScramCredential { user: Arc<str>, hash: ScramHash, credential: Option<ScramCredential> },
}

/// One partition of a [`Record::PartitionsChanged`]. Its partition epoch rises by one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PartitionChange {
    pub index: i32,
    /// A position in the record's states, whose own epochs mean nothing.
    pub state: usize,
    /// Whether its leader epoch rises too.
    pub starts_epoch: bool,
}

/// One run of a broker.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Broker {
    pub id: NodeId,
    pub epoch: BrokerEpoch,
    /// Drawn by the process, which tells a repeated registration from a new run.
    pub incarnation: Uuid,
    /// The ids of its log folders, which tell a node that lost a disk from one that restarted.
    pub directories: Vec<DirectoryId>,
    pub rack: Option<String>,
    pub endpoints: Vec<Endpoint>,
    /// Its own `min.insync.replicas`, by which it leads the topics that set none.
    pub min_insync_replicas: usize,
    /// Whether it is starting, stopped or out of touch. Clients are not told of it.
    pub is_fenced: bool,
    /// Whether it has asked to be relieved of its partitions.
    pub is_shutting_down: bool,
}

/// Where the clients of one listener are told to connect.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Endpoint {
    pub listener: String,
    pub host: String,
    pub port: u16,
}

/// Bytes that are not a list of records.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum DecodeError {
    #[error("its records have format version {0}, and this build reads only version {FORMAT_VERSION}")]
    Version(u8),
    #[error("it holds a record that this build cannot read ({0})")]
    Record(#[from] postcard::Error),
}

impl Record {
    /// Encodes records that take effect together.
    pub fn encode_all(records: &[Record]) -> Vec<u8> {
        postcard::to_extend(records, vec![FORMAT_VERSION]).expect("every record has a postcard form")
    }

    /// Decodes what [`Record::encode_all`] gave. No bytes mean no records, as in the entry that opens a Raft term.
    pub fn decode_all(bytes: &[u8]) -> Result<Vec<Record>, DecodeError> {
        match bytes {
            [] => Ok(Vec::new()),
            [FORMAT_VERSION, records @ ..] => Ok(postcard::from_bytes(records)?),
            [version, ..] => Err(DecodeError::Version(*version)),
        }
    }
}

impl Broker {
    /// Whether it may lead a partition, or join an ISR.
    pub fn is_active(&self) -> bool {
        !self.is_fenced && !self.is_shutting_down
    }

    /// Finds the endpoint of the listener with this name.
    pub fn endpoint(&self, listener: &str) -> Option<&Endpoint> {
        self.endpoints.iter().find(|endpoint| endpoint.listener == listener)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::metadata::{QuotaKey, Who};
    use crate::security::{Operation, ResourceKind};
    use crate::types::{LeaderEpoch, PartitionEpoch};

    /// If this fails, existing clusters can no longer start: add a variant instead of changing one.
    #[test]
    fn the_stored_form_of_every_record_is_frozen() {
        let topic = TopicId(Uuid::from_bytes(*b"topic-identifier"));
        let overrides = Overrides::from([("k".to_owned(), "v".to_owned())]);
        let partitions: Arc<[Partition]> = Arc::new([Partition {
            leader: Some(NodeId(1)),
            leader_epoch: LeaderEpoch(2),
            partition_epoch: PartitionEpoch(3),
            replicas: Arc::new([NodeId(1), NodeId(4)]),
            isr: Arc::new([NodeId(1)]),
            eligible: Arc::new([NodeId(4)]),
            ..Partition::default()
        }]);
        let broker = Broker {
            id: NodeId(1),
            epoch: BrokerEpoch(2),
            incarnation: Uuid::from_bytes(*b"this-incarnation"),
            directories: vec![DirectoryId(Uuid::from_bytes(*b"directory-of-one"))],
            min_insync_replicas: 2,
            is_fenced: true,
            is_shutting_down: false,
            rack: Some("r".into()),
            endpoints: vec![Endpoint { listener: "L".into(), host: "h".into(), port: 9 }],
        };
        let (states, change) = (vec![Partition::default()], PartitionChange { index: 3, state: 0, starts_epoch: true });
        let entity = Entity { user: Some(Who::Default), client: Some(Who::Named("c".into())), ip: None };
        let values = QuotaValues::from([(QuotaKey::ConsumerByteRate, 2.0)]);
        let acls = vec![Acl {
            kind: ResourceKind::Group,
            is_prefixed: true,
            name: "n".into(),
            principal: "p".into(),
            host: "h".into(),
            operation: Operation::Describe,
            is_allowed: false,
        }];
        let credential = Some(postcard::from_bytes::<ScramCredential>(b"\x01s\x80\x20\x01k\x01v").unwrap());
        assert_eq!(credential.as_ref().map(|it| (&it.salt[..], it.iterations)), Some((&b"s"[..], 4096)));
        let cases: [(Record, &[u8]); 14] = [
            (Record::Cluster { id: "id".into(), feature_level: 1 }, b"\x00\x02id\x01"),
            (
                Record::Broker(broker),
                b"\x01\x02\x04\x10this-incarnation\x01\x10directory-of-one\x01\x01r\x01\x01L\x01h\x09\x02\x01\x00",
            ),
            (
                Record::Topic { id: topic, name: "t".into(), partitions: partitions.clone(), overrides: [].into() },
                b"\x02\x10topic-identifier\x01t\x01\x01\x02\x04\x06\x02\x02\x08\x01\x02\x01\x08\x00\x00\x00\x00\x00",
            ),
            (
                Record::PartitionsAdded { topic, partitions },
                b"\x03\x10topic-identifier\x01\x01\x02\x04\x06\x02\x02\x08\x01\x02\x01\x08\x00\x00\x00\x00",
            ),
            (Record::TopicOverrides { topic, overrides: overrides.clone() }, b"\x04\x10topic-identifier\x01\x01k\x01v"),
            (Record::TopicDeleted(topic), b"\x05\x10topic-identifier"),
            (Record::ProducerIds { next: 1000 }, b"\x06\xd0\x0f"),
            (
                Record::PartitionsChanged { states, topics: vec![(topic, vec![change])] },
                b"\x07\x01\0\0\0\0\0\0\0\0\0\0\x01\x10topic-identifier\x01\x06\x00\x01",
            ),
            (Record::BrokerUnregistered(NodeId(1)), b"\x08\x02"),
            (Record::BrokerOverrides { broker: None, overrides }, b"\x09\x00\x01\x01k\x01v"),
            (Record::Quotas { entity, values }, b"\x0a\x01\x00\x01\x01\x01c\x00\x01\x01\0\0\0\0\0\0\0\x40"),
            (Record::AclsAdded(acls.clone()), b"\x0b\x01\x01\x01\x01n\x01p\x01h\x06\x00"),
            (
                Record::ScramCredential { user: "u".into(), hash: ScramHash::Sha512, credential },
                b"\x0d\x01u\x01\x01\x01s\x80\x20\x01k\x01v",
            ),
            (Record::AclsRemoved(acls), b"\x0c\x01\x01\x01\x01n\x01p\x01h\x06\x00"),
        ];
        for (record, body) in cases {
            let (records, stored) = (vec![record], [b"\x01\x01", body].concat());
            assert_eq!(Record::encode_all(&records), stored, "{records:?}");
            assert_eq!(Record::decode_all(&stored), Ok(records));
        }
    }

    #[test]
    fn records_of_a_later_release_are_refused_rather_than_skipped() {
        assert_eq!(Record::decode_all(b"\x02\x00"), Err(DecodeError::Version(2)));
        assert!(matches!(Record::decode_all(b"\x01\x01\x7f"), Err(DecodeError::Record(_))));
    }
}
