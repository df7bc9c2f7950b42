"""Runs real clients on three nodes while something disturbs those, and audits the outcome."""

import shutil
import tempfile
from contextlib import contextmanager

from audit import (
    audit_idempotence,
    audit_offsets,
    audit_order,
    audit_places,
    audit_same,
    audit_transactions,
)
from client import eventually
from copiers import Echo, LibraryCopier, WireCopier
from faults import (
    PARTITIONS,
    SECONDS,
    SEED,
    SMALL_SEGMENTS,
    audit_replicas,
    batches_on_disk,
    end_offset,
)
from three_nodes import Trio
from workloads import (
    GROUP,
    TRANSACTION,
    Committer,
    Reader,
    WireWorker,
    Writer,
    coordinator,
    fetch_offset,
    reading,
    working,
)

READ_COMMITTED = 1


@contextmanager
def three_nodes(cluster):
    """Starts the cluster, and shows its logs and keeps its files if the test fails."""
    print(f"to repeat: FAULT_SEED={SEED} FAULT_SECONDS={SECONDS:g}")
    with cluster:
        trio = Trio(cluster)
        try:
            yield trio
            assert [node.id for node in trio.nodes if "panicked" in node.log.read_text()] == []
        except Exception:
            for node in trio.nodes:
                node.kill()
            kept = tempfile.mkdtemp(prefix="ringway-evidence-")
            shutil.copytree(cluster.folder, kept, dirs_exist_ok=True)
            print(f"the nodes' files are in {kept}")
            raise
        finally:
            for client in trio.clients.values():
                client.close()
            for node in trio.nodes:
                print(f"--- node {node.id}\n{node.log.read_text()[-20_000:]}")


def create_topic(trio, configs=SMALL_SEGMENTS):
    """Each node leads one partition."""
    placements = [trio.nodes[n:] + trio.nodes[:n] for n in range(PARTITIONS)]
    return trio.create(*placements, configs=configs)


def committers_of(trio, topic):
    """The groups' names hash to one partition of the offsets topic each."""
    return [Committer(trio, topic, group) for group in "abc"]


def end_offsets(trio, topic, **fields):
    return [end_offset(trio, topic, partition, **fields) for partition in range(PARTITIONS)]


def audit_writes(trio, topic, writers, reader, is_lossy):
    findings = audit_replicas(trio, topic)
    for partition in range(PARTITIONS):
        batches = batches_on_disk(trio.nodes[0], topic, partition)
        epochs = {r.offset: batch.producer_epoch for batch in batches for r in batch.records}
        stored = [
            (record.offset, *record.value.rstrip(b".").decode().split())
            for batch in batches
            for record in batch.records
        ]
        findings += audit_same("the log and its reader", [stored, reader.seen[partition]])
        for writer in writers:
            own = [(offset, int(number)) for offset, tag, number in stored if tag == writer.tag]
            told = writer.acknowledged[partition]
            required = [n for _, n in told]
            if is_lossy:
                copies = [(epochs[offset], n) for offset, n in own]
                findings += audit_idempotence(copies, required, writer.sent)
            else:
                findings += audit_order([n for _, n in own], required, writer.sent)
            # What a client was told of, it does not send again.
            last_copies = [(at, n) for n, at in {n: at for at, n in own}.items()]
            # librdkafka gives no offset for a batch whose success it infers from a later one's.
            placed = [(at, n) for at, n in told if at is not None and at >= 0]
            findings += audit_places(last_copies, placed)
    return findings


