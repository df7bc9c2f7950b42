"""A cluster with something of everything in it, and the rights that each request needs there."""

import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from client import LATEST, Client, eventually, unique
from groups import Consumer, await_group, commit, fetch_offsets, new_group, offset_entry
from records import TRANSACTIONAL, build_batch
from security import (
    ALTER,
    ALTER_CONFIGS,
    AUTHORIZER,
    CLUSTER,
    CLUSTER_DENIED,
    CREATE,
    DELETE,
    DESCRIBE,
    DESCRIBE_CONFIGS,
    GROUP,
    GROUP_DENIED,
    READ,
    TOPIC,
    TOPIC_DENIED,
    TRANSACTIONAL_ID,
    TRANSACTIONAL_ID_DENIED,
    WRITE,
    SecuredCluster,
    acl,
    acl_filter,
    acls,
    add_acl,
    delete_acls,
    sasl_settings,
    store_scram,
)
from transactions import Producer

CLUSTER_ACTION, IDEMPOTENT_WRITE = 9, 12
BROKER, BROKER_LOGGER = 4, 8
REFUSALS = {
    TOPIC: TOPIC_DENIED,
    GROUP: GROUP_DENIED,
    CLUSTER: CLUSTER_DENIED,
    TRANSACTIONAL_ID: TRANSACTIONAL_ID_DENIED,
}


def guarded_cluster(kind: str, settings: dict[str, object]) -> SecuredCluster:
    """Its users log in with PLAIN, and its anonymous clients may do anything."""
    guarded = {"authorizer.class.name": AUTHORIZER, "super.users": "User:ANONYMOUS", **settings}
    return SecuredCluster(kind, {"SASL": ("SASL_PLAINTEXT", sasl_settings("PLAIN"))}, guarded)


def administer(cluster: SecuredCluster) -> Iterator[Client]:
    """The body of a fixture: a super user's client, which leaves no ACL behind."""
    yield (client := Client(cluster.bootstrap))
    delete_acls(client)
    client.close()


class World:
    """A topic with records, two groups, an open transaction, a quota, an ACL and a SCRAM user."""

    cluster, everything = "kafka-cluster", "*"

    def __init__(self, admin: Client) -> None:
        self.admin, self.stored = admin, admin.create_topic()
        self.topic, self.topic_id, self.missing = self.stored.name, self.stored.id, unique("new")
        self.payload, self.user = unique("payload"), unique("user")
        assert admin.produce(self.stored, build_batch([self.payload.encode()])).error_code == 0
        self.group, self.consumers = new_group(admin), await_group(admin, unique("consumers"))
        assert commit(admin, self.group, offset_entry(self.stored, 1)) == 0
        self.member = Consumer(admin, self.consumers, self.stored).join()
        eventually(self.member.confirm)
        self.producer = Producer(admin, protocol=1)
        self.transaction = self.producer.name
        self.producer.write(self.stored, b"open")
        assert store_scram(admin, "SCRAM-SHA-256", self.user, "secret") == 0
        assert admin.call("AlterClientQuotas", 1, **quota(self, 1e9)).entries[0].error_code == 0
        add_acl(admin, self.user, DESCRIBE, TOPIC, self.topic)

    def secrets(self) -> list[str]:
        names = [self.topic, self.payload, self.user, self.group, self.consumers, self.transaction]
        return [*names, str(self.topic_id), self.member.id]

    def state(self) -> list[Any]:
        """All that a request could change."""
        call = self.admin.call
        settings = [
            {"resource_type": kind, "resource_name": name, "configuration_keys": [key]}
            for kind, name, key in (*configured(self), (BROKER_LOGGER, "1", "root"))
        ]
        return [
            sorted(map(repr, call("Metadata", 12, topics=None).topics)),
            self.admin.fetch(self.stored),
            fetch_offsets(self.admin, self.group, None),
            sorted(map(repr, call("ListGroups", 5).groups)),
            call("ConsumerGroupDescribe", 1, group_ids=[self.consumers]),
            self.producer.describe(),
            call("DescribeConfigs", 4, resources=settings),
            call("DescribeClientQuotas", 1, components=[user_filter(self)]),
            call("DescribeUserScramCredentials", 0, users=[{"name": self.user}]),
            acls(self.admin, principal_filter=f"User:{self.user}"),
        ]


