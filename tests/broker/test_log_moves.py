"""Moves between log folders: under load, throttled, cancelled, and cut short at each step."""

import shutil

import pytest

from client import EARLIEST, eventually
from cluster import Cluster
from harness import IO_MODES, KIB, MIB, Load, values
from records import build_batch
from test_admin import NODE, alter
from three_nodes import PREFERRED, borrowed, ids

RATE = "replica.alter.log.dirs.io.max.bytes.per.second"
UNKNOWN_TOPIC_OR_PARTITION, LOG_DIR_NOT_FOUND = 3, 57


@pytest.fixture
def start_two(prepare):
    """Starts a broker with the log folders `a` and `b`."""

    def started(settings=None):
        broker = prepare({"ringway.shards": 2, **(settings or {})})
        broker.a, broker.b = broker.folder / "a", broker.folder / "b"
        return broker, broker.restart({"log.dirs": f"{broker.a},{broker.b}"})

    return started


def move(client, name, folder, partitions=(0,)):
    dirs = [{"path": str(folder), "topics": [{"name": name, "partitions": list(partitions)}]}]
    (topic,) = client.call("AlterReplicaLogDirs", 2, dirs=dirs).results
    return {partition.error_code for partition in topic.partitions}


def replicas(client, topic):
    """Each copy of the topic's partitions, by folder and whether it is a future one."""
    return {
        (folder.log_dir, partition.is_future_key): partition
        for folder in client.call("DescribeLogDirs", 4, topics=None).results
        for found in folder.topics
        if found.name == topic.name
        for partition in found.partitions
    }


def wait_until_in(client, topic, folder):
    eventually(lambda: set(replicas(client, topic)) == {(str(folder), False)})


def names(folder, topic):
    return sorted(path.name for path in folder.glob(f"{topic.name}-*"))


def fill(client, configs=None):
    """A topic in the first folder, with several segments."""
    topic = client.create_topic(configs={"internal.segment.bytes": 30 * KIB, **(configs or {})})
    stored = [bytes([number]) * 10_001 for number in range(10)]
    assert {client.produce(topic, build_batch([value])).error_code for value in stored} == {0}
    return topic, stored


@pytest.mark.parametrize("mode", IO_MODES)
def test_moves_under_load_lose_nothing_even_when_the_broker_is_killed(start_two, mode):
    broker, client = start_two({"ringway.log.io.mode": mode})
    topic = client.create_topic(partitions=2, configs={"segment.bytes": MIB})
    load = Load(broker, topic, partitions=2, producers=2, requests=1_000_000)
    for folder in [broker.b, broker.a, broker.b]:
        load.wait_for(len(load.acknowledged) + 200)
        assert move(client, topic.name, folder, [0, 1]) == {0}
        wait_until_in(client, topic, folder)
    assert move(client, topic.name, broker.a, [0, 1]) == {0}
    broker.kill()
    load.join()
    assert (load.refusals, broker.complaints()) == ([], [])

    client = broker.restart()
    wait_until_in(client, topic, broker.a)
    load.assert_stored(client)
    eventually(lambda: names(broker.b, topic) == [])


def test_a_throttled_move_shows_its_lag_and_goes_on_after_a_stop(start_two):
    broker, client = start_two()
    topic, stored = fill(client)
    assert alter(client, NODE, {RATE: "100"}) == 0
    assert move(client, topic.name, broker.b) == {0}
    future = replicas(client, topic)[str(broker.b), True]
    assert future.offset_lag > 0
    assert future.partition_size < replicas(client, topic)[str(broker.a), False].partition_size

    broker.stop()
    client = broker.restart()
    eventually(lambda: (str(broker.b), True) in replicas(client, topic))
    assert alter(client, NODE, {RATE: None}) == 0
    wait_until_in(client, topic, broker.b)
    assert values(client, topic) == stored


def test_the_original_is_kept_if_the_target_fails_at_the_last_step(start_two):
    broker, client = start_two()
    topic, _ = fill(client)
    before = {file.name: file.read_bytes() for file in broker.a.glob(f"{topic.name}-0/*.log")}
    (broker.b / f"{topic.name}-0").write_text("a file, where the copy is to go")
    assert move(client, topic.name, broker.b) == {0}
    broker.wait_for_line("the original of that move is kept")
    (kept,) = broker.a.glob(f"{topic.name}-0*-stray")
    assert {file.name: file.read_bytes() for file in kept.glob("*.log")} == before != {}


