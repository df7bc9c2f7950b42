//! What only the quorum's leader does: decide requests, fence brokers, and keep the membership up to date.
//!
//! Decisions are made on an image that includes every entry of the leader's log, committed or not. They become true
//! together with those entries, or not at all.

use super::peers::Peer;
use super::{QuorumNode, TICK_MS, draw_id, ticks};
use crate::controller::{Command, Controller, Decision, Outcome, QuorumMember, QuorumStatus};
use crate::metadata::{Broker, Image, Record};
use crate::quorum::QuorumError;
use crate::quorum::members::{MEMBERS_MAX, Member, MemberChange};
use crate::quorum::message::{Request, Sender, Verdict};
use crate::quorum::store::Applied;
use crate::types::{BrokerEpoch, TopicId};

/// A learner this close to the commit index is fit to vote.
const CAUGHT_UP_ENTRIES: u64 = 64;

/// One term as the leader.
pub struct Reign {
    term: u64,
    began: u64,
    image: Image,
    rebalanced: u64,
    /// Whether anything has happened that could call for a fence or a change of members.
    needs_review: bool,
}

impl QuorumNode {
    pub(super) fn review(&mut self) {
        if let Some(reign) = &mut self.reign {
            reign.needs_review = true;
        }
    }

    pub(super) fn follow_leadership(&mut self) -> Result<(), QuorumError> {
        let (term, now) = (self.consensus.term(), self.now);
        let leader = self.consensus.leader().map(|leader| (term, leader.node()));
        if let Some((_, node)) = leader.filter(|_| leader != self.announced && self.membership().members.len() > 1) {
            tracing::info!("node {node} leads the quorum, in term {term}");
            self.announced = leader;
        }

        self.reign.take_if(|reign| !self.consensus.is_leader() || reign.term != term);
        if self.consensus.is_leader() && self.reign.is_none() {
            let mut ahead = Applied { image: self.image().clone(), ..Applied::default() };
            ahead.advance(Vec::new(), self.consensus.store().unapplied(), &self.setup.config)?;
            let image = Image::clone(&ahead.image);
            self.reign = Some(Reign { term, began: now, image, rebalanced: now, needs_review: true });
        }
        Ok(())
    }

    /// Gives `None`, having done nothing, if this node cannot decide now.
    pub(super) fn decide(&mut self, request: Request) -> Option<Verdict> {
        let reign = self.reign.as_mut().filter(|_| self.consensus.may_propose())?;
        let outcome = match request {
            Request::DescribeQuorum => Ok(Outcome::Quorum(self.describe())),
            Request::Change(mut command) => {
                if let Command::RegisterBroker { broker, .. } = &mut command {
                    // The index of the registration's entry, which no other run of any broker can have.
                    broker.epoch = BrokerEpoch(self.consensus.last_index().cast_signed() + 1);
                }
                // A partition's leader acts on a refusal, so that must not come from a deposed controller.
                let needs_majority = matches!(command, Command::AlterPartitions { .. });
                let mut draw_topic_id = || TopicId(draw_id(&mut self.random));
                let mut controller = Controller::new(reign.image.clone(), &self.setup.config, &mut draw_topic_id);
                let Decision { records, outcome } = controller.decide(command);
                reign.image = controller.into_image();
                if !records.is_empty() || needs_majority {
                    self.consensus.propose(Record::encode_all(&records));
                }
                outcome
            }
        };
        Some(Verdict { index: self.consensus.last_index(), term: self.consensus.term(), outcome })
    }

    /// Does what nobody asks for.
    pub(super) fn govern(&mut self) {
        let Some(reign) = self.reign.as_mut().filter(|reign| reign.needs_review) else { return };
        reign.needs_review = false;
        let interval_ms = self.setup.config.cluster.leader_rebalance_interval_ms;
        let is_rebalance_due = interval_ms.is_some_and(|ms| self.now - reign.rebalanced >= ticks(ms));
        if is_rebalance_due {
            reign.rebalanced = self.now;
        }
        let (image, began) = (reign.image.clone(), reign.began);

        for broker in image.brokers().filter(|broker| !broker.is_fenced) {
            let fence = Command::FenceBroker { broker: broker.id, broker_epoch: broker.epoch };
            if let Some(cause) = self.cause_to_fence(broker, began)
                && self.decide(Request::Change(fence)).is_some()
            {
                tracing::warn!("fencing broker {}: {cause}", broker.id);
            }
        }
        if is_rebalance_due {
            self.decide(Request::Change(Command::ElectLeaders { is_unclean: false, partitions: None }));
        }
        if self.consensus.may_change_members()
            && let Some(change) = self.next_member_change(&image)
        {
            match &change {
                MemberChange::Put(Member { node, directory, is_voter, .. }) => {
                    let role = if *is_voter { "voter" } else { "learner" };
                    tracing::info!("node {node}, with metadata log {directory}, is now a {role} of the quorum");
                }
                MemberChange::Remove(id) => tracing::info!("a former log of node {} leaves the quorum", id.node()),
            }
            self.consensus.propose_members(&change);
        }
    }

