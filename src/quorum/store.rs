//! Raft's durable state: a snapshot, the entries after it, and the term, vote and commit index.
//!
//! All of it lives in one journal, whose first frame is the snapshot. Taking a snapshot replaces the journal, which
//! drops the entries that it covers in the same atomic step. Raft reads from a copy in memory.

use std::path::{Path, PathBuf};

use raft::Storage;
use raft::prelude::{Entry, EntryType, HardState, Snapshot};
use raft::storage::MemStorage;
use serde::{Deserialize, Serialize};

use super::QuorumError;
use super::journal::{FILE_NAME, Frame, Journal};
use crate::metadata::Record;
use crate::types::{DirectoryId, NodeId};

/// A node of the quorum, on one disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Member {
    pub node: NodeId,
    pub directory: DirectoryId,
}

impl Member {
    /// Follows the disk, not the node: a node that lost its disk must not vote as its old self. Raft reserves zero.
    pub fn raft_id(&self) -> u64 {
        let (high, low) = self.directory.0.as_u64_pair();
        (high ^ low).max(1)
    }
}

/// The payload of a frame, in postcard. As with records, a variant is frozen, and new ones go at the end.
#[derive(Serialize, Deserialize)]
enum Stored<'a> {
    Snapshot { index: u64, term: u64, voters: Vec<Member>, learners: Vec<Member>, records: &'a [u8] },
    Entry { index: u64, term: u64, records: &'a [u8] },
    State { term: u64, vote: u64, commit: u64 },
}

impl Stored<'_> {
    fn encode(&self) -> Vec<u8> {
        postcard::to_stdvec(self).expect("every frame has a postcard form")
    }

    fn state(state: &HardState) -> Self {
        Stored::State { term: state.term, vote: state.vote, commit: state.commit }
    }
}

/// The state of one member.
pub(super) struct Store {
    folder: PathBuf,
    /// `None` until a new cluster's first write, which creates it, so that founding costs no sync of its own.
    journal: Option<Journal>,
    /// The frames for the next write.
    unwritten: Vec<Vec<u8>>,
    memory: MemStorage,
    voters: Vec<Member>,
    learners: Vec<Member>,
    snapshot_term: u64,
    entries_bytes: u64,
}

impl Store {
    /// Loads the folder's state, and gives the records of its snapshot and of every entry.
    /// If there is none, the state is a new cluster's: `founder` is its only voter, and `founding` its history.
    pub fn open(folder: &Path, founder: Member, founding: Record) -> Result<(Store, Vec<Record>), QuorumError> {
        let mut store = Store {
            folder: folder.to_owned(),
            journal: None,
            unwritten: Vec::new(),
            memory: MemStorage::new(),
            voters: vec![founder],
            learners: Vec::new(),
            snapshot_term: 0,
            entries_bytes: 0,
        };
        let mut records = Vec::new();
        store.journal = Journal::open(folder, |frame| store.load(&frame, &mut records))?;
        if store.journal.is_none() {
            records.push(founding);
            store.begin_journal(1, 1, &records)?;
        }
        Ok((store, records))
    }

    pub fn path(&self) -> PathBuf {
        self.folder.join(FILE_NAME)
    }

    /// What Raft reads. It shares this store's state.
    pub fn memory(&self) -> MemStorage {
        self.memory.clone()
    }

    pub fn voters(&self) -> &[Member] {
        &self.voters
    }

    pub fn snapshot_term(&self) -> u64 {
        self.snapshot_term
    }

    /// The size of the entries after the snapshot.
    pub fn entries_bytes(&self) -> u64 {
        self.entries_bytes
    }

    /// Stores a changed term or vote, and new entries, with one sync.
    pub fn persist(&mut self, state: Option<&HardState>, entries: &[Entry]) -> Result<(), QuorumError> {
        // The term goes first, so that a tear never leaves an entry of a term that was not recorded.
        if let Some(state) = state {
            self.unwritten.push(Stored::state(state).encode());
            self.memory.wl().set_hardstate(state.clone());
        }
        for entry in entries {
            assert_eq!(entry.entry_type, EntryType::EntryNormal, "a quorum of one never changes its members");
            self.unwritten.push(Stored::Entry { index: entry.index, term: entry.term, records: &entry.data }.encode());
            self.entries_bytes += entry.data.len() as u64;
        }
        self.memory.wl().append(entries)?;
        self.write_and_sync()
    }

