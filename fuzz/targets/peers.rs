//! What other nodes send: the quorum's frames and messages, and the replies of brokers.
#![no_main]

use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use kafka_protocol::messages::fetch_response::{
    AbortedTransaction, EpochEndOffset, FetchableTopicResponse, PartitionData,
};
use kafka_protocol::messages::{FetchRequest, FetchResponse, WriteTxnMarkersRequest};
use kafka_protocol::protocol::Encodable;
use ringway::checksum::crc32c;
use ringway::controller::{Command, NewTopic, Outcome};
use ringway::metadata::Record;
use ringway::peer::transactions::{Delivery, Errand, Inquiry, decision_of, leader_epochs_of};
use ringway::peer::{Reader, fetch, watermarks};
use ringway::protocol;
use ringway::quorum::fuzzing::{denial, encode_frame, preamble, read_frame, read_preamble};
use ringway::quorum::{Body, Input, Member, MemberChange, Message, Payload, Position, Request, RunId, Sender, Step};
use ringway::quorum::{Stored, Verdict};
use ringway::record::{self, BatchBuilder, Codec, Marker};
use ringway::transaction::{Claim, Decision, Producer, Protocol};
use ringway::types::LeaderEpoch;
use ringway_fuzz::quorum::{CLUSTER_ID, OWNER, Voter, member, records, snapshot};
use ringway_fuzz::{Seeds, after, joined, parts, target};
use uuid::Uuid;

const FRAME_MAX_BYTES: usize = 1 << 20;
const ELEMENTS_MAX: usize = 10_000;
const MESSAGES_MAX: usize = 16;
/// The topic `a` with its partitions 0 and 1, each without an error.
const RESULTS: &[u8] = b"\x02\x02a\x03\0\0\0\0\0\0\0\0\0\0\x01\0\0\0\0\0";

libfuzzer_sys::fuzz_mutator!(|buffer: &mut [u8], size_bytes: usize, max_bytes: usize, seed: u32| {
    ringway_fuzz::varints::mutate(buffer, size_bytes, max_bytes, seed)
});

target! {
    connection: || vec![after(&preamble(), encode_frame(&message(1, greeting())).unwrap()), denial("no")],
    payload: || bodies().into_iter().map(|body| postcard::to_stdvec(&message(1, body)).unwrap()).collect(),
    conversation: conversation_seeds,
    fetch_reply: fetch_seeds,
    inquiry_reply: || vec![after(b"\0\0\0\0\0\0\x02\x02t", RESULTS)],
    delivery_reply: || vec![after(b"\x02\0\0\0\0\0\0\0\x01", RESULTS)],
    markers: || vec![after(b"\0\x1b\0\x01\0\0\0\x07\xff\xff\0", encoded(&Delivery::request(&[delivery()]), 1))],
    watermarks_reply: || vec![[b"\0\0\0\0\x02\x02a\x02", &[0; 28][..]].concat()],
}

fn connection(mut input: &[u8]) {
    if read_preamble(&mut input).is_ok() {
        while read_frame(&mut input, FRAME_MAX_BYTES, &Arc::default()).is_ok() {}
    }
}

fn payload(input: &[u8]) {
    let read = |mut frame: &[u8]| read_frame(&mut frame, FRAME_MAX_BYTES, &Arc::default()).map(|(message, _)| message);
    let frame = [&(input.len() as u32).to_be_bytes(), &crc32c(input).to_be_bytes(), input].concat();
    if let Ok(message) = read(&frame) {
        // As bytes, because a quota may be NaN.
        let frame = encode_frame(&message).unwrap();
        assert_eq!(encode_frame(&read(&frame).unwrap()).unwrap(), frame);
    }
}