@dataclass(frozen=True)
class Right:
    operation: int
    kind: int
    resource: str  # The attribute of `World` that has its name.
    refusal: int | None = None  # Unless it is the kind's own. 0 leaves something out in silence.
    instead: tuple["Right", ...] = ()  # Others that would do as well.

    @property
    def code(self) -> int:
        return REFUSALS[self.kind] if self.refusal is None else self.refusal


@dataclass(frozen=True)
class Case:
    api: str
    fields: Callable[[World], dict[str, Any]]
    needs: tuple[Right, ...] = ()  # In the order in which they are checked.
    versions: range = range(100)
    shows: str | None = None  # What only a client with all of those rights sees.


def topic(operation: int, resource: str = "topic", **more: Any) -> Right:
    return Right(operation, TOPIC, resource, **more)


def group(operation: int, resource: str = "group", **more: Any) -> Right:
    return Right(operation, GROUP, resource, **more)


def cluster(operation: int, **more: Any) -> Right:
    return Right(operation, CLUSTER, "cluster", **more)


def transaction(operation: int, **more: Any) -> Right:
    return Right(operation, TRANSACTIONAL_ID, "transaction", **more)


def quota(w: World, rate: float) -> dict[str, Any]:
    entity = [{"entity_type": "user", "entity_name": w.user}]
    return {"entries": [{"entity": entity, "ops": [{"key": "producer_byte_rate", "value": rate}]}]}


def user_filter(w: World) -> dict[str, Any]:
    return {"entity_type": "user", "match_type": 0, "match": w.user}


def configured(w: World) -> list[tuple[int, str, str]]:
    return [(TOPIC, w.topic, "retention.ms"), (BROKER, "1", "log.retention.ms")]


def setting(kind: int, name: str, key: str, value: str | None = None) -> dict[str, Any]:
    value = value or str(10**9 + uuid.uuid4().int % 10**9)
    configs = [{"name": key, "value": value}]
    return {"resources": [{"resource_type": kind, "resource_name": name, "configs": configs}]}


def settings_of(kind: int, name: str) -> dict[str, Any]:
    return {
        "resources": [{"resource_type": kind, "resource_name": name, "configuration_keys": None}]
    }


def produce(w: World, **batch: Any) -> dict[str, Any]:
    data = [{"index": 0, "records": build_batch([b"more"], **batch)}]
    topics = [{"name": w.topic, "topic_id": w.topic_id, "partition_data": data}]
    return {"acks": -1, "timeout_ms": 30_000, "topic_data": topics}


def produce_in_transaction(w: World) -> dict[str, Any]:
    stamp = {"producer_id": w.producer.id, "producer_epoch": w.producer.epoch, "base_sequence": 1}
    return {**produce(w, flags=TRANSACTIONAL, **stamp), "transactional_id": w.transaction}


def fetch(w: World) -> dict[str, Any]:
    partitions = [{"partition": 0, "partition_max_bytes": 1 << 20}]
    return {"topics": [{"topic": w.topic, "topic_id": w.topic_id, "partitions": partitions}]}


def follow(w: World) -> dict[str, Any]:
    return {**fetch(w), "replica_id": 2}


def named(w: World, **fields: Any) -> dict[str, Any]:
    return {"topics": [{"name": w.topic, **fields}]}


def offsets(w: World) -> dict[str, Any]:
    entry = {**offset_entry(w.stored, 2), "topic_id": w.topic_id}
    return {"group_id": w.group, "topics": [entry]}


