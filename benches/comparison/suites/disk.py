"""Workloads that do not fit in the page cache.

- retention: the twelve-batches flood runs for 15 minutes on a topic with `retention.bytes`, which
  is checked every two seconds. The topic keeps twice what the broker may cache, which a memory
  cgroup limits to a sixth of the machine's memory, or 4 GiB if that is more. Where no cgroup can be
  made, it keeps a quarter more than the machine's memory. Four other producers write 200 records
  a second on a timetable, and their p99 is taken over the first and the last fifth of the run.
  What is left is read back, and with what was deleted must add up to what was acknowledged.
- backlog: 3 GiB of large batches are written, synced and evicted with fadvise. Four readers then
  fetch them once, while 48 producers write 40 MiB/s to another topic on a timetable. Both topics
  are counted. The share that came from the disk shows whether the backlog was cold. A virtual
  machine's host may still have cached it.
"""

import os
import shutil
from pathlib import Path

from comparison import cgroup, machine
from comparison.broker import Broker
from comparison.machine import GIB, MIB, MeasurementError
from comparison.model import (
    BROKER_CPU,
    FULL,
    THROUGHPUT,
    Figure,
    Sample,
    Scale,
    Suite,
    Target,
)
from comparison.suites.floods import figures

# A cgroup of version 1 does not start writeback itself. This leaves room for the dirty pages that
# the machine allows before it does, which are a tenth of its memory.
CACHE_SHARE = 1 / 6
LEAST_CACHE_BYTES = 4 * GIB
# For the active segments, and for those that wait for a saturated disk to sync and remove them.
SPARE_DISK_BYTES = 24 * GIB
BACKLOG_MIB = 3072

FIRST_P99 = Figure("Produce p99 in the first fifth, ms")
LAST_P99 = Figure("Produce p99 in the last fifth, ms")
DURATION = Figure("Written for, s", compared=False)
MAY_CACHE = Figure("The broker may cache, GiB", compared=False)
RETAINED = Figure("The topic keeps, GiB", compared=False)
DELETED = Figure("Deleted by retention, GiB", compared=False)
PRODUCE_P99 = Figure("Producers' p99 meanwhile, ms")
FROM_DISK = Figure("Read from the disk, % of the backlog", compared=False)


def retention(broker: Broker, scale: Scale) -> Sample:
    cache_bytes = max(int(machine.memory_bytes() * CACHE_SHARE), LEAST_CACHE_BYTES)
    with cgroup.memory_limit(broker.pids, cache_bytes) as is_limited:
        if not is_limited:
            cache_bytes = machine.memory_bytes()
        retained_bytes = int(cache_bytes * (2 if is_limited else 1.25) * scale.retained_share)
        if shutil.disk_usage(broker.folder).free < (needed := retained_bytes + SPARE_DISK_BYTES):
            raise MeasurementError(f"this needs {needed / GIB:.0f} GiB free in --data-dir")
        report = broker.load(
            *("retain", "--retained-mib", retained_bytes // MIB, "--seconds", scale.retention_s),
            timeout_s=scale.retention_s + machine.COMMAND_TIMEOUT_S,
        )
    return {
        **figures(report),
        FIRST_P99: report["first"]["p99_ms"],
        LAST_P99: report["last"]["p99_ms"],
        DURATION: report["seconds"],
        MAY_CACHE: cache_bytes / GIB,
        RETAINED: retained_bytes / GIB,
        DELETED: report["deleted_share"] * report["bytes"] / GIB,
    }


def backlog(broker: Broker, scale: Scale) -> Sample:
    partitions = 12 * machine.setup.scale
    with broker.topic(partitions) as topic:
        size = ["--max-mib", int(BACKLOG_MIB * scale.share * machine.setup.scale), "--seconds", 300]
        records = broker.load("fill", "large-batches", "--topic", topic, *size)["records"]
        os.sync()
        for node in broker.nodes:
            for file in node.data.glob(f"{topic}-*/*"):
                evict(file)
        read_before_bytes = broker.disk_read_bytes()
        report = broker.load("drain", "--topic", topic, "--partitions", partitions)
        read_bytes = broker.disk_read_bytes() - read_before_bytes
    if (stored := report["records"] - partitions) != records:
        raise MeasurementError(f"{records} records were sent, {stored} read back")
    return {
        **figures(report),
        PRODUCE_P99: report["acknowledged"]["p99_ms"],
        FROM_DISK: 100 * read_bytes / report["bytes"],
    }


def evict(file: Path) -> None:
    with file.open("rb") as opened:
        os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


RETENTION = Suite(
    name="retention",
    title="Writing while retention deletes",
    workloads={"retention": retention},
    targets=[
        Target(THROUGHPUT, "at least", 1),
        Target(LAST_P99, "at most", 1.5, relative_to=FIRST_P99),
    ],
    warm_up_cost=BROKER_CPU,
    turn_s=FULL.retention_s + 20,
    is_repeated=False,
    settings={"log.retention.check.interval.ms": 2000},
    needs_host=True,
)
BACKLOG = Suite(
    name="backlog",
    title="A cold backlog drained under write load",
    workloads={"backlog": backlog},
    targets=[Target(THROUGHPUT, "at least", 1), Target(PRODUCE_P99, "at most", 1)],
    warm_up_cost=BROKER_CPU,
    turn_s=12,
    needs_host=True,
)
