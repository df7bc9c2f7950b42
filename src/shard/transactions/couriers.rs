//! Carries a shard's errands of one kind to other brokers.
//!
//! An errand leaves at once if a connection is free. Otherwise it shares the next request with all that has gathered.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::future::pending;
use std::rc::Rc;
use std::time::Duration;

use rustc_hash::FxHashMap;

use crate::peer::transactions::{Errand, PARTITIONS_PER_REQUEST, Results};
use crate::peer::{Connection, PeerError};
use crate::runtime::{self, LogThrottle, Notify, oneshot};
use crate::shard::Shard;
use crate::types::NodeId;

/// Connections to one broker. A request holds its connection while it waits for replicas.
const CONNECTIONS_MAX: usize = 3;
/// Errands that may wait for one broker. Further ones fail, and their senders try again.
const QUEUED_MAX: usize = 16_384;
/// Longer than a sound peer takes to answer or to give up.
const EXCHANGE_MAX: Duration = Duration::from_secs(10);
/// An unused connection is closed after this long, well before its peer would close it.
const IDLE_MAX: Duration = Duration::from_secs(30);

pub struct Couriers<E>(RefCell<FxHashMap<NodeId, Rc<Route<E>>>>);

impl<E> Default for Couriers<E> {
    fn default() -> Self {
        Self(RefCell::default())
    }
}

struct Route<E> {
    node: NodeId,
    queue: RefCell<VecDeque<(E, oneshot::Sender<Results>)>>,
    queued: Notify,
    couriers: Cell<usize>,
    busy: Cell<usize>,
    complaints: LogThrottle,
}

impl<E: Errand> Couriers<E> {
    /// Gives `None` if it is not known what became of the errand.
    pub fn send(&self, shard: &'static Shard, node: NodeId, errand: E) -> oneshot::Receiver<Results> {
        let (sender, receiver) = oneshot::channel();
        let route = self.0.borrow_mut().entry(node).or_insert_with(|| Route::new(node)).clone();
        if route.queue.borrow().len() < QUEUED_MAX {
            route.queue.borrow_mut().push_back((errand, sender));
        }
        route.queued.wake_all();
        if route.busy.get() == route.couriers.get() && route.couriers.get() < CONNECTIONS_MAX {
            route.couriers.update(|count| count + 1);
            runtime::spawn(route.serve(shard)).detach();
        }
        receiver
    }
}

impl<E: Errand> Route<E> {
    fn new(node: NodeId) -> Rc<Self> {
        let (queue, queued, couriers, busy, complaints) = Default::default();
        Rc::new(Self { node, queue, queued, couriers, busy, complaints })
    }

    async fn serve(self: Rc<Self>, shard: &'static Shard) {
        let (mut connection, has_work) = (None, || !self.queue.borrow().is_empty());
        while runtime::timeout(IDLE_MAX, self.queued.until(has_work)).await.is_some() || has_work() {
            let (errands, senders) = self.take();
            self.busy.update(|count| count + 1);
            let exchange = runtime::timeout(EXCHANGE_MAX, self.exchange(shard, &mut connection, &errands));
            match exchange.await.unwrap_or(Err(PeerError::TimedOut("ten seconds"))) {
                Ok(results) => senders.into_iter().zip(results).for_each(|(sender, results)| sender.send(results)),
                Err(error) => {
                    connection = None;
                    if let Some(suppressed) = self.complaints.admit(runtime::now().monotonic_ms) {
                        tracing::warn!("cannot {} at broker {}: {error}{suppressed}", E::PURPOSE, self.node);
                    }
                }
            }
            self.busy.update(|count| count - 1);
            runtime::yield_if_needed().await;
        }
        self.couriers.update(|count| count - 1);
    }

    fn take(&self) -> (Vec<E>, Vec<oneshot::Sender<Results>>) {
        let (mut queue, mut partitions) = (self.queue.borrow_mut(), 0);
        let fits = |(errand, _): &&(E, _)| {
            partitions += errand.partitions().len();
            partitions <= PARTITIONS_PER_REQUEST
        };
        let count = queue.iter().take_while(fits).count().max(1).min(queue.len());
        queue.drain(..count).unzip()
    }

    async fn exchange(
        &self,
        shard: &'static Shard,
        connection: &mut Option<Connection>,
        errands: &[E],
    ) -> Result<Vec<Results>, PeerError> {
        let connection = match connection {
            Some(connection) => connection,
            None => connection.insert(shard.connect_to(self.node).await?),
        };
        E::read_reply(errands, connection.call(&E::request(errands), E::VERSION, Duration::ZERO, pending()).await?)
    }
}
