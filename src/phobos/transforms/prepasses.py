"""What the passes share that move work on a product's operand into a launch before the kernel."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Attribute, Block, Region, SSAValue

from phobos.analysis.job import Job, Prepass
from phobos.contract import Formula
from phobos.ir.builder import Builder
from phobos.ir.editing import block_axes, closure, find, in_loop
from phobos.ir.kernel import Kernel, Parameter
from phobos.ir.tile import ops
from phobos.ir.types import Memory, MemoryType, shape_of, value_type
from phobos.layout.registers import COL, ROW
from phobos.options import Options

LEAST_ROWS = 64  # of the other operand. An author who takes fewer has few, and reading this one is the cost.


def is_reread(job: Job, load: ops.LoadOp) -> bool:
    """Whether a loop takes this slice in other CTAs too."""
    used = block_axes(op.result for op in find(job.kernel.func, ops.ContextOp))
    return in_loop(load) and bool(used - block_axes(closure(load.offsets)))


def serves_many_rows(dot: ops.DotOp, position: int) -> bool:
    return shape_of(dot.result)[(COL, ROW)[position]] >= LEAST_ROWS


@contextmanager
def prepass(
    job: Job, step: str, suffix: str, parameters: Sequence[Parameter], grid: list[Formula]
) -> Iterator[tuple[Builder, Sequence[SSAValue]]]:
    """Gives a builder for the body of a kernel that runs first, and its arguments, which are some of this kernel's."""
    kernel, name = job.kernel, f"{job.kernel.name}__{suffix.replace('.', '_')}"
    types: list[Attribute] = [
        value_type(p.dtype) if p.shape is None else MemoryType(Memory(p.shape, p.dtype, "global")) for p in parameters
    ]
    body = Block(arg_types=types)
    builder = Builder(body).at(kernel.span)
    yield builder, body.args
    builder.insert(ReturnOp())
    func = FuncOp(name, (types, []), Region(body))
    first = Kernel(name, kernel.span, func, tuple(parameters), kernel.index_bits, aligned=kernel.aligned)
    job.prepare.append(Prepass(first, Options(job.options.tensors), grid, step))
