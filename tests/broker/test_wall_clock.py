"""The wall clock of some nodes jumps, by libfaketime. The machine's own clock is left alone."""

import time
from pathlib import Path

import pytest

from client import eventually
from cluster import Cluster
from groups import Consumer, Error, Member, await_group, converge, form, partitions_of
from records import build_batch
from three_nodes import QUORUM, Trio, new_producer_id
from transactions import COMMIT, Producer

DAY_S = 86_400
EXPIRY_CHECK_MS = 3000
SETTINGS = {
    "ringway.shards": 1,
    "offsets.topic.num.partitions": 1,
    "transaction.state.log.num.partitions": 1,
    "producer.id.expiration.check.interval.ms": EXPIRY_CHECK_MS,
    "offsets.retention.check.interval.ms": 200,
    # These two compare the clients' timestamps with the wall clock, as they do on Apache.
    "log.retention.ms": -1,
    "log.message.timestamp.after.max.ms": 2**63 - 1,
}


def set_clock(node, ahead_s):
    (draft := node.folder / "clock.new").write_text(f"{ahead_s:+}\n")
    draft.rename(node.folder / "clock")


def jump(node, ahead_s):
    """Returns once the node has said that it noticed."""

    def warnings():
        return node.log.read_text().count("the wall clock jumped")

    earlier = warnings()
    set_clock(node, ahead_s)
    eventually(lambda: warnings() > earlier)


@pytest.fixture
def trio(monkeypatch):
    library = next(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"), None)
    assert library, "this takes libfaketime (Debian: faketime)"
    cluster = Cluster("ringway", 3, SETTINGS)
    trio = Trio(cluster)
    try:
        for node in cluster.nodes:
            set_clock(node, 0)
            with monkeypatch.context() as patch:
                patch.setenv("LD_PRELOAD", str(library))
                patch.setenv("FAKETIME_TIMESTAMP_FILE", str(node.folder / "clock"))
                patch.setenv("FAKETIME_NO_CACHE", "1")
                patch.setenv("FAKETIME_DONT_FAKE_MONOTONIC", "1")
                node.launch()
        trio.revive()
        yield trio
    finally:
        for client in trio.clients.values():
            client.close()
        for node in cluster.nodes:
            print(node.log.read_text()[-5000:])
        cluster.close()


def coordinator(trio, key_type):
    """Each internal topic has one partition, so one node coordinates every key of a type."""

    def find():
        reply = trio.at(trio.nodes[0]).call("FindCoordinator", 3, key="any", key_type=key_type)
        return [node for node in trio.nodes if node.id == reply.node_id and not reply.error_code]

    return eventually(find, 60)[0]


def standing(trio, topic):
    """All that an election, a fenced broker or a dropped follower would change."""
    client = trio.at(trio.nodes[0])
    (quorum,) = client.call("DescribeQuorum", 1, topics=QUORUM).topics[0].partitions
    partitions = trio.partitions(trio.nodes[0], topic).values()
    leaders = [(p.leader_id, p.leader_epoch, sorted(p.isr_nodes)) for p in partitions]
    return quorum.leader_id, quorum.leader_epoch, leaders


def test_a_jump_evicts_and_fences_nobody(trio):
    groups, transactions = coordinator(trio, 0), coordinator(trio, 1)
    others = [node for node in trio.nodes if node is not transactions]
    topic = trio.create(
        *[[transactions, *others]] * 3, *[[n, *(set(trio.nodes) - {n})] for n in others]
    )
    client = trio.at(groups)
    member = form(Member(trio.at(groups, "classic"), await_group(client, "classic")))
    consumer = Consumer(client, await_group(client, "consumers"), topic).join()
    converge([consumer], partitions_of(topic, 5))
    producers = [Producer(trio.at(transactions), protocol) for protocol in (1, 2)]
    before, epoch = standing(trio, topic), consumer.epoch

    # Ten days outlast every default, from a session to an idle transactional id.
    for days in [(10, 10, 10), (-10, -10, -10), (20, 0, -20)]:
        for producer in producers:
            producer.write(topic, b"before")
        for node, ahead in zip(trio.nodes, days, strict=True):
            jump(node, ahead * DAY_S)

        for producer in producers:
            producer.write(topic, b"after", partition=1)
            producer.write(topic, b"after", partition=2)
            producer.end(COMMIT)
        assert member.heartbeat() == Error.NONE
        assert (consumer.confirm(), consumer.epoch) == (partitions_of(topic, 5), epoch)
        assert standing(trio, topic) == before


def test_a_producer_s_retry_is_still_recognised_after_a_jump(trio):
    node = trio.nodes[0]
    topic, client = trio.create([node]), trio.at(node)
    stamp = {"producer_id": new_producer_id(client), "producer_epoch": 0, "base_sequence": 0}
    batch = build_batch([b"once"], **stamp)
    assert client.produce(topic, batch).base_offset == 0

    def is_remembered():
        wanted = [{"name": topic.name, "partition_indexes": [0]}]
        reply = client.call("DescribeProducers", 0, topics=wanted)
        return reply.topics[0].partitions[0].active_producers != []

    jumped = time.monotonic()
    set_clock(node, 10 * DAY_S)
    eventually(lambda: not is_remembered())
    assert time.monotonic() - jumped >= EXPIRY_CHECK_MS / 1000
