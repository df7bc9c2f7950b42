//! Raft, with writes that finish later and elections that follow a seed.
//!
//! - A vote or an acknowledgement leaves only once what it promises is on disk. Heartbeats and their answers promise
//!   nothing and leave at once, so a slow disk causes no election.
//! - The crate's own election timer, which draws from the thread's generator, never runs.

use std::collections::VecDeque;
use std::sync::Arc;

use raft::prelude::{ConfChange, HardState, Message, MessageType};
use raft::{INVALID_ID, RawNode, Ready, SnapshotStatus, StateRole, Storage};

use super::{Effect, Write, steps, ticks};
use crate::config::BrokerConfig;
use crate::metadata::{Delta, Image};
use crate::quorum::QuorumError;
use crate::quorum::members::{MemberChange, Membership, RaftId};
use crate::quorum::message::{Position, Step};
use crate::quorum::store::{self, Applied, Snapshot, Store, Stored};

/// How many terms the log may span. A restart adds few bytes, but replaying them visits every partition.
pub const TERMS_BETWEEN_SNAPSHOTS_MAX: u64 = 16;
/// The leader sends a member at most this many messages ahead of its answers, each of about this size.
const APPENDS_IN_FLIGHT_MAX: usize = 16;
const APPEND_BYTES: u64 = 1 << 20;
/// While more than this waits for the disk or for a majority, no more is taken on.
const BACKLOG_MAX_BYTES: u64 = 64 << 20;
const BACKLOG_MAX_ITEMS: usize = 4096;
const HEARTBEAT_MAX_TICKS: u64 = 4;
/// Between the campaigns of voters that lost their leader together.
const STAGGER_TICKS: u64 = 2;
/// Between trial campaigns, which cost nothing.
const RETRY_TICKS: std::ops::RangeInclusive<u64> = 3..=6;

/// A write that has not been reported as synced.
struct Unsynced {
    number: u64,
    /// The last of Raft's batches that it completes.
    ready: u64,
    has_vote: bool,
    has_entries: bool,
    size_bytes: u64,
    held: Vec<Message>,
}

pub struct Consensus {
    config: Arc<BrokerConfig>,
    node: RawNode<Store>,
    random: fastrand::Rng,
    /// How long this node bears a silent leader.
    patience_ticks: u64,
    /// Counts down while no leader is known.
    campaign_in_ticks: u64,
    unsynced: VecDeque<Unsynced>,
    writes: u64,
    sendable: Vec<Message>,
}

impl Consensus {
    pub fn new(config: Arc<BrokerConfig>, store: Store, mut random: fastrand::Rng) -> Result<Self, QuorumError> {
        let node = raw_node(&config, store)?;
        let (unsynced, sendable) = Default::default();
        let campaign_in_ticks = random.u64(RETRY_TICKS);
        let mut this =
            Self { config, node, random, patience_ticks: 0, campaign_in_ticks, unsynced, writes: 0, sendable };
        this.draw_patience();
        Ok(this)
    }

    pub fn id(&self) -> RaftId {
        RaftId(self.node.raft.id)
    }

    pub fn store(&self) -> &Store {
        self.node.store()
    }

    pub fn image(&self) -> &Arc<Image> {
        &self.store().applied.image
    }

    pub fn membership(&self) -> &Membership {
        &self.store().applied.membership
    }

    pub fn leader(&self) -> Option<RaftId> {
        Some(RaftId(self.node.raft.leader_id)).filter(|id| id.0 != INVALID_ID)
    }

    pub fn is_leader(&self) -> bool {
        self.node.raft.state == StateRole::Leader
    }

    pub fn term(&self) -> u64 {
        self.node.raft.term
    }

    pub fn last_index(&self) -> u64 {
        self.node.raft.raft_log.last_index()
    }

    pub fn commit_index(&self) -> u64 {
        self.node.raft.raft_log.committed
    }

    /// How much of the log a member is known to hold. Only the leader knows.
    pub fn matched(&self, member: RaftId) -> u64 {
        self.node.raft.prs().get(member.0).map_or(0, |progress| progress.matched)
    }

