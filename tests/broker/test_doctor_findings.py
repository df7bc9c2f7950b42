"""Provokes each finding on a running broker, follows its advice, and sees it go.

The scenarios mostly wait for the broker's windows of a few seconds, so several run at once.
Those in which the kernel holds a broker back are in `shortages`.
"""

import functools
import json
import os
import threading
import time
from concurrent.futures import Future

import confluent_kafka
import pytest

import shortages  # noqa: F401 (it adds its scenarios)
from client import eventually
from clinic import (
    SCENARIOS,
    Clinic,
    command_of,
    far_broker,
    far_trio,
    findings,
    produce,
    restart_as_advised,
    run_advice,
    run_doctor,
    scenario,
    sees,
    sees_go,
    settings_of,
)
from cluster import Cluster, free_port
from delay_line import FAR
from groups import (
    Consumer,
    Member,
    assignment,
    converge,
    form,
    join_all,
    new_group,
    partitions_of,
    protocols,
    subscription,
)
from harness import KIB, create_wide_topic, fetch_fields, produce_fields
from records import build_batch

AT_ONCE = 7
GROUPS = {
    "offsets.topic.replication.factor": 1,
    "offsets.topic.num.partitions": 2,
    "group.initial.rebalance.delay.ms": 0,
    "group.min.session.timeout.ms": 100,
}


def saturate(clinic, client, topic):
    """Keeps a third of a second of work queued, in batches that are small but long to check."""
    batch, times_s = build_batch([bytes(2000)] * 200, codec="gzip"), []
    for _ in range(5):
        began = time.monotonic()
        assert client.produce(topic, batch).error_code == 0
        times_s.append(time.monotonic() - began)
    return produce(clinic, client, topic, batch, times=max(2, int(0.3 / min(times_s))))


@scenario
def under_replicated_names_one_cause_after_another(clinic):
    trio = far_trio(clinic, 40, {"replica.fetch.max.bytes": 1024})
    leader, _, follower = trio.ranked()
    topic = trio.create(*[[leader, follower]] * 2, configs={"min.insync.replicas": 2})
    assert findings(leader.address) == []

    follower.kill()
    finding = sees(leader.address, "under-replicated", "It is down", f"{topic.name}-1")
    assert (finding["node"], finding["severity"]) == (follower.id, "critical")
    # The follower gets one batch of each partition in a round trip, so this outruns it.
    client, batch = clinic.connect(leader.address), build_batch([bytes(KIB)])
    produce(clinic, client, topic, batch, (0, 1), acks=1, times=20, pause_s=0.1)
    time.sleep(0.5)
    follower.start()
    run_advice(sees(leader.address, "under-replicated", "--add-config num.replica.fetchers=2"))
    key = "replica.fetch.max.bytes"
    value = settings_of(sees(leader.address, "under-replicated", f"--set {key}="))[key]
    follower.kill()
    with follower.config.open("a") as config:
        config.write(f"{key}={value}\n")
    follower.start()
    sees_go(leader.address, "under-replicated")


@scenario
def small_batches_names_the_client(clinic):
    # The finding takes real CPU, of which a busy machine gives each thread little. So three shards
    # get work, and with acks=0 a socket's worth stays queued while this process waits for its turn.
    broker = clinic.start({"ringway.shards": 3})
    topic, stops = broker.connect().create_topic(3), []
    for partition in range(3):
        client = clinic.connect(broker.address, "one-by-one")
        fields = produce_fields(topic, [(partition, build_batch([b"x"]))]) | {"acks": 0}
        frames = client.frame("Produce", 9, **fields) * 10_000
        stops.append(clinic.repeat(functools.partial(client.socket.sendall, frames)))
    finding = sees(broker.address, "small-batches", '"one-by-one" at 127.0.0.1', "1.0 records")
    assert set(settings_of(finding)) == {"linger.ms", "batch.size"}
    for stop in stops:
        stop()
    produce(clinic, client, topic, build_batch([b"x"] * 500), pause_s=0.05)
    sees_go(broker.address, "small-batches")


