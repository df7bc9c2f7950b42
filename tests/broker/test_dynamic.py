"""Settings that change while a broker runs, its features, and its own log."""

import json
import os

import pytest

from client import Client, eventually
from cluster import Cluster
from records import Record, build_batch
from test_admin import (
    BROKER,
    DELETE,
    EVERY_NODE,
    FROM_CLUSTER,
    INVALID_CONFIG,
    INVALID_REQUEST,
    LIMIT,
    MESSAGE_TOO_LARGE,
    NODE,
    SET,
    alter,
    describe,
    setting,
)

LOGGER = 8
NOT_ENOUGH_REPLICAS, INVALID_UPDATE_VERSION = 19, 95


def change(client, kind, key, value):
    config = {"name": key, "config_operation": DELETE if value is None else SET, "value": value}
    resource = {"resource_type": kind, "resource_name": NODE, "configs": [config]}
    return client.call("IncrementalAlterConfigs", 1, resources=[resource]).responses[0]


def test_a_thread_count_says_that_it_waits_for_the_next_start_and_then_caps_the_shards(start):
    broker = start({"num.io.threads": 1, "num.network.threads": 1})
    answer = change(broker.connect(), BROKER, "num.io.threads", "2")
    assert answer.error_code == 0
    assert answer.error_message == "num.io.threads takes effect at the next start"
    broker.wait_for_line("num.io.threads = 2, but num.io.threads takes effect at the next start")

    cpus = sorted(os.sched_getaffinity(0))[:3]
    broker.stop()
    broker.restart({"ringway.cpus": ",".join(map(str, cpus))})
    assert f"{len(cpus)} shards" in broker.output()


def test_changes_are_refused_as_apache_refuses_them(start):
    client = start().connect()
    for node, changes, code in [
        ("7", {LIMIT: "5"}, INVALID_REQUEST),
        (NODE, {"num.io.threads": "17"}, INVALID_REQUEST),
        (NODE, {"log.retention.hours": "2"}, INVALID_REQUEST),
        (NODE, {"log.roll.ms": "0"}, INVALID_REQUEST),
        (NODE, {"max.connections.per.ip": "0"}, INVALID_REQUEST),
        (NODE, {"max.connections": "0"}, INVALID_REQUEST),
        (NODE, {"ssl.key.password": "secret"}, INVALID_REQUEST),
        (EVERY_NODE, {"listener.name.plaintext.ssl.key.password": "secret"}, INVALID_REQUEST),
        (NODE, {"min.insync.replicas": "2"}, INVALID_CONFIG),
        (EVERY_NODE, {"min.insync.replicas": None}, INVALID_CONFIG),
    ]:
        assert alter(client, node, changes) == code, changes


@pytest.mark.parametrize("key", ["no.such.key", "listener.name.plaintext.ssl.key.password"])
def test_a_key_without_effect_is_stored_with_a_warning_and_its_value_is_never_shown(start, key):
    broker = start()
    client = broker.connect()
    assert "not acted on" in change(client, BROKER, key, "hunter2").error_message
    broker.wait_for_line(f"{key} is stored but not acted on")
    assert describe(client, NODE)[key].is_sensitive
    assert "hunter2" not in f"{describe(client, NODE)} {broker.output()}"


def test_cordoning_a_folder_says_that_it_has_no_effect(start):
    broker = start({"cordoned.log.dirs": "*"})
    assert any("cordoned.log.dirs" in line for line in broker.complaints())
    message = change(broker.connect(), BROKER, "cordoned.log.dirs", "*").error_message
    assert "not acted on" in message


def test_the_cleaner_follows_its_settings(start):
    broker = start({"log.cleaner.threads": 0, "log.cleaner.backoff.ms": 3_600_000})
    client = broker.connect()
    topic = client.create_topic(configs={"internal.segment.bytes": 100})
    for value in [b"1", b"2", b"3", b"4"]:
        client.produce(topic, build_batch([Record(value, key=b"key")]))
    changes = {"log.cleaner.threads": "1", "log.cleaner.backoff.ms": "20"}
    assert alter(client, EVERY_NODE, {"log.cleanup.policy": "compact", **changes}) == 0
    eventually(lambda: [record.value for record in client.read_records(topic)] == [b"3", b"4"])