    /// Whether an applied `position` is part of the committed log. `None` if a snapshot has blurred that.
    pub fn has(&self, position: Position) -> Option<bool> {
        match self.store().term(position.index) {
            Ok(term) => Some(term == position.term),
            // That term's leader made the entry, and everything from there to the snapshot.
            Err(_) => (self.store().base_term == position.term).then_some(true),
        }
    }

    pub fn is_synced(&self) -> bool {
        self.unsynced.is_empty()
    }

    /// The only voter leads before its term is on disk. After a crash meanwhile, it would lead the same term again.
    pub fn is_term_synced(&self) -> bool {
        !self.unsynced.iter().any(|write| write.has_vote)
    }

    /// The crate asserts that a node which wins an election has no entries on their way to the disk.
    fn may_lead(&self) -> bool {
        !self.unsynced.iter().any(|write| write.has_entries)
    }

    pub fn may_propose(&self) -> bool {
        let unapplied = (self.last_index() - self.store().applied.index) as usize;
        let has_room = unapplied < BACKLOG_MAX_ITEMS && (self.node.raft.uncommitted_size() as u64) < BACKLOG_MAX_BYTES;
        self.is_leader() && self.node.raft.lead_transferee.is_none() && has_room
    }

    pub fn may_change_members(&self) -> bool {
        self.may_propose() && self.node.raft.apply_to_current_term() && !self.node.raft.has_pending_conf()
    }

    pub fn propose(&mut self, records: Vec<u8>) {
        self.node.propose(Vec::new(), records).expect("the caller asked whether it may propose");
    }

    pub fn propose_members(&mut self, change: &MemberChange) {
        let proposed = self.node.propose_conf_change(crate::quorum::encode(change), ConfChange::default());
        proposed.expect("the caller asked whether it may propose");
    }

    pub fn hand_over(&mut self, heir: RaftId) {
        self.node.transfer_leader(heir.0);
    }

    /// Starts a new cluster's log from `applied`.
    pub fn found(&mut self, applied: Applied, effects: &mut Vec<Effect>) -> Result<(), QuorumError> {
        let mut store = Store::empty(self.store().owner);
        store.state = self.store().state.clone();
        store.restart(applied);
        self.node = raw_node(&self.config, store)?;
        effects.push(Effect::Publish(self.image().clone(), Delta::default()));
        self.rewrite(effects).has_vote = true;
        self.campaign();
        Ok(())
    }

    /// Replaces all that is stored.
    pub fn write_base(&mut self, effects: &mut Vec<Effect>) {
        self.rewrite(effects);
    }

    /// Takes a step from a peer. The error says what is wrong with it.
    pub fn receive(&mut self, from: RaftId, term: u64, step: Step) -> Result<(), String> {
        let own = Position { index: self.last_index(), term: self.term() };
        steps::check(term, &step, own, self.is_leader(), &self.config)?;
        let is_wanted = match step {
            Step::Append { .. } | Step::Snapshot(_) | Step::Campaign { .. } => self.has_room_on_disk(),
            Step::Vote { .. } | Step::TakeOver => self.may_lead(),
            _ => true,
        };
        if is_wanted {
            // The crate refuses only answers from strangers, such as a member that was just removed.
            let _ = self.node.step(steps::to_raft(from, self.id(), term, step));
        }
        Ok(())
    }

    fn has_room_on_disk(&self) -> bool {
        self.unsynced.iter().map(|write| write.size_bytes).sum::<u64>() < BACKLOG_MAX_BYTES
            && self.unsynced.iter().map(|write| 1 + write.held.len()).sum::<usize>() < BACKLOG_MAX_ITEMS
    }

    pub fn tick(&mut self) {
        if self.is_leader() {
            self.node.tick();
            return;
        }
        self.node.raft.election_elapsed += 1;
        self.campaign_in_ticks = self.campaign_in_ticks.saturating_sub(1);
        let is_due = match self.leader() {
            Some(_) => self.node.raft.election_elapsed as u64 >= self.patience_ticks,
            None => self.campaign_in_ticks == 0,
        };
        if is_due && self.is_synced() {
            self.campaign();
        }
    }

