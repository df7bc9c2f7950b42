//! A voter among three, with no threads, sockets or files.

use std::sync::{Arc, LazyLock};

use ringway::config::{Address, BrokerConfig};
use ringway::metadata::{Broker, FEATURE_LEVEL, Partition, PartitionChange, Record};
use ringway::quorum::{Effect, Input, Member, Membership, Owner, QuorumNode, Setup, Snapshot, Stored};
use ringway::types::{DirectoryId, NodeId, TopicId};
use uuid::Uuid;

pub const CLUSTER_ID: &str = "fuzz";
pub const OWNER: Owner = Owner { node: NodeId(0), folder: directory(9), directory: directory(0) };

pub static CONFIG: LazyLock<Arc<BrokerConfig>> = LazyLock::new(|| {
    let pairs = [
        ("node.id", "0"),
        ("controller.quorum.bootstrap.servers", "0:9093,1:9093,2:9093"),
        ("listeners", "PLAINTEXT://:1,CONTROLLER://:2"),
    ];
    Arc::new(BrokerConfig::from_pairs(&pairs).unwrap())
});

const fn directory(number: u8) -> DirectoryId {
    DirectoryId(Uuid::from_u128(number as u128 + 1))
}

pub fn member(node: u8) -> Member {
    let address = Some(Address { host: node.to_string(), port: 9093 });
    Member { node: NodeId(node.into()), directory: directory(node), address, is_voter: node < 3 }
}

/// Three brokers and a topic. Its id is a run of ones, which a mutation easily repeats.
pub fn records() -> Vec<Record> {
    let (id, replicas) = (TopicId(Uuid::from_bytes([1; 16])), Arc::<[NodeId]>::from([0, 1, 2].map(NodeId)));
    let partition = Partition::new(replicas.clone(), replicas.clone());
    let overrides = [("retention.ms".to_owned(), "5".to_owned())].into();
    let changes = vec![PartitionChange { index: 0, state: 0, starts_epoch: true }];
    let mut records = vec![
        Record::Cluster { id: CLUSTER_ID.into(), feature_level: FEATURE_LEVEL },
        Record::Topic { id, name: "a".into(), partitions: vec![partition.clone(); 2].into(), overrides },
        Record::PartitionsChanged { states: vec![partition], topics: vec![(id, changes)] },
    ];
    records.extend(replicas.iter().map(|&id| Record::Broker(Broker { id, ..Broker::default() })));
    records
}

pub fn snapshot(index: u64) -> Snapshot {
    let (seats, members) = ([0, 1, 2].map(NodeId).into(), [0, 1, 2].map(member).into());
    let membership = Membership { founding: Some(OWNER.directory), seats, members };
    Snapshot { index, term: 1, membership, records: Record::encode_all(&records()).into() }
}

/// A node whose writes are synced at once.
pub struct Voter {
    pub node: QuorumNode,
    pub frames: Vec<Stored>,
}

impl Voter {
    /// `None` if the node refuses to start.
    pub fn start(frames: Vec<Stored>) -> Option<Self> {
        let setup = Setup {
            config: CONFIG.clone(),
            seed: 1,
            folder: OWNER.folder,
            cluster_id: None,
            address: member(0).address,
            has_partitions: false,
            endpoints: Vec::new(),
            directories: vec![OWNER.folder],
            clean_epoch: None,
        };
        let (node, effects) = QuorumNode::start(setup, frames.clone()).ok()?;
        let mut voter = Self { node, frames };
        voter.carry_out(effects).map(|()| voter)
    }

    /// `None` if the node stops with an error.
    pub fn step(&mut self, input: Input) -> Option<()> {
        let effects = self.node.step(input).ok()?;
        self.carry_out(effects)
    }

    fn carry_out(&mut self, effects: Vec<Effect>) -> Option<()> {
        let mut synced = None;
        for effect in effects {
            let Effect::Write(write) = effect else { continue };
            if write.replaces_all {
                self.frames.clear();
            }
            self.frames.extend(write.frames);
            synced = write.sync.or(synced);
        }
        synced.map_or(Some(()), |number| self.step(Input::Synced(number)))
    }
}
