"""/metrics tells what really happened, and the HTTP listener withstands bad clients."""

import contextlib
import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from client import eventually, unique
from cluster import Cluster, free_port
from groups import Member, await_group, commit, find_coordinator, form, offset_entry
from harness import KIB, MIB, STORAGE_ERROR, Load, create_wide_topic, fetch_fields, is_served
from records import build_batch
from scraping import ANY_PORT, Scrape, get, http_port, until
from three_nodes import Trio

SETTINGS = {**ANY_PORT, "ringway.shards": 2, "offsets.topic.num.partitions": 1}
TOPICS = "kafka_server_brokertopicmetrics_"
REQUESTS = "kafka_network_requestmetrics_"
REPLICAS = "kafka_server_replicamanager_"
CONTROLLER = "kafka_controller_kafkacontroller_"
PURGATORY = "kafka_server_delayedoperationpurgatory_purgatorysize"
STAGES = ["requestqueue", "local", "remote", "responsequeue", "responsesend"]


@pytest.fixture
def broker(start):
    return start({**SETTINGS, "group.initial.rebalance.delay.ms": 0})


def spent_ms(scrape, request):
    """The time of each stage, which together must be the total."""
    spent = {stage: scrape(f"{REQUESTS}{stage}timems_sum", request=request) for stage in STAGES}
    total = scrape(f"{REQUESTS}totaltimems_sum", request=request)
    assert sum(spent.values()) == pytest.approx(total, rel=0.05)
    return spent


def test_bytes_messages_requests_and_errors_are_counted_exactly(broker):
    client = broker.connect()
    topic, batch = client.create_topic(partitions=2), build_batch([b"a", b"b", b"c"])
    for partition in [0, 1, 1]:
        assert client.produce(topic, batch, partition).error_code == 0
    assert client.produce(topic, batch[:-1] + b"?").error_code == 2
    assert len(client.fetch(topic, partition=1).records) == 2 * len(batch)
    assert client.fetch(topic, offset=99).error_code == 1
    client.call("Metadata", 12, topics=[{"name": "missing"}], allow_auto_topic_creation=False)

    scrape = until(broker, f"{REQUESTS}totaltimems_count", 4, request="Produce")
    expected = {
        "bytesin": 3 * len(batch),
        "messagesin": 9,
        "bytesout": 2 * len(batch),
        "totalproducerequests": 4,
        "failedproducerequests": 1,
        "totalfetchrequests": 2,
        "failedfetchrequests": 1,
    }
    assert {
        name: scrape(f"{TOPICS}{name}_total", topic=topic.name) for name in expected
    } == expected
    assert scrape(f"{REQUESTS}requests_total", request="Produce", version=11) == 4
    assert scrape(f"{REQUESTS}requests_total", request="FetchConsumer", version=12) == 2
    for request, error, count in [
        ("Produce", "NONE", 3),
        ("Produce", "CORRUPT_MESSAGE", 1),
        ("Fetch", "OFFSET_OUT_OF_RANGE", 1),
        ("Metadata", "UNKNOWN_TOPIC_OR_PARTITION", 1),
    ]:
        assert scrape(f"{REQUESTS}errors_total", request=request, error=error) == count
    assert scrape("kafka_log_log_size", topic=topic.name, partition=1) == 2 * len(batch)
    assert scrape("kafka_log_log_logendoffset", topic=topic.name, partition=1) == 6
    assert spent_ms(scrape, "Produce")["remote"] == 0
    assert scrape(f"{CONTROLLER}activecontrollercount") == 1
    assert scrape(f"{REPLICAS}leadercount") == scrape(f"{CONTROLLER}globalpartitioncount") == 2

    client.call("DeleteTopics", 5, topic_names=[topic.name], timeout_ms=30_000)
    scrape = Scrape(broker)
    assert scrape(f"{TOPICS}bytesin_total", topic=topic.name) is None
    assert {name: scrape(f"{TOPICS}{name}_total") for name in expected} == expected


def test_a_fetch_that_waits_is_in_the_purgatory_and_its_wait_is_remote_time(broker):
    client, waiter = broker.connect(), broker.connect()
    topic = client.create_topic()
    waiter.send("Fetch", 12, **fetch_fields(topic, [0], min_bytes=1, max_wait_ms=80_000))
    until(broker, PURGATORY, 1, delayedOperation="Fetch")
    time.sleep(0.2)
    client.produce(topic, build_batch([b"wake"]))
    waiter.receive()

    scrape = until(broker, f"{REQUESTS}totaltimems_count", 1, request="FetchConsumer")
    assert scrape(PURGATORY, delayedOperation="Fetch") == 0
    remote_ms = spent_ms(scrape, "FetchConsumer")["remote"]
    assert remote_ms >= 200
    median_ms = scrape(f"{REQUESTS}remotetimems", request="FetchConsumer", quantile="0.50")
    assert median_ms == pytest.approx(remote_ms, rel=0.07)


