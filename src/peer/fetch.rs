//! A replica's Fetch on the wire: the request, and its reply read without copying the records.

use std::future::pending;
use std::time::Duration;

use bytes::Bytes;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic, ReplicaState};
use kafka_protocol::messages::{BrokerId, FetchRequest};
use uuid::Uuid;

use super::{Connection, PeerError, Reader};
use crate::config::BrokerConfig;
use crate::controller::CLUSTER_PARTITIONS_MAX;
use crate::record;
use crate::replica::follower::{FetchPosition, FetchReply};
use crate::types::{BrokerEpoch, LeaderEpoch, Offset, PartitionId, TopicId};

/// The first that carries the follower's broker epoch.
pub const VERSION: i16 = 15;
const DIVERGING_EPOCH_TAG: usize = 0;
const ABORTED_TRANSACTION_BYTES: usize = 16;

/// Where a connection's fetch session stands. The default asks for a new one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Session {
    id: i32,
    epoch: i32,
}

/// One partition of a request.
pub struct Ask {
    pub partition: PartitionId,
    pub position: FetchPosition,
    pub max_bytes: usize,
}

/// One partition of a reply. Its records have not been checked, so `result` does not yet say where they start.
pub struct Answer {
    pub partition: PartitionId,
    pub result: Result<FetchReply, ResponseError>,
    pub records: Bytes,
}

impl Session {
    pub fn request(self, config: &BrokerConfig, broker_epoch: BrokerEpoch, wait_ms: u64, asks: &[Ask]) -> FetchRequest {
        let clamped = |size_bytes: usize| i32::try_from(size_bytes).unwrap_or(i32::MAX);
        let partition = |Ask { partition, position, max_bytes }: &Ask| {
            FetchPartition::default()
                .with_partition(partition.index)
                .with_current_leader_epoch(position.leader_epoch.0)
                .with_fetch_offset(position.offset.0)
                .with_last_fetched_epoch(LeaderEpoch::to_wire(position.last_epoch))
                .with_log_start_offset(position.start_offset.0)
                .with_partition_max_bytes(clamped(*max_bytes))
        };
        let topics = asks.chunk_by(|left, right| left.partition.topic == right.partition.topic).map(|asks| {
            let topic = FetchTopic::default().with_topic_id(asks[0].partition.topic.0);
            topic.with_partitions(asks.iter().map(partition).collect())
        });
        let replica = ReplicaState::default().with_replica_id(BrokerId(config.node_id.0));
        FetchRequest::default()
            .with_replica_state(replica.with_replica_epoch(broker_epoch.0))
            .with_max_wait_ms(clamped(wait_ms as usize))
            .with_min_bytes(clamped(config.replication.fetch_min_bytes))
            .with_max_bytes(clamped(config.replication.fetch_response_max_bytes))
            .with_session_id(self.id)
            .with_session_epoch(self.epoch)
            .with_topics(topics.collect())
    }

    /// Reads the reply to this session's request, and gives the session that follows it.
    pub fn read_reply(self, reply: Reader) -> Result<(Self, Vec<Answer>), PeerError> {
        let (id, answers) = read_answers(reply)?;
        if id == 0 || self.id != 0 && id != self.id {
            return Err(PeerError::Refused(ResponseError::FetchSessionIdNotFound));
        }
        Ok((Self { id, epoch: self.epoch.checked_add(1).unwrap_or(1) }, answers))
    }
}

/// Reads as a consumer does, which any replica answers up to its high watermark. The first batch is sound.
pub async fn committed(
    connection: &mut Connection,
    partition: PartitionId,
    leader_epoch: LeaderEpoch,
    offset: Offset,
    max_bytes: usize,
) -> Result<Bytes, PeerError> {
    let wanted = FetchPartition::default()
        .with_partition(partition.index)
        .with_current_leader_epoch(leader_epoch.0)
        .with_fetch_offset(offset.0)
        .with_partition_max_bytes(max_bytes as i32);
    let topic = FetchTopic::default().with_topic_id(partition.topic.0).with_partitions(vec![wanted]);
    let request = FetchRequest::default().with_topics(vec![topic]);
    let (_, answers) = read_answers(connection.call(&request, VERSION, Duration::ZERO, pending()).await?)?;
    let answer = answers.into_iter().find(|answer| answer.partition == partition);
    let Answer { result, records, .. } = answer.ok_or(PeerError::Malformed("it lacks the partition"))?;
    result.map_err(PeerError::Refused)?;
    match record::verify_stored(&records) {
        Ok(_) => Ok(records),
        Err(_) if records.is_empty() => Err(PeerError::Refused(ResponseError::OffsetNotAvailable)),
        Err(_) => Err(PeerError::Refused(ResponseError::CorruptMessage)),
    }
}

