//! One node's part in the control plane, as a state machine: an [`Input`] in, [`Effect`]s out.
//!
//! It does no I/O, and draws every random number from its seed. Its only clock is the count of ticks, so a process
//! that was frozen does not take its own absence for the silence of others.

mod consensus;
mod joining;
mod leading;
mod lifecycle;
mod peers;
mod requests;
mod steps;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::sync::Arc;

use uuid::Uuid;

use self::consensus::Consensus;
#[cfg(test)]
pub(super) use self::consensus::TERMS_BETWEEN_SNAPSHOTS_MAX;
use self::joining::Contact;
use self::leading::Reign;
use self::lifecycle::Lifecycle;
use self::peers::Peers;
pub use self::requests::REQUESTS_MAX;
use self::requests::Requests;
use super::QuorumError;
use super::members::Membership;
use super::message::{Body, Message, Request, RunId, Sender, Step};
use super::store::{Owner, Store, Stored};
use crate::config::{Address, BrokerConfig};
use crate::controller::Outcome;
use crate::metadata::{Delta, Endpoint, Image};
use crate::protocol::ApiError;
use crate::types::{BrokerEpoch, DirectoryId, NodeId, PartitionId};

/// The time between two of [`Input::Tick`].
pub const TICK_MS: u64 = 50;

/// What one run of a node starts from, beside its log.
#[derive(Clone, Debug)]
pub struct Setup {
    pub config: Arc<BrokerConfig>,
    /// Must differ from run to run, and from node to node: ids are drawn from it.
    pub seed: u64,
    /// The id of the log folder that holds the metadata log.
    pub folder: DirectoryId,
    /// The id that `CLUSTER_ID` or the log folders give.
    pub cluster_id: Option<String>,
    /// The advertised address of its controller listener.
    pub address: Option<Address>,
    /// Whether its log folders hold partitions, over which no cluster may be founded.
    pub has_partitions: bool,
    /// The advertised addresses of its other listeners.
    pub endpoints: Vec<Endpoint>,
    /// The ids of the folders in `log.dirs`.
    pub directories: Vec<DirectoryId>,
    /// The epoch of the last run, if that synced everything as it stopped.
    pub clean_epoch: Option<BrokerEpoch>,
}

#[derive(Clone, Debug)]
pub enum Input {
    /// Comes every [`TICK_MS`]. Ticks that were missed are not made up for.
    Tick,
    Message(Message),
    /// The last connection with this run has ended.
    Lost(RunId),
    /// Nothing listens at this address.
    Refused(Address),
    /// The write with this number is durable, and so is every write before it.
    Synced(u64),
    /// Gets exactly one [`Effect::Answer`] with this token.
    Submit {
        token: u64,
        request: Request,
    },
    /// The broker has recovered its logs and can serve.
    Ready,
    /// These replicas are in log folders that have failed.
    Offline(Vec<PartitionId>),
    /// Begins a controlled shutdown.
    Stop,
}

/// To be carried out in order.
#[derive(Clone, Debug)]
pub enum Effect {
    /// May be dropped. If an address turns the connection away, [`Input::Refused`] follows.
    Send(Target, Message),
    /// Connects to a broker's listener and hangs up, only to give [`Input::Refused`] if that fails.
    Probe(Address),
    /// The message being handled is malformed for this reason, and its connection should be closed.
    Disconnect(String),
    Write(Write),
    Publish(Arc<Image>, Delta),
    /// On success, the change has been published. `RequestTimedOut` means unknown, and any other error a refusal.
    Answer {
        token: u64,
        outcome: Result<Outcome, ApiError>,
    },
    Reached(Milestone),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Target {
    /// A controller listener. The connection is made if there is none.
    Address(Address),
    /// Any connection on which this run has spoken.
    Run(RunId),
    /// The connection of the message being handled.
    Back,
}

/// Frames for the metadata log. A crash keeps some prefix of those that are not synced.
#[derive(Clone, Debug)]
pub struct Write {
    pub frames: Vec<Stored>,
    /// Whether they take the place of all earlier frames, atomically.
    pub replaces_all: bool,
    /// The number for [`Input::Synced`], if they need a sync.
    pub sync: Option<u64>,
}

/// Each is reached at most once in a run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Milestone {
    /// The node is in the cluster. A broker is registered with this epoch, and its image is at least that new.
    Joined(Option<BrokerEpoch>),
    /// The broker is unfenced, after [`Input::Ready`].
    Serving,
    /// Its partitions and the quorum have other leaders, or that was given up, after [`Input::Stop`].
    Relieved,
}

