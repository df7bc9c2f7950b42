//! What compaction should leave, worked out from the whole log with no regard for memory, segments or earlier passes.

use std::collections::HashMap;
use std::ops::Range;

use super::DELETE_RETENTION_MS;
use crate::record::Codec;
use crate::types::{Offset, ProducerId};

#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    pub offset: Offset,
    pub timestamp: i64,
    pub key: Option<String>,
    pub value: Option<String>,
    pub headers: Vec<Vec<u8>>,
}

/// A batch.
#[derive(Clone, Debug, PartialEq)]
pub struct Stored {
    pub offsets: Range<Offset>,
    /// With the first and last sequence numbers.
    pub producer: Option<(ProducerId, i32, i32)>,
    pub codec: Codec,
    pub horizon_ms: Option<i64>,
    pub entries: Vec<Entry>,
}

#[derive(Default)]
pub struct Model {
    pub end_offset: Offset,
    /// The batches that must be in the log.
    batches: Vec<Stored>,
    /// What a consumer ends up with who has read every record as it came.
    table: HashMap<String, String>,
}

impl Model {
    pub fn append(&mut self, batch: Stored) {
        batch.entries.iter().for_each(|entry| apply(&mut self.table, entry));
        self.end_offset = batch.offsets.end;
        self.batches.push(batch);
    }

    /// Applies a pass over the offsets below `end_offset`, whose rewriting got as far as `reached`.
    pub fn clean(&mut self, end_offset: Offset, reached: Offset, now_ms: i64) {
        let covered = self.entries().filter(|entry| entry.offset < end_offset);
        let latest: HashMap<_, _> = covered.map(|entry| (entry.key.clone(), entry.offset)).collect();
        let producers = self.batches.iter().filter_map(|batch| Some((batch.producer?.0, batch.offsets.end)));
        let producer_ends: HashMap<_, _> = producers.collect();
        self.batches.retain_mut(|batch| {
            if batch.offsets.start >= reached.min(end_offset) {
                return true;
            }
            let has_expired = batch.horizon_ms.is_some_and(|horizon_ms| horizon_ms <= now_ms);
            batch.entries.retain(|Entry { offset, key, value, .. }| {
                *offset >= end_offset || key.is_some() && latest[key] == *offset && (value.is_some() || !has_expired)
            });
            if batch.offsets.end <= end_offset && batch.entries.iter().any(|entry| entry.value.is_none()) {
                batch.horizon_ms.get_or_insert(now_ms + DELETE_RETENTION_MS);
            }
            if batch.entries.is_empty() {
                batch.codec = Codec::None;
            }
            let ends_producer = batch.producer.is_some_and(|(id, ..)| producer_ends[&id] == batch.offsets.end);
            !batch.entries.is_empty() || ends_producer || batch.offsets.end == end_offset
        });
    }

    /// Beside the model's batches, a segment may only end with an empty one.
    #[track_caller]
    pub fn assert_matches(&self, mut segments: Vec<Vec<Stored>>) {
        for segment in &mut segments {
            let is_required = |last: &Stored| self.batches.iter().any(|batch| batch.offsets == last.offsets);
            segment.pop_if(|last| last.entries.is_empty() && !is_required(last));
        }
        assert_eq!(segments.concat(), self.batches);
        let mut table = HashMap::new();
        self.entries().for_each(|entry| apply(&mut table, entry));
        assert_eq!(table, self.table, "a value was lost, or came back");
    }

    /// The records, as `offset:key=value`.
    pub fn contents(&self) -> String {
        let word = |Entry { offset, key, value, .. }: &Entry| {
            let value = value.as_ref().map_or(String::new(), |value| format!("={value}"));
            format!("{offset}:{}{value}", key.as_deref().unwrap_or("-"))
        };
        self.entries().map(word).collect::<Vec<_>>().join(" ")
    }

    fn entries(&self) -> impl Iterator<Item = &Entry> {
        self.batches.iter().flat_map(|batch| &batch.entries)
    }
}

fn apply(table: &mut HashMap<String, String>, entry: &Entry) {
    match (&entry.key, &entry.value) {
        (Some(key), Some(value)) => drop(table.insert(key.clone(), value.clone())),
        (Some(key), None) => drop(table.remove(key)),
        (None, _) => {}
    }
}
