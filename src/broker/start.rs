//! Brings a broker up: register fenced, catch up with the metadata, recover the logs, start the shards, be unfenced,
//! and only then accept. Whatever can refuse the start without touching the disk comes first.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, mpsc};
use std::time::Instant;

use tracing::{error, info, warn};

use super::BrokerError;
use super::changes::Changes;
use super::events::{Event, Events};
use super::join::{Joined, join};
use super::plan::{Machine, Plan};
use crate::config::{BrokerConfig, INITIAL_USERS};
use crate::controller::{Command, Loss};
use crate::http::{Site, Stage};
use crate::log::folder::Folders;
use crate::log::moving;
use crate::log::recovery::Recovered;
use crate::log::startup::{Held, Losses, RecoveryError, recover_all};
use crate::log::storage::{Limits, Storage};
use crate::metadata::Image;
use crate::network::{self, Census};
use crate::quorum::{Milestone, Quorum};
use crate::quota::Ledger;
use crate::replica::producers::PRODUCER_CHARGE_BYTES;
use crate::runtime::lanes::{Doorbell, Lanes};
use crate::runtime::{self, Budget, ShardThread};
use crate::shard::{Memory, Node, Paces, Placement, Pulses, Shard};
use crate::types::{BrokerEpoch, NodeId, PartitionId};

pub struct Running {
    pub node: &'static Node,
    pub quorum: Quorum,
    /// Holds the folders' locks.
    pub folders: Folders,
    pub census: &'static Census,
    pub changes: Changes,
    /// False if a signal came first.
    pub is_serving: bool,
}

/// Gives `None` if a signal came before the node had joined its cluster.
pub fn start(config: Arc<BrokerConfig>, events: &Events, site: &'static Site) -> Result<Option<Running>, BrokerError> {
    let began = Instant::now();
    let (machine, mut threads) = (Machine::inspect(), Vec::new());
    start_threads(&mut threads, &Plan::new(&config, &machine)?)?;
    let Some(Joined { quorum, folders, bound, broker_epoch }) = join(&config, events, site)? else { return Ok(None) };

    // The dynamic settings are known only now, and may give another number of shards.
    let image = quorum.image();
    let changes = Changes::begin(&config, &image);
    let config = image.config().cloned().unwrap_or(config);
    let plan = Plan::new(&config, &machine)?;
    start_threads(&mut threads, &plan)?;
    announce(&plan, &folders);
    for user in config.sasl.initial_users.iter().filter(|user| image.scram().get(&user.name, user.hash).is_none()) {
        warn!(
            "the SCRAM user {:?} of {INITIAL_USERS} is not added: that counts only as a cluster is founded",
            user.name
        );
    }

    let broker_epoch = broker_epoch.expect("a broker registers");
    let report = |losses| report_losses(&quorum, &image, (config.node_id, broker_epoch), losses);
    let held_name = |id| {
        let topic =
            image.partition(id).filter(|it| it.replicas.contains(&config.node_id)).and(image.topic_by_id(id.topic));
        topic.map(|topic| topic.name.clone())
    };
    let moves = moving::recover(&folders.data, held_name)?;
    let recovered = recover(&config, &plan, &folders, &image, report)?;
    let (lanes, doorbells) = Lanes::new(threads.len(), config.queued_max_requests)?;
    let (partitions, stored) = (image.partition_count(), recovered.len());
    let stored_on = |id| {
        folders
            .data
            .iter()
            .position(|folder| Some(&folder.path) == recovered.get(&id).map(|log: &Recovered| &log.dir.folder.path))
    };
    let placed = Placement::new(&config, lanes, folders.data.clone(), image.clone(), stored_on);
    let outlet = Arc::new(Mutex::new(placed));
    let node = share(&config, &plan, &folders, lanes, &quorum, broker_epoch, outlet.clone())?;
    start_shards(node, threads, doorbells, &node.placement(), recovered);
    node.resume_moves(moves);
    site.on_shards_started(node);
    quorum.serve(&image, Box::new(move |image, delta| outlet.lock().expect("a panic aborts").publish(image, delta)));

    let is_serving = matches!(events.next()?, Event::Reached(Milestone::Serving));
    let census = Census::new(node, plan.sockets_max);
    if is_serving {
        site.enter(Stage::Serving);
        bound.into_iter().try_for_each(|(listener, socket)| network::accept(lanes, socket, listener, census))?;
        info!("ready in {} ms, with {partitions} partitions, {stored} of them on disk", began.elapsed().as_millis());
    }
    Ok(Some(Running { node, quorum, folders, census, changes, is_serving }))
}

