//! What all the shards of a node share.

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};

use super::{Memory, Paces, Placement, Pulses};
use crate::config::BrokerConfig;
use crate::log::storage::Storage;
use crate::metadata::Image;
use crate::quorum::QuorumHandle;
use crate::quota::Ledger;
use crate::runtime::Budget;
use crate::runtime::lanes::Lanes;
use crate::types::BrokerEpoch;

pub struct Node {
    /// As the node started. [`Shard::config`](super::Shard::config) has the dynamic changes since.
    pub config: Arc<BrokerConfig>,
    /// The epoch of this run, which never changes.
    pub broker_epoch: BrokerEpoch,
    pub lanes: &'static Lanes,
    pub allowance: Allowance,
    pub memory: Memory,
    pub storage: &'static Storage,
    pub quorum: QuorumHandle,
    /// Counts fetch sessions, up to `max.incremental.fetch.session.cache.slots`.
    pub session_slots: &'static Budget,
    /// Counts the partitions that are being created on first use, up to `ringway.auto.create.max.partitions`.
    pub first_uses: &'static Budget,
    /// What is left of the block of producer ids that the controller gave this node.
    pub producer_ids: Mutex<Range<i64>>,
    pub paces: Paces,
    /// What the clients that have quotas have used.
    pub ledger: Ledger,
    pub placement: Arc<Mutex<Placement>>,
    pub pulses: Pulses,
}

/// What the machine allowed the process when it started.
#[derive(Clone, Copy, Debug)]
pub struct Allowance {
    pub cores: usize,
    pub descriptors: usize,
    /// On all shards together.
    pub open_segments: usize,
}

/// What fetch sessions may take.
#[derive(Clone, Copy)]
pub struct SessionRoom {
    pub slots: &'static Budget,
    pub memory: &'static Budget,
}

impl Node {
    /// For threads that are not shards.
    pub fn newest_image(&self) -> Arc<Image> {
        self.placement().newest().view.image.clone()
    }

    pub fn placement(&self) -> MutexGuard<'_, Placement> {
        self.placement.lock().expect("a panic aborts")
    }

    pub fn session_room(&self) -> SessionRoom {
        SessionRoom { slots: self.session_slots, memory: self.memory.caches }
    }
}
