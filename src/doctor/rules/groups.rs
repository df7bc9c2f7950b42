//! `consumer-evicted` and `idle-consumers`.

use super::Case;
use crate::doctor::chart::Chart;
use crate::doctor::finding::{Advice, Finding, Id, Severity};
use crate::doctor::words::{count, moment, shell_word, time};
use crate::group::{Eviction, Lapse};

/// The clients' defaults. Advice never goes below them.
const SESSION_TIMEOUT_MS: i64 = 45_000;
const POLL_INTERVAL_MS: i64 = 300_000;

/// One finding for each group and setting, with the newest eviction as the evidence.
pub fn evictions(case: Case<'_>, chart: &Chart) -> Vec<Finding> {
    let is_silence = |eviction: &Eviction| matches!(eviction.lapse, Lapse::Silence { .. });
    let mut kinds: Vec<(&Eviction, usize)> = Vec::new();
    for eviction in &chart.clients.evictions {
        let is_alike = |newest: &Eviction| newest.group == eviction.group && is_silence(newest) == is_silence(eviction);
        match kinds.iter_mut().find(|(newest, _)| is_alike(newest)) {
            Some((_, earlier)) => *earlier += 1,
            None => kinds.push((eviction, 0)),
        }
    }
    let finding = |(eviction, earlier): (&Eviction, usize)| {
        let Eviction { group, member, client_id, host, wall_ms, .. } = eviction;
        let (what, advice) = explain(eviction);
        let when = moment(*wall_ms, chart.figures.wall_ms);
        let mut evidence =
            format!("Group {group:?} lost member {member:?} (client {client_id:?} at {host}) at {when}: {what}");
        if earlier > 0 {
            let (doctor, group) = (case.command("ringway doctor"), shell_word(group));
            evidence += &format!(
                " It lost {} in the same way before; `{doctor} --group {group}` has its history.",
                count(earlier, "member")
            );
        }
        Finding::new(Id::ConsumerEvicted, Severity::Warning, Some(chart.figures.node), &evidence, advice)
    };
    kinds.into_iter().map(finding).collect()
}

fn explain(eviction: &Eviction) -> (String, Advice) {
    let limit = format!("max.poll.interval.ms, which is {}", time(eviction.poll_interval_ms.into()));
    let what = match eviction.lapse {
        Lapse::Silence { timeout_ms, silent_ms, is_brokers_setting } => {
            let key = if is_brokers_setting { "group.consumer.session.timeout.ms" } else { "session.timeout.ms" };
            let (silence, timeout) = (time(silent_ms as f64), time(timeout_ms.into()));
            let what = format!(
                "it sent no heartbeat for {silence}, and {key} is {timeout}. Its process died or paused, or lost the \
                 network."
            );
            let wanted_ms = (2 * i64::from(timeout_ms)).max(SESSION_TIMEOUT_MS);
            let change = "Unless the consumer was killed, allow it longer pauses.";
            return match is_brokers_setting {
                true => (
                    format!("{what} librdkafka also falls silent when it is not polled within {limit}."),
                    Advice::restart(change, key, wanted_ms),
                ),
                false => (what, Advice::new(change, format!("{key}={wanted_ms}"))),
            };
        }
        Lapse::Overdue => format!("it did not take part in a rebalance within {limit}."),
        Lapse::Resigned => format!("it left, saying that it had not been polled within {limit}."),
        Lapse::Unexplained => format!(
            "it left without a reason, and did not hang up as a consumer that closes does. Clients do that when they \
             are not polled within {limit}."
        ),
    };
    let wanted_ms = (2 * i64::from(eviction.poll_interval_ms)).max(POLL_INTERVAL_MS);
    let change = "Its application takes too long between two calls of poll(). Allow it more time.";
    (what, Advice::new(change, format!("max.poll.interval.ms={wanted_ms}")))
}

pub fn slow_heartbeats(chart: &Chart) -> impl Iterator<Item = Finding> {
    chart.groups.iter().filter_map(|signs| {
        let slow = signs.slow_heart.as_ref()?;
        let evidence = format!(
            "In group {:?}, member {:?} (client {:?} at {}) sends a heartbeat every {}, and session.timeout.ms is {}. \
             One lost heartbeat will evict it.",
            signs.group,
            slow.member,
            slow.client_id,
            slow.host,
            time(slow.interval_ms as f64),
            time(slow.timeout_ms.into())
        );
        let change = "Have it send at least three heartbeats in a session.";
        let advice = Advice::new(change, format!("heartbeat.interval.ms={}", (slow.timeout_ms / 3).min(3000)));
        Some(Finding::new(Id::ConsumerEvicted, Severity::Warning, Some(chart.figures.node), &evidence, advice))
    })
}

pub fn idle_members(case: Case<'_>, chart: &Chart) -> impl Iterator<Item = Finding> {
    chart.groups.iter().filter_map(move |signs| {
        let idle = signs.idle.as_ref()?;
        let (topic, width) = &idle.widest;
        let among = if idle.partitions > *width {
            format!(", of which {topic} has most, {width}")
        } else {
            format!(" of {topic}")
        };
        let evidence = format!(
            "Group {:?} has {} for {}{among}. That leaves {} with nothing to read.",
            signs.group,
            count(idle.members, "member"),
            count(idle.partitions, "partition"),
            idle.idle
        );
        let change = format!(
            "Unless they are meant as spares, give {topic} a partition for each member. That moves keys to other \
             partitions."
        );
        let advice = Advice::new(change, case.add_partitions(topic, idle.members));
        Some(Finding::new(Id::IdleConsumers, Severity::Notice, Some(chart.figures.node), &evidence, advice))
    })
}