pub struct QuorumNode {
    setup: Setup,
    run: RunId,
    random: fastrand::Rng,
    /// Counts ticks.
    now: u64,
    consensus: Consensus,
    /// Whether the id of its log is on disk. Until then it must not tell anyone that id.
    is_named: bool,
    contacts: BTreeMap<Address, Contact>,
    peers: Peers,
    requests: Requests,
    reign: Option<Reign>,
    lifecycle: Lifecycle,
    /// The term and the leader that were last logged.
    announced: Option<(u64, NodeId)>,
    complaints: BTreeMap<String, u64>,
    effects: Vec<Effect>,
}

impl QuorumNode {
    /// Starts from the frames that earlier runs wrote, all of which must be durable. Gives the first effects too.
    pub fn start(mut setup: Setup, frames: Vec<Stored>) -> Result<(Self, Vec<Effect>), QuorumError> {
        let config = setup.config.clone();
        let mut random = fastrand::Rng::with_seed(setup.seed);
        let loaded = Store::load(frames, &config)?;
        let is_named = loaded.is_some();
        let owner = Owner { node: config.node_id, folder: setup.folder, directory: DirectoryId(draw_id(&mut random)) };
        let store = loaded.unwrap_or_else(|| Store::empty(owner));
        joining::check_log(&setup, &store)?;
        let listed = config.cluster.founders.iter().find(|founder| founder.node == Some(config.node_id));
        setup.address = listed.map(|founder| founder.address.clone()).or(setup.address);

        let mut node = Self {
            setup,
            run: RunId(draw_id(&mut random)),
            now: 0,
            effects: vec![Effect::Publish(
                store.applied.image.clone(),
                Delta::between(&Image::default(), &store.applied.image),
            )],
            consensus: Consensus::new(config, store, random.fork())?,
            random,
            is_named,
            contacts: BTreeMap::new(),
            peers: Peers::default(),
            requests: Requests::default(),
            reign: None,
            lifecycle: Lifecycle::default(),
            announced: None,
            complaints: BTreeMap::new(),
        };
        node.update_contacts();
        node.found_if_agreed()?;
        if !is_named && node.membership().founding.is_none() {
            node.consensus.write_base(&mut node.effects);
        }
        node.greet();
        let effects = node.settle()?;
        Ok((node, effects))
    }

    /// After an error the node must stop.
    pub fn step(&mut self, input: Input) -> Result<Vec<Effect>, QuorumError> {
        match input {
            Input::Tick => self.tick()?,
            Input::Message(message) if self.is_named => self.receive(message)?,
            Input::Message(_) => {}
            Input::Lost(run) => self.on_lost(run),
            Input::Refused(address) => self.on_refused(&address),
            Input::Synced(number) => {
                self.consensus.on_synced(number);
                if !std::mem::replace(&mut self.is_named, true) {
                    self.greet();
                }
            }
            Input::Submit { token, request } => self.submit(Some(token), request),
            Input::Ready => self.lifecycle.is_ready = true,
            Input::Offline(partitions) => self.lifecycle.offline = partitions,
            Input::Stop => self.begin_stop(),
        }
        self.settle()
    }

    pub fn run(&self) -> RunId {
        self.run
    }

    pub fn image(&self) -> &Arc<Image> {
        self.consensus.image()
    }

    pub fn membership(&self) -> &Membership {
        self.consensus.membership()
    }

    /// The index of the last entry in the image.
    pub fn applied_index(&self) -> u64 {
        self.consensus.store().applied.index
    }

    /// The term in which this node leads the quorum, if it does.
    pub fn leading_term(&self) -> Option<u64> {
        self.consensus.is_leader().then(|| self.consensus.term())
    }

    /// Whether ticks may be left out until the next input. That is so for a node on its own with nothing under way.
    pub fn is_at_rest(&self) -> bool {
        let is_alone = self.membership().members.len() == 1 && self.peers.linked().next().is_none();
        is_alone && self.consensus.is_leader() && self.requests.is_empty() && self.lifecycle.is_settled()
    }

    fn tick(&mut self) -> Result<(), QuorumError> {
        self.now += 1;
        self.consensus.tick();
        self.peers.prune(self.now, self.session_ticks());
        self.update_contacts();
        self.greet();
        self.probe_lost_brokers();
        self.found_if_agreed()?;
        self.explain_wait();
        self.expire_requests();
        self.review();
        Ok(())
    }

