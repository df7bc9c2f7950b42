"""ACLs on what only Ringway has, what it says of a refusal, and quotas by user."""

import json
import re
import struct
from pathlib import Path

import pytest

from client import Topic, eventually
from clinic import command_of, run_advice, sees, sees_go
from groups import Consumer, new_group, partitions_of
from records import build_batch
from rights import CASES, CLUSTER_ACTION, World, administer, guarded_cluster
from security import (
    ALTER,
    AUTHORIZER,
    CLUSTER,
    CLUSTER_DENIED,
    DENY,
    DESCRIBE,
    DESCRIBE_CONFIGS,
    GROUP,
    GROUP_DENIED,
    PREFIXED,
    READ,
    TOPIC,
    TOPIC_DENIED,
    WRITE,
    add_acl,
    delete_acls,
)
from test_admin import produce_delay, set_quota
from test_doctor import EXAMINE, HOSTILE, send_examine
from wire import schema

GUARDED = {"authorizer.class.name": AUTHORIZER, "quota.window.size.seconds": 100}


@pytest.fixture(scope="module")
def secured():
    with guarded_cluster("ringway", {"ringway.shards": 2}) as running:
        yield running


@pytest.fixture
def admin(secured):
    yield from administer(secured)


def test_every_served_request_has_a_case(admin):
    sources = (Path(__file__).parents[2] / "src/protocol").glob("*.rs")
    own = [key for path in sources for key in re.findall(r"_KEY: i16 = (\w+);", path.read_text())]
    assert [int(key, 0) for key in own] == [EXAMINE]
    for api in admin.call("ApiVersions", 0).api_keys:
        cases = [case for case in CASES if schema(f"{case.api}Request")["apiKey"] == api.api_key]
        assert any(api.max_version in case.versions for case in cases), api


def test_the_chart_needs_describe_and_describe_configs_on_the_cluster(secured, admin):
    alice = secured.log_in("alice")

    def examine(group=b"\xff\xff"):
        send_examine(alice, 0, group)
        reply = alice.receive_frame()
        return struct.unpack(">h", reply[4:6])[0], reply[10:]

    for operation in (DESCRIBE, DESCRIBE_CONFIGS):
        assert examine() == (CLUSTER_DENIED, b"")
        add_acl(admin, "alice", operation, CLUSTER, World.cluster)
    assert json.loads(examine()[1])["figures"]["node"] == 1
    assert examine(b"\0\1g") == (GROUP_DENIED, b"")


def test_a_client_that_poses_as_a_peer_keeps_its_quotas_and_its_rights(start):
    broker = start({**GUARDED, "allow.everyone.if.no.acl.found": "true"})
    client = broker.connect()
    topic = client.create_topic()
    assert client.produce(topic, build_batch([bytes(20_000)])).error_code == 0
    assert set_quota(client, {"user": None}, consumer_byte_rate=10) == 0
    add_acl(client, "ANONYMOUS", READ, TOPIC, topic.name)
    add_acl(client, "ANONYMOUS", DESCRIBE, TOPIC, "hidden", permission_type=DENY)
    hidden = Topic("hidden", topic.id)
    client.client_id = "ringway-peer-2"
    assert client.fetch(topic).records, "while the cluster has no ACL, anyone has ClusterAction"

    add_acl(client, "ANONYMOUS", DESCRIBE, CLUSTER, World.cluster)
    assert client.list_offset(hidden, -1).error_code == TOPIC_DENIED
    assert client.fetch(topic, replica_id=2).error_code == TOPIC_DENIED
    wanted = {"topic": topic.name, "partitions": [{"partition_max_bytes": 1 << 20}]}
    assert client.call("Fetch", 12, topics=[wanted]).throttle_time_ms > 0
    assert broker.wait_for_line("ANONYMOUS lacks ClusterAction on the cluster")


def test_only_a_client_with_cluster_action_is_charted_as_a_follower(start):
    broker = start({**GUARDED, "allow.everyone.if.no.acl.found": "true", "ringway.shards": 1})
    admin = broker.connect()
    topic = admin.create_topic()
    assert admin.produce(topic, build_batch([bytes(500_000)])).error_code == 0
    for operation in (ALTER, DESCRIBE_CONFIGS):
        add_acl(admin, "ANONYMOUS", operation, CLUSTER, World.cluster)
    add_acl(admin, "ANONYMOUS", CLUSTER_ACTION, CLUSTER, World.cluster, host="127.0.0.3")
    for node in (2, 3):
        client = broker.connect_from(f"127.0.0.{node}")
        client.client_id = f"ringway-peer-{node}"
        assert client.fetch(topic).records and client.fetch(topic).records
        client.close()

    def followers():
        send_examine(admin, 0, b"\xff\xff")
        links = json.loads(admin.receive_frame()[10:])["clients"]["links"]
        return {link["follower"] for _, link in links} - {None}

    assert eventually(followers) == {3}


