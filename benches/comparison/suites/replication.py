"""Writing to three nodes, with three replicas, min.insync.replicas=2 and acks=all."""

from functools import partial

from comparison.model import BROKER_CPU, THROUGHPUT, Suite, Target
from comparison.suites.floods import flood
from comparison.suites.perf_test import Produce

NODES = 3

PRODUCER = Suite(
    name="replication",
    title="kafka-producer-perf-test on three nodes",
    workloads={"1KiB-replicated": Produce(1024, 300_000)},
    targets=[Target(THROUGHPUT, "at least", 1.5), Target(BROKER_CPU, "at most", 0.4)],
    warm_up_cost=BROKER_CPU,
    turn_s=14,
    nodes=NODES,
)
FLOOD = Suite(
    name="replication",
    title="The twelve-batches flood on three nodes",
    workloads={"twelve-batches-replicated": partial(flood, "twelve-batches")},
    targets=[Target(THROUGHPUT, "at least", 2), Target(BROKER_CPU, "at most", 0.4)],
    warm_up_cost=BROKER_CPU,
    turn_s=4,
    nodes=NODES,
)
