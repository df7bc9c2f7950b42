//! The rules on charts that a running broker gave, without their requests and with `/data` for their folder.
//!
//! Where the recording machine could not have a limit, the test changes that limit and keeps the figures.

use super::*;

/// Direct I/O on a loop device that is held to 8 MiB/s, with one producer that writes to four partitions.
fn throttled_loop_device() -> Chart {
    serde_json::from_str(include_str!("throttled-loop-device.json")).unwrap()
}

/// One shard on two cores, which has 5,000 replicas and is saturated by checking gzip batches.
fn one_busy_shard() -> Chart {
    serde_json::from_str(include_str!("one-busy-shard.json")).unwrap()
}

#[test]
fn a_saturated_device_shows_in_its_own_figures_and_in_the_time_of_writes() {
    let (mut by_device, mut by_time) = (throttled_loop_device(), throttled_loop_device());
    by_device.figures.folders[0].waiting_writes = 0.0;
    assert_finds(&[by_device], Id::DiskSaturated, &["loop0 was busy 90%", "writing 8.5 MB/s"]);
    by_time.figures.folders[0].device = None;
    assert_finds(&[by_time], Id::DiskSaturated, &["31.3 ms each, with 2.5 under way"]);
}

#[test]
fn threads_that_cap_the_shards_are_named() {
    let mut chart = one_busy_shard();
    (chart.setup.cores, chart.setup.capping_threads) = (8, Some((1, 1)));
    chart.figures.shards.push(chart.figures.shards[0].clone());
    assert_finds(&[chart], Id::CpuSaturated, &["check phase", "6 of its 8 cores", "--set num.io.threads=7"]);
}

#[test]
fn replicas_that_fit_one_machine_are_too_many_for_a_smaller_one() {
    let mut chart = one_busy_shard();
    assert!(findings(&[chart.clone()]).iter().all(|finding| finding.id != Id::TooManyPartitions));
    chart.setup.machine_memory_bytes = 1 << 30;
    assert_finds(&[chart], Id::TooManyPartitions, &["5000 replicas", "MemoryMax=2G"]);
}
