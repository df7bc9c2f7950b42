"""The order of a comparison: pairings, cold suites, then for each cluster size, warm-up and rounds.

Within a round the brokers take turns on each workload, and the one that goes first rotates, so
that a machine whose speed drifts favours none. All warm suites share one Apache, warmed once.

A failure is noted and the run goes on, and the results are saved after every sample.
"""

import itertools
import math
import statistics
import subprocess
import sys
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from comparison import machine, pairing
from comparison.broker import APACHE, DIRECT, TUNED_SETTINGS, Broker, RemoteBroker
from comparison.machine import MIB, MeasurementError, Placement
from comparison.markdown import number
from comparison.memory import Reserve
from comparison.model import PEAK_MEMORY, STOLEN, Sample, Scale, Suite
from comparison.pairing import Pairing, Variant
from comparison.results import Results

# Apache is warm after this many passes in a row that fail to beat its best by this share.
WARM_PASSES = 3
WARM_GAIN = 0.03
RESERVE_MARGIN_MIB = 128
FAILURES = (MeasurementError, OSError, RuntimeError, subprocess.SubprocessError)


@dataclass(frozen=True)
class Job:
    """A workload, with the brokers and the placements to measure it on."""

    suite: Suite
    name: str
    kinds: Sequence[str]
    placements: Collection[Placement]


@dataclass(frozen=True)
class Plan:
    jobs: Sequence[Job]
    pairings: Sequence[Pairing]
    pairs: int
    pairs_placement: Placement
    rounds: int
    scale: Scale
    warm_up_scale: Scale
    # At 0 there is no warm-up.
    warm_up_limit_s: float
    ringway_settings: Mapping[str, object]
    reserve_memory: bool
    # The bootstrap address of each kind of broker that is already running elsewhere.
    remote: Mapping[str, str]
    json: Path | None


