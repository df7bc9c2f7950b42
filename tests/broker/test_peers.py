"""A leader whose replies are damaged on their way to its follower."""

import contextlib
import socket
import threading

import pytest

from client import eventually
from cluster import HOST, Cluster
from harness import MIB
from three_nodes import borrowed

MARK = b"the value to look for"
DAMAGE = {
    "a flipped bit": (lambda reply: reply.replace(MARK, MARK.upper()), "is damaged"),
    "a huge size": (lambda reply: b"\x7f" + reply[1:], "is malformed"),
    "a huge count": (lambda reply: reply[:19] + b"\xff\xff\xff\x7f" + reply[23:], "is malformed"),
    "half a reply": (lambda reply: reply[:50], "replica.socket.timeout.ms"),
}


class Relay:
    """Stands at a node's advertised address, and damages the next reply that carries MARK."""

    def __init__(self):
        self.listener = socket.create_server((HOST, 0))
        self.port, self.target, self.damages = self.listener.getsockname()[1], None, []
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                follower = self.listener.accept()[0]
                leader = socket.create_connection((HOST, self.target))
                for ends in ((follower, leader), (leader, follower)):
                    threading.Thread(target=self._pass_on, args=ends, daemon=True).start()

    def _pass_on(self, source, sink):
        with contextlib.suppress(OSError), sink, source.makefile("rb") as frames:
            while size := frames.read(4):
                frame = size + frames.read(int.from_bytes(size))
                sink.sendall(self.damages.pop()(frame) if MARK in frame and self.damages else frame)


@contextlib.contextmanager
def cluster_with_relay(more_settings):
    relay = Relay()
    settings = {
        # By name, so that it is resolved.
        "advertised.listeners": lambda node: (
            f"PLAINTEXT://localhost:{relay.port if node.id == 1 else node.port}"
        ),
        **more_settings,
    }
    with relay.listener, Cluster("ringway", nodes=3, settings=settings) as cluster:
        relay.target = cluster.nodes[0].port
        yield cluster, relay


@pytest.fixture(scope="module")
def relayed():
    with cluster_with_relay({"replica.socket.timeout.ms": 1000}) as running:
        yield running


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_reply_is_reported_and_fetched_again(relayed, damage):
    (cluster, relay), (spoil, complaint) = relayed, DAMAGE[damage]
    with borrowed(cluster) as trio:
        leader, follower, _ = trio.nodes
        topic = trio.create([leader, follower])
        logged_bytes = follower.log.stat().st_size
        relay.damages.append(spoil)
        assert trio.write(leader, topic, MARK) == 0
        assert complaint.encode() in follower.log.read_bytes()[logged_bytes:]
        copy, original = (
            next(node.data.glob(f"{topic.name}-0/*.log")) for node in (follower, leader)
        )
        assert copy.read_bytes() == original.read_bytes()


def test_a_leader_that_freezes_in_mid_reply_does_not_hold_up_another():
    # An eighth of the memory is for replies from leaders, and these two do not fit in it together.
    settings = {
        "ringway.memory.bytes": 64 * MIB,
        "message.max.bytes": 5 * MIB,
        "replica.socket.timeout.ms": 300_000,
        "replica.lag.time.max.ms": 300_000,
    }
    with cluster_with_relay(settings) as (cluster, relay), borrowed(cluster) as trio:
        frozen, follower, healthy = trio.nodes
        stuck, other = trio.create([frozen, follower]), trio.create([healthy, follower])
        relay.damages.append(lambda reply: reply[:50])
        trio.write(frozen, stuck, MARK.ljust(4 * MIB), acks=1)
        eventually(lambda: not relay.damages)
        assert trio.write(healthy, other, bytes(4 * MIB), timeout_ms=15_000) == 0
        assert trio.write(frozen, stuck, b"after the reply was fetched again") == 1
