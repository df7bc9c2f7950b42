//! The two requests by which brokers serve transactions: a leader's AddPartitionsToTxn, and a coordinator's
//! WriteTxnMarkers. A Ringway broker answers both in the order in which it was asked.
//!
//! Markers carry two tagged fields of our own, which keep a late copy from ending a later transaction. Another layout
//! takes another tag.

use bytes::{Buf, Bytes};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::add_partitions_to_txn_request::{AddPartitionsToTxnTopic, AddPartitionsToTxnTransaction};
use kafka_protocol::messages::write_txn_markers_request::{WritableTxnMarker, WritableTxnMarkerTopic};
use kafka_protocol::messages::{AddPartitionsToTxnRequest, WriteTxnMarkersRequest};
use kafka_protocol::protocol::Request;

use super::{PeerError, Reader};
use crate::record::{Marker, Outcome};
use crate::transaction::{Claim, Decision, Producer, Protocol, TopicPartition, by_topic};
use crate::types::LeaderEpoch;

/// Errands share a request up to this many partitions.
pub const PARTITIONS_PER_REQUEST: usize = 512;
/// On a marker: its serial in eight bytes, and its protocol in one.
const TAG_SERIAL: i32 = 10_000;
/// On a marker's topic: the leader epoch that each partition is addressed in.
const TAG_LEADER_EPOCHS: i32 = 10_000;

/// One for each of an errand's partitions.
pub type Results = Vec<Result<(), ResponseError>>;

/// One transaction's part of a request.
pub trait Errand: Sized + 'static {
    type Request: Request;
    const VERSION: i16;
    /// For the log.
    const PURPOSE: &str;

    fn partitions(&self) -> &[TopicPartition];
    fn request(errands: &[Self]) -> Self::Request;
    fn read_reply(errands: &[Self], reply: Reader) -> Result<Vec<Results>, PeerError>;
}

/// Asks a coordinator to verify or add partitions.
pub struct Inquiry {
    pub claim: Claim,
    pub partitions: Vec<TopicPartition>,
}

impl Errand for Inquiry {
    type Request = AddPartitionsToTxnRequest;
    const VERSION: i16 = 5;
    const PURPOSE: &str = "verify transactions";

    fn partitions(&self) -> &[TopicPartition] {
        &self.partitions
    }

    fn request(errands: &[Self]) -> Self::Request {
        let transactions = errands.iter().map(|Self { claim, partitions }| {
            let topics = by_topic(partitions).into_iter().map(|(name, indexes)| {
                AddPartitionsToTxnTopic::default().with_name(name.into()).with_partitions(indexes)
            });
            AddPartitionsToTxnTransaction::default()
                .with_transactional_id(claim.id.clone().into())
                .with_producer_id(claim.producer.id.0.into())
                .with_producer_epoch(claim.producer.epoch)
                .with_verify_only(claim.protocol == Protocol::V1)
                .with_topics(topics.collect())
        });
        AddPartitionsToTxnRequest::default().with_transactions(transactions.collect())
    }

    fn read_reply(errands: &[Self], mut reply: Reader) -> Result<Vec<Results>, PeerError> {
        let _throttle_time_ms = reply.i32()?;
        if let Some(error) = read_error(&mut reply)? {
            return Err(PeerError::Refused(error));
        }
        read_results(errands, reply, |reply, errand| Ok(reply.bytes()? == errand.claim.id.as_bytes()))
    }
}

/// Has a leader write markers.
pub struct Delivery {
    pub decision: Decision,
    pub partitions: Vec<TopicPartition>,
    /// One for each partition.
    pub leader_epochs: Vec<LeaderEpoch>,
}

impl Errand for Delivery {
    type Request = WriteTxnMarkersRequest;
    const VERSION: i16 = 1;
    const PURPOSE: &str = "write transaction markers";

    fn partitions(&self) -> &[TopicPartition] {
        &self.partitions
    }

