//! OffsetCommit: stores a group's positions. The reply comes once they are committed in the offsets topic.

use std::ops::RangeInclusive;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::offset_commit_response::{OffsetCommitResponsePartition, OffsetCommitResponseTopic};
use kafka_protocol::messages::{OffsetCommitRequest, OffsetCommitResponse};

use super::{Context, coordinators};
use crate::group::{Commit, NewOffset, Request};

pub const VERSIONS: RangeInclusive<i16> = 2..=9;

pub async fn handle(context: &Context, request: OffsetCommitRequest) -> OffsetCommitResponse {
    let (image, metadata_max_bytes) = (context.image(), context.config().groups.offset_metadata_max_bytes);
    let unknown = ResponseError::UnknownTopicOrPartition.code();
    let (mut offsets, mut topics) = (Vec::new(), Vec::with_capacity(request.topics.len()));
    for asked in request.topics {
        let topic = image.topic(&asked.name);
        let partitions = asked.partitions.into_iter().map(|one| {
            let (partition, metadata) = (one.partition_index, one.committed_metadata.unwrap_or_default());
            let code = match topic.filter(|topic| topic.partition(partition).is_some()) {
                None => unknown,
                Some(_) if is_longer(&metadata, metadata_max_bytes) => ResponseError::OffsetMetadataTooLarge.code(),
                Some(topic) => {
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
        partitions.filter(|one| one.error_code != unknown).for_each(|one| one.error_code = error.code());
    }
    OffsetCommitResponse::default().with_topics(topics)
}

/// Despite the setting's name, Apache counts Java's characters, of which there are never more than bytes.
pub(super) fn is_longer(metadata: &str, limit: usize) -> bool {
    metadata.len() > limit && metadata.encode_utf16().count() > limit
}
