"""Every suite, in the order of the report."""

from comparison.suites import floods, lifecycle, perf_test

SUITES = [perf_test.PRODUCER, floods.FLOODS, lifecycle.START, lifecycle.PARTITIONS]
