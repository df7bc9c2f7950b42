//! Translates between the `raft` crate's messages and ours.
//!
//! The crate trusts its peers, and panics on what a correct one would never send. So all of that is refused here.

use raft::prelude::{Message, MessageType};

use crate::config::BrokerConfig;
use crate::metadata::Record;
use crate::quorum::members::RaftId;
use crate::quorum::message::{Position, Step};
use crate::quorum::store::{Applied, Payload, Snapshot};

/// Far beyond any real term or index, and far from overflow.
const NUMBER_MAX: u64 = 1 << 60;

/// The context by which the crate marks a campaign that the leader asked for.
const HANDOVER: &[u8] = raft::CAMPAIGN_TRANSFER;

/// Gives `None` for a kind of message that stays within a node.
pub fn from_raft(message: &Message) -> Option<Step> {
    let Message { index, log_term, commit, commit_term, reject, msg_type, .. } = *message;
    let (last, committed) = (Position { index, term: log_term }, Position { index: commit, term: commit_term });
    Some(match msg_type {
        MessageType::MsgAppend => {
            let entries = message.entries.iter().map(|entry| (entry.term, Payload::of(entry))).collect();
            Step::Append { after: last, entries, commit }
        }
        MessageType::MsgAppendResponse => Step::Appended {
            index,
            mismatch: reject.then_some(Position { index: message.reject_hint, ..last }),
            commit,
        },
        MessageType::MsgHeartbeat => Step::Heartbeat { commit },
        MessageType::MsgHeartbeatResponse => Step::Alive { commit },
        MessageType::MsgRequestVote | MessageType::MsgRequestPreVote => {
            let is_trial = msg_type == MessageType::MsgRequestPreVote;
            Step::Campaign { is_trial, is_handover: message.context == HANDOVER, last, commit: committed }
        }
        MessageType::MsgRequestVoteResponse | MessageType::MsgRequestPreVoteResponse => {
            let is_trial = msg_type == MessageType::MsgRequestPreVoteResponse;
            Step::Vote { is_trial, is_granted: !reject, commit: committed }
        }
        MessageType::MsgSnapshot => Step::Snapshot(Snapshot::of(message.get_snapshot())),
        MessageType::MsgTimeoutNow => Step::TakeOver,
        _ => return None,
    })
}

pub fn to_raft(from: RaftId, to: RaftId, term: u64, step: Step) -> Message {
    let base = |msg_type| Message { msg_type, from: from.0, to: to.0, term, ..Message::default() };
    match step {
        Step::Append { after, entries, commit } => {
            let entries = entries.into_iter().zip(after.index + 1..);
            let entries = entries.map(|((term, payload), index)| payload.into_entry(index, term)).collect();
            Message { index: after.index, log_term: after.term, entries, commit, ..base(MessageType::MsgAppend) }
        }
        Step::Appended { index, mismatch, commit } => {
            let Position { index: reject_hint, term: log_term } = mismatch.unwrap_or_default();
            let reject = mismatch.is_some();
            Message { index, commit, reject, reject_hint, log_term, ..base(MessageType::MsgAppendResponse) }
        }
        Step::Heartbeat { commit } => Message { commit, ..base(MessageType::MsgHeartbeat) },
        Step::Alive { commit } => Message { commit, ..base(MessageType::MsgHeartbeatResponse) },
        Step::Campaign { is_trial, is_handover, last, commit } => Message {
            index: last.index,
            log_term: last.term,
            commit: commit.index,
            commit_term: commit.term,
            context: if is_handover { HANDOVER.into() } else { Default::default() },
            ..base(if is_trial { MessageType::MsgRequestPreVote } else { MessageType::MsgRequestVote })
        },
        Step::Vote { is_trial, is_granted, commit } => Message {
            reject: !is_granted,
            commit: commit.index,
            commit_term: commit.term,
            ..base(if is_trial { MessageType::MsgRequestPreVoteResponse } else { MessageType::MsgRequestVoteResponse })
        },
        Step::Snapshot(snapshot) => {
            Message { snapshot: Some(snapshot.to_raft()).into(), ..base(MessageType::MsgSnapshot) }
        }
        Step::TakeOver => base(MessageType::MsgTimeoutNow),
    }
}

/// Checks a step against itself, and against the receiver's term and last index.
pub fn check(term: u64, step: &Step, own: Position, is_leader: bool, config: &BrokerConfig) -> Result<(), String> {
    let require = |holds: bool, problem: &str| if holds { Ok(()) } else { Err(problem.to_owned()) };
    let is_place = |index: u64, its_term: u64| (1..NUMBER_MAX).contains(&index) && (1..=term).contains(&its_term);
    require((1..NUMBER_MAX).contains(&term), "its term is out of range")?;
    match step {
        Step::Append { after, entries, .. } => {
            let terms = [after.term].into_iter().chain(entries.iter().map(|(term, _)| *term)).chain([term]);
            require(is_place(after.index, after.term) && terms.is_sorted(), "its entries are out of order")?;
            entries.iter().try_for_each(|(_, payload)| match payload {
                Payload::Records(bytes) => Record::decode_all(bytes).map(drop).map_err(|error| error.to_string()),
                Payload::Members(_) => Ok(()),
            })
        }
        // A leader that crashed may lack entries that it had sent, but then it no longer leads that term.
        Step::Appended { index, mismatch, .. } => require(
            (!is_leader || term != own.term || *index <= own.index)
                && mismatch.is_none_or(|hint| hint.index < NUMBER_MAX),
            "it acknowledges entries that were never sent",
        ),
        Step::Heartbeat { commit } => require(
            term < own.term || *commit <= own.index,
            "it counts on entries that this node's metadata log lacks. If the log was restored from an old copy, \
             stop this node and remove the log, and it will join again",
        ),
        Step::Snapshot(snapshot) => {
            require(
                is_place(snapshot.index, snapshot.term) && snapshot.membership.is_sound(),
                "its snapshot is unsound",
            )?;
            Applied::from_snapshot(snapshot, config).map(drop).map_err(|error| error.to_string())
        }
        Step::Alive { .. } | Step::Campaign { .. } | Step::Vote { .. } | Step::TakeOver => Ok(()),
    }
}
