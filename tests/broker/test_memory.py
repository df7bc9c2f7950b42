"""No client can take the broker far beyond ringway.memory.bytes, or keep others out for good.

Each broker runs under a hard cap, so a fault here ends the broker and not the machine.
"""

import contextlib
import select
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import zstandard

from client import LATEST, eventually
from harness import (
    IO_MODES,
    KIB,
    MIB,
    create_wide_topic,
    error_codes,
    fetch_fields,
    is_closed,
    is_served,
    produce_fields,
    produce_to_all,
    values,
)
from records import CODECS, build_batch, parse_batches

BUDGET_MIB = 64
# What the allocator keeps for later, and what each connection and partition costs.
PEAK_MAX_MIB = 2 * BUDGET_MIB
# With this budget, a request may have 12 MiB and 8,192 list elements.
WIDE = 8000


@pytest.fixture
def capped(start):
    """Starts a broker, and afterwards sees that it kept to its budget and still serves."""
    started = []

    def start_capped(io_mode="page-cache"):
        settings = {
            "ringway.memory.bytes": BUDGET_MIB * MIB,
            "ringway.shards": 2,
            "ringway.log.io.mode": io_mode,
            "socket.listen.backlog.size": 1000,
            # What the kernel takes of a reply is no longer the broker's to count.
            "socket.send.buffer.bytes": 64 * KIB,
        }
        broker = start(settings, {"data": 2048 * MIB})
        started.append((broker, broker.memory_mib()))
        return broker

    yield start_capped
    ((broker, idle_mib),) = started
    broker.hang_up()
    assert_well_behaved_client_is_served(broker)
    assert broker.memory_mib("VmHWM") - idle_mib < PEAK_MAX_MIB


def assert_well_behaved_client_is_served(broker):
    client = broker.connect()
    topic = client.create_topic()
    assert client.produce(topic, build_batch([b"served"])).error_code == 0
    assert eventually(lambda: values(client, topic)) == [b"served"]


def send_what_fits(clients, data):
    """Sends to all at once, until each has sent all or the broker has stopped reading them."""
    left = {client.socket.fileno(): (client.socket, memoryview(data)) for client in clients}
    poll = select.poll()
    for descriptor in left:
        poll.register(descriptor, select.POLLOUT)
    while left and (ready := poll.poll(500)):
        for descriptor, _ in ready:
            sender, rest = left.pop(descriptor)
            with contextlib.suppress(ConnectionError):
                if rest := rest[sender.send(rest) :]:
                    left[descriptor] = sender, rest
            if descriptor not in left:
                poll.unregister(descriptor)


def test_a_request_with_too_many_elements_or_bytes_is_refused_naming_the_budget(capped):
    broker = capped()
    count = 5 * MIB
    empty_names = struct.pack(">hhihi", 3, 1, 1, -1, count) + bytes(2 * count)
    for frame in [struct.pack(">i", len(empty_names)) + empty_names, struct.pack(">i", 50 * MIB)]:
        client = broker.connect()
        client.socket.sendall(frame)
        assert is_closed(client)
    eventually(lambda: len(broker.complaints()) == 2)
    assert all("ringway.memory.bytes" in line for line in broker.complaints())


@pytest.mark.parametrize("size_bytes", [12 * MIB, MIB])
def test_frames_that_are_announced_and_never_sent_keep_no_small_request_out(capped, size_bytes):
    broker = capped()
    send_what_fits([broker.connect() for _ in range(800)], struct.pack(">i", size_bytes))
    assert_well_behaved_client_is_served(broker)


def test_frames_that_stop_short_are_dropped_for_those_that_wait(capped):
    broker = capped()
    topic = broker.connect().create_topic()
    stalled = [broker.connect() for _ in range(22)]
    send_what_fits(stalled, struct.pack(">i", MIB) + bytes(MIB - 1))
    client, batch = broker.connect(), build_batch([bytes(1000 * KIB)])
    # A produce may get its memory before the last of those frames has taken the rest.
    while "stalled" not in broker.output():
        assert client.produce(topic, batch).error_code == 0
        time.sleep(0.1)


@pytest.mark.parametrize(
    ("connections", "size_bytes", "sent_bytes"), [(40, 10 * MIB, 9 * MIB), (900, MIB, 200 * KIB)]
)
def test_many_unfinished_frames_stay_within_the_budget(capped, connections, size_bytes, sent_bytes):
    broker = capped()
    clients = [broker.connect() for _ in range(connections)]
    send_what_fits(clients, struct.pack(">i", size_bytes) + bytes(sent_bytes))


@pytest.mark.parametrize("io_mode", IO_MODES)
def test_many_large_produces_at_once_are_all_stored(capped, io_mode):
    broker = capped(io_mode)
    clients = [broker.connect() for _ in range(24)]
    topic = clients[0].create_topic(10)
    batch = build_batch([bytes(1000 * KIB)])
    frame = clients[0].frame("Produce", 9, **produce_fields(topic, [(p, batch) for p in range(10)]))
    with ThreadPoolExecutor(len(clients)) as pool:
        list(pool.map(lambda c: (c.socket.sendall(frame), c.receive_frame()), clients))
    assert broker.connect().list_offset(topic, LATEST, 9).offset == len(clients)


