"""Gathers a kernel's facts: from each op, from the addresses in its PTX, and from the passes' remarks."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from xdsl.ir import Operation

from phobos.diagnostics import Remark
from phobos.explain.banks import bank_facts
from phobos.explain.facts import Fact, Scheduled, memory_name, tile_name
from phobos.explain.listings import Place
from phobos.explain.sectors import sector_facts
from phobos.explain.sorting import sort_fact, take_fact
from phobos.explain.tiles import conversion_fact, dot_fact, home_facts, reduction_fact, scaled_dot_facts
from phobos.explain.transfers import pipeline_facts, run_facts, slice_facts
from phobos.ir.gpu import marks
from phobos.ir.gpu.ops import ConvertLayoutOp
from phobos.ir.gpu.pipelines import ConsumerWaitOp
from phobos.ir.tile import ops
from phobos.ir.tile.folds import CombiningOp
from phobos.ir.tile.quantized import ScaledDotOp
from phobos.ir.tile.sorting import SortOp, TakeOp
from phobos.ir.tile.threads import BarrierOp, GetRunOp, SetRunOp

# How the passes' remarks begin when an op's fact says the same in more detail.
_RESTATED = re.compile("copied ahead by .* into shared|a pipeline of|a tile changes its layout|leaves as")


def gather_facts(kernel: Scheduled, remarks: Iterable[Remark]) -> list[Fact]:
    """The facts, sorted by line. Within a line, choices come first, in the order of the ops."""
    found = [fact for op in kernel.ops for fact in _of(kernel, op)]
    found += [*bank_facts(kernel), *sector_facts(kernel), *_from_remarks(kernel, remarks)]
    distinct = {(fact.place[:2], fact.message): fact for fact in found}
    return sorted(distinct.values(), key=lambda fact: (fact.place[:2], fact.level != "chose"))


def _from_remarks(kernel: Scheduled, remarks: Iterable[Remark]) -> Iterator[Fact]:
    subjects = {span: memory_name(kernel.job, slices[-1].memory) for span, slices in kernel.slices.items()}
    tilings = tuple(f"{marks.TILING.of(op)}, with the left" for op in kernel.ops if isinstance(op, ops.DotOp))
    for remark in remarks:
        if remark.level == "chose" and (remark.message.startswith(tilings) or _RESTATED.match(remark.message)):
            continue
        subject = subjects.get(remark.span) if remark.topic in ("pipeline", "scheduler", "prepass") else None
        message = f"{subject}: {remark.message}" if subject else remark.message
        place = Place.of(remark.span) if remark.span else kernel.start
        yield Fact(place, remark.topic, message, remark.level, remark.help)


def _of(kernel: Scheduled, op: Operation) -> Iterator[Fact]:
    if isinstance(op, ops.DotOp):
        yield dot_fact(kernel, op)
    elif isinstance(op, ScaledDotOp):
        yield from scaled_dot_facts(kernel, op)
    elif isinstance(op, ops.SliceOp):
        yield from slice_facts(kernel, op)
    elif isinstance(op, GetRunOp | SetRunOp):
        yield from run_facts(kernel, op)
    elif isinstance(op, ConvertLayoutOp):
        yield conversion_fact(kernel, op)
    elif isinstance(op, ops.ReduceOp | CombiningOp):
        yield reduction_fact(kernel, op)
    elif isinstance(op, ops.ReshapeOp) and marks.BUFFER.get(op):
        yield kernel.fact(op, "conversion", f"{tile_name(op.source)} takes its new shape in shared memory")
        yield kernel.fact(op, "barrier", "a barrier, because threads read what others wrote of the reshaped tile")
    elif isinstance(op, ops.ReshapeOp):
        message = f"{tile_name(op.source)} takes its new shape in the same registers, which is free"
        yield kernel.fact(op, "layout", message)
    elif isinstance(op, SortOp):
        yield sort_fact(kernel, op)
    elif isinstance(op, TakeOp):
        yield take_fact(kernel, op)
    elif isinstance(op, ConsumerWaitOp):
        yield from pipeline_facts(kernel, op)
    elif isinstance(op, BarrierOp):
        yield kernel.fact(op, "barrier", "a barrier, because the program asks for one")
    elif isinstance(op, ops.GatherOp):
        yield kernel.fact(op, "load", f"gathers from {memory_name(kernel.job, op.memory)}, an element at a time")
    yield from home_facts(kernel, op)
