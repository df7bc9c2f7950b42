"""A disk fills up, or fails, under a running node."""

import errno
import os
import resource
import subprocess

import pytest

from client import EARLIEST, eventually
from clinic import sees
from cluster import Cluster
from harness import IO_MODES, KIB, MIB, STORAGE_ERROR, values
from records import build_batch
from three_nodes import borrowed

VALUE = bytes(200 * KIB)
SEGMENTS = {"internal.segment.bytes": MIB}
SETTINGS = {
    "log.dirs": "disk/data",
    "ringway.shards": 2,
    "log.initial.task.delay.ms": 0,
    "log.retention.check.interval.ms": 100,
    "log.flush.offset.checkpoint.interval.ms": 100,
}


@pytest.fixture(params=IO_MODES)
def broker(request, prepare):
    """On an ext4 filesystem of 48 MiB."""
    if os.geteuid() != 0:
        pytest.skip("only root can mount a filesystem")
    made = prepare(SETTINGS | {"ringway.log.io.mode": request.param})
    image, disk = made.folder / "image", made.folder / "disk"
    disk.mkdir()
    subprocess.run(["mkfs.ext4", "-q", "-m", "0", "-b", "4096", image, "48M"], check=True)
    if subprocess.run(["mount", "-o", "loop", image, disk], check=False).returncode != 0:
        pytest.skip("this machine has no loop devices")
    try:
        made.start()
        yield made
    finally:
        made.kill()
        subprocess.run(["umount", "--lazy", disk], check=True)


def take_all_space(path):
    """As another program would."""
    with path.open("ab", buffering=0) as file:
        for size_bytes in (MIB, 4 * KIB):
            with pytest.raises(OSError, check=lambda error: error.errno == errno.ENOSPC):
                while True:
                    os.posix_fallocate(file.fileno(), os.fstat(file.fileno()).st_size, size_bytes)


def produce_until_refused(client, topic):
    stored = 0
    while (code := client.produce(topic, build_batch([VALUE])).error_code) == 0:
        stored += 1
    assert code == STORAGE_ERROR
    return stored


def accepts(client, topic):
    return client.produce(topic, build_batch([b"again"])).error_code == 0


def retain(client, topic, size_bytes):
    setting = {"name": "retention.bytes", "config_operation": 0, "value": str(size_bytes)}
    change = {"resource_type": 2, "resource_name": topic.name, "configs": [setting]}
    reply = client.call("IncrementalAlterConfigs", 1, resources=[change])
    assert reply.responses[0].error_code == 0


def delete(client, topic):
    reply = client.call("DeleteTopics", 5, topic_names=[topic.name], timeout_ms=30_000)
    assert reply.responses[0].error_code == 0


def assert_stops_whole(broker):
    broker.stop()
    assert broker.process.returncode == 0
    assert "offline" not in broker.output()
    subprocess.run([broker.binary, "verify", broker.folder / "disk/data"], check=True)


def test_a_disk_that_the_logs_fill_is_read_and_freed_by_retention(broker):
    client = broker.connect()
    topic = client.create_topic(configs=SEGMENTS)
    stored = produce_until_refused(client, topic)
    assert stored * len(VALUE) > 30 * MIB
    assert values(client, topic) == [VALUE] * stored
    retain(client, topic, 2 * MIB)
    eventually(lambda: accepts(client, topic))
    assert client.list_offset(topic, EARLIEST).offset > 0
    assert_stops_whole(broker)


def test_a_disk_that_another_program_fills_still_takes_deletions(broker):
    client = broker.connect()
    kept, doomed = client.create_topic(configs=SEGMENTS), client.create_topic(configs=SEGMENTS)
    for _ in range(40):
        assert client.produce(doomed, build_batch([VALUE])).error_code == 0
    take_all_space(broker.folder / "disk/other")
    stored = produce_until_refused(client, kept)
    assert values(client, doomed) == [VALUE] * 40
    take_all_space(broker.folder / "disk/other")
    delete(client, doomed)
    eventually(lambda: accepts(client, kept))
    assert values(client, kept) == [VALUE] * stored + [b"again"]
    assert_stops_whole(broker)


def test_a_write_that_finds_no_space_waits_for_it(broker):
    client, large = broker.connect(), bytes(3 * MIB)
    topic = client.create_topic(configs={"max.message.bytes": 4 * MIB})
    assert client.produce(topic, build_batch([b"first"])).error_code == 0
    data = {"name": topic.name, "partition_data": [{"index": 0, "records": build_batch([large])}]}
    # The watch looks once a second. If it sees the disk full first, the produce is refused.
    take_all_space(broker.folder / "disk/other")
    client.send("Produce", 9, acks=-1, timeout_ms=60_000, topic_data=[data])
    broker.wait_for_line("produces are refused")
    other = broker.connect()
    assert other.produce(topic, build_batch([b"refused"])).error_code == STORAGE_ERROR
    assert values(other, topic) == [b"first"]
    (broker.folder / "disk/other").unlink()
    code = client.receive().responses[0].partition_responses[0].error_code
    eventually(lambda: accepts(client, topic))
    assert values(client, topic) == [b"first", *{0: [large], STORAGE_ERROR: []}[code], b"again"]
    assert_stops_whole(broker)


def test_a_failed_folder_gives_up_its_partitions_and_the_other_keeps_its_own():
    settings = {
        "log.dirs": lambda node: f"{node.data}/a,{node.data}/b",
        "auto.leader.rebalance.enable": "false",
    }
    with Cluster("ringway", nodes=3, settings=settings) as cluster, borrowed(cluster) as trio:
        _, failing, heir = trio.ranked()
        lost, spared = trio.create([failing, heir]), trio.create([failing, heir])
        resource.prlimit(failing.pid, resource.RLIMIT_FSIZE, (MIB, MIB))
        stored = produce_until_refused(trio.at(failing), lost)
        trio.settle(lost, leaders=[heir], isr=[heir])
        assert trio.write(heir, lost, b"again") == stored
        assert trio.write(failing, spared, b"still here") == 0
        assert sees(heir.address, "folder-offline", str(failing.data))["node"] == failing.id
        failing.kill()
        failing.start()
        trio.settle(lost, isr=[failing, heir])
