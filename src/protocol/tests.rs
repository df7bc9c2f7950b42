//! The guard against the crate that it protects, and the framing around both.
//!
//! Bodies are drawn at random from the layout table. If the table were wrong about a field, the crate would
//! not read such a body to its last byte and write the same bytes back.

use bytes::{BufMut, Bytes, BytesMut};
use fastrand::Rng;
use kafka_protocol::messages::*;
use kafka_protocol::protocol::{Encodable, HeaderVersion, Request, StrBytes};

use super::layout::{Field, Kind, Layout};
use super::layouts::{LAYOUTS, REPLY_LAYOUTS};
use super::*;

const ELEMENTS_MAX: usize = 10_000;
const UNKNOWN_TAG: u8 = 99;

/// Calls a generic function for each request type, and gives the results.
macro_rules! for_every_request {
    ($function:ident) => {
        for_every_request!($function:
        ProduceRequest FetchRequest ListOffsetsRequest MetadataRequest OffsetCommitRequest OffsetFetchRequest
        FindCoordinatorRequest JoinGroupRequest HeartbeatRequest LeaveGroupRequest SyncGroupRequest
        DescribeGroupsRequest ListGroupsRequest SaslHandshakeRequest ApiVersionsRequest CreateTopicsRequest
        DeleteTopicsRequest DeleteRecordsRequest InitProducerIdRequest OffsetForLeaderEpochRequest
        AddPartitionsToTxnRequest AddOffsetsToTxnRequest EndTxnRequest WriteTxnMarkersRequest TxnOffsetCommitRequest
        DescribeAclsRequest CreateAclsRequest DeleteAclsRequest DescribeConfigsRequest AlterConfigsRequest
        AlterReplicaLogDirsRequest DescribeLogDirsRequest SaslAuthenticateRequest CreatePartitionsRequest
        CreateDelegationTokenRequest RenewDelegationTokenRequest ExpireDelegationTokenRequest
        DescribeDelegationTokenRequest DeleteGroupsRequest ElectLeadersRequest IncrementalAlterConfigsRequest
        AlterPartitionReassignmentsRequest ListPartitionReassignmentsRequest OffsetDeleteRequest
        DescribeClientQuotasRequest AlterClientQuotasRequest DescribeUserScramCredentialsRequest
        AlterUserScramCredentialsRequest VoteRequest BeginQuorumEpochRequest EndQuorumEpochRequest
        DescribeQuorumRequest AlterPartitionRequest UpdateFeaturesRequest EnvelopeRequest FetchSnapshotRequest
        DescribeClusterRequest DescribeProducersRequest BrokerRegistrationRequest BrokerHeartbeatRequest
        UnregisterBrokerRequest DescribeTransactionsRequest ListTransactionsRequest AllocateProducerIdsRequest
        ConsumerGroupHeartbeatRequest ConsumerGroupDescribeRequest ControllerRegistrationRequest
        GetTelemetrySubscriptionsRequest PushTelemetryRequest AssignReplicasToDirsRequest ListConfigResourcesRequest
        DescribeTopicPartitionsRequest ShareGroupHeartbeatRequest ShareGroupDescribeRequest ShareFetchRequest
        ShareAcknowledgeRequest AddRaftVoterRequest RemoveRaftVoterRequest UpdateRaftVoterRequest
        InitializeShareGroupStateRequest ReadShareGroupStateRequest WriteShareGroupStateRequest
        DeleteShareGroupStateRequest ReadShareGroupStateSummaryRequest DescribeShareGroupOffsetsRequest
        AlterShareGroupOffsetsRequest DeleteShareGroupOffsetsRequest
        )
    };
    ($function:ident: $($request:ident)+) => { [$($function::<$request>()),+] };
}

/// Writes random bodies in canonical form, and counts their elements as the guard should.
struct Writer<'a> {
    rng: &'a mut Rng,
    version: i16,
    flexible: bool,
    out: Vec<u8>,
    elements: usize,
}

