"""Every suite, in the order of the report."""

from comparison.suites import (
    failover,
    floods,
    groups,
    lifecycle,
    perf_test,
    replication,
    transactions,
)

SUITES = [
    perf_test.PRODUCER,
    floods.FLOODS,
    perf_test.CONSUMER,
    groups.COMMITS,
    groups.SETTLE,
    groups.COMPACTION,
    transactions.SMALL,
    transactions.PRODUCER,
    replication.PRODUCER,
    replication.FLOOD,
    lifecycle.START,
    lifecycle.PARTITIONS,
    failover.ONE_PARTITION,
    failover.MANY,
    failover.SATURATION,
]
