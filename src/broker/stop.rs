//! Stops a node so that the next start has nothing to check: hand over, answer, write, sync, and only then say so on disk.

use std::io;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use tracing::info;

use super::BrokerError;
use super::events::{Event, Events};
use super::start::Running;
use crate::log::checkpoint::{self, Checkpoint};
use crate::log::folder::Folder;
use crate::quorum::{Milestone, Quorum};
use crate::runtime::lanes::ShardId;
use crate::shard::{Node, Shard, WATERMARK_WAIT_MS};
use crate::types::BrokerEpoch;
use crate::{network, runtime};

pub fn stop(Running { node, quorum, folders, .. }: Running, events: &Events) -> Result<(), BrokerError> {
    let began = Instant::now();
    if quorum.image().brokers().nth(1).is_some() {
        // Followers, here and elsewhere, first hear that what was just acknowledged is committed.
        std::thread::sleep(Duration::from_millis(5 * WATERMARK_WAIT_MS));
    }
    resign(&quorum, events)?;
    let draining: Vec<_> = node.lanes.shards().map(|shard| ask(node, shard, |_| network::drain())).collect();
    draining.into_iter().for_each(|drained| drained.recv().expect("a shard finishes what it starts"));
    quorum.stop();
    let checkpoints = ask(node, ShardId::FIRST, Shard::close_all_logs).recv().expect("a shard finishes what it starts");

    for (folder, checkpoint) in folders.data.iter().zip(&checkpoints).filter(|(folder, _)| !folder.is_offline()) {
        if let Err(error) = settle(folder, checkpoint, node.broker_epoch) {
            folder.fail(&error, "syncing at the stop");
        }
    }
    if folders.data.iter().any(|folder| folder.is_offline()) {
        return Err(BrokerError::Unsynced);
    }
    info!("stopped in {} ms, with everything synced", began.elapsed().as_millis());
    Ok(())
}

/// Waits until other nodes lead in this one's place, which the quorum gives up on after a few seconds.
pub fn resign(quorum: &Quorum, events: &Events) -> Result<(), BrokerError> {
    info!("stopping");
    quorum.resign();
    while !matches!(events.next()?, Event::Reached(Milestone::Relieved)) {}
    Ok(())
}

fn settle(folder: &Folder, checkpoint: &Checkpoint, epoch: BrokerEpoch) -> io::Result<()> {
    folder.sync_all()?;
    checkpoint::store(folder, checkpoint)?;
    checkpoint::mark_clean(folder, epoch)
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
