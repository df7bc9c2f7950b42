//! The faults, and the tolerance that they keep to.
//!
//! With `min.insync.replicas=2`, an acknowledged record survives:
//!
//! - Any delays, drops, partitions, pauses, controlled shutdowns, reassignments and kills, of all nodes at once too.
//! - One loss at a time: a power cut, a wiped disk, or a cancelled move, which discards the new replicas' copies.
//!
//! A loss may strike only a whole cluster: every node that died has registered again, each partition has two replicas
//! that are in sync or eligible, and the three voters know one another. Until it is whole again no other node may die,
//! because the controller cannot tell a kill, which loses nothing, from a power cut.

use kafka_protocol::ResponseError;
use ringway::controller::Command;
use ringway::quorum::Input;

use crate::network::{NODES_MAX, Party, Plane, Weather, node_id};
use crate::node::{End, Node};
use crate::world::{PARTITIONS, VOTERS, World, place_of, state_of};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    Weather,
    /// One direction between two nodes.
    Cut,
    /// All that one node sends to the others, or gets from them, or both.
    Isolation,
    Pause,
    Kill,
    KillAll,
    PowerCut,
    Wipe,
    Shutdown,
    Move,
    CancelledMove,
    Election,
}

/// Each with its weight.
pub const FAULTS: [(Fault, usize); 12] = [
    (Fault::Weather, 3),
    (Fault::Cut, 4),
    (Fault::Isolation, 4),
    (Fault::Pause, 3),
    (Fault::Kill, 4),
    (Fault::KillAll, 1),
    (Fault::PowerCut, 4),
    (Fault::Wipe, 3),
    (Fault::Shutdown, 3),
    (Fault::Move, 4),
    (Fault::CancelledMove, 2),
    (Fault::Election, 2),
];

pub struct Faults {
    /// Each seed leaves some kinds out, so that the others come in runs that an even mix would hardly make.
    menu: Vec<Fault>,
    gap_max_ms: u64,
    next_ms: u64,
    /// Whether the cluster has yet to recover from a loss.
    is_exposed: bool,
    /// The token of a cancellation that may still take effect.
    cancellation: Option<u64>,
    /// The partition whose move is cancelled next. Most moves end sooner than the next fault would come.
    regretted: Option<usize>,
}

impl Faults {
    pub fn new(random: &mut fastrand::Rng) -> Self {
        let chosen = FAULTS.into_iter().filter(|(fault, _)| *fault == Fault::Weather || random.u8(..3) > 0);
        let menu = chosen.flat_map(|(fault, weight)| std::iter::repeat_n(fault, weight)).collect();
        let (next_ms, is_exposed, cancellation, regretted) = Default::default();
        Self { menu, gap_max_ms: random.u64(300..1500), next_ms, is_exposed, cancellation, regretted }
    }

    pub fn on_outcome(&mut self, token: u64, error: Option<ResponseError>) {
        self.cancellation.take_if(|awaited| *awaited == token && error != Some(ResponseError::RequestTimedOut));
    }
}

impl World {
    /// Brings the next fault about, if it is due and within the tolerance.
    pub fn strike(&mut self) {
        if self.network.now_ms < self.faults.next_ms {
            return;
        }
        let is_whole = self.is_whole();
        self.faults.is_exposed &= !is_whole;
        let random = &mut self.network.random;
        let (fault, partition) = match self.faults.regretted.take() {
            Some(partition) => (Fault::CancelledMove, partition),
            None => (self.faults.menu[random.usize(..self.faults.menu.len())], random.usize(..PARTITIONS)),
        };
        let party = random.usize(..self.nodes.len());
        let node = &self.nodes[party];
        let is_possible = match fault {
            _ if node.quorum.is_none() || node.paused_until_ms > self.network.now_ms => false,
            Fault::Kill | Fault::KillAll => !self.faults.is_exposed,
            Fault::PowerCut | Fault::Wipe => is_whole,
            Fault::CancelledMove => {
                is_whole && state_of(&self.ledger.image, partition).is_some_and(|it| it.is_reassigning())
            }
            Fault::Shutdown => node.broker_epoch.is_some(),
            _ => true,
        };
        if is_possible {
            self.faults.next_ms = self.network.now_ms + random.u64(..self.faults.gap_max_ms);
            if fault == Fault::Move && self.faults.menu.contains(&Fault::CancelledMove) && random.bool() {
                (self.faults.regretted, self.faults.next_ms) =
                    (Some(partition), self.network.now_ms + random.u64(..100));
            }
            self.faults.is_exposed |= matches!(fault, Fault::PowerCut | Fault::Wipe | Fault::CancelledMove);
            self.note(format_args!("fault {fault:?} at node {party}"));
            self.ledger.count(&format!("{fault:?}"));
            self.inflict(fault, party, partition);
        }
    }

