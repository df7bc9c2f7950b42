//! Runs the moves of a shard's partitions between log folders.

use std::rc::Rc;

use kafka_protocol::ResponseError;

use super::{Node, Partition, Shard};
use crate::log::Mover;
use crate::runtime::{self, oneshot};
use crate::types::PartitionId;

impl Mover for &'static Shard {
    fn allowance(&self, max_bytes: usize) -> Result<usize, u64> {
        self.move_throttle().map_or(Ok(max_bytes), |throttle| throttle.allowance(max_bytes))
    }

    fn spend(&self, size_bytes: usize) {
        self.move_throttle().inspect(|throttle| throttle.spend(size_bytes));
    }

    fn store_checkpoints(&self) -> impl Future<Output = ()> {
        self.checkpoint()
    }
}

impl Partition {
    /// Starts to move this replica to the log folder at `disk` in `log.dirs`. Its own folder cancels a move.
    pub async fn start_move(self: Rc<Self>, disk: usize) -> Result<(), ResponseError> {
        let (sender, receiver) = oneshot::channel();
        runtime::run_now(async move {
            let (shard, node) = (self.shard, self.shard.node);
            if self.log.move_to(&node.storage.disks()[disk], &shard, |result| sender.send(result)).await {
                node.placement().note_move(self.id(), disk);
            }
        });
        receiver.await.expect("a move answers")
    }
}

impl Node {
    /// Begins again the moves that the last run did not finish.
    pub fn resume_moves(&self, moves: Vec<(PartitionId, usize)>) {
        for (id, disk) in moves {
            let Some(owner) = self.placement().owner(id) else { continue };
            // A move that cannot begin says why in the log.
            let start =
                move |partition: Rc<Partition>| runtime::run_now(async move { _ = partition.start_move(disk).await });
            self.lanes.send(owner.shard, move || Shard::current().partition(id).into_iter().for_each(start));
        }
    }
}
