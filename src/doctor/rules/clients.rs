//! `small-batches`, `missing-topic` and `unreachable-advertised-listener`.

use std::collections::BTreeMap;

use super::{Case, Unreached};
use crate::doctor::chart::Chart;
use crate::doctor::clients::{Asks, Missing, Seeker, Sum};
use crate::doctor::finding::{Advice, Finding, Id, Severity};
use crate::doctor::words::{count, list, percent, shell_word, size, time};
use crate::metadata::check_topic_name;

const BATCHES_PER_SECOND_MIN: f64 = 1000.0;
/// Real CPU is this share of the node's shards, but within the two bounds, which are in cores.
const COSTLY_SHARE: f64 = 0.05;
const COSTLY_CORES: (f64, f64) = (0.15, 0.5);

/// A client keeps asking if it has asked this often over this long, and lately.
const ASKS_MIN: u64 = 4;
const ASKING_MIN_MS: i64 = 1000;
const LATELY_MS: i64 = 15_000;
/// Asking this often for a missing topic counts, however short the time.
const ASKS_BURST: u64 = 10;

pub fn small_batches(chart: &Chart) -> impl Iterator<Item = Finding> {
    let (shards, clients) = (&chart.figures.shards, &chart.clients);
    let busy_cores: f64 = shards.iter().map(|shard| shard.cpu_share.min(1.0 - shard.idle_share)).sum();
    let costly_cores = (COSTLY_SHARE * shards.len() as f64).clamp(COSTLY_CORES.0, COSTLY_CORES.1);
    clients.senders.iter().filter_map(move |(client, sender)| {
        let batches = sender.batches.count.max(1) as f64;
        let per_second = batches * 1000.0 / clients.span_ms.max(1) as f64;
        let share = sender.work as f64 / clients.work.max(1) as f64;
        if per_second < BATCHES_PER_SECOND_MIN || busy_cores * share < costly_cores {
            return None;
        }
        let evidence = format!(
            "Client {client} sends {per_second:.0} batches/s of {} and {:.1} records each. That is about {} of the \
             node's work, or {:.2} cores.",
            size(sender.batches.size_bytes as f64 / batches),
            sender.batches.records as f64 / batches,
            percent(share),
            busy_cores * share
        );
        let advice =
            Advice::new("Have that producer wait a little, to fill its batches.", "linger.ms=20 batch.size=131072");
        Some(Finding::new(Id::SmallBatches, Severity::Warning, Some(chart.figures.node), &evidence, advice))
    })
}

fn keeps_asking(asks: &Asks) -> bool {
    asks.count >= ASKS_MIN && asks.last_ms.saturating_sub(asks.first_ms) >= ASKING_MIN_MS
}

fn is_lately(chart: &Chart, asks: &Asks) -> bool {
    chart.figures.wall_ms.saturating_sub(asks.last_ms) < LATELY_MS
}

pub(super) fn how_often(asks: &Asks) -> String {
    format!("{} times in {}", asks.count, time(asks.last_ms.saturating_sub(asks.first_ms) as f64))
}

/// A client puts its question to any node, so the asks of all are added up.
pub fn missing_topics(case: Case<'_>) -> Vec<Finding> {
    let mut by_topic = BTreeMap::<&str, (&Chart, &Missing, BTreeMap<_, Asks>)>::new();
    for chart in case.charts {
        for missing in chart.clients.missing.iter().filter(|missing| is_lately(chart, &missing.asks)) {
            let (.., askers) = by_topic.entry(&missing.topic).or_insert((chart, missing, BTreeMap::new()));
            askers.entry(&missing.client).or_default().add(&missing.asks);
        }
    }
    let mut findings = Vec::new();
    for (topic, (chart, Missing { similar, .. }, askers)) in by_topic {
        let askers = askers.iter().filter(|(_, asks)| keeps_asking(asks) || asks.count >= ASKS_BURST);
        let askers: Vec<_> = askers.map(|(client, asks)| format!("client {client} ({})", how_often(asks))).collect();
        if askers.is_empty() {
            continue;
        }
        let is_legal = check_topic_name(topic).is_ok();
        let why = match (is_legal, chart.setup.creates_topics) {
            (false, _) => ", and no topic can have that name",
            (true, false) => ", and auto.create.topics.enable is false",
            (true, true) => "",
        };
        let mut evidence = format!(
            "Topic {topic:?} does not exist{why}. It is asked for by {}. A producer's send() blocks for max.block.ms \
             meanwhile, and a consumer gets nothing.",
            list(&askers, askers.len())
        );
        let topics = case.tool("kafka-topics");
        let create = format!("{topics} --create --topic {}", shell_word(topic));
        let advice = match similar {
            Some(similar) => {
                evidence += &format!(" There is a topic {similar:?}.");
                let change = format!("Correct the name in the client to {similar:?}");
                match is_legal {
                    true => Advice::new(change + ". If it does mean a new topic, create that:", create),
                    false => Advice::new(change + ". This lists the topics:", format!("{topics} --list")),
                }
            }
            None if is_legal => Advice::new("Create the topic.", create),
            None => Advice::new("Correct the name in the client. This lists the topics:", format!("{topics} --list")),
        };
        findings.push(Finding::new(Id::MissingTopic, Severity::Warning, Some(chart.figures.node), &evidence, advice));
    }
    findings
}

