//! The handler phase: a shard's partitions, and the calls between shards.
//!
//! - Only its own thread touches a shard. Other shards send it work.
//! - A shard catches up with the metadata before it acts, so it never knows less than the sender of a message did.
//! - No `RefCell` borrow spans an await.

mod cleaning;
mod fetch;
mod groups;
mod node;
mod partition;
mod placement;
mod produce;
mod routing;
mod upkeep;
mod view;

use std::cell::{Cell, OnceCell, RefCell, RefMut};
use std::rc::Rc;
use std::sync::Arc;

use kafka_protocol::ResponseError;
use rustc_hash::FxHashMap;

pub use fetch::{Fetched, Position, Read};
pub use node::{Memory, Node, SessionRoom};
pub use partition::{Lookup, Partition};
pub use placement::Placement;
pub use produce::{Append, AppendOutcome, Outcomes};
pub use routing::ByShard;
pub use view::{Owner, Update, View};

use crate::log::partition_dir::PartitionDir;
use crate::log::recovery::Recovered;
use crate::record::Checker;
use crate::runtime::Turns;
use crate::runtime::lanes::{self, Doorbell, ShardId};
use crate::types::PartitionId;

pub struct Shard {
    pub id: ShardId,
    pub node: &'static Node,
    /// The last update that was applied.
    update: RefCell<Arc<Update>>,
    view: RefCell<Rc<View>>,
    partitions: RefCell<FxHashMap<PartitionId, Rc<Partition>>>,
    /// The partitions that were appended to in this pass of the event loop, and by how much.
    unwritten: RefCell<Vec<Rc<Partition>>>,
    unwritten_bytes: Cell<usize>,
    checker: RefCell<Checker>,
    /// The first shard writes the checkpoints, one round at a time.
    checkpoints: upkeep::Checkpoints,
    checkpointing: Turns,
    /// Each deletion that is under way holds a clone.
    deleting: Rc<()>,
    groups: groups::Groups,
}

thread_local! {
    static CURRENT: OnceCell<&'static Shard> = const { OnceCell::new() };
}

impl Shard {
    /// Makes the calling thread the shard `id`, for the life of the process.
    pub fn install(id: ShardId, node: &'static Node, first: Arc<Update>, recovered: Vec<Recovered>) -> &'static Self {
        node.lanes.attach(id);
        let shard: &'static Self = Box::leak(Box::new(Self {
            id,
            node,
            view: RefCell::new(Rc::new(first.view.clone())),
            update: RefCell::new(first.clone()),
            partitions: RefCell::default(),
            unwritten: RefCell::default(),
            unwritten_bytes: Cell::new(0),
            checker: RefCell::new(Checker::new(node.memory.inflated_max_bytes)),
            checkpoints: upkeep::Checkpoints::default(),
            checkpointing: Turns::default(),
            deleting: Rc::default(),
            groups: groups::Groups::default(),
        }));
        assert!(CURRENT.with(|current| current.set(shard).is_ok()), "a thread is one shard");
        shard.apply(&first);
        for recovered in recovered {
            shard.partition(recovered.dir.id).expect("it was placed here").restore(recovered);
        }
        shard
    }

    pub fn current() -> &'static Self {
        CURRENT.with(|current| *current.get().expect("this runs on a shard"))
    }

    /// Serves messages and timers until the process ends.
    pub async fn run(&'static self, doorbell: Doorbell) {
        self.start_upkeep();
        self.start_coordinators();
        lanes::serve(doorbell, || self.write_appended()).await;
    }

    /// The newest metadata, and where its partitions are.
    pub fn view(&self) -> Rc<View> {
        self.catch_up();
        self.view.borrow().clone()
    }

    pub fn checker(&self) -> RefMut<'_, Checker> {
        self.checker.borrow_mut()
    }

    /// One of this shard's partitions.
    pub fn partition(&self, id: PartitionId) -> Result<Rc<Partition>, ResponseError> {
        self.partitions.borrow().get(&id).cloned().ok_or(ResponseError::UnknownTopicOrPartition)
    }

    pub fn partitions(&self) -> Vec<Rc<Partition>> {
        self.partitions.borrow().values().cloned().collect()
    }

    /// Applies the metadata that has been published since the last call. Usually there is none, at the cost of a load.
    pub fn catch_up(&self) {
        loop {
            let Some(next) = self.update.borrow().next() else { return };
            self.update.replace(next.clone());
            self.view.replace(Rc::new(next.view.clone()));
            self.apply(&next);
            self.update_coordinators(&next);
        }
    }

    fn apply(&self, update: &Update) {
        for topic in &update.delta.deleted {
            for index in 0..topic.partitions.len() as i32 {
                let removed = self.partitions.borrow_mut().remove(&PartitionId { topic: topic.id, index });
                if let Some(partition) = removed {
                    self.start_deleting(partition);
                }
            }
        }
        for placed in update.delta.changed.iter().filter_map(|id| update.view.by_id(id.0).ok()) {
            let topic = &placed.topic;
            for (index, place) in placed.places.iter().enumerate().filter(|(_, place)| place.shard == self.id) {
                let id = PartitionId { topic: topic.id, index: index as i32 };
                let create = || {
                    let folder = self.node.storage.disks()[place.disk].folder.clone();
                    Partition::new(self.node.storage, PartitionDir::new(folder, &topic.name, id), topic.config.clone())
                };
                let partition = self.partitions.borrow_mut().entry(id).or_insert_with(create).clone();
                partition.update(topic.config.clone(), topic.partitions[index].leader_epoch);
            }
        }
    }
}