/// Messages from up to four peers, to a follower or to the leader. What the node stores, it must start from.
fn conversation(input: &[u8]) {
    let [role, input @ ..] = input else { return };
    let mut voter = Voter::start(vec![Stored::Base { owner: OWNER, snapshot: Some(snapshot(1)) }]).unwrap();
    if role & 1 == 1 {
        elect(&mut voter);
    }
    for part in parts(input).into_iter().take(MESSAGES_MAX) {
        let [flags, body @ ..] = part else { continue };
        let Ok(mut body) = postcard::from_bytes(body) else { continue };
        if let Body::Raft { to, .. } = &mut body {
            *to = member(0).raft_id();
        }
        let ticks = std::iter::repeat_n(Input::Tick, (flags >> 6).into());
        if ticks.chain([Input::Message(message(1 + flags % 4, body))]).try_for_each(|it| voter.step(it)).is_none() {
            return;
        }
    }
    assert!(Voter::start(voter.frames).is_some(), "the node cannot start from its own log");
}

fn elect(voter: &mut Voter) {
    let vote = |is_trial| Step::Vote { is_trial, is_granted: true, commit: Position::default() };
    (0..6).for_each(|_| voter.step(Input::Tick).unwrap());
    for step in [vote(true), vote(false), Step::Appended { index: 2, mismatch: None, commit: 1 }] {
        voter.step(Input::Message(message(1, raft(step)))).unwrap();
    }
    assert_eq!(voter.node.leading_term(), Some(2));
}

/// Where both read a reply, our reader finds what the protocol crate does.
fn fetch_reply(input: &[u8]) {
    let body = Bytes::copy_from_slice(input);
    let Ok((_, answers)) = fetch::Session::default().read_reply(Reader(body.clone())) else { return };
    let Ok(reply) = protocol::decode_reply::<FetchRequest>(body, fetch::VERSION, ELEMENTS_MAX) else { return };
    let first = reply.responses.first().and_then(|topic| Some((topic.topic_id, topic.partitions.first()?)));
    // After the first, they may part: the crate ignores the size that a known tagged field declares.
    if let Some((topic, partition)) = first {
        assert_eq!((answers[0].partition.topic.0, answers[0].partition.index), (topic, partition.partition_index));
        assert_eq!(answers[0].records, partition.records.clone().unwrap_or_default());
        assert!(answers[0].result.as_ref().ok().is_none_or(|it| it.high_watermark.0 == partition.high_watermark));
    }
}

fn answers_each<E: Errand>(errand: E, input: &[u8]) {
    let asked = errand.partitions().len();
    if let Ok(results) = E::read_reply(&[errand], Reader(Bytes::copy_from_slice(input))) {
        assert!(results.iter().map(Vec::len).eq([asked]));
    }
}

fn inquiry_reply(input: &[u8]) {
    let claim = Claim { id: "t".into(), producer: Producer::from_wire(1, 0), protocol: Protocol::V2 };
    answers_each(Inquiry { claim, partitions: delivery().partitions }, input);
}

fn delivery_reply(input: &[u8]) {
    answers_each(delivery(), input);
}

/// The tagged fields that are our own.
fn markers(input: &[u8]) {
    let request = protocol::decode::<WriteTxnMarkersRequest>(Bytes::copy_from_slice(input), 1, ELEMENTS_MAX);
    for marker in request.iter().flat_map(|request| &request.markers) {
        let decision = decision_of(marker);
        assert_eq!(decision_of(&Delivery::request(&[Delivery { decision, ..delivery() }]).markers[0]), decision);
        marker.topics.iter().for_each(|topic| assert_eq!(leader_epochs_of(topic).take(4).count(), 4));
    }
}

fn watermarks_reply(input: &[u8]) {
    let read = watermarks::read_reply(&[("a".into(), 0)], Reader(Bytes::copy_from_slice(input)));
    assert!(read.ok().is_none_or(|watermarks| watermarks.len() == 1));
}

fn delivery() -> Delivery {
    let marker = Marker { outcome: record::Outcome::Commit, coordinator_epoch: 1 };
    let decision = Decision { producer: Producer::from_wire(1, 0), marker, protocol: Protocol::V2, serial: Some(1) };
    Delivery { decision, partitions: vec![("a".into(), 0), ("a".into(), 1)], leader_epochs: vec![LeaderEpoch(1); 2] }
}