def test_naming_its_own_folder_or_deleting_the_topic_ends_a_move(start_two):
    broker, client = start_two({RATE: 100})
    topic, stored = fill(client)
    assert move(client, topic.name, broker.b) == move(client, topic.name, broker.a) == {0}
    assert set(replicas(client, topic)) == {(str(broker.a), False)}
    assert (names(broker.b, topic), values(client, topic)) == ([], stored)

    assert move(client, topic.name, broker.b) == {0}
    client.call("DeleteTopics", 5, topic_names=[topic.name], timeout_ms=30_000)
    eventually(lambda: names(broker.a, topic) + names(broker.b, topic) == [])


def test_records_that_were_deleted_before_or_during_a_move_stay_deleted(start_two):
    timers = {"log.initial.task.delay.ms": 0, "log.retention.check.interval.ms": 20}
    broker, client = start_two({RATE: 100, **timers})
    topic, stored = fill(client)
    assert move(client, topic.name, broker.b) == {0}
    wanted = [{"name": topic.name, "partitions": [{"partition_index": 0, "offset": 7}]}]
    client.call("DeleteRecords", 2, topics=wanted, timeout_ms=30_000)
    eventually(lambda: len(list(broker.a.glob(f"{topic.name}-0/*.log"))) == 2)
    assert alter(client, NODE, {RATE: str(100 * MIB)}) == 0
    wait_until_in(client, topic, broker.b)

    broker.kill()
    client = broker.restart()
    assert client.list_offset(topic, EARLIEST).offset == 7
    assert values(client, topic) == stored[7:]
    assert len(list(broker.b.glob(f"{topic.name}-0/*.log"))) == 2


@pytest.mark.parametrize("is_committed", [False, True])
def test_a_start_uses_a_complete_copy_only_if_the_original_was_retired(start_two, is_committed):
    broker, client = start_two()
    topic, stored = fill(client)
    broker.kill()
    original = broker.a / f"{topic.name}-0"
    topic_id = next(original.glob("topic-id.*")).name.removeprefix("topic-id.")
    future = shutil.copytree(original, broker.b / f"{original.name}.{topic_id}-future")
    if is_committed:
        original.rename(broker.a / f"{original.name}.{topic_id}-delete")
    else:
        max(future.glob("*.log")).unlink()

    client = broker.restart()
    wait_until_in(client, topic, broker.b)
    assert values(client, topic) == stored
    eventually(lambda: names(broker.a, topic) + names(broker.b, topic) == [original.name])


def test_what_a_replica_cuts_during_a_move_is_cut_from_the_copy_too():
    settings = {
        "log.dirs": lambda node: f"{node.data},{node.data}-b",
        "ringway.shards": 1,
        "broker.session.timeout.ms": 300_000,
        "auto.leader.rebalance.enable": "false",
        RATE: 20 * KIB,
    }
    with Cluster("ringway", nodes=3, settings=settings) as cluster, borrowed(cluster) as trio:
        _, old, heir = trio.ranked()
        topic, target = trio.create([old, heir]), f"{old.data}-b"

        def reassign(nodes):
            partitions = [{"partition_index": 0, "replicas": ids(nodes)}]
            topics = [{"name": topic.name, "partitions": partitions}]
            trio.at(old).call("AlterPartitionReassignments", 0, topics=topics)

        trio.write(old, topic, b"shared")
        trio.pause(heir)
        # The fetch that was waiting when it froze may bring it the first of these.
        for value in [b"perhaps", *[b"lost" * 200 * KIB] * 4]:
            trio.write(old, topic, value, acks=1)
        assert move(trio.at(old), topic.name, target) == {0}
        eventually(lambda: replicas(trio.at(old), topic)[target, True].partition_size > 4 * KIB)
        reassign([heir, old])
        assert trio.elect(topic, PREFERRED) == 0
        eventually(lambda: trio.partitions(old, topic)[0].leader_id == heir.id)
        trio.resume(heir)
        trio.write(trio.settle(topic, leaders=[heir]), topic, b"new" * 2 * KIB)
        kept = trio.read(heir, topic)

        assert alter(trio.at(old), str(old.id), {RATE: str(100 * MIB)}) == 0
        wait_until_in(trio.at(old), topic, target)
        reassign([old])
        assert trio.read(trio.settle(topic, leaders=[old], replicas=[old]), topic) == kept


def test_a_folder_can_be_chosen_before_a_partition_exists_or_is_written(start_two):
    broker, client = start_two()
    assert move(client, "later", broker.folder / "c") == {LOG_DIR_NOT_FOUND}
    assert move(client, "later", broker.b) == {UNKNOWN_TOPIC_OR_PARTITION}
    topic = client.call("Metadata", 12, topics=[{"name": "later"}]).topics[0]
    wait_until_in(client, topic, broker.b)

    empty = client.create_topic()
    assert move(client, empty.name, broker.b) == {0}
    wait_until_in(client, empty, broker.b)
    broker.kill()
    wait_until_in(broker.restart(), empty, broker.b)
