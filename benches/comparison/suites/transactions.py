"""Transactions: many small ones, and Apache's own tool committing ten times a second."""

from comparison.broker import Broker
from comparison.model import (
    BROKER_CPU,
    CLIENT_CPU,
    THROUGHPUT,
    Figure,
    Sample,
    Scale,
    Suite,
    Target,
)
from comparison.suites.floods import client_percent
from comparison.suites.perf_test import Produce

RATE = Figure("Transactions/s", more_is_better=True)
COMMIT_P99 = Figure("Commit p99, ms")
TRANSACTION_CPU = Figure("Broker CPU µs per transaction")


def small(broker: Broker, scale: Scale) -> Sample:
    report = broker.load("transactions", "--seconds", scale.flood_s)
    return {
        RATE: report["requests_per_s"],
        COMMIT_P99: report["commit_p99_ms"],
        TRANSACTION_CPU: 1e6 * report["broker_cpu_share"] / report["requests_per_s"],
        CLIENT_CPU: client_percent(report["client_cpu_share"]),
    }


SMALL = Suite(
    name="transactions",
    title="Small transactions",
    workloads={"small-transactions": small},
    targets=[Target(RATE, "at least", 2), Target(COMMIT_P99, "at most", 0.5)],
    warm_up_cost=TRANSACTION_CPU,
    turn_s=3,
    needs_host=True,
)
PRODUCER = Suite(
    name="transactions",
    title="kafka-producer-perf-test --transaction-duration-ms 100",
    workloads={
        "1KiB-transactional": Produce(1024, 800_000, options=("--transaction-duration-ms", "100"))
    },
    targets=[Target(THROUGHPUT, "at least", 1), Target(BROKER_CPU, "at most", 0.5)],
    warm_up_cost=BROKER_CPU,
    turn_s=12,
)
