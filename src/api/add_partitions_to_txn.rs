//! AddPartitionsToTxn: from a client of the older protocol, or from version 4 on from a partition's leader.

use std::ops::RangeInclusive;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::add_partitions_to_txn_request::AddPartitionsToTxnTransaction;
use kafka_protocol::messages::add_partitions_to_txn_response::{
    AddPartitionsToTxnPartitionResult, AddPartitionsToTxnResult, AddPartitionsToTxnTopicResult,
};
use kafka_protocol::messages::{AddPartitionsToTxnRequest, AddPartitionsToTxnResponse};

use super::Context;
use super::coordinators::in_rounds;
use super::transactions::{ask, error_code};
use crate::metadata::Image;
use crate::security::{Operation, Resource};
use crate::transaction::{Partitions, Producer, Protocol, Request};

pub const VERSIONS: RangeInclusive<i16> = 0..=5;
const FENCED_SINCE: i16 = 2;
const FROM_BROKERS_SINCE: i16 = 4;

pub async fn handle(context: &Context, request: AddPartitionsToTxnRequest) -> AddPartitionsToTxnResponse {
    let (image, response) = (context.image(), AddPartitionsToTxnResponse::default());
    if context.version >= FROM_BROKERS_SINCE {
        if let Err(error) = context.authorize(Operation::ClusterAction, Resource::Cluster) {
            return response.with_error_code(error.code());
        }
        let results = in_rounds(request.transactions.into_iter().map(|one| add(context, &image, one))).await;
        return response.with_results_by_transaction(results);
    }
    let only = AddPartitionsToTxnTransaction::default()
        .with_transactional_id(request.v3_and_below_transactional_id)
        .with_producer_id(request.v3_and_below_producer_id)
        .with_producer_epoch(request.v3_and_below_producer_epoch)
        .with_topics(request.v3_and_below_topics);
    response.with_results_by_topic_v3_and_below(add(context, &image, only).await.topic_results)
}

/// Adds all of the partitions or none. The coordinator is asked before this returns.
fn add(
    context: &Context,
    image: &Image,
    asked: AddPartitionsToTxnTransaction,
) -> impl Future<Output = AddPartitionsToTxnResult> + use<> {
    let version = context.version;
    let (mut partitions, mut topics, mut has_refusals) = (Vec::new(), Vec::new(), false);
    let check =
        |resource| if version < FROM_BROKERS_SINCE { context.authorize(Operation::Write, resource) } else { Ok(()) };
    let may_use_id = check(Resource::TransactionalId(&asked.transactional_id));
    for topic in &asked.topics {
        let known = may_use_id.and_then(|()| check(Resource::Topic(&topic.name))).map(|()| image.topic(&topic.name));
        let results = topic.partitions.iter().map(|&index| {
            let result = AddPartitionsToTxnPartitionResult::default().with_partition_index(index);
            let refusal = match known {
                Err(denied) => denied,
                Ok(Some(known)) if known.is_internal && version < FROM_BROKERS_SINCE => {
                    ResponseError::TopicAuthorizationFailed
                }
                Ok(Some(known)) if known.partition(index).is_some() => {
                    partitions.push((topic.name.0.clone(), index));
                    return result;
                }
                _ => ResponseError::UnknownTopicOrPartition,
            };
            has_refusals = true;
            result.with_partition_error_code(refusal.code())
        });
        topics.push(
            AddPartitionsToTxnTopicResult::default()
                .with_results_by_partition(results.collect())
                .with_name(topic.name.clone()),
        );
    }
    let (id, producer) =
        (asked.transactional_id.0.clone(), Producer::from_wire(asked.producer_id.0, asked.producer_epoch));
    let request = match asked.verify_only {
        true => Request::Verify { id, producer, partitions },
        false => Request::Add { id, producer, partitions, protocol: Protocol::of(version, FROM_BROKERS_SINCE) },
    };
    let answer = (may_use_id.is_ok() && !has_refusals).then(|| ask::<Partitions>(context, request));
    async move {
        let missing = async { answer.ok_or(ResponseError::OperationNotAttempted)?.await }.await;
        for AddPartitionsToTxnTopicResult { name, results_by_partition, .. } in &mut topics {
            for result in results_by_partition.iter_mut().filter(|result| result.partition_error_code == 0) {
                result.partition_error_code = match &missing {
                    Ok(missing) if missing.contains(&(name.0.clone(), result.partition_index)) => {
                        ResponseError::TransactionAbortable.code()
                    }
                    _ => error_code(&missing, version >= FENCED_SINCE),
                };
            }
        }
        AddPartitionsToTxnResult::default().with_transactional_id(asked.transactional_id).with_topic_results(topics)
    }
}
