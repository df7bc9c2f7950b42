"""Whether Ringway's costs grow with the number of partitions. Each sample has a fresh node.

- session: a consumer's fetch session holds every partition of a topic. It sends a fetch, which
  waits; one record is written to one partition; the fetch returns it. Then the same writes are made
  with no session. The CPU per fetch is the difference. The node is pinned.
- wide: a node that may open 20,000 files creates topics of 10,000 partitions, the most that one
  request may, and takes a write in each partition. After `kill -9` it is launched again and takes
  another. Both records are read back from every partition. Memory is the peak of either process.
"""

import time
from functools import partial

from comparison.broker import Broker
from comparison.machine import Placement
from comparison.model import Figure, Sample, Scale, Suite, Target
from comparison.suites.lifecycle import CREATE, RESTART, launch_until_written

PARTITIONS_PER_TOPIC = 10_000
DESCRIPTORS = 20_000

FETCH_CPU = Figure("Broker CPU µs per fetch", compared=False)
WRITE_CPU = Figure("Broker CPU µs per write alone", compared=False)
PEAK = Figure("Most memory, MiB", compared=False)


def session(partitions: int, broker: Broker, scale: Scale) -> Sample:
    broker.start()
    partitions = max(1, int(partitions * scale.partitions_share))
    report = broker.load("session", "--partitions", partitions, "--seconds", scale.flood_s)
    with_fetch_us, alone_us = (
        1e6 * report[part]["broker_cpu_share"] / report[part]["requests_per_s"]
        for part in ("with_fetch", "alone")
    )
    return {
        FETCH_CPU: with_fetch_us - alone_us,
        WRITE_CPU: alone_us,
        PEAK: broker.peak_memory_mib(),
    }


def wide(partitions: int, broker: Broker, scale: Scale) -> Sample:
    each = int(PARTITIONS_PER_TOPIC * scale.partitions_share)
    names = [f"wide-{index}" for index in range(partitions // PARTITIONS_PER_TOPIC)]
    topics = [("--topic", name, "--partitions", str(each)) for name in names]
    broker.limit_descriptors(DESCRIPTORS)
    broker.start()

    started_s = time.monotonic()
    for topic in topics:
        broker.flood("write-each", "--create", *topic)
    create_s, peak_mib = time.monotonic() - started_s, broker.peak_memory_mib()

    broker.node.kill()
    restart_s, _ = launch_until_written(broker, *topics[0])
    started_s = time.monotonic()
    for topic in topics[1:]:
        broker.flood("write-each", *topic)
    restart_s += time.monotonic() - started_s

    for name in names:
        broker.expect_records(name, each, each)
    return {CREATE: create_s, RESTART: restart_s, PEAK: max(peak_mib, broker.peak_memory_mib())}


SESSION = Suite(
    name="session",
    title="One active partition in a fetch session",
    workloads={f"session-of-{size}": partial(session, size) for size in (100, 10_000)},
    targets=[Target(FETCH_CPU, "at most", 2, base_workload="session-of-100")],
    warm_up_cost=None,
    turn_s=7,
    includes_apache=False,
    cold_placement=Placement.PINNED,
)
WIDE = Suite(
    name="wide",
    title=f"Many partitions under a limit of {DESCRIPTORS:,} descriptors",
    workloads={f"{size}-partitions": partial(wide, size) for size in (10_000, 100_000)},
    targets=[
        Target(figure, "at most", 10, base_workload="10000-partitions")
        for figure in (CREATE, PEAK, RESTART)
    ],
    warm_up_cost=None,
    turn_s=25,
    includes_apache=False,
)