    /// Ends the lease of a leader that is known to be dead. `rank` is this node's turn among the remaining voters.
    pub fn forget_leader(&mut self, rank: usize) {
        let term = self.term();
        self.node.raft.become_follower(term, INVALID_ID);
        self.campaign_in_ticks = rank as u64 * STAGGER_TICKS;
        if rank == 0 {
            self.campaign();
        }
    }

    fn campaign(&mut self) {
        if self.node.raft.promotable() && self.may_lead() {
            self.campaign_in_ticks = self.random.u64(RETRY_TICKS);
            self.node.campaign().expect("a voter may always campaign");
        }
    }

    /// The only voter has nobody to wait for.
    pub fn lead_if_alone(&mut self) {
        if !self.is_leader() && self.membership().voters().count() == 1 {
            self.campaign();
        }
    }

    fn draw_patience(&mut self) {
        let spread_ticks = ticks(self.config.cluster.quorum_election_timeout_ms);
        self.patience_ticks = self.node.raft.election_timeout() as u64 + self.random.u64(..spread_ticks);
    }

    pub fn on_synced(&mut self, number: u64) {
        while let Some(write) = self.unsynced.pop_front_if(|write| write.number <= number) {
            self.node.on_persist_ready(write.ready);
            self.sendable.extend(write.held);
        }
        self.note_applied();
    }

    /// Carries out all that Raft has decided. Gives each message that may leave, with its receiver and term.
    pub fn advance(&mut self, effects: &mut Vec<Effect>) -> Result<Vec<(RaftId, u64, Step)>, QuorumError> {
        while self.node.has_ready() {
            let mut ready = self.node.ready();
            self.save(&ready, effects)?;
            let (committed, number) = (ready.take_committed_entries(), ready.number());
            let (own, promises) = (ready.take_messages(), ready.take_persisted_messages());
            self.node.advance_append_async(ready);
            match self.unsynced.back_mut() {
                Some(write) => write.ready = number,
                None => self.node.on_persist_ready(number),
            }

            // A leader may write and send at once, but not in a term that a crash could make it use again.
            let is_term_unsynced = !self.is_term_synced();
            own.into_iter().for_each(|message| self.send(message, is_term_unsynced));
            for message in promises {
                let must_wait = message.msg_type != MessageType::MsgHeartbeatResponse;
                self.send(message, must_wait);
            }

            let (delta, changes) = self.node.mut_store().applied.advance(Vec::new(), &committed, &self.config)?;
            effects.extend(delta.map(|delta| Effect::Publish(self.image().clone(), delta)));
            changes.iter().try_for_each(|change| self.change_members(change))?;
            self.note_applied();
        }
        let translate = |message: Message| Some((RaftId(message.to), message.term, steps::from_raft(&message)?));
        Ok(self.sendable.drain(..).filter_map(translate).collect())
    }

    fn send(&mut self, message: Message, must_wait: bool) {
        if message.msg_type == MessageType::MsgSnapshot {
            // If it is lost, the member refuses the entries that follow, and gets another.
            self.node.report_snapshot(message.to, SnapshotStatus::Finish);
        }
        match self.unsynced.back_mut().filter(|_| must_wait) {
            Some(write) => write.held.push(message),
            None => self.sendable.push(message),
        }
    }

    fn change_members(&mut self, change: &MemberChange) -> Result<(), QuorumError> {
        self.node.apply_conf_change(&change.to_raft())?;
        if self.node.raft.state != StateRole::Follower && !self.node.raft.promotable() {
            let term = self.term();
            self.node.raft.become_follower(term, INVALID_ID);
        }
        Ok(())
    }

    /// A snapshot is applied before it is synced, and the crate must not hear of it until then.
    fn note_applied(&mut self) {
        let index = self.store().applied.index.min(self.node.raft.raft_log.persisted);
        if index > self.node.raft.raft_log.applied {
            self.node.advance_apply_to(index);
        }
    }

