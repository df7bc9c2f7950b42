"""What holds for Ringway alone: its start, its stop, its limits, and Apache's faults avoided."""

import os
import resource
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from harness import Broker
from power_cuts import open_bench
from recording_mount import RecordingMount
from three_nodes import borrowed
from volatile_disk import Disk, SyncAll


@pytest.fixture(scope="session", autouse=True)
def many_descriptors():
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


@pytest.fixture(scope="session")
def remove_later():
    """Removing thousands of synced files takes seconds, in which the next tests can run."""
    removals = []
    with ThreadPoolExecutor(2) as pool:
        yield lambda folder: removals.append(pool.submit(shutil.rmtree, folder))
    for removal in removals:
        removal.result()


@pytest.fixture
def prepare(remove_later):
    """Makes brokers that are not yet started, and removes them afterwards."""
    made = []

    def make(*arguments, **options):
        folder = Path(tempfile.mkdtemp(prefix="ringway-test-")).resolve()
        made.append(Broker(folder, *arguments, **options))
        return made[-1]

    yield make
    for broker in made:
        broker.kill()
        broker.hang_up()
        if broker.log.exists():
            print(broker.output()[-4000:])
        remove_later(broker.folder)


@pytest.fixture
def start(prepare):
    def started(*arguments, **options):
        broker = prepare(*arguments, **options)
        broker.start()
        return broker

    return started


@pytest.fixture
def trio(three_nodes):
    """The module's own `three_nodes`, lent to one test."""
    with borrowed(three_nodes) as lent:
        yield lent


@pytest.fixture(scope="module")
def bench():
    """Where nodes run on a mount that records, and can hold up, what they do to it."""
    if os.geteuid() != 0:
        pytest.skip("only root can mount a filesystem")
    if not (Path("/dev/fuse").exists() and Path("/dev/loop-control").exists()):
        pytest.skip("this machine lacks FUSE or loop devices")
    with open_bench() as opened:
        trace, probe = [], opened.folder / "probe"
        probe.mkdir()
        with RecordingMount(Disk(), trace).at(probe, opened.block_device):
            subprocess.run(["sync", "--file-system", probe], check=True)
        if trace != [SyncAll()]:
            pytest.skip("this kernel does not pass syncfs on to FUSE")
        yield opened
