//! A coordinator on a virtual clock, with a log that it can be loaded from again.

mod bounds;
mod classic;
mod consumers;
mod offsets;
mod replay;
mod states;

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::net::Ipv4Addr;
use std::sync::Arc;

use bytes::Bytes;
use kafka_protocol::ResponseError::{self, *};
use kafka_protocol::messages::consumer_group_heartbeat_request::TopicPartitions;
use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::leave_group_request::MemberIdentity;
use kafka_protocol::messages::list_groups_response::ListedGroup;
use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestGroup;
use kafka_protocol::messages::offset_fetch_response::OffsetFetchResponseTopics;
use kafka_protocol::messages::sync_group_request::SyncGroupRequestAssignment;
use kafka_protocol::messages::*;
use uuid::Uuid;

use super::codec::Writer;
use super::topics::{Partitions, by_topic};
use super::*;
use crate::config::{BrokerConfig, GroupConfig};
use crate::types::{Now, PartitionId, TopicId};

const GROUP: &str = "group";
const SESSION_MS: u64 = 10_000;
const REBALANCE_MS: u64 = 30_000;
const CONSUMER_SESSION_MS: u64 = 45_000;

#[derive(Default)]
struct TestTopics(BTreeMap<String, (TopicId, i32)>);

impl Topics for TestTopics {
    fn find(&self, name: &str) -> Option<(TopicId, i32)> {
        self.0.get(name).copied()
    }

    fn name_of(&self, id: TopicId) -> Option<&str> {
        self.0.iter().find(|(_, topic)| topic.0 == id).map(|(name, _)| &**name)
    }

    fn names(&self) -> Box<dyn Iterator<Item = &str> + '_> {
        Box::new(self.0.keys().map(|name| &**name))
    }
}

struct World {
    config: Arc<GroupConfig>,
    coordinator: Coordinator,
    topics: TestTopics,
    now: Now,
    version: i16,
    log: Vec<(Vec<u8>, Vec<u8>)>,
    replies: BTreeMap<Token, Result<Response, ResponseError>>,
    /// Numbers tokens, topics and loads.
    serial: usize,
}

impl World {
    /// With a topic "a" of four partitions, and no delay before a rebalance or an assignment.
    fn new() -> Self {
        Self::with(&[])
    }

    fn with(settings: &[(&str, &str)]) -> Self {
        let quick = [("group.initial.rebalance.delay.ms", "0"), ("group.consumer.assignment.interval.ms", "0")];
        let config = BrokerConfig::from_pairs(&[&quick[..], settings].concat()).unwrap().groups;
        let mut world = Self {
            coordinator: Coordinator::new(config.clone(), 0),
            config,
            topics: TestTopics::default(),
            now: Now { monotonic_ms: 0, wall_ms: 1_700_000_000_000 },
            version: 9,
            log: Vec::new(),
            replies: BTreeMap::new(),
            serial: 0,
        };
        world.create_topic("a", 4);
        world.restart();
        world
    }

    fn step(&mut self, call: impl FnOnce(&mut Coordinator, &mut Step)) {
        let mut effects = Effects::default();
        let room_bytes = self.config.memory_bytes.saturating_sub(self.coordinator.size_bytes());
        call(
            &mut self.coordinator,
            &mut Step { now: self.now, topics: &self.topics, room_bytes, effects: &mut effects },
        );
        for record in effects.records {
            let (mut key, mut value) = (Vec::new(), Vec::new());
            record.encode(&mut key, &mut value);
            assert_eq!(decode(&key, &value), record);
            self.log.push((key, value));
        }
        for (token, reply) in effects.replies {
            assert!(self.replies.insert(token, reply.map_err(|error| error.kind)).is_none(), "a second reply");
        }
    }

    fn wait(&mut self, duration_ms: u64) {
        let end_ms = self.now.monotonic_ms + duration_ms;
        loop {
            let due_ms = self.coordinator.next_deadline();
            let passed_ms = due_ms.min(end_ms).saturating_sub(self.now.monotonic_ms);
            self.now.monotonic_ms += passed_ms;
            self.now.wall_ms += passed_ms as i64;
            if due_ms > end_ms {
                return;
            }
            self.step(Coordinator::tick);
        }
    }