@scenario
def socket_buffer_in_both_directions(clinic):
    keys = ["socket.send.buffer.bytes", "socket.receive.buffer.bytes"]
    broker = far_broker(clinic, dict.fromkeys(keys, 32 * KIB))
    topic, batch = broker.connect().create_topic(), build_batch([bytes(300 * KIB)])
    assert broker.connect().produce(topic, batch).error_code == 0

    def load():
        far = f"{FAR}:{broker.port}"
        produce(clinic, clinic.connect(far, "far-producer"), topic, batch)
        fields = fetch_fields(topic, [0], 300 * KIB)
        clinic.replay(clinic.connect(far, "far-consumer"), "Fetch", 12, **fields)

    load()
    advised = settings_of(sees(broker.address, "socket-buffer", "far-consumer", keys[0]))
    advised |= settings_of(sees(broker.address, "socket-buffer", "far-producer", keys[1]))
    assert advised == dict.fromkeys(keys, "-1")
    broker.kill()
    client = broker.restart(advised)
    end = client.list_offset(topic, -1).offset
    load()
    time.sleep(3)
    eventually(lambda: client.list_offset(topic, -1).offset > end + 20)
    sees_go(broker.address, "socket-buffer")


@scenario
def hot_shard_names_the_partition(clinic):
    broker = clinic.start()
    topic = broker.connect().create_topic()
    stop = saturate(clinic, broker.connect(), topic)
    finding = sees(broker.address, "hot-shard", f"{topic.name}-0", "check phase")
    run_advice(finding)
    stop()
    for index in (0, 1):
        produce(clinic, broker.connect(), topic, build_batch([b"x"]), [index], pause_s=0.05)
    sees_go(broker.address, "hot-shard")


@scenario
def cpu_saturated_names_the_phase(clinic):
    broker = clinic.start({"ringway.shards": 1})
    topic = broker.connect().create_topic()
    stop = saturate(clinic, broker.connect(), topic)
    finding = sees(broker.address, "cpu-saturated", "check phase")
    assert "ringway.shards" in command_of(finding) or len(os.sched_getaffinity(0)) == 1
    stop()
    sees_go(broker.address, "cpu-saturated")


@scenario
def a_comfortable_broker_has_no_findings(clinic):
    broker = clinic.start(GROUPS)
    result = run_doctor(broker.address)
    assert (result.returncode, result.stdout[:30]) == (0, "Healthy: no findings on 1 node")
    topic, quiet = broker.connect().create_topic(2), broker.connect().create_topic()
    producer = confluent_kafka.Producer({"bootstrap.servers": broker.address})
    consumer = confluent_kafka.Consumer({"bootstrap.servers": broker.address, "group.id": "calm"})
    clinic.callback(consumer.close)
    consumer.subscribe([topic.name])
    for _ in range(100):
        parked = fetch_fields(quiet, [0], min_bytes=1, max_wait_ms=60_000)
        broker.connect().send("Fetch", 12, **parked)
    consumed = []

    def step():
        producer.produce(topic.name, bytes(KIB))
        producer.poll(0)
        consumed.extend(consumer.consume(10, 0))

    clinic.repeat(step, 0.01)
    eventually(lambda: consumed)
    for _ in range(6):
        time.sleep(1)
        assert findings(broker.address) == []


@scenario
def disk_filling_goes_with_retention(clinic):
    settings = {"log.retention.check.interval.ms": 200, "log.initial.task.delay.ms": 0}
    broker = clinic.start_on_small_disk(64, settings)
    topic = broker.connect().create_topic()
    produce(clinic, broker.connect(), topic, build_batch([bytes(100 * KIB)]), pause_s=0.1)
    finding = sees(broker.address, "disk-filling", "will be full in about", topic.name)
    assert finding["severity"] == "critical"
    run_advice(finding)
    sees_go(broker.address, "disk-filling")


@scenario
def forced_flush_on_a_topic_and_on_a_node(clinic):
    broker = clinic.start({"log.flush.interval.messages": 1000})
    topic = broker.connect().create_topic(configs={"flush.messages": 1})
    for _ in range(3):
        assert broker.connect().produce(topic, build_batch([b"x"])).error_code == 0
    run_advice(sees(broker.address, "forced-flush", f"{topic.name} (flush.messages=1)", "3 syncs"))
    restart_as_advised(broker, sees(broker.address, "forced-flush", "log.flush.interval.messages"))
    assert findings(broker.address) == []


@scenario
def weak_durability_of_both_kinds(clinic):
    cluster = clinic.enter_context(Cluster("ringway", 2, {"ringway.shards": 1}))
    address = cluster.nodes[0].address
    clinic.connect(address).create_topic()
    assert findings(address) == []
    unclean = {"unclean.leader.election.enable": "true"}
    topic = clinic.connect(address).create_topic(replicas=2, configs=unclean)
    for setting in ("min.insync.replicas=1", "unclean.leader.election.enable=true"):
        run_advice(sees(address, "weak-durability", topic.name, setting))
    sees_go(address, "weak-durability")


