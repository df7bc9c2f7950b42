//! Encodes a Fetch response around its records, which stay where they are: in a file, or in a buffer of their own.

use bytes::{BufMut, BytesMut};
use kafka_protocol::ResponseError;

use super::session::{PartitionKey, TopicKey};
use crate::api::hints;
use crate::config::Listener;
use crate::log::Piece;
use crate::metadata::{Broker, Endpoint};
use crate::metrics::{self, Kind};
use crate::record::varint;
use crate::runtime;
use crate::shard::{Detour, Fetched, View};
use crate::types::{LeaderEpoch, NodeId};

const START_OFFSET_SINCE: i16 = 5;
const STORAGE_ERROR_SINCE: i16 = 6;
const SESSIONS_SINCE: i16 = 7;
const PREFERRED_REPLICA_SINCE: i16 = 11;
const FLEXIBLE_SINCE: i16 = 12;
const HINTS_SINCE: i16 = 16;
/// Enough for most partitions' fields, and for the fields before them.
const USUAL_FIELDS_BYTES: usize = 64;
/// The most partitions that are counted in one step.
const COUNTED_MAX: usize = 1024;

pub struct Reply {
    correlation_id: i32,
    version: i16,
    is_read_committed: bool,
    pub error: Option<ResponseError>,
    pub throttle_ms: i32,
    pub session_id: i32,
    pub partitions: Vec<(PartitionKey, Result<Fetched, ResponseError>)>,
}

impl Reply {
    pub fn new(correlation_id: i32, version: i16, is_read_committed: bool) -> Self {
        Self {
            correlation_id,
            version,
            is_read_committed,
            error: None,
            throttle_ms: 0,
            session_id: 0,
            partitions: Vec::new(),
        }
    }

    /// Gives the frame without its records, and the records with the positions at which they belong.
    pub async fn encode(mut self, view: &View, listener: &Listener, kind: Kind) -> (BytesMut, Vec<(usize, Piece)>) {
        let envelope = BytesMut::with_capacity(USUAL_FIELDS_BYTES * (self.partitions.len() + 1));
        let mut writer = Writer { version: self.version, envelope, records: Vec::new() };
        writer.envelope.put_i32(0);
        writer.envelope.put_i32(self.correlation_id);
        writer.no_tags();
        writer.envelope.put_i32(self.throttle_ms);
        if self.version >= SESSIONS_SINCE {
            writer.envelope.put_i16(self.error.map_or(0, |error| error.code()));
            writer.envelope.put_i32(self.session_id);
        }
        metrics::count_errors(kind, |visit| visit(self.error.map_or(0, |error| error.code())));
        let (mut leaders, mut step) = (Vec::new(), 0);
        let same_topic = |((left, _), _): &(PartitionKey, _), ((right, _), _): &(PartitionKey, _)| left == right;
        writer.length(Some(self.partitions.chunk_by(same_topic).count()));
        for partitions in self.partitions.chunk_by_mut(same_topic) {
            for counted in partitions.chunks(COUNTED_MAX) {
                count(kind, view, counted);
                if counted.len() == COUNTED_MAX {
                    runtime::yield_if_needed().await;
                }
            }
            writer.topic(&partitions[0].0.0);
            writer.length(Some(partitions.len()));
            for ((topic, index), result) in partitions {
                let is_hinted = self.version >= HINTS_SINCE
                    && matches!(result, Err(ResponseError::NotLeaderOrFollower | ResponseError::FencedLeaderEpoch));
                let hint = is_hinted.then(|| hints::leader_of(topic.find(view).ok()?, *index)).flatten();
                leaders.extend(hint.and_then(|(leader, _)| leader));
                writer.partition(*index, result, hint, self.is_read_committed);
                step += 1;
                runtime::yield_at_step(step).await;
            }
            writer.no_tags();
        }
        writer.endpoints(hints::endpoints(&view.image, listener, leaders).collect());

        let Writer { mut envelope, records, .. } = writer;
        let size_bytes = envelope.len() - 4 + records.iter().map(|(_, piece)| piece.len()).sum::<usize>();
        envelope[..4].copy_from_slice(&(size_bytes as u32).to_be_bytes());
        (envelope, records)
    }
}

