//! From what shards observe to findings about clients.

use std::net::IpAddr;

use super::*;
use crate::group::{Eviction, Lapse};
use crate::types::Now;

const HOST: IpAddr = IpAddr::V4(std::net::Ipv4Addr::new(10, 0, 0, 7));

fn at(ms: u64) -> Now {
    Now { monotonic_ms: 100_000 + ms, wall_ms: NOW_MS - 5000 + ms as i64 }
}

fn observed(observe: impl FnOnce(&mut Observer, &Client)) -> Chart {
    let mut observer = Observer::default();
    observe(&mut observer, &Client::new("shop", HOST));
    Chart { clients: observer.observations(at(5000)).into_clients(|_| false), ..healthy(1) }
}

fn spell(client: &Client) -> Spell<'_> {
    Spell { client, port: 1, requests: 1, batches: Batches::default(), has_arrived: true, link: None }
}

#[test]
fn small_batches_count_only_if_they_cost_cpu() {
    let sending = |count, records| {
        let batches = Batches { count, records: count * records, size_bytes: count * 200 };
        observed(|observer, client| observer.on_spell(at(0).monotonic_ms, &Spell { batches, ..spell(client) }))
    };
    assert_finds(&[sending(100_000, 1)], Id::SmallBatches, &["\"shop\" at 10.0.0.7", "20000 batches/s", "linger.ms"]);
    assert_healthy(&sending(1000, 1));
    assert_healthy(&sending(100_000, 50));
    let mut cheap = sending(100_000, 1);
    cheap.figures.shards.fill(shard(0.98));
    assert_healthy(&cheap);
}

#[test]
fn a_topic_is_missing_only_for_a_client_that_keeps_asking() {
    let asking = |topic, times| {
        observed(|observer, client| {
            (0..times).for_each(|time| observer.on_missing_topic(at(time * 500), client, topic))
        })
    };
    assert_healthy(&asking("orders", 2));
    assert_finds(&[asking("orders", 5)], Id::MissingTopic, &["5 times in 2 s", "--create --topic orders"]);
    let burst = observed(|observer, client| (0..10).for_each(|_| observer.on_missing_topic(at(0), client, "orders")));
    assert_finds(&[burst], Id::MissingTopic, &["10 times"]);
    assert_finds(&[asking("$(x)", 5)], Id::MissingTopic, &["no topic can have that name", "--list"]);
}

#[test]
fn the_closest_name_is_offered() {
    let closest = |name| {
        let mut likeness = Likeness::new(name);
        ["orders", "orders-v2", "user.events", "payments"].into_iter().for_each(|topic| likeness.consider(topic));
        likeness.best()
    };
    let expected = [Some("orders"), Some("user.events"), Some("orders-v2"), None];
    assert_eq!(
        ["odrers", "User_Events ", "orders-v3", "audit"].map(closest),
        expected.map(|one| one.map(String::from))
    );
}

#[test]
fn a_client_is_lost_only_if_its_host_reaches_no_node() {
    let mut chart = observed(|observer, client| {
        (0..5).for_each(|time| observer.on_directions(at(time * 500), client.clone(), "OUTSIDE"))
    });
    let words = ["own machine", "advertised.listeners=INSIDE://node:9093,OUTSIDE://HOST:PORT"];
    assert_finds(&[chart.clone()], Id::UnreachableAdvertisedListener, &words);

    chart.figures.cluster.active_brokers.push(NodeId(2));
    assert_healthy(&chart);
    let mut other = observed(|observer, client| observer.on_spell(at(0).monotonic_ms, &spell(client)));
    other.figures.node = NodeId(2);
    assert_eq!(findings(&[chart, other]), []);
}

#[test]
fn a_buffer_is_blamed_only_if_it_holds_back_a_long_path_and_cannot_grow() {
    let full = TcpFigures {
        sent_bytes: 300_000_000,
        rtt_us: 50_000,
        send_buffer_full_us: 4_000_000,
        send_buffer_bytes: 4 << 20,
        ..TcpFigures::default()
    };
    let with = |tcp| {
        let link = Link { elapsed_ms: 5000, tcp, ..Link::default() };
        observed(|observer, client| observer.on_spell(at(0).monotonic_ms, &Spell { link: Some(link), ..spell(client) }))
    };
    assert_finds(&[with(full)], Id::SocketBuffer, &["60.0 MB/s", "50 ms", "net.ipv4.tcp_wmem='4096 16384 16777216'"]);
    assert_healthy(&with(TcpFigures { rtt_us: 50, ..full }));
    assert_healthy(&with(TcpFigures { send_buffer_bytes: 1 << 20, ..full }));

    let far = TcpFigures { send_buffer_full_us: 0, far_window_full_us: 4_000_000, far_window_bytes: 3 << 20, ..full };
    assert_finds(&[with(far)], Id::SocketBuffer, &["\nreceive.buffer.bytes=-1"]);
    let slow_reader = TcpFigures { sent_bytes: 1_000_000, ..far };
    assert_healthy(&with(slow_reader));
}

#[test]
fn a_member_that_leaves_was_evicted_only_if_it_says_so_or_keeps_its_connection() {
    let leaving = |lapse, afterwards: fn(&mut Observer)| {
        observed(|observer, _| {
            let [group, member, client_id, host] = ["billing", "m-1", "shop", "10.0.0.7"].map(String::from);
            observer.on_leave((HOST, 1).into(), &group, &member);
            afterwards(observer);
            let wall_ms = at(0).wall_ms;
            observer.on_eviction(Eviction {
                group,
                member,
                client_id,
                host,
                wall_ms,
                lapse,
                poll_interval_ms: 300_000,
            });
        })
    };
    fn close_after(observer: &mut Observer, ms: u64) {
        observer.on_hang_up((HOST, 1).into(), at(ms).wall_ms);
    }
    fn rejoin(observer: &mut Observer) {
        observer.on_join((HOST, 1).into(), "billing");
    }
    assert_healthy(&leaving(Lapse::Unexplained, |observer| close_after(observer, 50)));
    assert_healthy(&leaving(Lapse::Unexplained, |successor_on_the_same_port| {
        close_after(successor_on_the_same_port, 50);
        rejoin(successor_on_the_same_port);
    }));
    for chart in [
        leaving(Lapse::Unexplained, |_| {}),
        leaving(Lapse::Unexplained, |observer| close_after(observer, 3000)),
        leaving(Lapse::Unexplained, |observer| {
            rejoin(observer);
            close_after(observer, 50);
        }),
        leaving(Lapse::Resigned, |observer| close_after(observer, 50)),
    ] {
        assert_finds(&[chart], Id::ConsumerEvicted, &["m-1", "5 s ago", "max.poll.interval.ms=600000"]);
    }
}
