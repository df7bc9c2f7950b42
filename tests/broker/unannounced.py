"""Transactions that no coordinator knows of, which are quick to write by the thousand."""

from groups import (
    Error,
)
from harness import produce_fields
from records import TRANSACTIONAL, Record, build_batch
from transactions import (
    ABORT,
    COMMIT,
)

SETTINGS = {
    "transaction.state.log.num.partitions": 2,
    "offsets.topic.num.partitions": 1,
    "log.initial.task.delay.ms": 100,
    "log.retention.check.interval.ms": 100,
    "log.cleaner.backoff.ms": 100,
}
UNVERIFIED = {**SETTINGS, "transaction.partition.verification.enable": "false"}
# Enough for the oldest 4,096 to leave memory.
ROUNDS, PRODUCERS = 20, 500


def write_unannounced(client, topic, producers, epoch, record):
    """One transactional batch from each producer, of which no coordinator knows."""
    stamp = {"flags": TRANSACTIONAL, "producer_epoch": epoch, "base_sequence": 0}
    batches = [(0, build_batch([record], producer_id=n, **stamp)) for n in producers]
    reply = client.call("Produce", 9, transactional_id="any", **produce_fields(topic, batches))
    assert {p.error_code for p in reply.responses[0].partition_responses} == {Error.NONE}


def mark(client, topic, producers, epoch, outcome, coordinator_epoch=0):
    """The error codes of markers that are written by hand."""
    marker = {
        "producer_epoch": epoch,
        "transaction_result": outcome == COMMIT,
        "coordinator_epoch": coordinator_epoch,
        "topics": [{"name": topic.name, "partition_indexes": [0]}],
    }
    markers = [{"producer_id": n, **marker} for n in producers]
    reply = client.call("WriteTxnMarkers", 1, markers=markers)
    return {m.topics[0].partitions[0].error_code for m in reply.markers}


def write_many_aborts(client, topic):
    """Gives the values that were committed among them, by a producer that also aborts."""
    for epoch in range(0, 2 * ROUNDS, 2):
        write_unannounced(client, topic, range(PRODUCERS), epoch, Record(b"lost" * 20, b"0"))
        assert mark(client, topic, range(PRODUCERS), epoch, ABORT) == {Error.NONE}
        write_unannounced(client, topic, [0], epoch + 1, Record(b"%d" % epoch, b"%d" % epoch))
        assert mark(client, topic, [0], epoch + 1, COMMIT) == {Error.NONE}
    return [b"%d" % epoch for epoch in range(0, 2 * ROUNDS, 2)]


def abort_files(log_folder, topic):
    return list((log_folder / f"{topic.name}-0").glob("*.aborts"))
