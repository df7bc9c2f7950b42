//! Tells a pass which batches were aborted, and which markers no longer end anything.

use std::collections::BTreeSet;

use crate::record::BatchHeader;
use crate::replica::outcomes::Span;
use crate::types::ProducerId;

#[derive(Default)]
pub(super) struct Aborts(Vec<Span>);

impl Aborts {
    pub fn new(mut spans: Vec<Span>) -> Self {
        spans.sort_unstable_by_key(|span| (span.producer, span.marker_offset));
        Self(spans)
    }

    pub fn contains(&self, header: &BatchHeader) -> bool {
        let is_data = header.is_transactional() && !header.is_control();
        header.producer_id().filter(|_| is_data).is_some_and(|producer| {
            let next =
                self.0.partition_point(|span| (span.producer, span.marker_offset) < (producer, header.base_offset()));
            self.0.get(next).is_some_and(|span| span.producer == producer && span.first_offset <= header.last_offset())
        })
    }
}

/// The producers whose transactions are open at some point of the log, as a replica that replays it would find them.
#[derive(Clone, Default)]
pub(super) struct Unended(BTreeSet<ProducerId>);

impl Unended {
    /// Takes in the log's next batch, and says whether it is a marker of whose transaction not even a header is left.
    pub fn observe(&mut self, header: &BatchHeader) -> bool {
        match header.producer_id().filter(|_| header.is_transactional()) {
            Some(producer) if header.is_control() => !self.0.remove(&producer),
            Some(producer) => {
                self.0.insert(producer);
                false
            }
            None => false,
        }
    }
}
