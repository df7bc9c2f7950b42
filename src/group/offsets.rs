//! One group's committed offsets.

use std::collections::{BTreeMap, BTreeSet};

use kafka_protocol::ResponseError;
use kafka_protocol::messages::TopicName;
use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestTopics;
use kafka_protocol::messages::offset_fetch_response::{OffsetFetchResponsePartitions, OffsetFetchResponseTopics};

use super::limits::{COMMIT_MAX_BYTES, OFFSET_CHARGE_BYTES, TOPIC_CHARGE_BYTES};
use super::pending::{Key, Pending};
use super::records::{Change, StoredOffset};
use super::scope::Scope;
use super::{Commit, Record, Text, keep};
use crate::protocol::ApiError;
use crate::record::Outcome;
use crate::types::ProducerId;

/// What an offset's record takes in a batch, besides its names and its metadata.
const RECORD_FIXED_BYTES: usize = 64;

#[derive(Debug, Default, PartialEq)]
pub struct Offsets {
    /// No topic's map is empty.
    pub topics: BTreeMap<Text, BTreeMap<i32, StoredOffset>>,
    size_bytes: usize,
    pub pending: Pending,
}

/// The names count for each offset, because deleting the group writes them out for each.
pub fn charge_bytes(group: &str, topic: &str, metadata: &str) -> usize {
    OFFSET_CHARGE_BYTES + group.len() + topic.len() + metadata.len()
}

impl Offsets {
    pub fn apply(&mut self, group: &str, topic: &Text, partition: i32, value: Option<&StoredOffset>) {
        self.pending.overrule(topic, partition, value.is_none());
        self.set(group, topic, partition, value);
    }

    pub fn end_transaction(&mut self, group: &str, key: &Key, producer: ProducerId, outcome: Outcome) {
        if let Some(value) = self.pending.end(key, producer, outcome) {
            self.set(group, &key.0, key.1, Some(&value));
        }
    }

    fn set(&mut self, group: &str, topic: &Text, partition: i32, value: Option<&StoredOffset>) {
        let partitions = match self.topics.get_mut(topic) {
            Some(partitions) => partitions,
            None => {
                self.size_bytes += TOPIC_CHARGE_BYTES;
                self.topics.entry(keep(topic)).or_default()
            }
        };
        let old = match value {
            Some(value) => partitions.insert(partition, value.clone()),
            None => partitions.remove(&partition),
        };
        self.size_bytes += value.map_or(0, |new| charge_bytes(group, topic, &new.metadata));
        self.size_bytes -= old.map_or(0, |old| charge_bytes(group, topic, &old.metadata));
        if partitions.is_empty() {
            self.topics.remove(topic);
            self.size_bytes -= TOPIC_CHARGE_BYTES;
        }
    }

    fn store(&mut self, scope: &mut Scope, topic: Text, partition: i32, value: Option<StoredOffset>) {
        self.apply(scope.group, &topic, partition, value.as_ref());
        scope.append(Change::Offset { topic, partition, value });
    }

    pub fn is_empty(&self) -> bool {
        self.topics.is_empty() && self.pending.is_empty()
    }

    pub fn size_bytes(&self) -> usize {
        self.size_bytes + self.pending.size_bytes()
    }

    fn get(&self, topic: &Text, partition: i32) -> Option<&StoredOffset> {
        self.topics.get(topic)?.get(&partition)
    }

    /// Stores all of a commit or none of it. One that only overwrites needs no room.
    pub fn commit(&mut self, scope: &mut Scope, commit: Commit) -> Result<(), ApiError> {
        let (mut batch_bytes, mut growth_bytes) = (0, 0);
        for new in &commit.offsets {
            batch_bytes += RECORD_FIXED_BYTES + scope.group.len() + new.topic.len() + new.metadata.len();
            growth_bytes += match self.get(&new.topic, new.partition).filter(|_| commit.transaction.is_none()) {
                Some(old) => new.metadata.len().saturating_sub(old.metadata.len()),
                None => charge_bytes(scope.group, &new.topic, &new.metadata),
            };
        }
        if batch_bytes > COMMIT_MAX_BYTES {
            return Err(ResponseError::InvalidCommitOffsetSize.into());
        }
        scope.check_room(growth_bytes)?;
        let committed_ms = scope.now.wall_ms;
        let expires_ms = commit.retention_ms.map(|retention_ms| committed_ms.saturating_add(retention_ms));
        for new in commit.offsets {
            let value = StoredOffset {
                offset: new.offset,
                leader_epoch: if expires_ms.is_none() { new.leader_epoch } else { -1 },
                metadata: keep(&new.metadata),
                committed_ms,
                expires_ms,
                topic: expires_ms.is_none().then_some(new.topic_id),
            };
            let Some((producer, _)) = commit.transaction else {
                self.store(scope, new.topic, new.partition, Some(value));
                continue;
            };
            let key = (keep(&new.topic), new.partition);
            self.pending.add(&key, producer, value.clone());
            let change = Change::Offset { topic: key.0, partition: key.1, value: Some(value) };
            scope.effects.records.push(Record { group: scope.group.clone(), change, transaction: commit.transaction });
        }
        Ok(())
    }

