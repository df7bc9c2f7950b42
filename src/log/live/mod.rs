//! A partition's log while the broker runs. Only the shard that owns the partition touches it.
//!
//! - An append gets its offset and its place at once, and is queued. One writer empties the queue in order.
//! - Readers, and acknowledgements, go by what is written, never by what is assigned.
//! - Seals, syncs and deletions take turns on helper threads, in the order in which they fell due.

mod append;
mod buffered;
mod compaction;
mod copy;
mod cut;
mod direct;
mod home;
mod open;
mod read;
mod recent;
mod relocate;
mod repair;
mod retention;
mod scrub;
mod search;
mod stable;
mod sync;
mod write;

use std::cell::{Ref, RefCell};
use std::collections::VecDeque;
use std::io;
use std::rc::Rc;
use std::sync::Arc;

use bytes::Bytes;

pub use append::Appended;
pub use copy::{Copies, CopyError};
pub use cut::Cut;
pub use home::Home;
pub use open::close_idle_segments;
pub use read::{ReadError, Reader};
pub use relocate::{Mover, Progress};
pub use repair::Replicas;
pub use scrub::{DamagedSegment, take_newly_damaged};

use self::buffered::BufferedWriter;
use self::compaction::Compaction;
use self::direct::DirectWriter;
use self::recent::Recent;
use self::relocate::Relocation;
use self::scrub::Diagnosis;
use super::checkpoint::CheckpointEntry;
use super::file::SegmentFile;
use super::index::SegmentIndex;
use super::partition_dir::PartitionDir;
use super::records::Lease;
use super::recovery::{Recovered, SegmentSummary};
use super::snapshot::Snapshot;
use super::storage::Storage;
use crate::config::TopicConfig;
use crate::record::PREFIX_BYTES;
use crate::replica::epochs::Epochs;
use crate::replica::follower::LocalLog;
use crate::replica::outcomes::Outcomes;
use crate::replica::producers::Producers;
use crate::replica::rewind::Rewind;
use crate::runtime::{self, Notify, Permit, Turns};
use crate::types::{LeaderEpoch, Offset};

pub struct Log {
    pub dir: Home,
    storage: &'static Storage,
    state: RefCell<State>,
    /// Called with the number of bytes written whenever the end moves, and with none when the log fails.
    on_progress: Box<dyn Fn(usize)>,
    /// Woken when the writer has written, entered another segment or stopped.
    writer_moved: Notify,
    /// Seals, syncs and deletions.
    upkeep: Turns,
    /// Opening older segments for readers.
    loading: Turns,
    /// Moves to other log folders.
    moving: Turns,
}

struct State {
    config: Arc<TopicConfig>,
    /// Oldest first, and never empty. The last is the active one.
    segments: VecDeque<Segment>,
    start_offset: Offset,
    /// The end of what is written, and synced if `flush.messages` asks for that.
    end_offset: Offset,
    /// Consumers, retention and compaction stay below it. It lies between the start and the end.
    high_watermark: Offset,
    recovery_point: Offset,
    producers: Producers,
    outcomes: Outcomes,
    is_storing_aborts: bool,
    /// Only a log that has other replicas can be cut, so only that pays for this.
    rewind: Option<Rewind>,
    epochs: Epochs,
    /// The offset that the next append gets.
    next_offset: Offset,
    queue: VecDeque<Queued>,
    /// The segment that the front of the queue belongs to.
    writing_base: Offset,
    is_writing: bool,
    /// Whether the partition has a folder. One that was never written needs none.
    has_folder: bool,
    is_closed: bool,
    is_deleted: bool,
    /// Whether the writer waits for space on the disk.
    is_starved: bool,
    is_cutting: bool,
    lease: Lease,
    /// The newest segment whose name is known to be durable.
    named_base: Option<Offset>,
    /// The `flush.ms` with which the running timer was started.
    flush_timer_ms: Option<u64>,
    /// How much earlier than `segment.ms` the active segment rolls, as a share of `segment.jitter.ms`.
    jitter: f32,
    buffered: BufferedWriter,
    direct: DirectWriter,
    recent: Recent,
    compaction: Compaction,
    relocation: Relocation,
}

struct Segment {
    base_offset: Offset,
    written_bytes: u64,
    /// Of its first batch. It is known once the segment is sealed.
    first_timestamp: i64,
    max_timestamp: i64,
    /// When it was last appended to.
    modified_ms: i64,
    /// When this process created or recovered it.
    opened_ms: i64,
    has_file: bool,
    /// Whether its index is on disk, and may be dropped from memory.
    is_sealed: bool,
    index: Option<Arc<SegmentIndex>>,
    index_memory: Option<Permit>,
    file: Option<Arc<SegmentFile>>,
    was_used: bool,
    /// Reads check the batches before this position, which have lain on the disk since they were written.
    trusted_from: u64,
    diagnosis: Option<Box<Diagnosis>>,
}