/// Gives the session's id too.
fn read_answers(mut reply: Reader) -> Result<(i32, Vec<Answer>), PeerError> {
    let _throttle_time_ms = reply.i32()?;
    if let Some(error) = ResponseError::try_from_code(reply.i16()?) {
        return Err(PeerError::Refused(error));
    }
    let id = reply.i32()?;
    let mut answers = Vec::new();
    for _ in 0..reply.count()? {
        let topic = TopicId(Uuid::from_bytes(reply.array()?));
        let count = reply.count()?;
        if answers.len() + count > CLUSTER_PARTITIONS_MAX {
            return Err(PeerError::Malformed("it has more partitions than a cluster can"));
        }
        for _ in 0..count {
            answers.push(read_answer(topic, &mut reply)?);
        }
        reply.skip_tags()?;
    }
    // As on Apache, this is how a follower is told that it lacks ClusterAction. It gets no session either.
    if answers.iter().any(|answer| matches!(answer.result, Err(ResponseError::TopicAuthorizationFailed))) {
        return Err(PeerError::Denied);
    }
    Ok((id, answers))
}

fn read_answer(topic: TopicId, reply: &mut Reader) -> Result<Answer, PeerError> {
    let partition = PartitionId { topic, index: reply.i32()? };
    let error = ResponseError::try_from_code(reply.i16()?);
    let (high_watermark, _last_stable_offset, start_offset) = (reply.i64()?, reply.i64()?, reply.i64()?);
    for _ in 0..reply.count()? {
        reply.array::<ABORTED_TRANSACTION_BYTES>()?;
        reply.skip_tags()?;
    }
    let _preferred_replica = reply.i32()?;
    let records = reply.bytes()?;
    let mut diverging_epoch = None;
    reply.tags(|tag, mut field| {
        if tag == DIVERGING_EPOCH_TAG {
            diverging_epoch = LeaderEpoch::from_wire(field.i32()?).zip(Offset::from_wire(field.i64()?));
        }
        Ok(())
    })?;

    let result = match (error, Offset::from_wire(high_watermark).zip(Offset::from_wire(start_offset))) {
        // A follower that is behind the leader's start learns from this where to begin again.
        (None | Some(ResponseError::OffsetOutOfRange), Some((high_watermark, start_offset))) => {
            Ok(FetchReply { high_watermark, start_offset, diverging_epoch, first_offset: None })
        }
        (Some(error), _) => Err(error),
        (None, None) => return Err(PeerError::Malformed("an offset is negative")),
    };
    Ok(Answer { partition, result, records })
}

#[cfg(test)]
mod tests {
    use kafka_protocol::messages::FetchResponse;
    use kafka_protocol::messages::fetch_response::{EpochEndOffset, FetchableTopicResponse, PartitionData};
    use kafka_protocol::protocol::Encodable;

    use super::*;

    fn encoded_reply() -> Vec<u8> {
        let served = PartitionData::default().with_high_watermark(9).with_log_start_offset(2);
        let partitions = vec![
            served.clone().with_records(Some(Bytes::from_static(b"batches"))),
            served.with_diverging_epoch(EpochEndOffset::default().with_epoch(3).with_end_offset(7)),
            PartitionData::default().with_error_code(ResponseError::FencedLeaderEpoch.code()),
        ];
        let topic = FetchableTopicResponse::default().with_partitions(partitions);
        let mut bytes = Vec::new();
        FetchResponse::default().with_session_id(5).with_responses(vec![topic]).encode(&mut bytes, VERSION).unwrap();
        bytes
    }

    #[test]
    fn a_reply_reads_as_it_was_written() {
        let (session, answers) = Session::default().read_reply(Reader(encoded_reply().into())).unwrap();
        assert_eq!(session, Session { id: 5, epoch: 1 });
        assert_eq!((&answers[0].records[..], answers[0].result.unwrap().high_watermark), (&b"batches"[..], Offset(9)));
        assert_eq!(answers[1].result.unwrap().diverging_epoch, Some((LeaderEpoch(3), Offset(7))));
        assert_eq!(answers[2].result, Err(ResponseError::FencedLeaderEpoch));
    }

    #[test]
    fn no_damage_to_a_reply_causes_a_panic() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let mut bytes = encoded_reply();
            for _ in 0..random.usize(1..4) {
                let place = random.usize(..bytes.len());
                bytes[place] = random.choice([0, 0x7f, 0x80, 0xff]).unwrap();
            }
            bytes.truncate(random.usize(..2 * bytes.len()));
            let _ = Session::default().read_reply(Reader(bytes.into()));
        }
    }
}
