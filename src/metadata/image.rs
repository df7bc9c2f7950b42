//! The metadata at one point of the log.
//!
//! - A clone shares everything, and applying a record copies only the topics that it changes.
//! - The records of [`Image::to_records`] rebuild an equal image, which is all that a snapshot is.

use std::ops::Bound;
use std::sync::Arc;

use imbl::shared_ptr::DefaultSharedPtr;
use imbl::{GenericHashMap, OrdMap};
use indexmap::{IndexMap, IndexSet};
use rustc_hash::FxBuildHasher;

use super::topic::collision_key;
use super::{
    Broker, FEATURE_LEVEL, Overrides, Partition, PartitionChange, Quotas, Record, ScramUsers, Topic, is_internal_topic,
    overrides_size_bytes,
};
use crate::config::{BrokerConfig, ConfigError};
use crate::security::{Acls, Operation, Resource, Subject};
use crate::types::{NodeId, PartitionId, TopicId};

/// Every produce and fetch looks a topic up, so the hash is a fast one.
type FastMap<K, V> = GenericHashMap<K, V, FxBuildHasher, DefaultSharedPtr>;

/// This node's settings, the dynamic ones included. They follow from the records, so they tell no two images apart.
#[derive(Clone, Debug, Default)]
struct InForce(Option<Arc<BrokerConfig>>);

impl PartialEq for InForce {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

/// Everything that the cluster has agreed on. The default is the image before the first record.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Image {
    cluster_id: Arc<str>,
    feature_level: u16,
    brokers: OrdMap<NodeId, Arc<Broker>>,
    broker_overrides: OrdMap<Option<NodeId>, Arc<Overrides>>,
    config: InForce,
    quotas: Quotas,
    acls: Acls,
    scram: ScramUsers,
    topics_by_id: FastMap<TopicId, Arc<Topic>>,
    topics_by_name: FastMap<Arc<str>, Arc<Topic>>,
    topics_in_order: OrdMap<Arc<str>, Arc<Topic>>,
    names_by_collision_key: FastMap<Arc<str>, Arc<str>>,
    partition_count: usize,
    overrides_size_bytes: usize,
    next_producer_id: i64,
}

/// Where an image differs from the one before. Handle `deleted` first: a new topic may have taken one of its names.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Delta {
    /// Topics of the new image that were created, grown or reconfigured. Any of their partitions may have changed.
    pub changed: Vec<TopicId>,
    /// The other topics of the new image that changed, each with the rising indexes of the partitions that did.
    pub partitions: Vec<(TopicId, Vec<i32>)>,
    /// Whether any broker's registration, state or dynamic settings changed.
    pub has_brokers: bool,
    /// Topics that only the old image has, as it had them.
    pub deleted: Vec<Arc<Topic>>,
}

impl Delta {
    /// Compares two images topic by topic, for one who missed the records between them.
    pub fn between(before: &Image, after: &Image) -> Self {
        let is_same = |topic: &Arc<Topic>| {
            before.topic_by_id(topic.id).is_some_and(|old| Arc::ptr_eq(old, topic) || old == topic)
        };
        Self {
            changed: after.topics().filter(|topic| !is_same(topic)).map(|topic| topic.id).collect(),
            partitions: Vec::new(),
            has_brokers: before.brokers != after.brokers || before.broker_overrides != after.broker_overrides,
            deleted: before.topics().filter(|topic| after.topic_by_id(topic.id).is_none()).cloned().collect(),
        }
    }
}

/// What the records applied so far have touched.
#[derive(Default)]
struct Touched {
    topics: IndexSet<TopicId>,
    partitions: IndexMap<TopicId, Vec<i32>>,
    has_brokers: bool,
    has_settings: bool,
}

/// Why records cannot be applied.
#[derive(Debug, thiserror::Error)]
pub enum ImageError {
    #[error("the cluster is at feature level {0}, and this build knows levels up to {FEATURE_LEVEL}: upgrade it")]
    FeatureLevel(u16),
    #[error("a record changes topic {0}, which does not exist")]
    UnknownTopic(TopicId),
    #[error("a record changes a partition of topic {0} that does not exist or has no epoch left, or gives it no state")]
    UnknownPartition(TopicId),
    #[error("a record creates topic {0}, which already exists")]
    TopicExists(Arc<str>),
    #[error("the settings of topic {topic} cannot be read by this build: {problem}")]
    Config { topic: Arc<str>, problem: ConfigError },
}

