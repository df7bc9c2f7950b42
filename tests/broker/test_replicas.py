"""Three nodes with fetches, segments and memory made small, in both I/O modes."""

import time

import pytest

from client import EARLIEST, LATEST, Topic, eventually, unique
from cluster import Cluster
from harness import KIB, MIB
from records import Record, build_batch, parse_batches
from three_nodes import PREFERRED, REQUEST_TIMED_OUT, ids, new_producer_id, values

COORDINATOR_LOAD_IN_PROGRESS, COORDINATOR_NOT_AVAILABLE, NOT_COORDINATOR = 14, 15, 16
OFFSET_NOT_AVAILABLE = 78
SETTINGS = {
    # Each mode copies from the other, and one node reads replies on a shard of their own.
    "ringway.log.io.mode": lambda node: "direct" if node.id == 2 else "page-cache",
    "ringway.shards": lambda node: node.id,
    "ringway.fetcher.shards": lambda node: int(node.id == 3),
    "ringway.memory.bytes": 64 * MIB,
    "num.replica.fetchers": 2,
    "replica.fetch.max.bytes": 10 * KIB,
    "replica.fetch.response.max.bytes": 20 * KIB,
    # Longer than any test waits, so a fetch that is not ended early shows.
    "replica.fetch.wait.max.ms": 200_000,
    "replica.lag.time.max.ms": 300_000,
    "broker.session.timeout.ms": 300_000,
    "auto.leader.rebalance.enable": "false",
    "offsets.commit.timeout.ms": 1000,
    "offsets.topic.num.partitions": 1,
    "log.cleaner.backoff.ms": 100,
    "log.initial.task.delay.ms": 0,
    "log.retention.check.interval.ms": lambda node: 100 if node.id == 1 else 300_000,
}
SMALL_SEGMENTS = {"segment.bytes": MIB}


@pytest.fixture(scope="module")
def three_nodes():
    with Cluster("ringway", nodes=3, settings=SETTINGS) as running:
        yield running


def stored(node, topic, partition=0):
    """The batches in a replica's files, without the zeros that direct writes leave after them."""
    batches = b""
    for file in sorted((node.data / f"{topic.name}-{partition}").glob("*.log")):
        data, end = file.read_bytes(), 0
        while length := int.from_bytes(data[end + 8 : end + 12]):
            end += 12 + length
        batches += data[:end]
    return parse_batches(batches)


def is_copied(topic, leader, follower, partition=0):
    ours, theirs = (stored(node, topic, partition) for node in (leader, follower))
    return [batch.raw for batch in ours] == [batch.raw for batch in theirs]


def move(trio, topic, nodes):
    topics = [{"name": topic.name, "partitions": [{"partition_index": 0, "replicas": ids(nodes)}]}]
    reply = trio.at(trio.live[0]).call("AlterPartitionReassignments", 0, topics=topics)
    assert reply.responses[0].partitions[0].error_code == 0


def test_batches_larger_than_any_fetch_reach_every_replica_of_every_partition(trio):
    placements = [trio.nodes[n % 3 :] + trio.nodes[: n % 3] for n in range(9)]
    topic = trio.create(*placements, configs=SMALL_SEGMENTS)
    for leader in trio.nodes:
        led = [n for n, nodes in enumerate(placements) if nodes[0] is leader]
        for size in (600 * KIB, 10, 600 * KIB, 15 * KIB):
            data = [{"index": n, "records": build_batch([bytes([n]) * size])} for n in led]
            fields = {"acks": -1, "timeout_ms": 30_000}
            topic_data = [{"name": topic.name, "partition_data": data}]
            reply = trio.at(leader).call("Produce", 11, topic_data=topic_data, **fields)
            assert [p.error_code for p in reply.responses[0].partition_responses] == [0] * 3
    for n, (leader, *followers) in enumerate(placements):
        assert all(is_copied(topic, leader, follower, n) for follower in followers)


