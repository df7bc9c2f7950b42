"""Apache's own load tools. They saturate their core first, so the broker's CPU tells most.

Each of the load's cores runs a producer. With lz4 and zstd the payloads are JSON, and MiB/s and GiB
count the records before compression.
"""

import os
import re
import resource
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from comparison import machine, tools
from comparison.broker import Broker
from comparison.machine import MeasurementError
from comparison.model import BROKER_CPU, CLIENT_CPU, THROUGHPUT, Sample, Scale, Suite, Target
from comparison.suites.floods import client_percent

PARTITIONS = 12
CONSUMED_MIB = 1024
PRODUCER_SUMMARY = re.compile(r"^\d+ records sent, ([\d.]+) records/sec.* 99\.9th", re.MULTILINE)
TLS_PROPERTIES = [
    "security.protocol=SSL",
    "ssl.enabled.protocols=TLSv1.3",
    "ssl.cipher.suites=TLS_AES_256_GCM_SHA384",
    "ssl.truststore.type=PEM",
]


@dataclass(frozen=True)
class Produce:
    value_bytes: int
    records: int
    properties: tuple[str, ...] = ()
    options: tuple[str, ...] = ()
    compression: str | None = None
    over_tls: bool = False

    def __call__(self, broker: Broker, scale: Scale) -> Sample:
        records, producers = int(self.records * scale.share), len(machine.setup.load_cores)
        partitions = PARTITIONS * machine.setup.scale
        payloads = tools.write_payloads(broker.folder, self.value_bytes, bool(self.compression))
        properties = ["acks=all", *self.properties]
        if self.compression:
            properties.append(f"compression.type={self.compression}")
        if self.over_tls:
            properties += [*TLS_PROPERTIES, f"ssl.truststore.location={broker.certificate}"]

        def records_per_s(topic: str) -> float:
            output = broker.tool(
                "kafka-producer-perf-test",
                *("--topic", topic, "--num-records", records, "--throughput", -1, *self.options),
                *("--payload-file", payloads, "--command-property", *properties),
                over_tls=self.over_tls,
            )
            if not (summary := PRODUCER_SUMMARY.search(output)):
                raise MeasurementError(f"kafka-producer-perf-test printed no summary:\n{output}")
            return float(summary[1])

        with broker.topic(partitions) as topic, ThreadPoolExecutor(producers) as pool:
            before = [time.monotonic(), broker.cpu_seconds(), _tools_cpu_seconds()]
            rate = sum(pool.map(records_per_s, [topic] * producers))
            after = [time.monotonic(), broker.cpu_seconds(), _tools_cpu_seconds()]
            broker.expect_records(topic, partitions, records * producers)
        elapsed_s, cpu_s, client_cpu_s = (b - a for a, b in zip(before, after, strict=True))
        return {
            THROUGHPUT: rate * self.value_bytes / machine.MIB,
            BROKER_CPU: cpu_s / (records * producers * self.value_bytes / machine.GIB),
            CLIENT_CPU: client_percent(client_cpu_s / elapsed_s),
        }


def _tools_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def consume(broker: Broker, scale: Scale) -> Sample:
    """Reads 1 KiB records, batched as a producer on default settings does, in a new group."""
    # The first group has the broker create its offsets topic, which is no part of consuming.
    broker.flood("settle", "--members", 1)
    with broker.topic(PARTITIONS) as topic:
        limits = ["--max-mib", int(CONSUMED_MIB * scale.share), "--seconds", 60]
        filled = broker.flood("fill", "twelve-batches", "--topic", topic, *limits)
        records = filled["records"] + PARTITIONS
        os.sync()
        cpu_before_s = broker.cpu_seconds()
        output = broker.tool(
            "kafka-consumer-perf-test", "--topic", topic, "--group", topic, "--num-records", records
        )
        cpu_s = broker.cpu_seconds() - cpu_before_s
    return {
        THROUGHPUT: float(tools.consumer_summary(output, records)["MB.sec"]),
        BROKER_CPU: cpu_s / (filled["bytes"] / machine.GIB),
    }


PRODUCER = Suite(
    name="producer",
    title="kafka-producer-perf-test",
    workloads={
        "1KiB": Produce(1024, 1_000_000),
        "1KiB-batched": Produce(1024, 1_000_000, ("batch.size=131072", "linger.ms=10")),
        "100B": Produce(100, 3_000_000),
        "1KiB-lz4": Produce(1024, 600_000, compression="lz4"),
        "1KiB-zstd": Produce(1024, 400_000, compression="zstd"),
    },
    targets=[
        Target(THROUGHPUT, "at least", 1),
        Target(BROKER_CPU, "at most", 1 / 3, geometric_mean=True),
    ],
    warm_up_cost=BROKER_CPU,
    turn_s=12,
)
CONSUMER = Suite(
    name="consumer",
    title="kafka-consumer-perf-test",
    workloads={"consumer": consume},
    targets=[Target(THROUGHPUT, "at least", 1), Target(BROKER_CPU, "at most", 0.6)],
    warm_up_cost=BROKER_CPU,
    turn_s=10,
)
