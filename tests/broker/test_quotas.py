"""Quotas across shards, and the limits on connections that change while the broker runs."""

import pytest

from client import eventually, unique
from cluster import free_port
from harness import fetch_fields, is_closed, is_served, produce_fields
from records import build_batch, parse_batches
from test_admin import EVERY_NODE, NODE, alter, produce_delay, set_quota

THROTTLING_QUOTA_EXCEEDED = 89
# So long that nothing is forgotten or earned within a test: a quota of 10 allows 10,000 at once.
SLOW = {
    "ringway.shards": 3,
    "quota.window.size.seconds": 100,
    "controller.quota.window.size.seconds": 100,
}


def connect_as(broker, client_id):
    client = broker.connect()
    client.client_id = client_id
    return client


def test_a_clients_connections_on_all_shards_spend_one_quota(start):
    broker = start(SLOW)
    admin = broker.connect()
    topic = admin.create_topic()
    assert set_quota(admin, {"client-id": None}, producer_byte_rate=10) == 0
    clients = [connect_as(broker, "etl") for _ in range(3)]
    delays = [produce_delay(client, topic, 4000) for client in clients]
    assert [delay > 0 for delay in delays] == [False, False, True]
    assert produce_delay(connect_as(broker, "other"), topic, 4000) == 0

    # It would wait for minutes, but is read again as soon as the quota is gone.
    clients[2].send("Produce", 9, **produce_fields(topic, [(0, build_batch([b"held"]))]))
    assert len(admin.read_records(topic)) == 4
    assert set_quota(admin, {"client-id": None}, producer_byte_rate=None) == 0
    assert clients[2].receive().throttle_time_ms == 0


def test_a_users_quota_is_shared_by_its_clients_and_beats_a_client_ids(start):
    broker = start(SLOW)
    admin = broker.connect()
    topic = admin.create_topic()
    assert set_quota(admin, {"client-id": "b"}, producer_byte_rate=1e9) == 0
    assert set_quota(admin, {"user": "ANONYMOUS"}, producer_byte_rate=10) == 0
    assert produce_delay(connect_as(broker, "a"), topic, 6000) == 0
    assert produce_delay(connect_as(broker, "b"), topic, 6000) > 0


def test_a_batch_larger_than_the_whole_quota_is_withheld_once_and_then_sent(start):
    broker = start({"quota.window.num": 2})
    admin, reader = broker.connect(), connect_as(broker, "reader")
    topic = admin.create_topic()
    admin.produce(topic, build_batch([bytes(11_000)]))
    assert set_quota(admin, {"client-id": "reader"}, consumer_byte_rate=10_000) == 0
    withheld = reader.call("Fetch", 12, **fetch_fields(topic, [0], session_epoch=0))
    assert (withheld.throttle_time_ms > 0, withheld.session_id, withheld.responses) == (True, 0, [])
    assert len(parse_batches(reader.fetch(topic).records)) == 1


def test_a_client_that_takes_more_than_its_share_of_the_time_is_delayed(start):
    broker = start({"ringway.shards": 2})
    admin, busy = broker.connect(), connect_as(broker, "busy")
    assert set_quota(admin, {"client-id": "busy"}, request_percentage=1e-6) == 0
    assert eventually(lambda: busy.call("Metadata", 12, topics=None).throttle_time_ms) == 1000
    assert admin.call("Metadata", 12, topics=None).throttle_time_ms == 0


def test_a_client_in_debt_for_partitions_may_create_no_more(start):
    broker = start(SLOW)
    assert set_quota(broker.connect(), {"client-id": "maker"}, controller_mutation_rate=0.01) == 0
    topics = [{"name": unique("t"), "num_partitions": 8, "replication_factor": 1} for _ in range(3)]
    reply = connect_as(broker, "maker").call("CreateTopics", 7, topics=topics)
    assert [topic.error_code for topic in reply.topics] == [0, 0, THROTTLING_QUOTA_EXCEEDED]
    assert 400_000 < reply.throttle_time_ms <= 500_000


def test_an_address_that_connects_too_often_is_turned_away(start):
    broker = start({"quota.window.num": 3})
    assert set_quota(broker.connect(), {"ip": "127.0.0.2"}, connection_creation_rate=1) == 0
    burst = [broker.connect_from("127.0.0.2") for _ in range(12)]
    assert is_served(burst[0])
    assert not all(is_served(client) for client in burst)
    assert is_served(broker.connect_from("127.0.0.3"))
    broker.wait_for_line("connection_creation_rate")


@pytest.mark.parametrize("prefix", ["", "listener.name.plaintext."])
def test_connections_that_come_too_fast_wait(start, prefix):
    broker = start({"quota.window.num": 2})
    assert alter(broker.connect(), NODE, {f"{prefix}max.connection.creation.rate": "1"}) == 0
    assert all(is_served(client) for client in [broker.connect() for _ in range(3)])
    broker.wait_for_line("exceed max.connection.creation.rate")


def test_lowered_limits_close_the_longest_idle_connections_and_refuse_new_ones(start):
    broker = start({"ringway.shards": 2})
    idle, admin = broker.connect(), broker.connect()
    assert is_served(idle)
    assert alter(admin, NODE, {"max.connections.per.ip": "2"}) == 0
    assert not is_served(broker.connect())
    assert alter(admin, EVERY_NODE, {"max.connections": "1"}) == 0
    assert is_closed(idle)

    waiting = broker.connect()
    broker.wait_for_line("which is max.connections")
    assert alter(admin, EVERY_NODE, {"max.connections": None}) == 0
    assert is_served(waiting)


def test_a_listener_has_its_own_limit_and_the_one_for_brokers_is_spared_the_nodes(prepare):
    broker, inside = prepare(), f"127.0.0.1:{free_port()}"
    broker.restart(
        {
            "listeners": f"PLAINTEXT://{broker.address},INSIDE://{inside}",
            "listener.security.protocol.map": "PLAINTEXT:PLAINTEXT,INSIDE:PLAINTEXT",
            "inter.broker.listener.name": "INSIDE",
            "max.connections": 1,
            "listener.name.inside.max.connections": 2,
        }
    )
    outsider, broker.address = broker.opened[0], inside
    assert is_served(outsider)
    assert [is_served(broker.connect()) for _ in range(2)] == [True, True]
    assert is_closed(outsider)
    broker.connect()
    broker.wait_for_line("2 are open on INSIDE")
    assert not any("not acted on" in line for line in broker.complaints())
