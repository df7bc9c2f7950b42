//! ElectLeaders: moves leadership to the preferred replicas, or gives it to a replica that is out of sync.

use std::ops::RangeInclusive;

use kafka_protocol::messages::elect_leaders_response::{PartitionResult, ReplicaElectionResult};
use kafka_protocol::messages::{ElectLeadersRequest, ElectLeadersResponse, TopicName};

use super::{Context, admin, commands};
use crate::controller::{ByTopic, Command};
use crate::protocol::ApiError;
use crate::security::{Operation, Resource};

pub const VERSIONS: RangeInclusive<i16> = 0..=2;

const PREFERRED: i8 = 0;
const UNCLEAN: i8 = 1;

pub async fn handle(context: &Context, request: ElectLeadersRequest) -> ElectLeadersResponse {
    let partitions: Option<ByTopic<()>> = request.topic_partitions.map(|topics| {
        topics
            .iter()
            .map(|it| (it.topic.to_string(), it.partitions.iter().map(|index| (*index, ())).collect()))
            .collect()
    });
    let asked = commands::indexes_of(partitions.as_ref().unwrap_or(&Vec::new()));
    let outcome = match (context.authorize(Operation::Alter, Resource::Cluster), request.election_type) {
        (Err(denied), _) => Err(denied.into()),
        (_, kind @ (PREFERRED | UNCLEAN)) => {
            let command = Command::ElectLeaders { is_unclean: kind == UNCLEAN, partitions };
            context.submit_within(command, request.timeout_ms).await
        }
        (_, other) => Err(admin::invalid_request(format!("There is no election of type {other}."))),
    };

    // Version 0 has no error code for the whole request.
    let error_code = if context.version > 0 { admin::error_fields(&outcome).0 } else { 0 };
    let describe = |(index, result): (i32, Result<(), ApiError>)| {
        let (error_code, error_message) = admin::error_fields(&result);
        PartitionResult::default()
            .with_partition_id(index)
            .with_error_code(error_code)
            .with_error_message(error_message)
    };
    let topics = commands::results_by_topic(outcome, asked).into_iter().map(|(name, results)| {
        let results = results.into_iter().map(describe).collect();
        ReplicaElectionResult::default().with_topic(TopicName(name.into())).with_partition_result(results)
    });
    ElectLeadersResponse::default().with_error_code(error_code).with_replica_election_results(topics.collect())
}
