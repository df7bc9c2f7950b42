"""What Apache's perf-test tools are fed, and what the consumer prints."""

import json
import random
import string
from pathlib import Path

from comparison.machine import MeasurementError

PAYLOADS = 1000
VOCABULARY = 200


def write_payloads(folder: Path, value_bytes: int, compressible: bool = False) -> Path:
    """Without a file the tool draws every byte of every record at random, and measures that.

    Compressible payloads are JSON made of a small vocabulary and random numbers.
    """
    draw = random.Random(0)
    letters = string.ascii_lowercase
    words = ["".join(draw.choices(letters, k=draw.randint(4, 12))) for _ in range(VOCABULARY)]

    def payload() -> str:
        if not compressible:
            return draw.randbytes(value_bytes // 2).hex()
        items = [
            {"kind": draw.choice(words), "owner": draw.choice(words), "id": draw.randrange(10**6)}
            for _ in range(value_bytes // 32 + 1)
        ]
        return json.dumps(items)[:value_bytes]

    file = folder / "payloads.txt"
    file.write_text("\n".join(payload() for _ in range(PAYLOADS)))
    return file


def consumer_summary(output: str, records: int) -> dict[str, str]:
    """The figures of kafka-consumer-perf-test by name, if it read that many records."""
    lines = output.splitlines() or [""]
    summary = dict(zip(lines[0].split(", "), lines[-1].split(", "), strict=False))
    if summary.get("data.consumed.in.nMsg") != str(records):
        raise MeasurementError(f"the consumer did not read {records} records:\n{output}")
    return summary
