//! Measures what one partition takes from one producer, and gives to one consumer, on a scratch topic.
//!
//! - It speaks only the Kafka protocol, and shapes its requests as a Java client on its defaults does.
//! - The load ends by itself, and the topic is deleted after a failure or an interruption too.

use std::collections::VecDeque;
use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use bytes::Bytes;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::create_topics_request::{CreatableTopic, CreatableTopicConfig};
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::{
    CreateTopicsRequest, DeleteTopicsRequest, FetchRequest, ProduceRequest, ProduceResponse, TopicName,
};

use super::units::{Rate, Size};
use crate::client::{self, Connection, Dialer, Node, Security};
use crate::record::{self, BatchBuilder, Codec};
use crate::runtime;

const CLIENT_ID: &str = "ringway-size";
const TOPIC_PREFIX: &str = "ringway-size-";
const TIMEOUT_MS: i32 = 30_000;
const TIMEOUT: Duration = Duration::from_millis(TIMEOUT_MS as u64);
const RETRY_PAUSE: Duration = Duration::from_millis(20);
/// The Java client's `max.in.flight.requests.per.connection` and `max.partition.fetch.bytes`.
const IN_FLIGHT_MAX: usize = 5;
const FETCH_MAX_BYTES: i32 = 1 << 20;
/// The most that a record's own framing adds to its value.
const RECORD_OVERHEAD_BYTES: usize = 16;
/// The versions that name topics. Later ones use ids.
const PRODUCE_VERSIONS: RangeInclusive<i16> = 3..=12;
const FETCH_VERSIONS: RangeInclusive<i16> = 4..=12;
/// These override a cluster's defaults, which might refuse records without keys or delete them at once. The hour
/// frees the space if this process is killed.
const TOPIC_SETTINGS: [(&str, &str); 3] =
    [("cleanup.policy", "delete"), ("retention.ms", "3600000"), ("retention.bytes", "-1")];

pub struct Load {
    pub record_bytes: usize,
    pub batch_bytes: usize,
    /// `None` takes the cluster's default.
    pub replication_factor: Option<i16>,
    /// The producer stops at whichever of these comes first.
    pub time_max: Duration,
    pub size_max: Size,
}

/// Sizes and rates count the records' values.
pub struct Measured {
    pub leader: Node,
    pub replicas: usize,
    pub size: Size,
    pub producer: Rate,
    pub consumer: Rate,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{}", .0.iter().map(|error| format!("{error}\n  try: {}", error.hint())).collect::<Vec<_>>().join("\n"))]
    Unreachable(Vec<client::Error>),
    #[error("{request} was refused: {kind}{}", message.as_ref().map_or_else(String::new, |text| format!(": {text:?}")))]
    Refused { request: &'static str, kind: ResponseError, message: Option<String> },
    #[error(
        "the authorization step failed: {0} was refused\n  try: --command-config FILE for a user with Create, Write, \
         Read and Delete on the topics with the prefix {TOPIC_PREFIX}"
    )]
    Denied(&'static str),
    #[error("{0}")]
    Wrong(String),
    #[error("interrupted")]
    Interrupted,
}

impl From<client::Error> for Error {
    fn from(error: client::Error) -> Self {
        Self::Unreachable(vec![error])
    }
}

/// A topic of one partition, with a name that no other has.
pub struct Scratch<'a> {
    bootstrap: &'a str,
    dialer: Dialer,
    pub name: String,
    is_interrupted: &'a AtomicBool,
}

