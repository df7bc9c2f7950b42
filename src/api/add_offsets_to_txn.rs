//! AddOffsetsToTxn: adds a group's partition of the offsets topic to a transaction, in the older protocol.

use std::ops::RangeInclusive;

use kafka_protocol::messages::{AddOffsetsToTxnRequest, AddOffsetsToTxnResponse};

use super::transactions::{ask, error_code};
use super::{Context, metadata};
use crate::group::{OFFSETS_TOPIC, partition_for};
use crate::security::{Operation, Resource};
use crate::transaction::{Partitions, Producer, Protocol, Request};

pub const VERSIONS: RangeInclusive<i16> = 0..=4;
const FENCED_SINCE: i16 = 2;

pub async fn handle(context: &Context, request: AddOffsetsToTxnRequest) -> AddOffsetsToTxnResponse {
    let authorized = context.authorize(Operation::Write, Resource::TransactionalId(&request.transactional_id));
    if let Err(error) = authorized.and_then(|()| context.authorize(Operation::Read, Resource::Group(&request.group_id)))
    {
        return AddOffsetsToTxnResponse::default().with_error_code(error.code());
    }
    // A client that has no consumer looks for the group's coordinator only after this.
    metadata::create_missing(context, [OFFSETS_TOPIC]).await;
    let count = context.image().topic(OFFSETS_TOPIC).map(|topic| topic.partitions.len() as i32);
    let index = partition_for(&request.group_id, count.unwrap_or(context.config().groups.offsets_topic_num_partitions));
    let add = Request::Add {
        id: request.transactional_id.0,
        producer: Producer::from_wire(request.producer_id.0, request.producer_epoch),
        partitions: vec![(OFFSETS_TOPIC.into(), index)],
        protocol: Protocol::V1,
    };
    let added = ask::<Partitions>(context, add).await;
    AddOffsetsToTxnResponse::default().with_error_code(error_code(&added, context.version >= FENCED_SINCE))
}
