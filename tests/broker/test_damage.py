"""Bytes of stored segments change: what readers get, what finds it, and what repairs it."""

import json
import subprocess

import pytest

from client import eventually
from clinic import findings, sees, sees_go
from cluster import Cluster, ringway_binary
from harness import IO_MODES, KIB, contents
from records import Record, build_batch, parse_batches
from scraping import ANY_PORT, Scrape

CORRUPT_MESSAGE = 2
BATCHES, PER_SEGMENT = 20, 8
VALUES = [bytes([n]) * 5 * KIB for n in range(BATCHES)]
BATCH_BYTES = len(build_batch(VALUES[:1]))
SEGMENTS = {"internal.segment.bytes": PER_SEGMENT * BATCH_BYTES}
NO_SCRUB = {"ringway.log.scrub.bytes.per.second": 0}
EAGER_SCRUB = {
    "log.initial.task.delay.ms": 0,
    "ringway.log.scrub.interval.ms": 100,
    "ringway.log.scrub.bytes.per.second": 1 << 30,
}


def overwrite(path, batch, field, data):
    with path.open("r+b") as file:
        file.seek(batch * BATCH_BYTES + field)
        file.write(data)


def cut(path, batches):
    with path.open("r+b") as file:
        file.truncate(batches * BATCH_BYTES)


def remove_derived(path):
    for other in path.parent.iterdir():
        if other.suffix in (".index", ".timeindex", ".summary", ".state"):
            other.unlink()


# Each breaks the chain at a segment's fourth batch.
BREAKS = {
    "a length past the end": lambda path: overwrite(path, 3, 8, (1 << 24).to_bytes(4)),
    "a length of two": lambda path: overwrite(path, 3, 8, (2 * BATCH_BYTES - 12).to_bytes(4)),
    "a short length": lambda path: overwrite(path, 3, 8, (100).to_bytes(4)),
    "a high offset": lambda path: overwrite(path, 3, 0, (14).to_bytes(8)),
    "a low offset": lambda path: overwrite(path, 3, 0, (0).to_bytes(8)),
    "zeros": lambda path: overwrite(path, 3, 0, bytes(4096)),
    "a short file": lambda path: cut(path, 3),
}


def flip_a_value(path, batch=3):
    overwrite(path, batch, 1000, b"rot")


def fill(client, configs=SEGMENTS):
    topic = client.create_topic(configs=configs)
    for value in VALUES:
        assert client.produce(topic, build_batch([value])).error_code == 0
    return topic


def read_until_error(client, topic, offset=0):
    read = []
    while not (reply := client.fetch(topic, offset + len(read))).error_code and reply.records:
        read += [record.value for batch in parse_batches(reply.records) for record in batch.records]
    return read, reply.error_code


def verify(*folders, as_json=True):
    command = [ringway_binary(), "verify", *folders, *["--json"] * as_json]
    return subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)


def damaged_paths(folder):
    result = verify(folder)
    paths = [remark["path"] for remark in json.loads(result.stdout)["damage"]]
    assert result.returncode == bool(paths)
    return paths


@pytest.mark.parametrize("has_indexes", [True, False], ids=["indexed", "bare"])
@pytest.mark.parametrize("io_mode", IO_MODES)
def test_a_broken_chain_is_an_error_and_never_a_jump(start, io_mode, has_indexes):
    broker = start(NO_SCRUB | {"ringway.log.io.mode": io_mode})
    client = broker.connect()
    topics = {name: fill(client) for name in BREAKS}
    broker.stop()
    for name, topic in topics.items():
        BREAKS[name](broker.segments(topic)[1])
        if not has_indexes:
            remove_derived(broker.segments(topic)[1])
    spoilt = {path: path.read_bytes() for path in (broker.segments(t)[1] for t in topics.values())}
    assert sorted(damaged_paths(broker.data)) == sorted(map(str, spoilt))

    client = broker.restart()
    for name, topic in topics.items():
        assert read_until_error(client, topic) == (VALUES[: PER_SEGMENT + 3], CORRUPT_MESSAGE), name
        assert read_until_error(client, topic, 16) == (VALUES[16:], 0), name
        assert client.produce(topic, build_batch([b"more"])).base_offset == BATCHES
    evidence = " ".join(one["evidence"] + one["advice"] for one in findings(broker.address))
    assert [path for path in spoilt if f"{path} is damaged" not in evidence] == []
    assert evidence.count("--to-offset 16 ") == len(BREAKS)
    assert {path: path.read_bytes() for path in spoilt} == spoilt


