"""Results as Markdown: a table for each suite, placement and figure, then the targets."""

from collections.abc import Iterator, Sequence

from comparison.broker import APACHE, RINGWAY
from comparison.machine import Placement
from comparison.model import Suite, Target
from comparison.results import Results, Row, geometric_mean, number

COLUMNS = ["Apache", "Ringway", "Ringway / Apache"]
PLACEMENTS = [Placement.PINNED, Placement.UNPINNED]


def render(suites: Sequence[Suite], results: Results) -> str:
    blocks = ["\n".join(f"- {condition}" for condition in results.conditions)]
    verdicts = []
    for suite in suites:
        for placement in PLACEMENTS:
            rows = [
                row
                for row in results.values
                if row.placement is placement and row.workload in suite.workloads
            ]
            if rows:
                title = f"{suite.title}, {placement}"
                blocks += [f"### {title}", *_tables(suite, rows, results)]
                judged = (_judge(target, suite, placement, results) for target in suite.targets)
                verdicts += [[title, *verdict] for verdict in judged if verdict]
    if verdicts:
        blocks += ["### Targets", _table(["Suite", "Figure", "Target", "Measured", ""], verdicts)]
    if results.failures:
        blocks += ["### Failures", "\n".join(f"- {failure}" for failure in results.failures)]
    return "\n\n".join(blocks)


def _tables(suite: Suite, rows: list[Row], results: Results) -> Iterator[str]:
    if len(suite.workloads) == 1:
        yield _table(["", *COLUMNS], [[row.figure.title, *_cells(row, results)] for row in rows])
        return
    for figure in dict.fromkeys(row.figure for row in rows):
        own = [row for row in rows if row.figure == figure]
        lines = [[row.workload, *_cells(row, results)] for row in own]
        ratios = [ratio for row in own if (ratio := results.ratio(row)) is not None]
        if len(ratios) == len(own) > 1:
            lines.append(["Geometric mean", "", "", f"**{number(geometric_mean(ratios))}**"])
        yield _table([figure.title, *COLUMNS], lines)


def _cells(row: Row, results: Results) -> list[str]:
    def median_and_spread(kind: str) -> str:
        if (median := results.median(row, kind)) is None:
            return ""
        values = results.values[row][kind]
        spread = f" ({number(min(values))} to {number(max(values))})" if len(values) > 1 else ""
        return number(median) + spread

    ratio = results.ratio(row)
    return [*map(median_and_spread, (APACHE, RINGWAY)), "" if ratio is None else number(ratio)]


def _judge(target: Target, suite: Suite, placement: Placement, results: Results) -> list[str]:
    """The figure, the bound, the measured value and the verdict. Empty if a workload is missing."""
    figure, is_floor, values = target.figure, target.side == "at least", {}
    for workload in suite.workloads:
        row = Row(placement, workload, figure)
        if (value := _judged_value(target, row, results)) is None:
            return []
        values[workload] = value

    if target.geometric_mean:
        measured, where = geometric_mean(list(values.values())), " (geometric mean)"
    else:
        worst = (min if is_floor else max)(values, key=values.__getitem__)
        measured, where = values[worst], f" (worst: {worst})" if len(values) > 1 else ""
    met = measured >= target.bound if is_floor else measured <= target.bound
    bound = f"{target.side} {target.bound:g}"
    unit = " times Apache's" if figure.compared else ""
    if target.relative_to:
        unit = f' times "{target.relative_to.title}"'
    return [figure.title, bound + unit, number(measured) + where, "met" if met else "**missed**"]


def _judged_value(target: Target, row: Row, results: Results) -> float | None:
    own = results.median(row, RINGWAY)
    if target.relative_to:
        base = results.median(row._replace(figure=target.relative_to), RINGWAY)
        return own / base if own is not None and base else None
    return results.ratio(row) if row.figure.compared else own


def _table(header: list[str], lines: list[list[str]]) -> str:
    """Padded, so that it also reads well in a terminal."""
    widths = [max(3, *map(len, column)) for column in zip(header, *lines, strict=True)]
    rule = ["-" * width for width in widths]
    return "\n".join(
        "| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in [header, rule, *lines]
    )
