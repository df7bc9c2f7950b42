"""Starting, idling and recovering. Formatting Apache's storage is not counted against it."""

import json
import subprocess
import time

from comparison import machine
from comparison.broker import Broker
from comparison.machine import MeasurementError
from comparison.model import Figure, Sample, Scale, Suite, Target

MANY_PARTITIONS = 5000
CLIENT_HEAD_START_S = 0.02
BEFORE_IDLING_S = 1

FIRST_WRITE = Figure("Launch to first acknowledged write, s")
IDLE_MEMORY = Figure("Idle memory, MiB")
IDLE_CPU = Figure("Idle CPU, % of a core", compared=False)
CREATE = Figure("Create until each has acknowledged a write, s")
RESTART = Figure("Launch after kill -9 until each has acknowledged a write, s")


def launch_until_written(broker: Broker, *arguments: str) -> tuple[float, int]:
    """Launches the broker under a client that is already retrying.

    Returns the seconds until every partition acknowledged a write, and the lowest offset given.
    """
    command = [str(machine.setup.flood), "--bootstrap", broker.address, "write-each", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as client:
        try:
            time.sleep(CLIENT_HEAD_START_S)
            launched_at_s = time.time()
            broker.launch()
            while client.poll() is None:
                broker.check_running()
                time.sleep(0.1)
        finally:
            client.kill()
        output = client.communicate()[0].decode()
    if client.returncode != 0:
        raise MeasurementError(output)
    report = json.loads(output)
    return report["finished_at_s"] - launched_at_s, report["lowest_offset"]


def start(broker: Broker, scale: Scale) -> Sample:
    first_write_s, _ = launch_until_written(broker, "--create", "--topic", "first")
    time.sleep(BEFORE_IDLING_S)
    idle_share = broker.cpu_share(scale.idle_s)
    return {
        FIRST_WRITE: first_write_s,
        IDLE_MEMORY: broker.node.memory_mib(),
        IDLE_CPU: 100 * idle_share,
    }


def partitions(broker: Broker, _scale: Scale) -> Sample:
    topic = ("--topic", "many", "--partitions", str(MANY_PARTITIONS))
    launch_until_written(broker, "--create", "--topic", "first")
    broker.settle()
    created = broker.flood("write-each", "--create", *topic)
    broker.node.kill()
    restart_s, lowest_offset = launch_until_written(broker, *topic)
    if lowest_offset < 1:
        raise MeasurementError("a partition lost its acknowledged record to kill -9")
    return {CREATE: created["finished_at_s"] - created["started_at_s"], RESTART: restart_s}


START = Suite(
    name="start",
    title="Start and idle",
    workloads={"start": start},
    targets=[
        Target(FIRST_WRITE, "at most", 0.05),
        Target(IDLE_MEMORY, "at most", 0.1),
        Target(IDLE_CPU, "at most", 1),
    ],
    warm_up_cost=None,
    turn_s=8,
)
PARTITIONS = Suite(
    name="partitions",
    title=f"{MANY_PARTITIONS:,} partitions",
    workloads={"partitions": partitions},
    targets=[Target(CREATE, "at most", 0.1), Target(RESTART, "at most", 0.1)],
    warm_up_cost=None,
    turn_s=30,
)
