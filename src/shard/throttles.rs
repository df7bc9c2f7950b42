//! Holds the copying of throttled replicas to this broker's rates. Those in sync count, but are never held back.

use std::cell::Cell;
use std::sync::{Mutex, MutexGuard};

use super::Partition;
use crate::config::BrokerConfig;
use crate::metadata::{self, Image};
use crate::replica::pace::Pace;
use crate::runtime;

/// One fetch of a throttled replica takes at most a second's bytes, divided by this.
const FETCHES_PER_SECOND: u64 = 4;

/// Which end of a copy this broker is.
#[derive(Clone, Copy)]
pub(super) enum Side {
    Leader,
    Follower,
}

/// What all shards have sent and received of throttled replicas.
#[derive(Default)]
pub struct Paces([Mutex<Pace>; 2]);

/// The rates in force, as one shard knows them.
#[derive(Default)]
pub(super) struct Throttles(Cell<metadata::Throttles>);

/// The limit on one replica.
pub(super) struct Throttle {
    pace: &'static Mutex<Pace>,
    bytes_per_second: u64,
}

impl Throttles {
    pub fn follow(&self, image: &Image, config: &BrokerConfig) {
        let (dynamic, fixed) = (image.throttles(config.node_id), &config.replication);
        self.0.set(metadata::Throttles {
            leader_bytes_per_second: dynamic.leader_bytes_per_second.or(fixed.leader_throttled_rate),
            follower_bytes_per_second: dynamic.follower_bytes_per_second.or(fixed.follower_throttled_rate),
        });
    }
}

impl Partition {
    pub(super) fn throttle(&self, side: Side) -> Option<Throttle> {
        let (node, rates, config) = (self.shard.node, self.shard.throttles.0.get(), self.log.config());
        let (rate, replicas) = match side {
            Side::Leader => (rates.leader_bytes_per_second?, &config.leader_throttled_replicas),
            Side::Follower => (rates.follower_bytes_per_second?, &config.follower_throttled_replicas),
        };
        let throttle = Throttle { pace: &node.paces.0[side as usize], bytes_per_second: rate };
        replicas.contains(self.id().index, node.config.node_id).then_some(throttle)
    }
}

impl Throttle {
    /// How much of `max_bytes` may be fetched now, or else how many milliseconds to wait.
    pub fn allowance(&self, max_bytes: usize) -> Result<usize, u64> {
        match self.pace().wait_ms(runtime::now(), self.bytes_per_second) {
            0 => Ok(max_bytes.min((self.bytes_per_second / FETCHES_PER_SECOND) as usize)),
            // The rate may be raised or lifted meanwhile.
            wait_ms => Err(wait_ms.min(1000 / FETCHES_PER_SECOND)),
        }
    }

    pub fn spend(&self, size_bytes: usize) {
        self.pace().spend(runtime::now(), self.bytes_per_second, size_bytes);
    }

    fn pace(&self) -> MutexGuard<'_, Pace> {
        self.pace.lock().expect("a panic aborts")
    }
}
