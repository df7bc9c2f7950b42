//! UnregisterBroker: forgets a broker that has left for good, so that it gets no new replicas.

use std::ops::RangeInclusive;

use kafka_protocol::messages::{UnregisterBrokerRequest, UnregisterBrokerResponse};

use super::{Context, admin};
use crate::controller::Command;
use crate::types::NodeId;

pub const VERSIONS: RangeInclusive<i16> = 0..=0;

pub async fn handle(context: &Context, request: UnregisterBrokerRequest) -> UnregisterBrokerResponse {
    let broker = NodeId(request.broker_id.0);
    let outcome = context.submit(Command::UnregisterBroker(broker)).await;
    if outcome.is_ok() {
        tracing::info!("unregistered broker {broker}");
    }
    let (error_code, error_message) = admin::error_fields(&outcome);
    UnregisterBrokerResponse::default().with_error_code(error_code).with_error_message(error_message)
}
