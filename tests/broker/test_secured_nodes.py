"""Nodes that authenticate each other: what goes on working, and who is kept out."""

import contextlib
import copy
import shutil
import socket
import struct
import time

import pytest

import workloads
from client import eventually
from cluster import HOST, Node, free_port
from faults import SETTINGS, Schedule, batches_on_disk
from secured_nodes import (
    EVERYONE,
    NODES,
    SecuredNodes,
    SecuredTrio,
    jaas,
    jaas_key,
    node_certificates,
)
from security import CLUSTER, add_acl, delete_acls
from survival import assert_survives, assert_transactions_survive
from three_nodes import QUORUM

CLUSTER_ACTION = 9
SMALL = {"ringway.shards": 1, "auto.leader.rebalance.enable": "false"}
LISTENERS = ["brokers", "controller"]


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    return node_certificates(tmp_path_factory.mktemp("certificates"))


@contextlib.contextmanager
def secured(certificates, protocol="SASL_SSL", mechanism="PLAIN", settings=SMALL):
    with SecuredNodes("ringway", certificates, protocol, mechanism, settings) as cluster:
        trio = SecuredTrio(cluster)
        try:
            yield trio
            logs = "".join(node.log.read_text() for node in trio.nodes)
            assert [word for word in ["panicked", *EVERYONE.values()] if word in logs] == []
        finally:
            for client in trio.clients.values():
                client.close()
            for node in trio.nodes:
                print(f"--- node {node.id}\n{node.log.read_text()[-8000:]}")


def test_nothing_acknowledged_is_lost_with_sasl_ssl_on_every_listener(certificates, monkeypatch):
    login = {
        "security.protocol": "SASL_SSL",
        "ssl.ca.location": str(certificates / "ca.crt"),
        "sasl.mechanism": "PLAIN",
        "sasl.username": "root",
        "sasl.password": EVERYONE["root"],
    }
    for key, value in login.items():
        monkeypatch.setitem(workloads.EAGER, key, value)

    def kill_the_quorums_leader(*_):
        Schedule(trio).kill_one(trio.ranked()[0])
        trio.revive()

    with secured(certificates, settings=SETTINGS) as trio:
        monkeypatch.setattr(workloads, "Client", trio.cluster.connect)
        assert_survives(trio, kill_the_quorums_leader)
        # An echo that hung up at once would keep a slow machine busy with handshakes.
        assert_transactions_survive(trio, kill_the_quorums_leader, echo_patience_s=5)


def term(trio):
    reply = trio.at(trio.nodes[0]).call("DescribeQuorum", 2, topics=QUORUM)
    return reply.topics[0].partitions[0].leader_epoch


@pytest.mark.parametrize("protocol", ["SASL_SSL", "SASL_PLAINTEXT"])
def test_sessions_that_end_disturb_neither_replication_nor_the_quorum(certificates, protocol):
    mechanism = "SCRAM-SHA-512" if protocol == "SASL_PLAINTEXT" else "PLAIN"
    settings = {f"listener.name.{name}.connections.max.reauth.ms": 2400 for name in LISTENERS}
    settings["ringway.sasl.scram.initial.users"] = ",".join(
        f"SCRAM-SHA-512=[name={name},password={EVERYONE[name]}]" for name in NODES
    )
    # Too long for anything but a broken connection to bring a failover.
    settings["broker.session.timeout.ms"] = 600_000
    with secured(certificates, protocol, mechanism, SMALL | settings) as trio:
        chief, *others = trio.ranked()
        topic, before = trio.create([chief, *others]), term(trio)
        marks = [len(node.log.read_text()) for node in trio.nodes]
        # Two lifetimes, in which followers are both busy and idle.
        for _ in range(2):
            trio.write(chief, topic, b"a")
            time.sleep(2.5)
        trio.write(chief, topic, b"b")
        assert term(trio) == before
        for node, mark in zip(trio.nodes, marks, strict=True):
            assert " WARN " not in node.log.read_text()[mark:]
        chief.kill()
        assert trio.read(trio.settle(topic, leaders=others), topic) == [b"a", b"a", b"b"]
        # Without its metadata, it has only its settings to check the others' logins against.
        shutil.rmtree(chief.data)
        trio.revive()
        trio.settle(topic, isr=trio.nodes)


@contextlib.contextmanager
def running_with(node, settings):
    """Runs a stopped node with other settings. Gives a way to wait for a line of its log."""
    own, mark = node.config.read_text(), len(node.log.read_text())
    node.config.write_text(own + "".join(f"{key}={value}\n" for key, value in settings.items()))
    node.launch()
    try:
        yield lambda *words: await_line(node, *words, mark=mark)
    finally:
        node.kill()
        node.config.write_text(own)


def await_line(node, *words, mark=0):
    def lines():
        return node.log.read_text()[mark:].splitlines()

    eventually(lambda: any(all(word in line for word in words) for line in lines()))


def metadata_on_disk(node):
    return b"".join(file.read_bytes() for file in (node.data / "__ringway_metadata").iterdir())


