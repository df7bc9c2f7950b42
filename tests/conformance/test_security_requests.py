"""Every request, sent with no rights, with all but one, and with just those that it needs."""

import uuid

import pytest

from client import Topic, eventually, unique
from groups import Consumer, new_group, partitions_of
from rights import CASES, REFUSALS, World, administer, fetch, guarded_cluster
from security import (
    ALL,
    ANY,
    CLUSTER,
    CREATE,
    DENY,
    DESCRIBE,
    GROUP,
    READ,
    TOPIC,
    TOPIC_DENIED,
    acl,
    acl_filter,
    acls,
    add_acl,
    delete_acls,
)
from wire import Codec, schema

INVALID_REQUEST, SECURITY_DISABLED, UNKNOWN_TOPIC_ID = 42, 54, 100
# A login ends with these, so each needs a connection of its own.
LOGIN = {"SaslHandshake", "SaslAuthenticate"}


@pytest.fixture(scope="module")
def secured(kind):
    settings = {
        "group.initial.rebalance.delay.ms": 0,
        "group.consumer.session.timeout.ms": 600_000,
        "group.consumer.max.session.timeout.ms": 600_000,
    }
    with guarded_cluster(kind, settings) as running:
        yield running


@pytest.fixture
def admin(secured):
    yield from administer(secured)


def codes(part):
    """Every error code in a reply but 0."""
    if isinstance(part, list):
        return set().union(*map(codes, part))
    if not isinstance(part, dict):
        return set()
    own = {code for name, code in part.items() if name in ("error_code", "partition_error_code")}
    return own - {0} | codes(list(part.values()))


def versions_of(client, case):
    key = schema(f"{case.api}Request")["apiKey"]
    (served,) = (api for api in client.call("ApiVersions", 0).api_keys if api.api_key == key)
    return [v for v in range(served.min_version, served.max_version + 1) if v in case.versions]


def give_alice(admin, creations):
    delete_acls(admin, principal_filter="User:alice")
    assert not codes(admin.call("CreateAcls", 3, creations=creations))
    eventually(lambda: len(described(admin, principal_filter="User:alice")) == len(creations))


def described(admin, **given):
    resources = admin.call("DescribeAcls", 3, **acl_filter(**given)).resources
    return [one for resource in resources for one in resource.acls]


def acls_for(world, rights, **other):
    return [acl("alice", r.operation, r.kind, getattr(world, r.resource), **other) for r in rights]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.api)
def test_a_request_shows_and_changes_nothing_without_its_rights(secured, admin, case):
    world = World(admin)
    before, versions = world.state(), versions_of(admin, case)

    def send(user, version):
        client = secured.log_in(user)
        reply = client.call(case.api, version, **case.fields(world))
        client.close()
        return reply

    for version in versions:
        reply = send("bob", version)
        if case.api not in LOGIN:
            assert codes(reply) == {right.code for right in case.needs[:1]} - {0}, version
        asked = Codec(f"{case.api}Request", version).encode(case.fields(world))
        known = [str(world.topic_id)] * (world.topic_id.bytes in asked)
        hidden = [s for s in world.secrets() if s.encode() not in asked and s not in known]
        assert [secret for secret in hidden if secret in repr(reply)] == [], version

    everything = [acl("alice", ALL, k, world.cluster if k == CLUSTER else "*") for k in REFUSALS]
    for right in case.needs:
        denials = acls_for(world, [right, *right.instead], permission_type=DENY)
        give_alice(admin, everything + denials)
        for version in versions:
            reply = send("alice", version)
            assert codes(reply) == {right.code} - {0}, (right, version)
            assert not case.shows or str(getattr(world, case.shows)) not in repr(reply)
    assert world.state() == before

    if case.needs:
        give_alice(admin, acls_for(world, case.needs))
        reply = send("alice", versions[-1])
        assert not codes(reply) & set(REFUSALS.values()), reply
        assert not case.shows or str(getattr(world, case.shows)) in repr(reply)


def test_a_deleted_acl_stops_a_partition_that_is_in_a_fetch_session(secured, admin):
    world, alice = World(admin), secured.log_in("alice")
    add_acl(admin, "alice", READ, TOPIC, world.topic)
    first = alice.call("Fetch", 13, session_epoch=0, **fetch(world))
    assert first.session_id and world.payload in repr(first)
    delete_acls(admin)
    second = alice.call("Fetch", 13, session_id=first.session_id, session_epoch=1)
    assert codes(second) == {TOPIC_DENIED} and world.payload not in repr(second)


