//! The quorum on real files: restarts, snapshots and crashes.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, channel};

use uuid::Uuid;

use super::*;
use crate::config::BrokerConfig;
use crate::controller::tests::{create, random_command, topic};
use crate::controller::{Command, Outcome};
use crate::metadata::Image;
use crate::protocol::ApiError;
use crate::types::{DirectoryId, LeaderEpoch, NodeId};

/// A node's folder and settings, which outlive its runs.
struct Node {
    root: tempfile::TempDir,
    config: BrokerConfig,
    directory: DirectoryId,
    cluster_id: &'static str,
    has_partitions: bool,
}

struct Run {
    quorum: Quorum,
    published: Receiver<Arc<Image>>,
    image: Arc<Image>,
}

impl Node {
    fn new() -> Self {
        let (root, directory) = (tempfile::tempdir().unwrap(), DirectoryId(Uuid::from_u128(7)));
        Node { root, config: BrokerConfig::default(), directory, cluster_id: "cluster", has_partitions: false }
    }

    fn folder(&self) -> PathBuf {
        self.root.path().join("metadata")
    }

    fn file(&self) -> PathBuf {
        self.folder().join(journal::FILE_NAME)
    }

    fn try_start(&self) -> Result<Run, QuorumError> {
        let setup = Setup {
            config: Arc::new(self.config.clone()),
            seed: fastrand::u64(..),
            folder: self.directory,
            cluster_id: Some(self.cluster_id.to_owned()),
            address: None,
            has_partitions: self.has_partitions,
            endpoints: Vec::new(),
            directories: vec![self.directory],
            clean_epoch: None,
        };
        let ((reporter, reports), (publisher, published)) = (channel(), channel());
        let quorum = Quorum::start(setup, &self.folder(), Vec::new(), Box::new(move |it| reporter.send(it).unwrap()))?;
        assert!(matches!(reports.recv().unwrap()?, Milestone::Joined(Some(_))));
        quorum.serve(&quorum.image(), Box::new(move |image, _| publisher.send(image).unwrap()));
        assert_eq!(reports.recv().unwrap()?, Milestone::Serving);
        Ok(Run { image: published.try_iter().last().unwrap(), quorum, published })
    }

    fn start(&self) -> Run {
        self.try_start().unwrap()
    }
}

impl Run {
    fn call(&mut self, command: Command) -> Result<Outcome, ApiError> {
        let outcome = submit(&self.quorum.handle(), command).recv().unwrap();
        // No waiting here: the image must have been published before the answer.
        self.image = self.published.try_iter().last().unwrap_or(Arc::clone(&self.image));
        outcome
    }

    fn stop(self) -> Arc<Image> {
        self.quorum.stop();
        self.image
    }
}

fn submit(handle: &QuorumHandle, command: Command) -> Receiver<Result<Outcome, ApiError>> {
    let (sender, answer) = channel();
    handle.submit(command, Box::new(move |outcome| sender.send(outcome).unwrap()));
    answer
}

/// All that a restart must leave as it was.
fn lasting(image: &Image) -> impl PartialEq + std::fmt::Debug + use<> {
    let topics = image.topics().map(|it| (it.id, it.name.clone(), it.partitions.len(), it.config.clone()));
    (image.cluster_id().to_owned(), image.next_producer_id(), topics.collect::<Vec<_>>())
}

#[test]
fn a_restart_keeps_the_topics_and_raises_the_epochs() {
    let node = Node::new();
    let mut run = node.start();
    run.call(create(topic("t", 1))).unwrap();
    let (before, after) = (run.stop(), node.start().stop());

    assert_eq!(lasting(&after), lasting(&before));
    let leader_epoch = |image: &Image| image.topic("t").unwrap().partitions[0].leader_epoch;
    assert_eq!((leader_epoch(&before), leader_epoch(&after)), (LeaderEpoch(0), LeaderEpoch(2)));
    let broker_epoch = |image: &Image| image.broker(node.config.node_id).unwrap().epoch;
    assert!(broker_epoch(&after) > broker_epoch(&before));
}

#[test]
fn snapshots_keep_the_log_short_and_lose_nothing() {
    let mut random = fastrand::Rng::with_seed(2);
    let mut node = Node::new();
    node.config.metadata_snapshot_threshold_bytes = 100;
    let mut next_producer_id = 0;
    let mut run = node.start();
    for _ in 0..10 {
        for _ in 0..20 {
            if let Ok(Outcome::ProducerIds(block)) = run.call(random_command(&mut random)) {
                assert_eq!(std::mem::replace(&mut next_producer_id, block.end), block.start);
            }
        }
        let before = run.stop();
        assert!(fs::metadata(node.file()).unwrap().len() < 2000);
        run = node.start();
        assert_eq!(lasting(&run.image), lasting(&before));
    }
    run.stop();
}

