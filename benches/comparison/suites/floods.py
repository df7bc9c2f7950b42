"""The floods, which find the broker's own ceiling. benches/flood holds their shapes."""

from functools import partial

from comparison.broker import Broker
from comparison.model import BROKER_CPU, CLIENT_CPU, THROUGHPUT, Sample, Scale, Suite, Target

NAMES = [
    "one-batch",
    "twelve-batches",
    "large-batches",
    "small-records",
    "unbatched",
    "many-partitions",
    "fetch",
]


def flood(name: str, broker: Broker, scale: Scale) -> Sample:
    limits = ["--seconds", scale.flood_s, "--max-mib", scale.flood_max_mib // len(broker.nodes)]
    report = broker.flood("run", name, *limits, "--broker-pid", *broker.pids)
    return {
        THROUGHPUT: report["mib_per_s"],
        BROKER_CPU: report["broker_cpu_s_per_gib"],
        CLIENT_CPU: 100 * report["client_cpu_share"],
    }


FLOODS = Suite(
    name="floods",
    title="Floods",
    workloads={name: partial(flood, name) for name in NAMES},
    targets=[
        Target(THROUGHPUT, "at least", 2, geometric_mean=True),
        Target(THROUGHPUT, "at least", 1.1),
    ],
    warm_up_cost=BROKER_CPU,
)