def test_the_clusters_settings_reach_every_node_and_a_nodes_own_only_that_node():
    with Cluster("ringway", nodes=3, settings={"ringway.shards": 1}) as cluster:
        first, second, third = (Client(node.address) for node in cluster.nodes)
        topic = first.create_topic(partitions=6, replicas=3)
        described = first.call("Metadata", 12, topics=[{"name": topic.name}]).topics[0].partitions
        led = {partition.leader_id: partition.partition_index for partition in described}
        changes = {LIMIT: "2000", "min.insync.replicas": "3", "num.replica.fetchers": "2"}
        assert alter(third, EVERY_NODE, changes) == alter(second, "2", {LIMIT: "9000"}) == 0
        eventually(lambda: setting(first, LIMIT) == ("2000", FROM_CLUSTER))
        batch = build_batch([bytes(5000)])
        assert first.produce(topic, batch, led[1]).error_code == MESSAGE_TOO_LARGE
        assert second.produce(topic, batch, led[2]).error_code == 0

        cluster.nodes[2].kill()
        refused = NOT_ENOUGH_REPLICAS
        eventually(
            lambda: second.produce(topic, batch, led[2], timeout_ms=200).error_code == refused
        )
        assert alter(second, EVERY_NODE, {"min.insync.replicas": "2"}) == 0
        assert second.produce(topic, batch, led[2]).error_code == 0
        for client in (first, second, third):
            client.close()


def test_a_feature_can_be_set_only_to_its_level(start):
    client = start().connect()
    for feature, level, code in [
        ("group.version", 1, 0),
        ("group.version", 0, INVALID_UPDATE_VERSION),
        ("no.such.version", 1, INVALID_UPDATE_VERSION),
    ]:
        updates = [{"feature": feature, "max_version_level": level}]
        for version in (0, 1, 2):
            assert (
                client.call("UpdateFeatures", version, feature_updates=updates).error_code == code
            )


def test_log_levels_change_at_once_and_no_name_forges_a_line(start):
    broker = start()
    client = broker.connect()
    assert change(client, LOGGER, "kafka.request.logger", "DEBUG").error_code == 0
    client.client_id = "evil\nERROR \x1b[2J"
    assert setting(client, "kafka.request.logger", NODE, LOGGER) == ("DEBUG", 6)
    broker.wait_for_line("DescribeConfigs v4")
    assert change(client, LOGGER, "kafka.request.logger", None).error_code == 0
    assert change(client, LOGGER, "root", "WARN").error_code == 0
    assert setting(client, "kafka.log", NODE, LOGGER) == ("WARN", 6)
    client.create_topic()
    assert not any(
        text in broker.output() for text in ["CreateTopics", "created", "\nERROR", "\x1b"]
    )

    refused = [("root", None), ("root", "loud"), ("no.such.logger", "INFO")]
    codes = [change(client, LOGGER, *pair).error_code for pair in refused]
    assert codes == [INVALID_REQUEST, INVALID_CONFIG, INVALID_CONFIG]


def test_every_line_of_a_json_log_is_an_object_and_a_stored_level_outlasts_a_restart(start):
    broker = start({"ringway.logging.format": "json", "no.such.key": 1})
    assert alter(broker.connect(), EVERY_NODE, {"ringway.logging.level": "debug"}) == 0
    broker.kill()
    broker.restart().create_topic()
    broker.stop()
    lines = [json.loads(line) for line in broker.output().splitlines()]
    assert {tuple(line) for line in lines} == {
        ("timestamp", "level", "logger", "thread", "message")
    }
    assert {line["level"] for line in lines} == {"DEBUG", "INFO", "WARN"}
    assert "kafka.request.logger" in {line["logger"] for line in lines}
