"""How nodes find, admit and refuse each other, and what the operator's tools see of it."""

import json
import os
import shutil
import signal
import socket
import struct
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest

from client import eventually
from cluster import HOST, Cluster, Node, brokers_listed, free_port, ringway_binary
from records import build_batch
from three_nodes import QUORUM, Trio, ids, values
from tools import tool

ROOT = Path(__file__).resolve().parents[2]
SMALL = {"ringway.shards": 1, "auto.leader.rebalance.enable": "false"}
PREAMBLE = b"RINGPEER" + struct.pack(">I", 1)
BROKER_ID_NOT_REGISTERED = 102


@pytest.fixture
def build():
    """Makes clusters that are not yet started, and removes them afterwards."""
    with ExitStack() as stack:

        def make(nodes=3, settings=None):
            cluster = Cluster("ringway", nodes, {**SMALL, **(settings or {})})
            stack.callback(cluster.close)
            stack.callback(lambda: [print(output(node)[-3000:]) for node in cluster.nodes])
            return cluster

        yield make


@pytest.fixture
def trio(build):
    return Trio(build().__enter__())


def output(node):
    return node.log.read_text() if node.log.exists() else ""


def configure(node, settings):
    with node.config.open("a") as file:
        file.writelines(f"{key}={value}\n" for key, value in settings.items())


def launch(node, cluster_id=""):
    command = [ringway_binary(), "start", str(node.config)]
    environment = {**os.environ, "CLUSTER_ID": cluster_id}
    with node.log.open("ab") as log:
        node.process = subprocess.Popen(command, stdout=log, stderr=log, env=environment)


def refusal(node, cluster_id=""):
    launch(node, cluster_id)
    assert node.process.wait(60) == 1
    return output(node).rpartition("error: ")[2]


def add_broker(trio, node_id):
    """A node that is only a broker, not yet started. The cluster removes it with the others."""
    first = trio.nodes[0]
    node = Node("ringway", node_id, first.folder.parent / f"extra-{len(trio.nodes)}", None)
    node.folder.mkdir()
    own = {
        "process.roles": "broker",
        "node.id": node_id,
        "controller.quorum.bootstrap.servers": f"{HOST}:{first.controller_port}",
        "listeners": f"PLAINTEXT://{node.address}",
        "log.dirs": node.data,
    }
    configure(node, {**SMALL, **own})
    trio.nodes.append(node)
    return node


def quorum(trio):
    return trio.at(trio.live[0]).call("DescribeQuorum", 2, topics=QUORUM).topics[0].partitions[0]


def voters(trio):
    return {voter.replica_id: voter.replica_directory_id for voter in quorum(trio).current_voters}


@pytest.mark.parametrize("lost", [".", "__ringway_metadata"], ids=["disk", "metadata log"])
def test_a_voter_that_lost_its_log_replaces_its_old_self_and_then_carries_the_quorum(trio, lost):
    chief, wiped, other = trio.ranked()
    topic = trio.create([wiped, chief, other])
    trio.write(wiped, topic, b"kept")
    before = voters(trio)
    wiped.kill()
    shutil.rmtree(wiped.data / lost)
    wiped.start()
    eventually(lambda: len(now := voters(trio)) == 3 and now[wiped.id] != before[wiped.id])
    trio.settle(topic, isr=trio.nodes)
    chief.kill()
    trio.create([other, wiped])
    eventually(lambda: values(trio.copy_on(wiped, topic)) == [b"kept"])


def test_a_node_that_missed_more_than_the_log_holds_catches_up_from_a_snapshot(build):
    trio = Trio(build(3, {"metadata.log.max.record.bytes.between.snapshots": 1}).__enter__())
    chief, other, absent = trio.ranked()
    deleted, kept = trio.create([absent, chief]), trio.create([chief, absent])
    trio.write(absent, deleted, b"gone")
    absent.stop()
    trio.at(chief).call("DeleteTopics", 5, topic_names=[deleted.name], timeout_ms=60_000)
    later = [trio.create([chief, other]) for _ in range(3)]
    trio.write(chief, kept, b"meanwhile")
    absent.start()
    listed = trio.at(absent).call("Metadata", 12, topics=None).topics
    assert {topic.name for topic in listed} == {topic.name for topic in [kept, *later]}
    assert not (absent.data / f"{deleted.name}-0").exists()
    eventually(lambda: values(trio.copy_on(absent, kept)) == [b"meanwhile"])


