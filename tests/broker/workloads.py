"""Clients that work through faults, each on its own thread, and remember what they were told."""

import contextlib
import itertools
import random
import threading
import time

from confluent_kafka import OFFSET_BEGINNING, Consumer, Producer, TopicPartition

from client import Client, eventually, unique
from faults import PARTITIONS, note

GROUP, TRANSACTION = 0, 1
# The codes of Apache's RetriableException that a moving leader or coordinator can cause.
RETRIABLE = {3, 5, 6, 7, 13, 14, 15, 16, 19, 20, 51, 74, 75, 78, 88}
# librdkafka's pauses, cut down to suit faults that last a second.
EAGER = {
    "reconnect.backoff.ms": 20,
    "reconnect.backoff.max.ms": 100,
    "retry.backoff.ms": 20,
    "retry.backoff.max.ms": 100,
    "topic.metadata.refresh.interval.ms": 500,
    "log_level": 2,
    # Or a producer that has yet to be collected would bring its deleted topic back.
    "allow.auto.create.topics": False,
}


class Stopped(Exception):
    pass


class Worker(threading.Thread):
    """Repeats `step`, which raises `progress` whenever the cluster has done something for it."""

    def __init__(self, trio):
        super().__init__(daemon=True)
        self.trio, self.bootstrap = trio, ",".join(node.address for node in trio.nodes)
        self.stopping, self.failure, self.progress = False, None, 0

    def run(self):
        try:
            with contextlib.suppress(Stopped):
                while not self.stopping:
                    self.step()
            self.finish()
        except BaseException as error:
            self.failure = error

    def finish(self):
        pass

    def until(self, probe):
        """Waits for `probe`, and passes on what ended the thread meanwhile."""
        eventually(lambda: self.failure or probe(), 60)
        if self.failure:
            raise self.failure

    def await_progress(self, wanted):
        self.until(lambda: self.progress >= wanted)

    def stop(self):
        self.stopping = True
        self.until(lambda: not self.is_alive())


def await_progress(workers):
    # The first step may have been answered before this call.
    for worker, wanted in [(worker, worker.progress + 2) for worker in workers]:
        worker.await_progress(wanted)


@contextlib.contextmanager
def working(*workers):
    """Each worker must make progress both before and after the block."""
    try:
        for worker in workers:
            worker.start()
        await_progress(workers)
        yield
        note("the faults are over")
        await_progress(workers)
        note("every client has made progress")
        for worker in workers:
            worker.stopping = True
        for worker in workers:
            worker.stop()
    finally:
        for worker in workers:
            worker.stopping = True
            note(f"{type(worker).__name__}: {worker.progress} steps, {worker.failure!r}")


class Writer(Worker):
    """An idempotent producer that sends 0, 1, 2, ... to each partition."""

    def __init__(self, trio, topic, tag, settings=None, pause_s=0.005):
        super().__init__(trio)
        self.topic, self.tag, self.sent, self.errors = topic, tag, 0, []
        self.pause_s, self.acknowledged = pause_s, [[] for _ in range(PARTITIONS)]
        self.producer = Producer(
            {
                "bootstrap.servers": self.bootstrap,
                "enable.idempotence": True,
                "linger.ms": 2,
                "batch.num.messages": 20,
                "error_cb": lambda error: error.fatal() and self.errors.append(error),
                **EAGER,
                **(settings or {}),
            }
        )

    def step(self):
        # A partition takes any sequence from a producer that it does not know, as on Apache. So a
        # second batch could overtake a first that was refused.
        if len(self.producer) < (600 if self.progress else 1):
            # The sizes vary so that writes end all over a disk block.
            value = f"{self.tag} {self.sent} ".encode().ljust(self.sent * 613 % 1500, b".")
            for partition in range(PARTITIONS):
                self.producer.produce(
                    self.topic.name, value, partition=partition, on_delivery=self.on_delivery
                )
            self.sent += 1
        time.sleep(self.pause_s)
        self.producer.poll(0)

    def on_delivery(self, error, message):
        if error:
            self.errors.append(error)
            return
        number = int(message.value().split()[1])
        self.acknowledged[message.partition()].append((message.offset(), number))
        self.progress = min(map(len, self.acknowledged))

    def finish(self):
        assert self.producer.flush(50) == 0
        self.producer.close()


def new_consumer(bootstrap, group):
    return Consumer(
        {
            "bootstrap.servers": bootstrap,
            "group.id": group,
            "enable.auto.commit": False,
            "auto.offset.reset": "error",
            "isolation.level": "read_committed",
            "check.crcs": True,
            "fetch.wait.max.ms": 100,
            "fetch.error.backoff.ms": 50,
            **EAGER,
        }
    )


def take(consumer, count):
    """The next records. The consumer mends its connections itself; any other error is a fault."""
    messages = consumer.consume(count, 0.05)
    errors = [message.error() for message in messages if message.error()]
    assert errors == []
    return messages