def test_produces_that_wait_for_a_frozen_follower_hold_no_memory_and_no_other_partition(trio):
    leader, follower, frozen = trio.ranked()
    stuck, free = trio.create([leader, frozen]), trio.create([leader, follower])
    trio.pause(frozen)
    waiting = trio.at(leader, "waiting")
    data = [{"index": 0, "records": build_batch([b"x" * 900 * KIB])}]
    topic_data = [{"name": stuck.name, "partition_data": data}]
    for _ in range(30):
        waiting.send("Produce", 11, acks=-1, timeout_ms=90_000, topic_data=topic_data)
    assert trio.write(leader, free, b"y" * 900 * KIB) == 0
    trio.resume(frozen)
    replies = [waiting.receive().responses[0].partition_responses[0] for _ in range(30)]
    assert [(reply.error_code, reply.base_offset) for reply in replies] == [
        (0, n) for n in range(30)
    ]


@pytest.mark.parametrize("restarts", [False, True], ids=["live", "restarted"])
def test_a_deposed_leader_cuts_segments_and_forgets_their_producers(trio, restarts):
    _, *others = trio.ranked()
    old, heir = sorted(others, key=lambda node: (node.id == 2) == restarts)
    topic = trio.create([old, heir], configs=SMALL_SEGMENTS)
    producer = {"producer_id": new_producer_id(trio.at(old)), "producer_epoch": 0}
    batches = [build_batch([bytes([n]) * 400 * KIB], base_sequence=n, **producer) for n in range(8)]
    assert trio.at(old).produce(topic, batches[0]).error_code == 0
    trio.pause(heir)
    for batch in batches[1:]:
        assert trio.at(old).produce(topic, batch, acks=1).error_code == 0
    move(trio, topic, [heir, old])
    assert trio.elect(topic, PREFERRED) == 0
    eventually(lambda: trio.partitions(old, topic)[0].leader_id == heir.id)
    if restarts:
        old.stop()
    trio.resume(heir)
    # The fetch that was waiting when it froze may have brought it one more batch.
    shared = trio.write(trio.settle(topic, leaders=[heir]), topic, b"new", acks=1)
    assert shared <= 2
    trio.revive()
    trio.settle(topic, leaders=[heir], isr=[old, heir])
    eventually(lambda: is_copied(topic, heir, old))

    move(trio, topic, [old])
    trio.settle(topic, leaders=[old], replicas=[old])
    replies = [trio.at(old).produce(topic, batches[n]) for n in (0, shared)]
    assert [(reply.error_code, reply.base_offset) for reply in replies] == [(0, 0), (0, shared + 1)]


def test_delete_records_waits_for_followers_and_a_new_one_starts_inside_a_batch(trio):
    leader, joining, slow = trio.ranked()
    topic = trio.create([leader, slow])
    trio.write(leader, topic, b"a", b"b")
    trio.write(leader, topic, b"c", b"d", b"e")

    def delete(offset, timeout_ms):
        topics = [{"name": topic.name, "partitions": [{"partition_index": 0, "offset": offset}]}]
        reply = trio.at(leader).call("DeleteRecords", 2, topics=topics, timeout_ms=timeout_ms)
        return reply.topics[0].partitions[0]

    trio.pause(slow)
    assert delete(1, 200).error_code == REQUEST_TIMED_OUT
    trio.resume(slow)
    assert delete(3, 60_000).low_watermark == 3
    assert trio.at(slow).fetch(topic, 3).log_start_offset == 3

    move(trio, topic, [leader, slow, joining])
    trio.settle(topic, isr=trio.nodes)
    assert values(stored(joining, topic)) == [b"c", b"d", b"e"]
    eventually(lambda: trio.at(joining).fetch(topic, 3).log_start_offset == 3)


def test_a_follower_soon_knows_what_is_committed_and_shows_it_as_a_lone_leader(trio):
    _, old, heir = trio.ranked()
    topic = trio.create([old, heir], configs={"min.insync.replicas": 2})
    trio.write(old, topic, b"a")
    eventually(lambda: values(trio.copy_on(heir, topic)) == [b"a"])
    old.stop()
    assert trio.read(trio.settle(topic, isr=[heir]), topic) == [b"a"]


def test_an_idle_follower_hears_that_retention_moved_the_start(trio):
    leader, follower, _ = trio.nodes
    topic = trio.create([leader, follower], configs={"retention.ms": 1000})
    trio.write(leader, topic, b"old")
    eventually(lambda: trio.at(follower).fetch(topic, 1).log_start_offset == 1)


