//! `disk-saturated` and `disk-filling`.

use super::Case;
use crate::doctor::chart::{Chart, Growth};
use crate::doctor::finding::{Advice, Finding, Id, Severity};
use crate::doctor::words::{percent, shell_word, size, time};
use crate::metrics::figures::FolderFigures;

const SATURATED_UTILISATION: f64 = 0.9;
/// A device that is less busy than this is not what holds writes back.
const SPARE_UTILISATION: f64 = 0.5;
/// A device that serves I/Os in parallel always has one in flight long before it is at its limit.
const SATURATED_QUEUE_DEPTH: f64 = 2.0;
const SATURATED_PAUSED_SHARE: f64 = 0.25;
/// Writes are held back if this many are under way on average, and each takes this many microseconds. A disk with room
/// is far quicker, and the longer the queue, the less doubt there is.
const SATURATED_WAITS: [(f64, u64); 2] = [(0.9, 50_000), (2.0, 20_000)];
/// A write's time includes about this many waits for its shard.
const SHARD_TURNS: u64 = 4;
const SUSTAINED_MS: u64 = 4000;
/// Another program's I/O is no finding unless this node moves this much, and this share of the device's bytes.
const OWN_BYTES_PER_SECOND: f64 = 1e6;
const OWN_SHARE: f64 = 0.1;

const WARNING_SECONDS: f64 = 24.0 * 3600.0;
const CRITICAL_SECONDS: f64 = 3600.0;
/// A burst says little about tomorrow. A log is expected to grow by at most this many times what it has just grown.
const FORESIGHT: f64 = 60.0;
const SEGMENT_MIN_BYTES: u64 = 1 << 20;

pub fn saturation(chart: &Chart) -> impl Iterator<Item = Finding> {
    let folders = chart.figures.folders.iter().filter(|_| chart.figures.window_ms >= SUSTAINED_MS);
    folders.filter_map(|folder| {
        let evidence = format!("{} The disk is the limit, so more threads will not help.", strain(chart, folder)?);
        let paths: Vec<_> = chart.figures.folders.iter().map(|folder| folder.path.as_str()).collect();
        let change = "Add a log folder on another disk, or move this one to a faster disk.";
        let advice = Advice::restart(change, "log.dirs", shell_word(&format!("{},NEW_FOLDER", paths.join(","))));
        Some(Finding::new(Id::DiskSaturated, Severity::Warning, Some(chart.figures.node), &evidence, advice))
    })
}

/// The evidence that the folder's disk is saturated, if it is.
fn strain(chart: &Chart, folder: &FolderFigures) -> Option<String> {
    let (figures, own_in) = (&chart.figures, folder.bytes_in_per_second);
    let own_out: f64 = figures.shards.iter().flat_map(|shard| &shard.busiest).map(|one| one.rates.bytes_out).sum();
    let is_busy = folder.device.as_ref().is_some_and(|device| {
        let own = own_in + own_out.min(device.read_bytes_per_second);
        let all = device.read_bytes_per_second + device.written_bytes_per_second;
        device.utilisation >= SATURATED_UTILISATION
            && device.queue_depth >= SATURATED_QUEUE_DEPTH
            && own >= OWN_BYTES_PER_SECOND.max(OWN_SHARE * all)
    });
    // Dirty pages are the machine's, so the pauses go to the folder that is written most.
    let is_pausing = figures.paused_share >= SATURATED_PAUSED_SHARE
        && own_in >= OWN_BYTES_PER_SECOND
        && figures.folders.iter().all(|other| other.bytes_in_per_second <= own_in);
    let delay_us = figures.shards.iter().map(|shard| shard.delay_us).max().unwrap_or(0);
    let wait_us = folder.write_wait_us.saturating_sub(delay_us.saturating_mul(SHARD_TURNS));
    let is_slow =
        SATURATED_WAITS.iter().any(|(writes, each_us)| folder.waiting_writes >= *writes && wait_us >= *each_us);
    if !is_busy && !is_pausing && !is_slow {
        return None;
    }
    let mut evidence = format!("{} takes {}/s.", folder.path, size(own_in));
    if let Some(device) = &folder.device {
        evidence += &format!(
            " Its device {} was busy {} of the last {}, with {:.0} I/Os queued, writing {}/s and reading {}/s.",
            device.name,
            percent(device.utilisation),
            time(figures.window_ms as f64),
            device.queue_depth,
            size(device.written_bytes_per_second),
            size(device.read_bytes_per_second)
        );
    }
    if is_pausing {
        evidence += &format!(" Produces waited for dirty pages {} of the time.", percent(figures.paused_share));
    }
    if is_slow {
        let (each, waiting) = (time(folder.write_wait_us as f64 / 1000.0), folder.waiting_writes);
        evidence += &format!(" Its writes took {each} each, with {waiting:.1} under way on average.");
        if folder.device.as_ref().is_some_and(|device| device.utilisation < SPARE_UTILISATION) {
            evidence += " The device has time left, so look for a limit on the node's control group, such as io.max.";
        }
    }
    Some(evidence)
}

