"""A client that notes in a trace what a node may hold before each request, and must after it."""

import itertools
from dataclasses import replace

from client import EARLIEST, LATEST, Topic, eventually, topic_names
from harness import KIB, produce_fields
from promises import Entry, Found, Promise, kept_promise
from records import CONTROL, TRANSACTIONAL, Record, build_batch, now_ms, parse_batches
from transactions import marker, read_committed, stable_offset
from unannounced import mark

TOPIC, SET_ON_THE_TOPIC = 2, 1
# Batches of one size that fills whole blocks let a stale one line up behind a new one.
BLOCK_BYTES = 4096
# Producers with lower ids write transactions.
IDEMPOTENT_FROM = 10**6
serial_numbers = itertools.count(IDEMPOTENT_FROM)


def batch_of(entry):
    return build_batch(
        [Record(entry.value, entry.key, entry.timestamp)],
        flags=TRANSACTIONAL * entry.is_transactional,
        producer_id=entry.producer,
        producer_epoch=entry.epoch,
        base_sequence=entry.sequence,
    )


def entry_of(batch):
    (record,) = batch.records
    if batch.attributes & CONTROL:
        return Entry(None, None, batch.producer_id, batch.producer_epoch, outcome=marker(batch))
    stamp = batch.producer_id, batch.producer_epoch, batch.base_sequence, record.timestamp
    return Entry(record.key, record.value, *stamp, bool(batch.attributes & TRANSACTIONAL))


def filled(entry, batch_bytes):
    """With a value like no other, in every sector of it."""
    value = (b"%d " % next(serial_numbers) * batch_bytes)[:batch_bytes]
    excess_bytes = len(batch_of(entry._replace(value=value))) - batch_bytes
    return entry._replace(value=value[:-excess_bytes])


