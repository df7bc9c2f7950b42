//! The produce floods, all with `acks=all`.

use std::net::SocketAddr;

use bytes::Bytes;
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::produce_response::PartitionProduceResponse;
use kafka_protocol::messages::{ProduceRequest, ProduceResponse};

use crate::connection::{Call, PATIENCE_MS, check, decode, frame};
use crate::measure::{Measurement, Meter, Tally};
use crate::replay::{Limit, Receiver, SmallReplies, Stream, replay};
use crate::topic::{Leader, Topic};
use crate::{Result, batch};

/// A keyed flood has requests for this many walks over the partitions, each in another order.
const KEYED_WALKS: usize = 8;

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
    /// Records have keys, and a request's partitions are scattered as by their hashes.
    pub is_keyed: bool,
    /// What `partitions` and `connections` have been multiplied by.
    pub scale: usize,
}

impl Shape {
    pub const fn new(
        partitions: i32,
        connections: usize,
        batches_per_request: usize,
        records_per_batch: i32,
        value_bytes: usize,
    ) -> Self {
        Self { partitions, connections, batches_per_request, records_per_batch, value_bytes, is_keyed: false, scale: 1 }
    }

    pub fn times(self, scale: u16) -> Self {
        let (partitions, scale) = (self.partitions * i32::from(scale), usize::from(scale));
        Self { partitions, connections: self.connections * scale, scale, ..self }
    }
}

pub fn flood(broker: SocketAddr, topic: &Topic, shape: Shape, limit: Limit, meter: Meter) -> Result<Measurement> {
    replay(Requests::new(broker, topic, shape)?.streams()?, limit, meter)
}

/// The ready-made requests of a flood.
pub struct Requests {
    shape: Shape,
    batch_bytes: usize,
    /// For each leader, how many batches a request has, and the requests.
    routes: Vec<(SocketAddr, usize, Vec<Vec<u8>>)>,
}

impl Requests {
    pub fn new(broker: SocketAddr, topic: &Topic, shape: Shape) -> Result<Self> {
        let mut random = fastrand::Rng::with_seed(0);
        let keys = (0..shape.records_per_batch).map(|_| shape.is_keyed.then(|| random.u64(..)));
        let (batch, mut routes) = (batch::build_with(keys, shape.value_bytes, batch::now_ms()), Vec::new());
        for Leader { address, mut partitions } in topic.leaders(broker)? {
            let (batches, mut frames) = (shape.batches_per_request.min(partitions.len()), Vec::new());
            for _ in 0..if shape.is_keyed { KEYED_WALKS } else { 1 } {
                if shape.is_keyed {
                    random.shuffle(&mut partitions);
                }
                for partitions in partitions.chunks_exact(batches) {
                    frames.push(frame(&request(topic, partitions, &batch))?);
                }
            }
            routes.push((address, batches, frames));
        }
        Ok(Self { shape, batch_bytes: batch.len(), routes })
    }

    /// Every connection walks all the partitions in turn, each from another starting point.
    ///
    /// In a cluster each leader gets that many connections, with requests for its own partitions, as from real clients.
    pub fn streams(&self) -> Result<Vec<Stream<'_, impl Receiver + Send>>> {
        let (mut streams, shape, batch_bytes) = (Vec::new(), self.shape, self.batch_bytes);
        for &(address, batches, ref frames) in &self.routes {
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
        Ok(streams)
    }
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
