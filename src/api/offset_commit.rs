//! OffsetCommit: stores a group's positions. The reply comes once they are committed in the offsets topic.

use std::ops::RangeInclusive;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::offset_commit_response::{OffsetCommitResponsePartition, OffsetCommitResponseTopic};
use kafka_protocol::messages::{OffsetCommitRequest, OffsetCommitResponse};

use super::{Context, Named, coordinators};
use crate::group::{Commit, NewOffset, Request};
use crate::metadata::Topic;
use crate::security::{Operation, Resource};
use crate::shard::Placed;

pub const VERSIONS: RangeInclusive<i16> = 2..=9;

pub async fn handle(context: &Context, request: OffsetCommitRequest) -> OffsetCommitResponse {
    let (view, metadata_max_bytes) = (context.shard.view(), context.config().groups.offset_metadata_max_bytes);
    let authorized = context.authorize(Operation::Read, Resource::Group(&request.group_id));
    let (mut offsets, mut topics) = (Vec::new(), Vec::with_capacity(request.topics.len()));
    for asked in request.topics {
        let topic =
            authorized.and_then(|()| context.access().topic(&view, Operation::Read, Named::ByName(&asked.name)));
        let partitions = asked.partitions.into_iter().map(|one| {
            let (partition, metadata) = (one.partition_index, one.committed_metadata.unwrap_or_default());
            let code = match topic.and_then(|placed| with_partition(placed, partition)) {
                Err(error) => error.code(),
                Ok(_) if is_longer(&metadata, metadata_max_bytes) => ResponseError::OffsetMetadataTooLarge.code(),
                Ok(topic) => {
                    let (offset, leader_epoch) = (one.committed_offset, one.committed_leader_epoch);
                    let (topic, topic_id) = (asked.name.0.clone(), topic.id);
                    offsets.push(NewOffset { topic, topic_id, partition, offset, leader_epoch, metadata });
                    0
                }
            };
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
        offsets,
    };
    if let Err(error) = coordinators::ask::<()>(context, Request::Commit(commit)).await {
        let partitions = topics.iter_mut().flat_map(|topic| &mut topic.partitions);
        partitions.filter(|one| is_for_coordinator(one.error_code)).for_each(|one| one.error_code = error.code());
    }
    OffsetCommitResponse::default().with_topics(topics)
}

pub(super) fn with_partition(placed: &Placed, index: i32) -> Result<&Topic, ResponseError> {
    placed.topic.partition(index).map(|_| &*placed.topic).ok_or(ResponseError::UnknownTopicOrPartition)
}

/// Whether a partition with this code so far takes the coordinator's error, if there is one.
pub(super) fn is_for_coordinator(code: i16) -> bool {
    code == 0 || code == ResponseError::OffsetMetadataTooLarge.code()
}

/// Despite the setting's name, Apache counts Java's characters, of which there are never more than bytes.
pub(super) fn is_longer(metadata: &str, limit: usize) -> bool {
    metadata.len() > limit && metadata.encode_utf16().count() > limit
}
