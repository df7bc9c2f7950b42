//! Takes commands through the controller, Raft and the store, to a new image.
//!
//! - The image changes only by applying committed entries, as they were stored. A restart rebuilds the same one.
//! - A command's records are one entry, so a crash keeps all of them or none.

use std::path::Path;
use std::sync::Arc;

use raft::storage::MemStorage;
use raft::{RawNode, Storage};

use super::QuorumError;
use super::store::{Member, Store};
use crate::config::BrokerConfig;
use crate::controller::{Command, Controller, Outcome};
use crate::metadata::{Broker, Delta, Endpoint, FEATURE_LEVEL, Image, Record};
use crate::protocol::ApiError;
use crate::types::{BrokerEpoch, DirectoryId, TopicId};

/// How many terms the log may span. The record of a restart is tiny, but replaying it visits every partition.
pub(super) const TERMS_BETWEEN_SNAPSHOTS_MAX: u64 = 16;

/// The leader of a quorum of one.
pub(super) struct Driver {
    config: Arc<BrokerConfig>,
    node: RawNode<MemStorage>,
    store: Store,
    image: Arc<Image>,
}

impl Driver {
    /// Loads the log, wins the election and registers this broker. The vote and the registration share one sync.
    pub fn start(
        config: Arc<BrokerConfig>,
        folder: &Path,
        cluster_id: String,
        directory: DirectoryId,
        endpoints: Vec<Endpoint>,
    ) -> Result<Self, QuorumError> {
        let member = Member { node: config.node_id, directory };
        let founding = Record::Cluster { id: cluster_id.clone(), feature_level: FEATURE_LEVEL };
        let (store, history) = Store::open(folder, member, founding)?;
        let (image, _) = Image::default().apply(history, &config)?;
        if store.voters() != [member] || image.cluster_id() != cluster_id {
            let (found, expected) = (describe(store.voters(), image.cluster_id()), describe(&[member], &cluster_id));
            return Err(QuorumError::Foreign { path: store.path(), found, expected });
        }

        // What the only voter has stored, a majority has, whatever commit index was last noted.
        let memory = store.memory();
        let applied = memory.last_index()?;
        memory.wl().mut_hard_state().commit = applied;
        let settings =
            raft::Config { id: member.raft_id(), applied, pre_vote: true, check_quorum: true, ..Default::default() };
        let mut node = RawNode::new(&settings, memory, &slog::Logger::root(slog::Discard, slog::o!()))?;
        node.campaign()?;

        // The index of the registration's entry, which no other run of any broker can have.
        let epoch = BrokerEpoch(node.raft.raft_log.last_index().cast_signed() + 1);
        let broker = Broker {
            id: config.node_id,
            epoch,
            directories: vec![directory],
            rack: config.rack.clone(),
            endpoints,
            min_insync_replicas: config.topic_defaults.min_insync_replicas,
            ..Broker::default()
        };
        let mut driver = Driver { config, node, store, image: Arc::new(image) };
        driver.propose(vec![Command::RegisterBroker(broker)]);
        driver.commit()?;
        Ok(driver)
    }

    pub fn image(&self) -> Arc<Image> {
        Arc::clone(&self.image)
    }

    /// Decides the commands and proposes their records. The outcomes hold only once `commit` has returned.
    pub fn propose(&mut self, commands: Vec<Command>) -> Vec<Result<Outcome, ApiError>> {
        let mut draw_topic_id = TopicId::random;
        let mut controller = Controller::new(Image::clone(&self.image), &self.config, &mut draw_topic_id);
        let decide = |command| {
            let decision = controller.decide(command);
            if !decision.records.is_empty() {
                let entry = Record::encode_all(&decision.records);
                self.node.propose(Vec::new(), entry).expect("the only voter is always the leader");
            }
            decision.outcome
        };
        commands.into_iter().map(decide).collect()
    }

    /// Stores and applies all that was proposed. Gives `None` if the image is the same as before.
    pub fn commit(&mut self) -> Result<Option<Delta>, QuorumError> {
        let mut committed = Vec::new();
        while self.node.has_ready() {
            let mut ready = self.node.ready();
            if ready.must_sync() {
                self.store.persist(ready.hs(), ready.entries())?;
            }
            committed.extend(ready.take_committed_entries());
            let mut persisted = self.node.advance(ready);
            if let Some(index) = persisted.commit_index() {
                self.store.note_commit(index)?;
            }
            committed.extend(persisted.take_committed_entries());
            self.node.advance_apply();
        }
        let log = &self.node.raft.raft_log;
        assert_eq!(log.applied, log.last_index(), "the only voter commits whatever it has stored");
        if committed.is_empty() {
            return Ok(None);
        }

        let records = committed.iter().flat_map(|entry| Record::decode_all(&entry.data).expect("we encoded it"));
        let (image, delta) = self.image.apply(records, &self.config)?;
        self.image = Arc::new(image);
        Ok(Some(delta))
    }

    /// Keeps the log short, and with it the next start.
    pub fn snapshot_if_due(&mut self) -> Result<(), QuorumError> {
        let is_large = self.store.entries_bytes() >= self.config.metadata_snapshot_threshold_bytes.max(1);
        let is_old = self.node.raft.term - self.store.snapshot_term() >= TERMS_BETWEEN_SNAPSHOTS_MAX;
        if is_large || is_old { self.store.snapshot(&self.image.to_records()) } else { Ok(()) }
    }
}

fn describe(members: &[Member], cluster_id: &str) -> String {
    let describe = |member: &Member| format!("node {} (directory {})", member.node, member.directory);
    format!("{} of cluster {cluster_id}", members.iter().map(describe).collect::<Vec<_>>().join(" and "))
}
