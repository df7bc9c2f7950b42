//! DescribeLogDirs: the room in each log folder, and the size of each partition in it.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::sync::Arc;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::describe_log_dirs_response::{
    DescribeLogDirsPartition, DescribeLogDirsResult, DescribeLogDirsTopic,
};
use kafka_protocol::messages::{DescribeLogDirsRequest, DescribeLogDirsResponse, TopicName};

use super::Context;

pub const VERSIONS: RangeInclusive<i16> = 1..=4;

pub async fn handle(context: &Context, request: DescribeLogDirsRequest) -> DescribeLogDirsResponse {
    let view = context.shard.view();
    let asked: BTreeSet<(&str, i32)> = match &request.topics {
        Some(topics) => {
            topics.iter().flat_map(|topic| topic.partitions.iter().map(|index| (&**topic.topic, *index))).collect()
        }
        None => {
            let topics = view.image.topics();
            topics.flat_map(|topic| (0..topic.partitions.len() as i32).map(|index| (&*topic.name, index))).collect()
        }
    };
    let questions = asked.iter().map(|(name, index)| Ok((view.by_name(name)?.owner(*index)?, ())));
    let sizes = context
        .shard
        .ask_owners(questions, |partition, ()| async move { Ok((partition.folder().clone(), partition.size_bytes())) })
        .await;

    let mut results = Vec::new();
    for disk in context.shard.node.storage.disks() {
        let result = DescribeLogDirsResult::default().with_log_dir(disk.folder.path.display().to_string().into());
        let Some(space) = disk.space().await else {
            results.push(result.with_error_code(ResponseError::KafkaStorageError.code()));
            continue;
        };
        let mut topics = BTreeMap::<&str, Vec<_>>::new();
        for ((name, index), size) in asked.iter().zip(&sizes) {
            if let Some((_, size_bytes)) = size.as_ref().ok().filter(|(folder, _)| Arc::ptr_eq(folder, &disk.folder)) {
                let partition = DescribeLogDirsPartition::default().with_partition_index(*index);
                topics.entry(name).or_default().push(partition.with_partition_size(*size_bytes as i64));
            }
        }
        let topics = topics.into_iter().map(|(name, partitions)| {
            DescribeLogDirsTopic::default().with_name(TopicName(name.to_owned().into())).with_partitions(partitions)
        });
        let result = result.with_total_bytes(space.total as i64).with_usable_bytes(space.free as i64);
        results.push(result.with_topics(topics.collect()));
    }
    DescribeLogDirsResponse::default().with_results(results)
}
