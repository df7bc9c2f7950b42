"""What was acknowledged is there after a stop, a crash or a failed write."""

import pytest

from client import EARLIEST, LATEST, eventually, topic_names
from harness import IO_MODES, KIB, MIB, STORAGE_ERROR, Load, produce_to_all, values
from records import build_batch

NEVER = 2**63 - 1
SMALL_SEGMENTS = {"internal.segment.bytes": 64 * KIB}
QUICK_RETENTION = {"log.initial.task.delay.ms": 0, "log.retention.check.interval.ms": 5}


def layout(io_mode, shards):
    return {"ringway.log.io.mode": io_mode, "ringway.shards": shards}


def set_topic_config(client, topic, name, value):
    """A value of None goes back to the broker's default."""
    change = {"name": name, "config_operation": int(value is None), "value": value}
    resource = {"resource_type": 2, "resource_name": topic.name, "configs": [change]}
    assert (
        client.call("IncrementalAlterConfigs", 1, resources=[resource]).responses[0].error_code == 0
    )


def break_syncs(broker, topic):
    """Writes to the open segment still succeed, but the first sync finds no folder, and fails."""
    (broker.data / f"{topic.name}-0").rename(broker.folder / "moved")


@pytest.mark.parametrize("io_mode", IO_MODES)
def test_a_stop_under_load_answers_what_it_read_and_leaves_nothing_to_repair(start, io_mode):
    broker = start(layout(io_mode, 2))
    load = Load(broker, broker.connect().create_topic(4, configs=SMALL_SEGMENTS), 4)
    load.wait_for(1000)
    broker.stop()
    load.join()
    assert broker.process.returncode == 0
    assert "everything synced" in broker.output()
    assert load.refusals == []

    load.assert_stored(broker.restart())
    assert [line for line in broker.complaints() if "no direct I/O" not in line] == []


def test_kills_under_load_lose_nothing_whatever_the_shards_and_the_mode(start):
    broker = start(layout("direct", 8))
    topic = broker.connect().create_topic(6, configs=SMALL_SEGMENTS)
    loads = []
    for following in [("page-cache", 1), ("direct", 2), ("direct", 1), ("page-cache", 8)]:
        loads.append(Load(broker, topic, 6))
        loads[-1].wait_for(600)
        broker.kill()
        loads[-1].join()
        client = broker.restart(layout(*following))
    for load in loads:
        assert load.refusals == []
        load.assert_stored(client)


@pytest.mark.parametrize("io_mode", IO_MODES)
def test_deleted_records_stay_deleted_after_a_kill(start, io_mode):
    broker = start(layout(io_mode, 2))
    client = broker.connect()
    topic = client.create_topic(2)
    produce_to_all(client, topic, 2, build_batch([b"a", b"b", b"c"]))
    cuts = [{"partition_index": 0, "offset": 2}, {"partition_index": 1, "offset": -1}]
    client.call("DeleteRecords", 2, topics=[{"name": topic.name, "partitions": cuts}])
    broker.kill()

    client = broker.restart()
    assert [client.list_offset(topic, EARLIEST, p).offset for p in range(2)] == [2, 3]
    assert client.fetch(topic, 1).error_code == 1


@pytest.mark.parametrize("io_mode", IO_MODES)
def test_offsets_go_on_while_retention_removes_every_segment(start, io_mode):
    broker = start(layout(io_mode, 2) | QUICK_RETENTION)
    client = broker.connect()
    topic = client.create_topic(2, configs=SMALL_SEGMENTS | {"retention.ms": 1})
    load = Load(broker, topic, 2, requests=150)
    while any(thread.is_alive() for thread in load.threads):
        assert client.fetch(topic, client.list_offset(topic, EARLIEST).offset).error_code in (0, 1)
    assert (len(load.acknowledged), load.refusals) == (1200, [])
    eventually(lambda: client.list_offset(topic, EARLIEST).offset == 600)
    broker.kill()
    assert broker.restart().list_offset(topic, LATEST).offset == 600


