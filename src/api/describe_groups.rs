//! DescribeGroups: the state and members of classic groups.

use std::ops::RangeInclusive;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::describe_groups_response::DescribedGroup;
use kafka_protocol::messages::{DescribeGroupsRequest, DescribeGroupsResponse};

use super::Context;
use super::admin::operations_if;
use super::coordinators::ask_each;
use crate::group::Request;
use crate::protocol::ApiError;
use crate::security::Resource;

pub const VERSIONS: RangeInclusive<i16> = 0..=6;
const REPORTS_MISSING_SINCE: i16 = 6;

pub async fn handle(context: &Context, request: DescribeGroupsRequest) -> DescribeGroupsResponse {
    let asked = request.groups.into_iter().map(|id| (id.clone(), Request::Describe(id.0)));
    let groups = ask_each(context, asked).await.into_iter().map(|(id, described)| {
        let mut group = described.unwrap_or_else(|error| refused(context.version, &error));
        let is_asked = request.include_authorized_operations && group.error_code == 0;
        group.authorized_operations = operations_if(context, is_asked, Resource::Group(&id));
        group.with_group_id(id)
    });
    DescribeGroupsResponse::default().with_groups(groups.collect())
}

fn refused(version: i16, error: &ApiError) -> DescribedGroup {
    let is_missing = error.kind == ResponseError::GroupIdNotFound;
    let group = DescribedGroup::default().with_group_state(if is_missing { "Dead" } else { "" }.into());
    match version {
        REPORTS_MISSING_SINCE.. => group.with_error_code(error.code()).with_error_message(error.wire_message()),
        _ if is_missing => group,
        _ => group.with_error_code(error.code()),
    }
}
