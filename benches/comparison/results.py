"""The samples of a comparison, the statistics drawn from them, and their JSON."""

import json
import math
import statistics
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NamedTuple

from comparison.broker import APACHE
from comparison.machine import Placement
from comparison.model import PEAK_MEMORY, Figure, Sample


class Row(NamedTuple):
    placement: Placement
    workload: str
    figure: Figure


class Pair(NamedTuple):
    """One short round of a flood on each of two nodes."""

    base_cpu_us: float
    other_cpu_us: float
    base_per_s: float
    other_per_s: float


@dataclass
class Results:
    # What the figures were measured on, and what failed, as sentences.
    conditions: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    # For each row and broker, one value per round.
    values: dict[Row, dict[str, list[float]]] = field(default_factory=dict)
    # By a pairing's title, and then by flood.
    pairs: dict[str, dict[str, list[Pair]]] = field(default_factory=dict)

    def add(self, placement: Placement, workload: str, kind: str, sample: Sample) -> None:
        for figure, value in sample.items():
            if not math.isnan(value):
                by_broker = self.values.setdefault(Row(placement, workload, figure), {})
                by_broker.setdefault(kind, []).append(value)

    def samples(self, row: Row, kind: str) -> list[float]:
        return self.values.get(row, {}).get(kind, [])

    def value(self, row: Row, kind: str) -> float | None:
        """The median of the rounds, or of a peak the highest."""
        if not (samples := self.samples(row, kind)):
            return None
        return max(samples) if row.figure == PEAK_MEMORY else statistics.median(samples)

    def ratio(self, row: Row, kind: str) -> float | None:
        """That broker's value over Apache's."""
        own, apache = self.value(row, kind), self.value(row, APACHE)
        return own / apache if row.figure.compared and own is not None and apache else None

    def save(self, file: Path) -> None:
        rows = [
            {**row._asdict(), "figure": asdict(row.figure), "samples": by_broker}
            for row, by_broker in self.values.items()
        ]
        stored = {"conditions": self.conditions, "failures": self.failures, "rows": rows}
        # A run that is killed leaves the last whole file.
        draft = file.with_name(file.name + ".part")
        draft.write_text(json.dumps({**stored, "pairs": self.pairs}, indent=1) + "\n")
        draft.replace(file)

    def load(self, file: Path) -> None:
        """Adds another run. Its workloads replace ours whole: a ratio holds within one run."""
        stored = json.loads(file.read_text())
        self.conditions += [each for each in stored["conditions"] if each not in self.conditions]
        self.failures += [f"{file.name}: {failure}" for failure in stored["failures"]]
        values = {
            Row(Placement(row["placement"]), row["workload"], Figure(**row["figure"])): row[
                "samples"
            ]
            for row in stored["rows"]
        }
        replaced = {row[:2] for row in values}
        kept = {row: samples for row, samples in self.values.items() if row[:2] not in replaced}
        self.values = kept | values
        for title, by_flood in stored["pairs"].items():
            for flood, pairs in by_flood.items():
                self.pairs.setdefault(title, {})[flood] = [Pair(*pair) for pair in pairs]


def median_interval(values: Iterable[float]) -> tuple[float, float] | None:
    """A 95% confidence interval of the median, from ranks alone. It takes six values."""
    ordered = sorted(values)
    size, outside, outcomes = len(ordered), 0, 1
    # The median lies below the value of rank k as often as a fair coin gives at most k heads.
    while outcomes * 40 <= 2**size:
        outside += 1
        outcomes += math.comb(size, outside)
    return (ordered[outside - 1], ordered[-outside]) if outside else None
