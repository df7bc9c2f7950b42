//! Starting and stopping a node.

mod changes;
mod events;
mod join;
mod plan;
mod start;
mod stop;

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use sd_notify::NotifyState;
use signal_hook::consts::SIGXFSZ;

use self::changes::Changes;
use self::events::{Event, Events};
use crate::config::BrokerConfig;
use crate::http::{ListenError, Site, Stage};
use crate::log::folder::FolderError;
use crate::log::startup::RecoveryError;
use crate::network::BindError;
use crate::quorum::QuorumError;
use crate::runtime::StartError;

/// How soon the controller hears of a log folder that has failed, and the log of a changed setting.
const FOLDER_CHECK_INTERVAL: Duration = Duration::from_millis(250);

/// Why a node did not start, or did not stop cleanly. Each says what to do about it.
#[derive(Debug, thiserror::Error)]
pub enum BrokerError {
    #[error("ringway.cpus names CPU {cpu}, but this process may use only {allowed:?}\n  try: leave ringway.cpus unset")]
    CpuNotAllowed { cpu: usize, allowed: &'static [usize] },
    #[error(transparent)]
    Shard(#[from] StartError),
    #[error(transparent)]
    Bind(#[from] BindError),
    #[error(transparent)]
    Http(#[from] ListenError),
    #[error(transparent)]
    Folder(#[from] FolderError),
    #[error(transparent)]
    Quorum(#[from] QuorumError),
    #[error(transparent)]
    Recovery(#[from] RecoveryError),
    #[error("cannot start: {0}\n  try: raise `ulimit -n` and `ulimit -u`")]
    Resources(#[from] io::Error),
    #[error("a log folder was not synced, so the next start will check it; the lines above give the cause")]
    Unsynced,
}

/// Runs a node until SIGTERM or SIGINT.
pub fn run(config: BrokerConfig) -> Result<(), BrokerError> {
    // Listening from the first moment makes a signal during recovery a clean stop too.
    let events = Events::listen()?;
    // A write beyond `ulimit -f` must fail like any other, rather than end the process.
    signal_hook::flag::register(SIGXFSZ, Arc::new(AtomicBool::new(false)))?;
    let config = Arc::new(config);
    let site = Site::new(config.cluster.is_broker);
    if !config.cluster.is_broker {
        return run_controller(&config, &events, site);
    }
    let Some(mut running) = start::start(config, &events, site)? else { return Ok(()) };
    if running.is_serving {
        tell_supervisor(NotifyState::Ready);
    }
    while running.is_serving && !matches!(events.next_within(FOLDER_CHECK_INTERVAL)?, Some(Event::Signal)) {
        let failed = running.node.placement().unreported_failures();
        if !failed.is_empty() {
            running.quorum.report_offline(failed);
        }
        running.changes.follow(&running.node.newest_image());
        running.census.close_surplus();
        running.folders.metadata.fill_ballast();
    }
    site.enter(Stage::Stopping);
    tell_supervisor(NotifyState::Stopping);
    stop::stop(running, &events)
}

/// Does nothing unless systemd, or another that sets `NOTIFY_SOCKET`, started the node.
fn tell_supervisor(state: NotifyState<'_>) {
    if let Err(error) = sd_notify::notify(&[state]) {
        tracing::warn!("cannot write to NOTIFY_SOCKET: {error}");
    }
}

/// A node that is only a controller has no shards.
fn run_controller(config: &Arc<BrokerConfig>, events: &Events, site: &'static Site) -> Result<(), BrokerError> {
    let Some(joined) = join::join(config, events, site)? else { return Ok(()) };
    tracing::info!("ready, as a controller only");
    tell_supervisor(NotifyState::Ready);
    let mut changes = Changes::begin(config, &joined.quorum.image());
    while !matches!(events.next_within(FOLDER_CHECK_INTERVAL)?, Some(Event::Signal)) {
        changes.follow(&joined.quorum.image());
        joined.folders.metadata.fill_ballast();
    }
    site.enter(Stage::Stopping);
    tell_supervisor(NotifyState::Stopping);
    stop::resign(&joined.quorum, events)?;
    joined.quorum.stop();
    tracing::info!("stopped");
    Ok(())
}
