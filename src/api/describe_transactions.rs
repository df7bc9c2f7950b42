//! DescribeTransactions: the state of some transactional ids.

use std::collections::HashSet;
use std::ops::RangeInclusive;

use kafka_protocol::messages::describe_transactions_response::TransactionState;
use kafka_protocol::messages::{DescribeTransactionsRequest, DescribeTransactionsResponse, TransactionalId};

use super::Context;
use super::coordinators::in_rounds;
use super::transactions::ask;
use crate::protocol::ApiError;
use crate::security::{Operation, Resource};
use crate::transaction::Request;

pub const VERSIONS: RangeInclusive<i16> = 0..=0;

pub async fn handle(context: &Context, request: DescribeTransactionsRequest) -> DescribeTransactionsResponse {
    let describe = |id: TransactionalId| {
        let described = ask(context, Request::Describe(id.0.clone()));
        let refused = |error: ApiError| TransactionState::default().with_error_code(error.code());
        async move {
            let mut state = described.await.unwrap_or_else(refused);
            state.topics.retain(|topic| context.may(Operation::Describe, Resource::Topic(&topic.topic)));
            state.with_transactional_id(id)
        }
    };
    // An id that comes again is left out, or a small request could ask for a large transaction a million times.
    let mut seen = HashSet::new();
    let ids = request.transactional_ids.into_iter().filter(|id| seen.insert(id.clone()));
    DescribeTransactionsResponse::default().with_transaction_states(in_rounds(ids.map(describe)).await)
}
