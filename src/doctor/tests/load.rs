//! CPU, disks and the number of partitions.

use super::*;
use crate::doctor::chart::Growth;
use crate::metrics::figures::{BusyPartition, Rates};

#[test]
fn a_burst_is_not_saturation() {
    let mut chart = healthy(1);
    chart.figures.shards.iter_mut().for_each(|shard| shard.idle_history.extend([0.0; 3]));
    assert_healthy(&chart);
}

#[test]
fn saturated_shards_get_threads_if_those_cap_them_and_cores_if_not() {
    let mut chart = healthy(1);
    chart.figures.shards.fill(shard(0.1));
    assert_finds(&[chart.clone()], Id::CpuSaturated, &["0.10", "network phase", "60%", "threads will not help"]);
    (chart.setup.cores, chart.setup.capping_threads) = (16, Some((3, 1)));
    assert_finds(&[chart], Id::CpuSaturated, &["12 of its 16 cores", "--set num.io.threads=15"]);
}

#[test]
fn shards_that_only_fetch_do_not_make_the_others_look_hot() {
    let mut chart = healthy(1);
    (chart.figures.shards, chart.setup.serving_shards) = (vec![shard(0.1), shard(1.0)], 1);
    assert_finds(&[chart], Id::CpuSaturated, &["1 shard "]);
}

#[test]
fn a_hot_shard_needs_partitions_or_else_better_keys() {
    let mut chart = healthy(1);
    let rates = Rates { bytes_in: 5e8, ..Rates::default() };
    let busiest = vec![BusyPartition { topic: "orders".into(), index: 0, rates, share: 1.0 }];
    chart.figures.shards[2] = ShardFigures { busiest, ..shard(0.05) };
    chart.widths.insert("orders".into(), 1);
    assert_finds(&[chart.clone()], Id::HotShard, &["Shard 2", "orders-0", "--topic orders --partitions 4"]);
    chart.widths.insert("orders".into(), 12);
    assert_finds(&[chart], Id::HotShard, &["keys"]);
}

#[test]
fn a_saturated_shard_is_named_whenever_the_others_have_clearly_more_time() {
    let with = |idle_shares: [f64; 4]| {
        let mut chart = healthy(1);
        chart.figures.shards = idle_shares.map(shard).into();
        chart
    };
    assert_finds(&[with([0.45, 0.0, 0.45, 0.45])], Id::HotShard, &["Shard 1"]);
    assert_finds(&[with([0.2, 0.2, 0.1, 1.0])], Id::HotShard, &["Shard 2"]);
    assert_finds(&[with([0.0, 0.0, 0.0, 0.6])], Id::CpuSaturated, &["4 shards"]);
    assert_healthy(&with([0.28, 0.35, 0.35, 0.35]));
}

#[test]
fn long_waits_for_writes_show_a_saturated_disk_unless_the_shards_are_what_is_late() {
    let mut chart = healthy(1);
    (chart.figures.folders[0].waiting_writes, chart.figures.folders[0].write_wait_us) = (1.0, 2000);
    assert_healthy(&chart);
    chart.figures.folders[0].write_wait_us = 200_000;
    assert_finds(&[chart.clone()], Id::DiskSaturated, &["200 ms each"]);
    chart.figures.shards[0].delay_us = 100_000;
    assert_healthy(&chart);
}

#[test]
fn shards_that_wait_for_a_saturated_disk_are_not_short_of_cpu() {
    let mut chart = healthy(1);
    saturate_disk(&mut chart);
    chart.figures.shards.fill(ShardFigures { cpu_share: 0.2, ..shard(0.1) });
    assert_eq!(findings(&[chart.clone()]).len(), 1);
    chart.figures.shards[1..].fill(shard(0.9));
    assert_eq!(findings(&[chart.clone()]).len(), 1);
    assert_finds(&[chart], Id::DiskSaturated, &["sda", "99%", "more threads will not help", "log.dirs=/data,"]);
}

#[test]
fn waiting_for_dirty_pages_shows_a_saturated_disk_where_no_device_is_known() {
    let mut chart = healthy(1);
    (chart.figures.paused_share, chart.figures.folders[0].bytes_in_per_second) = (0.6, 50e6);
    assert_finds(&[chart], Id::DiskSaturated, &["dirty pages 60%"]);
}

#[test]
fn a_disk_with_no_queue_or_with_another_programs_load_is_no_finding() {
    let mut chart = healthy(1);
    saturate_disk(&mut chart);
    let mut shallow = chart.clone();
    shallow.figures.folders[0].device.as_mut().unwrap().queue_depth = 1.0;
    assert_healthy(&shallow);
    chart.figures.folders[0].bytes_in_per_second = 2e6;
    assert_healthy(&chart);
}

#[test]
fn a_disk_fills_only_if_retention_lets_it_and_the_rate_has_lasted() {
    let with = |change: fn(&mut Growth)| {
        let mut growth = Growth {
            topic: "orders".into(),
            partitions: 4,
            size_bytes: 50 << 30,
            written_bytes: 50 << 30,
            bytes_per_second: 50e6,
            retention_ms: Some(7 * 86_400_000),
            segment_bytes: 1 << 30,
            ..Growth::default()
        };
        change(&mut growth);
        Chart { growth: vec![growth], ..healthy(1) }
    };
    assert_finds(&[with(|_| {})], Id::DiskFilling, &["in about 3 h", "7 days", "--add-config retention.bytes="]);
    assert_healthy(&with(|growth| growth.retention_ms = Some(3_600_000)));
    assert_healthy(&with(|growth| growth.retention_bytes = Some(50 << 30)));
    assert_healthy(&with(|growth| growth.written_bytes = 500 << 20));
}

#[test]
fn partitions_are_weighed_against_memory_and_recovery_time() {
    let with = |replicas, unsynced_bytes| {
        [Chart { holdings: Holdings { replicas, stored: replicas, unsynced_bytes }, ..healthy(1) }]
    };
    assert_finds(&with(100_000, 0), Id::TooManyPartitions, &["100000 replicas", "MemoryMax=25G"]);
    assert_finds(&with(1000, 400 << 30), Id::TooManyPartitions, &["9 min", "num.recovery.threads.per.data.dir=8"]);
    assert_finds(&with(10_000, 4 << 40), Id::TooManyPartitions, &["log.segment.bytes="]);
}