    fn save(&mut self, ready: &Ready, effects: &mut Vec<Effect>) -> Result<(), QuorumError> {
        let store = self.node.mut_store();
        let before = store.state.clone();
        let state = ready.hs().unwrap_or(&before).clone();
        let has_vote = (state.term, state.vote) != (before.term, before.vote);
        store.state = state.clone();

        let has_snapshot = !ready.snapshot().is_empty();
        if has_snapshot {
            let applied = Applied::from_snapshot(&Snapshot::of(ready.snapshot()), &self.config)?;
            effects.push(Effect::Publish(applied.image.clone(), Delta::between(&store.applied.image, &applied.image)));
            store.restart(applied);
        }
        store.append(ready.entries());

        // A tear must leave neither an entry of an unrecorded term, nor a commit index ahead of its entries.
        let vote = has_vote.then(|| Stored::state(&HardState { commit: before.commit, ..state.clone() }));
        let commit = (state.commit != before.commit).then(|| Stored::state(&state));
        let frames: Vec<Stored> =
            vote.into_iter().chain(ready.entries().iter().map(Stored::entry)).chain(commit).collect();
        if ready.must_sync() {
            let write = if has_snapshot { self.rewrite(effects) } else { self.write(frames, false, effects) };
            (write.has_vote, write.has_entries) = (has_vote, has_snapshot || !ready.entries().is_empty());
            write.size_bytes = store::size_bytes(ready.entries()) + ready.snapshot().data.len() as u64;
        } else if !frames.is_empty() {
            effects.push(Effect::Write(Write { frames, replaces_all: false, sync: None }));
        }

        if has_vote {
            // An election is under way, and gets time to finish.
            let election_ticks = ticks(self.config.cluster.quorum_election_timeout_ms);
            self.campaign_in_ticks = self.random.u64(election_ticks.div_ceil(2)..=election_ticks);
            self.draw_patience();
        }
        Ok(())
    }

    /// Keeps the log short, and with it the next start.
    pub fn snapshot_if_due(&mut self, effects: &mut Vec<Effect>) {
        let Store { applied, base_term, added_bytes, .. } = self.store();
        let is_large = *added_bytes >= self.config.metadata_snapshot_threshold_bytes.max(1);
        let is_old = applied.term - base_term >= TERMS_BETWEEN_SNAPSHOTS_MAX;
        let is_told = self.node.raft.raft_log.applied == applied.index;
        let has_gain = self.store().first_index().is_ok_and(|first| first <= applied.index);
        if (is_large || is_old) && is_told && has_gain {
            self.rewrite(effects);
        }
    }

    fn rewrite(&mut self, effects: &mut Vec<Effect>) -> &mut Unsynced {
        let frames = self.node.mut_store().compact();
        self.write(frames, true, effects)
    }

    fn write(&mut self, frames: Vec<Stored>, replaces_all: bool, effects: &mut Vec<Effect>) -> &mut Unsynced {
        self.writes += 1;
        let number = self.writes;
        effects.push(Effect::Write(Write { frames, replaces_all, sync: Some(number) }));
        let write = Unsynced { number, ready: 0, has_vote: false, has_entries: false, size_bytes: 0, held: Vec::new() };
        self.unsynced.push_back_mut(write)
    }
}

fn raw_node(config: &BrokerConfig, store: Store) -> Result<RawNode<Store>, QuorumError> {
    let election_tick = ticks(config.cluster.quorum_fetch_timeout_ms).max(4) as usize;
    // The answers to heartbeats keep the brokers' sessions alive too.
    let session_ticks = ticks(config.cluster.broker_session_timeout_ms);
    let settings = raft::Config {
        id: RaftId::new(store.owner.node, store.owner.directory).0,
        applied: store.applied.index,
        election_tick,
        heartbeat_tick: (election_tick as u64).min(session_ticks).div_ceil(10).min(HEARTBEAT_MAX_TICKS) as usize,
        pre_vote: true,
        check_quorum: true,
        max_size_per_msg: APPEND_BYTES,
        max_inflight_msgs: APPENDS_IN_FLIGHT_MAX,
        // Any limit makes the crate count. `may_propose` enforces ours, before a command is decided.
        max_uncommitted_size: u64::MAX / 2,
        ..raft::Config::default()
    };
    Ok(RawNode::new(&settings, store, &slog::Logger::root(slog::Discard, slog::o!()))?)
}
