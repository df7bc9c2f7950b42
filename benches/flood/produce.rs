//! The produce floods, all with `acks=all`.

use std::net::SocketAddr;

use bytes::Bytes;
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::produce_response::PartitionProduceResponse;
use kafka_protocol::messages::{ProduceRequest, ProduceResponse};

use crate::connection::{Call, PATIENCE_MS, check, decode, frame};
use crate::measure::{Measurement, Meter, Tally};
use crate::replay::{Limit, SmallReplies, Stream, replay};
use crate::topic::{Leader, Topic};
use crate::{Result, batch};

impl Call for ProduceRequest {
    const VERSION: i16 = 12;
}

#[derive(Clone, Copy)]
pub struct Shape {
    pub partitions: i32,
    pub connections: usize,
    /// Each goes to another partition.
    pub batches_per_request: usize,
    pub records_per_batch: i32,
    pub value_bytes: usize,
}

/// Every connection walks all the partitions in turn, each from another starting point.
///
/// In a cluster each leader gets that many connections, with requests for its own partitions, as from real clients.
pub fn flood(broker: SocketAddr, topic: &Topic, shape: Shape, limit: Limit, meter: Meter) -> Result<Measurement> {
    let batch = batch::build(shape.records_per_batch, shape.value_bytes);
    let mut routes = Vec::new();
    for Leader { address, partitions } in topic.leaders(broker)? {
        let batches = shape.batches_per_request.min(partitions.len());
        let frames = partitions.chunks_exact(batches).map(|partitions| frame(&request(topic, partitions, &batch)));
        routes.push((address, batches, frames.collect::<Result<Vec<_>>>()?));
    }
    let (mut streams, batch_bytes) = (Vec::new(), batch.len());
    for &(address, batches, ref frames) in &routes {
        let count = move |reply: &[u8], tally: &mut Tally| {
            for answer in answers(&decode::<ProduceRequest>(reply)?, batches)? {
                check("Produce", answer.error_code)?;
            }
            tally.records += batches as u64 * shape.records_per_batch as u64;
            tally.bytes += (batches * batch_bytes) as u64;
            Ok(())
        };
        for index in 0..shape.connections {
            let first = index * frames.len() / shape.connections;
            streams.push(Stream::open(address, frames, first, SmallReplies::new(count))?);
        }
    }
    replay(streams, limit, meter)
}

/// Writes `batch` to each of `partitions`.
pub fn request(topic: &Topic, partitions: &[i32], batch: &Bytes) -> ProduceRequest {
    let partitions = partitions
        .iter()
        .map(|&index| PartitionProduceData::default().with_index(index).with_records(Some(batch.clone())));
    let topic = TopicProduceData::default().with_name(topic.wire_name()).with_partition_data(partitions.collect());
    ProduceRequest::default().with_acks(-1).with_timeout_ms(PATIENCE_MS).with_topic_data(vec![topic])
}

/// The answer for each batch of a request that carried `batches`.
///
/// Apache may list a topic twice, when it learns of the topic in the middle of the request.
pub fn answers(response: &ProduceResponse, batches: usize) -> Result<impl Iterator<Item = &PartitionProduceResponse>> {
    let answers = response.responses.iter().flat_map(|topic| &topic.partition_responses);
    match answers.clone().count() {
        count if count == batches => Ok(answers),
        count => Err(format!("a Produce of {batches} batches got {count} answers").into()),
    }
}
