//! OffsetDelete: deletes a group's offsets for topics that its members do not read.

use std::ops::RangeInclusive;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::offset_delete_response::{OffsetDeleteResponsePartition, OffsetDeleteResponseTopic};
use kafka_protocol::messages::{OffsetDeleteRequest, OffsetDeleteResponse};

use super::{Context, coordinators};
use crate::group::Request;
use crate::security::{Operation, Resource};

pub const VERSIONS: RangeInclusive<i16> = 0..=0;

pub async fn handle(context: &Context, request: OffsetDeleteRequest) -> OffsetDeleteResponse {
    if let Err(error) = context.authorize(Operation::Delete, Resource::Group(&request.group_id)) {
        return OffsetDeleteResponse::default().with_error_code(error.code());
    }
    let image = context.image();
    let topics = request
        .topics
        .into_iter()
        .map(|topic| (context.authorize(Operation::Read, Resource::Topic(&topic.name)), topic));
    let topics: Vec<_> = topics.collect();
    let allowed = topics.iter().filter(|(authorized, _)| authorized.is_ok());
    let allowed = allowed
        .map(|(_, topic)| (topic.name.0.clone(), topic.partitions.iter().map(|one| one.partition_index).collect()));
    let deletion = Request::DeleteOffsets { group: request.group_id.0, topics: allowed.collect() };
    let mut spared = match coordinators::ask::<Vec<bool>>(context, deletion).await {
        Ok(spared) => spared.into_iter(),
        Err(error) => return OffsetDeleteResponse::default().with_error_code(error.code()),
    };
    let topics = topics.into_iter().map(|(authorized, asked)| {
        let (topic, is_spared) = (image.topic(&asked.name), authorized.map(|()| spared.next() == Some(true)));
        let partitions = asked.partitions.iter().map(|one| {
            let code = match (is_spared, topic.and_then(|topic| topic.partition(one.partition_index))) {
                (Err(denied), _) => denied.code(),
                (_, None) => ResponseError::UnknownTopicOrPartition.code(),
                (Ok(true), _) => ResponseError::GroupSubscribedToTopic.code(),
                (Ok(false), _) => 0,
            };
            OffsetDeleteResponsePartition::default().with_partition_index(one.partition_index).with_error_code(code)
        });
        OffsetDeleteResponseTopic::default().with_partitions(partitions.collect()).with_name(asked.name)
    });
    OffsetDeleteResponse::default().with_topics(topics.collect())
}
