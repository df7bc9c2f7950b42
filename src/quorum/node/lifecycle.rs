//! This node's own way through a run: register fenced, serve, and be relieved.
//!
//! It compares its image with what it wants, and asks for the difference. So it asks to be unfenced only once it has
//! seen everything up to its fence, and a lost request needs no special care.

use super::{Effect, Milestone, QuorumNode, ticks};
use crate::controller::Command;
use crate::metadata::Broker;
use crate::quorum::QuorumError;
use crate::quorum::message::Request;
use crate::types::PartitionId;

/// How long a stopping node waits for other leaders of its partitions, and then for another leader of the quorum.
const SHUTDOWN_TIMEOUT_MS: u64 = 5000;
const HANDOVER_TIMEOUT_MS: u64 = 1000;
const RETRY_MS: u64 = 100;

#[derive(Clone, Copy, Default, PartialEq)]
enum Stop {
    #[default]
    No,
    MovingPartitions {
        deadline: u64,
    },
    HandingOver {
        deadline: u64,
    },
    Done,
}

#[derive(Default)]
pub struct Lifecycle {
    pub has_joined: bool,
    pub is_ready: bool,
    /// The failed replicas that the image does not yet show as such.
    pub offline: Vec<PartitionId>,
    has_served: bool,
    is_asking: bool,
    ask_at: u64,
    stop: Stop,
}

impl Lifecycle {
    pub fn is_settled(&self) -> bool {
        self.has_served && self.stop == Stop::No && self.offline.is_empty()
    }

    pub fn on_answer(&mut self, now: u64, is_done: bool) {
        self.is_asking = false;
        self.ask_at = if is_done { now } else { now + ticks(RETRY_MS) };
    }
}

impl QuorumNode {
    pub(super) fn begin_stop(&mut self) {
        if self.lifecycle.stop == Stop::No {
            self.lifecycle.stop = Stop::MovingPartitions { deadline: self.now + ticks(SHUTDOWN_TIMEOUT_MS) };
        }
    }

    pub(super) fn advance_lifecycle(&mut self) -> Result<(), QuorumError> {
        let image = self.image().clone();
        let registered = image.broker(self.node_id());
        let own = registered.filter(|broker| broker.incarnation == self.run.0);
        if self.lifecycle.stop != Stop::No {
            self.advance_stop(own);
        } else if !self.setup.config.cluster.is_broker {
            let is_current = self.consensus.store().applied.term == self.consensus.term();
            if self.consensus.leader().is_some() && is_current {
                self.join(None);
            }
        } else if let Some(own) = own {
            self.join(Some(own));
            self.serve(own);
        } else if !self.lifecycle.has_joined {
            self.ask(Self::registration);
        } else if registered.is_some() {
            return Err(QuorumError::Superseded(self.node_id()));
        } else {
            self.complain("this broker was unregistered, and serves no partitions until it is restarted".to_owned());
        }
        Ok(())
    }

    fn join(&mut self, own: Option<&Broker>) {
        if !std::mem::replace(&mut self.lifecycle.has_joined, true) {
            self.effects.push(Effect::Reached(Milestone::Joined(own.map(|own| own.epoch))));
        }
    }

    fn registration(&self) -> Command {
        let config = &self.setup.config;
        let broker = Broker {
            id: config.node_id,
            incarnation: self.run.0,
            directories: self.setup.directories.clone(),
            rack: config.rack.clone(),
            endpoints: self.setup.endpoints.clone(),
            min_insync_replicas: config.topic_defaults.min_insync_replicas,
            ..Broker::default()
        };
        Command::RegisterBroker { broker, clean_epoch: self.setup.clean_epoch }
    }

    fn serve(&mut self, own: &Broker) {
        let (broker, broker_epoch, image) = (own.id, own.epoch, self.consensus.image());
        self.lifecycle.offline.retain(|id| {
            image.partition(*id).is_some_and(|it| it.replicas.contains(&broker) && !it.offline.contains(&broker))
        });
        if !self.lifecycle.offline.is_empty() {
            self.ask(|this| Command::FailReplicas { broker, broker_epoch, partitions: this.lifecycle.offline.clone() });
        } else if own.is_fenced && self.lifecycle.is_ready {
            self.ask(|_| Command::UnfenceBroker { broker, broker_epoch });
        }
        if !own.is_fenced && !std::mem::replace(&mut self.lifecycle.has_served, true) {
            self.effects.push(Effect::Reached(Milestone::Serving));
        }
    }

    fn advance_stop(&mut self, own: Option<&Broker>) {
        let voters = self.membership().voters().count();
        let has_majority = 2 * self.membership().voters().filter(|it| !self.peers.is_gone(it.node)).count() > voters;
        if let Stop::MovingPartitions { deadline } = self.lifecycle.stop {
            let has_heirs = self.image().brokers().any(|other| other.is_active() && other.id != self.node_id());
            let is_wanted = self.setup.config.cluster.controlled_shutdown_enable && has_heirs;
            match own.filter(|own| is_wanted && !own.is_shutting_down) {
                Some(own) if has_majority && self.now < deadline => {
                    return self.ask(|_| Command::ShutDownBroker { broker: own.id, broker_epoch: own.epoch });
                }
                Some(_) => tracing::warn!("stopping without handing partitions over: the quorum does not answer"),
                None => {}
            }
            self.lifecycle.stop = Stop::HandingOver { deadline: self.now + ticks(HANDOVER_TIMEOUT_MS) };
        }
        if let Stop::HandingOver { deadline } = self.lifecycle.stop {
            let linked =
                self.membership().voters().map(|it| it.raft_id()).filter(|id| self.peers.run_of(*id).is_some());
            let heir =
                linked.max_by_key(|id| (self.consensus.matched(*id), self.peers.get(id.node()).map(|it| it.answered)));
            // It stays for the election that it started, which may need its vote.
            let is_over = self.consensus.leader().is_some_and(|leader| leader != self.consensus.id());
            match heir.filter(|_| has_majority && !is_over && self.now < deadline) {
                Some(heir) if self.consensus.may_propose() => self.consensus.hand_over(heir),
                Some(_) => {}
                None => {
                    self.lifecycle.stop = Stop::Done;
                    self.effects.push(Effect::Reached(Milestone::Relieved));
                }
            }
        }
    }

    fn ask(&mut self, command: impl FnOnce(&Self) -> Command) {
        if !self.lifecycle.is_asking && self.now >= self.lifecycle.ask_at {
            self.lifecycle.is_asking = true;
            self.submit(None, Request::Change(command(self)));
        }
    }
}
