//! The records of `__consumer_offsets`, in Apache's formats, because lag monitors read them.
//!
//! A key starts with its type and a value with its version. A record with no value is a tombstone,
//! which is `None` here. The log is compacted, so only the last record of each key may remain.

mod values;

use std::collections::BTreeSet;

pub use values::{
    Assignment, ClassicMetadata, GroupEpoch, Owned, Profile, Progress, Protocol, Snapshot, SnapshotMember,
    StoredOffset, TargetEpoch,
};

use self::values::{Matches, Value};
use super::Text;
use super::codec::{Malformed, Reader, Writer};
use super::topics::Partitions;
use crate::types::ProducerId;

const OFFSET: i16 = 1;
const CLASSIC_GROUP: i16 = 2;
const GROUP_EPOCH: i16 = 3;
const PROFILE: i16 = 5;
const TARGET_EPOCH: i16 = 6;
const TARGET: i16 = 7;
const ASSIGNMENT: i16 = 8;
const PATTERN: i16 = 16;

/// One change to one group.
#[derive(Clone, Debug, PartialEq)]
pub struct Record {
    pub(super) group: Text,
    pub(super) change: Change,
    /// The producer and epoch of its batch, if that is transactional. Only offsets are.
    pub transaction: Option<(ProducerId, i16)>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Change {
    Offset { topic: Text, partition: i32, value: Option<StoredOffset> },
    Classic(Option<Snapshot>),
    Consumer(ConsumerChange),
}

/// A consumer group is stored piece by piece. The keys are member ids, or a regular expression.
#[derive(Clone, Debug, PartialEq)]
pub enum ConsumerChange {
    GroupEpoch(Option<GroupEpoch>),
    TargetEpoch(Option<TargetEpoch>),
    Profile(Text, Option<Box<Profile>>),
    Target(Text, Option<Partitions>),
    Assignment(Text, Option<Assignment>),
    Pattern(Text, Option<Matches>),
}

impl ConsumerChange {
    pub fn pattern(pattern: Text, topics: BTreeSet<Text>, timestamp_ms: i64) -> Self {
        Self::Pattern(pattern, Some(Matches { topics, timestamp_ms }))
    }

    pub fn is_tombstone(&self) -> bool {
        matches!(
            self,
            Self::GroupEpoch(None)
                | Self::TargetEpoch(None)
                | Self::Profile(_, None)
                | Self::Target(_, None)
                | Self::Assignment(_, None)
                | Self::Pattern(_, None)
        )
    }
}

impl Record {
    /// Whether a batch may end before this record. Otherwise the records of a step must land together.
    pub fn stands_alone(&self) -> bool {
        matches!(self.change, Change::Offset { value: None, .. })
    }

    /// Replaces the contents of both buffers. `value` is left empty for a tombstone.
    pub fn encode(&self, key: &mut Vec<u8>, value: &mut Vec<u8>) {
        key.clear();
        value.clear();
        let (mut key, value) = (Writer::new(key), &mut Writer::new(value));
        let (kind, name) = match &self.change {
            Change::Offset { topic, partition, value: offset } => {
                key.int16(OFFSET).text(&self.group).text(topic).int32(*partition);
                return write(value, offset.as_ref());
            }
            Change::Classic(snapshot) => {
                write(value, snapshot.as_ref());
                (CLASSIC_GROUP, None)
            }
            Change::Consumer(change) => write_consumer(value, change),
        };
        key.int16(kind).text(&self.group);
        if let Some(name) = name {
            key.text(name);
        }
    }

    /// Gives `None` for a type of record that this version does not know, which a later one may have written.
    pub fn decode(key: &[u8], value: Option<&[u8]>) -> Result<Option<Self>, Malformed> {
        let mut key = Reader::new(key);
        let kind = key.int16()?;
        if ![OFFSET, CLASSIC_GROUP, GROUP_EPOCH, PROFILE, TARGET_EPOCH, TARGET, ASSIGNMENT, PATTERN].contains(&kind) {
            return Ok(None);
        }
        let group = key.text()?;
        let change = match kind {
            OFFSET => Change::Offset { topic: key.text()?, partition: key.int32()?, value: read(value)? },
            CLASSIC_GROUP => Change::Classic(read(value)?),
            GROUP_EPOCH => Change::Consumer(ConsumerChange::GroupEpoch(read(value)?)),
            TARGET_EPOCH => Change::Consumer(ConsumerChange::TargetEpoch(read(value)?)),
            PROFILE => Change::Consumer(ConsumerChange::Profile(key.text()?, read(value)?.map(Box::new))),
            TARGET => Change::Consumer(ConsumerChange::Target(key.text()?, read(value)?)),
            ASSIGNMENT => Change::Consumer(ConsumerChange::Assignment(key.text()?, read(value)?)),
            _ => Change::Consumer(ConsumerChange::Pattern(key.text()?, read(value)?)),
        };
        Ok(Some(Self { group, change, transaction: None }))
    }
}

/// Writes the value, and gives the key's type and what follows the group in the key.
fn write_consumer<'a>(writer: &mut Writer, change: &'a ConsumerChange) -> (i16, Option<&'a Text>) {
    let ((), kind, name) = match change {
        ConsumerChange::GroupEpoch(value) => (write(writer, value.as_ref()), GROUP_EPOCH, None),
        ConsumerChange::TargetEpoch(value) => (write(writer, value.as_ref()), TARGET_EPOCH, None),
        ConsumerChange::Profile(member, value) => (write(writer, value.as_deref()), PROFILE, Some(member)),
        ConsumerChange::Target(member, value) => (write(writer, value.as_ref()), TARGET, Some(member)),
        ConsumerChange::Assignment(member, value) => (write(writer, value.as_ref()), ASSIGNMENT, Some(member)),
        ConsumerChange::Pattern(pattern, value) => (write(writer, value.as_ref()), PATTERN, Some(pattern)),
    };
    (kind, name)
}

fn write<V: Value>(writer: &mut Writer, value: Option<&V>) {
    if let Some(value) = value {
        writer.int16(value.version()).is_flexible = value.version() >= V::FLEXIBLE_FROM;
        value.write(writer);
    }
}

fn read<V: Value>(value: Option<&[u8]>) -> Result<Option<V>, Malformed> {
    let Some(mut reader) = value.map(Reader::new) else { return Ok(None) };
    let version = reader.int16()?;
    if !V::VERSIONS.contains(&version) {
        return Err(Malformed);
    }
    reader.is_flexible = version >= V::FLEXIBLE_FROM;
    V::read(&mut reader, version).map(Some)
}
