"""One kind of broker under measurement, with the load that is aimed at it."""

import json
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any

from cluster import Cluster, Node, apache_tool
from comparison import machine
from comparison.machine import MeasurementError, Placement
from wire import Connection

APACHE, RINGWAY = "apache", "ringway"
FLOOD = machine.RELEASE / "ringway-flood"

# For both brokers, except where a suite measures them on default settings.
TUNED_SETTINGS: dict[str, object] = {
    "socket.send.buffer.bytes": -1,
    "socket.receive.buffer.bytes": -1,
    # A deleted topic's files go at once, and not during some later measurement.
    "log.initial.task.delay.ms": 100,
    "log.segment.delete.delay.ms": 100,
    # The time to compact is then the cleaner's work, and not its 15 s of sleep.
    "log.cleaner.backoff.ms": 50,
    # Apache otherwise sleeps 20 ms when a transaction begins before the last one's markers are in.
    "add.partitions.to.txn.retry.backoff.ms": 1,
}
REPLICATED_SETTINGS: dict[str, object] = {"default.replication.factor": 3, "min.insync.replicas": 2}
# From Apache's defaults, 3 and 8, to what suits one core. It lets a pool shrink by half at most.
# The network threads go last, because they take their connections with them.
APACHE_THREADS_FOR_ONE_CORE = [
    ("num.io.threads", 4),
    ("num.io.threads", 2),
    ("num.network.threads", 1),
]
BROKER_RESOURCE = 4
RESIZE_ATTEMPTS = 20
RESIZE_PAUSE_S = 0.5

DELETION_TIMEOUT_S = 120
QUIET_WINDOW_S = 0.1
QUIET_CPU_SHARE = 0.1
QUIET_TIMEOUT_S = 5


class Broker:
    """A cluster that is configured and formatted, but not yet launched."""

    def __init__(
        self, kind: str, settings: Mapping[str, object], placement: Placement, nodes: int
    ) -> None:
        self.kind, self.placement = kind, placement
        settings = {**(REPLICATED_SETTINGS if nodes > 1 else {}), **settings}
        self._cluster = Cluster(kind, nodes, settings, placement.cpu(0))
        self.nodes = self._cluster.nodes
        # The node that the load is bootstrapped from.
        self.node = self.nodes[0]
        for node in self.nodes:
            node.format()

    def start(self) -> None:
        self._cluster.__enter__()

    def close(self) -> None:
        self._cluster.close()
        os.sync()

    @property
    def pids(self) -> list[int]:
        return [node.pid for node in self.nodes]

    def pin_apache(self) -> None:
        """Moves a running Apache to one core. A restart would lose what the JVM has compiled."""
        self.placement = Placement.PINNED
        for node in self.nodes:
            _shrink_thread_pools(node)
            machine.run(["taskset", "-a", "-p", "-c", self.placement.cpu(0), node.pid])

    def cpu_seconds(self) -> float:
        """Of all threads, ended ones and io_uring workers included, finer than /proc's ticks."""
        # Each clock's id is built as clock_getcpuclockid(3) builds it.
        return sum(time.clock_gettime(~pid << 3 | 2) for pid in self.pids)

    def cpu_share(self, window_s: float) -> float:
        before = self.cpu_seconds()
        time.sleep(window_s)
        return (self.cpu_seconds() - before) / window_s

    def flood(self, *arguments: object) -> dict[str, float]:
        """Runs a command of the flood client."""
        command = [FLOOD, "--bootstrap", self.node.address, *arguments]
        report: dict[str, float] = json.loads(machine.run(command, self.placement.cpu(1)))
        return report

    def tool(self, name: str, *arguments: object) -> str:
        """Runs one of Apache's tools."""
        return machine.run(self.tool_command(name, *arguments), self.placement.cpu(1))

    def tool_command(self, name: str, *arguments: object) -> list[str]:
        bootstrap = self._cluster.bootstrap
        return [apache_tool(name), "--bootstrap-server", bootstrap, *map(str, arguments)]

    def call(self, api: str, version: int, **fields: object) -> Any:
        with closing(Connection(self.node.address)) as connection:
            return connection.call(api, version, **fields)

    @contextmanager
    def topic(self, partitions: int) -> Iterator[str]:
        """A topic in which each partition holds one record, deleted afterwards."""
        name = f"flood-{time.time_ns():x}"
        self.flood("write-each", "--create", "--topic", name, "--partitions", partitions)
        try:
            yield name
        finally:
            self.flood("delete", "--topic", name)

    def check_running(self) -> None:
        for node in self.nodes:
            if not node.running:
                tail = node.log.read_text(errors="replace")[-2000:]
                raise MeasurementError(f"{self.kind} has stopped:\n{tail}")

    def settle(self) -> None:
        """Waits out deletions, dirty pages and background work, so the next figure is its own."""
        self.check_running()
        deadline = time.monotonic() + DELETION_TIMEOUT_S
        while any(any(n.data.glob("flood-*")) or any(n.data.glob("*-delete")) for n in self.nodes):
            if time.monotonic() > deadline:
                raise MeasurementError(f"{self.kind} has not removed a deleted topic's files")
            time.sleep(0.02)
        os.sync()
        deadline = time.monotonic() + QUIET_TIMEOUT_S
        while self.cpu_share(QUIET_WINDOW_S) > QUIET_CPU_SHARE and time.monotonic() < deadline:
            pass


def _shrink_thread_pools(apache: Node) -> None:
    with closing(Connection(apache.address)) as connection:
        for key, threads in APACHE_THREADS_FOR_ONE_CORE:
            resource = {
                "resource_type": BROKER_RESOURCE,
                "resource_name": str(apache.id),
                "configs": [{"name": key, "value": str(threads)}],
            }
            # Apache answers before it has applied a step, and refuses the next until it has.
            for _ in range(RESIZE_ATTEMPTS):
                reply = connection.call("IncrementalAlterConfigs", 1, resources=[resource])
                time.sleep(RESIZE_PAUSE_S)
                if reply["responses"][0]["error_code"] == 0:
                    break
            else:
                raise MeasurementError(f"Apache refused {key}={threads}: {reply}")
