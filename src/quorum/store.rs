//! Raft's state: as frames for the disk, and as the copy in memory that Raft reads.
//!
//! - The first frame is the base, with the snapshot. Replacing all frames drops the covered entries in one step.
//! - Every prefix of the frames is a sound state, so a crash may cut the unsynced ones anywhere.
//! - The image changes only by applying committed entries, as they were stored. A restart rebuilds the same one.

use std::sync::Arc;

use bytes::Bytes;
use raft::prelude::{Entry, EntryType, HardState};
use raft::{GetEntriesContext, RaftState, StorageError};
use serde::{Deserialize, Serialize};

use super::members::{MemberChange, Membership};
use super::{QuorumError, blob};
use crate::config::BrokerConfig;
use crate::metadata::{Delta, Image, Record};
use crate::types::{DirectoryId, NodeId};

/// What an entry takes beside its payload, so that empty ones too lead to a snapshot.
const ENTRY_OVERHEAD_BYTES: u64 = 32;
/// Beyond any term or index that a peer may send, and still far from overflow.
const STORED_NUMBER_MAX: u64 = 1 << 62;

/// Whose log this is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Owner {
    pub node: NodeId,
    /// The id of the log folder that holds it.
    pub folder: DirectoryId,
    /// Drawn with the log, not with the folder: a node that lost only the log must not vote as its old self either.
    pub directory: DirectoryId,
}

/// The effect of all entries up to an index.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Snapshot {
    pub index: u64,
    pub term: u64,
    pub membership: Membership,
    #[serde(with = "blob")]
    pub records: Bytes,
}

/// What one entry does.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Payload {
    /// The encoded records of one command, which a crash keeps or loses together.
    Records(#[serde(with = "blob")] Bytes),
    Members(MemberChange),
}

/// One frame of the log, in postcard. As with records, a variant is frozen, and new ones go at the end.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Stored {
    /// Without a snapshot, the node has not joined a cluster yet.
    Base {
        owner: Owner,
        snapshot: Option<Snapshot>,
    },
    /// Replaces any entries from its index on.
    Entry {
        index: u64,
        term: u64,
        payload: Payload,
    },
    State {
        term: u64,
        vote: u64,
        commit: u64,
    },
}

impl Payload {
    /// A change of members travels in the context, so that Raft has no protobuf from a peer to decode.
    pub(super) fn into_entry(self, index: u64, term: u64) -> Entry {
        let entry = Entry { index, term, ..Entry::default() };
        match self {
            Self::Records(data) => Entry { data, ..entry },
            Self::Members(change) => {
                Entry { entry_type: EntryType::EntryConfChange, context: super::encode(&change).into(), ..entry }
            }
        }
    }

    pub(super) fn of(entry: &Entry) -> Self {
        match entry.entry_type {
            EntryType::EntryNormal => Self::Records(entry.data.clone()),
            _ => Self::Members(postcard::from_bytes(&entry.context).expect("this node encoded it")),
        }
    }
}

impl Stored {
    pub(super) fn entry(entry: &Entry) -> Self {
        Self::Entry { index: entry.index, term: entry.term, payload: Payload::of(entry) }
    }

    pub(super) fn state(state: &HardState) -> Self {
        Self::State { term: state.term, vote: state.vote, commit: state.commit }
    }
}

/// The state after the last applied entry.
#[derive(Default)]
pub(super) struct Applied {
    pub index: u64,
    pub term: u64,
    pub image: Arc<Image>,
    pub membership: Membership,
}

impl Applied {
    pub fn from_snapshot(snapshot: &Snapshot, config: &BrokerConfig) -> Result<Self, QuorumError> {
        let (image, _) = Image::default().apply(Record::decode_all(&snapshot.records)?, config)?;
        let Snapshot { index, term, membership, .. } = snapshot;
        Ok(Self { index: *index, term: *term, image: Arc::new(image), membership: membership.clone() })
    }

    fn to_snapshot(&self) -> Snapshot {
        let records = Record::encode_all(&self.image.to_records()).into();
        Snapshot { index: self.index, term: self.term, membership: self.membership.clone(), records }
    }

    /// Applies `entries` after `records`. Gives the delta, unless there was no record, and the changes of members.
    pub fn advance(
        &mut self,
        mut records: Vec<Record>,
        entries: &[Entry],
        config: &BrokerConfig,
    ) -> Result<(Option<Delta>, Vec<MemberChange>), QuorumError> {
        let mut changes = Vec::new();
        for entry in entries {
            match Payload::of(entry) {
                Payload::Records(bytes) => records.extend(Record::decode_all(&bytes)?),
                Payload::Members(change) => changes.push(change),
            }
            (self.index, self.term) = (entry.index, entry.term);
        }
        changes.iter().for_each(|change| self.membership.apply(change));
        if records.is_empty() {
            return Ok((None, changes));
        }
        let (image, delta) = self.image.apply(records, config)?;
        self.image = Arc::new(image);
        Ok((Some(delta), changes))
    }
}