    fn receive(&mut self, Message { sender, body }: Message) -> Result<(), QuorumError> {
        let Some(body) = self.admit(&sender, body)? else { return Ok(()) };
        let handled = match body {
            Body::Greeting { dialed } => {
                let has_partitions = self.setup.has_partitions;
                self.send(Target::Back, Body::Welcome { dialed, has_partitions });
                Ok(())
            }
            Body::Welcome { dialed, has_partitions } => return self.on_welcome(sender, &dialed, has_partitions),
            Body::Challenge { rival } => {
                self.send(Target::Back, Body::Proof { rival });
                Ok(())
            }
            Body::Proof { rival } => {
                self.refuse_rival(&sender, rival);
                Ok(())
            }
            Body::Raft { to, term, step } if to == self.consensus.id() => {
                if matches!(step, Step::Alive { .. } | Step::Appended { .. }) {
                    self.peers.note_answer(sender.node, self.now);
                }
                self.consensus.receive(sender.raft_id(), term, step)
            }
            Body::Request { id, request } => {
                // A verdict names an index and a term, which must never come to stand for another entry.
                let verdict = if self.consensus.is_term_synced() { self.decide(request) } else { None };
                self.send(Target::Back, Body::Answer { id, verdict });
                Ok(())
            }
            Body::Answer { id, verdict } => self.on_answer(id, verdict),
            Body::Raft { .. } | Body::Refusal { .. } => Ok(()),
        };
        self.effects.extend(handled.err().map(Effect::Disconnect));
        Ok(())
    }

    /// Lets each part act on what the others did, until nothing more follows.
    fn settle(&mut self) -> Result<Vec<Effect>, QuorumError> {
        self.consensus.lead_if_alone();
        self.advance_consensus()?;
        self.follow_leadership()?;
        self.resolve_requests();
        self.advance_lifecycle()?;
        self.dispatch_requests();
        self.govern();
        self.advance_consensus()?;
        self.resolve_requests();
        self.consensus.snapshot_if_due(&mut self.effects);
        Ok(std::mem::take(&mut self.effects))
    }

    fn advance_consensus(&mut self) -> Result<(), QuorumError> {
        let applied_before = self.applied_index();
        for (to, term, step) in self.consensus.advance(&mut self.effects)? {
            if let Some(run) = self.peers.run_of(to) {
                self.send(Target::Run(run), Body::Raft { to, term, step });
            }
        }
        if self.applied_index() != applied_before {
            self.review();
        }
        Ok(())
    }

    fn send(&mut self, target: Target, body: Body) {
        self.effects.push(Effect::Send(target, Message { sender: self.sender(), body }));
    }

    /// Whether this node's present log holds its seat. After a lost disk, its former self does for a while.
    pub fn is_voter(&self) -> bool {
        self.membership().get(self.consensus.id()).is_some_and(|member| member.is_voter)
    }

    /// Whether it is a voter that has caught up, so that every other controller dials it, and it knows their rights.
    pub(super) fn is_seated(&self) -> bool {
        self.lifecycle.has_joined && self.is_voter()
    }

    fn sender(&self) -> Sender {
        let Owner { node, directory, .. } = self.consensus.store().owner;
        let (address, founding) = (self.setup.address.clone(), self.membership().founding);
        Sender { node, directory, run: self.run, address, cluster_id: self.cluster_id().map(str::to_owned), founding }
    }

    fn cluster_id(&self) -> Option<&str> {
        Some(self.image().cluster_id()).filter(|id| !id.is_empty()).or(self.setup.cluster_id.as_deref())
    }

    fn node_id(&self) -> NodeId {
        self.setup.config.node_id
    }

    fn heartbeat_ticks(&self) -> u64 {
        ticks(self.setup.config.cluster.broker_heartbeat_interval_ms)
    }

    fn session_ticks(&self) -> u64 {
        ticks(self.setup.config.cluster.broker_session_timeout_ms)
    }
}

/// At least one.
fn ticks(duration_ms: u64) -> u64 {
    duration_ms.div_ceil(TICK_MS).max(1)
}

/// Draws an id whose text does not start with a dash, which a command line would take for a flag.
fn draw_id(random: &mut fastrand::Rng) -> Uuid {
    uuid::Builder::from_random_bytes((random.u128(..) >> 1).to_be_bytes()).into_uuid()
}
