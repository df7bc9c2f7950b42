//! Nodes on a simulated network and simulated disks, driven from one seed.
//!
//! It checks at every step that a term has one leader, and that all nodes have the same image at the same index.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use uuid::Uuid;

use crate::config::{Address, BrokerConfig};
use crate::controller::{Command, Outcome};
use crate::metadata::{Endpoint, Image};
use crate::protocol::ApiError;
use crate::quorum::*;
use crate::types::{DirectoryId, NodeId};

const STEP_MS: u64 = 10;
const CLIENT_PORT: u16 = 9092;

pub struct Machine {
    pub setup: Setup,
    pub node: Option<QuorumNode>,
    pub error: Option<QuorumError>,
    pub reached: Vec<Milestone>,
    pub is_frozen: bool,
    pub sync_ms: u64,
    frames: Vec<Stored>,
    /// Each with the time at which it is done.
    unsynced: VecDeque<(u64, Write)>,
}

pub struct World {
    pub random: fastrand::Rng,
    pub now_ms: u64,
    /// The machine at index `n` is reached as host `n`, and has node id `n` unless its settings say otherwise.
    pub machines: Vec<Machine>,
    /// Pairs of machines between which nothing gets from the first to the second.
    pub cuts: BTreeSet<(usize, usize)>,
    pub loss_percent: u8,
    pub delay_max_ms: u64,
    pub answers: BTreeMap<u64, Result<Outcome, ApiError>>,
    pub leaders: BTreeMap<u64, usize>,
    /// By time of arrival and order of sending: the receiver, the run meant, the sender and the input.
    in_flight: BTreeMap<(u64, u64), (usize, RunId, usize, Input)>,
    count: u64,
    images: BTreeMap<u64, Arc<Image>>,
}

impl World {
    /// Three voters and `brokers` more nodes, none of them started.
    pub fn new(seed: u64, brokers: usize, settings: &[(&str, &str)]) -> Self {
        let (machines, cuts, answers, leaders, in_flight, images) = Default::default();
        let mut world = Self {
            random: fastrand::Rng::with_seed(seed),
            now_ms: 0,
            machines,
            cuts,
            loss_percent: 0,
            delay_max_ms: STEP_MS,
            answers,
            leaders,
            in_flight,
            count: 0,
            images,
        };
        for index in 0..3 + brokers {
            world.add(index, index < 3, settings);
        }
        world
    }

    pub fn formed(seed: u64, brokers: usize, settings: &[(&str, &str)]) -> Self {
        let mut world = Self::new(seed, brokers, settings);
        (0..3 + brokers).for_each(|index| world.start(index));
        world.run_until(|world| world.is_whole());
        world
    }

    pub fn add(&mut self, node_id: usize, is_controller: bool, settings: &[(&str, &str)]) -> usize {
        let (host, node_id) = (self.machines.len().to_string(), node_id.to_string());
        let mut pairs = vec![("node.id", &*node_id), ("controller.quorum.bootstrap.servers", "0:9093,1:9093,2:9093")];
        let roles =
            if is_controller { ("listeners", "PLAINTEXT://:1,CONTROLLER://:2") } else { ("process.roles", "broker") };
        pairs.extend([roles].iter().chain(settings));
        let setup = Setup {
            config: Arc::new(BrokerConfig::from_pairs(&pairs).unwrap()),
            seed: 0,
            folder: DirectoryId(Uuid::nil()),
            cluster_id: None,
            address: is_controller.then(|| Address { host: host.clone(), port: 9093 }),
            has_partitions: false,
            endpoints: vec![Endpoint { listener: "PLAINTEXT".into(), host, port: CLIENT_PORT }],
            directories: Vec::new(),
            clean_epoch: None,
        };
        let (node, error, reached, frames, unsynced) = Default::default();
        self.machines.push(Machine {
            setup,
            node,
            error,
            reached,
            is_frozen: false,
            sync_ms: STEP_MS,
            frames,
            unsynced,
        });
        self.wipe(self.machines.len() - 1);
        self.machines.len() - 1
    }