class Schedule:
    def __init__(self, plan: Plan, results: Results) -> None:
        self.plan, self.results = plan, results
        self.total = sum(len(list(self._turns(plan.jobs, each))) for each in Placement)
        self.done, self.started = 0, time.monotonic()
        reserve_mib = plan.scale.flood_max_mib * machine.setup.scale + RESERVE_MARGIN_MIB
        self.reserve = Reserve(reserve_mib * MIB) if plan.reserve_memory else None

    def run(self) -> None:
        for each in self.plan.pairings:
            for flood in each.floods:
                with self._noting_failure(f"{each.name}, {flood}"):
                    self._run_pairs(each, flood)
        cold = [job for job in self.plan.jobs if not job.suite.warm_up_cost]
        for placement in Placement:
            for job, kind in self._turns(cold, placement):
                with (
                    self._noting_failure(f"{job.name}, {placement}, {kind}"),
                    closing(self._broker(kind, {}, placement, [job])) as broker,
                ):
                    self._measure(job, broker)
        warm = [job for job in self.plan.jobs if job.suite.warm_up_cost]
        for nodes in sorted({job.suite.nodes for job in warm}):
            with self._noting_failure(f"The suites on {nodes} node(s) ended early"):
                self._run_warm([job for job in warm if job.suite.nodes == nodes])

    def _run_pairs(self, chosen: Pairing, flood: str) -> None:
        variants = [it.on_top_of(self.plan.ringway_settings) for it in (Variant(), chosen.other)]
        for block, first in enumerate(range(0, self.plan.pairs, pairing.PAIRS_PER_NODE)):
            count = min(pairing.PAIRS_PER_NODE, self.plan.pairs - first)
            with self._steady_memory():
                placement, swap = self.plan.pairs_placement, block % 2 == 1
                pairs = pairing.measure(variants, flood, placement, count, swap)
            self.results.pairs.setdefault(chosen.title, {}).setdefault(flood, []).extend(pairs)
            self._progress(f"{chosen.name}, {flood}: {first + count}/{self.plan.pairs} pairs")

    def _run_warm(self, jobs: Sequence[Job]) -> None:
        with ExitStack() as whole_run:
            apache = None
            if on_apache := [job for job in jobs if APACHE in job.kinds]:
                apache = whole_run.enter_context(self._running(APACHE, Placement.UNPINNED, jobs))
                self._warm_up(apache, on_apache)
            # Unpinned comes first, because Apache is pinned while it runs and stays so.
            for placement in Placement:
                if turns := list(self._turns(jobs, placement)):
                    if apache and placement is Placement.PINNED:
                        apache.pin_apache()
                        apache.settle()
                    self._take_turns(turns, placement, apache)

    def _take_turns(
        self, turns: Sequence[tuple[Job, str]], placement: Placement, apache: Broker | None
    ) -> None:
        brokers, jobs = {APACHE: apache} if apache else {}, [job for job, _ in turns]
        with ExitStack() as ringways:
            for job, kind in turns:
                with self._noting_failure(f"{job.name}, {placement}, {kind}"):
                    if kind not in brokers:
                        brokers[kind] = ringways.enter_context(self._running(kind, placement, jobs))
                    try:
                        brokers[kind].check_running()
                        with self._steady_memory():
                            self._measure(job, brokers[kind])
                        brokers[kind].settle()
                    except FAILURES:
                        # Ringway has no warm-up to lose, so a fresh one takes the next turn.
                        if kind != APACHE:
                            brokers.pop(kind).close()
                        raise

    def _turns(self, jobs: Sequence[Job], placement: Placement) -> Iterator[tuple[Job, str]]:
        """What is measured only once comes last."""
        jobs = [job for job in jobs if placement in job.placements]
        rounds = [[job for job in jobs if job.suite.is_repeated]] * self.plan.rounds
        once = [job for job in jobs if not job.suite.is_repeated]
        for index, due in [*enumerate(rounds), (0, once)]:
            for job in due:
                first = index % len(job.kinds)
                for kind in [*job.kinds[first:], *job.kinds[:first]]:
                    yield from itertools.repeat((job, kind), job.suite.samples_per_round)

    def _broker(
        self, kind: str, settings: Mapping[str, object], placement: Placement, jobs: Sequence[Job]
    ) -> Broker:
        if kind in self.plan.remote:
            return RemoteBroker(kind, self.plan.remote[kind])
        merged = dict(settings)
        for job in jobs:
            merged |= job.suite.settings
        if kind != APACHE:
            merged |= self.plan.ringway_settings
        if kind == DIRECT:
            merged["ringway.log.io.mode"] = "direct"
        tls = any(job.suite.needs_tls for job in jobs)
        return Broker(kind, merged, placement, jobs[0].suite.nodes, tls=tls)

    @contextmanager
    def _running(self, kind: str, placement: Placement, jobs: Sequence[Job]) -> Iterator[Broker]:
        with closing(self._broker(kind, TUNED_SETTINGS, placement, jobs)) as broker:
            broker.start()
            # Keeps the cost of a broker's first write out of every figure.
            with broker.topic(1):
                pass
            broker.settle()
            yield broker

    def _steady_memory(self) -> AbstractContextManager[None]:
        return self.reserve.feeding_the_page_cache() if self.reserve else nullcontext()

    def _measure(self, job: Job, broker: Broker) -> None:
        self.done += 1
        if job.suite.warm_up_cost:
            broker.forget_peak_memory()
        before = machine.ticks()
        sample = job.suite.workloads[job.name](broker, self.plan.scale)
        stolen, elapsed = (now - then for now, then in zip(machine.ticks(), before, strict=True))
        sample[STOLEN] = 100 * stolen / max(elapsed, 1)
        if job.suite.warm_up_cost:
            sample[PEAK_MEMORY] = broker.peak_memory_mib()
        self.results.add(broker.placement, job.name, broker.kind, sample)
        label = f"{job.name}, {broker.placement}, {broker.kind}"
        self._progress(f"{self.done}/{self.total} {label}: {_summary(sample)}")

    def _warm_up(self, apache: Broker, jobs: Sequence[Job]) -> None:
        """Runs every workload on all cores, pass after pass, until they stop getting cheaper."""
        if not self.plan.warm_up_limit_s:
            self.results.conditions.append("APACHE WAS NOT WARMED, so no ratio to it holds.")
            return
        started, best, passes_without_gain = time.monotonic(), math.inf, 0
        for passes in itertools.count(1):
            costs = {}
            for job in jobs:
                label = f"warming Apache, pass {passes}, {job.name}"
                with self._noting_failure(label):
                    sample = job.suite.workloads[job.name](apache, self.plan.warm_up_scale)
                    costs[job.name] = _cost(job.suite, sample)
                    self._progress(f"{label}: {_summary(sample)}")
            if not (jobs := [job for job in jobs if job.name in costs]):
                raise MeasurementError("Apache could not be warmed on any workload")
            cost = statistics.geometric_mean(costs.values())
            passes_without_gain = passes_without_gain + 1 if cost > best * (1 - WARM_GAIN) else 0
            best = min(best, cost)
            elapsed_s = time.monotonic() - started
            if passes_without_gain == WARM_PASSES or elapsed_s > self.plan.warm_up_limit_s:
                break
        ending = "it had stopped improving" if passes_without_gain else "IT WAS STILL IMPROVING"
        names = ", ".join(dict.fromkeys(job.suite.name for job in jobs))
        self.results.conditions.append(
            f"Apache was warmed on all its cores for {elapsed_s:.0f} s ({names}); "
            f"after pass {passes} {ending}."
        )
        apache.settle()

    @contextmanager
    def _noting_failure(self, label: str) -> Iterator[None]:
        try:
            yield
        except FAILURES as error:
            self.results.failures.append(f"{label}: {error}")
            self._progress(f"{label}: FAILED: {error}")

    def _progress(self, message: str) -> None:
        minutes, seconds = divmod(int(time.monotonic() - self.started), 60)
        print(f"[{minutes}:{seconds:02}] {message}", file=sys.stderr, flush=True)
        if self.plan.json:
            self.results.save(self.plan.json)


def _cost(suite: Suite, sample: Sample) -> float:
    """Where the broker's CPU cannot be read, the sample's first figure stands in for it."""
    assert suite.warm_up_cost is not None
    is_known = sample[suite.warm_up_cost] > 0
    figure = suite.warm_up_cost if is_known else next(iter(sample))
    return 1 / sample[figure] if figure.more_is_better else sample[figure]


def _summary(sample: Sample) -> str:
    known = ((figure, value) for figure, value in sample.items() if not math.isnan(value))
    return "; ".join(f"{figure.title} {number(value)}" for figure, value in known)
