//! The requests: one file each, with its versions beside the handler.

mod access;
mod acls;
mod add_offsets_to_txn;
mod add_partitions_to_txn;
mod admin;
mod admission;
mod alter;
mod alter_client_quotas;
mod alter_configs;
mod alter_partition_reassignments;
mod alter_replica_log_dirs;
mod alter_user_scram_credentials;
mod api_versions;
mod commands;
mod commits;
mod consumer_group_describe;
mod consumer_group_heartbeat;
mod context;
mod coordinators;
mod create_acls;
mod create_partitions;
mod create_topics;
mod delete_acls;
mod delete_groups;
mod delete_records;
mod delete_topics;
mod describe_acls;
mod describe_client_quotas;
mod describe_cluster;
mod describe_configs;
mod describe_groups;
mod describe_log_dirs;
mod describe_producers;
mod describe_quorum;
mod describe_topic_partitions;
mod describe_transactions;
mod describe_user_scram_credentials;
mod elect_leaders;
mod end_txn;
mod error_codes;
mod examine;
mod fetch;
mod find_coordinator;
mod heartbeat;
mod hints;
mod incremental_alter_configs;
mod init_producer_id;
mod join_group;
mod leave_group;
mod list_config_resources;
mod list_groups;
mod list_offsets;
mod list_partition_reassignments;
mod list_transactions;
mod loggers;
mod metadata;
mod offset_commit;
mod offset_delete;
mod offset_fetch;
mod offset_for_leader_epoch;
mod output;
pub mod produce;
mod reach;
mod rights;
mod sasl_authenticate;
mod sasl_handshake;
mod sync_group;
mod transactions;
mod txn_offset_commit;
mod unregister_broker;
mod update_features;
mod write_txn_markers;

use std::cell::Cell;
use std::ops::RangeInclusive;
use std::pin::pin;

use bytes::Bytes;
use kafka_protocol::messages::{self, ApiVersionsRequest, FetchRequest, ProduceRequest};
use kafka_protocol::protocol::Request as Message;

pub use access::{Access, Named};
pub use api_versions::versions_before_login;
pub use context::Context;
pub use fetch::FetchSessions;
pub use output::Output;

use self::admission::Admission;
use self::error_codes::ErrorCodes;
use crate::metrics::{self, Kind};
pub use crate::protocol::request_name;
use crate::protocol::{self, EncodeError, Malformed, RequestHead};
use crate::runtime::Permit;
use crate::shard::Memory;

/// A request up to this size is copied out of the block that it was read into.
const DETACHED_MAX_BYTES: usize = 64 << 10;

