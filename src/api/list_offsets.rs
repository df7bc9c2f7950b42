//! ListOffsets: the start or end of a partition, or the first record from some time on.

use std::collections::HashMap;
use std::ops::RangeInclusive;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::list_offsets_response::{ListOffsetsPartitionResponse, ListOffsetsTopicResponse};
use kafka_protocol::messages::{ListOffsetsRequest, ListOffsetsResponse};

use super::Context;
use super::fetch::READ_COMMITTED;
use crate::log::Reader;
use crate::runtime;
use crate::security::{Operation, Resource};
use crate::shard::Lookup;
use crate::types::LeaderEpoch;

pub const VERSIONS: RangeInclusive<i16> = 1..=10;
const LEADER_EPOCH_SINCE: i16 = 4;
const OFFSET_NOT_AVAILABLE_SINCE: i16 = 5;
const CONSUMER: i32 = -1;
/// A tool that may ask any replica.
const DEBUGGER: i32 = -2;

pub async fn handle(context: &Context, request: ListOffsetsRequest) -> ListOffsetsResponse {
    // Each name gets a number, because it may be long and have many partitions.
    let (mut numbers, mut numbered) = (HashMap::with_capacity(request.topics.len()), Vec::new());
    for (place, topic) in request.topics.iter().enumerate() {
        numbered.push((*numbers.entry(&topic.name).or_insert(place), topic));
        runtime::yield_at_step(place).await;
    }
    let asked = || numbered.iter().flat_map(|&(number, it)| it.partitions.iter().map(move |asked| (number, it, asked)));
    let mut mentions = HashMap::<_, usize>::with_capacity(request.topics.iter().map(|it| it.partitions.len()).sum());
    for (step, (number, _, asked)) in asked().enumerate() {
        *mentions.entry((number, asked.partition_index)).or_default() += 1;
        runtime::yield_at_step(step).await;
    }

    let reader = match (request.replica_id.0, request.isolation_level) {
        (CONSUMER, READ_COMMITTED) => Reader::Committed,
        (CONSUMER, _) => Reader::Consumer,
        _ => Reader::Follower,
    };
    let view = context.shard.view();
    let mut authorized = Vec::with_capacity(request.topics.len());
    for (step, topic) in request.topics.iter().enumerate() {
        // A peer may fetch every record, and asks for watermarks this way.
        authorized.push(if context.is_peer {
            Ok(())
        } else {
            context.authorize(Operation::Describe, Resource::Topic(&topic.name))
        });
        runtime::yield_at_step(step).await;
    }
    let questions = asked().map(|(number, topic, asked)| {
        authorized[number]?;
        if mentions[&(number, asked.partition_index)] > 1 {
            return Err(ResponseError::InvalidRequest);
        }
        let lookup = lookup(asked.timestamp, context.version)?;
        let owner = view.by_name(&topic.name)?.owner(asked.partition_index)?;
        Ok((owner, (LeaderEpoch::from_wire(asked.current_leader_epoch), lookup, request.replica_id.0, reader)))
    });
    let found = context.shard.ask_owners(questions, |partition, (epoch, lookup, asker, reader)| async move {
        if asker == DEBUGGER { partition.check_leader_epoch(epoch) } else { partition.check_leader(epoch) }?;
        partition.look_up(lookup, reader).await
    });

    let mut found = found.await.into_iter();
    let topics = request.topics.iter().map(|topic| {
        let partitions = topic.partitions.iter().zip(&mut found).map(|(asked, found)| {
            let answer = ListOffsetsPartitionResponse::default().with_partition_index(asked.partition_index);
            match found {
                Ok(Some(found)) => {
                    let epoch = found.leader_epoch.filter(|_| context.version >= LEADER_EPOCH_SINCE);
                    let answer = answer.with_offset(found.offset.0).with_timestamp(found.timestamp);
                    answer.with_leader_epoch(LeaderEpoch::to_wire(epoch))
                }
                Ok(None) => answer,
                Err(ResponseError::OffsetNotAvailable) if context.version < OFFSET_NOT_AVAILABLE_SINCE => {
                    answer.with_error_code(ResponseError::LeaderNotAvailable.code())
                }
                Err(error) => answer.with_error_code(error.code()),
            }
        });
        ListOffsetsTopicResponse::default().with_name(topic.name.clone()).with_partitions(partitions.collect())
    });
    ListOffsetsResponse::default().with_topics(topics.collect())
}

/// Reads a timestamp. The negative ones are requests of their own, each known from some version on.
fn lookup(timestamp: i64, version: i16) -> Result<Lookup, ResponseError> {
    match (timestamp, version) {
        (0.., _) => Ok(Lookup::Time(timestamp)),
        (-1, _) => Ok(Lookup::End),
        // The second is the start of what is stored locally, which is everything.
        (-2, _) | (-4, 8..) => Ok(Lookup::Start),
        (-3, 7..) => Ok(Lookup::MaxTimestamp),
        (-5, 9..) => Ok(Lookup::LastTiered),
        _ => Err(ResponseError::UnsupportedVersion),
    }
}
