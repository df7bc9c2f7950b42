//! Reads the fields of a reply in a flexible version.
//!
//! `kafka-protocol` sizes each list by the count on the wire, so a few bytes could make it abort the process.

use bytes::{Buf, Bytes};

use super::PeerError;
use crate::record::varint;

const ENDS_EARLY: PeerError = PeerError::Malformed("it ends in the middle of a field");

/// The unread part of a reply.
pub struct Reader(pub Bytes);

impl Reader {
    pub fn array<const N: usize>(&mut self) -> Result<[u8; N], PeerError> {
        let array = *self.0.first_chunk().ok_or(ENDS_EARLY)?;
        self.0.advance(N);
        Ok(array)
    }

    pub fn i16(&mut self) -> Result<i16, PeerError> {
        self.array().map(i16::from_be_bytes)
    }

    pub fn i32(&mut self) -> Result<i32, PeerError> {
        self.array().map(i32::from_be_bytes)
    }

    pub fn i64(&mut self) -> Result<i64, PeerError> {
        self.array().map(i64::from_be_bytes)
    }

    /// The length of a list, which is no more than the bytes that are left. Null gives zero.
    pub fn count(&mut self) -> Result<usize, PeerError> {
        let count = self.varint()?.saturating_sub(1);
        if count <= self.0.len() { Ok(count) } else { Err(ENDS_EARLY) }
    }

    /// Records or a string, as a slice of the reply.
    pub fn bytes(&mut self) -> Result<Bytes, PeerError> {
        let size_bytes = self.count()?;
        Ok(self.0.split_to(size_bytes))
    }

    /// Gives `visit` each of the tagged fields that end a struct.
    pub fn tags(&mut self, mut visit: impl FnMut(usize, Self) -> Result<(), PeerError>) -> Result<(), PeerError> {
        for _ in 0..self.varint()? {
            let (tag, size_bytes) = (self.varint()?, self.varint()?);
            if size_bytes > self.0.len() {
                return Err(ENDS_EARLY);
            }
            visit(tag, Self(self.0.split_to(size_bytes)))?;
        }
        Ok(())
    }

    pub fn skip_tags(&mut self) -> Result<(), PeerError> {
        self.tags(|_, _| Ok(()))
    }

    fn varint(&mut self) -> Result<usize, PeerError> {
        varint::read_unsigned(|| self.array())?.ok_or(PeerError::Malformed("a length is longer than five bytes"))
    }
}
