//! What the transaction requests share: the state topic, the way to an id's coordinator, and older error codes.

use kafka_protocol::ResponseError;

use super::{Context, rights};
use crate::config::TransactionConfig;
use crate::controller::NewTopic;
use crate::protocol::ApiError;
use crate::transaction::{Request, Response, STATE_TOPIC};

/// The state topic, as it is created on first use.
pub fn state_topic(config: &TransactionConfig) -> NewTopic {
    let configs = [
        ("cleanup.policy", "compact"),
        ("compression.type", "uncompressed"),
        ("min.insync.replicas", &config.state_log_min_isr.to_string()),
        ("segment.bytes", &config.state_log_segment_bytes.to_string()),
        ("unclean.leader.election.enable", "false"),
    ];
    NewTopic {
        name: STATE_TOPIC.to_owned(),
        partitions: Some(config.state_log_num_partitions),
        replication_factor: Some(config.state_log_replication_factor),
        assignments: Vec::new(),
        configs: configs.map(|(key, value)| (key.to_owned(), Some(value.to_owned()))).into(),
    }
}

/// Sends `request` to its id's coordinator, if the client has the right.
///
/// `T` is the content of that request's [`Response`].
pub fn ask<T>(context: &Context, request: Request) -> impl Future<Output = Result<T, ApiError>> + use<T>
where
    T: TryFrom<Response, Error = ()>,
{
    let asked = rights::check_transaction(context, &request).map(|()| context.shard.ask_transactions(request));
    async { asked?.await }
}

/// The value of an `error_code` field, for a client that may not know PRODUCER_FENCED.
pub fn error_code<T>(outcome: &Result<T, ApiError>, knows_fenced: bool) -> i16 {
    match outcome.as_ref().map_err(|error| error.kind) {
        Ok(_) => 0,
        Err(ResponseError::ProducerFenced) if !knows_fenced => ResponseError::InvalidProducerEpoch.code(),
        Err(error) => error.code(),
    }
}
