"""Floods of whatever a client can make a broker remember.

Each meets its limit, within the stated memory and beside clients that are served, and the broker
has room again afterwards.
"""

import contextlib
import resource
import time

import pytest

from client import LATEST, eventually
from cluster import Cluster
from crowds import (
    ANY_PARTITION,
    CAP,
    NUMBER,
    SETTINGS,
    Siege,
    ask_for_topics,
    commit_frame,
    flood,
    init_frame,
    pipeline,
    produce_as_many,
    stated_mib,
    to_each,
)
from groups import Error, Member, commit, form, new_group, offset_entry
from harness import KIB, MIB, create_wide_topic, error_codes, fetch_fields, produce_fields
from records import TRANSACTIONAL, Record, build_batch, now_ms
from scraping import ANY_PORT, get
from three_nodes import borrowed
from transactions import COMMIT, Producer

# For each of two shards.
SHARE_MIB = 8


@pytest.fixture
def besiege(start):
    with contextlib.ExitStack() as stack:
        yield lambda settings=None: stack.enter_context(
            Siege(start(SETTINGS | (settings or {}), CAP))
        )


def remembered(client, topic, partition):
    asked = [{"name": topic.name, "partition_indexes": [partition]}]
    return (
        client.call("DescribeProducers", 0, topics=asked).topics[0].partitions[0].active_producers
    )


def test_producer_ids_over_many_partitions_and_then_a_crash(besiege):
    siege = besiege({"ringway.producer.memory.bytes": SHARE_MIB * MIB})
    broker, quiet, topic = siege.broker, siege.client.create_topic(), siege.client.create_topic(100)
    stamp = {"producer_id": 7, "producer_epoch": 0, "base_sequence": 0}
    batch = build_batch([b"once"], **stamp)
    assert siege.client.produce(quiet, batch).base_offset == 0

    produce_as_many(siege.client, topic, range(100), range(4000))
    assert siege.client.list_offset(topic, LATEST, 99).offset == 4000
    siege.assert_all_served()
    siege.assert_within(2 * SHARE_MIB)
    broker.wait_for_line("fill ringway.producer.memory.bytes")
    assert siege.client.produce(quiet, batch).base_offset == 0
    assert max(one.producer_id for one in remembered(siege.client, topic, 0)) == 10**9 + 3999

    siege.close()
    broker.kill()
    assert broker.restart().produce(quiet, batch).base_offset == 0
    siege.assert_within(2 * SHARE_MIB)


def test_producer_ids_on_followers():
    settings = {"ringway.producer.memory.bytes": MIB, "ringway.shards": 1}
    with Cluster("ringway", nodes=3, settings=settings) as cluster, borrowed(cluster) as trio:
        for node in cluster.nodes:
            resource.prlimit(node.pid, resource.RLIMIT_DATA, (CAP["data"], CAP["data"]))
        leader, follower, _ = cluster.nodes
        topic = trio.create([leader, follower], [leader, follower])
        produce_as_many(trio.at(leader), topic, range(2), range(2000))
        counts = [len(remembered(trio.at(follower), topic, partition)) for partition in range(2)]
        # Each is charged 384 bytes, and twice.
        assert min(counts) > 0 and sum(counts) * 2 * 384 <= MIB


def test_producer_ids_of_transactions_that_no_coordinator_knows(besiege):
    siege = besiege({"ringway.producer.memory.bytes": SHARE_MIB * MIB})
    topic, honest = siege.client.create_topic(16), Producer(siege.broker.connect(), 2)
    honest.write(topic, b"before")
    fields = {"flags": TRANSACTIONAL, "transactional_id": "unknown"}
    produce_as_many(siege.client, topic, range(16), range(4000), **fields)
    siege.broker.wait_for_line("fill ringway.producer.memory.bytes")
    assert honest.write(topic, b"after") == 1
    honest.end(COMMIT)
    siege.assert_all_served()
    siege.assert_within(2 * SHARE_MIB)