    fn loaded_from<'a>(&self, log: impl IntoIterator<Item = &'a (Vec<u8>, Vec<u8>)>) -> Coordinator {
        let mut coordinator = Coordinator::new(self.config.clone(), self.serial as u64);
        log.into_iter().for_each(|(key, value)| coordinator.load(&decode(key, value)));
        coordinator
    }

    fn restart(&mut self) {
        self.serial += 1;
        self.coordinator = self.loaded_from(&self.log);
        self.step(Coordinator::start);
        self.wait(0);
    }

    fn create_topic(&mut self, name: &str, partitions: i32) {
        self.serial += 1;
        let replaced = self.topics.0.insert(name.into(), (TopicId(Uuid::from_u128(self.serial as u128)), partitions));
        self.coordinator.on_topics_changed(replaced.is_some());
    }

    fn delete_topic(&mut self, name: &str) {
        self.topics.0.remove(name);
        self.coordinator.on_topics_changed(true);
    }

    fn send(&mut self, request: Request) -> Token {
        self.serial += 1;
        let token = Token(self.serial);
        let caller = Caller {
            rights: None,
            version: self.version,
            client_id: "client".into(),
            address: Ipv4Addr::LOCALHOST.into(),
        };
        self.step(|coordinator, step| coordinator.handle(step, token, &caller, request));
        self.wait(0);
        token
    }

    fn is_parked(&self, token: Token) -> bool {
        !self.replies.contains_key(&token)
    }

    fn reply<T: TryFrom<Response, Error: Debug>>(&mut self, token: Token) -> Result<T, ResponseError> {
        self.replies.remove(&token).expect("a reply").map(|response| response.try_into().unwrap())
    }

    fn ask<T: TryFrom<Response, Error: Debug>>(&mut self, request: Request) -> Result<T, ResponseError> {
        let token = self.send(request);
        self.reply(token)
    }

    /// The group's type and state, or nothing if there is no group.
    fn state(&mut self) -> String {
        let listed: Vec<ListedGroup> = self.ask(Request::List(ListGroupsRequest::default())).unwrap();
        let group = listed.iter().find(|group| &*group.group_id.0 == GROUP);
        group.map(|group| format!("{} {}", group.group_type, group.group_state)).unwrap_or_default()
    }

    fn history(&self) -> Vec<String> {
        self.coordinator.history(&GROUP.into()).map(Event::to_string).collect()
    }

    fn has_noted(&self, words: &str) -> bool {
        self.history().iter().any(|line| line.contains(words))
    }

    fn commit_request(&self, member: &Text, generation: i32, topic: &str, partition: i32, offset: i64) -> Commit {
        let offsets = self.topics.find(topic).map(|(topic_id, _)| NewOffset {
            topic: keep(topic),
            topic_id,
            partition,
            offset,
            leader_epoch: 7,
            metadata: "note".into(),
        });
        let offsets = offsets.into_iter().collect();
        Commit {
            group: GROUP.into(),
            member: member.clone(),
            instance: None,
            generation,
            retention_ms: None,
            transaction: None,
            offsets,
        }
    }

    fn commit(&mut self, member: &Text, generation: i32, topic: &str, partition: i32) -> Result<(), ResponseError> {
        self.ask(Request::Commit(self.commit_request(member, generation, topic, partition, 42)))
    }

    /// The partitions that have an offset.
    fn committed(&mut self) -> Vec<String> {
        let request = OffsetFetchRequestGroup::default().with_group_id(group_id()).with_topics(None);
        let topics: Vec<OffsetFetchResponseTopics> = self.ask(Request::Fetch(request)).unwrap();
        let named = |topic: OffsetFetchResponseTopics| {
            topic.partitions.into_iter().map(move |one| format!("{}-{}", topic.name.0, one.partition_index))
        };
        topics.into_iter().flat_map(named).collect()
    }

    /// Takes `members` through a rebalance, in which the last of them is new.
    fn rebalance(&mut self, members: &mut [ClassicMember]) {
        let joins: Vec<_> = members.iter_mut().rev().map(|member| member.send_join(self)).collect();
        members.iter_mut().rev().zip(joins).for_each(|(member, token)| drop(member.receive_join(self, token)));
        let syncs: Vec<_> = members.iter().map(|member| self.send(member.sync(members))).collect();
        syncs.into_iter().for_each(|token| drop(self.reply::<SyncGroupResponse>(token).unwrap()));
    }

    /// A stable classic group, led by the first of `members`.
    fn form<const N: usize>(&mut self, mut members: [ClassicMember; N]) -> [ClassicMember; N] {
        (1..=N).for_each(|count| self.rebalance(&mut members[..count]));
        members
    }

    /// Heartbeats until the consumer group is stable. No partition may be held twice on the way.
    fn converge(&mut self, members: &mut [&mut Consumer]) {
        for _ in 0..4 {
            for position in 0..members.len() {
                members[position].confirm(self).unwrap();
                let held: Vec<_> = members.iter().flat_map(|member| &member.assigned).collect();
                assert_eq!(held.len(), held.iter().copied().copied().collect::<Partitions>().len());
            }
        }
        assert_eq!(self.state(), "consumer Stable");
    }
}

fn decode(key: &[u8], value: &[u8]) -> Record {
    Record::decode(key, Some(value).filter(|value| !value.is_empty())).unwrap().unwrap()
}

fn group_id() -> GroupId {
    GroupId(GROUP.into())
}

/// A version 0 subscription.
fn subscription(topic: &str) -> Bytes {
    let mut bytes = Vec::new();
    Writer::new(&mut bytes).int16(0).array([topic], Writer::text).int32(-1);
    bytes.into()
}

#[derive(Clone)]
struct ClassicMember {
    request: JoinGroupRequest,
    generation: i32,
    /// What the leader assigns to it.
    share: Bytes,
}

