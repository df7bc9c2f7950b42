"""One kind of broker under measurement, with the load that is aimed at it."""

import json
import math
import os
import re
import shlex
import shutil
import socket
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from cluster import HOST, Cluster, Node, apache_tool, free_port, ringway_binary
from comparison import machine
from comparison.machine import MeasurementError, Placement
from wire import Connection

# Ringway counts as two brokers: in its default I/O mode, and with direct I/O.
APACHE, RINGWAY, DIRECT = "apache", "ringway", "ringway-direct"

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
# Each pool's default size, and what suits each core. The network threads are resized last, because
# they take their connections with them.
APACHE_THREADS = {"num.io.threads": (8, 2), "num.network.threads": (3, 1)}
BROKER_RESOURCE = 4
RESIZE_ATTEMPTS = 20
RESIZE_PAUSE_S = 0.5

DELETION_TIMEOUT_S = 120
QUIET_WINDOW_S = 0.1
QUIET_CPU_SHARE = 0.1
QUIET_TIMEOUT_S = 5
REMOTE_SETTLE_S = 1


class Broker:
    """A cluster that is configured and formatted, but not yet launched."""

    def __init__(
        self,
        kind: str,
        settings: Mapping[str, object],
        placement: Placement,
        nodes: int = 1,
        tls: bool = False,
        binary: Path | None = None,
    ) -> None:
        self.kind, self.placement = kind, placement
        self._binary = str(binary or ringway_binary())
        self.tls_address = f"{HOST}:{free_port()}"
        settings = {
            **(REPLICATED_SETTINGS if nodes > 1 else {}),
            **(_tls_settings(self.tls_address) if tls else {}),
            **settings,
        }
        program = APACHE if kind == APACHE else RINGWAY
        self._cluster = Cluster(program, nodes, settings, placement.broker_cpus)
        self.nodes, self.folder = self._cluster.nodes, self._cluster.folder
        # The node that the load is bootstrapped from.
        self.node = self.nodes[0]
        self.certificate = self.node.folder / "broker.crt"
        try:
            if tls:
                _issue_certificate(self.certificate)
            for node in self.nodes:
                node.format()
        except BaseException:
            self.close()
            raise

    @property
    def address(self) -> str:
        return self.node.address

    @property
    def bootstrap(self) -> str:
        return self._cluster.bootstrap

    def start(self) -> None:
        with self._as_ringway():
            self._cluster.__enter__()

    def launch(self) -> None:
        """Launches the first node, and does not wait for it."""
        with self._as_ringway():
            self.node.launch()

    @contextmanager
    def _as_ringway(self) -> Iterator[None]:
        usual, os.environ["RINGWAY"] = ringway_binary(), self._binary
        try:
            yield
        finally:
            os.environ["RINGWAY"] = usual

    def limit_descriptors(self, limit: int) -> None:
        """For later launches of Ringway. The hard limit too, or it would raise the soft one."""
        wrapper = self.folder / "limited"
        wrapper.write_text(
            f'#!/bin/sh\nulimit -n {limit} && exec {shlex.quote(self._binary)} "$@"\n'
        )
        wrapper.chmod(0o755)
        self._binary = str(wrapper)

    def close(self) -> None:
        self._cluster.close()
        os.sync()

    @property
    def pids(self) -> list[int]:
        return [node.pid for node in self.nodes]

    def pin_apache(self) -> None:
        """Moves a running Apache to its cores. A restart would lose what the JVM has compiled."""
        self.placement = Placement.PINNED
        for node in self.nodes:
            _resize_thread_pools(node)
            machine.run(["taskset", "-a", "-p", "-c", self.placement.broker_cpus, node.pid])

    def cpu_seconds(self) -> float:
        """Of all threads, ended ones and io_uring workers included, finer than /proc's ticks."""
        # Each clock's id is built as clock_getcpuclockid(3) builds it.
        return sum(time.clock_gettime(~pid << 3 | 2) for pid in self.pids)

    def cpu_share(self, window_s: float) -> float:
        before = self.cpu_seconds()
        time.sleep(window_s)
        return (self.cpu_seconds() - before) / window_s

    def forget_peak_memory(self) -> None:
        for pid in self.pids:
            Path(f"/proc/{pid}/clear_refs").write_text("5")

    def peak_memory_mib(self) -> float:
        return sum(node.memory_mib("VmHWM") for node in self.nodes)

    def disk_read_bytes(self) -> int:
        counts = "".join(Path(f"/proc/{pid}/io").read_text() for pid in self.pids)
        return sum(map(int, re.findall(r"^read_bytes: (\d+)", counts, re.MULTILINE)))

    def flood(
        self, *arguments: object, timeout_s: float = machine.COMMAND_TIMEOUT_S
    ) -> dict[str, Any]:
        """Runs a command of the flood client. What it could not measure is NaN."""
        command = [machine.setup.flood, "--bootstrap", self.address, *arguments]
        report: dict[str, Any] = json.loads(
            machine.run(command, self.placement.load_cpus, timeout_s),
            object_hook=lambda fields: {k: math.nan if v is None else v for k, v in fields.items()},
        )
        return report

    def load(
        self, *arguments: object, timeout_s: float = machine.COMMAND_TIMEOUT_S
    ) -> dict[str, Any]:
        """Runs a timed command of the flood client, sized for the machine."""
        size = ["--scale", machine.setup.scale, "--threads", len(machine.setup.load_cores)]
        metered = ["--broker-pid", *self.pids] if self.pids else []
        return self.flood(*arguments, *size, *metered, timeout_s=timeout_s)

    def expect_records(self, topic: str, partitions: int, sent: int) -> None:
        """Reads back a topic in which each partition began with one record."""
        stored = self.flood("count", "--topic", topic, "--partitions", partitions)["records"]
        if stored - partitions != sent:
            raise MeasurementError(f"{sent} records were sent, {stored - partitions} read back")

    def tool(self, name: str, *arguments: object, over_tls: bool = False) -> str:
        """Runs one of Apache's tools."""
        command = self.tool_command(name, *arguments, over_tls=over_tls)
        return machine.run(command, self.placement.load_cpus)

    def tool_command(self, name: str, *arguments: object, over_tls: bool = False) -> list[str]:
        bootstrap = self.tls_address if over_tls else self.bootstrap
        return [apache_tool(name), "--bootstrap-server", bootstrap, *map(str, arguments)]

    def call(self, api: str, version: int, **fields: object) -> Any:
        with closing(Connection(self.address)) as connection:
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


