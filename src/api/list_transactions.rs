//! ListTransactions: the transactional ids of all of this node's coordinators.

use std::ops::RangeInclusive;
use std::sync::Arc;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::list_transactions_response::TransactionState;
use kafka_protocol::messages::{ListTransactionsRequest, ListTransactionsResponse};

use super::Context;
use crate::protocol::ApiError;
use crate::runtime;
use crate::security::{Operation, Resource};
use crate::transaction::{Filter, Request, STATE_TOPIC};

pub const VERSIONS: RangeInclusive<i16> = 0..=2;

pub async fn handle(context: &Context, request: ListTransactionsRequest) -> ListTransactionsResponse {
    list(context, request)
        .await
        .unwrap_or_else(|error| ListTransactionsResponse::default().with_error_code(error.code()))
}

async fn list(context: &Context, request: ListTransactionsRequest) -> Result<ListTransactionsResponse, ApiError> {
    let (filter, unknown_states) = Filter::new(request)?;
    let filter = Arc::new(filter);
    let mut response = ListTransactionsResponse::default().with_unknown_state_filters(unknown_states);
    let Ok(states) = context.shard.view().by_name(STATE_TOPIC).cloned() else { return Ok(response) };
    let is_visible =
        |state: &TransactionState| context.may(Operation::Describe, Resource::TransactionalId(&state.transactional_id));
    for owner in (0..states.topic.partitions.len() as i32).filter_map(|index| states.owner(index).ok()) {
        match context.shard.ask_transactions_at::<Vec<TransactionState>>(owner, Request::List(filter.clone())).await {
            Ok(listed) => response.transaction_states.extend(listed.into_iter().filter(is_visible)),
            Err(error) if error.kind == ResponseError::NotCoordinator => {}
            Err(error) => return Err(error),
        }
        runtime::yield_if_needed().await;
    }
    Ok(response)
}
