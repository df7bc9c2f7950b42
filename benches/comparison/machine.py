"""The machine under the comparison: its cores, its JDKs, its memory and its programs."""

import mmap
import os
import platform
import re
import shutil
import subprocess
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
RELEASE = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "release"
MIB = 1 << 20
GIB = 1 << 30
COMMAND_TIMEOUT_S = 600
LEAST_FREE_DISK_BYTES = 4 * GIB
DISK_CHECK_INTERVAL_S = 0.5
# The flood client's limit.
MAX_SCALE = 32


class MeasurementError(Exception):
    """A figure could not be measured, or cannot be trusted."""


def cores() -> list[int]:
    return sorted(os.sched_getaffinity(0))


def ticks() -> tuple[int, int]:
    """The time for which a virtual machine's host kept its cores waiting, and all their time."""
    counts = [int(word) for word in Path("/proc/stat").read_text().split()[1:9]]
    return counts[-1], sum(counts)


def memory_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE


@dataclass(frozen=True)
class Setup:
    """How the machine is divided, and what makes the load."""

    broker_cores: Sequence[int]
    load_cores: Sequence[int]
    # Multiplies the floods' partitions, connections and sizes.
    scale: int
    flood: Path

    def describe(self) -> str:
        broker = f"the broker has cores {_listed(self.broker_cores)} and "
        start = f"Pinned, {broker}the" if self.broker_cores else "The"
        return f"{start} load has {_listed(self.load_cores)}. Its scale is {self.scale}."


# The command line replaces this, before anything is measured.
setup = Setup(cores()[:1], cores()[1:2], 1, RELEASE / "ringway-flood")


class Placement(StrEnum):
    """Pinned, the broker and the load each keep to their own cores. Unpinned, they share them."""

    UNPINNED = "unpinned"
    PINNED = "pinned"
    REMOTE = "remote"

    @property
    def broker_cpus(self) -> str:
        return self._cpus(setup.broker_cores)

    @property
    def load_cpus(self) -> str:
        return self._cpus(setup.load_cores)

    def _cpus(self, own: Sequence[int]) -> str:
        shared = [*setup.broker_cores, *setup.load_cores]
        return _listed(shared if self is Placement.UNPINNED else own)


def _listed(cpus: Sequence[int]) -> str:
    return ",".join(map(str, cpus))


def run(
    command: Sequence[object], cpus: str | None = None, timeout_s: float = COMMAND_TIMEOUT_S
) -> str:
    """What a command that must succeed prints. It is stopped before it can fill the disk."""
    words = [str(word) for word in command]
    pin = ["taskset", "-c", cpus] if cpus else []
    name, deadline, pipe = Path(words[0]).name, time.monotonic() + timeout_s, subprocess.PIPE
    with subprocess.Popen(pin + words, stdout=pipe, stderr=pipe, text=True) as process:
        try:
            while True:
                try:
                    output, errors = process.communicate(timeout=DISK_CHECK_INTERVAL_S)
                    break
                except subprocess.TimeoutExpired:
                    if time.monotonic() > deadline:
                        raise MeasurementError(f"{name} ran for over {timeout_s:g} s") from None
                    if shutil.disk_usage(tempfile.gettempdir()).free < LEAST_FREE_DISK_BYTES:
                        raise MeasurementError(f"{name} was stopped: the disk is full") from None
        finally:
            process.kill()
    if process.returncode != 0:
        raise MeasurementError(f"{name} failed: {(output + errors).strip()[-1000:]}")
    return output


def use_newest_jdk() -> None:
    """Points JAVA_HOME at the newest JDK, which is the one on which Apache runs best."""

    def version(release: Path) -> list[int]:
        found = re.search(r'^JAVA_VERSION="([\d.]+)', release.read_text(), re.MULTILINE)
        return [int(part) for part in found[1].split(".")] if found else []

    releases = list(Path("/usr/lib/jvm").glob("*/release"))
    if home := os.environ.get("JAVA_HOME"):
        releases += Path(home).glob("release")
    if releases:
        os.environ["JAVA_HOME"] = str(max(releases, key=version).parent)


def describe(data_folder: Path) -> str:
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    filesystem = run(["df", "--output=fstype", data_folder]).split()[-1]
    return (
        f"{len(cores())} cores of {model[1] if model else platform.machine()}, "
        f"{memory_bytes() / GIB:.0f} GiB, Linux {platform.release()}, {filesystem}"
    )


def describe_jdk() -> str:
    home = os.environ.get("JAVA_HOME")
    return " ".join(run([f"{home}/bin/java" if home else "java", "--version"]).split()[:2])
