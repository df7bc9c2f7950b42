//! The metrics that Apache Kafka lacks, and those of the process.

use super::seconds;
use crate::metrics::figures::{
    DeviceFigures, FolderFigures, MemoryFigures, NodeFigures, ProcessFigures, ShardFigures, Traffic,
};
use crate::metrics::text::{Family, Text};

/// A name, its help, and where its value is. A name that ends in `_total` is a counter's.
type Row<T> = (&'static str, &'static str, fn(&T) -> f64);

fn declare<'a>(text: &'a mut Text, name: &'a str, help: &str) -> Family<'a> {
    if name.ends_with("_total") { text.counter(name, help) } else { text.gauge(name, help) }
}

pub(super) fn process(text: &mut Text, process: &ProcessFigures) {
    text.gauge("ringway_build_info", "Always 1.").sample(&[("version", &env!("CARGO_PKG_VERSION"))], 1);
    let rows = [
        ("process_cpu_seconds_total", "CPU time, in the program and in the kernel.", seconds(process.cpu_us)),
        ("process_resident_memory_bytes", "Resident memory.", process.resident_bytes as f64),
        ("process_open_fds", "Open file descriptors.", process.descriptors as f64),
        ("process_max_fds", "The limit on file descriptors.", process.descriptors_max as f64),
        ("process_start_time_seconds", "When it started, since the Unix epoch.", process.started_wall_ms as f64 / 1e3),
    ];
    rows.into_iter().for_each(|(name, help, value)| declare(text, name, help).value(value));
}

pub(super) fn broker(text: &mut Text, node: &NodeFigures) {
    shards(text, node);
    storage(text, node);
    memory(text, node);
    groups(text, node);
}

fn shards(text: &mut Text, node: &NodeFigures) {
    let mut family = text.counter("ringway_shard_busy_seconds_total", "A shard's busy time, by phase.");
    for (index, shard) in node.shards.iter().enumerate() {
        for phase in &shard.phases {
            family.sample(&[("shard", &index), ("phase", &phase.phase.name())], seconds(phase.busy_us));
        }
    }
    let rows: [Row<ShardFigures>; 8] = [
        ("ringway_shard_idle_ratio", "The share of time in which it had nothing to do.", |it| it.idle_share),
        ("ringway_shard_cpu_seconds_total", "Its time on a CPU.", |it| seconds(it.cpu_us)),
        ("ringway_shard_delay_seconds", "How long work that was ready waited for it.", |it| seconds(it.delay_us)),
        ("ringway_shard_connections", "Its connections.", |it| it.connections as f64),
        ("ringway_shard_partitions", "Its replicas.", |it| it.partitions as f64),
        ("ringway_shard_leaders", "The partitions that it leads.", |it| it.leaders as f64),
        ("ringway_shard_request_queue", "Messages that wait in the lanes to it.", |it| it.request_queue as f64),
        ("ringway_shard_response_queue", "Its replies that are not yet with the kernel.", |it| {
            it.response_queue as f64
        }),
    ];
    for (name, help, value) in rows {
        let mut family = declare(text, name, help);
        node.shards.iter().enumerate().for_each(|(index, shard)| family.sample(&[("shard", &index)], value(shard)));
    }
}