def assert_survives(trio, disturb, configs=SMALL_SEGMENTS, is_lossy=False):
    """Gives the number of records that were acknowledged.

    On a lossy network, a producer's pipelined batches arrive far enough apart for one to be
    refused and the next to be judged. See `audit_idempotence`.
    """
    topic = create_topic(trio, configs)
    # The second gives up on a frozen node, and so repeats batches that may have been stored.
    impatient = {"socket.timeout.ms": 1000, "request.timeout.ms": 500, "compression.type": "lz4"}
    writers = [Writer(trio, topic, "patient"), Writer(trio, topic, "impatient", impatient)]
    reader, committers = Reader(trio, topic), committers_of(trio, topic)
    with reading(reader):
        with working(*writers, *committers):
            disturb(topic)
        reader.read_to(end_offsets(trio, topic))

    findings = audit_writes(trio, topic, writers, reader, is_lossy)
    findings += [finding for c in committers for finding in audit_offsets(c.readings)]
    findings += [error for writer in writers for error in writer.errors]
    assert findings == [], findings
    return sum(len(told) for writer in writers for told in writer.acknowledged)


def committed_position(trio, group, topic):
    """Waits until no open transaction holds an offset of the group."""
    asker, key = WireWorker(trio), (GROUP, group)
    reply = eventually(
        lambda: asker.attempt(coordinator, key, lambda client: fetch_offset(client, group, topic))
    )
    asker.finish()
    assert reply.error_code == 0
    return reply.committed_offset


def has_ended(trio, transactional_id):
    """A transaction that wrote nothing holds no reader back, yet gets markers when it times out."""

    def describe(client):
        reply = client.call("DescribeTransactions", 0, transactional_ids=[transactional_id])
        return reply.transaction_states[0]

    asker = WireWorker(trio)
    found = asker.attempt(coordinator, (TRANSACTION, transactional_id), describe)
    asker.finish()
    return found and found.transaction_state in ("Empty", "CompleteCommit", "CompleteAbort")


def assert_transactions_survive(trio, disturb, echo_patience_s=0.1, configs=SMALL_SEGMENTS):
    """Gives the number of transactions that were committed."""
    source, sink = create_topic(trio, configs), create_topic(trio, configs)
    echo = Echo(trio, echo_patience_s)
    copiers = [
        LibraryCopier(trio, source, sink, "library"),
        WireCopier(trio, source, sink, "older", 1, echo),
        WireCopier(trio, source, sink, "newer", 2, echo),
    ]
    reader = Reader(trio, sink)
    with reading(reader):
        with working(Writer(trio, source, "input", pause_s=0.02), *copiers, echo):
            disturb()
        # What the loops left open must time out, and nothing else may hold a reader back.
        positions = [committed_position(trio, copier.tag, source) for copier in copiers]
        eventually(lambda: all(has_ended(trio, copier.tag) for copier in copiers))
        eventually(lambda: is_stable(trio, sink))
        reader.read_to(end_offsets(trio, sink))
    # One that starts now depends on the stored index of aborted transactions.
    with reading(Reader(trio, sink)) as latecomer:
        latecomer.read_to(end_offsets(trio, sink))

    findings = audit_replicas(trio, sink)
    for early, late in zip(reader.seen, latecomer.seen, strict=True):
        findings += audit_same("the two readers", [early, late])
    for copier, position in zip(copiers, positions, strict=True):
        copies = [
            [(int(number), int(offset)) for _, tag, number, offset in seen if tag == copier.tag]
            for seen in reader.seen
        ]
        found = audit_transactions(copies, copier.outcomes, position)
        findings += [f"{copier.tag}: {finding}" for finding in found]
    assert findings == [], findings
    return sum(copier.progress for copier in copiers)


def is_stable(trio, topic):
    return end_offsets(trio, topic, isolation_level=READ_COMMITTED) == end_offsets(trio, topic)


def assert_all_survive(trio, disturb):
    """Both sets of clients, on a lossy network. Gives the numbers of records and transactions.

    Segments roll only by time: at 64 KiB, the syncs of so many would saturate a small disk.
    """
    transactions = []

    def transact(_):
        transactions.append(assert_transactions_survive(trio, disturb, configs={}))

    return assert_survives(trio, transact, configs={}, is_lossy=True), *transactions
