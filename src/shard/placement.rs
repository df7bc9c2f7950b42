//! Decides which shard and which log folder each partition gets, and publishes metadata to the shards.
//!
//! Nothing about shards is stored, so a node can start again with any number of them.

use std::sync::{Arc, OnceLock};

use super::view::{Place, Placed, Update, View};
use super::{Owner, Shard};
use crate::log::folder::Folder;
use crate::metadata::{Delta, Image, Topic};
use crate::runtime::lanes::{Lanes, ShardId};
use crate::types::PartitionId;

pub struct Placement {
    lanes: &'static Lanes,
    folders: Vec<Arc<Folder>>,
    partitions_by_shard: Vec<usize>,
    partitions_by_disk: Vec<usize>,
    newest: Arc<Update>,
}

impl Placement {
    /// Places the partitions of the first image. `stored_on` gives the folder of those that have files.
    pub fn new(
        lanes: &'static Lanes,
        folders: Vec<Arc<Folder>>,
        image: Arc<Image>,
        stored_on: impl Fn(PartitionId) -> Option<usize>,
    ) -> Self {
        let nothing = Update { view: View::default(), delta: Delta::default(), next: OnceLock::new() };
        let mut placement = Self {
            lanes,
            partitions_by_shard: vec![0; lanes.shards().len()],
            partitions_by_disk: vec![0; folders.len()],
            folders,
            newest: Arc::new(nothing),
        };
        let everything = Delta { changed: image.topics().map(|topic| topic.id).collect(), ..Delta::default() };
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

    /// Every shard acts on the new image from the moment that this returns.
    pub fn publish(&mut self, image: Arc<Image>, delta: Delta) {
        self.link(image, delta, |_| None);
        self.lanes.shards().for_each(|shard| self.lanes.send(shard, || Shard::current().catch_up()));
    }

    fn link(&mut self, image: Arc<Image>, delta: Delta, stored_on: impl Fn(PartitionId) -> Option<usize>) {
        let mut topics = self.newest.view.topics.clone();
        for deleted in delta.deleted.iter().filter_map(|topic| topics.remove(&topic.id)) {
            for place in deleted.places.iter() {
                self.partitions_by_shard[place.shard.index()] -= 1;
                self.partitions_by_disk[place.disk] -= 1;
            }
        }
        for topic in delta.changed.iter().filter_map(|id| image.topic_by_id(*id)) {
            let known = topics.get(&topic.id).map(|placed| placed.places.to_vec()).unwrap_or_default();
            topics.insert(topic.id, Placed { topic: topic.clone(), places: self.place(topic, known, &stored_on) });
        }
        let update = Arc::new(Update { view: View { image, topics }, delta, next: OnceLock::new() });
        std::mem::replace(&mut self.newest, update.clone()).next.get_or_init(|| update);
    }

    /// Adds places for a topic's new partitions. Load follows topics, so each is spread evenly by itself.
    fn place(
        &mut self,
        topic: &Topic,
        mut places: Vec<Place>,
        stored_on: impl Fn(PartitionId) -> Option<usize>,
    ) -> Arc<[Place]> {
        let mut own_by_shard = vec![0; self.partitions_by_shard.len()];
        places.iter().for_each(|place| own_by_shard[place.shard.index()] += 1);
        for index in places.len()..topic.partitions.len() {
            let shard = least(own_by_shard.iter().zip(&self.partitions_by_shard));
            let disk = stored_on(PartitionId { topic: topic.id, index: index as i32 }).unwrap_or_else(|| {
                least(self.folders.iter().map(|folder| folder.is_offline()).zip(&self.partitions_by_disk))
            });
            own_by_shard[shard] += 1;
            self.partitions_by_shard[shard] += 1;
            self.partitions_by_disk[disk] += 1;
            places.push(Place { shard: ShardId(shard as u16), disk });
        }
        places.into()
    }
}

/// The index of the first lowest load.
fn least(loads: impl Iterator<Item = impl Ord>) -> usize {
    loads.enumerate().min_by(|(_, left), (_, right)| left.cmp(right)).map_or(0, |(index, _)| index)
}