fn storage(text: &mut Text, node: &NodeFigures) {
    let rows: [Row<FolderFigures>; 8] = [
        ("ringway_log_dir_size_bytes", "Bytes in the folder's logs.", |it| it.size_bytes as f64),
        ("ringway_log_dir_capacity_bytes", "The size of its filesystem.", |it| it.total_bytes as f64),
        ("ringway_log_dir_free_bytes", "Free space on its filesystem.", |it| it.free_bytes as f64),
        ("ringway_log_dir_reserve_bytes", "The free space below which produces are refused.", |it| {
            it.reserve_bytes as f64
        }),
        ("ringway_log_dir_offline", "1 if it has failed.", |it| it.is_offline.into()),
        ("ringway_log_dir_damaged_segments", "Segments that are known to be damaged.", |it| it.damaged_segments as f64),
        ("ringway_log_dir_repaired_segments_total", "Those repaired from another replica.", |it| {
            it.repaired_segments as f64
        }),
        ("ringway_log_dir_scrubbed_bytes_total", "What the scrub has found sound.", |it| it.scrubbed_bytes as f64),
    ];
    for (name, help, value) in rows {
        let mut family = declare(text, name, help);
        node.folders.iter().for_each(|folder| family.sample(&[("dir", &folder.path)], value(folder)));
    }
    let rows: [Row<DeviceFigures>; 3] = [
        ("ringway_disk_utilisation_ratio", "The share of time in which the device had I/O in flight.", |it| {
            it.utilisation
        }),
        ("ringway_disk_busy_seconds_total", "The time in which it had I/O in flight.", |it| seconds(it.busy_ms * 1000)),
        ("ringway_disk_queue_depth", "I/Os in flight or queued, on average.", |it| it.queue_depth),
    ];
    for (name, help, value) in rows {
        let mut family = declare(text, name, help);
        for (path, device) in node.folders.iter().filter_map(|folder| Some((&folder.path, folder.device.as_ref()?))) {
            family.sample(&[("dir", path), ("device", &device.name)], value(device));
        }
    }
    text.counter(
        "ringway_produce_paused_seconds_total",
        "Time in which produces waited for dirty pages to be written.",
    )
    .value(seconds(node.paused_ms * 1000));
    let rows: [Row<Traffic>; 2] = [
        ("ringway_forced_flushes_total", "Syncs that flush.messages or flush.ms asked for.", |it| {
            it.forced_flushes as f64
        }),
        ("ringway_forced_flush_seconds_total", "The time that those syncs took.", |it| seconds(it.forced_flush_us)),
    ];
    for (name, help, value) in rows {
        let mut family = declare(text, name, help);
        let flushed = node.topics.iter().filter(|topic| topic.traffic.forced_flushes > 0);
        flushed.for_each(|topic| family.sample(&[("topic", &topic.name)], value(&topic.traffic)));
    }
}

fn memory(text: &mut Text, node: &NodeFigures) {
    let rows: [Row<MemoryFigures>; 2] = [
        ("ringway_memory_used_bytes", "What is reserved of a share of ringway.memory.bytes.", |it| {
            it.used_bytes as f64
        }),
        ("ringway_memory_limit_bytes", "The size of that share.", |it| it.limit_bytes as f64),
    ];
    for (name, help, value) in rows {
        let mut family = declare(text, name, help);
        node.memory.iter().for_each(|memory| family.sample(&[("share", &memory.share)], value(memory)));
    }
}

/// These have the names that the separate kafka_exporter gives them.
fn groups(text: &mut Text, node: &NodeFigures) {
    let mut family = text.gauge("kafka_consumergroup_members", "A group's members.");
    node.groups.iter().for_each(|group| family.sample(&[("consumergroup", &group.id)], group.members));
    let offsets = || node.groups.iter().flat_map(|group| group.offsets.iter().map(move |offset| (&group.id, offset)));
    let mut family = text.gauge("kafka_consumergroup_current_offset", "A group's committed offset.");
    for (group, offset) in offsets() {
        family.sample(
            &[("consumergroup", group), ("topic", &offset.topic), ("partition", &offset.index)],
            offset.committed,
        );
    }
    let mut family = text.gauge("kafka_consumergroup_lag", "Offsets between that and the high watermark.");
    for (group, offset, lag) in offsets().filter_map(|(group, offset)| Some((group, offset, offset.lag?))) {
        family.sample(&[("consumergroup", group), ("topic", &offset.topic), ("partition", &offset.index)], lag);
    }
    let mut family = text.gauge("kafka_consumergroup_lag_sum", "The lags of a group's partitions of a topic together.");
    for group in &node.groups {
        for offsets in group.offsets.chunk_by(|left, right| left.topic == right.topic) {
            // A sum that lacked a partition would look like a recovery.
            if let Some(lag) = offsets.iter().try_fold(0, |sum: u64, offset| Some(sum.saturating_add(offset.lag?))) {
                family.sample(&[("consumergroup", &group.id), ("topic", &offsets[0].topic)], lag);
            }
        }
    }
    text.gauge("ringway_groups_omitted", "1 if there were more groups or offsets than a scrape takes.")
        .value(u8::from(node.are_groups_cut));
}
