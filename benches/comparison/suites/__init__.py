"""Every suite, in the order of the report."""

from comparison.suites import (
    disk,
    failover,
    floods,
    groups,
    lifecycle,
    perf_test,
    replication,
    security,
    tail,
    transactions,
    width,
)

SUITES = [
    perf_test.PRODUCER,
    floods.FLOODS,
    security.TLS,
    tail.LATENCY,
    tail.KEYED,
    tail.FIVE_GROUPS,
    disk.BACKLOG,
    disk.RETENTION,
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
    width.SESSION,
    width.WIDE,
    failover.ONE_PARTITION,
    failover.MANY,
    failover.SATURATION,
]
PAIRINGS = [security.ACLS]
