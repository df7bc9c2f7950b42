//! Partitions on disk: folders, segments, indexes and recovery.
//!
//! `docs/storage.md` describes the files, and what survives which failure.

mod aborts;
mod chain;
pub mod checkpoint;
mod claim;
pub mod cleaner;
mod damage;
mod directory;
#[cfg(test)]
mod disk_tests;
mod envelope;
pub mod file;
pub mod folder;
mod gauges;
mod identity;
pub mod index;
mod index_files;
mod live;
pub mod moving;
pub mod names;
pub mod partition_dir;
pub mod pause;
mod records;
pub mod recovery;
pub mod scan;
pub mod seal;
pub mod snapshot;
pub mod startup;
pub mod storage;
mod truncation;
pub mod verify;
mod walk;

pub use damage::Damage;
pub use live::{
    Appended, Copies, CopyError, Cut, DamagedSegment, Home, Log, Mover, Progress, ReadError, Reader, Replicas,
    Unavailable, close_idle_segments, take_newly_damaged,
};
pub use records::{Piece, Records};

/// The private parsers that the targets in `fuzz/` call.
#[cfg(any(fuzzing, test))]
pub mod fuzzing {
    pub use super::chain::Chain;
    use super::names;

    /// Each meaning that a name has, written as a name again.
    pub fn respellings(name: &str) -> impl Iterator<Item = String> {
        let is_retired = names::is_deleted_folder(name) || names::parse_future_folder(name).is_some();
        let meanings = [
            names::FileKind::parse(name).map(|(kind, offset)| kind.name(offset)),
            names::parse_swap_file(name).as_ref().map(names::swap_file),
            names::parse_topic_id_file(name).map(names::topic_id_file),
            names::parse_partition_folder(name).map(|(topic, index)| names::partition_folder(topic, index)),
            is_retired.then(|| name.to_owned()),
        ];
        meanings.into_iter().flatten()
    }
}
