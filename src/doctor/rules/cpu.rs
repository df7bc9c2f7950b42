//! `cpu-saturated` and `hot-shard`.

use super::{Case, disk};
use crate::doctor::chart::Chart;
use crate::doctor::finding::{Advice, Finding, Id, Severity};
use crate::doctor::words::{count, list, percent, size};
use crate::metrics::figures::{Phase, ShardFigures};

const SATURATED_IDLE_SHARE: f64 = 0.3;
/// Shards that are idle this much could take work from a saturated one.
const SPARE_IDLE_SHARE: f64 = 0.5;
/// Shards whose idle shares are closer than this are evenly loaded.
const UNEVEN_IDLE_SHARE: f64 = 0.2;
/// Saturation is sustained if it held in all but one of this many seconds, the last ones.
const SUSTAINED_SECONDS: usize = 5;
/// A partition is named if it brings this share of its shard's work.
const NAMED_SHARE: f64 = 0.1;

pub fn saturation(case: Case<'_>, chart: &Chart) -> Option<Finding> {
    let shards = serving(chart);
    let (hot, others): (Vec<_>, Vec<_>) = (0..shards.len()).partition(|index| is_saturated(&shards[*index..=*index]));
    let others_idle = mean(others.iter().map(|index| recent_idle(&shards[*index])));
    let is_minority = hot.len() <= others.len() && others_idle >= SPARE_IDLE_SHARE;
    let is_waiting_for_disk = |shards| is_starved(shards) && disk::saturation(chart).next().is_some();
    if is_saturated(shards) && (hot.is_empty() || !is_minority) {
        return (!is_waiting_for_disk(shards)).then(|| cpu_saturated(chart));
    }
    let idle = |index: &usize| recent_idle(&shards[*index]);
    let hottest = hot.into_iter().min_by(|one, other| idle(one).total_cmp(&idle(other)))?;
    let is_hot = others_idle - idle(&hottest) >= UNEVEN_IDLE_SHARE && !is_waiting_for_disk(&shards[hottest..=hottest]);
    is_hot.then(|| hot_shard(case, chart, hottest, others_idle))
}

pub fn is_node_saturated(chart: &Chart) -> bool {
    is_saturated(serving(chart))
}

fn serving(chart: &Chart) -> &[ShardFigures] {
    let shards = &chart.figures.shards;
    shards.get(..chart.setup.serving_shards).unwrap_or(shards)
}

fn cpu_saturated(chart: &Chart) -> Finding {
    let (shards, setup) = (serving(chart), &chart.setup);
    let mut evidence = format!(
        "Its {} had an idle share of {:.2} over the last {SUSTAINED_SECONDS} s. {}",
        count(shards.len(), "shard"),
        mean(shards.iter().map(recent_idle)),
        dominant_phase(shards)
    );
    let (all_shards, cores) = (chart.figures.shards.len(), setup.cores);
    let unused = format!("{} of its {cores} cores unused", cores.saturating_sub(all_shards));
    let advice = match (setup.capping_threads, &setup.capping_key) {
        (Some((io, network)), _) if all_shards < cores => {
            evidence += &format!(" num.io.threads={io} and num.network.threads={network} leave {unused}.");
            let change = "Raise num.io.threads, so that every core has a shard, and restart the node.";
            Advice::restart(change, "num.io.threads", cores.saturating_sub(network))
        }
        (_, Some(key)) if all_shards < cores => {
            evidence += &format!(" {key} leaves {unused}.");
            let value = if key == "ringway.cpus" { String::new() } else { cores.to_string() };
            Advice::restart("Give every core a shard, and restart the node.", key, value)
        }
        _ if is_starved(shards) => {
            let on_cpu = percent(mean(shards.iter().map(|shard| shard.cpu_share)));
            evidence += &format!(" They were on a CPU for only {on_cpu} of the time, and waited for one otherwise.");
            Advice::new("Give the node cores that no other program uses.", "taskset -c CPUS ringway start CONFIG")
        }
        _ => Advice::new(
            format!(
                "Every core has a shard, so more threads will not help. Give the node more than its {}, or move \
                 partitions to a new node.",
                count(cores, "core")
            ),
            format!("taskset -c 0-{} ringway start CONFIG", (2 * cores).saturating_sub(1)),
        ),
    };
    Finding::new(Id::CpuSaturated, Severity::Warning, Some(chart.figures.node), &evidence, advice)
}

