//! Examine, the request of Ringway's own by which the doctor asks a node for its chart.
//!
//! It is not advertised, since no client has a use for it. Neither header has tagged fields.
//!
//! | Version 0 | |
//! |---|---|
//! | Request | A nullable string: the group whose history is wanted |
//! | Response | An error code, then bytes: the chart as JSON, or nothing |
//!
//! Any other version gets UNSUPPORTED_VERSION in the shape of version 0, so that a newer doctor can step down.

use bytes::{Buf, BufMut, Bytes, BytesMut};

use super::Malformed;
use super::frame::guarded_body;
use super::layout::{Kind, Layout, always, request};

/// "RW", far above Apache's keys.
pub const EXAMINE_KEY: i16 = 0x5257;
pub const EXAMINE_VERSION: i16 = 0;

pub(super) static LAYOUT: Layout = request(EXAMINE_KEY, 0..=EXAMINE_VERSION, None, &[always(Kind::Text)]);

/// The body of a request, or `None` if no group can have so long an id.
pub fn encode_request(group: Option<&str>) -> Option<Vec<u8>> {
    let size_bytes = group.map_or(Ok(-1), |group| i16::try_from(group.len())).ok()?;
    Some([&size_bytes.to_be_bytes(), group.unwrap_or_default().as_bytes()].concat())
}

/// Guards a whole frame, and gives its group.
pub fn decode_request(frame: Bytes, version: i16) -> Result<Option<String>, Malformed> {
    let (mut body, _) = guarded_body(frame, EXAMINE_KEY, version, 0)?;
    let Ok(size_bytes) = usize::try_from(body.get_i16()) else { return Ok(None) };
    let group = str::from_utf8(&body[..size_bytes]).map_err(|error| Malformed::Undecodable(error.to_string()))?;
    Ok(Some(group.to_owned()))
}

/// A whole response, with its size.
pub fn encode_response(correlation_id: i32, error_code: i16, chart: &[u8]) -> BytesMut {
    let mut out = BytesMut::with_capacity(chart.len() + 14);
    out.put_u32(chart.len() as u32 + 10);
    out.put_i32(correlation_id);
    out.put_i16(error_code);
    out.put_u32(chart.len() as u32);
    out.put_slice(chart);
    out
}

/// The error code and the chart, from what follows the correlation id.
pub fn decode_response(mut body: &[u8]) -> Option<(i16, &[u8])> {
    let (error_code, size_bytes) = (body.try_get_i16().ok()?, body.try_get_u32().ok()?);
    Some((error_code, body.get(..size_bytes as usize)?))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn frame(body: &[u8]) -> Bytes {
        [&[0x52, 0x57, 0, 0, 0, 0, 0, 7, 0xff, 0xff], body].concat().into()
    }

    #[test]
    fn a_request_and_a_response_read_back() {
        for group in [None, Some(""), Some("gré")] {
            assert_eq!(decode_request(frame(&encode_request(group).unwrap()), 0), Ok(group.map(str::to_owned)));
        }
        assert_eq!(decode_response(&encode_response(7, 35, b"{}")[8..]), Some((35, &b"{}"[..])));
    }

    proptest! {
        #[test]
        fn no_body_causes_a_panic(size in -3..12_i16, rest in proptest::collection::vec(any::<u8>(), 0..10), cut in 0..12_usize) {
            let body = [&size.to_be_bytes()[..], &rest].concat();
            let body = &body[..cut.min(body.len())];
            let _ = (decode_request(frame(body), 0), decode_response(body));
        }
    }
}
