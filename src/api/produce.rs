//! Produce: checks each batch on the connection's shard, and hands it to the shard that owns its partition.

use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::produce_response::{
    BatchIndexAndErrorMessage, NodeEndpoint, PartitionProduceResponse, TopicProduceResponse,
};
use kafka_protocol::messages::{BrokerId, ProduceRequest, ProduceResponse, TopicName};
use kafka_protocol::protocol::StrBytes;
use smallvec::SmallVec;
use uuid::Uuid;

use super::error_codes::ErrorCodes;
use super::{Access, Named, Output, Refusal, admin, decode, hints};
use crate::config::Listener;
use crate::doctor::Batches;
use crate::metadata::Topic;
use crate::metrics::{self, Kind, Meter};
use crate::protocol::{ApiError, RequestHead};
use crate::record::{BatchError, BatchHeader, CheckedBatch, RECORD_ERRORS_MAX};
use crate::runtime::{self, Permit};
use crate::security::Principal;
use crate::security::{Operation, Resource};
use crate::shard::{Acks, Append, ByShard, Outcomes, Shard};
use crate::transaction::{Claim, Producer, Protocol};
use crate::types::{NodeId, Offset};

pub const VERSIONS: RangeInclusive<i16> = 3..=13;
const STORAGE_ERROR_SINCE: i16 = 4;
const HINTS_SINCE: i16 = 10;
const ABORTABLE_SINCE: i16 = 11;
const ADDS_PARTITIONS_SINCE: i16 = 12;
const TOPIC_IDS_SINCE: i16 = 13;
const ACKS_ALL: i16 = -1;

/// Where a partition's answer goes: the index of its topic in the response, and its own.
type Place = (usize, usize);

/// A produce whose batches are with their owners.
pub struct PendingProduce {
    correlation_id: i32,
    version: i16,
    acks: i16,
    timeout_ms: i32,
    response: ProduceResponse,
    owners: SmallVec<[Outcomes<Place>; 2]>,
    permit: Option<Permit>,
    meter: Meter,
    /// Those that passed their checks.
    pub batches: Batches,
}

/// Sends off every batch of a request. It waits for memory, never for a write.
pub async fn start(
    shard: &'static Shard,
    head: RequestHead,
    frame: Bytes,
    read_at_us: u64,
    principal: &Principal,
    peer: SocketAddr,
) -> Result<PendingProduce, Refusal> {
    let RequestHead { version, correlation_id, .. } = head;
    let memory = &shard.node.memory;
    let in_frame = frame.as_ptr_range();
    let rewritten_bytes = |batch: &CheckedBatch| (!in_frame.contains(&batch.bytes.as_ptr())).then(|| batch.bytes.len());
    let (request, permit) = decode::<ProduceRequest>(memory, frame, version, false).await?;
    let meter = Meter::begin(Kind::PRODUCE, version, read_at_us);

    let ProduceRequest { acks, timeout_ms, transactional_id, topic_data, .. } = request;
    let access = Access::new(shard, principal, peer.ip());
    let may_transact = transactional_id.as_ref().map_or(Ok(()), |id| authorize_transaction(access, id, &topic_data));
    let rules = Rules { version, acks, transactional_id: transactional_id.map(|id| id.0) };
    let response = ProduceResponse::default().with_responses(Vec::with_capacity(topic_data.len()));
    let mut pending = PendingProduce {
        correlation_id,
        version,
        acks,
        timeout_ms,
        response,
        owners: SmallVec::new(),
        permit,
        meter,
        batches: Batches::default(),
    };
    let mut appends = ByShard::default();
    // A limit for each batch would let many tiny bad batches draw a reply far larger than the request.
    let mut blames_left = RECORD_ERRORS_MAX;
    let mut has_refusals = false;
    let view = shard.view();
    for topic in topic_data.into_iter().filter(|topic| !topic.partition_data.is_empty()) {
        let placed = may_transact
            .and_then(|()| access.topic(&view, Operation::Write, named(version, &topic.name, topic.topic_id)));
        let mut answers = Vec::with_capacity(topic.partition_data.len());
        if let Ok(placed) = placed {
            metrics::count_topic(placed.topic.id, |traffic| traffic.produces += topic.partition_data.len() as u64);
        }
        for PartitionProduceData { index, records, .. } in topic.partition_data {
            let place = (pending.response.responses.len(), answers.len());
            let mut answer = PartitionProduceResponse::default().with_index(index).with_base_offset(-1);
            let check = || -> Result<_, BatchError> {
                let placed = placed.map_err(ApiError::from)?;
                Ok((placed.owner(index).map_err(ApiError::from)?, rules.check(shard, &placed.topic, records.clone())?))
            };
            let mut checked = check();
            if let Some(size_bytes) = checked.as_ref().ok().and_then(|(_, batch)| rewritten_bytes(batch)) {
                let mut permit = memory.replies.try_reserve(size_bytes);
                if permit.is_none() {
                    // It can be far larger than what was sent, so it is made again once there is room. Those
                    // before it go first, because the memory to wait for may be theirs.
                    drop(checked);
                    pending.send(shard, std::mem::take(&mut appends));
                    permit.insert(memory.replies.reserve(size_bytes).await).resize(size_bytes);
                    checked = check();
                }
                if let (Ok((_, batch)), Some(permit)) = (&mut checked, permit) {
                    batch.bytes = Permit::attach(permit, std::mem::take(&mut batch.bytes));
                }
            }
            if let Ok((_, batch)) = &checked {
                let (records, size_bytes) =
                    (batch.header.record_count().unsigned_abs().into(), batch.bytes.len() as u64);
                pending.batches.add(&Batches { count: 1, records, size_bytes });
            }
            match checked {
                Ok((owner, batch)) => appends.push(
                    owner.shard,
                    (place, Append { partition: owner.partition, claim: rules.claim(&batch), batch }),
                ),
                Err(mut error) => {
                    has_refusals = true;
                    error.record_errors.truncate(blames_left);
                    blames_left -= error.record_errors.len();
                    refuse(&mut answer, error);
                }
            }
            answers.push(answer);
            runtime::yield_if_needed().await;
        }
        // The name is a slice of the request, which must not keep its memory while the produce waits for replicas.
        let may_wait = acks == ACKS_ALL && placed.is_ok_and(|placed| placed.topic.partitions[0].replicas.len() > 1);
        let name = if may_wait { TopicName(admin::text(&topic.name)) } else { topic.name };
        let answered = TopicProduceResponse::default().with_name(name).with_topic_id(topic.topic_id);
        pending.response.responses.push(answered.with_partition_responses(answers));
    }
    pending.send(shard, appends);
    // Only these can have a large reply.
    if has_refusals || pending.permit.is_some() {
        memory.room_for_reply().await;
    }
    Ok(pending)
}