@pytest.mark.parametrize("io_mode", IO_MODES)
def test_a_topic_made_again_under_load_holds_nothing_of_its_earlier_lives(start, io_mode):
    broker = start(layout(io_mode, 3))
    client = broker.connect()
    topic = client.create_topic(4, configs=SMALL_SEGMENTS)
    again = {"name": topic.name, "num_partitions": 4, "replication_factor": 1}

    def make_again():
        client.send("DeleteTopics", 5, topic_names=[topic.name], timeout_ms=30_000)
        client.send("CreateTopics", 7, topics=[again], timeout_ms=30_000)
        assert client.receive().responses[0].error_code == 0
        assert client.receive().topics[0].error_code == 0

    load = Load(broker, topic, 4, requests=200)
    while any(thread.is_alive() for thread in load.threads):
        make_again()
    assert STORAGE_ERROR not in {answer.error_code for answer in load.refusals}
    make_again()
    produce_to_all(client, topic, 4, build_batch([b"last life"]))
    broker.stop()
    assert broker.process.returncode == 0
    client = broker.restart()
    assert all(values(client, topic, p) == [b"last life"] for p in range(4))


def test_a_stop_finishes_deleting_a_topic(start):
    broker = start()
    client = broker.connect()
    topic = client.create_topic(300)
    produce_to_all(client, topic, 300, build_batch([b"doomed"]))
    client.call("DeleteTopics", 5, topic_names=[topic.name], timeout_ms=30_000)
    broker.stop()
    assert list(broker.data.glob("topic-*")) == []
    assert topic.name not in topic_names(broker.restart())


def test_partitions_are_spread_over_the_folders_and_found_when_one_is_added(start):
    broker = start({"log.dirs": "a,b"})
    client = broker.connect()
    topic = client.create_topic(6)
    produce_to_all(client, topic, 6, build_batch([b"before"]))
    broker.kill()

    client = broker.restart({"log.dirs": "a,c,b"})
    produce_to_all(client, topic, 6, build_batch([b"after"]))
    assert all(values(client, topic, p) == [b"before", b"after"] for p in range(6))
    produce_to_all(client, client.create_topic(3), 3, build_batch([b"new"]))
    assert [len(list((broker.folder / name).glob("topic-*"))) for name in "abc"] == [3, 3, 3]


@pytest.mark.parametrize("io_mode", IO_MODES)
def test_a_failed_write_is_not_acknowledged_and_spares_the_other_folder(start, io_mode):
    broker = start(layout(io_mode, 2) | {"log.dirs": "a,b"}, {"fsize": MIB})
    client = broker.connect()
    topic = client.create_topic(2)
    value = bytes(400 * KIB)
    codes = [client.produce(topic, build_batch([value])).error_code for _ in range(4)]
    assert codes == [0, 0, STORAGE_ERROR, STORAGE_ERROR]
    assert client.produce(topic, build_batch([b"elsewhere"]), partition=1).error_code == 0
    assert "File too large" in broker.output() or "bytes were written" in broker.output()
    broker.stop()
    assert broker.process.returncode == 1

    broker.limits = {}
    client = broker.restart()
    assert values(client, topic) == [value, value]
    assert values(client, topic, 1) == [b"elsewhere"]


@pytest.mark.parametrize("io_mode", IO_MODES)
def test_the_produce_that_reaches_the_flush_count_waits_for_the_sync(start, io_mode):
    broker = start(layout(io_mode, 1) | {"log.flush.interval.messages": 3})
    client = broker.connect()
    topic = client.create_topic()
    assert client.produce(topic, build_batch([b"1"])).error_code == 0
    break_syncs(broker, topic)
    assert client.produce(topic, build_batch([b"2"])).error_code == 0
    assert client.produce(topic, build_batch([b"3"])).error_code == STORAGE_ERROR


@pytest.mark.parametrize("earlier_ms", [NEVER, 3_600_000])
@pytest.mark.parametrize("key", ["log.flush.interval.ms", "log.flush.scheduler.interval.ms"])
def test_a_write_is_synced_after_the_flush_interval(start, key, earlier_ms):
    broker = start({key: 20})
    client = broker.connect()
    topic = client.create_topic(configs={"flush.ms": earlier_ms})
    assert client.produce(topic, build_batch([b"1"])).error_code == 0
    break_syncs(broker, topic)
    set_topic_config(client, topic, "flush.ms", None)
    assert client.produce(topic, build_batch([b"2"])).error_code == 0
    broker.wait_for_line("is offline: syncing")
