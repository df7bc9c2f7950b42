"""Tells apart two Ringway nodes whose costs differ by far less than one round does from the next.

Both run at once on the broker's cores, and take turns at very short floods, in the order AB, BA.
Each pair of turns gives one ratio of CPU per request, from which the machine's drift has cancelled.
The report gives the median ratio, with a confidence interval that assumes no distribution.

A process can be lucky for life in where its memory and files lie, which no number of pairs would
average out. So both nodes are replaced every few pairs, after their records are counted.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from pathlib import Path

from comparison.broker import RINGWAY, TUNED_SETTINGS, Broker
from comparison.machine import Placement
from comparison.results import Pair

PAIRS_PER_NODE = 8
TURN_S = 0.15
# With PAIRS_PER_NODE, this keeps the dirty pages below the point where writeback starts.
TURN_MIB = 96
FETCHED_MIB = 128
TOPIC = "flood-paired"
# For each pair, with its share of starting the nodes and reading back.
PAIR_S = 0.6


@dataclass(frozen=True)
class Variant:
    settings: Mapping[str, object] = field(default_factory=dict)
    binary: Path | None = None
    # Runs once the node is up.
    prepare: Callable[[Broker], None] | None = None

    def on_top_of(self, settings: Mapping[str, object]) -> "Variant":
        return replace(self, settings={**TUNED_SETTINGS, **settings, **self.settings})


@dataclass(frozen=True)
class Pairing:
    name: str
    title: str
    floods: Sequence[str]
    # The base is Ringway as the command line sets it, and this changes it.
    other: Variant
    # The target for the other's extra CPU per request.
    most_percent: float | None = None


class _Side:
    def __init__(self, broker: Broker, flood: str) -> None:
        self.broker, self.flood = broker, flood
        # This also keeps the cost of first writes out of the pairs.
        if flood == "fetch":
            limits = ["--max-mib", FETCHED_MIB, "--seconds", 60]
        else:
            limits = ["--max-mib", TURN_MIB, "--seconds", TURN_S]
        filled = broker.load("fill", flood, "--create", "--topic", TOPIC, *limits)
        self.partitions, self.records = int(filled["partitions"]), int(filled["records"])

    def turn(self) -> tuple[float, float]:
        """CPU µs per request, and requests a second."""
        command = ["reread"] if self.flood == "fetch" else ["fill", self.flood]
        # The flood's own reading of the broker's CPU is in ticks, too coarse for so short a turn.
        cpu_before_s = self.broker.cpu_seconds()
        report = self.broker.load(
            *command, "--topic", TOPIC, "--seconds", TURN_S, "--max-mib", TURN_MIB
        )
        cpu_s = self.broker.cpu_seconds() - cpu_before_s
        if self.flood != "fetch":
            self.records += report["records"]
        return 1e6 * cpu_s / report["requests"], report["requests_per_s"]


def measure(
    variants: Sequence[Variant], flood: str, placement: Placement, pairs: int, swap: bool
) -> list[Pair]:
    """Pairs from one fresh node of each variant, base and other. `swap` starts the other first."""
    with ExitStack() as nodes:
        sides = {}
        for index in (1, 0) if swap else (0, 1):
            variant = variants[index]
            broker = Broker(RINGWAY, variant.settings, placement, binary=variant.binary)
            nodes.enter_context(closing(broker)).start()
            if variant.prepare:
                variant.prepare(broker)
            sides[index] = _Side(broker, flood)
        os.sync()
        taken = []
        for turn in range(pairs):
            outcome = {index: sides[index].turn() for index in ((1, 0) if turn % 2 else (0, 1))}
            taken.append(Pair(outcome[0][0], outcome[1][0], outcome[0][1], outcome[1][1]))
        for side in sides.values():
            side.broker.expect_records(TOPIC, side.partitions, side.records)
    return taken
