"""What scripts/compare and scripts/measure-profiles both do before they measure."""

import argparse
import os
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from comparison import machine


def executable(text: str) -> Path:
    if not (Path(text).is_file() and os.access(text, os.X_OK)):
        raise argparse.ArgumentTypeError(f"{text} is not an executable file")
    return Path(text).resolve()


def positive(text: str) -> float:
    if not 0 < float(text) < float("inf"):
        raise argparse.ArgumentTypeError(f"{text} is not above 0")
    return float(text)


def count(text: str) -> int:
    positive(text)
    return int(text)


def add_options(parser: argparse.ArgumentParser) -> None:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    add = parser.add_argument
    add("--rounds", type=count, default=3, metavar="N", help="measurements of each figure (3)")
    add("--binary", type=executable, metavar="PATH", help="this Ringway, instead of building one")
    add(
        "--data-dir",
        type=Path,
        default=cache / "ringway" / "compare",
        metavar="DIR",
        help="a folder on the disk to measure; what is written there is deleted (%(default)s)",
    )


def prepare(options: argparse.Namespace, to_build: Sequence[str]) -> list[str]:
    """Builds the binaries named and sets the environment. Returns the conditions, as sentences."""
    # Unwinding is what stops the brokers and deletes their data.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if to_build:
        build = ["cargo", "build", "--release", *(f"--bin={name}" for name in to_build)]
        subprocess.run(build, cwd=machine.ROOT, check=True)
    os.environ["RINGWAY"] = str(options.binary or machine.RELEASE / "ringway")
    # Apache's tools print their figures in the locale's form.
    os.environ["LC_ALL"] = "C"
    machine.use_newest_jdk()
    options.data_dir.mkdir(parents=True, exist_ok=True)
    tempfile.tempdir = str(options.data_dir.resolve())
    return [
        f"{machine.describe(options.data_dir)}, {machine.describe_jdk()}.",
        f"Medians of {options.rounds} rounds, with the lowest and highest in brackets."
        if options.rounds > 1
        else "One round, so the figures are rough.",
    ]