    /// Notes the commit index. It needs no sync, and its frame is the proof that the entries before it had one.
    pub fn note_commit(&mut self, index: u64) -> Result<(), QuorumError> {
        self.memory.wl().mut_hard_state().commit = index;
        let frame = Stored::state(self.memory.rl().hard_state()).encode();
        self.journal.as_mut().expect("entries are stored before they commit").append(&[frame])
    }

    /// Replaces every entry with `records`, which must be the effect of them all.
    pub fn snapshot(&mut self, records: &[Record]) -> Result<(), QuorumError> {
        let index = self.memory.last_index()?;
        self.begin_journal(index, self.memory.term(index)?, records)?;
        self.write_and_sync()?;
        self.note_commit(index)
    }

    /// Makes the next write start a new journal, with this snapshot.
    fn begin_journal(&mut self, index: u64, term: u64, records: &[Record]) -> Result<(), QuorumError> {
        self.restart_memory(index, term)?;
        let (voters, learners) = (self.voters.clone(), self.learners.clone());
        let snapshot = Stored::Snapshot { index, term, voters, learners, records: &Record::encode_all(records) };
        self.unwritten = vec![snapshot.encode(), Stored::state(self.memory.rl().hard_state()).encode()];
        self.journal = None;
        Ok(())
    }

    fn write_and_sync(&mut self) -> Result<(), QuorumError> {
        let frames = std::mem::take(&mut self.unwritten);
        match &mut self.journal {
            Some(journal) => journal.append(&frames).and_then(|()| journal.sync()),
            None => Journal::create(&self.folder, &frames).map(|journal| self.journal = Some(journal)),
        }
    }

    fn restart_memory(&mut self, index: u64, term: u64) -> Result<(), QuorumError> {
        let mut snapshot = Snapshot::default();
        let metadata = snapshot.mut_metadata();
        (metadata.index, metadata.term) = (index, term);
        metadata.mut_conf_state().voters = self.voters.iter().map(Member::raft_id).collect();
        metadata.mut_conf_state().learners = self.learners.iter().map(Member::raft_id).collect();
        (self.snapshot_term, self.entries_bytes) = (term, 0);
        Ok(self.memory.wl().apply_snapshot(snapshot)?)
    }

    fn load(&mut self, frame: &Frame<'_>, history: &mut Vec<Record>) -> Result<(), QuorumError> {
        // The checksum was right, so what cannot be decoded was written that way.
        let path = self.path();
        let too_new = |problem: String| QuorumError::TooNew { path: path.clone(), problem };
        let stored = postcard::from_bytes(frame.payload)
            .map_err(|error| too_new(format!("it holds a frame that this build cannot read ({error})")))?;

        let last_index = self.memory.last_index()?;
        let has_snapshot = last_index > 0;
        let records = match stored {
            Stored::Snapshot { index, term, voters, learners, records } if !has_snapshot => {
                (self.voters, self.learners) = (voters, learners);
                self.restart_memory(index, term)?;
                records
            }
            Stored::Entry { index, term, records } if has_snapshot && index == last_index + 1 => {
                let entry = Entry { index, term, data: records.to_vec().into(), ..Entry::default() };
                self.memory.wl().append(&[entry])?;
                self.entries_bytes += records.len() as u64;
                records
            }
            Stored::State { term, vote, commit } if has_snapshot && commit <= last_index => {
                self.memory.wl().set_hardstate(HardState { term, vote, commit, ..HardState::default() });
                &[]
            }
            _ => {
                let problem = "a frame does not follow from those before it";
                return Err(QuorumError::Damaged { path, position: frame.position, problem });
            }
        };
        history.extend(Record::decode_all(records).map_err(|error| too_new(error.to_string()))?);
        Ok(())
    }
}
