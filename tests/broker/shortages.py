"""Scenarios in which the kernel holds a broker back: its disk, its network, or one of its threads.

`test_doctor_findings.py` runs them with its own.
"""

import ctypes
import os
import resource
import socket
import subprocess
from pathlib import Path

import pytest

from client import eventually
from clinic import (
    far_broker,
    far_trio,
    findings,
    produce,
    run_advice,
    scenario,
    sees,
    sees_go,
    settings_of,
)
from delay_line import FAR
from harness import KIB, MIB, fetch_fields
from records import build_batch
from scraping import ANY_PORT, get

PTRACE_DETACH, PTRACE_SEIZE, PTRACE_INTERRUPT = 17, 0x4206, 0x4207
WAIT_FOR_THREADS = 0x40000000


@scenario
def a_stuck_shard_makes_the_node_unhealthy(clinic):
    broker = clinic.start(ANY_PORT)
    threads = Path(f"/proc/{broker.pid}/task").iterdir()
    # The threads that a shard starts inherit its name.
    shard = min(int(one.name) for one in threads if (one / "comm").read_text() == "shard-1\n")

    def trace(request):
        return ctypes.CDLL(None).ptrace(request, shard, None, None)

    if trace(PTRACE_SEIZE) != 0:
        pytest.skip("this machine lets no process stop another's thread")
    trace(PTRACE_INTERRUPT)
    os.waitpid(shard, WAIT_FOR_THREADS)
    try:
        assert get(broker, "/health").status == 200
        assert get(broker, "/metrics").status == 503
        eventually(lambda: get(broker, "/health").status == 503, 90)
        assert get(broker, "/health").text.startswith("shard 1 has not run for")
        assert get(broker, "/ready").status == 503
    finally:
        trace(PTRACE_DETACH)
    eventually(lambda: get(broker, "/ready").status == 200)


@scenario
def disk_saturated_goes_with_a_faster_disk(clinic):
    broker = clinic.start({"ringway.log.io.mode": "direct"})
    lift = clinic.limit_writes(broker, MIB)
    topic = broker.connect().create_topic()
    stop = produce(clinic, broker.connect(), topic, build_batch([bytes(500 * KIB)]))
    sees(broker.address, "disk-saturated", "Its writes took", "more threads will not help")
    lift()
    stop()
    produce(clinic, broker.connect(), topic, build_batch([bytes(500 * KIB)]), pause_s=0.4)
    sees_go(broker.address, "disk-saturated")


@scenario
def socket_buffer_of_the_client_and_then_the_sysctl(clinic):
    broker = far_broker(clinic, {})
    topic, far = broker.connect().create_topic(), f"{FAR}:{broker.port}"
    assert broker.connect().produce(topic, build_batch([bytes(900 * KIB)])).error_code == 0

    def consume(client):
        return clinic.replay(client, "Fetch", 12, **fetch_fields(topic, [0]))

    narrow = broker.connect_later()
    narrow.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 64 * KIB)
    narrow.socket.connect((FAR, broker.port))
    stop = consume(narrow)
    finding = sees(broker.address, "socket-buffer", "Its receive window")
    assert settings_of(finding) == {"receive.buffer.bytes": "-1"}
    stop()

    Path("/proc/sys/net/ipv4/tcp_wmem").write_text("4096 16384 131072")
    consume(clinic.connect(far))
    sees_go(broker.address, "socket-buffer", "Its receive window")
    run_advice(sees(broker.address, "socket-buffer", "sysctl -w net.ipv4.tcp_wmem="))
    sees_go(broker.address, "socket-buffer")


@scenario
def under_replicated_for_a_throttle_the_network_and_a_failed_folder(clinic):
    trio = far_trio(clinic, 2, {})
    leader, _, follower = trio.ranked()
    configs = {"min.insync.replicas": 2, "follower.replication.throttled.replicas": "*"}
    topic = trio.create([leader, follower], configs=configs)
    assert findings(leader.address) == []

    rate = {"name": "follower.replication.throttled.rate", "config_operation": 0, "value": "1"}
    change = {"resource_type": 4, "resource_name": str(follower.id), "configs": [rate]}
    reply = trio.at(follower).call("IncrementalAlterConfigs", 1, resources=[change])
    assert reply.responses[0].error_code == 0
    slow = "qdisc add dev far root tbf rate 8mbit burst 32kb latency 50ms"
    if subprocess.run(["tc", *slow.split()], check=False).returncode != 0:
        pytest.skip("this kernel cannot limit a link's rate")
    client, batch = clinic.connect(leader.address), build_batch([bytes(300 * KIB)])
    produce(clinic, client, topic, batch, acks=1, pause_s=0.2)
    run_advice(sees(leader.address, "under-replicated", f"--delete-config {rate['name']}"))
    sees(leader.address, "under-replicated", "The network is saturated")
    subprocess.run(["tc", "qdisc", "delete", "dev", "far", "root"], check=True)
    sees_go(leader.address, "under-replicated")

    resource.prlimit(follower.pid, resource.RLIMIT_FSIZE, (MIB, MIB))
    sees(leader.address, "under-replicated", "A log folder with 1 of them has failed")
    follower.kill()
    follower.start()
    sees_go(leader.address, "under-replicated")
