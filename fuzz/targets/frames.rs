//! Requests and replies: their cutting into frames, the guard, and then the decoder that it protects.
#![no_main]

use bytes::{BufMut, Bytes, BytesMut};
use kafka_protocol::messages::*;
use kafka_protocol::protocol::{Decodable, Request};
use ringway::network::fuzzing::{Arrival, FRAME_MAX_BYTES, check_cutting};
use ringway::protocol::fuzzing::{Field, Kind, LAYOUTS, Layout, REPLY_LAYOUTS};
use ringway::protocol::{self, ELEMENT_MAX_BYTES, EXAMINE_KEY, Malformed, RequestHead, examine};
use ringway_fuzz::{HEAP, Seeds, after, joined, parts, target};

const ELEMENTS_MAX: usize = 10_000;
/// The first slice of a frame allocates its shared count.
const SLACK_BYTES: usize = 64;

target! {
    request: || seeds(LAYOUTS, true),
    reply: || seeds(REPLY_LAYOUTS, false),
    examine_request: || vec![after(b"RW\0\0\0\0\0\x07\xff\xff", examine::encode_request(Some("group")).unwrap())],
    examine_reply: || vec![examine::encode_response(7, 0, b"{}")[8..].to_vec()],
    cutting: cutting_seeds,
}

macro_rules! by_key {
    ($key:expr, $check:ident $arguments:tt, $($request:ident)+) => {
        match $key {
            $($request::KEY => $check::<$request> $arguments,)+
            _ => {}
        }
    };
}

fn request(input: &[u8]) {
    let frame = Bytes::copy_from_slice(input);
    let Ok(head) = RequestHead::parse(&frame) else { return };
    by_key!(head.api_key, check_request(&frame, head.version),
        AddOffsetsToTxnRequest AddPartitionsToTxnRequest AlterClientQuotasRequest AlterConfigsRequest
        AlterPartitionReassignmentsRequest AlterReplicaLogDirsRequest AlterUserScramCredentialsRequest
        ApiVersionsRequest ConsumerGroupDescribeRequest ConsumerGroupHeartbeatRequest CreateAclsRequest
        CreatePartitionsRequest CreateTopicsRequest DeleteAclsRequest DeleteGroupsRequest DeleteRecordsRequest
        DeleteTopicsRequest DescribeAclsRequest DescribeClientQuotasRequest DescribeClusterRequest
        DescribeConfigsRequest DescribeGroupsRequest DescribeLogDirsRequest DescribeProducersRequest
        DescribeQuorumRequest DescribeTopicPartitionsRequest DescribeTransactionsRequest
        DescribeUserScramCredentialsRequest ElectLeadersRequest EndTxnRequest FetchRequest FindCoordinatorRequest
        HeartbeatRequest IncrementalAlterConfigsRequest InitProducerIdRequest JoinGroupRequest LeaveGroupRequest
        ListConfigResourcesRequest ListGroupsRequest ListOffsetsRequest ListPartitionReassignmentsRequest
        ListTransactionsRequest MetadataRequest OffsetCommitRequest OffsetDeleteRequest OffsetFetchRequest
        OffsetForLeaderEpochRequest ProduceRequest SaslAuthenticateRequest SaslHandshakeRequest SyncGroupRequest
        TxnOffsetCommitRequest UnregisterBrokerRequest UpdateFeaturesRequest WriteTxnMarkersRequest);
}

fn check_request<R: Request>(frame: &Bytes, version: i16) {
    let guard = |end, elements_max| protocol::guard::<R>(frame.slice(..end), version, elements_max);
    let Ok(guarded) = guard(frame.len(), ELEMENTS_MAX) else { return };
    let (elements, promised_bytes, before_bytes) = (guarded.elements(), guarded.decoded_max_bytes(), HEAP.allocated());
    let Ok(_request) = guarded.decode() else { return };
    assert!(HEAP.allocated() <= before_bytes + promised_bytes + SLACK_BYTES, "decoding took more than was reserved");
    assert!(elements == 0 || matches!(guard(frame.len(), elements - 1), Err(Malformed::TooManyElements { .. })));

    // The crate's header is stricter about the client id.
    let mut rest = frame.clone();
    if RequestHeader::decode(&mut rest, R::header_version(version)).is_ok() {
        R::decode(&mut rest, version).expect("the guard and the crate agree on where the body starts");
        let end = frame.len() - rest.len();
        assert!(guard(end, elements).is_ok() && guard(end - 1, elements).is_err(), "and on where it ends");
    }
}

fn reply(input: &[u8]) {
    let [_, key, _, version, body @ ..] = input else { return };
    by_key!(i16::from(*key), check_reply(&Bytes::copy_from_slice(body), i16::from(*version)),
        ProduceRequest FetchRequest MetadataRequest SaslHandshakeRequest ApiVersionsRequest CreateTopicsRequest
        DeleteTopicsRequest);
}

