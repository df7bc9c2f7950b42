"""Transactions on one node: many aborts, restarts, deleted topics and an operator's abort."""

import pytest

from client import LATEST, eventually
from groups import (
    COMPACT_SOON,
    Error,
    await_group,
    commit,
    committed,
    compact_until,
    delete_group,
    new_group,
    offset_entry,
)
from harness import IO_MODES, MIB, produce_fields
from records import TRANSACTIONAL, Record, build_batch
from tools import tool
from transactions import (
    ABORT,
    COMMIT,
    READ_COMMITTED,
    Producer,
    aborted,
    committed_values,
    stable_offset,
)
from unannounced import (
    PRODUCERS,
    SETTINGS,
    UNVERIFIED,
    abort_files,
    mark,
    write_many_aborts,
    write_unannounced,
)


@pytest.mark.parametrize("mode", IO_MODES)
def test_aborts_that_left_memory_survive_a_crash_and_their_files_loss_until_retention(start, mode):
    broker = start({**UNVERIFIED, "ringway.log.io.mode": mode})
    client = broker.connect()
    topic = client.create_topic(configs={"segment.bytes": MIB})
    kept = write_many_aborts(client, topic)
    eventually(lambda: abort_files(broker.data, topic))
    few = client.fetch(topic, 0, isolation_level=READ_COMMITTED, max_bytes=20_000)
    assert 100 < len(aborted(few)) < 200, "the list follows the records"
    broker.kill()
    assert committed_values(broker.restart(), topic, max_bytes=20_000) == kept

    broker.stop()
    eventually(lambda: abort_files(broker.data, topic))[0].unlink()
    client = broker.restart()
    assert committed_values(client, topic, max_bytes=20_000) == kept
    client.produce(topic, build_batch([b"last"]))
    eventually(lambda: abort_files(broker.data, topic))
    everything = [{"name": topic.name, "partitions": [{"partition_index": 0, "offset": -1}]}]
    client.call("DeleteRecords", 2, topics=everything, timeout_ms=30_000)
    eventually(lambda: not abort_files(broker.data, topic))


def test_compaction_forgets_an_abort_before_it_removes_its_marker(start):
    broker = start(UNVERIFIED)
    client = broker.connect()
    topic = client.create_topic(configs={**COMPACT_SOON, "delete.retention.ms": 0})
    write_unannounced(client, topic, [PRODUCERS], 0, Record(b"holds the cleaner back", b"open"))
    kept = write_many_aborts(client, topic)
    eventually(lambda: abort_files(broker.data, topic))
    mark(client, topic, [PRODUCERS], 0, ABORT)
    # At most each producer's last batch and marker stay, as headers.
    compact_until(client, topic, lambda: len(client.read_batches(topic)) < 3 * PRODUCERS)
    assert not abort_files(broker.data, topic)
    broker.kill()
    assert [value for value in committed_values(broker.restart(), topic) if value] == kept


def test_the_operators_tool_aborts_a_transaction_that_no_coordinator_knows(start):
    broker = start(UNVERIFIED)
    client = broker.connect()
    topic = client.create_topic()
    write_unannounced(client, topic, [7], 3, b"stray")
    client.produce(topic, build_batch([b"held back"]))
    assert mark(client, topic, [7], 2, ABORT) == {Error.INVALID_PRODUCER_EPOCH}
    assert mark(client, topic, [-1], 0, ABORT) == {Error.INVALID_REQUEST}
    abort = f"abort --topic {topic.name} --partition 0 --start-offset 0"
    tool("kafka-transactions", broker.address, abort)
    assert committed_values(client, topic) == [b"held back"]


def test_a_transaction_ends_although_one_of_its_topics_is_gone(start):
    client = start(SETTINGS).connect()
    doomed, topic, producer = client.create_topic(), client.create_topic(), Producer(client, 2)
    producer.write(doomed, b"a")
    producer.write(topic, b"b")
    client.call("DeleteTopics", 5, topic_names=[doomed.name], timeout_ms=30_000)
    producer.end(COMMIT)
    assert committed_values(client, topic) == [b"b"]


def test_the_next_transaction_is_not_sent_away_while_markers_are_written(start):
    settings = {
        "log.flush.interval.messages": 1,
        "add.partitions.to.txn.retry.backoff.max.ms": 60_000,
    }
    client = start({**SETTINGS, **settings}).connect()
    topic, producer = client.create_topic(), Producer(client, 2)
    for epoch in range(20):
        stamp = {"producer_id": producer.id, "producer_epoch": epoch}
        for sequence in range(3):
            batch = build_batch([b"a"], flags=TRANSACTIONAL, base_sequence=sequence, **stamp)
            fields = produce_fields(topic, [(0, batch)])
            client.send("Produce", 12, transactional_id=producer.name, **fields)
        client.send("EndTxn", 5, transactional_id=producer.name, committed=True, **stamp)
        offsets = [client.receive().responses[0].partition_responses[0].base_offset for _ in "abc"]
        assert offsets == [4 * epoch + sequence for sequence in range(3)]
        assert client.receive().error_code == Error.NONE
    eventually(
        lambda: stable_offset(client, topic) == client.list_offset(topic, LATEST).offset == 80
    )


def test_of_the_offsets_that_count_the_last_written_wins_also_after_a_crash(start):
    broker = start(SETTINGS)
    client = broker.connect()
    topic = client.create_topic()
    later_wins, later_aborts, overruled, deleted = groups = [new_group(client) for _ in range(4)]
    first, second, third = (Producer(client, 2) for _ in range(3))
    for group in groups:
        assert first.send_offset(group, topic, 1) == Error.NONE
    second.send_offset(later_wins, topic, 2)
    third.send_offset(later_aborts, topic, 3)
    commit(client, overruled, offset_entry(topic, 4))
    assert delete_group(client, deleted) == Error.NONE
    for producer, outcome in [(second, COMMIT), (third, ABORT), (first, COMMIT)]:
        producer.end(outcome)
    assert [committed(client, group, topic) for group in groups] == [2, 1, 4, -1]
    broker.kill()
    client = broker.restart()
    assert [committed(client, await_group(client, g), topic) for g in groups] == [2, 1, 4, -1]
