//! The values of the records, each with its layout.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;

use crate::group::Text;
use crate::group::codec::{Malformed, Reader, Writer};
use crate::group::topics::{Partitions, by_topic};
use crate::types::{PartitionId, TopicId};

pub trait Value: Sized {
    /// The versions that are written, and so must be read.
    const VERSIONS: &[i16] = &[0];
    const FLEXIBLE_FROM: i16 = 0;

    fn version(&self) -> i16 {
        Self::VERSIONS[0]
    }

    fn write(&self, writer: &mut Writer);
    fn read(reader: &mut Reader, version: i16) -> Result<Self, Malformed>;
}

/// A committed offset. The client's numbers are kept as they came, negative ones too.
#[derive(Clone, Debug, PartialEq)]
pub struct StoredOffset {
    pub offset: i64,
    pub leader_epoch: i32,
    pub metadata: Text,
    pub committed_ms: i64,
    /// Only old clients choose their own retention. Its version has no room for an epoch or a topic id.
    pub expires_ms: Option<i64>,
    pub topic: Option<TopicId>,
}

impl Value for StoredOffset {
    const VERSIONS: &[i16] = &[4, 1];
    const FLEXIBLE_FROM: i16 = 4;

    fn version(&self) -> i16 {
        if self.expires_ms.is_some() { 1 } else { 4 }
    }

    fn write(&self, writer: &mut Writer) {
        writer.int64(self.offset);
        if self.expires_ms.is_none() {
            writer.int32(self.leader_epoch);
        }
        writer.text(&self.metadata).int64(self.committed_ms);
        match (self.expires_ms, self.topic) {
            (Some(expires_ms), _) => writer.int64(expires_ms),
            (None, Some(topic)) => writer.end_with(|writer| writer.uuid(topic.0)),
            (None, None) => writer.end(),
        };
    }

    fn read(reader: &mut Reader, version: i16) -> Result<Self, Malformed> {
        Ok(Self {
            offset: reader.int64()?,
            leader_epoch: if version == 1 { -1 } else { reader.int32()? },
            metadata: reader.text()?,
            committed_ms: reader.int64()?,
            expires_ms: (version == 1).then(|| reader.int64()).transpose()?,
            topic: reader.end()?.map(|mut tagged| tagged.uuid().map(TopicId)).transpose()?,
        })
    }
}

/// A classic group that is stable or empty.
#[derive(Clone, Debug, PartialEq)]
pub struct Snapshot {
    pub protocol_type: Text,
    pub generation: i32,
    pub protocol: Option<Text>,
    pub leader: Option<Text>,
    pub timestamp_ms: i64,
    pub members: Vec<SnapshotMember>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct SnapshotMember {
    pub id: Text,
    pub instance: Option<Text>,
    pub client_id: Text,
    pub client_host: Text,
    pub rebalance_timeout_ms: i32,
    pub session_timeout_ms: i32,
    pub metadata: Bytes,
    pub assignment: Bytes,
}

impl Value for Snapshot {
    const VERSIONS: &[i16] = &[3];
    const FLEXIBLE_FROM: i16 = 4;

    fn write(&self, writer: &mut Writer) {
        writer.text(&self.protocol_type).int32(self.generation);
        writer.optional_text(self.protocol.as_deref()).optional_text(self.leader.as_deref());
        writer.int64(self.timestamp_ms).array(&self.members, |writer, member| {
            writer.text(&member.id).optional_text(member.instance.as_deref());
            writer.text(&member.client_id).text(&member.client_host);
            writer.int32(member.rebalance_timeout_ms).int32(member.session_timeout_ms);
            writer.bytes(&member.metadata).bytes(&member.assignment)
        });
    }

