//! A segment's indexes on disk: `.index` and `.timeindex` in Apache's formats, and our `.summary`.
//!
//! Apache's formats have no room for a checksum, so the summary holds theirs, and says how much of the segment they
//! cover. Files that it does not vouch for are rebuilt from the segment, which is why none of the three is ever synced.

use std::io;

use bytes::{Buf, BufMut};
use serde::{Deserialize, Serialize};

use super::directory::Directory;
use super::envelope::Envelope;
use super::file::SegmentFile;
use super::index::{Extent, OFFSET_ENTRY_BYTES, OffsetEntry, SegmentIndex, TIME_ENTRY_BYTES, TimeEntry};
use super::names::FileKind;
use super::partition_dir::PartitionDir;
use super::walk::{Checksums, Walk};
use crate::checksum::crc32c;
use crate::types::Offset;

const SUMMARY: Envelope = Envelope { magic: *b"RWSM", version: 1 };

/// The contents of a `.summary` file. Its fields are the stored format.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Summary {
    base_offset: Offset,
    pub extent: Extent,
    offsets_checksum: u32,
    times_checksum: u32,
}

impl Summary {
    /// Gives `None` if the file is missing or damaged.
    pub fn load(directory: &Directory, base_offset: Offset) -> io::Result<Option<Self>> {
        let Some(bytes) = directory.read(&FileKind::Summary.name(base_offset))? else { return Ok(None) };
        Ok(SUMMARY.decode::<Self>(&bytes)?.filter(|summary| summary.base_offset == base_offset))
    }

    /// Reads the indexes, if they are the ones that this summary was written for.
    pub fn load_index(&self, directory: &Directory) -> io::Result<Option<SegmentIndex>> {
        let read = |kind: FileKind, checksum| -> io::Result<_> {
            Ok(directory.read(&kind.name(self.base_offset))?.filter(|bytes| crc32c(bytes) == checksum))
        };
        let Some(offsets) = read(FileKind::OffsetIndex, self.offsets_checksum)? else { return Ok(None) };
        let Some(times) = read(FileKind::TimeIndex, self.times_checksum)? else { return Ok(None) };
        let offset_entry = |mut raw: &[u8]| OffsetEntry { relative_offset: raw.get_u32(), position: raw.get_u32() };
        let time_entry = |mut raw: &[u8]| TimeEntry { timestamp: raw.get_i64(), relative_offset: raw.get_u32() };
        Ok(Some(SegmentIndex {
            base_offset: self.base_offset,
            offsets: offsets.chunks_exact(OFFSET_ENTRY_BYTES).map(offset_entry).collect(),
            times: times.chunks_exact(TIME_ENTRY_BYTES).map(time_entry).collect(),
            extent: self.extent,
        }))
    }
}

impl SegmentIndex {
    /// Reads the index of a sealed segment of `size_bytes`, or rebuilds and stores it if it is missing or damaged.
    pub fn load(
        dir: &PartitionDir,
        base_offset: Offset,
        file: &SegmentFile,
        size_bytes: u64,
        interval_bytes: u64,
    ) -> io::Result<Self> {
        let directory = dir.open()?;
        let summary = Summary::load(&directory, base_offset)?.filter(|found| found.extent.size_bytes == size_bytes);
        if let Some(index) = summary.map(|summary| summary.load_index(&directory)).transpose()?.flatten() {
            return Ok(index);
        }

        let path = dir.path().join(FileKind::Log.name(base_offset));
        tracing::info!("rebuilding the indexes of {}", path.display());
        let mut index = Self::new(base_offset);
        let mut buffer = Vec::new();
        let mut walk = Walk::new(file, size_bytes, &mut buffer);
        match walk.extend(&mut index, 0, interval_bytes, Checksums::Report(&path), |_, _| {})? {
            Some(flaw) => tracing::error!("{} has {flaw} at byte {}", path.display(), walk.position()),
            // The index in memory serves the read, so a full disk must not fail it.
            None => index.store(&directory).unwrap_or_else(|error| {
                tracing::warn!("cannot store the indexes of {}: {error}", path.display());
            }),
        }
        Ok(index)
    }

    pub(super) fn store(&self, directory: &Directory) -> io::Result<()> {
        let mut offsets = Vec::with_capacity(self.offsets.len() * OFFSET_ENTRY_BYTES);
        for entry in &self.offsets {
            offsets.put_u32(entry.relative_offset);
            offsets.put_u32(entry.position);
        }
        let mut times = Vec::with_capacity((self.times.len() + 1) * TIME_ENTRY_BYTES);
        for entry in self.times.iter().chain(&self.pending_time_entry()) {
            times.put_i64(entry.timestamp);
            times.put_u32(entry.relative_offset);
        }
        let summary = SUMMARY.encode(&Summary {
            base_offset: self.base_offset,
            extent: self.extent,
            offsets_checksum: crc32c(&offsets),
            times_checksum: crc32c(&times),
        });
        [(FileKind::OffsetIndex, offsets), (FileKind::TimeIndex, times), (FileKind::Summary, summary)]
            .iter()
            .try_for_each(|(kind, bytes)| directory.write(&kind.name(self.base_offset), bytes).map(drop))
    }
}
