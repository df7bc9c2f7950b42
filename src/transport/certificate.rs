//! What a certificate says, in Java's words.

use std::collections::BTreeSet;
use std::fmt::Write;

use x509_parser::asn1_rs::{FromDer, Oid};
use x509_parser::prelude::{GeneralName, X509Certificate};

use super::der::Element;

/// The attributes that RFC 2253 gives a keyword. Java writes any other as its OID, with the value in hex.
const KEYWORDS: [(&str, &str); 9] = [
    ("2.5.4.3", "CN"),
    ("2.5.4.6", "C"),
    ("2.5.4.7", "L"),
    ("2.5.4.8", "ST"),
    ("2.5.4.9", "STREET"),
    ("2.5.4.10", "O"),
    ("2.5.4.11", "OU"),
    ("0.9.2342.19200300.100.1.1", "UID"),
    ("0.9.2342.19200300.100.1.25", "DC"),
];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Summary {
    /// In the form of RFC 2253.
    pub subject: String,
    pub issuer: String,
    pub alternative_names: BTreeSet<String>,
    /// On the wall clock.
    pub expires_ms: i64,
}

impl Summary {
    pub fn of(encoded: &[u8]) -> Option<Self> {
        let certificate = parse(encoded)?;
        Some(Self {
            subject: distinguished_name(certificate.subject().as_raw())?,
            issuer: distinguished_name(certificate.issuer().as_raw())?,
            alternative_names: alternative_names(&certificate).iter().map(ToString::to_string).collect(),
            expires_ms: certificate.validity().not_after.timestamp().saturating_mul(1000),
        })
    }
}

pub fn parse(encoded: &[u8]) -> Option<X509Certificate<'_>> {
    X509Certificate::from_der(encoded).ok().map(|(_, certificate)| certificate)
}

pub fn alternative_names<'a>(certificate: &'a X509Certificate<'a>) -> &'a [GeneralName<'a>] {
    certificate.subject_alternative_name().ok().flatten().map_or(&[], |names| &names.value.general_names)
}

fn distinguished_name(encoded: &[u8]) -> Option<String> {
    let part = |set: Element<'_>| Some(set.children().map(attribute).collect::<Option<Vec<_>>>()?.join("+"));
    let mut parts = Element::first(encoded)?.children().map(part).collect::<Option<Vec<_>>>()?;
    parts.reverse();
    Some(parts.join(","))
}

fn attribute(pair: Element<'_>) -> Option<String> {
    let (oid, value) = (Oid::new(pair.child(0)?.content.into()).to_id_string(), pair.child(1)?);
    let keyword = KEYWORDS.iter().find(|(known, _)| *known == oid).map(|(_, keyword)| *keyword);
    Some(match keyword.zip(text(value)) {
        Some((keyword, text)) => format!("{keyword}={}", escape(&text)),
        None => value.encoded.iter().fold(format!("{}=#", keyword.unwrap_or(&oid)), |mut hex, byte| {
            let _ = write!(hex, "{byte:02x}");
            hex
        }),
    })
}

/// `None` for what is no valid string, so that two different subjects never read the same.
fn text(value: Element<'_>) -> Option<String> {
    const TELETEX: u8 = 0x14;
    const BMP: u8 = 0x1e;
    match value.tag() {
        // UTF8String, PrintableString, IA5String and GeneralString.
        0x0c | 0x13 | 0x16 | 0x1b => String::from_utf8(value.content.to_vec()).ok(),
        TELETEX => Some(value.content.iter().copied().map(char::from).collect()),
        BMP => {
            let (units, []) = value.content.as_chunks() else { return None };
            char::decode_utf16(units.iter().copied().map(u16::from_be_bytes)).collect::<Result<_, _>>().ok()
        }
        _ => None,
    }
}

fn escape(text: &str) -> String {
    let blank = [' ', '\r'];
    let inner = text.len() - text.trim_start_matches(blank).len()..text.trim_end_matches(blank).len();
    let mut escaped = String::new();
    for (at, each) in text.char_indices() {
        match each {
            '\0' => escaped.push_str("\\00"),
            _ if ",=+<>#;\"\\".contains(each) || !inner.contains(&at) => escaped.extend(['\\', each]),
            _ => escaped.push(each),
        }
    }
    escaped
}

#[cfg(test)]
mod tests {
    use super::super::der::{SEQUENCE, encode};
    use super::*;

    fn pair(oid: &[u8], tag: u8, value: &[u8]) -> Vec<u8> {
        encode(SEQUENCE, &[&encode(6, &[oid]), &encode(tag, &[value])])
    }

    #[test]
    fn a_name_is_written_last_part_first_and_escaped() {
        let email = pair(&[0x2a, 0x86, 0x48, 0x86, 0xf7, 0x0d, 1, 9, 1], 0x16, b"a@b");
        let (unit, place) = (pair(&[0x55, 4, 11], 0x1e, &[0, 0xe9]), pair(&[0x55, 4, 7], 0x13, b"x"));
        let common = pair(&[0x55, 4, 3], 0x0c, b" a,CN=b\0 ");
        let sets = [encode(0x31, &[&email]), encode(0x31, &[&place, &unit]), encode(0x31, &[&common])];
        assert_eq!(
            distinguished_name(&encode(SEQUENCE, &[&sets.concat()])).unwrap(),
            r"CN=\ a\,CN\=b\00\ ,L=x+OU=é,1.2.840.113549.1.9.1=#1603614062"
        );
    }
}