def test_a_node_of_another_cluster_is_refused(trio, build):
    stranger = add_broker(trio, 4)
    assert "belongs to cluster elsewhere" in refusal(stranger, "elsewhere")
    stranger.start()
    stranger.stop()

    # The second cluster has the same CLUSTER_ID, as one that was wiped and founded again would.
    second = build(1).__enter__()
    address = f"{HOST}:{second.nodes[0].controller_port}"
    configure(stranger, {"controller.quorum.bootstrap.servers": address})
    for node in trio.nodes:
        node.kill()
    assert "another cluster that was also given the id" in refusal(stranger)
    assert brokers_listed(second.nodes[0].port) == 1


def test_a_second_node_with_the_same_id_is_refused_and_the_first_is_not_disturbed(trio):
    first = add_broker(trio, 4)
    first.start()
    topic = trio.create([first])
    for node_id in [4, 1, 2]:
        assert f"node.id {node_id}" in refusal(add_broker(trio, node_id))
    assert trio.partitions(first, topic)[0].leader_epoch == 0
    assert trio.write(first, topic, b"a") == 0


def test_bootstrap_servers_and_separate_roles_form_a_cluster_that_picks_its_own_id(build):
    cluster = build(5, {"controller.quorum.voters": "", "broker.session.timeout.ms": 600_000})
    controllers, brokers = cluster.nodes[:3], cluster.nodes[3:]
    servers = ",".join(f"{HOST}:{node.controller_port}" for node in controllers)
    for node in cluster.nodes:
        own = {"process.roles": "broker", "listeners": f"PLAINTEXT://{node.address}"}
        if node in controllers:
            # Its advertised name is not the one in the list, so it must find itself by dialling.
            own = {
                "process.roles": "controller",
                "listeners": f"CONTROLLER://localhost:{node.controller_port}",
            }
        configure(node, {"controller.quorum.bootstrap.servers": servers, **own})
    for node in cluster.nodes[::-1]:
        launch(node)
    for node in brokers:
        node.wait_ready(brokers=2)

    trio = Trio(cluster)
    trio.nodes = brokers
    (cluster_id,) = {trio.at(node).call("DescribeCluster", 1).cluster_id for node in brokers}
    assert f"cluster.id={cluster_id}\n" in next(brokers[0].data.glob("*identity*")).read_text()
    described = quorum(trio)
    assert [voter.replica_id for voter in described.current_voters] == ids(controllers)
    assert [observer.replica_id for observer in described.observers] == ids(brokers)

    topic = trio.create(brokers)
    trio.write(brokers[0], topic, b"a")
    chief = controllers[described.leader_id - 1]
    chief.stop()
    assert chief.process.returncode == 0
    brokers[0].kill()
    assert trio.read(trio.settle(topic, leaders=brokers[1:]), topic) == [b"a"]

    client = trio.at(brokers[1])
    listed = client.call("DescribeCluster", 2, include_fenced_brokers=True).brokers
    assert {broker.broker_id: broker.is_fenced for broker in listed} == {4: True, 5: False}
    codes = [client.call("UnregisterBroker", 0, broker_id=4).error_code for _ in range(2)]
    assert codes == [0, BROKER_ID_NOT_REGISTERED]


def test_a_node_that_waits_for_the_others_says_so_and_stops_on_a_signal(build):
    first, second, _ = build().nodes
    launch(first)
    eventually(lambda: f"{second.controller_port} does not answer" in output(first))
    first.stop()
    assert first.process.returncode == 0


def test_malformed_bytes_close_only_their_own_connection(trio):
    term = quorum(trio).leader_epoch
    cases = {
        "does not speak": struct.pack(">ihhih", 10, 18, 0, 1, -1),
        "version 2": b"RINGPEER" + struct.pack(">I", 2),
        "larger than the limit": PREAMBLE + struct.pack(">II", 0xFFFFFFFF, 0),
        "checksum": PREAMBLE + struct.pack(">II", 4, 0) + b"junk",
    }
    for node in trio.nodes:
        for complaint, sent in cases.items():
            with socket.create_connection((HOST, node.controller_port), timeout=60) as connection:
                connection.sendall(sent)
                assert PREAMBLE.startswith(connection.makefile("rb").read())
            eventually(lambda: complaint in output(node))  # noqa: B023
    with socket.create_connection((HOST, trio.nodes[0].controller_port)) as stalled:
        stalled.sendall(PREAMBLE + b"\0\0")
        assert trio.write(trio.nodes[0], trio.create(trio.nodes), b"a") == 0
    assert quorum(trio).leader_epoch == term