def test_a_reply_that_is_not_taken_is_in_the_response_queue_and_its_wait_is_send_time(broker):
    client, reader = broker.connect(), broker.connect_slow_reader()
    topic, batch = client.create_topic(), build_batch([bytes(900 * KIB)])
    for _ in range(20):
        client.produce(topic, batch)
    reader.send("Fetch", 12, **fetch_fields(topic, [0], 50 * MIB))
    until(broker, f"{TOPICS}bytesout_total", 20 * len(batch))
    until(broker, "kafka_network_requestchannel_responsequeuesize", 1)
    time.sleep(0.2)
    reader.close()

    scrape = until(broker, "kafka_network_requestchannel_responsequeuesize", 0)
    assert spent_ms(scrape, "FetchConsumer")["responsesend"] >= 200


def test_load_shows_as_busy_time_in_its_phases(broker):
    topic = broker.connect().create_topic(partitions=2)
    began, before = time.monotonic(), Scrape(broker)
    Load(broker, topic, partitions=2, producers=2, requests=200).join()
    after, elapsed_s = Scrape(broker), time.monotonic() - began

    def busy_s(**labels):
        name = "ringway_shard_busy_seconds_total"
        return sum(after.all(name, **labels)) - sum(before.all(name, **labels))

    assert all(busy_s(phase=phase) > 0 for phase in ["network", "check", "append", "write"])
    assert busy_s(phase="replicate") == 0
    assert all(0 < busy_s(shard=shard) <= elapsed_s for shard in [0, 1])
    for stem in [
        "server_kafkarequesthandlerpool_requesthandler",
        "network_socketserver_networkprocessor",
    ]:
        assert 0 <= after(f"kafka_{stem}avgidle_percent") < 1
        assert after(f"kafka_{stem}avgidlepercent") == after(f"kafka_{stem}avgidle_percent")


def test_forced_flushes_and_the_disk_are_measured(broker):
    client = broker.connect()
    forced, plain = client.create_topic(configs={"flush.messages": 1}), client.create_topic()
    for topic in [forced, forced, plain]:
        client.produce(topic, build_batch([b"a"]))

    scrape = Scrape(broker)
    assert scrape("kafka_log_logflushstats_logflushrateandtimems_count") == 2
    assert scrape("kafka_log_logflushstats_logflushrateandtimems", quantile="0.99") > 0
    assert scrape.all("ringway_forced_flushes_total") == [2]
    assert scrape("ringway_forced_flush_seconds_total", topic=forced.name) > 0
    assert scrape("ringway_log_dir_size_bytes", dir=broker.data) == 3 * len(build_batch([b"a"]))
    assert scrape("ringway_log_dir_free_bytes", dir=broker.data) > 0
    device = broker.data.stat().st_dev
    has_device = Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}/stat").exists()
    shares = scrape.all("ringway_disk_utilisation_ratio", dir=broker.data)
    assert [0 <= share <= 1 for share in shares] == [True] * has_device


def test_lag_follows_commits_and_a_groups_name_stays_inside_its_label(broker):
    client = broker.connect()
    topic = client.create_topic(partitions=2)
    client.produce(topic, build_batch([b"a"] * 10))
    group = await_group(client, 'a"} 1\nforged{b="\\é\x1b[2J')
    labels = {"consumergroup": group.replace("\x1b", r"\u{1b}"), "topic": topic.name}
    assert commit(client, group, offset_entry(topic, 3)) == 0
    assert commit(client, group, offset_entry(topic, 2**63 - 1, partition=1)) == 0

    scrape = Scrape(broker)
    assert [scrape("kafka_consumergroup_lag", partition=p, **labels) for p in [0, 1]] == [7, 0]
    assert scrape("kafka_consumergroup_lag_sum", **labels) == 7
    member = form(Member(broker.connect(), group))
    assert member.commit(topic, 10) == 0
    scrape = Scrape(broker)
    assert scrape("kafka_consumergroup_lag_sum", **labels) == 0
    assert scrape("kafka_consumergroup_members", consumergroup=labels["consumergroup"]) == 1


def test_a_group_with_a_huge_name_cannot_inflate_a_scrape(broker):
    client = broker.connect()
    topic, huge, usual = create_wide_topic(client, 200), "g" * 30_000, unique("group")
    await_group(client, huge)
    for partition in range(200):
        assert commit(client, huge, offset_entry(topic, 0, partition)) == 0
    assert commit(client, usual, offset_entry(topic, 0)) == 0

    scrape = Scrape(broker)
    assert scrape("ringway_groups_omitted") == 1
    assert scrape.all("kafka_consumergroup_lag") == [0]


