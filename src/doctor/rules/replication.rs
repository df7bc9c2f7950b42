//! `under-replicated`: one finding for each broker that has replicas out of sync, with the first cause that holds.

use std::collections::BTreeMap;

use super::sockets::{self, Limit};
use super::{Case, cpu, disk};
use crate::doctor::chart::{Chart, Gap};
use crate::doctor::clients::Link;
use crate::doctor::finding::{Advice, Finding, Id, Severity};
use crate::doctor::words::{count, list, percent, size, time};
use crate::metrics::figures::FetcherFigures;
use crate::types::NodeId;

/// The network is the limit if a leader is sending for this share of the time, and each reply takes this many round
/// trips, and this long. Shorter replies are waiting for the round trip, which larger or more fetches would hide.
const SENDING_SHARE: f64 = 0.8;
const REPLY_ROUND_TRIPS: f64 = 4.0;
const REPLY_MIN_MS: f64 = 50.0;
/// A stream is held back by the size of its fetches if this share of them leave records behind.
const FULL_SHARE: f64 = 0.5;
const FETCHERS_MAX: usize = 8;

type Cause = (String, Advice);

pub fn gaps(case: Case<'_>) -> Vec<Finding> {
    // Every node reports the whole cluster, so the first to name a broker is taken.
    let mut by_node = BTreeMap::new();
    for gap in case.charts.iter().flat_map(|chart| &chart.gaps) {
        by_node.entry(gap.node).or_insert(gap);
    }
    by_node.into_values().map(|gap| finding(case, gap)).collect()
}

fn finding(case: Case<'_>, gap: &Gap) -> Finding {
    let follower = case.chart(gap.node);
    let (cause, advice) = dead(case, gap)
        .or_else(|| throttled(case, gap))
        .or_else(|| saturated_disk(case, gap))
        .or_else(|| saturated_network(case, gap))
        .or_else(|| saturated_cpu(case, gap))
        .or_else(|| few_fetchers(case, gap, follower?))
        .or_else(|| small_fetches(gap, follower?))
        .unwrap_or_else(|| unknown(case, gap));
    let (partitions, examples) = (count(gap.partitions, "partition"), list(&gap.examples, gap.partitions));
    let mut evidence = format!("Node {} is out of sync for {partitions}: {examples}.", gap.node);
    if gap.leaderless > 0 {
        evidence += &format!(" No node can lead {} of them.", gap.leaderless);
    }
    if gap.under_min_isr > 0 {
        evidence += &format!(" acks=all is refused for {}, which are below min.insync.replicas.", gap.under_min_isr);
    }
    if let Some(lag @ 1..) = follower.map(|chart| chart.figures.replication.max_lag) {
        evidence += &format!(" It is up to {lag} records behind.");
    }
    let severity = if gap.leaderless > 0 || gap.under_min_isr > 0 { Severity::Critical } else { Severity::Warning };
    Finding::new(Id::UnderReplicated, severity, Some(gap.node), &format!("{evidence} {cause}"), advice)
}

fn dead(case: Case<'_>, gap: &Gap) -> Option<Cause> {
    let node = gap.node;
    let start = |change: String| Advice::new(change, "ringway start CONFIG");
    if gap.is_down {
        return Some(("It is down, or out of touch with the controller.".into(), start(format!("Start node {node}."))));
    }
    if gap.in_failed_folder > 0 {
        let cause = format!("A log folder with {} of them has failed.", gap.in_failed_folder);
        return Some((
            cause,
            start(format!("Repair or replace the disk that node {node}'s log names, and restart it.")),
        ));
    }
    if case.unreached.iter().any(|unreached| unreached.node == node && unreached.found_at.is_none()) {
        return Some(("It does not answer the doctor either.".into(), start(format!("Restart node {node}."))));
    }
    if gap.leaders.is_empty() {
        let change = "Start the node that last led them. This names it:";
        let command = format!("{} --describe --unavailable-partitions", case.tool("kafka-topics"));
        return Some((
            "It runs, but may lack records, and has no leader to copy.".into(),
            Advice::new(change, command),
        ));
    }
    let leader = streams(gap, case.chart(node)?).find(|stream| stream.is_failing)?.leader;
    let change = format!(
        "Have node {leader} advertise, for inter.broker.listener.name, an address that node {node} reaches. \
         Node {node}'s log has the error."
    );
    let advice = Advice::restart(change, "advertised.listeners", "NAME://HOST:PORT");
    Some((format!("It runs, but its fetches from node {leader} fail."), advice))
}

fn throttled(case: Case<'_>, gap: &Gap) -> Option<Cause> {
    let throttle = gap.throttle.as_ref()?;
    let (key, node) = (&throttle.key, throttle.node);
    let cause = format!("{key} on node {node} holds its copying to {}/s.", size(throttle.bytes_per_second as f64));
    Some((cause, case.unset("Lift the throttle, which a reassignment may have left.", node, key, throttle.scope)))
}

/// The follower's chart, then those of its leaders.
fn parties<'a>(case: Case<'a>, gap: &'a Gap) -> impl Iterator<Item = &'a Chart> {
    [gap.node].into_iter().chain(gap.leaders.keys().copied()).filter_map(move |node| case.chart(node))
}

/// The advice of another finding, with the node that it is for.
fn advice_on(node: NodeId, finding: &Finding) -> Advice {
    let (change, command) = finding.change_and_command();
    Advice::new(format!("On node {node}: {change}"), command)
}

fn saturated_disk(case: Case<'_>, gap: &Gap) -> Option<Cause> {
    parties(case, gap).find_map(|chart| {
        let finding = disk::saturation(chart).next()?;
        let node = chart.figures.node;
        Some((format!("On node {node}, {}", finding.evidence), advice_on(node, &finding)))
    })
}

