"""The command line of scripts/compare."""

import argparse
import sys
import textwrap
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from cluster import kafka_home
from comparison import machine, plot, report, setup
from comparison.broker import APACHE, DIRECT, RINGWAY
from comparison.machine import Placement
from comparison.model import FULL, QUICK, SMOKE, WARM_UP, Suite
from comparison.pairing import PAIR_S, Pairing, Variant
from comparison.results import Results
from comparison.schedule import FAILURES, Job, Plan, Schedule
from comparison.suites import PAIRINGS, SUITES, floods

DESCRIPTION = """\
Measures Ringway beside Apache Kafka, and prints Markdown tables and the targets met or missed.
Everything takes about two hours, and wants a quiet machine. Progress goes to standard error.
It exits 1 if a measurement failed, but not for a missed target."""
FULL_WARM_UP_S, QUICK_WARM_UP_S = 330, 50
FULL_PAIRS, QUICK_PAIRS, SMOKE_PAIRS = 96, 16, 6
IO_MODES = {"page-cache": [RINGWAY], "direct": [DIRECT], "both": [RINGWAY, DIRECT]}


def listing() -> Iterator[str]:
    yield "suites, their workloads, and roughly how long they take by default in one placement."
    yield f"Warming Apache adds up to {FULL_WARM_UP_S} s and one pass, for each size of cluster:"
    for name in dict.fromkeys(suite.name for suite in SUITES):
        seconds = 0.0
        workloads: list[str] = []
        for suite in (suite for suite in SUITES if suite.name == name):
            brokers = 1 + suite.includes_apache + suite.both_io_modes
            rounds = 3 * suite.samples_per_round if suite.is_repeated else 1
            seconds += suite.turn_s * len(suite.workloads) * brokers * rounds
            workloads += suite.workloads
        yield _listed(name, seconds, workloads)
    for each in PAIRINGS:
        yield _listed(each.name, PAIR_S * FULL_PAIRS * len(each.floods), ["paired floods"])


def _listed(name: str, seconds: float, workloads: list[str]) -> str:
    start = f"  {name:<13}{max(seconds / 60, 0.5):>4.1f} min  "
    indent = " " * len(start)
    return textwrap.fill(
        ", ".join(workloads),
        100,
        break_on_hyphens=False,
        initial_indent=start,
        subsequent_indent=indent,
    )