/// What has been written, or is on its way to the disk.
pub(super) struct Store {
    pub owner: Owner,
    pub state: HardState,
    pub applied: Applied,
    base_index: u64,
    pub base_term: u64,
    entries: Vec<Entry>,
    /// The size of the entries that were added since the base was written.
    pub added_bytes: u64,
}

impl Store {
    pub fn empty(owner: Owner) -> Self {
        let (state, applied, entries) = Default::default();
        Self { owner, state, applied, base_index: 0, base_term: 0, entries, added_bytes: 0 }
    }

    /// Gives `None` if there are no frames.
    pub fn load(frames: Vec<Stored>, config: &BrokerConfig) -> Result<Option<Self>, QuorumError> {
        let mut frames = frames.into_iter();
        let (mut store, snapshot) = match frames.next() {
            None => return Ok(None),
            Some(Stored::Base { owner, snapshot }) => (Self::empty(owner), snapshot),
            Some(_) => return Err(QuorumError::Disordered),
        };
        let mut records = Vec::new();
        if let Some(Snapshot { index, term, membership, records: bytes }) = snapshot {
            records = Record::decode_all(&bytes)?;
            if !membership.is_sound() || [index, term].iter().any(|it| !(1..STORED_NUMBER_MAX).contains(it)) {
                return Err(QuorumError::Disordered);
            }
            store.restart(Applied { index, term, membership, image: Arc::default() });
        }
        for frame in frames {
            match frame {
                Stored::Entry { index, term, payload } if store.may_hold(index, term) => {
                    store.append(&[payload.into_entry(index, term)]);
                }
                Stored::State { term, vote, commit }
                    if commit <= store.last() && (store.state.term..STORED_NUMBER_MAX).contains(&term) =>
                {
                    store.state =
                        HardState { term, vote, commit: commit.max(store.base_index), ..HardState::default() };
                }
                _ => return Err(QuorumError::Disordered),
            }
        }

        // The commit index is noted without a sync. But a change of members is proposed only once the one before is
        // committed, and a node that fell two changes behind could count a majority that overlaps no other.
        let mut changes = store.entries.iter().rev().filter(|entry| entry.entry_type != EntryType::EntryNormal);
        store.state.commit = store.state.commit.max(changes.nth(1).map_or(0, |entry| entry.index));
        let committed = &store.entries[..(store.state.commit - store.base_index) as usize];
        store.applied.advance(records, committed, config)?;
        Ok(Some(store))
    }

    /// Whether an entry can be stored next. Terms never fall, and each is recorded before its first entry.
    fn may_hold(&self, index: u64, term: u64) -> bool {
        (self.state.commit + 1..=self.last() + 1).contains(&index)
            && raft::Storage::term(self, index - 1).is_ok_and(|before| (before..=self.state.term).contains(&term))
    }

    /// Drops every entry, and goes on from `applied`.
    pub fn restart(&mut self, applied: Applied) {
        (self.base_index, self.base_term) = (applied.index, applied.term);
        self.state.commit = self.state.commit.max(applied.index);
        self.state.term = self.state.term.max(applied.term);
        self.entries.clear();
        self.applied = applied;
    }

    /// Replaces any entries from the first one's index on.
    pub fn append(&mut self, entries: &[Entry]) {
        let Some(first) = entries.first() else { return };
        self.entries.truncate((first.index - self.base_index - 1) as usize);
        self.entries.extend_from_slice(entries);
        self.added_bytes += size_bytes(entries);
    }

    /// The entries that have not been applied.
    pub fn unapplied(&self) -> &[Entry] {
        &self.entries[(self.applied.index - self.base_index) as usize..]
    }

    /// Drops the applied entries, and gives the frames that replace all earlier ones.
    pub fn compact(&mut self) -> Vec<Stored> {
        self.entries = self.unapplied().to_vec();
        (self.base_index, self.base_term, self.added_bytes) = (self.applied.index, self.applied.term, 0);
        let base =
            Stored::Base { owner: self.owner, snapshot: (self.base_index > 0).then(|| self.applied.to_snapshot()) };
        // The term goes first, so that a tear never leaves an entry of a term that was not recorded.
        let term = Stored::State { term: self.state.term, vote: self.state.vote, commit: self.base_index };
        let entries = self.entries.iter().map(Stored::entry);
        [base, term].into_iter().chain(entries).chain([Stored::state(&self.state)]).collect()
    }