def test_a_regular_expression_matches_only_topics_that_the_member_may_describe(secured, admin):
    mine, theirs, group = admin.create_topic(), admin.create_topic(), new_group(admin)
    add_acl(admin, "alice", READ, GROUP, group)
    add_acl(admin, "alice", DESCRIBE, TOPIC, mine.name)
    both = f"{mine.name}|{theirs.name}"
    member = Consumer(secured.log_in("alice"), group, subscribed_topic_regex=both).join()
    assert eventually(member.confirm) == partitions_of(mine, 1)


def test_a_topics_creator_sees_its_settings_only_with_the_right_to(secured, admin):
    add_acl(admin, "alice", CREATE, TOPIC, "*")
    wanted = [{"name": unique("topic"), "num_partitions": 1, "replication_factor": 1}]
    (new,) = (
        secured.log_in("alice").call("CreateTopics", 7, topics=wanted, timeout_ms=30_000).topics
    )
    assert (new.error_code, new.topic_config_error_code) == (0, TOPIC_DENIED)
    assert (new.configs, new.num_partitions) == ([], -1)


def test_an_id_is_named_only_to_a_user_who_may_describe_its_topic(secured, admin):
    topic, alice = admin.create_topic(), secured.log_in("alice")

    def deletion(topic):
        asked = [{"name": None, "topic_id": topic.id}]
        (answer,) = alice.call("DeleteTopics", 6, topics=asked, timeout_ms=30_000).responses
        return answer.error_code, answer.name

    assert deletion(topic) == (TOPIC_DENIED, None)
    add_acl(admin, "alice", DESCRIBE, TOPIC, topic.name)
    assert deletion(topic) == (TOPIC_DENIED, topic.name)
    assert deletion(Topic("", uuid.uuid4())) == (UNKNOWN_TOPIC_ID, None)


def test_authorized_operations_follow_the_acls(secured, admin):
    alice, group = secured.log_in("alice"), World(admin).group

    def on_the_cluster():
        reply = alice.call("DescribeCluster", 1, include_cluster_authorized_operations=True)
        return reply.cluster_authorized_operations

    add_acl(admin, "alice", CREATE, CLUSTER, World.cluster)
    assert on_the_cluster() == 0
    add_acl(admin, "alice", DESCRIBE, CLUSTER, World.cluster)
    assert on_the_cluster() == 1 << CREATE | 1 << DESCRIBE
    add_acl(admin, "alice", READ, GROUP, group)
    reply = alice.call("DescribeGroups", 5, groups=[group], include_authorized_operations=True)
    assert reply.groups[0].authorized_operations == 1 << READ | 1 << DESCRIBE


def test_a_host_may_be_a_range(secured, admin):
    topic, alice = admin.create_topic(), secured.log_in("alice")
    add_acl(admin, "alice", READ, TOPIC, topic.name, host="10.0.0.0/8")
    assert alice.fetch(topic).error_code == TOPIC_DENIED
    give_alice(admin, [acl("alice", READ, TOPIC, topic.name, host="127.0.0.0/8")])
    assert alice.fetch(topic).error_code == 0


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_bad_acl_fails_alone_unless_it_is_a_filter(admin, version):
    good = acl("alice", READ, TOPIC, "good")

    def create(*faults):
        creations = [good, *({**good, **fault} for fault in faults)]
        return [
            r.error_code for r in admin.call("CreateAcls", version, creations=creations).results
        ]

    assert create({"operation": ANY}) == [-1, -1]
    faults = [{"resource_name": ""}, {"resource_type": CLUSTER}, {"principal": "alice"}]
    faults += [{"host": ""}, {"host": "10.0.0.0/33"}, {"operation": 99}, {"resource_type": 99}]
    assert create({}, *faults) == [0, 0] + [INVALID_REQUEST] * len(faults)
    assert len(eventually(lambda: acls(admin))) == 1
    assert acls(admin, operation=99) == set()
    filters = [acl_filter(operation=99), acl_filter(), acl_filter()]
    results = admin.call("DeleteAcls", version, filters=filters).filter_results
    outcomes = [(r.error_code, len(r.matching_acls)) for r in results]
    assert outcomes == [(INVALID_REQUEST, 0), (0, 1), (0, 1)]


def test_without_an_authorizer_there_are_no_acls(client):
    for api, fields in [
        ("DescribeAcls", acl_filter()),
        ("CreateAcls", {"creations": [acl("alice", READ, TOPIC, "any")]}),
        ("DeleteAcls", {"filters": [acl_filter()]}),
    ]:
        assert codes(client.call(api, 3, **fields)) == {SECURITY_DISABLED}
