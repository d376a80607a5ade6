"""How each sort and take is done."""

from __future__ import annotations

from phobos.explain.facts import Fact, Scheduled, count, tile_name
from phobos.ir.gpu.layout_rules import sort_plan_of
from phobos.ir.tile.sorting import SortOp, TakeOp
from phobos.ir.types import is_shared, layout_of
from phobos.layout.sorting import Lines


def sort_fact(kernel: Scheduled, op: SortOp) -> Fact:
    plan = sort_plan_of(op)
    lines = plan.lines
    how = {
        "network": "sorts whole lines by a network",
        "passes": f"finds the first {op.kept} of each line in a pass each",
        "bisection": f"bisects for the first {op.kept} of each line, and sorts at most {plan.candidates}",
    }[plan.method]
    steps = [f"{count(lines.registers, 'key')} in each thread"]
    if lines.lanes > 1:
        steps.append(f"among {lines.lanes} lanes by shuffles")
    if lines.warps > 1:
        steps.append(f"among {lines.warps} warps through shared memory")
    message = f"the sort of {tile_name(op.source)} {how}: {', '.join(steps)}"
    return kernel.fact(op, "sort", message, method=plan.method, lanes=lines.lanes, warps=lines.warps)


def take_fact(kernel: Scheduled, op: TakeOp) -> Fact:
    how = "in shared memory, an element at a time"
    if not is_shared(op.source):
        lines = Lines(layout_of(op.source), op.axis.value.data)
        how = f"by {count(lines.registers, 'shuffle' if lines.lanes > 1 else 'select')} for each element"
    return kernel.fact(op, "sort", f"takes from {tile_name(op.source)} {how}")
