//! The coordinators of a shard: one for each partition of `__consumer_offsets` or `__transaction_state` that it leads.

mod groups;
mod host;
mod load;
mod outbox;
mod signs;
mod transactions;

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use kafka_protocol::ResponseError;
use rustc_hash::FxHashMap;

pub(super) use self::groups::{Groups, WaitingCommit};
pub(super) use self::host::Host;
use self::outbox::Outbox;
pub(super) use self::transactions::Transactions;
use super::{Owner, Partition, Shard, Update, View};
use crate::config::BrokerConfig;
use crate::group::Malformed;
use crate::protocol::ApiError;
use crate::record::{BatchHeader, Marker};
use crate::runtime::{LogThrottle, oneshot};
use crate::types::{Now, PartitionId};

/// How many rebalances, removals or timeouts a shard's coordinators of one kind log in ten seconds.
const EVENT_LINES_MAX: u32 = 1000;

/// The way back for one request.
type Asker<M> = oneshot::Sender<Result<<M as Machine>::Response, ApiError>>;

/// A kind of coordinator, as its [`Host`] sees it.
pub(super) trait Machine: Sized + 'static {
    const TOPIC: &str;
    /// What it coordinates, for the log.
    const SUBJECTS: &str;
    /// Whether it is loaded again when its partition gets a new leader epoch but keeps its leader.
    const LASTS_ONE_EPOCH: bool;
    /// Whether its records may use the disk's reserve. It must then refuse new work itself.
    const USES_RESERVE: bool;
    type Response: Send;
    /// Work that, like a reply, must wait until the records before it are committed.
    type Order;

    fn hosts(shard: &Shard) -> &Hosts<Self>;
    /// What all of a shard's coordinators of this kind may hold.
    fn memory_bytes(config: &BrokerConfig) -> usize;
    fn new(partition: &Partition) -> Self;
    fn load(&mut self, batch: &BatchHeader, key: &[u8], value: Option<&[u8]>) -> Result<(), Malformed>;
    fn load_marker(&mut self, _batch: &BatchHeader, _marker: Marker) {}
    fn start(&mut self, turn: &mut Turn<Self>);
    fn tick(&mut self, turn: &mut Turn<Self>);
    fn next_deadline(&self) -> u64;
    fn size_bytes(&self) -> usize;
    fn carry_out(_host: &Rc<Host<Self>>, _orders: Vec<Self::Order>) {}
}

/// The surroundings of one call to a coordinator.
pub(super) struct Turn<'a, M: Machine> {
    now: Now,
    view: &'a View,
    room_bytes: usize,
    outbox: &'a mut Outbox<M>,
}

/// A shard's coordinators of one kind.
pub(super) struct Hosts<M: Machine> {
    by_partition: RefCell<FxHashMap<PartitionId, Rc<Host<M>>>>,
    /// What they hold, against [`Machine::memory_bytes`].
    size_bytes: Cell<usize>,
    complaints: LogThrottle,
    events: LogThrottle,
}

impl<M: Machine> Default for Hosts<M> {
    fn default() -> Self {
        let (by_partition, size_bytes, complaints, events) = Default::default();
        Self { by_partition, size_bytes, complaints, events }
    }
}

impl<M: Machine> Hosts<M> {
    pub fn get(&self, id: PartitionId) -> Option<Rc<Host<M>>> {
        self.by_partition.borrow().get(&id).cloned()
    }

    fn all(&self) -> Vec<Rc<Host<M>>> {
        self.by_partition.borrow().values().cloned().collect()
    }

    fn room_bytes(&self, shard: &Shard) -> usize {
        M::memory_bytes(&shard.node.config).saturating_sub(self.size_bytes.get())
    }

    fn log_event(&self, now: Now, event: std::fmt::Arguments<'_>) {
        if let Some(suppressed) = self.events.admit_up_to(EVENT_LINES_MAX, now.monotonic_ms) {
            tracing::info!("{event}{suppressed}");
        }
    }

    /// Starts a coordinator for each partition that this shard leads, and closes the others.
    fn match_leaders(&self, shard: &Shard) {
        self.by_partition.borrow_mut().retain(|_, host| host.close_unless_leader());
        let Some(topic) = shard.known_view().image.topic(M::TOPIC).cloned() else { return };
        for id in (0..topic.partitions.len() as i32).map(|index| PartitionId { topic: topic.id, index }) {
            if let Ok(partition) = shard.partition(id)
                && partition.is_leader()
                && self.get(id).is_none()
            {
                let host = Host::new(partition);
                self.by_partition.borrow_mut().insert(id, host.clone());
                host.start();
            }
        }
    }

    fn follow(&self, shard: &Shard, Update { view, delta, .. }: &Update) {
        let mut touched = delta.changed.iter().chain(delta.partitions.iter().map(|(id, _)| id));
        if !delta.deleted.is_empty()
            || view.image.topic(M::TOPIC).is_some_and(|topic| touched.any(|id| *id == topic.id))
        {
            self.match_leaders(shard);
        }
    }
}

impl Shard {
    /// Has `work` run with the coordinator of a partition. It does so even if the reply is never awaited.
    fn ask_host<M: Machine, W>(
        &'static self,
        owner: Owner,
        work: W,
    ) -> impl Future<Output = Result<M::Response, ApiError>> + use<M, W>
    where
        W: FnOnce(Rc<Host<M>>, Asker<M>) + Send + 'static,
    {
        let (sender, receiver) = oneshot::channel();
        self.tell(owner.shard, move |shard| M::hosts(shard).get(owner.partition).map_or((), |host| work(host, sender)));
        // A coordinator that gives up drops what it owed, and the clients look for it again.
        async { receiver.await.unwrap_or_else(|| Err(ResponseError::NotCoordinator.into())) }
    }

    pub(super) fn match_coordinators(&self) {
        self.groups.match_leaders(self);
        self.transactions.match_leaders(self);
    }

    /// Tells the coordinators of a change to the topics, once the shard's partitions have followed it.
    pub(super) fn update_coordinators(&self, update: &Update) {
        let delta = &update.delta;
        if !delta.changed.is_empty() || !delta.deleted.is_empty() {
            for host in self.groups.by_partition.borrow().values() {
                host.on_topics_changed(!delta.deleted.is_empty());
            }
        }
        self.groups.follow(self, update);
        self.transactions.follow(self, update);
    }
}
