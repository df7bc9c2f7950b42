//! Takes this node's requests to the leader, and answers each once its outcome is in this node's image.
//!
//! The leader answers at once, with the place in the log on which the outcome depends. This node's own log then tells
//! whether it holds. So a change of leader leaves only those requests in doubt whose answer was lost.

use std::collections::{BTreeMap, VecDeque};

use kafka_protocol::ResponseError;

use super::{Effect, QuorumNode, Target, ticks};
use crate::controller::Outcome;
use crate::protocol::ApiError;
use crate::quorum::message::{Body, Position, Request, RunId, Verdict};

/// How many requests of one node may be under way.
pub const REQUESTS_MAX: usize = 1024;
/// How long a request may wait for a leader and a majority.
const REQUEST_TIMEOUT_MS: u64 = 30_000;
/// How long the leader's answer may take, which waits for no disk.
const ANSWER_TIMEOUT_MS: u64 = 5000;
/// How long it may still take once that node no longer leads.
const LAST_WORDS_MS: u64 = 200;

struct Pending {
    /// `None` for the broker's own lifecycle.
    token: Option<u64>,
    request: Request,
    deadline: u64,
}

struct Sent {
    pending: Pending,
    to: RunId,
    until: u64,
}

#[derive(Default)]
pub struct Requests {
    unsent: VecDeque<Pending>,
    /// Nothing is sent before this tick, because the leader has just turned a request away.
    paused_until: u64,
    sent: BTreeMap<u64, Sent>,
    decided: Vec<(Pending, Verdict)>,
    last_id: u64,
}

impl Requests {
    pub fn is_empty(&self) -> bool {
        self.unsent.is_empty() && self.sent.is_empty() && self.decided.is_empty()
    }
}

impl QuorumNode {
    pub(super) fn submit(&mut self, token: Option<u64>, request: Request) {
        let pending = Pending { token, request, deadline: self.now + ticks(REQUEST_TIMEOUT_MS) };
        let Requests { unsent, sent, decided, .. } = &mut self.requests;
        if token.is_some() && unsent.len() + sent.len() + decided.len() >= REQUESTS_MAX {
            self.give_up(pending, "Too many changes to the metadata are waiting. Try again.");
        } else {
            unsent.push_back(pending);
        }
    }

    pub(super) fn dispatch_requests(&mut self) {
        while self.consensus.may_propose()
            && let Some(pending) = self.requests.unsent.pop_front()
        {
            let verdict = self.decide(pending.request.clone()).expect("it may propose");
            self.requests.decided.push((pending, verdict));
        }
        let Some(to) = self.leader_run().filter(|_| self.now >= self.requests.paused_until) else { return };
        while let Some(pending) = self.requests.unsent.pop_front() {
            self.requests.last_id += 1;
            let id = self.requests.last_id;
            self.send(Target::Run(to), Body::Request { id, request: pending.request.clone() });
            self.requests.sent.insert(id, Sent { pending, to, until: self.now + ticks(ANSWER_TIMEOUT_MS) });
        }
    }

    fn leader_run(&self) -> Option<RunId> {
        self.peers.run_of(self.consensus.leader()?)
    }

    pub(super) fn on_answer(&mut self, id: u64, verdict: Option<Verdict>) -> Result<(), String> {
        let Some(sent) = self.requests.sent.get(&id) else { return Ok(()) };
        if verdict.iter().flat_map(|it| &it.outcome).any(|outcome| !sent.pending.request.is_answered_by(outcome)) {
            return Err("its answer does not fit the request".to_owned());
        }
        let Sent { pending, .. } = self.requests.sent.remove(&id).expect("it was just found");
        match verdict {
            Some(verdict) => self.requests.decided.push((pending, verdict)),
            None => {
                self.requests.paused_until = self.now + 1;
                self.requests.unsent.push_back(pending);
            }
        }
        Ok(())
    }

    pub(super) fn resolve_requests(&mut self) {
        let applied = &self.consensus.store().applied;
        let (index, term) = (applied.index, applied.term);
        let is_settled = |(_, verdict): &mut (Pending, Verdict)| verdict.index <= index || verdict.term < term;
        let settled: Vec<_> = self.requests.decided.extract_if(.., is_settled).collect();
        for (pending, verdict) in settled {
            let position = Position { index: verdict.index, term: verdict.term };
            match if position.index > index { Some(false) } else { self.consensus.has(position) } {
                Some(true) => self.answer(pending, verdict.outcome),
                Some(false) => self.requests.unsent.push_back(pending),
                None => self.repeat_or_give_up(pending),
            }
        }
    }

    pub(super) fn expire_requests(&mut self) {
        let (now, leader) = (self.now, self.leader_run());
        for sent in self.requests.sent.values_mut().filter(|sent| Some(sent.to) != leader) {
            sent.until = sent.until.min(now + ticks(LAST_WORDS_MS));
        }
        let unanswered: Vec<_> = self.requests.sent.extract_if(.., |_, sent| sent.until <= now).collect();
        for (_, Sent { pending, to, .. }) in unanswered {
            // Most likely it went to a leader that was already dead. Apache's brokers also ask the successor.
            if Some(to) != leader && pending.request.is_from_client() {
                self.requests.unsent.push_back(pending);
            } else {
                self.repeat_or_give_up(pending);
            }
        }

        let Requests { unsent, decided, .. } = &mut self.requests;
        let (mut late, waiting): (VecDeque<_>, _) = unsent.drain(..).partition(|pending| pending.deadline <= now);
        *unsent = waiting;
        late.extend(decided.extract_if(.., |(pending, _)| pending.deadline <= now).map(|(pending, _)| pending));
        for pending in late {
            self.give_up(pending, "A majority of the controllers did not answer in time.");
        }
    }

    fn repeat_or_give_up(&mut self, pending: Pending) {
        if pending.request.is_repeatable() && self.now < pending.deadline {
            self.requests.unsent.push_back(pending);
        } else {
            self.give_up(pending, "The controller was lost before it answered. The change may have been made.");
        }
    }

    fn give_up(&mut self, pending: Pending, message: &'static str) {
        self.answer(pending, Err(ApiError::new(ResponseError::RequestTimedOut, message)));
    }

    fn answer(&mut self, pending: Pending, outcome: Result<Outcome, ApiError>) {
        match pending.token {
            Some(token) => self.effects.push(Effect::Answer { token, outcome }),
            None => self.lifecycle.on_answer(self.now, outcome.is_ok()),
        }
    }
}
