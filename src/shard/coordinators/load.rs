//! Reads a partition into its coordinator, a slice at a time, so that the shard serves others meanwhile.

use std::io;

use super::Machine;
use crate::group::Malformed;
use crate::log::{Damage, ReadError, Reader};
use crate::record::{self, Batch, FormatError, Marker};
use crate::runtime;
use crate::shard::{Partition, Shard};
use crate::types::Offset;

const SLICE_BYTES: usize = 1 << 20;

#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    #[error("its log cannot be read ({0:?})")]
    Log(ReadError),
    #[error("its log cannot be read: {0}")]
    Io(#[from] io::Error),
    #[error("the batch at offset {0} is damaged: {1}")]
    Batch(Offset, FormatError),
    #[error("the batch at offset {0} is damaged")]
    Unreadable(Offset),
    #[error("the record at offset {0} is damaged, or was written by a later version of Ringway")]
    Record(Offset),
}

/// All of the log must be committed, and nothing appended meanwhile. A damaged log is refused: skipping a part could
/// rewind consumers or undo a decision unnoticed.
pub async fn load<M: Machine>(partition: &Partition) -> Result<M, LoadError> {
    let (shard, mut coordinator) = (partition.shard, M::new(partition));
    let mut next = partition.log.start_offset();
    while next < partition.high_watermark() {
        let slice = match partition.log.read(Reader::Consumer, next, SLICE_BYTES, true).await {
            Err(ReadError::Damaged) => return Err(LoadError::Unreadable(next)),
            // It found no memory in time, which must not pass for the end of the log.
            Ok(records) if records.pieces.is_empty() && records.has_more => continue,
            read => read.map_err(LoadError::Log)?.to_vec()?,
        };
        if slice.is_empty() {
            break;
        }
        let first = next;
        for batch in record::batches(&slice) {
            let batch = batch.map_err(|error| LoadError::Batch(next, error))?;
            if let Err(error) = record::verify_stored(batch.bytes) {
                partition.log.note_damage(Damage { offset: next, cause: error.to_string() });
                return Err(LoadError::Batch(next, error));
            }
            load_batch(shard, &mut coordinator, batch)?;
            next = batch.header.next_offset();
            runtime::yield_if_needed().await;
        }
        if next <= first {
            return Err(LoadError::Record(first));
        }
    }
    Ok(coordinator)
}

fn load_batch(shard: &Shard, coordinator: &mut impl Machine, batch: Batch) -> Result<(), LoadError> {
    let damaged = |error| LoadError::Batch(batch.header.base_offset(), error);
    if batch.header.is_control() {
        Marker::read(batch).into_iter().for_each(|marker| coordinator.load_marker(&batch.header, marker));
        return Ok(());
    }
    let mut checker = shard.checker();
    for stored in record::records(batch.bytes, checker.inflater()).map_err(damaged)? {
        let stored = stored.map_err(damaged)?;
        let loaded = coordinator.load(&batch.header, stored.key.unwrap_or_default(), stored.value);
        loaded.map_err(|Malformed| LoadError::Record(stored.offset))?;
    }
    Ok(())
}
