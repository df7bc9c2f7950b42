"""Gives a node every kind of state that it can store, and checks that a node still has it all.

As a program, it writes that node's folders to the archive that its argument names.
"""

import json
import lzma
import sys
import tarfile
import tempfile
from pathlib import Path

from client import EARLIEST, Topic, eventually
from groups import (
    COMPACT_SOON,
    Consumer,
    Member,
    await_group,
    commit,
    committed,
    describe_consumers,
    form,
    member_ids,
    offset_entry,
)
from harness import Broker, values
from records import Record, build_batch
from security import ALLOW, acls, add_acl, store_scram
from three_nodes import new_producer_id
from transactions import ABORT, COMMIT, Producer, committed_values
from unannounced import UNVERIFIED, abort_files, write_many_aborts

FOLDERS = ["a", "b"]
SETTINGS = UNVERIFIED | {
    "log.dirs": ",".join(FOLDERS),
    # A fixture is opened years after it was written.
    "log.retention.ms": -1,
    "offsets.retention.check.interval.ms": 3_600_000,
    "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
    "super.users": "User:ANONYMOUS",
    "metadata.log.max.record.bytes.between.snapshots": 1024,
    "offsets.topic.replication.factor": 1,
    "transaction.state.log.replication.factor": 1,
    "transaction.state.log.min.isr": 1,
    "group.initial.rebalance.delay.ms": 0,
}
CODECS = ["none", "gzip", "snappy", "lz4", "zstd"]
TOPIC, BROKER, READ = 2, 4, 3
USER = [{"entity_type": "user", "entity_name": "alice"}]


def setting(client, resource_type, name, key):
    wanted = {"resource_type": resource_type, "resource_name": name, "configuration_keys": [key]}
    return client.call("DescribeConfigs", 4, resources=[wanted]).results[0].configs[0].value


def retry_of(producer_id):
    return build_batch([b"once"], producer_id=producer_id, producer_epoch=0, base_sequence=0)


def write(broker):
    """Leaves the node stopped, and `facts.json` beside its folders for `check`."""
    client = broker.restart()
    plain = client.create_topic(configs={"segment.ms": 1000})
    for n, codec in enumerate(CODECS):
        batch = build_batch([Record(codec.encode(), timestamp=n * 2000)], codec)
        assert client.produce(plain, batch).error_code == 0
    producer_id = new_producer_id(client)
    assert client.produce(plain, retry_of(producer_id)).error_code == 0
    first = [{"name": plain.name, "partitions": [{"partition_index": 0, "offset": 1}]}]
    client.call("DeleteRecords", 2, topics=first, timeout_ms=30_000)

    compacted = client.create_topic(configs=COMPACT_SOON | {"segment.ms": 1000})
    for n, key in enumerate([b"a", b"a", b"b"]):
        client.produce(compacted, build_batch([Record(b"%d" % n, key=key, timestamp=n * 2000)]))
    eventually(lambda: values(client, compacted) == [b"1", b"2"])

    aborts = client.create_topic()
    among_aborts = write_many_aborts(client, aborts)
    eventually(lambda: any(abort_files(broker.folder / name, aborts) for name in FOLDERS))

    member = form(Member(client, await_group(client, "classic")))
    assert member.commit(plain, 2) == 0
    consumer = Consumer(client, await_group(client, "consumer"), plain).join()
    who = {"member_id": consumer.id, "generation_id_or_member_epoch": consumer.epoch}
    assert commit(client, "consumer", offset_entry(plain, 3), **who) == 0

    transactional = client.create_topic()
    producer = Producer(client, 2, "writer")
    for value, outcome in [(b"aborted", ABORT), (b"committed", COMMIT)]:
        producer.write(transactional, value)
        assert producer.send_offset(await_group(client, "copier"), plain, len(value)) == 0
        producer.end(outcome)
    producer.write(transactional, b"open")

    assert store_scram(client, "SCRAM-SHA-512", "alice", "a fixture's password") == 0
    add_acl(client, "alice", READ, TOPIC, "orders")
    quota = {"entity": USER, "ops": [{"key": "producer_byte_rate", "value": 1e6, "remove": False}]}
    assert client.call("AlterClientQuotas", 1, entries=[quota]).entries[0].error_code == 0
    change = [{"name": "message.max.bytes", "config_operation": 0, "value": "2000000"}]
    node = {"resource_type": BROKER, "resource_name": "1", "configs": change}
    assert client.call("IncrementalAlterConfigs", 1, resources=[node]).responses[0].error_code == 0
    broker.stop()
    facts = {
        "topics": [topic.name for topic in (plain, compacted, aborts, transactional)],
        "among_aborts": [value.decode() for value in among_aborts],
        "producer_ids": [producer_id, producer.id],
        "members": [member.id, consumer.id],
    }
    (broker.folder / "facts.json").write_text(json.dumps(facts))


def check(broker):
    facts, client = json.loads((broker.folder / "facts.json").read_text()), broker.restart()
    wanted = [{"name": name} for name in facts["topics"]]
    found = client.call("Metadata", 12, topics=wanted, allow_auto_topic_creation=False).topics
    by_name = {topic.name: Topic(topic.name, topic.topic_id) for topic in found}
    plain, compacted, aborts, transactional = (by_name[name] for name in facts["topics"])
    idempotent_id, transactional_id = facts["producer_ids"]

    assert client.list_offset(plain, EARLIEST).offset == 1
    assert client.list_offset(plain, 5000).offset == 3
    assert client.produce(plain, retry_of(idempotent_id)).base_offset == len(CODECS)
    assert values(client, plain) == [codec.encode() for codec in CODECS[1:]] + [b"once"]
    assert new_producer_id(client) > transactional_id
    assert values(client, compacted) == [b"1", b"2"]
    assert committed_values(client, aborts) == [value.encode() for value in facts["among_aborts"]]

    offsets = {"classic": 2, "consumer": 3, "copier": len(b"committed")}
    assert {it: committed(client, await_group(client, it), plain) for it in offsets} == offsets
    consumers = [member.member_id for member in describe_consumers(client, "consumer").members]
    assert [*member_ids(client, "classic"), *consumers] == facts["members"]
    producer = Producer(client, 2, "writer")
    assert producer.id == transactional_id
    producer.write(transactional, b"next")
    producer.end(COMMIT)
    assert committed_values(client, transactional) == [b"committed", b"next"]

    assert setting(client, TOPIC, plain.name, "segment.ms") == "1000"
    assert setting(client, BROKER, "1", "message.max.bytes") == "2000000"
    assert acls(client) == {("orders", "User:alice", READ, ALLOW)}
    (user,) = client.call("DescribeUserScramCredentials", 0, users=None).results
    assert (user.user, len(user.credential_infos)) == ("alice", 1)
    (quota,) = client.call("DescribeClientQuotas", 1, components=[]).entries
    assert [(value.key, value.value) for value in quota["values"]] == [("producer_byte_rate", 1e6)]
    assert broker.complaints() == []


def anonymous(entry):
    return entry.replace(uid=0, gid=0, uname="", gname="", deep=False)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="ringway-") as folder:
        node = Broker(Path(folder), SETTINGS)
        try:
            write(node)
        finally:
            node.kill()
        with tarfile.open(sys.argv[1], "x:xz", preset=9 | lzma.PRESET_EXTREME) as archive:
            for name in [*FOLDERS, "facts.json"]:
                archive.add(node.folder / name, name, filter=anonymous)