impl Writer<'_> {
    fn fields(&mut self, fields: &[Field]) {
        let version = self.version;
        let present = || fields.iter().filter(|field| field.exists_in(version));
        present().filter(|field| field.tag.is_none()).for_each(|field| self.value(&field.kind));
        if !self.flexible {
            return;
        }
        let mut known: Vec<_> = present().filter(|field| field.tag.is_some() && self.rng.bool()).collect();
        known.sort_by_key(|field| field.tag);
        let unknown = usize::from(self.rng.u8(..4) == 0);
        self.out.push((known.len() + unknown) as u8);
        self.elements += known.len() + 2 * unknown;
        for field in known {
            self.out.extend([field.tag.unwrap() as u8, 0]);
            let start = self.out.len();
            self.value(&field.kind);
            self.out[start - 1] = (self.out.len() - start) as u8;
        }
        self.out.extend([UNKNOWN_TAG, 2, 0xff, 0xff].repeat(unknown));
    }

    fn value(&mut self, kind: &Kind) {
        match *kind {
            // Ones are valid in every type, booleans included, and are no tagged field's default.
            Kind::Fixed(size_bytes) => self.out.put_bytes(1, size_bytes.into()),
            Kind::Text | Kind::Blob => {
                let size_bytes = self.length(if matches!(kind, Kind::Text) { 2 } else { 4 });
                self.out.put_bytes(b'a', size_bytes);
            }
            Kind::Array(element) => {
                let count = self.length(4);
                self.elements += count;
                (0..count).for_each(|_| self.value(element));
            }
            Kind::Struct(fields) => self.fields(fields),
            Kind::Optional(_) if self.rng.bool() => self.out.put_i8(-1),
            Kind::Optional(fields) => {
                self.out.put_i8(1);
                self.fields(fields);
            }
        }
    }

    fn length(&mut self, classic_bytes: usize) -> usize {
        let length = self.rng.u8(1..=3);
        if self.flexible {
            self.out.push(length + 1);
        } else {
            self.out.put_uint(length.into(), classic_bytes);
        }
        length.into()
    }
}

fn random_body<R: Request>(rng: &mut Rng, version: i16) -> (Vec<u8>, usize) {
    random_fields(rng, Layout::find(R::KEY, version).unwrap(), version)
}

fn random_fields(rng: &mut Rng, layout: &Layout, version: i16) -> (Vec<u8>, usize) {
    let mut writer = Writer { rng, version, flexible: layout.is_flexible(version), out: Vec::new(), elements: 0 };
    writer.fields(layout.fields);
    (writer.out, writer.elements)
}

fn header<R: Request>(version: i16) -> RequestHeader {
    RequestHeader::default().with_request_api_key(R::KEY).with_request_api_version(version).with_correlation_id(7)
}

fn frame_with<R: Request>(header: &RequestHeader, body: &[u8]) -> Bytes {
    let mut frame = BytesMut::new();
    header.encode(&mut frame, R::header_version(header.request_api_version)).unwrap();
    frame.put_slice(body);
    frame.freeze()
}

fn frame<R: Request>(version: i16, body: &[u8]) -> Bytes {
    frame_with::<R>(&header::<R>(version), body)
}

#[test]
fn the_table_matches_the_crate_for_every_request_and_version() {
    fn compare<R: Request>() -> i16 {
        let mut rng = Rng::with_seed(1);
        assert_eq!(Layout::find(R::KEY, R::VERSIONS.min).unwrap().versions, R::VERSIONS.min..=R::VERSIONS.max);
        for version in (R::VERSIONS.min..=R::VERSIONS.max).flat_map(|version| [version; 8]) {
            let (body, elements) = random_body::<R>(&mut rng, version);
            let guarded = guard::<R>(frame::<R>(version, &body), version, ELEMENTS_MAX).unwrap();
            assert_eq!(guarded.elements(), elements);
            let mut written = Vec::new();
            guarded.decode().unwrap().encode(&mut written, version).unwrap();
            assert_eq!(written, body, "key {} version {version}", R::KEY);
        }
        R::KEY
    }
    assert!(LAYOUTS.iter().map(|layout| layout.api_key).eq(for_every_request!(compare)));
}

