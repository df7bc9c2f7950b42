//! DescribeQuorum: the quorum's leader, voters and learners, which Kafka calls observers. The leader is asked.

use std::ops::RangeInclusive;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::describe_quorum_response::{Listener, Node, PartitionData, ReplicaState, TopicData};
use kafka_protocol::messages::{BrokerId, DescribeQuorumRequest, DescribeQuorumResponse};

use super::Context;
use super::admin::text;
use crate::controller::{METADATA_TOPIC, Outcome, QuorumMember, QuorumStatus};
use crate::quorum::Request;
use crate::runtime;
use crate::security::{Operation, Resource};

pub const VERSIONS: RangeInclusive<i16> = 0..=2;

const FIRST_VERSION_WITH_NODES: i16 = 2;

pub async fn handle(context: &Context, request: DescribeQuorumRequest) -> DescribeQuorumResponse {
    let is_for_metadata = matches!(&request.topics[..], [topic] if topic.topic_name.as_str() == METADATA_TOPIC
        && matches!(&topic.partitions[..], [partition] if partition.partition_index == 0));
    let mut response = DescribeQuorumResponse::default().with_error_message(None);
    if let Err(error) = context.authorize(Operation::Describe, Resource::Cluster) {
        return response.with_error_code(error.code());
    }
    let mut partition = PartitionData::default().with_error_message(None);
    if is_for_metadata {
        match context.ask_controller(Request::DescribeQuorum).await {
            Ok(Outcome::Quorum(status)) => {
                partition = describe(context, &status, partition);
                if context.version >= FIRST_VERSION_WITH_NODES {
                    response.nodes =
                        status.members.iter().filter_map(|member| describe_node(context, member)).collect();
                }
            }
            _ => return response.with_error_code(ResponseError::RequestTimedOut.code()),
        }
    } else {
        partition.error_code = ResponseError::UnknownTopicOrPartition.code();
    }
    for topic in request.topics {
        let partitions = topic.partitions.iter().map(|it| partition.clone().with_partition_index(it.partition_index));
        response
            .topics
            .push(TopicData::default().with_topic_name(topic.topic_name).with_partitions(partitions.collect()));
    }
    response
}

/// An entry stands for an offset. Raft counts from one, so the last index is also the number of entries.
fn describe(context: &Context, status: &QuorumStatus, partition: PartitionData) -> PartitionData {
    let now_ms = runtime::now().wall_ms;
    let state = |member: &QuorumMember| {
        let heard_ms = member.silent_ms.map_or(-1, |silent_ms| now_ms.saturating_sub_unsigned(silent_ms));
        let has_directory = context.version >= FIRST_VERSION_WITH_NODES;
        let state = ReplicaState::default()
            .with_replica_id(BrokerId(member.node.0))
            .with_replica_directory_id(if has_directory { member.directory.0 } else { uuid::Uuid::nil() })
            .with_log_end_offset(member.last_index.cast_signed());
        let caught_up_ms = if member.last_index >= status.commit_index { heard_ms } else { -1 };
        state.with_last_fetch_timestamp(heard_ms).with_last_caught_up_timestamp(caught_up_ms)
    };
    let states = |is_voter| status.members.iter().filter(|member| member.is_voter == is_voter).map(state).collect();
    partition
        .with_leader_id(BrokerId(status.leader.0))
        .with_leader_epoch(status.term.try_into().unwrap_or(i32::MAX))
        .with_high_watermark(status.commit_index.cast_signed())
        .with_current_voters(states(true))
        .with_observers(states(false))
}

fn describe_node(context: &Context, member: &QuorumMember) -> Option<Node> {
    let address = member.address.as_ref().filter(|_| member.is_voter)?;
    let name = text(&context.config().cluster.listener_name);
    let listener = Listener::default().with_name(name).with_host(text(&address.host)).with_port(address.port);
    Some(Node::default().with_node_id(BrokerId(member.node.0)).with_listeners(vec![listener]))
}
