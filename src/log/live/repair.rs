//! Replaces a damaged segment by one made of its own sound batches, and of another replica's for the rest.
//!
//! - It takes the place of a compaction pass, with the same draft and swap. So a crash leaves the old or the new.
//! - Only committed offsets are repaired. Every in-sync replica has the same batches there, but for compaction.
//! - A compacted segment never grows, or records that this log has removed, and forgotten why, could come back.

use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;

use super::{DamagedSegment, Log, Reader};
use crate::log::cleaner::{Cancel, Draft, Input, Refill, Rewritten};
use crate::record::{BatchBuilder, BatchHeader, Codec};
use crate::runtime;
use crate::types::Offset;

const CHUNK_BYTES: usize = 1 << 20;
/// A replica is first asked for one batch, then for this much, and then for twice as much each time.
const ASKED_MIN_BYTES: usize = 4 << 10;

/// The other copies of a log.
pub trait Replicas {
    /// Committed batches from the one that holds `offset` on, of which the first is sound.
    fn fetch(&mut self, offset: Offset, max_bytes: usize) -> impl Future<Output = io::Result<Bytes>>;
}

impl Log {
    /// Tries each damaged segment once. Nothing may cancel this.
    pub async fn repair(self: &Rc<Self>, replicas: &mut impl Replicas) {
        for damaged in self.damaged_segments() {
            let path = damaged.path.display();
            match self.repair_segment(&damaged, replicas).await {
                Ok(()) => {
                    self.dir.disk().repaired_segments.fetch_add(1, Relaxed);
                    tracing::info!("repaired {path} from another replica");
                }
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => {
                    let mut state = self.state.borrow_mut();
                    if let Some(known) = state.segment(damaged.base_offset).and_then(|it| it.diagnosis.as_mut())
                        && known.obstacle.replace(error.to_string()).is_none()
                    {
                        tracing::warn!("cannot repair {path} yet, and will keep trying: {error}");
                    }
                }
            }
        }
    }

    async fn repair_segment(self: &Rc<Self>, damaged: &DamagedSegment, replicas: &mut impl Replicas) -> io::Result<()> {
        let input = self.prepare_repair(damaged.base_offset).ok_or(io::ErrorKind::Interrupted)?;
        self.state.borrow_mut().compaction.running = Some(Cancel::default());
        let swapped = async {
            let rewritten = self.refill(input, damaged.offsets.start, replicas).await?;
            self.swap(&[input], Arc::new([input]), rewritten).await
        };
        let swapped = swapped.await;
        if swapped.is_err() {
            self.discard_draft(damaged.base_offset).await;
        }
        self.state.borrow_mut().compaction.running = None;
        let replaced = swapped?;
        self.state.borrow_mut().compaction.set_aside_until_ms = 0;
        // The last close of an unlinked file frees its blocks, which is too slow for a shard.
        self.dir.disk().removals.run(move || drop(replaced)).await;
        Ok(())
    }

    /// Gives the segment once it is closed and committed, and nothing else is rewriting the log.
    fn prepare_repair(self: &Rc<Self>, base_offset: Offset) -> Option<Input> {
        let mut state = self.may_rewrite().then(|| self.state.borrow_mut())?;
        state.segment(base_offset)?.diagnosis.as_ref()?;
        if state.active().base_offset == base_offset {
            if state.next_offset > base_offset {
                state.roll(runtime::wall_ms());
            }
            drop(state);
            self.write();
            return None;
        }
        state.inputs(state.place_of(base_offset)).next().filter(|input| input.end_offset <= state.high_watermark)
    }

    async fn refill(
        self: &Rc<Self>,
        input: Input,
        doubted: Offset,
        replicas: &mut impl Replicas,
    ) -> io::Result<Rewritten> {
        let (base_offset, end_offset) = (input.segment.base_offset, input.end_offset);
        let draft = self.change_folder(move |dir| Draft::create(dir, base_offset)).await?;
        let mut refill = Refill::new(draft, input, self.config().index_interval_bytes);
        let is_compacted =
            self.config().cleanup_policy.compact || self.state.borrow().compaction.cleaned_offset > base_offset;
        let (mut offset, mut asked_bytes) = (base_offset.max(self.start_offset()), 1);
        while offset < end_offset {
            self.state.borrow().place_of_planned(&[input])?;
            // A read does not look at leader epochs, so it may pass what a scrub did not.
            let own_end = if offset <= doubted { doubted } else { end_offset };
            if let Ok(own) = self.read(Reader::Follower, offset, CHUNK_BYTES, true).await {
                refill = self.fill(refill, own.to_vec()?.into(), own_end).await?;
            }
            if refill.next_offset() > offset {
                asked_bytes = 1;
            } else {
                let theirs = replicas.fetch(offset, asked_bytes).await?;
                let ending = self.ending_before(&theirs, end_offset).filter(|_| is_compacted);
                refill = self.fill(refill, ending.unwrap_or(theirs), end_offset).await?;
                asked_bytes = (2 * asked_bytes).clamp(ASKED_MIN_BYTES, CHUNK_BYTES);
            }
            if refill.next_offset() <= offset {
                return Err(io::Error::other(format!("the other replica has no batch from {offset} to {end_offset}")));
            }
            offset = refill.next_offset();
        }
        if is_compacted && refill.filled_bytes > input.segment.size_bytes {
            return Err(io::Error::other("the other replica has not compacted these offsets as far as this one had"));
        }
        self.dir.disk().syncs.run(move || refill.finish()).await
    }

    /// An empty batch that ends the segment, if the other replica has compacted away all up to `end_offset`.
    fn ending_before(&self, theirs: &[u8], end_offset: Offset) -> Option<Bytes> {
        BatchHeader::parse(theirs).ok().filter(|next| next.base_offset() >= end_offset)?;
        let epoch = self.epochs().epoch_at(end_offset + -1)?;
        Some(BatchBuilder::new(Codec::None).assigned(end_offset + -1, epoch).skipping_one().finish())
    }

    async fn fill(&self, mut refill: Refill, batches: Bytes, until: Offset) -> io::Result<Refill> {
        self.dir.disk().syncs.run(move || refill.push(&batches, until).map(|()| refill)).await
    }
}
