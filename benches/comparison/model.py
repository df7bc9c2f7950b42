"""What can be measured, how large, and how it is judged."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from comparison.broker import Broker
from comparison.machine import Placement

# A figure that cannot be known, such as a remote broker's CPU, is NaN and is left out.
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
    retention_s: float
    # The share of its full size that the topic under retention keeps.
    retained_share: float = 1
    partitions_share: float = 1
    # Otherwise it is half of Apache's ceiling.
    latency_mib_per_s: float | None = None


FULL = Scale(flood_s=2, flood_max_mib=2048, share=1, idle_s=3, saturation_s=600, retention_s=900)
QUICK = Scale(flood_s=1, flood_max_mib=1024, share=0.4, idle_s=2, saturation_s=10, retention_s=40)
WARM_UP = replace(QUICK, flood_s=1.5, share=0.25, retention_s=4, retained_share=0.02)
SMOKE = replace(
    WARM_UP, flood_s=0.3, flood_max_mib=32, share=0.01, saturation_s=2, partitions_share=0.05
)


@dataclass(frozen=True)
class Figure:
    title: str
    # False where a ratio between the brokers would say nothing.
    compared: bool = True
    more_is_better: bool = False


THROUGHPUT = Figure("MiB/s", more_is_better=True)
BROKER_CPU = Figure("Broker CPU s/GiB")
CLIENT_CPU = Figure("Client CPU, % of its cores", compared=False)
# The most that was resident during a warm workload. No setting that sizes memory is changed.
PEAK_MEMORY = Figure("Peak memory, MiB")
STOLEN = Figure("Taken by the host, % of the time", compared=False)


@dataclass(frozen=True)
class Target:
    """A bound on Ringway's median: on its ratio to Apache's if the figure is compared."""

    figure: Figure
    side: Literal["at least", "at most"]
    bound: float
    # Otherwise the bound holds for each of the suite's workloads.
    geometric_mean: bool = False
    # With any of these, the bound is on the ratio to Ringway's own median of that figure, in that
    # workload or in that placement.
    relative_to: Figure | None = None
    base_workload: str | None = None
    base_placement: Placement | None = None
    # Otherwise it holds in every placement. A remote broker has its own cores, as a pinned one has.
    only: Placement | None = None
    # Each workload counts with the better of the two I/O modes.
    better_mode: bool = False

    @property
    def is_against_itself(self) -> bool:
        return bool(self.relative_to or self.base_workload or self.base_placement)

    def applies(self, placement: Placement) -> bool:
        return self.only in (None, Placement.PINNED if placement is Placement.REMOTE else placement)


PEAK_MEMORY_TARGET = Target(PEAK_MEMORY, "at most", 0.25)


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
    # Roughly how long one broker takes over one workload, at full size.
    turn_s: float
    nodes: int = 1
    # False where Ringway is judged against itself.
    includes_apache: bool = True
    is_repeated: bool = True
    # More than one where samples are cheap and scatter widely.
    samples_per_round: int = 1
    both_io_modes: bool = False
    cold_placement: Placement = Placement.UNPINNED
    # For every broker that runs this suite, and so for the suites that share it.
    settings: Mapping[str, object] = field(default_factory=dict)
    needs_tls: bool = False
    # It relies on the broker's files, process or settings, or on a cluster of one.
    needs_host: bool = False

    @property
    def can_be_remote(self) -> bool:
        return self.warm_up_cost is not None and self.nodes == 1 and not self.needs_host
