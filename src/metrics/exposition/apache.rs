//! Apache Kafka's metrics, under the names that the JMX exporter's example rules give them.

use std::fmt::Display;

use kafka_protocol::ResponseError;

use crate::metrics::figures::{
    ClusterFigures, NodeFigures, PartitionFigures, QUANTILES, RequestFigures, ShardFigures, Timing, Traffic,
};
use crate::metrics::logins::{self, Event};
use crate::metrics::text::Text;

/// The end of a name, its help, and where its value is.
type Row<T, V> = (&'static str, &'static str, fn(&T) -> V);

/// Only the active controller gives more than zero, so that a sum over the nodes is the cluster's figure.
pub(super) fn controller(text: &mut Text, cluster: &ClusterFigures) {
    let gauges = [
        ("activecontrollercount", "1 on the active controller.", 1),
        ("activebrokercount", "Brokers that serve.", cluster.active_brokers.len()),
        ("fencedbrokercount", "Brokers that are starting, stopped or out of touch.", cluster.fenced_brokers.len()),
        ("globaltopiccount", "Topics in the cluster.", cluster.topics),
        ("globalpartitioncount", "Partitions in the cluster.", cluster.partitions),
        ("offlinepartitionscount", "Partitions without a leader.", cluster.offline_partitions),
        (
            "preferredreplicaimbalancecount",
            "Partitions that their first replica does not lead.",
            cluster.imbalanced_partitions,
        ),
    ];
    for (name, help, count) in gauges {
        let count = if cluster.is_active_controller { count } else { 0 };
        text.gauge(&format!("kafka_controller_kafkacontroller_{name}"), help).value(count);
    }
    let help = "Leaders that this controller elected though they may lack committed records.";
    text.counter("kafka_controller_controllerstats_uncleanleaderelections_total", help)
        .value(cluster.unclean_elections);
}

pub(super) fn logins(text: &mut Text) {
    let counters = [
        (Event::Authenticated, "successful_authentication_total", "SASL logins."),
        (Event::Refused, "failed_authentication_total", "SASL logins that failed."),
        (Event::Reauthenticated, "successful_reauthentication_total", "Renewals of a SASL session."),
        (Event::RefusedAgain, "failed_reauthentication_total", "Renewals of a SASL session that failed."),
        (Event::Expired, "expired_connections_killed_count", "Connections closed because their session had run out."),
    ];
    let by_listener = logins::by_listener();
    for (event, name, help) in counters {
        let name = format!("kafka_server_socket_server_metrics_{name}");
        let mut family = text.counter(&name, help);
        by_listener
            .iter()
            .for_each(|(listener, counts)| family.sample(&[("listener", listener)], counts[event as usize]));
    }
}

pub(super) fn broker(text: &mut Text, node: &NodeFigures) {
    pipeline(text, node);
    requests(text, node);
    topics(text, node);
    replication(text, node);
    logs(text, node);
}

fn pipeline(text: &mut Text, node: &NodeFigures) {
    // Which spelling a dashboard has depends on the order of its exporter's rules.
    for stem in ["kafka_server_kafkarequesthandlerpool_requesthandler", "kafka_network_socketserver_networkprocessor"] {
        for ending in ["avgidle_percent", "avgidlepercent"] {
            let help = "The share of time in which the shards had nothing to do, from 0 to 1.";
            text.gauge(&format!("{stem}{ending}"), help).value(node.idle_share());
        }
    }
    let sum = |count: fn(&ShardFigures) -> usize| node.shards.iter().map(count).sum::<usize>();
    text.gauge("kafka_network_requestchannel_requestqueuesize", "Messages that wait in the lanes between shards.")
        .value(sum(|shard| shard.request_queue));
    text.gauge("kafka_network_requestchannel_responsequeuesize", "Replies that are not yet with the kernel.")
        .value(sum(|shard| shard.response_queue));

    let in_flight = |name| node.request(name).map_or(0, |request| request.in_flight);
    let purgatories = [
        ("Produce", sum(|shard| shard.produce_purgatory)),
        ("Fetch", sum(|shard| shard.fetch_purgatory)),
        ("Rebalance", in_flight("JoinGroup") + in_flight("SyncGroup")),
        ("DeleteRecords", in_flight("DeleteRecords")),
    ];
    for name in ["purgatorysize", "numdelayedoperations"] {
        let name = format!("kafka_server_delayedoperationpurgatory_{name}");
        let mut family = text.gauge(&name, "Requests that are parked.");
        purgatories.iter().for_each(|(kind, size)| family.sample(&[("delayedOperation", kind)], size));
    }
}

