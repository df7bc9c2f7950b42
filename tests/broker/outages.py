"""A seeded schedule of what happens to the network between three hosts and their clients."""

import contextlib
import itertools

from client import eventually
from faults import PARTITIONS, SMALL_SEGMENTS, Schedule, note
from hosts import CLIENTS
from records import build_batch
from survival import create_topic
from workloads import WireWorker, leader


def both_ways(ip, others):
    return [path for other in others for path in [(ip, other), (other, ip)]]


def ips(nodes):
    return [node.ip for node in nodes]


class Outages(Schedule):
    """A cut that leaves two nodes in touch lasts until those have taken a write to each partition.

    So the test fails if the cluster only waits for the network to return.
    """

    def __init__(self, trio, hosts):
        super().__init__(trio)
        # Nobody reads the probes, and over a soak their segments would add up.
        self.hosts, self.probes = (
            hosts,
            create_topic(trio, SMALL_SEGMENTS | {"retention.ms": 60_000}),
        )

    def faults(self):
        return [
            self.cut_off_from_all,
            self.cut_off_from_peers,
            self.mute,
            self.deafen,
            self.cut_one_link,
            self.split_three_ways,
            self.flap,
            self.delay_and_drop,
        ]

    def cut_off_from_all(self, node, *others):
        self.outlast("isolate", both_ways(node.ip, [*ips(others), CLIENTS]), others)

    def cut_off_from_peers(self, node, *others):
        """Clients still reach a leader that does not know of its successor."""
        self.outlast("cut off from peers", both_ways(node.ip, ips(others)), others)

    def mute(self, node, *others):
        self.outlast("mute", [(node.ip, ip) for ip in ips(others)], others)

    def deafen(self, node, *others):
        self.outlast("deafen", [(ip, node.ip) for ip in ips(others)], others)

    def cut_one_link(self, node, other, bridge):
        self.outlast("cut a link", both_ways(node.ip, [other.ip]), [bridge])

    def split_three_ways(self, *nodes):
        with self.impaired("split", list(itertools.permutations(ips(nodes), 2)), loss=1):
            self.wait(1.5, 3)

    def flap(self, node, *others):
        for _ in range(4):
            with self.impaired("flap", both_ways(node.ip, ips(others)), loss=1):
                self.wait(0.1, 1.3)
            self.wait(0.05, 0.5)

    def delay_and_drop(self, node, *others):
        """Packets that are on their way when the delay changes arrive out of order."""
        for _ in range(3):
            paths = both_ways(node.ip, [*ips(others), CLIENTS])
            with self.impaired("delay", paths, delay_s=self.random.uniform(0.02, 0.6), loss=0.05):
                self.wait(0.5, 1.2)

    @contextlib.contextmanager
    def impaired(self, name, paths, **how):
        note(f"{name}: {paths} {how}")
        self.hosts.impair(paths, **how)
        try:
            yield
        finally:
            note("heal")
            self.hosts.impair([])

    def outlast(self, name, paths, guides):
        hidden = [node.address for node in self.trio.nodes if (CLIENTS, node.ip) in paths]
        with self.impaired(name, paths, loss=1):
            for partition in range(PARTITIONS):
                self.write_through(guides, hidden, partition)
            note("the others have taken writes")
            self.wait(0, 1)

    def write_through(self, guides, hidden, partition):
        """With acks=all, at the leader that one of `guides` names."""

        def locate(client, *key):
            return None if (address := leader(client, *key)) in hidden else address

        def write(client):
            return client.produce(self.probes, build_batch([b"probe"]), partition)

        prober = WireWorker(self.trio, patience_s=0.5, guides=guides)
        reply = eventually(lambda: prober.attempt(locate, (self.probes, partition), write), 90)
        prober.finish()
        assert reply.error_code == 0, reply