/// Counts the answers for some partitions of one topic.
fn count(kind: Kind, view: &View, partitions: &[(PartitionKey, Result<Fetched, ResponseError>)]) {
    let results = || partitions.iter().map(|(_, result)| result);
    metrics::count_errors(kind, |visit| {
        results().for_each(|it| visit(it.as_ref().map_or_else(|error| error.code(), |_| 0)))
    });
    let Ok(placed) = partitions[0].0.0.find(view) else { return };
    metrics::count_topic(placed.topic.id, |traffic| {
        let sent =
            if kind == Kind::FOLLOWER_FETCH { &mut traffic.replication_bytes_out } else { &mut traffic.bytes_out };
        *sent += results().flatten().map(|fetched| fetched.records.size_bytes() as u64).sum::<u64>();
        traffic.fetches += partitions.len() as u64;
        traffic.failed_fetches += results().filter(|result| result.is_err()).count() as u64;
    });
}

struct Writer {
    version: i16,
    envelope: BytesMut,
    records: Vec<(usize, Piece)>,
}

impl Writer {
    fn topic(&mut self, topic: &TopicKey) {
        match topic {
            TopicKey::Id(id) => self.envelope.put_slice(id.as_bytes()),
            TopicKey::Name(_, name) => {
                if self.version >= FLEXIBLE_SINCE {
                    self.length(Some(name.len()));
                } else {
                    self.envelope.put_i16(name.len() as i16);
                }
                self.envelope.put_slice(name.as_bytes());
            }
        }
    }

    fn partition(
        &mut self,
        index: i32,
        result: &mut Result<Fetched, ResponseError>,
        hint: Option<(Option<NodeId>, LeaderEpoch)>,
        is_read_committed: bool,
    ) {
        let detour = result.as_ref().ok().and_then(|fetched| fetched.detour);
        self.envelope.put_i32(index);
        self.envelope.put_i16(match result {
            Ok(_) => match detour {
                Some(Detour::BeforeStart) => ResponseError::OffsetOutOfRange.code(),
                Some(Detour::Diverges(..)) if self.version < FLEXIBLE_SINCE => ResponseError::OffsetOutOfRange.code(),
                _ => 0,
            },
            Err(ResponseError::KafkaStorageError) if self.version < STORAGE_ERROR_SINCE => {
                ResponseError::NotLeaderOrFollower.code()
            }
            Err(error) => error.code(),
        });
        let mut fetched = result.as_mut().ok();
        let high_watermark = fetched.as_ref().map_or(-1, |fetched| fetched.high_watermark.0);
        self.envelope.put_i64(high_watermark);
        self.envelope.put_i64(fetched.as_ref().map_or(-1, |fetched| fetched.stable_offset.0));
        if self.version >= START_OFFSET_SINCE {
            self.envelope.put_i64(fetched.as_ref().map_or(-1, |fetched| fetched.start_offset.0));
        }
        let aborted = fetched.as_ref().filter(|_| is_read_committed).map(|fetched| &fetched.aborted);
        self.length(aborted.map(Vec::len));
        for span in aborted.into_iter().flatten() {
            self.envelope.put_i64(span.producer.0);
            self.envelope.put_i64(span.first_offset.0);
            self.no_tags();
        }
        if self.version >= PREFERRED_REPLICA_SINCE {
            self.envelope.put_i32(if let Some(Detour::Nearby(node)) = detour { node.0 } else { -1 });
        }
        let records = fetched.as_mut().map(|fetched| std::mem::take(&mut fetched.records)).unwrap_or_default();
        self.length(Some(records.size_bytes()));
        self.records.extend(records.pieces.into_iter().map(|piece| (self.envelope.len(), piece)));
        match (detour, hint) {
            (Some(Detour::Diverges(epoch, end_offset)), _) if self.version >= FLEXIBLE_SINCE => {
                // One tagged field, with tag 0 and 13 bytes, the last of which counts its own tags.
                self.envelope.put_slice(&[1, 0, 13]);
                self.envelope.put_i32(epoch.0);
                self.envelope.put_i64(end_offset.0);
                self.no_tags();
            }
            (_, Some((leader, epoch))) => {
                // Likewise, with tag 1 and 9 bytes.
                self.envelope.put_slice(&[1, 1, 9]);
                self.envelope.put_i32(NodeId::to_wire(leader));
                self.envelope.put_i32(epoch.0);
                self.no_tags();
            }
            _ => self.no_tags(),
        }
    }

