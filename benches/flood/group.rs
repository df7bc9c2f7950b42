//! Consumer groups: a flood of offset commits, and the time that a large classic group takes to form.

use std::collections::HashMap;
use std::io::Write;
use std::net::{SocketAddr, TcpStream};
use std::sync::Barrier;
use std::time::{Duration, Instant};

use bytes::Bytes;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::consumer_protocol_assignment::TopicPartition;
use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::leave_group_request::MemberIdentity;
use kafka_protocol::messages::offset_commit_request::{OffsetCommitRequestPartition, OffsetCommitRequestTopic};
use kafka_protocol::messages::sync_group_request::SyncGroupRequestAssignment;
use kafka_protocol::messages::{
    ConsumerProtocolAssignment, ConsumerProtocolSubscription, FindCoordinatorRequest, GroupId, HeartbeatRequest,
    JoinGroupRequest, JoinGroupResponse, LeaveGroupRequest, OffsetCommitRequest, OffsetCommitResponse,
    OffsetFetchRequest, SyncGroupRequest,
};
use kafka_protocol::protocol::{Decodable, Encodable, StrBytes};

use crate::connection::{Call, Retries, call, check, connect, decode, frame, receive, resolve};
use crate::measure::{Measurement, Meter, Tally};
use crate::replay::{Limit, SmallReplies, Stream, replay};
use crate::topic::Topic;
use crate::{Result, threads};

const COMMITTING_GROUPS: usize = 50;
/// A client's 3 s would be all that the time to settle showed.
const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(10);
const BEFORE_JOINING: Duration = Duration::from_millis(100);
const SESSION_TIMEOUT_MS: i32 = 45_000;
const SETTLE_TIMEOUT: Duration = Duration::from_secs(60);
const CONSUMER_PROTOCOL_VERSION: i16 = 1;

impl Call for FindCoordinatorRequest {
    const VERSION: i16 = 3;
}

impl Call for OffsetFetchRequest {
    const VERSION: i16 = 7;
}

impl Call for OffsetCommitRequest {
    const VERSION: i16 = 9;
}

impl Call for JoinGroupRequest {
    const VERSION: i16 = 9;
}

impl Call for SyncGroupRequest {
    const VERSION: i16 = 5;
}

impl Call for HeartbeatRequest {
    const VERSION: i16 = 4;
}

impl Call for LeaveGroupRequest {
    const VERSION: i16 = 5;
}

/// Returns the group's coordinator, once that exists and has loaded its state.
fn await_coordinator(broker: SocketAddr, name: String) -> Result<(SocketAddr, GroupId)> {
    let (socket, group, retries) = (connect(broker)?, GroupId(name.into()), Retries::start());
    let find = FindCoordinatorRequest::default().with_key(group.0.clone());
    let coordinator = loop {
        let found = call(&socket, &find)?;
        if retries.succeeded("FindCoordinator", found.error_code)? {
            break resolve(&found.host, found.port)?;
        }
    };
    let socket = connect(coordinator)?;
    let fetch = OffsetFetchRequest::default().with_group_id(group.clone()).with_topics(None);
    while !retries.succeeded("OffsetFetch", call(&socket, &fetch)?.error_code)? {}
    Ok((coordinator, group))
}

fn commit(group: GroupId, topic: &Topic, offsets: impl Iterator<Item = (i32, i64)>) -> Result<Vec<u8>> {
    let partitions = offsets.map(|(index, offset)| {
        OffsetCommitRequestPartition::default().with_partition_index(index).with_committed_offset(offset)
    });
    let offsets =
        OffsetCommitRequestTopic::default().with_name(topic.wire_name()).with_partitions(partitions.collect());
    frame(&OffsetCommitRequest::default().with_group_id(group).with_topics(vec![offsets]))
}

