//! Partitions on disk: folders, segments, indexes and recovery.
//!
//! `docs/storage.md` describes the files, and what survives which failure.

pub mod checkpoint;
mod claim;
mod directory;
#[cfg(test)]
mod disk_tests;
mod envelope;
pub mod file;
pub mod folder;
mod identity;
pub mod index;
mod index_files;
pub mod names;
pub mod partition_dir;
pub mod recovery;
pub mod scan;
pub mod seal;
pub mod snapshot;
pub mod startup;
mod walk;