impl<'a> Scratch<'a> {
    pub fn create(
        bootstrap: &'a str,
        security: Security,
        load: &Load,
        is_interrupted: &'a AtomicBool,
    ) -> Result<Self, Error> {
        let dialer = Dialer { client_id: CLIENT_ID, timeout: TIMEOUT, security };
        let scratch =
            Self { bootstrap, dialer, name: format!("{TOPIC_PREFIX}{:016x}", fastrand::u64(..)), is_interrupted };
        let setting = |(key, value): (&'static str, &'static str)| {
            CreatableTopicConfig::default().with_name(key.into()).with_value(Some(value.into()))
        };
        let topic = CreatableTopic::default()
            .with_name(scratch.topic())
            .with_num_partitions(1)
            .with_replication_factor(load.replication_factor.unwrap_or(-1))
            .with_configs(TOPIC_SETTINGS.map(setting).into());
        let request = CreateTopicsRequest::default().with_topics(vec![topic]).with_timeout_ms(TIMEOUT_MS);
        let reply = scratch.connect()?.call(&request)?;
        let created = only(&reply.topics)?;
        check("CreateTopics", created.error_code, created.error_message.as_deref())?;
        Ok(scratch)
    }

    /// Uses a new connection, because the one that measured may be broken.
    pub fn delete(&self) -> Result<(), Error> {
        let request = DeleteTopicsRequest::default().with_topic_names(vec![self.topic()]).with_timeout_ms(TIMEOUT_MS);
        let reply = self.connect()?.call_within(1..=5, &request)?;
        let deleted = only(&reply.responses)?;
        check("DeleteTopics", deleted.error_code, deleted.error_message.as_deref())
    }

    pub fn measure(&self, load: &Load) -> Result<Measured, Error> {
        let (batch, batch_records) = random_batch(load);
        let data = PartitionProduceData::default().with_records(Some(batch));
        let topic = TopicProduceData::default().with_name(self.topic()).with_partition_data(vec![data]);
        let request = ProduceRequest::default().with_acks(-1).with_timeout_ms(TIMEOUT_MS).with_topic_data(vec![topic]);
        let (mut connection, leader, replicas, first_offset) = self.first_write(&request)?;

        let value_bytes = batch_records * load.record_bytes as u64;
        let started = Instant::now();
        let batches = self.produce(&mut connection, &request, load.time_max, load.size_max.0 / value_bytes)?;
        let size = Size(batches * value_bytes);
        let producer = Rate::of(size, started.elapsed());

        let start = first_offset.saturating_add_unsigned(batch_records);
        let started = Instant::now();
        self.consume(&mut connection, start, start.saturating_add_unsigned(batches * batch_records))?;
        Ok(Measured { leader, replicas, size, producer, consumer: Rate::of(size, started.elapsed()) })
    }

    /// Retries until the leader takes a batch, so that its election and the making of its files are not timed.
    fn first_write(&self, request: &ProduceRequest) -> Result<(Connection, Node, usize, i64), Error> {
        let (mut seed, started) = (self.connect()?, Instant::now());
        let mut attempt = || {
            let metadata = seed.metadata(Some(&[&self.name]))?;
            let topic = only(&metadata.topics)?;
            check("Metadata", topic.error_code, None)?;
            let partition = only(&topic.partitions)?;
            let leader = metadata.brokers.iter().find(|broker| broker.node_id == partition.leader_id).map(Node::from);
            let no_leader =
                Error::Refused { request: "Metadata", kind: ResponseError::LeaderNotAvailable, message: None };
            let leader = leader.ok_or(no_leader)?;
            let mut connection = self.dialer.open(&leader.address)?;
            let offset = acknowledged(&connection.call_within(PRODUCE_VERSIONS, request)?)?;
            Ok((connection, leader, partition.replica_nodes.len(), offset))
        };
        loop {
            self.check_interruption()?;
            match attempt() {
                Err(Error::Refused { kind, .. }) if kind.is_retriable() && started.elapsed() < TIMEOUT => {
                    std::thread::sleep(RETRY_PAUSE);
                }
                outcome => return outcome,
            }
        }
    }

