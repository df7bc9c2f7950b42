"""The machine under the comparison: its cores, its JDKs, its memory and its programs."""

import mmap
import os
import platform
import re
import subprocess
from collections.abc import Sequence
from enum import StrEnum
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
RELEASE = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "release"
MIB = 1 << 20
GIB = 1 << 30
COMMAND_TIMEOUT_S = 600


class MeasurementError(Exception):
    """A figure could not be measured, or cannot be trusted."""


class Placement(StrEnum):
    """Pinned gives the broker the first core and the load the second."""

    UNPINNED = "unpinned"
    PINNED = "pinned"

    def cpu(self, rank: int) -> str | None:
        return str(cores()[rank]) if self is Placement.PINNED else None


def cores() -> list[int]:
    return sorted(os.sched_getaffinity(0))


def run(command: Sequence[object], cpu: str | None = None) -> str:
    """What a command that must succeed prints."""
    words = [str(word) for word in command]
    pin = ["taskset", "-c", cpu] if cpu else []
    name = Path(words[0]).name
    try:
        done = subprocess.run(
            pin + words, capture_output=True, text=True, timeout=COMMAND_TIMEOUT_S
        )
    except subprocess.TimeoutExpired:
        raise MeasurementError(f"{name} ran for over {COMMAND_TIMEOUT_S} s") from None
    if done.returncode != 0:
        raise MeasurementError(f"{name} failed: {(done.stdout + done.stderr).strip()[-1000:]}")
    return done.stdout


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
    memory_gib = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE / GIB
    filesystem = run(["df", "--output=fstype", data_folder]).split()[-1]
    return (
        f"{len(cores())} cores of {model[1] if model else platform.machine()}, "
        f"{memory_gib:.0f} GiB, Linux {platform.release()}, {filesystem}, loopback"
    )


def describe_jdk() -> str:
    home = os.environ.get("JAVA_HOME")
    return " ".join(run([f"{home}/bin/java" if home else "java", "--version"]).split()[:2])