/// Returns how many offsets were committed.
fn check_commit(response: &OffsetCommitResponse) -> Result<u64> {
    let partitions = response.topics.iter().flat_map(|topic| &topic.partitions);
    partitions.map(|partition| check("OffsetCommit", partition.error_code).map(|()| 1)).sum()
}

/// Commits a consumer's offsets without making it wait, as auto-commit does.
pub struct Committer<'a> {
    coordinator: TcpStream,
    group: GroupId,
    topic: &'a Topic,
    is_unanswered: bool,
}

impl<'a> Committer<'a> {
    pub fn find(broker: SocketAddr, group: String, topic: &'a Topic) -> Result<Self> {
        let (coordinator, group) = await_coordinator(broker, group)?;
        Ok(Self { coordinator: connect(coordinator)?, group, topic, is_unanswered: false })
    }

    pub fn send(&mut self, offsets: &HashMap<i32, i64>) -> Result<()> {
        self.check_last()?;
        let offsets = offsets.iter().map(|(&partition, &offset)| (partition, offset));
        self.coordinator.write_all(&commit(self.group.clone(), self.topic, offsets)?)?;
        self.is_unanswered = true;
        Ok(())
    }

    pub fn check_last(&mut self) -> Result<()> {
        if std::mem::take(&mut self.is_unanswered) {
            check_commit(&receive::<OffsetCommitRequest>(&self.coordinator)?)?;
        }
        Ok(())
    }
}

/// Each connection commits every partition of `topic`, over and over, for a group of its own.
pub fn commit_flood(broker: SocketAddr, topic: &Topic, limit: Limit, meter: Meter) -> Result<Measurement> {
    let mut routes = Vec::new();
    for index in 0..COMMITTING_GROUPS {
        let (coordinator, group) = await_coordinator(broker, format!("flood-commits-{index}"))?;
        routes.push((coordinator, [commit(group, topic, (0..topic.partitions).map(|index| (index, 1)))?]));
    }
    let count = |reply: &[u8], tally: &mut Tally| {
        tally.records += check_commit(&decode::<OffsetCommitRequest>(reply)?)?;
        Ok(())
    };
    let streams = routes.iter().map(|(coordinator, own)| Stream::open(*coordinator, own, 0, SmallReplies::new(count)));
    replay(streams.collect::<Result<_>>()?, limit, meter)
}

/// Starts one member for each partition, all at once, and times them until each holds its one.
pub fn settle(broker: SocketAddr, topic: &Topic) -> Result<Duration> {
    // Work left from a new topic or from the group before would count against this one.
    std::thread::sleep(BEFORE_JOINING);
    let (coordinator, group) = await_coordinator(broker, format!("flood-{:08x}", fastrand::u32(..)))?;
    let mut members = (0..topic.partitions)
        .map(|_| Ok(Member { socket: connect(coordinator)?, group: &group, topic, id: StrBytes::default() }))
        .collect::<Result<Vec<_>>>()?;

    let start = Barrier::new(members.len());
    let spans = threads::each(&mut members, |member| {
        start.wait();
        let started = Instant::now();
        member.take_part().map(|()| started..Instant::now())
    })?;

    let leaving = members.iter().map(|member| MemberIdentity::default().with_member_id(member.id.clone()));
    let leave = LeaveGroupRequest::default().with_group_id(group.clone()).with_members(leaving.collect());
    check("LeaveGroup", call(&connect(coordinator)?, &leave)?.error_code)?;
    let (first, last) = (spans.iter().map(|span| span.start).min(), spans.iter().map(|span| span.end).max());
    Ok(first.zip(last).map(|(first, last)| last - first).unwrap_or_default())
}

struct Member<'a> {
    socket: TcpStream,
    group: &'a GroupId,
    topic: &'a Topic,
    id: StrBytes,
}

