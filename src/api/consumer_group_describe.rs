//! ConsumerGroupDescribe: the epochs, members and assignments of consumer groups.

use std::ops::RangeInclusive;

use kafka_protocol::messages::consumer_group_describe_response::DescribedGroup;
use kafka_protocol::messages::{ConsumerGroupDescribeRequest, ConsumerGroupDescribeResponse};

use super::Context;
use super::coordinators::{GROUP_OPERATIONS, ask_each};
use crate::group::Request;

pub const VERSIONS: RangeInclusive<i16> = 0..=1;

pub async fn handle(context: &Context, request: ConsumerGroupDescribeRequest) -> ConsumerGroupDescribeResponse {
    let asked = request.group_ids.into_iter().map(|id| (id.clone(), Request::DescribeConsumers(id.0)));
    let groups = ask_each::<_, DescribedGroup>(context, asked).await.into_iter().map(|(id, described)| {
        match described {
            Ok(group) if request.include_authorized_operations => group.with_authorized_operations(GROUP_OPERATIONS),
            Ok(group) => group,
            Err(error) => DescribedGroup::default().with_error_code(error.code()).with_error_message(error.wire_message()),
        }
        .with_group_id(id)
    });
    ConsumerGroupDescribeResponse::default().with_groups(groups.collect())
}
