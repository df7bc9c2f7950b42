"""Transactions whose coordinator and partitions are on different nodes, which die."""

import pytest

from client import eventually, unique
from cluster import Cluster
from groups import COMPACT_SOON, Error, compact_until, find_coordinator, run_the_cleaner
from records import Record
from three_nodes import PREFERRED
from transactions import (
    ABORT,
    COMMIT,
    PROTOCOLS,
    Producer,
    committed_values,
    marker,
    stable_offset,
)

SETTINGS = {
    "auto.leader.rebalance.enable": "false",
    "transaction.state.log.num.partitions": 3,
    "log.cleaner.backoff.ms": 100,
    "ringway.memory.bytes": 256 << 20,
}


@pytest.fixture(scope="module")
def three_nodes():
    with Cluster("ringway", nodes=3, settings=SETTINGS) as running:
        yield running


class Roaming(Producer):
    """A producer that sends each request to the node that it is for."""

    def __init__(self, trio, protocol, **options):
        self.trio, self.name = trio, unique("transactional")
        super().__init__(trio.at(self.coordinator()), protocol, self.name, **options)

    def coordinator(self):
        def found():
            reply = find_coordinator(self.trio.at(self.trio.live[0]), self.name, key_type=1)
            return [node for node in self.trio.live if node.id == reply.node_id]

        return eventually(found, 60)[0]

    def follow_coordinator(self):
        self.client = self.trio.at(self.coordinator())

    def produce(self, topic, *items, partition=0, **more):
        self.client = self.trio.at(self.trio.settle(topic, partition))
        try:
            return super().produce(topic, *items, partition=partition, **more)
        finally:
            self.follow_coordinator()


def everywhere(trio, topic):
    """What a reader of committed data gets from each partition."""
    return [committed_values(trio.at(trio.settle(topic, n)), topic, n) for n in range(3)]


def spread_topic(trio):
    return trio.create(*(trio.nodes[n:] + trio.nodes[:n] for n in range(3)))


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_every_replica_knows_what_was_aborted_and_fences_a_zombie(trio, protocol):
    topic, producer = spread_topic(trio), Roaming(trio, protocol)
    for value, outcome in [(b"aborted", ABORT), (b"kept", COMMIT)]:
        for partition in range(3):
            producer.write(topic, value, partition=partition)
        producer.end(outcome)
    replicas = [trio.at(node) for node in trio.nodes]
    eventually(lambda: all(committed_values(at, topic, start=0) == [b"kept"] for at in replicas))
    producer.init()
    refusals = {producer.produce(topic, b"late", partition=n).error_code for n in range(3)}
    assert refusals == {Error.INVALID_PRODUCER_EPOCH}


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_decision_outlives_a_coordinator_that_could_not_write_its_markers(trio, protocol):
    producer = Roaming(trio, protocol)
    coordinator = producer.coordinator()
    others = [node for node in trio.nodes if node is not coordinator]
    topic, lonely = spread_topic(trio), trio.create(others[:1])
    for partition in range(3):
        producer.write(topic, b"a", partition=partition)
    producer.write(lonely, b"a")
    others[0].stop()
    producer.decide(COMMIT)
    assert producer.describe().transaction_state == "PrepareCommit"
    coordinator.kill()
    trio.revive()
    eventually(lambda: committed_values(trio.at(trio.settle(lonely)), lonely) == [b"a"], 60)
    eventually(lambda: everywhere(trio, topic) == [[b"a"]] * 3)
    producer.follow_coordinator()
    producer.await_state("CompleteCommit")


def test_an_open_transaction_moves_with_its_coordinator_and_its_leader(trio):
    topic, producer = spread_topic(trio), Roaming(trio, 2)
    for partition in range(3):
        producer.write(topic, b"before", partition=partition)
    producer.coordinator().kill()
    assert everywhere(trio, topic) == [[]] * 3
    for partition in range(3):
        producer.write(topic, b"after", partition=partition)
    producer.end(COMMIT)
    assert everywhere(trio, topic) == [[b"before", b"after"]] * 3


def test_a_replica_that_loses_a_marker_has_the_transaction_open_again(trio):
    producer = Roaming(trio, 1)
    first, second = (node for node in trio.nodes if node is not producer.coordinator())
    topic = trio.create([first, second], configs={"unclean.leader.election.enable": "true"})
    producer.write(topic, b"a")
    second.stop()
    trio.settle(topic, isr=[first])
    by_hand = {"producer_id": producer.id, "producer_epoch": producer.epoch}
    by_hand["topics"] = [{"name": topic.name, "partition_indexes": [0]}]
    trio.at(first).call("WriteTxnMarkers", 1, markers=[by_hand])
    assert stable_offset(trio.at(first), topic) == 2
    first.kill()
    second.start()
    trio.settle(topic, leaders=[second])
    trio.revive()
    trio.settle(topic, isr=[first, second])
    assert trio.elect(topic, PREFERRED) == Error.NONE
    assert stable_offset(trio.at(trio.settle(topic, leaders=[first])), topic) == 0
    producer.follow_coordinator()
    producer.end(COMMIT)
    assert committed_values(trio.at(first), topic) == [b"a"]


def test_compaction_keeps_a_marker_until_every_replica_has_it(trio):
    producer = Roaming(trio, 1)
    leader = producer.coordinator()
    absent = next(node for node in trio.nodes if node is not leader)
    topic = trio.create([leader, absent], configs={**COMPACT_SOON, "delete.retention.ms": 0})
    client = trio.at(leader)
    producer.write(topic, Record(b"aborted", b"one"))
    absent.stop()
    trio.settle(topic, isr=[leader])
    producer.end(ABORT)
    producer.write(topic, Record(b"kept", b"other"))
    producer.end(COMMIT)
    for _ in range(6):
        run_the_cleaner(client, topic)
    trio.revive()
    trio.settle(topic, isr=[leader, absent])
    replica = trio.at(absent)
    copied = eventually(lambda: list(filter(None, committed_values(replica, topic, start=0))))
    assert copied == [b"kept"]
    compact_until(client, topic, lambda: ABORT not in map(marker, client.read_batches(topic)))
