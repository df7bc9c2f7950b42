"""Descriptors, lanes, connections, socket buffers and the page cache, each in short supply."""

import os
import random
import resource
import select
import threading
from pathlib import Path

import pytest

from client import eventually
from harness import (
    IO_MODES,
    KIB,
    MIB,
    Load,
    error_codes,
    fetch_fields,
    is_served,
    produce_fields,
    produce_to_all,
    values,
)
from records import Record, build_batch, now_ms, parse_batches


def fetched_values(reply):
    partitions = reply.responses[0].partitions
    assert {partition.error_code for partition in partitions} == {0}
    return [
        [record.value for batch in parse_batches(partition.records) for record in batch.records]
        for partition in partitions
    ]


def fill(client, topic, batches, size_bytes):
    written = [random.Random(number).randbytes(size_bytes) for number in range(batches)]
    for value in written:
        assert client.produce(topic, build_batch([value])).error_code == 0
    return written


def unsent_bytes(broker, client):
    """What the kernel holds of the broker's replies to this client."""
    ends = (f":{broker.port:04X}", f":{client.socket.getsockname()[1]:04X}")
    rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()]
    (row,) = [row for row in rows if (row[1][-5:], row[2][-5:]) == ends]
    return int(row[4].partition(":")[0], 16)


@pytest.mark.parametrize("io_mode", IO_MODES)
@pytest.mark.parametrize("configs", [{}, {"flush.messages": 1}, {"segment.ms": 1}], ids=str)
def test_many_partitions_need_few_descriptors(start, io_mode, configs):
    broker = start({"ringway.shards": 2, "ringway.log.io.mode": io_mode}, {"nofile": 200})
    client = broker.connect()
    topic = client.create_topic(300, configs=configs)
    value = bytes(20 * KIB)
    for age_ms in [2000, 1000]:
        produce_to_all(
            client, topic, 300, build_batch([Record(value, timestamp=now_ms() - age_ms)])
        )

    # An unsent reply must not keep the descriptors from the others.
    stalled = broker.connect_slow_reader()
    stalled.send("Fetch", 12, **fetch_fields(topic, range(300), 30 * KIB))
    select.select([stalled.socket], [], [], 90)
    produce_to_all(client, topic, 300, build_batch([b"more"]))
    assert [found[0] for found in fetched_values(stalled.receive())] == [value] * 300

    broker.stop()
    assert broker.process.returncode == 0
    assert values(broker.restart(), topic, 299) == [value, value, b"more"]


def test_a_log_that_rolls_faster_than_the_disk_syncs_keeps_few_segments_waiting(start):
    broker = start()
    client = broker.connect()
    topic = client.create_topic(configs={"segment.ms": 1})
    began_ms = now_ms() - 10_000
    batches = [(0, build_batch([Record(b"", timestamp=began_ms + 10 * n)])) for n in range(100)]
    assert error_codes(client.call("Produce", 9, **produce_fields(topic, batches))) == {0}
    segments = broker.segments(topic)
    assert len(segments) == 100
    assert sum(not path.with_suffix(".summary").exists() for path in segments) <= 16 + 1


