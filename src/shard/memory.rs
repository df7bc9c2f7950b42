//! The shares of a node's memory, and what a request takes of them.

use crate::config::BrokerConfig;
use crate::metrics::figures::MemoryFigures;
use crate::runtime::{self, Budget, Permit};

/// What one element of a request can take: decoded, as an answer, and as that answer's message.
const ELEMENT_BYTES: usize = 512;
/// A request with this few elements is not counted. Each connection has a bounded number of them.
const UNCOUNTED_ELEMENTS_MAX: usize = 64;
/// How many requests may gather a listing at once.
const LISTINGS_MAX: usize = 8;

/// `ringway.memory.bytes`, in shares. Whoever holds one share waits only for a later one, so none can deadlock.
///
/// In a cluster of several nodes, the two shares for peers come off the top, and the others divide what is left.
pub struct Memory {
    /// An eighth, for followers' requests and sessions, and the records on their way to them.
    pub for_peers: &'static Budget,
    /// An eighth, for what this node has fetched from leaders and not yet written.
    pub from_peers: &'static Budget,
    /// Three eighths, for requests as they arrived.
    pub requests: &'static Budget,
    /// An eighth, for decoded requests.
    decoded: &'static Budget,
    /// An eighth, for unsent replies and recompressed batches.
    pub replies: &'static Budget,
    /// An eighth, for fetch sessions, the indexes of older segments and recent writes.
    pub caches: &'static Budget,
    /// The last quarter is divided between the threads that inflate batches.
    pub inflated_max_bytes: usize,
    /// `socket.request.max.bytes`.
    pub socket_request_max_bytes: usize,
    /// Counts the listings that are being gathered.
    listings: &'static Budget,
}

impl Memory {
    pub fn new(total_bytes: usize, shards: usize, config: &BrokerConfig) -> Self {
        let (for_peers, from_peers) = (Budget::new(total_bytes / 8), Budget::new(total_bytes / 8));
        let has_peers = config.cluster.founders.len() > 1 || !config.cluster.is_controller;
        let total_bytes = if has_peers { total_bytes / 4 * 3 } else { total_bytes };
        let eighths = |count: usize| Budget::new(total_bytes / 8 * count);
        let socket_request_max_bytes = config.socket_request_max_bytes;
        // Beside the shards, one thread searches by time.
        let inflated_max_bytes = socket_request_max_bytes.min(total_bytes / 4 / (shards + 1));
        let [requests, decoded, replies, caches] = [3, 1, 1, 1].map(eighths);
        let listings = Budget::new(LISTINGS_MAX);
        Self {
            for_peers,
            from_peers,
            requests,
            decoded,
            replies,
            caches,
            inflated_max_bytes,
            socket_request_max_bytes,
            listings,
        }
    }

    pub(super) fn figures(&self) -> Vec<MemoryFigures> {
        let shares = [
            ("requests", self.requests),
            ("decoded", self.decoded),
            ("replies", self.replies),
            ("caches", self.caches),
            ("for_peers", self.for_peers),
            ("from_peers", self.from_peers),
        ];
        let figures = |(share, budget): (&str, &Budget)| MemoryFigures {
            share: share.into(),
            used_bytes: budget.used_bytes(),
            limit_bytes: budget.limit_bytes(),
            is_short: budget.is_short(),
        };
        shares.map(figures).into()
    }

    /// The largest request that is sure to fit some time.
    pub fn request_max_bytes(&self) -> usize {
        self.requests.limit_bytes() / 2
    }

    /// The most topics, partitions and other list elements in one request.
    pub fn elements_max(&self) -> usize {
        self.decoded.limit_bytes() / 2 / ELEMENT_BYTES
    }

    /// The size of a reply is known only once it is built, so this waits while unsent ones exceed their share.
    pub async fn room_for_reply(&self) {
        self.replies.reserve(0).await;
    }

    /// Whether a large reply for which nobody made room must be refused.
    pub fn refuses_large_replies(&self) -> bool {
        self.replies.is_overdrawn(2)
    }

    /// A consumer of few partitions waits last of all, so that no other kind of unread reply holds it up.
    pub async fn room_for_narrow_fetch(&self) {
        while self.replies.is_overdrawn(3) {
            runtime::sleep(Budget::retry_delay()).await;
        }
    }

    /// A listing can be far larger than its request, and counts for nothing until it is whole. So few may gather at once.
    pub async fn turn_for_listing(&self) -> Permit {
        let turn = self.listings.reserve(1).await;
        self.room_for_reply().await;
        turn
    }

    pub async fn reserve_elements(&self, elements: usize, is_peer: bool) -> Option<Permit> {
        if elements <= UNCOUNTED_ELEMENTS_MAX {
            return None;
        }
        Some(if is_peer { self.for_peers } else { self.decoded }.reserve(elements * ELEMENT_BYTES).await)
    }
}