/// Starts or ends threads until there is one for each shard of `plan`.
fn start_threads(threads: &mut Vec<ShardThread>, plan: &Plan) -> Result<(), BrokerError> {
    threads.truncate(plan.shard_cpus.len());
    for (index, cpu) in plan.shard_cpus.iter().enumerate().skip(threads.len()) {
        threads.push(ShardThread::start(index, *cpu)?);
    }
    Ok(())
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
    report: impl FnOnce(Losses) -> Result<(), RecoveryError>,
) -> Result<BTreeMap<PartitionId, Recovered>, BrokerError> {
    let threads = (config.num_recovery_threads_per_data_dir * folders.data.len()).max(plan.shard_cpus.len());
    let held = |name: &str, id: PartitionId| {
        let topic = image.topic(name).filter(|topic| topic.id == id.topic)?;
        let partition = topic.partition(id.index).filter(|partition| partition.replicas.contains(&config.node_id))?;
        Some(Held { config: topic.config.clone(), is_replicated: partition.replicas.len() > 1 })
    };
    let producers_max = config.producer_memory_bytes / PRODUCER_CHARGE_BYTES * plan.shard_cpus.len();
    Ok(recover_all(&folders.data, threads, runtime::now().wall_ms, producers_max, held, report)?)
}

/// Waits until the controller no longer takes these replicas for complete. The broker is still fenced meanwhile.
fn report_losses(
    quorum: &Quorum,
    image: &Image,
    (broker, broker_epoch): (NodeId, BrokerEpoch),
    found: Losses,
) -> Result<(), RecoveryError> {
    let mut losses = Vec::new();
    for (id, loss) in found {
        let Some((topic, partition)) = image.topic_by_id(id.topic).zip(image.partition(id)) else { continue };
        if !partition.replicas.contains(&broker) {
            continue;
        }
        let (name, is_replicated) = (format!("{}-{}", topic.name, id.index), partition.replicas.len() > 1);
        match (loss, is_replicated) {
            (Loss::Disk, true) => warn!("the log of {name} is gone, and will be copied from another replica"),
            (Loss::Disk, false) => {
                error!("the log of {name} is gone, and there is no other replica: its offsets begin again at 0");
            }
            (Loss::Tail, _) => warn!("the log of {name} ends before records that had been synced"),
        }
        losses.extend(is_replicated.then_some((id, loss)));
    }
    if losses.is_empty() {
        return Ok(());
    }
    let (sender, receiver) = mpsc::channel();
    let command = Command::ReportLosses { broker, broker_epoch, losses };
    quorum.handle().submit(command, Box::new(move |outcome| drop(sender.send(outcome))));
    let outcome = receiver.recv().expect("a command is answered");
    outcome.map(drop).map_err(|error| RecoveryError::Unreported(error.message.unwrap_or_default().into_owned()))
}

fn share(
    config: &Arc<BrokerConfig>,
    plan: &Plan,
    folders: &Folders,
    lanes: &'static Lanes,
    quorum: &Quorum,
    broker_epoch: BrokerEpoch,
    placement: Arc<Mutex<Placement>>,
) -> Result<&'static Node, BrokerError> {
    let memory = Memory::new(plan.memory_bytes, plan.shard_cpus.len(), config);
    let limits = Limits {
        replies: memory.replies,
        for_peers: memory.for_peers,
        caches: memory.caches,
        open_segments_per_shard: plan.open_segments_per_shard,
        inflated_max_bytes: memory.inflated_max_bytes,
        move_threads: config.settings.optional::<i32>("num.replica.alter.log.dirs.threads").map(|n| n.max(1) as usize),
    };
    Ok(Box::leak(Box::new(Node {
        config: config.clone(),
        broker_epoch,
        lanes,
        allowance: plan.allowance,
        memory,
        storage: Storage::start(&folders.data, limits)?,
        quorum: quorum.handle(),
        session_slots: Budget::new(config.fetch_session_slots),
        first_uses: Budget::new(config.auto_create_max_partitions),
        producer_ids: Mutex::new(0..0),
        paces: Paces::default(),
        ledger: Ledger::new(&config.settings),
        placement,
        pulses: Pulses::new(lanes.shards().len()),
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
