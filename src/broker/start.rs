//! Brings a broker up: register fenced, catch up with the metadata, recover the logs, start the shards, be unfenced,
//! and only then accept. Whatever can refuse the start without touching the disk comes first.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use tracing::{info, warn};

use super::BrokerError;
use super::events::{Event, Events};
use super::join::{Joined, join};
use super::plan::{Machine, Plan};
use crate::config::BrokerConfig;
use crate::log::folder::Folders;
use crate::log::recovery::Recovered;
use crate::log::startup::recover_all;
use crate::log::storage::{Limits, Storage};
use crate::metadata::Image;
use crate::network::{self, Census};
use crate::quorum::{Milestone, Quorum};
use crate::runtime::lanes::{Doorbell, Lanes};
use crate::runtime::{self, Budget, ShardThread};
use crate::shard::{Memory, Node, Paces, Placement, Shard};
use crate::types::{BrokerEpoch, PartitionId};

pub struct Running {
    pub node: &'static Node,
    pub quorum: Quorum,
    /// Holds the folders' locks.
    pub folders: Folders,
    pub placement: Arc<Mutex<Placement>>,
    /// False if a signal came first.
    pub is_serving: bool,
}

/// Gives `None` if a signal came before the node had joined its cluster.
pub fn start(config: Arc<BrokerConfig>, events: &Events) -> Result<Option<Running>, BrokerError> {
    let began = Instant::now();
    let plan = Plan::new(&config, &Machine::inspect())?;
    let threads = plan.shard_cpus.iter().enumerate().map(|(index, cpu)| ShardThread::start(index, *cpu));
    let threads = threads.collect::<Result<Vec<_>, _>>()?;
    let Some(Joined { quorum, folders, bound, broker_epoch }) = join(&config, events)? else { return Ok(None) };
    announce(&plan, &folders);

    let image = quorum.image();
    let recovered = recover(&config, &plan, &folders, &image)?;
    let (lanes, doorbells) = Lanes::new(threads.len(), config.queued_max_requests)?;
    let node = share(&config, &plan, &folders, lanes, &quorum, broker_epoch.expect("a broker registers"))?;
    let (partitions, stored) = (image.partition_count(), recovered.len());
    let stored_on = |id| {
        folders
            .data
            .iter()
            .position(|folder| Some(&folder.path) == recovered.get(&id).map(|log: &Recovered| &log.dir.folder.path))
    };
    let placed = Placement::new(&config, lanes, folders.data.clone(), image.clone(), stored_on);
    start_shards(node, threads, doorbells, &placed, recovered);
    let placement = Arc::new(Mutex::new(placed));
    let outlet = placement.clone();
    quorum.serve(&image, Box::new(move |image, delta| outlet.lock().expect("a panic aborts").publish(image, delta)));

    let is_serving = matches!(events.next()?, Event::Reached(Milestone::Serving));
    if is_serving {
        let census = Census::new(&config, lanes.shards().len(), plan.sockets_max);
        bound.into_iter().try_for_each(|(listener, socket)| network::accept(lanes, socket, listener, census))?;
        info!("ready in {} ms, with {partitions} partitions, {stored} of them on disk", began.elapsed().as_millis());
    }
    Ok(Some(Running { node, quorum, folders, placement, is_serving }))
}

fn announce(plan: &Plan, folders: &Folders) {
    for folder in &folders.data {
        info!("log folder {}, in I/O mode {}", folder.path.display(), folder.io_mode);
        if folder.lacks_direct_io {
            warn!("{} has no direct I/O, so ringway.log.io.mode=direct does not apply to it", folder.path.display());
        }
    }
    info!("{} shards, on CPUs {:?}", plan.shard_cpus.len(), plan.shard_cpus);
    if plan.capped_cores > 0 {
        let unused = plan.capped_cores;
        warn!("num.network.threads and num.io.threads leave {unused} cores unused: remove them, or set ringway.shards");
    }
    info!("{} MiB for requests, replies and caches (ringway.memory.bytes)", plan.memory_bytes >> 20);
}

fn recover(
    config: &BrokerConfig,
    plan: &Plan,
    folders: &Folders,
    image: &Image,
) -> Result<BTreeMap<PartitionId, Recovered>, BrokerError> {
    let threads = (config.num_recovery_threads_per_data_dir * folders.data.len()).max(plan.shard_cpus.len());
    let config_of = |name: &str, id: PartitionId| {
        let is_held = image.partition(id).is_some_and(|partition| partition.replicas.contains(&config.node_id));
        let topic = image.topic(name).filter(|topic| topic.id == id.topic && is_held);
        topic.map(|topic| topic.config.clone())
    };
    Ok(recover_all(&folders.data, threads, runtime::now().wall_ms, config_of)?)
}

fn share(
    config: &Arc<BrokerConfig>,
    plan: &Plan,
    folders: &Folders,
    lanes: &'static Lanes,
    quorum: &Quorum,
    broker_epoch: BrokerEpoch,
) -> Result<&'static Node, BrokerError> {
    let memory = Memory::new(plan.memory_bytes, plan.shard_cpus.len(), config);
    let limits = Limits {
        replies: memory.replies,
        for_peers: memory.for_peers,
        caches: memory.caches,
        open_segments_per_shard: plan.open_segments_per_shard,
        inflated_max_bytes: memory.inflated_max_bytes,
    };
    Ok(Box::leak(Box::new(Node {
        config: config.clone(),
        broker_epoch,
        lanes,
        memory,
        storage: Storage::start(&folders.data, limits)?,
        quorum: quorum.handle(),
        session_slots: Budget::new(config.fetch_session_slots),
        producer_ids: Mutex::new(0..0),
        paces: Paces::default(),
    })))
}

fn start_shards(
    node: &'static Node,
    threads: Vec<ShardThread>,
    doorbells: Vec<Doorbell>,
    placement: &Placement,
    recovered: BTreeMap<PartitionId, Recovered>,
) {
    let mut by_shard: Vec<Vec<Recovered>> = threads.iter().map(|_| Vec::new()).collect();
    for (id, log) in recovered {
        by_shard[placement.owner(id).expect("only known partitions are recovered").shard.index()].push(log);
    }
    for (((id, thread), doorbell), recovered) in node.lanes.shards().zip(threads).zip(doorbells).zip(by_shard) {
        let first = placement.newest();
        thread.run(move || Shard::install(id, node, first, recovered).run(doorbell));
    }
}
