//! Makes a shard's partitions what the metadata says: creates and removes replicas, and has them lead or follow.
//!
//! - A role lasts for one leader epoch.
//! - A replica that is cutting its log takes no new role until that is done.

use std::cell::RefMut;
use std::rc::Rc;
use std::sync::Arc;

use kafka_protocol::ResponseError;
use rustc_hash::FxHashMap;

use super::fetcher::Stream;
use super::view::Placed;
use super::{Partition, Shard, Update};
use crate::log::partition_dir::PartitionDir;
use crate::log::recovery::Recovered;
use crate::metadata::{self, Topic};
use crate::protocol::ApiError;
use crate::replica::follower::Follower;
use crate::replica::leader::{ElectedLog, Leader, LeaderSettings};
use crate::runtime;
use crate::types::{NodeId, PartitionId};

pub(super) enum Role {
    /// The partition has no leader, or this replica is not ready for its part.
    Idle,
    Leader(Leader),
    Follower(Follower, Rc<Stream>),
}

impl Shard {
    /// `recovered` has the logs that were found on disk at the start.
    pub(super) fn apply(&self, update: &Update, recovered: &mut FxHashMap<PartitionId, Recovered>) {
        let Update { view, delta, .. } = update;
        self.is_applying.set(true);
        let before = self.config.replace(view.config().clone());
        for topic in &delta.deleted {
            for index in 0..topic.partitions.len() as i32 {
                if let Some(partition) = self.remove(PartitionId { topic: topic.id, index }) {
                    partition.resign(&ResponseError::UnknownTopicOrPartition.into());
                    Self::current().start_deleting(partition, false);
                }
            }
        }
        for placed in delta.changed.iter().filter_map(|id| view.by_id(id.0).ok()) {
            (0..placed.places.len()).for_each(|index| self.apply_partition(placed, index, recovered));
        }
        for (placed, indexes) in delta.partitions.iter().filter_map(|(id, all)| Some((view.by_id(id.0).ok()?, all))) {
            indexes.iter().for_each(|index| self.apply_partition(placed, *index as usize, recovered));
        }
        if delta.has_brokers {
            self.leaders.tick_soon();
        }
        if !Arc::ptr_eq(&before, view.config()) {
            self.reconfigured.wake_all();
        }
        if before.replication.fetchers != view.config().replication.fetchers {
            self.follow_anew();
        }
        self.is_applying.set(false);
    }

    /// Spreads the partitions that this shard follows over as many streams as `num.replica.fetchers` now says.
    fn follow_anew(&self) {
        let mut followers = self.partitions();
        followers.retain(|partition| matches!(*partition.role.borrow(), Role::Follower(..)));
        followers.iter().for_each(|partition| partition.replace_role(Role::Idle));
        let view = self.known_view();
        for partition in followers {
            view.image.topic_by_id(partition.id().topic).into_iter().for_each(|topic| partition.update(topic));
        }
    }

    fn apply_partition(&self, placed: &Placed, index: usize, recovered: &mut FxHashMap<PartitionId, Recovered>) {
        let (shard, topic) = (Self::current(), &placed.topic);
        let id = PartitionId { topic: topic.id, index: index as i32 };
        let Some(place) = placed.places[index].filter(|place| place.shard == self.id) else {
            if let Some(partition) = self.remove(id) {
                partition.resign(&ResponseError::NotLeaderOrFollower.into());
                shard.start_deleting(partition, true);
            }
            return;
        };
        let create = || {
            let folder = self.node.storage.disks()[place.disk].folder.clone();
            let partition = Partition::new(shard, PartitionDir::new(folder, &topic.name, id), topic.config.clone());
            recovered.remove(&id).into_iter().for_each(|recovered| partition.log.restore(recovered));
            partition
        };
        let partition = self.partitions.borrow_mut().entry(id).or_insert_with(create).clone();
        partition.update(topic);
        partition.count_producers();
    }

    fn remove(&self, id: PartitionId) -> Option<Rc<Partition>> {
        self.partitions.borrow_mut().remove(&id)
    }
}

impl Partition {
    /// Takes the settings and the role that `topic` gives this replica.
    pub(super) fn update(self: &Rc<Self>, topic: &Topic) {
        let (index, node) = (self.id().index, self.shard.node.config.node_id);
        let state = &topic.partitions[index as usize];
        self.log.set_config(topic.config.clone());
        self.log.set_replicated(state.replicas.len() > 1);
        self.is_replicated.set(state.replicas.len() > 1);
        self.is_in_isr.set(state.isr.contains(&node));
        let old_isr = self.isr.replace(state.isr.clone());
        if state.leader == Some(node) {
            self.shard.leaders.count_isr_change(&old_isr, &state.isr);
        }
        let is_new_epoch = self.leader_epoch.replace(state.leader_epoch) != state.leader_epoch;

        let is_kept = match &mut *self.role.borrow_mut() {
            Role::Leader(leader) if !is_new_epoch && state.leader == Some(node) => {
                leader.update(runtime::now(), state, topic.config.min_insync_replicas);
                true
            }
            Role::Follower(follower, _) => !is_new_epoch && state.leader == Some(follower.leader()),
            _ => false,
        };
        if !is_kept {
            let (leader, epoch) = (NodeId::to_wire(state.leader), state.leader_epoch.0);
            tracing::debug!("{self} has the leader {leader} in epoch {epoch}");
            match state.leader.filter(|_| !self.is_cutting.get()) {
                Some(leader) if leader == node => self.lead(state, topic.config.min_insync_replicas),
                Some(leader) => {
                    self.resign(&ResponseError::NotLeaderOrFollower.into());
                    let stream = self.shard.start_following(leader, self);
                    self.role.replace(Role::Follower(Follower::new(leader, state.leader_epoch), stream));
                }
                None => self.resign(&ResponseError::NotLeaderOrFollower.into()),
            }
        }
        self.advance();
    }

    /// A leader that only gets a new epoch has cut nothing, so the produces that wait for it go on waiting.
    fn lead(&self, state: &metadata::Partition, min_insync_replicas: usize) {
        let node = self.shard.node;
        let settings = LeaderSettings {
            node: node.config.node_id,
            broker_epoch: node.broker_epoch,
            min_insync_replicas,
            lag_time_max_ms: node.config.replication.lag_time_max_ms,
        };
        self.log.begin_epoch(state.leader_epoch);
        let log = ElectedLog {
            high_watermark: self.high_watermark(),
            end_offset: self.log.end_offset(),
            epoch_start: self.log.next_offset(),
        };
        self.replace_role(Role::Leader(Leader::new(runtime::now(), settings, state, log)));
    }

    /// Neither leads nor follows from now on, and tells those who wait for it.
    fn resign(&self, error: &ApiError) {
        self.replace_role(Role::Idle);
        self.fail_waiters(error);
    }

    fn replace_role(&self, role: Role) {
        if let Role::Follower(_, stream) = self.role.replace(role) {
            self.shard.stop_following(&stream, self.id());
        }
        // What it holds is told that this node does not lead, and its clients try again.
        drop(self.gate.take());
        self.wake_readers();
    }

    pub(super) fn leader(&self) -> Result<RefMut<'_, Leader>, ResponseError> {
        let leader = RefMut::filter_map(self.role.borrow_mut(), |role| match role {
            Role::Leader(leader) => Some(leader),
            _ => None,
        });
        leader.map_err(|_| ResponseError::NotLeaderOrFollower)
    }

    pub fn is_leader(&self) -> bool {
        matches!(*self.role.borrow(), Role::Leader(_))
    }
}
