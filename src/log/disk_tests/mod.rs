//! Tests of the log's blocking half, on real files in a temporary folder.

mod damage;
mod folders;
mod formats;
mod lookups;
mod moves;
mod recovery;
mod transactions;
mod truncation;

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use tempfile::TempDir;

use super::chain::Chain;
use super::checkpoint::{self, CheckpointEntry};
use super::file::SegmentFile;
use super::folder::{Folder, open_folders};
use super::index::SegmentIndex;
use super::names::FileKind;
use super::partition_dir::PartitionDir;
use super::recovery::Recovered;
use super::seal::seal;
use super::snapshot::Snapshot;
use super::startup::{Held, recover_all};
use crate::config::{IoMode, TopicConfig};
use crate::record::{BatchBuilder, BatchHeader, Codec};
use crate::replica::epochs::Epochs;
use crate::replica::producers::Producers;
use crate::types::{LeaderEpoch, NodeId, Offset, PartitionId, ProducerId, TopicId};

const MODES: [IoMode; 2] = [IoMode::PageCache, IoMode::Direct];
const INTERVAL_BYTES: u64 = 200;
/// Earlier than any file's modification time, so that replay stamps producers with it too.
const NOW_MS: i64 = 1_000;

fn temporary_folder(mode: IoMode) -> (TempDir, Arc<Folder>) {
    let root = TempDir::new().unwrap();
    let folders = open_folders(&[root.path().to_owned()], root.path(), NodeId(1), None, mode).unwrap();
    (root, folders.metadata)
}

fn new_partition(folder: &Arc<Folder>, topic_name: &str) -> PartitionDir {
    PartitionDir::new(Arc::clone(folder), topic_name, PartitionId { topic: TopicId::random(), index: 0 })
}

