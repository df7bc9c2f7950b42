//! What a chart says of a node's clients, and how what was seen at two times or places adds up.

use std::collections::BTreeSet;
use std::fmt;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::denial::Denied;
use crate::group::{Eviction, excerpt};
use crate::runtime::TcpFigures;
use crate::types::{NodeId, Now};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Client {
    pub id: String,
    pub address: IpAddr,
}

impl Client {
    pub fn new(id: &str, address: IpAddr) -> Self {
        Self { id: excerpt(id), address }
    }
}

impl fmt::Display for Client {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:?} at {}", self.id, self.address)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Batches {
    pub count: u64,
    pub records: u64,
    pub size_bytes: u64,
}

/// What the kernel says of one TCP connection, over `elapsed_ms`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Link {
    /// The broker at the other end, if it is a follower's connection.
    pub follower: Option<NodeId>,
    pub elapsed_ms: u64,
    pub requests: u64,
    #[serde(flatten)]
    pub tcp: TcpFigures,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Sender {
    pub batches: Batches,
    pub work: u64,
}

/// The same question, again and again. The times are the wall clock's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Asks {
    pub count: u64,
    pub first_ms: i64,
    pub last_ms: i64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Missing {
    pub topic: String,
    pub client: Client,
    pub asks: Asks,
    pub similar: Option<String>,
}

/// A client that has learnt where its topics are, and whose host has not come for them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Seeker {
    pub listener: String,
    pub client: Client,
    pub asks: Asks,
}

/// What a whole node has seen.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Clients {
    /// The time that `work`, `senders` and `links` cover.
    pub span_ms: u64,
    /// The requests, batches and bytes of all connections, in units that cost about the same.
    pub work: u64,
    /// Those that send small batches.
    pub senders: Vec<(Client, Sender)>,
    /// Followers' connections, and busy ones from far away.
    pub links: Vec<(Client, Link)>,
    pub missing: Vec<Missing>,
    pub seekers: Vec<Seeker>,
    pub denied: Vec<Denied>,
    /// The hosts that reach this node. `None` if there were too many to keep.
    pub arrived: Option<BTreeSet<IpAddr>>,
    /// Newest first.
    pub evictions: Vec<Eviction>,
}

pub trait Sum: Default {
    /// Takes in what happened later, or elsewhere.
    fn add(&mut self, other: &Self);
}

impl Batches {
    pub fn add(&mut self, other: &Self) {
        self.count += other.count;
        self.records += other.records;
        self.size_bytes += other.size_bytes;
    }
}

impl Sum for Sender {
    fn add(&mut self, other: &Self) {
        self.batches.add(&other.batches);
        self.work += other.work;
    }
}

impl Asks {
    pub(super) fn once(now: Now) -> Self {
        Self { count: 1, first_ms: now.wall_ms, last_ms: now.wall_ms }
    }
}

impl Sum for Asks {
    fn add(&mut self, other: &Self) {
        self.first_ms = if self.count == 0 { other.first_ms } else { self.first_ms.min(other.first_ms) };
        self.last_ms = self.last_ms.max(other.last_ms);
        self.count += other.count;
    }
}

impl Sum for Link {
    fn add(&mut self, later: &Self) {
        // It shrinks whenever the other end is slow to read, which says nothing of its buffer.
        let far_window_bytes = self.tcp.far_window_bytes.max(later.tcp.far_window_bytes);
        self.tcp = TcpFigures { far_window_bytes, ..later.tcp.combined(&self.tcp, u64::saturating_add) };
        self.follower = later.follower;
        self.elapsed_ms += later.elapsed_ms;
        self.requests += later.requests;
    }
}
