//! InitProducerId: a fresh id for an idempotent producer.

use std::ops::RangeInclusive;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::{InitProducerIdRequest, InitProducerIdResponse};

use super::Context;
use crate::controller::{Command, Outcome};

pub const VERSIONS: RangeInclusive<i16> = 0..=5;

pub async fn handle(context: &Context, request: InitProducerIdRequest) -> InitProducerIdResponse {
    let response = InitProducerIdResponse::default();
    match allocate(context, &request).await {
        Ok(id) => response.with_producer_id(id.into()).with_producer_epoch(0),
        Err(error) => response.with_error_code(error.code()).with_producer_epoch(-1),
    }
}

async fn allocate(context: &Context, request: &InitProducerIdRequest) -> Result<i64, ResponseError> {
    if (request.producer_id.0 == -1) != (request.producer_epoch == -1) {
        return Err(ResponseError::InvalidRequest);
    }
    match &request.transactional_id {
        Some(id) if id.is_empty() => return Err(ResponseError::InvalidRequest),
        Some(_) => return Err(ResponseError::NotCoordinator),
        None => {}
    }
    let ids = || context.shard.node.producer_ids.lock().expect("a panic aborts");
    loop {
        if let Some(id) = ids().next() {
            return Ok(id);
        }
        let Ok(Outcome::ProducerIds(block)) = context.submit(Command::AllocateProducerIds).await else {
            return Err(ResponseError::CoordinatorLoadInProgress);
        };
        // Another connection may have brought a block meanwhile. Ids are plentiful, so one of the two is dropped.
        let mut ids = ids();
        if block.start >= ids.end {
            *ids = block;
        }
    }
}