    /// Gives the number of batches that were acknowledged, which is at least one.
    fn produce(
        &self,
        leader: &mut Connection,
        request: &ProduceRequest,
        time: Duration,
        most: u64,
    ) -> Result<u64, Error> {
        let (started, mut in_flight, mut sent) = (Instant::now(), VecDeque::new(), 0);
        loop {
            self.check_interruption()?;
            let in_flight_max = if leader.is_renewal_due() { 1 } else { IN_FLIGHT_MAX };
            while in_flight.len() < in_flight_max && (sent == 0 || sent < most && started.elapsed() < time) {
                in_flight.push_back(leader.send(PRODUCE_VERSIONS, request)?);
                sent += 1;
            }
            let Some(oldest) = in_flight.pop_front() else { return Ok(sent) };
            acknowledged(&leader.receive(oldest)?)?;
        }
    }

    /// Fetches one reply at a time and verifies its checksums, as a consumer does.
    fn consume(&self, leader: &mut Connection, mut offset: i64, end: i64) -> Result<(), Error> {
        while offset < end {
            self.check_interruption()?;
            let wanted = FetchPartition::default().with_fetch_offset(offset).with_partition_max_bytes(FETCH_MAX_BYTES);
            let topic = FetchTopic::default().with_topic(self.topic()).with_partitions(vec![wanted]);
            let request = FetchRequest::default().with_topics(vec![topic]).with_min_bytes(1);
            let reply = leader.call_within(FETCH_VERSIONS, &request.with_max_wait_ms(TIMEOUT_MS / 2))?;
            check("Fetch", reply.error_code, None)?;
            let fetched = only(&only(&reply.responses)?.partitions)?;
            check("Fetch", fetched.error_code, None)?;
            let asked = offset;
            for batch in record::batches(fetched.records.as_deref().unwrap_or_default()) {
                let header = batch.and_then(|batch| record::verify_stored(batch.bytes));
                offset =
                    header.map_err(|error| Error::Wrong(format!("a fetched batch is bad: {error}")))?.next_offset().0;
            }
            if offset <= asked {
                return Err(Error::Wrong(format!("offset {asked} was acknowledged, but a fetch does not bring it")));
            }
        }
        Ok(())
    }

    fn connect(&self) -> Result<Connection, Error> {
        Ok(self.dialer.bootstrap(self.bootstrap).map_err(Error::Unreachable)?.connection)
    }

    fn topic(&self) -> TopicName {
        TopicName(self.name.clone().into())
    }

    fn check_interruption(&self) -> Result<(), Error> {
        if self.is_interrupted.load(Ordering::Relaxed) { Err(Error::Interrupted) } else { Ok(()) }
    }
}

/// A batch that does not compress, and the number of its records.
fn random_batch(load: &Load) -> (Bytes, u64) {
    let (mut builder, mut value) = (BatchBuilder::new(Codec::None), vec![0; load.record_bytes]);
    let timestamp = runtime::now().wall_ms;
    loop {
        value.fill_with(|| fastrand::u8(..));
        builder.push(timestamp, None, Some(&value), &[]);
        if builder.uncompressed_size_bytes() + value.len() + RECORD_OVERHEAD_BYTES > load.batch_bytes {
            let records = builder.record_count() as u64;
            return (builder.finish(), records);
        }
    }
}

fn acknowledged(reply: &ProduceResponse) -> Result<i64, Error> {
    let answer = only(&only(&reply.responses)?.partition_responses)?;
    check("Produce", answer.error_code, answer.error_message.as_deref()).map(|()| answer.base_offset)
}

fn only<T>(answers: &[T]) -> Result<&T, Error> {
    match answers {
        [answer] => Ok(answer),
        _ => Err(Error::Wrong(format!("the broker gave {} answers to one question", answers.len()))),
    }
}

fn check(request: &'static str, error_code: i16, message: Option<&str>) -> Result<(), Error> {
    let refusal = |kind| match kind {
        ResponseError::TopicAuthorizationFailed | ResponseError::ClusterAuthorizationFailed => {
            Err(Error::Denied(request))
        }
        _ => Err(Error::Refused { request, kind, message: message.map(str::to_owned) }),
    };
    ResponseError::try_from_code(error_code).map_or(Ok(()), refusal)
}