fn named(version: i16, name: &str, id: Uuid) -> Named<'_> {
    Named::new(version >= TOPIC_IDS_SINCE, name, id)
}

/// One transactional batch without the right to its id fails the whole request.
fn authorize_transaction(access: Access<'_>, id: &str, topics: &[TopicProduceData]) -> Result<(), ResponseError> {
    let mut batches = topics.iter().flat_map(|topic| &topic.partition_data).filter_map(|data| data.records.as_ref());
    if batches.any(|batch| BatchHeader::parse(batch).is_ok_and(|header| header.is_transactional())) {
        access.authorize(Operation::Write, Resource::TransactionalId(id))?;
    }
    Ok(())
}

struct Rules {
    version: i16,
    acks: i16,
    transactional_id: Option<StrBytes>,
}

impl Rules {
    fn check(&self, shard: &Shard, topic: &Topic, records: Option<Bytes>) -> Result<CheckedBatch, BatchError> {
        let refusal = |kind, message: String| Err(ApiError::new(kind, message).into());
        if !(-1..=1).contains(&self.acks) {
            return refusal(ResponseError::InvalidRequiredAcks, format!("acks is {}, not 0, 1 or -1.", self.acks));
        }
        if topic.is_internal {
            let message = format!("Only the broker writes to the internal topic {}.", topic.name);
            return refusal(ResponseError::InvalidTopicException, message);
        }
        let batch = shard.checker().check(records, &topic.config, self.version, runtime::wall_ms())?;
        if batch.header.is_transactional() && self.transactional_id.is_none() {
            let message = "The batch is transactional, but the request has no transactional id.";
            return refusal(ResponseError::TransactionalIdAuthorizationFailed, message.into());
        }
        if batch.header.is_transactional() && batch.header.producer_id().is_none() {
            return refusal(ResponseError::InvalidRecord, "The batch is transactional, but has no producer id.".into());
        }
        Ok(batch)
    }

    fn claim(&self, CheckedBatch { header, .. }: &CheckedBatch) -> Option<Box<Claim>> {
        let id = self.transactional_id.as_ref().filter(|_| header.is_transactional())?.clone();
        let producer = Producer { id: header.producer_id()?, epoch: header.producer_epoch() };
        Some(Box::new(Claim { id, producer, protocol: Protocol::of(self.version, ADDS_PARTITIONS_SINCE) }))
    }
}

/// Turns what a log or a transaction's coordinator said into an error that a producer of this version acts on.
fn for_client(error: ApiError, version: i16) -> ApiError {
    use ResponseError::*;
    let not_added = "The partition was not added to the transaction.";
    match error.kind {
        KafkaStorageError if version < STORAGE_ERROR_SINCE => ApiError { kind: NotLeaderOrFollower, ..error },
        ProducerFenced => InvalidProducerEpoch.into(),
        TransactionAbortable if version < ABORTABLE_SINCE => ApiError::new(InvalidTxnState, not_added),
        TransactionAbortable => ApiError::new(TransactionAbortable, not_added),
        ConcurrentTransactions if version >= ADDS_PARTITIONS_SINCE => error,
        // Every client retries after this one, and without fetching metadata first.
        ConcurrentTransactions
        | NetworkException
        | CoordinatorLoadInProgress
        | CoordinatorNotAvailable
        | NotCoordinator => {
            let message = format!("The transaction's coordinator cannot vouch for the partition yet: {}", error.kind);
            ApiError::new(NotEnoughReplicas, message)
        }
        _ => error,
    }
}