impl Image {
    pub fn cluster_id(&self) -> &str {
        &self.cluster_id
    }

    /// The highest level of format that may be written, which every node can read.
    pub fn feature_level(&self) -> u16 {
        self.feature_level
    }

    pub fn broker(&self, id: NodeId) -> Option<&Broker> {
        self.brokers.get(&id).map(Arc::as_ref)
    }

    /// The registered brokers, by id.
    pub fn brokers(&self) -> impl Iterator<Item = &Broker> {
        self.brokers.values().map(Arc::as_ref)
    }

    /// The dynamic settings of one broker, or with `None`, the defaults of every broker.
    pub fn broker_overrides(&self, broker: Option<NodeId>) -> Option<&Overrides> {
        self.broker_overrides.get(&broker).map(Arc::as_ref)
    }

    /// This node's settings, the dynamic ones included. Only the image before the first record has none.
    pub fn config(&self) -> Option<&Arc<BrokerConfig>> {
        self.config.0.as_ref()
    }

    /// The `min.insync.replicas` by which a broker leads the topics that set none.
    pub fn min_insync_replicas(&self, broker: &Broker) -> usize {
        let dynamic = self.broker_overrides(None).and_then(|all| all.get("min.insync.replicas")?.trim().parse().ok());
        dynamic.unwrap_or(broker.min_insync_replicas)
    }

    pub fn quotas(&self) -> &Quotas {
        &self.quotas
    }

    pub fn scram(&self) -> &ScramUsers {
        &self.scram
    }

    pub fn acls(&self) -> &Acls {
        &self.acls
    }

    /// Whether a node with these settings lets `subject` do this. A shard asks through `api::Access`, which is faster.
    pub fn allows(
        &self,
        config: &BrokerConfig,
        subject: Subject<'_>,
        operation: Operation,
        resource: Resource<'_>,
    ) -> bool {
        config
            .authorizer
            .as_ref()
            .is_none_or(|config| self.acls.operations(config, subject, resource).contains(operation))
    }

    pub fn partition(&self, id: PartitionId) -> Option<&Partition> {
        self.topic_by_id(id.topic)?.partition(id.index)
    }

    pub fn topic(&self, name: &str) -> Option<&Arc<Topic>> {
        self.topics_by_name.get(name)
    }

    pub fn topic_by_id(&self, id: TopicId) -> Option<&Arc<Topic>> {
        self.topics_by_id.get(&id)
    }

    /// All topics, by name.
    pub fn topics(&self) -> impl Iterator<Item = &Arc<Topic>> {
        self.topics_in_order.values()
    }

    /// The topics whose names are `first` or later, by name.
    pub fn topics_from<'a>(&'a self, first: &'a str) -> impl Iterator<Item = &'a Arc<Topic>> {
        self.topics_in_order.range::<_, str>((Bound::Included(first), Bound::Unbounded)).map(|(_, topic)| topic)
    }

    /// The topic whose name is this one's, if dots and underscores count as the same.
    pub fn colliding_name(&self, name: &str) -> Option<&str> {
        self.names_by_collision_key.get(&collision_key(name)?).map(Arc::as_ref)
    }

    /// The partitions of all topics.
    pub fn partition_count(&self) -> usize {
        self.partition_count
    }

    /// The size of the overrides of all topics.
    pub fn overrides_size_bytes(&self) -> usize {
        self.overrides_size_bytes
    }

    /// The lowest producer id that was never handed out.
    pub fn next_producer_id(&self) -> i64 {
        self.next_producer_id
    }

