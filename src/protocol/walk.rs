//! Steps through a request without allocating, to learn whether it is safe to decode.
//!
//! `kafka-protocol` sizes each list by the count on the wire, so 14 bytes can ask it for 154 GB. The walk
//! finds every element that a count promises before the crate sees that count.
//!
//! Wherever the crate reads on without an error, the walk is at the same byte, or has refused. So it shares
//! the crate's quirks: a known tagged field is read by its layout, whatever size it declares.

use super::Malformed;
use super::layout::{Field, Kind, Layout};
use crate::record::varint;

/// The most memory that one counted element takes once decoded. Strings and bytes stay in the frame.
pub const ELEMENT_MAX_BYTES: usize = 256;
/// An unknown tagged field is kept in a B-tree, and a node of that is larger than one element.
const UNKNOWN_TAG_ELEMENTS: usize = 2;
const STRING_MAX_BYTES: usize = i16::MAX as usize;

/// The unread part of a frame.
pub struct Cursor<'a>(pub &'a [u8]);

impl<'a> Cursor<'a> {
    #[inline]
    pub fn take(&mut self, needed_bytes: usize) -> Result<&'a [u8], Malformed> {
        self.0.split_off(..needed_bytes).ok_or_else(|| self.truncated(needed_bytes))
    }

    #[inline]
    pub fn array<const N: usize>(&mut self) -> Result<[u8; N], Malformed> {
        let (array, rest) = self.0.split_first_chunk().ok_or_else(|| self.truncated(N))?;
        self.0 = rest;
        Ok(*array)
    }

    fn truncated(&self, needed_bytes: usize) -> Malformed {
        Malformed::Truncated { needed_bytes, left_bytes: self.0.len() }
    }

    #[inline]
    fn varint(&mut self) -> Result<u32, Malformed> {
        varint::read_unsigned(|| self.array())?.and_then(|value| value.try_into().ok()).ok_or(Malformed::Varint)
    }
}

/// What a walk found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Survey {
    /// The size of the header's tagged fields, after which the body starts.
    pub header_tags_bytes: usize,
    pub elements: usize,
}

/// Walks a request from the end of its client id. Like Apache, it ignores bytes after the last field.
pub fn survey(bytes: &[u8], api_key: i16, version: i16, elements_max: usize) -> Result<Survey, Malformed> {
    let layout = Layout::find(api_key, version).ok_or(Malformed::Unsupported { api_key, version })?;
    let flexible = layout.is_flexible(version);
    let mut walk = Walk { cursor: Cursor(bytes), version, flexible, elements: 0, elements_max };
    walk.tagged_fields(&[])?;
    let header_tags_bytes = bytes.len() - walk.cursor.0.len();
    walk.fields(layout.fields)?;
    Ok(Survey { header_tags_bytes, elements: walk.elements })
}

/// Walks the body of a reply.
pub fn survey_reply(body: &[u8], api_key: i16, version: i16, elements_max: usize) -> Result<(), Malformed> {
    let layout = Layout::of_reply(api_key, version).ok_or(Malformed::Unsupported { api_key, version })?;
    let flexible = layout.is_flexible(version);
    Walk { cursor: Cursor(body), version, flexible, elements: 0, elements_max }.fields(layout.fields)
}

/// Its recursion follows the table, so no input can deepen it.
struct Walk<'a> {
    cursor: Cursor<'a>,
    version: i16,
    flexible: bool,
    elements: usize,
    elements_max: usize,
}

impl Walk<'_> {
    fn fields(&mut self, fields: &[Field]) -> Result<(), Malformed> {
        for field in fields {
            if field.tag.is_none() && field.exists_in(self.version) {
                self.value(&field.kind)?;
            }
        }
        self.tagged_fields(fields)
    }

    fn tagged_fields(&mut self, fields: &[Field]) -> Result<(), Malformed> {
        if !self.flexible {
            return Ok(());
        }
        let count = self.cursor.varint()? as usize;
        self.admit(count)?;
        for _ in 0..count {
            let (tag, size_bytes) = (self.cursor.varint()?, self.cursor.varint()?);
            if let Some(known) = fields.iter().find(|field| field.tag == Some(tag) && field.exists_in(self.version)) {
                self.value(&known.kind)?;
            } else {
                self.spend(UNKNOWN_TAG_ELEMENTS - 1)?;
                self.cursor.take(size_bytes as usize)?;
            }
        }
        Ok(())
    }

    fn value(&mut self, kind: &Kind) -> Result<(), Malformed> {
        let skipped_bytes = match *kind {
            Kind::Fixed(size_bytes) => size_bytes.into(),
            Kind::Text => match self.length(|cursor| Ok(i16::from_be_bytes(cursor.array()?).into()))? {
                size_bytes @ ..=STRING_MAX_BYTES => size_bytes,
                size_bytes => return Err(Malformed::StringTooLong(size_bytes)),
            },
            Kind::Blob => self.wide_length()?,
            Kind::Array(element) => {
                let count = self.wide_length()?;
                self.admit(count)?;
                match *element {
                    Kind::Fixed(size_bytes) => count.saturating_mul(size_bytes.into()),
                    _ => return (0..count).try_for_each(|_| self.value(element)),
                }
            }
            Kind::Struct(fields) => return self.fields(fields),
            Kind::Optional(fields) => return if self.cursor.array()? == [1] { self.fields(fields) } else { Ok(()) },
        };
        self.cursor.take(skipped_bytes).map(drop)
    }

    /// Reads a length or a count. Null gives zero: the crate knows where it is allowed.
    #[inline]
    fn length(&mut self, classic: impl FnOnce(&mut Cursor<'_>) -> Result<i32, Malformed>) -> Result<usize, Malformed> {
        if self.flexible {
            return Ok(self.cursor.varint()?.saturating_sub(1) as usize);
        }
        match classic(&mut self.cursor)? {
            -1 => Ok(0),
            length => usize::try_from(length).map_err(|_| Malformed::NegativeLength(length)),
        }
    }

    #[inline]
    fn wide_length(&mut self) -> Result<usize, Malformed> {
        self.length(|cursor| cursor.array().map(i32::from_be_bytes))
    }

    /// Accepts a count from the wire. Every element takes at least one byte.
    #[inline]
    fn admit(&mut self, count: usize) -> Result<(), Malformed> {
        let left_bytes = self.cursor.0.len();
        if count > left_bytes {
            return Err(Malformed::CountBeyondEnd { count, left_bytes });
        }
        self.spend(count)
    }

    #[inline]
    fn spend(&mut self, elements: usize) -> Result<(), Malformed> {
        self.elements = self.elements.saturating_add(elements);
        if self.elements > self.elements_max {
            return Err(Malformed::TooManyElements { elements_max: self.elements_max });
        }
        Ok(())
    }
}
