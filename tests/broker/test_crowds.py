"""Ten thousand connections that idle, stop in the middle of a request, or never read.

Clients beside them are served while the crowd is still there, within the stated memory.
"""

import struct

import pytest

from authority import Authority, add_listeners, admits, pem
from client import eventually
from crowds import CAP, SETTINGS, Crowd, Siege, commit_frame, flood, produce_as_many, stated_mib
from groups import Member, form, member_ids, new_group, protocols
from harness import KIB, MIB, create_wide_topic, fetch_fields, produce_to_all
from records import build_batch

# With the tests' budget.
REQUEST_MAX_BYTES = 12 * MIB
ELEMENTS_MAX = 8192


@pytest.fixture
def siege(start):
    with Siege(start(SETTINGS, CAP)) as begun:
        yield begun


def assert_outlasted(siege, crowd, costs_mib=0):
    siege.assert_all_served()
    assert crowd.connected() > len(crowd.sockets) / 10
    siege.assert_within(len(crowd.sockets) * stated_mib("A connection") + costs_mib)


def test_connections_that_ask_once_and_stay(siege):
    crowd = siege.crowd()
    crowd.send(siege.client.frame("ApiVersions", 0))
    eventually(lambda: crowd.answered() == len(crowd.sockets), 90)
    assert_outlasted(siege, crowd)
    assert crowd.connected() == len(crowd.sockets)


def test_the_largest_frames_that_stop_halfway(siege):
    crowd = siege.crowd()
    size = struct.pack(">i", REQUEST_MAX_BYTES)
    crowd.sockets[0].sendall(size + bytes(REQUEST_MAX_BYTES // 2))
    crowd.send(size + bytes(4 * KIB), slice(1, None))
    siege.broker.wait_for_line("stalled")
    assert_outlasted(siege, crowd)


@pytest.mark.parametrize(("size_bytes", "sent_bytes"), [(48 * KIB, 24 * KIB), (60 * KIB, 0)])
def test_smaller_frames_that_stop_short_and_fill_every_gap(siege, size_bytes, sent_bytes):
    crowd = siege.crowd()
    crowd.send(struct.pack(">i", size_bytes) + bytes(sent_bytes))
    assert_outlasted(siege, crowd)


def test_tls_handshakes_that_stop_short(prepare, tmp_path):
    authority = Authority(tmp_path)
    broker = add_listeners(prepare(SETTINGS, CAP), TLS=pem(authority.sign("broker")))
    broker.start()
    hello = b"\x01" + (60 * KIB).to_bytes(3) + bytes(48 * KIB - 4)
    parts = [hello[at : at + 16 * KIB] for at in range(0, len(hello), 16 * KIB)]
    with Siege(broker) as siege, Crowd(int(broker.secure["TLS"].split(":")[1]), 2000) as crowd:
        crowd.send(b"".join(b"\x16\x03\x01\x40\x00" + part for part in parts))
        siege.assert_all_served()
        eventually(lambda: admits(broker, "TLS", authority.context()), 90)
        siege.assert_within(2000 * stated_mib("An unfinished TLS handshake"))


def test_fetches_that_wait_for_ever_under_the_longest_client_id(siege):
    crowd, client = siege.crowd(4000), siege.broker.connect()
    topic = client.create_topic(60)
    fields = fetch_fields(topic, range(60), min_bytes=1, max_wait_ms=2**31 - 1)
    client.client_id = "x" * 32767
    crowd.send(client.frame("Fetch", 12, **fields))
    siege.assert_all_served()
    produce_to_all(siege.client, topic, 1, build_batch([b"at last"]))
    eventually(lambda: crowd.answered() == 4000, 90)
    siege.assert_within(4000 * stated_mib("A connection with a request under way"))


def test_metadata_that_nobody_reads(siege):
    create_wide_topic(siege.client, 5000)
    crowd = siege.crowd()
    crowd.send(siege.client.frame("Metadata", 12, topics=None))
    assert_outlasted(siege, crowd, 5000 * stated_mib("A partition"))
    limit = {"name": "max.connections.per.ip", "config_operation": 0, "value": "100"}
    change = {"resource_type": 4, "resource_name": "", "configs": [limit]}
    reply = siege.client.call("IncrementalAlterConfigs", 1, resources=[change])
    assert reply.responses[0].error_code == 0


def test_records_that_nobody_reads(siege):
    topic = siege.client.create_topic()
    siege.client.produce(topic, build_batch([bytes(1000 * KIB)]))
    crowd = siege.crowd(2000)
    crowd.send(siege.client.frame("Fetch", 12, **fetch_fields(topic, [0])) * 20)
    eventually(lambda: crowd.answered() == 2000, 90)
    assert_outlasted(siege, crowd)


@pytest.mark.parametrize("api", ["ListGroups", "DescribeProducers", "OffsetFetch"])
def test_listings_that_nobody_reads(siege, api):
    client, topic = siege.client, siege.client.create_topic(60)
    if api == "ListGroups":
        flood(siege.broker, commit_frame(client, topic), 5000)
        frame, costs_mib = client.frame(api, 4), 5000 * stated_mib("A group with one offset")
    elif api == "DescribeProducers":
        produce_as_many(client, topic, range(2), range(4000))
        frame = client.frame(api, 0, topics=[{"name": topic.name, "partition_indexes": [0, 1]}])
        costs_mib = 8000 * stated_mib("A producer in one partition")
    else:
        flood(siege.broker, commit_frame(client, topic, 60, "x" * 4096), 1)
        wanted = [{"name": topic.name, "partition_indexes": range(60)}]
        frame, costs_mib = client.frame(api, 7, group_id="flood-00000000", topics=wanted), 0
    crowd = siege.crowd(4000)
    # Stopped meanwhile, the broker finds all the requests at once.
    siege.broker.pause()
    crowd.send(frame)
    siege.broker.resume()
    eventually(lambda: crowd.answered() >= 20, 90)
    siege.assert_all_served()
    siege.assert_within(4000 * stated_mib("A connection") + costs_mib)


def test_wide_joins_that_wait_for_a_rebalance_keep_no_wide_produce_out(siege):
    topic, group = siege.client.create_topic(200), new_group(siege.client)
    patient = {"session_timeout_ms": 300_000, "rebalance_timeout_ms": 300_000}
    form(Member(siege.broker.connect(), group, **patient))
    # Together these take all the memory for decoded requests that large ones may have.
    for number, count in enumerate([ELEMENTS_MAX - 200, 4000, 3300]):
        offered = protocols("simple", *map(str, range(count)))
        joiner = Member(
            siege.broker.connect(), group, instance=str(number), protocols=offered, **patient
        )
        joiner.send_join()
        eventually(lambda n=number: len(member_ids(siege.client, group)) == n + 2)
    produce_to_all(siege.client, topic, 200, build_batch([b"wide"]))
    siege.assert_all_served()
