//! DeleteGroups: deletes empty groups with their offsets.

use std::ops::RangeInclusive;

use kafka_protocol::messages::delete_groups_response::DeletableGroupResult;
use kafka_protocol::messages::{DeleteGroupsRequest, DeleteGroupsResponse};

use super::Context;
use super::coordinators::{ask_each, error_code};
use crate::group::Request;

pub const VERSIONS: RangeInclusive<i16> = 0..=2;

pub async fn handle(context: &Context, request: DeleteGroupsRequest) -> DeleteGroupsResponse {
    let asked = request.groups_names.into_iter().map(|id| (id.clone(), Request::Delete(id.0)));
    let outcomes = ask_each::<_, ()>(context, asked).await.into_iter();
    let results = outcomes
        .map(|(id, outcome)| DeletableGroupResult::default().with_group_id(id).with_error_code(error_code(&outcome)));
    DeleteGroupsResponse::default().with_results(results.collect())
}