def test_a_single_node_founds_no_cluster_over_partitions_whose_metadata_is_missing(start):
    broker = start()
    client = broker.connect()
    topic = client.create_topic()
    assert client.produce(topic, build_batch([b"a"])).error_code == 0
    broker.stop()
    log, aside = broker.data / "__ringway_metadata", broker.folder / "aside"
    log.rename(aside)
    assert "no other voter has one" in broker.refusal()
    aside.rename(log)
    assert values(broker.restart().read_batches(topic)) == [b"a"]


def test_a_leader_whose_log_folder_fails_gives_way(trio):
    failing, *others = trio.nodes
    topic = trio.create(trio.nodes)
    # The partition's folder cannot be made where a file has its name.
    (failing.data / f"{topic.name}-0").touch()
    assert trio.at(failing).produce(topic, build_batch([b"lost"])).error_code != 0
    heir = trio.settle(topic, leaders=others, isr=others)
    assert trio.partitions(heir, topic)[0].offline_replicas == [failing.id]
    assert trio.write(heir, topic, b"a") == 0


def test_apaches_tools_describe_the_quorum_and_drive_a_throttled_move(trio, tmp_path):
    source, target, _ = trio.nodes
    printed = tool("kafka-metadata-quorum", source.address, "describe --status")
    assert f"LeaderId: {trio.ranked()[0].id}" in " ".join(printed.split())
    assert f"CONTROLLER://{HOST}:{target.controller_port}" in printed

    def throttles():
        resources = [{"resource_type": 4, "resource_name": str(target.id)}]
        (result,) = trio.at(target).call("DescribeConfigs", 4, resources=resources).results
        return {config.name: config.value for config in result.configs if config.config_source == 2}

    topic, plan = trio.create([source]), tmp_path / "plan.json"
    trio.write(source, topic, b"a")
    moves = [{"topic": topic.name, "partition": 0, "replicas": [target.id]}]
    plan.write_text(json.dumps({"version": 1, "partitions": moves}))
    arguments = f"--reassignment-json-file {plan}"
    tool("kafka-reassign-partitions", source.address, f"{arguments} --execute --throttle 500000")
    assert throttles() == {
        f"{role}.replication.throttled.rate": "500000" for role in ["leader", "follower"]
    }
    trio.settle(topic, leaders=[target], replicas=[target])
    assert "is completed" in tool(
        "kafka-reassign-partitions", source.address, f"{arguments} --verify"
    )
    eventually(lambda: throttles() == {})


def test_the_script_runs_the_three_example_nodes(tmp_path):
    # A copy, so that the examples' fixed ports can be replaced with free ones.
    shutil.copytree(ROOT / "config", tmp_path / "config")
    (tmp_path / "scripts").mkdir()
    script = shutil.copy(ROOT / "scripts" / "cluster", tmp_path / "scripts")
    ports = {f"9{node}9{use}": free_port() for node in (1, 2, 3) for use in (2, 3)}
    for file in (tmp_path / "config" / "cluster").iterdir():
        text = file.read_text()
        for fixed, free in ports.items():
            text = text.replace(f":{fixed}", f":{free}")
        file.write_text(text)

    command, environment = [script, "--set", "ringway.shards=1"], {"RINGWAY": ringway_binary()}
    with subprocess.Popen(
        command, cwd=tmp_path, env={**os.environ, **environment}, stdout=subprocess.PIPE, text=True
    ) as running:
        try:
            lines = [running.stdout.readline() for _ in range(4)]
            assert f"localhost:{ports['9392']}" in lines[3]
            eventually(lambda: brokers_listed(ports["9192"]) == 3)
        finally:
            running.send_signal(signal.SIGTERM)
    assert running.returncode == 0
    logs = [log.read_text() for log in (tmp_path / "ringway-cluster").glob("*.log")]
    assert ["with everything synced" in log for log in logs] == [True] * 3
