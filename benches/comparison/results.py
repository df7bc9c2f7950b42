"""The samples of one comparison, and the statistics drawn from them."""

import math
import statistics
from dataclasses import dataclass, field
from typing import NamedTuple

from comparison.broker import APACHE, RINGWAY
from comparison.machine import Placement
from comparison.model import Figure, Sample


class Row(NamedTuple):
    placement: Placement
    workload: str
    figure: Figure


@dataclass
class Results:
    # What the figures were measured on, and what failed, as sentences.
    conditions: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    # For each row and broker, one value per round.
    values: dict[Row, dict[str, list[float]]] = field(default_factory=dict)

    def add(self, placement: Placement, workload: str, kind: str, sample: Sample) -> None:
        for figure, value in sample.items():
            by_broker = self.values.setdefault(Row(placement, workload, figure), {})
            by_broker.setdefault(kind, []).append(value)

    def median(self, row: Row, kind: str) -> float | None:
        values = self.values.get(row, {}).get(kind)
        return statistics.median(values) if values else None

    def ratio(self, row: Row) -> float | None:
        """Ringway's median over Apache's."""
        ringway, apache = self.median(row, RINGWAY), self.median(row, APACHE)
        return ringway / apache if row.figure.compared and ringway is not None and apache else None

    def to_json(self) -> dict[str, object]:
        rows = [
            {
                "placement": row.placement,
                "workload": row.workload,
                "figure": row.figure.title,
                **by_broker,
                "ratio": self.ratio(row),
            }
            for row, by_broker in self.values.items()
        ]
        return {"conditions": self.conditions, "failures": self.failures, "rows": rows}


def geometric_mean(values: list[float]) -> float:
    return float(math.prod(values) ** (1 / len(values)))


def number(value: float) -> str:
    """Three significant digits, without an exponent."""
    decimals = 2 - math.floor(math.log10(value)) if value > 0 else 0
    return f"{value:,.{max(decimals, 0)}f}"
