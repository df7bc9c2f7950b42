"""What Ringway's coordinators do beyond Apache's rules: history, memory, loading and failures."""

import os

import pytest

from client import Client, eventually
from cluster import Cluster
from groups import (
    Error,
    Member,
    await_group,
    commit,
    committed,
    describe,
    form,
    new_group,
    offset_entry,
)

SETTINGS = {
    "offsets.topic.num.partitions": 1,
    "offsets.topic.segment.bytes": 1 << 20,
    "group.min.session.timeout.ms": 100,
    "ringway.group.memory.bytes": 1 << 20,
}


@pytest.fixture
def node():
    with Cluster("ringway", settings=SETTINGS) as running:
        yield running.nodes[0]


def test_an_eviction_and_its_rebalance_are_logged_with_their_figures(node):
    client = Client(node.address)
    silent = form(Member(client, new_group(client), session_timeout_ms=500))
    eventually(lambda: describe(client, silent.group).group_state == "Empty")
    removed, rebalanced = [line for line in node.log.read_text().splitlines() if "0.5 s" in line][
        -2:
    ]
    assert f'group "{silent.group}" removed member {silent.id}: no heartbeat for' in removed
    assert removed.endswith("session.timeout.ms is 0.5 s")
    assert "to generation 2 with 0 members; trigger: member" in rebalanced


def test_a_flood_of_groups_is_refused_while_those_already_there_are_served(node):
    client = Client(node.address)
    topic, one = client.create_topic(), form(Member(client, new_group(client)))
    assert one.commit(topic, 1) == Error.NONE
    codes = [commit(client, f"flood-{number}", offset_entry(topic, 1)) for number in range(500)]
    assert (codes[0], codes[-1]) == (Error.NONE, Error.COORDINATOR_NOT_AVAILABLE)
    assert (one.heartbeat(), one.commit(topic, 2)) == (Error.NONE, Error.NONE)
    assert "ringway.group.memory.bytes" in node.log.read_text()


def fill_segments(node):
    """Commits 4 MiB, the last of it offset 999, and stops the node."""
    client = Client(node.address)
    topic, group = client.create_topic(), new_group(client)
    for offset in range(1000):
        entry = offset_entry(topic, offset, committed_metadata="x" * 4096)
        assert commit(client, group, entry) == Error.NONE
    node.stop()
    return topic, group


def test_a_log_of_several_segments_is_loaded_with_another_number_of_shards(node, monkeypatch):
    topic, group = fill_segments(node)
    monkeypatch.setenv("KAFKA_RINGWAY_SHARDS", "3")
    node.start()
    client = Client(node.address)
    assert committed(client, await_group(client, group), topic) == 999


def test_a_damaged_log_makes_its_groups_unavailable_and_says_where(node):
    _, group = fill_segments(node)
    with min((node.data / "__consumer_offsets-0").glob("*.log")).open("r+b") as segment:
        segment.seek(-100, os.SEEK_END)
        segment.write(b"damage")
    node.start()
    eventually(lambda: "__consumer_offsets-0 are unavailable: the batch at" in node.log.read_text())
    fetched = Client(node.address).call("OffsetFetch", 7, group_id=group, topics=None)
    assert fetched.error_code in (
        Error.COORDINATOR_NOT_AVAILABLE,
        Error.COORDINATOR_LOAD_IN_PROGRESS,
    )


def test_deleting_the_offsets_topic_releases_a_waiting_join_and_starts_afresh(node):
    client = Client(node.address)
    one = form(Member(client, new_group(client)))
    waiting = Member(Client(node.address), one.group)
    waiting.send_join()
    one.await_rebalance()
    client.call("DeleteTopics", 5, topic_names=["__consumer_offsets"], timeout_ms=30_000)
    assert waiting.client.receive().error_code == Error.NOT_COORDINATOR
    assert Member(client, await_group(client, one.group)).join().generation_id == 1
