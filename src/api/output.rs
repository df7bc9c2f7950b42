//! A connection's unsent replies.

use std::collections::VecDeque;

use bytes::BytesMut;
use kafka_protocol::protocol::{Encodable, HeaderVersion};

use super::Refusal;
use crate::log::Piece;
use crate::protocol;
use crate::purgatory::shrink_if_drained;
use crate::runtime::{Budget, Permit};

/// Small replies share a buffer of this size, which a connection keeps. Larger ones count against the budget.
pub(super) const KEPT_BYTES: usize = 8 << 10;
/// Room for a usual reply, made in one step.
const USUAL_BYTES: usize = 512;

pub struct Output {
    pieces: VecDeque<Piece>,
    /// Replies that follow the last of `pieces`.
    encoded: BytesMut,
    budget: &'static Budget,
}

impl Output {
    pub fn new(budget: &'static Budget) -> Self {
        Self { pieces: VecDeque::new(), encoded: BytesMut::new(), budget }
    }

    pub(super) fn respond(
        &mut self,
        correlation_id: i32,
        version: i16,
        response: &(impl Encodable + HeaderVersion),
    ) -> Result<(), Refusal> {
        self.encoded.reserve(USUAL_BYTES);
        protocol::encode_response(&mut self.encoded, correlation_id, version, response)?;
        // A large reply must count before another connection has its turn.
        if self.encoded.capacity() > KEPT_BYTES {
            self.pieces();
        }
        Ok(())
    }

    /// Appends a reply that is `envelope`, with each of `insertions` at its position there.
    pub(super) fn splice(&mut self, envelope: BytesMut, insertions: Vec<(usize, Piece)>) {
        self.pieces();
        let envelope = Permit::attach(self.budget.charge(envelope.capacity()), envelope);
        let mut taken_bytes = 0;
        for (position, piece) in insertions {
            self.push(Piece::Memory(envelope.slice(taken_bytes..position)));
            self.push(piece);
            taken_bytes = position;
        }
        self.push(Piece::Memory(envelope.slice(taken_bytes..)));
    }

    /// All that is left to send, in order. No piece is empty.
    pub fn pieces(&mut self) -> &mut VecDeque<Piece> {
        shrink_if_drained(&mut self.pieces);
        if self.encoded.capacity() > KEPT_BYTES {
            let permit = self.budget.charge(self.encoded.capacity());
            let encoded = std::mem::take(&mut self.encoded);
            self.push(Piece::Memory(Permit::attach(permit, encoded)));
        } else if !self.encoded.is_empty() {
            self.pieces.push_back(Piece::Memory(self.encoded.split().freeze()));
        }
        &mut self.pieces
    }

    fn push(&mut self, piece: Piece) {
        if !piece.is_empty() {
            self.pieces.push_back(piece);
        }
    }
}
