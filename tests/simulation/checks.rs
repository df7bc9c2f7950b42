//! What must hold at every step, and what must hold once the faults have stopped.

use std::collections::BTreeMap;
use std::sync::Arc;

use ringway::metadata::{Image, Record};
use ringway::quorum::QuorumNode;
use ringway::types::Offset;

use crate::log::{Content, Entry, index};
use crate::network::{Party, node_id, party_of};
use crate::world::{DATA_PARTITIONS, PARTITIONS, World, state_of};

/// The promise that a run has broken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Broken {
    /// A term of the quorum has one leader, and an index has one image.
    Agreement,
    /// An acknowledged record is committed, at the offset that its producer was told.
    Acknowledgement,
    /// An idempotent producer's records are committed once each, and in order.
    Order,
    /// All replicas hold the same records below their high watermarks, at all times.
    Prefix,
    /// Whichever replica the controller may elect holds every committed record.
    Completeness,
    Convergence,
    /// No record is read of a transaction that did not ask to commit.
    Isolation,
    /// A transaction is read whole or not at all, and whole if its commit was acknowledged.
    Atomicity,
    /// The last stable offset reaches the end of the log.
    Stability,
}

/// What a transaction's producer knows of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    Open,
    Aborted,
    /// It asked to commit, and was not told that it had.
    InDoubt,
    Committed,
}

#[derive(Debug)]
pub struct Transaction {
    pub fate: Fate,
    writes: usize,
    reads: usize,
}

/// The truth, as no node can know it.
#[derive(Default)]
pub struct Ledger {
    /// The first one.
    pub violation: Option<(Broken, String)>,
    /// The newest that any node has applied.
    pub image: Arc<Image>,
    pub image_index: u64,
    pub transactions: Vec<Transaction>,
    /// Whether a replica may have ceased to be complete.
    pub is_audit_due: bool,
    /// How often things happened that the runs are meant to cover.
    pub counts: BTreeMap<String, u64>,
    /// All that has ever been below a high watermark.
    committed: [Vec<Entry>; PARTITIONS],
    next_numbers: [u64; DATA_PARTITIONS],
    leaders: BTreeMap<u64, Party>,
    images: BTreeMap<u64, Vec<Record>>,
}

impl Ledger {
    pub fn fail(&mut self, broken: Broken, detail: String) {
        self.violation.get_or_insert((broken, detail));
    }

    pub fn count(&mut self, what: &str) {
        *self.counts.entry(what.to_owned()).or_default() += 1;
    }

    pub fn on_quorum_step(&mut self, party: Party, quorum: &QuorumNode, has_published: bool) {
        if let Some(term) = quorum.leading_term().filter(|term| *self.leaders.entry(*term).or_insert(party) != party) {
            self.fail(Broken::Agreement, format!("node {party} is the second leader of term {term}"));
        }
        if !has_published {
            return;
        }
        let (applied, records) = (quorum.applied_index(), quorum.image().to_records());
        if *self.images.entry(applied).or_insert_with(|| records.clone()) != records {
            self.fail(Broken::Agreement, format!("node {party} has another image at index {applied}"));
        }
        if applied > self.image_index {
            (self.image, self.image_index, self.is_audit_due) = (quorum.image().clone(), applied, true);
        }
    }

    /// A replica's high watermark has passed `entries`.
    pub fn on_commit(&mut self, party: Party, partition: usize, entries: &[Entry]) {
        for entry in entries {
            let offset = entry.header.base_offset();
            match self.committed[partition].get(index(offset)) {
                Some(known) if known == entry => {}
                Some(known) => {
                    let detail = format!("node {party} commits {entry:?} in partition {partition}, over {known:?}");
                    self.fail(Broken::Prefix, detail);
                }
                None => {
                    self.committed[partition].push(entry.clone());
                    self.is_audit_due = true;
                    if let Content::Numbered(number) = entry.content
                        && std::mem::replace(&mut self.next_numbers[partition], number + 1) != number
                    {
                        self.fail(Broken::Order, format!("record {number} is at {offset} of partition {partition}"));
                    }
                }
            }
        }
    }

    pub fn on_acknowledged(&mut self, partition: usize, offset: Offset, sent: &Entry) {
        let found = self.committed[partition].get(index(offset));
        let identity = |entry: &Entry| (entry.content.clone(), entry.header.base_sequence());
        if found.map(identity) != Some(identity(sent)) {
            let detail = format!("{sent:?} was acknowledged at {offset} of partition {partition}, which has {found:?}");
            self.fail(Broken::Acknowledgement, detail);
        }
    }

