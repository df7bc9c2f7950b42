//! The one way in which a partition changes: a rule drafts its replicas and ISR, and the rest follows here.
//!
//! - A complete replica leads whenever one is up: from the ISR, or if that is empty, from the eligible ones.
//! - While a complete replica may return, another leads only by an unclean election.
//! - A replica stays eligible only while the ISR is too small for the high watermark to pass it (KIP-966).

use std::sync::Arc;

use indexmap::{IndexMap, IndexSet};
use rustc_hash::{FxBuildHasher, FxHashSet};
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::Controller;
use crate::metadata::{Broker, Image, Partition, PartitionChange, Record, Topic};
use crate::types::{NodeId, PartitionId, TopicId};

type Nodes = SmallVec<[NodeId; 4]>;

/// Whom to make leader.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Election {
    /// Keeps the leader if it can go on. Is unclean only if the topic allows that.
    IfNeeded,
    /// The first of the replicas, if it is in sync.
    Preferred,
    /// Any replica that is up, if no complete one is.
    Unclean,
}

/// What a replica may have lost.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Loss {
    /// The records that it had not synced.
    Tail,
    /// Everything.
    Disk,
}

/// A partition on its way to a new state.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Draft {
    leader: Option<NodeId>,
    pub replicas: Nodes,
    pub isr: Nodes,
    /// Those that hold every committed record, in the ISR or not.
    complete: Nodes,
    last_known: Nodes,
    pub adding: Nodes,
    pub removing: Nodes,
    pub offline: Nodes,
}

impl Draft {
    pub fn new(partition: &Partition) -> Self {
        Self {
            leader: partition.leader,
            replicas: Nodes::from_slice(&partition.replicas),
            isr: Nodes::from_slice(&partition.isr),
            complete: partition.isr.iter().chain(partition.eligible.iter()).copied().collect(),
            last_known: Nodes::from_slice(&partition.last_known),
            adding: Nodes::from_slice(&partition.adding),
            removing: Nodes::from_slice(&partition.removing),
            offline: Nodes::from_slice(&partition.offline),
        }
    }

    /// Takes a replica out of the ISR. After a loss it is not complete either.
    pub fn withdraw(&mut self, node: NodeId, loss: Option<Loss>) {
        self.isr.retain(|member| *member != node);
        let Some(loss) = loss else { return };
        let was_complete = self.complete.contains(&node);
        self.complete.retain(|member| *member != node);
        if loss == Loss::Disk && self.replicas.len() > 1 {
            // As the leader it would have the others erase their copies, which only an operator may decide.
            self.last_known.retain(|member| *member != node);
        } else if self.leader == Some(node) {
            self.put_first_in_last_known(node);
        } else if was_complete && !self.last_known.contains(&node) {
            self.last_known.push(node);
        }
    }

    /// Ends a reassignment once the new replicas are in sync, unless that would leave fewer in sync than it must.
    fn finish_reassignment(&mut self) {
        let stays = |replica: &&NodeId| !self.removing.contains(replica);
        let (replicas, isr) = (self.replicas.iter().filter(stays).count(), self.isr.iter().filter(stays).count());
        let is_shrinking = self.adding.len() < self.removing.len();
        if isr > 0 && self.adding.iter().all(|it| self.isr.contains(it)) && (!is_shrinking || isr == replicas) {
            let removing = std::mem::take(&mut self.removing);
            self.replicas.retain(|replica| !removing.contains(replica));
            self.adding.clear();
        }
    }

    fn forget_strangers(&mut self) {
        for list in [&mut self.isr, &mut self.complete, &mut self.last_known, &mut self.offline] {
            list.retain(|node| self.replicas.contains(node));
        }
    }

    fn elect(&mut self, may_be_unclean: bool, active: &[NodeId]) {
        let is_up = |node: &NodeId| active.contains(node) && !self.offline.contains(node);
        let pool = if self.isr.is_empty() { &self.complete } else { &self.isr };
        let is_fit = |node: &NodeId| pool.contains(node) && is_up(node);
        let clean = self.leader.into_iter().chain(self.replicas.iter().copied()).find(is_fit);
        let last_resort = self.last_known.first().copied().filter(|it| pool.is_empty() && is_up(it));
        let unclean = self.replicas.iter().copied().find(is_up).filter(|_| may_be_unclean);

        self.leader = clean.or(last_resort).or(unclean);
        match self.leader {
            Some(leader) if clean.is_none() => {
                // The new leader's log is the truth now, and others may differ from it anywhere.
                self.isr = Nodes::from_slice(&[leader]);
                self.complete.clear();
                self.last_known.clear();
            }
            Some(leader) if self.isr.is_empty() => self.isr.push(leader),
            Some(_) => {}
            None => self.isr.clear(),
        }
    }

    /// The draft of the state that follows, with `complete` cut down to the eligible replicas.
    fn settle(mut self, min_isr: usize, may_be_unclean: bool, active: &[NodeId]) -> Self {
        self.finish_reassignment();
        self.forget_strangers();
        let former_leader = self.leader.filter(|leader| self.complete.contains(leader));
        let was_leaderless = self.isr.is_empty();
        self.elect(may_be_unclean, active);
        if was_leaderless {
            // The new leader may be all that a move was waiting for, and no other change need follow.
            self.finish_reassignment();
            self.forget_strangers();
        }
        if let (Some(former), None) = (former_leader, self.leader) {
            self.put_first_in_last_known(former);
        }

        let can_commit = self.isr.len() >= min_isr.min(self.replicas.len());
        self.complete.retain(|node| !can_commit && !self.isr.contains(node));
        self.last_known.retain(|node| !can_commit && !self.isr.contains(node));
        self
    }

