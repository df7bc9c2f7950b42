//! The handler phase: a shard's partitions, and the calls between shards.
//!
//! - Only its own thread touches a shard. Other shards send it work.
//! - A shard catches up with the metadata before it acts, so it never knows less than the sender of a message did.
//! - No `RefCell` borrow spans an await.

mod billing;
mod chart;
mod checkpoints;
mod cleaning;
mod coordinators;
mod damage;
mod fetch;
mod fetcher;
mod figures;
mod growth;
mod leaders;
mod memory;
mod moves;
mod node;
mod partition;
mod placement;
mod produce;
mod producer_memory;
mod retention;
mod role;
mod routing;
mod supply;
mod throttles;
mod transactions;
mod upkeep;
mod view;

use std::cell::{Cell, OnceCell, Ref, RefCell, RefMut};
use std::rc::Rc;
use std::sync::Arc;

use kafka_protocol::ResponseError;
use rustc_hash::FxHashMap;

pub use fetch::{Consumer, Detour, Fetched, Position, Read};
pub use fetcher::WATERMARK_WAIT_MS;
pub use figures::Pulses;
pub use memory::Memory;
pub use node::{Allowance, Node, SessionRoom};
pub use partition::{Lookup, Partition};
pub use placement::Placement;
pub use produce::{Acks, Append, AppendOutcome, Outcomes};
pub use routing::ByShard;
pub use supply::{Demand, Replica};
pub use throttles::Paces;
pub use transactions::{MARKER_WAIT_MS, Mark};
pub use view::{Owner, Placed, Update, View};

use self::coordinators::{Groups, Hosts, Transactions};
use self::transactions::Couriers;
use crate::config::BrokerConfig;
use crate::doctor::Observer;
use crate::log::recovery::Recovered;
use crate::metadata::Endpoint;
use crate::peer::transactions::{Delivery, Inquiry};
use crate::peer::{Connection, PeerError};
use crate::record::Checker;
use crate::runtime::lanes::{self, Doorbell, ShardId};
use crate::runtime::{Notify, Turns};
use crate::types::{NodeId, PartitionId};

