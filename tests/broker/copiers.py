"""Consume-transform-produce loops. Each copies one partition to all of another topic's.

A copy's value is the loop's tag, the transaction's number and the input's offset.
"""

import random
import time
from collections import deque

from confluent_kafka import KafkaException, Producer, TopicPartition

from audit import ABORTED, COMMITTED, UNKNOWN
from faults import PARTITIONS, SEED, note
from records import TRANSACTIONAL, build_batch, parse_batches
from workloads import (
    EAGER,
    GROUP,
    TRANSACTION,
    WireWorker,
    Worker,
    coordinator,
    fetch_offset,
    leader,
    new_consumer,
    offset_entries,
    take,
)

TIMEOUT_MS = 3000
INPUTS = 5
# INVALID_PRODUCER_EPOCH, INVALID_TXN_STATE, PRODUCER_FENCED and TRANSACTION_ABORTABLE: what a
# producer hears once its transaction has timed out.
OVERTAKEN = {47, 48, 90, 120}
# Once the group coordinator that it has cached leaves the metadata, librdkafka's
# send_offsets_to_transaction sends nothing and ignores its timeout, until some connection
# changes state. Closing idle ones sees to that.
CHURN = {"connections.max.idle.ms": 2000}


class LibraryCopier(Worker):
    """librdkafka, which speaks the older protocol. It aborts one transaction in five."""

    def __init__(self, trio, source, sink, tag):
        super().__init__(trio)
        self.source, self.sink, self.tag = source, sink, tag
        self.random, self.outcomes, self.producer = random.Random(f"{SEED} {tag}"), {}, None
        self.consumer = new_consumer(self.bootstrap, tag)

    def step(self):
        try:
            if self.producer is None:
                self.begin_again()
            if inputs := take(self.consumer, INPUTS):
                self.copy([message.offset() for message in inputs])
        except KafkaException as error:
            note(f"{self.tag} begins again after {error}")
            self.producer = None

    def begin_again(self):
        identity = {"transactional.id": self.tag, "transaction.timeout.ms": TIMEOUT_MS}
        self.producer = Producer(
            {"bootstrap.servers": self.bootstrap, **identity, **CHURN, **EAGER}
        )
        self.producer.list_topics(self.sink.name, 30)
        self.producer.init_transactions(30)
        self.rewind()

    def rewind(self):
        (found,) = self.consumer.committed([TopicPartition(self.source.name, 0)], 30)
        if found.error:
            raise KafkaException(found.error)
        self.consumer.assign([TopicPartition(self.source.name, 0, max(found.offset, 0))])

    def copy(self, offsets):
        number = len(self.outcomes)
        self.outcomes[number] = ABORTED
        self.producer.begin_transaction()
        for offset in offsets:
            for partition in range(PARTITIONS):
                value = f"{self.tag} {number} {offset}"
                self.producer.produce(self.sink.name, value, partition=partition)
        position = [TopicPartition(self.source.name, 0, offsets[-1] + 1)]
        group = self.consumer.consumer_group_metadata()
        self.producer.send_offsets_to_transaction(position, group, 30)
        if self.random.random() < 0.2:
            self.producer.flush(30)
            self.producer.abort_transaction(30)
            self.rewind()
            return
        self.outcomes[number] = UNKNOWN
        self.producer.commit_transaction(30)
        self.outcomes[number] = COMMITTED
        self.progress += 1

    def finish(self):
        self.consumer.close()


class Echo(WireWorker):
    """A network that delivers requests late and more than once, on connections of its own."""

    def __init__(self, trio, patience_s):
        super().__init__(trio, patience_s)
        self.random, self.requests = random.Random(SEED), deque(maxlen=60)

    def step(self):
        time.sleep(0.01)
        if self.requests:
            # Mostly the newest, which race with the end of their transactions.
            age = int(len(self.requests) * self.random.random() ** 3)
            self.progress += bool(self.attempt(*self.requests[-1 - age]))


class Overtaken(Exception):
    pass