    fn read(reader: &mut Reader, _: i16) -> Result<Self, Malformed> {
        Ok(Self {
            protocol_type: reader.text()?,
            generation: reader.int32()?,
            protocol: reader.optional_text()?,
            leader: reader.optional_text()?,
            timestamp_ms: reader.int64()?,
            members: reader.array(|reader| {
                Ok(SnapshotMember {
                    id: reader.text()?,
                    instance: reader.optional_text()?,
                    client_id: reader.text()?,
                    client_host: reader.text()?,
                    rebalance_timeout_ms: reader.int32()?,
                    session_timeout_ms: reader.int32()?,
                    metadata: reader.bytes()?,
                    assignment: reader.bytes()?,
                })
            })?,
        })
    }
}

/// Counts the changes that call for a new assignment.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct GroupEpoch {
    pub epoch: i32,
    /// A digest of the subscribed topics, which shows after a restart whether they have changed.
    pub topics_hash: i64,
}

impl Value for GroupEpoch {
    fn write(&self, writer: &mut Writer) {
        writer.int32(self.epoch).end_with(|writer| writer.int64(self.topics_hash));
    }

    fn read(reader: &mut Reader, _: i16) -> Result<Self, Malformed> {
        Ok(Self { epoch: reader.int32()?, topics_hash: reader.end()?.map_or(Ok(0), |mut tagged| tagged.int64())? })
    }
}

/// The group epoch for which the members' targets were computed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TargetEpoch {
    pub epoch: i32,
    /// Zero if no assignor has run.
    pub timestamp_ms: i64,
}

impl Value for TargetEpoch {
    fn write(&self, writer: &mut Writer) {
        writer.int32(self.epoch).end_with(|writer| writer.int64(self.timestamp_ms));
    }

    fn read(reader: &mut Reader, _: i16) -> Result<Self, Malformed> {
        Ok(Self { epoch: reader.int32()?, timestamp_ms: reader.end()?.map_or(Ok(0), |mut tagged| tagged.int64())? })
    }
}

/// What a member of a consumer group has said about itself.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Profile {
    pub instance: Option<Text>,
    pub rack: Option<Text>,
    pub client_id: Text,
    pub client_host: Text,
    pub topics: BTreeSet<Text>,
    pub pattern: Option<Text>,
    pub rebalance_timeout_ms: i32,
    pub assignor: Option<Text>,
    /// Set if the member speaks the classic protocol.
    pub classic: Option<ClassicMetadata>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ClassicMetadata {
    pub session_timeout_ms: i32,
    /// In order of preference. There is at least one, and no name comes twice.
    pub protocols: Vec<Protocol>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Protocol {
    pub name: Text,
    pub metadata: Bytes,
}

impl Value for Profile {
    fn write(&self, writer: &mut Writer) {
        writer.optional_text(self.instance.as_deref()).optional_text(self.rack.as_deref());
        writer.text(&self.client_id).text(&self.client_host).array(&self.topics, |writer, name| writer.text(name));
        writer.text(self.pattern.as_deref().unwrap_or_default());
        writer.int32(self.rebalance_timeout_ms).optional_text(self.assignor.as_deref());
        let Some(classic) = &self.classic else {
            writer.end();
            return;
        };
        writer.end_with(|writer| {
            let is_present = 1;
            writer.int8(is_present).int32(classic.session_timeout_ms);
            writer.array(&classic.protocols, |writer, one| writer.text(&one.name).bytes(&one.metadata).end()).end()
        });
    }

    fn read(reader: &mut Reader, _: i16) -> Result<Self, Malformed> {
        Ok(Self {
            instance: reader.optional_text()?,
            rack: reader.optional_text()?,
            client_id: reader.text()?,
            client_host: reader.text()?,
            topics: reader.array(Reader::text)?,
            pattern: reader.optional_text()?.filter(|pattern| !pattern.is_empty()),
            rebalance_timeout_ms: reader.int32()?,
            assignor: reader.optional_text()?,
            classic: reader.end()?.map(read_classic_metadata).transpose()?,
        })
    }
}

fn read_classic_metadata(mut reader: Reader) -> Result<ClassicMetadata, Malformed> {
    let (_is_present, session_timeout_ms) = (reader.int8()?, reader.int32()?);
    let protocols: Vec<_> = reader.array(|reader| {
        let protocol = Protocol { name: reader.text()?, metadata: reader.bytes()? };
        reader.end().map(|_| protocol)
    })?;
    if protocols.is_empty() { Err(Malformed) } else { Ok(ClassicMetadata { session_timeout_ms, protocols }) }
}

impl Value for Partitions {
    fn write(&self, writer: &mut Writer) {
        writer.array(by_topic(self), |writer, (id, indexes)| writer.uuid(id.0).array(indexes, Writer::int32).end());
        writer.end();
    }

    fn read(reader: &mut Reader, _: i16) -> Result<Self, Malformed> {
        Ok(read_owned(reader)?.into_keys().collect())
    }
}

/// Partitions, each with the member epoch at which the member was given it.
pub type Owned = BTreeMap<PartitionId, i32>;

/// How far a member has come towards its target.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Progress {
    #[default]
    Stable = 0,
    /// It has yet to confirm that it gave up some partitions.
    Revoking = 1,
    /// It waits for other members to give up some of its partitions.
    Waiting = 2,
}

