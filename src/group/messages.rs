//! What goes into a coordinator and what comes out.

use std::net::IpAddr;

use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestGroup;
use kafka_protocol::messages::offset_fetch_response::OffsetFetchResponseTopics;
use kafka_protocol::messages::{
    ConsumerGroupHeartbeatRequest, ConsumerGroupHeartbeatResponse, HeartbeatRequest, JoinGroupRequest,
    JoinGroupResponse, ListGroupsRequest, SyncGroupRequest, SyncGroupResponse, consumer_group_describe_response,
    describe_groups_response, leave_group_request, leave_group_response, list_groups_response,
};

use super::{Event, Eviction, Record, Text, Topics};
use crate::config::AuthorizerConfig;
use crate::protocol::ApiError;
use crate::security::{Acls, Operation, Principal, Resource, Subject, java_spelling};
use crate::types::{Now, ProducerId, TopicId};

/// The driver's name for a request, by which its reply finds the way back.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Token(pub usize);

/// Who sent a request.
#[derive(Clone, Debug)]
pub struct Caller {
    pub version: i16,
    pub client_id: Text,
    pub address: IpAddr,
    /// `None` without an authorizer.
    pub rights: Option<Rights>,
}

/// What decides which topics a caller may see.
#[derive(Clone, Debug)]
pub struct Rights {
    pub config: &'static AuthorizerConfig,
    pub acls: Acls,
    pub principal: Principal,
}

impl Caller {
    /// The address as Java prints it, which is what tools expect.
    pub(super) fn host(&self) -> Text {
        Text::from_string(format!("/{}", java_spelling(self.address)))
    }

    pub(super) fn may_describe(&self, topic: &str) -> bool {
        self.rights.as_ref().is_none_or(|Rights { config, acls, principal }| {
            let subject = Subject { principal, address: self.address };
            acls.operations(config, subject, Resource::Topic(topic)).contains(Operation::Describe)
        })
    }
}

/// The surroundings of one call.
pub struct Step<'a> {
    pub now: Now,
    pub topics: &'a dyn Topics,
    /// By how much the coordinator may grow before it refuses new groups, members and offsets.
    pub room_bytes: usize,
    pub effects: &'a mut Effects,
}

/// What the driver must do.
#[derive(Default)]
pub struct Effects {
    /// To append, in order.
    pub records: Vec<Record>,
    /// To send once these records, and all before them, are committed.
    pub replies: Vec<(Token, Result<Response, ApiError>)>,
    /// To log, each with its group.
    pub events: Vec<(Text, Event)>,
    /// To tell the doctor of.
    pub evictions: Vec<Eviction>,
}

/// A request to one group, or for `List` to all of a coordinator's.
#[derive(Debug)]
pub enum Request {
    Join(JoinGroupRequest),
    Sync(SyncGroupRequest),
    Heartbeat(HeartbeatRequest),
    Leave {
        group: Text,
        members: Vec<leave_group_request::MemberIdentity>,
    },
    ConsumerHeartbeat(ConsumerGroupHeartbeatRequest),
    Commit(Commit),
    Fetch(OffsetFetchRequestGroup),
    /// A fetch that refuses each offset that an open transaction may change.
    FetchStable(OffsetFetchRequestGroup),
    DeleteOffsets {
        group: Text,
        topics: Vec<(Text, Vec<i32>)>,
    },
    Describe(Text),
    DescribeConsumers(Text),
    Delete(Text),
    List(ListGroupsRequest),
}

/// An offset commit, less the partitions that do not exist or whose metadata is too long.
#[derive(Debug)]
pub struct Commit {
    pub group: Text,
    pub member: Text,
    pub instance: Option<Text>,
    /// A classic generation or a member epoch. It is negative from a client that is in no group.
    pub generation: i32,
    pub retention_ms: Option<i64>,
    /// The producer and epoch whose transaction it is part of.
    pub transaction: Option<(ProducerId, i16)>,
    pub offsets: Vec<NewOffset>,
}

impl Commit {
    /// Whether it comes from a transactional producer that says nothing of its consumer, as older ones do.
    pub(super) fn is_anonymous(&self) -> bool {
        self.transaction.is_some() && self.generation < 0 && self.member.is_empty() && self.instance.is_none()
    }
}

#[derive(Debug)]
pub struct NewOffset {
    pub topic: Text,
    pub topic_id: TopicId,
    pub partition: i32,
    pub offset: i64,
    pub leader_epoch: i32,
    pub metadata: Text,
}

impl Request {
    /// The group that it is for.
    pub fn group(&self) -> Option<&Text> {
        Some(match self {
            Self::Join(request) => &request.group_id,
            Self::Sync(request) => &request.group_id,
            Self::Heartbeat(request) => &request.group_id,
            Self::ConsumerHeartbeat(request) => &request.group_id,
            Self::Fetch(request) | Self::FetchStable(request) => &request.group_id,
            Self::Commit(Commit { group, .. }) | Self::Leave { group, .. } | Self::DeleteOffsets { group, .. } => group,
            Self::Describe(group) | Self::DescribeConsumers(group) | Self::Delete(group) => group,
            Self::List(_) => return None,
        })
    }
}

macro_rules! responses {
    ($($(#[$doc:meta])* $variant:ident($content:ty),)*) => {
        /// The answer to a [`Request`]. Each kind converts to its content with `try_into`.
        #[derive(Debug)]
        pub enum Response {
            $($(#[$doc])* $variant($content),)*
        }

        $(impl TryFrom<Response> for $content {
            type Error = ();

            fn try_from(response: Response) -> Result<Self, ()> {
                if let Response::$variant(content) = response { Ok(content) } else { Err(()) }
            }
        })*
    };
}
pub(crate) use responses;

responses! {
    /// For `Heartbeat`, `Commit` and `Delete`.
    Done(()),
    Join(JoinGroupResponse),
    Sync(SyncGroupResponse),
    Leave(Vec<leave_group_response::MemberResponse>),
    ConsumerHeartbeat(ConsumerGroupHeartbeatResponse),
    Fetch(Vec<OffsetFetchResponseTopics>),
    /// For each topic asked for, whether it was spared because the group subscribes to it.
    DeleteOffsets(Vec<bool>),
    Describe(describe_groups_response::DescribedGroup),
    DescribeConsumers(consumer_group_describe_response::DescribedGroup),
    List(Vec<list_groups_response::ListedGroup>),
}
