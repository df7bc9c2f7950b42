//! Fills in a chart from the metadata, one topic at a time, so that the caller can yield in between.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::chart::{Chart, Gap, Growth, Scope, Throttle, TopicNote};
use crate::config::BrokerConfig;
use crate::metadata::{Image, Partition, Topic};
use crate::metrics::figures::TopicFigures;
use crate::types::NodeId;

const TOPICS_MAX: usize = 20;
const GROWTHS_MAX: usize = 256;
const EXAMPLES_MAX: usize = 5;
const FLUSH_KEYS: [&str; 3] =
    ["log.flush.interval.messages", "log.flush.interval.ms", "log.flush.scheduler.interval.ms"];

pub struct Survey<'a> {
    image: &'a Image,
    config: &'a BrokerConfig,
    chart: Chart,
    gaps: BTreeMap<NodeId, Gap>,
}

impl<'a> Survey<'a> {
    /// `config` is what the node started with.
    pub fn new(image: &'a Image, config: &'a BrokerConfig, chart: Chart) -> Self {
        Self { image, config, chart, gaps: BTreeMap::new() }
    }

    pub fn add(&mut self, figures: &TopicFigures) {
        let Some(topic) = self.image.topic(&figures.name) else { return };
        self.note_settings(topic, figures);
        self.note_growth(topic, figures);
        for (partition, index) in topic.partitions.iter().zip(0..) {
            let is_missing = |node: &&NodeId| !partition.isr.contains(node) && !partition.adding.contains(node);
            for node in partition.replicas.iter().filter(is_missing) {
                self.note_gap(*node, topic, index, partition);
            }
        }
    }

    pub fn finish(mut self) -> Chart {
        let is_finite = |value: &str| value.trim().parse() != Ok(i64::MAX);
        for key in FLUSH_KEYS {
            let set = self.dynamic(self.config.node_id, key);
            let set = set.or_else(|| Some((self.config.settings.text(key)?, Scope::Start)));
            if let Some((value, scope)) = set.filter(|(value, _)| is_finite(value)) {
                self.chart.setup.flush_settings.push((key.into(), value.into(), scope));
            }
        }
        for partition in self.chart.figures.shards.iter().flat_map(|shard| &shard.busiest) {
            let width = self.image.topic(&partition.topic).map_or(0, |topic| topic.partitions.len());
            self.chart.widths.insert(partition.topic.to_string(), width);
        }
        self.keep_fastest();
        Chart { cluster_id: self.image.cluster_id().into(), gaps: self.gaps.into_values().collect(), ..self.chart }
    }

    fn note_settings(&mut self, topic: &Topic, figures: &TopicFigures) {
        let (config, replication_factor) = (&topic.config, topic.replication_factor());
        let own = |(key, value): (&String, &String)| key.starts_with("flush.").then(|| (key.clone(), value.clone()));
        let note = |(notes, count): &mut (Vec<TopicNote>, usize)| {
            *count += 1;
            notes.push(TopicNote {
                name: topic.name.to_string(),
                replication_factor,
                flush_overrides: topic.overrides.iter().filter_map(own).collect(),
                flushes: figures.traffic.forced_flushes,
                flush_us: figures.traffic.forced_flush_us,
            });
            notes.sort_by_key(|note| Reverse(note.flush_us));
            notes.truncate(TOPICS_MAX);
        };
        if config.flush_messages.is_some() || config.flush_ms.is_some() {
            note(&mut self.chart.flushed);
        }
        // The offsets topic has Apache's default on every new cluster, and nobody chose that.
        if replication_factor > 1 && config.min_insync_replicas == 1 && !topic.is_internal {
            note(&mut self.chart.lone_acks);
        }
        if replication_factor > 1 && config.unclean_leader_election_enable {
            note(&mut self.chart.unclean);
        }
    }

