"""Keeps a large tile of halves packed across its reductions, and computes again what has been widened from it.

    x = f32(load X)                     packed = load X
    top = rowmax(x)                     top = rowmax(f32(packed))
    e = exp(x - top)                    total = rowsum(exp(f32(opaque packed) - top))
    store e / rowsum(e)                 store exp(f32(opaque packed) - top) / total

A CTA that holds a long row as `f32` has the SM to itself, so nothing is loaded while it computes. The packed row takes
half the registers, which lets a second CTA in. It is exact, since the same ops run on the same values.

Needs: tiles have layouts.
"""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.ir import Operation, SSAValue

from phobos.analysis.job import Job
from phobos.analysis.pressure import registers_of
from phobos.ir.builder import Builder
from phobos.ir.editing import Loop, closure, definer_of, find
from phobos.ir.gpu import marks
from phobos.ir.gpu.clusters import AllGatherOp
from phobos.ir.gpu.ops import JoinOp, OpaqueOp
from phobos.ir.tile import ops
from phobos.ir.tile.folds import FoldOp
from phobos.ir.types import dtype_of, is_shared, is_tile, layout_of
from phobos.ir.walking import ops_after
from phobos.target import REGISTERS_PER_SM
from phobos.transforms.cleanup import remove_dead

WORKING_REGISTERS = 16  # that a thread needs beside the tiles that it holds
SMALL_ELEMENTS = 4  # in a thread. A tile of no more is held as it is.
HOLDING_THREADS = 1024  # on an SM, where loops have been written out. With fewer, memory idles while they reduce.
MOST_STEPS = 12  # to compute again after one reduction


def rematerialize(job: Job) -> None:
    kernel, body = job.kernel, job.kernel.body
    if not job.schedule.rematerialize or kernel.max_registers or kernel.co_resident:
        return
    if any(isinstance(op, Loop | ops.DotOp) for op in kernel.func.walk()):
        return  # those have registers of their own to count
    iterations = job.schedule.split.held if job.schedule.split else 0
    ctas = kernel.min_blocks or (max(1, HOLDING_THREADS // kernel.threads) if iterations else 2)
    room = REGISTERS_PER_SM // (ctas * kernel.threads) - WORKING_REGISTERS
    reductions = [op for op in body.ops if _waits_for_threads(op)]
    reductions = [op for op in reductions if _large_work_follows(op)]
    if not any(_registers(_held_across(op)) > room for op in reductions):
        return
    most_steps = MOST_STEPS * max(1, iterations)
    plans = [_origins(_held_across(op)) for op in reductions]
    if any(_registers(leaves) > room or len(steps) > most_steps for leaves, steps in plans):
        return
    for reduction in reductions:
        _compute_again_after(reduction)
        remove_dead(job)
    if find(kernel.func, OpaqueOp):
        kernel.min_blocks = ctas
        job.remark(reductions[0], "registers", f"halves stay packed across reductions, so that {ctas} CTAs fit an SM")


def _waits_for_threads(op: Operation) -> bool:
    return isinstance(op, ops.ReduceOp | FoldOp | JoinOp | AllGatherOp) and not marks.UNJOINED.of(op)


def _large_work_follows(reduction: Operation) -> bool:
    """Whether a large tile is used between this reduction and the next. If not, the row stays packed through both."""
    for op in _later_ops(reduction):
        if any(map(_is_large, (*op.operands, *op.results))):
            return True
        if _waits_for_threads(op) and op.parent is reduction.parent:
            return False
    return False


def _is_large(value: SSAValue) -> bool:
    return is_tile(value) and not is_shared(value) and layout_of(value).registers > SMALL_ELEMENTS


def _registers(tiles: Sequence[SSAValue]) -> int:
    return sum(map(registers_of, tiles))


def _later_ops(op: Operation) -> list[Operation]:
    return [inner for later in ops_after(op) for inner in later.walk()]


def _held_across(reduction: Operation) -> list[SSAValue]:
    later = _later_ops(reduction)
    made = {reduction, *later}
    used = dict.fromkeys(operand for op in later for operand in op.operands)
    return [value for value in used if _is_large(value) and definer_of(value) not in made]


def _origins(tiles: Sequence[SSAValue]) -> tuple[list[SSAValue], list[Operation]]:
    """The large tiles that these are computed from, element by element, and the ops that do it."""

    def is_step(tile: SSAValue) -> bool:
        return isinstance(tile.owner, ops.ElementwiseOp | ops.IotaOp)

    found = closure(tiles, lambda tile: list(filter(_is_large, definer_of(tile).operands)) if is_step(tile) else [])
    return [tile for tile in found if not is_step(tile)], [definer_of(tile) for tile in found if is_step(tile)]


def _compute_again_after(reduction: Operation) -> None:
    held, later = _held_across(reduction), set(_later_ops(reduction))
    leaves, steps = _origins(held)
    builder, mapping = Builder.after(reduction), dict[SSAValue, SSAValue]()
    for leaf in leaves:
        if 8 <= dtype_of(leaf).bits < 32:
            mapping[leaf] = builder.make(OpaqueOp, [leaf], [leaf.type]).result
    assert reduction.parent
    for step in [op for op in reduction.parent.ops if op in steps]:
        builder.insert(step.clone(mapping))
    for tile in held:
        tile.replace_uses_with_if(mapping.get(tile, tile), lambda use: use.operation in later)
