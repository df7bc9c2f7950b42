"""Producers with consumers at the tail of the log.

The consumers are the flood client's. Each is a thread with a fetch session and the Java consumer's
defaults. It checks that offsets follow one another, and commits them once a second. The clock and
the broker's CPU stop when every group has received exactly what was acknowledged. MiB/s and GiB
count what was written, once.

- keyed: 100 connections flood 288 partitions. A request holds one keyed record of 1 KiB for each
  of 32 scattered partitions. One group of 12 consumers reads them.
- five-groups: the twelve-batches flood, read by five groups of four consumers.
- latency: four connections write batches of 15 records of 1 KiB to 12 partitions on a timetable,
  however late the answers are, and four consumers read them. A batch is timed from when it was
  due until a consumer has it, so there is no coordinated omission. The rate is half of Apache's
  ceiling, which is the median of three floods of the same producers and consumers, taken in the
  same placement before the first round. The client's own lateness is included, and also shown.
"""

import statistics
from dataclasses import dataclass, field

from comparison.broker import APACHE, Broker
from comparison.machine import MeasurementError, Placement
from comparison.model import (
    BROKER_CPU,
    CLIENT_CPU,
    THROUGHPUT,
    Figure,
    Sample,
    Scale,
    Suite,
    Target,
)
from comparison.suites.floods import figures, limits

CEILING_FLOODS = 3
# At thousands of batches a second, this leaves a few tens of them beyond the p99.9.
LATENCY_FLOODS = 3

P50 = Figure("Due until a consumer has it, p50 ms")
P99 = Figure("Due until a consumer has it, p99 ms")
P999 = Figure("Due until a consumer has it, p99.9 ms")
ACKNOWLEDGED_P99 = Figure("Due until acknowledged, p99 ms")
LATENESS_P99 = Figure("Due until the client began to send, p99 ms", compared=False)
RATE = Figure("Written, MiB/s", compared=False)


def keyed(broker: Broker, scale: Scale) -> Sample:
    return figures(broker.load("tail", "keyed", "--consumers", 12, *limits(broker, scale)))


def five_groups(broker: Broker, scale: Scale) -> Sample:
    return figures(broker.load("tail", "twelve-batches", "--groups", 5, *limits(broker, scale)))


@dataclass
class Latency:
    # Apache's, in MiB/s. It takes the first turn, so the others find it here.
    ceilings: dict[tuple[Placement, Scale], float] = field(default_factory=dict)

    def __call__(self, broker: Broker, scale: Scale) -> Sample:
        rate = scale.latency_mib_per_s or self.ceiling(broker, scale) / 2
        seconds = LATENCY_FLOODS * scale.flood_s
        report = broker.load("tail", "one-batch", "--mib-per-s", rate, "--seconds", seconds)
        return {
            P50: report["received"]["p50_ms"],
            P99: report["received"]["p99_ms"],
            P999: report["received"]["p999_ms"],
            ACKNOWLEDGED_P99: report["acknowledged"]["p99_ms"],
            LATENESS_P99: report["sent"]["p99_ms"],
            RATE: report["mib_per_s"],
            BROKER_CPU: report["broker_cpu_s_per_gib"],
            CLIENT_CPU: figures(report)[CLIENT_CPU],
        }

    def ceiling(self, broker: Broker, scale: Scale) -> float:
        if (key := (broker.placement, scale)) not in self.ceilings:
            if broker.kind != APACHE:
                raise MeasurementError("Apache's ceiling was not measured: give --latency-rate")
            rates = []
            for _ in range(CEILING_FLOODS):
                rates.append(broker.load("tail", "one-batch", *limits(broker, scale))["mib_per_s"])
                broker.settle()
            self.ceilings[key] = statistics.median(rates)
        return self.ceilings[key]


LATENCY = Suite(
    name="latency",
    title="End-to-end latency at half of Apache's ceiling",
    workloads={"latency": Latency()},
    targets=[Target(P99, "at most", 1 / 3), Target(P999, "at most", 1 / 3)],
    warm_up_cost=BROKER_CPU,
    turn_s=10,
)
KEYED = Suite(
    name="keyed",
    title="100 keyed producers, with consumers at the tail",
    workloads={"keyed": keyed},
    targets=[Target(THROUGHPUT, "at least", 3)],
    warm_up_cost=BROKER_CPU,
    turn_s=6,
)
FIVE_GROUPS = Suite(
    name="five-groups",
    title="Five consumer groups on one topic",
    workloads={"five-groups": five_groups},
    targets=[Target(BROKER_CPU, "at most", 0.5)],
    warm_up_cost=BROKER_CPU,
    turn_s=5,
)
