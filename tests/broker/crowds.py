"""A broker under a cap on memory, crowds that lean on it, and real clients that work beside them.

What a broker may use is its budget plus the costs that docs/limits.md states, as read from there.
"""

import contextlib
import itertools
import re
import resource
import select
import socket
import struct
import threading
import time
from pathlib import Path

import confluent_kafka

from client import eventually, unique
from cluster import HOST
from harness import KIB, MIB, produce_fields
from records import build_batch

BUDGET_MIB = 64
SETTINGS = {
    "ringway.memory.bytes": BUDGET_MIB * MIB,
    "ringway.shards": 2,
    "socket.listen.backlog.size": 4096,
    # Thousands of full sockets would put all of this machine's TCP under memory pressure.
    "socket.send.buffer.bytes": 16 * KIB,
    "group.initial.rebalance.delay.ms": 0,
    "offsets.topic.num.partitions": 4,
    "transaction.state.log.num.partitions": 4,
}
# It counts address space, of which the allocator takes 1 GiB at its start.
CAP = {"data": 2048 * MIB}
# Frames are made once, with these where each gets its number or its partition.
NUMBER, ANY_PARTITION = "########", 0x7A7B7C7D
UNITS = {"B": 1, "KiB": KIB, "MiB": MIB}


def crowd_size():
    """10,000, or what fits beside a few others in the half of `ulimit -n` that is for sockets."""
    return min(10_000, resource.getrlimit(resource.RLIMIT_NOFILE)[1] // 2 - 100)


def stated_mib(thing):
    """The last column of the row of docs/limits.md that begins with `thing`."""
    page = (Path(__file__).parents[2] / "docs" / "limits.md").read_text()
    ((number, unit),) = re.findall(rf"^\| {thing} \|.* ([\d.]+) (\w+) \|$", page, re.MULTILINE)
    return float(number) * UNITS[unit] / MIB


class Crowd(contextlib.AbstractContextManager):
    """Connections that send what they are told to, and never read."""

    def __init__(self, port, count):
        self.sockets = []
        for _ in range(count):
            member = socket.socket()
            self.sockets.append(member)
            member.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4 * KIB)
            # A reset leaves no port waiting, of which other tests would run short.
            member.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            member.connect((HOST, port))

    def send(self, data, members=slice(None)):
        """Each sends as much as its kernel takes at once."""
        for member in self.sockets[members]:
            with contextlib.suppress(ConnectionError, BlockingIOError):
                member.send(data, socket.MSG_DONTWAIT)

    def _count(self, events):
        poll = select.poll()
        for member in self.sockets:
            poll.register(member, events)
        return len(poll.poll(0))

    def answered(self):
        """How many have the start of a reply, or were dropped."""
        return self._count(select.POLLIN)

    def connected(self):
        return len(self.sockets) - self._count(select.POLLRDHUP)

    def __exit__(self, *_):
        for member in self.sockets:
            member.close()


class Couple(contextlib.AbstractContextManager):
    """librdkafka's idempotent producer, and its consumer in a group that commits each record."""

    def __init__(self, broker, topic, sizes_bytes):
        self.topic, self.sizes_bytes = topic.name, itertools.cycle(sizes_bytes)
        self.rounds, self.failure, self.is_over = 0, None, False
        common = {"bootstrap.servers": broker.address, "error_cb": self._on_error}
        # Only a refusal or a closed connection is a failure, however slow the machine.
        for step in ["socket.connection.setup", "api.version.request", "socket"]:
            common[f"{step}.timeout.ms"] = 120_000
        self.producer = confluent_kafka.Producer(common | {"enable.idempotence": True})
        own = {"group.id": unique("group"), "auto.offset.reset": "earliest"}
        self.consumer = confluent_kafka.Consumer(common | own | {"enable.auto.commit": False})
        self.consumer.subscribe([self.topic])
        self.thread = threading.Thread(target=self._run)
        self.thread.start()

    def _on_error(self, error):
        self.failure = self.failure or error

    def _run(self):
        try:
            while not self.is_over:
                self._exchange(str(self.rounds).encode().ljust(next(self.sizes_bytes)))
        except Exception as error:
            self._on_error(error)

    def _exchange(self, value):
        self.producer.produce(self.topic, value, on_delivery=lambda e, _: self._on_error(e))
        while not self.is_over:
            self.producer.poll(0)
            if record := self.consumer.poll(0.05):
                assert (record.error(), record.offset()) == (None, self.rounds)
                assert record.value() == value
                self.consumer.commit(record, asynchronous=False)
                self.rounds += 1
                time.sleep(0.02)
                return

    def assert_served(self):
        """More records go round, each once and in order, and no connection has ever failed."""
        wanted = self.rounds + 4
        eventually(lambda: self.failure or self.rounds >= wanted, 90)
        assert self.failure is None

    def __exit__(self, *_):
        self.is_over = True
        self.thread.join()
        self.producer.purge()
        self.producer.flush()
        # Left to the garbage collector, it would go on dialling the port.
        del self.producer
        self.consumer.close()