    pub fn wipe(&mut self, index: usize) {
        let (machine, folder) = (&mut self.machines[index], DirectoryId(Uuid::from_u128(self.random.u128(..))));
        (machine.frames, machine.setup.folder, machine.setup.directories) = (Vec::new(), folder, vec![folder]);
    }

    pub fn start(&mut self, index: usize) {
        let machine = &mut self.machines[index];
        (machine.setup.seed, machine.reached, machine.error) = (self.random.u64(..), Vec::new(), None);
        let (node, effects) = QuorumNode::start(machine.setup.clone(), machine.frames.clone()).unwrap();
        machine.node = Some(node);
        self.carry_out(index, index, effects);
    }

    /// Keeps a random part of what was not synced. Unless `is_noticed`, the others' connections stay open.
    pub fn crash(&mut self, index: usize, is_noticed: bool) {
        let machine = &mut self.machines[index];
        let Some(run) = machine.node.take().map(|node| node.run()) else { return };
        machine.is_frozen = false;
        for (_, mut write) in std::mem::take(&mut machine.unsynced) {
            let is_torn = self.random.u8(..3) == 0;
            if is_torn && !write.replaces_all {
                write.frames.truncate(self.random.usize(..=write.frames.len()));
            }
            machine.store(write);
            if is_torn || self.random.u8(..3) == 0 {
                break;
            }
        }
        for other in (0..self.machines.len()).filter(|_| is_noticed) {
            self.post(index, other, Input::Lost(run));
        }
    }

    /// A crash that keeps nothing of what was not synced.
    pub fn cut_power(&mut self, index: usize) {
        self.machines[index].unsynced.clear();
        self.crash(index, true);
    }

    pub fn submit(&mut self, index: usize, command: Command) -> u64 {
        self.count += 1;
        let token = self.count;
        self.step(index, index, Input::Submit { token, request: Request::Change(command) });
        token
    }

    pub fn call(&mut self, index: usize, command: Command) -> Result<Outcome, ApiError> {
        let token = self.submit(index, command);
        self.run_until(|world| world.answers.contains_key(&token));
        self.answers[&token].clone()
    }

    pub fn node(&self, index: usize) -> &QuorumNode {
        self.machines[index].node.as_ref().unwrap()
    }

    fn running(&self) -> impl Iterator<Item = (usize, &QuorumNode)> {
        self.machines.iter().enumerate().filter_map(|(index, machine)| Some((index, machine.node.as_ref()?)))
    }

    pub fn leader(&self) -> Option<usize> {
        self.running().filter_map(|(index, node)| Some((node.leading_term()?, index))).max().map(|(_, index)| index)
    }

    pub fn is_fenced(&self, seen_by: usize, broker: usize) -> bool {
        self.node(seen_by).image().broker(NodeId(broker as i32)).is_none_or(|broker| broker.is_fenced)
    }

    /// Whether every running node serves and has the same image, and the quorum has its three voters and no others.
    pub fn is_whole(&self) -> bool {
        let Some(leader) = self.leader().map(|index| self.node(index)) else { return false };
        let is_serving = |(index, node): (usize, &QuorumNode)| {
            let broker = node.image().broker(self.machines[index].setup.config.node_id);
            broker.is_some_and(|it| it.is_active() && it.incarnation == node.run().0)
                && node.applied_index() == leader.applied_index()
        };
        let members = &leader.membership().members;
        self.running().all(is_serving)
            && leader.membership().voters().count() == 3
            && members.len() == self.running().count()
    }

    /// Gives the time that it took.
    #[track_caller]
    pub fn run_until(&mut self, is_done: impl Fn(&Self) -> bool) -> u64 {
        let began_ms = self.now_ms;
        while !is_done(self) {
            assert!(self.now_ms - began_ms < 120_000, "it never happened");
            self.run_for(STEP_MS);
        }
        self.now_ms - began_ms
    }

