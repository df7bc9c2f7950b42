//! Stops a node so that the next start has nothing to check: answer, write, sync, and only then say so on disk.

use std::io;
use std::sync::mpsc;
use std::time::Instant;

use tracing::info;

use super::BrokerError;
use super::start::Running;
use crate::log::checkpoint::{self, Checkpoint};
use crate::log::folder::Folder;
use crate::runtime::lanes::ShardId;
use crate::shard::{Node, Shard};
use crate::{network, runtime};

pub fn stop(Running { node, quorum, folders }: Running) -> Result<(), BrokerError> {
    let began = Instant::now();
    info!("stopping");
    let draining: Vec<_> = node.lanes.shards().map(|shard| ask(node, shard, |_| network::drain())).collect();
    draining.into_iter().for_each(|drained| drained.recv().expect("a shard finishes what it starts"));
    quorum.stop();
    let checkpoints = ask(node, ShardId::FIRST, Shard::close_all_logs).recv().expect("a shard finishes what it starts");

    for (folder, checkpoint) in folders.data.iter().zip(&checkpoints).filter(|(folder, _)| !folder.is_offline()) {
        if let Err(error) = settle(folder, checkpoint) {
            folder.fail(&error, "syncing at the stop");
        }
    }
    if folders.data.iter().any(|folder| folder.is_offline()) {
        return Err(BrokerError::Unsynced);
    }
    info!("stopped in {} ms, with everything synced", began.elapsed().as_millis());
    Ok(())
}

fn settle(folder: &Folder, checkpoint: &Checkpoint) -> io::Result<()> {
    folder.sync_all()?;
    checkpoint::store(folder, checkpoint)?;
    checkpoint::mark_clean(folder)
}

/// Starts `work` on a shard from outside them all.
fn ask<F: Future<Output: Send> + 'static>(
    node: &Node,
    shard: ShardId,
    work: fn(&'static Shard) -> F,
) -> mpsc::Receiver<F::Output> {
    let (sender, receiver) = mpsc::channel();
    node.lanes.send(shard, move || runtime::run_now(async move { drop(sender.send(work(Shard::current()).await)) }));
    receiver
}
