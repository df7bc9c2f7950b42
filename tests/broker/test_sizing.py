"""`ringway size`, and the broker's warning when a keyed topic grows."""

import re
import signal
import subprocess
from pathlib import Path

from client import eventually, topic_names
from cluster import free_port, ringway_binary
from records import Record, build_batch


def size(arguments):
    command = [ringway_binary(), "size", *arguments.split()]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def test_partitions_are_worked_out_from_given_rates():
    done = size("partitions --target 1000MB/s --producer 50MB/s --consumer 25MB/s")
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("40 partitions\n")
    assert "max(20, 40) = 40" in done.stdout
    assert "cannot shrink" in done.stdout and "moves keys" in done.stdout


def test_a_missing_or_unclear_argument_exits_2_and_is_named():
    for arguments, words in [
        ("partitions --target 1GB/s --producer 50MB/s", "--consumer"),
        ("partitions --target 1GB/s --producer 50mb/s --consumer 1MB/s", "MB/s or Mbit/s"),
        (
            "partitions --target 1GB/s --producer 1MB/s --consumer 1MB/s --duration 1s",
            "--bootstrap",
        ),
        ("buffer --bandwidth 10Gbps --rtt 50", "such as 200us, 50ms"),
    ]:
        done = size(arguments)
        assert (done.returncode, done.stdout) == (2, "")
        assert words in done.stderr


def test_a_buffer_is_held_against_this_hosts_sysctls():
    done = size("buffer --bandwidth 10Gbps --rtt 50ms")
    assert done.stdout.startswith("62.5 MB ")
    limit = Path("/proc/sys/net/ipv4/tcp_rmem").read_text().split()[-1]
    verdict = "ok" if int(limit) >= 125_000_000 else "too low"
    assert re.search(rf"tcp_rmem +{limit} +125000000 +{verdict}", done.stdout), done.stdout


def test_rates_are_measured_on_a_topic_that_is_always_deleted(start):
    broker = start({"log.cleanup.policy": "compact", "auto.create.topics.enable": "false"})
    client = broker.connect()
    measure = f"partitions --target 1GB/s --bootstrap-server {broker.address}"

    done = size(f"{measure} --max-size 2MB --consumer 1kB/s")
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("1000000 partitions\n")
    rate = re.search(r"producer +([\d.]+ \w+/s) with acks=all", done.stdout)[1]
    assert f"ceil(1 GB/s / {rate})" in done.stdout
    assert topic_names(client) == set()

    done = size(f"{measure} --record-size 2MB")
    assert done.returncode == 1 and "max.message.bytes" in done.stderr
    assert topic_names(client) == set()

    slow = f"{measure} --record-size 1B --batch-size 1B --duration 60s".split()
    with subprocess.Popen([ringway_binary(), "size", *slow], stderr=subprocess.PIPE) as running:
        eventually(lambda: topic_names(client))
        running.send_signal(signal.SIGINT)
        assert b"interrupted" in running.communicate(timeout=60)[1]
    assert topic_names(client) == set()


def test_an_address_that_does_not_answer_names_the_step():
    done = size(f"partitions --target 1GB/s --bootstrap-server 127.0.0.1:{free_port()}")
    assert done.returncode == 1 and "the connection step failed" in done.stderr


def test_growing_a_keyed_topic_warns_even_after_a_restart(start):
    broker = start({"ringway.shards": 2})
    client = broker.connect()
    empty, plain, keyed = (client.create_topic(3) for _ in range(3))
    assert client.produce(plain, build_batch([b"value"])).error_code == 0
    batch = build_batch([Record(b"value"), Record(b"value", b"key")], "gzip")
    assert client.produce(keyed, batch, partition=1).error_code == 0
    broker.stop()
    client = broker.restart()

    for topic in empty, plain, keyed:
        wanted = {"name": topic.name, "count": 4, "assignments": None}
        reply = client.call("CreatePartitions", 3, topics=[wanted], timeout_ms=30_000)
        assert reply.results[0].error_code == 0
    broker.wait_for_line(f"{keyed.name} has keyed records")
    (line,) = broker.wait_for_line("has keyed records")
    assert " WARN " in line and "from 3 to 4 partitions: about 75% of keys" in line