    fn note_growth(&mut self, topic: &Topic, figures: &TopicFigures) {
        let (config, traffic) = (&topic.config, &figures.traffic);
        // What compaction will leave cannot be foreseen.
        if config.cleanup_policy.compact {
            return;
        }
        let mut by_folder = BTreeMap::new();
        for partition in figures.partitions.iter().filter(|partition| partition.size_bytes > 0) {
            let growth = by_folder.entry(partition.folder).or_insert_with(|| Growth {
                topic: topic.name.to_string(),
                folder: partition.folder,
                retention_ms: config.retention_ms.filter(|_| config.cleanup_policy.delete),
                retention_bytes: config.retention_bytes.filter(|_| config.cleanup_policy.delete),
                segment_bytes: config.segment_bytes,
                ..Growth::default()
            });
            growth.partitions += 1;
            growth.size_bytes += partition.size_bytes;
            growth.bytes_per_second += partition.rates.bytes_in;
            growth.written_bytes = growth.size_bytes.min(traffic.bytes_in + traffic.replication_bytes_in);
        }
        self.chart.largest.resize(self.chart.figures.folders.len(), None);
        for growth in by_folder.into_values() {
            if let Some(largest) = self.chart.largest.get_mut(growth.folder)
                && largest.as_ref().is_none_or(|largest| largest.size_bytes < growth.size_bytes)
            {
                *largest = Some(growth.clone());
            }
            self.chart.growth.extend((growth.bytes_per_second > 0.0).then_some(growth));
        }
        if self.chart.growth.len() >= 2 * GROWTHS_MAX {
            self.keep_fastest();
        }
    }

    fn keep_fastest(&mut self) {
        self.chart.growth.sort_by(|one, other| other.bytes_per_second.total_cmp(&one.bytes_per_second));
        self.chart.growth.truncate(GROWTHS_MAX);
    }

    fn note_gap(&mut self, node: NodeId, topic: &Topic, index: i32, partition: &Partition) {
        let throttle = [
            ("follower.replication.throttled.rate", Some(node), &topic.config.follower_throttled_replicas),
            ("leader.replication.throttled.rate", partition.leader, &topic.config.leader_throttled_replicas),
        ]
        .into_iter()
        .find_map(|(key, node, replicas)| self.throttle(key, node.filter(|node| replicas.contains(index, *node))?));

        let is_down = self.image.broker(node).is_none_or(|broker| broker.is_fenced || broker.is_shutting_down);
        let gap = self.gaps.entry(node).or_insert_with(|| Gap { node, is_down, ..Gap::default() });
        gap.partitions += 1;
        if gap.examples.len() < EXAMPLES_MAX {
            gap.examples.push(format!("{}-{index}", topic.name));
        }
        match partition.leader {
            Some(leader) => {
                *gap.leaders.entry(leader).or_default() += 1;
                let needed = topic.config.min_insync_replicas.min(partition.replication_factor());
                gap.under_min_isr += usize::from(partition.isr.len() < needed);
            }
            None => gap.leaderless += 1,
        }
        gap.in_failed_folder += usize::from(partition.offline.contains(&node));
        gap.throttle = gap.throttle.take().or(throttle);
    }

    fn throttle(&self, key: &str, node: NodeId) -> Option<Throttle> {
        let own = || Some((self.config.settings.text(key).filter(|_| node == self.config.node_id)?, Scope::Start));
        let (rate, scope) = self.dynamic(node, key).or_else(own)?;
        let bytes_per_second = rate.trim().parse().ok().filter(|rate| *rate < i64::MAX as u64)?;
        Some(Throttle { key: key.into(), node, bytes_per_second, scope })
    }

    fn dynamic(&self, node: NodeId, key: &str) -> Option<(&'a str, Scope)> {
        let set = |(broker, scope)| Some((self.image.broker_overrides(broker)?.get(key)?.as_str(), scope));
        [(Some(node), Scope::Node), (None, Scope::Cluster)].into_iter().find_map(set)
    }
}

/// Looks for the topic that a client meant, among those that it is shown.
pub struct Likeness {
    wanted: String,
    /// The fewest edits so far, and the name that takes them.
    best: Option<(usize, String)>,
}

impl Likeness {
    pub fn new(name: &str) -> Self {
        Self { wanted: Self::plain(name), best: None }
    }

    pub fn consider(&mut self, name: &str) {
        let edits_max = (self.wanted.len() / 4).clamp(1, 3);
        if name.len().abs_diff(self.wanted.len()) > edits_max {
            return;
        }
        let edits = strsim::osa_distance(&self.wanted, &Self::plain(name));
        if edits <= edits_max && self.best.as_ref().is_none_or(|(fewest, _)| edits < *fewest) {
            self.best = Some((edits, name.to_owned()));
        }
    }

    pub fn best(self) -> Option<String> {
        self.best.map(|(_, name)| name)
    }

    /// Case, the choice of separator, and spaces or quotes left over from a settings file are the usual slips.
    fn plain(name: &str) -> String {
        name.trim_matches([' ', '"', '\'']).to_ascii_lowercase().replace(['.', '_'], "-")
    }
}