def offset_fetch(w: World, topics: list[dict[str, Any]] | None) -> dict[str, Any]:
    batched = topics and [{**one, "topic_id": w.topic_id} for one in topics]
    return {
        "group_id": w.group,
        "topics": topics,
        "groups": [{"group_id": w.group, "topics": batched}],
    }


def addition(w: World) -> dict[str, Any]:
    fields = {**w.producer.identity, **named(w, partitions=[0])}
    return {"transactions": [fields], **{f"v3_and_below_{k}": v for k, v in fields.items()}}


def marker(w: World) -> dict[str, Any]:
    producer = {"producer_id": w.producer.id, "producer_epoch": w.producer.epoch}
    return {"markers": [{**producer, **named(w, partition_indexes=[0])}]}


def member(w: World, **fields: Any) -> dict[str, Any]:
    return {"group_id": w.consumers, "member_id": w.member.id, **fields}


def join(w: World) -> dict[str, Any]:
    timeouts = {"session_timeout_ms": 10_000, "rebalance_timeout_ms": 10_000}
    return {"group_id": w.group, "protocol_type": "any", "protocols": [{"name": "any"}], **timeouts}


def key(name: str, key_type: int) -> dict[str, Any]:
    return {"key": name, "coordinator_keys": [name], "key_type": key_type}


def since(version: int) -> range:
    return range(version, 100)


WAIT = {"timeout_ms": 30_000}
CREATE_NEW = topic(CREATE, "missing", instead=(cluster(CREATE),))
DELETE_TOPIC = topic(DELETE, instead=(cluster(DELETE),))

