//! One machine: its disk, its `QuorumNode` and its replicas, through the starts and stops that `broker` makes.

use std::collections::{BTreeMap, VecDeque};
use std::mem;
use std::sync::Arc;

use kafka_protocol::ResponseError;
use ringway::config::{Address, BrokerConfig};
use ringway::controller::{Command, IsrChange, Outcome};
use ringway::metadata::{Endpoint, Image};
use ringway::protocol::ApiError;
use ringway::quorum::*;
use ringway::replica::leader::Proposal;
use ringway::types::{BrokerEpoch, DirectoryId};
use uuid::Uuid;

use crate::bugs::Bug;
use crate::checks::Broken;
use crate::log::Log;
use crate::network::{Call, Event, Party, node_id};
use crate::replica::{Context, Replica};
use crate::world::{PARTITIONS, VOTERS, World, id_of, state_of};

/// The replicas get the time at every so many of the quorum's ticks.
const TICKS_PER_REPLICA_TICK: u32 = 4;

/// Timeouts are short, so that a few simulated seconds see many of them.
const SETTINGS: [(&str, &str); 8] = [
    ("controller.quorum.bootstrap.servers", "0:9093,1:9093,2:9093"),
    ("controller.quorum.fetch.timeout.ms", "1000"),
    ("controller.quorum.election.timeout.ms", "400"),
    ("broker.heartbeat.interval.ms", "400"),
    ("broker.session.timeout.ms", "1200"),
    ("replica.lag.time.max.ms", "800"),
    ("replica.fetch.backoff.ms", "200"),
    ("min.insync.replicas", "2"),
];

/// How a run ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    /// A controlled shutdown has synced everything.
    Clean,
    /// The kernel keeps what was written.
    Kill,
    /// Any part of what was not synced is lost, and the connections stay open.
    PowerCut,
    Wipe,
}

pub struct Node {
    pub setup: Setup,
    pub quorum: Option<QuorumNode>,
    /// That of this run, once its logs are recovered.
    pub broker_epoch: Option<BrokerEpoch>,
    /// While the node is down, they are its disk.
    pub replicas: BTreeMap<usize, Replica>,
    pub paused_until_ms: u64,
    pub last_end: End,
    /// When it starts again, if it is down.
    pub start_ms: u64,
    /// Every run so far. The disk has lost data since the first `spoiled_runs` of them.
    pub runs: Vec<Uuid>,
    pub spoiled_runs: usize,
    image: Arc<Image>,
    frames: Vec<Stored>,
    unsynced: VecDeque<Write>,
    proposals: BTreeMap<u64, (usize, Proposal)>,
    ticks: u32,
}

impl Node {
    pub fn new(party: Party, snapshot_bytes: &str, random: &mut fastrand::Rng) -> Self {
        let (host, is_voter) = (party.to_string(), party < VOTERS);
        let role = if is_voter { ("listeners", "PLAINTEXT://:1,CONTROLLER://:2") } else { ("process.roles", "broker") };
        let own = [("node.id", &*host), role, ("metadata.log.max.record.bytes.between.snapshots", snapshot_bytes)];
        let folder = DirectoryId(Uuid::from_u128(random.u128(..)));
        let setup = Setup {
            config: Arc::new(
                BrokerConfig::from_pairs(&[&SETTINGS[..], &own].concat()).expect("the settings are sound"),
            ),
            seed: 0,
            folder,
            cluster_id: None,
            address: is_voter.then(|| Address { host: host.clone(), port: 9093 }),
            has_partitions: false,
            endpoints: vec![Endpoint { listener: "PLAINTEXT".into(), host, port: 9092 }],
            directories: vec![folder],
            clean_epoch: None,
        };
        Self {
            setup,
            quorum: None,
            broker_epoch: None,
            replicas: BTreeMap::new(),
            paused_until_ms: 0,
            last_end: End::Clean,
            start_ms: random.u64(..50),
            runs: Vec::new(),
            spoiled_runs: 0,
            image: Arc::default(),
            frames: Vec::new(),
            unsynced: VecDeque::new(),
            proposals: BTreeMap::new(),
            ticks: 0,
        }
    }

    fn store(&mut self, write: Write) {
        if write.replaces_all {
            self.frames.clear();
        }
        self.frames.extend(write.frames);
    }
}

impl World {
    pub fn start(&mut self, party: Party) {
        let node = &mut self.nodes[party];
        self.network.runs[party] += 1;
        (node.setup.seed, node.setup.has_partitions) = (self.network.random.u64(..), !node.replicas.is_empty());
        match QuorumNode::start(node.setup.clone(), node.frames.clone()) {
            Ok((quorum, effects)) => {
                node.runs.push(quorum.run().0);
                node.quorum = Some(quorum);
                self.network.after(TICK_MS, party, Event::Quorum(Input::Tick));
                self.carry_out(party, party, effects);
            }
            Err(error) => self.ledger.fail(Broken::Convergence, format!("node {party} cannot start: {error}")),
        }
    }