/// What a member of a consumer group holds now.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Assignment {
    pub epoch: i32,
    pub previous_epoch: i32,
    pub progress: Progress,
    pub assigned: Owned,
    pub revoking: Owned,
}

impl Value for Assignment {
    fn write(&self, writer: &mut Writer) {
        writer.int32(self.epoch).int32(self.previous_epoch).int8(self.progress as i8);
        for owned in [&self.assigned, &self.revoking] {
            let mut epochs = owned.values().copied();
            writer.array(by_topic(owned.keys()), |writer, (topic, indexes)| {
                let epochs = epochs.by_ref().take(indexes.len());
                writer.uuid(topic.0).array(indexes, Writer::int32);
                writer.end_with(|writer| writer.array(epochs, Writer::int32))
            });
        }
        writer.end();
    }

    fn read(reader: &mut Reader, _: i16) -> Result<Self, Malformed> {
        Ok(Self {
            epoch: reader.int32()?,
            previous_epoch: reader.int32()?,
            progress: match reader.int8()? {
                0 => Progress::Stable,
                1 => Progress::Revoking,
                2 => Progress::Waiting,
                _ => return Err(Malformed),
            },
            assigned: read_owned(reader)?,
            revoking: read_owned(reader)?,
        })
    }
}

fn read_owned(reader: &mut Reader) -> Result<Owned, Malformed> {
    let mut owned = Owned::new();
    reader.array::<(), ()>(|reader| {
        let topic = TopicId(reader.uuid()?);
        let indexes: Vec<_> = reader.array(Reader::int32)?;
        let epochs = reader.end()?.map_or(Ok(Vec::new()), |mut tagged| tagged.array(Reader::int32))?;
        let partitions = indexes.into_iter().map(|index| PartitionId { topic, index });
        owned.extend(partitions.zip(epochs.into_iter().chain(std::iter::repeat(0))));
        Ok(())
    })?;
    Ok(owned)
}

/// The topics that a regular expression matched.
#[derive(Clone, Debug, PartialEq)]
pub struct Matches {
    pub topics: BTreeSet<Text>,
    pub timestamp_ms: i64,
}

impl Value for Matches {
    fn write(&self, writer: &mut Writer) {
        // Apache notes which metadata it matched against. Here patterns are matched afresh after every load.
        let metadata_version = 0;
        writer.array(&self.topics, |writer, name| writer.text(name));
        writer.int64(metadata_version).int64(self.timestamp_ms).end();
    }

    fn read(reader: &mut Reader, _: i16) -> Result<Self, Malformed> {
        let (topics, _metadata_version) = (reader.array(Reader::text)?, reader.int64()?);
        Ok(Self { topics, timestamp_ms: reader.int64()? })
    }
}