    fn cause_to_fence(&self, broker: &Broker, reign_began: u64) -> Option<&'static str> {
        let peer = self.peers.get(broker.id);
        let run = if broker.id == self.node_id() { Some(self.run) } else { peer.map(|peer| peer.sender.run) };
        let deaf_ticks = self.now - peer.map_or(0, |peer| peer.answered).max(reign_began);
        if run.is_some_and(|run| run.0 != broker.incarnation) {
            Some("it has restarted")
        } else if broker.id == self.node_id() {
            None
        } else if self.peers.is_gone(broker.id) {
            Some("its connection broke, and a new one was refused")
        } else if self.peers.silent_ticks(broker.id, self.now).max(deaf_ticks) > self.session_ticks() {
            Some("it has not answered within broker.session.timeout.ms")
        } else {
            None
        }
    }

    fn next_member_change(&self, image: &Image) -> Option<MemberChange> {
        let members = &self.membership().members;
        let is_forgotten = |member: &&Member| {
            let is_replaced = self.peers.get(member.node).is_some_and(|it| it.sender.directory != member.directory);
            let is_silent = self.peers.silent_ticks(member.node, self.now) > self.session_ticks();
            !member.is_voter && (is_replaced || (is_silent && image.broker(member.node).is_none()))
        };
        let own = self.membership().get(self.consensus.id()).filter(|it| it.address != self.setup.address);
        let moved = own.map(|own| MemberChange::Put(Member { address: self.setup.address.clone(), ..own.clone() }));
        let is_lively = |peer: &&Peer| self.now - peer.heard <= self.session_ticks();
        members
            .iter()
            .find(is_forgotten)
            .map(|member| MemberChange::Remove(member.raft_id()))
            .or_else(|| self.peers.linked().filter(is_lively).find_map(|peer| self.step_for(&peer.sender)))
            .or(moved)
    }

    /// A node joins as a learner. If it has a seat, it catches up, its former self leaves, and then it votes.
    fn step_for(&self, sender: &Sender) -> Option<MemberChange> {
        let (membership, id) = (self.membership(), sender.raft_id());
        let put = |is_voter| {
            let Sender { node, directory, address, .. } = sender.clone();
            Some(MemberChange::Put(Member { node, directory, address, is_voter }))
        };
        let Some(member) = membership.get(id) else {
            return put(false).filter(|_| membership.members.len() < MEMBERS_MAX);
        };
        if member.address != sender.address {
            return put(member.is_voter);
        }
        let matched = self.consensus.matched(id);
        let is_caught_up = matched > 0 && matched + CAUGHT_UP_ENTRIES >= self.consensus.commit_index();
        if member.is_voter || !membership.seats.contains(&member.node) || !is_caught_up {
            return None;
        }
        match membership.voters().find(|voter| voter.node == member.node) {
            Some(former) => Some(MemberChange::Remove(former.raft_id())),
            None => put(true),
        }
    }

    fn describe(&self) -> QuorumStatus {
        let commit_index = self.consensus.commit_index();
        let describe = |member: &Member| {
            let peer = self.peers.get(member.node).filter(|peer| peer.sender.directory == member.directory);
            let answered =
                if member.raft_id() == self.consensus.id() { Some(self.now) } else { peer.map(|it| it.answered) };
            QuorumMember {
                node: member.node,
                directory: member.directory,
                address: member.address.clone(),
                is_voter: member.is_voter,
                last_index: self.consensus.matched(member.raft_id()),
                silent_ms: answered.map(|tick| (self.now - tick) * TICK_MS),
            }
        };
        let members = self.membership().members.iter().map(describe).collect();
        QuorumStatus { leader: self.node_id(), term: self.consensus.term(), commit_index, members }
    }
}
