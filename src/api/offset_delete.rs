//! OffsetDelete: deletes a group's offsets for topics that its members do not read.

use std::ops::RangeInclusive;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::offset_delete_response::{OffsetDeleteResponsePartition, OffsetDeleteResponseTopic};
use kafka_protocol::messages::{OffsetDeleteRequest, OffsetDeleteResponse};

use super::{Context, coordinators};
use crate::group::Request;

pub const VERSIONS: RangeInclusive<i16> = 0..=0;

pub async fn handle(context: &Context, request: OffsetDeleteRequest) -> OffsetDeleteResponse {
    let image = context.image();
    let topics = request.topics.iter();
    let topics = topics.map(|topic| (topic.name.0.clone(), topic.partitions.iter().map(|one| one.partition_index).collect()));
    let deletion = Request::DeleteOffsets { group: request.group_id.0, topics: topics.collect() };
    let spared: Vec<bool> = match coordinators::ask(context, deletion).await {
        Ok(spared) => spared,
        Err(error) => return OffsetDeleteResponse::default().with_error_code(error.code()),
    };
    let topics = request.topics.into_iter().zip(spared).map(|(asked, is_spared)| {
        let topic = image.topic(&asked.name);
        let partitions = asked.partitions.iter().map(|one| {
            let code = match topic.and_then(|topic| topic.partition(one.partition_index)) {
                None => ResponseError::UnknownTopicOrPartition.code(),
                Some(_) if is_spared => ResponseError::GroupSubscribedToTopic.code(),
                Some(_) => 0,
            };
            OffsetDeleteResponsePartition::default().with_partition_index(one.partition_index).with_error_code(code)
        });
        OffsetDeleteResponseTopic::default().with_partitions(partitions.collect()).with_name(asked.name)
    });
    OffsetDeleteResponse::default().with_topics(topics.collect())
}
