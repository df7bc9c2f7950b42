"""What can be measured, how large, and how it is judged."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from comparison.broker import Broker

Sample = dict["Figure", float]


@dataclass(frozen=True)
class Scale:
    """How long each workload runs."""

    flood_s: float
    flood_max_mib: int
    # The share of its full amount of work that a workload with a fixed amount does.
    share: float
    idle_s: float
    saturation_s: float


FULL = Scale(flood_s=2, flood_max_mib=2048, share=1, idle_s=3, saturation_s=600)
QUICK = Scale(flood_s=1, flood_max_mib=1024, share=0.4, idle_s=2, saturation_s=10)
WARM_UP = Scale(flood_s=1.5, flood_max_mib=1024, share=0.25, idle_s=0, saturation_s=0)


@dataclass(frozen=True)
class Figure:
    title: str
    # False where a ratio between the brokers would say nothing.
    compared: bool = True


THROUGHPUT = Figure("MiB/s")
BROKER_CPU = Figure("Broker CPU s/GiB")
CLIENT_CPU = Figure("Client CPU, % of a core", compared=False)


@dataclass(frozen=True)
class Target:
    """A bound on Ringway's median: on its ratio to Apache's if the figure is compared."""

    figure: Figure
    side: Literal["at least", "at most"]
    bound: float
    # Otherwise the bound holds for each of the suite's workloads.
    geometric_mean: bool = False
    # The bound is then on the ratio to Ringway's own median of this figure.
    relative_to: Figure | None = None


@dataclass(frozen=True)
class Suite:
    """Workloads that report the same figures, and are judged together."""

    name: str
    title: str
    workloads: Mapping[str, Callable[[Broker, Scale], Sample]]
    targets: Sequence[Target]
    # Apache counts as warm once this figure has stopped falling. A suite without one is measured
    # cold: each workload gets a broker of its own, on default settings, and launches it itself.
    warm_up_cost: Figure | None
    nodes: int = 1
    # False where Ringway is judged against itself.
    includes_apache: bool = True
    is_repeated: bool = True
    # More than one where samples are cheap and scatter widely.
    samples_per_round: int = 1