@scenario
def too_many_partitions_for_the_descriptors(clinic):
    broker = clinic.start(limits={"nofile": 256})
    create_wide_topic(broker.connect(), 200)
    finding = sees(broker.address, "too-many-partitions", "200 replicas", "256 descriptors")
    assert command_of(finding).startswith("prlimit --nofile=")
    broker.kill()
    broker.limits["nofile"] = 1024
    broker.start()
    assert findings(broker.address) == []


@scenario
def the_doctor_cannot_reach_the_advertised_address(clinic):
    wrong = f"127.0.0.1:{free_port()}"
    broker = clinic.start({"advertised.listeners": f"PLAINTEXT://{wrong}"})
    finding = sees(broker.address, "unreachable-advertised-listener", wrong, "connection step")
    assert settings_of(finding) == {"advertised.listeners": f"PLAINTEXT://{broker.address}"}
    restart_as_advised(broker, finding)
    assert findings(broker.address) == []


@scenario
def a_client_never_arrives_at_the_advertised_address(clinic):
    # Only the broker's own machine, and so the doctor, can use the address that it advertises.
    broker = far_broker(clinic, {})
    topic, far = broker.connect().create_topic(), f"{FAR}:{broker.port}"

    def ask():
        client = clinic.connect(far, "elsewhere")
        client.call("Metadata", 12, topics=[{"name": topic.name}])
        client.close()

    stop = clinic.repeat(ask, 0.2)
    words = f'"elsewhere" at {FAR}', broker.address, "own machine"
    assert "advertised.listeners" in settings_of(
        sees(broker.address, "unreachable-advertised-listener", *words)
    )
    stop()
    assert clinic.connect(far).produce(topic, build_batch([b"x"])).error_code == 0
    assert findings(broker.address) == []


@scenario
def missing_topic_names_the_client_and_a_similar_topic(clinic):
    broker = clinic.start({"auto.create.topics.enable": "false"})
    topic = broker.connect().create_topic()
    slip = topic.name.replace("topic-", "tpoic_")
    producer = confluent_kafka.Producer({"bootstrap.servers": broker.address, "client.id": "shop"})
    producer.produce(slip, b"x")
    finding = sees(broker.address, "missing-topic", slip, '"shop"', f'a topic "{topic.name}"')
    run_advice(finding)
    assert findings(broker.address) == []
    producer.purge()


@scenario
def consumer_evicted_by_its_session(clinic):
    broker = clinic.start(GROUPS)
    group = new_group(broker.connect())
    member = Member(clinic.connect(broker.address, "sleepy"), group, session_timeout_ms=500)
    member.join()
    words = group, member.id, '"sleepy"', "session.timeout.ms is 500 ms"
    finding = sees(broker.address, "consumer-evicted", *words)
    assert "max.poll" not in json.dumps(finding)
    assert "no heartbeat for" in run_doctor(broker.address, "--group", group).stdout

    timeout_ms = int(settings_of(finding)["session.timeout.ms"])
    form(Member(clinic.connect(broker.address, "sleepy"), group, session_timeout_ms=timeout_ms))
    assert findings(broker.address) == []


@scenario
def consumer_evicted_for_not_polling(clinic):
    broker = clinic.start(GROUPS)
    topic, group = broker.connect().create_topic(), new_group(broker.connect())
    base = {"bootstrap.servers": broker.address, "group.id": group, "client.id": "slow"}
    base |= {"session.timeout.ms": 3000, "heartbeat.interval.ms": 100}

    def consume(settings):
        consumer = confluent_kafka.Consumer(base | settings)
        consumer.subscribe([topic.name])
        eventually(lambda: (consumer.poll(0.1), consumer.assignment())[1])
        return consumer

    consumer = consume({"max.poll.interval.ms": 3000})
    eventually(lambda: ": left" in broker.output())
    words = '"slow"', "max.poll.interval.ms, which is 3 s"
    sees(broker.address, "consumer-evicted", *words)
    # Its assignment is the old one until it has polled and joined again.
    eventually(lambda: (consumer.poll(0.1), "generation 3" in broker.output())[1])
    eventually(lambda: (consumer.poll(0.1), consumer.assignment())[1])
    finding = sees(broker.address, "consumer-evicted", *words)
    consumer.close()
    clinic.callback(consume(settings_of(finding)).close)
    sees_go(broker.address, "consumer-evicted", "max.poll.interval.ms")


