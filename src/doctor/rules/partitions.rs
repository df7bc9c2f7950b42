//! `too-many-partitions`: against descriptors, memory and the time to recover from a crash.

use crate::doctor::chart::Chart;
use crate::doctor::finding::{Advice, Finding, Id, Severity};
use crate::doctor::words::{size, time};

/// An allowance for a replica in use: its state, its active index, and its last pages in the page cache.
const REPLICA_BYTES: u64 = 64 << 10;
/// Replicas may take the machine's memory, divided by this.
const MEMORY_PARTS: u64 = 4;
/// Allowances for one recovery thread on a cold disk.
const RECOVERY_BYTES_PER_MS: f64 = 200e3;
const RECOVERY_REPLICA_MS: f64 = 5.0;
const RECOVERY_MAX_MS: f64 = 300_000.0;

/// The first limit that is exceeded.
pub fn too_many(chart: &Chart) -> Option<Finding> {
    let (evidence, advice) = descriptors(chart).or_else(|| memory(chart)).or_else(|| recovery(chart))?;
    Some(Finding::new(Id::TooManyPartitions, Severity::Warning, Some(chart.figures.node), &evidence, advice))
}

fn descriptors(Chart { setup, holdings, .. }: &Chart) -> Option<(String, Advice)> {
    (holdings.replicas > setup.open_segments_max).then(|| {
        let evidence = format!(
            "It has {} replicas, and its limit of {} descriptors lets it keep {} segments open. \
             When more are in use, writes and reads wait for files to be closed and opened.",
            holdings.replicas, setup.descriptors_max, setup.open_segments_max
        );
        // Half go to sockets, a direct segment takes two, and consumers read older segments too.
        let wanted = (8 * holdings.replicas).next_power_of_two().max(1 << 16);
        let change = "Raise the hard limit on open files (LimitNOFILE under systemd), and restart the node.";
        (evidence, Advice::new(change, format!("prlimit --nofile={wanted} ringway start CONFIG")))
    })
}

fn memory(Chart { setup, holdings, .. }: &Chart) -> Option<(String, Advice)> {
    let needed_bytes = (holdings.replicas as u64).saturating_mul(REPLICA_BYTES);
    (needed_bytes > setup.machine_memory_bytes / MEMORY_PARTS).then(|| {
        let evidence = format!(
            "It has {} replicas. In use, at {} each, they take {}, which is over a quarter of its {} of memory.",
            holdings.replicas,
            size(REPLICA_BYTES as f64),
            size(needed_bytes as f64),
            size(setup.machine_memory_bytes as f64)
        );
        let wanted_gib = needed_bytes.saturating_mul(MEMORY_PARTS).div_ceil(1 << 30);
        let change = format!("Give the machine or the node's control group {wanted_gib} GiB. Under systemd:");
        (evidence, Advice::new(change, format!("systemctl set-property UNIT MemoryMax={wanted_gib}G")))
    })
}

fn recovery(Chart { setup, holdings, figures, .. }: &Chart) -> Option<(String, Advice)> {
    let work_ms = holdings.stored as f64 * RECOVERY_REPLICA_MS + holdings.unsynced_bytes as f64 / RECOVERY_BYTES_PER_MS;
    let recovery_ms = work_ms / setup.recovery_threads.max(1) as f64;
    (recovery_ms > RECOVERY_MAX_MS).then(|| {
        let evidence = format!(
            "After a crash it would verify about {} in {} replicas. With {} threads at {}/s each, that takes {}.",
            size(holdings.unsynced_bytes as f64),
            holdings.stored,
            setup.recovery_threads,
            size(RECOVERY_BYTES_PER_MS * 1000.0),
            time(recovery_ms)
        );
        let threads = (work_ms / RECOVERY_MAX_MS).ceil() as usize;
        let advice = if threads <= 2 * setup.cores {
            let per_folder = threads.div_ceil(figures.folders.len().max(1));
            Advice::restart("Recover with more threads.", "num.recovery.threads.per.data.dir", per_folder)
        } else {
            // A segment is synced when it closes, and half of the open one is written, on average.
            let each_bytes = holdings.unsynced_bytes as f64 / holdings.stored.max(1) as f64;
            let segment_bytes = ((each_bytes * RECOVERY_MAX_MS / recovery_ms) as u64).max(1 << 20);
            let change = "Its cores allow no more threads. Use smaller segments, which leave less to verify.";
            Advice::restart(change, "log.segment.bytes", segment_bytes)
        };
        (evidence, advice)
    })
}