    fn put_first_in_last_known(&mut self, node: NodeId) {
        self.last_known.retain(|other| *other != node);
        self.last_known.insert(0, node);
    }

    fn to_partition(&self) -> Partition {
        let share = |nodes: &Nodes| if nodes.is_empty() { Arc::default() } else { Arc::from(nodes.as_slice()) };
        Partition {
            leader: self.leader,
            replicas: share(&self.replicas),
            isr: share(&self.isr),
            eligible: share(&self.complete),
            last_known: share(&self.last_known),
            adding: share(&self.adding),
            removing: share(&self.removing),
            offline: share(&self.offline),
            ..Partition::default()
        }
    }
}

/// Gathers the changes of many partitions into one record, in which those that end up alike share one state.
pub(super) struct Changes {
    active: Vec<NodeId>,
    /// The lowest `min.insync.replicas` of any broker. Assuming too low a one is safe, and too high a one is not.
    default_min_isr: usize,
    drafts: IndexSet<Draft, FxBuildHasher>,
    states: Vec<Partition>,
    topics: IndexMap<TopicId, Vec<PartitionChange>, FxBuildHasher>,
    changed: FxHashSet<PartitionId>,
    /// Whether a partition gets a new partition epoch even if nothing else changes.
    pub renews_epochs: bool,
}

impl Changes {
    pub fn new(image: &Image) -> Self {
        Self {
            active: image.brokers().filter(|broker| broker.is_active()).map(|broker| broker.id).collect(),
            default_min_isr: image
                .brokers()
                .map(|broker: &Broker| image.min_insync_replicas(broker))
                .min()
                .unwrap_or(1),
            drafts: IndexSet::default(),
            states: Vec::new(),
            topics: IndexMap::default(),
            changed: FxHashSet::default(),
            renews_epochs: false,
        }
    }

    pub fn has(&self, partition: PartitionId) -> bool {
        self.changed.contains(&partition)
    }

    /// Edits each of a topic's partitions that is affected, and elects leaders where that calls for it.
    pub fn revise(&mut self, topic: &Topic, is_affected: impl Fn(&Partition) -> bool, edit: impl Fn(&mut Draft)) {
        for (partition, index) in topic.partitions.iter().zip(0..).filter(|(it, _)| is_affected(it)) {
            let mut draft = Draft::new(partition);
            edit(&mut draft);
            self.settle(topic, index, draft, Election::IfNeeded);
        }
    }

    /// As [`Self::revise`], for a partition that a broker named. It may be gone, or named twice.
    pub fn revise_one(&mut self, image: &Image, id: PartitionId, edit: impl FnOnce(&mut Draft)) {
        if let Some((topic, partition)) = image.topic_by_id(id.topic).zip(image.partition(id))
            && !self.has(id)
        {
            let mut draft = Draft::new(partition);
            edit(&mut draft);
            self.settle(topic, id.index, draft, Election::IfNeeded);
        }
    }

    /// Completes a draft, and notes it if it differs from the partition. Gives the leader.
    pub fn settle(&mut self, topic: &Topic, index: i32, mut draft: Draft, election: Election) -> Option<NodeId> {
        let before = topic.partition(index).expect("a draft is made from a partition");
        let is_own = topic.overrides.contains_key("min.insync.replicas");
        let min_isr = if is_own { topic.config.min_insync_replicas } else { self.default_min_isr };
        let may_be_unclean = match election {
            Election::IfNeeded => topic.config.unclean_leader_election_enable,
            Election::Preferred => false,
            Election::Unclean => true,
        };
        if election == Election::Preferred {
            draft.leader = draft.replicas.first().copied().filter(|it| draft.isr.contains(it)).or(draft.leader);
        }
        let draft = draft.settle(min_isr, may_be_unclean, &self.active);

        let (state, is_new) = self.drafts.insert_full(draft);
        if is_new {
            self.states.push(self.drafts[state].to_partition());
        }
        let after = &self.states[state];
        let starts_epoch =
            after.leader != before.leader || before.replicas.iter().any(|it| !after.replicas.contains(it));
        if starts_epoch || self.renews_epochs || !after.is_placed_like(before) {
            assert!(self.changed.insert(PartitionId { topic: topic.id, index }), "a record changes a partition once");
            self.topics.entry(topic.id).or_default().push(PartitionChange { index, state, starts_epoch });
        }
        after.leader
    }
}

/// New settings may allow an election, or let the high watermark pass the eligible replicas.
pub(super) fn depends_on_settings(partition: &Partition) -> bool {
    partition.leader.is_none() || !partition.eligible.is_empty()
}

impl Controller<'_> {
    /// As [`Changes::revise`], for every topic.
    pub(super) fn revise(&mut self, is_affected: impl Fn(&Partition) -> bool, edit: impl Fn(&mut Draft)) {
        let mut changes = Changes::new(&self.image);
        self.image.topics().for_each(|topic| changes.revise(topic, &is_affected, &edit));
        self.emit_changes(changes);
    }

    pub(super) fn emit_changes(&mut self, Changes { states, topics, .. }: Changes) {
        if !topics.is_empty() {
            self.emit(Record::PartitionsChanged { states, topics: topics.into_iter().collect() });
        }
    }
}
