//! Decides which shard and which log folder each of this node's replicas gets, and publishes metadata to the shards.
//!
//! Nothing about shards is stored, so a node can start again with any number of them.

use std::sync::{Arc, OnceLock};

use indexmap::IndexMap;

use super::view::{Place, Placed, Update, View};
use super::{Owner, Shard};
use crate::config::BrokerConfig;
use crate::log::folder::Folder;
use crate::metadata::{Delta, Image, Topic};
use crate::runtime::lanes::{Lanes, ShardId};
use crate::types::{NodeId, PartitionId};

/// The most replicas that have a folder chosen before they exist. Further ones displace some of those.
const PREFERRED_MAX: usize = 10_000;

/// A count of replicas: first those that this node follows, then those that it should lead.
type Load = [usize; 2];

pub struct Placement {
    lanes: &'static Lanes,
    folders: Vec<Arc<Folder>>,
    node: NodeId,
    /// For each shard that serves partitions.
    partitions_by_shard: Vec<Load>,
    partitions_by_disk: Vec<usize>,
    /// The folders that AlterReplicaLogDirs named for replicas yet to come, by topic and index.
    preferred: IndexMap<(Arc<str>, i32), usize>,
    newest: Arc<Update>,
}

impl Placement {
    /// Places the partitions of the first image. `stored_on` gives the folder of those that have files.
    pub fn new(
        config: &BrokerConfig,
        lanes: &'static Lanes,
        folders: Vec<Arc<Folder>>,
        image: Arc<Image>,
        stored_on: impl Fn(PartitionId) -> Option<usize>,
    ) -> Self {
        let nothing = Update { view: View::default(), delta: Delta::default(), next: OnceLock::new() };
        let mut placement = Self {
            lanes,
            partitions_by_shard: vec![[0; 2]; config.replication.serving_shards(lanes.shards().len())],
            node: config.node_id,
            partitions_by_disk: vec![0; folders.len()],
            folders,
            preferred: IndexMap::new(),
            newest: Arc::new(nothing),
        };
        let changed = image.topics().map(|topic| topic.id).collect();
        let everything = Delta { changed, has_brokers: true, ..Delta::default() };
        placement.link(image, everything, stored_on);
        placement
    }

    /// The update from which a shard starts.
    pub fn newest(&self) -> Arc<Update> {
        self.newest.clone()
    }

    pub fn owner(&self, partition: PartitionId) -> Option<Owner> {
        self.newest.view.by_id(partition.topic.0).and_then(|placed| placed.owner(partition.index)).ok()
    }

    /// The replicas in failed folders that the image does not show as such. An only replica has nobody to give way to.
    pub fn unreported_failures(&self) -> Vec<PartitionId> {
        let mut failed = Vec::new();
        if self.folders.iter().any(|folder| folder.is_offline()) {
            for Placed { topic, places } in self.newest.view.topics.values() {
                for ((partition, place), index) in topic.partitions.iter().zip(places.iter()).zip(0..) {
                    let is_news = partition.replicas.len() > 1 && !partition.offline.contains(&self.node);
                    if is_news && place.is_some_and(|place| self.folders[place.disk].is_offline()) {
                        failed.push(PartitionId { topic: topic.id, index });
                    }
                }
            }
        }
        failed
    }

    /// Chooses the folder for a replica that this node may get later.
    pub fn prefer(&mut self, topic: &str, index: i32, disk: usize) {
        if self.preferred.len() >= PREFERRED_MAX {
            self.preferred.drain(..PREFERRED_MAX / 10);
        }
        self.preferred.insert((topic.into(), index), disk);
    }

    /// Notes that a replica has moved to another folder.
    pub(super) fn note_move(&mut self, id: PartitionId, disk: usize) {
        let mut view = self.newest.view.clone();
        let Some(placed) = view.topics.get_mut(&id.topic) else { return };
        if let Some(place) = &mut Arc::make_mut(&mut placed.places)[id.index as usize] {
            self.partitions_by_disk[std::mem::replace(&mut place.disk, disk)] -= 1;
            self.partitions_by_disk[disk] += 1;
            self.append(view, Delta::default());
        }
    }

