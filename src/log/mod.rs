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