impl ClassicMember {
    fn new() -> Self {
        let request = JoinGroupRequest::default()
            .with_group_id(group_id())
            .with_session_timeout_ms(SESSION_MS as i32)
            .with_rebalance_timeout_ms(REBALANCE_MS as i32)
            .with_protocol_type("consumer".into());
        Self { request, generation: -1, share: Bytes::new() }.offering(&["range"])
    }

    fn with_instance(instance: &str) -> Self {
        let mut member = Self::new();
        member.request.group_instance_id = Some(keep(instance));
        member
    }

    fn offering(mut self, names: &[&str]) -> Self {
        let protocol =
            |name| JoinGroupRequestProtocol::default().with_name(keep(name)).with_metadata(subscription("a"));
        self.request.protocols = names.iter().copied().map(protocol).collect();
        self
    }

    fn id(&self) -> &Text {
        &self.request.member_id
    }

    fn join(&self) -> Request {
        Request::Join(self.request.clone())
    }

    fn send_join(&mut self, world: &mut World) -> Token {
        if self.id().is_empty() && self.request.group_instance_id.is_none() {
            self.request.member_id = world.ask::<JoinGroupResponse>(self.join()).unwrap().member_id;
        }
        world.send(self.join())
    }

    fn receive_join(&mut self, world: &mut World, token: Token) -> JoinGroupResponse {
        let joined: JoinGroupResponse = world.reply(token).unwrap();
        (self.request.member_id, self.generation) = (joined.member_id.clone(), joined.generation_id);
        joined
    }

    fn join_now(&mut self, world: &mut World) -> JoinGroupResponse {
        let token = self.send_join(world);
        self.receive_join(world, token)
    }

    fn sync(&self, members: &[ClassicMember]) -> Request {
        let share = |member: &ClassicMember| {
            SyncGroupRequestAssignment::default()
                .with_member_id(member.id().clone())
                .with_assignment(member.share.clone())
        };
        Request::Sync(
            SyncGroupRequest::default()
                .with_group_id(group_id())
                .with_member_id(self.id().clone())
                .with_group_instance_id(self.request.group_instance_id.clone())
                .with_generation_id(self.generation)
                .with_assignments(members.iter().map(share).collect()),
        )
    }

    fn heartbeat(&self) -> Request {
        Request::Heartbeat(
            HeartbeatRequest::default()
                .with_group_id(group_id())
                .with_member_id(self.id().clone())
                .with_group_instance_id(self.request.group_instance_id.clone())
                .with_generation_id(self.generation),
        )
    }

    fn beat(&self, world: &mut World) -> Result<(), ResponseError> {
        world.ask(self.heartbeat())
    }

    fn leave(&self) -> Request {
        let leaver =
            MemberIdentity::default().with_member_id(self.id().clone()).with_reason(Some("shutting\ndown".into()));
        Request::Leave { group: GROUP.into(), members: vec![leaver] }
    }
}

#[derive(Clone)]
struct Consumer {
    request: ConsumerGroupHeartbeatRequest,
    assigned: Partitions,
}

impl Consumer {
    fn new(id: &str) -> Self {
        let request = ConsumerGroupHeartbeatRequest::default()
            .with_group_id(group_id())
            .with_member_id(keep(id))
            .with_rebalance_timeout_ms(REBALANCE_MS as i32)
            .with_subscribed_topic_names(Some(vec![TopicName("a".into())]));
        Self { request, assigned: Partitions::new() }
    }

    fn epoch(&self) -> i32 {
        self.request.member_epoch
    }

    fn heartbeat(&self, epoch: i32, owned: &Partitions) -> Request {
        let topic =
            |(id, indexes): (TopicId, _)| TopicPartitions::default().with_topic_id(id.0).with_partitions(indexes);
        let owned = by_topic(owned).into_iter().map(topic).collect();
        Request::ConsumerHeartbeat(self.request.clone().with_member_epoch(epoch).with_topic_partitions(Some(owned)))
    }

    /// Sends a heartbeat, and takes in the reply.
    fn report(&mut self, world: &mut World, epoch: i32, owned: &Partitions) -> Result<(), ResponseError> {
        let response: ConsumerGroupHeartbeatResponse = world.ask(self.heartbeat(epoch, owned))?;
        self.request.member_epoch = response.member_epoch;
        self.assigned.clear();
        for topic in response.assignment.into_iter().flat_map(|assignment| assignment.topic_partitions) {
            self.assigned
                .extend(topic.partitions.iter().map(|&index| PartitionId { topic: TopicId(topic.topic_id), index }));
        }
        Ok(())
    }

    /// Joins, or reports holding what it was last assigned.
    fn confirm(&mut self, world: &mut World) -> Result<(), ResponseError> {
        self.report(world, self.epoch(), &self.assigned.clone())
    }

    fn leave(&mut self, world: &mut World, epoch: i32) {
        self.report(world, epoch, &Partitions::new()).unwrap();
    }
}

#[test]
fn a_group_hashes_to_its_partition_as_in_java() {
    assert_eq!(["a", "polygenelubricants"].map(|group| partition_for(group, 50)), [47, 0]);
}
