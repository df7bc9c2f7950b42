//! The vocabulary of the generated layout table: just enough about each field to step over it.

use std::ops::RangeInclusive;

use super::examine;
use super::layouts::{LAYOUTS, REPLY_LAYOUTS};

/// The body of one kind of request or reply, at all of its versions.
#[derive(Debug)]
pub struct Layout {
    pub api_key: i16,
    pub versions: RangeInclusive<i16>,
    flexible_since: Option<i16>,
    pub fields: &'static [Field],
}

impl Layout {
    pub fn find(api_key: i16, version: i16) -> Option<&'static Layout> {
        let layout = match LAYOUTS.binary_search_by_key(&api_key, |layout| layout.api_key) {
            Ok(index) => &LAYOUTS[index],
            Err(_) => &examine::LAYOUT,
        };
        (layout.api_key == api_key && layout.versions.contains(&version)).then_some(layout)
    }

    /// Only the replies that the commands read have one.
    pub fn of_reply(api_key: i16, version: i16) -> Option<&'static Layout> {
        REPLY_LAYOUTS.iter().find(|layout| layout.api_key == api_key && layout.versions.contains(&version))
    }

    /// Whether lengths are varints, and the header and each struct end in tagged fields.
    pub fn is_flexible(&self, version: i16) -> bool {
        self.flexible_since.is_some_and(|first| version >= first)
    }
}

#[derive(Debug)]
pub struct Field {
    first_version: i16,
    last_version: i16,
    /// `None` for a field that has its fixed place in the struct.
    pub tag: Option<u32>,
    pub kind: Kind,
}

impl Field {
    pub fn exists_in(&self, version: i16) -> bool {
        (self.first_version..=self.last_version).contains(&version)
    }
}

#[derive(Debug)]
pub enum Kind {
    /// This many bytes.
    Fixed(u8),
    /// A string. Its classic length has 16 bits.
    Text,
    /// Bytes or records. Their classic length has 32 bits.
    Blob,
    Array(&'static Kind),
    Struct(&'static [Field]),
    /// A struct behind a byte that says whether it is there.
    Optional(&'static [Field]),
}

pub const fn request(
    api_key: i16,
    versions: RangeInclusive<i16>,
    flexible_since: Option<i16>,
    fields: &'static [Field],
) -> Layout {
    Layout { api_key, versions, flexible_since, fields }
}

pub const fn always(kind: Kind) -> Field {
    since(0, kind)
}

pub const fn since(first_version: i16, kind: Kind) -> Field {
    between(first_version, i16::MAX, kind)
}

pub const fn between(first_version: i16, last_version: i16, kind: Kind) -> Field {
    Field { first_version, last_version, tag: None, kind }
}

pub const fn tagged(tag: u32, first_version: i16, last_version: i16, kind: Kind) -> Field {
    Field { first_version, last_version, tag: Some(tag), kind }
}