def test_a_snapshot_of_the_metadata_waits_for_a_descriptor(start):
    broker = start({"metadata.log.max.record.bytes.between.snapshots": 1})
    client = broker.connect()
    client.create_topic()
    usual = resource.prlimit(broker.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(broker.pid, resource.RLIMIT_NOFILE, (4, usual[1]))
    relief = threading.Timer(1, resource.prlimit, (broker.pid, resource.RLIMIT_NOFILE, usual))
    relief.start()
    topics = [client.create_topic() for _ in range(10)]
    relief.join()
    assert client.produce(topics[-1], build_batch([b"stored"])).error_code == 0


def test_connections_leave_descriptors_for_the_log(start):
    broker = start({"ringway.shards": 2, "socket.listen.backlog.size": 300}, {"nofile": 200})
    client = broker.connect()
    topic = client.create_topic(100)
    for _ in range(120):
        broker.connect()
    broker.wait_for_line("ulimit -n")
    produce_to_all(client, topic, 100, build_batch([b"stored"]))


@pytest.mark.parametrize("io_mode", IO_MODES)
def test_lanes_of_one_request_lose_and_reorder_nothing(start, io_mode):
    broker = start({"queued.max.requests": 1, "ringway.shards": 8, "ringway.log.io.mode": io_mode})
    client = broker.connect()
    load = Load(broker, client.create_topic(8), 8, producers=8, requests=40)
    load.join()
    assert (len(load.acknowledged), load.refusals) == (8 * 8 * 40, [])
    load.assert_stored(client)
    for partition in range(8):
        sent = [value.split()[:2] for value in values(client, load.topic, partition)]
        for producer in {producer for producer, _ in sent}:
            assert [int(request) for by, request in sent if by == producer] == list(range(40))


@pytest.mark.parametrize("api", ["Fetch", "ListOffsets"])
def test_a_very_wide_request_lets_others_on_its_shard_be_answered(start, api):
    broker = start({"ringway.shards": 1, "ringway.memory.bytes": 1024 * MIB}, {"data": 2048 * MIB})
    wide, other, indexes = broker.connect(), broker.connect(), range(1, 120_000)
    topic = other.create_topic()
    if api == "Fetch":
        wide.send(api, 4, **fetch_fields(topic, indexes))
    else:
        wanted = [{"partition_index": index, "timestamp": -1} for index in indexes]
        wide.send(api, 1, replica_id=-1, topics=[{"name": topic.name, "partitions": wanted}])
    answered = 0
    while not select.select([wide.socket], [], [], 0)[0]:
        answered += is_served(other)
    assert answered >= 5


def test_a_connection_beyond_max_connections_waits_for_a_place(start):
    broker = start({"max.connections": 2})
    first, second, third = (broker.connect() for _ in range(3))
    assert is_served(first) and is_served(second)
    third.send("ApiVersions", 0)
    broker.wait_for_line("max.connections")
    assert is_served(first)
    assert select.select([third.socket], [], [], 0)[0] == []
    first.close()
    assert third.receive().error_code == 0


def test_an_address_gets_its_own_number_of_connections(start):
    overrides = {"max.connections.per.ip.overrides": "127.0.0.1:100,127.0.0.3:2"}
    broker = start({"max.connections.per.ip": 1} | overrides)
    assert [is_served(broker.connect_from("127.0.0.2")) for _ in range(2)] == [True, False]
    assert [is_served(broker.connect_from("127.0.0.3")) for _ in range(3)] == [True, True, False]
    broker.wait_for_line("max.connections.per.ip")
    broker.hang_up()
    eventually(lambda: is_served(broker.connect_from("127.0.0.2")))


def test_small_socket_buffers_bound_what_the_kernel_holds_and_still_carry_everything(start):
    broker = start({"socket.send.buffer.bytes": 16 * KIB, "socket.receive.buffer.bytes": 64 * KIB})
    client = broker.connect()
    topic = client.create_topic()
    written = fill(client, topic, 2, 400 * KIB)
    reader = broker.connect_slow_reader()
    reader.send("Fetch", 12, **fetch_fields(topic, [0]))
    eventually(lambda: unsent_bytes(broker, reader) > 4 * KIB)
    assert is_served(client)
    # Linux doubles the setting, and may go beyond that by one packet.
    assert unsent_bytes(broker, reader) <= 32 * KIB + 64 * KIB
    assert fetched_values(reader.receive()) == [written]


@pytest.mark.parametrize("io_mode", IO_MODES)
def test_a_fetch_in_an_older_segment_does_not_wait_for_bytes_that_cannot_come(start, io_mode):
    client = start({"ringway.log.io.mode": io_mode}).connect()
    topic = client.create_topic(configs={"segment.bytes": MIB})
    # In direct mode, this has the writes kept in memory.
    client.fetch(topic, 0)
    written = fill(client, topic, 2, 600 * KIB)
    fields = fetch_fields(topic, [0], min_bytes=2 * MIB, max_wait_ms=2**30)
    assert fetched_values(client.call("Fetch", 12, **fields)) == [written[:1]]


def test_records_that_left_the_page_cache_are_read_from_the_disk(start):
    broker = start()
    client = broker.connect()
    topic = client.create_topic(configs={"segment.bytes": MIB})
    written = fill(client, topic, 100, 30 * KIB)
    for dropped_from in [0, 300 * KIB]:
        for path in broker.segments(topic):
            with path.open("rb") as segment:
                os.fsync(segment.fileno())
                os.posix_fadvise(segment.fileno(), dropped_from, 0, os.POSIX_FADV_DONTNEED)
        assert parse_batches(client.fetch(topic, 99).records)[0].records[0].value == written[99]
        assert values(client, topic) == written


@pytest.mark.parametrize("io_mode", IO_MODES)
def test_a_slow_reader_gets_its_whole_reply_though_the_topic_is_deleted_meanwhile(start, io_mode):
    broker = start({"ringway.shards": 1, "ringway.log.io.mode": io_mode})
    client = broker.connect()
    topic = client.create_topic(4)
    written = [random.Random(number).randbytes(900 * KIB) for number in range(3)]
    for value in written:
        produce_to_all(client, topic, 4, build_batch([value]))
    reader = broker.connect_slow_reader()
    reader.send("Fetch", 12, **fetch_fields(topic, range(4), 4 * MIB))
    select.select([reader.socket], [], [], 90)

    client.call("DeleteTopics", 5, topic_names=[topic.name], timeout_ms=30_000)
    eventually(lambda: not list(broker.data.glob("topic-*")))
    assert fetched_values(reader.receive()) == [written] * 4


def test_a_client_that_reads_nothing_does_not_hold_up_the_stop(start):
    broker = start()
    client = broker.connect()
    topic = client.create_topic()
    fill(client, topic, 8, 900 * KIB)
    reader = broker.connect_slow_reader()
    reader.send("Fetch", 12, **fetch_fields(topic, [0], 8 * MIB))
    client.send("Fetch", 12, **fetch_fields(topic, [0], offset=8, min_bytes=1, max_wait_ms=2**30))
    select.select([reader.socket], [], [], 90)
    broker.stop()
    assert broker.process.returncode == 0