def test_timestamps_that_would_roll_a_log_of_many_producers_at_each_batch(besiege):
    siege = besiege()
    topic, week_ms = siege.client.create_topic(configs={"retention.ms": -1}), 7 * 24 * 3600 * 1000

    def dated(week, **stamp):
        return 0, build_batch([Record(b"", timestamp=week * (week_ms + 1))], **stamp)

    known = [dated(0, producer_id=n, producer_epoch=0, base_sequence=0) for n in range(6000)]
    for batches in [known, [dated(week) for week in range(now_ms() // (week_ms + 1))]]:
        assert error_codes(siege.client.call("Produce", 9, **produce_fields(topic, batches))) == {0}
    assert len(siege.broker.segments(topic)) > 1
    siege.assert_all_served()
    siege.assert_within(6000 * stated_mib("A producer in one partition"))


def test_wide_produces_leave_no_long_queues_behind(besiege):
    siege = besiege()
    topic = siege.client.create_topic(130)
    fields = produce_fields(topic, [(ANY_PARTITION, build_batch([b""]))] * 8000)
    pipeline(siege.client, to_each(siege.client.frame("Produce", 9, **fields), range(130)), 1)
    assert siege.client.list_offset(topic, LATEST, 129).offset == 8000
    siege.assert_all_served()
    siege.assert_within(130 * stated_mib("A partition that has been busy"))


def test_fetch_sessions(besiege):
    siege = besiege()
    topic, crowd = create_wide_topic(siege.client, 60), siege.crowd(2000)
    fields = fetch_fields(topic, range(60), session_epoch=0)
    crowd.send(siege.client.frame("Fetch", 12, **fields) * 2)
    eventually(lambda: crowd.answered() == 2000, 90)

    def session_id():
        reply = siege.client.call("Fetch", 12, **fields)
        assert (reply.error_code, len(reply.responses[0].partitions)) == (0, 60)
        return reply.session_id

    eventually(lambda: session_id() == 0)
    siege.assert_all_served()
    siege.assert_within(2000 * stated_mib("A connection with a request under way"))
    crowd.__exit__()
    eventually(session_id)


def test_groups_leave_room_for_the_members_of_older_ones_and_can_be_deleted(besiege):
    siege = besiege({"ringway.group.memory.bytes": SHARE_MIB * MIB})
    client, topic = siege.client, siege.client.create_topic()
    older = form(Member(siege.broker.connect(), new_group(client)))
    assert (older.commit(topic, 1), older.leave()) == (Error.NONE, Error.NONE)

    flood(siege.broker, commit_frame(client, topic), 10_000)
    assert commit(client, "late", offset_entry(topic, 1)) == Error.COORDINATOR_NOT_AVAILABLE
    siege.broker.wait_for_line("fill ringway.group.memory.bytes")
    siege.residents.assert_served()
    large = [{"name": "simple", "metadata": bytes(100 * KIB)}]
    back = form(Member(siege.broker.connect(), older.group, protocols=large))
    assert back.commit(topic, 2) == Error.NONE

    client.call("DeleteGroups", 2, groups_names=[f"flood-{number:08}" for number in range(5000)])
    siege.assert_all_served()
    siege.assert_within(2 * SHARE_MIB)


def test_members_with_large_metadata_go_with_their_sessions(besiege):
    settings = {"ringway.group.memory.bytes": SHARE_MIB * MIB, "group.min.session.timeout.ms": 100}
    siege = besiege(settings)
    fields = {"group_id": f"flood-{NUMBER}", "protocol_type": "workers", "member_id": ""}
    fields |= {"session_timeout_ms": 3000, "rebalance_timeout_ms": 3000}
    large = [{"name": "simple", "metadata": bytes(MIB)}]
    flood(siege.broker, siege.client.frame("JoinGroup", 3, protocols=large, **fields), 300, 4)
    siege.broker.wait_for_line("fill ringway.group.memory.bytes")
    siege.assert_all_served()
    siege.assert_within(2 * SHARE_MIB)


def test_assignments_that_grow_with_a_topic_made_after_their_members_joined(besiege):
    settings = {"ringway.group.memory.bytes": SHARE_MIB * MIB}
    siege = besiege(settings | {"group.consumer.assignment.interval.ms": 0})
    fields = {"group_id": f"flood-{NUMBER}", "member_id": "member", "rebalance_timeout_ms": 60_000}
    fields |= {"subscribed_topic_names": ["later"], "topic_partitions": []}
    join = siege.client.frame("ConsumerGroupHeartbeat", 1, member_epoch=0, **fields)
    flood(siege.broker, join, 500)
    wanted = {"name": "later", "num_partitions": 5000, "replication_factor": 1}
    assert siege.client.call("CreateTopics", 7, topics=[wanted]).topics[0].error_code == 0
    flood(siege.broker, join, 500)
    siege.residents.assert_served()
    siege.assert_within(2 * SHARE_MIB + 5000 * stated_mib("A partition"))

    who = {"group_id": f"flood-{NUMBER}", "member_id": "member", "member_epoch": -1}
    flood(siege.broker, siege.client.frame("ConsumerGroupHeartbeat", 1, **who), 500)
    siege.assert_all_served()


def test_transactional_ids_give_way_once_they_have_been_idle(besiege):
    settings = {"ringway.transaction.memory.bytes": MIB, "transaction.max.timeout.ms": 2000}
    siege = besiege(settings)
    older = Producer(siege.broker.connect(), 2, timeout_ms=2000)
    epoch = older.init(transaction_timeout_ms=2000).producer_epoch
    flood(siege.broker, init_frame(siege.client, 2000), 10_000)
    siege.broker.wait_for_line("fill ringway.transaction.memory.bytes")

    for _ in range(20):
        Producer(siege.client, 2, timeout_ms=2000)
    assert older.init(transaction_timeout_ms=2000).producer_epoch == epoch + 1
    siege.assert_all_served()
    siege.assert_within(2)


def test_topics_on_first_use_leave_room_for_deliberate_ones(besiege):
    siege = besiege({"ringway.auto.create.max.partitions": 3000})
    crowd = siege.crowd(20)
    for member in range(20):
        names = [{"name": f"rush-{member}-{number}"} for number in range(300)]
        crowd.send(siege.client.frame("Metadata", 1, topics=names), slice(member, member + 1))
    eventually(lambda: crowd.answered() == 20, 90)
    assert ask_for_topics(siege.client, range(5000)) < 3000
    listed = siege.client.call("Metadata", 1, topics=None).topics
    assert sum(len(topic.partitions) for topic in listed) == 3000
    siege.broker.wait_for_line("raise ringway.auto.create.max.partitions")

    siege.assert_all_served()
    siege.client.create_topic()
    # This needs an internal topic that is not there yet.
    Producer(siege.client, 2)
    siege.assert_within(3000 * stated_mib("A topic of one partition"))
    doomed = [topic.name for topic in listed if topic.name.startswith("rush-")][:100]
    siege.client.call("DeleteTopics", 5, topic_names=doomed, timeout_ms=30_000)
    assert ask_for_topics(siege.client, [10_000]) == 1


def test_made_up_names_grow_neither_memory_nor_metrics_nor_the_log(besiege):
    siege = besiege(ANY_PORT | {"auto.create.topics.enable": "false"})
    broker, client = siege.broker, siege.broker.connect()
    quota = {"key": "request_percentage", "value": 1e6}
    entry = {"entity": [{"entity_type": "client-id", "entity_name": None}], "ops": [quota]}
    assert client.call("AlterClientQuotas", 1, entries=[entry]).entries[0].error_code == 0
    client.client_id = NUMBER.ljust(4000, "c")
    flood(broker, client.frame("Metadata", 4, topics=[{"name": NUMBER.ljust(249, "t")}]), 30_000)
    assert "cccc" not in (metrics := get(broker, "/metrics").text) and "tttt" not in metrics
    siege.assert_all_served()
    siege.assert_within(stated_mib("The meters of clients with quotas"))


def test_rebalances_are_logged_only_so_fast_and_with_short_names(besiege):
    siege = besiege({"offsets.topic.num.partitions": 1})
    fields = {"group_id": "g" * 2000, "member_id": "member", "rebalance_timeout_ms": 60_000}
    fields |= {"subscribed_topic_names": ["any"], "topic_partitions": []}
    turn = [
        siege.client.frame("ConsumerGroupHeartbeat", 1, member_epoch=e, **fields) for e in [0, -1]
    ]
    began_s = time.monotonic()
    pipeline(siege.client, turn * 2000)
    lines = [line for line in siege.broker.output().splitlines() if 'group "ggg' in line]
    windows = (time.monotonic() - began_s) // 10 + 2
    assert 900 < len(lines) <= 1000 * windows
    assert max(map(len, lines)) < KIB
    siege.assert_all_served()