    /// Gives the image that follows from `records`, and how it differs from this one.
    pub fn apply(
        &self,
        records: impl IntoIterator<Item = Record>,
        config: &BrokerConfig,
    ) -> Result<(Image, Delta), ImageError> {
        let mut next = self.clone();
        let mut touched = Touched::default();
        for record in records {
            next.apply_record(record, config, &mut touched)?;
        }

        let config = match self.config().filter(|_| !touched.has_settings) {
            Some(unchanged) => unchanged.clone(),
            None => {
                let none = Overrides::new();
                let [cluster, node] = [None, Some(config.node_id)].map(|it| next.broker_overrides(it).unwrap_or(&none));
                Arc::new(config.with_dynamic(cluster, node))
            }
        };
        next.config = InForce(Some(config.clone()));
        let has_new_defaults = self.config().is_some_and(|old| old.topic_defaults != config.topic_defaults);
        if has_new_defaults {
            touched.topics.extend(next.topics().map(|topic| topic.id));
        }

        let mut delta = Delta { has_brokers: touched.has_brokers, ..Delta::default() };
        for (id, mut indexes) in touched.partitions.into_iter().filter(|(id, _)| !touched.topics.contains(id)) {
            indexes.sort_unstable();
            indexes.dedup();
            delta.partitions.push((id, indexes));
        }
        for id in touched.topics {
            let before = self.topic_by_id(id);
            let Some(topic) = next.topic_by_id(id) else {
                delta.deleted.extend(before.cloned());
                continue;
            };
            if has_new_defaults || before.is_none_or(|before| before.overrides != topic.overrides) {
                let unreadable = |problem| ImageError::Config { topic: Arc::clone(&topic.name), problem };
                let resolved = match topic.overrides.is_empty() {
                    true => config.topic_defaults.clone(),
                    false => Arc::new(config.stored_topic_config(&topic.overrides).map_err(unreadable)?),
                };
                next.edit_topic(id, |topic| topic.config = resolved)?;
            }
            delta.changed.push(id);
        }
        Ok((next, delta))
    }

    /// The shortest history that leads to this image.
    pub fn to_records(&self) -> Vec<Record> {
        let mut records = vec![
            Record::Cluster { id: self.cluster_id.to_string(), feature_level: self.feature_level },
            Record::ProducerIds { next: self.next_producer_id },
        ];
        records.extend(self.brokers().cloned().map(Record::Broker));
        for (&broker, overrides) in &self.broker_overrides {
            records.push(Record::BrokerOverrides { broker, overrides: Overrides::clone(overrides) });
        }
        let quotas = self.quotas.entries();
        records
            .extend(quotas.map(|(entity, values)| Record::Quotas { entity: entity.clone(), values: values.clone() }));
        records.extend(self.scram.to_records());
        if !self.acls.is_empty() {
            records.push(Record::AclsAdded(self.acls.iter().cloned().collect()));
        }
        records.extend(self.topics().map(|topic| Record::Topic {
            id: topic.id,
            name: Arc::clone(&topic.name),
            partitions: topic.partitions.iter().cloned().collect(),
            overrides: topic.overrides.clone(),
        }));
        records
    }

    fn apply_record(&mut self, record: Record, config: &BrokerConfig, touched: &mut Touched) -> Result<(), ImageError> {
        match record {
            Record::Cluster { id, feature_level } => {
                if feature_level > FEATURE_LEVEL {
                    return Err(ImageError::FeatureLevel(feature_level));
                }
                (self.cluster_id, self.feature_level) = (id.into(), feature_level);
            }
            Record::Broker(broker) => {
                self.brokers.insert(broker.id, Arc::new(broker));
                touched.has_brokers = true;
            }
            Record::BrokerUnregistered(id) => {
                self.brokers.remove(&id);
                touched.has_brokers = true;
            }
            Record::BrokerOverrides { broker, overrides } => {
                if overrides.is_empty() {
                    self.broker_overrides.remove(&broker);
                } else {
                    self.broker_overrides.insert(broker, Arc::new(overrides));
                }
                touched.has_brokers = true;
                touched.has_settings |= broker.is_none_or(|id| id == config.node_id);
            }
            Record::Quotas { entity, values } => self.quotas.replace(entity, values),
            Record::ScramCredential { user, hash, credential } => self.scram.replace(user, hash, credential),
            Record::AclsAdded(acls) => acls.into_iter().for_each(|acl| self.acls.insert(acl)),
            Record::AclsRemoved(acls) => acls.iter().for_each(|acl| self.acls.remove(acl)),
            Record::PartitionsChanged { states, topics } => {
                for (id, changes) in topics {
                    self.edit_topic(id, |topic| change_partitions(topic, &changes, &states))?
                        .ok_or(ImageError::UnknownPartition(id))?;
                    touched.partitions.entry(id).or_default().extend(changes.iter().map(|change| change.index));
                }
            }
            Record::Topic { id, name, partitions, overrides } => {
                if self.topic(&name).is_some() || self.topic_by_id(id).is_some() {
                    return Err(ImageError::TopicExists(name));
                }
                if let Some(key) = collision_key(&name) {
                    self.names_by_collision_key.insert(key, Arc::clone(&name));
                }
                let (config, is_internal) = (Arc::clone(&config.topic_defaults), is_internal_topic(&name));
                let partitions = partitions.iter().cloned().collect();
                self.put_topic(Topic { id, name, partitions, overrides, config, is_internal });
                touched.topics.insert(id);
            }
            Record::PartitionsAdded { topic: id, partitions } => {
                self.edit_topic(id, |topic| {
                    topic.partitions = topic.partitions.iter().chain(partitions.iter()).cloned().collect();
                })?;
                touched.topics.insert(id);
            }
            Record::TopicOverrides { topic: id, overrides } => {
                self.edit_topic(id, |topic| topic.overrides = overrides)?;
                touched.topics.insert(id);
            }
            Record::TopicDeleted(id) => {
                let topic = self.topics_by_id.remove(&id).ok_or(ImageError::UnknownTopic(id))?;
                self.topics_by_name.remove(&topic.name);
                self.topics_in_order.remove(&topic.name);
                if let Some(key) = collision_key(&topic.name) {
                    self.names_by_collision_key.remove(&key);
                }
                self.uncount(&topic);
                touched.topics.insert(id);
            }
            Record::ProducerIds { next } => self.next_producer_id = next,
        }
        Ok(())
    }

