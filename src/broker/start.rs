//! Brings a node up. Whatever can refuse the start without touching the disk comes first.

use std::collections::BTreeMap;
use std::net::TcpListener;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use tracing::{info, warn};

use super::BrokerError;
use super::plan::{Machine, Plan};
use crate::config::{BrokerConfig, Listener};
use crate::log::folder::{Folders, open_folders};
use crate::log::names::METADATA_FOLDER;
use crate::log::recovery::Recovered;
use crate::log::startup::recover_all;
use crate::log::storage::{Limits, Storage};
use crate::metadata::{Endpoint, Image};
use crate::network::{self, Census};
use crate::quorum::Quorum;
use crate::runtime::lanes::{Doorbell, Lanes};
use crate::runtime::{self, Budget, ShardThread};
use crate::shard::{Memory, Node, Paces, Placement, Shard};
use crate::types::PartitionId;

pub struct Running {
    pub node: &'static Node,
    pub quorum: Quorum,
    /// Holds the folders' locks.
    pub folders: Folders,
}

/// A listener with its real ports, and its socket.
type Bound = (&'static Listener, TcpListener);

pub fn start(config: BrokerConfig) -> Result<Running, BrokerError> {
    let began = Instant::now();
    let config = Arc::new(config);
    let plan = Plan::new(&config, &Machine::inspect())?;
    let threads = plan.shard_cpus.iter().enumerate().map(|(index, cpu)| ShardThread::start(index, *cpu));
    let threads = threads.collect::<Result<Vec<_>, _>>()?;
    let bound = config.listeners.iter().map(|listener| bind(listener, &config)).collect::<Result<Vec<_>, _>>()?;
    let BrokerConfig { log_dirs, metadata_log_dir, node_id, cluster_id, io_mode, .. } = &*config;
    let folders = open_folders(log_dirs, metadata_log_dir, *node_id, cluster_id.as_deref(), *io_mode)?;
    announce(&config, &plan, &folders, &bound);

    // The quorum publishes only in answer to requests, and those come once the placement is there.
    let placement = Arc::new(Mutex::new(None::<Placement>));
    let (quorum, image) = start_quorum(&config, &folders, &bound, placement.clone())?;
    let recovered = recover(&config, &plan, &folders, &image)?;
    let (lanes, doorbells) = Lanes::new(threads.len(), config.queued_max_requests)?;
    let node = share(&config, &plan, &folders, lanes, &quorum, &image)?;
    let (partitions, stored) = (image.partition_count(), recovered.len());
    let stored_on = |id| {
        folders
            .data
            .iter()
            .position(|folder| Some(&folder.path) == recovered.get(&id).map(|log: &Recovered| &log.dir.folder.path))
    };
    let placed = Placement::new(&config, lanes, folders.data.clone(), image, stored_on);
    start_shards(node, threads, doorbells, &placed, recovered);
    placement.lock().expect("a panic aborts").replace(placed);

    let census = Census::new(&config, lanes.shards().len(), plan.sockets_max);
    bound.into_iter().try_for_each(|(listener, socket)| network::accept(lanes, socket, listener, census))?;
    info!("ready in {} ms, with {partitions} partitions, {stored} of them on disk", began.elapsed().as_millis());
    Ok(Running { node, quorum, folders })
}

fn bind(listener: &Listener, config: &BrokerConfig) -> Result<Bound, BrokerError> {
    let socket = network::bind(listener, config)?;
    let port = socket.local_addr()?.port();
    let advertised_port = if listener.advertised_port == 0 { port } else { listener.advertised_port };
    Ok((Box::leak(Box::new(Listener { port, advertised_port, ..listener.clone() })), socket))
}

fn announce(config: &BrokerConfig, plan: &Plan, folders: &Folders, bound: &[Bound]) {
    info!("Ringway {}, node {} of cluster {}", env!("CARGO_PKG_VERSION"), config.node_id, folders.cluster_id);
    for (Listener { name, host, port, advertised_host, advertised_port, is_controller }, _) in bound {
        let host = if host.is_empty() { "every interface" } else { host };
        if *is_controller {
            info!("listener {name} is on {host}, port {port}, for the controller");
        } else {
            info!("listener {name} is on {host}, port {port}, advertised as {advertised_host}:{advertised_port}");
        }
    }
    for folder in &folders.data {
        info!("log folder {}, in I/O mode {}", folder.path.display(), folder.io_mode);
        if folder.lacks_direct_io {
            warn!("{} has no direct I/O, so ringway.log.io.mode=direct does not apply to it", folder.path.display());
        }
    }
    info!("metadata folder {}", folders.metadata.path.join(METADATA_FOLDER).display());
    info!("{} shards, on CPUs {:?}", plan.shard_cpus.len(), plan.shard_cpus);
    if plan.capped_cores > 0 {
        let unused = plan.capped_cores;
        warn!("num.network.threads and num.io.threads leave {unused} cores unused: remove them, or set ringway.shards");
    }
    info!("{} MiB for requests, replies and caches (ringway.memory.bytes)", plan.memory_bytes >> 20);
}

fn start_quorum(
    config: &Arc<BrokerConfig>,
    folders: &Folders,
    bound: &[Bound],
    placement: Arc<Mutex<Option<Placement>>>,
) -> Result<(Quorum, Arc<Image>), BrokerError> {
    let endpoints = bound.iter().filter(|(listener, _)| !listener.is_controller).map(|(listener, _)| Endpoint {
        listener: listener.name.clone(),
        host: listener.advertised_host.clone(),
        port: listener.advertised_port,
    });
    let publish = move |image, delta| {
        placement.lock().expect("a panic aborts").as_mut().expect("the shards are up").publish(image, delta);
    };
    let (folder, cluster_id) = (folders.metadata.path.join(METADATA_FOLDER), folders.cluster_id.clone());
    let directory = folders.metadata.directory_id;
    Ok(Quorum::start(config.clone(), &folder, cluster_id, directory, endpoints.collect(), Box::new(publish))?)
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
    image: &Image,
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
        broker_epoch: image.broker(config.node_id).expect("the first image has the registration").epoch,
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
