//! ConsumerGroupDescribe: the epochs, members and assignments of consumer groups.

use std::ops::RangeInclusive;

use kafka_protocol::messages::consumer_group_describe_response::DescribedGroup;
use kafka_protocol::messages::{ConsumerGroupDescribeRequest, ConsumerGroupDescribeResponse};

use super::Context;
use super::admin::operations_if;
use super::coordinators::ask_each;
use crate::group::Request;
use crate::protocol::ApiError;
use crate::security::{Operation, Resource};

pub const VERSIONS: RangeInclusive<i16> = 0..=1;

pub async fn handle(context: &Context, request: ConsumerGroupDescribeRequest) -> ConsumerGroupDescribeResponse {
    let asked = request.group_ids.into_iter().map(|id| (id.clone(), Request::DescribeConsumers(id.0)));
    let groups = ask_each::<_, DescribedGroup>(context, asked).await.into_iter().map(|(id, described)| {
        match described.and_then(|group| check_topics(context, &group).map(|()| group)) {
            Ok(group) => group.with_authorized_operations(operations_if(
                context,
                request.include_authorized_operations,
                Resource::Group(&id),
            )),
            Err(error) => {
                DescribedGroup::default().with_error_code(error.code()).with_error_message(error.wire_message())
            }
        }
        .with_group_id(id)
    });
    ConsumerGroupDescribeResponse::default().with_groups(groups.collect())
}

/// One assigned topic that the client may not describe hides the whole group.
fn check_topics(context: &Context, group: &DescribedGroup) -> Result<(), ApiError> {
    let assignments = group.members.iter().flat_map(|member| [&member.assignment, &member.target_assignment]);
    let mut topics = assignments.flat_map(|assignment| &assignment.topic_partitions);
    let checked =
        topics.try_for_each(|topic| context.authorize(Operation::Describe, Resource::Topic(&topic.topic_name)));
    checked.map_err(|kind| ApiError::new(kind, "The group reads a topic that this client may not describe."))
}
