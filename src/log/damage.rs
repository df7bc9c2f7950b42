//! Damage in a segment, and the check that finds it.
//!
//! No checksum covers a batch's base offset or leader epoch, so those are checked against its neighbours'. A segment's
//! last batch ends where the next segment begins, even after compaction.

use std::fmt::Display;
use std::io;

use rustix::io::Errno;

use super::walk::{Flaw, Walk};
use crate::record::BatchHeader;
use crate::types::{LeaderEpoch, Offset};

/// A follower starts a segment beyond its end only for a gap that no index could span, which is wider than this.
const WIDE_GAP_OFFSETS: i64 = 1 << 30;

/// Stored records that cannot be read back.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{cause}")]
pub struct Damage {
    /// The first that is in doubt.
    pub offset: Offset,
    pub cause: String,
}

impl Damage {
    pub(super) fn new(offset: Offset, position: u64, found: impl Display) -> Self {
        Self { offset, cause: format!("{found} at byte {position}") }
    }

    /// The records from `offset` on are in no segment, though the next begins only at `next_base`.
    pub(super) fn of_gap(offset: Offset, next_base: Offset) -> Option<Self> {
        let cause = || format!("it ends at offset {offset}, and the next segment begins at {next_base}");
        (1..WIDE_GAP_OFFSETS).contains(&(next_base - offset)).then(|| Self { offset, cause: cause() })
    }

    /// What a failed read from `offset` on says about the segment. Other errors, such as a lack of descriptors, pass.
    pub(super) fn of_error(error: &io::Error, offset: Offset) -> Option<Self> {
        use io::ErrorKind::{InvalidData, NotFound, UnexpectedEof};
        let is_damage = matches!(error.kind(), InvalidData | NotFound | UnexpectedEof)
            || matches!(Errno::from_io_error(error), Some(Errno::IO | Errno::BADMSG | Errno::UCLEAN));
        Self::within(error).or_else(|| is_damage.then(|| Self { offset, cause: error.to_string() }))
    }

    pub(super) fn within(error: &io::Error) -> Option<Self> {
        error.get_ref()?.downcast_ref().cloned()
    }
}

impl From<Damage> for io::Error {
    fn from(damage: Damage) -> Self {
        Self::new(io::ErrorKind::InvalidData, damage)
    }
}

/// How far a check of one segment has come. Its failures are [`Damage`], or the disk's own errors.
#[derive(Clone, Copy)]
pub(super) struct Check {
    pub position: u64,
    pub next_offset: Offset,
    /// A batch that follows a gap or raises the epoch counts as sound only once the next agrees with it.
    pub sound_offset: Offset,
    pub end_offset: Offset,
    epoch: Option<LeaderEpoch>,
}

impl Check {
    pub fn new(base_offset: Offset, end_offset: Offset) -> Self {
        Self { position: 0, next_offset: base_offset, sound_offset: base_offset, end_offset, epoch: None }
    }

    /// Checks the batches that begin before `until`.
    pub fn advance(&mut self, walk: &mut Walk<'_>, until: u64) -> io::Result<()> {
        while self.position < until {
            let header = walk.verify_at(self.position)?.map_err(|flaw| self.damage(flaw))?;
            self.accept(&header)?;
        }
        Ok(())
    }

    /// Takes in the next batch, whose checksum holds.
    pub fn accept(&mut self, header: &BatchHeader) -> Result<(), Damage> {
        let offsets = [self.next_offset, header.base_offset(), header.last_offset()];
        if !offsets.is_sorted() || header.last_offset() >= self.end_offset {
            return Err(self.damage(Flaw::Offsets));
        }
        if header.leader_epoch() < self.epoch {
            return Err(self.damage("a batch whose leader epoch goes back"));
        }
        let is_plain = (header.base_offset(), header.leader_epoch()) == (self.next_offset, self.epoch);
        self.sound_offset = if is_plain { header.next_offset() } else { self.next_offset };
        (self.next_offset, self.epoch) = (header.next_offset(), header.leader_epoch());
        self.position += header.size_bytes() as u64;
        Ok(())
    }

    /// The segment has no more batches.
    pub fn finish(&self) -> io::Result<()> {
        Damage::of_gap(self.next_offset, self.end_offset).map_or(Ok(()), |damage| Err(damage.into()))
    }

    fn damage(&self, found: impl Display) -> Damage {
        Damage::new(self.sound_offset.min(self.end_offset + -1), self.position, found)
    }
}
