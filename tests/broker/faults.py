"""Three real nodes, and a seeded schedule of what happens to them.

FAULT_SEED and FAULT_SECONDS choose the schedule. The seed fixes the faults and their lengths, but
not how the processes interleave.
"""

import os
import random
import time
from datetime import UTC, datetime

from audit import audit_same
from client import LATEST, eventually
from harness import IO_MODES, KIB, MIB
from records import parse_batches

SEED = int(os.environ.get("FAULT_SEED", "1"))
SECONDS = float(os.environ.get("FAULT_SECONDS", "20"))
PARTITIONS = 3
SMALL_SEGMENTS = {"internal.segment.bytes": 64 * KIB}
SETTINGS = {
    "ringway.log.io.mode": lambda node: IO_MODES[node.id % 2],
    "ringway.shards": lambda node: min(node.id, 2),
    "ringway.memory.bytes": 128 * MIB,
    "min.insync.replicas": 2,
    # Short, so that a pause of two seconds has every consequence that a long one has.
    "broker.heartbeat.interval.ms": 200,
    "broker.session.timeout.ms": 1200,
    "controller.quorum.fetch.timeout.ms": 800,
    "controller.quorum.election.timeout.ms": 500,
    "replica.lag.time.max.ms": 1000,
    "replica.fetch.wait.max.ms": 200,
    "replica.high.watermark.checkpoint.interval.ms": 500,
    "leader.imbalance.check.interval.seconds": 1,
    "metadata.log.max.record.bytes.between.snapshots": 4 * KIB,
    "offsets.topic.num.partitions": PARTITIONS,
    "transaction.state.log.num.partitions": PARTITIONS,
    # So that the coordinators' logs roll and are compacted too.
    "log.roll.ms": 2000,
    "log.cleaner.backoff.ms": 500,
}


def note(event):
    """For the report of a failure, on the clock of the nodes' logs."""
    print(f"{datetime.now(UTC):%T.%f} {event}")


class Schedule:
    """Each fault ends with all nodes running, but the next does not wait for them to catch up."""

    def __init__(self, trio):
        self.trio, self.random, self.deck = trio, random.Random(SEED), []

    def faults(self):
        return [
            self.kill_one,
            self.freeze_one,
            self.kill_all,
            self.kill_ahead_of_frozen_followers,
            self.kill_in_turn,
            self.stop_one,
            self.kill_while_starting,
        ]

    def run(self, seconds=SECONDS):
        # Counted, not timed, so that a slow machine meets the same faults. One takes about 3 s.
        for _ in range(max(1, round(seconds / 3))):
            self.deck = self.deck or self.random.sample(self.faults(), len(self.faults()))
            self.wait(0.5, 1.5)
            self.deck.pop()(*self.random.sample(self.trio.nodes, 3))
            self.assert_none_died()
        self.trio.revive()

    def kill_one(self, node, *_):
        self.do("kill", node)
        self.wait(0, 2)
        self.launch(node)

    def stop_one(self, node, *_):
        node.wait_ready()
        self.do("stop", node)
        assert node.process.returncode == 0
        self.wait(0, 1)
        self.launch(node)

    def freeze_one(self, node, *_):
        self.do("pause", node)
        self.wait(1, 3)
        self.do("resume", node)

    def kill_all(self, *nodes):
        self.do("pause", *nodes)
        self.do("kill", *nodes)
        for node in nodes:
            self.launch(node)
            self.wait(0, 0.7)

    def kill_ahead_of_frozen_followers(self, node, *others):
        """Leaves it with records that no one else has, which it must cut when it returns."""
        self.do("pause", *others)
        self.wait(0.3, 0.7)
        self.do("kill", node)
        self.do("resume", *others)
        self.wait(1, 2)
        self.launch(node)

    def kill_in_turn(self, *nodes):
        """The first to die lacks the most, and is the first to return."""
        for node in nodes:
            self.do("kill", node)
            self.wait(0.1, 0.7)
        for node in nodes:
            self.launch(node)
            self.wait(0, 1)

    def kill_while_starting(self, node, *_):
        for _ in range(3):
            self.do("kill", node)
            self.launch(node)
            self.wait(0, 0.6)

    def launch(self, node):
        mode, shards = self.random.choice(IO_MODES), self.random.randint(1, 3)
        lines = node.config.read_text().splitlines()
        kept = [x for x in lines if not x.startswith(("ringway.log.io.mode=", "ringway.shards="))]
        chosen = [f"ringway.log.io.mode={mode}", f"ringway.shards={shards}"]
        node.config.write_text("\n".join(kept + chosen) + "\n")
        self.do("launch", node)

    def do(self, action, *nodes):
        note(f"{action} {[node.id for node in nodes]}")
        for node in nodes:
            assert action == "launch" or node.running, f"node {node.id} ended by itself"
            getattr(node, action)()

    def wait(self, shortest_s, longest_s):
        time.sleep(self.random.uniform(shortest_s, longest_s))

    def assert_none_died(self):
        assert [node.id for node in self.trio.nodes if not node.running] == []


def batches_on_disk(node, topic, partition):
    """The batches in a replica's files, without the zeros that direct writes leave after them."""
    batches = []
    for file in sorted((node.data / f"{topic.name}-{partition}").glob("*.log")):
        data, end = file.read_bytes(), 0
        while length := int.from_bytes(data[end + 8 : end + 12]):
            end += 12 + length
        batches += parse_batches(data[:end])
    return batches


def end_offset(trio, topic, partition, **fields):
    """The leader's answer, once all three replicas are in sync."""

    def answer():
        leader = trio.settle(topic, partition, isr=trio.nodes)
        reply = trio.at(leader).list_offset(topic, LATEST, partition, **fields)
        return None if reply.error_code else reply

    return eventually(answer).offset


def audit_replicas(trio, topic):
    """Compares the files, once nothing is being written and the followers have caught up."""
    findings = []
    for partition in range(PARTITIONS):
        end = end_offset(trio, topic, partition)
        logs = [batches_on_disk(node, topic, partition) for node in trio.nodes]
        prints = [[(b.base_offset, b.leader_epoch, hash(b.raw)) for b in log] for log in logs]
        findings += audit_same(f"replicas of partition {partition}", prints)
        if (held := sum(len(batch.records) for batch in logs[0])) != end:
            findings.append(f"partition {partition} holds {held} records and ends at {end}")
    return findings
