//! InitProducerId: a fresh id for an idempotent producer, or the next epoch of a transactional id.

use std::ops::RangeInclusive;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::{InitProducerIdRequest, InitProducerIdResponse};

use super::Context;
use super::transactions::{ask, error_code};
use crate::controller::{Command, Outcome};
use crate::protocol::ApiError;
use crate::security::{Operation, Resource};
use crate::transaction::{Producer, Request};

pub const VERSIONS: RangeInclusive<i16> = 0..=5;
const FENCED_SINCE: i16 = 4;

pub async fn handle(context: &Context, request: InitProducerIdRequest) -> InitProducerIdResponse {
    let outcome = init(context, request).await;
    let response =
        InitProducerIdResponse::default().with_error_code(error_code(&outcome, context.version >= FENCED_SINCE));
    let producer = outcome.unwrap_or(Producer::from_wire(-1, -1));
    response.with_producer_id(producer.id.0.into()).with_producer_epoch(producer.epoch)
}

async fn init(context: &Context, request: InitProducerIdRequest) -> Result<Producer, ApiError> {
    authorize(context, request.transactional_id.as_ref().map(|id| id.as_str())).await?;
    let held = match (request.producer_id.0, request.producer_epoch) {
        (-1, -1) => None,
        (-1, _) | (_, -1) => return Err(ResponseError::InvalidRequest.into()),
        (id, epoch) => Some(Producer::from_wire(id, epoch)),
    };
    stock_ids(context).await;
    let Some(id) = request.transactional_id else {
        let id = context.shard.node.producer_ids.lock().expect("a panic aborts").next();
        return Ok(Producer::from_wire(id.ok_or(ResponseError::CoordinatorLoadInProgress)?, 0));
    };
    ask(context, Request::Init { id: id.0, timeout_ms: request.transaction_timeout_ms, held }).await
}

async fn authorize(context: &Context, transactional_id: Option<&str>) -> Result<(), ResponseError> {
    match transactional_id {
        Some(id) => context.authorize(Operation::Write, Resource::TransactionalId(id)),
        None if context.may(Operation::IdempotentWrite, Resource::Cluster) => Ok(()),
        None if context.access().may_write_some_topic().await => Ok(()),
        None => Err(context.access().refuse(Operation::IdempotentWrite, Resource::Cluster)),
    }
}

/// Fetches a block of producer ids if this node has none left. If that fails, whoever needs one is told to try again.
pub(super) async fn stock_ids(context: &Context) {
    let ids = || context.shard.node.producer_ids.lock().expect("a panic aborts");
    if !ids().is_empty() {
        return;
    }
    if let Ok(Outcome::ProducerIds(block)) = context.submit(Command::AllocateProducerIds).await {
        // Another connection may have brought a block meanwhile. Ids are plentiful, so one of the two is dropped.
        let mut ids = ids();
        if block.start >= ids.end {
            *ids = block;
        }
    }
}
