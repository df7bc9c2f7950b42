//! The subscriptions and assignments that classic consumers pass through the broker as bytes.
//!
//! Later versions only add fields at the end, so one that is newer than 3 is read as 3.

use std::collections::BTreeSet;

use bytes::Bytes;

use super::Text;
use super::codec::{Malformed, Reader, Writer};
use super::topics::{Partitions, Topics, by_topic};
use crate::types::PartitionId;

/// The protocol type of the groups whose bytes these are.
pub const CONSUMER_PROTOCOL_TYPE: &str = "consumer";
const VERSION_MAX: i16 = 3;
/// Read names cost many times their bytes on the wire, so their number is capped.
const TOPICS_MAX: usize = 100_000;

pub struct Subscription {
    pub topics: BTreeSet<Text>,
    pub owned: Partitions,
    pub rack: Option<Text>,
}

impl Subscription {
    pub fn read(metadata: &[u8], topics: &dyn Topics) -> Result<Self, Malformed> {
        let mut reader = Reader::new(metadata);
        let version = read_version(&mut reader)?;
        let names = read_names(&mut reader)?;
        let _user_data = reader.bytes()?;
        let owned = if version >= 1 { read_partitions(&mut reader, topics)? } else { Partitions::new() };
        let _generation = if version >= 2 { reader.int32()? } else { -1 };
        let rack = if version >= 3 { reader.optional_text()?.filter(|rack| !rack.is_empty()) } else { None };
        Ok(Self { topics: names, owned, rack })
    }
}

/// Only a subscription's topics, which every version starts with.
pub fn subscribed_topics(metadata: &[u8]) -> Result<BTreeSet<Text>, Malformed> {
    let mut reader = Reader::new(metadata);
    read_version(&mut reader)?;
    read_names(&mut reader)
}

/// An assignment's partitions, and its assignor's private data. No bytes at all assign nothing.
pub fn read_assignment(assignment: &[u8], topics: &dyn Topics) -> Result<(Partitions, Bytes), Malformed> {
    if assignment.is_empty() {
        return Ok(Default::default());
    }
    let mut reader = Reader::new(assignment);
    read_version(&mut reader)?;
    Ok((read_partitions(&mut reader, topics)?, reader.bytes()?))
}

/// Writes an assignment in the version of the `subscription` that it answers.
pub fn write_assignment<'a>(
    subscription: &[u8],
    partitions: impl IntoIterator<Item = &'a PartitionId>,
    topics: &dyn Topics,
) -> Bytes {
    let version = read_version(&mut Reader::new(subscription)).unwrap_or(0);
    let named: Vec<_> =
        by_topic(partitions).into_iter().filter_map(|(id, indexes)| Some((topics.name_of(id)?, indexes))).collect();
    let mut output = Vec::new();
    let no_user_data = -1;
    Writer::new(&mut output)
        .int16(version)
        .array(named, |writer, (name, indexes)| writer.text(name).array(indexes, Writer::int32))
        .int32(no_user_data);
    output.into()
}

fn read_version(reader: &mut Reader) -> Result<i16, Malformed> {
    Some(reader.int16()?.min(VERSION_MAX)).filter(|version| *version >= 0).ok_or(Malformed)
}

fn read_names(reader: &mut Reader) -> Result<BTreeSet<Text>, Malformed> {
    let mut count = 0;
    reader.array(|reader| {
        count += 1;
        if count > TOPICS_MAX { Err(Malformed) } else { reader.text() }
    })
}

/// Leaves out partitions that do not exist, which also bounds the result.
fn read_partitions(reader: &mut Reader, topics: &dyn Topics) -> Result<Partitions, Malformed> {
    let mut partitions = Partitions::new();
    reader.array::<(), ()>(|reader| {
        let found = topics.find(&reader.text()?);
        reader.array(|reader| {
            let index = reader.int32()?;
            let known = found.filter(|(_, count)| (0..*count).contains(&index));
            partitions.extend(known.map(|(topic, _)| PartitionId { topic, index }));
            Ok(())
        })
    })?;
    Ok(partitions)
}
