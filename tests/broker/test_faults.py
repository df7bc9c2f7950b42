"""Real clients on three real nodes that are killed, frozen and restarted. See faults.py."""

import pytest

from cluster import Cluster
from faults import SECONDS, SETTINGS, Schedule
from survival import assert_survives, assert_transactions_survive, end_offsets, three_nodes

pytestmark = pytest.mark.timeout(300 + 3 * SECONDS)


def test_nothing_acknowledged_is_lost_doubled_or_reordered():
    with three_nodes(Cluster("ringway", 3, SETTINGS)) as trio:
        assert_survives(trio, lambda _: Schedule(trio).run())


def test_a_rolling_restart_gives_no_error_that_cannot_be_retried():
    def roll(topic):
        schedule = Schedule(trio)
        for _ in range(max(1, round(SECONDS / 20))):
            for node in schedule.random.sample(trio.nodes, 3):
                schedule.stop_one(node)
                node.wait_ready(brokers=3)
                end_offsets(trio, topic)

    with three_nodes(Cluster("ringway", 3, SETTINGS)) as trio:
        assert_survives(trio, roll)


def test_transactions_are_exact_in_both_protocols():
    with three_nodes(Cluster("ringway", 3, SETTINGS)) as trio:
        assert_transactions_survive(trio, Schedule(trio).run)
