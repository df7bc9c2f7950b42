"""Measures each profile on the workload that it is named for, and prints Markdown tables.

Each workload runs with Apache's Java tools on a fresh cluster, three ways: on the defaults, with
the profile's client settings alone, and with the whole profile. So a table shows which half earns
what. It wants a quiet machine. Progress goes to standard error.
"""

import argparse
import os
import re
import shutil
import sys
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from cluster import Cluster, Node, apache_tool
from comparison import machine, markdown, setup, tools
from comparison.machine import MeasurementError
from wire import Connection

PROFILES = machine.ROOT / "config" / "profiles"
TOPIC = "measured"
PARTITIONS = 12
VALUE_BYTES = 1024
PACED_PER_S = 1000
LATEST = -1
LEADERS_TIMEOUT_S = 60
PRODUCER_SUMMARY = re.compile(
    r"([\d.]+) records/sec .* ([\d.]+) ms avg latency, .* (\d+) ms 99th, \d+ ms 99\.9th"
)
# For each column: whether the clients, and whether the brokers, have the profile's settings.
COLUMNS = {
    "Defaults": (False, False),
    "Client settings alone": (True, False),
    "Profile": (True, True),
}

Figures = dict[str, float]


@dataclass(frozen=True)
class Produced:
    mib_per_s: float
    mean_ms: float
    p99_ms: float


@dataclass(frozen=True)
class Run:
    """A cluster that is up and has the topic, and the clients that go with it."""

    cluster: Cluster
    client_profile: str | None
    scale: float

    def records(self, full_count: int) -> int:
        return max(1, int(full_count * self.scale))

    def tool(self, role: str, *arguments: object) -> str:
        command = [apache_tool(f"kafka-{role}-perf-test"), "--topic", TOPIC, *arguments]
        command += ["--bootstrap-server", self.cluster.bootstrap]
        if self.client_profile:
            command += ["--command-config", PROFILES / f"{self.client_profile}.{role}.properties"]
        return machine.run(command)

    def produce(self, records: int, per_s: int = -1, warm_up: int = 0) -> Produced:
        payloads = tools.write_payloads(self.cluster.folder, VALUE_BYTES)
        output = self.tool(
            "producer",
            *("--num-records", records + warm_up, "--warmup-records", warm_up),
            *("--throughput", per_s, "--payload-file", payloads),
        )
        stored = count_records(self.cluster.nodes)
        if stored != records + warm_up or not (found := PRODUCER_SUMMARY.findall(output)):
            raise MeasurementError(f"{stored} of {records + warm_up} were stored:\n{output}")
        # The last summary leaves out the warm-up.
        per_second, mean_ms, p99_ms = map(float, found[-1])
        return Produced(per_second * VALUE_BYTES / machine.MIB, mean_ms, p99_ms)

    def cpu_seconds(self) -> float:
        return sum(node.cpu_seconds() for node in self.cluster.nodes)


def bulk(run: Run) -> Figures:
    records = run.records(1_000_000)
    produced = run.produce(records)
    os.sync()
    summary = tools.consumer_summary(run.tool("consumer", "--num-records", records), records)
    return {
        "Produce, MiB/s": produced.mib_per_s,
        "Consume, MiB/s": float(summary["fetch.MB.sec"]),
        "Broker CPU for both, s/GiB": run.cpu_seconds() / (records * VALUE_BYTES / machine.GIB),
    }


def paced(run: Run) -> Figures:
    produced = run.produce(run.records(10_000), PACED_PER_S, warm_up=run.records(5000))
    return {"Send to acknowledgement, mean ms": produced.mean_ms, "p99 ms": produced.p99_ms}


def lose_a_node(run: Run) -> Figures:
    records = run.records(200_000)
    produced = run.produce(records)
    lost, *survivors = run.cluster.nodes
    lost.kill()
    shutil.rmtree(lost.data)
    return {
        "Acknowledged records lost": records - count_records(survivors),
        "Produce, MiB/s": produced.mib_per_s,
    }


def synced(run: Run) -> Figures:
    return {"Produce, MiB/s": run.produce(run.records(200_000)).mib_per_s}


@dataclass(frozen=True)
class Workload:
    profile: str
    title: str
    measure: Callable[[Run], Figures]
    nodes: int = 1