def test_a_lost_segment_is_an_error_until_its_offsets_are_deleted(start):
    broker = start(NO_SCRUB)
    topic = fill(broker.connect())
    broker.stop()
    broker.segments(topic)[1].unlink()
    client = broker.restart()
    assert read_until_error(client, topic) == (VALUES[:PER_SEGMENT], CORRUPT_MESSAGE)
    sees(broker.address, "damaged-segment", "the next segment begins at 16", "no other replica")
    wanted = [{"name": topic.name, "partitions": [{"partition_index": 0, "offset": 16}]}]
    client.call("DeleteRecords", 2, topics=wanted, timeout_ms=30_000)
    sees_go(broker.address, "damaged-segment")


def test_compaction_does_not_paper_over_a_lost_segment(start):
    broker = start(NO_SCRUB | {"log.cleaner.threads": 0, "log.cleaner.backoff.ms": 10})
    client = broker.connect()
    topic = client.create_topic(configs=SEGMENTS | {"cleanup.policy": "compact"})
    for value in VALUES * 2:
        client.produce(topic, build_batch([Record(value, key=b"one")]))
    broker.stop()
    broker.segments(topic)[1].unlink()
    before = broker.segments(topic)
    broker.restart({"log.cleaner.threads": 1})
    sees(broker.address, "damaged-segment", f"{before[0]} is damaged: it ends at offset 7")
    assert broker.segments(topic) == before


@pytest.mark.parametrize("io_mode", IO_MODES)
def test_the_scrub_finds_what_nobody_reads_and_sees_it_restored(start, io_mode):
    broker = start(ANY_PORT | EAGER_SCRUB | {"ringway.log.io.mode": io_mode})
    client = broker.connect()
    topic = fill(client)
    scrubbed = "ringway_log_dir_scrubbed_bytes_total"
    eventually(lambda: Scrape(broker)(scrubbed, dir=broker.data) > 40 * BATCH_BYTES)
    assert broker.complaints() == []
    closed, _, active = broker.segments(topic)
    sound = closed.read_bytes()
    flip_a_value(closed)
    flip_a_value(active, 1)
    for path in (closed, active):
        sees(broker.address, "damaged-segment", str(path), "a wrong checksum")
    assert Scrape(broker)("ringway_log_dir_damaged_segments", dir=broker.data) == 2
    assert read_until_error(client, topic) == (VALUES[:3], CORRUPT_MESSAGE)
    assert len(broker.complaints()) == 2

    overwrite(closed, 0, 0, sound)
    sees_go(broker.address, "damaged-segment", str(closed))
    assert read_until_error(client, topic) == (VALUES[:17], CORRUPT_MESSAGE)