    fn request(errands: &[Self]) -> Self::Request {
        let markers = errands.iter().map(|Self { decision, partitions, leader_epochs }| {
            let mut leader_epochs = leader_epochs.iter();
            let topics = by_topic(partitions).into_iter().map(|(name, indexes)| {
                let epochs = leader_epochs.by_ref().take(indexes.len()).flat_map(|epoch| epoch.0.to_be_bytes());
                let topic =
                    WritableTxnMarkerTopic::default().with_unknown_tagged_field(TAG_LEADER_EPOCHS, epochs.collect());
                topic.with_name(name.into()).with_partition_indexes(indexes)
            });
            let protocol = [u8::from(decision.protocol == Protocol::V2) + 1];
            let serial =
                decision.serial.map(|serial| (TAG_SERIAL, [&serial.to_be_bytes()[..], &protocol].concat().into()));
            WritableTxnMarker::default()
                .with_producer_id(decision.producer.id.0.into())
                .with_producer_epoch(decision.producer.epoch)
                .with_transaction_result(decision.marker.outcome == Outcome::Commit)
                .with_coordinator_epoch(decision.marker.coordinator_epoch)
                .with_topics(topics.collect())
                .with_unknown_tagged_fields(serial.into_iter().collect())
        });
        WriteTxnMarkersRequest::default().with_markers(markers.collect())
    }

    fn read_reply(errands: &[Self], reply: Reader) -> Result<Vec<Results>, PeerError> {
        read_results(errands, reply, |reply, errand| Ok(reply.i64()? == errand.decision.producer.id.0))
    }
}

/// What a marker in a request says, from a coordinator or from an operator's tool.
pub fn decision_of(marker: &WritableTxnMarker) -> Decision {
    let ours = marker.unknown_tagged_fields.get(&TAG_SERIAL).and_then(|field| field.split_first_chunk());
    Decision {
        producer: Producer::from_wire(marker.producer_id.0, marker.producer_epoch),
        marker: Marker {
            outcome: Outcome::from_wire(marker.transaction_result),
            coordinator_epoch: marker.coordinator_epoch,
        },
        protocol: if matches!(ours, Some((_, [2]))) { Protocol::V2 } else { Protocol::V1 },
        serial: ours.map(|(serial, _)| i64::from_be_bytes(*serial)),
    }
}

/// The leader epoch that each of the topic's partitions is addressed in, if any. It never ends.
pub fn leader_epochs_of(topic: &WritableTxnMarkerTopic) -> impl Iterator<Item = Option<LeaderEpoch>> + use<> {
    let mut field = topic.unknown_tagged_fields.get(&TAG_LEADER_EPOCHS).cloned().unwrap_or_else(Bytes::new);
    std::iter::repeat_with(move || field.try_get_i32().ok().map(LeaderEpoch))
}

/// That this node lacks its right is a fault for the log, and no verdict on a client's transaction.
fn read_error(reply: &mut Reader) -> Result<Option<ResponseError>, PeerError> {
    match ResponseError::try_from_code(reply.i16()?) {
        Some(ResponseError::ClusterAuthorizationFailed) => Err(PeerError::Denied),
        other => Ok(other),
    }
}

/// Reads a list in which each errand has a key, which `is_its_key` reads, and then its partitions under their topics.
fn read_results<E: Errand>(
    errands: &[E],
    mut reply: Reader,
    is_its_key: impl Fn(&mut Reader, &E) -> Result<bool, PeerError>,
) -> Result<Vec<Results>, PeerError> {
    let require = |holds: bool| if holds { Ok(()) } else { Err(PeerError::Malformed("it answers other questions")) };
    require(reply.count()? == errands.len())?;
    let read = |errand: &E| {
        require(is_its_key(&mut reply, errand)?)?;
        let mut results = Results::with_capacity(errand.partitions().len());
        for _ in 0..reply.count()? {
            let name = reply.bytes()?;
            for _ in 0..reply.count()? {
                let (index, asked) = (reply.i32()?, errand.partitions().get(results.len()));
                require(asked.is_some_and(|asked| asked.0.as_bytes() == name && asked.1 == index))?;
                results.push(read_error(&mut reply)?.map_or(Ok(()), Err));
                reply.skip_tags()?;
            }
            reply.skip_tags()?;
        }
        reply.skip_tags()?;
        require(results.len() == errand.partitions().len()).map(|()| results)
    };
    errands.iter().map(read).collect()
}
