//! Records that wait to be appended together, and what waits for them.

use slab::Slab;

use super::{Asker, Machine};
use crate::group::Token;
use crate::protocol::ApiError;
use crate::record::{BatchBuilder, CheckedBatch, Codec};
use crate::types::ProducerId;

/// A batch that has reached this size is ended where the records allow it.
const BATCH_TARGET_BYTES: usize = 512 << 10;
/// What the buffer for a value may keep after a large one.
const VALUE_KEPT_BYTES: usize = 4 << 10;

/// The producer and epoch whose transaction a record is part of, if any.
type Transaction = Option<(ProducerId, i16)>;
type Reply<M> = Result<<M as Machine>::Response, ApiError>;

/// What may leave only once the records before it are committed.
pub struct Mail<M: Machine> {
    pub replies: Vec<(Asker<M>, Reply<M>)>,
    pub orders: Vec<M::Order>,
}

impl<M: Machine> Default for Mail<M> {
    fn default() -> Self {
        Self { replies: Vec::new(), orders: Vec::new() }
    }
}

impl<M: Machine> Mail<M> {
    pub fn is_empty(&self) -> bool {
        self.replies.is_empty() && self.orders.is_empty()
    }
}

pub struct Outbox<M: Machine> {
    batches: Vec<(Transaction, BatchBuilder)>,
    pub mail: Mail<M>,
    /// Those whom the coordinator has not answered, by token.
    askers: Slab<Asker<M>>,
    key: Vec<u8>,
    value: Vec<u8>,
}

impl<M: Machine> Default for Outbox<M> {
    fn default() -> Self {
        Self { batches: Vec::new(), mail: Mail::default(), askers: Slab::new(), key: Vec::new(), value: Vec::new() }
    }
}

impl<M: Machine> Outbox<M> {
    pub fn admit(&mut self, asker: Asker<M>) -> Token {
        Token(self.askers.insert(asker))
    }

    pub fn reply(&mut self, Token(token): Token, reply: Reply<M>) {
        self.mail.replies.push((self.askers.remove(token), reply));
    }

    pub fn has_records(&self) -> bool {
        !self.batches.is_empty()
    }

    /// Adds a record. Unless it `stands_alone`, it shares a batch with the one before, so a crash keeps both or neither.
    pub fn push(
        &mut self,
        now_wall_ms: i64,
        stands_alone: bool,
        transaction: Transaction,
        encode: impl FnOnce(&mut Vec<u8>, &mut Vec<u8>),
    ) {
        let is_full = |batch: &BatchBuilder| stands_alone && batch.uncompressed_size_bytes() >= BATCH_TARGET_BYTES;
        if self.batches.last().is_none_or(|(owner, batch)| *owner != transaction || is_full(batch)) {
            let mut batch = BatchBuilder::new(Codec::None);
            if let Some((producer, epoch)) = transaction {
                batch = batch.producer(producer, epoch, -1).transactional();
            }
            self.batches.push((transaction, batch));
        }
        encode(&mut self.key, &mut self.value);
        let value = Some(&self.value[..]).filter(|value| !value.is_empty());
        self.batches.last_mut().expect("one was just made").1.push(now_wall_ms, Some(&self.key), value, &[]);
        self.value.clear();
        self.value.shrink_to(VALUE_KEPT_BYTES);
    }

    pub fn take_batches(&mut self) -> impl Iterator<Item = CheckedBatch> {
        self.batches.drain(..).map(|(_, batch)| batch.finish_checked())
    }
}