@scenario
def consumer_evicted_under_the_consumer_protocol_names_both_settings(clinic):
    times = {"session.timeout.ms": 3000, "heartbeat.interval.ms": 200}
    own = {
        f"group.consumer.{bound}{key}": ms for key, ms in times.items() for bound in ("", "min.")
    }
    broker = clinic.start(GROUPS | own)
    topic, group = broker.connect().create_topic(), new_group(broker.connect())
    settings = {"group.id": group, "group.protocol": "consumer", "max.poll.interval.ms": 3000}
    consumer = confluent_kafka.Consumer({"bootstrap.servers": broker.address, **settings})
    clinic.callback(consumer.close)
    consumer.subscribe([topic.name])
    eventually(lambda: (consumer.poll(0.1), consumer.assignment())[1])
    words = "group.consumer.session.timeout.ms is 3 s", "max.poll.interval.ms, which is 3 s"
    sees(broker.address, "consumer-evicted", group, *words)


@scenario
def a_consumer_that_closes_was_not_evicted(clinic):
    broker = clinic.start(GROUPS)
    topic, group = broker.connect().create_topic(), new_group(broker.connect())
    times = {"session.timeout.ms": 4000, "max.poll.interval.ms": 4000, "heartbeat.interval.ms": 100}
    consumer = confluent_kafka.Consumer(
        {"bootstrap.servers": broker.address, "group.id": group, **times}
    )
    consumer.subscribe([topic.name])
    eventually(lambda: (consumer.poll(0.1), consumer.assignment())[1])
    for _ in range(25):
        consumer.poll(0.1)
    consumer.close()
    time.sleep(2.5)
    assert findings(broker.address) == []


@scenario
def consumer_evicted_from_a_rebalance(clinic):
    broker = clinic.start(GROUPS)
    group = new_group(broker.connect())
    late, other = (Member(broker.connect(), group, rebalance_timeout_ms=1000) for _ in range(2))
    late.join()
    other.join()
    sees(broker.address, "consumer-evicted", group, "in a rebalance within max.poll.interval.ms")


@scenario
def heartbeats_too_near_the_timeout(clinic):
    broker = clinic.start(GROUPS)
    member = Member(broker.connect(), new_group(broker.connect()), session_timeout_ms=5000)
    form(member)
    member.heartbeat()
    stop = clinic.repeat(member.heartbeat, 2.6)
    finding = sees(broker.address, "consumer-evicted", member.id, "sends a heartbeat every")
    stop()
    clinic.repeat(member.heartbeat, int(settings_of(finding)["heartbeat.interval.ms"]) / 1000)
    sees_go(broker.address, "consumer-evicted", "sends a heartbeat every")


@scenario
def idle_consumers_of_both_protocols(clinic):
    broker = clinic.start({**GROUPS, "group.consumer.assignment.interval.ms": 0})
    client = broker.connect()
    topic, classic, modern = client.create_topic(), new_group(client), new_group(client)
    joining = {
        "protocol_type": "consumer",
        "protocols": protocols("range", metadata=subscription(topic)),
    }
    first, second = (Member(broker.connect(), classic, **joining) for _ in range(2))
    form(first)
    join_all(first, second).sync({first.id: assignment(topic, [0])})
    consumers = [Consumer(broker.connect(), modern, topic).join() for _ in range(3)]
    converge(consumers, partitions_of(topic, 1))

    sees(broker.address, "idle-consumers", classic, "2 members for 1 partition", "leaves 1")
    run_advice(sees(broker.address, "idle-consumers", modern, "3 members", "leaves 2"))
    sees_go(broker.address, "idle-consumers")


@pytest.fixture(scope="module")
def outcomes(request):
    """Starts the selected scenarios. Each has a new thread, since some change its namespace."""
    items = [item for item in request.session.items if item.module is request.module]
    futures = {item.callspec.params["run"]: Future() for item in items}
    places = threading.Semaphore(AT_ONCE)

    def attend(run, future):
        try:
            with places, Clinic() as clinic:
                run(clinic)
            future.set_result(None)
        except BaseException as error:
            future.set_exception(error)

    threads = [threading.Thread(target=attend, args=pair) for pair in futures.items()]
    for thread in threads:
        thread.start()
    yield futures
    for thread in threads:
        thread.join()


@pytest.mark.parametrize("run", SCENARIOS)
def test_scenario(outcomes, run):
    outcomes[run].result()
