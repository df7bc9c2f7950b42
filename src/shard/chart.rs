//! Gathers this node's chart for the doctor. The first shard does it, for one asker at a time and in slices.

use std::cell::RefMut;

use super::{Partition, Shard};
use crate::config::{Listener, SecurityProtocol};
use crate::doctor::{
    Buffer, Case, Chart, DamageNote, Finding, Happening, Likeness, Observations, Observer, Setup, Survey, diagnose,
};
use crate::group::Signs;
use crate::metadata::Image;
use crate::runtime::lanes::ShardId;
use crate::runtime::{self, machine};

/// The most groups with signs in a chart, and from one shard.
pub(super) const GROUPS_MAX: usize = 64;
const DAMAGE_MAX: usize = 10;
/// How many topics' names are compared with missing ones, in all.
const COMPARISONS_MAX: usize = 200_000;

/// One shard's part of a chart.
struct Part {
    observations: Observations,
    groups: Vec<Signs>,
    history: Option<Vec<Happening>>,
    stored: usize,
    unsynced_bytes: u64,
    damage: Vec<DamageNote>,
}

impl Partition {
    fn damage_notes(&self) -> impl Iterator<Item = DamageNote> {
        self.log.damaged_segments().into_iter().map(|segment| DamageNote {
            topic: self.log.dir.topic_name.to_string(),
            partition: self.id().index,
            path: segment.path.display().to_string(),
            offsets: (segment.offsets.start.0, segment.offsets.end.0),
            cause: segment.cause,
            is_replicated: self.is_replicated.get(),
            obstacle: segment.obstacle,
        })
    }
}

impl Shard {
    pub fn observer(&self) -> RefMut<'_, Observer> {
        self.observer.borrow_mut()
    }

    /// What can be told from this node alone, the worst first.
    pub async fn findings(&'static self) -> Vec<Finding> {
        let chart = self.chart(None).await;
        let (name, bootstrap) = chart.setup.advertised.first().map_or(("", "HOST:PORT"), |(name, at)| (name, at));
        let is_secured = |it: &Listener| it.name == name && it.protocol != SecurityProtocol::Plaintext;
        let command_config = self.node.config.listeners.iter().any(is_secured).then_some("FILE");
        diagnose(Case { bootstrap, command_config, charts: std::slice::from_ref(&chart), unreached: &[] })
    }

    /// With the history of `group`, if this node coordinates it.
    pub async fn chart(&'static self, group: Option<String>) -> Chart {
        self.on(ShardId::FIRST, |shard| shard.write_chart(group)).await
    }

    async fn write_chart(&'static self, group: Option<String>) -> Chart {
        let _turn = self.charting.take().await;
        let mut figures = self.figures().await;
        let topics = std::mem::take(&mut figures.topics);
        figures.groups = Vec::new();
        let image = self.view().image.clone();
        let mut chart = Chart { setup: self.setup(&image, figures.folders.len()), ..Chart::default() };
        chart.holdings.replicas = figures.replication.partitions;
        chart.figures = figures;

        let mut observations = Observations::default();
        for shard in self.node.lanes.shards() {
            let group = group.clone();
            let part = self.on(shard, |shard| shard.part(group)).await;
            observations.merge(part.observations);
            chart.groups.extend(part.groups);
            chart.damage.extend(part.damage);
            chart.history = chart.history.or(part.history);
            chart.holdings.stored += part.stored;
            chart.holdings.unsynced_bytes += part.unsynced_bytes;
        }
        chart.groups.truncate(GROUPS_MAX);
        chart.damage.truncate(DAMAGE_MAX);
        let denied = observations.take_denied(&image, &self.node.config);
        chart.clients = observations.into_clients(|topic| image.topic(topic).is_some());
        chart.clients.denied = denied;
        let comparisons = COMPARISONS_MAX / chart.clients.missing.len().max(1);
        for missing in &mut chart.clients.missing {
            let mut likeness = Likeness::new(&missing.topic);
            for topic in image.topics().take(comparisons) {
                likeness.consider(&topic.name);
                runtime::yield_if_needed().await;
            }
            missing.similar = likeness.best();
        }

        let mut survey = Survey::new(&image, &self.node.config, chart);
        for topic in topics {
            survey.add(&topic);
            runtime::yield_if_needed().await;
        }
        survey.finish()
    }

    async fn part(&'static self, group: Option<String>) -> Part {
        let mut observations = self.observer().observations(runtime::now());
        observations.evictions.retain(|eviction| !self.has_remedied(eviction));
        let (mut stored, mut unsynced_bytes, mut damage) = (0, 0, Vec::new());
        for partition in self.partitions() {
            if let Some(entry) = partition.log.checkpoint_entry() {
                let end = partition.log.end_offset().0;
                let unsynced = (end - entry.recovery_point.0) as f64 / (end - entry.start_offset.0).max(1) as f64;
                unsynced_bytes += (partition.size_bytes() as f64 * unsynced.clamp(0.0, 1.0)) as u64;
                stored += 1;
                damage.extend(partition.damage_notes().take(DAMAGE_MAX - damage.len()));
            }
            runtime::yield_if_needed().await;
        }
        let history = group.and_then(|group| self.group_history(&group));
        Part { observations, groups: self.group_signs().await, history, stored, unsynced_bytes, damage }
    }

    fn setup(&self, image: &Image, folders: usize) -> Setup {
        let (node, config) = (self.node, &self.node.config);
        let (shards, in_force) = (node.lanes.shards().len(), image.config().unwrap_or(config));
        let threads = (config.settings.get("num.io.threads"), config.settings.get("num.network.threads"));
        let capping_key = match (config.shards, &config.cpus) {
            (Some(_), _) => Some("ringway.shards"),
            (None, cpus) => cpus.as_ref().map(|_| "ringway.cpus"),
        };
        let buffer = |fixed_bytes: Option<usize>, sysctl| Buffer {
            fixed_bytes: fixed_bytes.map(|size_bytes| size_bytes as u64),
            tuned_bytes: machine::read_sysctl(sysctl).and_then(|sizes| sizes.try_into().ok()),
        };
        let endpoints = image.broker(config.node_id).into_iter().flat_map(|broker| &broker.endpoints);
        let advertised = endpoints.map(|endpoint| {
            let address = crate::config::Address { host: endpoint.host.clone(), port: endpoint.port };
            (endpoint.listener.clone(), address.to_string())
        });
        Setup {
            cores: node.allowance.cores,
            serving_shards: config.replication.serving_shards(shards),
            capping_threads: (config.shards.is_none() && config.thread_cap == Some(shards)).then_some(threads),
            capping_key: capping_key.map(str::to_owned),
            machine_memory_bytes: machine::memory_bytes(),
            descriptors_max: node.allowance.descriptors as u64,
            open_segments_max: node.allowance.open_segments,
            recovery_threads: (config.num_recovery_threads_per_data_dir * folders).max(shards),
            retention_check_ms: config.log_retention_check_interval_ms,
            creates_topics: config.auto_create_topics_enable,
            flush_settings: Vec::new(),
            advertised: advertised.collect(),
            expiries: crate::transport::listeners::expiries(runtime::wall_ms()),
            send_buffer: buffer(config.socket_send_buffer_bytes, "net.ipv4.tcp_wmem"),
            receive_buffer: buffer(config.socket_receive_buffer_bytes, "net.ipv4.tcp_rmem"),
            fetchers: in_force.replication.fetchers,
            fetch_max_bytes: config.replication.fetch_max_bytes,
            fetch_response_max_bytes: config.replication.fetch_response_max_bytes,
        }
    }
}
