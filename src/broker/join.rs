//! What every node does first: claim its ports and folders, and take its place in the quorum.

use std::net::TcpListener;
use std::sync::Arc;

use tracing::info;

use super::events::{Event, Events};
use super::{BrokerError, FOLDER_CHECK_INTERVAL};
use crate::config::{Address, BrokerConfig, Listener};
use crate::http::{self, Site};
use crate::log::folder::{Folders, open_folders, open_folders_to_join};
use crate::log::names::METADATA_FOLDER;
use crate::metadata::Endpoint;
use crate::network;
use crate::quorum::{Milestone, Quorum, Setup};
use crate::types::BrokerEpoch;

/// A listener with its real ports, and its socket.
type Bound = (&'static Listener, TcpListener);

pub struct Joined {
    pub quorum: Quorum,
    /// Holds the folders' locks.
    pub folders: Folders,
    /// The listeners for clients, which accept nobody yet.
    pub bound: Vec<Bound>,
    /// `None` on a node that is only a controller.
    pub broker_epoch: Option<BrokerEpoch>,
}

/// Waits for as long as the other nodes take. Gives `None` if a signal comes first.
pub fn join(config: &Arc<BrokerConfig>, events: &Events, site: &'static Site) -> Result<Option<Joined>, BrokerError> {
    let bound = config.listeners.iter().map(|listener| bind(listener, config)).collect::<Result<Vec<_>, _>>()?;
    config.http_listener.iter().try_for_each(|listener| http::listen(listener, site))?;
    let BrokerConfig { log_dirs, metadata_log_dir, node_id, cluster_id, io_mode, .. } = &**config;
    let is_alone = config.cluster.is_alone(*node_id);
    let open = if is_alone { open_folders } else { open_folders_to_join };
    let mut folders = open(log_dirs, metadata_log_dir, *node_id, cluster_id.as_deref(), *io_mode)?;
    announce(config, &folders, &bound);
    folders.metadata.fill_ballast();

    let (for_nodes, bound): (Vec<_>, Vec<_>) = bound.into_iter().partition(|(listener, _)| listener.is_controller);
    let setup = setup(config, &folders, &for_nodes, &bound)?;
    let quorum = Quorum::start(setup, &folders.metadata.path.join(METADATA_FOLDER), for_nodes, events.report())?;
    // A node on its own waits only for its disk, and a signal meanwhile still leads to a clean stop.
    let mut is_signalled = false;
    let broker_epoch = loop {
        // An expired certificate may be what keeps the node out, so its successor is looked for meanwhile.
        let Some(event) = events.next_within(FOLDER_CHECK_INTERVAL)? else {
            crate::transport::listeners::follow(config);
            continue;
        };
        match event {
            Event::Reached(Milestone::Joined(epoch)) => break epoch,
            Event::Signal if is_alone => is_signalled = true,
            _ => {
                quorum.stop();
                info!("stopped before joining the cluster");
                return Ok(None);
            }
        }
    };
    if is_signalled {
        events.repeat_signal();
    }
    folders.name_cluster(quorum.image().cluster_id())?;
    info!("node {node_id} of cluster {}", folders.cluster_id);
    site.on_joined(&quorum);
    Ok(Some(Joined { quorum, folders, bound, broker_epoch }))
}

fn bind(listener: &Listener, config: &BrokerConfig) -> Result<Bound, BrokerError> {
    let socket = network::bind(listener, config)?;
    let port = socket.local_addr()?.port();
    let advertised_port = if listener.advertised_port == 0 { port } else { listener.advertised_port };
    Ok((Box::leak(Box::new(Listener { port, advertised_port, ..listener.clone() })), socket))
}

fn announce(config: &BrokerConfig, folders: &Folders, bound: &[Bound]) {
    info!("Ringway {}, node {}", env!("CARGO_PKG_VERSION"), config.node_id);
    for (Listener { name, host, port, advertised_host, advertised_port, is_controller, .. }, _) in bound {
        let host = if host.is_empty() { "every interface" } else { host };
        if *is_controller {
            info!("listener {name} is on {host}, port {port}, for the controller");
        } else {
            info!("listener {name} is on {host}, port {port}, advertised as {advertised_host}:{advertised_port}");
        }
    }
    info!("metadata folder {}", folders.metadata.path.join(METADATA_FOLDER).display());
}

fn setup(
    config: &Arc<BrokerConfig>,
    folders: &Folders,
    for_nodes: &[Bound],
    for_clients: &[Bound],
) -> Result<Setup, BrokerError> {
    let own = for_nodes.iter().map(|(listener, _)| listener).min_by_key(|it| it.name != config.cluster.listener_name);
    let endpoint = |(listener, _): &Bound| Endpoint {
        listener: listener.name.clone(),
        host: listener.advertised_host.clone(),
        port: listener.advertised_port,
    };
    let (high, low) = uuid::Uuid::new_v4().as_u64_pair();
    Ok(Setup {
        config: config.clone(),
        seed: high ^ low,
        folder: folders.metadata.directory_id,
        cluster_id: Some(folders.cluster_id.clone()).filter(|id| !id.is_empty()),
        address: own.map(|own| Address { host: own.advertised_host.clone(), port: own.advertised_port }),
        has_partitions: folders.hold_partitions()?,
        endpoints: for_clients.iter().map(endpoint).collect(),
        directories: folders.data.iter().map(|folder| folder.directory_id).collect(),
        clean_epoch: folders.clean_epoch()?,
    })
}