#[test]
fn restarts_alone_lead_to_a_snapshot() {
    let node = Node::new();
    let restart = |_| {
        node.start().stop();
        fs::metadata(node.file()).unwrap().len()
    };
    let sizes: Vec<u64> = (0..=node::TERMS_BETWEEN_SNAPSHOTS_MAX).map(restart).collect();
    assert!(!sizes.is_sorted(), "{sizes:?}");
}

#[test]
fn a_log_cut_at_any_byte_gives_a_prefix_of_whole_commands() {
    let node = Node::new();
    let mut run = node.start();
    let size = || fs::metadata(node.file()).unwrap().len() as usize;
    let founded_bytes = size();
    let mut acknowledged_at = Vec::new();
    for pair in [["a", "b"], ["c", "d"]] {
        run.call(Command::CreateTopics { topics: pair.map(|name| topic(name, 1)).into(), validate_only: false })
            .unwrap();
        acknowledged_at.push(size());
    }
    run.stop();

    let whole = fs::read(node.file()).unwrap();
    let mut counts = Vec::new();
    for cut in 0..=whole.len() {
        fs::write(node.file(), &whole[..cut]).unwrap();
        match node.try_start() {
            Ok(run) => {
                let image = run.stop();
                let acknowledged = acknowledged_at.iter().filter(|&&size| size <= cut).count();
                assert!(image.topics().count() >= 2 * acknowledged, "cut at {cut}");
                assert_eq!(lasting(&node.start().stop()), lasting(&image), "the repair of a cut at {cut} lasts");
                counts.push(image.topics().count());
            }
            // No crash cuts the snapshot, and starting without it would forget the whole cluster.
            Err(error) => {
                assert!(matches!(error, QuorumError::Damaged { .. }) && counts.is_empty() && cut < founded_bytes)
            }
        }
    }
    counts.dedup();
    assert_eq!(counts, [0, 2, 4]);
}

#[test]
fn damage_to_the_last_acknowledged_change_is_not_mistaken_for_a_torn_write() {
    let node = Node::new();
    let mut run = node.start();
    run.call(create(topic("Z", 1))).unwrap();
    run.stop();

    let mut bytes = fs::read(node.file()).unwrap();
    let name = bytes.windows(3).rposition(|window| window == b"\x01Z\x01").unwrap() + 1;
    bytes[name] = b'Y';
    fs::write(node.file(), bytes).unwrap();
    assert!(matches!(node.try_start(), Err(QuorumError::Damaged { .. })));
}

#[test]
fn a_snapshot_that_a_crash_left_unfinished_is_ignored() {
    let node = Node::new();
    let mut run = node.start();
    run.call(create(topic("t", 1))).unwrap();
    let before = run.stop();
    fs::write(node.folder().join("metadata.log.new"), b"RINGMETA").unwrap();
    assert_eq!(lasting(&node.start().stop()), lasting(&before));
}

#[test]
fn the_log_of_another_cluster_disk_or_node_is_refused_untouched() {
    let mut node = Node::new();
    node.start().stop();
    let before = fs::read(node.file()).unwrap();
    let is_refused = |node: &Node| matches!(node.try_start(), Err(QuorumError::Foreign { .. }));
    node.cluster_id = "other";
    assert!(is_refused(&node));
    node.cluster_id = "cluster";
    let own = std::mem::replace(&mut node.directory, DirectoryId(Uuid::from_u128(8)));
    assert!(is_refused(&node));
    (node.directory, node.config.node_id) = (own, NodeId(99));
    assert!(is_refused(&node));
    assert_eq!(fs::read(node.file()).unwrap(), before);
}

#[test]
fn no_cluster_is_founded_over_partitions() {
    let node = Node { has_partitions: true, ..Node::new() };
    assert!(matches!(node.try_start(), Err(QuorumError::Missing)));
    assert!(!node.folder().exists());
}

#[test]
fn a_node_that_ran_alone_does_not_become_one_of_three_voters() {
    let mut node = Node::new();
    node.start().stop();
    let pairs = [("controller.quorum.voters", "1@a:1,2@b:1,3@c:1"), ("listeners", "PLAINTEXT://:0,CONTROLLER://:0")];
    node.config = BrokerConfig::from_pairs(&pairs).unwrap();
    assert!(matches!(node.try_start(), Err(QuorumError::OtherVoters(_))));
}

#[test]
fn a_command_after_the_stop_is_still_answered() {
    let run = Node::new().start();
    let handle = run.quorum.handle();
    run.stop();
    assert!(submit(&handle, Command::AllocateProducerIds).try_recv().unwrap().is_err());
}
