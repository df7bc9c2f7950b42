//! Passes over real files, compared with a model after every recovery.

mod crashes;
mod model;
mod passes;

use std::fs;
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::Arc;

use tempfile::TempDir;

use self::model::{Entry, Model};
use super::{Cancel, Cleaner, Draft, Input, Pass, Plan, store_cleaned_offset, swap};
use crate::config::{BrokerConfig, IoMode, TopicConfig};
use crate::log::file::SegmentFile;
use crate::log::folder::open_folders;
use crate::log::index::SegmentIndex;
use crate::log::names::FileKind;
use crate::log::partition_dir::PartitionDir;
use crate::log::recovery::Recovered;
use crate::log::scan;
use crate::log::startup::{Held, recover_all};
use crate::record::{self, BatchBuilder, Codec, Inflater};
use crate::types::{LeaderEpoch, NodeId, Offset, PartitionId, ProducerId, TopicId};

const MODES: [IoMode; 2] = [IoMode::PageCache, IoMode::Direct];
const DELETE_RETENTION_MS: i64 = 100;

fn cleaner(map_bytes: usize) -> &'static Arc<Cleaner> {
    let pairs = [("log.cleaner.dedupe.buffer.size", &*map_bytes.to_string()), ("log.cleaner.io.buffer.size", "0")];
    Box::leak(Box::new(Arc::new(Cleaner::new(&BrokerConfig::from_pairs(&pairs).unwrap()))))
}

/// A partition's files, and what they should hold.
struct TestLog {
    _root: TempDir,
    dir: PartitionDir,
    config: Arc<TopicConfig>,
    model: Model,
    active_base: Offset,
    now_ms: i64,
}

/// A pass that has mapped its keys.
struct Begun {
    pass: Pass,
    cancel: Cancel,
    end_offset: Offset,
    groups: Vec<Vec<Input>>,
}

impl TestLog {
    fn new(mode: IoMode, segment_bytes: u64) -> Self {
        let root = TempDir::new().unwrap();
        let folder = open_folders(&[root.path().to_owned()], root.path(), NodeId(1), None, mode).unwrap().metadata;
        let dir = PartitionDir::new(folder, "prices", PartitionId { topic: TopicId::random(), index: 0 });
        dir.create().unwrap();
        SegmentFile::create(&dir, Offset(0)).unwrap();
        let (delete_retention_ms, index_interval_bytes) = (DELETE_RETENTION_MS, 100);
        let config = TopicConfig { segment_bytes, delete_retention_ms, index_interval_bytes, ..TopicConfig::default() };
        Self { _root: root, dir, config: config.into(), model: Model::default(), active_base: Offset(0), now_ms: 1000 }
    }

    /// One batch to a closed segment, in the notation of [`write`](Self::write).
    fn with_segments(mode: IoMode, segment_bytes: u64, segments: &[&str]) -> Self {
        let mut log = Self::new(mode, segment_bytes);
        for pairs in segments {
            log.write(pairs, Codec::None, None);
            log.roll();
        }
        log
    }

    /// One batch from words such as `a=1`. A bare key is a tombstone, and `-` stands for no key.
    fn write(&mut self, pairs: &str, codec: Codec, producer: Option<ProducerId>) {
        let base_offset = self.model.end_offset;
        let mut builder = BatchBuilder::new(codec).assigned(base_offset, LeaderEpoch(0));
        if let Some(id) = producer {
            builder = builder.producer(id, 0, base_offset.0 as i32);
        }
        for (offset, pair) in (base_offset.0..).zip(pairs.split(' ')) {
            let (key, value) = pair.split_once('=').map_or((pair, None), |(key, value)| (key, Some(value.as_bytes())));
            let key = (key != "-").then_some(key.as_bytes());
            // Timestamps go back and forth, since only offsets may decide which record is the later.
            builder.push(offset * 37 % 101, key, value, &[(b"trace", Some(&offset.to_be_bytes()))]);
        }
        let bytes = builder.finish();
        fs::OpenOptions::new().append(true).open(self.path(self.active_base)).unwrap().write_all(&bytes).unwrap();
        self.model.append(decode(&bytes).remove(0));
    }

    fn roll(&mut self) {
        if self.active_base < self.model.end_offset {
            self.active_base = self.model.end_offset;
            SegmentFile::create(&self.dir, self.active_base).unwrap();
        }
    }

    fn path(&self, base_offset: Offset) -> PathBuf {
        self.dir.path().join(FileKind::Log.name(base_offset))
    }

    /// With no checkpoint, recovery verifies every segment, and would cut the log at any fault.
    fn recover(&self) -> Recovered {
        let folders = [self.dir.folder.clone()];
        let held = Held { config: self.config.clone(), is_replicated: false };
        recover_all(&folders, 1, self.now_ms, usize::MAX, |_, _| Some(held.clone()), |_| Ok(()))
            .unwrap()
            .remove(&self.dir.id)
            .unwrap()
    }