fn refuse(answer: &mut PartitionProduceResponse, BatchError { error, record_errors }: BatchError) {
    answer.error_code = error.code();
    answer.error_message = error.wire_message();
    let blame = |(index, message): (i32, String)| {
        BatchIndexAndErrorMessage::default()
            .with_batch_index(index)
            .with_batch_index_error_message(Some(message.into()))
    };
    answer.record_errors = record_errors.into_iter().map(blame).collect();
}

impl PendingProduce {
    fn send(&mut self, shard: &'static Shard, appends: ByShard<(Place, Append)>) {
        let timeout_ms = self.timeout_ms.try_into().unwrap_or(0);
        let acks = if self.acks == ACKS_ALL { Acks::All { timeout_ms } } else { Acks::Leader };
        self.owners.extend(
            appends.into_iter().map(|(owner, appends)| shard.append_on(owner, acks, appends, self.meter.trace())),
        );
    }

    /// Whether the client waits for an answer.
    pub fn is_answered(&self) -> bool {
        self.acks != 0
    }

    /// Has the answer say that the client is over its quota.
    pub fn throttle(&mut self, delay_ms: u64) {
        self.response.throttle_time_ms = delay_ms as i32;
    }

    /// Ready once every batch is acknowledged or refused.
    pub fn poll_written(&mut self, context: &mut Context<'_>) -> Poll<()> {
        while let Some(owner) = self.owners.last_mut() {
            for ((topic, partition), outcome) in ready!(Pin::new(owner).poll(context)).expect("owners answer") {
                let answer = &mut self.response.responses[topic].partition_responses[partition];
                answer.log_start_offset = Offset::to_wire(outcome.start_offset);
                match outcome.appended {
                    Ok(appended) => {
                        answer.base_offset = appended.base_offset.0;
                        answer.log_append_time_ms = appended.log_append_time.unwrap_or(-1);
                    }
                    Err(error) => refuse(answer, for_client(error, self.version).into()),
                }
            }
            self.owners.pop();
        }
        Poll::Ready(())
    }

    fn name_leaders(&mut self, shard: &Shard, listener: &Listener) {
        let mut leaders = Vec::new();
        for topic in &mut self.response.responses {
            let is_misdirected = |code| code == ResponseError::NotLeaderOrFollower.code();
            for answer in topic.partition_responses.iter_mut().filter(|answer| is_misdirected(answer.error_code)) {
                let view = shard.view();
                let placed = named(self.version, &topic.name, topic.topic_id).find(&view);
                if let Some((leader, epoch)) = placed.ok().and_then(|placed| hints::leader_of(placed, answer.index)) {
                    answer.current_leader.leader_id = BrokerId(NodeId::to_wire(leader));
                    answer.current_leader.leader_epoch = epoch.0;
                    leaders.extend(leader);
                }
            }
        }
        if !leaders.is_empty() {
            let view = shard.view();
            let endpoints = hints::endpoints(&view.image, listener, leaders).map(|(broker, endpoint)| {
                NodeEndpoint::default()
                    .with_node_id(BrokerId(broker.id.0))
                    .with_host(admin::text(&endpoint.host))
                    .with_port(endpoint.port.into())
                    .with_rack(broker.rack.as_deref().map(admin::text))
            });
            self.response.node_endpoints = endpoints.collect();
        }
    }

    fn count_errors(&self, shard: &Shard) {
        metrics::count_errors(Kind::PRODUCE, |visit| self.response.visit_error_codes(visit));
        for topic in &self.response.responses {
            let failed = topic.partition_responses.iter().filter(|answer| answer.error_code != 0).count() as u64;
            if failed > 0 {
                let view = shard.view();
                let placed = named(self.version, &topic.name, topic.topic_id).find(&view);
                if let Ok(placed) = placed {
                    metrics::count_topic(placed.topic.id, |traffic| traffic.failed_produces += failed);
                }
            }
        }
    }

    /// Appends the reply to `output`, if there is to be one.
    pub fn answer(mut self, shard: &Shard, listener: &Listener, output: &mut Output) -> Result<Meter, Refusal> {
        self.count_errors(shard);
        if self.acks != 0 {
            if self.version >= HINTS_SINCE {
                self.name_leaders(shard, listener);
            }
            return output.respond(self.correlation_id, self.version, &self.response).map(|()| self.meter);
        }
        let mut answers = self.response.responses.iter().flat_map(|topic| &topic.partition_responses);
        let failure = answers.find_map(|answer| Some((ResponseError::try_from_code(answer.error_code)?, answer)));
        failure.map_or(Ok(self.meter), |(kind, answer)| {
            let cause = answer.error_message.as_ref().map_or_else(|| kind.to_string(), ToString::to_string);
            Err(Refusal::UnacknowledgedFailure(cause))
        })
    }
}
