//! Finding the other nodes, telling them from those of another cluster, and founding a new one.
//!
//! - A cluster is founded only when every founder reports an empty log, and only by the one with the lowest node id.
//! - A refusal stops only a node that is still starting, so a stray node cannot bring a running one down.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::peers::{EAGER_TICKS, REDIAL_TICKS, duplicate_id};
use super::{Effect, QuorumNode, Setup, Target, draw_id, ticks};
use crate::config::Address;
use crate::metadata::{FEATURE_LEVEL, Image, Record};
use crate::quorum::QuorumError;
use crate::quorum::members::{Member, Membership};
use crate::quorum::message::{Body, Sender};
use crate::quorum::store::{Applied, Store};
use crate::security::sasl::ScramCredential;
use crate::types::{DirectoryId, NodeId};

/// The same complaint is logged once in this time, and so many different ones.
const COMPLAINT_INTERVAL_MS: u64 = 10_000;
const COMPLAINTS_MAX: usize = 16;
/// How long a node waits to join before it says what for.
const EXPLAIN_AFTER_MS: u64 = 2000;
/// Bounds a host name and a cluster id, which are kept and passed on.
const NAME_MAX_BYTES: usize = 1024;

/// The address of a controller.
#[derive(Default)]
pub struct Contact {
    /// Who was last found there.
    pub node: Option<NodeId>,
    greet_at: u64,
    eager_until: u64,
    /// Its last welcome, and whether it holds partitions.
    report: Option<(Sender, bool)>,
}

/// Refuses a log that is another node's, or that the settings contradict.
pub fn check_log(setup: &Setup, store: &Store) -> Result<(), QuorumError> {
    let (owner, config) = (store.owner, &setup.config);
    let Applied { image, membership, .. } = &store.applied;
    let foreign = |found, expected| Err(QuorumError::Foreign { found, expected });
    if (owner.node, owner.folder) != (config.node_id, setup.folder) {
        let describe = |node, folder| format!("node {node} in directory {folder}");
        return foreign(describe(owner.node, owner.folder), describe(config.node_id, setup.folder));
    }
    if membership.founding.is_none() {
        return Ok(());
    }
    if let Some(expected) = setup.cluster_id.as_deref().filter(|id| *id != image.cluster_id()) {
        return foreign(format!("cluster {}", image.cluster_id()), format!("cluster {expected}"));
    }
    let founders = &config.cluster.founders;
    let listed: Option<BTreeSet<NodeId>> =
        if founders.is_empty() { Some([config.node_id].into()) } else { founders.iter().map(|it| it.node).collect() };
    let has_left_seat = membership.seats.contains(&config.node_id) && !config.cluster.is_controller;
    if has_left_seat || listed.is_some_and(|listed| listed != membership.seats) {
        return Err(QuorumError::OtherVoters(list(&membership.seats)));
    }
    Ok(())
}

impl QuorumNode {
    /// The contacts are the founders and the voters.
    pub(super) fn update_contacts(&mut self) {
        let founders = self.setup.config.cluster.founders.iter().map(|it| (Some(&it.address), it.node));
        let voters = self.consensus.membership().voters().map(|it| (it.address.as_ref(), Some(it.node)));
        let wanted: Vec<_> = founders.chain(voters).filter_map(|(address, node)| Some((address?, node))).collect();
        self.contacts.retain(|address, _| wanted.iter().any(|(other, _)| *other == address));
        for (address, node) in wanted {
            let own = (Some(address) == self.setup.address.as_ref()).then_some(self.setup.config.node_id);
            let fresh = || Contact { node: node.or(own), eager_until: self.now + EAGER_TICKS, ..Contact::default() };
            self.contacts.entry(address.clone()).or_insert_with(fresh);
        }
    }

    /// Greets the contacts whose turn it is.
    pub(super) fn greet(&mut self) {
        let (own, now) = (self.node_id(), self.now);
        let mut due = Vec::new();
        for (address, contact) in &mut self.contacts {
            if self.is_named && contact.greet_at <= now && contact.node != Some(own) {
                contact.greet_at = now + if now < contact.eager_until { 1 } else { REDIAL_TICKS };
                due.push(address.clone());
            }
        }
        due.into_iter().for_each(|dialed| self.send(Target::Address(dialed.clone()), Body::Greeting { dialed }));
    }

