//! From a frame to a typed request, and from a typed response to bytes.
//!
//! Decoding copies nothing. Every string and record set is a slice of the frame and keeps all of it
//! alive, so copy what you store.

use std::marker::PhantomData;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use kafka_protocol::messages::ApiKey;
use kafka_protocol::protocol::{Decodable, Encodable, HeaderVersion, Request, StrBytes};

use super::Malformed;
use super::walk::{Cursor, ELEMENT_MAX_BYTES, survey, survey_reply};

const SIZE_FIELD_BYTES: usize = size_of::<i32>();

pub fn request_name(api_key: i16) -> String {
    ApiKey::try_from(api_key).map_or_else(|()| format!("request {api_key}"), |key| format!("{key:?}"))
}

/// The start of a request's header, which is the same for every key and version.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RequestHead {
    pub api_key: i16,
    pub version: i16,
    pub correlation_id: i32,
    pub client_id: Option<StrBytes>,
}

impl RequestHead {
    /// Reads the head of a frame, whether or not its key and version are known.
    pub fn parse(frame: &Bytes) -> Result<Self, Malformed> {
        let mut cursor = Cursor(frame);
        let (head, client_id) = Self::read(&mut cursor)?;
        // As on Apache, a client is served even if its id is not UTF-8.
        let client_id = client_id.map(|id| {
            StrBytes::from_utf8(frame.slice_ref(id))
                .unwrap_or_else(|_| StrBytes::from_string(String::from_utf8_lossy(id).into_owned()))
        });
        Ok(Self { client_id, ..head })
    }

    /// Gives the client id apart, still borrowed.
    #[inline]
    fn read<'a>(cursor: &mut Cursor<'a>) -> Result<(Self, Option<&'a [u8]>), Malformed> {
        let head = Self {
            api_key: i16::from_be_bytes(cursor.array()?),
            version: i16::from_be_bytes(cursor.array()?),
            correlation_id: i32::from_be_bytes(cursor.array()?),
            client_id: None,
        };
        let client_id_bytes = usize::try_from(i16::from_be_bytes(cursor.array()?)).ok();
        Ok((head, client_id_bytes.map(|size_bytes| cursor.take(size_bytes)).transpose()?))
    }
}

/// A request that is known to be safe to decode, and what decoding it will cost.
#[derive(Debug)]
pub struct Guarded<R> {
    body: Bytes,
    version: i16,
    elements: usize,
    request: PhantomData<R>,
}

impl<R: Request> Guarded<R> {
    /// How many list elements and tagged fields the request holds. An unknown tagged field counts twice.
    pub fn elements(&self) -> usize {
        self.elements
    }

    /// The most memory that [`decode`](Self::decode) allocates.
    pub fn decoded_max_bytes(&self) -> usize {
        self.elements.saturating_mul(ELEMENT_MAX_BYTES)
    }

    pub fn decode(mut self) -> Result<R, Malformed> {
        R::decode(&mut self.body, self.version).map_err(|error| Malformed::Undecodable(format!("{error:#}")))
    }
}

/// Walks a whole frame, header included, without allocating. It may hold up to `elements_max` elements.
pub fn guard<R: Request>(frame: Bytes, version: i16, elements_max: usize) -> Result<Guarded<R>, Malformed> {
    let (body, elements) = guarded_body(frame, R::KEY, version, elements_max)?;
    Ok(Guarded { body, version, elements, request: PhantomData })
}

/// The body of a frame that passes the walk, and the number of its elements.
#[inline]
pub(super) fn guarded_body(
    mut frame: Bytes,
    api_key: i16,
    version: i16,
    elements_max: usize,
) -> Result<(Bytes, usize), Malformed> {
    let mut cursor = Cursor(&frame);
    RequestHead::read(&mut cursor)?;
    let survey = survey(cursor.0, api_key, version, elements_max)?;
    frame.advance(frame.len() - cursor.0.len() + survey.header_tags_bytes);
    Ok((frame, survey.elements))
}

/// Guards a whole frame and decodes its body.
pub fn decode<R: Request>(frame: Bytes, version: i16, elements_max: usize) -> Result<R, Malformed> {
    guard::<R>(frame, version, elements_max)?.decode()
}

/// Guards the body of the reply to an `R`, and decodes it.
pub fn decode_reply<R: Request>(mut body: Bytes, version: i16, elements_max: usize) -> Result<R::Response, Malformed> {
    survey_reply(&body, R::KEY, version, elements_max)?;
    R::Response::decode(&mut body, version).map_err(|error| Malformed::Undecodable(format!("{error:#}")))
}

/// A response that its version cannot carry.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the response does not encode at version {version}: {reason}")]
pub struct EncodeError {
    version: i16,
    reason: String,
}

/// Appends a response's size, header and body to `out`. After an error, `out` is as it was.
pub fn encode_response<R: Encodable + HeaderVersion>(
    out: &mut BytesMut,
    correlation_id: i32,
    version: i16,
    response: &R,
) -> Result<(), EncodeError> {
    let size_at = out.len();
    let header_at = size_at + SIZE_FIELD_BYTES;
    out.put_i32(0);
    out.put_i32(correlation_id);
    if R::header_version(version) >= 1 {
        // The count of the header's tagged fields.
        out.put_u8(0);
    }
    let size_bytes = response
        .encode(out, version)
        .map_err(|error| format!("{error:#}"))
        .and_then(|()| i32::try_from(out.len() - header_at).map_err(|_| "it is larger than 2 GiB".to_owned()));
    match size_bytes {
        Ok(size_bytes) => {
            out[size_at..header_at].copy_from_slice(&size_bytes.to_be_bytes());
            Ok(())
        }
        Err(reason) => {
            out.truncate(size_at);
            Err(EncodeError { version, reason })
        }
    }
}
