//! Replica fetchers: a shard copies the partitions that it follows over streams of its own.
//!
//! There are `num.replica.fetchers` streams for each leader. They share nothing but memory, so a slow peer holds
//! up only its own partitions.

mod copy;
mod link;
mod stream;

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use rustc_hash::FxHashMap;

pub use self::link::WATERMARK_WAIT_MS;
pub(super) use self::stream::Stream;
use super::{Partition, Shard};
use crate::metrics::{Window, figures::FetcherFigures};
use crate::runtime::{self, LogThrottle, lanes::ShardId};
use crate::types::{NodeId, PartitionId};

#[derive(Default)]
pub(super) struct Fetchers {
    /// By leader. None of them is empty.
    streams: RefCell<FxHashMap<NodeId, Vec<Rc<Stream>>>>,
    started: Cell<usize>,
    complaints: LogThrottle,
}

impl Shard {
    /// Gives `partition` to the stream from `leader` that has fewest.
    pub(super) fn start_following(&'static self, leader: NodeId, partition: &Rc<Partition>) -> Rc<Stream> {
        let count = self.fetchers.streams.borrow().get(&leader).map_or(0, Vec::len);
        if count < self.config().replication.fetchers {
            let stream = Stream::start(self, leader, self.next_link_host());
            self.fetchers.streams.borrow_mut().entry(leader).or_default().push(stream);
        }
        let stream = self.fetchers.streams.borrow()[&leader].iter().min_by_key(|stream| stream.len()).cloned();
        stream.inspect(|stream| stream.add(partition)).expect("num.replica.fetchers is at least one")
    }

    pub(super) fn stop_following(&self, stream: &Rc<Stream>, partition: PartitionId) {
        stream.remove(partition);
        if stream.len() == 0 {
            stream.close();
            let mut streams = self.fetchers.streams.borrow_mut();
            streams.entry(stream.leader).or_default().retain(|kept| !Rc::ptr_eq(kept, stream));
        }
    }

    /// The shard that reads and checks a new stream's replies: this one, or one of `ringway.fetcher.shards`.
    fn next_link_host(&self) -> ShardId {
        let shards = self.node.lanes.shards().len();
        let serving = self.node.config.replication.serving_shards(shards);
        let turn = self.id.index() + self.fetchers.started.replace(self.fetchers.started.get() + 1);
        turn.checked_rem(shards - serving).map_or(self.id, |spare| ShardId((serving + spare) as u16))
    }
}

impl Fetchers {
    pub(super) fn figures(&self, window: Window) -> Vec<FetcherFigures> {
        self.streams.borrow().values().flatten().map(|stream| stream.figures(window)).collect()
    }

    fn complain(&self, complaint: std::fmt::Arguments<'_>) {
        if let Some(suppressed) = self.complaints.admit(runtime::now().monotonic_ms) {
            tracing::warn!("{complaint}{suppressed}");
        }
    }
}
