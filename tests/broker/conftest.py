"""What holds for Ringway alone: its start, its stop, its limits, and Apache's faults avoided."""

import resource
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from harness import Broker
from three_nodes import borrowed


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