    /// The response's own tagged fields: where the leaders are that it has named.
    fn endpoints(&mut self, endpoints: Vec<(&Broker, &Endpoint)>) {
        if endpoints.is_empty() {
            return self.no_tags();
        }
        let mut field = Self { version: self.version, envelope: BytesMut::new(), records: Vec::new() };
        field.length(Some(endpoints.len()));
        for (broker, endpoint) in endpoints {
            field.envelope.put_i32(broker.id.0);
            field.text(Some(&endpoint.host));
            field.envelope.put_i32(endpoint.port.into());
            field.text(broker.rack.as_deref());
            field.no_tags();
        }
        // One field, with tag 0.
        self.envelope.put_slice(&[1, 0]);
        self.varint(field.envelope.len());
        self.envelope.put_slice(&field.envelope);
    }

    /// A string of a flexible version.
    fn text(&mut self, text: Option<&str>) {
        self.length(text.map(str::len));
        self.envelope.put_slice(text.unwrap_or_default().as_bytes());
    }

    /// The length of a list or of bytes, where `None` is null.
    fn length(&mut self, length: Option<usize>) {
        if self.version < FLEXIBLE_SINCE {
            return self.envelope.put_i32(length.map_or(-1, |length| length as i32));
        }
        self.varint(length.map_or(0, |length| length + 1));
    }

    fn varint(&mut self, value: usize) {
        varint::write_unsigned(&mut self.envelope, value as u64);
    }

    fn no_tags(&mut self) {
        if self.version >= FLEXIBLE_SINCE {
            self.envelope.put_u8(0);
        }
    }
}

#[cfg(test)]
mod tests {
    use bytes::Bytes;
    use kafka_protocol::messages::fetch_response::{
        AbortedTransaction, EpochEndOffset, FetchableTopicResponse, PartitionData,
    };
    use kafka_protocol::messages::{FetchResponse, TopicName};
    use uuid::Uuid;

    use super::super::{TOPIC_IDS_SINCE, VERSIONS};
    use super::*;
    use crate::config::BrokerConfig;
    use crate::log::Records;
    use crate::protocol::encode_response;
    use crate::replica::outcomes::Span;
    use crate::types::Offset;
    use crate::types::ProducerId;

    type Case = (Result<Fetched, ResponseError>, PartitionData);

    /// Records in pieces of these sizes, as we hold them and as the crate does.
    fn found(sizes: &[usize], is_read_committed: bool) -> (Fetched, PartitionData) {
        let pieces: Vec<_> = sizes.iter().zip(1u8..).map(|(size, byte)| vec![byte; *size]).collect();
        let theirs = PartitionData::default()
            .with_high_watermark(900)
            .with_last_stable_offset(800)
            .with_log_start_offset(7)
            .with_aborted_transactions(
                is_read_committed
                    .then(|| vec![AbortedTransaction::default().with_producer_id(5.into()).with_first_offset(60)]),
            )
            .with_records(Some(pieces.concat().into()));
        let mut records = Records::default();
        records.pieces.extend(pieces.into_iter().map(|piece| Piece::Memory(piece.into())));
        let (high_watermark, start_offset) = (Offset(900), Offset(7));
        let aborted = vec![Span { producer: ProducerId(5), first_offset: Offset(60), marker_offset: Offset(70) }];
        (
            Fetched {
                records,
                max_bytes: 0,
                aborted,
                stable_offset: Offset(800),
                high_watermark,
                start_offset,
                detour: None,
            },
            theirs,
        )
    }