def setting(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not (key and equals):
        raise argparse.ArgumentTypeError(f"{text} is not KEY=VALUE")
    return key, value


def remote(text: str) -> tuple[str, str]:
    kind, address = setting(text)
    host, _, port = address.rpartition(":")
    if kind not in (APACHE, RINGWAY, DIRECT) or not host or not port.isdigit():
        raise argparse.ArgumentTypeError(f"{text} is not {APACHE}, {RINGWAY} or {DIRECT}=HOST:PORT")
    return kind, address


def core_list(text: str) -> list[int]:
    cores: list[int] = []
    for first, _, last in (part.partition("-") for part in text.split(",")):
        cores += range(int(first), min(int(last or first), max(machine.cores()) + 1) + 1)
    if not cores or not set(cores) <= set(machine.cores()):
        raise argparse.ArgumentTypeError(f"{text} is not among the cores {machine.cores()}")
    return sorted(set(cores))


def make_parser() -> argparse.ArgumentParser:
    names = [name for suite in SUITES for name in (suite.name, *suite.workloads)]
    names = list(dict.fromkeys([*names, *(each.name for each in PAIRINGS)]))
    parser = argparse.ArgumentParser(
        description=DESCRIPTION,
        epilog="\n".join(listing()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    setup.add_options(parser)
    add, positive = parser.add_argument, setup.positive
    add("--flood-binary", type=setup.executable, metavar="PATH", help="this ringway-flood")
    add("--only", nargs="+", choices=names, metavar="NAME", help="these suites or workloads")
    add("--quick", action="store_true", help="one short round, pinned only")
    add("--smoke", action="store_true", help="tiny sizes and no warm-up, to see that it all runs")
    add("--broker", choices=[RINGWAY, APACHE], help="measure one side alone")
    add("--placement", choices=["pinned", "unpinned"], help="measure warm suites in this one alone")
    add("--unpinned", nargs="+", choices=names, metavar="NAME", help="only these unpinned too")
    add("--warm-up", type=float, metavar="S", help="start no pass after S seconds; 0 for none")
    add("--io-mode", choices=IO_MODES, help="Ringway's, for every suite (the floods use both)")
    add("--set", type=setting, action="append", default=[], metavar="KEY=VALUE", help="for Ringway")
    add("--retention", type=positive, metavar="S", help="how long that suite writes (900)")
    add("--latency-rate", type=positive, metavar="MIB_PER_S", help="in place of half of Apache's")
    add("--no-reserve", action="store_true", help="let the page cache take any free memory")

    add = parser.add_argument_group("larger machines and other hosts").add_argument
    add("--broker-cores", type=core_list, metavar="LIST", help="such as 0-7 (the first core)")
    add("--load-cores", type=core_list, metavar="LIST", help="(as many again, of the others)")
    add("--load-scale", type=setup.count, metavar="N", help="times the load (the broker's cores)")
    add(
        "--remote",
        type=remote,
        nargs="+",
        default=[],
        metavar="KIND=HOST:PORT",
        help=f"plaintext listeners of running brokers, where KIND is {APACHE}, {RINGWAY} or "
        f"{DIRECT}. The load gets every core. Topics and groups named flood-* are made, and the "
        "topics deleted. CPU, memory and the suites that need the broker's host are left out",
    )

    add = parser.add_argument_group("two Ringways in paired rounds").add_argument
    add("--pair", nargs="+", choices=floods.NAMES, metavar="FLOOD", help="a minute for each")
    add("--other-binary", type=setup.executable, metavar="PATH", help="in place of --binary")
    add("--other-set", type=setting, action="append", default=[], metavar="KEY=VALUE")
    add("--pairs", type=setup.count, metavar="N", help=f"for each flood ({FULL_PAIRS})")

    add = parser.add_argument_group("results").add_argument
    add("--json", type=Path, metavar="FILE", help="write every sample here, as it comes")
    add(
        "--render",
        type=Path,
        nargs="+",
        metavar="FILE",
        help="measure nothing, and report these runs together; a later one replaces a workload",
    )
    add("--plot", type=Path, metavar="FILE", help="also draw the ratios to Apache, as SVG")
    return parser


def assign_cores(options: argparse.Namespace) -> None:
    broker: list[int] = []
    if options.remote:
        load = options.load_cores or machine.cores()
    else:
        free = [core for core in machine.cores() if core not in (options.load_cores or [])]
        broker = options.broker_cores or free[:1]
        load = options.load_cores or [core for core in free if core not in broker][: len(broker)]
        if not broker or not load or set(broker) & set(load):
            raise ValueError("the broker and the load each need cores of their own")
    scale = options.load_scale or min(len(broker or load), machine.MAX_SCALE)
    if scale > machine.MAX_SCALE:
        raise ValueError(f"--load-scale is at most {machine.MAX_SCALE}")
    flood = options.flood_binary or machine.setup.flood
    machine.setup = machine.Setup(broker, load, scale, flood)


def make_job(options: argparse.Namespace, suite: Suite, name: str) -> Job | None:
    default_mode = "both" if suite.both_io_modes else "page-cache"
    kinds = [APACHE] * suite.includes_apache + IO_MODES[options.io_mode or default_mode]
    if options.remote:
        kinds = [kind for kind in (APACHE, RINGWAY, DIRECT) if kind in dict(options.remote)]
        placements = [Placement.REMOTE] if suite.can_be_remote else []
    elif not suite.warm_up_cost:
        placements = [suite.cold_placement]
    elif options.placement:
        placements = [Placement(options.placement)]
    else:
        is_unpinned_too = suite.is_repeated and not (options.quick or options.smoke)
        if options.unpinned:
            is_unpinned_too = bool({suite.name, name} & set(options.unpinned))
        placements = [Placement.PINNED] + [Placement.UNPINNED] * is_unpinned_too
    if options.broker:
        kinds = [kind for kind in kinds if (kind == APACHE) == (options.broker == APACHE)]
    return Job(suite, name, kinds, placements) if kinds and placements else None


def make_pairings(options: argparse.Namespace) -> list[Pairing]:
    if options.remote or options.broker == APACHE:
        return []
    pairings = [each for each in PAIRINGS if is_chosen(options, each.name)]
    if options.pair:
        changes = [f"`{key}={value}`" for key, value in options.other_set]
        changes += [f"the binary `{options.other_binary}`"] * bool(options.other_binary)
        title = f"Paired rounds: the other has {', '.join(changes) or 'nothing changed'}"
        other = Variant(dict(options.other_set), options.other_binary)
        pairings.append(Pairing("pair", title, options.pair, other))
    return pairings


def is_chosen(options: argparse.Namespace, *names: str) -> bool:
    return bool(set(names) & set(options.only)) if options.only else not options.pair


def make_plan(options: argparse.Namespace) -> Plan:
    scale, warm_up_s, pairs = FULL, FULL_WARM_UP_S, FULL_PAIRS
    if options.smoke:
        scale, warm_up_s, pairs = SMOKE, 0, SMOKE_PAIRS
    elif options.quick:
        scale, warm_up_s, pairs = QUICK, QUICK_WARM_UP_S, QUICK_PAIRS
    if (options.other_binary or options.other_set) and not options.pair:
        raise ValueError("--other-binary and --other-set need --pair")
    if options.remote and (options.set or options.io_mode or options.pair or options.broker_cores):
        raise ValueError("--set, --io-mode, --pair and --broker-cores do not go with --remote")
    chosen = [(it, name) for it in SUITES for name in it.workloads]
    chosen = [(suite, name) for suite, name in chosen if is_chosen(options, suite.name, name)]
    jobs = [job for suite, name in chosen if (job := make_job(options, suite, name))]
    if not (pairings := make_pairings(options)) and not jobs:
        raise ValueError("none of the chosen suites can run on the chosen brokers")
    scale = replace(scale, latency_mib_per_s=options.latency_rate)
    return Plan(
        jobs=jobs,
        pairings=pairings,
        pairs=options.pairs or pairs,
        pairs_placement=Placement(options.placement or Placement.PINNED),
        rounds=options.rounds,
        scale=replace(scale, retention_s=options.retention or scale.retention_s),
        warm_up_scale=SMOKE if options.smoke else WARM_UP,
        warm_up_limit_s=warm_up_s if options.warm_up is None else options.warm_up,
        ringway_settings=dict(options.set),
        reserve_memory=not (options.no_reserve or options.remote),
        remote=dict(options.remote),
        json=options.json,
    )


def prepare(options: argparse.Namespace, plan: Plan) -> list[str]:
    """Builds and fetches what the plan needs. Returns the conditions of the measurement."""
    starts_ringway = not plan.remote and options.broker != APACHE
    to_build = ["ringway-flood"] * (not options.flood_binary)
    to_build += ["ringway"] * (starts_ringway and not options.binary)
    conditions = [*setup.prepare(options, to_build), machine.setup.describe()]
    version = kafka_home().name.removeprefix("apache-")
    if plan.remote:
        brokers = ", ".join(f"{kind} at {address}" for kind, address in plan.remote.items())
        conditions.append(f"Running brokers: {brokers}. The tools of Apache Kafka {version}.")
    else:
        conditions.append(f"Apache Kafka {version} and its tools, over loopback.")
    if starts_ringway:
        settings = ", ".join(f"`{key}={value}`" for key, value in plan.ringway_settings.items())
        conditions.append(f"Ringway with {settings or 'none of its own settings changed'}.")
    if plan.reserve_memory:
        conditions.append("For every broker, the page cache was fed memory already in use.")
    return conditions


def measure(options: argparse.Namespace, plan: Plan) -> Results:
    results = Results()
    try:
        results.conditions += prepare(options, plan)
        Schedule(plan, results).run()
    except KeyboardInterrupt:
        results.failures.append("The run was interrupted.")
    except FAILURES as error:
        results.failures.append(f"The run ended early: {error}")
    if plan.json:
        results.save(plan.json)
    return results


def main() -> int:
    parser = make_parser()
    if (early := parser.parse_args()).quick or early.smoke:
        parser.set_defaults(rounds=1)
    options, results = parser.parse_args(), Results()
    for output in (options.json, options.plot):
        if output and not output.resolve().parent.is_dir():
            parser.error(f"{output} is in no folder that exists")
    for file in options.render or []:
        try:
            results.load(file)
        except (OSError, ValueError, KeyError, TypeError) as error:
            parser.error(f"cannot read {file} as the --json of a run: {error!r}")
    if not options.render:
        try:
            assign_cores(options)
            plan = make_plan(options)
        except ValueError as error:
            parser.error(str(error))
        results = measure(options, plan)
    print(report.render(SUITES, PAIRINGS, results))
    if options.plot:
        try:
            options.plot.write_text(plot.render(SUITES, results))
        except ValueError as error:
            print(f"error: {error}", file=sys.stderr)
            return 1
    return 1 if results.failures else 0