fn names_in(path: &Path) -> Vec<String> {
    let entries = fs::read_dir(path).unwrap();
    let mut names: Vec<_> = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

fn edit(path: &Path, change: impl FnOnce(&mut Vec<u8>)) {
    let mut bytes = fs::read(path).unwrap();
    change(&mut bytes);
    // In place, because replacing a file makes ext4 flush it.
    let mut file = fs::OpenOptions::new().write(true).open(path).unwrap();
    file.write_all(&bytes).unwrap();
    file.set_len(bytes.len() as u64).unwrap();
}

/// A batch as the test wrote it.
struct Written {
    segment: Offset,
    position: u64,
    header: BatchHeader,
    bytes: Bytes,
}

impl Written {
    fn end(&self) -> u64 {
        self.position + self.bytes.len() as u64
    }
}

/// A partition written the simplest way, which remembers every batch so that tests can work out what to expect.
struct TestLog {
    _root: TempDir,
    dir: PartitionDir,
    index: SegmentIndex,
    next_offset: Offset,
    written: Vec<Written>,
}

impl TestLog {
    fn new(mode: IoMode) -> Self {
        let (root, folder) = temporary_folder(mode);
        let dir = new_partition(&folder, "orders");
        dir.create().unwrap();
        SegmentFile::create(&dir, Offset(0)).unwrap();
        Self { _root: root, dir, index: SegmentIndex::new(Offset(0)), next_offset: Offset(0), written: Vec::new() }
    }

    /// Sealed segments and an active one, of four batches each.
    fn with_segments(mode: IoMode, count: usize) -> Self {
        let mut log = Self::new(mode);
        for segment in 0..count {
            if segment > 0 {
                log.roll();
            }
            log.append_batches(4, 30);
        }
        log
    }

    fn append_batches(&mut self, count: usize, value_bytes: usize) {
        for _ in 0..count {
            self.append(&[self.next_offset.0 * 10, self.next_offset.0 * 10 + 1], value_bytes);
        }
    }

    /// Three producers take turns, and the leader epoch rises with every third batch.
    fn append(&mut self, timestamps: &[i64], value_bytes: usize) {
        let number = self.written.len() as i32;
        let mut builder = BatchBuilder::new(Codec::None).assigned(self.next_offset, LeaderEpoch(number / 3));
        builder = builder.producer(ProducerId((number % 3).into()), 0, number);
        for &timestamp in timestamps {
            builder.push(timestamp, None, Some(&vec![b'v'; value_bytes]), &[]);
        }
        self.write(builder.finish());
    }

    fn write(&mut self, bytes: Bytes) {
        let header = BatchHeader::parse(&bytes).unwrap();
        fs::OpenOptions::new().append(true).open(self.active_path()).unwrap().write_all(&bytes).unwrap();
        self.written.push(Written {
            segment: self.index.base_offset(),
            position: self.index.size_bytes(),
            header,
            bytes,
        });
        self.index.observe(&header, INTERVAL_BYTES);
        self.next_offset = header.next_offset();
    }

    fn state_after(&self, batches: usize) -> (Producers, Epochs) {
        let (mut producers, mut epochs) = (Producers::default(), Epochs::default());
        for Written { header, .. } in &self.written[..batches] {
            producers.record(header, header.base_offset(), NOW_MS);
            epochs.assign(header.leader_epoch().unwrap(), header.base_offset());
        }
        (producers, epochs)
    }

    fn seal(&self) {
        let (producers, epochs) = self.state_after(self.written.len());
        let snapshot = Snapshot::new(self.next_offset, &producers, &Default::default(), &epochs);
        seal(&self.dir, &self.active_file(), &self.index, Some(&snapshot), false).unwrap();
    }

    fn start_segment(&mut self) {
        self.index = SegmentIndex::new(self.next_offset);
        SegmentFile::create(&self.dir, self.next_offset).unwrap();
    }

    fn roll(&mut self) {
        self.seal();
        self.start_segment();
    }

    fn checkpoint(&self, start_offset: i64, recovery_point: i64) {
        let (start_offset, recovery_point) = (Offset(start_offset), Offset(recovery_point));
        let entry = CheckpointEntry { recovery_point, start_offset, high_watermark: recovery_point };
        checkpoint::store(&self.dir.folder, &[(self.dir.id, entry)].into()).unwrap();
    }

    fn stop_cleanly(&self) {
        self.seal();
        self.checkpoint(0, self.next_offset.0);
        checkpoint::mark_clean(&self.dir.folder, crate::types::BrokerEpoch(7)).unwrap();
    }

    fn path(&self, kind: FileKind, offset: i64) -> PathBuf {
        self.dir.path().join(kind.name(Offset(offset)))
    }

    fn active_path(&self) -> PathBuf {
        self.path(FileKind::Log, self.index.base_offset().0)
    }

    fn active_file(&self) -> SegmentFile {
        SegmentFile::open(&self.dir, self.index.base_offset()).unwrap()
    }

    /// Reads the active segment as a helper thread does.
    fn read(&self, index: &SegmentIndex, offset: Offset, max_bytes: usize) -> std::io::Result<Bytes> {
        let (file, chain) = (self.active_file(), Chain::to(offset, index, self.index.size_bytes(), self.next_offset));
        chain.find(&file, offset)?.map_or(Ok(Bytes::new()), |first| chain.read(&file, first, max_bytes))
    }

    fn recover(&self) -> Recovered {
        let config = Arc::new(TopicConfig { index_interval_bytes: INTERVAL_BYTES, ..TopicConfig::default() });
        let folders = [Arc::clone(&self.dir.folder)];
        let held = Held { config, is_replicated: false };
        recover_all(&folders, 1, NOW_MS, usize::MAX, |_, _| Some(held.clone()), |_| Ok(()))
            .unwrap()
            .remove(&self.dir.id)
            .unwrap()
    }

    /// Recovers, and checks the files and all the state against a log of only the first `batches`.
    #[track_caller]
    fn assert_recovers(&self, batches: usize) -> Recovered {
        let (recovered, sound) = (self.recover(), &self.written[..batches]);
        assert_eq!(recovered.next_offset, sound.last().map_or(Offset(0), |last| last.header.next_offset()));
        assert_eq!((recovered.producers.clone(), recovered.epochs.clone()), self.state_after(batches));
        let logs = names_in(&self.dir.path()).iter().filter(|name| name.ends_with(".log")).count();
        assert_eq!(logs, recovered.segments.len());

        let mut stored = Vec::new();
        for segment in &recovered.segments {
            let bytes = fs::read(self.path(FileKind::Log, segment.base_offset.0)).unwrap();
            let mut index = SegmentIndex::new(segment.base_offset);
            for batch in sound.iter().filter(|batch| batch.segment == segment.base_offset) {
                index.observe(&batch.header, INTERVAL_BYTES);
            }
            assert_eq!((segment.size_bytes, segment.max_timestamp), (index.size_bytes(), index.max_timestamp()));
            if segment.base_offset == recovered.active_index.base_offset() {
                assert_eq!(
                    (&recovered.active_index.offsets, recovered.active_index.extent),
                    (&index.offsets, index.extent)
                );
                if self.dir.folder.io_mode == IoMode::Direct {
                    assert_eq!(recovered.active_tail, bytes[bytes.len() - bytes.len() % self.dir.folder.block_bytes..]);
                }
            }
            stored.extend(bytes);
        }
        assert!(stored == sound.iter().map(|batch| &batch.bytes[..]).collect::<Vec<_>>().concat());
        recovered
    }
}
