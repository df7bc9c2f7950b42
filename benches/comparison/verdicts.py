"""Whether the results meet a target."""

import statistics
from typing import NamedTuple

from comparison.broker import DIRECT, RINGWAY
from comparison.machine import Placement
from comparison.markdown import number
from comparison.model import Suite, Target
from comparison.results import Results, Row


class Verdict(NamedTuple):
    figure: str
    bound: str
    measured: str
    outcome: str


def outcome(is_met: bool) -> str:
    return "met" if is_met else "**missed**"


def judge(
    target: Target, suite: Suite, placement: Placement, kind: str, results: Results
) -> Verdict | None:
    """None if the target is not for this case, or if a workload is missing."""
    if not target.applies(placement) or (target.better_mode and kind != RINGWAY):
        return None
    is_floor, values = target.side == "at least", {}
    for workload in suite.workloads:
        if workload != target.base_workload:
            row = Row(placement, workload, target.figure)
            kinds = [RINGWAY, DIRECT] if target.better_mode else [kind]
            found = [it for each in kinds if (it := _value(target, row, each, results)) is not None]
            if len(found) < len(kinds):
                return None
            values[workload] = (max if is_floor else min)(found)

    if target.geometric_mean:
        measured, where = statistics.geometric_mean(values.values()), " (geometric mean)"
    else:
        worst = (min if is_floor else max)(values, key=values.__getitem__)
        measured, where = values[worst], f" (worst: {worst})" if len(values) > 1 else ""
    return Verdict(
        target.figure.title + (", in the better I/O mode" if target.better_mode else ""),
        f"{target.side} {target.bound:.3g}{_unit(target)}",
        number(measured) + where,
        outcome(measured >= target.bound if is_floor else measured <= target.bound),
    )


def _value(target: Target, row: Row, kind: str, results: Results) -> float | None:
    own = results.value(row, kind)
    if not target.is_against_itself:
        return results.ratio(row, kind) if row.figure.compared else own
    base_row = Row(
        target.base_placement or row.placement,
        target.base_workload or row.workload,
        target.relative_to or row.figure,
    )
    base = results.value(base_row, kind)
    return own / base if own is not None and base and base > 0 else None


def _unit(target: Target) -> str:
    if target.relative_to:
        return f' times "{target.relative_to.title}"'
    if base := target.base_workload or target.base_placement:
        return f" times its own ({base})"
    return " times Apache's" if target.figure.compared else ""
