//! ListPartitionReassignments, which `kafka-topics --describe` sends. With one node, no partition is ever moving.

use std::ops::RangeInclusive;

use kafka_protocol::messages::{ListPartitionReassignmentsRequest, ListPartitionReassignmentsResponse};

use super::Context;

pub const VERSIONS: RangeInclusive<i16> = 0..=0;

pub async fn handle(_: &Context, _: ListPartitionReassignmentsRequest) -> ListPartitionReassignmentsResponse {
    ListPartitionReassignmentsResponse::default().with_error_message(None)
}
