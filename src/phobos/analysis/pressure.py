"""Finds where a kernel's tiles crowd its registers most. That is the line to blame for a spill.

A chain of elementwise ops streams, a few registers at a time. So only what is held through a loop, a
dot, a reduction or a barrier counts, and then the count is one that ptxas cannot beat.

Needs: tiles have layouts. Only `crowds_dots` does without them.
"""

from __future__ import annotations

from collections.abc import Iterable

from xdsl.ir import Block, Operation, SSAValue

from phobos.analysis.chains import tiles_in_tensor_memory
from phobos.analysis.job import Job
from phobos.analysis.resources import registers
from phobos.diagnostics import Remark, Span
from phobos.intmath import cdiv
from phobos.ir.editing import Loop, is_zero
from phobos.ir.gpu import ops as gpu
from phobos.ir.kernel import Kernel
from phobos.ir.tile import ops
from phobos.ir.tile.folds import CombiningOp
from phobos.ir.types import bytes_of, dtype_of, is_shared, is_tile, layout_of, shape_of
from phobos.ir.walking import blocks_of
from phobos.toolkit import Resources

LEAST_ADDRESS_REGISTERS = 16
SPILL_CURE = "use smaller tiles, or change `@launch` to share them among more threads or to allow more registers"


def registers_of(tile: SSAValue) -> int:
    """How many registers the tile takes in each thread. Narrow elements count as packed."""
    return cdiv(layout_of(tile).registers * dtype_of(tile).bits, 32)


def _is_held(value: SSAValue) -> bool:
    """Whether the tile must stay in registers. An elementwise result can be computed where it is used."""
    is_computed = isinstance(value.owner, ops.ElementwiseOp | ops.IotaOp | ops.ExtractSliceOp)
    return is_tile(value) and not is_shared(value) and not is_computed


def _crowds(block: Block, after: frozenset[SSAValue], elsewhere: set[SSAValue]) -> list[tuple[int, Operation]]:
    """The registers held through each op that counts, given the tiles that are needed after the block.

    The tiles `elsewhere` take no registers.
    """
    live, found = set(after), list[tuple[int, Operation]]()
    for op in reversed(block.ops):
        live -= set(op.results)
        inside = {operand for inner in blocks_of(op) for user in inner.walk() for operand in user.operands}
        captured = {value for value in inside if _is_held(value) and not op.is_ancestor(value.owner)}
        if isinstance(op, Loop | ops.DotOp | ops.ReduceOp | CombiningOp | gpu.BarrierOp):
            held = live | captured | set(filter(_is_held, op.results))
            found.append((sum(map(registers_of, held - elsewhere)), op))
        for inner in blocks_of(op):
            found += _crowds(inner, frozenset(live | captured if isinstance(op, Loop) else live), elsewhere)
        live |= captured | set(filter(_is_held, op.operands))
    return found


def crowds_dots(job: Job, place: Operation, tile: SSAValue) -> bool:
    """Whether the tile would spill here, beside what the loop carries and the results of its earlier dots.

    It is an estimate from shapes alone, for tiles that lie as accumulators do. Every fourth lane holds a single row.
    """
    if not isinstance(loop := place.parent_op(), Loop):
        return False
    earlier = [op for op in loop.walk() if op.parent is place.parent and op.is_before_in_block(place)]
    dots = [op for op in earlier if isinstance(op, ops.DotOp | gpu.MmaOp)]
    tiles = [tile, *filter(is_tile, loop.results), *(dot.result for dot in dots if is_zero(dot.acc))]
    threads = [4 if shape_of(one)[-2] == 1 else job.kernel.threads for one in tiles]
    held = sum(bytes_of(one) / (4 * n) for one, n in zip(tiles, threads, strict=True))
    return job.target.wgmma and held > registers(job, producer_threads=128).consumer - LEAST_ADDRESS_REGISTERS


def fullest(job: Job) -> tuple[int, Operation | None]:
    """The most registers that tiles take of a thread's, and where."""
    elsewhere = tiles_in_tensor_memory(job.kernel.func) if job.accumulators else set()
    return max(_crowds(job.kernel.body, frozenset(), elsewhere), key=lambda pair: pair[0], default=(0, None))


def note_pressure(job: Job) -> None:
    held, op = fullest(job)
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
