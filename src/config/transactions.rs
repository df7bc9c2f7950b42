//! The settings of transactions, typed.

use super::Settings;

/// A field is named after its key, less any `transaction.`, unless its comment names another.
#[derive(Clone, Debug)]
pub struct TransactionConfig {
    pub max_timeout_ms: i32,
    /// `transactional.id.expiration.ms`.
    pub id_expiration_ms: i32,
    /// `add.partitions.to.txn.retry.backoff.max.ms`: how long a request may wait for the last transaction's markers.
    pub wait_max_ms: u64,
    pub partition_verification_enable: bool,
    pub state_log_min_isr: i32,
    pub state_log_num_partitions: i32,
    pub state_log_replication_factor: i16,
    pub state_log_segment_bytes: i32,
    /// `ringway.transaction.memory.bytes`.
    pub memory_bytes: usize,
}

impl TransactionConfig {
    pub(super) fn new(settings: &Settings) -> Self {
        Self {
            max_timeout_ms: settings.get("transaction.max.timeout.ms"),
            id_expiration_ms: settings.get("transactional.id.expiration.ms"),
            wait_max_ms: settings.get("add.partitions.to.txn.retry.backoff.max.ms"),
            partition_verification_enable: settings.get("transaction.partition.verification.enable"),
            state_log_min_isr: settings.get("transaction.state.log.min.isr"),
            state_log_num_partitions: settings.get("transaction.state.log.num.partitions"),
            state_log_replication_factor: settings.get("transaction.state.log.replication.factor"),
            state_log_segment_bytes: settings.get("transaction.state.log.segment.bytes"),
            memory_bytes: settings.get("ringway.transaction.memory.bytes"),
        }
    }
}
