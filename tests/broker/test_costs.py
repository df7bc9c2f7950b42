"""Each thing costs at most the memory that docs/limits.md states. `-s` prints the measurements."""

import contextlib

import pytest

from client import LATEST, eventually
from crowds import (
    ANY_PARTITION,
    CAP,
    NUMBER,
    SETTINGS,
    Crowd,
    ask_for_topics,
    commit_frame,
    crowd_size,
    flood,
    init_frame,
    pipeline,
    produce_as_many,
    stated_mib,
    to_each,
)
from groups import listed, new_group
from harness import KIB, create_wide_topic, produce_fields, produce_to_all
from records import build_batch
from transactions import Producer


@pytest.fixture
def broker(start):
    return start(SETTINGS, CAP)


@contextlib.contextmanager
def costing(broker, thing, count):
    before_mib = broker.memory_mib("RssAnon")
    yield
    each_mib = (broker.memory_mib("RssAnon") - before_mib) / count
    print(f"{thing}: {each_mib * KIB:.2f} KiB")
    assert each_mib <= stated_mib(thing)


def test_a_connection(broker):
    frame, count = broker.connect().frame("ApiVersions", 0), crowd_size()
    with contextlib.ExitStack() as stack, costing(broker, "A connection", count):
        crowd = stack.enter_context(Crowd(broker.port, count))
        crowd.send(frame)
        eventually(lambda: crowd.answered() == count, 90)


def test_a_partition(broker):
    client = broker.connect()
    with costing(broker, "A partition", 10_000):
        topic = create_wide_topic(client, 10_000)
        assert {client.fetch(topic, 0, index).error_code for index in range(4)} == {0}


def test_a_partition_that_has_been_busy(broker):
    client = broker.connect()
    with costing(broker, "A partition that has been busy", 1000):
        topic = create_wide_topic(client, 1000)
        # As many at once as its queues keep room for.
        fields = produce_fields(topic, [(ANY_PARTITION, build_batch([b""]))] * 256)
        pipeline(client, to_each(client.frame("Produce", 9, **fields), range(1000)), 4)
    assert client.list_offset(topic, LATEST, 999).offset == 256


def test_a_topic(broker):
    client = broker.connect()
    with costing(broker, "A topic of one partition", 10_000):
        for first in range(0, 10_000, 500):
            assert ask_for_topics(client, range(first, first + 500)) == 500


def test_a_producer(broker):
    client = broker.connect()
    topic = client.create_topic(200)
    produce_to_all(client, topic, 200, build_batch([b""]))
    with costing(broker, "A producer in one partition", 200 * 1000):
        produce_as_many(client, topic, range(200), range(1000))


def test_a_group(broker):
    client = broker.connect()
    new_group(client)
    frame = commit_frame(client, client.create_topic())
    with costing(broker, "A group with one offset", 10_000):
        flood(broker, frame, 10_000)
    assert len(listed(client)) == 10_000


def test_an_offset(broker):
    client = broker.connect()
    new_group(client)
    frame = commit_frame(client, create_wide_topic(client, 500), 500)
    with costing(broker, "A further offset", 400 * 500):
        flood(broker, frame, 400, connections=1)
    assert len(listed(client)) == 400


def test_a_member(broker):
    client = broker.connect()
    fields = {"group_id": new_group(client), "member_id": NUMBER, "member_epoch": 0}
    fields |= {"rebalance_timeout_ms": 60_000, "topic_partitions": []}
    frame = client.frame("ConsumerGroupHeartbeat", 1, subscribed_topic_names=["any"], **fields)
    with costing(broker, "A member", 14_000):
        replies = flood(broker, frame, 14_000)
    # The error code follows the header and the throttle time.
    assert {reply[9:11] for reply in replies} == {bytes(2)}


def test_a_transactional_id(broker):
    client = broker.connect()
    Producer(client, 2)
    with costing(broker, "A transactional id", 30_000):
        replies = flood(broker, init_frame(client, 60_000), 30_000)
    # A few may come while the node has no block of producer ids.
    assert sum(reply[8:10] == bytes(2) for reply in replies) > 29_000
