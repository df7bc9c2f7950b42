"""Results as Markdown: a table for each suite, placement and figure, then the targets."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from comparison.broker import APACHE, DIRECT, RINGWAY
from comparison.machine import Placement
from comparison.markdown import median_and_spread, number, table
from comparison.model import CLIENT_CPU, PEAK_MEMORY, PEAK_MEMORY_TARGET, STOLEN, Suite
from comparison.pairing import Pairing
from comparison.results import Pair, Results, Row, median_interval
from comparison.verdicts import Verdict, judge, outcome

PLACEMENTS = [Placement.PINNED, Placement.UNPINNED, Placement.REMOTE]
NAMES = {APACHE: "Apache", RINGWAY: "Ringway", DIRECT: "Direct I/O"}
MODES = {RINGWAY: "page-cache", DIRECT: "direct"}
SATURATED_PERCENT = 90
DISTURBED_PERCENT = 5
PAIR_COLUMNS = [
    "Flood",
    "Pairs",
    "Base CPU µs per request",
    "Other",
    "Change in CPU per request, %",
    "Change in requests/s, %",
]


class Section(NamedTuple):
    suite: Suite
    placement: Placement
    rows: list[Row]

    @property
    def title(self) -> str:
        return f"{self.suite.title}, {self.placement}"


def sections(suites: Sequence[Suite], results: Results) -> Iterator[Section]:
    """Each suite's rows in each placement, and then the peak memory of all."""
    workloads = {name: work for suite in suites for name, work in suite.workloads.items()}

    def rows_of(suite: Suite, placement: Placement) -> list[Row]:
        own = (row for row in results.values if row.placement is placement and row.figure != STOLEN)
        order = list(suite.workloads)
        return sorted(
            (row for row in own if row.workload in order), key=lambda it: order.index(it.workload)
        )

    for suite in suites:
        for placement in PLACEMENTS:
            if rows := [row for row in rows_of(suite, placement) if row.figure != PEAK_MEMORY]:
                yield Section(suite, placement, rows)
    memory = Suite("memory", "Peak memory", workloads, [PEAK_MEMORY_TARGET], None, turn_s=0)
    for placement in PLACEMENTS:
        if rows := [row for row in rows_of(memory, placement) if row.figure == PEAK_MEMORY]:
            measured = {row.workload: workloads[row.workload] for row in rows}
            yield Section(replace(memory, workloads=measured), placement, rows)


def render(suites: Sequence[Suite], pairings: Sequence[Pairing], results: Results) -> str:
    blocks, verdicts = [_bullets(results.conditions)], []
    for section in sections(suites, results):
        blocks += [f"### {section.title}", *_tables(section, results)]
        for kind, title in [(RINGWAY, section.title), (DIRECT, f"{section.title}, direct I/O")]:
            for target in section.suite.targets:
                if verdict := judge(target, section.suite, section.placement, kind, results):
                    verdicts.append([title, *verdict])
    bounds = {pairing.title: pairing.most_percent for pairing in pairings}
    for title, by_flood in results.pairs.items():
        lines = [_pair_line(flood, pairs) for flood, pairs in by_flood.items()]
        blocks += [f"### {title}", table(PAIR_COLUMNS, lines)]
        blocks.append("A change is the median over the pairs, with its 95% confidence interval.")
        if bound := bounds.get(title):
            verdicts += [[title, *_judge_pairs(*each, bound)] for each in by_flood.items()]
    if verdicts:
        blocks += ["### Targets", table(["Suite", "Figure", "Target", "Measured", ""], verdicts)]
    if saturated := list(_saturated(results)):
        blocks += ["### Where the load may have been the limit", _bullets(saturated)]
    if disturbed := list(_disturbed(results)):
        blocks += ["### Where the host took the cores away", _bullets(disturbed)]
    if results.failures:
        blocks += ["### Failures", _bullets(results.failures)]
    return "\n\n".join(blocks)


def _bullets(lines: Sequence[str]) -> str:
    return "\n".join(f"- {line}" for line in lines)