def test_ten_thousand_partitions_are_scraped_while_clients_are_served(broker):
    client = broker.connect()
    topic = create_wide_topic(client, 10_000)
    with ThreadPoolExecutor(1) as pool:
        scraping = pool.submit(Scrape, broker)
        while not scraping.done():
            assert is_served(client)
            time.sleep(0.01)
    assert len(scraping.result().all("kafka_log_log_size", topic=topic.name)) == 10_000
    assert scraping.result()(f"{REPLICAS}partitioncount") == 10_000


def test_a_cluster_tells_of_a_lost_follower_and_of_lag_on_other_nodes():
    settings = {
        **SETTINGS,
        "replica.lag.time.max.ms": 300_000,
        "broker.session.timeout.ms": 300_000,
    }
    with Cluster("ringway", 3, settings) as cluster:
        trio = Trio(cluster)
        group = await_group(trio.at(cluster.nodes[0]), "readers")
        chief = cluster.nodes[find_coordinator(trio.at(cluster.nodes[0]), group).node_id - 1]
        leader, follower = sorted(set(cluster.nodes) - {chief}, key=lambda node: node.id)
        topic = trio.create([leader, follower], configs={"min.insync.replicas": 2})
        batch = build_batch([b"a"] * 5)
        assert trio.at(leader).produce(topic, batch).error_code == 0
        assert commit(trio.at(chief), group, offset_entry(topic, 1)) == 0

        scrapes = {node: Scrape(node) for node in cluster.nodes}
        assert sum(scrape(f"{CONTROLLER}activecontrollercount") for scrape in scrapes.values()) == 1
        assert (
            scrapes[chief]("kafka_consumergroup_lag_sum", consumergroup=group, topic=topic.name)
            == 4
        )
        assert scrapes[leader](f"{TOPICS}replicationbytesout_total") >= len(batch)
        assert scrapes[follower](f"{TOPICS}replicationbytesin_total") >= len(batch)
        assert scrapes[follower](f"{TOPICS}bytesin_total", topic=topic.name) == 0
        assert (
            scrapes[follower]("kafka_server_replicafetchermanager_maxlag", clientId="Replica") == 0
        )

        trio.pause(follower)
        with ThreadPoolExecutor(1) as pool:
            producing = pool.submit(trio.at(leader).produce, topic, batch)
            until(leader, "kafka_log_log_logendoffset", 10, topic=topic.name, partition=0)
            until(leader, PURGATORY, 1, delayedOperation="Produce")
            time.sleep(0.2)
            trio.resume(follower)
            assert producing.result().error_code == 0
        scrape = until(leader, f"{REQUESTS}totaltimems_count", 2, request="Produce")
        assert spent_ms(scrape, "Produce")["remote"] >= 200

        follower.kill()
        scrape = until(leader, f"{REPLICAS}underreplicatedpartitions", 1)
        assert scrape(f"{REPLICAS}underminisrpartitioncount") == 1
        assert scrape(f"{REPLICAS}isrshrinks_total") == 1
        follower.start()
        scrape = until(leader, f"{REPLICAS}underreplicatedpartitions", 0)
        assert scrape(f"{REPLICAS}isrexpands_total") == 1

        alone = trio.create([leader])
        leader.kill()
        offline = f"{CONTROLLER}offlinepartitionscount"
        eventually(lambda: Scrape(chief)(offline) + Scrape(follower)(offline) == 1)
        assert Scrape(chief).all("kafka_log_log_size", topic=alone.name) == []


def test_a_throttled_follower_shows_its_lag_and_its_election_counts_as_unclean():
    slow = {"follower.replication.throttled.rate": 1, "replica.fetch.max.bytes": KIB}
    with Cluster("ringway", 3, {**SETTINGS, **slow}) as cluster:
        trio, (leader, follower, third) = Trio(cluster), cluster.nodes
        configs = {
            "follower.replication.throttled.replicas": "*",
            "unclean.leader.election.enable": "true",
        }
        topic = trio.create([leader, follower], configs=configs)
        follower.kill()
        trio.settle(topic, isr=[leader])
        for _ in range(10):
            trio.write(leader, topic, bytes(100 * KIB))
        follower.start()

        def lag_and_end():
            scrape = Scrape(follower)
            lag = scrape("kafka_server_replicafetchermanager_maxlag", clientId="Replica")
            return lag and lag + scrape("kafka_log_log_logendoffset", topic=topic.name, partition=0)

        eventually(lambda: lag_and_end() == 10)
        unclean = "kafka_controller_controllerstats_uncleanleaderelections_total"
        assert sum(Scrape(node)(unclean) for node in cluster.nodes) == 0
        leader.kill()
        eventually(lambda: Scrape(follower)(unclean) + Scrape(third)(unclean) == 1)