    fn edit_topic<T>(&mut self, id: TopicId, edit: impl FnOnce(&mut Topic) -> T) -> Result<T, ImageError> {
        let mut topic = Topic::clone(self.topic_by_id(id).ok_or(ImageError::UnknownTopic(id))?);
        let result = edit(&mut topic);
        self.put_topic(topic);
        Ok(result)
    }

    /// Adds a topic, or replaces the one with its id and name.
    fn put_topic(&mut self, topic: Topic) {
        let topic = Arc::new(topic);
        self.partition_count += topic.partitions.len();
        self.overrides_size_bytes += overrides_size_bytes(&topic.overrides);
        self.topics_by_name.insert(Arc::clone(&topic.name), Arc::clone(&topic));
        self.topics_in_order.insert(Arc::clone(&topic.name), Arc::clone(&topic));
        if let Some(replaced) = self.topics_by_id.insert(topic.id, topic) {
            self.uncount(&replaced);
        }
    }

    fn uncount(&mut self, topic: &Topic) {
        self.partition_count -= topic.partitions.len();
        self.overrides_size_bytes -= overrides_size_bytes(&topic.overrides);
    }
}

fn change_partitions(topic: &mut Topic, changes: &[PartitionChange], states: &[Partition]) -> Option<()> {
    for change in changes {
        let partition = topic.partitions.get_mut(usize::try_from(change.index).ok()?)?;
        let Partition { mut leader_epoch, mut partition_epoch, .. } = *partition;
        leader_epoch.0 = leader_epoch.0.checked_add(change.starts_epoch.into())?;
        partition_epoch.0 = partition_epoch.0.checked_add(1)?;
        *partition = Partition { leader_epoch, partition_epoch, ..states.get(change.state)?.clone() };
    }
    Some(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::types::{LeaderEpoch, PartitionEpoch};

    #[test]
    fn a_change_that_would_overflow_an_epoch_is_refused() {
        let (id, config) = (TopicId::random(), BrokerConfig::from_pairs(&[]).unwrap());
        let is_applied = |leader_epoch, partition_epoch| {
            let (leader_epoch, partition_epoch) = (LeaderEpoch(leader_epoch), PartitionEpoch(partition_epoch));
            let partitions = [Partition { leader_epoch, partition_epoch, ..Partition::default() }].into();
            let changes = vec![PartitionChange { index: 0, state: 0, starts_epoch: true }];
            let records = [
                Record::Topic { id, name: "a".into(), partitions, overrides: Overrides::new() },
                Record::PartitionsChanged { states: vec![Partition::default()], topics: vec![(id, changes)] },
            ];
            Image::default().apply(records, &config).is_ok()
        };
        assert!(is_applied(i32::MAX - 1, i32::MAX - 1));
        assert!(!is_applied(i32::MAX, 0) && !is_applied(0, i32::MAX));
    }
}
