//! WriteTxnMarkers: ends transactions in this node's partitions, for a coordinator or for an operator's abort.

use std::ops::RangeInclusive;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::write_txn_markers_response::{
    WritableTxnMarkerPartitionResult, WritableTxnMarkerResult, WritableTxnMarkerTopicResult,
};
use kafka_protocol::messages::{WriteTxnMarkersRequest, WriteTxnMarkersResponse};

use super::Context;
use crate::peer::transactions::{decision_of, leader_epochs_of};
use crate::runtime;
use crate::security::{Operation, Resource};
use crate::shard::{ByShard, MARKER_WAIT_MS, Mark};

pub const VERSIONS: RangeInclusive<i16> = 1..=1;
/// How long an operator's marker may take to commit: Apache's default `request.timeout.ms`.
const BY_HAND_WAIT_MS: u64 = 30_000;

pub async fn handle(context: &Context, request: WriteTxnMarkersRequest) -> WriteTxnMarkersResponse {
    let (view, mut marks, mut markers) = (context.shard.view(), ByShard::default(), Vec::new());
    let is_operator = context.may(Operation::Alter, Resource::Cluster);
    let authorized = if is_operator { Ok(()) } else { context.authorize(Operation::ClusterAction, Resource::Cluster) };
    let mut timeout_ms = MARKER_WAIT_MS;
    for asked in request.markers {
        let (decision, mut topics) = (decision_of(&asked), Vec::new());
        if decision.serial.is_none() {
            timeout_ms = BY_HAND_WAIT_MS;
        }
        let names_producer = decision.producer.id.0 >= 0 && decision.producer.epoch >= 0;
        for topic in asked.topics {
            let placed = authorized.and(if names_producer {
                view.by_name(&topic.name)
            } else {
                Err(ResponseError::InvalidRequest)
            });
            let mut partitions = Vec::new();
            for (&index, leader_epoch) in topic.partition_indexes.iter().zip(leader_epochs_of(&topic)) {
                let mut result = WritableTxnMarkerPartitionResult::default().with_partition_index(index);
                match placed.and_then(|placed| placed.owner(index)) {
                    Ok(owner) => {
                        let place = (markers.len(), topics.len(), partitions.len());
                        marks.push(owner.shard, (place, Mark { partition: owner.partition, leader_epoch, decision }));
                    }
                    Err(error) => result.error_code = error.code(),
                }
                partitions.push(result);
            }
            topics.push(WritableTxnMarkerTopicResult::default().with_name(topic.name).with_partitions(partitions));
        }
        markers.push(WritableTxnMarkerResult::default().with_producer_id(asked.producer_id).with_topics(topics));
        runtime::yield_if_needed().await;
    }
    let send = |(owner, marks)| context.shard.mark_on(owner, timeout_ms, marks);
    for outcomes in marks.into_iter().map(send).collect::<Vec<_>>() {
        for ((marker, topic, partition), outcome) in outcomes.await.expect("owners answer") {
            markers[marker].topics[topic].partitions[partition].error_code =
                outcome.appended.err().map_or(0, |error| error.code());
        }
    }
    WriteTxnMarkersResponse::default().with_markers(markers)
}
