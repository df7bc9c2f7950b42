//! EndTxn: commits or aborts. The reply comes once the decision is committed, and the markers follow.

use std::ops::RangeInclusive;

use kafka_protocol::messages::{EndTxnRequest, EndTxnResponse};

use super::transactions::{ask, error_code};
use super::{Context, init_producer_id};
use crate::record::Outcome;
use crate::security::{Operation, Resource};
use crate::transaction::{LAST_EPOCH, Producer, Protocol, Request};

pub const VERSIONS: RangeInclusive<i16> = 0..=5;
const FENCED_SINCE: i16 = 2;
const RAISES_EPOCH_SINCE: i16 = 5;

pub async fn handle(context: &Context, request: EndTxnRequest) -> EndTxnResponse {
    let protocol = Protocol::of(context.version, RAISES_EPOCH_SINCE);
    if request.producer_epoch == LAST_EPOCH
        && context.may(Operation::Write, Resource::TransactionalId(&request.transactional_id))
    {
        init_producer_id::stock_ids(context).await;
    }
    let end = Request::End {
        id: request.transactional_id.0,
        producer: Producer::from_wire(request.producer_id.0, request.producer_epoch),
        outcome: Outcome::from_wire(request.committed),
        protocol,
    };
    let ended = ask::<Producer>(context, end).await;
    let response = EndTxnResponse::default().with_error_code(error_code(&ended, context.version >= FENCED_SINCE));
    match ended {
        Ok(next) if protocol == Protocol::V2 => {
            response.with_producer_id(next.id.0.into()).with_producer_epoch(next.epoch)
        }
        _ => response,
    }
}