    pub fn end(&mut self, party: Party, end: End) {
        let (node, random) = (&mut self.nodes[party], &mut self.network.random);
        let Some(quorum) = node.quorum.take() else { return };
        self.network.runs[party] += 1;
        let longest_ms = 2000 >> random.u32(..5);
        (node.last_end, node.paused_until_ms, node.start_ms) = (end, 0, self.network.now_ms + random.u64(..longest_ms));
        node.proposals.clear();

        let count = node.unsynced.len();
        let kept = if end == End::Clean { count } else { random.usize(..=count) };
        for (place, mut write) in mem::take(&mut node.unsynced).into_iter().enumerate().take(kept + 1) {
            if place == kept {
                write.frames.truncate(if write.replaces_all { 0 } else { random.usize(..=write.frames.len()) });
                write.replaces_all = false;
            }
            node.store(write);
        }
        for (partition, replica) in &mut node.replicas {
            let log = &mut replica.log;
            if end == End::Clean {
                (log.written, log.synced, log.checkpoint) = (log.entries.len(), log.entries.len(), log.high_watermark);
            }
            let kept = if end == End::PowerCut { log.synced..=log.written } else { log.written..=log.entries.len() };
            *replica = Replica::new(*partition, log.reopen(random.usize(kept)));
        }
        if let Some(epoch) = node.broker_epoch.take() {
            node.setup.clean_epoch = (end == End::Clean || self.bug == Some(Bug::TrustsUncleanStop)).then_some(epoch);
        }
        if end == End::Wipe {
            let folder = DirectoryId(Uuid::from_u128(random.u128(..)));
            (node.setup.folder, node.setup.directories, node.setup.clean_epoch) = (folder, vec![folder], None);
            (node.frames, node.replicas) = Default::default();
        }
        if matches!(end, End::PowerCut | End::Wipe) {
            node.spoiled_runs = node.runs.len();
        }
        for other in (0..self.nodes.len()).filter(|other| *other != party && end != End::PowerCut) {
            self.network.send(party, other, Event::Quorum(Input::Lost(quorum.run())));
        }
    }

    pub fn on_node_event(&mut self, party: Party, from: Party, event: Event) {
        let node = &mut self.nodes[party];
        match event {
            Event::Quorum(Input::Tick) => {
                node.ticks += 1;
                if node.ticks.is_multiple_of(TICKS_PER_REPLICA_TICK) {
                    self.with_replicas(party, |replicas, context| {
                        replicas.values_mut().for_each(|it| it.tick(context))
                    });
                }
                self.network.after(TICK_MS, party, Event::Quorum(Input::Tick));
                self.step(party, from, Input::Tick);
            }
            Event::Quorum(input) => self.step(party, from, input),
            Event::Flushed => {
                let write = node.unsynced.pop_front().expect("each write has one such event");
                let number = write.sync;
                node.store(write);
                number.into_iter().for_each(|number| self.step(party, party, Input::Synced(number)));
            }
            Event::Recovered(epoch) => {
                node.broker_epoch = Some(epoch);
                self.place(party);
                self.step(party, party, Input::Ready);
            }
            Event::Propose(partition, proposal) => self.propose(party, partition, proposal),
            Event::Replica(partition, call) => {
                self.with_replicas(party, |replicas, context| match (replicas.get_mut(&partition), call) {
                    (Some(replica), call) => replica.handle(context, call),
                    (None, Call::Produce(ticket, ..) | Call::Mark(ticket, ..) | Call::Coordinate(ticket, _)) => {
                        context.network.answer(party, ticket, Err(ResponseError::NotLeaderOrFollower));
                    }
                    (None, _) => {}
                })
            }
            Event::Answer(..) | Event::Wake => unreachable!("these are for clients"),
        }
    }

    pub fn submit(&mut self, party: Party, token: u64, command: Command) {
        self.step(party, party, Input::Submit { token, request: Request::Change(command) });
    }

    pub fn step(&mut self, party: Party, from: Party, input: Input) {
        match self.nodes[party].quorum.as_mut().map(|quorum| quorum.step(input)) {
            Some(Ok(effects)) => self.carry_out(party, from, effects),
            Some(Err(error)) => self.ledger.fail(Broken::Convergence, format!("node {party} exits: {error}")),
            None => {}
        }
    }