    /// Every shard acts on the new image from the moment that this returns.
    pub fn publish(&mut self, image: Arc<Image>, delta: Delta) {
        self.link(image, delta, |_| None);
        self.lanes.shards().for_each(|shard| self.lanes.send(shard, || Shard::current().catch_up()));
    }

    fn link(&mut self, image: Arc<Image>, delta: Delta, stored_on: impl Fn(PartitionId) -> Option<usize>) {
        let mut topics = self.newest.view.topics.clone();
        for deleted in delta.deleted.iter().filter_map(|topic| topics.remove(&topic.id)) {
            deleted.places.iter().flatten().for_each(|place| self.uncount(*place));
        }
        for topic in delta.changed.iter().filter_map(|id| image.topic_by_id(*id)) {
            let known = topics.get(&topic.id).map(|placed| placed.places.to_vec()).unwrap_or_default();
            topics.insert(topic.id, Placed { topic: topic.clone(), places: self.place(topic, known, &stored_on) });
        }
        for (id, indexes) in &delta.partitions {
            let Some((topic, placed)) = image.topic_by_id(*id).zip(topics.get_mut(id)) else { continue };
            placed.topic = topic.clone();
            let has_moved = |index: usize| placed.places[index].is_some() != self.holds(topic, index);
            if indexes.iter().any(|index| has_moved(*index as usize)) {
                placed.places = self.place(topic, placed.places.to_vec(), &stored_on);
            }
        }
        self.append(View { image, topics }, delta);
    }

    fn append(&mut self, view: View, delta: Delta) {
        let update = Arc::new(Update { view, delta, next: OnceLock::new() });
        std::mem::replace(&mut self.newest, update.clone()).next.get_or_init(|| update);
    }

    /// Gives places to a topic's new replicas, and takes them from those that have left.
    ///
    /// Load follows topics and leaders, so each topic is spread evenly by itself, and its leaders by themselves.
    fn place(
        &mut self,
        topic: &Topic,
        mut places: Vec<Option<Place>>,
        stored_on: impl Fn(PartitionId) -> Option<usize>,
    ) -> Arc<[Option<Place>]> {
        places.resize(topic.partitions.len(), None);
        let mut own_by_shard = vec![[0; 2]; self.partitions_by_shard.len()];
        for (index, place) in places.iter_mut().enumerate() {
            place.take_if(|_| !self.holds(topic, index)).into_iter().for_each(|place| self.uncount(place));
            place.iter().for_each(|place| own_by_shard[place.shard.index()][usize::from(place.is_preferred)] += 1);
        }
        for (index, place) in places.iter_mut().enumerate() {
            if place.is_some() || !self.holds(topic, index) {
                continue;
            }
            let is_preferred = topic.partitions[index].replicas.first() == Some(&self.node);
            let kind = usize::from(is_preferred);
            let weigh = |(own, all): (&Load, &Load)| (own[kind], all[kind], own[1 - kind], all[1 - kind]);
            let shard = least(own_by_shard.iter().zip(&self.partitions_by_shard).map(weigh));
            let preferred = self.preferred.swap_remove(&(topic.name.clone(), index as i32));
            let preferred = preferred.filter(|disk| !self.folders[*disk].is_offline());
            let disk =
                stored_on(PartitionId { topic: topic.id, index: index as i32 }).or(preferred).unwrap_or_else(|| {
                    least(self.folders.iter().map(|folder| folder.is_offline()).zip(&self.partitions_by_disk))
                });
            own_by_shard[shard][kind] += 1;
            self.partitions_by_shard[shard][kind] += 1;
            self.partitions_by_disk[disk] += 1;
            *place = Some(Place { shard: ShardId(shard as u16), disk, is_preferred });
        }
        places.into()
    }

    fn holds(&self, topic: &Topic, index: usize) -> bool {
        topic.partitions[index].replicas.contains(&self.node)
    }

    fn uncount(&mut self, place: Place) {
        self.partitions_by_shard[place.shard.index()][usize::from(place.is_preferred)] -= 1;
        self.partitions_by_disk[place.disk] -= 1;
    }
}

/// The index of the first lowest load.
fn least(loads: impl Iterator<Item = impl Ord>) -> usize {
    loads.enumerate().min_by(|(_, left), (_, right)| left.cmp(right)).map_or(0, |(index, _)| index)
}
