"""Clients that come and go throughout a soak, and leave things for a node to give back."""

import contextlib
import random
import socket
import time

from confluent_kafka import Consumer, Producer

from client import unique
from faults import PARTITIONS
from harness import KIB, MIB
from workloads import EAGER, WireWorker, Worker

# The first keeps 16 MiB a partition, and the second the last value of each key.
BULK = {"internal.segment.bytes": 4 * MIB, "retention.bytes": 16 * MIB}
KEYED = {"internal.segment.bytes": 256 * KIB, "cleanup.policy": "compact"}
KEYS = 2000


class PassingProducer(Worker):
    """A new idempotent producer, with a new client id and another codec, for every 2 MiB."""

    def __init__(self, trio, bulk, keyed):
        super().__init__(trio)
        self.bulk, self.keyed, self.errors = bulk, keyed, []

    def step(self):
        codec = random.choice(["none", "gzip", "snappy", "lz4", "zstd"])
        own = {"client.id": unique("passing"), "compression.type": codec}
        producer = Producer(
            {"bootstrap.servers": self.bootstrap, "enable.idempotence": True, **own, **EAGER}
        )
        for number in range(200):
            told = {"partition": number % PARTITIONS, "on_delivery": self.on_delivery}
            producer.produce(self.bulk.name, random.randbytes(10 * KIB), **told)
            key = random.randrange(KEYS).to_bytes(2)
            producer.produce(self.keyed.name, random.randbytes(200), key, **told)
        assert (producer.flush(120), self.errors) == (0, [])
        self.progress += 1
        time.sleep(0.5)

    def on_delivery(self, error, _):
        if error:
            self.errors.append(error)


class PassingMember(Worker):
    """Joins a group, reads and commits for two seconds, and leaves. Some groups are new."""

    def __init__(self, trio, topic, protocol):
        super().__init__(trio)
        self.topic, self.protocol = topic, protocol

    def step(self):
        group = random.choice([self.protocol, unique(self.protocol)])
        own = {"group.id": group, "group.protocol": self.protocol, "client.id": unique("passing")}
        reading = {"auto.offset.reset": "earliest", "auto.commit.interval.ms": 300}
        # Errors go to the callback, which ignores them: retention overtakes these readers.
        quiet = {"error_cb": lambda _: None, "queued.max.messages.kbytes": 2048}
        consumer = Consumer(
            {"bootstrap.servers": self.bootstrap, **own, **reading, **quiet, **EAGER}
        )
        consumer.subscribe([self.topic.name])
        messages = []
        for _ in range(10):
            messages += consumer.consume(100, 0.1)
            time.sleep(0.1)
        consumer.close()
        self.progress += any(not message.error() for message in messages)


class Loiterer(WireWorker):
    """Scrapes the metrics, asks for a topic that does not exist, and hangs up in mid-request."""

    def __init__(self, trio, http_port):
        super().__init__(trio)
        self.http_port = http_port

    def step(self):
        node = random.choice(self.trio.nodes)
        with contextlib.suppress(OSError):
            with socket.create_connection((node.ip, self.http_port), 1) as scraper:
                scraper.sendall(b"GET /metrics HTTP/1.1\r\nHost: localhost\r\n\r\n")
                self.progress += scraper.recv(MIB).startswith(b"HTTP/1.1 200")
            with socket.create_connection((node.ip, node.port), 1) as quitter:
                quitter.sendall(MIB.to_bytes(4) + bytes(random.randrange(50 * KIB)))
        absent = {"topics": [{"name": unique("absent")}], "allow_auto_topic_creation": False}
        self.exchange(node.address, lambda client: client.call("Metadata", 12, **absent), 1)
        time.sleep(0.2)
