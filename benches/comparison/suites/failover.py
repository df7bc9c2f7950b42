"""How long writes stall when one of three nodes dies, and whether a busy one is taken for dead."""

import re
import subprocess
import sys
import time
from contextlib import ExitStack
from functools import partial
from typing import Any

from cluster import Node
from comparison import machine
from comparison.broker import Broker
from comparison.machine import MeasurementError
from comparison.model import FULL, Figure, Sample, Scale, Suite, Target
from comparison.suites.floods import flood
from comparison.suites.lifecycle import MANY_PARTITIONS
from comparison.suites.replication import NODES

RECORDS_PER_S = 1000
# The tool leaves these out of its figures, and the kill follows them.
WARM_UP_RECORDS = 2000
KILL_AFTER_RECORDS = 2500
RECORDS = 4500
# The default partitioner would visit a few of 5,000 partitions, and miss the dead node's.
ROUND_ROBIN = "partitioner.class=org.apache.kafka.clients.producer.RoundRobinPartitioner"
PROGRESS = re.compile(r"^(\d+) records sent")
STEADY_SUMMARY = re.compile(r"steady state records sent.* ([\d.,]+) ms max latency")
WATCHED_PARTITIONS = 12
SPIN = "import sys, time\nend = time.time() + float(sys.argv[1])\nwhile time.time() < end: pass"

STALL = Figure("The Java producer's longest wait, ms")
RECOVERY = Figure("Until each partition takes a write from a client that retries at once, ms")
STALL_WITH_ONE = Figure("The same with one partition, ms", compared=False)
SATURATED_FOR = Figure("Saturated for, s", compared=False)
FALSE_FAILOVERS = Figure("Changes of a partition's leader or of the quorum's", compared=False)


def quorum(broker: Broker) -> Any:
    topic = {"topic_name": "__cluster_metadata", "partitions": [{"partition_index": 0}]}
    return broker.call("DescribeQuorum", 0, topics=[topic])["topics"][0]["partitions"][0]


def choose_victim(broker: Broker, leads_quorum: bool) -> Node:
    """Also moves the load's bootstrap to a node that will survive."""
    leader = quorum(broker)["leader_id"]
    victim = next(node for node in broker.nodes if (node.id == leader) == leads_quorum)
    broker.node = next(node for node in broker.nodes if node is not victim)
    return victim


def kill_under_load(broker: Broker, victim: Node, topic: str, partitions: int) -> Sample:
    named = ("--topic", topic, "--partitions", partitions)
    command = broker.tool_command(
        "kafka-producer-perf-test",
        *("--topic", topic, "--num-records", RECORDS, "--warmup-records", WARM_UP_RECORDS),
        *("--throughput", RECORDS_PER_S, "--record-size", 100, "--reporting-interval", 100),
        *("--command-property", "acks=all", ROUND_ROBIN),
    )
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    ) as producer:
        try:
            assert producer.stdout is not None
            sent = 0
            while sent < KILL_AFTER_RECORDS and (line := producer.stdout.readline()):
                sent += int(progress[1]) if (progress := PROGRESS.match(line)) else 0
            killed_at_s = time.time()
            victim.kill()
            recovered_at_s = broker.flood("write-each", *named)["finished_at_s"]
            output = producer.stdout.read()
        finally:
            producer.kill()
    if not (summary := STEADY_SUMMARY.search(output)):
        raise MeasurementError(f"kafka-producer-perf-test printed no summary:\n{output[-1000:]}")
    if (stored := broker.flood("count", *named)["records"]) < RECORDS + 2 * partitions:
        raise MeasurementError(f"{RECORDS + 2 * partitions} records were sent, {stored} read back")
    stall_ms = float(summary[1].replace(",", "."))
    return {STALL: stall_ms, RECOVERY: 1e3 * (recovered_at_s - killed_at_s)}


def one_partition(leads_quorum: bool, broker: Broker, _scale: Scale) -> Sample:
    broker.start()
    victim = choose_victim(broker, leads_quorum)
    replicas = [victim.id, *(node.id for node in broker.nodes if node is not victim)]
    topic = {
        "name": "one",
        "num_partitions": -1,
        "replication_factor": -1,
        "assignments": [{"partition_index": 0, "broker_ids": replicas}],
    }
    created = broker.call("CreateTopics", 7, topics=[topic], timeout_ms=30_000)["topics"][0]
    if created["error_code"] != 0:
        raise MeasurementError(f"CreateTopics failed: {created}")
    broker.flood("write-each", "--topic", "one")
    return kill_under_load(broker, victim, "one", 1)


def many_partitions(broker: Broker, scale: Scale) -> Sample:
    """Each time, the node that dies also leads the quorum."""
    with_one_ms = one_partition(True, broker, scale)[STALL]
    for node in broker.nodes:
        if not node.running:
            node.launch()
    for node in broker.nodes:
        node.wait_ready(brokers=NODES)
    broker.flood("write-each", "--create", "--topic", "many", "--partitions", MANY_PARTITIONS)
    broker.settle()
    sample = kill_under_load(broker, choose_victim(broker, True), "many", MANY_PARTITIONS)
    return {STALL: sample[STALL], STALL_WITH_ONE: with_one_ms, RECOVERY: sample[RECOVERY]}


def saturation(broker: Broker, scale: Scale) -> Sample:
    """Floods the nodes, beside a process that spins for each core."""

    def epochs() -> int:
        topic = broker.call("Metadata", 9, topics=[{"name": "watched"}])["topics"][0]
        leaders = sum(partition["leader_epoch"] for partition in topic["partitions"])
        return int(leaders + quorum(broker)["leader_epoch"])

    broker.start()
    broker.flood("write-each", "--create", "--topic", "watched", "--partitions", WATCHED_PARTITIONS)
    epochs_before, started_s = epochs(), time.monotonic()
    with ExitStack() as spinners:
        for _ in machine.cores():
            spin = [sys.executable, "-c", SPIN, str(scale.saturation_s)]
            spinners.callback(spinners.enter_context(subprocess.Popen(spin)).kill)
        while time.monotonic() - started_s < scale.saturation_s:
            flood("twelve-batches", broker, scale)
    return {SATURATED_FOR: time.monotonic() - started_s, FALSE_FAILOVERS: epochs() - epochs_before}


ONE_PARTITION = Suite(
    name="failover",
    title="Write stall after kill -9",
    workloads={
        "leader": partial(one_partition, False),
        "leader-of-quorum-too": partial(one_partition, True),
    },
    targets=[Target(STALL, "at most", 0.125)],
    warm_up_cost=None,
    turn_s=25,
    nodes=NODES,
)
MANY = Suite(
    name="failover",
    title=f"Write stall after kill -9, with {MANY_PARTITIONS:,} partitions",
    workloads={"many-leaders": many_partitions},
    targets=[Target(STALL, "at most", 2, relative_to=STALL_WITH_ONE)],
    warm_up_cost=None,
    turn_s=20,
    nodes=NODES,
    includes_apache=False,
    # The producer's wait is mostly a whole number of its own pauses between retries.
    samples_per_round=3,
)
SATURATION = Suite(
    name="saturation",
    title="False failovers with every core saturated",
    workloads={"saturation": saturation},
    targets=[Target(FALSE_FAILOVERS, "at most", 0)],
    warm_up_cost=None,
    turn_s=FULL.saturation_s,
    nodes=NODES,
    includes_apache=False,
    is_repeated=False,
)