class Siege(contextlib.ExitStack):
    """A started broker, with a couple at work whose batches are small and large in turn."""

    def __init__(self, broker):
        super().__init__()
        self.broker, self.client = broker, broker.connect()
        self.idle_mib = broker.memory_mib()
        first, self.spare_topic = self.client.create_topic(), self.client.create_topic()
        self.residents = self.enter_context(Couple(broker, first, [100, 500 * KIB]))
        self.residents.assert_served()

    def crowd(self, count=None):
        return self.enter_context(Crowd(self.broker.port, count or crowd_size()))

    def assert_all_served(self):
        """The couple that was there before, and one that only now connects and forms its group."""
        self.residents.assert_served()
        self.enter_context(Couple(self.broker, self.spare_topic, [100])).assert_served()

    def assert_within(self, costs_mib):
        """`costs_mib` is what is stated for the things that the test has made."""
        peak_mib = self.broker.memory_mib("VmHWM") - self.idle_mib
        allowed_mib = BUDGET_MIB + stated_mib("The allocator's slack") * 2 + costs_mib
        print(f"grew by {peak_mib:.0f} MiB, of {allowed_mib:.0f} MiB that are allowed")
        assert peak_mib <= allowed_mib


def numbered(frame, numbers):
    return (frame.replace(NUMBER.encode(), b"%08d" % number) for number in numbers)


def to_each(frame, partitions):
    return (frame.replace(ANY_PARTITION.to_bytes(4), index.to_bytes(4)) for index in partitions)


def pipeline(client, frames, in_flight=100):
    """Sends all frames, and gives their replies undecoded."""
    frames, replies = iter(frames), []
    while some := list(itertools.islice(frames, in_flight)):
        client.socket.sendall(b"".join(some))
        replies += [client.receive_frame() for _ in some]
    return replies


def flood(broker, frame, count, connections=32):
    """Sends `count` numbered copies of a frame. Several connections share each write to the log."""
    clients = [broker.connect() for _ in range(connections)]
    frames, replies = numbered(frame, range(count)), []
    while some := list(zip(clients, frames, strict=False)):
        for client, one in some:
            client.socket.sendall(one)
        replies += [client.receive_frame() for client, _ in some]
    return replies


def produce_as_many(client, topic, partitions, producers, version=9, flags=0, **fields):
    """Sends each partition one batch from each of so many producer ids."""
    stamp = {"producer_epoch": 0, "base_sequence": 0, "flags": flags}
    batches = [
        (ANY_PARTITION, build_batch([b""], producer_id=10**9 + n, **stamp)) for n in producers
    ]
    frame = client.frame("Produce", version, **produce_fields(topic, batches), **fields)
    pipeline(client, to_each(frame, partitions), in_flight=1)


def commit_frame(client, topic, partitions=1, metadata=""):
    """A commit to a numbered group that has no members."""
    offsets = [
        {"partition_index": index, "committed_offset": 1, "committed_metadata": metadata}
        for index in range(partitions)
    ]
    topics = [{"name": topic.name, "partitions": offsets}]
    return client.frame("OffsetCommit", 7, group_id=f"flood-{NUMBER}", topics=topics)


def init_frame(client, timeout_ms):
    fields = {"transactional_id": f"flood-{NUMBER}", "transaction_timeout_ms": timeout_ms}
    return client.frame("InitProducerId", 1, **fields)


def ask_for_topics(client, numbers):
    """One Metadata request that may create the topics. Gives how many of them exist."""
    names = [{"name": f"flood-{number:08}"} for number in numbers]
    reply = client.call("Metadata", 4, topics=names, allow_auto_topic_creation=True)
    return sum(topic.error_code == 0 for topic in reply.topics)
