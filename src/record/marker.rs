//! The control batch that ends a transaction in one partition.

use super::{Batch, BatchBuilder, CheckedBatch, Codec, HEADER_BYTES, Records};
use crate::types::ProducerId;

/// No marker that a broker writes is larger, so a reader of headers need not fetch more to find one.
pub const MARKER_MAX_BYTES: usize = 128;
const VERSION: [u8; 2] = [0, 0];

/// How a transaction ended. The numbers are the types of the control records.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Abort = 0,
    Commit = 1,
}

impl Outcome {
    pub fn from_wire(is_committed: bool) -> Self {
        if is_committed { Self::Commit } else { Self::Abort }
    }
}

/// The one record of a control batch. The batch's header names the producer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Marker {
    pub outcome: Outcome,
    /// The leader epoch of the coordinator's partition.
    pub coordinator_epoch: i32,
}

impl Marker {
    /// Gives `None` for data, and for a control batch that compaction has emptied.
    #[inline]
    pub fn read(batch: Batch<'_>) -> Option<Self> {
        if !batch.header.is_control() || batch.header.codec != Codec::None {
            return None;
        }
        let record = Records::new(&batch.header, batch.bytes.get(HEADER_BYTES..)?).next()?.ok()?;
        let outcome = match record.key?.get(VERSION.len()..)? {
            [0, 0, ..] => Outcome::Abort,
            [0, 1, ..] => Outcome::Commit,
            _ => return None,
        };
        let coordinator_epoch = i32::from_be_bytes(*record.value?.get(VERSION.len()..)?.first_chunk()?);
        Some(Self { outcome, coordinator_epoch })
    }

    pub fn to_batch(self, producer: ProducerId, producer_epoch: i16, now_wall_ms: i64) -> CheckedBatch {
        let key = [VERSION, (self.outcome as i16).to_be_bytes()].concat();
        let value = [&VERSION[..], &self.coordinator_epoch.to_be_bytes()].concat();
        let mut builder =
            BatchBuilder::new(Codec::None).producer(producer, producer_epoch, -1).transactional().control();
        builder.push(now_wall_ms, Some(&key), Some(&value), &[]);
        builder.finish_checked()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::record::{Inflater, records};

    #[test]
    fn a_marker_reads_back_until_compaction_empties_it() {
        let marker = Marker { outcome: Outcome::Commit, coordinator_epoch: 7 };
        let CheckedBatch { bytes, header, .. } = marker.to_batch(ProducerId(3), 1, 1_800_000_000_000);
        assert_eq!(bytes.len(), 78, "as on Apache");
        assert_eq!(Marker::read(Batch::parse(&bytes).unwrap()), Some(marker));

        let mut dated = BatchBuilder::rebuild(&header, Some(i64::MAX));
        dated.keep(&records(&bytes, &mut Inflater::new(0)).unwrap().next().unwrap().unwrap());
        let dated = dated.finish();
        assert!(dated.len() <= MARKER_MAX_BYTES);
        assert_eq!(Marker::read(Batch::parse(&dated).unwrap()), Some(marker));
        assert_eq!(Marker::read(Batch::parse(&BatchBuilder::rebuild(&header, None).finish()).unwrap()), None);
    }
}
