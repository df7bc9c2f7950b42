"""The order of a comparison: cold suites, then for each size of cluster, warm-up and rounds.

Within a round the brokers take turns on each workload, and the one that goes first alternates, so
that a machine whose speed drifts favours neither.
"""

import itertools
import math
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass

from comparison.broker import APACHE, RINGWAY, TUNED_SETTINGS, Broker
from comparison.machine import MIB, MeasurementError, Placement
from comparison.memory import Reserve
from comparison.model import WARM_UP, Sample, Scale, Suite
from comparison.results import Results, geometric_mean, number

# Apache is warm after this many passes in a row that fail to beat its best by this share.
WARM_PASSES = 3
WARM_GAIN = 0.03
RESERVE_MARGIN_MIB = 128

Workloads = Sequence[tuple[Suite, str]]


@dataclass(frozen=True)
class Plan:
    workloads: Workloads
    kinds: Sequence[str]
    # Unpinned comes first, because Apache is pinned while it runs and stays so.
    placements: Sequence[Placement]
    rounds: int
    scale: Scale
    warm_up_limit_s: float
    ringway_settings: Mapping[str, object]
    reserve_memory: bool


class Schedule:
    def __init__(self, plan: Plan, results: Results) -> None:
        self.plan, self.results = plan, results
        self.cold = [(suite, name) for suite, name in plan.workloads if not suite.warm_up_cost]
        self.warm = [(suite, name) for suite, name in plan.workloads if suite.warm_up_cost]
        cold, warm = (len(list(self._turns(each))) for each in (self.cold, self.warm))
        self.total, self.done = cold + warm * len(plan.placements), 0
        self.started = time.monotonic()

    def run(self) -> None:
        for suite, name, kind in self._turns(self.cold):
            with self._broker(kind, {}, Placement.UNPINNED, suite.nodes) as broker:
                self._measure(suite, name, broker)
        for nodes in sorted({suite.nodes for suite, _ in self.warm}):
            self._run_warm([each for each in self.warm if each[0].nodes == nodes], nodes)

    def _run_warm(self, workloads: Workloads, nodes: int) -> None:
        reserve = Reserve((self.plan.scale.flood_max_mib + RESERVE_MARGIN_MIB) * MIB)
        steady_memory = reserve.feeding_the_page_cache if self.plan.reserve_memory else nullcontext
        with ExitStack() as whole_run:
            brokers = {}
            if APACHE in self.plan.kinds:
                apache = self._running(APACHE, Placement.UNPINNED, nodes)
                brokers[APACHE] = whole_run.enter_context(apache)
                self._warm_up(brokers[APACHE], workloads)
            for placement in self.plan.placements:
                with ExitStack() as this_placement:
                    if APACHE in brokers and placement is Placement.PINNED:
                        brokers[APACHE].pin_apache()
                        brokers[APACHE].settle()
                    if RINGWAY in self.plan.kinds:
                        ringway = self._running(RINGWAY, placement, nodes)
                        brokers[RINGWAY] = this_placement.enter_context(ringway)
                    for suite, name, kind in self._turns(workloads):
                        with steady_memory():
                            self._measure(suite, name, brokers[kind])
                        brokers[kind].settle()

    def _turns(self, workloads: Workloads) -> Iterator[tuple[Suite, str, str]]:
        for round_index in range(self.plan.rounds):
            kinds = self.plan.kinds[:: -1 if round_index % 2 else 1]
            for (suite, name), kind in itertools.product(workloads, kinds):
                is_due = suite.is_repeated or round_index == 0
                if is_due and (suite.includes_apache or kind == RINGWAY):
                    yield from itertools.repeat((suite, name, kind), suite.samples_per_round)

    def _broker(
        self, kind: str, settings: Mapping[str, object], placement: Placement, nodes: int
    ) -> closing[Broker]:
        own = self.plan.ringway_settings if kind == RINGWAY else {}
        return closing(Broker(kind, {**settings, **own}, placement, nodes))

    @contextmanager
    def _running(self, kind: str, placement: Placement, nodes: int) -> Iterator[Broker]:
        with self._broker(kind, TUNED_SETTINGS, placement, nodes) as broker:
            broker.start()
            # Keeps the cost of a broker's first write out of every figure.
            broker.flood("write-each", "--create", "--topic", "first")
            broker.settle()
            yield broker

    def _measure(self, suite: Suite, name: str, broker: Broker) -> None:
        """A failure is noted and the run goes on, so that it does not cost the other figures."""
        self.done += 1
        label = f"{name}, {broker.placement}, {broker.kind}"
        try:
            sample = suite.workloads[name](broker, self.plan.scale)
        except MeasurementError as error:
            self.results.failures.append(f"{label}: {error}")
            outcome = f"FAILED: {error}"
        else:
            self.results.add(broker.placement, name, broker.kind, sample)
            outcome = _summary(sample)
        self._progress(f"{self.done}/{self.total} {label}: {outcome}")

    def _warm_up(self, apache: Broker, workloads: Workloads) -> None:
        """Runs every workload on all cores, pass after pass, until they stop getting cheaper."""
        started, best, passes_without_gain = time.monotonic(), math.inf, 0
        for passes in itertools.count(1):
            costs = []
            for suite, name in workloads:
                assert suite.warm_up_cost is not None
                sample = suite.workloads[name](apache, WARM_UP)
                costs.append(sample[suite.warm_up_cost])
                self._progress(f"warming Apache, pass {passes}, {name}: {_summary(sample)}")
            cost = geometric_mean(costs)
            passes_without_gain = passes_without_gain + 1 if cost > best * (1 - WARM_GAIN) else 0
            best = min(best, cost)
            elapsed_s = time.monotonic() - started
            if passes_without_gain == WARM_PASSES or elapsed_s > self.plan.warm_up_limit_s:
                break
        ending = "it had stopped improving" if passes_without_gain else "IT WAS STILL IMPROVING"
        self.results.conditions.append(
            f"Apache on {len(apache.nodes)} node(s) was warmed on all cores for {elapsed_s:.0f} s; "
            f"after pass {passes} {ending}."
        )
        apache.settle()

    def _progress(self, message: str) -> None:
        minutes, seconds = divmod(int(time.monotonic() - self.started), 60)
        print(f"[{minutes}:{seconds:02}] {message}", file=sys.stderr, flush=True)


def _summary(sample: Sample) -> str:
    return "; ".join(f"{figure.title} {number(value)}" for figure, value in sample.items())
