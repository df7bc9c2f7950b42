//! A replica's log in memory, with one record in each batch. It stands in for `log::Log`, around the same state.

use ringway::record::{BatchBuilder, BatchHeader, Codec, Marker};
use ringway::replica::epochs::Epochs;
use ringway::replica::follower::LocalLog;
use ringway::replica::outcomes::Outcomes;
use ringway::replica::producers::Producers;
use ringway::replica::rewind::Rewind;
use ringway::transaction::Producer;
use ringway::types::Offset;

#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    pub header: BatchHeader,
    pub content: Content,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Content {
    /// An idempotent producer's, counted from 0.
    Numbered(u64),
    /// A write of the transaction with this number.
    Transactional(usize),
    Marker(Marker),
    /// The key and value of a coordinator's record.
    State(Vec<u8>, Vec<u8>),
}

impl Entry {
    pub fn new(sender: Option<(Producer, i32)>, content: Content) -> Self {
        let mut builder = BatchBuilder::new(Codec::None);
        if let Some((producer, sequence)) = sender {
            builder = builder.producer(producer.id, producer.epoch, sequence);
        }
        if matches!(content, Content::Transactional(_)) {
            builder = builder.transactional();
        }
        builder.push(0, None, None, &[]);
        Self { header: builder.finish_checked().header, content }
    }
}

pub struct Log {
    /// By offset. Those from `written` on are still on their way to the kernel.
    pub entries: Vec<Entry>,
    pub written: usize,
    pub synced: usize,
    pub high_watermark: usize,
    /// The high watermark that a restart finds.
    pub checkpoint: usize,
    pub epochs: Epochs,
    pub producers: Producers,
    pub outcomes: Outcomes,
    rewind: Rewind,
}

impl Log {
    pub fn recover(entries: &[Entry], synced: usize, checkpoint: usize) -> Self {
        let (written, checkpoint) = (entries.len(), checkpoint.min(entries.len()));
        let mut log = Self {
            entries: Vec::new(),
            written,
            synced: synced.min(written),
            high_watermark: 0,
            checkpoint,
            epochs: Epochs::default(),
            producers: Producers::default(),
            outcomes: Outcomes::default(),
            rewind: Rewind::new(Offset(0), Producers::default()),
        };
        entries.iter().for_each(|entry| log.take_in(entry.clone()));
        log.commit(checkpoint);
        log
    }

    /// What the next run finds, if the entries below `end` have survived.
    pub fn reopen(&self, end: usize) -> Self {
        Self::recover(&self.entries[..end], self.synced, self.checkpoint)
    }

    pub fn take_in(&mut self, entry: Entry) {
        let header = &entry.header;
        assert_eq!(header.base_offset(), self.next_offset(), "a batch follows the log's end");
        let marker = if let Content::Marker(marker) = entry.content { Some(marker) } else { None };
        self.epochs.assign(header.leader_epoch().expect("a leader assigned it"), header.base_offset());
        self.outcomes.observe(&mut self.producers, header, marker, 0);
        self.rewind.record(header, marker, 0);
        self.entries.push(entry);
    }

    pub fn commit(&mut self, high_watermark: usize) {
        self.high_watermark = high_watermark;
        self.rewind.commit(offset(high_watermark));
        self.outcomes.commit(offset(high_watermark));
    }

    pub fn truncate(&mut self, end: usize) {
        self.entries.truncate(end);
        for mark in [&mut self.written, &mut self.synced, &mut self.high_watermark, &mut self.checkpoint] {
            *mark = end.min(*mark);
        }
        let end = self.next_offset();
        self.producers = self.rewind.producers_at(end).unwrap_or_else(|| self.reopen(self.entries.len()).producers);
        self.rewind = Rewind::new(end, self.producers.clone());
        self.epochs.truncate(end);
        self.outcomes.truncate(end);
    }

    pub fn is_written(&self) -> bool {
        self.written == self.entries.len()
    }

    pub fn next_offset(&self) -> Offset {
        offset(self.entries.len())
    }

    pub fn stable_offset(&self) -> usize {
        index(self.outcomes.stable_offset(self.producers.first_open(), offset(self.high_watermark)))
    }

    pub fn local(&self) -> LocalLog<'_> {
        LocalLog { start_offset: Offset(0), end_offset: offset(self.written), epochs: &self.epochs }
    }
}

pub fn offset(index: usize) -> Offset {
    Offset(index as i64)
}

pub fn index(offset: Offset) -> usize {
    offset.0 as usize
}
