//! The connections between nodes on the controller listener, as the quorum's thread sees them.
//!
//! - A connection that falls behind, falls silent or sends something malformed is closed. The node dials again.
//! - Messages go both ways on any of them, because a node that is only a broker has no listener to dial.
//! - Only the end that dials shows its right to be a node. So a controller heeds an end that it dialled only while that
//!   has dialled in too, or as a leader from which it still has to learn who has the right.
//! - Only a connection that is refused outright says that a node is gone. A failed handshake or login says nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::Instant;

use super::carrier::{Carrier, is_refusal};
use super::gate::Caller;
use super::wire::{self, FRAME_MAX_BYTES, Share, WireError};
use super::{Input, Message, RunId, Target};
use crate::config::Address;
use crate::metadata::Image;
use crate::runtime::{self, LogThrottle};

/// What may wait to be written to one connection.
const QUEUE_MAX_FRAMES: usize = 4096;
const QUEUE_MAX_BYTES: usize = FRAME_MAX_BYTES + (32 << 20);
/// The same complaint is logged once in this time.
const COMPLAINT_INTERVAL_MS: u64 = 10_000;
/// A process that is dying hangs up too, so that is logged only when it has happened this often in a row.
const HANG_UPS_TO_COMPLAIN: usize = 3;

pub(super) type LinkId = u64;
pub(super) type Frame = (Vec<u8>, Share);

/// What the threads of the connections tell the quorum's.
pub(super) enum LinkEvent {
    Accepted(LinkId, Link),
    TurnedAway(IpAddr, WireError),
    /// A dialled one is set up, and is to be replaced at this time.
    Opened(LinkId, Option<Instant>),
    Received(LinkId, Box<Message>, Share),
    Ended(LinkId, WireError),
    Probed(Address, Option<io::Error>),
}

pub(super) enum Side {
    Accepted(Caller),
    /// With the greeting that opened it, which opens its successor too.
    Dialed(Address, Box<Message>),
}

/// Dropping it closes the connection, once the frames that wait are written.
pub(super) struct Link {
    queue: SyncSender<Frame>,
    queued_bytes: Arc<AtomicUsize>,
    /// For the log.
    name: String,
    side: Side,
    renew_at: Option<Instant>,
    /// Who speaks on it.
    run: Option<RunId>,
}

impl Link {
    pub fn new(name: String, side: Side) -> (Self, Receiver<Frame>) {
        let (queue, frames) = mpsc::sync_channel(QUEUE_MAX_FRAMES);
        (Self { queue, queued_bytes: Arc::default(), name, side, renew_at: None, run: None }, frames)
    }

    fn caller(&self) -> Option<&Caller> {
        if let Side::Accepted(caller) = &self.side { Some(caller) } else { None }
    }

    fn dialed(&self) -> Option<&Address> {
        if let Side::Dialed(address, _) = &self.side { Some(address) } else { None }
    }
}

/// Only the quorum's thread touches it. Nothing here blocks.
pub(super) struct Links {
    carrier: Arc<Carrier>,
    by_id: BTreeMap<LinkId, Link>,
    by_address: BTreeMap<Address, LinkId>,
    by_run: BTreeSet<(RunId, LinkId)>,
    probing: BTreeSet<Address>,
    hang_ups: BTreeMap<Address, usize>,
    /// The connection of the message being handled.
    current: Option<LinkId>,
    /// What the node has yet to be told.
    pub inputs: Vec<Input>,
    /// When each was logged. The throttle bounds their number.
    complaints: BTreeMap<String, u64>,
    throttle: LogThrottle,
}

impl Links {
    pub fn new(carrier: Arc<Carrier>) -> Self {
        let (by_id, by_address, by_run, probing, hang_ups, current, inputs, complaints, throttle) = Default::default();
        Self { carrier, by_id, by_address, by_run, probing, hang_ups, current, inputs, complaints, throttle }
    }

    /// Gives a message for the node, if the event is one. Its share is to be kept while it is handled.
    pub fn on_event(&mut self, event: LinkEvent, is_seated: bool) -> Option<(Message, Share)> {
        match event {
            // The right may have been revoked since the connection's thread asked.
            LinkEvent::Accepted(_, link) if self.objection_to(&link).is_some() => {}
            LinkEvent::Accepted(id, link) => drop(self.by_id.insert(id, link)),
            LinkEvent::TurnedAway(_, WireError::Ended(_)) => {}
            LinkEvent::TurnedAway(host, fault) => {
                self.complain(format!("closed a controller connection from {host}: {fault}"));
            }
            LinkEvent::Opened(id, renew_at) => {
                let link = self.by_id.get_mut(&id)?;
                link.renew_at = renew_at;
                self.hang_ups.remove(link.dialed()?);
            }
            LinkEvent::Received(id, message, share) => {
                let run = message.sender.run;
                let is_vouched_for = self.by_id.get(&id)?.caller().is_some() || self.is_vouched_for(run);
                if !is_vouched_for && (is_seated || !message.body.is_for_a_follower()) {
                    return None;
                }
                if *self.by_id.get_mut(&id)?.run.get_or_insert(run) == run {
                    self.by_run.insert((run, id));
                    self.current = Some(id);
                    return Some((*message, share));
                }
                self.close(id, Some("two nodes spoke on it"));
            }
            LinkEvent::Ended(id, fault) => self.on_end(id, &fault),
            LinkEvent::Probed(address, error) => {
                self.probing.remove(&address);
                self.inputs.extend(error.filter(is_refusal).map(|_| Input::Refused(address)));
            }
        }
        None
    }