pub struct Shard {
    pub id: ShardId,
    pub node: &'static Node,
    /// How many connections it serves.
    pub connections: Cell<usize>,
    pub billing: billing::Billing,
    /// The settings of the last update that was applied.
    config: RefCell<Arc<BrokerConfig>>,
    /// Woken when they change.
    reconfigured: Notify,
    /// The last update that was applied.
    update: RefCell<Arc<Update>>,
    view: RefCell<Rc<View>>,
    /// Set while an update is being applied, so that the work which it starts does not begin on the next.
    is_applying: Cell<bool>,
    partitions: RefCell<FxHashMap<PartitionId, Rc<Partition>>>,
    /// The partitions that were appended to in this pass of the event loop, and by how much.
    unwritten: RefCell<Vec<Rc<Partition>>>,
    unwritten_bytes: Cell<usize>,
    checker: RefCell<Checker>,
    producer_memory: producer_memory::ProducerMemory,
    /// The first shard writes the checkpoints, one round at a time.
    checkpoints: checkpoints::Checkpoints,
    checkpointing: Turns,
    /// Each deletion that is under way holds a clone.
    deleting: Rc<()>,
    observer: RefCell<Observer>,
    /// The first shard writes the doctor's charts, one at a time.
    charting: Turns,
    groups: Hosts<Groups>,
    transactions: Hosts<Transactions>,
    inquiries: Couriers<Inquiry>,
    deliveries: Couriers<Delivery>,
    leaders: leaders::Leaders,
    fetchers: fetcher::Fetchers,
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
            billing: billing::Billing::default(),
            config: RefCell::new(first.view.config().clone()),
            reconfigured: Notify::default(),
            connections: Cell::new(0),
            view: RefCell::new(Rc::new(first.view.clone())),
            update: RefCell::new(first.clone()),
            partitions: RefCell::default(),
            unwritten: RefCell::default(),
            unwritten_bytes: Cell::new(0),
            checker: RefCell::new(Checker::new(node.memory.inflated_max_bytes)),
            producer_memory: producer_memory::ProducerMemory::default(),
            checkpoints: checkpoints::Checkpoints::default(),
            checkpointing: Turns::default(),
            deleting: Rc::default(),
            observer: RefCell::default(),
            charting: Turns::default(),
            groups: Hosts::default(),
            transactions: Hosts::default(),
            inquiries: Couriers::default(),
            deliveries: Couriers::default(),
            is_applying: Cell::new(false),
            leaders: leaders::Leaders::default(),
            fetchers: fetcher::Fetchers::default(),
        }));
        assert!(CURRENT.with(|current| current.set(shard).is_ok()), "a thread is one shard");
        shard.apply(&first, &mut recovered.into_iter().map(|log| (log.dir.id, log)).collect());
        shard
    }

    pub fn current() -> &'static Self {
        CURRENT.with(|current| *current.get().expect("this runs on a shard"))
    }

    /// Serves messages and timers until the process ends.
    pub async fn run(&'static self, doorbell: Doorbell) {
        self.start_counting();
        self.start_upkeep();
        self.start_mending();
        self.start_leading();
        self.match_coordinators();
        lanes::serve(doorbell, || self.write_appended()).await;
    }

    /// The newest metadata, and where its partitions are.
    pub fn view(&self) -> Rc<View> {
        self.catch_up();
        self.known_view()
    }

    /// The settings with their dynamic changes. Those of the node are as it started.
    pub fn config(&self) -> Ref<'_, Arc<BrokerConfig>> {
        self.config.borrow()
    }

    /// The metadata that this shard's partitions follow now.
    fn known_view(&self) -> Rc<View> {
        self.view.borrow().clone()
    }

    /// Where another broker listens for its peers.
    fn peer_endpoint(&self, node: NodeId) -> Result<Endpoint, PeerError> {
        let (view, listener) = (self.view(), &self.node.config.replication.listener);
        let endpoint = view.image.broker(node).and_then(|broker| broker.endpoint(listener));
        endpoint.cloned().ok_or_else(|| PeerError::NoEndpoint(listener.clone()))
    }

    async fn connect_to(&self, peer: NodeId) -> Result<Connection, PeerError> {
        Connection::open(&self.peer_endpoint(peer)?, &self.node.config, self.node.memory.from_peers).await
    }

    pub fn checker(&self) -> RefMut<'_, Checker> {
        self.checker.borrow_mut()
    }

    /// One of this shard's partitions.
    pub fn partition(&self, id: PartitionId) -> Result<Rc<Partition>, ResponseError> {
        self.partitions.borrow().get(&id).cloned().ok_or_else(|| match self.known_view().image.partition(id) {
            Some(_) => ResponseError::NotLeaderOrFollower,
            None => ResponseError::UnknownTopicOrPartition,
        })
    }

    pub fn partitions(&self) -> Vec<Rc<Partition>> {
        self.partitions.borrow().values().cloned().collect()
    }

    /// Applies the metadata that has been published since the last call. Usually there is none, at the cost of a load.
    pub fn catch_up(&self) {
        while !self.is_applying.get() {
            let Some(next) = self.update.borrow().next() else { return };
            self.update.replace(next.clone());
            let before = self.view.replace(Rc::new(next.view.clone()));
            self.apply(&next, &mut FxHashMap::default());
            self.update_coordinators(&next);
            self.warn_of_moved_keys(&before, &next);
        }
    }

    /// Gives `partition` the role that it could not take earlier, if this shard still has it.
    fn refresh(&self, partition: &Rc<Partition>) {
        let is_held = self.partition(partition.id()).is_ok_and(|held| Rc::ptr_eq(&held, partition));
        if let Some(topic) = self.known_view().image.topic_by_id(partition.id().topic).filter(|_| is_held) {
            partition.update(topic);
            if topic.is_internal {
                self.match_coordinators();
            }
        }
    }
}
