//! TxnOffsetCommit: stores a group's positions as part of a transaction. They count once that commits.

use std::ops::RangeInclusive;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::txn_offset_commit_response::{
    TxnOffsetCommitResponsePartition, TxnOffsetCommitResponseTopic,
};
use kafka_protocol::messages::{TxnOffsetCommitRequest, TxnOffsetCommitResponse};

use super::commits::{Accepted, is_for_coordinator};
use super::{Context, Named, coordinators};
use crate::group::Commit;
use crate::security::{Operation, Resource};
use crate::transaction::{Claim, Producer, Protocol};

pub const VERSIONS: RangeInclusive<i16> = 0..=5;
const LOADING_SINCE: i16 = 2;
const ABORTABLE_SINCE: i16 = 4;
const ADDS_PARTITION_SINCE: i16 = 5;

pub async fn handle(context: &Context, request: TxnOffsetCommitRequest) -> TxnOffsetCommitResponse {
    let view = context.shard.view();
    let authorized = context
        .authorize(Operation::Write, Resource::TransactionalId(&request.transactional_id))
        .and_then(|()| context.authorize(Operation::Read, Resource::Group(&request.group_id)));
    let (mut accepted, mut topics) = (Accepted::new(context), Vec::with_capacity(request.topics.len()));
    for asked in request.topics {
        let topic =
            authorized.and_then(|()| context.access().topic(&view, Operation::Read, Named::ByName(&asked.name)));
        let partitions = asked.partitions.into_iter().map(|one| {
            let (partition, position) = (one.partition_index, (one.committed_offset, one.committed_leader_epoch));
            let code = accepted.offer(topic, (&asked.name.0, partition), position, one.committed_metadata);
            TxnOffsetCommitResponsePartition::default().with_partition_index(partition).with_error_code(code)
        });
        topics
            .push(TxnOffsetCommitResponseTopic::default().with_partitions(partitions.collect()).with_name(asked.name));
    }

    drop(view);
    if !topics.iter().flat_map(|topic| &topic.partitions).any(|one| is_for_coordinator(one.error_code)) {
        return TxnOffsetCommitResponse::default().with_topics(topics);
    }
    let producer = Producer::from_wire(request.producer_id.0, request.producer_epoch);
    let protocol = Protocol::of(context.version, ADDS_PARTITION_SINCE);
    let commit = Commit {
        group: request.group_id.0,
        member: request.member_id,
        instance: request.group_instance_id,
        generation: request.generation_id,
        retention_ms: None,
        transaction: Some((producer.id, producer.epoch)),
        offsets: accepted.offsets,
    };
    let claim = Claim { id: request.transactional_id.0, producer, protocol };
    let outcome = match commit.group.is_empty() {
        true => Err(ResponseError::InvalidGroupId.into()),
        false => coordinators::commit_in_transaction(context, claim, commit).await,
    };
    if let Err(error) = outcome {
        let code = for_client(error.kind, context.version).code();
        let partitions = topics.iter_mut().flat_map(|topic| &mut topic.partitions);
        partitions.filter(|one| is_for_coordinator(one.error_code)).for_each(|one| one.error_code = code);
    }
    TxnOffsetCommitResponse::default().with_topics(topics)
}

/// Turns what the transaction's coordinator said into an error that the client expects of the group's.
fn for_client(error: ResponseError, version: i16) -> ResponseError {
    use ResponseError::*;
    match error {
        ProducerFenced => InvalidProducerEpoch,
        TransactionAbortable if version < ABORTABLE_SINCE => InvalidTxnState,
        NetworkException | ConcurrentTransactions | CoordinatorLoadInProgress if version >= LOADING_SINCE => {
            CoordinatorLoadInProgress
        }
        NetworkException | ConcurrentTransactions | CoordinatorLoadInProgress | UnknownTopicOrPartition => {
            CoordinatorNotAvailable
        }
        NotLeaderOrFollower => NotCoordinator,
        other => other,
    }
}