class WireCopier(WireWorker):
    """Either protocol, by hand. It gives every Produce and EndTxn to `echo` too, or to it alone.

    In the older protocol nothing tells an EndTxn from that of the epoch's next transaction. So
    there, one is repeated at once, and is delayed only past the end of its epoch.
    """

    def __init__(self, trio, source, sink, tag, protocol, echo):
        super().__init__(trio, patience_s=1 if protocol == 2 else 60)
        self.source, self.sink, self.tag = source, sink, tag
        self.protocol, self.echo, self.held = protocol, echo, []
        self.random, self.outcomes, self.identity = random.Random(f"{SEED} {tag}"), {}, None

    def step(self):
        try:
            if self.identity is None:
                self.begin_again()
            if offsets := self.next_inputs():
                self.copy(offsets)
        except Overtaken as error:
            note(f"{self.tag} begins again after error {error}")
            self.identity = None

    def send(self, locate, key, request):
        reply = self.insist(locate, key, request)
        if reply.error_code in OVERTAKEN:
            raise Overtaken(reply.error_code)
        assert reply.error_code == 0, reply
        return reply

    def to_coordinator(self, api, version, part=lambda reply: reply, **fields):
        key = TRANSACTION, self.tag
        return coordinator, key, lambda client: part(client.call(api, version, **fields))

    def begin_again(self):
        fields = {"transactional_id": self.tag, "transaction_timeout_ms": TIMEOUT_MS}
        self.adopt(self.send(*self.to_coordinator("InitProducerId", 5, **fields)))
        self.echo.requests.extend(self.held)
        self.held = []

    def adopt(self, reply):
        self.stamp = {"producer_id": reply.producer_id, "producer_epoch": reply.producer_epoch}
        self.identity, self.sequence = {"transactional_id": self.tag, **self.stamp}, 0

    def next_inputs(self):
        found = self.send(
            coordinator, (GROUP, self.tag), lambda c: fetch_offset(c, self.tag, self.source)
        )
        start = max(found.committed_offset, 0)
        wanted = {"partition": 0, "fetch_offset": start, "partition_max_bytes": 4096}
        topics = [{"topic": self.source.name, "partitions": [wanted]}]

        def fetch(client):
            reply = client.call("Fetch", 12, topics=topics, min_bytes=1, max_wait_ms=100)
            return reply.responses[0].partitions[0]

        batches = parse_batches(self.send(leader, (self.source, 0), fetch).records)
        return [r.offset for batch in batches for r in batch.records if r.offset >= start][:INPUTS]

    def copy(self, offsets):
        number = len(self.outcomes)
        self.outcomes[number] = ABORTED
        plan = self.random.choices(
            ["commit", "abort", "late write", "late commit", "vanish"], [12, 2, 2, 1, 1]
        )[0]
        if self.protocol == 1:
            self.add_partitions()
        values = [f"{self.tag} {number} {offset}".encode() for offset in offsets]
        batch = build_batch(values, flags=TRANSACTIONAL, base_sequence=self.sequence, **self.stamp)
        self.sequence += len(values)
        self.send_offset(offsets[-1] + 1)
        for partition in range(PARTITIONS):
            write = self.write(partition, batch)
            self.echo.requests.append(write)
            if plan != "late write" or partition == 0:
                self.send(*write)

        commits = plan in ("commit", "late commit")
        version = 4 if self.protocol == 1 else 5
        end = self.to_coordinator("EndTxn", version, committed=commits, **self.identity)
        self.outcomes[number] = UNKNOWN if commits else ABORTED
        if plan == "late commit":
            self.echo.requests.append(end)
            time.sleep(0.01)
        elif plan != "vanish":
            self.end(end)
            self.outcomes[number] = COMMITTED if commits else ABORTED
            self.progress += commits
        # The older protocol needs a new epoch after a write whose fate is unknown.
        if plan in ("late commit", "vanish") or (plan, self.protocol) == ("late write", 1):
            self.identity = None

    def end(self, request):
        if self.protocol == 2:
            self.echo.requests.append(request)
            self.adopt(self.send(*request))
        else:
            self.held.append(request)
            self.send(*request)
            self.send(*request)

    def write(self, partition, batch):
        version, name = 11 if self.protocol == 1 else 12, {"transactional_id": self.tag}
        key = self.sink, partition
        return leader, key, lambda c: c.produce(self.sink, batch, partition, version, **name)

    def add_partitions(self):
        def first(reply):
            result = reply.results_by_topic_v3_and_below[0].results_by_partition[0]
            result["error_code"] = result.partition_error_code
            return result

        topics = [{"name": self.sink.name, "partitions": list(range(PARTITIONS))}]
        fields = {f"v3_and_below_{k}": v for k, v in {**self.identity, "topics": topics}.items()}
        self.send(*self.to_coordinator("AddPartitionsToTxn", 3, first, **fields))
        self.send(*self.to_coordinator("AddOffsetsToTxn", 3, group_id=self.tag, **self.identity))

    def send_offset(self, offset):
        version, topics = 4 if self.protocol == 1 else 5, offset_entries(self.source, offset)
        fields = {"group_id": self.tag, "topics": topics, **self.identity}
        self.send(
            coordinator,
            (GROUP, self.tag),
            lambda c: c.call("TxnOffsetCommit", version, **fields).topics[0].partitions[0],
        )