def assert_kept_out(trio, impostures):
    """Node 3 returns with each of the settings. With them come what it and node 1 must log."""
    first, second, third = trio.nodes
    topic = trio.create(trio.nodes)
    pair = copy.copy(trio)
    pair.nodes = [first, second]
    third.stop()
    trio.write(first, topic, b"private")
    for settings, its_words, their_words in impostures:
        with running_with(third, settings) as await_own_line:
            await_own_line(*its_words)
            await_line(first, *their_words)
            later = pair.create([first, second])
            assert len(trio.at(first).call("Metadata", 12, topics=[]).brokers) == 2
            assert later.name.encode() not in metadata_on_disk(third)
            assert batches_on_disk(third, topic, 0) == []

    # With its vote, node 1 would have a majority.
    with running_with(third, settings) as await_own_line:
        await_own_line(*its_words)
        second.kill()
        wanted = {"name": "outvoted", "num_partitions": 1, "replication_factor": 1}
        reply = trio.at(first).call("CreateTopics", 7, topics=[wanted], timeout_ms=2000)
        assert reply.topics[0].error_code != 0
    third.start()
    assert trio.try_create(first).error_code == 0
    trio.revive()
    trio.settle(topic, isr=trio.nodes)


def logging_in_as(user, password=None, listeners=LISTENERS):
    return {jaas_key(name): jaas("PLAIN", user, password) for name in listeners}


def test_a_node_without_a_password_or_the_right_is_kept_out(certificates):
    open_map = "CLIENTS:SASL_SSL,BROKERS:{0},CONTROLLER:{0}".format
    key = "listener.security.protocol.map"
    impostures = [
        ({key: open_map("PLAINTEXT")}, [key], ["plaintext"]),
        ({key: open_map("SSL")}, [key], ["did not log in"]),
        (logging_in_as("node-3", "wrong"), ["cannot log in", "sasl.jaas.config"], ["node-3"]),
        (logging_in_as("bob"), ["User:bob lacks ClusterAction"], ["User:bob lacks ClusterAction"]),
    ]
    with secured(certificates) as trio:
        assert_kept_out(trio, impostures)


def test_a_node_without_a_trusted_certificate_or_the_right_is_kept_out(certificates):
    key, lacks = "ssl.keystore.location", "User:CN=bob lacks ClusterAction"
    impostures = [
        ({key: certificates / "foreign.pem"}, ["TLS", "ssl."], ["TLS", "ssl.truststore"]),
        ({key: certificates / "bob.pem"}, [lacks], [lacks]),
    ]
    with secured(certificates, "SSL") as trio:
        assert_kept_out(trio, impostures)


@pytest.fixture(scope="module")
def shared(certificates):
    with secured(certificates, settings=SMALL | {"broker.session.timeout.ms": 6000}) as trio:
        yield trio


def test_a_member_copies_nothing_without_the_brokers_credentials(shared, certificates):
    first, _, third = shared.nodes
    topic = shared.create([first, third])
    third.stop()
    shared.write(first, topic, b"private")
    distrust = {"listener.name.brokers.ssl.truststore.location": certificates / "other-ca.crt"}
    for settings, words in [
        (logging_in_as("node-3", "wrong", ["brokers"]), ["cannot log in", "sasl.jaas.config"]),
        (logging_in_as("bob", None, ["brokers"]), ["lacks ClusterAction"]),
        (distrust, ["TLS", "ssl.truststore"]),
    ]:
        with running_with(third, settings) as await_own_line:
            await_own_line("cannot fetch from broker 1", *words)
            assert shared.partitions(first, topic)[0].isr_nodes == [1]
            assert batches_on_disk(third, topic, 0) == []
    shared.revive()
    shared.settle(topic, isr=[first, third])


def test_a_right_from_an_acl_admits_a_node_until_it_is_revoked(shared):
    first, _, third = shared.nodes
    add_acl(shared.at(first), "bob", CLUSTER_ACTION, CLUSTER, "kafka-cluster")
    third.stop()
    with running_with(third, logging_in_as("bob")) as await_own_line:
        third.wait_ready(brokers=3)
        topic = shared.create([first, third])
        shared.write(first, topic, b"copied")
        assert len(batches_on_disk(third, topic, 0)) == 1
        delete_acls(shared.at(first), principal_filter="User:bob")
        await_own_line("refuses this node", "User:bob lacks ClusterAction")
        reply = shared.try_create(first, assignments=[{"partition_index": 0, "broker_ids": [1]}])
        assert reply.error_code == 0 and reply.name.encode() not in metadata_on_disk(third)
    shared.revive()


def test_a_node_that_is_only_a_broker_logs_in_to_a_listener_that_it_does_not_bind(shared):
    first = shared.nodes[0]
    broker = Node("ringway", 4, shared.cluster.folder, None)
    broker.config.write_text(first.config.read_text())
    broker.log.touch()
    listeners = f"CLIENTS://{broker.address},BROKERS://{HOST}:{free_port()}"
    own = {"process.roles": "broker", "node.id": 4, "log.dirs": broker.data, "listeners": listeners}
    with running_with(broker, own) as await_own_line:
        await_own_line("ready in")
        topic = shared.create([first, broker])
        shared.write(first, topic, b"copied")
        assert len(batches_on_disk(broker, topic, 0)) == 1
    shared.settle(topic, isr=[first])


def test_strangers_get_little_on_the_controller_listener_and_keep_no_node_out(shared):
    first, second, third = shared.nodes
    third.stop()
    with contextlib.ExitStack() as stack:
        idle = [
            stack.enter_context(socket.create_connection((HOST, node.controller_port), 60))
            for node in (first, second)
            for _ in range(600)
        ]
        third.start()
        assert [stranger.recv(1) for stranger in idle] == [b""] * len(idle)

    raw = socket.create_connection((HOST, first.controller_port), 60)
    with shared.cluster.context.wrap_socket(raw, server_hostname=HOST) as greedy:
        greedy.sendall(struct.pack(">i", 64 << 20))
        await_line(first, "67108864 bytes")
