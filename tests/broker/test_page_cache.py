"""What a busy segment has beyond its batches is given back, and cold records are served."""

import os

import pytest

from client import eventually
from harness import KIB, values
from records import build_batch

FOLIO_BYTES = 64 * KIB


def write(client, topic, count):
    """The values, and how many bytes their batches take."""
    written = [os.urandom(15 * KIB) for _ in range(count)]
    batches = [build_batch([value]) for value in written]
    assert [client.produce(topic, batch).error_code for batch in batches] == [0] * count
    return written, sum(map(len, batches))


def holds_only(segment, size_bytes):
    status = segment.stat()
    return status.st_size == size_bytes and status.st_blocks * 512 < size_bytes + FOLIO_BYTES


@pytest.mark.parametrize("end", ["stop", "kill", "idle"])
def test_a_busy_segment_is_cut_back_to_its_batches(start, end):
    broker = start()
    client = broker.connect()
    topic = client.create_topic()
    written, size_bytes = write(client, topic, 100)
    (segment,) = broker.segments(topic)
    padding = segment.read_bytes()[size_bytes:]
    assert len(padding) <= FOLIO_BYTES and not any(padding)

    if end != "idle":
        getattr(broker, end)()
        client = broker.restart()
    eventually(lambda: holds_only(segment, size_bytes))
    written += write(client, topic, 40)[0]
    assert values(client, topic) == written
    assert broker.complaints() == []


def test_segments_that_roll_while_busy_end_with_their_batches(start):
    broker = start()
    client = broker.connect()
    topic = client.create_topic(configs={"segment.bytes": 1100 * KIB})
    written, size_bytes = write(client, topic, 250)
    *closed, _ = broker.segments(topic)
    batch_bytes = size_bytes // 250
    full_bytes = 1100 * KIB // batch_bytes * batch_bytes
    assert len(closed) == 3
    eventually(lambda: all(holds_only(segment, full_bytes) for segment in closed))
    assert values(client, topic) == written


def test_records_that_have_left_the_page_cache_are_read_whole(start):
    broker = start()
    client = broker.connect()
    topic = client.create_topic(configs={"segment.bytes": 3000 * KIB})
    written, _ = write(client, topic, 500)
    for segment in broker.segments(topic):
        with segment.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    assert values(client, topic) == written