class Reader(Worker):
    """A read_committed consumer. `seen` has, by partition, each offset and its value's words."""

    def __init__(self, trio, topic):
        super().__init__(trio)
        self.seen, self.positions = [[] for _ in range(PARTITIONS)], [0] * PARTITIONS
        self.assigned = [TopicPartition(topic.name, p, OFFSET_BEGINNING) for p in range(PARTITIONS)]
        self.consumer = new_consumer(self.bootstrap, unique("reader"))
        self.consumer.assign(self.assigned)

    def step(self):
        for message in take(self.consumer, 1000):
            words = message.value().rstrip(b".").decode().split()
            self.seen[message.partition()].append((message.offset(), *words))
        self.positions = [found.offset for found in self.consumer.position(self.assigned)]

    def read_to(self, ends):
        self.until(lambda: all(at >= end for at, end in zip(self.positions, ends, strict=True)))

    def finish(self):
        self.consumer.close()


@contextlib.contextmanager
def reading(reader):
    reader.start()
    try:
        yield reader
    finally:
        reader.stop()


class WireWorker(Worker):
    """Finds leaders and coordinators, and retries as a client does, but hides no error code."""

    def __init__(self, trio, patience_s=60, guides=None):
        super().__init__(trio)
        self.guides = guides or trio.nodes
        self.patience_s, self.clients, self.routes = patience_s, {}, {}

    def exchange(self, address, request, timeout_s):
        """What `request` makes of a connection, or None if that broke."""
        try:
            if address not in self.clients:
                self.clients[address] = Client(address)
            self.clients[address].socket.settimeout(timeout_s)
            return request(self.clients[address])
        except OSError:
            if address in self.clients:
                self.clients.pop(address).close()
            return None

    def attempt(self, locate, key, request):
        """One try at the node that `locate` names for `key`. None calls for another."""
        if not self.routes.get(key):
            anyone = random.choice(self.guides).address
            self.routes[key] = self.exchange(anyone, lambda client: locate(client, *key), 0.3)
        reply = self.routes[key] and self.exchange(self.routes[key], request, self.patience_s)
        if reply and reply.error_code not in RETRIABLE:
            return reply
        del self.routes[key]
        time.sleep(0.02)
        return None

    def insist(self, locate, key, request):
        while not self.stopping:
            if reply := self.attempt(locate, key, request):
                return reply
        raise Stopped

    def finish(self):
        for client in self.clients.values():
            client.close()


def coordinator(client, key_type, key):
    reply = client.call("FindCoordinator", 3, key=key, key_type=key_type)
    return None if reply.error_code else f"{reply.host}:{reply.port}"


def leader(client, topic, partition):
    wanted = [{"name": topic.name}]
    reply = client.call("Metadata", 12, topics=wanted, allow_auto_topic_creation=False)
    ids = [p.leader_id for p in reply.topics[0].partitions if p.partition_index == partition]
    return next((f"{b.host}:{b.port}" for b in reply.brokers if b.node_id in ids), None)


def fetch_offset(client, group, topic):
    """The committed offset of partition 0."""
    topics = [{"name": topic.name, "partition_indexes": [0]}]
    reply = client.call("OffsetFetch", 7, group_id=group, topics=topics, require_stable=True)
    return reply if reply.error_code else reply.topics[0].partitions[0]


def offset_entries(topic, offset, partition=0):
    partitions = [{"partition_index": partition, "committed_offset": offset}]
    return [{"name": topic.name, "partitions": partitions}]


class Committer(WireWorker):
    """Fetches a group's offset and commits a higher one.

    It never gives up on a connection, so no old commit of its own can arrive after a newer one.
    """

    def __init__(self, trio, topic, group):
        super().__init__(trio)
        self.topic, self.group, self.numbers = topic, group, itertools.count()
        self.acknowledged, self.sent, self.readings = -1, -1, []

    def step(self):
        reply = self.insist(coordinator, (GROUP, self.group), self.fetch_and_commit)
        assert reply.error_code == 0, reply
        time.sleep(0.02)

    def fetch_and_commit(self, client):
        # A node that wakes from a pause may answer before it hears that it was replaced. One that
        # takes a commit has all that came before it.
        proof = self.commit(client, 0, partition=1)
        fetched = proof if proof.error_code else fetch_offset(client, self.group, self.topic)
        if fetched.error_code:
            return fetched
        self.readings.append((self.acknowledged, fetched.committed_offset, self.sent))
        self.sent = next(self.numbers)
        answer = self.commit(client, self.sent)
        if answer.error_code == 0:
            self.acknowledged, self.progress = self.sent, self.progress + 1
        return answer

    def commit(self, client, offset, partition=0):
        topics = offset_entries(self.topic, offset, partition)
        reply = client.call("OffsetCommit", 8, group_id=self.group, topics=topics)
        return reply.topics[0].partitions[0]
