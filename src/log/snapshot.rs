//! A partition's producers, transactions and leader epochs at one offset, so that recovery need not replay the whole log.
//!
//! - The snapshot at an offset reflects every batch below it, and none from it on.
//! - It can always be rebuilt from the log, except for producers whose batches retention has removed.

use std::io;

use super::directory::Directory;
use super::envelope::Envelope;
use super::names::FileKind;
use crate::replica::epochs::{Epochs, StoredEpochs};
use crate::replica::outcomes::Outcomes;
use crate::replica::producers::{Producers, StoredProducers};
use crate::types::Offset;

const SNAPSHOT: Envelope = Envelope { magic: *b"RWST", version: 1 };

/// An encoded snapshot, which a shard takes and a helper thread stores.
#[derive(Clone, Debug)]
pub struct Snapshot {
    offset: Offset,
    bytes: Vec<u8>,
}

impl Snapshot {
    /// `offset` is the one that the next batch will get.
    pub fn new(offset: Offset, producers: &Producers, outcomes: &Outcomes, epochs: &Epochs) -> Self {
        Self { offset, bytes: SNAPSHOT.encode(&(offset, producers.to_stored(), outcomes, epochs.to_stored())) }
    }

    /// Stores it beside the `existing` ones, which are in ascending order, and removes those that it supersedes.
    pub(super) fn store(&self, directory: &Directory, existing: &[Offset], sync: bool) -> io::Result<()> {
        let name = FileKind::Snapshot.name(self.offset);
        // One at the same offset describes the same batches, and rewriting it could only tear it.
        if !existing.contains(&self.offset) {
            directory.write(&name, &self.bytes)?;
        }
        if sync {
            directory.sync_file(&name)?;
        }
        // The one before stays, in case this one is lost or the log is cut below it.
        for superseded in existing.iter().rev().filter(|offset| **offset < self.offset).skip(1) {
            directory.remove(&FileKind::Snapshot.name(*superseded))?;
        }
        Ok(())
    }

    /// Gives `None` if the file is missing or damaged.
    pub(super) fn load(directory: &Directory, offset: Offset) -> io::Result<Option<(Producers, Outcomes, Epochs)>> {
        let Some(bytes) = directory.read(&FileKind::Snapshot.name(offset))? else { return Ok(None) };
        let stored: Option<(Offset, StoredProducers, Outcomes, StoredEpochs)> = SNAPSHOT.decode(&bytes)?;
        Ok(stored.filter(|(stored_offset, ..)| *stored_offset == offset).map(|(_, producers, outcomes, epochs)| {
            (Producers::from_stored(producers), outcomes, Epochs::from_stored(epochs))
        }))
    }
}