fn saturated_network(case: Case<'_>, gap: &Gap) -> Option<Cause> {
    parties(case, gap).find_map(|chart| {
        let leader = chart.figures.node;
        let mut links = chart.clients.links.iter().filter(|(_, link)| link.follower == Some(gap.node));
        links.find_map(|(client, link)| {
            if let Some(limit) = [Limit::Send, Limit::Far].into_iter().find(|one| sockets::is_limited(chart, link, *one)) {
                let (evidence, advice) = sockets::explain(chart, client, link, limit);
                return Some((format!("A buffer is too small, as node {leader} sees it. {evidence}"), advice));
            }
            is_congested(link).then(|| {
                let cause = format!(
                    "The network is saturated: node {leader} was sending to it {} of the time, and got only {}/s through.",
                    percent(link.share(link.tcp.sending_us)),
                    size(link.per_second(link.tcp.sent_bytes))
                );
                let change = "Short of a faster network, have the producers compress, so that there is less to copy.";
                (cause, Advice::new(change, "compression.type=zstd"))
            })
        })
    })
}

fn is_congested(link: &Link) -> bool {
    let reply_ms = link.elapsed_ms as f64 / link.requests.max(1) as f64;
    link.share(link.tcp.sending_us.saturating_sub(link.tcp.far_window_full_us)) >= SENDING_SHARE
        && reply_ms >= REPLY_MIN_MS.max(REPLY_ROUND_TRIPS * link.tcp.rtt_us as f64 / 1000.0)
}

fn saturated_cpu(case: Case<'_>, gap: &Gap) -> Option<Cause> {
    parties(case, gap).filter(|chart| cpu::is_node_saturated(chart)).find_map(|chart| {
        let finding = cpu::saturation(case, chart)?;
        let node = chart.figures.node;
        Some((format!("Node {node} is short of CPU. {}", finding.evidence), advice_on(node, &finding)))
    })
}

fn streams<'a>(gap: &'a Gap, follower: &'a Chart) -> impl Iterator<Item = &'a FetcherFigures> {
    follower.figures.replication.fetchers.iter().filter(|stream| gap.leaders.contains_key(&stream.leader))
}

/// Below `min.insync.replicas` nothing more is committed, so no fetch seems to leave any behind. Their size still tells.
fn is_full(stream: &FetcherFigures, follower: &Chart) -> bool {
    let limit_bytes = follower.setup.fetch_max_bytes.min(follower.setup.fetch_response_max_bytes);
    stream.full_share >= FULL_SHARE || fetch_bytes(stream) > FULL_SHARE * limit_bytes as f64
}

fn fetch_bytes(stream: &FetcherFigures) -> f64 {
    stream.bytes_per_second / stream.fetches_per_second.max(f64::EPSILON)
}

fn describe(stream: &FetcherFigures) -> String {
    format!(
        "Its stream from node {} copies {} at {}/s, in {:.0} fetches/s of {} each.",
        stream.leader,
        count(stream.partitions, "partition"),
        size(stream.bytes_per_second),
        stream.fetches_per_second,
        size(fetch_bytes(stream))
    )
}

/// A stream has one fetch in flight, so more streams help while partitions share one.
fn few_fetchers(case: Case<'_>, gap: &Gap, follower: &Chart) -> Option<Cause> {
    let fetchers = follower.setup.fetchers;
    let is_crowded = |stream: &&FetcherFigures| is_full(stream, follower) && stream.partitions > 1;
    let stream = streams(gap, follower).filter(is_crowded).max_by_key(|stream| stream.partitions)?;
    // A running broker lets the number at most double in one step.
    let wanted = fetchers.saturating_mul(2).min(FETCHERS_MAX);
    let (tool, node) = (case.tool("kafka-configs"), gap.node);
    let command =
        format!("{tool} --alter --entity-type brokers --entity-name {node} --add-config num.replica.fetchers={wanted}");
    let cause = format!("{} num.replica.fetchers is {fetchers}.", describe(stream));
    (wanted > fetchers).then(|| (cause, Advice::new(format!("Give node {node} more streams."), command)))
}

fn small_fetches(gap: &Gap, follower: &Chart) -> Option<Cause> {
    let stream = streams(gap, follower).find(|stream| is_full(stream, follower))?;
    let (each_bytes, all_bytes) = (follower.setup.fetch_max_bytes, follower.setup.fetch_response_max_bytes);
    let (key, size_bytes) = match each_bytes.saturating_mul(stream.partitions) <= all_bytes {
        true => ("replica.fetch.max.bytes", each_bytes),
        false => ("replica.fetch.response.max.bytes", all_bytes),
    };
    let turn = time(1000.0 / stream.fetches_per_second.max(f64::EPSILON));
    let cause = format!("{} Each takes {turn}, and {key} is {size_bytes}.", describe(stream));
    let wanted_bytes = size_bytes.saturating_mul(4).clamp(4 << 20, i32::MAX as usize);
    Some((
        cause,
        Advice::restart(format!("Let node {} fetch more at once, and restart it.", gap.node), key, wanted_bytes),
    ))
}

fn unknown(case: Case<'_>, gap: &Gap) -> Cause {
    let again = case.command("ringway doctor");
    match case.chart(gap.node) {
        Some(chart) => (
            format!("It has run for {}, and nothing is seen to hold it back.", time(chart.figures.uptime_ms as f64)),
            Advice::new("Let it catch up, and ask again.", again),
        ),
        None => ("It is running, and has the figures that say why.".into(), Advice::new("Ask every node.", again)),
    }
}