    /// A node has come up, and may be one that did not answer before.
    pub(super) fn greet_unanswered(&mut self) {
        self.contacts.values_mut().filter(|contact| contact.report.is_none()).for_each(|contact| contact.greet_at = 0);
        self.greet();
    }

    pub(super) fn redial(&mut self, node: NodeId) {
        for contact in self.contacts.values_mut().filter(|contact| contact.node == Some(node)) {
            (contact.greet_at, contact.eager_until, contact.report) = (0, self.now + EAGER_TICKS, None);
        }
        self.greet();
    }

    /// Gives the body back if its sender belongs here.
    pub(super) fn admit(&mut self, sender: &Sender, body: Body) -> Result<Option<Body>, QuorumError> {
        let names = [sender.cluster_id.as_ref(), sender.address.as_ref().map(|address| &address.host)];
        if sender.node.0 < 0 || names.into_iter().flatten().any(|name| name.is_empty() || name.len() > NAME_MAX_BYTES) {
            self.effects.push(Effect::Disconnect("its node id, cluster id or host is out of range".to_owned()));
        } else if sender.run == self.run {
            // This is how a node finds itself among the bootstrap servers.
            if let Body::Greeting { dialed } = body {
                self.contacts.entry(dialed).and_modify(|contact| contact.node = Some(sender.node));
                self.found_if_agreed()?;
            }
        } else if let Body::Refusal { reason, is_final } = body {
            let reason: String = reason.chars().take(NAME_MAX_BYTES).collect();
            if is_final && !self.lifecycle.has_joined {
                return Err(QuorumError::Refused { by: sender.node, reason });
            }
            self.complain(format!("node {} refuses this node: {reason}", sender.node));
        } else if let Some(reason) = self.objection(sender) {
            self.complain(format!("refused node {}: {reason}", sender.node));
            self.send(Target::Back, Body::Refusal { reason, is_final: self.lifecycle.has_joined });
        } else if self.hear(sender) {
            return Ok(Some(body));
        }
        Ok(None)
    }

    fn objection(&self, sender: &Sender) -> Option<String> {
        let (membership, node) = (self.membership(), sender.node);
        let advice = "try: check CLUSTER_ID, log.dirs and the controllers' addresses";
        match (self.cluster_id(), sender.cluster_id.as_deref()) {
            (Some(own), Some(its)) if own != its => {
                Some(format!("node {node} belongs to cluster {its}, and this is cluster {own}\n  {advice}"))
            }
            (Some(id), _) if membership.founding.zip(sender.founding).is_some_and(|(own, its)| own != its) => {
                Some(format!("node {node} belongs to another cluster that was also given the id {id}\n  {advice}"))
            }
            _ if node == self.node_id() => Some(duplicate_id(node)),
            _ if sender.address.is_none() && membership.seats.contains(&node) => Some(format!(
                "node.id {node} belongs to a controller of the cluster\n  try: give each node a node.id of its own"
            )),
            _ => None,
        }
    }

    pub(super) fn on_welcome(&mut self, sender: Sender, dialed: &Address, has_data: bool) -> Result<(), QuorumError> {
        let wait_ticks = if self.lifecycle.has_joined { self.heartbeat_ticks() } else { REDIAL_TICKS };
        if let Some(contact) = self.contacts.get_mut(dialed) {
            (contact.node, contact.greet_at) = (Some(sender.node), self.now + wait_ticks);
            contact.report = Some((sender, has_data));
        }
        self.found_if_agreed()
    }

