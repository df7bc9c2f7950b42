//! The files that hold a partition's older aborted transactions, a chunk in each. Every call blocks.
//!
//! - A chunk is durable before any snapshot names it.
//! - Chunks are independent of segments, so compaction does not rewrite them.
//! - A snapshot that names a missing chunk counts as damaged, and recovery rebuilds both from the log.

use std::io;

use super::directory::Directory;
use super::envelope::Envelope;
use super::names::FileKind;
use super::partition_dir::PartitionDir;
use crate::replica::outcomes::{Chunk, Span};
use crate::types::Offset;

const ABORTS: Envelope = Envelope { magic: *b"RWAB", version: 1 };

pub(super) fn store(dir: &PartitionDir, chunk: Chunk, spans: &[Span]) -> io::Result<()> {
    let directory = dir.open()?;
    directory.write(&FileKind::Aborts.name(chunk.marker_offset), &ABORTS.encode(&(chunk, spans)))?.sync_data()?;
    directory.sync()
}

pub(super) fn load(dir: &PartitionDir, chunk: Chunk) -> io::Result<Vec<Span>> {
    let stored = read(&dir.open()?, chunk.marker_offset)?;
    stored.filter(|(stored, _)| *stored == chunk).map(|(_, spans)| spans).ok_or_else(|| {
        let name = FileKind::Aborts.name(chunk.marker_offset);
        let message = format!("{name} is missing or damaged; remove it and restart, and it will be rebuilt");
        io::Error::new(io::ErrorKind::InvalidData, message)
    })
}

/// Gives `None` if the file is missing or damaged.
pub(super) fn read(directory: &Directory, marker_offset: Offset) -> io::Result<Option<(Chunk, Vec<Span>)>> {
    directory.read(&FileKind::Aborts.name(marker_offset))?.map_or(Ok(None), |bytes| ABORTS.decode(&bytes))
}

/// What made the chunks needless is made durable first, since snapshots still name them.
pub(super) fn remove(dir: &PartitionDir, chunks: &[Chunk]) -> io::Result<()> {
    let directory = dir.open()?;
    directory.sync()?;
    chunks.iter().try_for_each(|chunk| directory.remove(&FileKind::Aborts.name(chunk.marker_offset)).map(drop))
}