/// A client may have no business with this node, so it is lost only if its host has reached no node at all.
pub fn never_arriving(case: Case<'_>, chart: &Chart) -> Option<Finding> {
    let node = chart.figures.node;
    let live = &chart.figures.cluster.active_brokers;
    let is_lost = |seeker: &&Seeker| {
        let has_missed =
            |chart: &Chart| chart.clients.arrived.as_ref().is_some_and(|hosts| !hosts.contains(&seeker.client.address));
        keeps_asking(&seeker.asks)
            && is_lately(chart, &seeker.asks)
            && live.iter().all(|node| case.chart(*node).is_some_and(has_missed))
    };
    let lost: Vec<_> = chart.clients.seekers.iter().filter(is_lost).collect();
    let Seeker { listener, client, .. } = lost.first()?;
    if case.unreached.iter().any(|unreached| unreached.node == node) {
        return None;
    }
    let (_, address) = chart.setup.advertised.iter().find(|(name, _)| name == listener)?;
    let described = lost.iter().map(|seeker| format!("client {} ({})", seeker.client, how_often(&seeker.asks)));
    let mut evidence = format!(
        "Metadata was fetched by {}, but no other request has come from there to any node. \
         Listener {listener} sends clients to {address}.",
        list(described, lost.len())
    );
    let is_loopback = ["localhost:", "127.", "[::1]:"].iter().any(|start| address.starts_with(start));
    if is_loopback && !client.address.is_loopback() {
        evidence += " For a client on another machine, that is the client's own machine.";
    }
    let change = "Advertise the host and port by which those clients reach this node, and restart it.";
    let advice = readvertise(change, Some(chart), address, "HOST:PORT");
    Some(Finding::new(Id::UnreachableAdvertisedListener, Severity::Critical, Some(node), &evidence, advice))
}

pub fn unreached(case: Case<'_>, unreached: &Unreached) -> Finding {
    let Unreached { node, address, cause, is_silent, is_refusal, found_at } = unreached;
    let mut evidence = format!("It advertises {address}, where the doctor did not find it: {cause}.");
    let chart = case.chart(*node);
    let advice = match found_at {
        Some(found_at) => {
            evidence += &format!(" It does answer at {found_at}, so clients get its metadata there and then fail.");
            if let Some(seekers @ [first, ..]) = chart.map(|chart| &chart.clients.seekers[..]) {
                evidence += &format!(" {} never arrived, such as {}.", count(seekers.len(), "client"), first.client);
            }
            readvertise("Advertise an address that clients can reach, and restart the node.", chart, address, found_at)
        }
        None if *is_refusal => Advice::new(
            "Give that node a certificate for this address, and the users and rights of the others. Then ask again.",
            case.command("ringway doctor"),
        ),
        None if *is_silent => Advice::new(
            "The node is stalled, or another program has that address. See what listens there.",
            format!("ss -ltnp sport = :{}", shell_word(address.rsplit(':').next().unwrap_or_default())),
        ),
        None => {
            evidence += " The cluster takes it to be running.";
            let change = "Unless it has just stopped, advertise an address that clients can reach, and restart it.";
            readvertise(change, chart, address, "HOST:PORT")
        }
    };
    Finding::new(Id::UnreachableAdvertisedListener, Severity::Critical, Some(*node), &evidence, advice)
}

/// Replaces one advertised address, and keeps those of the node's other listeners.
fn readvertise(change: &str, chart: Option<&Chart>, wrong: &str, right: &str) -> Advice {
    let known = chart.into_iter().flat_map(|chart| &chart.setup.advertised);
    let entry =
        |(name, address): &(String, String)| format!("{name}://{}", if address == wrong { right } else { address });
    let entries: Vec<_> = known.map(entry).collect();
    let value = if entries.is_empty() { format!("PLAINTEXT://{right}") } else { entries.join(",") };
    Advice::restart(change, "advertised.listeners", shell_word(&value))
}