/// Why a request gets no answer, and its connection is closed.
#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error("its request is malformed: {0}")]
    Malformed(#[from] Malformed),
    #[error("it sent version {version} of {}, which this listener does not serve", request_name(*.api_key))]
    NotServed { api_key: i16, version: i16 },
    #[error("a produce with acks=0 failed, and closing is the only way to say so: {0}")]
    UnacknowledgedFailure(String),
    #[error("its reply of {size_bytes} bytes does not fit: unread replies fill their part of ringway.memory.bytes")]
    NoRoom { size_bytes: usize },
    #[error(transparent)]
    Unencodable(#[from] EncodeError),
}

/// How a request's answer tells a client of its delay. These have no field for that, and draw none.
macro_rules! throttle_of {
    (DescribeQuorumRequest) => {
        None
    };
    (SaslAuthenticateRequest) => {
        None
    };
    (SaslHandshakeRequest) => {
        None
    };
    (WriteTxnMarkersRequest) => {
        None
    };
    ($request:ident) => {
        Some(|response: &mut <messages::$request as Message>::Response, delay_ms| response.throttle_time_ms = delay_ms)
    };
}

/// Declares the table of all requests that are served, and the dispatch of the plain ones.
macro_rules! requests {
    ($($module:ident: $request:ident,)*) => {
        const SERVED: &[(i16, RangeInclusive<i16>)] = &[
            (ProduceRequest::KEY, produce::VERSIONS),
            (FetchRequest::KEY, fetch::VERSIONS),
            $((messages::$request::KEY, $module::VERSIONS),)*
        ];

        async fn dispatch(context: &Context, request: Request, output: &mut Output) -> Result<(), Refusal> {
            match request.head.api_key {
                // Boxed, or every connection's task would be as large as the largest handler.
                $(messages::$request::KEY => {
                    Box::pin(run(context, request, output, $module::handle, throttle_of!($request))).await
                })*
                api_key => Err(Refusal::NotServed { api_key, version: request.head.version }),
            }
        }
    };
}

requests! {
    add_offsets_to_txn: AddOffsetsToTxnRequest,
    add_partitions_to_txn: AddPartitionsToTxnRequest,
    alter_client_quotas: AlterClientQuotasRequest,
    alter_configs: AlterConfigsRequest,
    alter_partition_reassignments: AlterPartitionReassignmentsRequest,
    alter_replica_log_dirs: AlterReplicaLogDirsRequest,
    alter_user_scram_credentials: AlterUserScramCredentialsRequest,
    api_versions: ApiVersionsRequest,
    consumer_group_describe: ConsumerGroupDescribeRequest,
    consumer_group_heartbeat: ConsumerGroupHeartbeatRequest,
    create_acls: CreateAclsRequest,
    create_partitions: CreatePartitionsRequest,
    create_topics: CreateTopicsRequest,
    delete_acls: DeleteAclsRequest,
    delete_groups: DeleteGroupsRequest,
    delete_records: DeleteRecordsRequest,
    delete_topics: DeleteTopicsRequest,
    describe_acls: DescribeAclsRequest,
    describe_client_quotas: DescribeClientQuotasRequest,
    describe_cluster: DescribeClusterRequest,
    describe_configs: DescribeConfigsRequest,
    describe_groups: DescribeGroupsRequest,
    describe_log_dirs: DescribeLogDirsRequest,
    describe_producers: DescribeProducersRequest,
    describe_quorum: DescribeQuorumRequest,
    describe_topic_partitions: DescribeTopicPartitionsRequest,
    describe_transactions: DescribeTransactionsRequest,
    describe_user_scram_credentials: DescribeUserScramCredentialsRequest,
    elect_leaders: ElectLeadersRequest,
    end_txn: EndTxnRequest,
    find_coordinator: FindCoordinatorRequest,
    heartbeat: HeartbeatRequest,
    incremental_alter_configs: IncrementalAlterConfigsRequest,
    init_producer_id: InitProducerIdRequest,
    join_group: JoinGroupRequest,
    leave_group: LeaveGroupRequest,
    list_config_resources: ListConfigResourcesRequest,
    list_groups: ListGroupsRequest,
    list_offsets: ListOffsetsRequest,
    list_partition_reassignments: ListPartitionReassignmentsRequest,
    list_transactions: ListTransactionsRequest,
    metadata: MetadataRequest,
    offset_commit: OffsetCommitRequest,
    offset_delete: OffsetDeleteRequest,
    offset_fetch: OffsetFetchRequest,
    offset_for_leader_epoch: OffsetForLeaderEpochRequest,
    sasl_authenticate: SaslAuthenticateRequest,
    sasl_handshake: SaslHandshakeRequest,
    sync_group: SyncGroupRequest,
    txn_offset_commit: TxnOffsetCommitRequest,
    unregister_broker: UnregisterBrokerRequest,
    update_features: UpdateFeaturesRequest,
    write_txn_markers: WriteTxnMarkersRequest,
}

fn is_served(head: &RequestHead) -> bool {
    SERVED.iter().any(|(key, versions)| *key == head.api_key && versions.contains(&head.version))
}

/// Whether the request goes to [`produce::start`] rather than to [`answer`].
pub fn is_produce(head: &RequestHead) -> bool {
    head.api_key == ProduceRequest::KEY && is_served(head)
}

/// Any request but a produce, not yet decoded.
pub struct Request {
    head: RequestHead,
    frame: Bytes,
}

impl Request {
    /// A request may stay parked for minutes, and must not keep its neighbours' memory meanwhile.
    pub fn detach(mut head: RequestHead, frame: Bytes) -> Self {
        head.client_id = head.client_id.map(|id| id.to_string().into());
        Self { head, frame: detached(frame) }
    }
}

/// A frame that no longer shares a block with others.
pub fn detached(frame: Bytes) -> Bytes {
    if frame.len() <= DETACHED_MAX_BYTES { Bytes::copy_from_slice(&frame) } else { frame }
}

/// Handles `request`, and appends its reply to `output`. A peer's fetch stops waiting once `is_hurried` is set.
pub async fn answer(
    context: &Context,
    request: Request,
    sessions: &mut FetchSessions,
    is_hurried: &Cell<bool>,
    output: &mut Output,
) -> Result<(), Refusal> {
    let RequestHead { api_key, version, correlation_id, .. } = request.head;
    if !is_served(&request.head) {
        return match api_key {
            protocol::EXAMINE_KEY => Box::pin(examine::answer(context, request, output)).await,
            ApiVersionsRequest::KEY => output.respond(correlation_id, 0, &api_versions::unsupported_version()),
            _ => Err(Refusal::NotServed { api_key, version }),
        };
    }
    match api_key {
        FetchRequest::KEY => Box::pin(fetch::answer(context, request, sessions, is_hurried, output)).await,
        _ => dispatch(context, request, output).await,
    }
}

async fn run<R: Message<Response: ErrorCodes>>(
    context: &Context,
    Request { head, frame }: Request,
    output: &mut Output,
    handle: impl AsyncFnOnce(&Context, R) -> R::Response,
    throttle: Option<fn(&mut R::Response, i32)>,
) -> Result<(), Refusal> {
    let (request, elements) = decode(&context.shard.node.memory, frame, head.version, context.is_peer).await?;
    let admission = Admission::of(head.api_key);
    let mut response = admission.run(context, elements, pin!(handle(context, request))).await;
    admission.check_reply(context, &response)?;
    if let Some(throttle) = throttle {
        context.charge_time();
        throttle(&mut response, context.delay_ms.get() as i32);
    }
    metrics::count_errors(Kind::new(head.api_key, false), |visit| response.visit_error_codes(visit));
    output.respond(head.correlation_id, head.version, &response)
}

/// Decodes a request once there is memory for its elements, and for their answers.
async fn decode<R: Message>(
    memory: &Memory,
    frame: Bytes,
    version: i16,
    is_peer: bool,
) -> Result<(R, Option<Permit>), Refusal> {
    let guarded = protocol::guard::<R>(frame, version, memory.elements_max())?;
    let permit = memory.reserve_elements(guarded.elements(), is_peer).await;
    Ok((guarded.decode()?, permit))
}
