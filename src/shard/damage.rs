//! Scrubs the node's logs one after another, and has damaged ones repaired from their in-sync replicas.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::time::Duration;

use bytes::Bytes;
use futures_lite::FutureExt;

use super::{Partition, Shard};
use crate::log::{self, Replicas};
use crate::peer::{Connection, PeerError, fetch};
use crate::runtime::{self, lanes::ShardId};
use crate::types::{LeaderEpoch, NodeId, Offset, PartitionId};

const LOOK_INTERVAL: Duration = Duration::from_secs(1);
/// The pause after a repair that failed doubles up to this. Each try may copy a whole segment.
const PAUSE_MAX_MS: u64 = 600_000;

impl Shard {
    pub(super) fn start_mending(&'static self) {
        runtime::spawn(self.keep_repairing()).detach();
        if self.id == ShardId::FIRST {
            runtime::spawn(self.keep_scrubbing()).detach();
        }
    }

    fn scrub_rate(&self) -> u64 {
        self.config().scrub_bytes_per_second
    }

    async fn keep_scrubbing(&'static self) {
        runtime::sleep(Duration::from_millis(self.node.config.log_initial_task_delay_ms)).await;
        loop {
            self.reconfigured.until(|| self.scrub_rate() > 0).await;
            let (began_ms, mut logs) = (runtime::now().monotonic_ms, Vec::new());
            for shard in self.node.lanes.shards() {
                let held =
                    |owner: &'static Shard| async move { Vec::from_iter(owner.partitions.borrow().keys().copied()) };
                logs.extend(self.on(shard, held).await.into_iter().map(|id| (shard, id)));
            }
            // Progress is not stored. In a fixed order, a node that restarts often would never come to the last ones.
            fastrand::shuffle(&mut logs);
            for (shard, id) in logs {
                self.on(shard, move |owner| owner.scrub(id)).await;
                runtime::yield_if_needed().await;
            }
            // A change of either setting starts the next round at once.
            let settings = || (self.scrub_rate(), self.config().scrub_interval_ms);
            let (before, elapsed_ms) = (settings(), runtime::now().monotonic_ms - began_ms);
            let pause = runtime::sleep(Duration::from_millis(before.1.saturating_sub(elapsed_ms).max(1)));
            pause.or(self.reconfigured.until(|| settings() != before)).await;
        }
    }

    async fn scrub(&'static self, id: PartitionId) {
        if let Ok(log) = self.partition(id).map(|partition| partition.log.clone()) {
            log.scrub(|| self.scrub_rate()).await;
        }
    }

    async fn keep_repairing(&'static self) {
        // For each damaged log, when to try next and the pause after that.
        let mut waiting = BTreeMap::new();
        loop {
            runtime::sleep(LOOK_INTERVAL).await;
            waiting.extend(log::take_newly_damaged().into_iter().map(|id| (id, (0, 500))));
            for (id, (mut due_ms, mut pause_ms)) in std::mem::take(&mut waiting) {
                let Some(partition) = self.partition(id).ok().filter(|it| !it.log.damaged_segments().is_empty()) else {
                    continue;
                };
                if due_ms <= runtime::now().monotonic_ms
                    && let Some(mut others) = InSync::beside(&partition)
                {
                    let log = partition.log.clone();
                    drop(partition);
                    log.repair(&mut others).await;
                    (due_ms, pause_ms) = (runtime::now().monotonic_ms + pause_ms, PAUSE_MAX_MS.min(2 * pause_ms));
                }
                waiting.insert(id, (due_ms, pause_ms));
            }
        }
    }
}

/// A partition's other in-sync replicas, in one leader epoch.
struct InSync {
    shard: &'static Shard,
    partition: PartitionId,
    leader_epoch: LeaderEpoch,
    nodes: VecDeque<NodeId>,
    /// To the first of them.
    connection: Option<Connection>,
}

impl InSync {
    /// A replica that is out of sync may hold other batches than theirs, so it waits until it has caught up.
    fn beside(partition: &Partition) -> Option<Self> {
        let (shard, view) = (partition.shard, partition.shard.known_view());
        let own = shard.node.config.node_id;
        let state =
            view.image.partition(partition.id()).filter(|state| state.isr.len() > 1 && state.isr.contains(&own))?;
        let nodes = state.isr.iter().copied().filter(|node| *node != own).collect();
        Some(Self { shard, partition: partition.id(), leader_epoch: state.leader_epoch, nodes, connection: None })
    }

    async fn ask_first(&mut self, offset: Offset, max_bytes: usize) -> Result<Bytes, PeerError> {
        let mut connection = match self.connection.take() {
            Some(connection) => connection,
            None => self.shard.connect_to(self.nodes[0]).await?,
        };
        let batches = fetch::committed(&mut connection, self.partition, self.leader_epoch, offset, max_bytes).await?;
        self.connection = Some(connection);
        Ok(batches)
    }
}

impl Replicas for InSync {
    async fn fetch(&mut self, offset: Offset, max_bytes: usize) -> io::Result<Bytes> {
        let mut failures = Vec::new();
        while failures.len() < self.nodes.len() {
            match self.ask_first(offset, max_bytes).await {
                Ok(batches) => return Ok(batches),
                Err(error) => failures.push(format!("broker {} cannot give offset {offset}: {error}", self.nodes[0])),
            }
            self.nodes.rotate_left(1);
        }
        Err(io::Error::other(failures.join("; ")))
    }
}