pub fn filling(case: Case<'_>, chart: &Chart) -> impl Iterator<Item = Finding> {
    let folders = chart.figures.folders.iter().enumerate();
    let folders = folders.filter(|(_, folder)| folder.total_bytes > 0 && !folder.is_offline);
    folders.filter_map(move |(index, folder)| {
        let logs: Vec<_> = chart.growth.iter().filter(|growth| growth.folder == index).collect();
        let room_bytes = folder.free_bytes.saturating_sub(folder.reserve_bytes) as f64;
        let (path, free, reserve) = (&folder.path, size(folder.free_bytes as f64), size(folder.reserve_bytes as f64));
        let finding = |severity, evidence: &str, advice| {
            Some(Finding::new(Id::DiskFilling, severity, Some(chart.figures.node), evidence, advice))
        };
        if room_bytes == 0.0 {
            let (own, total) = (size(folder.size_bytes as f64), size(folder.total_bytes as f64));
            let evidence = format!(
                "{path} is full, and refuses produces: {free} is free, and its reserve is {reserve}. \
                 Its logs hold {own} of the filesystem's {total}."
            );
            let advice = match chart.largest.get(index).and_then(Option::as_ref) {
                Some(largest) if largest.size_bytes / 2 > folder.reserve_bytes - folder.free_bytes => {
                    retain(case, largest, largest.size_bytes as f64 / 2.0)
                }
                _ => Advice::new(
                    "No topic's retention would free enough. Enlarge the filesystem, or remove other files.",
                    format!("df -h {}", shell_word(path)),
                ),
            };
            return finding(Severity::Critical, &evidence, advice);
        }

        let grown = |log: &Growth, seconds: f64| (log.bytes_per_second * seconds).min(ceiling_bytes(chart, log));
        let is_full_after = |seconds| logs.iter().map(|log| grown(log, seconds)).sum::<f64>() >= room_bytes;
        if !is_full_after(WARNING_SECONDS) {
            return None;
        }
        let (mut early, mut seconds) = (0.0, WARNING_SECONDS);
        while seconds - early > 0.1 {
            let middle = early.midpoint(seconds);
            *(if is_full_after(middle) { &mut seconds } else { &mut early }) = middle;
        }
        let worst = logs.iter().max_by(|one, other| grown(one, seconds).total_cmp(&grown(other, seconds)))?;
        let limit = |value: Option<String>| value.unwrap_or_else(|| "unlimited".into());
        let evidence = format!(
            "{path} will be full in about {}: {free} is free, produces stop at {reserve}, and its logs grow by {}/s. \
             {} brings {}/s of that and holds {}. Its retention.ms is {}, and its retention.bytes {}.",
            time(seconds * 1000.0),
            size(folder.bytes_in_per_second),
            worst.topic,
            size(worst.bytes_per_second),
            size(worst.size_bytes as f64),
            limit(worst.retention_ms.map(|ms| time(ms as f64))),
            limit(worst.retention_bytes.map(|bytes| size(bytes as f64))),
        );
        let check_ms = chart.setup.retention_check_ms as f64;
        let is_limited =
            worst.retention_bytes.is_some_and(|bytes| bytes as f64 * worst.partitions as f64 <= room_bytes);
        let advice = if is_limited && worst.bytes_per_second * check_ms / 1000.0 > room_bytes / 2.0 {
            let change =
                format!("Retention runs only every {}. Run it more often, and restart the node.", time(check_ms));
            let interval_ms = (room_bytes / 4.0 / worst.bytes_per_second * 1000.0).max(100.0) as u64;
            Advice::restart(change, "log.retention.check.interval.ms", interval_ms)
        } else {
            retain(case, worst, (worst.size_bytes as f64 + room_bytes) / 2.0)
        };
        finding(if seconds < CRITICAL_SECONDS { Severity::Critical } else { Severity::Warning }, &evidence, advice)
    })
}

/// How much more the logs can come to hold. Retention deletes whole segments, and only when it is next checked.
fn ceiling_bytes(chart: &Chart, log: &Growth) -> f64 {
    let (partitions, rate) = (log.partitions as f64, log.bytes_per_second);
    let by_time = log.retention_ms.map(|ms| rate * ms as f64 / 1000.0);
    let by_size = log.retention_bytes.map(|bytes| bytes as f64 * partitions);
    let retained = by_time.into_iter().chain(by_size).fold(f64::INFINITY, f64::min);
    let slack = log.segment_bytes as f64 * partitions + rate * chart.setup.retention_check_ms as f64 / 1000.0;
    (retained + slack - log.size_bytes as f64).clamp(0.0, FORESIGHT * log.written_bytes as f64)
}

/// Has a topic's logs in one folder stay within about `allowed_bytes`.
fn retain(case: Case<'_>, log: &Growth, allowed_bytes: f64) -> Advice {
    let each_bytes = (allowed_bytes / log.partitions.max(1) as f64) as u64;
    let segment_bytes = log.segment_bytes.min((each_bytes / 4).max(SEGMENT_MIN_BYTES));
    let retention_bytes = each_bytes.saturating_sub(segment_bytes).max(segment_bytes);
    let mut settings = format!("retention.bytes={retention_bytes}");
    if segment_bytes < log.segment_bytes {
        settings += &format!(",segment.bytes={segment_bytes}");
    }
    let change = format!(
        "Keep at most {} in each partition of {}. Its oldest records will be deleted, read or not.",
        size(retention_bytes as f64),
        log.topic
    );
    Advice::new(change, case.alter_topics([log.topic.as_str()], &format!("--add-config {settings}")))
}