impl Member<'_> {
    /// Joins, and rejoins when told to, until it is assigned a partition.
    fn take_part(&mut self) -> Result<()> {
        let deadline = Instant::now() + SETTLE_TIMEOUT;
        let mut generation = None;
        while Instant::now() < deadline {
            if let Some(current) = generation {
                std::thread::sleep(HEARTBEAT_INTERVAL);
                let heartbeat = HeartbeatRequest::default()
                    .with_group_id(self.group.clone())
                    .with_member_id(self.id.clone())
                    .with_generation_id(current);
                generation = is_stable("Heartbeat", call(&self.socket, &heartbeat)?.error_code)?.then_some(current);
                continue;
            }
            let joined = self.join()?;
            match self.sync(&joined)? {
                Some(assignment) if !assignment.assigned_partitions.is_empty() => return Ok(()),
                Some(_) => generation = Some(joined.generation_id),
                None => {}
            }
        }
        Err(format!("the group did not settle within {SETTLE_TIMEOUT:?}").into())
    }

    fn join(&mut self) -> Result<JoinGroupResponse> {
        let subscription = ConsumerProtocolSubscription::default().with_topics(vec![self.topic.wire_name().0]);
        let protocol =
            JoinGroupRequestProtocol::default().with_name("range".into()).with_metadata(embed(&subscription)?);
        let request = JoinGroupRequest::default()
            .with_group_id(self.group.clone())
            .with_member_id(self.id.clone())
            .with_session_timeout_ms(SESSION_TIMEOUT_MS)
            .with_rebalance_timeout_ms(SESSION_TIMEOUT_MS)
            .with_protocol_type("consumer".into())
            .with_protocols(vec![protocol]);
        let mut response = call(&self.socket, &request)?;
        if response.error_code == ResponseError::MemberIdRequired.code() {
            response = call(&self.socket, &request.with_member_id(response.member_id))?;
        }
        check("JoinGroup", response.error_code)?;
        self.id = response.member_id.clone();
        Ok(response)
    }

    /// `None` when another rebalance has begun. The leader hands out nothing until all are present.
    fn sync(&self, joined: &JoinGroupResponse) -> Result<Option<ConsumerProtocolAssignment>> {
        let is_complete = joined.members.len() == self.topic.partitions as usize;
        let mut assignments = Vec::new();
        for (partition, member) in (0..).zip(&joined.members) {
            let own = TopicPartition::default().with_topic(self.topic.wire_name()).with_partitions(vec![partition]);
            let assignment = ConsumerProtocolAssignment::default().with_assigned_partitions(if is_complete {
                vec![own]
            } else {
                Vec::new()
            });
            assignments.push(
                SyncGroupRequestAssignment::default()
                    .with_member_id(member.member_id.clone())
                    .with_assignment(embed(&assignment)?),
            );
        }
        let request = SyncGroupRequest::default()
            .with_group_id(self.group.clone())
            .with_member_id(self.id.clone())
            .with_generation_id(joined.generation_id)
            .with_protocol_type(joined.protocol_type.clone())
            .with_protocol_name(joined.protocol_name.clone())
            .with_assignments(assignments);
        let response = call(&self.socket, &request)?;
        if !is_stable("SyncGroup", response.error_code)? {
            return Ok(None);
        }
        let mut body = response.assignment.get(2..).ok_or("SyncGroup returned no assignment")?;
        Ok(Some(ConsumerProtocolAssignment::decode(&mut body, CONSUMER_PROTOCOL_VERSION)?))
    }
}

fn is_stable(request_name: &str, error_code: i16) -> Result<bool> {
    if error_code == ResponseError::RebalanceInProgress.code() {
        return Ok(false);
    }
    check(request_name, error_code).map(|()| true)
}

/// A message of the consumer protocol, as it travels inside a group request: version first.
fn embed(message: &impl Encodable) -> Result<Bytes> {
    let mut bytes = CONSUMER_PROTOCOL_VERSION.to_be_bytes().to_vec();
    message.encode(&mut bytes, CONSUMER_PROTOCOL_VERSION)?;
    Ok(bytes.into())
}