def _tables(section: Section, results: Results) -> Iterator[str]:
    rows = section.rows
    kinds = [kind for kind in NAMES if any(results.samples(row, kind) for row in rows)]
    ours = [kind for kind in kinds if kind != APACHE] if APACHE in kinds else []
    has_both_modes = RINGWAY in kinds and DIRECT in kinds
    columns = [NAMES[kind] for kind in kinds] + [f"{NAMES[kind]} / Apache" for kind in ours]
    columns += ["Better mode"] * has_both_modes

    def cells(row: Row) -> list[str]:
        ratios = (results.ratio(row, kind) for kind in ours)
        return [
            *(median_and_spread(results.samples(row, kind)) for kind in kinds),
            *("" if ratio is None else number(ratio) for ratio in ratios),
            *[_better_mode(row, results)] * has_both_modes,
        ]

    if len(section.suite.workloads) == 1:
        yield table(["", *columns], [[row.figure.title, *cells(row)] for row in rows])
        return
    for figure in dict.fromkeys(row.figure for row in rows):
        own = [row for row in rows if row.figure == figure]
        lines = [[row.workload, *cells(row)] for row in own]
        if any(means := [_mean_ratio(own, kind, results) for kind in ours]):
            lines.append(["Geometric mean", *[""] * len(kinds), *means, *[""] * has_both_modes])
        yield table([figure.title, *columns], lines)


def _mean_ratio(rows: list[Row], kind: str, results: Results) -> str:
    ratios = [ratio for row in rows if (ratio := results.ratio(row, kind))]
    is_whole = len(ratios) == len(rows) > 1
    return f"**{number(statistics.geometric_mean(ratios))}**" if is_whole else ""


def _better_mode(row: Row, results: Results) -> str:
    cached, direct = results.value(row, RINGWAY), results.value(row, DIRECT)
    if not row.figure.compared or cached is None or direct is None:
        return ""
    return MODES[DIRECT if (direct > cached) == row.figure.more_is_better else RINGWAY]


def _saturated(results: Results) -> Iterator[str]:
    for row, by_broker in results.values.items():
        for kind in by_broker if row.figure == CLIENT_CPU else []:
            if (percent := results.value(row, kind) or 0) >= SATURATED_PERCENT:
                yield f"{row.workload}, {row.placement}, {kind}: the client was {percent:.0f}% busy"


def _disturbed(results: Results) -> Iterator[str]:
    for row, by_broker in results.values.items():
        for kind in by_broker if row.figure == STOLEN else []:
            if (percent := results.value(row, kind) or 0) >= DISTURBED_PERCENT:
                yield f"{row.workload}, {row.placement}, {kind}: for {percent:.0f}% of the time"


def _cpu_changes(pairs: list[Pair]) -> list[float]:
    return [100 * (pair.other_cpu_us / pair.base_cpu_us - 1) for pair in pairs]


def _change(percents: list[float]) -> str:
    interval = median_interval(percents)
    bracket = f"{interval[0]:+.1f} to {interval[1]:+.1f}" if interval else "too few pairs"
    return f"{statistics.median(percents):+.1f} ({bracket})"


def _pair_line(flood: str, pairs: list[Pair]) -> list[str]:
    return [
        flood,
        str(len(pairs)),
        number(statistics.median(pair.base_cpu_us for pair in pairs)),
        number(statistics.median(pair.other_cpu_us for pair in pairs)),
        _change(_cpu_changes(pairs)),
        _change([100 * (pair.other_per_s / pair.base_per_s - 1) for pair in pairs]),
    ]


def _judge_pairs(flood: str, pairs: list[Pair], most_percent: float) -> Verdict:
    interval = median_interval(changes := _cpu_changes(pairs))
    is_clear = interval is not None and not interval[0] < most_percent <= interval[1]
    return Verdict(
        f"CPU per request, {flood}",
        f"under +{most_percent:g}%",
        _change(changes),
        outcome(statistics.median(changes) < most_percent) if is_clear else "**undecided**",
    )