fn requests(text: &mut Text, node: &NodeFigures) {
    let mut family = text.counter("kafka_network_requestmetrics_requests_total", "Requests received.");
    for request in &node.requests {
        for (version, count) in &request.versions {
            family.sample(&[("request", &request.name), ("version", version)], count);
        }
    }
    let mut family = text.counter("kafka_network_requestmetrics_errors_total", "Error codes in replies.");
    // As on Apache, a fetch's errors count once.
    for request in node.requests.iter().filter(|request| !matches!(&*request.name, "FetchConsumer" | "FetchFollower")) {
        for (code, count) in &request.errors {
            family.sample(&[("request", &request.name), ("error", &error_name(*code))], count);
        }
    }
    let stages: [Row<RequestFigures, Timing>; 6] = [
        ("requestqueue", "Milliseconds from being read until being handled.", |request| request.queue),
        ("local", "Milliseconds of handling on this node.", |request| request.local),
        ("remote", "Milliseconds of waiting for replicas, records or a coordinator.", |request| request.remote),
        ("responsequeue", "Milliseconds for which an answer waited for its turn.", |request| request.response_queue),
        ("responsesend", "Milliseconds until the kernel had taken a reply.", |request| request.send),
        ("total", "Milliseconds from being read until the reply was sent.", |request| request.total),
    ];
    for (stage, help, timing) in stages {
        let timings: Vec<_> = node.requests.iter().map(|request| (Some(&*request.name), timing(request))).collect();
        summary(text, &format!("kafka_network_requestmetrics_{stage}timems"), help, &timings);
    }
}

/// The exporter gives quantiles and counts as families of their own. It has no sums, which make a mean possible.
fn summary(text: &mut Text, name: &str, help: &str, timings: &[(Option<&str>, Timing)]) {
    fn labels<'a>(request: &'a Option<&str>) -> Vec<(&'static str, &'a dyn Display)> {
        request.iter().map(|name| ("request", name as &dyn Display)).collect()
    }
    let milliseconds = |time_us: u64| time_us as f64 / 1e3;
    let mut family = text.gauge(name, help);
    for (request, timing) in timings {
        for ((_, quantile), time_us) in QUANTILES.iter().zip(timing.quantiles_us) {
            family.sample(&[&labels(request)[..], &[("quantile", quantile)]].concat(), milliseconds(time_us));
        }
    }
    let [count, sum] = ["count", "sum"].map(|ending| format!("{name}_{ending}"));
    let mut family = text.counter(&count, "How many there were.");
    timings.iter().for_each(|(request, timing)| family.sample(&labels(request), timing.count));
    let mut family = text.counter(&sum, "Their milliseconds together.");
    timings.iter().for_each(|(request, timing)| family.sample(&labels(request), milliseconds(timing.sum_us)));
}

/// As Apache spells it, such as `NOT_LEADER_OR_FOLLOWER`.
fn error_name(code: i16) -> String {
    let words = match ResponseError::try_from_code(code) {
        None => return "NONE".into(),
        Some(ResponseError::Unknown(_)) => return format!("ERROR_{code}"),
        Some(error) => format!("{error:?}"),
    };
    let mut name = String::new();
    for letter in words.chars() {
        name.extend((letter.is_ascii_uppercase() && !name.is_empty()).then_some('_'));
        name.push(letter.to_ascii_uppercase());
    }
    name
}

fn topics(text: &mut Text, node: &NodeFigures) {
    let counters: [Row<Traffic, u64>; 9] = [
        ("bytesin", "Bytes appended as leader.", |traffic| traffic.bytes_in),
        ("messagesin", "Records appended as leader.", |traffic| traffic.messages_in),
        ("bytesout", "Bytes of records sent to consumers.", |traffic| traffic.bytes_out),
        ("totalproducerequests", "Partitions in produces.", |traffic| traffic.produces),
        ("failedproducerequests", "Partitions in produces that got an error.", |traffic| traffic.failed_produces),
        ("totalfetchrequests", "Partitions in replies to fetches.", |traffic| traffic.fetches),
        ("failedfetchrequests", "Partitions in fetches that got an error.", |traffic| traffic.failed_fetches),
        ("replicationbytesin", "Bytes copied from leaders.", |traffic| traffic.replication_bytes_in),
        ("replicationbytesout", "Bytes of records sent to followers.", |traffic| traffic.replication_bytes_out),
    ];
    for (ending, help, count) in counters {
        let name = format!("kafka_server_brokertopicmetrics_{ending}_total");
        let mut family = text.counter(&name, help);
        family.value(count(&node.traffic));
        // Apache has replication only in total, and dashboards sum it without a filter.
        if !ending.starts_with("replication") {
            let held = node.topics.iter().filter(|it| !it.partitions.is_empty() || it.traffic != Traffic::default());
            held.for_each(|topic| family.sample(&[("topic", &topic.name)], count(&topic.traffic)));
        }
    }
}