class RemoteBroker(Broker):
    """A cluster that someone else runs. Nothing is known of its processes or files."""

    def __init__(self, kind: str, address: str) -> None:
        self.kind, self.placement, self.nodes = kind, Placement.REMOTE, []
        host, _, port = address.rpartition(":")
        try:
            with socket.create_connection((host.strip("[]"), int(port)), timeout=10) as probe:
                ip = probe.getpeername()[0]
        except OSError as error:
            raise MeasurementError(f"cannot connect to {kind} at {address}: {error}") from None
        self._address = f"[{ip}]:{port}" if ":" in ip else f"{ip}:{port}"
        self.folder = Path(tempfile.mkdtemp(prefix=f"{kind}-remote-"))

    @property
    def address(self) -> str:
        return self._address

    @property
    def bootstrap(self) -> str:
        return self._address

    def start(self) -> None:
        pass

    def close(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def cpu_seconds(self) -> float:
        return math.nan

    def peak_memory_mib(self) -> float:
        return math.nan

    def settle(self) -> None:
        time.sleep(REMOTE_SETTLE_S)


def _tls_settings(address: str) -> dict[str, object]:
    """A second listener for clients, on a cluster of one."""

    def listeners(node: Node) -> str:
        controller = f"CONTROLLER://{HOST}:{node.controller_port}"
        return f"PLAINTEXT://{node.address},{controller},SSL://{address}"

    return {
        "listeners": listeners,
        "listener.security.protocol.map": "PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,SSL:SSL",
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": lambda node: node.folder / "broker.pem",
    }


def _issue_certificate(certificate: Path) -> None:
    """One that signs itself. The key store, which also holds the key, goes beside it."""
    store = certificate.with_suffix(".pem")
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
    request += f" -subj /CN=broker -addext subjectAltName=IP:{HOST}"
    request += " -addext basicConstraints=critical,CA:FALSE"
    machine.run([*request.split(), "-keyout", store, "-out", certificate])
    store.write_text(store.read_text() + certificate.read_text())


def _resizing_steps() -> Iterator[tuple[str, int]]:
    """Apache lets a pool at most halve or double at a time."""
    for key, (threads, per_core) in APACHE_THREADS.items():
        while threads != (wanted := per_core * len(machine.setup.broker_cores)):
            threads = min(max(wanted, threads // 2), threads * 2)
            yield key, threads


def _resize_thread_pools(apache: Node) -> None:
    for key, threads in _resizing_steps():
        with closing(Connection(apache.address)) as connection:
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
