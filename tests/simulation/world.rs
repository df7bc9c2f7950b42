//! One run: forms a cluster, lets faults loose on it for a while, and waits for it to converge.

use std::hash::{DefaultHasher, Hash, Hasher};

use ringway::controller::{Command, NewTopic};
use ringway::metadata::{Image, Partition};
use ringway::transaction::{STATE_TOPIC, TopicPartition};
use ringway::types::PartitionId;

use crate::bugs::Bug;
use crate::checks::{Broken, Ledger};
use crate::clients::Clients;
use crate::faults::Faults;
use crate::network::{Envelope, NODES_MAX, Network, Weather};
use crate::node::Node;

/// These nodes are controllers as well as brokers.
pub const VOTERS: usize = 3;
/// Partitions are numbered across the two topics: those of the data, and then the coordinator's.
pub const DATA_PARTITIONS: usize = 2;
pub const STATE_PARTITION: usize = DATA_PARTITIONS;
pub const PARTITIONS: usize = DATA_PARTITIONS + 1;
const DATA_TOPIC: &str = "data";

const STORM_MS: u64 = 8000;
/// How long the cluster gets to form, and to converge.
const PATIENCE_MS: u64 = 60_000;
/// Between the turns of the faults, the restarts and the consumers.
const TURN_MS: u64 = 20;

/// What is done with the text of each event. Making it takes most of a run's time.
#[derive(Clone, Copy, PartialEq)]
pub enum Trace {
    Off,
    Digest,
    Print,
}

pub struct World {
    pub network: Network,
    pub nodes: Vec<Node>,
    pub clients: Clients,
    pub faults: Faults,
    pub ledger: Ledger,
    pub bug: Option<Bug>,
    trace: Trace,
    digest: DefaultHasher,
}

impl World {
    pub fn new(seed: u64, bug: Option<Bug>, trace: Trace) -> Self {
        let mut network = Network::new(seed);
        let random = &mut network.random;
        let snapshot_bytes = if random.bool() { "500" } else { "1000000" };
        let nodes = (0..random.usize(VOTERS..=NODES_MAX)).map(|it| Node::new(it, snapshot_bytes, random)).collect();
        let (clients, faults) = (Clients::new(random), Faults::new(random));
        Self { network, nodes, clients, faults, ledger: Ledger::default(), bug, trace, digest: DefaultHasher::new() }
    }

    /// Stops at the first violation, which the ledger then holds.
    pub fn run(&mut self) {
        self.run_until(Self::unsettled_quorum);
        let topic = |name: &str, count: usize| NewTopic {
            name: name.to_owned(),
            partitions: Some(count as i32),
            replication_factor: Some(3),
            ..NewTopic::default()
        };
        let topics = vec![topic(DATA_TOPIC, DATA_PARTITIONS), topic(STATE_TOPIC, 1)];
        self.submit(0, 0, Command::CreateTopics { topics, validate_only: false });
        self.run_until(Self::unsettled_replicas);

        self.clients.start(&mut self.network);
        let calm_ms = self.network.now_ms + STORM_MS;
        while self.network.now_ms < calm_ms && self.ledger.violation.is_none() {
            self.strike();
            self.turn();
        }
        (self.network.weather, self.clients.is_winding_down) = (Weather::default(), true);
        self.run_until(|world| {
            let unsettled = world.unsettled_quorum().or_else(|| world.unsettled_replicas());
            unsettled.or_else(|| world.unsettled_clients()).or_else(|| world.unsettled_logs())
        });
        self.ledger.audit_transactions();
    }

    pub fn digest(&self) -> u64 {
        self.digest.finish()
    }

    pub fn note(&mut self, text: std::fmt::Arguments) {
        match self.trace {
            Trace::Off => {}
            Trace::Digest => (self.network.now_ms, text.to_string()).hash(&mut self.digest),
            Trace::Print => println!("{:>6} {text}", self.network.now_ms),
        }
    }

    fn run_until(&mut self, obstacle: impl Fn(&Self) -> Option<(Broken, String)>) {
        let deadline_ms = self.network.now_ms + PATIENCE_MS;
        while let Some((broken, detail)) = obstacle(self).filter(|_| self.ledger.violation.is_none()) {
            if self.network.now_ms > deadline_ms {
                return self.ledger.fail(broken, detail);
            }
            self.turn();
        }
    }

    fn turn(&mut self) {
        for party in 0..self.nodes.len() {
            if self.nodes[party].quorum.is_none() && self.nodes[party].start_ms <= self.network.now_ms {
                self.note(format_args!("node {party} starts"));
                self.start(party);
            }
        }
        let limit_ms = self.network.now_ms + TURN_MS;
        while self.ledger.violation.is_none()
            && let Some(envelope) = self.network.next_before(limit_ms)
        {
            match self.nodes.get(envelope.to) {
                Some(node) if node.quorum.is_none() => {}
                Some(node) if node.paused_until_ms > self.network.now_ms => {
                    self.network.deliver_at(node.paused_until_ms, envelope);
                }
                _ => self.deliver(*envelope),
            }
        }
        self.consume();
    }

    fn deliver(&mut self, Envelope { from, to, event, .. }: Envelope) {
        if self.clients.is_beyond_protocol(&event) {
            return;
        }
        self.note(format_args!("{from} -> {to} {event:?}"));
        if to < NODES_MAX {
            let image_index = self.ledger.image_index;
            self.on_node_event(to, from, event);
            if self.ledger.image_index != image_index {
                let image = self.ledger.image.clone();
                for partition in 0..PARTITIONS {
                    self.note(format_args!("partition {partition} is {:?}", state_of(&image, partition)));
                }
            }
        } else {
            self.on_client_event(to, event);
        }
        if std::mem::take(&mut self.ledger.is_audit_due) {
            self.audit_replicas();
        }
    }
}

pub fn place_of(partition: usize) -> (&'static str, i32) {
    if partition == STATE_PARTITION { (STATE_TOPIC, 0) } else { (DATA_TOPIC, partition as i32) }
}

pub fn name_of(partition: usize) -> TopicPartition {
    let (topic, index) = place_of(partition);
    (topic.into(), index)
}

pub fn id_of(image: &Image, partition: usize) -> Option<PartitionId> {
    let (topic, index) = place_of(partition);
    Some(PartitionId { topic: image.topic(topic)?.id, index })
}

pub fn state_of(image: &Image, partition: usize) -> Option<&Partition> {
    let (topic, index) = place_of(partition);
    image.topic(topic)?.partition(index)
}