    /// Gives the number of a new transaction.
    pub fn begin(&mut self, writes: usize) -> usize {
        self.transactions.push(Transaction { fate: Fate::Open, writes, reads: 0 });
        self.transactions.len() - 1
    }

    pub fn on_read(&mut self, number: usize) {
        self.transactions[number].reads += 1;
        if let fate @ (Fate::Open | Fate::Aborted) = self.transactions[number].fate {
            self.fail(Broken::Isolation, format!("a consumer read from transaction {number}, which is {fate:?}"));
        }
    }

    /// The consumers have read everything.
    pub fn audit_transactions(&mut self) {
        let is_torn = |it: &Transaction| it.reads != it.writes && (it.reads > 0 || it.fate == Fate::Committed);
        if let Some(number) = self.transactions.iter().position(is_torn) {
            self.fail(Broken::Atomicity, format!("transaction {number} ended as {:?}", self.transactions[number]));
        }
    }
}

impl World {
    pub fn audit_replicas(&mut self) {
        let image = self.ledger.image.clone();
        for partition in 0..PARTITIONS {
            let (Some(state), Some(last)) = (state_of(&image, partition), self.ledger.committed[partition].last())
            else {
                continue;
            };
            let offset = last.header.base_offset();
            let is_incomplete = |member: &&_| {
                let node = &self.nodes[party_of(**member)];
                let log = node.replicas.get(&partition).map(|replica| &replica.log);
                // The controller cannot know of a loss until the node registers again, and the node serves only then.
                let is_excused = || {
                    image.broker(**member).is_some_and(|it| node.runs[..node.spoiled_runs].contains(&it.incarnation))
                };
                log.and_then(|log| log.entries[..log.written].get(index(offset))) != Some(last) && !is_excused()
            };
            if let Some(member) = state.isr.iter().chain(state.eligible.iter()).find(is_incomplete) {
                let detail =
                    format!("node {member} lacks committed offset {offset} of partition {partition}: {state:?}");
                self.ledger.fail(Broken::Completeness, detail);
            }
        }
    }

    pub fn unsettled_quorum(&self) -> Option<(Broken, String)> {
        let is_serving = |party: &Party| {
            let Some(quorum) = &self.nodes[*party].quorum else { return false };
            let broker = self.ledger.image.broker(node_id(*party));
            broker.is_some_and(|it| it.is_active() && it.incarnation == quorum.run().0)
                && quorum.applied_index() >= self.ledger.image_index
        };
        let detail = match (0..self.nodes.len()).find(|party| !is_serving(party)) {
            Some(party) => format!("node {party} does not serve with the newest image"),
            None if !self.has_all_voters() => "the quorum lacks a voter".to_owned(),
            None => return None,
        };
        Some((Broken::Convergence, detail))
    }

    pub fn unsettled_replicas(&self) -> Option<(Broken, String)> {
        (0..PARTITIONS).find_map(|partition| match state_of(&self.ledger.image, partition) {
            Some(state) if state.isr.len() == state.replicas.len() && !state.is_reassigning() => None,
            state => Some((Broken::Convergence, format!("partition {partition} stays {state:?}"))),
        })
    }

    pub fn unsettled_clients(&self) -> Option<(Broken, String)> {
        let detail = match self.clients.busy() {
            Some(party) => format!("client {party} does not get its work done"),
            None if self.network.now_ms <= self.network.stragglers_until_ms => "a message is under way".to_owned(),
            None => return None,
        };
        Some((Broken::Convergence, detail))
    }

    pub fn unsettled_logs(&self) -> Option<(Broken, String)> {
        for (party, node) in self.nodes.iter().enumerate() {
            for (&partition, replica) in &node.replicas {
                let (log, committed) = (&replica.log, &self.ledger.committed[partition]);
                let (end, stable) = (committed.len(), log.stable_offset());
                let (broken, detail) = if log.high_watermark != end || log.entries != *committed {
                    let (committed, held) = (log.high_watermark, log.entries.len());
                    (Broken::Convergence, format!("it holds {held} records and has committed {committed}, of {end}"))
                } else if stable != end {
                    (Broken::Stability, format!("the stable offset stays at {stable}, of {end}"))
                } else if self.clients.positions.get(partition).is_some_and(|position| *position != end) {
                    (Broken::Convergence, "its consumer is not at the end".to_owned())
                } else {
                    continue;
                };
                return Some((broken, format!("partition {partition} on node {party}: {detail}")));
            }
        }
        None
    }
}
