"""Keeps a virtual machine's host out of the cost of writing to the page cache.

A guest may hand free memory back to its host within seconds. The next use of each page then faults
in the host, which can make a write five times as dear. Which broker pays would depend on how much
the measurement before it had just freed. So the comparison holds memory that it has used, and
frees it just as fast as the page cache grows. On a real machine this changes nothing.
"""

import mmap
import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from comparison import machine
from comparison.machine import MIB

STEP_BYTES = 32 * MIB
AHEAD_BYTES = 64 * MIB
POLL_S = 0.01


class Reserve:
    def __init__(self, size_bytes: int) -> None:
        spare_bytes = _meminfo_bytes("MemAvailable") // 4
        self._steps = max(1, min(size_bytes, spare_bytes) // STEP_BYTES)
        self._memory = mmap.mmap(-1, self._steps * STEP_BYTES, flags=mmap.MAP_PRIVATE)
        if Path("/sys/kernel/mm/transparent_hugepage").exists():
            self._memory.madvise(mmap.MADV_HUGEPAGE)
        self._freed_steps = self._steps

    @contextmanager
    def feeding_the_page_cache(self) -> Iterator[None]:
        freed_bytes = self._freed_steps * STEP_BYTES
        self._memory[: freed_bytes : mmap.PAGESIZE] = bytes(freed_bytes // mmap.PAGESIZE)
        self._freed_steps = 0
        stop = threading.Event()
        feeder = threading.Thread(target=self._feed, args=[stop])
        feeder.start()
        try:
            yield
        finally:
            stop.set()
            feeder.join()

    def _feed(self, stop: threading.Event) -> None:
        # This thread only: it belongs with the load.
        os.sched_setaffinity(0, machine.setup.load_cores)
        cached_before_bytes = _meminfo_bytes("Cached")
        while not stop.is_set():
            wanted_bytes = _meminfo_bytes("Cached") - cached_before_bytes + AHEAD_BYTES
            while self._freed_steps < min(wanted_bytes // STEP_BYTES, self._steps):
                self._memory.madvise(mmap.MADV_DONTNEED, self._freed_steps * STEP_BYTES, STEP_BYTES)
                self._freed_steps += 1
            stop.wait(POLL_S)


def _meminfo_bytes(field: str) -> int:
    found = re.search(rf"^{field}: +(\d+) kB", Path("/proc/meminfo").read_text(), re.MULTILINE)
    assert found is not None
    return int(found[1]) * 1024