    fn inflict(&mut self, fault: Fault, party: Party, partition: usize) {
        let (token, count) = (self.network.new_id(), self.nodes.len());
        let random = &mut self.network.random;
        let until_ms = self.network.now_ms + random.u64(100..2500);
        let reassign = |target| {
            let (topic, index) = place_of(partition);
            Command::Reassign { moves: vec![(topic.to_owned(), vec![(index, target)])], may_change_factor: true }
        };
        match fault {
            Fault::Weather => {
                let [dropped, delayed, repeated] = [40, 100, 500].map(|most| random.u32(..most) >> random.u32(..3));
                self.network.weather = Weather { dropped, delayed, repeated };
            }
            Fault::Cut => {
                let other = (party + random.usize(1..count)) % count;
                self.cut(vec![(party, other)], until_ms);
            }
            Fault::Isolation => {
                let others = (0..NODES_MAX).filter(|other| *other != party);
                let ways = [0..1, 1..2, 0..2][random.usize(..3)].clone();
                let links = others.flat_map(|other| [(party, other), (other, party)][ways.clone()].to_vec());
                self.cut(links.collect(), until_ms);
            }
            Fault::Pause => self.nodes[party].paused_until_ms = until_ms,
            Fault::Kill => self.end(party, End::Kill),
            Fault::KillAll => (0..count).for_each(|party| self.end(party, End::Kill)),
            Fault::PowerCut => self.end(party, End::PowerCut),
            Fault::Wipe => self.end(party, End::Wipe),
            Fault::Shutdown => self.step(party, party, Input::Stop),
            Fault::Move => {
                let mut target: Vec<_> = (0..count).map(node_id).collect();
                random.shuffle(&mut target);
                target.truncate([2, 3, 3, 3, 4][random.usize(..5)]);
                self.submit(party, token, reassign(Some(target)));
            }
            Fault::CancelledMove => {
                self.faults.cancellation = Some(token);
                self.submit(party, token, reassign(None));
            }
            Fault::Election => self.submit(party, token, Command::ElectLeaders { is_unclean: false, partitions: None }),
        }
    }

    fn cut(&mut self, links: Vec<(Party, Party)>, until_ms: u64) {
        let planes = [&[Plane::Control][..], &[Plane::Data], &[Plane::Control, Plane::Data]];
        for &plane in planes[self.network.random.usize(..planes.len())] {
            self.network.cuts.extend(links.iter().map(|&(from, to)| ((from, to, plane), until_ms)));
        }
    }

    fn is_whole(&self) -> bool {
        let image = &self.ledger.image;
        let is_registered = |(party, node): (Party, &Node)| {
            let is_dead = node.quorum.is_none() && node.last_end != End::Clean;
            !is_dead && image.broker(node_id(party)).map(|broker| &broker.incarnation) == node.runs.last()
        };
        let has_two_copies = |it| state_of(image, it).is_some_and(|state| state.isr.len() + state.eligible.len() >= 2);
        self.faults.cancellation.is_none()
            && self.nodes.iter().enumerate().all(is_registered)
            && (0..PARTITIONS).all(has_two_copies)
            && self.has_all_voters()
    }

    /// Whether each voter has applied its own seat, and the three agree. A wiped one has a seat only once it is new.
    pub fn has_all_voters(&self) -> bool {
        let voters_at = |node: &Node| {
            let voters = node.quorum.iter().flat_map(|quorum| quorum.membership().voters());
            voters.map(|voter| voter.raft_id()).collect::<Vec<_>>()
        };
        let first = voters_at(&self.nodes[0]);
        let is_seated = |node: &Node| node.quorum.as_ref().is_some_and(|quorum| quorum.is_voter());
        self.nodes[..VOTERS].iter().all(is_seated) && self.nodes[1..VOTERS].iter().all(|node| voters_at(node) == first)
    }
}
