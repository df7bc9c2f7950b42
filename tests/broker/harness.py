"""One Ringway process under limits of the test's choosing, and clients that lean on it."""

import contextlib
import os
import resource
import shutil
import socket
import subprocess
import threading
from pathlib import Path

from client import Client, Topic, eventually, unique
from cluster import Node, ringway_binary
from records import build_batch

KIB, MIB = 1 << 10, 1 << 20
IO_MODES = ["page-cache", "direct"]
STORAGE_ERROR = 56
NOBODY = 65534


class Broker(Node):
    """A node with no settings file, whose working folder is its own.

    `limits` are prlimit's, such as {"nofile": 256}. `options` go to Popen.
    """

    def __init__(self, folder, settings=None, limits=None, **options):
        super().__init__("ringway", 1, folder, None)
        self.data = folder / "ringway-data"
        self.settings = {"listeners": f"PLAINTEXT://{self.address}", **(settings or {})}
        self.limits, self.options, self.binary = limits or {}, options, ringway_binary()
        self.opened = []

    def launch(self):
        limits = [f"--{name}={value}" for name, value in self.limits.items()]
        command = ["prlimit", "--core=0", *limits, self.binary, "start"]
        for key, value in self.settings.items():
            command += ["--set", f"{key}={value}"]
        environment = {k: v for k, v in os.environ.items() if not k.startswith("KAFKA_")}
        with self.log.open("wb") as log:
            self.process = subprocess.Popen(
                command, cwd=self.folder, env=environment, stdout=log, stderr=log, **self.options
            )

    def refusal(self):
        """What it says when it does not start."""
        self.launch()
        assert self.process.wait(60) == 1, self.output()
        assert "panicked" not in self.output()
        return self.output()[self.output().index("error: ") :]

    def restart(self, settings=None):
        self.settings.update(settings or {})
        self.start()
        return self.connect()

    def connect(self):
        self.opened.append(Client(self.address))
        self.opened[-1].socket.settimeout(90)
        return self.opened[-1]

    def connect_from(self, host):
        client = self.connect_later()
        client.socket.bind((host, 0))
        client.socket.connect(("127.0.0.1", self.port))
        return client

    def connect_slow_reader(self):
        """A client whose kernel takes next to nothing of a reply for it."""
        client = self.connect_later()
        client.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4 * KIB)
        client.socket.connect(("127.0.0.1", self.port))
        return client

    def connect_later(self):
        client = Client.__new__(Client)
        client.socket, client.client_id = socket.socket(), "test"
        client.correlation_id, client.awaited = 0, []
        client.socket.settimeout(90)
        self.opened.append(client)
        return client

    def hang_up(self):
        while self.opened:
            self.opened.pop().close()

    def output(self):
        return self.log.read_text()

    def complaints(self):
        return [line for line in self.output().splitlines() if " INFO " not in line]

    def wait_for_line(self, text):
        return eventually(lambda: [line for line in self.output().splitlines() if text in line])

    def segments(self, topic, partition=0):
        return sorted((self.data / f"{topic.name}-{partition}").glob("*.log"))


def as_ordinary_user(broker):
    if os.geteuid() == 0:
        # The build folder may be closed to other users.
        broker.binary = shutil.copy(broker.binary, broker.folder)
        os.chown(broker.folder, NOBODY, NOBODY)
        broker.options |= {"user": NOBODY, "group": NOBODY, "extra_groups": []}
    return broker


def memlock_at_most(size_bytes):
    hard = resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]
    return size_bytes if hard == resource.RLIM_INFINITY else min(size_bytes, hard)


def is_closed(client):
    """Waits for the connection's next byte, or for its end."""
    try:
        return client.socket.recv(1, socket.MSG_PEEK) == b""
    except ConnectionError:
        return True


def is_served(client):
    with contextlib.suppress(ConnectionError):
        return client.call("ApiVersions", 0).error_code == 0
    return False


def create_wide_topic(client, partitions):
    """Unlike `create_topic`, it spends no request on each partition."""
    wanted = {"name": unique("topic"), "num_partitions": partitions, "replication_factor": 1}
    (created,) = client.call("CreateTopics", 7, topics=[wanted], timeout_ms=30_000).topics
    assert created.error_code == 0
    return Topic(created.name, created.topic_id)


def produce_fields(topic, batches):
    """A Produce request's fields, from pairs of a partition and its batch."""
    data = [{"index": index, "records": batch} for index, batch in batches]
    return {
        "acks": -1,
        "timeout_ms": 30_000,
        "topic_data": [{"name": topic.name, "partition_data": data}],
    }


def fetch_fields(topic, partitions, partition_max_bytes=MIB, offset=0, **fields):
    wanted = [
        {"partition": index, "fetch_offset": offset, "partition_max_bytes": partition_max_bytes}
        for index in partitions
    ]
    return {"topics": [{"topic": topic.name, "partitions": wanted}], **fields}


def error_codes(reply):
    return {answer.error_code for answer in reply.responses[0].partition_responses}


def produce_to_all(client, topic, partitions, batch):
    fields = produce_fields(topic, [(index, batch) for index in range(partitions)])
    assert error_codes(client.call("Produce", 9, **fields)) == {0}


def values(client, topic, partition=0):
    return [record.value for record in client.read_records(topic, partition)]


def contents(folder: Path):
    """Every name under a folder, with its time and its bytes."""
    paths = [folder, *folder.rglob("*")]
    return {p: (p.stat().st_mtime_ns, p.is_file() and p.read_bytes()) for p in paths}


class Load:
    """Producers that pipeline to every partition until they are done or the broker hangs up."""

    IN_FLIGHT = 5

    def __init__(self, broker, topic: Topic, partitions, producers=4, requests=5000):
        self.topic, self.partitions, self.requests = topic, partitions, requests
        self.acknowledged, self.refusals = {}, []
        self.threads = [
            threading.Thread(target=self._run, args=(broker.connect(), number))
            for number in range(producers)
        ]
        for thread in self.threads:
            thread.start()

    def _run(self, client, producer):
        def value(request, partition):
            # The sizes vary so that writes end all over a disk block.
            return f"{producer} {request} {partition}".encode().ljust(request * 613 % 5000, b".")

        with contextlib.suppress(ConnectionError):
            for request in range(self.requests + self.IN_FLIGHT):
                if request < self.requests:
                    batches = [
                        (p, build_batch([value(request, p)])) for p in range(self.partitions)
                    ]
                    client.send("Produce", 9, **produce_fields(self.topic, batches))
                if request < self.IN_FLIGHT:
                    continue
                for answer in client.receive().responses[0].partition_responses:
                    place = answer.index, answer.base_offset
                    if answer.error_code or place in self.acknowledged:
                        self.refusals.append(answer)
                    else:
                        self.acknowledged[place] = value(request - self.IN_FLIGHT, answer.index)

    def wait_for(self, records):
        eventually(lambda: len(self.acknowledged) >= records, 90)

    def join(self):
        for thread in self.threads:
            thread.join()

    def assert_stored(self, client):
        stored = {}
        for partition in range(self.partitions):
            records = client.read_records(self.topic, partition)
            assert [record.offset for record in records] == list(range(len(records)))
            stored |= {(partition, record.offset): record.value for record in records}
        assert [at for at, value in self.acknowledged.items() if stored.get(at) != value] == []