    pub fn run_for(&mut self, duration_ms: u64) {
        for _ in 0..duration_ms / STEP_MS {
            self.now_ms += STEP_MS;
            let is_due = |&(due_ms, _): &(u64, u64), (to, ..): &mut (usize, RunId, usize, Input)| {
                due_ms <= self.now_ms && !self.machines[*to].is_frozen
            };
            for (_, (to, run, from, input)) in self.in_flight.extract_if(.., is_due).collect::<Vec<_>>() {
                if self.machines[to].node.as_ref().is_some_and(|node| node.run() == run) {
                    self.step(to, from, input);
                }
            }
            for index in 0..self.machines.len() {
                if !self.machines[index].is_frozen {
                    self.finish_writes(index);
                    if (self.now_ms + index as u64 * STEP_MS).is_multiple_of(TICK_MS) {
                        self.step(index, index, Input::Tick);
                    }
                }
            }
        }
    }

    fn finish_writes(&mut self, index: usize) {
        while let Some((_, write)) = self.machines[index].unsynced.pop_front_if(|(due_ms, _)| *due_ms <= self.now_ms) {
            let number = write.sync;
            self.machines[index].store(write);
            number.into_iter().for_each(|number| self.step(index, index, Input::Synced(number)));
        }
    }

    pub fn step(&mut self, index: usize, from: usize, input: Input) {
        let Some(node) = &mut self.machines[index].node else { return };
        match node.step(input) {
            Ok(effects) => {
                if let Some(term) = node.leading_term() {
                    assert_eq!(*self.leaders.entry(term).or_insert(index), index, "two leaders in term {term}");
                }
                if effects.iter().any(|effect| matches!(effect, Effect::Publish(..))) {
                    let first = self.images.entry(node.applied_index()).or_insert(node.image().clone());
                    assert_eq!(first.to_records(), node.image().to_records());
                }
                self.carry_out(index, from, effects);
            }
            Err(error) => {
                self.crash(index, true);
                self.machines[index].error = Some(error);
            }
        }
    }

    fn carry_out(&mut self, index: usize, from: usize, effects: Vec<Effect>) {
        for effect in effects {
            match effect {
                Effect::Send(target, message) => {
                    let to = match target {
                        Target::Address(address) => self.dial(index, address),
                        Target::Run(run) => self.running().find(|(_, node)| node.run() == run).map(|(to, _)| to),
                        Target::Back => Some(from),
                    };
                    to.into_iter().for_each(|to| self.post(index, to, Input::Message(message.clone())));
                }
                Effect::Probe(address) => drop(self.dial(index, address)),
                Effect::Disconnect(reason) => panic!("a message of a correct node was refused: {reason}"),
                Effect::Write(write) => {
                    let machine = &mut self.machines[index];
                    machine.unsynced.push_back((self.now_ms + machine.sync_ms, write));
                }
                Effect::Publish(..) => {}
                Effect::Answer { token, outcome } => assert!(self.answers.insert(token, outcome).is_none()),
                Effect::Reached(milestone) => {
                    self.machines[index].reached.push(milestone);
                    if matches!(milestone, Milestone::Joined(_)) {
                        self.post(index, index, Input::Ready);
                    }
                }
            }
        }
    }

    fn dial(&mut self, from: usize, address: Address) -> Option<usize> {
        let to: usize = address.host.parse().unwrap();
        if self.machines[to].node.is_none() {
            self.post(to, from, Input::Refused(address));
        }
        Some(to)
    }

    fn post(&mut self, from: usize, to: usize, input: Input) {
        let Some(run) = self.machines[to].node.as_ref().map(QuorumNode::run) else { return };
        if from == to || !(self.cuts.contains(&(from, to)) || self.random.u8(..100) < self.loss_percent) {
            self.count += 1;
            let due_ms = self.now_ms + self.random.u64(STEP_MS..=self.delay_max_ms);
            self.in_flight.insert((due_ms, self.count), (to, run, from, input));
        }
    }
}

impl Machine {
    fn store(&mut self, write: Write) {
        if write.replaces_all {
            self.frames.clear();
        }
        self.frames.extend(write.frames);
    }
}