def test_moves_are_listed_only_as_the_controller_has_them(trio):
    chief, asked, other = trio.ranked()
    trio.pause(chief)
    trio.pause(other)
    reply = trio.at(asked).call("ListPartitionReassignments", 0, topics=None, timeout_ms=200)
    assert reply.error_code == REQUEST_TIMED_OUT


def test_a_compacted_log_is_copied_with_its_gaps(trio):
    source, target, _ = trio.nodes
    configs = {"cleanup.policy": "compact", "segment.ms": 50, "min.cleanable.dirty.ratio": 0}
    topic, client = trio.create([source], configs=configs), trio.at(source)
    for n in range(20):
        trio.write(source, topic, Record(b"%d" % n, key=b"%d" % (n % 2)))
    time.sleep(0.1)
    trio.write(source, topic, Record(b"last", key=b"last"))
    eventually(lambda: trio.read(source, topic) == [b"18", b"19", b"last"])
    assert client.list_offset(topic, EARLIEST).offset == 0
    move(trio, topic, [target])
    trio.settle(topic, leaders=[target], replicas=[target])
    assert [record.offset for record in trio.at(target).read_records(topic)] == [18, 19, 20]

    move(trio, topic, [source])
    trio.settle(topic, leaders=[source], replicas=[source])
    assert trio.read(source, topic) == [b"18", b"19", b"last"]


@pytest.mark.parametrize("side", ["leader", "follower"])
def test_a_throttled_replica_waits_until_the_rate_is_lifted(trio, side):
    source, target, _ = trio.nodes
    throttled = source if side == "leader" else target
    configs = {f"{side}.replication.throttled.replicas": f"0:{throttled.id}"}
    topic = trio.create([source], configs=configs)

    def set_rate(operation):
        key = f"{side}.replication.throttled.rate"
        configs = [{"name": key, "config_operation": operation, "value": "10"}]
        resource = {"resource_type": 4, "resource_name": str(throttled.id), "configs": configs}
        reply = trio.at(throttled).call("IncrementalAlterConfigs", 1, resources=[resource])
        assert reply.responses[0].error_code == 0

    set_rate(0)
    for _ in range(5):
        trio.write(source, topic, b"x" * KIB)
    move(trio, topic, [source, target])
    eventually(lambda: stored(target, topic))
    time.sleep(0.5)
    assert len(stored(target, topic)) == 1
    set_rate(1)
    trio.settle(topic, isr=[source, target])
    assert is_copied(topic, source, target)


def test_a_new_coordinator_waits_for_the_watermark_and_then_knows_every_commit(trio):
    topic, group = trio.create(trio.nodes), unique("group")
    trio.at(trio.nodes[0]).call("FindCoordinator", 4, coordinator_keys=[group])
    offsets = Topic("__consumer_offsets", None)
    chief, old, frozen = trio.ranked()
    move(trio, offsets, [old, chief, frozen])
    trio.elect(offsets, PREFERRED)
    trio.settle(offsets, leaders=[old], isr=trio.nodes)

    def commit(offset):
        partitions = [{"partition_index": 0, "committed_offset": offset}]
        topics = [{"name": topic.name, "partitions": partitions}]
        reply = trio.at(old).call("OffsetCommit", 8, group_id=group, topics=topics)
        return reply.topics[0].partitions[0].error_code

    def fetch(node):
        groups = [{"group_id": group, "topics": [{"name": topic.name, "partition_indexes": [0]}]}]
        return trio.at(node).call("OffsetFetch", 8, groups=groups).groups[0]

    eventually(lambda: commit(7) == 0)
    trio.pause(frozen)
    assert commit(8) == COORDINATOR_NOT_AVAILABLE
    move(trio, offsets, [chief, old, frozen])
    assert trio.elect(offsets, PREFERRED) == 0
    eventually(lambda: fetch(old).error_code == NOT_COORDINATOR)
    eventually(lambda: fetch(chief).error_code == COORDINATOR_LOAD_IN_PROGRESS)
    assert trio.at(chief).list_offset(offsets, LATEST).error_code == OFFSET_NOT_AVAILABLE
    trio.resume(frozen)
    eventually(lambda: fetch(chief).error_code == 0)
    assert fetch(chief).topics[0].partitions[0].committed_offset == 8