#[test]
fn the_table_matches_the_crate_for_every_reply_that_the_commands_read() {
    fn compare<R: Request>() -> i16 {
        let mut rng = Rng::with_seed(1);
        for version in (R::VERSIONS.min..=R::VERSIONS.max).flat_map(|version| [version; 8]) {
            let (body, elements) = random_fields(&mut rng, Layout::of_reply(R::KEY, version).unwrap(), version);
            let decode = |elements_max| decode_reply::<R>(body.clone().into(), version, elements_max);
            let mut written = Vec::new();
            decode(elements).unwrap().encode(&mut written, version).unwrap();
            assert_eq!(written, body, "key {} version {version}", R::KEY);
            assert!(decode(elements - 1).is_err());
        }
        R::KEY
    }
    let keys = for_every_request!(compare:
        ProduceRequest FetchRequest MetadataRequest SaslHandshakeRequest ApiVersionsRequest CreateTopicsRequest
        DeleteTopicsRequest);
    assert!(REPLY_LAYOUTS.iter().map(|layout| layout.api_key).eq(keys));
}

#[test]
fn on_damaged_requests_the_guard_and_the_crate_stop_at_the_same_byte() {
    fn compare<R: Request>() {
        let mut rng = Rng::with_seed(2);
        for version in (R::VERSIONS.min..=R::VERSIONS.max).flat_map(|version| [version; 40]) {
            let (mut body, _) = random_body::<R>(&mut rng, version);
            body.put_bytes(0, 16);
            for _ in 0..rng.usize(1..4) {
                let at = rng.usize(..body.len());
                body[at] = if rng.bool() { rng.u8(..4) } else { rng.u8(..) };
            }
            let passes = |body: &[u8]| guard::<R>(frame::<R>(version, body), version, ELEMENTS_MAX).is_ok();
            let mut unread = &body[..];
            if passes(&body) && R::decode(&mut unread, version).is_ok() {
                let read = &body[..body.len() - unread.len()];
                assert!(passes(read), "key {} version {version}", R::KEY);
                assert!(read.split_last().is_none_or(|(_, cut)| !passes(cut)), "key {} version {version}", R::KEY);
            }
        }
    }
    for_every_request!(compare);
}

#[test]
fn a_count_beyond_the_frame_is_refused_before_anything_is_allocated() {
    let refusal =
        |version, body| decode::<MetadataRequest>(frame::<MetadataRequest>(version, body), version, usize::MAX);
    let count = i32::MAX as usize;
    assert_eq!(refusal(1, &[0x7f, 0xff, 0xff, 0xff]), Err(Malformed::CountBeyondEnd { count, left_bytes: 0 }));
    assert_eq!(refusal(9, &[0x80, 0x80, 0x80, 0x80, 0x08]), Err(Malformed::CountBeyondEnd { count, left_bytes: 0 }));
    assert_eq!(refusal(9, &[0xff; 6]), Err(Malformed::Varint));
    assert_eq!(refusal(1, &[0xff, 0xff, 0xff, 0xfe]), Err(Malformed::NegativeLength(-2)));
    assert_eq!(refusal(1, &[0xff; 4]).unwrap().topics, None);
    assert_eq!(refusal(99, &[]), Err(Malformed::Unsupported { api_key: 3, version: 99 }));
}

#[test]
fn a_count_cannot_hide_in_a_known_tagged_field_that_declares_no_size() {
    // The fixed fields, then one tagged field: tag 0, size 0, and a list of 127 offline folders.
    let body = [&[0; 22][..], &[1, 0, 0, 0x80, 0x01]].concat();
    let refusal = decode::<BrokerHeartbeatRequest>(frame::<BrokerHeartbeatRequest>(1, &body), 1, ELEMENTS_MAX);
    assert_eq!(refusal, Err(Malformed::CountBeyondEnd { count: 127, left_bytes: 0 }));
}