WORKLOADS = [
    Workload("high-throughput", "One producer, then one consumer, as fast as they go", bulk),
    Workload("low-latency", f"One producer at {PACED_PER_S} records/s", paced),
    Workload("high-durability", "One of three nodes is lost with its disk", lose_a_node, nodes=3),
    Workload("high-durability", "What syncing costs on one node", synced),
]


def call(node: Node, api: str, version: int, **fields: object) -> Any:
    with closing(Connection(node.address)) as connection:
        return connection.call(api, version, **fields)


def count_records(nodes: list[Node]) -> int:
    """The records in the partitions that have a replica on `nodes`, once those lead them all."""
    by_id, deadline = {node.id: node for node in nodes}, time.monotonic() + LEADERS_TIMEOUT_S

    def end_of(partition: Any) -> int | None:
        if not by_id.keys() & set(partition.replica_nodes):
            return 0
        if partition.leader_id not in by_id:
            return None
        wanted = {"partition_index": partition.partition_index, "timestamp": LATEST}
        topics = [{"name": TOPIC, "partitions": [wanted]}]
        reply = call(by_id[partition.leader_id], "ListOffsets", 7, replica_id=-1, topics=topics)
        answer = reply.topics[0].partitions[0]
        return None if answer.error_code else int(answer.offset)

    while time.monotonic() < deadline:
        asked = {"topics": [{"name": TOPIC}], "allow_auto_topic_creation": False}
        ends = [
            end_of(each) for each in call(nodes[0], "Metadata", 12, **asked).topics[0].partitions
        ]
        if len(ends) == PARTITIONS and None not in ends:
            return sum(end or 0 for end in ends)
        time.sleep(0.1)
    raise MeasurementError(f"some partition had no leader for {LEADERS_TIMEOUT_S} s")


def broker_settings(workload: Workload) -> dict[str, object]:
    """What `--profile` sets, from the file that it is built from."""
    file = PROFILES / f"{workload.profile}.one-node.properties"
    if workload.nodes > 1 or not file.exists():
        file = PROFILES / f"{workload.profile}.properties"
    return dict(re.findall(r"^([\w.]+)=(.*)$", file.read_text(), re.MULTILINE))


def measure(workload: Workload, column: str, scale: float) -> Figures:
    for_clients, for_brokers = COLUMNS[column]
    settings = broker_settings(workload) if for_brokers else {}
    with Cluster("ringway", workload.nodes, settings) as cluster:
        topic = {"name": TOPIC, "num_partitions": PARTITIONS, "replication_factor": -1}
        reply = call(cluster.nodes[0], "CreateTopics", 7, topics=[topic], timeout_ms=30_000)
        if reply.topics[0].error_code:
            raise MeasurementError(f"the topic was not created: {reply}")
        count_records(cluster.nodes)
        os.sync()
        return workload.measure(Run(cluster, workload.profile if for_clients else None, scale))


def table(workload: Workload, rounds: int, scale: float) -> str:
    samples: dict[str, list[Figures]] = {column: [] for column in COLUMNS}
    # The columns take turns, so that a drift of the machine falls on all alike.
    for _ in range(rounds):
        for column, taken in samples.items():
            taken.append(measure(workload, column, scale))
            print(f"{workload.profile}, {column}: {taken[-1]}", file=sys.stderr)
    lines = [
        [
            figure,
            *(
                markdown.median_and_spread([it[figure] for it in taken])
                for taken in samples.values()
            ),
        ]
        for figure in samples["Defaults"][0]
    ]
    return f"`{workload.profile}`. {workload.title}:\n\n{markdown.table(['', *COLUMNS], lines)}\n"


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    setup.add_options(parser)
    add = parser.add_argument
    add("--only", choices=sorted({each.profile for each in WORKLOADS}), help="this profile alone")
    add("--scale", type=float, default=1, metavar="X", help="times the usual number of records")
    options = parser.parse_args()
    if not 0 < options.scale <= 100:
        parser.error("--scale must be above 0 and at most 100")
    return options


def main() -> int:
    options = parse_options()
    print(*setup.prepare(options, [] if options.binary else ["ringway"]), end="\n\n")
    try:
        for workload in WORKLOADS:
            if options.only in (None, workload.profile):
                print(table(workload, options.rounds, options.scale), flush=True)
    except (MeasurementError, OSError, RuntimeError, KeyboardInterrupt) as error:
        print(f"The run ended early: {error!r}", file=sys.stderr)
        return 1
    return 0