class Witness:
    """`client` must be set before use. Each change of `promises` is appended to `trace`."""

    def __init__(self, trace, promises):
        self.trace, self.promises, self.client = trace, promises, None

    def __getitem__(self, name):
        """The newest of a topic's outcomes."""
        return self.promises[name][-1]

    def expect(self, name, *outcomes):
        self.promises = self.promises | {name: outcomes}
        self.trace.append(self.promises)

    def amend(self, name, **changes):
        *others, newest = self.promises[name]
        self.expect(name, *others, replace(newest, **changes))

    def topic(self, name):
        return Topic(name, self[name].id)

    def create(self, name, settings, replicas=(1,)):
        promise = Promise({key: str(value) for key, value in settings.items()})
        self.expect(name, None, promise)
        configs = [{"name": key, "value": value} for key, value in promise.settings.items()]
        placed = [{"partition_index": 0, "broker_ids": replicas}]
        shape = {"num_partitions": -1, "replication_factor": -1, "assignments": placed}
        wanted = [{"name": name, "configs": configs, **shape}]
        (made,) = self.client.call("CreateTopics", 7, topics=wanted, timeout_ms=30_000).topics
        assert made.error_code == 0, made
        self.expect(name, replace(promise, id=made.topic_id))
        self.await_leading(name)

    def await_leading(self, name):
        eventually(lambda: self.client.list_offset(self.topic(name), LATEST).error_code == 0, 90)

    def delete(self, name):
        self.expect(name, self[name], None)
        reply = self.client.call("DeleteTopics", 5, topic_names=[name], timeout_ms=30_000)
        assert reply.responses[0].error_code == 0, reply
        self.expect(name, None)

    def configure(self, name, key, value):
        settings = self[name].settings | {key: str(value)}
        self.expect(name, self[name], replace(self[name], settings=settings))
        change = [{"name": key, "config_operation": 0, "value": str(value)}]
        resource = {"resource_type": TOPIC, "resource_name": name, "configs": change}
        reply = self.client.call("IncrementalAlterConfigs", 1, resources=[resource])
        assert reply.responses[0].error_code == 0, reply
        self.expect(name, self[name])

    def next_entry(self, name, key=None, timestamp=None):
        """It goes on in the sequence of the last record, unless that is gone."""
        written, entry = self[name].written, Entry(key, None, next(serial_numbers))
        if len(written) > self[name].start_min and written[-1].producer >= IDEMPOTENT_FROM:
            entry = entry._replace(producer=written[-1].producer, sequence=written[-1].sequence + 1)
        return entry._replace(timestamp=now_ms() if timestamp is None else timestamp)

    def write(self, name, count=1, batch_bytes=BLOCK_BYTES, **fields):
        for _ in range(count):
            self.append(name, filled(self.next_entry(name, **fields), batch_bytes))

    def append(self, name, *entries):
        offset = len(self[name].written)
        self.amend(name, written=self[name].written + entries)
        fields = produce_fields(self.topic(name), [(0, batch_of(entry)) for entry in entries])
        reply = self.client.call("Produce", 9, transactional_id="any", **fields | {"acks": 1})
        answers = [(it.error_code, it.base_offset) for it in reply.responses[0].partition_responses]
        assert answers == [(0, offset + n) for n in range(len(entries))], f"topic {name}: {answers}"
        self._note_acknowledged(name)

    def begin(self, name, producers, epoch, key, batch_bytes=700):
        """A transaction of one record for each producer."""
        stamp = {"epoch": epoch, "timestamp": now_ms(), "is_transactional": True}
        entries = (Entry(key, None, producer, **stamp) for producer in producers)
        self.append(name, *(filled(entry, batch_bytes) for entry in entries))

    def end(self, name, producers, epoch, outcome):
        markers = tuple(Entry(None, None, it, epoch, outcome=outcome) for it in producers)
        self.amend(name, written=self[name].written + markers)
        assert mark(self.client, self.topic(name), producers, epoch, outcome) == {0}
        self._note_acknowledged(name)

    def _note_acknowledged(self, name):
        if self[name].settings.get("flush.messages") == "1" and len(self.promises[name]) == 1:
            self.amend(name, synced_offset=len(self[name].written))

    def delete_records(self, name, offset):
        self.amend(name, start_max=offset)
        cut = [{"name": name, "partitions": [{"partition_index": 0, "offset": offset}]}]
        reply = self.client.call("DeleteRecords", 2, topics=cut, timeout_ms=30_000)
        assert reply.topics[0].partitions[0].error_code == 0, reply
        self.amend(name, start_min=offset)

    def note_all_synced(self):
        for name in self.promises:
            if promise := self[name]:
                self.expect(name, replace(promise, synced_offset=len(promise.written)))

    def look_at(self, name):
        client, asked = self.client, {"resource_type": TOPIC, "resource_name": name}
        (listed,) = client.call("Metadata", 12, topics=[{"name": name}]).topics
        topic = Topic(name, listed.topic_id)
        eventually(lambda: client.list_offset(topic, LATEST).error_code == 0, 90)
        asked["configuration_keys"] = [
            key for it in self.promises[name] if it for key in it.settings
        ]
        (described,) = client.call("DescribeConfigs", 4, resources=[asked]).results
        own = {
            it.name: it.value for it in described.configs if it.config_source == SET_ON_THE_TOPIC
        }
        start, end = (client.list_offset(topic, which).offset for which in (EARLIEST, LATEST))
        entries = {it.base_offset: entry_of(it) for it in client.read_batches(topic) if it.records}
        committed = [record.offset for record in read_committed(client, topic, max_bytes=32 * KIB)]
        return Found(own, topic.id, start, end, stable_offset(client, topic), entries, committed)

    def audit(self, is_durable):
        """Holds a restarted node to the promises, which then narrow to what it has.

        After a power cut all of that `is_durable`. After a kill, some may be in the page cache.
        """
        names = topic_names(self.client)
        assert names <= self.promises.keys(), f"nobody made {names - self.promises.keys()}"
        for name, outcomes in self.promises.items():
            found = self.look_at(name) if name in names else None
            promise = kept_promise(name, outcomes, found)
            if found:
                promise = replace(promise, id=found.id, written=promise.written[: found.end])
                synced_offset = found.end if is_durable else promise.synced_offset
                start_min = found.start if is_durable else min(promise.start_min, found.start)
                promise = replace(promise, synced_offset=synced_offset, start_min=start_min)
            self.expect(name, promise)
            if found:
                self._check_producer(name, found)

    def _check_producer(self, name, found):
        """A retry of the last record is recognised, and the next in its sequence is not one."""
        last = found.entries.get(found.end - 1)
        if last and last.producer >= IDEMPOTENT_FROM:
            reply = self.client.produce(self.topic(name), batch_of(last))
            assert (reply.error_code, reply.base_offset) == (0, found.end - 1), f"{name}: {reply}"
        self.write(name, key=b"after")
        batches = parse_batches(self.client.fetch(self.topic(name), found.end).records)
        assert [*map(entry_of, batches)] == [self[name].written[-1]], f"{name} took no new write"
