"""Bad input costs its sender a connection or a batch, and the operator one line that says why."""

import random
import struct

import pytest

from client import LATEST
from harness import KIB, MIB, fetch_fields, is_closed, is_served, produce_fields
from records import CODECS, Record, build_batch, now_ms

MESSAGE_TOO_LARGE, RECORD_LIST_TOO_LARGE, INVALID_TIMESTAMP, INVALID_RECORD = 10, 18, 32, 87


def framed(body):
    return struct.pack(">i", len(body)) + body


def header(api_key, version):
    return struct.pack(">hhih", api_key, version, 1, -1)


BAD_FRAMES = {
    "negative size": struct.pack(">i", -5),
    "socket.request.max.bytes": b"GET / HTTP/1.1\r\n\r\n",
    "TLS": b"\x16\x03\x01\x02\x00\x01",
    "only 0 left": framed(b""),
    "request 999": framed(header(999, 0)),
    "version 99 of Fetch": framed(header(1, 99)),
    "version 2 of Produce": framed(header(0, 2)),
    "counts 2147483647 elements": framed(header(3, 1) + struct.pack(">i", 2**31 - 1)),
}


def test_a_bad_frame_closes_its_connection_with_one_line_that_says_why(start):
    broker = start(limits={"data": 2048 * MIB})
    bystander = broker.connect()
    for reason, frame in BAD_FRAMES.items():
        sender = broker.connect()
        sender.socket.sendall(frame)
        assert is_closed(sender)
        (line,) = broker.wait_for_line(reason)
        assert f"127.0.0.1:{sender.socket.getsockname()[1]}" in line
        assert is_served(bystander)
    assert len(broker.complaints()) == len(BAD_FRAMES)


def test_a_flood_of_bad_frames_does_not_flood_the_log(start):
    broker = start({"ringway.shards": 1})
    for _ in range(500):
        sender = broker.connect()
        sender.socket.sendall(BAD_FRAMES["negative size"])
        assert is_closed(sender)
        sender.close()
    assert 0 < len(broker.complaints()) <= 100


def test_a_clients_text_cannot_forge_a_line_in_the_log(start):
    broker = start()
    client = broker.connect()
    client.call("Metadata", 4, topics=[{"name": "a\nforged"}], allow_auto_topic_creation=True)
    data = [{"name": "a\nforged", "partition_data": [{"index": 0, "records": None}]}]
    client.send("Produce", 9, acks=0, topic_data=data)
    broker.wait_for_line("acks=0")
    assert "\nforged" not in broker.output()


# The code, a part of the message, the topic's settings and the batch.
BAD_BATCHES = {
    "too large": (
        MESSAGE_TOO_LARGE,
        "max.message.bytes",
        {"max.message.bytes": 1000},
        lambda: build_batch([bytes(1000)]),
    ),
    "too large once recompressed": (
        MESSAGE_TOO_LARGE,
        "compression.type",
        {"compression.type": "uncompressed"},
        lambda: build_batch([bytes(2 * MIB)], "zstd"),
    ),
    "larger than a segment": (
        RECORD_LIST_TOO_LARGE,
        "segment.bytes",
        {"segment.bytes": MIB, "max.message.bytes": 2 * MIB},
        lambda: build_batch([bytes(MIB)]),
    ),
    "from the future": (
        INVALID_TIMESTAMP,
        "message.timestamp.after.max.ms",
        {},
        lambda: build_batch([Record(b"", timestamp=now_ms() + 10**9)]),
    ),
    "without a key": (
        INVALID_RECORD,
        "cleanup.policy",
        {"cleanup.policy": "compact"},
        lambda: build_batch([b"value"]),
    ),
    # Apache never answers this one, gives error -1 for the next, and stores the last.
    "null": (INVALID_RECORD, "null", {}, lambda: None),
    "undecodable": (INVALID_RECORD, "gzip", {}, lambda: build_batch([b""], "gzip", body=bytes(30))),
    "numbered 0, 2, 1": (
        INVALID_RECORD,
        "numbered 2",
        {},
        lambda: build_batch([Record(b"", offset=number) for number in (0, 2, 1)]),
    ),
}


@pytest.mark.parametrize("fault", BAD_BATCHES)
def test_a_bad_batch_is_refused_with_its_cause_and_stores_nothing(start, fault):
    code, cause, configs, make = BAD_BATCHES[fault]
    broker = start()
    client = broker.connect()
    topic = client.create_topic(configs=configs)
    answer = client.produce(topic, make())
    assert answer.error_code == code
    assert cause in answer.error_message
    assert client.list_offset(topic, LATEST).offset == 0
    assert broker.segments(topic) == []


def test_no_mangled_request_ends_the_broker(start):
    broker = start({"ringway.shards": 2}, {"data": 2048 * MIB})
    client = broker.connect()
    topic = client.create_topic(2)
    named = lambda **fields: [{"name": topic.name, **fields}]  # noqa: E731
    epochs = [{"topic": topic.name, "partitions": [{"partition": 0}]}]
    batches = [(1, build_batch([bytes(KIB)], codec)) for codec in CODECS]
    frames = [
        client.frame("Produce", 9, **produce_fields(topic, batches)),
        client.frame("Fetch", 4, **fetch_fields(topic, [0, 1])),
        client.frame("Fetch", 12, **fetch_fields(topic, [0, 1], session_epoch=0)),
        client.frame("ListOffsets", 7, topics=named(partitions=[{"partition_index": 1}])),
        client.frame("DeleteRecords", 0, topics=named(partitions=[{"partition_index": 1}])),
        client.frame("OffsetForLeaderEpoch", 4, topics=epochs),
        client.frame("DescribeTopicPartitions", 0, topics=named()),
        client.frame("Metadata", 12, topics=named(), allow_auto_topic_creation=False),
        client.frame("InitProducerId", 4, transactional_id=None),
    ]
    extremes = [b"\x7f" + b"\xff" * 7, b"\x80" + bytes(7), b"\xff" * 8, bytes(8), b"\x01"]
    seeded = random.Random(1)
    for _ in range(2000):
        frame = bytearray(seeded.choice(frames))
        at = seeded.randrange(12, len(frame))
        patch = seeded.choice(extremes)[: min(seeded.choice([1, 2, 4, 8]), len(frame) - at)]
        frame[at : at + len(patch)] = patch
        sender = broker.connect()
        sender.socket.sendall(frame)
        # A fetch that now waits for ever is simply left behind.
        if frame[4:6] != b"\0\1":
            is_closed(sender)
        sender.close()
    assert is_served(client)
    broker.stop()
    assert broker.process.returncode == 0
