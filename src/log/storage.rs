//! What all shards share of the log folders: helper threads, and the watch on free space and dirty pages.

use std::cell::Cell;
use std::collections::HashSet;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI64, AtomicU64};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};
use std::{io, iter};

use rustix::io::Errno;

use super::folder::{Folder, Space};
use super::gauges::{Device, Gauges, Readings};
use super::partition_dir::PartitionDir;
use super::pause::{Credit, Pause};
use crate::config::IoMode;
use crate::metrics::figures::FolderFigures;
use crate::runtime::machine::DirtyPages;
use crate::runtime::{self, Budget, Pool};

/// The watch looks again after this much was written, or after a second.
const MEASURE_EVERY_BYTES: u64 = 32 << 20;
const MEASURE_EVERY: Duration = Duration::from_secs(1);
const REPORT_EVERY_BYTES: u64 = 256 << 10;
const REPORT_ALL_BELOW_BYTES: i64 = 1 << 30;
/// Produces stop being read this far below the amount of dirty pages at which the kernel would block a shard.
const DIRTY_MARGIN_BYTES: u64 = 3 * MEASURE_EVERY_BYTES;
const PAUSE_STEP: Duration = Duration::from_millis(5);
/// The pages may be another program's, so produces get a turn after this many steps.
const PAUSE_STEPS_MAX: usize = 200;
const MOVE_THREADS_MAX: usize = 64;
pub(super) const DESCRIPTOR_RETRY: Duration = Duration::from_millis(10);
pub(super) const DESCRIPTOR_RETRIES_MAX: usize = 3000;

/// One log folder, and the threads that block on it. Slow calls have their own, so they hold up no append.
pub struct Disk {
    pub folder: Arc<Folder>,
    pub(super) opens: Pool,
    pub(super) reads: Pool,
    /// A seal takes four syncs, each of which waits behind all that a busy disk has queued. So many must overlap.
    pub syncs: Pool,
    /// For retention. Freeing blocks can take long, so it takes no thread from the syncs.
    pub(super) removals: Pool,
    /// For whole logs, which can take far longer, while a log that waits for its retention cannot sync.
    pub(super) purges: Pool,
    /// How much may still be written before the reserve is reached.
    headroom_bytes: AtomicI64,
    pub(super) scrubbed_bytes: AtomicU64,
    pub(super) repaired_segments: AtomicU64,
    waits: AtomicU64,
    waited_us: AtomicU64,
    device: Option<Device>,
    gauges: Mutex<Gauges>,
}

/// What the logs may use.
pub struct Limits {
    /// For records on their way to a consumer.
    pub replies: &'static Budget,
    /// For records on their way to a follower.
    pub for_peers: &'static Budget,
    /// For recently written records in direct mode, and the indexes of older segments.
    pub caches: &'static Budget,
    pub open_segments_per_shard: usize,
    pub inflated_max_bytes: usize,
    /// `None` is one for each folder.
    pub move_threads: Option<usize>,
}

pub struct Storage {
    disks: Vec<Disk>,
    pub(super) limits: Limits,
    /// Searches by time inflate batches, so they go one at a time.
    pub(super) searches: Pool,
    /// Copies logs between folders.
    pub(super) moves: Pool,
    /// The names of the partition folders in use. A topic's new life waits until its old one has let go.
    names_in_use: Mutex<HashSet<(Arc<str>, i32)>>,
    unmeasured_bytes: AtomicU64,
    pause: Pause,
    paused_us: AtomicU64,
    pauses: Mutex<Readings<u64>>,
    watch: OnceLock<Thread>,
}

impl Disk {
    pub(super) fn is_full(&self) -> bool {
        self.headroom_bytes.load(Relaxed) <= 0
    }

    /// Counts space that is only nice to have, unless it would bring the reserve near.
    pub(super) fn try_take_room(&self, size_bytes: u64) -> bool {
        let take = |headroom: i64| Some(headroom - size_bytes as i64).filter(|left| *left > headroom / 2 && *left > 0);
        self.headroom_bytes.fetch_update(Relaxed, Relaxed, take).is_ok()
    }

    /// Times a direct write or a forced sync. A control group's limit delays those where the device's figures do not
    /// show it.
    pub(super) async fn wait_for<T>(&self, work: impl Future<Output = T>) -> T {
        let began_us = runtime::monotonic_us();
        let outcome = work.await;
        self.waits.fetch_add(1, Relaxed);
        self.waited_us.fetch_add(runtime::monotonic_us() - began_us, Relaxed);
        outcome
    }

