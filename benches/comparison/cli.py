"""The command line of scripts/compare."""

import argparse
import json
import os
import signal
import subprocess
import tempfile
from pathlib import Path

from cluster import kafka_home
from comparison import machine, report
from comparison.broker import APACHE, RINGWAY
from comparison.machine import MeasurementError, Placement
from comparison.model import FULL, QUICK
from comparison.results import Results
from comparison.schedule import Plan, Schedule
from comparison.suites import SUITES

DESCRIPTION = """\
Measures Ringway beside Apache Kafka, and prints Markdown tables and the targets met or missed.
It takes about an hour and wants a quiet machine. Progress goes to standard error.
It exits 1 if a measurement failed, but not for a missed target."""
FULL_ROUNDS, QUICK_ROUNDS = 3, 1
FULL_WARM_UP_S, QUICK_WARM_UP_S = 330, 50


def parse_options() -> argparse.Namespace:
    listing = "\n".join(f"  {suite.name}: {', '.join(suite.workloads)}" for suite in SUITES)
    names = dict.fromkeys(name for suite in SUITES for name in (suite.name, *suite.workloads))
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    parser = argparse.ArgumentParser(
        description=DESCRIPTION,
        epilog=f"suites and their workloads:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--quick", action="store_true", help="one short round, pinned only: about 10 minutes")
    add("--rounds", type=int, metavar="N", help=f"measurements of each figure ({FULL_ROUNDS})")
    add("--only", nargs="+", choices=names, metavar="NAME", help="these suites or workloads")
    add("--broker", choices=[RINGWAY, APACHE], help="measure one side alone")
    add("--placement", choices=[str(each) for each in Placement], help="measure in this one alone")
    add("--warm-up", type=float, metavar="S", help="start no new warm-up pass after S seconds")
    add("--io-mode", choices=["page-cache", "direct"], help="Ringway's ringway.log.io.mode")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="a setting for Ringway")
    add("--no-reserve", action="store_true", help="let the page cache take any free memory")
    add("--binary", type=Path, metavar="PATH", help="this Ringway, instead of building one")
    add("--json", type=Path, metavar="FILE", help="also write every sample here")
    add(
        "--data-dir",
        type=Path,
        default=cache / "ringway" / "compare",
        metavar="DIR",
        help="a folder on the disk to measure; a few GiB are used and deleted (%(default)s)",
    )
    options = parser.parse_args()
    if options.rounds is not None and options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if not all("=" in setting for setting in options.set):
        parser.error("--set takes KEY=VALUE")
    if options.binary and not os.access(options.binary, os.X_OK):
        parser.error(f"--binary {options.binary} is not an executable file")
    if len(machine.cores()) < 2:
        parser.error("the comparison needs two cores: one for the broker and one for the load")
    return options


def make_plan(options: argparse.Namespace) -> Plan:
    if options.placement:
        placements = [Placement(options.placement)]
    else:
        placements = [Placement.PINNED] if options.quick else list(Placement)
    settings = dict(setting.split("=", 1) for setting in options.set)
    if options.io_mode:
        settings["ringway.log.io.mode"] = options.io_mode
    warm_up_s = QUICK_WARM_UP_S if options.quick else FULL_WARM_UP_S
    return Plan(
        workloads=[
            (suite, name)
            for suite in SUITES
            for name in suite.workloads
            if not options.only or {suite.name, name} & set(options.only)
        ],
        kinds=[options.broker] if options.broker else [APACHE, RINGWAY],
        placements=placements,
        rounds=options.rounds or (QUICK_ROUNDS if options.quick else FULL_ROUNDS),
        scale=QUICK if options.quick else FULL,
        warm_up_limit_s=warm_up_s if options.warm_up is None else options.warm_up,
        ringway_settings=settings,
        reserve_memory=not options.no_reserve,
    )


def prepare(options: argparse.Namespace, plan: Plan) -> list[str]:
    """Builds and fetches what the plan needs. Returns the conditions of the measurement."""
    build = ["cargo", "build", "--release", "--bin", "ringway-flood"]
    if RINGWAY in plan.kinds and not options.binary:
        build += ["--bin", "ringway"]
    subprocess.run(build, cwd=machine.ROOT, check=True)
    os.environ["RINGWAY"] = str(options.binary or machine.RELEASE / "ringway")
    machine.use_newest_jdk()
    options.data_dir.mkdir(parents=True, exist_ok=True)
    tempfile.tempdir = str(options.data_dir.resolve())

    conditions = [f"{machine.describe(options.data_dir)}."]
    if RINGWAY in plan.kinds:
        settings = ", ".join(f"`{key}={value}`" for key, value in plan.ringway_settings.items())
        conditions.append(f"Ringway with {settings or 'none of its own settings changed'}.")
    apache_version = kafka_home().name.removeprefix("apache-")
    conditions.append(f"Apache Kafka {apache_version} and its tools on {machine.describe_jdk()}.")
    if plan.reserve_memory:
        conditions.append("For both brokers, the page cache was fed memory already in use.")
    conditions.append(
        f"Medians of {plan.rounds} rounds, with the lowest and highest in brackets."
        if plan.rounds > 1
        else "One round, so the figures are rough."
    )
    return conditions


def main() -> int:
    options = parse_options()
    plan, results = make_plan(options), Results()
    # Unwinding is what stops the brokers and deletes their data.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        results.conditions += prepare(options, plan)
        Schedule(plan, results).run()
    except KeyboardInterrupt:
        results.failures.append("The run was interrupted.")
    except (MeasurementError, OSError, RuntimeError, subprocess.SubprocessError) as error:
        results.failures.append(f"The run ended early: {error}")
    print(report.render(SUITES, results))
    if options.json:
        options.json.write_text(json.dumps(results.to_json(), indent=2) + "\n")
    return 1 if results.failures else 0
