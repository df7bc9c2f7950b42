//! CreatePartitions: gives topics more partitions.

use std::ops::RangeInclusive;

use kafka_protocol::messages::create_partitions_request::CreatePartitionsTopic;
use kafka_protocol::messages::create_partitions_response::CreatePartitionsTopicResult;
use kafka_protocol::messages::{CreatePartitionsRequest, CreatePartitionsResponse};

use super::{Context, admin, commands};
use crate::controller::{Command, Growth, REQUEST_PARTITIONS_MAX};
use crate::protocol::ApiError;
use crate::security::{Operation, Resource};

pub const VERSIONS: RangeInclusive<i16> = 0..=3;
const QUOTA_ERROR_SINCE: i16 = 3;

pub async fn handle(context: &Context, request: CreatePartitionsRequest) -> CreatePartitionsResponse {
    let validate_only = request.validate_only;
    let check = |topic: &CreatePartitionsTopic| {
        context.authorize(Operation::Alter, Resource::Topic(&topic.name))?;
        charge(context, topic).map(|()| growth(topic))
    };
    let topics = request.topics.iter().map(|topic| (&topic.name, check(topic)));
    let command = |topics| Command::CreatePartitions { topics, validate_only };

    let mut response = CreatePartitionsResponse::default();
    for (name, result) in commands::submit_topics(context, request.timeout_ms, topics, command).await {
        let (error_code, error_message) = admin::error_fields(&result);
        let answer = CreatePartitionsTopicResult::default().with_name(name.clone());
        response.results.push(answer.with_error_code(error_code).with_error_message(error_message));
        if let (Ok(topic), false) = (result, validate_only) {
            tracing::info!("grew topic {} to {} partitions", topic.name, topic.partition_count);
        }
    }
    response
}

/// A growth that is sure to be refused costs nothing.
fn charge(context: &Context, topic: &CreatePartitionsTopic) -> Result<(), ApiError> {
    let present = context.image().topic(&topic.name).map(|known| known.partitions.len());
    let added = present.and_then(|present| usize::try_from(topic.count).ok()?.checked_sub(present));
    context.charge_mutations(added.filter(|added| *added <= REQUEST_PARTITIONS_MAX).unwrap_or(0), QUOTA_ERROR_SINCE)
}

fn growth(topic: &CreatePartitionsTopic) -> Growth {
    let assignments = topic.assignments.as_ref();
    Growth {
        name: topic.name.to_string(),
        count: topic.count,
        assignments: assignments.map(|all| all.iter().map(|each| admin::node_ids(&each.broker_ids)).collect()),
    }
}
