//! AlterPartitionReassignments: begins or cancels moves of partitions.

use std::ops::RangeInclusive;

use kafka_protocol::messages::alter_partition_reassignments_request::ReassignablePartition;
use kafka_protocol::messages::alter_partition_reassignments_response::{
    ReassignablePartitionResponse, ReassignableTopicResponse,
};
use kafka_protocol::messages::{AlterPartitionReassignmentsRequest, AlterPartitionReassignmentsResponse, TopicName};

use super::{Context, admin, commands};
use crate::controller::{ByTopic, Command, Move};
use crate::protocol::ApiError;

pub const VERSIONS: RangeInclusive<i16> = 0..=1;

pub async fn handle(
    context: &Context,
    request: AlterPartitionReassignmentsRequest,
) -> AlterPartitionReassignmentsResponse {
    let to_move = |it: &ReassignablePartition| (it.partition_index, it.replicas.as_deref().map(admin::node_ids));
    let moves: ByTopic<Move> =
        request.topics.iter().map(|it| (it.name.to_string(), it.partitions.iter().map(to_move).collect())).collect();
    let (asked, may_change_factor) = (commands::indexes_of(&moves), request.allow_replication_factor_change);
    let outcome = context.submit_within(Command::Reassign { moves, may_change_factor }, request.timeout_ms).await;

    let (error_code, error_message) = admin::error_fields(&outcome);
    let describe = |(index, result): (i32, Result<(), ApiError>)| {
        let (error_code, error_message) = admin::error_fields(&result);
        let answer = ReassignablePartitionResponse::default().with_partition_index(index);
        answer.with_error_code(error_code).with_error_message(error_message)
    };
    let topics = commands::results_by_topic(outcome, asked).into_iter().map(|(name, results)| {
        let results = results.into_iter().map(describe).collect();
        ReassignableTopicResponse::default().with_name(TopicName(name.into())).with_partitions(results)
    });
    AlterPartitionReassignmentsResponse::default()
        .with_allow_replication_factor_change(may_change_factor)
        .with_error_code(error_code)
        .with_error_message(error_message)
        .with_responses(topics.collect())
}
