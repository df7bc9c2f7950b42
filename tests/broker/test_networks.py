"""The fault tests' clients and audits, on a network that fails. See outages.py."""

import re
import subprocess
from pathlib import Path

import pytest

from client import eventually
from faults import SECONDS, SETTINGS, batches_on_disk
from hosts import PORT, Hosts
from outages import Outages, both_ways, ips
from records import build_batch
from survival import assert_all_survive, three_nodes
from three_nodes import NOT_LEADER_OR_FOLLOWER, REQUEST_TIMED_OUT, values

pytestmark = pytest.mark.timeout(300 + 5 * SECONDS)


@pytest.fixture
def outages():
    hosts = Hosts(SETTINGS)
    with three_nodes(hosts) as trio:
        yield Outages(trio, hosts)


def test_nothing_acknowledged_is_lost_doubled_or_reordered():
    with three_nodes(hosts := Hosts(SETTINGS)) as trio:
        outages = Outages(trio, hosts)
        seconds = max(SECONDS, 3 * len(outages.faults()))
        assert_all_survive(trio, lambda: outages.run(seconds))


def test_a_leader_that_is_cut_off_acknowledges_nothing_and_loses_its_tail(outages):
    trio = outages.trio
    old, *others = trio.ranked()
    topic = trio.create([old, *others])
    trio.write(old, topic, b"before")

    with outages.impaired("cut off", both_ways(old.ip, ips(others)), loss=1):
        reply = trio.at(old).produce(topic, build_batch([b"stranded"]), timeout_ms=500)
        assert reply.error_code in (REQUEST_TIMED_OUT, NOT_LEADER_OR_FOLLOWER)
        trio.paused.add(old)
        new = trio.settle(topic, leaders=others, isr=others)
        trio.paused.remove(old)
        assert trio.write(new, topic, b"after") == 1

    trio.settle(topic, isr=trio.nodes)
    assert values(batches_on_disk(old, topic, 0)) == [b"before", b"after"]


def test_brokers_keep_resending_promptly_however_long_a_cut_lasts(outages):
    """Or replication would stand still for as long again, once the network is back."""
    if not Path("/proc/sys/net/ipv4/tcp_rto_max_ms").exists():
        pytest.skip("only from Linux 6.15 on can a socket cap the pause")
    node, *others = outages.trio.nodes

    def long_pauses_ms(host):
        """Of connections to a broker whose pause of 200 ms has had four chances to double."""
        command = ["ss", "-tinH", "state", "established", f"sport = :{PORT} or dport = :{PORT}"]
        with host.visited():
            text = subprocess.check_output(command, text=True)
        found = re.findall(r" rto:(\d+) .*?backoff:(\d+)", text)
        return [int(pause) for pause, doublings in found if int(doublings) >= 4]

    with outages.impaired("cut off", both_ways(node.ip, ips(others)), loss=1):
        pauses_ms = eventually(lambda: [ms for n in (node, *others) for ms in long_pauses_ms(n)])
    assert max(pauses_ms) <= 2000