def test_a_node_whose_only_folder_has_failed_is_unhealthy(start):
    broker = start(SETTINGS, {"fsize": MIB})
    client = broker.connect()
    topic, batch = client.create_topic(), build_batch([bytes(600 * KIB)])
    assert [client.produce(topic, batch).error_code for _ in range(2)] == [0, STORAGE_ERROR]
    for path in ["/health", "/ready"]:
        refusal = get(broker, path)
        assert (refusal.status, refusal.text) == (503, "every log folder is offline\n")
    scrape = Scrape(broker)
    assert scrape("kafka_log_logmanager_offlinelogdirectorycount") == 1
    assert scrape(f"{REPLICAS}offlinereplicacount") == 1


def test_a_node_that_waits_for_its_cluster_is_healthy_and_not_ready():
    with contextlib.closing(Cluster("ringway", 2, {**ANY_PORT, "ringway.shards": 1})) as cluster:
        first, second = cluster.nodes
        first.launch()
        assert get(first, "/health").status == 200
        refusal = get(first, "/ready")
        assert (refusal.status, refusal.text) == (503, "joining the cluster\n")
        assert Scrape(first)("kafka_server_kafkaserver_brokerstate") == 1

        controller = (
            f"process.roles=controller\nlisteners=CONTROLLER://127.0.0.1:{second.controller_port}\n"
        )
        second.config.write_text(second.config.read_text() + controller)
        second.launch()
        eventually(lambda: all(get(node, "/ready").status == 200 for node in cluster.nodes))
        assert Scrape(first)("kafka_server_kafkaserver_brokerstate") == 3
        brokers = f"{CONTROLLER}activebrokercount"
        eventually(lambda: sum(Scrape(node)(brokers) for node in cluster.nodes) == 1)


def test_a_node_is_not_ready_while_it_is_fenced():
    settings = {**ANY_PORT, "ringway.shards": 1, "broker.session.timeout.ms": 1000}
    with contextlib.closing(Cluster("ringway", 2, settings)) as cluster:
        first, second = cluster.nodes
        voters = f"controller.quorum.voters=1@127.0.0.1:{first.controller_port}\n"
        broker_only = f"process.roles=broker\nlisteners=PLAINTEXT://{second.address}\n"
        for node, lines in [(first, voters), (second, voters + broker_only)]:
            node.config.write_text(node.config.read_text() + lines)
            node.launch()
        eventually(lambda: get(second, "/ready").status == 200)
        second.pause()
        until(first, f"{CONTROLLER}fencedbrokercount", 1)
        # The news waits in its socket, and with the controller paused, nobody can lift the fence.
        first.pause()
        second.resume()
        eventually(lambda: get(second, "/ready").text == "fenced by the controller\n")
        assert get(second, "/health").status == 200
        first.resume()
        eventually(lambda: get(second, "/ready").status == 200)


def test_a_port_that_was_asked_for_must_be_free_and_the_default_need_not_be(prepare, start):
    port = free_port()
    broker = prepare({"ringway.http.listener": f"127.0.0.1:{port}"})
    with socket.create_server(("127.0.0.1", port)):
        refusal = broker.refusal()
    assert "in use" in refusal and "ringway.http.listener" in refusal
    assert not broker.data.exists()

    # Some other program may have the default port, and give it up at any time.
    both = [start(), start()]
    assert all("127.0.0.1:9644" in node.output() and node.complaints() == [] for node in both)
    assert any("metrics are off" in node.output() for node in both)
    assert "metrics" not in start({"ringway.http.listener": ""}).output()


def test_bad_requests_get_their_status_and_silent_clients_lock_nobody_out(start):
    broker = start(SETTINGS, {"data": 4096 * MIB})

    def connect():
        return socket.create_connection(("127.0.0.1", http_port(broker)), timeout=60)

    for request, status in [
        (b"GET /../etc/passwd HTTP/1.1\r\n\r\n", 404),
        (b"POST /metrics HTTP/1.1\r\nContent-Length: 99999999999\r\n\r\n", 405),
        (b"GET /" + b"a" * 100 * KIB, 431),
        (b"\x16\x03\x01\x02\x00\x01", 400),
    ]:
        with connect() as client:
            client.sendall(request)
            assert client.makefile("rb").read().startswith(b"HTTP/1.1 %d " % status)
    head = get(broker, "/health?verbose", "HEAD")
    assert (head.status, head.text, head.getheader("Content-Length")) == (200, "", "8")

    with contextlib.ExitStack() as stack:
        silent = [stack.enter_context(connect()) for _ in range(30)]
        assert get(broker, "/ready").status == 200
        assert b"200" not in silent[0].recv(100)
        assert silent[-1].recv(100).startswith(b"HTTP/1.1 408 ")
    assert is_served(broker.connect()) and broker.complaints() == []