fn replication(text: &mut Text, node: &NodeFigures) {
    let replicas = &node.replication;
    let gauges = [
        ("partitioncount", "Replicas on this node.", replicas.partitions),
        ("leadercount", "Partitions that this node leads.", replicas.leaders),
        ("underreplicatedpartitions", "Led partitions with a replica out of sync.", replicas.under_replicated),
        ("underminisrpartitioncount", "Led partitions below min.insync.replicas.", replicas.under_min_isr),
        ("atminisrpartitioncount", "Led partitions at exactly min.insync.replicas.", replicas.at_min_isr),
        ("reassigningpartitions", "Led partitions that are being moved.", replicas.reassigning),
        ("offlinereplicacount", "Replicas whose log folder has failed.", replicas.offline_replicas),
    ];
    for (name, help, count) in gauges {
        text.gauge(&format!("kafka_server_replicamanager_{name}"), help).value(count);
    }
    text.counter("kafka_server_replicamanager_isrshrinks_total", "Times that a led partition's ISR lost a replica.")
        .value(replicas.isr_shrinks);
    text.counter("kafka_server_replicamanager_isrexpands_total", "Times that a led partition's ISR gained a replica.")
        .value(replicas.isr_expands);
    text.gauge("kafka_server_replicafetchermanager_maxlag", "The most records by which a follower here is behind.")
        .sample(&[("clientId", &"Replica")], replicas.max_lag);

    let mut family = text.gauge("kafka_server_fetcherlagmetrics_consumerlag", "Records by which a follower is behind.");
    for topic in &node.topics {
        for partition in topic.partitions.iter().filter(|partition| !partition.is_leader) {
            let Some(leader) = partition.leader else { continue };
            let fetcher = format_args!("ReplicaFetcherThread-{}-{leader}", partition.shard);
            family.sample(
                &[("clientId", &fetcher), ("topic", &topic.name), ("partition", &partition.index)],
                partition.lag,
            );
        }
    }
    // As on Apache, only its leader speaks for a partition.
    let gauges: [Row<PartitionFigures, i64>; 5] = [
        ("underreplicated", "1 if a replica is out of sync.", |it| (it.is_leader && it.is_under_replicated).into()),
        ("underminisr", "1 below min.insync.replicas.", |it| (it.is_leader && it.in_sync < it.in_sync_min).into()),
        ("atminisr", "1 at exactly min.insync.replicas.", |it| (it.is_leader && it.in_sync == it.in_sync_min).into()),
        ("replicascount", "Its replicas.", |it| if it.is_leader { it.replicas as i64 } else { 0 }),
        (
            "insyncreplicascount",
            "Its replicas that are in sync.",
            |it| if it.is_leader { it.in_sync as i64 } else { 0 },
        ),
    ];
    by_partition(text, node, "kafka_cluster_partition", &gauges);
}

fn logs(text: &mut Text, node: &NodeFigures) {
    let help = "Milliseconds that a sync of a segment took.";
    summary(text, "kafka_log_logflushstats_logflushrateandtimems", help, &[(None, node.flush)]);
    text.gauge("kafka_log_logmanager_offlinelogdirectorycount", "Log folders that have failed.")
        .value(node.folders.iter().filter(|folder| folder.is_offline).count());
    let gauges: [Row<PartitionFigures, i64>; 3] = [
        ("size", "Bytes in a replica's segments.", |partition| partition.size_bytes as i64),
        ("logstartoffset", "A replica's first offset.", |partition| partition.start_offset),
        ("logendoffset", "The offset after a replica's last record.", |partition| partition.end_offset),
    ];
    by_partition(text, node, "kafka_log_log", &gauges);
}

fn by_partition(text: &mut Text, node: &NodeFigures, stem: &str, gauges: &[Row<PartitionFigures, i64>]) {
    for (ending, help, value) in gauges {
        let name = format!("{stem}_{ending}");
        let mut family = text.gauge(&name, help);
        for topic in &node.topics {
            for partition in &topic.partitions {
                family.sample(&[("topic", &topic.name), ("partition", &partition.index)], value(partition));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn errors_have_apaches_names() {
        let names = ["UNKNOWN_SERVER_ERROR", "NONE", "NOT_LEADER_OR_FOLLOWER", "KAFKA_STORAGE_ERROR", "ERROR_999"];
        assert_eq!([-1, 0, 6, 56, 999].map(error_name), names);
    }
}