enum Queued {
    /// A batch, or several from a leader, as the prefix that holds the first's offset and epoch, and the rest.
    Batch { prefix: [u8; PREFIX_BYTES], rest: Bytes, next_offset: Offset },
    /// What follows belongs to the segment that starts at `base_offset`.
    Roll { base_offset: Offset, snapshot: Snapshot },
    /// What follows waits until the log is in another log folder.
    Move,
}

/// The log's folder has failed, or the log was closed. The cause is in the broker's log.
#[derive(Debug)]
pub struct Unavailable;

impl Segment {
    fn empty(base_offset: Offset, now_wall_ms: i64) -> Self {
        let index = SegmentIndex::new(base_offset);
        let summary = SegmentSummary::new(base_offset, index.extent, now_wall_ms);
        Self { has_file: false, is_sealed: false, index: Some(Arc::new(index)), ..Self::stored(&summary, now_wall_ms) }
    }

    fn stored(summary: &SegmentSummary, now_wall_ms: i64) -> Self {
        Self {
            base_offset: summary.base_offset,
            written_bytes: summary.size_bytes,
            first_timestamp: summary.first_timestamp,
            max_timestamp: summary.max_timestamp,
            modified_ms: summary.modified_ms,
            opened_ms: now_wall_ms,
            has_file: true,
            is_sealed: true,
            index: None,
            index_memory: None,
            file: None,
            was_used: false,
            trusted_from: summary.size_bytes,
            diagnosis: None,
        }
    }
}

impl State {
    /// The place of the last segment that starts at or before `offset`, or of the first.
    fn place_of(&self, offset: Offset) -> usize {
        self.segments.partition_point(|segment| segment.base_offset <= offset).saturating_sub(1)
    }

    /// The offset after the last batch that is written to the segment at `place`.
    fn end_of(&self, place: usize) -> Offset {
        let next = self.segments.get(place + 1).filter(|_| self.segments[place].base_offset < self.writing_base);
        next.map_or(self.end_offset, |next| next.base_offset)
    }

    fn segment(&mut self, base_offset: Offset) -> Option<&mut Segment> {
        let place = self.place_of(base_offset);
        Some(&mut self.segments[place]).filter(|segment| segment.base_offset == base_offset)
    }

    fn active(&mut self) -> &mut Segment {
        self.segments.back_mut().expect("a log has a segment")
    }

    /// Tells the writer that its file is another, or was cut, and ends in the partial block `tail`.
    fn write_after(&mut self, tail: &[u8]) {
        (self.buffered, self.direct) = (BufferedWriter::default(), DirectWriter::after(tail));
    }

    /// Lets go of the open files from `place` on. A helper thread should drop them, because the last close of an
    /// unlinked file frees its blocks, which is too slow for a shard.
    fn take_files(&mut self, place: usize) -> Vec<Arc<SegmentFile>> {
        self.direct.close_file();
        self.segments.range_mut(place..).filter_map(|segment| segment.file.take()).collect()
    }

    fn writing(&mut self) -> &mut Segment {
        self.segment(self.writing_base).expect("the segment being written is never deleted")
    }
}

impl Log {
    /// The log of a partition that has never been written.
    pub fn empty(
        storage: &'static Storage,
        dir: PartitionDir,
        config: Arc<TopicConfig>,
        on_progress: impl Fn(usize) + 'static,
    ) -> Rc<Self> {
        let state = State {
            config,
            segments: VecDeque::from([Segment::empty(Offset(0), runtime::now().wall_ms)]),
            start_offset: Offset(0),
            end_offset: Offset(0),
            high_watermark: Offset(0),
            recovery_point: Offset(0),
            rewind: None,
            producers: Producers::default(),
            outcomes: Outcomes::default(),
            is_storing_aborts: false,
            epochs: Epochs::default(),
            next_offset: Offset(0),
            queue: VecDeque::new(),
            writing_base: Offset(0),
            is_writing: false,
            has_folder: false,
            is_closed: false,
            is_deleted: false,
            is_starved: false,
            is_cutting: false,
            lease: Lease::default(),
            named_base: None,
            flush_timer_ms: None,
            jitter: fastrand::f32(),
            buffered: BufferedWriter::default(),
            direct: DirectWriter::default(),
            recent: Recent::default(),
            compaction: Compaction::default(),
            relocation: Relocation::default(),
        };
        Rc::new(Self {
            dir: Home { disk: storage.disk_of(&dir.folder).into(), topic_name: dir.topic_name, id: dir.id },
            storage,
            state: RefCell::new(state),
            on_progress: Box::new(on_progress),
            writer_moved: Notify::default(),
            upkeep: Turns::default(),
            loading: Turns::default(),
            moving: Turns::default(),
        })
    }

