"""Estimates what a loop costs one CTA, as formulas of the tensors' sizes. They are rough, and only steer choices."""

from __future__ import annotations

from typing import NamedTuple

from xdsl.dialects import scf
from xdsl.ir import Operation

from phobos.analysis.job import Job
from phobos.analysis.reductions import count_iterations
from phobos.contract import Formula
from phobos.ir.editing import find
from phobos.ir.tile import ops
from phobos.ir.types import bytes_of, dtype_of, elements_of, is_tile, shape_of
from phobos.ir.walking import blocks_of
from phobos.schedule.splits import LOAD_CYCLES, SM_BYTES_PER_CYCLE

STAGES = 5  # about so many iterations of a dot's loop are loaded at once
LANES = 256  # elementwise results of an SM in a cycle, allowing for steps that are packed or fused


class Cost(NamedTuple):
    loaded_bytes: Formula
    arithmetic_cycles: Formula
    waiting_cycles: Formula

    @property
    def busy_cycles(self) -> Formula:
        return ["max", ["div", self.loaded_bytes, SM_BYTES_PER_CYCLE], self.arithmetic_cycles]

    def plus(self, other: Cost) -> Cost:
        return Cost(*(_add(a, b) for a, b in zip(self, other, strict=True)))


NOTHING = Cost(0, 0, 0)


def cost_of(job: Job, op: Operation, iterations: Formula | None = None) -> Cost:
    """Both sides of a branch count. A loop whose `iterations` are neither given nor known counts once."""
    if not op.regions:
        return Cost(_loaded_bytes(op), arithmetic_cycles(job, op), 0)
    inside = [inner for block in blocks_of(op) for inner in block.ops]
    total = NOTHING
    for inner in inside:
        total = total.plus(cost_of(job, inner))
    if not isinstance(op, scf.ForOp):
        return total
    if any(map(_loaded_bytes, inside)):
        total = total.plus(Cost(0, 0, LOAD_CYCLES // (STAGES if find(op, ops.DotOp) else 1)))
    iterations = iterations or count_iterations(job, op) or 1
    return Cost(*(["mul", iterations, part] for part in total))


def _add(a: Formula, b: Formula) -> Formula:
    if isinstance(a, int) and isinstance(b, int):
        return a + b
    if isinstance(b, int) and isinstance(a, list) and a[0] == "add" and isinstance(a[2], int):
        return ["add", a[1], a[2] + b]  # constants are merged, or a long body would nest as deep as it is long
    return ["add", b, a] if isinstance(a, int) else ["add", a, b]


def _loaded_bytes(op: Operation) -> int:
    is_load = isinstance(op, ops.LoadOp | ops.GatherOp)
    return bytes_of(op.results[0]) if is_load else 0


def arithmetic_cycles(job: Job, op: Operation) -> int:
    if isinstance(op, ops.DotOp):
        dtype, rates = dtype_of(op.a), job.target.rates
        kind = "tf32" if op.tf32 else "fp8" if dtype.is_fp8 else dtype.name
        rate = (rates.tensor.get(kind) if op.wants_tensor_cores else None) or rates.fma.get(kind, LANES)
        return 2 * elements_of(op.a) * shape_of(op.b)[-1] // rate
    if isinstance(op, ops.ElementwiseOp | ops.ReduceOp) and any(map(is_tile, op.operands)):
        return max(elements_of(value) for value in (*op.operands, op.result)) // LANES
    return 0