fn message(from: u8, body: Body) -> Message {
    let Member { node, directory, address, .. } = member(from);
    let (run, cluster_id) = (RunId(Uuid::from_u128(from.into())), Some(CLUSTER_ID.into()));
    Message { sender: Sender { node, directory, run, address, cluster_id, founding: Some(OWNER.directory) }, body }
}

fn raft(step: Step) -> Body {
    Body::Raft { to: member(0).raft_id(), term: 2, step }
}

fn greeting() -> Body {
    Body::Greeting { dialed: member(0).address.unwrap() }
}

fn bodies() -> Vec<Body> {
    let first = Position { index: 1, term: 1 };
    let entries = vec![
        (2, Payload::Records(Record::encode_all(&records()[2..]).into())),
        (2, Payload::Members(MemberChange::Put(member(3)))),
    ];
    let steps = [
        Step::Append { after: first, entries, commit: 3 },
        Step::Appended { index: 2, mismatch: Some(first), commit: 1 },
        Step::Heartbeat { commit: 1 },
        Step::Alive { commit: 1 },
        Step::Campaign { is_trial: false, is_handover: true, last: first, commit: first },
        Step::Vote { is_trial: true, is_granted: true, commit: first },
        Step::Snapshot(snapshot(5)),
        Step::TakeOver,
    ];
    let configs = vec![("cleanup.policy".into(), Some("compact".into()))];
    let topics = vec![NewTopic { name: "b".into(), partitions: Some(2), configs, ..NewTopic::default() }];
    // In postcard, runs of small numbers are lists of one element, and present options.
    let fills = [&[0][..], &[1], &[1, 0], &[1, 1, 0]].map(|fill| fill.repeat(200));
    let filled = (0..32).flat_map(|variant| fills.iter().map(move |fill| after(&[variant], fill)));
    let commands = filled.filter_map(|bytes| postcard::from_bytes(&bytes).ok());
    let requests = commands.chain([Command::CreateTopics { topics, validate_only: false }]).map(Request::Change);
    let others = [
        greeting(),
        Body::Welcome { dialed: member(1).address.unwrap(), has_partitions: false },
        Body::Refusal { reason: "no".into(), is_final: false },
        Body::Challenge { rival: RunId(Uuid::nil()) },
        Body::Answer { id: 1, verdict: Some(Verdict { index: 1, term: 1, outcome: Ok(Outcome::Done) }) },
    ];
    let requests = requests.chain([Request::DescribeQuorum]).map(|request| Body::Request { id: 1, request });
    steps.map(raft).into_iter().chain(others).chain(requests).collect()
}

fn conversation_seeds() -> Seeds {
    let part = |body: &Body| after(&[0], postcard::to_stdvec(body).unwrap());
    let last = |index| part(&raft(Step::Appended { index, mismatch: None, commit: 2 }));
    let talks = bodies().into_iter().map(|body| joined([part(&body), last(3), last(4)]));
    talks.flat_map(|talk| [0, 1].map(|role| after(&[role], &talk))).collect()
}

fn fetch_seeds() -> Seeds {
    let partition = PartitionData::default()
        .with_log_start_offset(0)
        .with_diverging_epoch(EpochEndOffset::default().with_epoch(1).with_end_offset(5))
        .with_aborted_transactions(Some(vec![AbortedTransaction::default()]))
        .with_records(Some(BatchBuilder::new(Codec::None).finish()));
    let topic = FetchableTopicResponse::default().with_partitions(vec![partition; 2]);
    vec![encoded(&FetchResponse::default().with_session_id(1).with_responses(vec![topic]), fetch::VERSION)]
}

fn encoded(message: &impl Encodable, version: i16) -> Vec<u8> {
    let mut bytes = BytesMut::new();
    message.encode(&mut bytes, version).unwrap();
    bytes.to_vec()
}
