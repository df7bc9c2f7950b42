"""A partition's files are removed by hand while its broker is stopped."""

import shutil

import pytest

from client import LATEST, eventually
from cluster import Cluster
from records import build_batch


@pytest.fixture(scope="module")
def three_nodes():
    settings = {"ringway.shards": 1, "auto.leader.rebalance.enable": "false"}
    with Cluster("ringway", nodes=3, settings=settings) as running:
        yield running


def remove_segments(folder):
    for segment in folder.glob("*.log"):
        segment.unlink()


@pytest.mark.parametrize("remove", [shutil.rmtree, remove_segments])
def test_the_last_leader_does_not_erase_the_copy_that_is_left(trio, remove):
    _, last, other = trio.ranked()
    topic = trio.create([last, other], configs={"min.insync.replicas": 2})
    trio.write(last, topic, b"kept")
    other.stop()
    last.stop()
    remove(last.data / f"{topic.name}-0")
    last.start()
    assert trio.partitions(last, topic)[0].leader_id == -1
    assert f"the log of {topic.name}-0 is gone" in last.log.read_text()
    other.start()
    trio.settle(topic, leaders=[other], isr=[last, other])
    other.stop()
    trio.settle(topic, leaders=[last])
    eventually(lambda: trio.read(last, topic) == [b"kept"])


def test_an_only_replica_begins_again_and_says_so(start):
    broker = start()
    topic = broker.connect().create_topic()
    assert broker.connect().produce(topic, build_batch([b"lost"])).error_code == 0
    broker.stop()
    shutil.rmtree(broker.data / f"{topic.name}-0")
    assert broker.restart().list_offset(topic, LATEST).offset == 0
    (complaint,) = [line for line in broker.complaints() if topic.name in line]
    assert "its offsets begin again at 0" in complaint
