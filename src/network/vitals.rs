//! What the doctor learns from one connection.
//!
//! A request costs a few additions. They go to the shard's observer with the first request after each second, and when
//! the connection ends, so an idle connection costs nothing.

use std::net::{IpAddr, SocketAddr};

use kafka_protocol::messages::ApiKey;
use socket2::SockRef;

use crate::api::Access;
use crate::config::Listener;
use crate::doctor::{Batches, Client, Link, Spell};
use crate::peer::CLIENT_ID_PREFIX;
use crate::protocol::{EXAMINE_KEY, RequestHead};
use crate::runtime::{self, TcpFigures};
use crate::security::Principal;
use crate::shard::Shard;
use crate::transport::Stream;
use crate::types::NodeId;

const SPELL_MS: u64 = 1000;

/// What a client may send to a bootstrap address. Anything else goes to one that it was told.
const BOOTSTRAP_KEYS: [i16; 7] = [
    ApiKey::ApiVersions as i16,
    ApiKey::Metadata as i16,
    ApiKey::FindCoordinator as i16,
    ApiKey::InitProducerId as i16,
    ApiKey::DescribeCluster as i16,
    ApiKey::CreateTopics as i16,
    EXAMINE_KEY,
];

pub struct Vitals {
    client: Client,
    port: u16,
    listener: &'static Listener,
    has_arrived: bool,
    /// Whether it has produced or fetched, without which its socket is not worth a system call.
    moves_records: bool,
    since_ms: u64,
    due_ms: u64,
    requests: u64,
    pub batches: Batches,
    /// The kernel's totals at `since_ms`.
    totals: TcpFigures,
}

impl Vitals {
    pub fn new(stream: &Stream, peer: SocketAddr, listener: &'static Listener) -> Self {
        let local = SockRef::from(stream.socket()).local_addr().ok().and_then(|address| address.as_socket());
        Self {
            client: Client::new("", peer.ip()),
            port: peer.port(),
            listener,
            has_arrived: local.is_some_and(|local| is_advertised(local, listener)),
            moves_records: false,
            since_ms: runtime::now().monotonic_ms,
            due_ms: 0,
            requests: 0,
            batches: Batches::default(),
            totals: TcpFigures::default(),
        }
    }

    #[inline]
    pub fn on_request(
        &mut self,
        shard: &Shard,
        stream: &Stream,
        principal: &Principal,
        head: &RequestHead,
        now_ms: u64,
    ) {
        self.requests += 1;
        self.moves_records |= head.api_key == ApiKey::Produce as i16 || head.api_key == ApiKey::Fetch as i16;
        if !self.has_arrived && !BOOTSTRAP_KEYS.contains(&head.api_key) {
            (self.has_arrived, self.due_ms) = (true, 0);
        }
        if now_ms >= self.due_ms {
            let id = head.client_id.as_deref().unwrap_or_default();
            if self.client.id != id {
                self.client = Client::new(id, self.client.address);
            }
            self.report(shard, stream, principal, now_ms);
        }
    }

    #[cold]
    pub fn report(&mut self, shard: &Shard, stream: &Stream, principal: &Principal, now_ms: u64) {
        let (requests, batches) = (std::mem::take(&mut self.requests), std::mem::take(&mut self.batches));
        let elapsed_ms = now_ms.saturating_sub(self.since_ms);
        let link = self.moves_records.then(|| stream.socket().tcp_figures()).flatten().map(|now| {
            let before = std::mem::replace(&mut self.totals, now);
            let is_peer = Access::new(shard, principal, self.client.address).is_peer(self.listener, &self.client.id);
            let follower = self.client.id.strip_prefix(CLIENT_ID_PREFIX).filter(|_| is_peer);
            Link {
                follower: follower.and_then(|id| id.parse().ok()).map(NodeId),
                elapsed_ms,
                requests,
                tcp: now.combined(&before, u64::saturating_sub),
            }
        });
        (self.since_ms, self.due_ms) = (now_ms, now_ms + SPELL_MS);
        let spell =
            Spell { client: &self.client, port: self.port, requests, batches, has_arrived: self.has_arrived, link };
        shard.observer().on_spell(now_ms, &spell);
    }
}

/// Whether the client dialled the very address that is advertised. What a name means to the client cannot be known.
fn is_advertised(local: SocketAddr, listener: &Listener) -> bool {
    let (host, address) = (listener.advertised_host.as_str(), local.ip().to_canonical());
    [0, local.port()].contains(&listener.advertised_port)
        && (host.parse::<IpAddr>() == Ok(address) || host == "localhost" && address.is_loopback())
}
