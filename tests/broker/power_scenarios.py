"""What a node does while it is recorded. A scenario is given the recording and the bench."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import NamedTuple

from client import EARLIEST, LATEST, eventually
from harness import KIB
from power_cuts import PEER, VOTERS
from test_log_moves import move, wait_until_in
from three_nodes import PREFERRED
from transactions import ABORT, COMMIT

SCENARIOS = {}
SMALL = {"internal.segment.bytes": 12 * KIB}
FLUSHED = SMALL | {"flush.messages": 1}
COMPACTED = {
    "cleanup.policy": "compact",
    "internal.segment.bytes": 4 * KIB,
    "min.cleanable.dirty.ratio": 0.0,
    "delete.retention.ms": 0,
}
BUSY = {
    "log.initial.task.delay.ms": 0,
    "log.retention.check.interval.ms": 20,
    "log.flush.offset.checkpoint.interval.ms": 50,
    "log.cleaner.backoff.ms": 20,
}
# The recorded node is the only voter, so it can be started alone. It then leads whatever it has.
WITH_A_PEER = {
    "process.roles": "broker,controller",
    "controller.listener.names": "CONTROLLER",
    "auto.leader.rebalance.enable": "false",
    "unclean.leader.election.enable": "true",
    "broker.session.timeout.ms": 300_000,
    "replica.lag.time.max.ms": 300_000,
    "replica.high.watermark.checkpoint.interval.ms": 50,
}
HOUR_MS = 3_600_000


class Scenario(NamedTuple):
    work: Callable
    settings: dict
    # How many audits of any other scenario take as long as one of this.
    cost: int


def scenario(settings=None, cost=1):
    def register(work):
        SCENARIOS[work.__name__] = Scenario(work, settings or {}, cost)
        return work

    return register


@scenario({"log.dirs": "disk/a,disk/b", "metadata.log.max.record.bytes.between.snapshots": 400})
def metadata(recording, bench):
    """The first start, and changes to topics, among snapshots of the metadata."""
    recording.start()
    witness = recording.witness
    for life in range(2):
        for name in ("kept", "remade")[life:]:
            witness.create(name, FLUSHED)
            witness.write(name, 4 - life)
        for hours in range(1, 4):
            witness.configure("kept", "segment.ms", (3 * life + hours) * HOUR_MS)
        witness.delete("remade")
    recording.stop()


@scenario(BUSY)
def appends(recording, bench):
    """Appends and rolls, before and after a clean stop and a kill."""
    recording.start()
    witness, sizes = recording.witness, {"flushed": 2900, "lazy": 2900, "aligned": 4 * KIB}
    for name in sizes:
        witness.create(name, FLUSHED if name == "flushed" else SMALL)
    recording.cut_from_here()
    for end in (recording.stop, recording.node.kill, None):
        witness.write("flushed", 5, sizes["flushed"])
        with recording.mount.holding():
            for name in ("lazy", "aligned"):
                witness.write(name, 7, sizes[name])
        if end:
            end()
            recording.start()
    recording.stop()


@scenario(BUSY | {"log.flush.offset.checkpoint.interval.ms": HOUR_MS})
def deletions(recording, bench):
    """Retention of some segments and of all, and DeleteRecords within and beyond what is synced."""
    recording.start()
    witness = recording.witness
    for name in ("aged", "emptied", "trimmed", "outrun"):
        witness.create(name, SMALL if name == "outrun" else FLUSHED)
        witness.write(name, 10, timestamp=1000)
    witness.write("aged", 2)
    witness.delete_records("trimmed", 1)
    recording.cut_from_here()
    for name in ("aged", "emptied"):
        witness.amend(name, start_max=10)
        witness.configure(name, "retention.ms", HOUR_MS)
        topic = witness.topic(name)
        eventually(lambda it=topic: witness.client.list_offset(it, EARLIEST).offset == 10)
    witness.delete_records("trimmed", 7)
    with recording.mount.holding():
        witness.write("outrun", 7, timestamp=1000)
        witness.delete_records("outrun", 16)
    eventually(lambda: f"{12:020}.log" not in recording.names_in("a", "outrun-0"))
    witness.delete("trimmed")
    recording.stop()


def await_compaction(recording, name):
    def is_clean():
        names = sorted(recording.names_in("a", f"{name}-0"))
        active = [it for it in names if it.endswith(".log")][-1]
        return active.replace(".log", ".cleaned") in names

    eventually(is_clean)


@scenario(BUSY)
def compaction(recording, bench):
    """Passes that merge segments and drop tombstones, aborted records and markers."""
    recording.start()
    witness = recording.witness
    witness.create("keys", COMPACTED)
    witness.create("outcomes", COMPACTED | {"flush.messages": 1})
    recording.cut_from_here()
    for turn in range(3):
        for key in (b"once %d" % turn, b"a", b"b", b"a", b"doomed %d" % turn, b"b"):
            witness.write("keys", 1, 1200, key=key)
        witness.append("keys", witness.next_entry("keys", b"doomed %d" % turn))
        for epoch, outcome in enumerate((ABORT, COMMIT), 2 * turn):
            witness.begin("outcomes", [1, 2], epoch, b"%d" % (epoch % 4), 1000)
            witness.end("outcomes", [1, 2], epoch, outcome)
        await_compaction(recording, "keys")
        await_compaction(recording, "outcomes")
    recording.stop()


@scenario(BUSY)
def transactions(recording, bench):
    """Transactions that span segments."""
    recording.start()
    witness = recording.witness
    witness.create("flushed", FLUSHED)
    witness.create("lazy", SMALL)
    recording.cut_from_here()
    for epoch, outcome in enumerate((ABORT, COMMIT, ABORT)):
        for name in ("flushed", "lazy"):
            with recording.mount.holding() if name == "lazy" else nullcontext():
                witness.begin(name, [1, 2], epoch, None, 5000)
                witness.end(name, [1], epoch, outcome)
                witness.write(name)
                witness.end(name, [2], epoch, COMMIT - outcome)
    recording.stop()


@scenario(cost=15)
def aborts(recording, bench):
    """The oldest 4,096 aborts go to a file of their own, once there are twice as many."""
    recording.start()
    witness = recording.witness
    witness.create("many", {"flush.messages": 1})
    for epoch, count in enumerate([91] * 90 + [4]):
        recording.cut_from_here()
        witness.begin("many", range(count), epoch, None, 80)
        witness.end("many", range(count), epoch, ABORT)
    eventually(lambda: any(".aborts" in it for it in recording.names_in("a", "many-0")))
    recording.stop()


@scenario(BUSY | {"log.dirs": "disk/a,disk/b"})
def moves(recording, bench):
    """A partition goes to the other log folder and back, while it is written."""
    recording.start()
    witness = recording.witness
    witness.create("moved", FLUSHED)
    witness.write("moved", 5)
    witness.delete_records("moved", 1)
    recording.cut_from_here()
    for _ in range(2):
        target = recording.node.disk / ("b" if recording.names_in("a", "moved-0") else "a")
        assert move(witness.client, "moved", target) == {0}
        witness.write("moved", 2)
        wait_until_in(witness.client, witness.topic("moved"), target)
        witness.write("moved")
    recording.stop()


def hand_over(witness, name, replicas):
    placed = [{"name": name, "partitions": [{"partition_index": 0, "replicas": replicas}]}]
    reply = witness.client.call("AlterPartitionReassignments", 0, topics=placed)
    assert reply.responses[0].partitions[0].error_code == 0, reply
    wanted = [{"topic": name, "partitions": [0]}]
    reply = witness.client.call("ElectLeaders", 2, election_type=PREFERRED, topic_partitions=wanted)
    assert reply.replica_election_results[0].partition_result[0].error_code == 0, reply


def await_committed(witness, name):
    topic, end = witness.topic(name), len(witness[name].written)
    eventually(lambda: witness.client.list_offset(topic, LATEST).offset == end, 90)


def end_of_first_epoch(client, name):
    wanted = [{"topic": name, "partitions": [{"partition": 0, "leader_epoch": 0}]}]

    def answer():
        reply = client.call("OffsetForLeaderEpoch", 4, replica_id=-1, topics=wanted)
        return [it.end_offset for it in reply.topics[0].partitions if not it.error_code]

    return eventually(answer, 90)[0]


@scenario(BUSY | WITH_A_PEER)
def truncation(recording, bench):
    """A deposed leader cuts its log and copies the new one. Later it begins again at its start."""
    recording.start()
    witness, voters = recording.witness, recording.node.settings[VOTERS]
    joining = {"node.id": PEER, "process.roles": "broker", VOTERS: voters}
    with bench.node(WITH_A_PEER | joining) as peer:
        peer.start()
        settings = {"within": {"flush.messages": 1}, "lazy": {}, "across": FLUSHED, "behind": SMALL}
        for name in settings:
            witness.create(name, settings[name], [1, PEER])
            witness.write(name, 7 if name == "behind" else 2)
            await_committed(witness, name)
        peer.pause()
        for name in ("within", "lazy", "across"):
            witness.write(name, 8)
            witness.amend(name, synced_offset=min(2, witness[name].synced_offset))
        recording.cut_from_here()
        for name in settings:
            hand_over(witness, name, [PEER, 1])
        peer.resume()

        witness.client = peer.connect()
        for name in settings:
            # The fetch that was waiting when it froze may have brought it some more.
            old, shared = witness[name], end_of_first_epoch(witness.client, name)
            witness.expect(name, old, replace(old, written=old.written[:shared]))
            witness.write(name, 2)
        for name in settings:
            await_committed(witness, name)
            if "flush.messages" in settings[name]:
                witness.expect(
                    name, replace(witness[name], synced_offset=len(witness[name].written))
                )
        recording.stop()

        old = witness["behind"]
        witness.expect("behind", replace(old, synced_offset=0), replace(old, synced_offset=0))
        witness.write("behind", 4)
        witness.delete_records("behind", 11)
        recording.start()
        eventually(lambda: f"{11:020}.log" in recording.names_in("a", "behind-0"), 90)
        eventually(lambda: witness.client.fetch(witness.topic("behind"), 12).get("records"), 90)
        recording.stop()
