"""Three nodes under mixed load and faults for SOAK_MINUTES. `scripts/soak` runs it.

Each round makes topics, runs the fault tests' clients and audits on them, and deletes them.
Two nodes are never restarted, one in each I/O mode, so whatever they fail to give back adds up.
"""

import os
import time
from pathlib import Path
from statistics import median

import pytest

from churn import BULK, KEYED, Loiterer, PassingMember, PassingProducer
from faults import SETTINGS
from hosts import Hosts
from outages import Outages
from survival import assert_all_survive, create_topic, three_nodes
from workloads import working

MINUTES = float(os.environ.get("SOAK_MINUTES", "45"))
ROUND_S = 30
HTTP_PORT = 9644
# What a node keeps on purpose must expire within a round or two, or it would look like a leak.
SHORT_MEMORY = {
    "ringway.http.listener": f"0.0.0.0:{HTTP_PORT}",
    "log.roll.ms": 15_000,
    "log.retention.check.interval.ms": 2000,
    "log.initial.task.delay.ms": 2000,
    "log.segment.delete.delay.ms": 1000,
    "log.cleaner.delete.retention.ms": 60_000,
    "offsets.retention.minutes": 2,
    "offsets.retention.check.interval.ms": 10_000,
    "producer.id.expiration.ms": 120_000,
    "producer.id.expiration.check.interval.ms": 10_000,
}
# By how much the last third's median may exceed that of the third before: a share, and a count.
LEEWAY = {"MiB": (0.1, 0), "descriptors": (0.1, 8), "threads": (0, 3)}


class Mixture(Outages):
    """Any node is cut off or frozen, but only the last is ever ended."""

    def faults(self):
        def to_the_last(fault):
            return lambda *_: fault(*reversed(self.trio.nodes))

        endings = [self.kill_one, self.stop_one, self.kill_ahead_of_frozen_followers]
        return [*super().faults(), self.freeze_one, *map(to_the_last, endings)]


def measure(node):
    process = Path(f"/proc/{node.pid}")
    counts = [len(os.listdir(process / name)) for name in ("fd", "task")]
    return dict(zip(LEEWAY, [round(node.memory_mib()), *counts], strict=True))


def thirds(samples):
    size = len(samples) // 3
    return [median(part) for part in (samples[:size], samples[size:-size], samples[-size:])]


def growth(name, samples):
    (_, middle, last), (share, count) = thirds(samples), LEEWAY[name]
    return [f"{name} grew from {middle} to {last}"] * (last > middle * (1 + share) + count)


def play_round(trio, mixture):
    """Gives the numbers of acknowledged records and of committed transactions."""
    kept = len(trio.topics)
    counts = assert_all_survive(trio, lambda: mixture.run(ROUND_S))
    doomed = {"topic_names": trio.topics[kept:], "timeout_ms": 60_000}
    reply = trio.at(trio.ranked()[0]).call("DeleteTopics", 5, **doomed)
    assert {answer.error_code for answer in reply.responses} == {0}
    del trio.topics[kept:]
    return counts


@pytest.mark.timeout(60 * MINUTES + 900)
def test_memory_and_descriptors_level_off(capsys):
    def report(line):
        with capsys.disabled():
            print(line, flush=True)

    hosts, rounds = Hosts(SETTINGS | SHORT_MEMORY), []
    with three_nodes(hosts) as trio:
        mixture, bulk, keyed = Mixture(trio, hosts), *(create_topic(trio, c) for c in (BULK, KEYED))
        members = [PassingMember(trio, bulk, "classic"), PassingMember(trio, keyed, "consumer")]
        samples, began = {node: [] for node in trio.nodes[:2]}, time.monotonic()
        with working(PassingProducer(trio, bulk, keyed), *members, Loiterer(trio, HTTP_PORT)):
            while (minutes := (time.monotonic() - began) / 60) < MINUTES or len(rounds) < 3:
                rounds.append(play_round(trio, mixture))
                for node, taken in samples.items():
                    taken.append(measure(node))
                report(f"minute {minutes:4.1f}: {[taken[-1] for taken in samples.values()]}")

    records, transactions = map(sum, zip(*rounds, strict=True))
    faults = len(rounds) * ROUND_S // 3
    report(
        f"{minutes:.1f} minutes, {faults} faults, {records} records, {transactions} transactions"
    )
    findings = []
    for node, taken in samples.items():
        for name in LEEWAY:
            series = [sample[name] for sample in taken]
            report(f"node {node.id}, {name}: medians of the thirds {thirds(series)}")
            findings += [f"node {node.id}: {finding}" for finding in growth(name, series)]
    assert findings == []