fn hot_shard(case: Case<'_>, chart: &Chart, index: usize, others_idle: f64) -> Finding {
    let shards = serving(chart);
    let shard = &shards[index];
    let mut evidence = format!(
        "Shard {index} had an idle share of {:.2} over the last {SUSTAINED_SECONDS} s, and the others {others_idle:.2}. \
         {} It has {}.",
        recent_idle(shard),
        dominant_phase(&shards[index..=index]),
        count(shard.connections, "connection")
    );
    // A shard can be busy with one connection's requests for another shard's partitions.
    let elsewhere = || shards.iter().filter_map(|shard| shard.busiest.first());
    let mut named: Vec<_> = shard.busiest.iter().filter(|partition| partition.share >= NAMED_SHARE).collect();
    let is_owner = !named.is_empty();
    if !is_owner {
        named = elsewhere().collect();
    }
    if !named.is_empty() {
        let described = named.iter().map(|partition| {
            let (topic, index, rates) = (&partition.topic, partition.index, partition.rates);
            let (bytes_in, bytes_out) = (size(rates.bytes_in), size(rates.bytes_out));
            format!("{topic}-{index} ({:.0} batches/s, {bytes_in}/s in, {bytes_out}/s out)", rates.batches_in)
        });
        let whose =
            if is_owner { "Its busiest partitions are" } else { "The busiest partitions, on other shards, are" };
        evidence += &format!(" {whose} {}.", list(described, named.len()));
    }
    let partitions = |topic: &str| chart.widths.get(topic).copied().unwrap_or(0);
    let advice = match named.first().filter(|partition| !partition.topic.starts_with("__")) {
        Some(partition) if partitions(&partition.topic) < shards.len() => Advice::new(
            format!("Give {} a partition for each shard. That moves keys to other partitions.", partition.topic),
            case.add_partitions(&partition.topic, shards.len()),
        ),
        Some(partition) if is_owner && is_skewed(shards, index) => Advice::new(
            format!(
                "{} has {} partitions, but its records go to few of them. Choose keys with more distinct \
                     values, or have the producer ignore them if their order does not matter.",
                partition.topic,
                partitions(&partition.topic)
            ),
            "partitioner.ignore.keys=true",
        ),
        _ => Advice::new(
            "One shard reads all of a connection's requests. Spread the work over more client instances, each with \
             its own connection. This lists the connections and their traffic:",
            "ss -tni state established",
        ),
    };
    Finding::new(Id::HotShard, Severity::Warning, Some(chart.figures.node), &evidence, advice)
}

/// Whether the shard's partitions have over twice the traffic of any other shard's.
fn is_skewed(shards: &[ShardFigures], hot: usize) -> bool {
    let traffic = |shard: &ShardFigures| -> f64 {
        shard.busiest.iter().map(|partition| partition.rates.bytes_in + partition.rates.bytes_out).sum()
    };
    shards.iter().enumerate().all(|(index, shard)| index == hot || traffic(&shards[hot]) > 2.0 * traffic(shard))
}

fn dominant_phase(shards: &[ShardFigures]) -> String {
    let share_of = |phase| -> f64 {
        shards.iter().flat_map(|shard| &shard.phases).filter(|one| one.phase == phase).map(|one| one.share).sum()
    };
    let shares = Phase::ALL.map(|phase| (phase, share_of(phase)));
    let busy: f64 = shares.iter().map(|(_, share)| share).sum();
    let (phase, share) = shares.into_iter().max_by(|one, other| one.1.total_cmp(&other.1)).expect("there are phases");
    let meaning = match phase {
        Phase::Network => "reading requests and sending replies",
        Phase::Check => "checking, inflating and recompressing batches",
        Phase::Append => "giving batches their offsets",
        Phase::Write => "writing to segments",
        Phase::Fetch => "finding records for fetches",
        Phase::Replicate => "copying from leaders",
        Phase::Handle => "metadata, groups, transactions and administration",
        Phase::Loop => "the event loop, timers and upkeep",
    };
    format!("The {} phase ({meaning}) took {} of the busy time.", phase.name(), percent(share / busy.max(f64::EPSILON)))
}

fn is_saturated(shards: &[ShardFigures]) -> bool {
    let idle_at = |seconds_ago: usize| {
        let of = |shard: &ShardFigures| shard.idle_history.iter().rev().nth(seconds_ago).map_or(1.0, |idle| *idle);
        mean(shards.iter().map(|shard| of(shard).into()))
    };
    let seconds = (0..SUSTAINED_SECONDS).filter(|ago| idle_at(*ago) < SATURATED_IDLE_SHARE).count();
    !shards.is_empty()
        && seconds >= SUSTAINED_SECONDS - 1
        && mean(shards.iter().map(recent_idle)) < SATURATED_IDLE_SHARE
}

/// Whether the shards were off their CPUs for most of their busy time.
fn is_starved(shards: &[ShardFigures]) -> bool {
    mean(shards.iter().map(|shard| shard.cpu_share)) < mean(shards.iter().map(|shard| 1.0 - shard.idle_share)) / 2.0
}

fn recent_idle(shard: &ShardFigures) -> f64 {
    mean(shard.idle_history.iter().rev().take(SUSTAINED_SECONDS).map(|idle| f64::from(*idle)))
}

fn mean(values: impl Iterator<Item = f64>) -> f64 {
    let (sum, count) = values.fold((0.0, 0_u32), |(sum, count), value| (sum + value, count + 1));
    sum / f64::from(count.max(1))
}