    /// Gives `None` if the folder has failed.
    pub async fn space(&self) -> Option<Space> {
        let folder = self.folder.clone();
        self.opens.run(move || folder.space().ok().filter(|_| !folder.is_offline())).await
    }

    fn measure_space(&self, was_full: &mut bool) {
        self.folder.fill_ballast();
        let Ok(space) = self.folder.space() else { return };
        self.gauges.lock().expect("a panic aborts").space = Some(space);
        self.headroom_bytes.store(space.headroom_bytes(), Relaxed);
        let is_full = space.headroom_bytes() <= 0;
        let path = self.folder.path.display();
        match (std::mem::replace(was_full, is_full), is_full) {
            (false, true) => tracing::warn!(
                "{path} has {} MiB free, which is its reserve, so produces are refused: \
                 free some space, or lower retention.bytes or retention.ms",
                space.free >> 20
            ),
            (true, false) => tracing::info!("{path} has room again, so produces are accepted"),
            _ => {}
        }
    }
}

impl Storage {
    pub fn start(folders: &[Arc<Folder>], limits: Limits) -> io::Result<&'static Self> {
        let disk = |folder: &Arc<Folder>| Disk {
            folder: folder.clone(),
            opens: Pool::new("log-open", 2),
            reads: Pool::new("log-read", 4),
            syncs: Pool::new("log-sync", 16),
            removals: Pool::new("log-remove", 8),
            purges: Pool::new("log-purge", 4),
            headroom_bytes: AtomicI64::new(0),
            scrubbed_bytes: AtomicU64::new(0),
            repaired_segments: AtomicU64::new(0),
            waits: AtomicU64::new(0),
            waited_us: AtomicU64::new(0),
            device: Device::of(folder),
            gauges: Mutex::default(),
        };
        let storage: &'static Self = Box::leak(Box::new(Self {
            disks: folders.iter().map(disk).collect(),
            moves: Pool::new("log-move", limits.move_threads.unwrap_or(folders.len()).min(MOVE_THREADS_MAX)),
            limits,
            searches: Pool::new("log-search", 1),
            names_in_use: Mutex::default(),
            unmeasured_bytes: AtomicU64::new(0),
            pause: Pause::default(),
            paused_us: AtomicU64::new(0),
            pauses: Mutex::default(),
            watch: OnceLock::new(),
        }));
        let mut were_full = vec![false; folders.len()];
        storage.measure_space(&mut were_full);
        storage.take_readings();
        let watch = thread::Builder::new().name("log-watch".into()).spawn(move || storage.watch(were_full))?;
        storage.watch.get_or_init(|| watch.thread().clone());
        Ok(storage)
    }

    pub fn disks(&self) -> &[Disk] {
        &self.disks
    }

    /// The folders, the recent share of time in which produces waited for dirty pages, and all such milliseconds.
    pub fn figures(&self) -> (Vec<FolderFigures>, f64, u64) {
        let folder = |disk: &Disk| FolderFigures {
            scrubbed_bytes: disk.scrubbed_bytes.load(Relaxed),
            repaired_segments: disk.repaired_segments.load(Relaxed),
            ..disk.gauges.lock().expect("a panic aborts").figures(&disk.folder, disk.device.as_ref())
        };
        let paused_share = self.pauses.lock().expect("a panic aborts").per_second(|paused_us| *paused_us) / 1e6;
        (self.disks.iter().map(folder).collect(), paused_share.min(1.0), self.paused_us.load(Relaxed) / 1000)
    }

    pub(super) fn disk_of(&self, folder: &Arc<Folder>) -> &Disk {
        self.disks.iter().find(|disk| Arc::ptr_eq(&disk.folder, folder)).expect("every log folder has a disk")
    }

    /// Whether a connection's produce may go on without waiting for [`Self::page_cache_room`].
    pub fn admits(&self, credit: &mut Credit, size_bytes: usize) -> bool {
        self.pause.admits(credit, size_bytes)
    }

    /// Waits while a write to the page cache would block the shard.
    pub async fn page_cache_room(&self) {
        while self.pause.is_on() {
            runtime::sleep(PAUSE_STEP).await;
        }
    }

    pub(super) fn note_written(&self, disk: &Disk, size_bytes: u64) {
        thread_local!(static UNREPORTED_BYTES: Cell<u64> = const { Cell::new(0) });
        // All shards write to these counts, so far from the reserve each reports only now and then.
        let size_bytes = UNREPORTED_BYTES.take() + size_bytes;
        if size_bytes < REPORT_EVERY_BYTES && disk.headroom_bytes.load(Relaxed) > REPORT_ALL_BELOW_BYTES {
            return UNREPORTED_BYTES.set(size_bytes);
        }
        let headroom_bytes = disk.headroom_bytes.fetch_sub(size_bytes as i64, Relaxed);
        let unmeasured_bytes = self.unmeasured_bytes.fetch_add(size_bytes, Relaxed);
        // Writes to blocks that were allocated ahead count twice, so the watch looks well before the count runs out.
        let due_bytes = MEASURE_EVERY_BYTES.min(headroom_bytes.max(0).cast_unsigned() / 4);
        let is_due = unmeasured_bytes + size_bytes >= due_bytes;
        if let Some(watch) = self.watch.get().filter(|_| is_due) {
            watch.unpark();
        }
    }

    /// A write has failed for lack of space, which the watch had not seen coming.
    pub(super) fn note_full(&self, disk: &Disk) {
        disk.headroom_bytes.store(0, Relaxed);
        self.watch.get().into_iter().for_each(Thread::unpark);
    }

    pub(super) fn try_use_name(&self, dir: &PartitionDir) -> bool {
        self.names_in_use.lock().expect("a panic aborts").insert((dir.topic_name.clone(), dir.id.index))
    }

    pub(super) fn release_name(&self, dir: &PartitionDir) {
        self.names_in_use.lock().expect("a panic aborts").remove(&(dir.topic_name.clone(), dir.id.index));
    }

    fn measure_space(&self, were_full: &mut [bool]) {
        iter::zip(&self.disks, were_full).for_each(|(disk, was_full)| disk.measure_space(was_full));
    }

    fn take_readings(&self) {
        if !self.pauses.lock().expect("a panic aborts").is_due() {
            return;
        }
        self.pauses.lock().expect("a panic aborts").push(Instant::now(), self.paused_us.load(Relaxed));
        for disk in &self.disks {
            let counts = disk.device.as_ref().and_then(Device::read);
            let mut gauges = disk.gauges.lock().expect("a panic aborts");
            gauges.waits.push(Instant::now(), (disk.waits.load(Relaxed), disk.waited_us.load(Relaxed)));
            counts.into_iter().for_each(|counts| gauges.device.push(Instant::now(), counts));
        }
    }

    fn watch(&self, mut were_full: Vec<bool>) {
        let is_buffered = self.disks.iter().any(|disk| disk.folder.io_mode == IoMode::PageCache);
        loop {
            thread::park_timeout(MEASURE_EVERY);
            let written_bytes = self.unmeasured_bytes.swap(0, Relaxed);
            self.measure_space(&mut were_full);
            self.take_readings();
            if is_buffered && written_bytes > 0 {
                self.pause_while_too_dirty();
            }
        }
    }

    /// The kernel is already writing back at this level, which lies above its background threshold.
    fn pause_while_too_dirty(&self) {
        let margin_bytes = |pages: &DirtyPages| DIRTY_MARGIN_BYTES.min(pages.throttle_bytes / 8);
        let too_dirty = || DirtyPages::measure().filter(|pages| pages.room_bytes() < margin_bytes(pages));
        let (began, Some(pages)) = (Instant::now(), too_dirty()) else { return };
        self.pause.begin(margin_bytes(&pages) as usize / 8);
        for _ in 0..PAUSE_STEPS_MAX {
            thread::sleep(PAUSE_STEP);
            if too_dirty().is_none() {
                break;
            }
        }
        self.pause.end();
        self.paused_us.fetch_add(began.elapsed().as_micros() as u64, Relaxed);
    }
}

/// Running out of descriptors passes, and says nothing about the disk.
pub(super) fn is_out_of_descriptors(error: &io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::MFILE | Errno::NFILE))
}

/// Runs `work` on a helper thread, again and again while the process is out of descriptors.
pub fn with_descriptors<T>(mut work: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    for _ in 0..DESCRIPTOR_RETRIES_MAX {
        match work() {
            Err(error) if is_out_of_descriptors(&error) => thread::sleep(DESCRIPTOR_RETRY),
            result => return result,
        }
    }
    work()
}
