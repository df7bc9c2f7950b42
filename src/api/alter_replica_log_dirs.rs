//! AlterReplicaLogDirs: starts to move this broker's replicas between its log folders.

use std::ops::RangeInclusive;
use std::path::Path;

use indexmap::IndexMap;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::alter_replica_log_dirs_response::{
    AlterReplicaLogDirPartitionResult, AlterReplicaLogDirTopicResult,
};
use kafka_protocol::messages::{AlterReplicaLogDirsRequest, AlterReplicaLogDirsResponse, TopicName};

use super::Context;
use crate::metadata::check_topic_name;
use crate::security::{Operation, Resource};
use crate::shard::{Owner, Partition};

pub const VERSIONS: RangeInclusive<i16> = 1..=2;

pub async fn handle(context: &Context, request: AlterReplicaLogDirsRequest) -> AlterReplicaLogDirsResponse {
    let authorized = context.authorize(Operation::Alter, Resource::Cluster);
    // Of two folders for one partition the last counts, as on Apache.
    let mut asked = IndexMap::<&TopicName, IndexMap<i32, Result<usize, ResponseError>>>::new();
    for folder in &request.dirs {
        let disk = authorized.and_then(|()| find_disk(context, Path::new(folder.path.as_str())));
        for topic in &folder.topics {
            asked.entry(&topic.name).or_default().extend(topic.partitions.iter().map(|index| (*index, disk)));
        }
    }
    let each =
        asked.iter().flat_map(|(name, partitions)| partitions.iter().map(move |(index, disk)| (name, index, disk)));
    let questions =
        each.map(|(name, index, disk)| disk.and_then(|disk| Ok((owner(context, name, *index, disk)?, disk))));
    let mut results = context.shard.ask_owners(questions, Partition::start_move).await.into_iter();

    let mut response = AlterReplicaLogDirsResponse::default();
    for (name, partitions) in &asked {
        let answer = |(index, result): (&i32, Result<(), ResponseError>)| {
            let error_code = match result {
                Ok(()) => 0,
                Err(ResponseError::NotLeaderOrFollower) => ResponseError::ReplicaNotAvailable.code(),
                Err(error) => error.code(),
            };
            AlterReplicaLogDirPartitionResult::default().with_partition_index(*index).with_error_code(error_code)
        };
        let topic = AlterReplicaLogDirTopicResult::default().with_topic_name((*name).clone());
        response.results.push(topic.with_partitions(partitions.keys().zip(&mut results).map(answer).collect()));
    }
    response
}

/// The index of the folder that has this path, as DescribeLogDirs gives it or as `log.dirs` does.
fn find_disk(context: &Context, path: &Path) -> Result<usize, ResponseError> {
    let disks = context.shard.node.storage.disks();
    let mut folders = disks.iter().map(|disk| &disk.folder).zip(&context.config().log_dirs);
    match folders.position(|(folder, written)| path.is_absolute() && (folder.path == path || written == path)) {
        None => Err(ResponseError::LogDirNotFound),
        Some(index) if disks[index].folder.is_offline() => Err(ResponseError::KafkaStorageError),
        Some(index) => Ok(index),
    }
}

/// A replica that this broker does not have yet will be created in that folder, though the answer is an error.
fn owner(context: &Context, name: &str, index: i32, disk: usize) -> Result<Owner, ResponseError> {
    let owner = context.shard.view().by_name(name).and_then(|placed| placed.owner(index));
    if owner.is_err() && check_topic_name(name).is_ok() {
        context.shard.node.placement().prefer(name, index, disk);
    }
    owner
}