@pytest.mark.parametrize("io_mode", IO_MODES)
def test_compaction_and_retention_under_a_scrub_look_like_no_damage(start, io_mode):
    busy = {"log.cleaner.backoff.ms": 10, "log.retention.check.interval.ms": 10}
    broker = start(EAGER_SCRUB | busy | {"ringway.log.io.mode": io_mode})
    client, compact = broker.connect(), {"cleanup.policy": "compact", "delete.retention.ms": 0}
    topics = [
        client.create_topic(configs=SEGMENTS | more)
        for more in (compact | {"min.cleanable.dirty.ratio": 0}, {"retention.bytes": 100 * KIB})
    ]
    for n in range(1000):
        record = Record(VALUES[0] if n % 5 else None, key=b"%d" % (n % 37))
        for topic in topics:
            assert client.produce(topic, build_batch([record])).error_code == 0
        assert client.fetch(topics[0], n // 2).error_code == 0
    assert "compacted" in broker.output()
    assert broker.complaints() == []
    broker.kill()
    assert damaged_paths(broker.data) == []


def test_verify_changes_nothing_and_says_why_it_cannot_check(start):
    broker = start()
    topic = fill(broker.connect())
    running = verify(broker.data)
    assert (running.returncode, "a node is running on it" in running.stderr) == (2, True)
    broker.stop()
    sound = verify(broker.data, as_json=False)
    assert (sound.returncode, sound.stdout.count("\n")) == (0, 1)
    assert "3 segments of 1 partition, and no damage" in sound.stdout
    for other in (broker.segments(topic)[0].parent, broker.folder / "nothing"):
        assert verify(broker.data, other).returncode == 2

    metadata = broker.data / "__ringway_metadata" / "metadata.log"
    overwrite(metadata, 0, 40, b"rot")
    flip_a_value(broker.segments(topic)[2])
    before = contents(broker.data)
    assert damaged_paths(broker.data) == [str(broker.segments(topic)[2]), str(metadata)]
    assert contents(broker.data) == before


@pytest.fixture(scope="module")
def three_nodes():
    settings = EAGER_SCRUB | {
        "ringway.log.io.mode": lambda node: "direct" if node.id == 2 else "page-cache",
        "ringway.shards": 2,
        "auto.leader.rebalance.enable": "false",
        "log.cleaner.backoff.ms": 100,
    }
    with Cluster("ringway", nodes=3, settings=settings) as running:
        yield running


def segments_on(node, topic):
    return sorted((node.data / f"{topic.name}-0").glob("*.log"))


def filled(trio, nodes):
    topic = trio.create(nodes, configs=SEGMENTS)
    for value in VALUES:
        trio.write(nodes[0], topic, value)
    return topic


def test_replicas_repair_each_other_even_in_the_same_segment(trio):
    pair = trio.nodes[:2]
    topic = filled(trio, pair)
    first, second, last = (path.read_bytes() for path in segments_on(pair[0], topic))
    last = last[: BATCHES % PER_SEGMENT * BATCH_BYTES]
    ours, theirs = (segments_on(node, topic) for node in pair)
    flip_a_value(ours[0], 1)
    flip_a_value(theirs[0], 6)
    BREAKS["a length of two"](theirs[1])
    # A raised leader epoch, in the segment that is being written.
    overwrite(ours[2], 1, 12, (7).to_bytes(4))
    # And a lowered one, after a batch that nothing has confirmed yet.
    overwrite(ours[1], 1, 12, (-5).to_bytes(4, signed=True))
    for paths in (ours, theirs):
        eventually(lambda paths=paths: [path.read_bytes() for path in paths[:2]] == [first, second])
    eventually(lambda: ours[2].read_bytes() == last)
    sees_go(pair[0].address, "damaged-segment")
    assert trio.write(pair[0], topic, b"more") == BATCHES
    assert trio.read(pair[0], topic) == [*VALUES, b"more"]


def test_what_every_replica_has_lost_stays_as_it_is_and_is_reported(trio):
    # The node in direct mode would still have the batch in memory, and repair both.
    pair = trio.nodes[::2]
    topic = filled(trio, pair)
    paths = [segments_on(node, topic)[0] for node in pair]
    for node in pair:
        trio.pause(node)
    for path in paths:
        flip_a_value(path)
    spoilt = paths[0].read_bytes()
    for node in pair:
        trio.resume(node)
    sees(pair[0].address, "damaged-segment", str(paths[0]), "cannot give offset 3")
    assert [path.read_bytes() for path in paths] == [spoilt, spoilt]


def test_a_compacted_replica_with_a_lost_segment_file_is_repaired(trio):
    pair = trio.nodes[::2]
    configs = SEGMENTS | {"cleanup.policy": "compact", "min.cleanable.dirty.ratio": 0}
    topic = trio.create(pair, configs=configs)
    for n, value in enumerate(VALUES[:17]):
        trio.write(pair[0], topic, Record(value, key=b"%d" % (n if n % 2 else 0)))
    # With their keys, seven batches fill a segment. The cleaner does not look at the third.
    kept = [value for n, value in enumerate(VALUES[:17]) if n % 2 or n >= 12]
    for node in pair:
        eventually(lambda node=node: f"{topic.name}-0 up to offset 14" in node.log.read_text())
    path = segments_on(pair[0], topic)[0]
    path.unlink()
    eventually(lambda: f"repaired {path}" in pair[0].log.read_text())
    assert trio.read(pair[0], topic) == kept
