//! OffsetCommit: stores a group's positions. The reply comes once they are committed in the offsets topic.

use std::ops::RangeInclusive;

use kafka_protocol::messages::offset_commit_response::{OffsetCommitResponsePartition, OffsetCommitResponseTopic};
use kafka_protocol::messages::{OffsetCommitRequest, OffsetCommitResponse};

use super::commits::{Accepted, is_for_coordinator};
use super::{Context, Named, coordinators};
use crate::group::{Commit, Request};
use crate::security::{Operation, Resource};

pub const VERSIONS: RangeInclusive<i16> = 2..=9;

pub async fn handle(context: &Context, request: OffsetCommitRequest) -> OffsetCommitResponse {
    let view = context.shard.view();
    let authorized = context.authorize(Operation::Read, Resource::Group(&request.group_id));
    let (mut accepted, mut topics) = (Accepted::new(context), Vec::with_capacity(request.topics.len()));
    for asked in request.topics {
        let topic =
            authorized.and_then(|()| context.access().topic(&view, Operation::Read, Named::ByName(&asked.name)));
        let partitions = asked.partitions.into_iter().map(|one| {
            let (partition, position) = (one.partition_index, (one.committed_offset, one.committed_leader_epoch));
            let code = accepted.offer(topic, (&asked.name.0, partition), position, one.committed_metadata);
            OffsetCommitResponsePartition::default().with_partition_index(partition).with_error_code(code)
        });
        topics.push(OffsetCommitResponseTopic::default().with_partitions(partitions.collect()).with_name(asked.name));
    }

    drop(view);
    if !topics.iter().flat_map(|topic| &topic.partitions).any(|one| is_for_coordinator(one.error_code)) {
        return OffsetCommitResponse::default().with_topics(topics);
    }
    let commit = Commit {
        group: request.group_id.0,
        member: request.member_id,
        instance: request.group_instance_id,
        generation: request.generation_id_or_member_epoch,
        retention_ms: Some(request.retention_time_ms).filter(|retention_ms| *retention_ms != -1),
        transaction: None,
        offsets: accepted.offsets,
    };
    if let Err(error) = coordinators::ask::<()>(context, Request::Commit(commit)).await {
        let partitions = topics.iter_mut().flat_map(|topic| &mut topic.partitions);
        partitions.filter(|one| is_for_coordinator(one.error_code)).for_each(|one| one.error_code = error.code());
    }
    OffsetCommitResponse::default().with_topics(topics)
}
