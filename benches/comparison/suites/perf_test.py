"""Apache's own load tools. They saturate their core first, so the broker's CPU tells most."""

import os
import random
import re
from dataclasses import dataclass

from comparison import machine
from comparison.broker import Broker
from comparison.machine import MeasurementError
from comparison.model import BROKER_CPU, THROUGHPUT, Sample, Scale, Suite, Target

PARTITIONS = 12
PAYLOADS = 1000
CONSUMED_MIB = 1024
PRODUCER_SUMMARY = re.compile(r"^\d+ records sent, ([\d.,]+) records/sec.* 99\.9th", re.MULTILINE)


@dataclass(frozen=True)
class Produce:
    value_bytes: int
    records: int
    properties: tuple[str, ...] = ()
    options: tuple[str, ...] = ()

    def __call__(self, broker: Broker, scale: Scale) -> Sample:
        records = int(self.records * scale.share)
        # Without a file the tool draws every byte of every record at random, and measures that.
        payloads = broker.node.folder / "payloads.txt"
        draw = random.Random(0)
        lines = (draw.randbytes(self.value_bytes // 2).hex() for _ in range(PAYLOADS))
        payloads.write_text("\n".join(lines))

        with broker.topic(PARTITIONS) as topic:
            cpu_before_s = broker.cpu_seconds()
            output = broker.tool(
                "kafka-producer-perf-test",
                *("--topic", topic, "--num-records", records, "--throughput", -1, *self.options),
                *("--payload-file", payloads, "--command-property", "acks=all", *self.properties),
            )
            cpu_s = broker.cpu_seconds() - cpu_before_s
            stored = broker.flood("count", "--topic", topic, "--partitions", PARTITIONS)["records"]

        if stored - PARTITIONS != records:
            raise MeasurementError(f"{records} records were sent, {stored - PARTITIONS} read back")
        if not (summary := PRODUCER_SUMMARY.search(output)):
            raise MeasurementError(f"kafka-producer-perf-test printed no summary:\n{output}")
        records_per_s = float(summary[1].replace(",", "."))
        return {
            THROUGHPUT: records_per_s * self.value_bytes / machine.MIB,
            BROKER_CPU: cpu_s / (records * self.value_bytes / machine.GIB),
        }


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

    lines = output.splitlines()
    summary = dict(zip(lines[0].split(", "), lines[-1].split(", "), strict=False))
    if summary.get("data.consumed.in.nMsg") != str(records):
        raise MeasurementError(
            f"kafka-consumer-perf-test did not read {records} records:\n{output}"
        )
    return {
        THROUGHPUT: float(summary["MB.sec"].replace(",", ".")),
        BROKER_CPU: cpu_s / (filled["bytes"] / machine.GIB),
    }


PRODUCER = Suite(
    name="producer",
    title="kafka-producer-perf-test",
    workloads={
        "1KiB": Produce(1024, 1_000_000),
        "1KiB-batched": Produce(1024, 1_000_000, ("batch.size=131072", "linger.ms=10")),
        "100B": Produce(100, 3_000_000),
    },
    targets=[
        Target(THROUGHPUT, "at least", 1),
        Target(BROKER_CPU, "at most", 0.5, geometric_mean=True),
    ],
    warm_up_cost=BROKER_CPU,
)
CONSUMER = Suite(
    name="consumer",
    title="kafka-consumer-perf-test",
    workloads={"consumer": consume},
    targets=[Target(THROUGHPUT, "at least", 1), Target(BROKER_CPU, "at most", 0.6)],
    warm_up_cost=BROKER_CPU,
)