# fmt: off
CASES = [
    Case("ApiVersions", lambda w: {"client_software_name": "a", "client_software_version": "1"}),
    Case("SaslHandshake", lambda w: {"mechanism": "PLAIN"}),
    Case("SaslAuthenticate", lambda w: {"auth_bytes": b"\0root\0guess"}),
    Case("DescribeCluster", lambda w: {"include_cluster_authorized_operations": True}),

    Case("Produce", produce, (topic(WRITE),), since(3)),
    Case("Produce", produce_in_transaction, (transaction(WRITE), topic(WRITE)), since(3)),
    Case("Fetch", fetch, (topic(READ),), shows="payload"),
    Case("Fetch", follow, (cluster(CLUSTER_ACTION, refusal=TOPIC_DENIED),), range(15)),
    Case("Fetch", lambda w: {**fetch(w), "replica_state": {"replica_id": 2}},
         (cluster(CLUSTER_ACTION, refusal=TOPIC_DENIED),), since(15)),
    Case("Fetch", lambda w: {**fetch(w), "replica_id": -2}, (topic(READ),), range(15)),
    Case("ListOffsets", lambda w: {"replica_id": 2, **named(w, partitions=[{"timestamp": LATEST}])},
         (topic(DESCRIBE),)),
    Case("OffsetForLeaderEpoch", lambda w: {"topics": [{"topic": w.topic, "partitions": [{}]}]},
         (topic(DESCRIBE, instead=(cluster(CLUSTER_ACTION),)),)),
    Case("DeleteRecords", lambda w: {**WAIT, **named(w, partitions=[{"offset": 1}])},
         (topic(DELETE),)),
    Case("DescribeProducers", lambda w: named(w, partition_indexes=[0]), (topic(READ),)),

    Case("Metadata", named, (topic(DESCRIBE),), shows="topic_id"),
    Case("Metadata", lambda w: named(w, name=None, topic_id=w.topic_id), (topic(DESCRIBE),),
         since(12), "topic"),
    Case("Metadata", lambda w: {"topics": None}, (topic(DESCRIBE, refusal=0),), since(1), "topic"),
    Case("Metadata", lambda w: named(w, name=w.missing), (topic(DESCRIBE, "missing"), CREATE_NEW)),
    Case("DescribeTopicPartitions", named, (topic(DESCRIBE),), shows="topic_id"),
    Case("DescribeTopicPartitions", lambda w: {}, (topic(DESCRIBE, refusal=0),), shows="topic"),
    Case("CreateTopics",
         lambda w: {**WAIT, **named(w, name=w.missing, num_partitions=1, replication_factor=1)},
         (CREATE_NEW,)),
    Case("CreatePartitions", lambda w: {**WAIT, **named(w, count=2, assignments=None)},
         (topic(ALTER),)),
    Case("DeleteTopics", lambda w: {**WAIT, "topic_names": [w.topic], **named(w)}, (DELETE_TOPIC,)),
    Case("DeleteTopics", lambda w: {**WAIT, **named(w, name=None, topic_id=w.topic_id)},
         (DELETE_TOPIC,), since(6)),

    Case("DescribeConfigs", lambda w: settings_of(TOPIC, w.topic), (topic(DESCRIBE_CONFIGS),)),
    Case("DescribeConfigs", lambda w: settings_of(BROKER, "1"), (cluster(DESCRIBE_CONFIGS),)),
    Case("DescribeConfigs", lambda w: settings_of(BROKER_LOGGER, "1"),
         (cluster(DESCRIBE_CONFIGS),)),
    Case("AlterConfigs", lambda w: setting(*configured(w)[0]), (topic(ALTER_CONFIGS),)),
    Case("AlterConfigs", lambda w: setting(*configured(w)[1]), (cluster(ALTER_CONFIGS),)),
    Case("IncrementalAlterConfigs", lambda w: setting(*configured(w)[0]), (topic(ALTER_CONFIGS),)),
    Case("IncrementalAlterConfigs", lambda w: setting(*configured(w)[1]),
         (cluster(ALTER_CONFIGS),)),
    Case("IncrementalAlterConfigs", lambda w: setting(BROKER_LOGGER, "1", "root", "ERROR"),
         (cluster(ALTER_CONFIGS),)),
    Case("ListConfigResources", lambda w: {}, (cluster(DESCRIBE_CONFIGS),), shows="topic"),
    Case("DescribeClientQuotas", lambda w: {}, (cluster(DESCRIBE_CONFIGS),), shows="user"),
    Case("AlterClientQuotas", lambda w: quota(w, 2e9), (cluster(ALTER_CONFIGS),)),
    Case("DescribeAcls", lambda w: acl_filter(), (cluster(DESCRIBE),), shows="user"),
    Case("CreateAcls", lambda w: {"creations": [acl(w.user, READ, TOPIC, "*")]}, (cluster(ALTER),)),
    Case("DeleteAcls", lambda w: {"filters": [acl_filter(resource_name_filter=w.topic)]},
         (cluster(ALTER),), shows="user"),
    Case("DescribeUserScramCredentials", lambda w: {"users": []}, (cluster(DESCRIBE),),
         shows="user"),
    Case("AlterUserScramCredentials", lambda w: {"deletions": [{"name": w.user, "mechanism": 1}]},
         (cluster(ALTER),)),

    Case("DescribeLogDirs", lambda w: {"topics": None}, (cluster(DESCRIBE),), since(3), "topic"),
    Case("DescribeLogDirs", lambda w: {"topics": None}, (cluster(DESCRIBE, refusal=0),), range(3),
         "topic"),
    Case("AlterReplicaLogDirs", lambda w: {"dirs": [{"path": "/no", **named(w, partitions=[0])}]},
         (cluster(ALTER),)),
    Case("ElectLeaders",
         lambda w: {**WAIT, "topic_partitions": [{"topic": w.topic, "partitions": [0]}]},
         (cluster(ALTER),)),
    Case("AlterPartitionReassignments", lambda w: named(w, partitions=[{"replicas": [1]}]),
         (cluster(ALTER),)),
    Case("ListPartitionReassignments", lambda w: {}, (cluster(DESCRIBE),)),
    Case("DescribeQuorum",
         lambda w: {"topics": [{"topic_name": "__cluster_metadata", "partitions": [{}]}]},
         (cluster(DESCRIBE),)),
    Case("UpdateFeatures",
         lambda w: {"feature_updates": [{"feature": "group.version", "max_version_level": 1}]},
         (cluster(ALTER),)),
    Case("UnregisterBroker", lambda w: {"broker_id": 7}, (cluster(ALTER),)),

    Case("FindCoordinator", lambda w: key(w.group, 0), (group(DESCRIBE),)),
    Case("JoinGroup", join, (group(READ),)),
    Case("SyncGroup", lambda w: member(w, protocol_type="any", protocol_name="any"),
         (group(READ, "consumers"),)),
    Case("Heartbeat", member, (group(READ, "consumers"),)),
    Case("LeaveGroup", lambda w: member(w, members=[{"member_id": w.member.id}]),
         (group(READ, "consumers"),)),
    Case("ConsumerGroupHeartbeat", lambda w: member(w, **{**w.member.joining, "member_id": "new"}),
         (group(READ, "consumers"), topic(DESCRIBE))),
    Case("ConsumerGroupDescribe", lambda w: {"group_ids": [w.consumers]},
         (group(DESCRIBE, "consumers"), topic(DESCRIBE)), shows="topic"),
    Case("DescribeGroups", lambda w: {"groups": [w.group]}, (group(DESCRIBE),)),
    Case("ListGroups", lambda w: {}, (group(DESCRIBE, refusal=0, instead=(cluster(DESCRIBE),)),),
         shows="group"),
    Case("DeleteGroups", lambda w: {"groups_names": [w.group]}, (group(DELETE),)),
    Case("OffsetCommit", offsets, (group(READ), topic(READ))),
    Case("OffsetFetch", lambda w: offset_fetch(w, [{"name": w.topic, "partition_indexes": [0]}]),
         (group(DESCRIBE), topic(DESCRIBE))),
    Case("OffsetFetch", lambda w: offset_fetch(w, None),
         (group(DESCRIBE), topic(DESCRIBE, refusal=0)), range(2, 10), "topic"),
    Case("OffsetDelete", lambda w: {"group_id": w.group, **named(w, partitions=[{}])},
         (group(DELETE), topic(READ))),

    Case("FindCoordinator", lambda w: key(w.transaction, 1), (transaction(DESCRIBE),), since(1)),
    Case("InitProducerId", lambda w: {"transactional_id": None},
         (cluster(IDEMPOTENT_WRITE, instead=(topic(WRITE, "everything"),)),)),
    Case("InitProducerId",
         lambda w: {"transactional_id": w.transaction, "transaction_timeout_ms": 60_000},
         (transaction(WRITE),)),
    Case("AddPartitionsToTxn", addition, (transaction(WRITE), topic(WRITE)), range(4)),
    Case("AddPartitionsToTxn", addition, (cluster(CLUSTER_ACTION),), since(4)),
    Case("AddOffsetsToTxn", lambda w: {**w.producer.identity, "group_id": w.group},
         (transaction(WRITE), group(READ))),
    Case("TxnOffsetCommit", lambda w: {**w.producer.identity, **offsets(w)},
         (transaction(WRITE), group(READ), topic(READ))),
    Case("EndTxn", lambda w: w.producer.identity, (transaction(WRITE),)),
    Case("WriteTxnMarkers", marker, (cluster(CLUSTER_ACTION, instead=(cluster(ALTER),)),)),
    Case("DescribeTransactions", lambda w: {"transactional_ids": [w.transaction]},
         (transaction(DESCRIBE), topic(DESCRIBE, refusal=0)), shows="topic"),
    Case("ListTransactions", lambda w: {}, (transaction(DESCRIBE, refusal=0),),
         shows="transaction"),
]
# fmt: on