    fn refused(error: ResponseError, code: i16) -> Case {
        let theirs = PartitionData::default().with_error_code(code).with_high_watermark(-1);
        (Err(error), theirs.with_aborted_transactions(None).with_records(Some(Bytes::new())))
    }

    fn cases(version: i16, is_read_committed: bool) -> Vec<Case> {
        // The sizes lie on both sides of where a varint grows.
        let sizes: [&[usize]; 6] = [&[], &[126], &[127], &[16_382], &[16_000, 383], &[1, 2, 3]];
        let mut served: Vec<_> = sizes.iter().map(|sizes| found(sizes, is_read_committed)).collect();
        if version >= 12 {
            let (ours, theirs) = found(&[], is_read_committed);
            served.push((
                Fetched { detour: Some(Detour::Diverges(LeaderEpoch(3), Offset(40))), ..ours },
                theirs.with_diverging_epoch(EpochEndOffset::default().with_epoch(3).with_end_offset(40)),
            ));
        }
        if version >= 11 {
            let (ours, theirs) = found(&[], is_read_committed);
            let ours = Fetched { detour: Some(Detour::Nearby(NodeId(2))), ..ours };
            served.push((ours, theirs.with_preferred_read_replica(2.into())));
        }
        let failed = [
            refused(ResponseError::OffsetOutOfRange, 1),
            refused(ResponseError::KafkaStorageError, if version >= 6 { 56 } else { 6 }),
        ];
        served.into_iter().map(|(ours, theirs)| (Ok(ours), theirs)).chain(failed).collect()
    }

    fn assert_same_bytes(ours: Reply, theirs: &FetchResponse) {
        let (version, mut expected) = (ours.version, BytesMut::new());
        encode_response(&mut expected, ours.correlation_id, version, theirs).unwrap();
        let (envelope, records) = futures_lite::future::block_on(ours.encode(
            &View::default(),
            &BrokerConfig::default().listeners[0],
            Kind::new(1, false),
        ));
        let mut frame = envelope.to_vec();
        for (position, piece) in records.into_iter().rev() {
            let Piece::Memory(bytes) = piece else { panic!("no case has a file") };
            frame.splice(position..position, bytes);
        }
        assert!(frame == expected, "the bytes differ at version {version}");
    }

    #[test]
    fn partitions_are_encoded_as_the_protocol_crate_does_at_every_version() {
        for (version, is_read_committed) in VERSIONS.flat_map(|version| [(version, false), (version, true)]) {
            let session_id = if version >= 7 { 55 } else { 0 };
            let mut ours = Reply { session_id, ..Reply::new(11, version, is_read_committed) };
            let mut theirs = FetchResponse::default().with_session_id(session_id);
            for name in ["a".to_owned(), "b".repeat(249), "a".to_owned()] {
                let (id, topic) = (Uuid::from_u128(name.len() as u128), FetchableTopicResponse::default());
                let (key, mut topic) = match version {
                    TOPIC_IDS_SINCE.. => (TopicKey::Id(id), topic.with_topic_id(id)),
                    _ => (TopicKey::new(false, &name, id), topic.with_topic(TopicName(name.into()))),
                };
                for ((result, data), index) in cases(version, is_read_committed).into_iter().zip(0..) {
                    ours.partitions.push(((key.clone(), index), result));
                    topic.partitions.push(data.with_partition_index(index));
                }
                theirs.responses.push(topic);
            }
            assert_same_bytes(ours, &theirs);
        }
    }

    #[test]
    fn an_empty_reply_and_a_session_error_are_encoded_as_the_protocol_crate_does() {
        for version in VERSIONS {
            assert_same_bytes(Reply::new(11, version, false), &FetchResponse::default());
            if version >= 7 {
                let ours =
                    Reply { error: Some(ResponseError::FetchSessionIdNotFound), ..Reply::new(11, version, false) };
                assert_same_bytes(ours, &FetchResponse::default().with_error_code(70));
            }
        }
    }
}
