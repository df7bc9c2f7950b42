"""The cleaner under kills, damage, deletion and a throttle, and on the offsets topic."""

import random
import time

import pytest

from client import LATEST, Client, eventually
from cluster import Cluster
from groups import (
    Consumer,
    Error,
    Member,
    await_group,
    commit,
    committed,
    converge,
    delete_group,
    form,
    listed,
    new_group,
    offset_entry,
    partitions_of,
)
from records import Record, build_batch

SETTINGS = {"log.cleaner.backoff.ms": 10, "log.cleaner.min.cleanable.ratio": 0}
COMPACT = {"cleanup.policy": "compact", "internal.segment.bytes": 4096}
IO_MODES = ["page-cache", "direct"]


def broker(settings=None):
    return Cluster("ringway", settings={**SETTINGS, **(settings or {})})


def write(client, topic, pairs):
    reply = client.produce(topic, build_batch([Record(value, key) for key, value in pairs]))
    assert reply.error_code == Error.NONE, reply


def close_segment(client, topic):
    write(client, topic, [(b"filler", bytes(4000))])


def table(client, topic):
    """What a consumer ends up with."""
    records = client.read_records(topic)
    offsets = [record.offset for record in records]
    assert offsets == sorted(set(offsets))
    latest = {record.key: record.value for record in records if record.key != b"filler"}
    return {key: value for key, value in latest.items() if value is not None}


def files(node, name, pattern):
    return sorted((node.data / f"{name}-0").glob(pattern))


def complaints(node):
    return [line for line in node.log.read_text().splitlines() if " ERROR " in line]


def restart(node, client, topic):
    client.close()
    node.start()
    client = Client(node.address)
    eventually(lambda: client.list_offset(topic, LATEST).error_code == Error.NONE)
    return client


@pytest.mark.parametrize("mode", IO_MODES)
def test_readers_and_kills_amid_passes_never_see_a_value_lost_or_brought_back(mode):
    # The map holds about a fifth of the keys.
    settings = {"ringway.log.io.mode": mode, "log.cleaner.dedupe.buffer.size": 1000}
    with broker(settings) as cluster:
        node, chance, expected = cluster.nodes[0], random.Random(1), {}
        client = Client(node.address)
        topic = client.create_topic(configs={**COMPACT, "delete.retention.ms": 60_000})
        for step in range(1, 301):
            value = None if chance.random() < 0.2 else str(step).encode() * 20
            pairs = [(str(chance.randrange(100)).encode(), value) for _ in range(8)]
            write(client, topic, pairs)
            expected = {k: v for k, v in (expected | dict(pairs)).items() if v is not None}
            if step % 50 == 0:
                node.kill()
                client = restart(node, client, topic)
            if step % 20 == 0:
                assert table(client, topic) == expected
        close_segment(client, topic)
        eventually(lambda: len(client.read_records(topic)) <= 101, 90)
        assert table(client, topic) == expected
        assert complaints(node) == []


def test_a_damaged_log_is_reported_once_and_the_others_are_compacted():
    with broker() as cluster:
        node = cluster.nodes[0]
        client = Client(node.address)
        bad, good = client.create_topic(configs=COMPACT), client.create_topic(configs=COMPACT)
        write(client, bad, [(b"a", b"1"), (b"a", b"2")])
        (segment,) = files(node, bad.name, "*.log")
        with segment.open("r+b") as file:
            file.seek(70)
            file.write(b"\xff")
        close_segment(client, bad)
        eventually(lambda: complaints(node))
        damaged = segment.read_bytes()

        write(client, good, [(b"a", b"1"), (b"a", b"2")])
        close_segment(client, good)
        eventually(lambda: client.read_records(good)[0].offset == 1)
        write(client, bad, [(b"a", b"3")])
        (complaint,) = complaints(node)
        assert f"{bad.name}-0" in complaint
        assert f"{segment.name} is damaged" in complaint
        assert segment.read_bytes() == damaged


@pytest.mark.parametrize("ending", ["deletion", "policy", "stop"])
def test_a_slow_pass_holds_up_no_append_and_can_be_abandoned(ending):
    with broker({"log.cleaner.io.max.bytes.per.second": 20_000}) as cluster:
        node = cluster.nodes[0]
        client = Client(node.address)
        topic = client.create_topic(configs={**COMPACT, "internal.segment.bytes": 1 << 20})
        write(client, topic, [(b"a", b"1"), (b"b", bytes(20_000)), (b"a", b"2")])
        write(client, topic, [(b"filler", bytes(1_040_000))])
        eventually(lambda: files(node, topic.name, "*.draft"))
        write(client, topic, [(b"c", b"1")])

        if ending == "deletion":
            client.call("DeleteTopics", 5, topic_names=[topic.name], timeout_ms=30_000)
            eventually(lambda: not list(node.data.glob(f"{topic.name}*")))
        elif ending == "policy":
            change = {"name": "cleanup.policy", "config_operation": 0, "value": "delete"}
            resource = {"resource_type": 2, "resource_name": topic.name, "configs": [change]}
            client.call("IncrementalAlterConfigs", 1, resources=[resource])
            eventually(lambda: not files(node, topic.name, "*.draft"))
        else:
            node.stop()
            assert node.process.returncode == 0
            client = restart(node, client, topic)
        if ending != "deletion":
            assert table(client, topic) == {b"a": b"2", b"b": bytes(20_000), b"c": b"1"}
        assert complaints(node) == []


def test_a_quiet_log_is_rolled_and_compacted_by_the_maximum_lag():
    with broker() as cluster:
        client = Client(cluster.bootstrap)
        topic = client.create_topic(configs={**COMPACT, "max.compaction.lag.ms": 100})
        write(client, topic, [(b"a", b"1"), (b"a", b"2")])
        eventually(lambda: [record.offset for record in client.read_records(topic)] == [1])


def test_coordinators_load_groups_and_offsets_from_a_compacted_log():
    settings = {
        "offsets.topic.num.partitions": 1,
        "log.cleaner.max.compaction.lag.ms": 100,
        "log.cleaner.delete.retention.ms": 0,
    }
    with broker(settings) as cluster:
        node = cluster.nodes[0]
        client = Client(node.address)
        topic, deleted = client.create_topic(partitions=2), new_group(client)
        assert commit(client, deleted, offset_entry(topic, 1)) == Error.NONE
        assert delete_group(client, deleted) == Error.NONE
        classic, group = form(Member(client, new_group(client))), new_group(client)
        consumers = [Consumer(client, group, topic).join() for _ in range(2)]
        converge(consumers, partitions_of(topic, 2))
        for offset in range(100):
            assert classic.commit(topic, offset) == Error.NONE
            time.sleep(0.003)

        def is_compacted():
            *closed, active = files(node, "__consumer_offsets", "*.log")
            marks = files(node, "__consumer_offsets", "*.cleaned")
            return len(closed) == 1 and [mark.stem for mark in marks] == [active.stem] and active

        eventually(lambda: (active := is_compacted()) and active.stat().st_size == 0)
        assert files(node, "__consumer_offsets", "*.log")[0].stat().st_size < 4000
        node.kill()
        client = restart(node, client, topic)
        await_group(client, group)
        assert set(listed(client)) == {classic.group, group}
        assert committed(client, classic.group, topic) == 99
        classic.client = client
        assert classic.heartbeat() == Error.NONE
        for consumer in consumers:
            consumer.client, before = client, (consumer.epoch, consumer.assigned)
            consumer.confirm()
            assert (consumer.epoch, consumer.assigned) == before
        assert complaints(node) == []
