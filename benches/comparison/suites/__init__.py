"""Every suite, in the order of the report."""

from comparison.suites import floods, groups, lifecycle, perf_test

SUITES = [
    perf_test.PRODUCER,
    floods.FLOODS,
    perf_test.CONSUMER,
    groups.COMMITS,
    groups.SETTLE,
    groups.COMPACTION,
    lifecycle.START,
    lifecycle.PARTITIONS,
]
