"""Limits how much page cache a running broker may use."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

# For cgroups v1 and v2: a process's line, where the tree is mounted, and the limit's file.
VERSIONS = [
    (r"^\d+:memory:/(.*)$", "/sys/fs/cgroup/memory", "memory.limit_in_bytes"),
    (r"^0::/(.*)$", "/sys/fs/cgroup", "memory.max"),
]


@contextmanager
def memory_limit(pids: Sequence[int], limit_bytes: int) -> Iterator[bool]:
    """Holds the processes in a new cgroup below this one's. Gives whether that was allowed.

    What they had in memory before stays charged to their old cgroup, so each broker gets the same
    room for its cache, whatever the size of its heap.
    """
    with ExitStack() as undo:
        try:
            _confine(pids, limit_bytes, undo)
            is_limited = True
        except OSError:
            undo.close()
            is_limited = False
        yield is_limited


def _confine(pids: Sequence[int], limit_bytes: int, undo: ExitStack) -> None:
    membership = Path("/proc/self/cgroup").read_text()
    for pattern, mount, limit_file in VERSIONS:
        if found := re.search(pattern, membership, re.MULTILINE):
            parent = Path(mount, found[1])
            group = parent / f"ringway-compare-{os.getpid()}"
            group.mkdir()
            undo.callback(group.rmdir)
            # Fails if the parent does not hand the memory controller down.
            with (group / limit_file).open("r+") as limit:
                limit.write(str(limit_bytes))
            for pid in pids:
                (group / "cgroup.procs").write_text(str(pid))
                undo.callback(_move_if_alive, pid, parent)
            return
    raise FileNotFoundError("this process is in no memory cgroup")


def _move_if_alive(pid: int, group: Path) -> None:
    with suppress(ProcessLookupError):
        (group / "cgroup.procs").write_text(str(pid))
