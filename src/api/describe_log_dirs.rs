//! DescribeLogDirs: the room in each log folder, and the size of each partition in it, or on its way there.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::rc::Rc;
use std::time::Duration;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::describe_log_dirs_response::{
    DescribeLogDirsPartition, DescribeLogDirsResult, DescribeLogDirsTopic,
};
use kafka_protocol::messages::{DescribeLogDirsRequest, DescribeLogDirsResponse, TopicName};

use super::Context;
use crate::log::Progress;
use crate::runtime;
use crate::security::{Operation, Resource};
use crate::shard::Partition;

pub const VERSIONS: RangeInclusive<i16> = 1..=4;

/// A disk that hangs must not keep this request's turn from the other listings.
const DISK_WAIT_MAX: Duration = Duration::from_secs(20);

pub async fn handle(context: &Context, request: DescribeLogDirsRequest) -> DescribeLogDirsResponse {
    if let Err(error) = context.authorize(Operation::Describe, Resource::Cluster) {
        return DescribeLogDirsResponse::default().with_error_code(error.code());
    }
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
    let look = |partition: Rc<Partition>, ()| async move {
        let log = &partition.log;
        Ok([
            Some(Progress { target: log.dir.disk(), size_bytes: log.size_bytes(), offset_lag: 0 }),
            log.move_progress(),
        ])
    };
    let replicas = context.shard.ask_owners(questions, look).await;

    let mut results = Vec::new();
    for disk in context.shard.node.storage.disks() {
        let result = DescribeLogDirsResult::default().with_log_dir(disk.folder.path.display().to_string().into());
        let Some(space) = runtime::timeout(DISK_WAIT_MAX, disk.space()).await.flatten() else {
            results.push(result.with_error_code(ResponseError::KafkaStorageError.code()));
            continue;
        };
        let mut topics = BTreeMap::<&str, Vec<_>>::new();
        for ((name, index), replica) in asked.iter().zip(&replicas) {
            for (copy, is_future) in replica.iter().flatten().zip([false, true]) {
                if let Some(copy) = copy.filter(|copy| std::ptr::eq(copy.target, disk)) {
                    let partition = DescribeLogDirsPartition::default()
                        .with_partition_index(*index)
                        .with_partition_size(copy.size_bytes as i64)
                        .with_offset_lag(copy.offset_lag);
                    topics.entry(name).or_default().push(partition.with_is_future_key(is_future));
                }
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
