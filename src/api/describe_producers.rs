//! DescribeProducers: what partitions remember of their producers, and where their open transactions start.

use std::collections::HashSet;
use std::ops::RangeInclusive;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::describe_producers_response::{PartitionResponse, TopicResponse};
use kafka_protocol::messages::{DescribeProducersRequest, DescribeProducersResponse};

use super::{Context, Named};
use crate::metadata::check_topic_name;
use crate::security::Operation;

pub const VERSIONS: RangeInclusive<i16> = 0..=0;

pub async fn handle(context: &Context, mut request: DescribeProducersRequest) -> DescribeProducersResponse {
    let (view, mut seen, mut topics) = (context.shard.view(), HashSet::new(), Vec::new());
    for asked in &mut request.topics {
        let placed = check_topic_name(&asked.name).map_err(|_| ResponseError::InvalidTopicException);
        let placed = placed.and_then(|()| context.access().topic(&view, Operation::Read, Named::ByName(&asked.name)));
        // A partition that comes again is left out, or four bytes of request could ask for megabytes again and again.
        asked.partition_indexes.retain(|index| placed.map_or(true, |placed| seen.insert((placed.topic.id, *index))));
        let owners = asked.partition_indexes.iter().map(|index| Ok((placed?.owner(*index)?, ())));
        let found =
            context.shard.ask_owners(owners, |partition, ()| async move { Ok(partition.log.producers().describe()) });
        let partitions = found.await.into_iter().zip(&asked.partition_indexes).map(|(found, index)| {
            let response = PartitionResponse::default().with_partition_index(*index).with_error_message(None);
            match found {
                Ok(producers) => response.with_active_producers(producers),
                Err(error) => response.with_error_code(error.code()),
            }
        });
        topics.push(TopicResponse::default().with_name(asked.name.clone()).with_partitions(partitions.collect()));
    }
    DescribeProducersResponse::default().with_topics(topics)
}