#[test]
fn the_cap_counts_all_lists_together_and_the_headers_tagged_fields() {
    let partitions = vec![produce_request::PartitionProduceData::default(); 3];
    let topic = produce_request::TopicProduceData::default().with_partition_data(partitions);
    let request = ProduceRequest::default().with_topic_data(vec![topic; 2]);
    let mut body = Vec::new();
    request.encode(&mut body, 9).unwrap();
    body.extend(b"trailing bytes");
    let header = header::<ProduceRequest>(9).with_unknown_tagged_field(5, Bytes::from_static(b"tag"));
    let frame = frame_with::<ProduceRequest>(&header, &body);

    assert_eq!(decode(frame.clone(), 9, 10), Ok(request));
    assert_eq!(decode::<ProduceRequest>(frame, 9, 9), Err(Malformed::TooManyElements { elements_max: 9 }));
}

#[test]
fn a_compact_string_is_no_longer_than_a_classic_one() {
    let with_name = |size_bytes| {
        let mut body = Vec::new();
        let name = StrBytes::from_string("n".repeat(size_bytes));
        ApiVersionsRequest::default().with_client_software_name(name).encode(&mut body, 3).unwrap();
        decode::<ApiVersionsRequest>(frame::<ApiVersionsRequest>(3, &body), 3, 0).err()
    };
    assert_eq!([32_767, 32_768].map(with_name), [None, Some(Malformed::StringTooLong(32_768))]);
}

#[test]
fn the_widest_elements_fit_the_memory_that_is_reserved_for_one() {
    assert!(size_of::<delete_acls_request::DeleteAclsFilter>() <= ELEMENT_MAX_BYTES);
    assert!(size_of::<create_acls_request::AclCreation>() <= ELEMENT_MAX_BYTES);
    assert!(size_of::<alter_user_scram_credentials_request::ScramCredentialUpsertion>() <= ELEMENT_MAX_BYTES);
}

#[test]
fn a_head_is_read_whatever_its_key_and_version() {
    let frame = Bytes::from_static(b"\x7f\x00\x00\x63\x00\x00\x00\x07\x00\x02id");
    let head = RequestHead { api_key: 0x7f00, version: 99, correlation_id: 7, client_id: Some("id".into()) };
    assert_eq!(RequestHead::parse(&frame), Ok(head));
    for cut in 0..frame.len() {
        assert!(matches!(RequestHead::parse(&frame.slice(..cut)), Err(Malformed::Truncated { .. })));
    }
}

#[test]
fn a_client_id_may_be_null_empty_or_not_utf8() {
    let client_id = |field: &[u8]| RequestHead::parse(&[&[0; 8], field].concat().into()).unwrap().client_id;
    assert_eq!(client_id(b"\xff\xff"), None);
    assert_eq!(client_id(b"\x00\x00"), Some("".into()));
    assert_eq!(client_id(b"\x00\x02a\xff"), Some("a\u{fffd}".into()));
}

#[test]
fn a_response_is_appended_with_its_size_and_the_header_of_its_version() {
    fn compare<R: Encodable + HeaderVersion + Default>(version: i16) {
        let mut message = Vec::new();
        ResponseHeader::default().with_correlation_id(7).encode(&mut message, R::header_version(version)).unwrap();
        R::default().encode(&mut message, version).unwrap();
        let mut out = BytesMut::from("earlier");
        encode_response(&mut out, 7, version, &R::default()).unwrap();
        assert_eq!(out, [&b"earlier"[..], &(message.len() as i32).to_be_bytes(), &message].concat());
    }
    compare::<ProduceResponse>(8);
    compare::<ProduceResponse>(9);
    compare::<ApiVersionsResponse>(3);
}

#[test]
fn a_response_that_does_not_encode_leaves_the_buffer_as_it_was() {
    let mut out = BytesMut::from("earlier");
    let response = MetadataResponse::default().with_cluster_id(Some(StrBytes::from_string("c".repeat(40_000))));
    assert!(encode_response(&mut out, 7, 2, &response).is_err());
    assert_eq!(out, "earlier");
}