    /// Gives an empty log what recovery found in its folder.
    pub fn restore(&self, recovered: Recovered) {
        assert!(self.storage.try_use_name(&self.dir.now()), "a recovered folder has one owner");
        let now_wall_ms = runtime::now().wall_ms;
        let mut state = self.state.borrow_mut();
        state.segments = recovered.segments.iter().map(|summary| Segment::stored(summary, now_wall_ms)).collect();
        state.writing_base = recovered.active_index.base_offset();
        state.write_after(&recovered.active_tail);
        let active = state.active();
        active.is_sealed = false;
        active.index = Some(Arc::new(recovered.active_index));
        state.start_offset = recovered.start_offset;
        state.end_offset = recovered.next_offset;
        state.next_offset = recovered.next_offset;
        state.high_watermark = recovered.high_watermark;
        state.recovery_point = recovered.recovery_point;
        state.producers = recovered.producers;
        state.outcomes = recovered.outcomes;
        state.epochs = recovered.epochs;
        state.compaction.cleaned_offset = recovered.cleaned_offset;
        state.has_folder = true;
        drop(state);
        recovered.damage.into_iter().for_each(|damage| self.note_damage(damage));
    }

    pub fn config(&self) -> Ref<'_, TopicConfig> {
        Ref::map(self.state.borrow(), |state| &*state.config)
    }

    pub fn set_config(&self, config: Arc<TopicConfig>) {
        let mut state = self.state.borrow_mut();
        if !config.cleanup_policy.compact {
            state.compaction.cancel();
        }
        state.config = config;
    }

    pub fn start_offset(&self) -> Offset {
        self.state.borrow().start_offset
    }

    /// The offset after the last record that is written.
    pub fn end_offset(&self) -> Offset {
        self.state.borrow().end_offset
    }

    /// The offset that the next append gets.
    pub fn next_offset(&self) -> Offset {
        self.state.borrow().next_offset
    }

    /// Whether all that was appended is written.
    pub fn is_written(&self) -> bool {
        self.end_offset() == self.next_offset()
    }

    pub fn high_watermark(&self) -> Offset {
        self.state.borrow().high_watermark
    }

    /// Raises the high watermark to `offset`, which is at most the end.
    pub fn commit(self: &Rc<Self>, offset: Offset) {
        let mut state = self.state.borrow_mut();
        state.high_watermark = offset;
        state.rewind.iter_mut().for_each(|rewind| rewind.commit(offset));
        state.outcomes.commit(offset);
        drop(state);
        self.store_aborts_if_due();
    }

    pub fn set_replicated(&self, is_replicated: bool) {
        let state = &mut *self.state.borrow_mut();
        if is_replicated != state.rewind.is_some() {
            state.rewind = is_replicated.then(|| Rewind::new(state.next_offset, state.producers.clone()));
        }
    }

    /// Shows the log to the rules of replication.
    pub fn with_local<T>(&self, look: impl FnOnce(LocalLog<'_>) -> T) -> T {
        let State { start_offset, end_offset, ref epochs, .. } = *self.state.borrow();
        look(LocalLog { start_offset, end_offset, epochs })
    }

    pub fn size_bytes(&self) -> u64 {
        self.state.borrow().segments.iter().map(|segment| segment.written_bytes).sum()
    }

    pub fn epochs(&self) -> Ref<'_, Epochs> {
        Ref::map(self.state.borrow(), |state| &state.epochs)
    }

    /// Notes that what is appended from now on belongs to `epoch`.
    pub fn begin_epoch(&self, epoch: LeaderEpoch) {
        let state = &mut *self.state.borrow_mut();
        state.epochs.assign(epoch, state.next_offset);
    }

    pub fn expire_producers(&self, now_wall_ms: i64, expiration_ms: i64) {
        let mut state = self.state.borrow_mut();
        state.producers.expire(now_wall_ms, expiration_ms);
        state.rewind.iter_mut().for_each(|rewind| rewind.expire(now_wall_ms, expiration_ms));
    }

    /// What the folder's checkpoint should say of this log, if it has files.
    pub fn checkpoint_entry(&self) -> Option<CheckpointEntry> {
        let State { recovery_point, start_offset, high_watermark, has_folder, .. } = *self.state.borrow();
        has_folder.then_some(CheckpointEntry { recovery_point, start_offset, high_watermark })
    }

    pub fn is_offline(&self) -> bool {
        self.dir.folder().is_offline()
    }

    /// Takes the whole folder offline: after a failed write or sync, nothing on it can be trusted to last.
    fn fail(&self, error: &io::Error, what: &str) -> Unavailable {
        self.dir.folder().fail(error, &format!("{what} {}", self.dir.path().display()));
        Unavailable
    }
}