fn check_reply<R: Request>(body: &Bytes, version: i16) {
    let decode = |end| protocol::decode_reply::<R>(body.slice(..end), version, ELEMENTS_MAX);
    let before_bytes = HEAP.allocated();
    let Ok(_reply) = decode(body.len()) else { return };
    assert!(HEAP.allocated() <= before_bytes + body.len() * ELEMENT_MAX_BYTES + SLACK_BYTES);
    let mut rest = body.clone();
    R::Response::decode(&mut rest, version).unwrap();
    let end = body.len() - rest.len();
    assert!(decode(end).is_ok(), "the guard reads no further than the crate");
    assert!(!matches!(decode(end - 1), Ok(_) | Err(Malformed::Undecodable(_))), "and no less far");
}

fn examine_request(input: &[u8]) {
    let frame = Bytes::copy_from_slice(input);
    let Some(head) = RequestHead::parse(&frame).ok().filter(|head| head.api_key == EXAMINE_KEY) else { return };
    if let Ok(group) = examine::decode_request(frame, head.version) {
        assert!(ringway_fuzz::holds(input, &examine::encode_request(group.as_deref()).unwrap()));
    }
}

fn examine_reply(input: &[u8]) {
    if let Some((error_code, chart)) = examine::decode_response(input) {
        assert!(input.starts_with(&examine::encode_response(7, error_code, chart)[8..]));
    }
}

/// The parts are flags and the reads' sizes, and then what is sent. An input is too short for a large frame, so each
/// part that is only a size stands for a whole one.
fn cutting(input: &[u8]) {
    const SENT_MAX_BYTES: usize = 3 * FRAME_MAX_BYTES;
    let [[flags, reads @ ..], ref rest @ ..] = parts(input)[..] else { return };
    let pieces = Vec::from_iter(reads.iter().map(|read| usize::from(read & 15) << (read >> 4)));
    let mut sent = Vec::new();
    for (number, part) in rest.iter().enumerate() {
        sent.extend_from_slice(part);
        let size_bytes = <[u8; 4]>::try_from(*part).map_or(0, u32::from_be_bytes) as usize;
        if sent.len() + size_bytes <= SENT_MAX_BYTES {
            sent.extend_from_slice(&[number as u8, 0, 0, 1, 0xff].repeat(size_bytes / 5 + 1)[..size_bytes]);
        }
    }
    check_cutting(&sent, &Arrival { pieces: &pieces, is_tight: flags & 1 > 0, is_peer: flags & 2 > 0 });
}

fn cutting_seeds() -> Seeds {
    let sizes = [9, 48 << 10, (48 << 10) + 1, 0, 1, FRAME_MAX_BYTES as u32].map(|size| size.to_be_bytes().to_vec());
    let seed = |flags| joined([vec![flags, 1, 0, 2, 0x81, 0, 0xf1]].into_iter().chain(sizes.clone()));
    (0..4).map(seed).collect()
}

/// Each version of each layout, with one element in every list and every tagged field present.
fn seeds(layouts: &[Layout], has_header: bool) -> Seeds {
    let seed = |layout: &Layout, version| {
        let mut writer = Writer { version, is_flexible: layout.is_flexible(version), out: BytesMut::new() };
        writer.out.put_i16(layout.api_key);
        writer.out.put_i16(version);
        if has_header {
            writer.out.put_slice(b"\0\0\0\x07\0\x02id");
            writer.fields(&[]);
        }
        writer.fields(layout.fields);
        writer.out.to_vec()
    };
    layouts.iter().flat_map(|layout| layout.versions.clone().map(move |version| seed(layout, version))).collect()
}

struct Writer {
    version: i16,
    is_flexible: bool,
    out: BytesMut,
}

impl Writer {
    fn fields(&mut self, fields: &[Field]) {
        let present = fields.iter().filter(|field| field.exists_in(self.version));
        let (tagged, plain): (Vec<_>, Vec<_>) = present.partition(|field| field.tag.is_some());
        plain.iter().for_each(|field| self.value(&field.kind));
        if self.is_flexible {
            self.out.put_u8(tagged.len() as u8);
        }
        for field in tagged {
            self.out.put_slice(&[field.tag.unwrap() as u8, 0]);
            let start = self.out.len();
            self.value(&field.kind);
            self.out[start - 1] = (self.out.len() - start) as u8;
        }
    }

    fn value(&mut self, kind: &Kind) {
        match *kind {
            Kind::Fixed(size_bytes) => self.out.put_bytes(1, size_bytes.into()),
            Kind::Text => self.one(2, &Kind::Fixed(1)),
            Kind::Blob => self.one(4, &Kind::Fixed(1)),
            Kind::Array(element) => self.one(4, element),
            Kind::Struct(fields) => self.fields(fields),
            Kind::Optional(fields) => {
                self.out.put_u8(1);
                self.fields(fields);
            }
        }
    }

    fn one(&mut self, classic_bytes: usize, element: &Kind) {
        if self.is_flexible {
            self.out.put_u8(2)
        } else {
            self.out.put_uint(1, classic_bytes)
        }
        self.value(element);
    }
}