    pub(super) fn found_if_agreed(&mut self) -> Result<(), QuorumError> {
        let config = self.setup.config.clone();
        if self.membership().founding.is_some() || !config.cluster.is_controller || !self.consensus.is_synced() {
            return Ok(());
        }
        let Some(reports) = self.empty_founders() else { return Ok(()) };
        if self.setup.has_partitions {
            return Err(QuorumError::Missing);
        }
        let cluster_ids: BTreeSet<&String> = reports.iter().filter_map(|(it, _)| it.cluster_id.as_ref()).collect();
        let is_first = reports.iter().all(|(sender, has_partitions)| sender.node >= config.node_id && !has_partitions);
        if !is_first || cluster_ids.len() > 1 {
            return Ok(());
        }

        // A cluster id is written like any other id.
        let drawn = DirectoryId(draw_id(&mut self.random)).to_string();
        let id = cluster_ids.first().map_or(drawn, |id| id.to_string());
        let voter = |(Sender { node, directory, address, .. }, _)| Member { node, directory, address, is_voter: true };
        let mut members: Vec<Member> = reports.into_iter().map(voter).collect();
        members.sort_by_key(Member::raft_id);
        members.dedup_by_key(|member| member.node);
        let seats = members.iter().map(|member| member.node).collect();
        tracing::info!("founding cluster {id}, whose voters are {}", list(&seats));

        let membership = Membership { founding: Some(self.consensus.store().owner.directory), seats, members };
        // Only here are these users read, so no later start brings back one that was changed or deleted.
        let users = config.sasl.initial_users.iter().map(|user| {
            let credential = Some(ScramCredential::of(user, draw_id(&mut self.random).as_bytes()));
            Record::ScramCredential { user: user.name.as_str().into(), hash: user.hash, credential }
        });
        let records = [Record::Cluster { id, feature_level: FEATURE_LEVEL }].into_iter().chain(users);
        let (image, _) = Image::default().apply(records, &config)?;
        self.consensus.found(Applied { index: 1, term: 1, image: Arc::new(image), membership }, &mut self.effects)
    }

    /// The report of each founder, if this node is one of them and all are empty.
    fn empty_founders(&self) -> Option<Vec<(Sender, bool)>> {
        let founders = &self.setup.config.cluster.founders;
        let mut reports = vec![(self.sender(), self.setup.has_partitions)];
        let mut is_founder = founders.is_empty();
        for founder in founders {
            let contact = self.contacts.get(&founder.address)?;
            if contact.node == Some(self.node_id()) {
                is_founder = true;
                continue;
            }
            let (sender, has_partitions) = contact.report.clone()?;
            if sender.founding.is_some() || founder.node.is_some_and(|node| node != sender.node) {
                return None;
            }
            reports.push((sender, has_partitions));
        }
        is_founder.then_some(reports)
    }

    pub(super) fn explain_wait(&mut self) {
        if self.lifecycle.has_joined || self.now < ticks(EXPLAIN_AFTER_MS) {
            return;
        }
        let mut notes = Vec::new();
        for (address, contact) in self.contacts.iter().filter(|(_, contact)| contact.node != Some(self.node_id())) {
            let listed = self.setup.config.cluster.founders.iter().find(|it| it.address == *address);
            notes.push(match (&contact.report, listed.and_then(|founder| founder.node)) {
                (None, _) => format!("{address} does not answer"),
                (Some((sender, _)), Some(node)) if node != sender.node => {
                    format!("{address} is node {}, though controller.quorum.voters says {node}", sender.node)
                }
                (Some((sender, _)), _) => {
                    let state = if sender.founding.is_some() { "is in" } else { "is new, and expects" };
                    format!("{address} {state} cluster {}", sender.cluster_id.as_deref().unwrap_or("(any)"))
                }
            });
        }
        let need = if self.membership().founding.is_some() {
            "a majority of the voters"
        } else {
            "a running cluster, or for every voter to found a new one"
        };
        self.complain(format!("waiting for {need}: {}", notes.join("; ")));
    }

    pub(super) fn complain(&mut self, complaint: String) {
        self.complaints.retain(|_, logged| self.now - *logged < ticks(COMPLAINT_INTERVAL_MS));
        if self.complaints.len() < COMPLAINTS_MAX && !self.complaints.contains_key(&complaint) {
            tracing::warn!("{complaint}");
            self.complaints.insert(complaint, self.now);
        }
    }
}

fn list(nodes: &BTreeSet<NodeId>) -> String {
    nodes.iter().map(NodeId::to_string).collect::<Vec<_>>().join(", ")
}
