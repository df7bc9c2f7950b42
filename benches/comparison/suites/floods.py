"""The floods, which find the broker's own ceiling. benches/flood holds their shapes.

Ringway runs them in both I/O modes, taking turns with Apache. Unpinned, it has a shard on each of
the load's cores too, so on two cores that placement sets two shards against Apache on two.
"""

from collections.abc import Mapping
from functools import partial

from comparison import machine
from comparison.broker import Broker
from comparison.machine import Placement
from comparison.model import BROKER_CPU, CLIENT_CPU, THROUGHPUT, Sample, Scale, Suite, Target

PINNED, UNPINNED = Placement.PINNED, Placement.UNPINNED
NAMES = [
    "one-batch",
    "twelve-batches",
    "large-batches",
    "small-records",
    "unbatched",
    "many-partitions",
    "fetch",
]


def limits(broker: Broker, scale: Scale) -> list[object]:
    max_mib = scale.flood_max_mib * machine.setup.scale // max(len(broker.nodes), 1)
    return ["--seconds", scale.flood_s, "--max-mib", max_mib]


def client_percent(cpu_share: float) -> float:
    return 100 * cpu_share / len(machine.setup.load_cores)


def figures(report: Mapping[str, float]) -> Sample:
    return {
        THROUGHPUT: report["mib_per_s"],
        BROKER_CPU: report["broker_cpu_s_per_gib"],
        CLIENT_CPU: client_percent(report["client_cpu_share"]),
    }


def flood(name: str, broker: Broker, scale: Scale) -> Sample:
    return figures(broker.load("run", name, *limits(broker, scale)))


FLOODS = Suite(
    name="floods",
    title="Floods",
    workloads={name: partial(flood, name) for name in NAMES},
    targets=[
        Target(THROUGHPUT, "at least", 3, geometric_mean=True, only=PINNED),
        Target(THROUGHPUT, "at least", 1.3, only=PINNED),
        Target(THROUGHPUT, "at least", 4, geometric_mean=True, only=PINNED, better_mode=True),
        Target(THROUGHPUT, "at least", 2, only=PINNED, better_mode=True),
        Target(THROUGHPUT, "at least", 2.5, geometric_mean=True, only=UNPINNED),
        Target(
            BROKER_CPU, "at most", 1.3, geometric_mean=True, only=UNPINNED, base_placement=PINNED
        ),
    ],
    warm_up_cost=BROKER_CPU,
    turn_s=3.7,
    both_io_modes=True,
)
