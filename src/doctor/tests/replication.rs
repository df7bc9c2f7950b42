//! The causes of `under-replicated`, in their order.

use super::*;
use crate::doctor::chart::{Gap, Scope, Throttle};
use crate::metrics::figures::FetcherFigures;

#[test]
fn the_first_cause_that_holds_is_given() {
    let (mut leader, mut follower) = (healthy(1), healthy(2));
    let key = "follower.replication.throttled.rate".into();
    leader.gaps = vec![Gap {
        node: NodeId(2),
        is_down: true,
        partitions: 6,
        leaders: [(NodeId(1), 6)].into(),
        in_failed_folder: 1,
        throttle: Some(Throttle { key, node: NodeId(2), bytes_per_second: 1000, scope: Scope::Node }),
        ..Gap::default()
    }];
    let tcp = TcpFigures { sent_bytes: 60_000_000, rtt_us: 500, sending_us: 4_900_000, ..TcpFigures::default() };
    let link = Link { follower: Some(NodeId(2)), elapsed_ms: 5000, requests: 10, tcp };
    leader.clients.links = vec![(Client::new("ringway-peer-2", [10, 0, 0, 2].into()), link)];
    saturate_disk(&mut follower);
    follower.figures.shards.fill(shard(0.1));
    let stream =
        FetcherFigures { leader: NodeId(1), partitions: 6, is_failing: true, full_share: 1.0, ..Default::default() };
    follower.figures.replication.fetchers = vec![stream];

    type Cure = fn(&mut Chart, &mut Chart);
    let causes: [(&str, Cure); 10] = [
        ("It is down", |leader, _| leader.gaps[0].is_down = false),
        ("has failed", |leader, _| leader.gaps[0].in_failed_folder = 0),
        ("fetches from node 1 fail", |_, follower| follower.figures.replication.fetchers[0].is_failing = false),
        ("--entity-name 2 --delete-config follower.replication.throttled.rate", |leader, _| {
            leader.gaps[0].throttle = None
        }),
        ("The disk is the limit", |_, follower| follower.figures.folders[0].device = None),
        ("network is saturated", |leader, _| leader.clients.links[0].1.tcp.sending_us = 0),
        ("short of CPU", |_, follower| follower.figures.shards.fill(shard(0.6))),
        ("num.replica.fetchers=2", |_, follower| follower.figures.replication.fetchers[0].partitions = 1),
        ("replica.fetch.max.bytes=4194304", |_, follower| follower.figures.replication.fetchers[0].full_share = 0.0),
        ("Let it catch up", |leader, _| leader.gaps.clear()),
    ];
    for (words, cure) in causes {
        assert_finds(&[leader.clone(), follower.clone()], Id::UnderReplicated, &[words]);
        cure(&mut leader, &mut follower);
    }
    assert_eq!(findings(&[leader, follower]), []);
}

#[test]
fn a_stalled_follower_is_not_blamed_on_its_advertised_address() {
    let (node, address, cause) = (NodeId(2), "two:9092".into(), "it did not answer".into());
    let unreached = [Unreached { node, address, cause, is_silent: true, is_refusal: false, found_at: None }];
    let charts = [Chart { gaps: vec![Gap { node, partitions: 1, ..Gap::default() }], ..healthy(1) }];
    let found = diagnose(Case { bootstrap: "one:9092", command_config: None, charts: &charts, unreached: &unreached });
    assert_eq!(found.iter().map(|finding| finding.id).collect::<Vec<_>>(), [Id::UnderReplicated]);
}