    /// The offsets of the `wanted` partitions, or all of them.
    pub fn fetch(
        &self,
        scope: &Scope,
        wanted: Option<Vec<OffsetFetchRequestTopics>>,
    ) -> Vec<OffsetFetchResponseTopics> {
        let answer = |name: Text, partitions: Vec<_>| {
            OffsetFetchResponseTopics::default().with_name(TopicName(name)).with_partitions(partitions)
        };
        let Some(wanted) = wanted else {
            let topics = self.topics.iter().map(|(name, partitions)| {
                let live = partitions.iter().filter(|(_, stored)| !is_orphan(scope, name, stored));
                answer(name.clone(), live.map(|(index, stored)| fetched(*index, Some(stored))).collect())
            });
            return topics.filter(|topic| !topic.partitions.is_empty()).collect();
        };
        // Metadata is sent once, or four bytes of request could ask for kilobytes again and again.
        let mut sent = BTreeSet::new();
        let topics = wanted.into_iter().map(|OffsetFetchRequestTopics { name, partition_indexes, .. }| {
            let partitions = partition_indexes.into_iter().filter_map(|index| {
                let stored = self.get(&name, index).filter(|stored| !is_orphan(scope, &name, stored));
                let is_repeat =
                    stored.is_some_and(|one| !one.metadata.is_empty() && !sent.insert((name.clone(), index)));
                (!is_repeat).then(|| fetched(index, stored))
            });
            answer(name.0.clone(), partitions.collect())
        });
        topics.collect()
    }

    /// Withholds those of the fetched offsets that an open transaction may change.
    pub fn refuse_unstable(&self, topics: &mut [OffsetFetchResponseTopics]) {
        for OffsetFetchResponseTopics { name, partitions, .. } in topics {
            for one in partitions.iter_mut().filter(|one| self.pending.contains(name, one.partition_index)) {
                *one = fetched(one.partition_index, None).with_error_code(ResponseError::UnstableOffsetCommit.code());
            }
        }
    }

    pub fn delete(&mut self, scope: &mut Scope, topic: &Text, partitions: &[i32]) {
        for &partition in partitions {
            if self.get(topic, partition).is_some() || self.pending.contains(topic, partition) {
                self.store(scope, topic.clone(), partition, None);
            }
        }
    }

    pub fn delete_all(&mut self, scope: &mut Scope) {
        let pending: Vec<_> = self.pending.keys().cloned().collect();
        pending.into_iter().for_each(|(topic, partition)| self.store(scope, topic, partition, None));
        self.delete_where(scope, |_, _, _| true);
    }

    /// Deletes the offsets of deleted topics, also those in open transactions.
    pub fn delete_orphans(&mut self, scope: &mut Scope) {
        let is_doomed = |key @ (topic, partition): &&Key| {
            let mut offsets = self.pending.candidates(key).chain(self.get(topic, *partition));
            offsets.all(|stored| is_orphan(scope, topic, stored))
        };
        let doomed: Vec<_> = self.pending.keys().filter(is_doomed).cloned().collect();
        doomed.into_iter().for_each(|(topic, partition)| self.store(scope, topic, partition, None));
        self.delete_where(scope, is_orphan);
    }

    /// Spares those that a transaction is about to replace, since a tombstone would overrule it.
    pub fn delete_where(&mut self, scope: &mut Scope, is_doomed: impl Fn(&Scope, &Text, &StoredOffset) -> bool) {
        let mut doomed = Vec::new();
        for (topic, partitions) in &self.topics {
            let chosen = partitions
                .iter()
                .filter(|(index, stored)| is_doomed(scope, topic, stored) && !self.pending.contains(topic, **index));
            doomed.extend(chosen.map(|(partition, _)| (topic.clone(), *partition)));
        }
        doomed.into_iter().for_each(|(topic, partition)| self.store(scope, topic, partition, None));
    }
}

/// Whether the topic that the offset was committed for is gone, even if another has taken its name.
fn is_orphan(scope: &Scope, topic: &Text, stored: &StoredOffset) -> bool {
    scope.topics.find(topic).is_none_or(|(id, _)| stored.topic.is_some_and(|committed| committed != id))
}

fn fetched(partition: i32, stored: Option<&StoredOffset>) -> OffsetFetchResponsePartitions {
    OffsetFetchResponsePartitions::default()
        .with_partition_index(partition)
        .with_committed_offset(stored.map_or(-1, |stored| stored.offset))
        .with_committed_leader_epoch(stored.map_or(-1, |stored| stored.leader_epoch))
        .with_metadata(Some(stored.map(|stored| stored.metadata.clone()).unwrap_or_default()))
}