    fn last(&self) -> u64 {
        self.base_index + self.entries.len() as u64
    }
}

pub(super) fn size_bytes(entries: &[Entry]) -> u64 {
    entries.iter().map(|entry| ENTRY_OVERHEAD_BYTES + (entry.data.len() + entry.context.len()) as u64).sum()
}

impl Snapshot {
    pub(super) fn to_raft(&self) -> raft::prelude::Snapshot {
        let mut snapshot = raft::prelude::Snapshot { data: super::encode(self).into(), ..Default::default() };
        let metadata = snapshot.mut_metadata();
        (metadata.index, metadata.term) = (self.index, self.term);
        metadata.set_conf_state(self.membership.to_raft());
        snapshot
    }

    pub(super) fn of(snapshot: &raft::prelude::Snapshot) -> Self {
        postcard::from_bytes(&snapshot.data).expect("this node encoded it")
    }
}

impl raft::Storage for Store {
    fn initial_state(&self) -> raft::Result<RaftState> {
        Ok(RaftState::new(self.state.clone(), self.applied.membership.to_raft()))
    }

    fn entries(
        &self,
        low: u64,
        high: u64,
        max_bytes: impl Into<Option<u64>>,
        _: GetEntriesContext,
    ) -> raft::Result<Vec<Entry>> {
        let position = |index: u64| index.checked_sub(self.base_index + 1).ok_or(StorageError::Compacted);
        let entries = self.entries.get(position(low)? as usize..position(high)? as usize);
        let (max_bytes, mut taken_bytes) = (max_bytes.into().unwrap_or(u64::MAX), 0);
        let fits = |entry: &&Entry| {
            let has_room = taken_bytes == 0 || taken_bytes < max_bytes;
            taken_bytes += size_bytes(std::slice::from_ref(entry));
            has_room
        };
        Ok(entries.ok_or(StorageError::Unavailable)?.iter().take_while(fits).cloned().collect())
    }

    fn term(&self, index: u64) -> raft::Result<u64> {
        match index.checked_sub(self.base_index).ok_or(StorageError::Compacted)? {
            0 => Ok(self.base_term),
            count => Ok(self.entries.get(count as usize - 1).ok_or(StorageError::Unavailable)?.term),
        }
    }

    fn first_index(&self) -> raft::Result<u64> {
        Ok(self.base_index + 1)
    }

    fn last_index(&self) -> raft::Result<u64> {
        Ok(self.last())
    }

    /// The newest state, not the base: a member takes only a snapshot that lists it.
    fn snapshot(&self, _: u64, _: u64) -> raft::Result<raft::prelude::Snapshot> {
        Ok(self.applied.to_snapshot().to_raft())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::quorum::Member;

    fn base(index: u64, term: u64, is_voter: bool) -> Stored {
        let (node, directory) = (NodeId(1), DirectoryId::random());
        let members = vec![Member { node, directory, address: None, is_voter }];
        let membership = Membership { founding: Some(directory), seats: [node].into(), members };
        let snapshot = Some(Snapshot { index, term, membership, records: Bytes::new() });
        Stored::Base { owner: Owner { node, folder: directory, directory }, snapshot }
    }

    #[test]
    fn frames_that_raft_cannot_have_written_are_refused_whatever_their_checksums() {
        let config = BrokerConfig::from_pairs(&[]).unwrap();
        let state = |term| Stored::State { term, vote: 0, commit: 0 };
        let entry = |index, term| Stored::Entry { index, term, payload: Payload::Records(Bytes::new()) };
        assert!(Store::load(vec![base(1, 2, true), state(4), entry(2, 4), entry(2, 3), entry(3, 3)], &config).is_ok());
        for frames in [
            vec![base(1, 2, true), entry(2, 1)],
            vec![base(1, 2, true), entry(2, 3)],
            vec![base(1, 2, true), state(4), entry(2, 4), entry(3, 3)],
            vec![base(1, 2, true), state(1)],
            vec![base(1, 2, true), state(u64::MAX)],
            vec![base(1, 2, false)],
            vec![base(0, 2, true)],
            vec![base(u64::MAX, 2, true)],
            vec![base(1, u64::MAX, true)],
        ] {
            assert!(matches!(Store::load(frames.clone(), &config), Err(QuorumError::Disordered)), "{frames:?}");
        }
    }
}
