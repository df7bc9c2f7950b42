"""The group coordinator, and the log cleaner that keeps its offsets small."""

from comparison.broker import Broker
from comparison.model import CLIENT_CPU, Figure, Sample, Scale, Suite, Target
from comparison.suites.floods import client_percent

MEMBERS = 200
# One group settles in a few heartbeats, so a single time is mostly luck.
GROUPS_PER_SAMPLE = 5
COMPACTED_MIB = 1024

COMMIT_RATE = Figure("Commits/s", more_is_better=True)
COMMIT_CPU = Figure("Broker CPU µs per commit")
SETTLE_TIME = Figure("First join until each member holds a partition, ms")
COMPACTION_TIME = Figure("Compaction, s/GiB")
P99_BEFORE = Figure("Produce p99 before, ms")
P99_DURING = Figure("Produce p99 meanwhile, ms")
P99_GROWTH = Figure("Produce p99, meanwhile / before", compared=False)


def commits(broker: Broker, scale: Scale) -> Sample:
    report = broker.load("commits", "--seconds", scale.flood_s)
    return {
        COMMIT_RATE: report["requests_per_s"],
        COMMIT_CPU: 1e6 * report["broker_cpu_share"] / report["requests_per_s"],
        CLIENT_CPU: client_percent(report["client_cpu_share"]),
    }


def settle(broker: Broker, _scale: Scale) -> Sample:
    report = broker.flood("settle", "--members", MEMBERS, "--groups", GROUPS_PER_SAMPLE)
    return {SETTLE_TIME: 1e3 * report["median_s"]}


def compaction(broker: Broker, scale: Scale) -> Sample:
    mib = int(COMPACTED_MIB * scale.share)
    report = broker.flood("compact", "--mib", mib)
    return {
        COMPACTION_TIME: report["seconds"] * 1024 / mib,
        P99_BEFORE: report["p99_before_ms"],
        P99_DURING: report["p99_during_ms"],
        P99_GROWTH: report["p99_during_ms"] / report["p99_before_ms"],
    }


COMMITS = Suite(
    name="commits",
    title="Offset commits",
    workloads={"commits": commits},
    targets=[Target(COMMIT_RATE, "at least", 3)],
    warm_up_cost=COMMIT_CPU,
    turn_s=3,
)
SETTLE = Suite(
    name="settle",
    title=f"A group of {MEMBERS} members",
    workloads={"settle": settle},
    targets=[Target(SETTLE_TIME, "at most", 1)],
    warm_up_cost=SETTLE_TIME,
    turn_s=3,
)
COMPACTION = Suite(
    name="compaction",
    title="Compaction",
    workloads={"compaction": compaction},
    targets=[Target(COMPACTION_TIME, "at most", 1), Target(P99_GROWTH, "at most", 2)],
    warm_up_cost=COMPACTION_TIME,
    turn_s=10,
    needs_host=True,
)
