//! What DescribeTransactions and ListTransactions say.

use std::collections::BTreeSet;

use kafka_protocol::messages::describe_transactions_response::{self, TopicData};
use kafka_protocol::messages::{ListTransactionsRequest, list_transactions_response};

use super::record::{Phase, Transaction};
use super::{Partitions, Text, by_topic};
use crate::group::Pattern;
use crate::protocol::ApiError;

/// States that Apache has a name for, but never lists.
const PASSING_STATES: [&str; 2] = ["Dead", "PrepareEpochFence"];

/// Which ids to list. One serves all of a node's coordinators.
#[derive(Debug)]
pub struct Filter {
    phases: Vec<Phase>,
    /// Empty for any.
    producers: BTreeSet<i64>,
    /// Negative for any.
    longer_than_ms: i64,
    pattern: Option<Pattern>,
}

impl Filter {
    /// Also gives the names that are no state's.
    pub fn new(request: ListTransactionsRequest) -> Result<(Self, Vec<Text>), ApiError> {
        let mut names: BTreeSet<_> = request.state_filters.into_iter().collect();
        let is_any = names.is_empty();
        let phases = Phase::ALL.into_iter().filter(|(_, name)| names.remove(&Text::from(*name)) || is_any);
        let pattern = request.transactional_id_pattern.filter(|pattern| !pattern.is_empty());
        let filter = Self {
            phases: phases.map(|(phase, _)| phase).collect(),
            producers: request.producer_id_filters.iter().map(|id| id.0).collect(),
            longer_than_ms: request.duration_filter,
            pattern: pattern.map(|pattern| Pattern::compile(&pattern)).transpose()?,
        };
        Ok((filter, names.into_iter().filter(|name| !PASSING_STATES.contains(&name.as_str())).collect()))
    }

    pub(super) fn list(
        &self,
        id: &Text,
        transaction: &Transaction,
        now_wall_ms: i64,
    ) -> Option<list_transactions_response::TransactionState> {
        let passes = self.phases.contains(&transaction.phase)
            && (self.producers.is_empty() || self.producers.contains(&transaction.producer.id.0))
            && (self.longer_than_ms < 0 || now_wall_ms.saturating_sub(transaction.started_ms) > self.longer_than_ms)
            && self.pattern.as_ref().is_none_or(|pattern| pattern.matches(id));
        passes.then(|| {
            list_transactions_response::TransactionState::default()
                .with_transactional_id(id.clone().into())
                .with_producer_id(transaction.producer.id.0.into())
                .with_transaction_state(transaction.phase.name().into())
        })
    }
}

/// `unmarked` are the partitions that have yet to get their marker.
pub fn describe(transaction: &Transaction, unmarked: &Partitions) -> describe_transactions_response::TransactionState {
    let topic = |(name, indexes): (Text, _)| TopicData::default().with_topic(name.into()).with_partitions(indexes);
    describe_transactions_response::TransactionState::default()
        .with_transaction_state(transaction.phase.name().into())
        .with_transaction_timeout_ms(transaction.timeout_ms)
        .with_transaction_start_time_ms(transaction.started_ms)
        .with_producer_id(transaction.producer.id.0.into())
        .with_producer_epoch(transaction.producer.epoch)
        .with_topics(by_topic(unmarked).into_iter().map(topic).collect())
}