    /// Gives `None` if nothing below `bound` is dirty.
    fn begin(&self, cleaner: &Arc<Cleaner>, bound: Offset) -> io::Result<Option<Begun>> {
        self.begin_from(&self.recover(), cleaner, bound)
    }

    fn begin_from(&self, found: &Recovered, cleaner: &Arc<Cleaner>, bound: Offset) -> io::Result<Option<Begun>> {
        let inputs = found.segments.windows(2).map(|pair| Input { segment: pair[0], end_offset: pair[1].base_offset });
        let inputs = inputs.take_while(|input| input.end_offset <= bound).collect();
        let Some(plan) = Plan::new(inputs, found.cleaned_offset, &self.config, self.now_ms) else { return Ok(None) };
        let (cancel, producer_ends) = (Cancel::default(), found.producers.last_offsets().collect());
        let mut pass =
            Pass::new(cleaner.clone(), self.dir.clone(), &self.config, producer_ends, self.now_ms, cancel.clone());
        let end_offset = pass.map_keys(&plan, Vec::new())?;
        assert!(plan.dirty.start < end_offset && end_offset <= bound, "every pass gets further, within its bound");
        let groups = plan.groups(end_offset, &self.config).into_iter().map(|group| plan.inputs[group].to_vec());
        Ok(Some(Begun { pass, cancel, end_offset, groups: groups.collect() }))
    }

    /// Runs a pass, abandons it if it has more than `groups_max` groups, and says whether anything was dirty.
    fn clean_some(&mut self, cleaner: &Arc<Cleaner>, bound: Offset, groups_max: usize) -> bool {
        let Some(Begun { mut pass, end_offset, groups, .. }) = self.begin(cleaner, bound).unwrap() else {
            return false;
        };
        let mut reached = Offset(0);
        for group in groups.iter().take(groups_max) {
            if let Some(first_change) = pass.first_change(group).unwrap() {
                let draft = Draft::create(&self.dir, group[0].segment.base_offset).unwrap();
                swap(&self.dir, group, &pass.rewrite(group, first_change, draft).unwrap().index).unwrap();
            }
            reached = group.last().unwrap().end_offset;
        }
        if groups.len() <= groups_max {
            store_cleaned_offset(&self.dir, end_offset).unwrap();
        }
        self.model.clean(end_offset, reached, self.now_ms);
        // Before recovery, which would store the indexes afresh.
        groups.iter().take(groups_max).for_each(|group| self.assert_indexed(group[0].segment.base_offset));
        self.assert_recovers();
        true
    }

    fn clean(&mut self, cleaner: &Arc<Cleaner>) -> bool {
        self.clean_some(cleaner, self.model.end_offset, usize::MAX)
    }

    #[track_caller]
    fn assert_recovers(&self) -> Recovered {
        let recovered = self.recover();
        assert_eq!((recovered.start_offset, recovered.next_offset), (Offset(0), self.model.end_offset));
        let read = |base_offset| decode(&fs::read(self.path(base_offset)).unwrap());
        self.model.assert_matches(recovered.segments.iter().map(|segment| read(segment.base_offset)).collect());
        for entry in fs::read_dir(self.dir.path()).unwrap() {
            let name = entry.unwrap().file_name().into_string().unwrap();
            assert!(!name.ends_with(".draft") && !name.ends_with(".swap"), "{name} is left");
        }
        recovered
    }

    #[track_caller]
    fn assert_indexed(&self, base_offset: Offset) {
        let (bytes, file) = (fs::read(self.path(base_offset)).unwrap(), SegmentFile::open(&self.dir, base_offset));
        let size_bytes = bytes.len() as u64;
        let index = SegmentIndex::load(&self.dir, base_offset, &file.unwrap(), size_bytes, 100).unwrap();
        for header in record::batches(&bytes).map(|batch| batch.unwrap().header) {
            let from = index.position_for_offset(header.base_offset());
            assert_eq!(
                scan::find_offset(&bytes[..], from, size_bytes, header.base_offset()).unwrap().unwrap().1,
                header
            );
        }
    }
}

fn decode(bytes: &[u8]) -> Vec<model::Stored> {
    let mut inflater = Inflater::new(1 << 24);
    let text = |bytes: &[u8]| String::from_utf8(bytes.to_vec()).unwrap();
    let entry = |record: record::Record<'_>| Entry {
        offset: record.offset,
        timestamp: record.timestamp,
        key: record.key.map(text),
        value: record.value.map(text),
        headers: record.headers().map(|(_, value)| value.unwrap().to_vec()).collect(),
    };
    let stored = |batch: record::Batch<'_>| {
        let header = record::verify_stored(batch.bytes).unwrap();
        let records = record::records(batch.bytes, &mut inflater).unwrap();
        model::Stored {
            offsets: header.base_offset()..header.next_offset(),
            producer: header.producer_id().map(|id| (id, header.base_sequence(), header.last_sequence())),
            codec: header.codec(),
            horizon_ms: header.delete_horizon_ms(),
            entries: records.map(|record| entry(record.unwrap())).collect(),
        }
    };
    record::batches(bytes).map(Result::unwrap).map(stored).collect()
}
