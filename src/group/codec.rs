//! Kafka's primitive encodings, for stored records and for what clients embed in their requests.
//!
//! The reader never allocates by a count that it read: it runs out of bytes first. What it returns is copied.

use bytes::Bytes;
use uuid::Uuid;

use super::{Text, keep};
use crate::record::varint;

/// Bytes that are cut short, or that are not what their version says.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("the bytes do not match their schema")]
pub struct Malformed;

pub struct Reader<'a> {
    rest: &'a [u8],
    /// Whether lengths are varints and structs end in tagged fields.
    pub is_flexible: bool,
}

impl<'a> Reader<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { rest: bytes, is_flexible: false }
    }

    fn take(&mut self, length: usize) -> Result<&'a [u8], Malformed> {
        self.rest.split_off(..length).ok_or(Malformed)
    }

    fn fixed<const N: usize>(&mut self) -> Result<[u8; N], Malformed> {
        self.take(N)?.try_into().map_err(|_| Malformed)
    }

    pub fn int8(&mut self) -> Result<i8, Malformed> {
        self.fixed().map(i8::from_be_bytes)
    }

    pub fn int16(&mut self) -> Result<i16, Malformed> {
        self.fixed().map(i16::from_be_bytes)
    }

    pub fn int32(&mut self) -> Result<i32, Malformed> {
        self.fixed().map(i32::from_be_bytes)
    }

    pub fn int64(&mut self) -> Result<i64, Malformed> {
        self.fixed().map(i64::from_be_bytes)
    }

    pub fn uuid(&mut self) -> Result<Uuid, Malformed> {
        self.fixed().map(Uuid::from_bytes)
    }

    fn varint(&mut self) -> Result<usize, Malformed> {
        varint::read_unsigned(|| self.fixed())?.ok_or(Malformed)
    }

    /// The length of an array or of bytes. `None` is null.
    fn length(&mut self) -> Result<Option<usize>, Malformed> {
        Ok(if self.is_flexible { self.varint()?.checked_sub(1) } else { self.int32()?.try_into().ok() })
    }

    pub fn optional_text(&mut self) -> Result<Option<Text>, Malformed> {
        let length = if self.is_flexible { self.length()? } else { self.int16()?.try_into().ok() };
        length.map(|length| str::from_utf8(self.take(length)?).map(keep).map_err(|_| Malformed)).transpose()
    }

    pub fn text(&mut self) -> Result<Text, Malformed> {
        self.optional_text()?.ok_or(Malformed)
    }

    /// Null reads as empty.
    pub fn bytes(&mut self) -> Result<Bytes, Malformed> {
        let length = self.length()?.unwrap_or(0);
        self.take(length).map(Bytes::copy_from_slice)
    }

    /// Null reads as empty.
    pub fn array<T, C: FromIterator<T>>(
        &mut self,
        mut item: impl FnMut(&mut Self) -> Result<T, Malformed>,
    ) -> Result<C, Malformed> {
        (0..self.length()?.unwrap_or(0)).map(|_| item(self)).collect()
    }

    /// Reads the end of a struct, and gives its tagged field 0 if it has one.
    pub fn end(&mut self) -> Result<Option<Reader<'a>>, Malformed> {
        let mut first = None;
        self.end_with_fields(|tag, field| {
            if tag == 0 {
                first = Some(field);
            }
            Ok(())
        })?;
        Ok(first)
    }

    /// Reads the end of a struct, and visits each of its tagged fields.
    pub fn end_with_fields(
        &mut self,
        mut visit: impl FnMut(usize, Reader<'a>) -> Result<(), Malformed>,
    ) -> Result<(), Malformed> {
        for _ in 0..if self.is_flexible { self.varint()? } else { 0 } {
            let (tag, length) = (self.varint()?, self.varint()?);
            visit(tag, Reader { rest: self.take(length)?, is_flexible: true })?;
        }
        Ok(())
    }
}

pub struct Writer<'a> {
    output: &'a mut Vec<u8>,
    /// Whether lengths are varints and structs end in tagged fields.
    pub is_flexible: bool,
}

impl<'a> Writer<'a> {
    pub fn new(output: &'a mut Vec<u8>) -> Self {
        Self { output, is_flexible: false }
    }

    pub fn int8(&mut self, value: i8) -> &mut Self {
        self.raw(&value.to_be_bytes())
    }

    pub fn int16(&mut self, value: i16) -> &mut Self {
        self.raw(&value.to_be_bytes())
    }

    pub fn int32(&mut self, value: i32) -> &mut Self {
        self.raw(&value.to_be_bytes())
    }

    pub fn int64(&mut self, value: i64) -> &mut Self {
        self.raw(&value.to_be_bytes())
    }

    pub fn uuid(&mut self, value: Uuid) -> &mut Self {
        self.raw(value.as_bytes())
    }

    fn raw(&mut self, bytes: &[u8]) -> &mut Self {
        self.output.extend_from_slice(bytes);
        self
    }

    fn varint(&mut self, value: usize) -> &mut Self {
        varint::write_unsigned(self.output, value as u64);
        self
    }

    fn length(&mut self, length: usize) -> &mut Self {
        if self.is_flexible { self.varint(length + 1) } else { self.int32(length as i32) }
    }

    pub fn text(&mut self, text: &str) -> &mut Self {
        if self.is_flexible {
            return self.bytes(text.as_bytes());
        }
        self.int16(text.len().try_into().expect("the request guard refuses longer strings")).raw(text.as_bytes())
    }

    pub fn optional_text(&mut self, text: Option<&str>) -> &mut Self {
        match text {
            Some(text) => self.text(text),
            None if self.is_flexible => self.varint(0),
            None => self.int16(-1),
        }
    }

    pub fn bytes(&mut self, bytes: &[u8]) -> &mut Self {
        self.length(bytes.len()).raw(bytes)
    }

    pub fn array<T>(
        &mut self,
        items: impl IntoIterator<Item = T, IntoIter: ExactSizeIterator>,
        mut write: impl FnMut(&mut Self, T) -> &mut Self,
    ) -> &mut Self {
        let items = items.into_iter();
        self.length(items.len());
        items.fold(self, |writer, item| write(writer, item))
    }

    /// Ends a struct that has no tagged field.
    pub fn end(&mut self) -> &mut Self {
        if self.is_flexible { self.varint(0) } else { self }
    }

    /// Ends a flexible struct with those of `fields` that are present. Their tags must ascend.
    pub fn end_with_fields(&mut self, fields: &[(usize, Option<&[u8]>)]) -> &mut Self {
        let present = fields.iter().filter_map(|(tag, bytes)| Some((*tag, (*bytes)?)));
        self.varint(present.clone().count());
        present.fold(self, |writer, (tag, bytes)| writer.varint(tag).varint(bytes.len()).raw(bytes))
    }

    /// Ends a flexible struct with what `write` writes as its tagged field 0.
    pub fn end_with(&mut self, write: impl for<'w, 'o> FnOnce(&'w mut Writer<'o>) -> &'w mut Writer<'o>) -> &mut Self {
        let start = self.varint(1).varint(0).output.len();
        // The field's size goes before it, but is known only afterwards.
        let length = write(self).output.len() - start;
        self.varint(length).output[start..].rotate_left(length);
        self
    }
}
