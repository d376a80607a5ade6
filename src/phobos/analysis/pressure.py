"""Finds where a kernel's tiles crowd its registers most. That is the line to blame for a spill.

A chain of elementwise ops streams, a few registers at a time. So only what is held through a loop, a
dot, a reduction or a barrier counts, and then the count is one that ptxas cannot beat.

Needs: tiles have layouts.
"""

from __future__ import annotations

from collections.abc import Iterable

from xdsl.ir import Block, Operation, SSAValue

from phobos.analysis.job import Job
from phobos.analysis.resources import registers
from phobos.diagnostics import Remark, Span
from phobos.ir.editing import Loop
from phobos.ir.gpu import ops as gpu
from phobos.ir.kernel import Kernel
from phobos.ir.tile import ops
from phobos.ir.tile.folds import CombiningOp
from phobos.ir.types import dtype_of, is_shared, is_tile, layout_of
from phobos.ir.walking import blocks_of
from phobos.toolkit import Resources

SPILL_CURE = "use smaller tiles, or change `@launch` to share them among more threads or to allow more registers"


def registers_of(tile: SSAValue) -> int:
    """In each thread. Narrow elements count as packed."""
    return -(-layout_of(tile).registers * dtype_of(tile).bits // 32)


def _is_held(value: SSAValue) -> bool:
    """An elementwise result may be computed late, from less than its own size."""
    is_computed = isinstance(value.owner, ops.ElementwiseOp | ops.IotaOp | ops.ExtractSliceOp)
    return is_tile(value) and not is_shared(value) and not is_computed


def _crowds(block: Block, after: frozenset[SSAValue]) -> list[tuple[int, Operation]]:
    """The registers held through each op that counts, given the tiles that are needed after the block."""
    live, found = set(after), list[tuple[int, Operation]]()
    for op in reversed(block.ops):
        live -= set(op.results)
        inside = {operand for inner in blocks_of(op) for user in inner.walk() for operand in user.operands}
        captured = {value for value in inside if _is_held(value) and not op.is_ancestor(value.owner)}
        if isinstance(op, Loop | ops.DotOp | ops.ReduceOp | CombiningOp | gpu.BarrierOp):
            held = live | captured | set(filter(_is_held, op.results))
            found.append((sum(map(registers_of, held)), op))
        for inner in blocks_of(op):
            found += _crowds(inner, frozenset(live | captured if isinstance(op, Loop) else live))
        live |= captured | set(filter(_is_held, op.operands))
    return found


def note_pressure(job: Job) -> None:
    held, op = max(_crowds(job.kernel.body, frozenset()), key=lambda pair: pair[0], default=(0, None))
    limit = registers(job).consumer
    if held > limit:
        message = f"`{job.kernel.name}` spills registers: its tiles take {held} of a thread's {limit} here"
        job.remark(op, "registers", message, "warning", SPILL_CURE)
    elif held:
        job.remark(op, "registers", f"registers are fullest here: tiles take {held} of a thread's {limit}")


def spill_remarks(name: str, span: Span, remarks: Iterable[Remark], amount: str) -> list[Remark]:
    """A warning for what an assembler found, unless `remarks`, the compiler's on this kernel, foresaw it."""
    fullest = next((remark for remark in remarks if remark.topic == "registers"), None)
    if fullest and fullest.level == "warning":
        return []
    message = f"`{name}` spills registers: {amount}"
    return [Remark(fullest.span if fullest else span, "spills", message, SPILL_CURE, "warning")]


def assembler_remarks(kernel: Kernel, remarks: Iterable[Remark], used: Resources) -> list[Remark]:
    found = [Remark(kernel.span, "ptxas", f"in `{kernel.name}`, {loss}", None, "warning") for loss in used.losses]
    if used.spill_store_bytes:
        amount = f"each thread stores {used.spill_store_bytes} bytes of them, and loads {used.spill_load_bytes}"
        found += spill_remarks(kernel.name, kernel.span, remarks, amount)
    return found
