//! DeleteRecords: moves the start of partitions forward. The answer waits until no crash of the leader can undo
//! that, and until every replica that is up has followed.

use std::ops::RangeInclusive;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::delete_records_response::{DeleteRecordsPartitionResult, DeleteRecordsTopicResult};
use kafka_protocol::messages::{DeleteRecordsRequest, DeleteRecordsResponse};

use super::{Context, Named};
use crate::runtime;
use crate::security::Operation;
use crate::types::Offset;

pub const VERSIONS: RangeInclusive<i16> = 0..=2;
const UP_TO_THE_END: i64 = -1;

pub async fn handle(context: &Context, request: DeleteRecordsRequest) -> DeleteRecordsResponse {
    let view = &context.shard.view();
    let questions = request.topics.iter().flat_map(|topic| {
        let placed = context.access().topic(view, Operation::Delete, Named::ByName(&topic.name));
        topic.partitions.iter().map(move |asked| {
            let placed = placed?;
            let owner = placed.owner(asked.partition_index)?;
            if placed.topic.is_internal {
                return Err(ResponseError::InvalidTopicException);
            }
            Ok((owner, (owner, (asked.offset != UP_TO_THE_END).then_some(Offset(asked.offset)))))
        })
    });
    let deadline_ms = runtime::now().monotonic_ms + u64::try_from(request.timeout_ms).unwrap_or(0);
    let moves = context.shard.ask_owners(questions, |partition, (owner, offset)| async move {
        Ok((owner, partition.delete_records(offset)?))
    });
    let moves = moves.await;
    // A client that was refused must not cost a sync.
    if moves.iter().any(Result::is_ok) {
        context.shard.checkpoint().await;
    }

    let waits = moves.into_iter().map(|moved| moved.map(|(owner, needed)| (owner, (needed, deadline_ms))));
    let starts = context.shard.ask_owners(waits, |partition, (needed, deadline_ms)| async move {
        partition.low_watermark_from(needed, deadline_ms).await
    });
    let mut starts = starts.await.into_iter();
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
