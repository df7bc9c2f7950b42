//! The little of DER that the certificate and key crates do not expose.

use x509_parser::asn1_rs::{Any, FromDer};

pub const OCTET_STRING: u8 = 0x04;
pub const SEQUENCE: u8 = 0x30;

/// One tag, length and value.
#[derive(Clone, Copy)]
pub struct Element<'a> {
    pub encoded: &'a [u8],
    pub content: &'a [u8],
}

impl<'a> Element<'a> {
    /// The element at the start of `bytes`.
    pub fn first(bytes: &'a [u8]) -> Option<Self> {
        let (rest, any) = Any::from_der(bytes).ok()?;
        Some(Self { encoded: &bytes[..bytes.len() - rest.len()], content: any.data })
    }

    pub fn tag(self) -> u8 {
        self.encoded[0]
    }

    pub fn children(self) -> impl Iterator<Item = Element<'a>> {
        let mut rest = self.content;
        std::iter::from_fn(move || Self::first(rest).inspect(|child| rest = &rest[child.encoded.len()..]))
    }

    pub fn child(self, index: usize) -> Option<Self> {
        self.children().nth(index)
    }
}

pub fn encode(tag: u8, parts: &[&[u8]]) -> Vec<u8> {
    let content = parts.concat();
    let digits: Vec<u8> = content.len().to_be_bytes().into_iter().skip_while(|digit| *digit == 0).collect();
    match content.len() {
        short @ ..0x80 => [&[tag, short as u8], &content[..]].concat(),
        _ => [&[tag, 0x80 | digits.len() as u8], &digits[..], &content].concat(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_encoded_is_read_back_at_every_form_of_length() {
        for size_bytes in [0, 127, 128, 255, 256, 70_000] {
            let value = vec![7; size_bytes];
            let encoded = encode(SEQUENCE, &[&encode(OCTET_STRING, &[]), &encode(OCTET_STRING, &[&value])]);
            assert_eq!(Element::first(&encoded).unwrap().child(1).unwrap().content, value);
        }
    }
}