def test_batches_that_inflate_too_far_are_refused(capped):
    client = capped().connect()
    topic = client.create_topic(configs={"max.message.bytes": 10 * MIB})
    gibibyte = zstandard.compress(bytes(16 * MIB)) * 64
    bombs = [build_batch([bytes(32 * MIB)], codec) for codec in [*CODECS[1:], "raw-snappy"]]
    for bomb in [*bombs, build_batch([b""], "zstd", body=gibibyte)]:
        answer = client.produce(topic, bomb)
        assert answer.error_code == 10
        assert "ringway.memory.bytes" in answer.error_message
    assert client.list_offset(topic, LATEST).offset == 0


@pytest.mark.parametrize(("connections", "batches"), [(1, 250), (250, 1)])
def test_tiny_batches_that_are_stored_uncompressed_wait_for_room(capped, connections, batches):
    broker = capped("direct")
    clients = [broker.connect() for _ in range(connections)]
    configs = {"compression.type": "uncompressed", "flush.messages": 1}
    topic = clients[0].create_topic(configs=configs)
    fields = produce_fields(topic, [(0, build_batch([bytes(1000 * KIB)], "zstd"))] * batches)
    for client in clients:
        client.send("Produce", 9, **fields)
    assert all(error_codes(client.receive()) == {0} for client in clients)


def test_pipelined_wide_produces_do_not_wait_for_their_own_memory(capped):
    client = capped("direct").connect()
    topic = client.create_topic(configs={"flush.messages": 1})
    frame = client.frame("Produce", 9, **produce_fields(topic, [(0, build_batch([b""]))] * WIDE))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(client.socket.sendall, frame * 6)
        for _ in range(6):
            client.receive_frame()
    assert client.list_offset(topic, LATEST).offset == 6 * WIDE


def test_parked_wide_fetches_give_way(capped):
    broker = capped()
    client = broker.connect()
    topic = client.create_topic()
    fields = fetch_fields(topic, [0] * WIDE, min_bytes=1, max_wait_ms=2**31 - 1)
    waiting = [broker.connect(), broker.connect()]
    for fetcher in waiting:
        fetcher.send("Fetch", 12, **fields)
    # Only one fits, so the other needs it to be answered.
    assert select.select([fetcher.socket for fetcher in waiting], [], [], 90)[0]


@pytest.mark.parametrize("partition_max_bytes", [1, MIB])
def test_fetches_that_nobody_reads_stay_within_the_budget(capped, partition_max_bytes):
    broker = capped("direct")
    client = broker.connect()
    topic = client.create_topic()
    client.produce(topic, build_batch([bytes(1000 * KIB)]))
    readers = [broker.connect_slow_reader() for _ in range(400)]
    send_what_fits(
        readers, client.frame("Fetch", 12, **fetch_fields(topic, [0], partition_max_bytes))
    )
    assert not any(is_closed(reader) for reader in readers)
    assert is_served(client)


def test_a_fetch_of_more_than_the_budget_gets_a_part(capped):
    client = capped("direct").connect()
    topic = create_wide_topic(client, 2000)
    produce_to_all(client, topic, 20, build_batch([bytes(500 * KIB)]))
    produce_to_all(client, topic, 2000, build_batch([bytes(5 * KIB)]))
    produce_to_all(client, topic, 2000, build_batch([bytes(5 * KIB)]))
    produce_to_all(client, topic, 2000, build_batch([bytes(5 * KIB)]))
    partitions = (
        client.call("Fetch", 12, **fetch_fields(topic, range(2000))).responses[0].partitions
    )
    assert {partition.error_code for partition in partitions} == {0}
    assert 0 < sum(bool(parse_batches(partition.records)) for partition in partitions) < 2000


@pytest.mark.parametrize("api", ["Metadata", "Produce"])
def test_large_replies_that_nobody_reads_cost_their_senders_the_connection(capped, api):
    broker = capped()
    client = broker.connect()
    if api == "Metadata":
        create_wide_topic(client, 10_000)
        frame = client.frame("Metadata", 12, topics=None)
    else:
        frame = client.frame(
            "Produce", 9, **produce_fields(client.create_topic(), [(0, b"")] * WIDE)
        )
    send_what_fits([broker.connect_slow_reader() for _ in range(500)], frame)
    broker.wait_for_line("stalled")


@pytest.mark.parametrize("is_asked_for", [False, True])
def test_the_heap_gets_huge_pages_only_on_request(start, monkeypatch, is_asked_for):
    def may_have_them(pid):
        return "THP_enabled:\t1" in Path(f"/proc/{pid}/status").read_text()

    if is_asked_for:
        monkeypatch.setenv("MIMALLOC_ALLOW_THP", "1")
    assert may_have_them(start().pid) == (is_asked_for and may_have_them("self"))
