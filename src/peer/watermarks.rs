//! Asks a leader for its partitions' high watermarks, with a consumer's ListOffsets.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::{BrokerId, ListOffsetsRequest, TopicName};

use super::{Connection, PeerError, Reader};

const VERSION: i16 = 7;
const CONSUMER: BrokerId = BrokerId(-1);
const LATEST: i64 = -1;
const NOT_AS_ASKED: PeerError = PeerError::Malformed("it does not answer the partitions that were asked for");

/// Gives one answer for each topic and index, in their order.
pub async fn ask(connection: &mut Connection, partitions: &[(Arc<str>, i32)]) -> Result<Vec<Option<i64>>, PeerError> {
    let topic = |partitions: &[(Arc<str>, i32)]| {
        let partition =
            |(_, index): &(_, i32)| ListOffsetsPartition::default().with_partition_index(*index).with_timestamp(LATEST);
        ListOffsetsTopic::default()
            .with_name(TopicName(partitions[0].0.to_string().into()))
            .with_partitions(partitions.iter().map(partition).collect())
    };
    let topics = by_topic(partitions).map(topic).collect();
    let request = ListOffsetsRequest::default().with_replica_id(CONSUMER).with_topics(topics);
    read_reply(partitions, connection.call(&request, VERSION, Duration::ZERO, pending()).await?)
}

fn by_topic(partitions: &[(Arc<str>, i32)]) -> impl Iterator<Item = &[(Arc<str>, i32)]> {
    partitions.chunk_by(|left, right| left.0 == right.0)
}

pub fn read_reply(partitions: &[(Arc<str>, i32)], mut reply: Reader) -> Result<Vec<Option<i64>>, PeerError> {
    let (_throttle_ms, _topics) = (reply.i32()?, reply.count()?);
    let mut watermarks = Vec::with_capacity(partitions.len());
    for asked in by_topic(partitions) {
        if reply.bytes()? != asked[0].0.as_bytes() || reply.count()? != asked.len() {
            return Err(NOT_AS_ASKED);
        }
        for (_, asked_index) in asked {
            let (index, error_code, _timestamp, offset, _epoch) =
                (reply.i32()?, reply.i16()?, reply.i64()?, reply.i64()?, reply.i32()?);
            if index != *asked_index {
                return Err(NOT_AS_ASKED);
            }
            watermarks.push((error_code == 0).then_some(offset));
            reply.skip_tags()?;
        }
        reply.skip_tags()?;
    }
    Ok(watermarks)
}