    fn carry_out(&mut self, party: Party, from: Party, effects: Vec<Effect>) {
        let has_news = effects.iter().any(|effect| matches!(effect, Effect::Publish(..)));
        self.ledger.on_quorum_step(party, self.nodes[party].quorum.as_ref().expect("it has just run"), has_news);
        let mut is_relieved = false;
        for effect in effects {
            match effect {
                Effect::Send(target, message) => {
                    let to = match target {
                        Target::Address(address) => Some(self.dial(party, address)),
                        Target::Run(run) => self.nodes.iter().position(|node| node.runs.last() == Some(&run.0)),
                        Target::Back => Some(from),
                    };
                    if let Some(to) = to {
                        self.network.send(party, to, Event::Quorum(Input::Message(message)));
                    }
                }
                Effect::Probe(address) => drop(self.dial(party, address)),
                Effect::Disconnect(reason) => {
                    self.ledger.fail(Broken::Agreement, format!("node {party} hung up on node {from}: {reason}"));
                }
                Effect::Write(write) => {
                    self.nodes[party].unsynced.push_back(write);
                    let sync_ms = self.network.latency_ms();
                    self.network.after(sync_ms, party, Event::Flushed);
                }
                Effect::Publish(image, _) => {
                    self.nodes[party].image = image;
                    self.place(party);
                }
                Effect::Answer { token, outcome } => self.on_outcome(party, token, outcome),
                Effect::Reached(Milestone::Joined(epoch)) => {
                    let recovery_ms = self.network.random.u64(..100);
                    self.network.after(recovery_ms, party, Event::Recovered(epoch.expect("every node is a broker")));
                }
                Effect::Reached(Milestone::Serving) => {}
                Effect::Reached(Milestone::Relieved) => is_relieved = true,
            }
        }
        if is_relieved {
            self.end(party, End::Clean);
        }
    }

    fn dial(&mut self, from: Party, address: Address) -> Party {
        let to: Party = address.host.parse().expect("a host is named by its number");
        if self.nodes[to].quorum.is_none() && self.nodes[to].last_end != End::PowerCut {
            self.network.send(to, from, Event::Quorum(Input::Refused(address)));
        }
        to
    }

    /// Makes the node's replicas what its image says.
    fn place(&mut self, party: Party) {
        self.with_replicas(party, |replicas, context| {
            for partition in 0..PARTITIONS {
                match state_of(context.image, partition).filter(|state| state.replicas.contains(&node_id(party))) {
                    Some(state) => {
                        let create = || Replica::new(partition, Log::recover(&[], 0, 0));
                        replicas.entry(partition).or_insert_with(create).update(context, state);
                    }
                    None => replicas.remove(&partition).iter_mut().for_each(|replica| replica.resign(context)),
                }
            }
        });
    }

    fn propose(&mut self, party: Party, partition: usize, proposal: Proposal) {
        let (node, token) = (&mut self.nodes[party], self.network.new_id());
        let Proposal { leader_epoch, partition_epoch, mut isr } = proposal.clone();
        if self.bug == Some(Bug::IgnoresBrokerEpoch) {
            for (member, epoch) in &mut isr {
                *epoch = self.ledger.image.broker(*member).expect("it has fetched").epoch;
            }
        }
        let id = id_of(&node.image, partition).expect("it has a leader");
        let changes = vec![IsrChange { partition: id, leader_epoch, partition_epoch, isr }];
        let broker_epoch = node.broker_epoch.expect("it has replicas");
        node.proposals.insert(token, (partition, proposal));
        self.submit(party, token, Command::AlterPartitions { broker: node_id(party), broker_epoch, changes });
    }

    fn on_outcome(&mut self, party: Party, token: u64, outcome: Result<Outcome, ApiError>) {
        let error = match outcome {
            Ok(Outcome::Partitions(results)) => results[0].as_ref().err().map(|error| error.kind),
            outcome => outcome.err().map(|error| error.kind),
        };
        self.faults.on_outcome(token, error);
        if let Some((partition, proposal)) = self.nodes[party].proposals.remove(&token) {
            self.with_replicas(party, |replicas, context| {
                replicas.get_mut(&partition).into_iter().for_each(|it| it.on_outcome(context, &proposal, error));
            });
        }
    }

    /// Does nothing until the node has recovered its logs.
    fn with_replicas(&mut self, party: Party, work: impl FnOnce(&mut BTreeMap<usize, Replica>, &mut Context)) {
        let Node { broker_epoch: Some(broker_epoch), replicas, setup, image, .. } = &mut self.nodes[party] else {
            return;
        };
        let (network, ledger, config) = (&mut self.network, &mut self.ledger, &*setup.config);
        let broker_epoch = *broker_epoch;
        work(replicas, &mut Context { network, ledger, bug: self.bug, node: party, broker_epoch, config, image });
    }
}
