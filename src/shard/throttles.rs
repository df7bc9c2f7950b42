//! Holds the copying of throttled replicas to this broker's rates. Those in sync count, but are never held back.

use std::sync::{Mutex, MutexGuard};

use super::{Partition, Shard};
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

/// What all shards have sent and received of throttled replicas, and copied between log folders.
#[derive(Default)]
pub struct Paces([Mutex<Pace>; 3]);

/// The limit on one replica.
pub(super) struct Throttle {
    pace: &'static Mutex<Pace>,
    bytes_per_second: u64,
}

impl Shard {
    /// The limit on all moves between log folders together.
    pub(super) fn move_throttle(&self) -> Option<Throttle> {
        let bytes_per_second = self.config().settings.optional("replica.alter.log.dirs.io.max.bytes.per.second")?;
        Some(Throttle { pace: &self.node.paces.0[2], bytes_per_second })
    }
}

impl Partition {
    pub(super) fn throttle(&self, side: Side) -> Option<Throttle> {
        let (node, rates, config) = (self.shard.node, &self.shard.config().replication, self.log.config());
        let (rate, replicas) = match side {
            Side::Leader => (rates.leader_throttled_rate?, &config.leader_throttled_replicas),
            Side::Follower => (rates.follower_throttled_rate?, &config.follower_throttled_replicas),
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