def test_a_refused_deletion_of_records_writes_nothing(start):
    no_upkeep = {"log.initial.task.delay.ms": 10**9}
    broker = start({**GUARDED, **no_upkeep, "allow.everyone.if.no.acl.found": "true"})
    client = broker.connect()
    kept, other = client.create_topic(), client.create_topic()
    assert client.produce(kept, build_batch([b"x"])).error_code == 0
    add_acl(client, "ANONYMOUS", READ, TOPIC, kept.name)

    def delete_records(topic):
        topics = [{"name": topic.name, "partitions": [{"offset": 0}]}]
        reply = client.call("DeleteRecords", 2, topics=topics, timeout_ms=30_000)
        return reply.topics[0].partitions[0].error_code

    before = (checkpoint := broker.data / "ringway.checkpoint").exists() and checkpoint.read_bytes()
    assert delete_records(kept) == TOPIC_DENIED
    assert (checkpoint.exists() and checkpoint.read_bytes()) == before
    assert delete_records(other) == 0
    assert checkpoint.read_bytes() != before


def test_the_doctor_names_a_missing_right_and_its_advice_grants_it(secured, admin):
    topic, alice = admin.create_topic(), secured.log_in("alice")
    add_acl(
        admin, "*", WRITE, TOPIC, "topic-", resource_pattern_type=PREFIXED, permission_type=DENY
    )
    for _ in range(3):
        assert alice.produce(topic, build_batch([b"x"])).error_code == TOPIC_DENIED
    lack = f"alice lacks Write on topic {topic.name}"
    run_advice(sees(secured.bootstrap, "access-denied", lack, "3 times", "127.0.0.1", "--remove"))
    sees_go(secured.bootstrap, "access-denied", lack)
    assert alice.produce(topic, build_batch([b"x"])).error_code == 0


@pytest.mark.parametrize(("user", "name"), [("alice", "*"), ("bob", " *")])
def test_the_doctor_offers_no_grant_on_every_name(secured, user, name):
    assert secured.log_in(user).call("Heartbeat", 4, group_id=name).error_code == GROUP_DENIED
    finding = sees(secured.bootstrap, "access-denied", f"{user} lacks Read on group", "*")
    assert command_of(finding).endswith(f"--list --principal User:{user}")


def test_topics_that_are_created_on_first_use_spend_the_mutation_quota(start):
    client = start({"num.partitions": 2}).connect()
    assert set_quota(client, {"user": None}, controller_mutation_rate=0.001) == 0

    def first_use(name):
        reply = client.call("Metadata", 12, topics=[{"name": name}], allow_auto_topic_creation=True)
        return reply.topics[0].error_code, reply.throttle_time_ms

    assert [first_use(name) for name in ("first", "second", "first")] == [(0, 0), (3, 0), (0, 0)]
    assert client.call("FindCoordinator", 3, key="group").error_code == 0


def test_the_log_names_refusals_harmlessly_and_not_too_often(start):
    broker = start(GUARDED)
    client = broker.connect()
    client.call("ListGroups", 4)
    client.call("Metadata", 12, topics=None)
    for _ in range(50):
        assert client.call("Heartbeat", 4, group_id=HOSTILE).error_code == GROUP_DENIED
    eventually(lambda: broker.output().count("ANONYMOUS lacks Read on group") >= 10)
    assert broker.output().count(" lacks ") == broker.output().count("lacks Read") < 50
    assert not {"\x1b", "\x9b", "\u202e"} & set(broker.output())


def test_a_regular_expression_follows_the_acls(secured, admin):
    topic, group = admin.create_topic(), new_group(admin)
    add_acl(admin, "alice", READ, GROUP, group)
    member = Consumer(secured.log_in("alice"), group, subscribed_topic_regex=topic.name).join()
    assert member.confirm() == set()
    add_acl(admin, "alice", READ, TOPIC, topic.name)
    assert eventually(member.confirm) == partitions_of(topic, 1)
    delete_acls(admin, resource_type_filter=TOPIC)
    eventually(lambda: not member.confirm())


@pytest.mark.parametrize(
    ("entity", "delayed"),
    [
        ({"user": "alice"}, [False, True, False]),
        ({"user": None}, [False, True, False]),
        ({"user": "alice", "client-id": None}, [False, False, False]),
        ({"user": None, "client-id": "a"}, [False, False, False]),
        ({"client-id": "a"}, [False, False, True]),
    ],
)
def test_a_quota_is_spent_by_those_whom_its_entity_names(entity, delayed):
    """A rate of 10 allows 10,000 bytes at once, so whoever shares a meter is delayed."""
    with guarded_cluster("ringway", {**GUARDED, "authorizer.class.name": ""}) as cluster:
        root = cluster.log_in("root")
        topic = root.create_topic()
        assert set_quota(root, entity, producer_byte_rate=10) == 0

        def is_delayed(user, client_id):
            client = cluster.log_in(user)
            client.client_id = client_id
            return produce_delay(client, topic, 6000) > 0

        assert [
            is_delayed(*who) for who in [("alice", "a"), ("alice", "b"), ("bob", "a")]
        ] == delayed
        assert is_delayed("alice", "a")
