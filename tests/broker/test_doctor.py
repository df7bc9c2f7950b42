"""The doctor's command and its request: exit codes, wrong addresses, and names from clients."""

import json
import socket
import struct
import threading

import pytest

from client import Client
from clinic import run_doctor, sees
from cluster import free_port
from groups import Member, await_group
from harness import is_closed, is_served
from wire import Codec

EXAMINE = 0x5257
HOSTILE = "\x1b[2J\x9b\u202e\n<b>'$(x)"


def failed_step(address):
    result = run_doctor(address, "--json", "--timeout-ms", "5000")
    (error,) = json.loads(result.stdout)["errors"]
    assert result.returncode == 2
    assert f"the {error['step']} step failed" in result.stderr and "try: " in result.stderr
    return error["step"]


@pytest.fixture
def serve():
    """A server for one connection, which gives the replies in turn and hangs up."""
    with socket.create_server(("127.0.0.1", 0)) as server:

        def run(replies):
            with server.accept()[0] as connection:
                for reply in replies:
                    connection.sendall(reply(connection.recv(4096)))

        def start(*replies):
            threading.Thread(target=run, args=(replies,), daemon=True).start()
            return f"127.0.0.1:{server.getsockname()[1]}"

        yield start


def answer(name, version, **fields):
    body = Codec(name, version).encode(fields)
    return lambda request: struct.pack(">i", len(body) + 4) + request[8:12] + body


VERSIONS = answer("ApiVersionsResponse", 0, api_keys=[{"api_key": 3, "max_version": 4}])


def test_it_says_which_step_to_the_bootstrap_address_failed(serve):
    assert failed_step("no-port") == "name"
    assert failed_step(f"127.0.0.1:{free_port()}") == "connection"
    assert failed_step(serve(lambda _: b"HTTP/1.1 400 Bad Request\r\n\r\n")) == "protocol"
    assert failed_step(serve(VERSIONS, answer("MetadataResponse", 4))) == "metadata"


def test_another_kind_of_broker_is_not_called_healthy(serve):
    brokers = [{"node_id": 1, "host": "127.0.0.1", "port": free_port()}]
    result = run_doctor(serve(VERSIONS, answer("MetadataResponse", 4, brokers=brokers)))
    assert result.returncode == 2 and "needs a Ringway node" in result.stderr


def test_one_good_bootstrap_address_is_enough(start):
    assert run_doctor(f"127.0.0.1:{free_port()},{start().address}").returncode == 0


def test_names_from_clients_stay_text(start):
    broker = start(
        {
            "offsets.topic.replication.factor": 1,
            "group.min.session.timeout.ms": 100,
            "group.initial.rebalance.delay.ms": 0,
        }
    )
    client = Client(broker.address, HOSTILE)
    Member(client, await_group(client, HOSTILE), session_timeout_ms=200).join()
    sees(broker.address, "consumer-evicted", r"\u{1b}[2J")

    text = run_doctor(broker.address, "--group", HOSTILE).stdout
    assert "warning: consumer-evicted on node 1" in text and "removed member" in text
    assert all(line.isprintable() for line in (text + broker.output()).split("\n"))
    group = json.loads(run_doctor(broker.address, "--group", HOSTILE, "--json").stdout)["group"]
    assert group["coordinator"] == 1
    assert group["history"] and all(line["event"].isprintable() for line in group["history"])
    assert "has a group" in run_doctor(broker.address, "--group", "nobody").stdout


def send_examine(client, version, body):
    request = struct.pack(">hhih", EXAMINE, version, 7, -1) + body
    client.socket.sendall(struct.pack(">i", len(request)) + request)


def test_its_request_is_versioned_and_guarded(start):
    broker = start()
    client = broker.connect()
    assert EXAMINE not in [api.api_key for api in client.call("ApiVersions", 0).api_keys]
    send_examine(client, 1, b"anything")
    assert client.receive_frame() == struct.pack(">ihi", 7, 35, 0)
    send_examine(client, 0, b"\xff\xff")
    assert json.loads(client.receive_frame()[10:])["figures"]["node"] == 1

    for body in (b"", b"\x7f\xffshort", b"\xff\xfe", b"\x00\x01\xff"):
        send_examine(client := broker.connect(), 0, body)
        assert is_closed(client)
    assert is_served(broker.connect())


def test_what_is_kept_of_clients_is_bounded(start):
    broker = start({"auto.create.topics.enable": "false"})
    client = broker.connect()
    for number in range(300):
        client.client_id = f"{number}".ljust(10_000, "c")
        client.call("Metadata", 12, topics=[{"name": f"{number}".ljust(10_000, "t")}])
    send_examine(client, 0, b"\xff\xff")
    assert len(client.receive_frame()) < 64 << 10
