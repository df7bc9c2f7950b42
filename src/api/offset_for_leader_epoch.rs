//! OffsetForLeaderEpoch: where a leader epoch ends, so that a client can tell whether the log was cut.

use std::ops::RangeInclusive;

use kafka_protocol::messages::offset_for_leader_epoch_response::{EpochEndOffset, OffsetForLeaderTopicResult};
use kafka_protocol::messages::{OffsetForLeaderEpochRequest, OffsetForLeaderEpochResponse};

use super::{Context, Named};
use crate::security::{Operation, Resource};
use crate::types::LeaderEpoch;

pub const VERSIONS: RangeInclusive<i16> = 2..=4;

pub async fn handle(context: &Context, request: OffsetForLeaderEpochRequest) -> OffsetForLeaderEpochResponse {
    let view = &context.shard.view();
    let is_broker = context.may(Operation::ClusterAction, Resource::Cluster);
    let questions = request.topics.iter().flat_map(|topic| {
        let name = Named::ByName(&topic.topic);
        let placed = if is_broker { name.find(view) } else { context.access().topic(view, Operation::Describe, name) };
        topic.partitions.iter().map(move |asked| {
            let epochs = [asked.current_leader_epoch, asked.leader_epoch].map(LeaderEpoch::from_wire);
            Ok((placed?.owner(asked.partition)?, epochs))
        })
    });
    let ends = context.shard.ask_owners(questions, |partition, [current, asked]| async move {
        partition.check_leader(current)?;
        Ok(asked.and_then(|epoch| partition.end_of_epoch(epoch)))
    });

    let mut ends = ends.await.into_iter();
    let topics = request.topics.iter().map(|topic| {
        let partitions = topic.partitions.iter().zip(&mut ends).map(|(asked, end)| {
            let answer = EpochEndOffset::default().with_partition(asked.partition);
            match end {
                Ok(Some((epoch, offset))) => answer.with_leader_epoch(epoch.0).with_end_offset(offset.0),
                Ok(None) => answer,
                Err(error) => answer.with_error_code(error.code()),
            }
        });
        OffsetForLeaderTopicResult::default().with_topic(topic.topic.clone()).with_partitions(partitions.collect())
    });
    OffsetForLeaderEpochResponse::default().with_topics(topics.collect())
}
