//! What a log folder remembers about its partitions, and whether the broker stopped cleanly.
//!
//! - The checkpoint is replaced atomically and durably: after a crash it is the old one or the new one.
//! - The clean-stop marker exists only while nothing has been written since everything was synced.

use std::collections::BTreeMap;
use std::io;

use serde::{Deserialize, Serialize};

use super::directory::Directory;
use super::envelope::Envelope;
use super::folder::Folder;
use super::names;
use crate::types::{BrokerEpoch, Offset, PartitionId};

const CHECKPOINT: Envelope = Envelope { magic: *b"RWCP", version: 1 };
const CLEAN_STOP: Envelope = Envelope { magic: *b"RWCS", version: 1 };

pub type Checkpoint = BTreeMap<PartitionId, CheckpointEntry>;

/// One partition's entry. Its fields are the stored format.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CheckpointEntry {
    /// Everything below this offset has been synced.
    pub recovery_point: Offset,
    pub start_offset: Offset,
    pub high_watermark: Offset,
}

/// Replaces the folder's checkpoint. Of two calls that overlap either may win, so the caller orders them.
pub fn store(folder: &Folder, checkpoint: &Checkpoint) -> io::Result<()> {
    let bytes = CHECKPOINT.encode(checkpoint);
    let _writing = folder.lock_checkpoint();
    folder.directory.replace(names::CHECKPOINT, &bytes)
}

/// Reads the folder's checkpoint. A missing or damaged one is empty, which makes recovery verify everything.
pub fn load(folder: &Folder) -> io::Result<Checkpoint> {
    Ok(read(&folder.directory)?.unwrap_or_else(|| {
        tracing::error!(
            "{} is damaged: each log now starts at its oldest segment, so records removed by DeleteRecords may reappear",
            folder.path.join(names::CHECKPOINT).display()
        );
        Checkpoint::new()
    }))
}

/// Gives `None` if it is damaged.
pub(super) fn read(directory: &Directory) -> io::Result<Option<Checkpoint>> {
    directory.read(names::CHECKPOINT)?.map_or(Ok(Some(Checkpoint::new())), |bytes| decode(&bytes))
}

fn decode(bytes: &[u8]) -> io::Result<Option<Checkpoint>> {
    let is_possible = |entry: &CheckpointEntry| {
        [entry.recovery_point, entry.start_offset, entry.high_watermark].iter().all(|it| names::OFFSETS.contains(it))
    };
    Ok(CHECKPOINT.decode::<Checkpoint>(bytes)?.filter(|checkpoint| checkpoint.values().all(is_possible)))
}

/// Records that everything in the folder is synced and checkpointed. Nothing may be written afterwards.
pub fn mark_clean(folder: &Folder, epoch: BrokerEpoch) -> io::Result<()> {
    folder.directory.replace(names::CLEAN_STOP, &CLEAN_STOP.encode(&epoch))
}

/// The epoch of the run that last stopped cleanly, unless one has used the folder since.
pub fn clean_epoch(folder: &Folder) -> io::Result<Option<BrokerEpoch>> {
    clean_epoch_in(&folder.directory)
}

pub(super) fn clean_epoch_in(directory: &Directory) -> io::Result<Option<BrokerEpoch>> {
    directory.read(names::CLEAN_STOP)?.map_or(Ok(None), |bytes| CLEAN_STOP.decode(&bytes))
}

/// Says whether the last stop was clean, and durably removes the marker so that it cannot vouch for later writes.
pub fn take_clean_marker(folder: &Folder) -> io::Result<bool> {
    let Some(bytes) = folder.directory.read(names::CLEAN_STOP)? else { return Ok(false) };
    let is_sound = CLEAN_STOP.decode::<BrokerEpoch>(&bytes)?.is_some();
    folder.directory.remove(names::CLEAN_STOP)?;
    folder.directory.sync()?;
    Ok(is_sound)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::types::TopicId;

    #[test]
    fn a_checkpoint_with_an_impossible_offset_is_damaged_whatever_its_checksum() {
        let is_read = |[recovery_point, start_offset, high_watermark]: [Offset; 3]| {
            let id = PartitionId { topic: TopicId::random(), index: 0 };
            let checkpoint = Checkpoint::from([(id, CheckpointEntry { recovery_point, start_offset, high_watermark })]);
            decode(&CHECKPOINT.encode(&checkpoint)).unwrap().is_some()
        };
        assert!(is_read([Offset(0); 3]) && is_read([names::OFFSETS.end + -1; 3]));
        for impossible in [Offset(-1), Offset(i64::MAX)] {
            for field in 0..3 {
                assert!(!is_read(std::array::from_fn(|place| if place == field { impossible } else { Offset(0) })));
            }
        }
    }
}