    fn on_end(&mut self, id: LinkId, fault: &WireError) {
        let Some(link) = self.by_id.get(&id) else { return };
        match (fault, link.dialed().cloned()) {
            (WireError::Ended(error), dialed) => {
                self.close(id, None);
                if let Some(address) = dialed.filter(|_| is_refusal(error)) {
                    self.hang_ups.remove(&address);
                    self.inputs.push(Input::Refused(address));
                }
            }
            (WireError::HungUp, Some(address)) => {
                let count = self.hang_ups.entry(address).or_default();
                *count += 1;
                let fault = (*count >= HANG_UPS_TO_COMPLAIN).then(|| fault.to_string());
                self.close(id, fault.as_deref());
            }
            _ => self.close(id, Some(&fault.to_string())),
        }
    }

    /// Ends the links of those who have lost their right.
    pub fn on_image(&mut self, image: Arc<Image>) {
        self.carrier.gate.follow(image);
        let barred: Vec<_> = self.by_id.iter().filter_map(|(id, link)| Some((*id, self.objection_to(link)?))).collect();
        barred.into_iter().for_each(|(id, objection)| self.close(id, Some(&objection)));
    }

    /// Ends the links whose sessions are over, and dials the successors of those that will be.
    pub fn on_tick(&mut self, now: Instant) {
        let (mut over, mut aging) = (Vec::new(), Vec::new());
        for (id, link) in &mut self.by_id {
            match &link.side {
                Side::Accepted(caller) if caller.ends_at.is_some_and(|ends_at| ends_at <= now) => over.push(*id),
                Side::Dialed(address, greeting) if link.renew_at.take_if(|at| *at <= now).is_some() => {
                    aging.push((address.clone(), greeting.clone()));
                }
                _ => {}
            }
        }
        over.into_iter().for_each(|id| self.close(id, None));
        for (address, greeting) in aging {
            self.by_address.remove(&address);
            self.send(Target::Address(address), &greeting);
        }
    }

    pub fn send(&mut self, target: Target, message: &Message) {
        let id = match target {
            Target::Address(address) => self.by_address.get(&address).copied().or_else(|| self.dial(address, message)),
            // An older one may be dead without having said so.
            Target::Run(run) => self.links_of(run).next_back(),
            Target::Back => self.current,
        };
        let Some((id, link)) = id.and_then(|id| Some((id, self.by_id.get(&id)?))) else { return };
        let frame = match wire::encode_frame(message) {
            Ok(frame) => frame,
            Err(error) => return self.complain(format!("cannot send to {}: {error}", link.name)),
        };
        let share = Share::take(&link.queued_bytes, frame.len(), QUEUE_MAX_BYTES);
        match share.map(|share| link.queue.try_send((frame, share))) {
            // The threads of a connection that has ended are about to say why.
            Some(Ok(()) | Err(mpsc::TrySendError::Disconnected(_))) => {}
            _ => self.close(id, Some("it does not read what it is sent")),
        }
    }

    pub fn disconnect(&mut self, reason: &str) {
        if let Some(id) = self.current.take() {
            self.close(id, Some(reason));
        }
    }

    pub fn probe(&mut self, address: Address) {
        if !self.probing.contains(&address) && self.carrier.probe(address.clone()).is_ok() {
            self.probing.insert(address);
        }
    }

    /// Oldest first.
    fn links_of(&self, run: RunId) -> impl DoubleEndedIterator<Item = LinkId> {
        self.by_run.range((run, 0)..=(run, LinkId::MAX)).map(|(_, id)| *id)
    }

    fn is_vouched_for(&self, run: RunId) -> bool {
        !self.carrier.gate.is_guarded() || self.links_of(run).any(|id| self.by_id[&id].caller().is_some())
    }

    fn objection_to(&self, link: &Link) -> Option<String> {
        self.carrier.gate.objection(link.caller()?)
    }

    fn dial(&mut self, address: Address, greeting: &Message) -> Option<LinkId> {
        let (link, frames) = Link::new(address.to_string(), Side::Dialed(address.clone(), Box::new(greeting.clone())));
        let id = self.carrier.dial(address.clone(), frames).ok()?;
        self.by_id.insert(id, link);
        self.by_address.insert(address, id);
        Some(id)
    }

    fn close(&mut self, id: LinkId, fault: Option<&str>) {
        let Some(link) = self.by_id.remove(&id) else { return };
        if let Some(fault) = fault {
            self.complain(format!("closed the controller connection with {}: {fault}", link.name));
        }
        if let Some(address) = link.dialed().filter(|address| self.by_address.get(*address) == Some(&id)) {
            self.by_address.remove(address);
        }
        let Some(run) = link.run else { return };
        self.by_run.remove(&(run, id));
        let others: Vec<_> = self.links_of(run).collect();
        if others.is_empty() {
            self.inputs.push(Input::Lost(run));
        } else if link.caller().is_some() && !self.is_vouched_for(run) {
            others.into_iter().for_each(|id| self.close(id, None));
        }
    }

    fn complain(&mut self, complaint: String) {
        let now_ms = runtime::now().monotonic_ms;
        self.complaints.retain(|_, logged_ms| now_ms - *logged_ms < COMPLAINT_INTERVAL_MS);
        if !self.complaints.contains_key(&complaint)
            && let Some(suppressed) = self.throttle.admit(now_ms)
        {
            tracing::warn!("{complaint}{suppressed}");
            self.complaints.insert(complaint, now_ms);
        }
    }
}
