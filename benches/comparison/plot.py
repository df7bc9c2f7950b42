"""An SVG of how many times better than Apache each figure with a target is, on a log scale."""

import math
from collections.abc import Iterator, Sequence
from html import escape
from typing import NamedTuple

from comparison.broker import DIRECT, RINGWAY
from comparison.markdown import number
from comparison.model import PEAK_MEMORY, Suite
from comparison.report import MODES, Section, sections
from comparison.results import Results

WIDTH, LABEL_RIGHT, AXIS_LEFT, AXIS_RIGHT = 900, 400, 450, 840
TOP, LINE, HEADING, BOTTOM = 84, 20, 28, 16
MOST_TICKS = 8
COLOURS = {RINGWAY: "#1f6feb", DIRECT: "#d1730a"}
INK, FAINT, GRID = "#1f2328", "#59636e", "#d8dee4"


class Line(NamedTuple):
    label: str
    # By I/O mode. Above 1, Ringway is ahead.
    advantages: dict[str, float]


def render(suites: Sequence[Suite], results: Results) -> str:
    groups = [(each.title, list(_lines(each, results))) for each in sections(suites, results)]
    groups = [(title, lines) for title, lines in groups if lines]
    values = [it for _, lines in groups for line in lines for it in line.advantages.values()]
    if not values:
        raise ValueError("there is nothing to plot: no workload was measured on both brokers")
    low, high = math.floor(math.log2(min(*values, 0.5))), math.ceil(math.log2(max(*values, 2)))
    height = TOP + sum(HEADING + LINE * len(lines) for _, lines in groups) + BOTTOM

    def x_of(value: float) -> float:
        share = (math.log2(value) - low) / (high - low)
        return round(AXIS_LEFT + share * (AXIS_RIGHT - AXIS_LEFT), 1)

    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" width="{WIDTH}" '
        f'height="{height}" font-family="sans-serif" font-size="12" fill="{INK}">',
        f'<rect width="{WIDTH}" height="{height}" fill="#fff"/>',
        _text(16, 28, "How many times better Ringway is than Apache Kafka", 'font-size="17"'),
        _text(16, 48, "Left of 1, Apache wins. The scale is logarithmic.", f'fill="{FAINT}"'),
    ]
    for key_x, (kind, mode) in zip((AXIS_RIGHT - 150, AXIS_RIGHT - 40), MODES.items(), strict=True):
        if any(kind in line.advantages for _, lines in groups for line in lines):
            parts += [_mark(kind, key_x, 44), _text(key_x + 10, 48, mode)]
    for power in range(low, high + 1):
        if power % math.ceil((high - low) / MOST_TICKS) == 0:
            x, colour = x_of(2**power), GRID if power else INK
            parts.append(f'<path d="M{x} {TOP}V{height - BOTTOM}" stroke="{colour}"/>')
            parts.append(_text(x, TOP - 6, f"{2**power:g}", 'text-anchor="middle"'))

    y = TOP
    for title, lines in groups:
        y += HEADING
        parts.append(_text(16, y - 6, title, 'font-weight="bold"'))
        for label, advantages in lines:
            middle, best = y + LINE // 2, max(advantages.values())
            parts.append(_text(LABEL_RIGHT, middle + 4, label, 'text-anchor="end"'))
            left, right = x_of(min(*advantages.values(), 1)), x_of(max(best, 1))
            parts.append(f'<path d="M{left} {middle}H{right}" stroke="#9aa4af" stroke-width="2"/>')
            parts += [_mark(kind, x_of(value), middle) for kind, value in advantages.items()]
            figures = " / ".join(map(number, advantages.values()))
            parts.append(_text(right + 9, middle + 4, figures, f'fill="{FAINT}" font-size="11"'))
            y += LINE
    return "\n".join([*parts, "</svg>\n"])


def _lines(section: Section, results: Results) -> Iterator[Line]:
    judged = [
        target.figure
        for target in section.suite.targets
        if target.applies(section.placement) and not target.is_against_itself
    ]
    for figure in dict.fromkeys(judged):
        lines = []
        for row in (row for row in section.rows if row.figure == figure):
            ratios = {kind: ratio for kind in MODES if (ratio := results.ratio(row, kind))}
            if advantages := {k: r if figure.more_is_better else 1 / r for k, r in ratios.items()}:
                name = f"{row.workload}: " if len(section.suite.workloads) > 1 else ""
                lines.append(Line(name + figure.title, advantages))
        if figure == PEAK_MEMORY and lines:
            kinds = dict.fromkeys(kind for line in lines for kind in line.advantages)
            worst = {k: min(line.advantages.get(k, math.inf) for line in lines) for k in kinds}
            lines = [Line("In the worst workload", worst)]
        yield from lines


def _mark(kind: str, x: float, y: float) -> str:
    """The modes differ in shape as well as in colour."""
    if kind == DIRECT:
        return f'<path d="M{x} {y - 6}l6 6l-6 6l-6-6z" fill="{COLOURS[kind]}"/>'
    return f'<circle cx="{x}" cy="{y}" r="4.5" fill="{COLOURS[kind]}"/>'


def _text(x: float, y: float, text: str, attributes: str = "") -> str:
    return f'<text x="{x:g}" y="{y:g}" {attributes}>{escape(text)}</text>'
