//! The rules on figures. They cover what a test machine cannot provoke, and what must not be a finding.

mod clients;
mod load;
mod recorded;
mod replication;

use super::chart::{Buffer, Holdings};
use super::*;
use crate::metrics::figures::{DeviceFigures, FolderFigures, NodeFigures, Phase, PhaseFigures, ShardFigures};
use crate::runtime::TcpFigures;
use crate::types::NodeId;

const NOW_MS: i64 = 1_000_000;

fn shard(idle_share: f64) -> ShardFigures {
    let phase = |phase, part: f64| PhaseFigures { phase, share: (1.0 - idle_share) * part, busy_us: 0 };
    ShardFigures {
        idle_share,
        idle_history: vec![idle_share as f32; 10],
        cpu_share: 1.0 - idle_share,
        phases: vec![phase(Phase::Network, 0.6), phase(Phase::Write, 0.4)],
        ..ShardFigures::default()
    }
}

/// A comfortable node with four cores.
fn healthy(node: i32) -> Chart {
    let folder = FolderFigures {
        path: "/data".into(),
        total_bytes: 1 << 40,
        free_bytes: 1 << 39,
        reserve_bytes: 1 << 30,
        ..FolderFigures::default()
    };
    let tuned = Buffer { fixed_bytes: None, tuned_bytes: Some([4096, 16384, 4 << 20]) };
    let mut figures = NodeFigures { node: NodeId(node), wall_ms: NOW_MS, window_ms: 8000, ..NodeFigures::default() };
    (figures.shards, figures.folders) = (vec![shard(0.6); 4], vec![folder]);
    figures.cluster.active_brokers = vec![NodeId(node)];
    let setup = Setup {
        cores: 4,
        serving_shards: 4,
        machine_memory_bytes: 16 << 30,
        open_segments_max: 1 << 19,
        recovery_threads: 4,
        retention_check_ms: 300_000,
        advertised: vec![("INSIDE".into(), "node:9093".into()), ("OUTSIDE".into(), "localhost:9092".into())],
        send_buffer: tuned,
        receive_buffer: tuned,
        fetchers: 1,
        fetch_max_bytes: 1 << 20,
        fetch_response_max_bytes: 10 << 20,
        ..Setup::default()
    };
    Chart { figures, setup, holdings: Holdings { replicas: 100, ..Holdings::default() }, ..Chart::default() }
}

fn saturate_disk(chart: &mut Chart) {
    let folder = &mut chart.figures.folders[0];
    folder.bytes_in_per_second = 200e6;
    folder.device = Some(DeviceFigures {
        name: "sda".into(),
        utilisation: 0.99,
        queue_depth: 30.0,
        written_bytes_per_second: 205e6,
        ..DeviceFigures::default()
    });
}

fn findings(charts: &[Chart]) -> Vec<Finding> {
    diagnose(Case { bootstrap: "node:9092", command_config: None, charts, unreached: &[] })
}

#[track_caller]
fn assert_healthy(chart: &Chart) {
    assert_eq!(findings(std::slice::from_ref(chart)), []);
}

/// The first finding with that id must have all the words.
#[track_caller]
fn assert_finds(charts: &[Chart], id: Id, words: &[&str]) {
    let all = findings(charts);
    let finding = all.iter().find(|finding| finding.id == id).unwrap_or_else(|| panic!("{all:#?}"));
    let text = format!("{}\n{}", finding.evidence, finding.advice);
    assert!(words.iter().all(|word| text.contains(word)), "{text}");
}

#[test]
fn a_comfortable_node_with_full_purgatories_is_healthy() {
    let mut chart = healthy(1);
    (chart.figures.shards[0].fetch_purgatory, chart.figures.shards[0].produce_purgatory) = (100_000, 100_000);
    assert_healthy(&chart);
}

#[test]
fn the_worst_comes_first() {
    let mut chart = healthy(1);
    chart.figures.shards.fill(shard(0.1));
    chart.figures.folders[0].free_bytes = 0;
    let found: Vec<_> = findings(&[chart]).iter().map(|finding| (finding.id, finding.severity)).collect();
    assert_eq!(found, [(Id::DiskFilling, Severity::Critical), (Id::CpuSaturated, Severity::Warning)]);
}

#[test]
fn a_chart_from_a_newer_node_still_reads() {
    let mut json = serde_json::to_value(healthy(1)).unwrap();
    json["setup"]["later"] = 1.into();
    assert_eq!(serde_json::from_value::<Chart>(json).unwrap(), healthy(1));
}

#[test]
fn every_finding_is_in_the_manual() {
    let manual = include_str!("../../../docs/tuning.md");
    let ids = include_str!("../finding.rs").split('"').filter(|word| word.contains('-') && !word.contains(' '));
    assert_eq!(ids.filter(|id| manual.contains(&format!("### `{id}`"))).count(), 18);
}
