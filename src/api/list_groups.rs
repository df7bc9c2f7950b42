//! ListGroups: the groups of all of this node's coordinators.

use std::ops::RangeInclusive;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::list_groups_response::ListedGroup;
use kafka_protocol::messages::{ListGroupsRequest, ListGroupsResponse};

use super::{Context, coordinators};
use crate::group::{OFFSETS_TOPIC, Request};
use crate::runtime;
use crate::security::{Operation, Resource};

pub const VERSIONS: RangeInclusive<i16> = 0..=5;

pub async fn handle(context: &Context, request: ListGroupsRequest) -> ListGroupsResponse {
    let mut response = ListGroupsResponse::default();
    let Ok(offsets) = context.shard.view().by_name(OFFSETS_TOPIC).cloned() else { return response };
    let sees_all = context.may(Operation::Describe, Resource::Cluster);
    let is_visible =
        |group: &ListedGroup| sees_all || context.may(Operation::Describe, Resource::Group(&group.group_id));
    // One at a time, so that only one copy of the filters exists however many coordinators there are.
    for owner in (0..offsets.topic.partitions.len() as i32).filter_map(|index| offsets.owner(index).ok()) {
        match coordinators::ask_owner::<Vec<ListedGroup>>(context, owner, Request::List(request.clone())).await {
            Ok(groups) => response.groups.extend(groups.into_iter().filter(is_visible)),
            Err(error) if error.kind == ResponseError::NotCoordinator => {}
            Err(error) => return ListGroupsResponse::default().with_error_code(error.code()),
        }
        runtime::yield_if_needed().await;
    }
    response
}
