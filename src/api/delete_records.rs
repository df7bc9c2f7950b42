//! DeleteRecords: moves the start of partitions forward. The answer waits until no crash can undo that.

use std::ops::RangeInclusive;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::delete_records_response::{DeleteRecordsPartitionResult, DeleteRecordsTopicResult};
use kafka_protocol::messages::{DeleteRecordsRequest, DeleteRecordsResponse};

use super::Context;
use crate::types::Offset;

pub const VERSIONS: RangeInclusive<i16> = 0..=2;
const UP_TO_THE_END: i64 = -1;

pub async fn handle(context: &Context, request: DeleteRecordsRequest) -> DeleteRecordsResponse {
    let view = &context.shard.view();
    let questions = request.topics.iter().flat_map(|topic| {
        topic.partitions.iter().map(move |asked| {
            let placed = view.by_name(&topic.name)?;
            let owner = placed.owner(asked.partition_index)?;
            if placed.topic.is_internal {
                return Err(ResponseError::InvalidTopicException);
            }
            Ok((owner, (asked.offset != UP_TO_THE_END).then_some(Offset(asked.offset))))
        })
    });
    let starts = context.shard.ask_owners(questions, |partition, offset| async move {
        Ok((partition.delete_records(offset)?, partition.folder().clone()))
    });
    let starts = starts.await;
    context.shard.checkpoint().await;

    let mut starts = starts.into_iter().map(|start| {
        let (offset, folder) = start?;
        if folder.is_offline() { Err(ResponseError::KafkaStorageError) } else { Ok(offset) }
    });
    let topics = request.topics.iter().map(|topic| {
        let partitions = topic.partitions.iter().zip(&mut starts).map(|(asked, start)| {
            DeleteRecordsPartitionResult::default()
                .with_partition_index(asked.partition_index)
                .with_low_watermark(Offset::to_wire(start.ok()))
                .with_error_code(start.err().map_or(0, |error| error.code()))
        });
        DeleteRecordsTopicResult::default().with_name(topic.name.clone()).with_partitions(partitions.collect())
    });
    DeleteRecordsResponse::default().with_topics(topics.collect())
}
